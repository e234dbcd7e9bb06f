//! Drives a target from a stream: batching, restarts and what to do after each kind of failure.

mod mend;
mod recognize;
mod salvage;
mod start;

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mvcc_log_cdc::ErrorKind as SourceErrorKind;
use mvcc_log_cdc::{
    CdcError, ChangeStream, OnGap, Position, SchemaChange, Source, Step, StreamOptions, TableId,
    Transaction,
};
use tracing::{debug, info};

use crate::error::Fault;
use crate::{
    Context, ErrorKind, Event, Heartbeat, Remedy, ReplicateError, Selection, Target, check_separate,
};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// The clock is read once in so many ops.
const OPS_BETWEEN_CLOCKS: u64 = 512;
/// Without `follow`, how often a run starts again because the source or the target moved under it.
const MAX_RESTARTS: u32 = 20;
/// How often a follower that has caught up says so in its target.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(5);

/// How to replicate.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ReplicateOptions {
    /// How to read the source. Its `start`, `on_gap` and `snapshot_in_place` are not used: the target decides those.
    pub stream: StreamOptions,
    /// Disregard the target's position, and reconcile it with a snapshot.
    pub resync: bool,
    /// While the source has more, a batch is committed after this long, or when the target asks. One second by default.
    pub batch_time: Duration,
    /// What the target knows the source by, in place of its canonical path. At most 1,024 bytes.
    pub source_name: Option<String>,
    /// In a group, the database of which the source is the archive. The run is then one turn of a follower.
    pub(crate) backup_of: Option<std::path::PathBuf>,
}

impl Default for ReplicateOptions {
    fn default() -> Self {
        Self {
            stream: StreamOptions::new(),
            resync: false,
            batch_time: Duration::from_secs(1),
            source_name: None,
            backup_of: None,
        }
    }
}

impl ReplicateOptions {
    /// Every table, up to the source's present end.
    pub fn new() -> Self {
        Self::default()
    }

    fn is_part_of_following(&self) -> bool {
        self.stream.follow || self.backup_of.is_some()
    }
}

/// What a run committed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Source transactions, snapshots among them.
    pub transactions: u64,
    /// Where the target is now; `None` if it is still empty.
    pub position: Option<Position>,
}

/// Brings the target up to date, or with [`StreamOptions::follow`] keeps it so until the stop flag is set.
///
/// When a transaction fails, those before it are committed, and the error is recorded in the target.
pub fn replicate(
    source: &Source,
    target: &mut dyn Target,
    options: &ReplicateOptions,
    report: impl FnMut(Event),
) -> Result<Summary, ReplicateError> {
    replicate_counting(source, target, options, report, None)
}

