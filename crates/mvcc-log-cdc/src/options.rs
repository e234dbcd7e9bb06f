use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mvcc_log_history::{HistoryOptions, TableChoice};
use mvcc_log_reader::ReaderOptions;

use crate::{ColumnFilter, Position, Progress, Start, TableFilter};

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
    /// Declares that the source's write transactions never overlap, and that it is never written outside MVCC mode.
    /// A checkpoint that was not watched is then crossed when its boundary equals the highest commit timestamp read.
    /// Overlapping writers can fake that, and leaving MVCC mode leaves no trace.
    pub single_writer: bool,
    /// The tables to report. Copies of those that it excludes are left out too.
    pub filter: TableFilter,
    /// The columns to hide.
    pub columns: ColumnFilter,
    /// Pass on the stored form of a user-defined type that cannot be decoded, and a default that cannot be computed
    /// as it is written. Otherwise [`for_each_row`](crate::Transaction::for_each_row) refuses such a column.
    pub as_stored: bool,
    /// Give each update and delete its [old row](crate::RowChange::old_values). That takes a temporary copy of the
    /// database's pages, or of those of the tables that the filter keeps.
    pub before_images: bool,
    /// The name of a table whose row says who made a transaction. The columns of the last row that a transaction writes
    /// there are added to its [`meta`](crate::Transaction::meta), as text. NULLs are left out.
    pub meta_table: Option<String>,
    /// For a consumer that gets no schema changes. When a table gets another name, another column's name, or a column
    /// with a default, all its rows come again as inserts. See [`JsonOptions::truncates`](crate::JsonOptions::truncates).
    pub resends_altered_tables: bool,
    /// Give only the rows that frames have, and none that a schema change alters.
    #[doc(hidden)]
    pub only_logged_rows: bool,
    /// A snapshot has the rows of the last checkpoint, and the log follows it.
    #[doc(hidden)]
    pub replays_log: bool,
    /// The position of the first snapshot, if the source still has that. A consumer can then complete one that it began.
    #[doc(hidden)]
    pub snapshot_at: Option<Position>,
    /// With `before_images`, the stream ends as a [`State`](crate::State), which may read any table.
    pub(crate) keeps_state: bool,
    /// Whether rows are only counted, so that those with no name or no rowid do no harm.
    pub(crate) is_survey: bool,
    /// The key, the cipher and the limits on frames.
    pub reader: ReaderOptions,
    /// The limits on schemas and database files.
    pub limits: SourceLimits,
    /// Look at the files this often instead of waking on file events, which network file systems lack.
    pub poll: Option<Duration>,
    /// Give [`Step::Idle`](crate::Step::Idle) again this often while nothing happens.
    pub repeat_idle: Option<Duration>,
    /// Have a follower give [`Step::Idle`](crate::Step::Idle) whenever there is nothing more, in place of waiting.
    pub never_waits: bool,
    /// Verify every frame on the caller's thread. Otherwise a second one helps with a long log, given a second core.
    pub verify_inline: bool,
    /// Read the snapshot of a large database at rest where it is, and not from a temporary copy. If it is written
    /// meanwhile, its rows end in a [gap](crate::ErrorKind::Gap), so this is for a consumer that can take them back. Its
    /// tables may then come in order of name, and the position to keep in a [checkpoint](crate::Step::Checkpoint) after it.
    pub snapshot_in_place: bool,
    /// The consumer [restarts](crate::ChangeStream::restart) when a transaction renames a table into the filter, or
    /// [hides late](crate::Transaction::hides_late). Otherwise that is an error if it would move other columns of its rows.
    pub restarts: bool,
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

    /// These options with another start.
    pub fn starting(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Options for these files and tables up to their present end, with rows as the log has them.
    #[doc(hidden)]
    pub fn plainly(&self, start: Start) -> Self {
        let (columns, on_gap) =
            (ColumnFilter::new().comparing(TableFilter::default()), OnGap::Fail);
        Self {
            start,
            until: None,
            follow: false,
            before_images: false,
            meta_table: None,
            snapshot_in_place: false,
            snapshot_at: None,
            columns,
            on_gap,
            ..self.clone()
        }
    }

    /// Only what it takes to read the source: the key, the limits and the stop flag.
    pub(crate) fn for_reading(&self) -> Self {
        let (reader, stop) = (self.reader.clone(), self.stop.clone());
        // No copy of an excluded table is looked for.
        let columns = ColumnFilter::new().comparing(TableFilter::default());
        Self { reader, limits: self.limits, stop, columns, only_logged_rows: true, ..Self::new() }
    }

    /// The part that is about bytes and not their meaning.
    #[doc(hidden)]
    pub fn for_history(&self) -> HistoryOptions {
        HistoryOptions {
            until: self.until,
            follow: self.follow,
            single_writer: self.single_writer,
            reader: self.reader.clone(),
            btree_depth: self.limits.btree_depth,
            patience: self.limits.patience,
            poll: self.poll,
            crosses_breaks: false,
            sql: crate::schema::SQL_READER,
            wants_recent_commits: !self.columns.is_empty()
                || self.filter.excluded().next().is_some(),
            wants_past: false,
            // Old rows are looked up in the pages for as long as the stream lasts.
            snapshot_in_place: self.snapshot_in_place && (self.keeps_state || !self.before_images),
            tables: (self.filter.is_selective() && !self.keeps_state).then(|| {
                let filter = self.filter.clone();
                TableChoice(Arc::new(move |table| filter.keeps(table)))
            }),
            stop: self.stop.clone(),
        }
    }

    /// Whether `position` is where `until` says to end.
    #[inline]
    pub(crate) fn ends_at(&self, position: &Position) -> bool {
        self.until.is_some_and(|until| position.stands_at(&until, self.single_writer))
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
        let HistoryOptions { btree_depth, patience, .. } = HistoryOptions::default();
        Self { columns: 32_767, btree_depth, key_memory: 16 << 20, patience }
    }
}
