//! One database of a group: a session that gets turns, and is opened again after it fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_cdc::Notice;
use mvcc_log_history::pool::{Backoff, Next};
use mvcc_log_history::{FileStamp, Subscription, store};

use super::mailbox::{GATHERING, Mail, Mailbox, Settings, StandIn};
use super::progress::Progress;
use super::{BackupStatus, Shared, lock};
use crate::backup::session::{SET_UP_TIME, Session, Watching};
use crate::backup::{advance, answer, finish, is_fatal, is_not_ready, patience, require_database};
use crate::hold::Held;
use crate::{ArchiveError, BackupEvent, BackupOptions};

/// A file that is there gets this long to become a database, since each step of that may be held.
const CREATION_TIME: Duration = Duration::from_secs(15);
/// After so long without an event, a session gives up its buffers.
const QUIET_BEFORE_REST: Duration = Duration::from_secs(1);
/// Events can be lost, so the files' stamps are compared this often.
const CHECK_AT_REST: Duration = Duration::from_secs(30);
const WITHOUT_EVENTS: Duration = Duration::from_millis(5);

type Reporter = Arc<dyn Fn(BackupEvent) + Send + Sync>;
type GroupedSession = Session<Box<dyn FnMut(BackupEvent) + Send>>;

struct Failure {
    backoff: Backoff,
    retry_at: Instant,
    /// The database is not one yet, so each change of it is worth a look.
    is_waiting: bool,
    /// The archive may come back, and the log is kept for it.
    keeps_log: bool,
    /// It lasts until the archive has more than this segment.
    upload_after: Option<u64>,
}

pub(super) struct Member {
    group: Arc<Shared>,
    mailbox: Arc<Mailbox>,
    database: PathBuf,
    settings: Settings,
    report: Reporter,
    session: Option<GroupedSession>,
    progress: Progress,
    /// The log, the database and where its WAL may be, by canonical paths.
    files: Vec<PathBuf>,
    subscription: Option<Subscription>,
    /// The files' stamps before the last look, while it rests.
    rests_at: Option<Vec<Option<FileStamp>>>,
    failure: Option<Failure>,
    /// When it began to wait for the database to be set up, until that is.
    new_since: Option<Instant>,
}

impl Member {
    pub(super) fn start(
        group: &Arc<Shared>,
        database: &Path,
        settings: Settings,
        report: Reporter,
    ) -> std::io::Result<Arc<Mailbox>> {
        let status = BackupStatus { behind_since: Some(SystemTime::now()), ..Default::default() };
        let mailbox = Arc::new(Mailbox {
            task: group.recorders[usize::from(store::is_remote(&settings.archive))].task(),
            status: Mutex::new(status),
            mail: Mutex::default(),
            has_event: AtomicBool::new(false),
            look_task: group.lookers.task(),
            looking: Mutex::default(),
            is_held: AtomicBool::new(false),
            stand_in: Mutex::default(),
        });
        let mut member = Self {
            group: group.clone(),
            mailbox: mailbox.clone(),
            database: database.to_owned(),
            settings,
            report,
            session: None,
            progress: Progress::default(),
            files: Vec::new(),
            subscription: None,
            rests_at: None,
            failure: None,
            new_since: Some(Instant::now()),
        };
        member.own_files();
        let looking = mailbox.clone();
        mailbox.look_task.start(move || looking.look())?;
        mailbox.task.start(move || member.turn())?;
        Ok(mailbox)
    }

    /// Has the calls on the database's files come here. Links may have changed since the last time.
    fn own_files(&mut self) {
        let named = canonical_folder(&self.database);
        let file = self.database.canonicalize().unwrap_or_else(|_| named.clone());
        let wal_of = |name: &Path| {
            let mut wal = name.as_os_str().to_owned();
            wal.push("-wal");
            PathBuf::from(wal)
        };
        let mut files =
            vec![file.with_extension("db-log"), file.clone(), wal_of(&file), wal_of(&named)];
        files.dedup();
        if files != self.files {
            self.disown_files();
            lock(&self.group.owners)
                .extend(files.iter().map(|file| (file.clone(), self.mailbox.clone())));
            self.files = files;
        }
    }

    fn disown_files(&mut self) {
        let mut owners = lock(&self.group.owners);
        for file in std::mem::take(&mut self.files) {
            if owners.get(&file).is_some_and(|owner| Arc::ptr_eq(owner, &self.mailbox)) {
                owners.remove(&file);
            }
        }
    }

