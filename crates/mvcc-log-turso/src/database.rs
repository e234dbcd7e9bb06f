use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_crypto::Key;
use turso_core::{Connection, EncryptionKey};
use zeroize::Zeroizing;

use crate::Error;
use crate::storage::Storage;

/// An open database in MVCC mode. It closes, without a checkpoint, once its clones and connections are all dropped.
#[derive(Clone)]
pub struct Database {
    pub(crate) engine: Arc<turso_core::Database>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) damaged_log: Option<PathBuf>,
}

impl Database {
    /// A connection that has the key, and whose commits carry what `set_mvcc_log_meta` was given.
    pub fn connect(&self) -> Result<Arc<Connection>, Error> {
        let files = &self.storage.files;
        let connection = files
            .key
            .as_ref()
            .map(engine_key)
            .transpose()
            .and_then(|key| self.engine.connect_with_encryption(key))
            .map_err(Error::engine(&files.path))?;
        connection.set_portable_logical_changes_enabled(true);
        Ok(connection)
    }

    /// The engine's own handle. Commits of connections made from it are portable too, but carry no metadata.
    pub fn engine(&self) -> &Arc<turso_core::Database> {
        &self.engine
    }

    /// Why archiving last failed, unless a checkpoint has been archived since.
    ///
    /// Watch this: the engine reports nothing when an automatic checkpoint fails, and the log grows meanwhile.
    pub fn archive_failure(&self) -> Option<Arc<Error>> {
        match self.storage.journal() {
            Ok(journal) => journal.archive_failure.clone(),
            Err(error) => Some(Arc::new(error)),
        }
    }

    /// A copy of the log as it was found, if it had sound frames after a bad one. Recovery ends at the bad frame.
    pub fn damaged_log(&self) -> Option<&Path> {
        self.damaged_log.as_deref()
    }
}

impl std::fmt::Debug for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Database").field("path", &self.storage.files.path).finish_non_exhaustive()
    }
}

pub(crate) fn engine_key(key: &Key) -> turso_core::Result<EncryptionKey> {
    EncryptionKey::from_hex_string(&Zeroizing::new(hex::encode(key.expose())))
}
