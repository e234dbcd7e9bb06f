use std::path::Path;

use mvcc_log_cdc::CdcError;
use rusqlite::ErrorCode;

use crate::{ErrorKind, ReplicateError};

/// An error that does not know its file yet.
pub(super) enum Fault {
    /// SQLite's error, and what it was about if that is known.
    Sqlite(Box<rusqlite::Error>, String),
    Message(ErrorKind, String),
    Other(ReplicateError),
}

pub(super) const REPAIR: &str = "repair the replica with --resync";

impl Fault {
    #[cold]
    pub(super) fn failed(message: String) -> Self {
        Self::Message(ErrorKind::Failed, message)
    }

    #[cold]
    pub(super) fn during(self, what: impl std::fmt::Display) -> Self {
        match self {
            Self::Sqlite(error, _) => Self::Sqlite(error, format!("{what}: ")),
            other => other,
        }
    }

    #[cold]
    pub(super) fn about(self, path: &Path) -> ReplicateError {
        let (kind, message) = match self {
            Self::Other(error) => return error,
            Self::Message(kind, message) => (kind, message),
            Self::Sqlite(error, what) => {
                let (kind, advice) = match error.sqlite_error_code() {
                    Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => (
                        ErrorKind::Unavailable,
                        "another program holds its write lock; end that, and run again",
                    ),
                    Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
                        (ErrorKind::Unavailable, "check the disk and its free space, and run again")
                    }
                    Some(ErrorCode::NotADatabase) => (
                        ErrorKind::Refused,
                        "it holds other data, and is left as it is; choose another target",
                    ),
                    Some(
                        ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied,
                    ) => (
                        ErrorKind::Refused,
                        "check that its folder exists, and that both can be written",
                    ),
                    Some(ErrorCode::DatabaseCorrupt) => {
                        (ErrorKind::Corrupt, "delete the replica, and run again")
                    }
                    _ => (
                        ErrorKind::Failed,
                        "repair the replica with --resync; if it fails again, SQLite cannot hold this, so add --exclude for the table",
                    ),
                };
                (kind, format!("{what}{error}; {advice}"))
            }
        };
        ReplicateError::new(kind, path.display(), message)
    }
}

impl From<rusqlite::Error> for Fault {
    #[cold]
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(Box::new(error), String::new())
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Message(ErrorKind::Refused, format!("{error}; check the path and its permissions"))
    }
}

impl From<CdcError> for Fault {
    fn from(error: CdcError) -> Self {
        Self::Other(error.into())
    }
}

impl From<mvcc_log_ledger::Error> for Fault {
    fn from(error: mvcc_log_ledger::Error) -> Self {
        match error {
            mvcc_log_ledger::Error::Sqlite(error) => error.into(),
            mvcc_log_ledger::Error::Busy => {
                Self::Message(ErrorKind::Unavailable, error.to_string())
            }
            _ => Self::Message(
                ErrorKind::Corrupt,
                format!("its ledger: {error}; delete the replica, and run again"),
            ),
        }
    }
}
