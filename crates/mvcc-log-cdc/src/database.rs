//! A database file with its schema as [`SchemaObject`]s, for code inside the engine's process.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use mvcc_log_history as history;
use mvcc_log_reader::ReadAt;

use crate::{CdcError, Cipher, CommitTs, SchemaObject, StreamOptions};

/// A database's schema and replay boundary as of its last checkpoint.
#[derive(Debug, Clone)]
pub struct Base {
    stored: history::Base,
    objects: Vec<SchemaObject>,
}

impl Base {
    /// Every row of `sqlite_schema`, reserved ones included.
    pub fn objects(&self) -> &[SchemaObject] {
        &self.objects
    }

    /// Frames with a commit timestamp up to this are in the database file already.
    pub fn boundary(&self) -> CommitTs {
        self.stored.boundary
    }

    /// The cipher of an encrypted database.
    pub fn cipher(&self) -> Option<Cipher> {
        self.stored.cipher
    }

    /// Whether there is nothing for a snapshot to give.
    pub fn is_empty(&self) -> bool {
        self.stored.is_empty()
    }

    #[doc(hidden)]
    pub fn stored(&self) -> &history::Base {
        &self.stored
    }
}

/// A database that nothing is writing to, read through handles that the caller owns.
///
/// This is for code inside the engine's process, where closing any descriptor of a database file drops the engine's
/// lock on it. Everyone else uses [`Source`](crate::Source), which copes with a running engine.
pub struct DatabaseImage(history::DatabaseImage);

impl DatabaseImage {
    /// Reads the header and the WAL. `path` is for messages only.
    pub fn new(
        path: &Path,
        file: Arc<dyn ReadAt>,
        wal: Option<Arc<dyn ReadAt>>,
        options: &StreamOptions,
    ) -> Result<Self, CdcError> {
        history::DatabaseImage::new(path, file, wal, &options.for_history()).map(Self)
    }

    /// Whether the database is in MVCC mode, the only one with a log.
    pub fn is_mvcc(&self) -> bool {
        self.0.is_mvcc()
    }

    /// The length of the database as one file.
    pub fn byte_len(&self) -> u64 {
        self.0.byte_len()
    }

    /// Writes the database as one file that needs no WAL. Encrypted pages stay encrypted.
    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        self.0.copy_to(out)
    }

    /// Reads the schema and the boundary, and no other pages.
    pub fn base(&self) -> Result<Base, CdcError> {
        let stored = self.0.base()?;
        Ok(Base { objects: SchemaObject::all_of(&stored.schema), stored })
    }

    #[doc(hidden)]
    pub fn pages(&self) -> &history::DatabaseImage {
        &self.0
    }
}
