use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_history::{HistoryError, Remedy};
use mvcc_log_writer::WriteError;

/// Why a log was not converted, archived or pruned.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArchiveError {
    /// The source or the archive cannot be read.
    #[error(transparent)]
    Source(#[from] HistoryError),
    /// A frame cannot be built or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// The file that it was for.
        path: PathBuf,
        /// The writer's error.
        #[source]
        cause: WriteError,
    },
    /// The file system or the store refused.
    #[error("{}: cannot write it: {cause}; check {}", path.display(), suspects(path))]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        #[source]
        cause: io::Error,
    },
    /// Going on would destroy something, so nothing was done.
    #[error("{}: {reason}; {remedy}", path.display())]
    #[non_exhaustive]
    Refused {
        /// The file or folder.
        path: PathBuf,
        /// Why.
        reason: String,
        /// What to do.
        remedy: Remedy,
    },
}

fn suspects(path: &Path) -> &'static str {
    match mvcc_log_store::Location::is_url(path) {
        true => "the server, its address and the credentials",
        false => "the folder's permissions and free space",
    }
}

impl ArchiveError {
    /// Makes errors of the file system into errors about `path`.
    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn write(path: &Path) -> impl Fn(WriteError) -> Self {
        move |cause| Self::Write { path: path.to_owned(), cause }
    }

    /// A [`Refused`](Self::Refused).
    pub fn refused(path: &Path, reason: impl Into<String>, remedy: impl Into<Remedy>) -> Self {
        Self::Refused { path: path.to_owned(), reason: reason.into(), remedy: remedy.into() }
    }
}
