use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_reader::ReaderOptions;

use crate::Position;

/// Where a stream starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest change that the source's logs still hold.
    #[default]
    Log,
    /// With a database's present rows as one transaction. An archive by itself gives those of the oldest base from
    /// which history is unbroken, and then that history.
    Snapshot,
    /// With the present rows as one transaction, also of an archive.
    LatestSnapshot,
    /// After the transaction that gave this position.
    After(Position),
    /// After the last transaction that the source has now.
    Now,
    /// At the first commit that an archive saw at this time or later.
    Since(SystemTime),
}

impl Start {
    pub(crate) fn is_snapshot(self) -> bool {
        matches!(self, Self::Snapshot | Self::LatestSnapshot)
    }
}

/// Says by its name whether a table is wanted.
#[derive(Clone)]
pub struct TableChoice(pub Arc<dyn Fn(&str) -> bool + Send + Sync>);

impl std::fmt::Debug for TableChoice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TableChoice")
    }
}

/// How to read a source's files.
#[derive(Debug, Clone)]
pub struct HistoryOptions {
    /// The position to end at, which has to be ahead in the source's history.
    pub until: Option<Position>,
    /// Wait for more frames instead of ending.
    pub follow: bool,
    /// Cross a checkpoint that was not watched if its boundary is the highest commit timestamp read.
    pub single_writer: bool,
    /// The key, the cipher and the limits on frames.
    pub reader: ReaderOptions,
    /// The most levels of a b-tree.
    pub btree_depth: usize,
    /// How long to try for a look at the database that no checkpoint interrupts.
    pub patience: Duration,
    /// Look at the files this often instead of waking on file events.
    pub poll: Option<Duration>,
    /// Go on across an archive's recorded breaks with a warning. That is for checking it, not for consuming it.
    pub crosses_breaks: bool,
    /// The tables that a snapshot has to have; all if `None`.
    pub tables: Option<TableChoice>,
    /// Reads the SQL of tables whose rows are worked out from pages.
    pub sql: SqlReader,
    /// In WAL mode, makes the latest snapshot that of the generation's start, followed by the commits since, as it always
    /// is in MVCC mode. A consumer that hides columns needs those commits, to follow renames and copies.
    pub wants_recent_commits: bool,
    /// Whether a plan is to have its [`Past`](crate::Past).
    pub wants_past: bool,
    /// Whether a snapshot of a large database at rest may read the file where it is, and fail if that is written.
    pub snapshot_in_place: bool,
    /// Setting this ends any wait.
    pub stop: Arc<AtomicBool>,
}

impl Default for HistoryOptions {
    fn default() -> Self {
        Self {
            until: None,
            follow: false,
            single_writer: false,
            reader: ReaderOptions::new(),
            btree_depth: 64,
            patience: Duration::from_secs(30),
            poll: None,
            tables: None,
            sql: SqlReader {
                key_of: |_| (Vec::new(), false),
                column_count: |_| 0,
                from_sqlite: |_| None,
            },
            wants_recent_commits: false,
            wants_past: false,
            snapshot_in_place: false,
            crosses_breaks: false,
            stop: Arc::default(),
        }
    }
}

impl HistoryOptions {
    pub(crate) fn stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Whether to give up on a read that has been tried again and again since `started`.
    pub(crate) fn gives_up(&self, started: Instant) -> bool {
        started.elapsed() > self.patience || self.stopped()
    }
}

/// How far a stream is through the snapshot or the log that it is reading.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// Bytes read and bytes in all. The total is 0 when it is not known.
    pub fn bytes(&self) -> (u64, u64) {
        (self.done.load(Ordering::Relaxed), self.total.load(Ordering::Relaxed))
    }

    #[doc(hidden)]
    pub fn restart(&self, total: u64) {
        self.total.store(total, Ordering::Relaxed);
        self.set(0);
    }

    #[doc(hidden)]
    pub fn add_one(&self) {
        self.done.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    #[doc(hidden)]
    pub fn set(&self, done: u64) {
        self.done.store(done, Ordering::Relaxed);
    }
}

/// What this crate, which parses no SQL, has to be told of a table in WAL mode.
#[derive(Debug, Clone, Copy)]
pub struct SqlReader {
    /// The places of its primary key in its records, and whether that is the rowid.
    pub key_of: fn(&crate::SchemaEntry) -> (Vec<usize>, bool),
    /// How many columns it stores.
    pub column_count: fn(&crate::SchemaEntry) -> usize,
    /// A statement that SQLite has stored, as Turso needs it to mean the same; `None` if it does already.
    pub from_sqlite: fn(&str) -> Option<String>,
}
