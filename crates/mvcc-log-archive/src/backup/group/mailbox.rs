//! How file events, held calls and the owner's wishes reach one database's job.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mvcc_log_history::Looker;
use mvcc_log_history::pool::{Next, Task};

use super::{BackupStatus, lock};
use crate::BackupOptions;
use crate::hold::{Held, Moment};

/// Commits are gathered this long for one turn.
pub(super) const GATHERING: Duration = Duration::from_millis(50);

pub(super) struct Settings {
    pub(super) archive: PathBuf,
    pub(super) options: BackupOptions,
}

/// What other threads share with a member.
pub(super) struct Mailbox {
    pub(super) task: Task,
    pub(super) status: Mutex<BackupStatus>,
    pub(super) mail: Mutex<Mail>,
    pub(super) has_event: AtomicBool,
    /// A checkpoint that is not held waits for nobody. So a second job looks at each event, even while this one
    /// waits for the disk.
    pub(super) look_task: Task,
    pub(super) looking: Mutex<(Option<Looker>, Option<Duration>)>,
    pub(super) is_held: AtomicBool,
    /// Set after the archive has failed to open. The next try may wait long for a server, and the application must not.
    pub(super) stand_in: Mutex<Option<StandIn>>,
}

#[derive(Default)]
pub(super) struct Mail {
    pub(super) holds: Vec<(Held, Instant)>,
    pub(super) settings: Option<Settings>,
    pub(super) is_leaving: bool,
}

impl Mailbox {
    pub(super) fn post(&self, write: impl FnOnce(&mut Mail)) {
        write(&mut lock(&self.mail));
        self.task.wake();
    }

    /// Gives the call back if no turn will answer it.
    pub(super) fn hold(&self, held: Held, at: Instant) -> Option<(Held, Instant)> {
        if let Some(stand_in) = &*lock(&self.stand_in) {
            stand_in.answer(held);
            return None;
        }
        let mut hold = Some((held, at));
        self.post(|mail| mail.holds.extend(hold.take_if(|_| !mail.is_leaving)));
        hold
    }

    pub(super) fn note_event(&self) {
        if !self.is_held.load(Ordering::Relaxed) {
            self.look_task.wake();
        }
        if !self.has_event.swap(true, Ordering::SeqCst) {
            self.task.wake_within(GATHERING);
        }
    }

    pub(super) fn look(&self) -> Next {
        let (looker, poll) = &*lock(&self.looking);
        looker.iter().for_each(Looker::look);
        poll.filter(|_| looker.is_some()).map_or(Next::WhenWoken, Next::In)
    }
}

/// Answers held calls while there is no session.
pub(super) struct StandIn {
    /// The log, if it is kept for an archive that may come back.
    pub(super) kept_log: Option<PathBuf>,
}

impl StandIn {
    pub(super) fn answer(&self, held: Held) {
        let has_frames = |log: &PathBuf| log.metadata().is_ok_and(|log| log.len() > 0);
        if held.moment == Moment::WalStart && self.kept_log.as_ref().is_some_and(has_frames) {
            held.fail();
        } else {
            held.release();
        }
    }
}
