use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_archive::{ArchiveOptions, ArchiveWriter};
use mvcc_log_crypto::{Cipher, Key, Sealer};
use mvcc_log_history::Base;
use turso_core::storage::database::DatabaseFile;
use turso_core::{
    CipherMode, DatabaseOpts, EncryptionContext, EncryptionOpts, IO, PlatformIO, SqliteDialect,
};

use crate::database::engine_key;
use crate::files::{Files, utf8};
use crate::journal::Journal;
use crate::storage::Storage;
use crate::watched::WatchedFile;
use crate::{Database, Error};

/// The engine's cipher needs a page size, although the log has no pages.
const ANY_PAGE_SIZE: usize = 4096;

/// How to open a [`Database`].
#[derive(Clone, Default)]
pub struct OpenOptions {
    archive: Option<PathBuf>,
    archive_options: ArchiveOptions,
    key: Option<Key>,
    cipher: Option<Cipher>,
    features: DatabaseOpts,
    io: Option<Arc<dyn IO>>,
}

impl OpenOptions {
    /// No archive, no encryption, and the engine's default features and I/O.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps every generation of the log in this folder, which is created if need be.
    pub fn archive(self, folder: impl Into<PathBuf>) -> Self {
        Self { archive: Some(folder.into()), ..self }
    }

    /// How the [`archive`](Self::archive) is kept.
    pub fn archive_options(self, archive_options: ArchiveOptions) -> Self {
        Self { archive_options, ..self }
    }

    /// The key of the database, its log and its archive.
    pub fn key(self, key: impl Into<Option<Key>>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// The cipher of a new encrypted database. An existing one tells its own, and this must then agree.
    pub fn cipher(self, cipher: impl Into<Option<Cipher>>) -> Self {
        Self { cipher: cipher.into(), ..self }
    }

    /// The engine's optional features. Passive checkpoints and the multiprocess WAL are refused.
    pub fn features(self, features: DatabaseOpts) -> Self {
        Self { features, ..self }
    }

    /// The I/O layer for the database, its WAL and its log. The archive always uses the file system.
    pub fn io(self, io: Arc<dyn IO>) -> Self {
        Self { io: Some(io), ..self }
    }

    /// Opens or creates the database, recovers it, and puts it in MVCC mode.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Database, Error> {
        let path = path.as_ref();
        self.check(path)?;
        let io = match &self.io {
            Some(io) => io.clone(),
            None => Arc::new(PlatformIO::new().map_err(Error::engine(path))?),
        };
        let files = Arc::new(Files::open(&io, utf8(path)?, self.key.clone())?);
        let image = if files.is_new()? { None } else { Some(files.image()?) };
        let base = image.as_ref().map(|image| image.base()).transpose()?;
        let encryption = self.encryption(path, base.as_ref())?;
        let sealer = encryption.map(|(cipher, key)| Sealer::new(cipher, key)).transpose();
        let sealer = sealer.map_err(|cause| Error::refused(path, cause.to_string()))?;
        let archive = self
            .archive
            .as_ref()
            .map(|folder| ArchiveWriter::open(folder, self.key.clone(), self.archive_options))
            .transpose()?;

        let (writer, damaged_log) = files.open_log(sealer)?;
        let mut journal = Journal::new(files.clone(), writer, archive);
        let is_mvcc = image.is_some_and(|image| image.is_mvcc());
        match (is_mvcc, journal.logged_len()) {
            // A kill between the two cuts of a checkpoint leaves a WAL that the engine refuses beside an empty log.
            (true, 0) if files.has_wal()? => {
                journal.write_header().and_then(|()| journal.sync())?
            }
            (true, _) => {}
            (false, 0) => journal.break_off()?,
            (false, _) => {
                let reason = "it has commits, but its database is new or not in MVCC mode; bring that database \
                              back, or move the log away";
                return Err(Error::refused(files.log_path(), reason));
            }
        }

        let (engine, storage) = self
            .start_engine(io, utf8(path)?, files, journal, encryption)
            .map_err(Error::engine(path))?;
        let database = Database { engine, storage, damaged_log };
        if !database.engine.mvcc_enabled() {
            database
                .connect()?
                .execute("PRAGMA journal_mode = 'mvcc'")
                .map_err(Error::engine(path))?;
        }
        if !database.engine.mvcc_enabled() {
            return Err(Error::refused(path, "the engine did not put it in MVCC mode"));
        }
        database.storage.finish_opening(self.archive.is_some())?;
        Ok(database)
    }

