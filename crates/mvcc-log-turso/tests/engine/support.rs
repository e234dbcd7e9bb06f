use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use mvcc_log_cdc::{
    CdcError, ChangeStream, Position, RowAction, Source, Start, Step, StreamOptions,
};
use mvcc_log_history::archive::{Archive, Manifest};
use mvcc_log_turso::turso_core::{
    self, Connection, DatabaseOpts, EncryptionKey, EncryptionOpts, PlatformIO, SqliteDialect,
};
use mvcc_log_turso::{ArchiveOptions, Cipher, Key, OpenOptions};
use tempfile::TempDir;

use crate::dump;

pub(crate) const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)";
pub(crate) const CREATE: &str = "CREATE TABLE t(id INTEGER PRIMARY KEY, note TEXT)";
pub(crate) const NOTE: &str = "a note that encryption has to hide";
const CHILD_FOLDER: &str = "MVCC_LOG_TEST_FOLDER";

/// A folder for one database and its archive.
pub(crate) struct Site {
    pub(crate) database: PathBuf,
    pub(crate) archive: PathBuf,
    pub(crate) cipher: Option<Cipher>,
    _folder: Option<TempDir>,
}

impl Site {
    pub(crate) fn new() -> Self {
        Self::with_cipher(None)
    }

    pub(crate) fn with_cipher(cipher: Option<Cipher>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let site = Self::at(folder.path());
        Self { cipher, _folder: Some(folder), ..site }
    }

    fn at(folder: &Path) -> Self {
        let (database, archive) = (folder.join("app.db"), folder.join("history"));
        Self { database, archive, cipher: None, _folder: None }
    }

    /// Runs the calling test again in another process, where [`Site::of_parent`] gives this site.
    pub(crate) fn child(&self) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"]);
        command.env(CHILD_FOLDER, self.database.parent().unwrap());
        command
    }

    pub(crate) fn of_parent() -> Option<Self> {
        std::env::var_os(CHILD_FOLDER).map(|folder| Self::at(folder.as_ref()))
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.database.with_extension("db-log")
    }

    pub(crate) fn wal(&self) -> PathBuf {
        self.database.with_extension("db-wal")
    }

    pub(crate) fn key(&self) -> Option<Key> {
        let bytes: Vec<u8> = (0..self.cipher?.key_len() as u8).collect();
        Key::from_bytes(&bytes).ok()
    }

    pub(crate) fn options(&self) -> OpenOptions {
        OpenOptions::new().features(features()).key(self.key()).cipher(self.cipher)
    }

    pub(crate) fn archived(&self) -> OpenOptions {
        self.options().archive(&self.archive)
    }

    /// Through us, with the archive.
    pub(crate) fn connect(&self) -> Arc<Connection> {
        self.connect_rebasing(Some(100))
    }

    pub(crate) fn connect_rebasing(&self, percent: Option<u32>) -> Arc<Connection> {
        let mut options = ArchiveOptions::new();
        options.rebase_percent = percent;
        self.archived().archive_options(options).open(&self.database).unwrap().connect().unwrap()
    }

    pub(crate) fn try_stock(&self) -> turso_core::Result<Arc<turso_core::Database>> {
        let encryption = self.cipher.zip(self.key()).map(|(cipher, key)| EncryptionOpts {
            cipher: cipher.name().into(),
            hexkey: hex::encode(key.expose()),
        });
        let options = turso_core::OpenOptions::new(Arc::new(SqliteDialect))
            .db_opts(features().with_encryption(encryption.is_some()))
            .encryption(encryption);
        turso_core::Database::open(
            Arc::new(PlatformIO::new()?),
            self.database.to_str().unwrap(),
            options,
        )
    }

    pub(crate) fn connect_to(&self, engine: &Arc<turso_core::Database>) -> Arc<Connection> {
        let key = self.key().map(|key| EncryptionKey::from_hex_string(&hex::encode(key.expose())));
        engine.connect_with_encryption(key.transpose().unwrap()).unwrap()
    }

    /// The stock engine, in whichever mode the files are.
    pub(crate) fn stock(&self) -> Arc<Connection> {
        self.connect_to(&self.try_stock().unwrap())
    }

    pub(crate) fn stock_mvcc(&self) -> Arc<Connection> {
        let connection = self.stock();
        connection.execute("PRAGMA journal_mode = 'mvcc'").unwrap();
        connection
    }

    pub(crate) fn joined(&self) -> Source {
        Source::open(&self.database).unwrap().with_archive(&self.archive).unwrap()
    }

    pub(crate) fn starting(&self, start: Start) -> StreamOptions {
        let mut options = StreamOptions::new().starting(start);
        (options.reader.key, options.replays_log) = (self.key(), true);
        options
    }

    /// What the archive and the live log hold from `start` on.
    pub(crate) fn history(&self, start: Start) -> Result<History, CdcError> {
        History::read(&self.joined(), self.starting(start))
    }

    /// Oldest first.
    pub(crate) fn manifests(&self) -> Vec<Manifest> {
        let index = Archive::open(&self.archive, None).unwrap().refresh().unwrap();
        assert_eq!(index.damage().count(), 0);
        index.generations.iter().map(|generation| generation.manifest.clone()).collect()
    }

    /// The archive's segments, in order of name.
    pub(crate) fn segments(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> =
            std::fs::read_dir(&self.archive).unwrap().map(|file| file.unwrap().path()).collect();
        files.retain(|file| file.extension().is_some_and(|extension| extension == "segment"));
        // The guard against older releases has a segment's name, with the highest number.
        files.retain(|file| !file.file_name().unwrap().to_string_lossy().starts_with('9'));
        files.sort();
        files
    }

    pub(crate) fn breaks(&self) -> usize {
        self.manifests().windows(2).filter(|pair| !pair[1].continues(&pair[0])).count()
    }
}

