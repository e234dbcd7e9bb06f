//! Durable commits: the engine's sync of its log waits until the archive has what it has written.

use std::path::Path;
use std::time::{Duration, Instant};

use mvcc_log_archive::{ArchiveError, Chores};

use crate::hold::Held;

/// The engine syncs right after it writes. Commits with no sync after this long, at two looks, have had none.
pub(super) const TIME_TO_SYNC: Duration = Duration::from_secs(1);

/// The syncs whose commits are saved on this machine, each with the segment that it waits for.
#[derive(Default)]
pub(super) struct Uploading(Vec<(u64, Held)>);

impl Uploading {
    pub(super) fn add(&mut self, segment: u64, syncs: impl IntoIterator<Item = Held>) {
        self.0.extend(syncs.into_iter().map(|held| (segment, held)));
    }

    pub(super) fn release_stored(&mut self, chores: &Chores) {
        let stored = self.0.extract_if(.., |(segment, _)| chores.has_stored(*segment));
        stored.for_each(|(_, held)| held.release());
    }

    /// Another session numbers its segments anew, so these have to be saved again.
    pub(super) fn take_back(&mut self) -> impl Iterator<Item = Held> {
        self.0.drain(..).map(|(_, held)| held)
    }

    pub(super) fn oldest(&self) -> Option<Instant> {
        self.0.iter().map(|(_, held)| held.since).min()
    }
}

/// Notices commits that the application does not sync, which would return before the archive has them.
#[derive(Default)]
pub(super) struct SyncWatch {
    /// The backup's [sightings](mvcc_log_archive::BackupStatus::sightings) at the last sync.
    synced: u64,
    /// When later ones were last looked at, and how often they were found with no sync.
    doubt: Option<(Instant, u32)>,
}

impl SyncWatch {
    pub(super) fn note_sync(&mut self, sightings: u64) {
        *self = Self { synced: sightings, doubt: None };
    }

    pub(super) fn has_unsynced(&self, sightings: u64) -> bool {
        sightings > self.synced
    }

    /// Whether a sync is overdue. It takes two looks, since this process may itself have been paused.
    pub(super) fn is_overdue(&mut self, sightings: u64, now: Instant) -> bool {
        if !self.has_unsynced(sightings) {
            return false;
        }
        let (at, looks) = self.doubt.get_or_insert((now, 0));
        if now >= *at + TIME_TO_SYNC {
            (*at, *looks) = (now, *looks + 1);
        }
        *looks >= 2
    }
}

pub(super) fn unsynced(database: &Path) -> ArchiveError {
    let reason = "it has had commits that were not durable, since no sync of its log or WAL was seen: the application has \
                  `PRAGMA synchronous` below FULL, uses io_uring, or runs outside the command";
    let remedy = "set `synchronous` to FULL, and write only from the command";
    ArchiveError::refused(database, reason, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_late_look_is_no_missing_sync() {
        let (mut watch, start) = (SyncWatch::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!watch.is_overdue(1, at(0)) && !watch.is_overdue(1, at(60)));
        watch.note_sync(1);
        assert!(
            !watch.is_overdue(1, at(61))
                && !watch.is_overdue(2, at(62))
                && !watch.is_overdue(2, at(63))
        );
        assert!(watch.is_overdue(2, at(64)));
    }
}
