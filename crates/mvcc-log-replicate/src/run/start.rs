//! Decides from the target's state whether a run may go on, and from where.

use mvcc_log_cdc::{CdcError, Position, Start};

use super::{Replica, TargetRef};
use crate::error::Fault;
use crate::{Event, Lag, Origin, Remedy, ReplicateError, TargetState, check_source, lag};

const MAX_NAME_LEN: usize = 1024;

impl<T: TargetRef, R: FnMut(Event)> Replica<T, R> {
    /// Where a target in this state has to start.
    pub(super) fn start(&mut self, state: Option<&TargetState>) -> Result<Start, ReplicateError> {
        self.summary.position = state.map(|state| state.position);
        self.context.is_fresh |= state.is_none() || self.options.resync;
        self.settle_origin(state)?;
        self.settle_columns(state);
        let must_mend = match state {
            Some(state) => self.must_mend(state.position)?,
            None => false,
        };
        self.context.origin.knows_user_types &= !self.may_lack_definitions();
        self.is_origin_stored = !self.profile.keeps_origin
            || state.is_none_or(|state| state.origin.as_ref() == Some(&self.context.origin));

        let refuse = |cause: &str, remedy: Remedy| {
            Err(Fault::refused(cause).advise(remedy).about(&self.target))
        };
        Ok(match state {
            Some(state) if !self.options.resync && state.selection != self.context.selection => {
                let cause = format!("it was built with a filter {}", state.selection);
                return refuse(&cause, Remedy::SameFilterOrResync);
            }
            _ if self.profile.needs_snapshot && !self.source.has_snapshot() => {
                let cause = "it can go on only with a snapshot, which a log by itself lacks";
                return refuse(cause, Remedy::GiveDatabase);
            }
            Some(state) if !self.options.resync && self.profile.needs_snapshot => {
                // Another history is still refused.
                self.source_has(state.position)?;
                Start::LatestSnapshot
            }
            Some(_) if must_mend => {
                if !self.source.has_snapshot() {
                    let cause = "it holds the stored forms of custom types, and mending that takes a snapshot";
                    return refuse(cause, Remedy::GiveDatabase);
                }
                self.tell(Event::Mending);
                Start::LatestSnapshot
            }
            Some(state) if !self.options.resync => Start::After(state.position),
            _ if self.source.has_snapshot() => Start::LatestSnapshot,
            Some(_) => {
                let cause = "a resync needs a snapshot, which a log by itself lacks";
                return refuse(cause, Remedy::GiveDatabase);
            }
            None => {
                self.tell(Event::NoSnapshot);
                Start::Log
            }
        })
    }

    /// Whether the source can be read on from `position`. A position of another history is an error.
    fn source_has(&self, position: Position) -> Result<bool, CdcError> {
        Ok(matches!(lag(&self.source, position, &self.options.stream)?, Lag::Transactions { .. }))
    }

    /// Keeps hiding the columns that the target's patterns have followed through renames and copies.
    fn settle_columns(&mut self, state: Option<&TargetState>) {
        let in_target = state.map(|state| (&state.selection.columns, state.position));
        let known = in_target.or(self.hidden_before.as_ref().map(|(hidden, at)| (hidden, *at)));
        // A fresh start may bring another history, which never comes to that position.
        let resumes = state.is_some() && !self.options.resync;
        let is_ahead = |at: &Position| resumes || self.source_has(*at).unwrap_or(false);
        let position = known.map(|(_, at)| at).filter(is_ahead);
        let filter = &mut self.options.stream.columns;
        let held = &mut self.context.selection.columns;
        *held = filter.to_hidden_columns();
        let Some((stored, _)) = known else { return };
        *filter = std::mem::take(filter).remembering(stored, position);
        if stored.asks_as(held) {
            *held = stored.clone();
        }
    }

    /// Refuses another source, and works out the origin that the target is to store.
    fn settle_origin(&mut self, state: Option<&TargetState>) -> Result<(), ReplicateError> {
        let name = self.options.source_name.as_deref();
        if name.is_some_and(|name| name.is_empty() || name.len() > MAX_NAME_LEN) {
            let cause = format!("a source's name must have 1 to {MAX_NAME_LEN} bytes");
            return Err(Fault::refused(cause).advise("give another name").about(&self.target));
        }
        let database = self.options.backup_of.as_deref();
        let given = Origin::of(&self.source, name).backing_up(database);
        let Some(state) = state.filter(|_| !self.options.resync) else {
            self.context.origin = given;
            return Ok(());
        };
        if !state.origin.as_ref().is_some_and(|held| held.matches(&given)) {
            check_source(&self.source, name, &self.target, state, &self.options.stream)?;
        }
        let stored = state.origin.clone().unwrap_or_default();
        self.context.origin = stored.continued_by(&self.source, name).backing_up(database);
        Ok(())
    }
}
