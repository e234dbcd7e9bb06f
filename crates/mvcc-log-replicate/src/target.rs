use std::fmt::Display;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use mvcc_log_cdc::{CdcError, Position, Source, Transaction};

use crate::error::Fault;
use crate::{Event, Origin, ReplicateError, Selection};

/// What a target has committed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TargetState {
    /// The source position that its data is at.
    pub position: Position,
    /// The tables that it holds.
    pub selection: Selection,
    /// The epoch of the replicator that wrote last.
    pub epoch: u64,
    /// When that was, in seconds since 1970, if the target records it.
    pub updated_at: Option<u64>,
    /// Why the latest run failed, if it did.
    pub last_error: Option<String>,
    /// The [`Context::origin`] of the latest commit, if that was stored.
    pub origin: Option<Origin>,
    /// The latest report of its follower, unless a single run has come after that.
    pub heartbeat: Option<Heartbeat>,
}

/// A follower's report that it is alive and has caught up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Heartbeat {
    /// When it was made, in seconds since 1970.
    pub at: u64,
    /// In how many seconds the next is due.
    pub interval: u64,
}

impl Heartbeat {
    pub(crate) fn now(interval: Duration) -> Self {
        Self { at: now(), interval: interval.as_secs() }
    }

    /// The stored form.
    pub fn encode(&self) -> String {
        format!("{}+{}", self.at, self.interval)
    }

    /// Reads the stored form.
    pub fn parse(stored: &str) -> Option<Self> {
        let (at, interval) = stored.split_once('+')?;
        Some(Self { at: at.parse().ok()?, interval: interval.parse().ok()? })
    }
}

impl TargetState {
    /// A state with no time, error or origin.
    pub fn new(position: Position, selection: Selection, epoch: u64) -> Self {
        let (updated_at, last_error, origin, heartbeat) = Default::default();
        Self { position, selection, epoch, updated_at, last_error, origin, heartbeat }
    }
}

/// The epoch to write under, where `stored` is the highest that the target has: ours, or else the next one.
#[cfg(any(feature = "kafka", feature = "nats", feature = "postgres"))]
pub(crate) fn claim_epoch(ours: Option<u64>, stored: u64) -> Result<u64, Fault> {
    match ours {
        Some(ours) if ours < stored => Err(Fault::fenced()),
        _ => Ok(ours.unwrap_or_else(|| stored + 1)),
    }
}

pub(crate) fn log_new_epoch(epoch: u64) {
    tracing::info!(epoch, "taking an epoch, which fences older replicators");
}

/// Whether what is stored is no longer what a replicator last read or wrote. Any other position counts, earlier or later.
pub(crate) fn has_moved(stored: Option<&TargetState>, known: Option<Position>) -> bool {
    stored.map(|state| state.position) != known
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// What a target is told about the run.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Context {
    /// To be stored with each commit.
    pub selection: Selection,
    /// Whether the source is encrypted, so that its data must stay out of temporary files.
    pub source_is_encrypted: bool,
    /// To be stored with each commit, by a target that [`keeps_origin`](TargetProfile::keeps_origin).
    pub origin: Origin,
    /// Whether the run began by making the target anew and has not caught up yet, so that a resync would end the same way.
    pub is_fresh: bool,
}

/// What a run has to know of a target. The default suits one that holds tables, and stores only its position.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TargetProfile {
    /// It holds the events themselves, not the tables that they lead to. A table that is renamed into the filter then
    /// brings its rows as inserts, with no snapshot.
    pub holds_events: bool,
    /// Its consumers go by rows alone, so a table that is altered is
    /// [sent anew](mvcc_log_cdc::StreamOptions::resends_altered_tables).
    pub lacks_schema_changes: bool,
    /// Updates and deletes are to have their [old rows](mvcc_log_cdc::StreamOptions::before_images), even if the run's
    /// options do not ask for them.
    pub wants_old_rows: bool,
    /// [`Target::rollback`] leaves no trace of a snapshot that failed midway. A source at rest is then
    /// [read in place](mvcc_log_cdc::StreamOptions::snapshot_in_place).
    pub can_take_snapshot_back: bool,
    /// It stores [`Context::origin`] and gives it back in its state. Only then is another source refused, and only then
    /// are the stored forms of custom types in an older target mended with a snapshot.
    pub keeps_origin: bool,
    /// Only a snapshot can follow what [`Target::state`] found, as when the target shows half of one.
    pub needs_snapshot: bool,
    /// The position of that half. The next snapshot is the same one, if the source still has it.
    pub unfinished_snapshot: Option<Position>,
    /// What [`Target::state`] found has no origin yet, and has faults of an earlier version that only a snapshot mends.
    /// A source without a snapshot leaves them as they are.
    pub needs_mending: bool,
}

