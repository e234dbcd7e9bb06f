use std::fmt::Display;

use mvcc_log_cdc::CdcError;

/// What kind of failure a [`ReplicateError`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The source cannot be read on.
    Source(mvcc_log_cdc::ErrorKind),
    /// The target is locked or out of reach. A follower tries again.
    Unavailable,
    /// Another replicator moved the target after its state was read. The run starts again from the new state.
    Moved,
    /// A newer replicator has taken over.
    Fenced,
    /// The target holds other data, or does not fit the options. It was left untouched.
    Refused,
    /// The target's own bookkeeping is damaged.
    Corrupt,
    /// A change could not be applied.
    Failed,
}

/// Why replication stopped. The message gives the target or file, the cause and the next step, and no password.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ReplicateError {
    kind: ErrorKind,
    message: Box<str>,
}

impl ReplicateError {
    /// An error about `target`, for [`Target`](crate::Target) implementations.
    #[cold]
    pub fn new(kind: ErrorKind, target: impl Display, message: impl Display) -> Self {
        Self { kind, message: format!("{target}: {message}").into() }
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn fenced(target: impl Display) -> Self {
        Self::new(
            ErrorKind::Fenced,
            target,
            "fenced: a newer replicator has taken over; run only one for each target",
        )
    }

    pub(crate) fn moved(target: impl Display) -> Self {
        Self::new(ErrorKind::Moved, target, "another replicator has moved it")
    }
}

impl From<CdcError> for ReplicateError {
    #[cold]
    fn from(error: CdcError) -> Self {
        Self { kind: ErrorKind::Source(error.kind()), message: error.to_string().into() }
    }
}