fn features() -> DatabaseOpts {
    DatabaseOpts::new().with_views(true).with_vacuum(true).with_generated_columns(true)
}

/// What a stream says of table `t`.
#[derive(Debug, Default)]
pub(crate) struct History {
    /// The rowids of a snapshot's rows and of inserts, in order.
    pub(crate) ids: Vec<i64>,
    /// How many of those came from a snapshot.
    pub(crate) from_snapshot: usize,
    /// The position after each transaction, with the length of `ids` there.
    pub(crate) positions: Vec<(Position, usize)>,
}

impl History {
    pub(crate) fn read(source: &Source, options: StreamOptions) -> Result<Self, CdcError> {
        let (mut stream, mut history) = (ChangeStream::open(source, options)?, Self::default());
        while let Some(step) = stream.next_step()? {
            history.add(step)?;
        }
        Ok(history)
    }

    pub(crate) fn add(&mut self, step: Step<'_>) -> Result<(), CdcError> {
        let Step::Transaction(transaction) = step else { return Ok(()) };
        transaction.for_each_row(|row| {
            let is_new = !matches!(row.action(), RowAction::Update | RowAction::Delete);
            if is_new && row.table().name() == "t" {
                self.ids.push(row.rowid().0);
                self.from_snapshot += usize::from(transaction.is_snapshot());
            }
            Ok::<_, CdcError>(())
        })?;
        self.positions.push((transaction.position(), self.ids.len()));
        Ok(())
    }

    pub(crate) fn end(&self) -> Position {
        self.positions.last().unwrap().0
    }
}

pub(crate) fn insert_sql(id: i64) -> String {
    format!("INSERT INTO t VALUES({id}, '{NOTE}')")
}

/// One commit for each id.
pub(crate) fn insert(connection: &Arc<Connection>, ids: RangeInclusive<i64>) {
    ids.for_each(|id| connection.execute(insert_sql(id)).unwrap());
}

/// One commit for each id, with a checkpoint after every third.
pub(crate) fn insert_with_checkpoints(connection: &Arc<Connection>, ids: RangeInclusive<i64>) {
    for id in ids {
        insert(connection, id..=id);
        if id % 3 == 0 {
            connection.execute(CHECKPOINT).unwrap();
        }
    }
}

pub(crate) fn stored_ids(connection: &Arc<Connection>) -> Vec<i64> {
    let rows = dump::rows(connection, "SELECT id FROM t ORDER BY id").unwrap();
    rows.iter().map(|row| row[0].as_i64().unwrap()).collect()
}

pub(crate) fn ids(range: RangeInclusive<i64>) -> Vec<i64> {
    range.collect()
}
