//! Decides from the target's state whether a run may go on, and from where.

use mvcc_log_cdc::Start;

use super::Run;
use crate::error::Fault;
use crate::{Event, Origin, Remedy, ReplicateError, TargetState, check_source};

const MAX_NAME_LEN: usize = 1024;

impl Run<'_> {
    /// Where to start, and whether the target has an error on record.
    pub(super) fn start(&mut self) -> Result<(Start, bool), ReplicateError> {
        let state = self.target.state()?;
        self.summary.position = state.as_ref().map(|state| state.position);
        self.settle_origin(state.as_ref())?;
        let refuse = |cause: &str, remedy: Remedy| {
            Err(Fault::refused(cause).advise(remedy).about(&self.target))
        };
        let start = match &state {
            Some(state) if !self.options.resync && state.selection != self.context.selection => {
                let cause = format!("it was built with a filter {}", state.selection);
                return refuse(&cause, Remedy::SameFilterOrResync);
            }
            _ if self.target.needs_snapshot() && !self.source.has_snapshot() => {
                let cause = "it can go on only with a snapshot, which a log by itself lacks";
                return refuse(cause, Remedy::GiveDatabase);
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
                let cause = "a resync needs a snapshot, which a log by itself lacks";
                return refuse(cause, Remedy::GiveDatabase);
            }
            None => {
                (self.report)(Event::NoSnapshot);
                Start::Log
            }
        };
        Ok((start, state.is_some_and(|state| state.last_error.is_some())))
    }

    /// Refuses another source, and works out the origin that the target is to store.
    fn settle_origin(&mut self, state: Option<&TargetState>) -> Result<(), ReplicateError> {
        let name = self.options.source_name.as_deref();
        if name.is_some_and(|name| name.is_empty() || name.len() > MAX_NAME_LEN) {
            let cause = format!("a source's name must have 1 to {MAX_NAME_LEN} bytes");
            return Err(Fault::refused(cause).advise("give another name").about(&self.target));
        }
        let Some(state) = state.filter(|_| !self.options.resync) else {
            self.context.origin = Origin::of(self.source, name);
            return Ok(());
        };
        check_source(self.source, name, &self.target, state, &self.options.stream)?;
        self.context.origin =
            state.origin.clone().unwrap_or_default().continued_by(self.source, name);
        self.is_origin_stored =
            !self.target.keeps_origin() || state.origin.as_ref() == Some(&self.context.origin);
        Ok(())
    }
}
