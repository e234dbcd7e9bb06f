use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_history::{ErrorKind, HistoryError, Remedy};
use mvcc_log_store::{Location, LocationError};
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
    /// Another backup has the archive's lease, and it is not known yet whether that one lives. Try again.
    #[error("{}: {holder} has its lease; waiting to see whether that still runs", path.display())]
    #[non_exhaustive]
    Leased {
        /// The archive.
        path: PathBuf,
        /// Who has it.
        holder: String,
    },
    /// Another backup writes to the archive.
    #[error("{}: {reason}; run one backup for each archive, and give each database its own", path.display())]
    #[non_exhaustive]
    Taken {
        /// The archive.
        path: PathBuf,
        /// Who that is, and where any changes are that were not sent.
        reason: String,
    },
}

impl From<LocationError> for ArchiveError {
    fn from(error: LocationError) -> Self {
        Self::Source(error.into())
    }
}

fn suspects(path: &Path) -> &'static str {
    match Location::is_url(path) {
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

    /// A [`Taken`](Self::Taken) for an archive that this process holds.
    pub fn taken(path: &Path, holder: &str) -> Self {
        Self::Taken {
            path: path.to_owned(),
            reason: format!("another backup writes to this archive: {holder}"),
        }
    }

    /// The error for a standby that has ended its command, since it may lose the archive.
    pub fn fenced(path: &Path) -> Self {
        let reason = "its lease could not be renewed in time, so the command was ended".into();
        Self::Taken { path: path.to_owned(), reason }
    }

    /// The error for work on `path` that was stopped before it had written anything.
    pub(crate) fn interrupted(path: &Path) -> Self {
        Self::refused(path, "interrupted, so nothing was written", "run it again")
    }

    /// Whether waiting may cure it.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Source(error) => matches!(
                error.kind(),
                ErrorKind::Busy | ErrorKind::Io | ErrorKind::Gap | ErrorKind::Corrupt
            ),
            other => matches!(other, Self::Io { .. } | Self::Leased { .. }),
        }
    }

    /// The cause, if it is a store that does not answer or cannot do it now.
    pub(crate) fn outage(&self) -> Option<String> {
        let cause = match self {
            Self::Io { cause, .. } => cause,
            Self::Source(error) => std::error::Error::source(error)?.downcast_ref()?,
            _ => return None,
        };
        matches!(cause.kind(), io::ErrorKind::TimedOut | io::ErrorKind::ConnectionRefused)
            .then(|| cause.to_string())
    }

    /// A [`Refused`](Self::Refused).
    pub fn refused(path: &Path, reason: impl Into<String>, remedy: impl Into<Remedy>) -> Self {
        Self::Refused { path: path.to_owned(), reason: reason.into(), remedy: remedy.into() }
    }
}
