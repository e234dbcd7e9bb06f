use std::error::Error;
use std::fmt::{self, Display};

use mvcc_log_cdc::{CdcError, Rowid};

use crate::Remedy;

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
#[derive(Debug)]
pub struct ReplicateError(Box<Detail>);

#[derive(Debug)]
struct Detail {
    kind: ErrorKind,
    target: Option<String>,
    cause: String,
    table: Option<String>,
    rowid: Option<Rowid>,
    remedy: Option<Remedy>,
    source: Option<Box<dyn Error + Send + Sync>>,
}

impl ReplicateError {
    /// An error about `target`, for [`Target`](crate::Target) implementations.
    #[cold]
    pub fn new(kind: ErrorKind, target: impl Display, message: impl Display) -> Self {
        Fault::new(kind, message).about(target)
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether waiting may cure it: the target is out of reach, or the source is busy.
    pub fn may_pass(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::Unavailable | ErrorKind::Source(mvcc_log_cdc::ErrorKind::Busy)
        )
    }

    /// The target as it displays; `None` with a [`source_error`](Self::source_error).
    pub fn target(&self) -> Option<&str> {
        self.0.target.as_deref()
    }

    /// What went wrong, without the target and the next step.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// The table that it concerns, if that is known.
    pub fn table(&self) -> Option<&str> {
        self.0.table.as_deref()
    }

    /// The row that it concerns, if that is known.
    pub fn rowid(&self) -> Option<Rowid> {
        self.0.rowid
    }

    /// The target or file and the cause, for an application that words the remedy itself.
    pub fn problem(&self) -> String {
        match self.source_error() {
            Some(error) => error.problem(),
            None => format!("{}: {}", self.target().unwrap_or_default(), self.cause()),
        }
    }

    /// The [`source`](Error::source), if the source could not be read. It has the file, the offset and the remedy.
    pub fn source_error(&self) -> Option<&CdcError> {
        self.source()?.downcast_ref().filter(|_| self.0.target.is_none())
    }

    /// What to do about the target, for a program to act on or to word for its own users.
    pub fn remedy(&self) -> Option<&Remedy> {
        self.0.remedy.as_ref()
    }
}

impl Display for ReplicateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(error) = self.source_error() {
            return error.fmt(f);
        }
        f.write_str(&self.problem())?;
        self.remedy().iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

impl Error for ReplicateError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<CdcError> for ReplicateError {
    #[cold]
    fn from(error: CdcError) -> Self {
        Fault::from(error).0
    }
}

/// An error that does not know its target yet. Each layer adds what it knows, and [`about`](Self::about) completes it.
#[derive(Debug)]
pub(crate) struct Fault(ReplicateError);

impl Fault {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, cause: impl Display) -> Self {
        let (cause, (target, table, rowid, remedy, source)) =
            (cause.to_string(), Default::default());
        Self(ReplicateError(Box::new(Detail { kind, target, cause, table, rowid, remedy, source })))
    }

    pub(crate) fn failed(cause: impl Display) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    pub(crate) fn refused(cause: impl Display) -> Self {
        Self::new(ErrorKind::Refused, cause)
    }

    pub(crate) fn fenced() -> Self {
        Self::new(ErrorKind::Fenced, "fenced: a newer replicator has taken over")
            .advise("run only one for each target")
    }

    pub(crate) fn moved() -> Self {
        Self::new(ErrorKind::Moved, "another replicator has moved it")
    }

    pub(crate) fn newer_format() -> Self {
        Self::refused("it was written by a newer mvcc-log").advise("use that version")
    }

    /// Replaces any earlier remedy.
    pub(crate) fn advise(mut self, remedy: impl Into<Remedy>) -> Self {
        self.detail().remedy = Some(remedy.into());
        self
    }

    pub(crate) fn caused_by(mut self, source: impl Error + Send + Sync + 'static) -> Self {
        self.detail().source = Some(Box::new(source));
        self
    }

    /// Records the table and row, which the cause names already.
    pub(crate) fn at(mut self, table: &str, rowid: Option<Rowid>) -> Self {
        (self.detail().table, self.detail().rowid) = (Some(table.to_owned()), rowid);
        self
    }

    /// Records the table and puts it before the cause, unless a table is known already.
    pub(crate) fn in_table(self, table: &str) -> Self {
        if self.0.table().is_some() {
            return self;
        }
        self.during(format_args!("table {table:?}")).at(table, None)
    }

    /// Puts what was being done before the cause.
    pub(crate) fn during(mut self, what: impl Display) -> Self {
        self.detail().cause = format!("{what}: {}", self.0.cause());
        self
    }

    #[cfg(feature = "postgres")]
    pub(crate) fn into_refusal(mut self) -> Self {
        self.detail().kind = ErrorKind::Refused;
        self
    }

    /// Names the target. An error of the source gets none, since it names its own file.
    #[cold]
    pub(crate) fn about(mut self, target: impl Display) -> ReplicateError {
        if self.0.source_error().is_none() {
            self.detail().target = Some(target.to_string());
        }
        self.0
    }

    fn detail(&mut self) -> &mut Detail {
        &mut self.0.0
    }
}

/// Gives a fault the error's getters, such as `kind` and `cause`.
impl std::ops::Deref for Fault {
    type Target = ReplicateError;

    fn deref(&self) -> &ReplicateError {
        &self.0
    }
}

impl From<ReplicateError> for Fault {
    fn from(error: ReplicateError) -> Self {
        Self(error)
    }
}

impl From<CdcError> for Fault {
    #[cold]
    fn from(error: CdcError) -> Self {
        let mut fault = Self::new(ErrorKind::Source(error.kind()), error.cause());
        (fault.detail().table, fault.detail().rowid) =
            (error.table().map(Into::into), error.rowid());
        fault.caused_by(error)
    }
}
