//! Ends a run that cannot go on: as near to the transaction at fault as it can, and with that transaction's error.

use std::time::Duration;

use mvcc_log_cdc::{ErrorKind as SourceErrorKind, OnGap, Position};

use super::{Pause, Replica, TargetRef};
use crate::error::Fault;
use crate::{ErrorKind, Event, Remedy, ReplicateError, Target};

impl<T: TargetRef, R: FnMut(Event)> Replica<T, R> {
    /// Commits what came before the failing transaction, and records the error.
    pub(super) fn give_up(
        &mut self,
        mut error: ReplicateError,
        can_reopen: bool,
    ) -> ReplicateError {
        use SourceErrorKind::{Corrupt, Diverged, NeedsDatabase, Unsupported};
        let is_first_contact =
            !self.options.is_part_of_following() && self.summary.transactions == 0;
        match error.kind() {
            // The target is out of reach, is another replicator's, or was never this run's. Nothing is recorded in it.
            ErrorKind::Unavailable | ErrorKind::Fenced => return error,
            ErrorKind::Refused | ErrorKind::Source(Diverged) if is_first_contact => return error,
            // One transaction is at fault.
            ErrorKind::Failed | ErrorKind::Source(Corrupt | NeedsDatabase | Unsupported) => {
                if let (Some(end), true) = (self.batch.end, can_reopen) {
                    error = self.salvage(end, error);
                }
                if self.context.is_fresh && error.remedy() == Some(&Remedy::Resync) {
                    error = Fault::from(error).advise(Remedy::Exclude).about(&self.target);
                }
            }
            _ => {}
        }
        self.target.record_error(Some(&error.to_string()));
        error
    }

    /// Applies the lost batch again, up to `end`. A target may put work off and reorder it, so that an error comes out
    /// at a later transaction, or blames the wrong one of two rows that clash.
    fn salvage(&mut self, end: Position, error: ReplicateError) -> ReplicateError {
        tracing::info!(
            transactions = self.batch.transactions,
            "halving a failed batch to find the transaction at fault"
        );
        let before = (self.options.clone(), self.context.clone());
        self.is_muted = true;
        let own = self.find_failing_transaction(end, error.kind());
        ((self.options, self.context), self.limit, self.is_muted) = (before, None, false);
        own.filter(|own| own.kind() == ErrorKind::Failed).unwrap_or(error)
    }

    /// Commits what it can up to `end`, and gives the error of the transaction after that.
    fn find_failing_transaction(
        &mut self,
        end: Position,
        kind: ErrorKind,
    ) -> Option<ReplicateError> {
        let until = self.options.stream.until.replace(end);
        (self.options.stream.follow, self.options.batch_time) = (false, Duration::MAX);
        // Any other trouble only leaves the target further behind, and the first error is the one to report.
        if self.commit_sound_part(self.batch.transactions).is_err() || kind != ErrorKind::Failed {
            return None;
        }
        // Nothing is reported from here, so a gap must not be bridged.
        (self.options.stream.until, self.options.stream.on_gap) = (until, OnGap::Fail);
        self.limit = Some(1);
        self.attempt_or_roll_back().err()
    }

    /// Commits the next `suspects` transactions up to the first that fails, which it finds by halving.
    fn commit_sound_part(&mut self, mut suspects: u64) -> Result<(), ReplicateError> {
        loop {
            let tried = self.limit.unwrap_or(suspects);
            let committed_before = self.summary.transactions;
            let outcome = self.attempt_or_roll_back();
            let committed = self.summary.transactions - committed_before;
            suspects = match outcome {
                Ok(()) => suspects.saturating_sub(committed.max(tried)),
                Err(error) if error.kind() == ErrorKind::Failed => {
                    tried.saturating_sub(committed + 1)
                }
                Err(error) => return Err(error),
            };
            if suspects == 0 {
                return Ok(());
            }
            self.limit = Some(suspects.div_ceil(2));
        }
    }

    fn attempt_or_roll_back(&mut self) -> Result<(), ReplicateError> {
        let mut attempt = || {
            let state = self.target.state()?;
            self.profile = self.target.profile();
            let mut reading = self.open(state)?;
            while self.read(&mut reading)? != Pause::Ended {}
            Ok(())
        };
        attempt().inspect_err(|_| self.target.rollback())
    }
}