    /// What can be refused before any file is touched.
    fn check(&self, path: &Path) -> Result<(), Error> {
        let text = utf8(path)?;
        let key_len = self.key.as_ref().map(|key| key.expose().len());
        let reason = if self.features.enable_experimental_mvcc_passive_checkpoint {
            "passive checkpoints let commits run beside them, so the log would have no clean cut; turn them off"
        } else if self.features.enable_multiprocess_wal {
            "a log has one writing process; turn the multiprocess WAL off"
        } else if text.is_empty() || text.trim_start_matches("file:").starts_with(":memory:") {
            "a database in memory has no log; give the path of a file"
        } else if path.extension().is_some_and(|extension| extension == "db-log") {
            "that is the name of a log; give the path of its database"
        } else if self.cipher.is_some_and(|cipher| Some(cipher.key_len()) != key_len) {
            "the cipher needs a key: 16 bytes if it has 128 in its name, else 32"
        } else {
            return Ok(());
        };
        Err(Error::refused(path, reason))
    }

    /// `base` is `None` for a new database.
    fn encryption(
        &self,
        path: &Path,
        base: Option<&Base>,
    ) -> Result<Option<(Cipher, &Key)>, Error> {
        let Some(key) = &self.key else { return Ok(None) };
        let reason = match (base.map(|base| base.cipher), self.cipher) {
            (None, Some(cipher)) | (Some(Some(cipher)), None) => return Ok(Some((cipher, key))),
            (Some(Some(found)), Some(named)) if found == named => return Ok(Some((found, key))),
            (Some(Some(found)), Some(named)) => {
                format!("it is encrypted with {found}, not {named}; leave the cipher out")
            }
            (Some(None), _) => {
                "it is not encrypted, so its commits would not be; leave the key out".into()
            }
            (None, None) => "a new encrypted database needs a cipher as well as a key".into(),
        };
        Err(Error::refused(path, reason))
    }

    fn start_engine(
        &self,
        io: Arc<dyn IO>,
        path: &str,
        files: Arc<Files>,
        journal: Journal,
        encryption: Option<(Cipher, &Key)>,
    ) -> turso_core::Result<(Arc<turso_core::Database>, Arc<Storage>)> {
        let context = encryption.map(|(cipher, key)| {
            let mode = CipherMode::try_from(cipher.name())?;
            EncryptionContext::new(mode, &engine_key(key)?, ANY_PAGE_SIZE)
        });
        let storage = Arc::new(Storage::new(files, journal, context.transpose()?)?);
        let options = turso_core::OpenOptions::new(Arc::new(SqliteDialect))
            .db_opts(self.features.with_encryption(encryption.is_some()))
            .encryption(encryption.map(|(cipher, key)| EncryptionOpts {
                cipher: cipher.name().to_owned(),
                hexkey: hex::encode(key.expose()),
            }))
            .storage(Arc::new(DatabaseFile::new(Arc::new(WatchedFile(storage.clone())))))
            .durable_storage(storage.clone() as Arc<_>);
        Ok((turso_core::Database::open(io, path, options)?, storage))
    }
}

impl std::fmt::Debug for OpenOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenOptions")
            .field("archive", &self.archive)
            .field("cipher", &self.cipher)
            .finish_non_exhaustive()
    }
}