    fn turn(&mut self) -> Next {
        let mail = {
            let mut mail = lock(&self.mailbox.mail);
            let is_leaving = mail.is_leaving;
            std::mem::replace(&mut *mail, Mail { is_leaving, ..Mail::default() })
        };
        if let Some(settings) = mail.settings {
            self.attempt(Self::close);
            self.settings = settings;
            self.failure.iter_mut().for_each(|failure| failure.retry_at = Instant::now());
        }
        let is_stirred =
            self.mailbox.has_event.swap(false, Ordering::SeqCst) || !mail.holds.is_empty();
        for (held, at) in mail.holds {
            self.answer(held);
            lock(&self.mailbox.status).held += at.elapsed();
        }
        if mail.is_leaving {
            // A last try costs little for a folder, and may be all that a short-lived database gets.
            if self.session.is_none()
                && self.failure.as_ref().is_none_or(|failure| failure.is_waiting)
            {
                self.attempt(Self::open);
            }
            self.attempt(Self::close);
            return Next::Done;
        }
        let next =
            if self.may_try() { self.attempt(|member| member.step(is_stirred)) } else { None };
        match (next, &self.failure) {
            (Some(wait), _) => Next::In(wait),
            (None, Some(failure)) => {
                Next::Retry(failure.retry_at.saturating_duration_since(Instant::now()))
            }
            (None, None) => Next::In(4 * GATHERING),
        }
    }

    fn may_try(&self) -> bool {
        self.failure.as_ref().is_none_or(|failure| {
            failure.is_waiting
                || failure.upload_after.is_some()
                || failure.retry_at <= Instant::now()
        })
    }

