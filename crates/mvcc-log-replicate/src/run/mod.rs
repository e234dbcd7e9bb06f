//! Drives a target from a stream, in batches.

mod job;
mod recognize;
mod salvage;
mod start;
mod stored_forms;

use std::time::{Duration, Instant, SystemTime};

use mvcc_log_cdc::{
    CdcError, ChangeStream, Position, SchemaChange, Source, SourceKind, Step, StreamOptions,
    Transaction,
};
use mvcc_log_history::{Backoff, Next};
use tracing::{debug, info};

use self::job::TargetRef;
pub use self::job::{HEARTBEAT, Replica};
use crate::error::Fault;
use crate::{Event, Remedy, ReplicateError, Target, TargetState};

/// The longest that a follower waits before it tries an unavailable target again.
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// How often the stop flag is checked while a follower waits to try again.
const NAP: Duration = Duration::from_millis(100);
/// The clock is read once in so many ops.
const OPS_BETWEEN_CLOCKS: u64 = 512;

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
    /// Set when a backup of this database feeds the run, with its archive as the source.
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
    mut report: impl FnMut(Event),
) -> Result<Summary, ReplicateError> {
    let report: &mut dyn FnMut(Event) = &mut report;
    drive(Replica::new(source.clone(), target, options, report)?)
}

