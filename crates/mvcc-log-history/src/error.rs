use std::error::Error;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use mvcc_log_format::Rowid;
use mvcc_log_reader::ReadError;

/// What kind of failure an error is, for deciding what to do about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read.
    Io,
    /// The source is damaged, or its files do not belong together.
    Corrupt,
    /// The key is missing or wrong.
    Key,
    /// A checkpoint removed changes that were not read yet. A snapshot recovers.
    Gap,
    /// The source was rewound or replaced: the position belongs to another history.
    Diverged,
    /// The log does not name its tables, and only its database file can.
    NeedsDatabase,
    /// The source is sound but cannot be used this way, or passes a limit.
    Unsupported,
    /// The source kept changing for too long to get a consistent picture, or is out of reach. Trying again may work.
    Busy,
}

/// The next step after an error. It displays in a library's terms; an application can word it in its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Remedy {
    /// Give the source's key.
    #[error("give its key")]
    GiveKey,
    /// A database in WAL mode keeps no history of its own.
    #[error("back it up, and read that archive; or take a snapshot of it")]
    ReadBackup,
    /// The application is still setting the database up.
    #[error("wait for that")]
    AwaitSetUp,
    /// A sealed archive needs its key.
    #[error("give its archive key")]
    GiveArchiveKey,
    /// A clear archive cannot be sealed where it is.
    #[error("go without the key, or copy the archive to a sealed one")]
    SealCopy,
    /// A database's key does not encrypt the archive of a plain one.
    #[error("seal the archive with an archive key, or go without a key")]
    SealArchive,
    /// An application must not make a new database in the place of one that has an archive.
    #[error("have it restored first, or move the archive away if the database is no longer wanted")]
    RestoreFirst,
    /// Start again from a snapshot, or join the source with its archive.
    #[error("start again from a snapshot, or join the source with its archive if there is one")]
    TakeSnapshot,
    /// Start again from a snapshot, or declare a single writer, for which the evidence would do.
    #[error(
        "start again from a snapshot, or declare a single writer if writers never overlap and the database has not \
         left MVCC mode"
    )]
    TakeSnapshotOrDeclareSingleWriter,
    /// Start again from a snapshot, and have a backup hold checkpoints that are too quick to watch.
    #[error(
        "start again from a snapshot. If checkpoints are often too quick to watch, read from a backup that holds them"
    )]
    TakeSnapshotOrHoldCheckpoints,
    /// Drop the position, which belongs to another history.
    #[error("start again from a snapshot")]
    StartOver,
    /// Leave the error's table out.
    #[error("leave the table out with a filter")]
    ExcludeTable,
    /// Look at the frames around the error's offset.
    #[error("inspect the frames around it")]
    InspectFrames,
    /// Look at which positions and times the archive holds.
    #[error("choose one that the archive holds")]
    ListArchive,
    /// Choose another output, or allow replacing this one.
    #[error("choose another output, or allow replacing it")]
    Overwrite,
    /// Choose another archive, or let this database take that one over.
    #[error("give each database its own archive, or let this one take it over")]
    Adopt,
    /// Restore the archive's newest state over a database that is behind it, or let that database take it over.
    #[error("restore its newest state over the database, or let the database take it over")]
    CatchUpOrAdopt,
    /// Choose another folder for what waits to be uploaded.
    #[error("choose another staging folder")]
    ChooseStaging,
    /// Give a key for the output.
    #[error("give one for the output")]
    GiveNewKey,
    /// Restore the state before the commit from an archive.
    #[error("restore the state before it from an archive")]
    RestoreBefore,
    /// Give the patterns of hidden columns as the schema spells them now.
    #[error("name each hidden column and table as the schema has it now, or ask to be shown it")]
    NameHiddenColumn,
    /// Accept the stored form of the error's column, or leave it out.
    #[error("accept its stored form, or leave the column or the table out")]
    AcceptStoredForm,
    /// A step that is the same in every application.
    #[error("{0}")]
    Other(&'static str),
}

