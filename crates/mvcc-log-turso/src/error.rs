use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_archive::ArchiveError;
use mvcc_log_cdc::CdcError;
use mvcc_log_writer::WriteError;
use turso_core::LimboError;

/// Why a database was not opened, or its history not kept. A statement reports these as the engine's own errors.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The engine refused.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Engine {
        /// The database.
        path: PathBuf,
        /// The engine's error.
        #[source]
        cause: LimboError,
    },
    /// The database or its log cannot be read, or the key is wrong.
    #[error(transparent)]
    Read(#[from] CdcError),
    /// The log cannot be written, or a frame not built.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// The log.
        path: PathBuf,
        /// The writer's error.
        #[source]
        cause: WriteError,
    },
    /// The archive cannot be written.
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    /// The file system refused.
    #[error("{}: {cause}; check the path and its permissions", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        #[source]
        cause: io::Error,
    },
    /// This process has the database open already.
    #[error("{}: this process has it open already, or another database that shares its log; connect to that one", path.display())]
    #[non_exhaustive]
    AlreadyOpen {
        /// The database.
        path: PathBuf,
    },
    /// Going on would break a guarantee, so nothing was done.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Refused {
        /// The database or its log.
        path: PathBuf,
        /// Why, and what to do.
        reason: String,
    },
}

impl Error {
    pub(crate) fn engine(path: &Path) -> impl Fn(LimboError) -> Self {
        move |cause| Self::Engine { path: path.to_owned(), cause }
    }

    pub(crate) fn write(path: &Path) -> impl Fn(WriteError) -> Self {
        move |cause| Self::Write { path: path.to_owned(), cause }
    }

    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn refused(path: &Path, reason: impl Into<String>) -> Self {
        Self::Refused { path: path.to_owned(), reason: reason.into() }
    }

    /// The form in which a statement reports it.
    pub(crate) fn for_engine(&self) -> LimboError {
        LimboError::ExtensionError(self.to_string())
    }
}