fn drive(
    mut replica: Replica<&mut dyn Target, &mut dyn FnMut(Event)>,
) -> Result<Summary, ReplicateError> {
    let follows = replica.options.stream.follow && replica.source.kind() != SourceKind::Pipe;
    let (mut backoff, mut failed_at) = (Backoff::up_to(LONGEST_DELAY), None);
    loop {
        match replica.turn(Instant::now()) {
            Ok(Next::Done) => return Ok(replica.summary),
            Ok(_) => {}
            Err(error) if follows && error.may_pass() => {
                // Progress since the last failure starts the delays afresh.
                if failed_at != replica.summary.position {
                    failed_at = replica.summary.position;
                    backoff.clear();
                }
                let delay = backoff.fail(Instant::now());
                info!(kind = ?error.kind(), ?delay, "waiting to try again");
                let (problem, remedy) = (error.problem(), error.remedy().cloned());
                replica.tell(Event::Retrying { cause: error.to_string(), problem, remedy, delay });
                while let Some(left) = backoff.left(Instant::now()) {
                    if replica.is_stopped() {
                        return Ok(replica.summary);
                    }
                    std::thread::sleep(left.min(NAP));
                }
            }
            Err(error) => return Err(error),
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
}

/// An open stream, and what is known of it.
struct Reading {
    stream: ChangeStream,
    is_encrypted: bool,
    /// Why the next transaction is a snapshot.
    gap: Option<CdcError>,
    /// The position of the transaction that the next snapshot stands for.
    restarted_at: Option<Position>,
    has_caught_up: bool,
    /// Whether the target had a follower's heartbeat when the stream was opened.
    had_follower: bool,
}

/// Why [`Replica::read`] has returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pause {
    /// A batch is committed, and the source may have more.
    Committed,
    CaughtUp,
    Ended,
}

impl<T: TargetRef, R: FnMut(Event)> Replica<T, R> {
    /// Opens the stream that a target in this state needs.
    fn open(&mut self, state: Option<TargetState>) -> Result<Reading, ReplicateError> {
        self.batch = Batch::default();
        let start = self.start(state.as_ref())?;
        self.recognize_file()?;
        let outline = self.context.origin.identity.outline.as_ref();
        self.schema_version = outline.map_or(0, |outline| outline.version);
        let position = self.summary.position.map(tracing::field::display);
        info!(to = %self.target, position, resync = self.options.resync, "replicating");
        let mut options = self.options.stream.clone().starting(start);
        options.snapshot_at = self.profile.unfinished_snapshot.filter(|_| !self.options.resync);
        let stream = ChangeStream::open(&self.source, options)?;
        Ok(Reading {
            is_encrypted: stream.cipher().is_some() || self.source.is_sealed(),
            stream,
            gap: None,
            restarted_at: None,
            has_caught_up: false,
            had_follower: state.is_some_and(|state| state.heartbeat.is_some()),
        })
    }

    fn read(&mut self, reading: &mut Reading) -> Result<Pause, ReplicateError> {
        let Reading { stream, gap, .. } = reading;
        let committed_before = self.summary.transactions;
        while self.limit.is_none_or(|limit| self.batch.transactions < limit) {
            if self.summary.transactions != committed_before {
                return Ok(Pause::Committed);
            }
            let step = match stream.next_step() {
                Ok(Some(step)) => step,
                Ok(None) => break,
                Err(error) => return self.commit().and(Err(error.into())),
            };
            match step {
                Step::Transaction(transaction) => {
                    if transaction.is_snapshot() {
                        let is_watched = reading.has_caught_up && self.source.archive().is_none();
                        let restarted_at = reading.restarted_at.take().filter(|_| gap.is_none());
                        self.recognize_snapshot(&transaction, is_watched, restarted_at)?;
                        if let Some(reason) = gap.take() {
                            self.tell(Event::Gap { reason: reason.cause() });
                            self.target.gap(&reason, &self.context)?;
                        }
                    } else if let Some(version) = transaction.schema_version() {
                        self.schema_version = version;
                    }
                    self.note_encryption(
                        reading.is_encrypted
                            || transaction.frame().is_some_and(|frame| frame.cipher().is_some()),
                    );
                    if self.profile.holds_events
                        || !(transaction.hides_late() || renames_in(&transaction))
                    {
                        self.apply(&transaction)?;
                    } else {
                        reading.restarted_at = Some(transaction.position());
                        let hides_late = transaction.hides_late();
                        self.restart(stream, hides_late)?;
                    }
                }
                Step::Checkpoint(position) => {
                    self.batch.end = Some(position);
                    self.commit_if_old()?;
                }
                Step::Gap(reason) => {
                    self.commit()?;
                    // The target hears of it only once the snapshot has proved to be of its database.
                    *gap = Some(reason);
                }
                Step::Notice(notice) => self.tell(Event::Source(notice)),
                _ => {
                    reading.has_caught_up = true;
                    self.commit_when_caught_up(stream)?;
                    return Ok(Pause::CaughtUp);
                }
            }
        }
        self.commit_when_caught_up(stream)?;
        self.target.rollback();
        if std::mem::take(&mut self.has_error) {
            self.target.record_error(None);
        }
        if reading.had_follower && !self.options.is_part_of_following() {
            self.target.record_heartbeat(None);
        }
        Ok(Pause::Ended)
    }

    #[inline]
    fn note_encryption(&mut self, is_encrypted: bool) {
        if is_encrypted && !std::mem::replace(&mut self.context.source_is_encrypted, true) {
            self.tell(Event::PlaintextTarget);
        }
    }

    #[inline]
    fn apply(&mut self, transaction: &Transaction<'_>) -> Result<(), ReplicateError> {
        if transaction.is_snapshot() {
            info!(position = %transaction.position(), "bringing the target to a snapshot");
        }
        if let Some(columns) = transaction.hidden_columns() {
            self.context.selection.columns = columns;
        }
        self.target.apply(transaction, &self.context)?;
        let batch = &mut self.batch;
        if self.options.backup_of.is_some() {
            transaction.for_each_row(|_| {
                batch.rows += 1;
                Ok::<_, ReplicateError>(())
            })?;
        }
        let position = transaction.position();
        (batch.transactions, batch.end) = (batch.transactions + 1, Some(position));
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
        let Some(end) = self.batch.end else { return Ok(()) };
        self.target.commit(&end, &self.context)?;
        let batch = std::mem::take(&mut self.batch);
        let elapsed = batch.started.map(|started| tracing::field::debug(started.elapsed()));
        debug!(transactions = batch.transactions, position = %end, elapsed, "committed a batch");
        (self.options.resync, self.is_origin_stored) = (false, true);
        self.summary.transactions += batch.transactions;
        (self.rows, self.committed_at) = (self.rows + batch.rows, Some(SystemTime::now()));
        // An empty target takes no report, and a commit clears the error on record.
        if self.summary.position.replace(end).is_none() || self.backup_failure.is_some() {
            self.report_at = None;
        }
        if self.options.stream.follow {
            self.restarts = 0;
        }
        for event in self.target.take_events() {
            // Only a log by itself lacks the rows that a new default changes.
            if !(self.source.has_snapshot() && matches!(event, Event::DefaultChanged { .. })) {
                self.tell(event);
            }
        }
        Ok(())
    }

    /// By now the source has shown the position to be its own, so a new origin is stored even with nothing to apply.
    fn commit_when_caught_up(&mut self, stream: &mut ChangeStream) -> Result<(), ReplicateError> {
        self.refresh_outline(stream);
        if !self.is_origin_stored && !self.is_stopped() && !self.options.resync {
            self.batch.end = self.batch.end.or(self.summary.position);
        }
        self.commit()?;
        // From here on someone may write to the target by hand, which a resync does repair.
        self.context.is_fresh = false;
        Ok(())
    }

    /// The target lacks a table's rows, or has values that are hidden now. So it gets a snapshot in place of the
    /// latest transaction.
    fn restart(
        &mut self,
        stream: &mut ChangeStream,
        hides_late: bool,
    ) -> Result<(), ReplicateError> {
        self.commit()?;
        if !self.source.has_snapshot() {
            let cause = if hides_late {
                "a column that it has is hidden now, and taking its values out needs a snapshot"
            } else {
                "a table was renamed into the filter, and this source lacks its rows"
            };
            return Err(Fault::failed(cause).advise(Remedy::GiveDatabase).about(&self.target));
        }
        Ok(stream.restart()?)
    }
}

/// Whether a table gets from outside the filter into it.
#[inline]
fn renames_in(transaction: &Transaction<'_>) -> bool {
    transaction.schema_changes().iter().any(|change| {
        matches!(change, SchemaChange::Alter { old, .. } if old.table().is_some() && !transaction.keeps(old))
    })
}
