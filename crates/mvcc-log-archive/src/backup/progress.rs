//! Follows commits from the look that found them to the archive.

use std::collections::VecDeque;
use std::time::SystemTime;

use crate::BackupEvent;
use crate::backup::session::{Intake, Session};

/// How far an archive is behind its database.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct BackupStatus {
    /// The archive can restore every commit that was made by then, as far as this run has seen to that.
    pub complete_at: Option<SystemTime>,
    /// Since when there has been something that the archive lacks, or a failure.
    pub behind_since: Option<SystemTime>,
    /// The length of the frames that were read, and are not in the archive yet.
    pub behind_bytes: u64,
    /// When the latest commit was seen.
    pub last_commit_at: Option<SystemTime>,
    /// Since when the newest commit has waited for pages, without which it cannot be restored.
    pub lacks_pages_since: Option<SystemTime>,
    /// How many checkpoints it has met since it last claimed the archive.
    pub checkpoints: u64,
    /// How often it has seen commits being made. Several can count as one.
    pub sightings: u64,
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) status: BackupStatus,
    unsaved: Option<Intake>,
    /// What is saved on this machine, and the segment that the archive needs for it.
    undelivered: VecDeque<(u64, Intake)>,
    /// The last segment that was counted; `None` before the session's first.
    counted: Option<u64>,
    /// The last segment that readers were told of while the log had a bad frame.
    told_despite_damage: Option<u64>,
}

impl Progress {
    /// Nothing is under way. Until a look shows otherwise, the archive counts as behind.
    pub(super) fn new(mut status: BackupStatus) -> Self {
        status.behind_since.get_or_insert_with(SystemTime::now);
        Self { status, ..Self::default() }
    }

    /// Takes stock after a look that began at `looked_at`, and reports what has arrived. A look that was not sound
    /// shows nothing about what the archive lacks.
    pub(super) fn update(
        &mut self,
        session: &mut Session,
        looked_at: SystemTime,
        is_sound: bool,
    ) -> Option<BackupEvent> {
        let status = &mut self.status;
        if let Some(new) = session.intake.take() {
            status.last_commit_at = Some(new.last_at);
            self.unsaved = Some(new.after(self.unsaved));
        }
        let (saved, delivered) = session.outbox.segments();
        let nothing = Intake { bytes: 0, first_at: looked_at, last_at: looked_at };
        status.lacks_pages_since =
            session.lacks_image().then(|| status.lacks_pages_since.unwrap_or(looked_at));
        status.checkpoints = session.checkpoints;
        status.sightings += std::mem::take(&mut session.watched_runs);
        let has_pages = session.is_attached() && !session.lacks_image();
        if !has_pages || session.faults.first().is_some() {
            self.unsaved.get_or_insert(nothing);
        } else if session.save_due_in().is_none()
            && (self.counted != Some(saved) || self.unsaved.is_some())
        {
            self.counted = Some(saved);
            self.undelivered.push_back((saved, self.unsaved.take().unwrap_or(nothing)));
        }
        let arrived = self.undelivered.partition_point(|&(segment, _)| segment <= delivered);
        let arrived = self.undelivered.drain(..arrived).map(|(_, intake)| intake);
        let arrived = arrived.reduce(|earlier, later| later.after(Some(earlier)));
        let waiting = || self.undelivered.iter().map(|(_, intake)| intake).chain(&self.unsaved);
        let oldest = waiting().next().map(|oldest| oldest.first_at);
        status.behind_bytes = waiting().map(|intake| intake.bytes).sum();
        status.behind_since = status.behind_since.filter(|_| !is_sound).or(oldest);
        if is_sound {
            let arrived_at = arrived.map(|arrived| arrived.last_at).or(status.complete_at);
            status.complete_at = if oldest.is_none() { Some(looked_at) } else { arrived_at };
        }
        // A bad frame hides only later commits. Targets still need those before it, and a fork that it has caused.
        let is_partly_stored = has_pages
            && session.faults.is_only_in_log()
            && saved == delivered
            && self.told_despite_damage.replace(delivered) != Some(delivered);
        arrived
            .or(is_partly_stored.then_some(nothing))
            .map(|arrived| BackupEvent::Stored { bytes: arrived.bytes, seen_at: arrived.first_at })
    }
}
