//! How paused calls, the helpers' results and the owner's wishes reach one database's backup.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use mvcc_log_archive::{
    ArchiveError, Backup, BackupOptions, BackupStatus, Chores, Location, Pulses, Wake,
};
use mvcc_log_history::TailReader;
use mvcc_log_history::archive::Archive;
use mvcc_log_history::wal_mode::is_in_wal_mode;

use super::commits::Uploading;
use crate::hold::{Held, Moment, is_wal};
use crate::pool::Task;
use crate::{Status, lock};

/// What other threads share with a backup's member.
pub(crate) struct Mailbox {
    pub(super) database: PathBuf,
    pub(super) recorder: Task,
    pub(super) lookout: Task,
    pub(super) uploader: Task,
    pub(super) upkeeper: Task,
    pub(super) pulses: Arc<Pulses>,
    pub(super) pulse_task: Task,
    pub(super) mail: Mutex<Mail>,
    pub(super) board: Mutex<Board>,
}

/// What the member has yet to act on.
#[derive(Default)]
pub(super) struct Mail {
    pub(super) holds: Vec<Held>,
    /// How the latest upload went, if it failed or ended a run of failures.
    pub(super) upload: Option<Result<(), ArchiveError>>,
    /// The backup to go on with once this one has ended.
    pub(super) successor: Option<Backup>,
    pub(super) is_leaving: bool,
}

/// What the member shows to other threads.
#[derive(Default)]
pub(super) struct Board {
    pub(super) status: BackupStatus,
    /// How long the application has waited in checkpoints, in all.
    pub(super) held: Duration,
    /// The log, the database and where its WAL may be, by canonical paths.
    pub(super) files: Arc<[PathBuf]>,
    pub(super) reader: Weak<TailReader>,
    pub(super) poll: Option<Duration>,
    pub(super) chores: Weak<Chores>,
    pub(super) is_durable: bool,
    pub(super) is_standby: bool,
    pub(super) uploading: Uploading,
    /// Since when the oldest commit has waited that is not yet saved on this machine.
    pub(super) unsaved_since: Option<Instant>,
    /// Whether the application's checkpoints are known to wait for the backup.
    pub(super) is_held: bool,
    /// Whether an application may start, once the backup has tried to claim the archive. It may not if another
    /// backup has the archive, or if the database does not continue it.
    pub(super) may_start: Option<bool>,
    /// Set after the archive has failed to open. The next try may wait long for a server, and the application must not.
    pub(super) unattended: Option<Unattended>,
}

/// How paused calls are answered while there is no archive to save to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unattended {
    /// The archive may come back, so checkpoints fail and the log is kept for it.
    KeepLog,
    LetPass,
}

impl Unattended {
    pub(super) fn answer(self, held: Held, log: &Path) {
        let has_frames = log.metadata().is_ok_and(|log| log.len() > 0);
        let begins_checkpoint = held.moment == Moment::WalStart && held.file.is_some();
        if self == Self::KeepLog && begins_checkpoint && has_frames {
            held.fail();
        }
    }
}

impl Mailbox {
    /// Makes a backup of the database that wakes this mailbox's tasks.
    pub(super) fn new_backup(
        self: &Arc<Self>,
        archive: &Location,
        options: &BackupOptions,
    ) -> Result<Backup, ArchiveError> {
        let (mailbox, poll) = (Arc::downgrade(self), options.poll);
        let mut options = options.clone();
        options.pulses = self.pulses.clone();
        let mut board = lock(&self.board);
        (board.is_durable, board.is_standby) = (options.is_durable, options.is_standby);
        drop(board);
        Backup::new(&self.database, archive, &options, move |wake| {
            let Some(mailbox) = mailbox.upgrade() else { return };
            match wake {
                Wake::Recorder => mailbox.recorder.wake_within(Duration::ZERO),
                Wake::Uploader => mailbox.uploader.wake_within(Duration::ZERO),
                Wake::Upkeep => mailbox.upkeeper.wake_within(Duration::ZERO),
                Wake::Stored => mailbox.release_stored(),
                Wake::Pulse => mailbox.pulse_task.wake_within(Duration::from_millis(100)),
                Wake::Lookout(reader) => {
                    let mut board = lock(&mailbox.board);
                    (board.reader, board.poll) = (reader, poll);
                    mailbox.lookout.wake();
                }
            }
        })
    }

    /// Ends the backup, and goes on with these settings with no wait after a failure. Checkpoints are held meanwhile.
    pub(crate) fn restart(
        self: &Arc<Self>,
        archive: &Location,
        options: &BackupOptions,
    ) -> Result<Archive, ArchiveError> {
        let successor = self.new_backup(archive, options)?;
        let archive = successor.archive().clone();
        self.post(|mail| mail.successor = Some(successor));
        Ok(archive)
    }

    /// Has it store all that the database has now, and end.
    pub(crate) fn finish(&self) {
        self.post(|mail| mail.is_leaving = true);
    }

    /// Ends it with no further turn, and waits until it has let go of its archive.
    pub(crate) fn abandon(&self) {
        self.recorder.cancel();
        self.recorder.join();
    }

    pub(crate) fn may_start(&self) -> Option<bool> {
        lock(&self.board).may_start
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.recorder.is_done()
    }

    /// Completes `counts` with the backup's lag, and with how long it has held the application.
    pub(crate) fn status(&self, counts: Status) -> Status {
        let commit_wait = self.waiting_since().map(|since| since.elapsed());
        let Board { status, held, .. } = &*lock(&self.board);
        Status {
            behind_since: status.behind_since,
            behind_bytes: status.behind_bytes,
            last_commit_at: status.last_commit_at,
            complete_at: status.complete_at,
            lacks_pages_since: status.lacks_pages_since,
            held: Some(*held),
            commit_wait,
            ..counts
        }
    }

    /// Since when the oldest commit has waited for the archive.
    pub(crate) fn waiting_since(&self) -> Option<Instant> {
        let board = lock(&self.board);
        board.uploading.oldest().into_iter().chain(board.unsaved_since).min()
    }

    pub(super) fn release_stored(&self) {
        let mut board = lock(&self.board);
        let chores = board.chores.upgrade();
        chores.iter().for_each(|chores| board.uploading.release_stored(chores));
        // Unlock first: dropping the last reference to the chores may wait for the network.
        drop(board);
    }

    pub(super) fn post(&self, write: impl FnOnce(&mut Mail)) {
        write(&mut lock(&self.mail));
        self.recorder.wake();
    }

    /// Gives the call back if no turn will answer it.
    pub(super) fn hold(&self, held: Held) -> Option<Held> {
        let board = lock(&self.board);
        let is_on_wal = held.file.as_deref().is_some_and(is_wal);
        let held = match (held.moment, board.unattended) {
            (Moment::Sync, _) if !board.is_durable => return None,
            // In MVCC mode, a sync of the WAL belongs to a checkpoint and not to a commit.
            (Moment::Sync, _) if is_on_wal && !is_in_wal_mode(&self.database) => return None,
            (Moment::Sync, _) => held.guarded(),
            (_, Some(unattended)) => {
                unattended.answer(held, &board.files[0]);
                return None;
            }
            _ => held,
        };
        drop(board);
        let mut held = Some(held);
        self.post(|mail| mail.holds.extend(held.take_if(|_| !mail.is_leaving)));
        held
    }
}
