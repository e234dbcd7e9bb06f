//! Sources made for a test: a fixture whose log grows, and logs from our writer beside an empty database.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use mvcc_log_format::{CommitTs, ObjectKind, Record, Rowid, SchemaRow, TableId, Value};
use mvcc_log_writer::{
    Cipher, Commit, Key, KeyLayout, LogWriter, SchemaContext, Sealer, TableInfo, WriterOptions,
};
use tempfile::TempDir;

use crate::{Case, KEY_256, case, logs};

/// A copy of an unencrypted fixture whose log has only some of its frames so far.
pub struct Growing {
    /// Holds the files.
    pub folder: TempDir,
    /// The database file.
    pub db: PathBuf,
    /// Its log.
    pub log: PathBuf,
    /// A free name for a replica.
    pub replica: PathBuf,
    /// The fixture's whole log.
    pub bytes: Vec<u8>,
    /// Where each frame is in `bytes`.
    pub frames: Vec<Range<usize>>,
}

impl Growing {
    /// A copy of `case` with this many frames.
    pub fn new(case: &Case, frames_so_far: usize) -> Self {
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
    pub fn shop(frames_so_far: usize) -> Self {
        Self::new(&case("shop", "portable"), frames_so_far)
    }

    /// Writes the log anew with this many frames.
    pub fn cut_to(&self, frames: usize) {
        fs::write(
            &self.log,
            &self.bytes[..self.frames[..frames].last().map_or(0, |frame| frame.end)],
        )
        .unwrap();
    }

    /// Appends to the log until it has this many frames.
    pub fn grow_to(&self, frames: usize) {
        self.grow_to_byte(self.frames[frames - 1].end);
    }

    /// Appends to the log until it has this length, which may be inside a frame.
    pub fn grow_to_byte(&self, length: usize) {
        self.append(&self.bytes[fs::metadata(&self.log).unwrap().len() as usize..length]);
    }

    /// `shop/plain`, whose seventh frame deletes from a table id that its schema lacks.
    pub fn with_unknown_table() -> Self {
        let source = Self::new(&case("shop", "plain"), 8);
        let patched =
            logs::patched(&source.bytes, 6, &(-5i32).to_le_bytes(), &(-99i32).to_le_bytes());
        fs::write(&source.log, patched).unwrap();
        source
    }

    /// `shop/portable`, whose sixth frame has a wrong name for `orders` in its object map.
    pub fn with_misnamed_table() -> Self {
        let source = Self::shop(8);
        fs::write(&source.log, logs::patched(&source.bytes, 5, b"orders", b"ORDEAL")).unwrap();
        source
    }

    /// Appends any bytes to the log.
    pub fn append(&self, bytes: &[u8]) {
        File::options().append(true).open(&self.log).unwrap().write_all(bytes).unwrap();
    }
}

/// The id of the table `t`.
pub const TABLE: TableId = TableId::new(-3).unwrap();

/// A schema in which every id is the table `t`, with no key.
pub struct OnlyT;

impl SchemaContext for OnlyT {
    fn table(&self, _: TableId) -> Option<TableInfo<'_>> {
        Some(TableInfo::new("t", KeyLayout::None))
    }
}

/// Writes the log of a database with one table, `t`.
pub struct Author {
    /// The log.
    pub log: PathBuf,
    /// The open transaction.
    pub commit: Commit,
    writer: LogWriter,
    ts: u64,
}

impl Author {
    /// `app.db` in `folder` is an empty database that the engine wrote.
    pub fn new(folder: &Path, is_encrypted: bool, commit: Commit) -> Self {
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

    /// The database file.
    pub fn db(&self) -> PathBuf {
        self.log.with_extension("db")
    }

    /// Writes the schema row of the object with this id, over any that is there. Root page 2 has row 1.
    pub fn define(&mut self, kind: ObjectKind, name: &str, id: TableId, sql: Option<&str>) {
        let table = if kind == ObjectKind::Table { name } else { "t" };
        let (mut stored, row) =
            (Vec::new(), SchemaRow::new(kind, name, table, id.get().into(), sql));
        self.commit
            .upsert_row(TableId::SCHEMA, Rowid((-id.get() - 1).into()), row.encode(&mut stored))
            .unwrap();
    }

    /// Creates or alters `t`, so that it has these columns.
    pub fn define_table(&mut self, columns: &str) {
        self.define(ObjectKind::Table, "t", TABLE, Some(&format!("CREATE TABLE t ({columns})")));
    }

    /// Writes a row of `t`.
    pub fn insert(&mut self, rowid: i64, values: &[Value<'_>]) {
        self.commit
            .upsert_row(
                TABLE,
                Rowid(rowid),
                Record::encode(values.iter().copied(), &mut Vec::new()),
            )
            .unwrap();
    }

    /// Deletes a row of `t`, without saying its key.
    pub fn delete(&mut self, rowid: i64) {
        self.commit
            .push(mvcc_log_format::Op::new(
                TABLE,
                mvcc_log_format::OpBody::DeleteRow { rowid: Rowid(rowid) },
            ))
            .unwrap();
    }

    /// Commits `t` with extreme values, and with control characters in a value, a name and the metadata.
    pub fn write_awkward_row(&mut self) {
        self.define_table("a, b, c, d, \"\u{1b}[31m\"");
        self.commit.set_meta("\u{7}", "\u{9b}");
        self.insert(
            i64::MAX,
            &[
                Value::Integer(i64::MIN),
                Value::Real(1e21),
                Value::Real(f64::NEG_INFINITY),
                Value::Text(b"\xff"),
                Value::Text("\u{7f}\u{85}é".as_bytes()),
            ],
        );
        self.end_transaction();
    }

    /// Appends the open transaction to the log, and begins the next.
    pub fn end_transaction(&mut self) {
        self.writer.append(&self.commit, &OnlyT).and_then(|_| self.writer.accept()).unwrap();
        self.ts += 1;
        self.commit.restart(CommitTs(self.ts));
    }
}

/// Makes an [`Author`] write portable frames.
pub fn portable() -> Commit {
    Commit::portable(CommitTs(0))
}

/// A database that SQLite wrote, marked as one in MVCC mode, with an empty log.
pub fn database_by_sqlite(folder: &Path, sql: &str) -> PathBuf {
    let db = folder.join("app.db");
    rusqlite::Connection::open(&db).unwrap().execute_batch(sql).unwrap();
    let mut bytes = fs::read(&db).unwrap();
    bytes[18..20].fill(255);
    fs::write(&db, bytes).unwrap();
    File::create(db.with_extension("db-log")).unwrap();
    db
}
