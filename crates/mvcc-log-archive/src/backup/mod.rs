//! Backs a live database up from outside its process.

mod attach;
mod audit;
mod chores;
mod ending;
mod job;
mod outbox;
mod progress;
mod session;
mod upkeep;
mod upload;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use mvcc_log_history::archive::Archive;
use mvcc_log_history::{HistoryError, Position, Warning};
use mvcc_log_reader::{Key, ReaderOptions};

pub(crate) use self::attach::share_a_table;
pub use self::audit::report_damage;
pub use self::chores::{Chores, Wake};
pub use self::job::{Backup, Outlook, Pause, is_blank, missing_database};
pub(crate) use self::outbox::staging_folder;
pub use self::progress::BackupStatus;
use crate::{ArchiveError, ArchiveOptions, Clock, Pulses};

/// While commits keep coming, they are saved this often by default. A staging folder never waits longer.
const SAVE_INTERVAL: Duration = Duration::from_millis(400);
/// How often a backup at rest confirms that it has every commit.
const CHECK_AT_REST: Duration = Duration::from_secs(30);

/// How to back up.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BackupOptions {
    /// The key of an encrypted database, and the limits on frames.
    pub reader: ReaderOptions,
    /// A key of 32 bytes that seals the archive.
    pub archive_key: Option<Key>,
    /// When bases are taken.
    pub archive: ArchiveOptions,
    /// How long it goes on.
    pub mode: BackupMode,
    /// How often the archive gets new commits; every 400 ms by default, and at least every hour.
    pub interval: Duration,
    /// Look at the files this often instead of waking on file events, which network file systems lack.
    pub poll: Option<Duration>,
    /// Prune as it goes, keeping what it takes to restore to any time within this long.
    pub retain: Option<Duration>,
    /// Where segments wait for a remote store; beside the database by default. It has to outlast a restart.
    pub staging: Option<PathBuf>,
    /// Go on even if the database is behind the archive, or seems to be another. That begins a timeline.
    pub adopt: bool,
    /// How long a writer that has gone silent keeps a remote archive; 15 seconds by default.
    pub lease: Duration,
    /// First restore the database if it is missing. The service acts on this, on `is_standby` and on `is_durable`.
    pub restores: bool,
    /// Follow the archive while another backup has it, and end the command if the lease cannot be renewed.
    pub is_standby: bool,
    /// Let each of the command's commits return only once the archive has it.
    pub is_durable: bool,
    /// The archive as a [`Standby`](crate::Standby) has read it, which then need not be read again.
    #[doc(hidden)]
    pub known: Option<Archive>,
    /// What renews the lease. Backups that share it share that cost.
    pub pulses: Arc<Pulses>,
    #[doc(hidden)]
    pub clock: Clock,
    /// Whether a base that is under way is completed at the end, although restores can do without. True by default.
    pub finishes_base: bool,
    /// Setting this ends the backup once all that it has seen is stored, and leaves such a base unfinished.
    pub stop: Arc<AtomicBool>,
}

/// How long a backup goes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackupMode {
    /// Until the archive has what the database has now.
    Once,
    /// Until it is ended.
    Follow,
    /// Until it is ended, beside an application that may have yet to create the database.
    AwaitAndFollow,
}

impl Default for BackupOptions {
    fn default() -> Self {
        Self {
            reader: ReaderOptions::new(),
            archive: ArchiveOptions::new(),
            mode: BackupMode::Once,
            interval: SAVE_INTERVAL,
            poll: None,
            retain: None,
            staging: None,
            adopt: false,
            archive_key: None,
            restores: false,
            is_standby: false,
            is_durable: false,
            known: None,
            lease: Duration::from_secs(15),
            pulses: Arc::default(),
            clock: Clock::default(),
            finishes_base: true,
            stop: Arc::default(),
        }
    }
}

impl BackupOptions {
    /// A longer [`interval`](Self::interval) counts as this.
    pub const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);

    /// Once, with no key.
    pub fn new() -> Self {
        Self::default()
    }
}

/// Something that has happened in a backup.
#[derive(Debug)]
#[non_exhaustive]
pub enum BackupEvent {
    /// A warning about the database's files.
    Source(Warning),
    /// Commits were missed, for this reason. The state after them is stored, and they are not.
    #[non_exhaustive]
    Break {
        /// The reason.
        cause: String,
    },
    /// The database was set back, or is another. The archive keeps the timeline that it leaves.
    #[non_exhaustive]
    Fork {
        /// The number of the new one.
        timeline: u64,
    },
    /// The newest commit cannot be restored, until [`Restorable`](Self::Restorable) says otherwise.
    Unrestorable(HistoryError),
    /// It can be again.
    Restorable,
    /// The engine changed an object's SQL with no commit. Restores lose nothing, but a stream of changes has a gap.
    Redefined,
    /// Something failed that is not tried again, and the backup goes on.
    Trouble(ArchiveError),
    /// The archive has more, or is known to be up to date for the first time.
    #[non_exhaustive]
    Stored {
        /// The length of the new frames.
        bytes: u64,
        /// When the first of them was seen.
        seen_at: SystemTime,
    },
}

impl fmt::Display for BackupEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(warning) => warning.fmt(f),
            Self::Break { cause } => {
                write!(f, "break: {cause}; the archive goes on from the state after it")
            }
            Self::Fork { timeline } => write!(
                f,
                "fork: the database does not go on from the archive's last commit, so timeline {timeline} begins after a break; the earlier one can still be restored"
            ),
            Self::Unrestorable(error) => write!(f, "the newest commit cannot be restored: {error}"),
            Self::Restorable => f.write_str("the newest commit can be restored again"),
            Self::Redefined => f.write_str(
                "VACUUM or a checkpoint has changed the schema's SQL with no commit; restores lose nothing, but consumers of changes need a snapshot there",
            ),
            Self::Trouble(error) => write!(f, "{error}; the backup goes on"),
            Self::Stored { bytes, .. } => write!(f, "stored {bytes} bytes of log"),
        }
    }
}

/// What a backup reached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupReport {
    /// The archive's newest position; `None` if it is still empty.
    pub position: Option<Position>,
    /// The breaks that this run recorded, forks among them.
    pub breaks: u64,
}
