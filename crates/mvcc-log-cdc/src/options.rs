use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use mvcc_log_reader::ReaderOptions;

use crate::{Position, TableFilter};

/// Where a stream starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest change that the source's logs still hold.
    #[default]
    Log,
    /// With the database's contents as one transaction, and then the log. In an archive, this is the oldest base
    /// from which history is unbroken.
    Snapshot,
    /// The same, but from the newest contents that will do: the shortest way to the end.
    LatestSnapshot,
    /// After the transaction that gave this position.
    After(Position),
}

/// What a stream does when a checkpoint has removed changes that it had not read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnGap {
    /// End with [`ErrorKind::Gap`](crate::ErrorKind::Gap).
    #[default]
    Fail,
    /// Give [`Step::Gap`](crate::Step::Gap) and go on with a fresh snapshot.
    Snapshot,
}

/// How to read a source.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct StreamOptions {
    /// Where to start.
    pub start: Start,
    /// End after this position, which must be in the source's history and not before the start.
    pub until: Option<Position>,
    /// Wait for more changes instead of ending.
    pub follow: bool,
    /// What to do about a gap.
    pub on_gap: OnGap,
    /// Declares that the source's write transactions never overlap. A checkpoint that was not watched is then
    /// crossed when its boundary equals the highest commit timestamp read, which overlapping writers can fake.
    pub single_writer: bool,
    /// The tables to report.
    pub filter: TableFilter,
    /// The key, the cipher and the limits on frames.
    pub reader: ReaderOptions,
    /// The limits on schemas and database files.
    pub limits: SourceLimits,
    /// Look at the files this often instead of waking on file events, which network file systems lack.
    pub poll: Option<Duration>,
    /// Verify every frame on the caller's thread. Otherwise a second one helps with a long log, given a second core.
    pub verify_inline: bool,
    /// Setting this ends the stream at the next transaction boundary.
    pub stop: Arc<AtomicBool>,
    /// Kept up to date by the stream, for another thread to show.
    pub progress: Arc<Progress>,
}

impl StreamOptions {
    /// Every table, from the start of the log to its present end, with no key.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same from this start.
    pub fn starting(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Whether `position` is where `until` says to end.
    #[inline]
    pub(crate) fn ends_at(&self, position: &Position) -> bool {
        self.until.is_some_and(|until| {
            // With one writer, a generation's last commit and the base after it are the same state.
            let is_its_base =
                self.single_writer && position.is_at_base() && position.highest == until.highest;
            until.same_place(position) || is_its_base
        })
    }

    #[inline]
    pub(crate) fn stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}

/// Bounds on what a source may ask of us.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct SourceLimits {
    /// Columns in a table. 32,767 by default, the most that SQLite can be built for.
    pub columns: usize,
    /// Levels of a b-tree. 64 by default; SQLite stops at 20.
    pub btree_depth: usize,
    /// Bytes of keys held while plain deletes are matched with their index ops. 16 MiB by default; a transaction
    /// that needs more is matched in several passes.
    pub key_memory: usize,
    /// How long to try for a picture of the database that no checkpoint interrupts. 30 seconds by default.
    pub patience: Duration,
}

impl Default for SourceLimits {
    fn default() -> Self {
        Self {
            columns: 32_767,
            btree_depth: 64,
            key_memory: 16 << 20,
            patience: Duration::from_secs(30),
        }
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

    pub(crate) fn restart(&self, total: u64) {
        self.total.store(total, Ordering::Relaxed);
        self.set(0);
    }

    #[inline]
    pub(crate) fn set(&self, done: u64) {
        self.done.store(done, Ordering::Relaxed);
    }
}