/// Why a source cannot be read on. It displays the file, the place, the cause and the next step.
#[derive(Debug)]
pub struct HistoryError(Box<Detail>);

#[derive(Debug)]
struct Detail {
    kind: ErrorKind,
    path: PathBuf,
    cause: String,
    remedy: Remedy,
    offset: Option<u64>,
    page: Option<u32>,
    table: Option<String>,
    rowid: Option<Rowid>,
    source: Option<Box<dyn Error + Send + Sync>>,
}

impl From<mvcc_log_store::LocationError> for HistoryError {
    fn from(error: mvcc_log_store::LocationError) -> Self {
        Self::unsupported(Path::new(&error.place), error.cause, error.remedy)
    }
}

impl HistoryError {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file that it concerns.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// What went wrong, without the file and the next step.
    pub fn cause(&self) -> String {
        self.0.cause.clone()
    }

    /// The next step.
    pub fn remedy(&self) -> Remedy {
        self.0.remedy
    }

    /// Where in a log it is: the start of the frame, mostly.
    pub fn offset(&self) -> Option<u64> {
        self.0.offset
    }

    /// The page of a database file that it is on, counted from 1.
    pub fn page(&self) -> Option<u32> {
        self.0.page
    }

    /// The table that it concerns.
    pub fn table(&self) -> Option<&str> {
        self.0.table.as_deref()
    }

    /// The row that it concerns.
    pub fn rowid(&self) -> Option<Rowid> {
        self.0.rowid
    }

    /// The file and the cause, for an application that words the [`remedy`](Self::remedy) itself.
    pub fn problem(&self) -> String {
        let label = if self.0.kind == ErrorKind::Gap { "gap: " } else { "" };
        format!("{}: {label}{}", self.0.path.display(), self.0.cause)
    }

    /// A reader's error about the log at `path`, with its kind and next step.
    #[cold]
    pub fn from_read(path: &Path, error: ReadError) -> Self {
        use ErrorKind::{Corrupt, Diverged, Gap, Io, Key, Unsupported};
        let error = match error {
            ReadError::Io { cause, .. }
                if cause.get_ref().is_some_and(|inner| inner.is::<Self>()) =>
            {
                return Self::io(path)(cause);
            }
            other => other,
        };
        let mut cause = error.to_string();
        let (kind, remedy) = match &error {
            ReadError::Io { .. } => (Io, "check that the file is readable".into()),
            ReadError::Corrupt { offset: 0, .. } => (
                Corrupt,
                "check that this is a Turso database or log (a database cannot be read from a pipe), or restore it \
                 from a backup"
                    .into(),
            ),
            ReadError::Corrupt { next_sound_frame, .. } => {
                cause.extend(next_sound_frame.map(|_| {
                    ". The engine ignores all that follows a bad frame, and its next checkpoint clears it"
                }));
                (Corrupt, Remedy::InspectFrames)
            }
            ReadError::KeyMissing => (Key, Remedy::GiveKey),
            ReadError::WrongKey => (Key, "check the key, and the cipher if you named one".into()),
            ReadError::NotEncrypted => {
                (Key, "leave the cipher out, or check that the log is this database's".into())
            }
            ReadError::OtherGeneration => (Gap, Remedy::TakeSnapshot),
            ReadError::Rewritten { .. } => (Diverged, Remedy::StartOver),
            _ => (
                Unsupported,
                "give the log as a file, not a pipe, or raise the limit in the library's options".into(),
            ),
        };
        let mut converted = Self::new(kind, path, cause, remedy);
        if let ReadError::Io { offset, .. }
        | ReadError::Corrupt { offset, .. }
        | ReadError::Rewritten { offset, .. }
        | ReadError::TooLarge { offset, .. } = error
        {
            converted = converted.at_offset(offset);
        }
        converted.caused_by(error)
    }
}

