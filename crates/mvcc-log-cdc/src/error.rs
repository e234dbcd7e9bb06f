use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_reader::ReadError;

/// What kind of failure a [`CdcError`] is, for deciding what to do about it.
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
    /// The source kept changing for too long to get a consistent picture. Trying again may work.
    Busy,
}

/// Why a source cannot be read on. The message gives the file, the place, the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("{}: {}", .0.path.display(), .0.message)]
pub struct CdcError(Box<Detail>);

#[derive(Debug)]
struct Detail {
    kind: ErrorKind,
    path: PathBuf,
    message: String,
}

impl CdcError {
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
        let message = self.0.message.strip_prefix("gap: ").unwrap_or(&self.0.message);
        message.rsplit_once("; ").map_or(message, |(cause, _)| cause).to_owned()
    }

    /// A reader's error about the log at `path`, with its kind and next step.
    #[cold]
    pub fn from_read(path: &Path, error: ReadError) -> Self {
        let (kind, advice) = match &error {
            ReadError::Io { .. } => (ErrorKind::Io, "check that the file is readable"),
            ReadError::Corrupt { offset: 0, .. } => (
                ErrorKind::Corrupt,
                "check that this is a Turso database or log (a database cannot be read from a pipe), or restore it from a backup",
            ),
            ReadError::Corrupt { next_sound_frame: Some(_), .. } => (
                ErrorKind::Corrupt,
                "`mvcc-log inspect --frames` shows both sides of the damage. The engine ignores all that follows \
                 a bad frame, and its next checkpoint clears it",
            ),
            ReadError::Corrupt { .. } => {
                (ErrorKind::Corrupt, "`mvcc-log inspect --frames` shows the frames around it")
            }
            ReadError::KeyMissing => (ErrorKind::Key, GIVE_KEY),
            ReadError::WrongKey => {
                (ErrorKind::Key, "check the key, and the cipher if you named one")
            }
            ReadError::NotEncrypted => {
                (ErrorKind::Key, "leave the cipher out, or check that the log is this database's")
            }
            ReadError::OtherGeneration => (ErrorKind::Gap, TAKE_SNAPSHOT),
            ReadError::Rewritten { .. } => (ErrorKind::Diverged, START_OVER),
            _ => (
                ErrorKind::Unsupported,
                "give the log as a file, not a pipe, or raise the limit in the library's options",
            ),
        };
        Self::new(kind, path, format!("{error}; {advice}"))
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, path: &Path, message: impl Into<String>) -> Self {
        Self(Box::new(Detail { kind, path: path.to_owned(), message: message.into() }))
    }

    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| {
            Self::new(
                ErrorKind::Io,
                path,
                format!("cannot read it: {cause}; check the path and its permissions"),
            )
        }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(ReadError) -> Self {
        move |error| Self::from_read(path, error)
    }

    pub(crate) fn gap(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::Gap, path, format!("gap: {cause}; {TAKE_SNAPSHOT}"))
    }

    pub(crate) fn diverged(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::Diverged, path, format!("another history: {cause}; {START_OVER}"))
    }

    pub(crate) fn mismatch(path: &Path, offset: u64, cause: impl std::fmt::Display) -> Self {
        let advice = "check that the log and the database file belong together";
        Self::new(
            ErrorKind::Corrupt,
            path,
            format!("the frame at offset {offset} {cause}; {advice}"),
        )
    }
}

pub(crate) const GIVE_KEY: &str = "give its key with --key-file or MVCC_LOG_KEY";
const TAKE_SNAPSHOT: &str = "start again from the database file with --snapshot or --on-gap snapshot, or add --archive if there is one";
const START_OVER: &str = "start again with --snapshot, or with --resync for a replica";
