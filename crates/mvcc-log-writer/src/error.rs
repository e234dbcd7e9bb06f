use std::io;

use mvcc_log_crypto::CryptoError;
use mvcc_log_format::{FormatError, Rowid, TableId};

/// Why a commit was not built or not written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// Neither the commit's schema rows nor the schema context know a table that has row ops.
    #[error("table id {0} has no name, so a reader could not tell whose rows these are")]
    UnresolvedTable(TableId),
    /// The deleted row is shorter than its table's key layout says.
    #[error("deleted row {rowid} of table id {table} has no value in key slot {slot}")]
    #[non_exhaustive]
    MissingKeyValue {
        /// The table.
        table: TableId,
        /// The row.
        rowid: Rowid,
        /// The slot, counted from 0.
        slot: usize,
    },
    /// A portable commit deletes from `sqlite_schema` without the old record.
    #[error("the delete of sqlite_schema row {0} lacks the old record")]
    MissingSchemaRecord(Rowid),
    /// An op or a payload breaks the format.
    #[error("invalid op: {0}")]
    Format(#[from] FormatError),
    /// An op was refused earlier, so the commit is incomplete.
    #[error("an op of this commit was refused, so it cannot be written")]
    IncompleteCommit,
    /// Sealing failed.
    #[error("cannot seal the frame: {0}")]
    Crypto(#[from] CryptoError),
    /// The file refused.
    #[error("cannot {action} the log: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: &'static str,
        /// The system's error.
        #[source]
        cause: io::Error,
    },
    /// [`LogWriter::create`](crate::LogWriter::create) was given a file with contents.
    #[error("the file is not empty")]
    NotEmpty,
    /// The log has a bad header, or a bad frame with sound frames after it, which appending would destroy.
    #[error("the log is corrupt at offset {offset}")]
    #[non_exhaustive]
    Corrupt {
        /// Where the bad header or frame starts.
        offset: u64,
    },
    /// The log's frames are sealed with another cipher or key, or only one of log and writer is encrypted.
    #[error("the log's frames were not written with this cipher and key")]
    KeyMismatch,
    /// The position to resume from is not a frame boundary of this log.
    #[error("the position is not in this log")]
    PositionMismatch,
    /// The frame that was appended last is neither accepted nor discarded.
    #[error("the previous frame is still pending")]
    FramePending,
    /// There is nothing to accept.
    #[error("no frame is pending")]
    NoFramePending,
    /// A sync failed after frames were accepted, and the system may have dropped them.
    #[error("an earlier sync failed, so accepted frames may be lost; reset or reopen the log")]
    Poisoned,
}

impl WriteError {
    pub(crate) fn io(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, cause }
    }
}