/// Somewhere that changes go. It displays as its address, without any password.
///
/// [`replicate`](crate::replicate) calls [`state`](Self::state), then any number of batches: some
/// [`apply`](Self::apply) calls and a [`commit`](Self::commit). After any error it calls
/// [`rollback`](Self::rollback), and `state` again before it goes on. So a commit whose acknowledgement was lost needs
/// no handling of its own: the next `state` tells whether it landed.
///
/// The first write of a target value takes a new epoch. If the stored position is then no longer the one that `state`
/// gave, the epoch is kept and the write fails with [`Moved`](crate::ErrorKind::Moved). Every later write fails with
/// [`Fenced`](crate::ErrorKind::Fenced) once another epoch is stored.
pub trait Target: Display {
    /// Connects if need be, and reads what is committed; `None` for an empty target. It writes nothing, and refuses a
    /// target that holds other data.
    fn state(&mut self) -> Result<Option<TargetState>, ReplicateError>;

    /// Adds one whole source transaction to the batch. A snapshot replaces all that the target has.
    ///
    /// Work may be put off, and fail in a later call or in the commit. The run then finds the transaction at fault.
    fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        context: &Context,
    ) -> Result<(), ReplicateError>;

    /// Makes the batch durable together with `position`, and clears any recorded error. The batch may be empty.
    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError>;

    /// Whether the batch should be committed now, before its time is up. It is asked between transactions.
    fn is_batch_full(&self) -> bool {
        false
    }

    /// Forgets the batch.
    fn rollback(&mut self);

    /// Forgets the batch, and closes its connection until the next use. It keeps its epoch.
    fn disconnect(&mut self) {
        self.rollback();
    }

    /// Records why the run failed, or with `None` that it did not, as far as that can be done. An empty target
    /// stays empty.
    fn record_error(&mut self, message: Option<&str>);

    /// Records a follower's report, or with `None` that there is no follower, and clears any recorded error, as far as
    /// that can be done. It comes between batches, takes no epoch, and leaves an empty target empty.
    fn record_heartbeat(&mut self, _heartbeat: Option<Heartbeat>) {}

    /// What there is to tell since the last call.
    fn take_events(&mut self) -> Vec<Event> {
        Vec::new()
    }

    /// Changes were missed, and the next transaction is a snapshot.
    fn gap(&mut self, _reason: &CdcError, _context: &Context) -> Result<(), ReplicateError> {
        Ok(())
    }

    /// What kind of target it is, and what it needs. This is asked before the first [`state`](Self::state) and after each.
    fn profile(&self) -> TargetProfile {
        TargetProfile::default()
    }

    /// The local files that it may create, change or delete. A run is refused if one of them is the source's.
    fn written_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// Refuses a target that would write to a file of the source.
///
/// [`replicate`](crate::replicate) and [`diff`](crate::diff) check this themselves. Call it before using a target in
/// another way: even reading a SQLite file can delete a journal beside it.
pub fn check_separate(
    source: &Source,
    target: &(impl Target + ?Sized),
) -> Result<(), ReplicateError> {
    let Some(file) = target.written_files().into_iter().find(|file| source.owns(file)) else {
        return Ok(());
    };
    let cause = format!("{} is a file of the source, which is never written", file.display());
    Err(Fault::refused(cause).advise("choose another target").about(target))
}
