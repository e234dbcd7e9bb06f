//! Gives one database's backup its turns and its paused calls, and tries again after it fails.

mod durability;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, mem};

use mvcc_log_archive::{
    ArchiveError, Backup, BackupEvent, BackupMode, BackupOptions, BackupReport, Location, Outlook,
    Pause, is_blank,
};
use mvcc_log_history::events::in_canonical_folder;
use mvcc_log_history::{Backoff, ErrorKind, Next, Remedy, wal_of};

use super::Backups;
use super::commits::SyncWatch;
use super::lookout::Lookout;
use super::mailbox::{Mail, Mailbox, Unattended};
use crate::hold::{Held, Moment};
use crate::{LONGEST_DELAY, lock};

/// A new database goes through several states before it is one. After this long, its path or its mode may be wrong.
const TIME_TO_APPEAR: Duration = Duration::from_secs(3);
/// Among many databases, an existing file gets longer, since each step of its setup may wait for a turn.
const TIME_TO_BE_SET_UP: Duration = Duration::from_secs(15);
/// How often a database is looked for meanwhile.
const SET_UP_POLL: Duration = Duration::from_millis(200);
/// A backup that still has its archive keeps what it reads in memory, and tries to save it this often.
const LONGEST_DELAY_WHILE_OPEN: Duration = Duration::from_secs(1);
const LONGEST_UPLOAD_DELAY: Duration = Duration::from_secs(5);
/// How often a lease is looked at while it is not known whether its holder lives.
pub(crate) const LEASE_POLL: Duration = Duration::from_millis(500);

/// What a member tells its owner, on the backups' threads.
pub(crate) enum BackupNews {
    Event(BackupEvent),
    /// It will be tried again.
    Failed(ArchiveError, Outlook),
    /// A checkpoint went by under the command without being held.
    Unheld,
    /// It works again after `Failed` or an `Unrestorable` event.
    Recovered,
    /// It was asked to end, and has: with what it reached, and why it got no further.
    Ended(BackupReport, Option<(ArchiveError, Outlook)>),
}

/// Passes a member's news to its owner.
pub(super) type Tell = Arc<dyn Fn(BackupNews) + Send + Sync>;

pub(crate) struct Member {
    backups: Arc<Backups>,
    mailbox: Arc<Mailbox>,
    pub(crate) backup: Backup,
    tell: Tell,
    /// The outlook of the latest error. A turn that saves everything clears it.
    failure: Option<Outlook>,
    is_upload_failing: bool,
    is_unrestorable: bool,
    /// The count of checkpoints when the command started. `None` once one was held, or was reported as unheld.
    checkpoints_before: Option<u64>,
    backoff: Backoff,
    /// Since when it has waited for the database to be set up.
    waiting_since: Option<Instant>,
    /// Whether its file has been seen. The wait starts anew then.
    has_appeared: bool,
    is_sole: bool,
    /// The paused syncs whose commits are not saved yet.
    syncs: Vec<Held>,
    sync_watch: SyncWatch,
    /// Why the command was ended, if commits were to be durable and are not.
    broken_promise: Option<ArchiveError>,
}

impl Member {
    /// Its helpers run at once, and the backup itself after [`start`](Self::start).
    pub(crate) fn new(
        backups: &Arc<Backups>,
        database: &Path,
        archive: &Location,
        options: &BackupOptions,
        tell: impl Fn(BackupNews) + Send + Sync + 'static,
    ) -> Result<Self, ArchiveError> {
        let recorders =
            if archive.is_remote() { &backups.remote_recorders } else { &backups.recorders };
        let mailbox = Arc::new(Mailbox {
            database: database.to_owned(),
            recorder: recorders.task(),
            lookout: backups.lookouts.task(),
            uploader: backups.uploaders.task(),
            upkeeper: backups.upkeepers.task(),
            pulses: backups.pulses.clone(),
            pulse_task: backups.pulse_task.clone(),
            mail: Mutex::default(),
            board: Mutex::default(),
        });
        let backup = mailbox.new_backup(archive, options)?;
        backups.members.fetch_add(1, Ordering::Relaxed);
        let mut member = Self {
            backups: backups.clone(),
            mailbox,
            backup,
            tell: Arc::new(tell),
            failure: None,
            is_upload_failing: false,
            is_unrestorable: false,
            checkpoints_before: Some(0),
            backoff: Backoff::up_to(LONGEST_DELAY),
            waiting_since: (options.mode == BackupMode::AwaitAndFollow).then(Instant::now),
            has_appeared: false,
            is_sole: false,
            syncs: Vec::new(),
            sync_watch: SyncWatch::default(),
            broken_promise: None,
        };
        member.own_files();
        member.publish();
        member.start_helpers(options.mode).map_err(ArchiveError::io(database))?;
        Ok(member)
    }

