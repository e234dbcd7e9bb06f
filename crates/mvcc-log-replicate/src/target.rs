use std::fmt::Display;

use mvcc_log_cdc::{CdcError, PatternError, Position, TableFilter, Transaction};

use crate::{Event, ReplicateError};

/// The table patterns that a target was built with. They cannot change without a new snapshot.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Selection {
    /// Patterns that include tables, sorted; all tables if there are none.
    pub include: Vec<String>,
    /// Patterns that exclude tables, sorted.
    pub exclude: Vec<String>,
}

impl Selection {
    /// The patterns of a filter.
    pub fn of(filter: &TableFilter) -> Self {
        fn sorted<'a>(patterns: impl Iterator<Item = &'a str>) -> Vec<String> {
            patterns
                .map(str::to_owned)
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect()
        }
        Self { include: sorted(filter.included()), exclude: sorted(filter.excluded()) }
    }

    /// The filter with these patterns.
    pub fn filter(&self) -> Result<TableFilter, PatternError> {
        TableFilter::new(&self.include, &self.exclude)
    }

    /// The stored form, which is JSON.
    pub fn encode(&self) -> String {
        serde_json::json!([self.include, self.exclude]).to_string()
    }

    /// Reads the stored form.
    pub fn parse(stored: &str) -> Option<Self> {
        serde_json::from_str(stored).ok().map(|(include, exclude)| Self { include, exclude })
    }
}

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
}

impl TargetState {
    /// A state with no time and no error.
    pub fn new(position: Position, selection: Selection, epoch: u64) -> Self {
        Self { position, selection, epoch, updated_at: None, last_error: None }
    }
}

/// What a target is told about the run.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Context {
    /// To be stored with each commit.
    pub selection: Selection,
    /// Whether the source is encrypted, so that its data must stay out of temporary files.
    pub source_is_encrypted: bool,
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

    /// Records why the run failed, or with `None` that it did not, as far as that can be done. An empty target
    /// stays empty.
    fn record_error(&mut self, message: Option<&str>);

    /// What there is to tell since the last call.
    fn take_events(&mut self) -> Vec<Event> {
        Vec::new()
    }

    /// Changes were missed, and the next transaction is a snapshot.
    fn gap(&mut self, _reason: &CdcError, _context: &Context) -> Result<(), ReplicateError> {
        Ok(())
    }

    /// Whether only a snapshot can follow what [`state`](Self::state) found, as when the target shows half of one.
    fn needs_snapshot(&self) -> bool {
        false
    }

    /// Whether it holds the events themselves, not the tables that they lead to. It then starts from the oldest
    /// snapshot, and a table that is renamed into the filter comes without its older rows.
    fn is_event_stream(&self) -> bool {
        false
    }
}
