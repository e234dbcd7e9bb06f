//! A member's part in durable commits: it saves them at each sync, and ends a command that does not sync.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mvcc_log_archive::{ArchiveError, Outlook};
use mvcc_log_history::Next;

use super::Member;
use crate::backups::commits::{self, TIME_TO_SYNC};
use crate::hold::Held;
use crate::lock;

/// While commits wait, the store is tried again this soon.
const LONGEST_DELAY_OF_COMMITS: Duration = Duration::from_millis(250);

impl Member {
    /// Saves the commits whose syncs are paused. Each sync then waits until its segment is uploaded.
    pub(super) fn secure_commits(&mut self, now: Instant) {
        let must_wait = self.has_failed_to_open() && self.backoff.left(now).is_some();
        if !self.syncs.is_empty() && !must_wait {
            match self.attempt(|backup| backup.secure(now)) {
                Ok(Some(segment)) => {
                    lock(&self.mailbox.board).uploading.add(segment, self.syncs.drain(..))
                }
                Ok(None) => {}
                // The engine syncs a new log's header before the database is set up.
                Err(error)
                    if self.backup.outlook(&error) == Outlook::NoDatabaseYet
                        && !self.has_frames() =>
                {
                    self.syncs.drain(..).for_each(Held::release);
                }
                Err(error) => _ = self.fail(error, now),
            }
            self.sync_watch.note_sync(self.backup.status().sightings);
        }
        if self.failure.is_some_and(|outlook| outlook != Outlook::Passing) {
            self.syncs.drain(..).for_each(Held::fail);
        }
        lock(&self.mailbox.board).unsaved_since = self.syncs.iter().map(|held| held.since).min();
        self.mailbox.release_stored();
    }

    fn has_frames(&self) -> bool {
        let log = lock(&self.mailbox.board).files[0].clone();
        log.metadata().is_ok_and(|log| log.len() > mvcc_log_format::LogHeader::LEN as u64)
    }

    /// Ends a command that commits with no sync, and has the next turn come in time for those that wait.
    pub(super) fn watch_commits(&mut self, next: Next, now: Instant) -> Next {
        let sightings = self.backup.status().sightings;
        if !self.promises_durability() || next == Next::Done {
            return next;
        }
        let within = if self.mailbox.waiting_since().is_some() {
            self.sync_watch.note_sync(sightings);
            LONGEST_DELAY_OF_COMMITS
        } else if self.sync_watch.is_overdue(sightings, now) {
            self.break_promise(commits::unsynced(&self.mailbox.database));
            return next;
        } else if self.sync_watch.has_unsynced(sightings) {
            TIME_TO_SYNC
        } else {
            return next;
        };
        match next {
            Next::In(delay) => Next::In(delay.min(within)),
            Next::WhenWoken => Next::In(within),
            other => other,
        }
    }

    pub(super) fn promises_durability(&self) -> bool {
        self.backups.command.holds_commits.load(Ordering::Relaxed)
            && lock(&self.mailbox.board).is_durable
    }

    pub(super) fn break_promise(&mut self, error: ArchiveError) {
        self.broken_promise.get_or_insert(error);
        self.backups.command.must_end.store(true, Ordering::Relaxed);
    }

    /// Why commits were not durable, as the backup ends.
    pub(super) fn take_broken_promise(&mut self) -> Option<ArchiveError> {
        // A command that fails may have been stopped between a write and its sync.
        let has_unsynced = self.promises_durability()
            && self.backups.command.has_succeeded.load(Ordering::Relaxed)
            && self.sync_watch.has_unsynced(self.backup.status().sightings);
        let unsynced = has_unsynced.then(|| commits::unsynced(&self.mailbox.database));
        self.broken_promise.take().or(unsynced)
    }
}