    /// Has it take the calls on files that the application does not let us see, or that it has yet to link to.
    pub(crate) fn make_sole(&mut self) {
        self.is_sole = true;
        *lock(&self.backups.sole) = Arc::downgrade(&self.mailbox);
    }

    pub(crate) fn start(mut self) -> Result<Arc<Mailbox>, ArchiveError> {
        let mailbox = self.mailbox.clone();
        let started = mailbox.recorder.start(move |now| self.turn(now));
        started.map_err(ArchiveError::io(&mailbox.database)).map(|()| mailbox)
    }

    fn start_helpers(&self, mode: BackupMode) -> io::Result<()> {
        let (backups, mailbox) = (self.backups.clone(), self.mailbox.clone());
        let warn = (mode != BackupMode::Once).then(|| self.tell.clone());
        let mut lookout = Lookout { backups, mailbox, warn, is_busy: false };
        self.mailbox.lookout.start(move |_| lookout.turn())?;

        let mailbox = self.mailbox.clone();
        self.mailbox.upkeeper.start(move |now| {
            let chores = lock(&mailbox.board).chores.upgrade();
            chores.map_or(Next::WhenWoken, |chores| chores.keep_up(now))
        })?;

        let (mailbox, mut backoff) = (self.mailbox.clone(), Backoff::up_to(LONGEST_UPLOAD_DELAY));
        self.mailbox.uploader.start(move |now| {
            let chores = lock(&mailbox.board).chores.upgrade();
            if let Some(left) = backoff.left(now) {
                return Next::Retry(left);
            }
            match chores.map_or(Ok(Next::WhenWoken), |chores| chores.upload(now)) {
                Ok(next) => {
                    if backoff.clear() {
                        mailbox.post(|mail| mail.upload = Some(Ok(())));
                    }
                    next
                }
                Err(error) => {
                    mailbox.post(|mail| mail.upload = Some(Err(error)));
                    if mailbox.waiting_since().is_some() {
                        backoff.clear();
                    }
                    Next::Retry(backoff.fail(Instant::now()))
                }
            }
        })
    }

    fn turn(&mut self, now: Instant) -> Next {
        let was_failing = self.is_failing();
        let (holds, upload, has_successor, is_leaving) = {
            let Mail { holds, upload, successor, is_leaving } = &mut *lock(&self.mailbox.mail);
            (mem::take(holds), upload.take(), successor.is_some(), *is_leaving)
        };
        holds.into_iter().for_each(|held| self.answer(held, now));
        self.secure_commits(now);
        if let Some(outcome) = upload {
            self.is_upload_failing = outcome.is_err();
            outcome.unwrap_or_else(|error| self.fail_upload(error, now));
        }
        if has_successor || is_leaving {
            self.backup.end();
        }
        let next = match (self.has_failed_to_open(), self.backoff.left(now)) {
            // The failure has been reported, and one more try could delay the shutdown for long.
            (true, _) if self.backup.is_ending() && !self.is_sole => Next::Done,
            (true, Some(left)) if !self.backup.is_ending() => Next::Retry(left),
            _ => self.give_turn(now),
        };
        self.note_unheld_checkpoint();
        let next = self.watch_commits(next, now);
        if was_failing && !self.is_failing() {
            (self.tell)(BackupNews::Recovered);
        }
        if next != Next::Done || is_leaving {
            return next;
        }
        let Some(successor) = lock(&self.mailbox.mail).successor.take() else { return next };
        // A failure stands until the successor has worked, and its first try comes at once.
        (self.backup, self.is_upload_failing) = (successor, false);
        self.failure = self.failure.or(was_failing.then_some(Outlook::Passing));
        self.backoff.clear();
        Next::In(Duration::ZERO)
    }

    fn note_unheld_checkpoint(&mut self) {
        let met = self.backup.status().checkpoints;
        match (self.checkpoints_before, self.holds_checkpoints()) {
            (Some(_), false) => self.checkpoints_before = Some(met),
            (Some(before), true) if met > before && !self.backup.is_ending() => {
                self.checkpoints_before = None;
                (self.tell)(BackupNews::Unheld);
            }
            _ => {}
        }
    }