    /// Keeps an error or a panic with this database.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, ArchiveError>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|_| {
            self.session = None;
            Err(ArchiveError::refused(&self.database, "its backup panicked", "please report this"))
        });
        outcome.map_err(|error| self.fail(error, None)).ok()
    }

    fn fail(&mut self, error: ArchiveError, upload_after: Option<u64>) {
        self.rests_at = None;
        let is_empty = self.database.metadata().is_ok_and(|file| file.len() == 0);
        let is_waiting = is_not_ready(&error) || is_empty;
        let grace = if self.database.exists() { CREATION_TIME } else { SET_UP_TIME };
        if is_waiting && self.new_since.is_some_and(|since| since.elapsed() < grace) {
            return;
        }
        let keeps_log = !is_fatal(&error) && !is_waiting;
        if let Some(session) = &mut self.session {
            // What was read before the failure is sound. If it cannot be saved, the first error says why.
            let _ = session.save();
            self.take_stock(SystemTime::now(), false);
        }
        if !keeps_log {
            (self.session, self.progress) = (None, Progress::default());
        }
        let now = Instant::now();
        let (mut backoff, mut retry_at) = self
            .failure
            .take()
            .map_or((Backoff::default(), now), |old| (old.backoff, old.retry_at));
        if retry_at <= now {
            retry_at = now + backoff.next_delay();
            (self.report)(BackupEvent::Failed(error));
        }
        let upload_after = upload_after.filter(|_| keeps_log);
        self.failure = Some(Failure { backoff, retry_at, is_waiting, keeps_log, upload_after });
        lock(&self.mailbox.status).behind_since.get_or_insert_with(SystemTime::now);
        *lock(&self.mailbox.stand_in) =
            (self.session.is_none() && !is_waiting).then(|| self.stand_in());
    }

    fn open(&mut self) -> Result<(), ArchiveError> {
        if self.session.is_some() {
            return Ok(());
        }
        self.own_files();
        let Settings { archive, options } = &self.settings;
        let mailbox = self.mailbox.clone();
        let subscribed =
            self.group.watch.subscribe(self.files.clone(), move || mailbox.note_event());
        let warning = subscribed.as_ref().err().cloned().filter(|_| options.poll.is_none());
        self.subscription = subscribed.ok();
        let options = BackupOptions { follow: true, stop: Arc::default(), ..options.clone() };
        require_database(&self.database, &options)?;
        let report = self.report.clone();
        let report: Box<dyn FnMut(BackupEvent) + Send> = Box::new(move |event| report(event));
        let is_held = self.mailbox.is_held.load(Ordering::Relaxed);
        let watching = if is_held { Watching::OnRequest } else { Watching::ByLooker };
        let places = (&*self.database, &**archive);
        let mut session = Session::open(places, &options, &self.group.chores, watching, report)?;
        warning
            .into_iter()
            .for_each(|warning| session.tell(BackupEvent::Source(Notice::of(warning))));
        let mut status = lock(&self.mailbox.status);
        status.last_commit_at = status.last_commit_at.or(session.last_archived_commit_at());
        drop(status);
        self.progress = Progress::default();
        *lock(&self.mailbox.stand_in) = None;
        self.session.insert(session).catch_up(Duration::ZERO)
    }

    /// Looks, saves what is due, and says how long it can wait.
    fn step(&mut self, is_stirred: bool) -> Result<Duration, ArchiveError> {
        let looked_at = SystemTime::now();
        let stamps =
            self.files.iter().map(|file| FileStamp::of(file)).collect::<Result<Vec<_>, _>>()?;
        let rested_at = self.rests_at.take();
        if !is_stirred && rested_at.as_ref() == Some(&stamps) {
            self.rests_at = rested_at;
            lock(&self.mailbox.status).complete_at = Some(looked_at);
            return Ok(self.poll().map_or(CHECK_AT_REST, |poll| poll.max(GATHERING)));
        }
        self.open()?;
        let poll = self.poll();
        let Some(session) = &mut self.session else { return Ok(GATHERING) };
        advance(session, Duration::ZERO)?;
        let looker = session.looker().filter(|_| session.watching == Watching::ByLooker);
        *lock(&self.mailbox.looking) = (looker, poll);
        if poll.is_some() {
            self.mailbox.look_task.wake();
        }
        let (trouble, delivered) = (session.outbox.take_trouble(), session.outbox.segments().1);
        let is_saved = session.save_due_in().is_none();
        self.new_since = None;
        let has_stored = self.take_stock(looked_at, true);
        if let Some(error) = trouble {
            self.fail(error, Some(delivered));
        } else if self
            .failure
            .take_if(|failure| match failure.upload_after {
                Some(segment) => delivered > segment || self.progress.is_settled(),
                None => is_saved || has_stored,
            })
            .is_some()
        {
            (self.report)(BackupEvent::Recovered);
        }
        let Some(session) = &mut self.session else { return Ok(GATHERING) };
        let is_quiet = !is_stirred && rested_at.is_none() && self.failure.is_none();
        if is_quiet && self.progress.is_settled() && is_saved && !session.wants_pages() {
            session.rest();
            self.rests_at = Some(stamps);
            return Ok(poll.map_or(CHECK_AT_REST, |poll| poll.max(GATHERING)));
        }
        let is_soon = (self.progress.awaits_upload() && self.failure.is_none()) || poll.is_some();
        Ok(patience(session, if is_soon { GATHERING } else { QUIET_BEFORE_REST }))
    }

    fn poll(&self) -> Option<Duration> {
        self.settings.options.poll.or(self.subscription.is_none().then_some(WITHOUT_EVENTS))
    }

    /// Whether the archive has got more. A look that failed shows nothing about what it lacks.
    fn take_stock(&mut self, looked_at: SystemTime, is_sound: bool) -> bool {
        let Some(session) = &mut self.session else { return false };
        let mut status = lock(&self.mailbox.status);
        let (complete_at, behind_since) = (status.complete_at, status.behind_since);
        let stored = self.progress.update(session, looked_at, &mut status);
        if !is_sound {
            (status.complete_at, status.behind_since) =
                (complete_at, behind_since.or(status.behind_since));
        }
        let Some(stored) = stored else { return false };
        drop(status);
        (self.report)(stored);
        true
    }

    fn answer(&mut self, held: Held) {
        // The application's checkpoints wait from now on, so looks at every event are not needed any more.
        self.mailbox.is_held.store(true, Ordering::Relaxed);
        lock(&self.mailbox.looking).0 = None;
        if self.may_try() && lock(&self.mailbox.stand_in).is_none() {
            self.attempt(Self::open);
        }
        if self.session.is_some() {
            self.attempt(|member| {
                let Some(session) = &mut member.session else { return Ok(()) };
                session.watching = Watching::OnRequest;
                answer(session, held)
            });
            return;
        }
        self.stand_in().answer(held);
    }

    fn stand_in(&self) -> StandIn {
        let keeps_log = self.failure.as_ref().is_some_and(|failure| failure.keeps_log);
        StandIn { kept_log: self.files.first().filter(|_| keeps_log).cloned() }
    }

    fn close(&mut self) -> Result<(), ArchiveError> {
        self.rests_at = None;
        let Some(session) = &mut self.session else { return Ok(()) };
        let options = session.options.clone();
        options.stop.store(true, Ordering::Relaxed);
        let looked_at = SystemTime::now();
        let outcome = session.catch_up(Duration::ZERO).and_then(|()| finish(session, &options));
        let _ = session.save();
        self.take_stock(looked_at, outcome.is_ok());
        self.session = None;
        // This is its last word, so it is not to be taken for a repetition.
        let has_failed = self.failure.take().is_some();
        if has_failed && outcome.is_ok() {
            (self.report)(BackupEvent::Recovered);
        }
        outcome.map(drop)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.disown_files();
        self.mailbox.look_task.cancel();
    }
}

/// The path with its folder canonical, as far as that exists.
fn canonical_folder(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolved =
        |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().skip(1).find_map(resolved).unwrap_or_else(|| path.clone())
}
