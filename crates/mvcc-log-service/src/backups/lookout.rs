//! Reads a database's files as they change, whatever its recorder is waiting for.
//!
//! Waking is most of what a backup costs. So while commits keep coming, the log is read on a timer and has no watch. A
//! checkpoint that is not held leaves only milliseconds, so then each write of a checkpoint is an event.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use mvcc_log_archive::BackupEvent;
use mvcc_log_history::Next;
use mvcc_log_history::events::{POLL_WITHOUT_EVENTS, Writes, wake_promptly};

use super::member::Tell;
use super::{BackupNews, Backups, Mailbox};
use crate::lock;

/// How often a busy log is read, which is how much later than a commit its time can be.
const PACE_UNDER_COMMAND: Duration = Duration::from_millis(10);
const PACE_ALONE: Duration = Duration::from_millis(25);
/// With many databases the pace is a millisecond for each, up to this.
const SLOWEST_PACE: Duration = Duration::from_millis(50);
/// Under a busy writer the recorder takes what was read this soon, unless a save is due before.
const RECORDER_DELAY: Duration = Duration::from_millis(100);
/// Events can be lost, so a quiet database is still read: after this time, multiplied by the number of databases.
const QUIET_LOOK_SPACING: Duration = Duration::from_millis(500);
/// The recorder of a backup at rest looks this often by itself.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Lookout {
    pub(super) backups: Arc<Backups>,
    pub(super) mailbox: Arc<Mailbox>,
    /// Is told once why there are no file events.
    pub(super) warn: Option<Tell>,
    pub(super) is_busy: bool,
}

impl Lookout {
    pub(super) fn turn(&mut self) -> Next {
        let board = lock(&self.mailbox.board);
        let (reader, files, mut poll) = (board.reader.upgrade(), board.files.clone(), board.poll);
        let is_held = board.is_held;
        drop(board);
        if !is_held {
            wake_promptly();
        }
        let is_paged = || reader.as_ref().is_some_and(|reader| reader.is_paged());
        // A busy log or WAL is read on a timer. The other files are watched for checkpoints, unless those are held.
        let watched = match (self.is_busy, is_held) {
            (false, _) => &files[..],
            (true, true) => &[],
            (true, false) if is_paged() => &files[1..2],
            (true, false) => &files[1..],
        };
        // Watches come before the look, so that each later write has an event.
        if poll.is_none() {
            let events = self.backups.events.as_ref().map_err(Clone::clone);
            let watched = events.and_then(|events| {
                watched.iter().try_for_each(|file| events.watch(file, Writes::Next))
            });
            if let (Err(warning), Some(_)) = (watched, &reader) {
                if let Some(warn) = self.warn.take() {
                    warn(BackupNews::Event(BackupEvent::Source(warning)));
                }
                poll = Some(POLL_WITHOUT_EVENTS);
            }
        }
        let Some(reader) = reader else {
            // The change may be the database that the recorder waits for.
            self.is_busy = false;
            self.mailbox.recorder.wake_within(SLOWEST_PACE);
            return Next::WhenWoken;
        };
        let was_busy = std::mem::replace(&mut self.is_busy, reader.read());
        if self.is_busy {
            let delay = if was_busy { RECORDER_DELAY } else { Duration::ZERO };
            self.mailbox.recorder.wake_within(delay);
        } else if poll.is_none() && !was_busy {
            reader.close_log();
        }
        let members = self.backups.members.load(Ordering::Relaxed);
        let has_command = self.backups.command.has_started.load(Ordering::Relaxed);
        let pace = if has_command { PACE_UNDER_COMMAND } else { PACE_ALONE };
        let pause = poll.unwrap_or(match (self.is_busy, was_busy) {
            (true, _) => (Duration::from_millis(1) * members).clamp(pace, SLOWEST_PACE),
            // The log needs its watch back.
            (false, true) => Duration::ZERO,
            (false, false) => QUIET_LOOK_SPACING * members,
        });
        reader.set_pace(pause.min(LONGEST_PAUSE));
        Next::In(pause)
    }
}
