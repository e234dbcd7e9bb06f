//! What SQLite's and the ledger's errors mean for a run.

use rusqlite::ErrorCode;

use crate::error::Fault;
use crate::{ErrorKind, Remedy};

const REBUILD: &str = "delete the replica, and run again";

/// Whether someone has taken a table or column out of the replica.
pub(super) fn is_lacking(error: &rusqlite::Error) -> bool {
    let message = error.to_string();
    ["no such table", "no such column", "has no column named"]
        .iter()
        .any(|words| message.contains(words))
}

/// The replica's own tables are not as we left them.
pub(super) fn damaged(cause: impl std::fmt::Display) -> Fault {
    Fault::new(ErrorKind::Corrupt, cause).advise(REBUILD)
}

pub(super) fn unreachable_path(error: std::io::Error) -> Fault {
    Fault::refused(&error).advise("check the path and its permissions").caused_by(error)
}

impl From<rusqlite::Error> for Fault {
    #[cold]
    fn from(error: rusqlite::Error) -> Self {
        let (kind, remedy) = match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => (
                ErrorKind::Unavailable,
                "another program holds its write lock; end that, and run again".into(),
            ),
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
                (ErrorKind::Unavailable, "check the disk and its free space, and run again".into())
            }
            Some(ErrorCode::NotADatabase) => (
                ErrorKind::Refused,
                "it holds other data, and is left as it is; choose another target".into(),
            ),
            Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => (
                ErrorKind::Refused,
                "check that its folder exists, and that both can be written".into(),
            ),
            Some(ErrorCode::DatabaseCorrupt) => (ErrorKind::Corrupt, REBUILD.into()),
            // A resync removes rows that are in the way, makes tables again, and gives up constraints that rows break.
            Some(ErrorCode::ConstraintViolation) => (ErrorKind::Failed, Remedy::Resync),
            _ if is_lacking(&error) => (ErrorKind::Failed, Remedy::Resync),
            _ => (ErrorKind::Failed, Remedy::Exclude),
        };
        Self::new(kind, &error).advise(remedy).caused_by(error)
    }
}

impl From<mvcc_log_ledger::Error> for Fault {
    fn from(error: mvcc_log_ledger::Error) -> Self {
        match error {
            mvcc_log_ledger::Error::Sqlite(error) => error.into(),
            mvcc_log_ledger::Error::Busy => {
                Self::new(ErrorKind::Unavailable, &error).caused_by(error)
            }
            _ => damaged(format_args!("its ledger: {error}")).caused_by(error),
        }
    }
}