/// `count_rows` hears of the rows of each batch that is committed, which takes another pass over them.
pub(crate) fn replicate_counting(
    source: &Source,
    target: &mut dyn Target,
    options: &ReplicateOptions,
    mut report: impl FnMut(Event),
    count_rows: Option<&mut dyn FnMut(u64)>,
) -> Result<Summary, ReplicateError> {
    check_separate(source, target)?;
    let context =
        Context { selection: Selection::of(&options.stream.filter), ..Context::default() };
    let mut run = Run {
        source,
        target,
        options: options.clone(),
        report: &mut report,
        count_rows: count_rows.map(|count| count as &mut dyn FnMut(u64)),
        context,
        summary: Summary::default(),
        batch: Batch::default(),
        limit: None,
        is_origin_stored: true,
        schema_version: 0,
    };
    run.options.stream.before_images |= run.target.wants_old_rows();
    run.options.stream.replays_late_hiding = !run.target.is_event_stream();
    run.options.stream.snapshot_in_place = run.target.can_take_snapshot_back();
    (run.options.stream.on_gap, run.options.stream.repeat_idle) =
        (OnGap::Snapshot, Some(HEARTBEAT / 5));
    let (mut delay, mut restarts) = (FIRST_DELAY, 0);
    loop {
        let committed_before = run.summary.position;
        let Err(error) = run.attempt() else { return Ok(run.summary) };
        run.target.rollback();
        // The source may not have been at rest after all.
        run.options.stream.snapshot_in_place = false;
        let can_reopen = source.kind() != mvcc_log_cdc::SourceKind::Pipe;
        let follows = options.stream.follow && can_reopen;
        match error.kind() {
            // A gap in the middle of a transaction is one that the stream could not bridge by itself.
            ErrorKind::Moved | ErrorKind::Source(SourceErrorKind::Gap)
                if (error.kind() == ErrorKind::Moved || source.has_snapshot())
                    && can_reopen
                    && restarts < MAX_RESTARTS =>
            {
                restarts = if follows && run.summary.position != committed_before {
                    0
                } else {
                    restarts + 1
                };
                info!(kind = ?error.kind(), restarts, "starting again from the target's position");
            }
            ErrorKind::Unavailable | ErrorKind::Source(SourceErrorKind::Busy) if follows => {
                if run.summary.position != committed_before {
                    delay = FIRST_DELAY;
                }
                info!(kind = ?error.kind(), ?delay, "waiting to try again");
                let (problem, remedy) = (error.problem(), error.remedy().cloned());
                (run.report)(Event::Retrying { cause: error.to_string(), problem, remedy, delay });
                if !run.sleep(delay) {
                    return Ok(run.summary);
                }
                delay = (delay * 2).min(LONGEST_DELAY);
            }
            _ => return Err(run.give_up(error, can_reopen)),
        }
    }
}

/// Transactions that are applied and not committed.
#[derive(Default)]
struct Batch {
    transactions: u64,
    rows: u64,
    /// The position after the last whole one.
    end: Option<Position>,
    started: Option<Instant>,
    ops_since_clock: u64,
    /// While this is set, nothing is committed: no reader may see a replay half done.
    replay: Option<Replay>,
}

/// A second pass from the snapshot, which repairs the target or fetches tables that were renamed into the filter.
struct Replay {
    /// The position after the rename, or else the target's.
    end: Position,
    tables: Vec<TableId>,
}

struct Run<'a> {
    source: &'a Source,
    target: &'a mut dyn Target,
    options: ReplicateOptions,
    report: &'a mut dyn FnMut(Event),
    count_rows: Option<&'a mut dyn FnMut(u64)>,
    context: Context,
    summary: Summary,
    batch: Batch,
    /// An attempt ends as soon as its batch has this many transactions and can be committed.
    limit: Option<u64>,
    /// Whether the target has the context's origin, or would not keep it.
    is_origin_stored: bool,
    /// The source's latest `schema_version` that is known.
    schema_version: u32,
}

