//! Drives a target from a stream: batching, restarts and what to do after each kind of failure.

mod salvage;

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mvcc_log_cdc::ErrorKind as SourceErrorKind;
use mvcc_log_cdc::{
    ChangeStream, OnGap, Position, SchemaChange, Source, Start, Step, StreamOptions, TableId,
    Transaction,
};

use crate::{Context, ErrorKind, Event, ReplicateError, Selection, Target};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// The clock is read once in so many ops.
const OPS_BETWEEN_CLOCKS: u64 = 512;
/// Without `follow`, how often a run starts again because the source or the target moved under it.
const MAX_RESTARTS: u32 = 20;

/// How to replicate.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ReplicateOptions {
    /// How to read the source. Its `start` and `on_gap` are not used: the target's state decides those.
    pub stream: StreamOptions,
    /// Disregard the target's position, and reconcile it with a snapshot.
    pub resync: bool,
    /// While the source has more, a batch is committed after this long, or when the target asks. One second by default.
    pub batch_time: Duration,
}

impl Default for ReplicateOptions {
    fn default() -> Self {
        Self { stream: StreamOptions::new(), resync: false, batch_time: Duration::from_secs(1) }
    }
}

impl ReplicateOptions {
    /// Every table, up to the source's present end.
    pub fn new() -> Self {
        Self::default()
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
    let context =
        Context { selection: Selection::of(&options.stream.filter), source_is_encrypted: false };
    let mut run = Run {
        source,
        target,
        options: options.clone(),
        report: &mut report,
        context,
        summary: Summary::default(),
        batch: Batch::default(),
        limit: None,
    };
    run.options.stream.on_gap = OnGap::Snapshot;
    let (mut delay, mut restarts) = (FIRST_DELAY, 0);
    loop {
        let committed_before = run.summary.position;
        let Err(error) = run.attempt() else { return Ok(run.summary) };
        run.target.rollback();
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
            }
            ErrorKind::Unavailable | ErrorKind::Source(SourceErrorKind::Busy) if follows => {
                if run.summary.position != committed_before {
                    delay = FIRST_DELAY;
                }
                (run.report)(Event::Retrying { cause: error.to_string(), delay });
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
    /// The position after the last whole one.
    end: Option<Position>,
    started: Option<Instant>,
    ops_since_clock: u64,
    /// The replay of tables that were renamed into the filter, which no reader may see half done.
    replay: Option<(Position, Vec<TableId>)>,
}

struct Run<'a> {
    source: &'a Source,
    target: &'a mut dyn Target,
    options: ReplicateOptions,
    report: &'a mut dyn FnMut(Event),
    context: Context,
    summary: Summary,
    batch: Batch,
    /// An attempt ends as soon as its batch has this many transactions and can be committed.
    limit: Option<u64>,
}

impl Run<'_> {
    fn attempt(&mut self) -> Result<(), ReplicateError> {
        self.batch = Batch::default();
        let (start, had_error) = self.start()?;
        let mut stream =
            ChangeStream::open(self.source, self.options.stream.clone().starting(start))?;
        let cipher = stream.cipher();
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
                    self.note_encryption(
                        cipher.is_some()
                            || transaction.frame().is_some_and(|frame| frame.cipher().is_some()),
                    );
                    let missing = self.renamed_in(&transaction);
                    if missing.is_empty() {
                        self.apply(&transaction)?;
                    } else {
                        let position = transaction.position();
                        self.replay(&mut stream, position, missing)?;
                    }
                }
                Step::Checkpoint(position) => self.batch.end = Some(position),
                Step::Gap(reason) => {
                    self.commit()?;
                    (self.report)(Event::Gap { reason: reason.cause() });
                    self.target.gap(&reason, &self.context)?;
                }
                Step::Notice(notice) => (self.report)(Event::Source(notice)),
                _ => self.commit()?,
            }
        }
        self.commit()?;
        self.target.rollback();
        if had_error {
            self.target.record_error(None);
        }
        Ok(())
    }

    /// Where to start, and whether the target has an error on record.
    fn start(&mut self) -> Result<(Start, bool), ReplicateError> {
        let state = self.target.state()?;
        self.summary.position = state.as_ref().map(|state| state.position);
        let refuse =
            |message: &str| Err(ReplicateError::new(ErrorKind::Refused, &self.target, message));
        let start = match &state {
            Some(state) if !self.options.resync && state.selection != self.context.selection => {
                let Selection { include, exclude } = &state.selection;
                return refuse(&format!(
                    "it was built with --table {include:?} and --exclude {exclude:?}; give the same, or change them with --resync"
                ));
            }
            _ if self.target.needs_snapshot() && !self.source.has_snapshot() => {
                return refuse(
                    "it can go on only with a snapshot, which a log by itself lacks; give the database file",
                );
            }
            Some(state) if !self.options.resync && self.target.needs_snapshot() => {
                // Another history is still refused.
                crate::lag(self.source, state.position, &self.options.stream)?;
                Start::LatestSnapshot
            }
            Some(state) if !self.options.resync => Start::After(state.position),
            _ if self.source.has_snapshot() && self.target.is_event_stream() && state.is_none() => {
                Start::Snapshot
            }
            _ if self.source.has_snapshot() => Start::LatestSnapshot,
            Some(_) => {
                return refuse(
                    "--resync needs a snapshot, which a log by itself lacks; give the database file",
                );
            }
            None => {
                (self.report)(Event::NoSnapshot);
                Start::Log
            }
        };
        Ok((start, state.is_some_and(|state| state.last_error.is_some())))
    }

    #[inline]
    fn note_encryption(&mut self, is_encrypted: bool) {
        if is_encrypted && !std::mem::replace(&mut self.context.source_is_encrypted, true) {
            (self.report)(Event::PlaintextTarget);
        }
    }

    #[inline]
    fn apply(&mut self, transaction: &Transaction<'_>) -> Result<(), ReplicateError> {
        self.target.apply(transaction, &self.context)?;
        let batch = &mut self.batch;
        let position = transaction.position();
        (batch.transactions, batch.end) = (batch.transactions + 1, Some(position));
        batch.replay.take_if(|(renamed_at, _)| {
            renamed_at.log() == position.log() || position.commit_ts() > renamed_at.commit_ts()
        });
        batch.ops_since_clock += transaction
            .frame()
            .map_or(OPS_BETWEEN_CLOCKS, |frame| 1 + u64::from(frame.frame().header.op_count));
        let started = *batch.started.get_or_insert_with(Instant::now);
        if batch.ops_since_clock >= OPS_BETWEEN_CLOCKS || self.options.batch_time.is_zero() {
            batch.ops_since_clock = 0;
            if started.elapsed() >= self.options.batch_time || self.target.is_batch_full() {
                self.commit()?;
            }
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<(), ReplicateError> {
        let Some(end) = self.batch.end.filter(|_| self.batch.replay.is_none()) else {
            return Ok(());
        };
        self.target.commit(&end, &self.context)?;
        let batch = std::mem::take(&mut self.batch);
        self.options.resync = false;
        self.summary.transactions += batch.transactions;
        self.summary.position = Some(end);
        self.target.take_events().into_iter().for_each(&mut self.report);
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

    /// The target lacks those tables' rows. So go back to the snapshot and come forward again with them, in one batch.
    fn replay(
        &mut self,
        stream: &mut ChangeStream,
        position: Position,
        tables: Vec<TableId>,
    ) -> Result<(), ReplicateError> {
        self.commit()?;
        let has_looped = self.batch.replay.as_ref().is_some_and(|(_, carried)| *carried == tables);
        if has_looped || !self.source.has_snapshot() {
            let message = "a table was renamed into the filter, and this source lacks its rows; give the database file";
            return Err(ReplicateError::new(ErrorKind::Failed, &self.target, message));
        }
        stream.restart_carrying(&tables)?;
        self.batch.replay = Some((position, tables));
        Ok(())
    }

    /// `false` if the stop flag was set meanwhile.
    fn sleep(&self, delay: Duration) -> bool {
        let until = Instant::now() + delay;
        while !self.options.stream.stop.load(Ordering::Relaxed) {
            let Some(left) = until.checked_duration_since(Instant::now()) else { return true };
            std::thread::sleep(left.min(FIRST_DELAY));
        }
        false
    }
}
