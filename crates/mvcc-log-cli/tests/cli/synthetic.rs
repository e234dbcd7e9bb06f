//! Sources made for a test: a fixture whose log grows, and logs from our writer beside an empty database.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use mvcc_log_format::{CommitTs, ObjectKind, Record, Rowid, SchemaRow, TableId, Value};
use mvcc_log_testkit::{Case, KEY_256, case, logs};
use mvcc_log_writer::{
    Cipher, Commit, Key, KeyLayout, LogWriter, SchemaContext, Sealer, TableInfo, WriterOptions,
};
use tempfile::TempDir;

use crate::common::append;

/// A copy of an unencrypted fixture whose log has only some of its frames so far.
pub(crate) struct Growing {
    pub(crate) folder: TempDir,
    pub(crate) db: PathBuf,
    pub(crate) log: PathBuf,
    pub(crate) replica: PathBuf,
    pub(crate) bytes: Vec<u8>,
    pub(crate) frames: Vec<Range<usize>>,
}

impl Growing {
    pub(crate) fn new(case: &Case, frames_so_far: usize) -> Self {
        let (folder, bytes) = (tempfile::tempdir().unwrap(), case.log_bytes());
        let (db, replica) = (case.copy_to(folder.path()), folder.path().join("replica.db"));
        let source = Self {
            log: db.with_extension("db-log"),
            db,
            replica,
            frames: logs::frames(&bytes, 0),
            bytes,
            folder,
        };
        source.cut_to(frames_so_far);
        source
    }

    /// `shop/portable`, whose frames are three CREATEs, four of rows, and a header.
    pub(crate) fn shop(frames_so_far: usize) -> Self {
        Self::new(&case("shop", "portable"), frames_so_far)
    }

    pub(crate) fn cut_to(&self, frames: usize) {
        fs::write(
            &self.log,
            &self.bytes[..self.frames[..frames].last().map_or(0, |frame| frame.end)],
        )
        .unwrap();
    }

    pub(crate) fn grow_to(&self, frames: usize) {
        append(
            &self.log,
            &self.bytes
                [fs::metadata(&self.log).unwrap().len() as usize..self.frames[frames - 1].end],
        );
    }
}

pub(crate) const TABLE: TableId = TableId::new(-3).unwrap();

pub(crate) struct OnlyT;

impl SchemaContext for OnlyT {
    fn table(&self, _: TableId) -> Option<TableInfo<'_>> {
        Some(TableInfo::new("t", KeyLayout::None))
    }
}

/// Writes the log of a database with one table, `t`.
pub(crate) struct Author {
    pub(crate) log: PathBuf,
    pub(crate) commit: Commit,
    writer: LogWriter,
    ts: u64,
}

impl Author {
    /// `app.db` in `folder` is an empty database that the engine wrote.
    pub(crate) fn new(folder: &Path, is_encrypted: bool, commit: Commit) -> Self {
        let log = case("chunks", if is_encrypted { "aes256gcm" } else { "portable" })
            .copy_to(folder)
            .with_extension("db-log");
        let sealer = is_encrypted
            .then(|| Sealer::new(Cipher::Aes256Gcm, &Key::from_hex(KEY_256).unwrap()).unwrap());
        let writer = LogWriter::create(
            File::create(&log).unwrap(),
            WriterOptions::new().with_sealer(sealer),
        )
        .unwrap();
        let mut author = Self { log, commit, writer, ts: 1 };
        author.commit.restart(CommitTs(1));
        author
    }

    pub(crate) fn db(&self) -> PathBuf {
        self.log.with_extension("db")
    }

    /// Writes the schema row of the object with this id, over any that is there. Root page 2 has row 1.
    pub(crate) fn define(&mut self, kind: ObjectKind, name: &str, id: TableId, sql: Option<&str>) {
        let table = if kind == ObjectKind::Table { name } else { "t" };
        let (mut stored, row) =
            (Vec::new(), SchemaRow::new(kind, name, table, id.get().into(), sql));
        self.commit
            .upsert_row(TableId::SCHEMA, Rowid((-id.get() - 1).into()), row.encode(&mut stored))
            .unwrap();
    }

    pub(crate) fn define_table(&mut self, columns: &str) {
        self.define(ObjectKind::Table, "t", TABLE, Some(&format!("CREATE TABLE t ({columns})")));
    }

    pub(crate) fn insert(&mut self, rowid: i64, values: &[Value<'_>]) {
        self.commit
            .upsert_row(
                TABLE,
                Rowid(rowid),
                Record::encode(values.iter().copied(), &mut Vec::new()),
            )
            .unwrap();
    }

    pub(crate) fn delete(&mut self, rowid: i64) {
        self.commit
            .push(mvcc_log_format::Op::new(
                TABLE,
                mvcc_log_format::OpBody::DeleteRow { rowid: Rowid(rowid) },
            ))
            .unwrap();
    }

    pub(crate) fn end_transaction(&mut self) {
        self.writer.append(&self.commit, &OnlyT).and_then(|_| self.writer.accept()).unwrap();
        self.ts += 1;
        self.commit.restart(CommitTs(self.ts));
    }
}

pub(crate) fn portable() -> Commit {
    Commit::portable(CommitTs(0))
}

/// A database that SQLite wrote, marked as one in MVCC mode, with an empty log.
pub(crate) fn database_by_sqlite(folder: &Path, sql: &str) -> PathBuf {
    let db = folder.join("app.db");
    crate::common::execute(&db, sql);
    let mut bytes = fs::read(&db).unwrap();
    bytes[18..20].fill(255);
    fs::write(&db, bytes).unwrap();
    File::create(db.with_extension("db-log")).unwrap();
    db
}