    fn give_turn(&mut self, now: Instant) -> Next {
        if !self.backup.is_saved() {
            self.own_files();
        }
        let outcome = self.attempt(|backup| backup.turn(now));
        self.backup.allow_locks(!self.holds_checkpoints());
        match outcome {
            Ok(next) => {
                lock(&self.mailbox.board).may_start = Some(true);
                if self.backup.is_saved() {
                    (self.failure, self.waiting_since) = (None, None);
                    self.backoff.clear();
                }
                if next == Next::Done {
                    let broken = self.take_broken_promise().map(|it| (it, Outlook::Lasting));
                    (self.tell)(BackupNews::Ended(self.backup.report(), broken));
                }
                next
            }
            Err(error) if self.backup.is_ending() => {
                let outlook = *self.failure.insert(self.backup.outlook(&error));
                let broken = self.broken_promise.take().map(|it| (it, Outlook::Lasting));
                let cause = broken.or(Some((error, outlook)));
                (self.tell)(BackupNews::Ended(self.backup.report(), cause));
                Next::Done
            }
            Err(error) => self.fail(error, now),
        }
    }

    /// Turns a panic into an error of this backup alone, and then publishes the backup's status and events.
    fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Backup) -> Result<T, ArchiveError>,
    ) -> Result<T, ArchiveError> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut self.backup)));
        let outcome = outcome.unwrap_or_else(|_| {
            self.backup.close();
            let database = &self.mailbox.database;
            Err(ArchiveError::refused(database, "its backup panicked", "please report this"))
        });
        self.publish();
        outcome
    }

    fn publish(&mut self) {
        let mut board = lock(&self.mailbox.board);
        board.status = self.backup.status().clone();
        if !self.backup.chores().is_some_and(|it| Arc::downgrade(it).ptr_eq(&board.chores)) {
            self.syncs.extend(board.uploading.take_back());
        }
        if let Some(chores) = self.backup.chores().map(Arc::downgrade) {
            board.unattended = None;
            if !mem::replace(&mut board.chores, chores).ptr_eq(&board.chores) {
                self.mailbox.uploader.wake();
                self.mailbox.upkeeper.wake();
            }
        }
        drop(board);
        self.is_unrestorable &= self.backup.is_open();
        for event in self.backup.take_events() {
            if let BackupEvent::Unrestorable(_) | BackupEvent::Restorable = event {
                self.is_unrestorable = matches!(event, BackupEvent::Unrestorable(_));
            }
            // The targets read the successor's archive by now.
            let is_outdated = matches!(event, BackupEvent::Stored { .. })
                && lock(&self.mailbox.mail).successor.is_some();
            if !is_outdated {
                (self.tell)(BackupNews::Event(event));
            }
        }
    }

    fn holds_checkpoints(&self) -> bool {
        self.backups.command.holds_checkpoints.load(Ordering::Relaxed)
    }

    fn is_failing(&self) -> bool {
        self.failure.is_some() || self.is_upload_failing || self.is_unrestorable
    }

    /// Whether the last try to open and claim the archive has failed.
    fn has_failed_to_open(&self) -> bool {
        !self.backup.is_open() && self.failure.is_some_and(|it| it != Outlook::NoDatabaseYet)
    }

    fn fail(&mut self, error: ArchiveError, now: Instant) -> Next {
        let outlook = self.backup.outlook(&error);
        let is_standby = lock(&self.mailbox.board).is_standby;
        let may_start = match &error {
            ArchiveError::Leased { .. } => None,
            ArchiveError::Taken { .. } => Some(false),
            ArchiveError::Source(error) if error.kind() == ErrorKind::Diverged => Some(false),
            // A standby's command needs the lease.
            _ if is_standby && outlook != Outlook::NoDatabaseYet => {
                (outlook == Outlook::Lasting).then_some(false)
            }
            _ => Some(true),
        };
        // An application that runs on would split the history in two.
        let has_command = self.backups.command.has_started.load(Ordering::Relaxed);
        if matches!(error, ArchiveError::Taken { .. }) && (has_command || is_standby) {
            self.backups.command.fence();
        }
        let next = self.report_and_wait(error, outlook, now);
        lock(&self.mailbox.board).may_start = may_start;
        if may_start.is_some() {
            return next;
        }
        self.backoff.clear();
        self.backoff.fail(Instant::now());
        Next::Retry(LEASE_POLL)
    }

    fn report_and_wait(&mut self, error: ArchiveError, outlook: Outlook, now: Instant) -> Next {
        if !self.has_appeared && !is_blank(&self.mailbox.database) {
            (self.has_appeared, self.waiting_since) = (true, self.waiting_since.and(Some(now)));
        }
        // A switch to MVCC mode goes through the same states as a new database.
        if matches!(&error, ArchiveError::Source(it) if it.remedy() == Remedy::AwaitSetUp)
            && self.failure.is_none()
        {
            self.waiting_since.get_or_insert(now);
        }
        let is_among_many = !self.is_sole && self.mailbox.database.exists();
        let grace = if is_among_many { TIME_TO_BE_SET_UP } else { TIME_TO_APPEAR };
        if outlook == Outlook::NoDatabaseYet {
            if self.waiting_since.is_some_and(|at| now < at + grace) {
                return Next::In(SET_UP_POLL);
            }
            let database = &self.mailbox.database;
            if self.promises_durability() && !is_blank(database) {
                let reason = format!("its commits cannot be durable: {error}");
                self.break_promise(ArchiveError::refused(
                    database,
                    reason,
                    "the command was ended",
                ));
            }
        }
        let is_news = self.failure.replace(outlook) != Some(outlook);
        lock(&self.mailbox.board).unattended = self.has_failed_to_open().then(|| self.unattended());
        let left = self.backoff.left(now).filter(|_| !is_news).unwrap_or_else(|| {
            (self.tell)(BackupNews::Failed(error, outlook));
            self.backoff.fail(Instant::now())
        });
        match self.backup.is_open() {
            true => Next::In(left.min(LONGEST_DELAY_WHILE_OPEN)),
            false => Next::Retry(left),
        }
    }

    /// While the store is away, the recorder goes on filling the staging folder.
    fn fail_upload(&mut self, error: ArchiveError, now: Instant) {
        match self.backup.outlook(&error) {
            Outlook::Lasting => {
                self.backup.close();
                self.is_upload_failing = false;
                self.fail(error, now);
            }
            _ => (self.tell)(BackupNews::Failed(error, Outlook::Passing)),
        }
    }

    fn unattended(&self) -> Unattended {
        match self.failure {
            Some(Outlook::Passing) => Unattended::KeepLog,
            _ => Unattended::LetPass,
        }
    }

    fn answer(&mut self, held: Held, now: Instant) {
        let is_among = |files: &[PathBuf]| held.file.as_ref().is_none_or(|it| files.contains(it));
        let mut files = lock(&self.mailbox.board).files.clone();
        if !is_among(&files) {
            files = self.own_files();
        }
        if !is_among(&files) {
            return held.release();
        }
        if held.moment == Moment::Sync {
            return self.syncs.push(held);
        }
        let pause = match (held.moment, &held.file) {
            (Moment::WalStart, Some(_)) => Pause::BeforeWal,
            (Moment::Cut, file) if file.as_ref().is_none_or(|file| *file == files[0]) => {
                Pause::BeforeLogCut
            }
            (Moment::WalStart, None) => Pause::BeforeUnknownWrite,
            _ => Pause::Other,
        };
        self.backup.expect_wal(held.salts);
        self.checkpoints_before = None;
        let (paused_at, mut may_go_on) = (held.since, true);
        if !self.has_failed_to_open() {
            let outcome = self.attempt(|backup| {
                let outcome;
                (may_go_on, outcome) = backup.hold(pause, now);
                outcome
            });
            outcome.unwrap_or_else(|error| _ = self.fail(error, now));
        }
        match may_go_on {
            false => held.fail(),
            true if self.has_failed_to_open() => self.unattended().answer(held, &files[0]),
            true => held.release(),
        }
        let mut board = lock(&self.mailbox.board);
        (board.is_held, board.held) = (true, board.held + paused_at.elapsed());
    }

    /// Has the events and calls of the database's files come here. Links may have changed since the last time.
    fn own_files(&mut self) -> Arc<[PathBuf]> {
        let database = &self.mailbox.database;
        let named = in_canonical_folder(database);
        let file = database.canonicalize().unwrap_or_else(|_| named.clone());
        let mut files =
            vec![file.with_extension("db-log"), file.clone(), wal_of(&file), wal_of(&named)];
        files.dedup();
        let files: Arc<[_]> = files.into();
        let earlier = mem::replace(&mut lock(&self.mailbox.board).files, files.clone());
        if earlier != files {
            self.hand_over(&earlier, &files);
            self.mailbox.lookout.wake();
        }
        files
    }

    fn hand_over(&self, earlier: &[PathBuf], files: &[PathBuf]) {
        let mut owners = lock(&self.backups.owners);
        for file in earlier {
            // A later backup may have taken the file over.
            if owners.get(file).is_some_and(|owner| Arc::ptr_eq(owner, &self.mailbox)) {
                owners.remove(file);
            }
        }
        owners.extend(files.iter().map(|file| (file.clone(), self.mailbox.clone())));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let files = lock(&self.mailbox.board).files.clone();
        self.hand_over(&files, &[]);
        self.backups.members.fetch_sub(1, Ordering::Relaxed);
        // This lets the calls go on that no turn will answer, and fails the commits among them.
        drop(Vec::from_iter(lock(&self.mailbox.board).uploading.take_back()));
        *lock(&self.mailbox.mail) = Mail { is_leaving: true, ..Mail::default() };
        let Mailbox { lookout, uploader, upkeeper, .. } = &*self.mailbox;
        [lookout, uploader, upkeeper].into_iter().for_each(|helper| helper.cancel());
    }
}