#[doc(hidden)]
impl HistoryError {
    #[cold]
    pub fn new(
        kind: ErrorKind,
        path: &Path,
        cause: impl fmt::Display,
        remedy: impl Into<Remedy>,
    ) -> Self {
        Self(Box::new(Detail {
            kind,
            path: path.to_owned(),
            cause: cause.to_string(),
            remedy: remedy.into(),
            offset: None,
            page: None,
            table: None,
            rowid: None,
            source: None,
        }))
    }

    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| {
            // Reading an archived log wraps its own error in an `io::Error`, and that one is more precise.
            let error = match error.downcast::<Self>() {
                Ok(own) => return own,
                Err(error) => error,
            };
            let cause = format!("cannot read it: {error}");
            let (kind, remedy) = match error.kind() {
                io::ErrorKind::TimedOut | io::ErrorKind::ConnectionRefused => {
                    (ErrorKind::Busy, "check the address, and try again")
                }
                _ => (ErrorKind::Io, "check the path and its permissions"),
            };
            Self::new(kind, path, cause, remedy).caused_by(error)
        }
    }

    pub fn reading(path: &Path) -> impl Fn(ReadError) -> Self {
        move |error| Self::from_read(path, error)
    }

    pub fn unsupported(path: &Path, cause: impl fmt::Display, remedy: impl Into<Remedy>) -> Self {
        Self::new(ErrorKind::Unsupported, path, cause, remedy)
    }

    pub fn gap(path: &Path, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Gap, path, cause, Remedy::TakeSnapshot)
    }

    pub fn diverged(path: &Path, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Diverged, path, format!("another history: {cause}"), Remedy::StartOver)
    }

    /// A frame does not fit the schema. `cause` goes on from "the frame at offset N".
    pub fn mismatch(path: &Path, offset: u64, cause: impl fmt::Display) -> Self {
        let cause = format!("the frame at offset {offset} {cause}");
        let remedy = "check that the log and the database file belong together";
        Self::new(ErrorKind::Corrupt, path, cause, remedy).at_offset(offset)
    }

    #[cold]
    pub(crate) fn corrupt_page(
        path: &Path,
        page: u32,
        cause: impl fmt::Display,
        remedy: &'static str,
    ) -> Self {
        let cause = format!("corrupt at page {page}: {cause}");
        Self::new(ErrorKind::Corrupt, path, cause, remedy).on_page(page)
    }

    pub(crate) fn too_busy(path: &Path, remedy: &'static str) -> Self {
        Self::new(ErrorKind::Busy, path, "checkpoints kept changing it while it was read", remedy)
    }

    /// A copy with only the kind and the message, for an error that is reported more than once.
    pub fn repeated(&self) -> Self {
        self.with_remedy(self.remedy())
    }

    /// A copy with other advice.
    pub fn with_remedy(&self, remedy: impl Into<Remedy>) -> Self {
        Self::new(self.kind(), self.path(), self.cause(), remedy)
    }

    pub fn at_offset(mut self, offset: u64) -> Self {
        self.0.offset = Some(offset);
        self
    }

    pub(crate) fn on_page(mut self, page: u32) -> Self {
        self.0.page = Some(page);
        self
    }

    pub fn in_table(mut self, table: &str) -> Self {
        self.0.table = Some(table.to_owned());
        self
    }

    pub fn in_row(mut self, rowid: Rowid) -> Self {
        self.0.rowid = Some(rowid);
        self
    }

    pub fn caused_by(mut self, source: impl Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Box::new(source));
        self
    }
}

impl From<&'static str> for Remedy {
    fn from(step: &'static str) -> Self {
        Self::Other(step)
    }
}

impl fmt::Display for HistoryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem(), self.0.remedy)
    }
}

impl Error for HistoryError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

// Lets the error cross `catch_unwind`. That is sound because its boxed source is only ever read.
impl std::panic::UnwindSafe for HistoryError {}
impl std::panic::RefUnwindSafe for HistoryError {}