impl Run<'_> {
    fn attempt(&mut self) -> Result<(), ReplicateError> {
        self.batch = Batch::default();
        let (start, found) = self.start()?;
        self.recognize_file()?;
        let outline = self.context.origin.identity.outline.as_ref();
        self.schema_version = outline.map_or(0, |outline| outline.version);
        let (mut had_error, mut reported_at) = (found.has_error, None::<Instant>);
        let position = self.summary.position.map(tracing::field::display);
        info!(to = %self.target, position, resync = self.options.resync, "replicating");
        let mut stream =
            ChangeStream::open(self.source, self.options.stream.clone().starting(start))?;
        let (cipher, mut gap, mut has_caught_up) = (stream.cipher(), None::<CdcError>, false);
        while self.limit.is_none_or(|limit| self.batch.transactions < limit)
            || self.batch.replay.is_some()
        {
            let step = match stream.next_step() {
                Ok(Some(step)) => step,
                Ok(None) => break,
                Err(error) => return self.commit().and(Err(error.into())),
            };
            match step {
                Step::Transaction(transaction) => {
                    if transaction.is_snapshot() {
                        let is_watched = has_caught_up && self.source.archive().is_none();
                        self.recognize_snapshot(&transaction, is_watched)?;
                        if let Some(reason) = gap.take() {
                            (self.report)(Event::Gap { reason: reason.cause() });
                            self.target.gap(&reason, &self.context)?;
                        }
                    } else if let Some(version) = transaction.schema_version() {
                        self.schema_version = version;
                    }
                    self.note_encryption(
                        cipher.is_some()
                            || transaction.frame().is_some_and(|frame| frame.cipher().is_some()),
                    );
                    let missing = self.renamed_in(&transaction);
                    if missing.is_empty()
                        && (!transaction.hides_late() || self.target.is_event_stream())
                    {
                        self.apply(&transaction)?;
                    } else {
                        let position = transaction.position();
                        self.replay(&mut stream, position, missing)?;
                    }
                }
                Step::Checkpoint(position) => {
                    self.batch.end = Some(position);
                    self.commit_if_old()?;
                }
                Step::Gap(reason) => {
                    self.commit()?;
                    // The target hears of it only once the snapshot has proved to be of its database.
                    gap = Some(reason);
                }
                Step::Notice(notice) => (self.report)(Event::Source(notice)),
                _ => {
                    has_caught_up = true;
                    self.refresh_outline(&mut stream);
                    self.commit_when_caught_up()?;
                    if self.batch.replay.is_none()
                        && reported_at.is_none_or(|at| at.elapsed() >= HEARTBEAT * 4 / 5)
                    {
                        if std::mem::take(&mut had_error) {
                            self.target.record_error(None);
                        }
                        reported_at = self.summary.position.map(|_| Instant::now());
                        self.target.record_heartbeat(Some(Heartbeat::now(HEARTBEAT)));
                    }
                }
            }
        }
        if self.batch.replay.is_some() && !self.is_stopped() {
            let cause = "the source was rewound while it was read again from its snapshot";
            let kind = ErrorKind::Source(SourceErrorKind::Diverged);
            return Err(Fault::new(kind, cause)
                .advise("check the source, and run again")
                .about(&self.target));
        }
        self.refresh_outline(&mut stream);
        self.commit_when_caught_up()?;
        self.target.rollback();
        if had_error {
            self.target.record_error(None);
        }
        if found.has_follower && !self.options.is_part_of_following() {
            self.target.record_heartbeat(None);
        }
        Ok(())
    }

    #[inline]
    fn note_encryption(&mut self, is_encrypted: bool) {
        if is_encrypted && !std::mem::replace(&mut self.context.source_is_encrypted, true) {
            (self.report)(Event::PlaintextTarget);
        }
    }

    #[inline]
    fn apply(&mut self, transaction: &Transaction<'_>) -> Result<(), ReplicateError> {
        if transaction.is_snapshot() {
            info!(position = %transaction.position(), "bringing the target to a snapshot");
        }
        self.context.is_replaying = self.batch.replay.is_some();
        if let Some(columns) = transaction.hidden_columns() {
            self.context.selection.columns = columns;
        }
        self.target.apply(transaction, &self.context)?;
        let batch = &mut self.batch;
        if self.count_rows.is_some() {
            transaction.for_each_row(|_| {
                batch.rows += 1;
                Ok::<_, ReplicateError>(())
            })?;
        }
        let position = transaction.position();
        (batch.transactions, batch.end) = (batch.transactions + 1, Some(position));
        // After a checkpoint the rename's frame never comes again, and the snapshot that holds it ends the replay.
        batch
            .replay
            .take_if(|replay| position.order(&replay.end).is_some_and(|order| order.is_ge()));
        batch.ops_since_clock += transaction
            .frame()
            .map_or(OPS_BETWEEN_CLOCKS, |frame| 1 + u64::from(frame.frame().header.op_count));
        batch.started.get_or_insert_with(Instant::now);
        let is_due =
            batch.ops_since_clock >= OPS_BETWEEN_CLOCKS || self.options.batch_time.is_zero();
        // A snapshot that was read in place gets its position with the next step.
        if is_due && position.is_provable() {
            batch.ops_since_clock = 0;
            self.commit_if_old()?;
        }
        Ok(())
    }

    fn commit_if_old(&mut self) -> Result<(), ReplicateError> {
        let is_old = self.batch.started.is_some_and(|at| at.elapsed() >= self.options.batch_time);
        if is_old || self.target.is_batch_full() { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<(), ReplicateError> {
        let Some(end) = self.batch.end.filter(|_| self.batch.replay.is_none()) else {
            return Ok(());
        };
        self.target.commit(&end, &self.context)?;
        let batch = std::mem::take(&mut self.batch);
        let elapsed = batch.started.map(|started| tracing::field::debug(started.elapsed()));
        debug!(transactions = batch.transactions, position = %end, elapsed, "committed a batch");
        (self.options.resync, self.is_origin_stored) = (false, true);
        self.summary.transactions += batch.transactions;
        self.count_rows.iter_mut().for_each(|count| count(batch.rows));
        self.summary.position = Some(end);
        self.target.take_events().into_iter().for_each(&mut self.report);
        Ok(())
    }

    /// By now the source has shown the position to be its own, so a new origin is stored even with nothing to apply.
    fn commit_when_caught_up(&mut self) -> Result<(), ReplicateError> {
        if !self.is_origin_stored && !self.is_stopped() && !self.options.resync {
            self.batch.end = self.batch.end.or(self.summary.position);
        }
        self.commit()?;
        // From here on someone may write to the target by hand, which a resync does repair.
        self.context.is_fresh = false;
        Ok(())
    }

    /// The tables that this transaction renames from outside the filter into it.
    #[inline]
    fn renamed_in(&self, transaction: &Transaction<'_>) -> Vec<TableId> {
        let renamed = transaction.schema_changes().iter().filter_map(|change| match change {
            SchemaChange::Alter { old, new }
                if !transaction.keeps(old) && !self.target.is_event_stream() =>
            {
                new.table()
            }
            _ => None,
        });
        renamed.map(|table| table.id()).collect()
    }

    /// The target lacks those tables' rows, or has values that are hidden now. So go back to the snapshot and come
    /// forward again, in one batch.
    fn replay(
        &mut self,
        stream: &mut ChangeStream,
        position: Position,
        tables: Vec<TableId>,
    ) -> Result<(), ReplicateError> {
        self.commit()?;
        let earlier = self.batch.replay.as_ref();
        let has_looped = earlier.is_some_and(|replay| replay.tables == tables);
        // A replay can meet an older rename. It still has to come as far as its own.
        let end = earlier.map_or(position, |replay| replay.end);
        if has_looped || !self.source.has_snapshot() {
            let cause = match tables.is_empty() {
                true => {
                    "a column that it has is hidden now, and taking its values out needs a snapshot"
                }
                false => "a table was renamed into the filter, and this source lacks its rows",
            };
            return Err(Fault::failed(cause).advise(Remedy::GiveDatabase).about(&self.target));
        }
        info!(%position, tables = tables.len(), "fetching tables that were renamed into the filter");
        stream.restart_carrying(&tables)?;
        self.batch.replay = Some(Replay { end, tables });
        Ok(())
    }

    fn is_stopped(&self) -> bool {
        self.options.stream.stop.load(Ordering::Relaxed)
    }

    /// `false` if the stop flag was set meanwhile.
    fn sleep(&self, delay: Duration) -> bool {
        let until = Instant::now() + delay;
        while !self.is_stopped() {
            let Some(left) = until.checked_duration_since(Instant::now()) else { return true };
            std::thread::sleep(left.min(FIRST_DELAY));
        }
        false
    }
}
