//! What a service tells its owner.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use mvcc_log_archive::{ArchiveError, BackupEvent, Kept};
use mvcc_log_replicate::{Event, ReplicateError};

/// Hears of what happens in a [`Service`](crate::Service), on the service's threads.
pub trait Observer: Send + Sync {
    /// Something that a person should hear of.
    fn hear(&self, part: &Part, report: Report);

    /// Words an error for reports, for health, and for the targets that record it.
    fn explain(&self, failure: Failure) -> String;
}

/// A database's backup, or one of its targets.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Part {
    /// The database's label.
    pub database: String,
    /// The target's address, or `backup`.
    pub name: String,
}

impl Part {
    /// The backup of the database with this label.
    pub fn backup(label: &str) -> Self {
        Self { database: label.into(), name: "backup".into() }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.database, self.name)
    }
}

/// Something that a person should hear of.
#[derive(Debug)]
pub enum Report {
    /// An event of a backup.
    Backup(BackupEvent),
    /// An event of a target. A warning comes once, however often the target's stream is opened.
    Target(Event),
    /// A single backup waits for another's lease.
    Waiting(ArchiveError),
    /// The process with this name has the archive, so the database only follows it.
    StandingBy(String),
    /// Nobody has the archive any more, and the database is up to date.
    TakingOver,
    /// A standby cannot follow for now, and so cannot take over.
    Behind(ArchiveError),
    /// A database had something that its archive lacks, and has been brought to the archive's state.
    Kept(Kept),
    /// A missing database was restored, or has got more since.
    Restored,
    /// A database is missing, and this archive has nothing to restore, so the application starts with none.
    NothingToRestore(PathBuf),
    /// Checkpoints cannot be held, for this reason, so databases are only followed.
    Unheld(io::Error),
    /// A checkpoint went by under the command without being held.
    UnheldCheckpoint,
    /// The command has run for some seconds, or has ended, and for this reason there is no database to back up.
    NoDatabase(ArchiveError),
    /// The part has failed with a new error, and will be tried again.
    Failed(String),
    /// It works again after [`Failed`](Self::Failed) or [`Behind`](Self::Behind).
    Recovered,
}

/// An error of either job.
#[derive(Debug)]
pub enum Failure {
    /// A backup's.
    Backup(ArchiveError),
    /// A target's.
    Target(ReplicateError),
}

/// The current lag, counts and failure of a [`Part`]. The counts are since it was started.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Status {
    /// The backup or target that this is about.
    pub part: Part,
    /// Why it is failing.
    pub failure: Option<String>,
    /// Its failed attempts.
    pub errors: u64,
    /// A backup's breaks, or the gaps that a target has bridged.
    pub gaps: u64,
    /// Since when it has lacked a commit. A target also lacks what its backup lacks.
    pub behind_since: Option<SystemTime>,
    /// The length of the frames that it lacks.
    pub behind_bytes: u64,
    /// When it last took a commit.
    pub last_commit_at: Option<SystemTime>,
    /// For a target, the rows that it has committed, those of snapshots among them.
    pub rows: Option<u64>,
    /// For a backup, a time up to which it can restore every commit.
    pub complete_at: Option<SystemTime>,
    /// For a backup, since when its newest commit has waited for the pages that a restore needs.
    pub lacks_pages_since: Option<SystemTime>,
    /// For a backup with durable commits, how long the oldest of those has waited for the archive.
    pub commit_wait: Option<Duration>,
    /// For a backup, how long the application has waited in checkpoints.
    pub held: Option<Duration>,
}

impl Status {
    /// Counts a backup's event if it is a gap in the archive.
    pub(crate) fn count_gap(&mut self, event: &BackupEvent) {
        self.gaps +=
            u64::from(matches!(event, BackupEvent::Break { .. } | BackupEvent::Fork { .. }));
    }

    /// Counts a failure, and reports it unless it is the last one again.
    pub(crate) fn fail(&mut self, failure: Failure, observer: &dyn Observer) {
        let message = observer.explain(failure);
        self.errors += 1;
        if self.failure.replace(message.clone()).as_ref() != Some(&message) {
            observer.hear(&self.part, Report::Failed(message));
        }
    }
}
