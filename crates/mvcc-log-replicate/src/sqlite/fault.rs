//! What SQLite's and the ledger's errors mean for a run.

use rusqlite::ErrorCode;

use crate::error::Fault;
use crate::{ErrorKind, Remedy};

/// Whether someone has taken a table or column out of the replica.
pub(super) fn is_lacking(error: &rusqlite::Error) -> bool {
    let message = error.to_string();
    ["no such table", "no such column", "has no column named"]
        .iter()
        .any(|words| message.contains(words))
}

/// The replica's file or its own tables are not as we left them.
pub(super) fn damaged(cause: impl std::fmt::Display) -> Fault {
    Fault::new(ErrorKind::Corrupt, cause).advise("delete the replica, and run again")
}

pub(super) fn unreachable_path(error: std::io::Error) -> Fault {
    Fault::refused(&error).advise("check the path and its permissions").caused_by(error)
}

impl Fault {
    /// SQLite's error, if that is the cause.
    pub(super) fn sqlite_error(&self) -> Option<&rusqlite::Error> {
        std::error::Error::source(&**self)?.downcast_ref()
    }
}

impl From<rusqlite::Error> for Fault {
    #[cold]
    fn from(error: rusqlite::Error) -> Self {
        let unavailable = || Self::new(ErrorKind::Unavailable, &error);
        let fault = match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => unavailable()
                .advise("another program holds its write lock; end that, and run again"),
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
                unavailable().advise("check the disk and its free space, and run again")
            }
            Some(ErrorCode::NotADatabase) => Self::refused(&error)
                .advise("it holds other data, and is left as it is; choose another target"),
            Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => {
                Self::refused(&error)
                    .advise("check that its folder exists, and that both can be written")
            }
            Some(ErrorCode::DatabaseCorrupt) => damaged(&error),
            // A resync removes rows that are in the way, makes tables again, and gives up constraints that rows break.
            Some(ErrorCode::ConstraintViolation) => Self::failed(&error).advise(Remedy::Resync),
            _ if is_lacking(&error) => Self::failed(&error).advise(Remedy::Resync),
            _ => Self::failed(&error).advise(Remedy::Exclude),
        };
        fault.caused_by(error)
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
