//! Gives one target its turns, decides what it keeps between them, and tries again after it fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_history::archive::Archive;
use mvcc_log_history::{Backoff, Next, Source};
use mvcc_log_replicate::{ErrorKind, Event, HEARTBEAT, Lag, Replica, ReplicateError, Target, lag};

use super::shelf::Shelf;
use super::{STREAMS, Server, Targets};
use crate::pool::Task;
use crate::{Failure, LONGEST_DELAY, Observer, Part, Report, Status, TargetPlan, lock};

/// All targets together make no more than one heartbeat in this time, on average.
const HEARTBEAT_SPACING: Duration = Duration::from_millis(300);
/// Staggers the heartbeats: the fractional parts of its multiples spread evenly, for any number of targets.
const GOLDEN_SECTION: f64 = 0.381;
/// How long a target keeps its connection, and its stream, after its backup has last stored something.
const CONNECTION_LINGER: Duration = Duration::from_secs(10);
const STREAM_LINGER: Duration = Duration::from_secs(60);
/// A backup that has stored nothing for so long is not about to store what a target lacks.
const BACKUP_PATIENCE: Duration = Duration::from_secs(30);
/// A stream that is opened again would repeat its warnings. So many are remembered.
const REMEMBERED_WARNINGS: usize = 256;

pub(super) type Job = Replica<Box<dyn Target + Send>, Box<dyn FnMut(Event) + Send>>;

/// The backup that feeds a target.
#[derive(Clone)]
pub(crate) struct Feed {
    pub(crate) database: PathBuf,
    pub(crate) archive: Archive,
}

/// The owner's end of a target. Dropping it stops the target.
pub(crate) struct Handle(Arc<Mailbox>);

struct Mailbox {
    task: Task,
    stop: Arc<AtomicBool>,
    mail: Mutex<Mail>,
}

#[derive(Default)]
struct Mail {
    status: Status,
    /// What was announced since the last turn began: when it was first seen, and its length.
    news: Option<(SystemTime, u64)>,
    backup_failure: Option<String>,
    /// Whether the target has yet to record a change of `backup_failure`.
    is_backup_changed: bool,
}

impl Targets {
    /// Starts a target, which waits for the first [`announce`](Handle::announce).
    pub(crate) fn add(
        &self,
        part: Part,
        feed: &Feed,
        plan: &TargetPlan,
        observer: &Arc<dyn Observer>,
    ) -> Result<Handle, ReplicateError> {
        let server = self.server_of(&plan.address);
        let status = Status { part, rows: Some(0), ..Status::default() };
        let mail = Mutex::new(Mail { status, ..Mail::default() });
        let mailbox = Arc::new(Mailbox { task: server.pool.task(), stop: Arc::default(), mail });
        let mut own_plan = plan.clone();
        own_plan.options.stream.stop = mailbox.stop.clone();
        let recipe = Recipe {
            source: Source::of_archive(feed.archive.through(feed.archive.store().clone())),
            database: feed.database.clone(),
            plan: own_plan,
            phase: (Arc::strong_count(&self.streams) as f64 * GOLDEN_SECTION).fract(),
            mailbox: mailbox.clone(),
            observer: observer.clone(),
        };
        let mut member = Member {
            job: Arc::new(Mutex::new(recipe.job()?)),
            server,
            streams: self.streams.clone(),
            backoff: Backoff::up_to(LONGEST_DELAY),
            news_at: None,
            lingers: false,
            recipe,
        };

        let started = mailbox.task.start(move |now| member.turn(now));
        started.map_err(|error| ReplicateError::new(ErrorKind::Failed, &plan.address, error))?;
        Ok(Handle(mailbox))
    }
}

impl Handle {
    /// The archive has so many more bytes of frames, the first of which was seen at this time.
    pub(crate) fn announce(&self, bytes: u64, seen_at: SystemTime) {
        let mut mail = lock(&self.0.mail);
        mail.news.get_or_insert((seen_at, 0)).1 += bytes;
        mail.status.behind_since.get_or_insert(seen_at);
        mail.status.behind_bytes += bytes;
        self.0.task.wake_within(Duration::ZERO);
    }

    /// Says why the archive is not kept up to date, or that it is again. The target records that as its error.
    pub(crate) fn set_backup_failure(&self, message: Option<String>) {
        let mut mail = lock(&self.0.mail);
        if mail.backup_failure != message {
            (mail.backup_failure, mail.is_backup_changed) = (message, true);
            self.0.task.wake_within(Duration::ZERO);
        }
    }

    /// How far it is behind its archive, its counts and its failure.
    pub(crate) fn status(&self) -> Status {
        lock(&self.0.mail).status.clone()
    }

    /// Whether it has done all that it was told of, or has failed to.
    pub(crate) fn is_settled(&self) -> bool {
        let Mail { status, is_backup_changed, .. } = &*lock(&self.0.mail);
        status.failure.is_some() || (status.behind_since.is_none() && !is_backup_changed)
    }

    /// Has it end at the next transaction boundary.
    pub(crate) fn stop(&self) {
        self.0.stop.store(true, Ordering::Relaxed);
        self.0.task.cancel();
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.0.task.is_done()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.stop();
    }
}

/// What a target's job is made of.
struct Recipe {
    source: Source,
    database: PathBuf,
    plan: TargetPlan,
    phase: f64,
    mailbox: Arc<Mailbox>,
    observer: Arc<dyn Observer>,
}

impl Recipe {
    fn job(&self) -> Result<Job, ReplicateError> {
        let (mailbox, observer) = (self.mailbox.clone(), self.observer.clone());
        let mut said = Vec::new();
        let report = move |event: Event| {
            let is_warning = !matches!(
                event,
                Event::Gap { .. } | Event::Reconciled { .. } | Event::Parked { .. }
            );
            if is_warning && said.contains(&event) {
                return;
            }
            said.truncate(REMEMBERED_WARNINGS - 1);
            said.splice(..0, is_warning.then(|| event.clone()));
            let status = &mut lock(&mailbox.mail).status;
            status.gaps += u64::from(matches!(event, Event::Gap { .. }));
            observer.hear(&status.part, Report::Target(event));
        };
        let TargetPlan { address, options, .. } = &self.plan;
        let job = Job::new(self.source.clone(), address.target(), options, Box::new(report))?;
        Ok(job.fed_by_backup(&self.database, self.phase))
    }
}

struct Member {
    recipe: Recipe,
    /// Locked during its turns. Between them, another member may have it let go of its connection or stream.
    job: Arc<Mutex<Job>>,
    server: Arc<Server>,
    /// The places for streams, indexed by whether a stream keeps old rows.
    streams: Arc<[Shelf<Job>; 2]>,
    backoff: Backoff,
    news_at: Option<Instant>,
    /// Whether it keeps its connection and its stream for a while after `news_at`.
    lingers: bool,
}

impl Member {
    fn turn(&mut self, now: Instant) -> Next {
        if let Some(left) = self.backoff.left(now) {
            return Next::Retry(left);
        }
        let (shared, mailbox) = (self.job.clone(), self.recipe.mailbox.clone());
        let job = &mut *lock(&shared);
        let mut mail = lock(&mailbox.mail);
        let (news, backup_failure) = (mail.news.take(), mail.backup_failure.clone());
        drop(mail);
        let members = Arc::strong_count(&self.streams);
        if news.is_some() {
            job.wake();
            // Every target gets news at the start. Among many targets, only later news shows that this one is busy.
            self.lingers = self.news_at.replace(now).is_some() || members <= STREAMS;
        }
        let members = u32::try_from(members).unwrap_or(u32::MAX);
        job.set_backup_failure(backup_failure.clone());
        let heartbeat = HEARTBEAT.max(HEARTBEAT_SPACING * members);
        job.set_heartbeat(Duration::from_secs(heartbeat.as_secs()));

        let (was_connected, rows_before) = (job.is_connected(), job.rows());
        let outcome = self.work(job, now);
        let mut mail = lock(&mailbox.mail);
        *mail.status.rows.get_or_insert(0) += job.rows().saturating_sub(rows_before);
        mail.status.last_commit_at = job.committed_at().or(mail.status.last_commit_at);
        if outcome.is_ok() && job.is_caught_up() {
            mail.status.behind_since = mail.news.map(|(since, _)| since);
            mail.status.behind_bytes = mail.news.map_or(0, |(_, bytes)| bytes);
            mail.status.failure = None;
            mail.is_backup_changed = mail.backup_failure != backup_failure;
            self.backoff.clear();
        }
        drop(mail);
        match outcome {
            Ok(next) => self.let_go_if_idle(job, next, now),
            Err(error) => {
                self.disconnect(job);
                match error.kind() {
                    // A connection that was kept may have been closed by the server meanwhile.
                    ErrorKind::Unavailable if was_connected => Next::In(Duration::ZERO),
                    _ => self.fail(job, error, now),
                }
            }
        }
    }

    fn work(&self, job: &mut Job, now: Instant) -> Result<Next, ReplicateError> {
        let address = &self.recipe.plan.address;
        self.server.connections.take_place(&self.job);
        if !job.is_caught_up() {
            self.streams[usize::from(job.has_old_rows())].take_place(&self.job);
            let folder = address.path().and_then(Path::parent);
            if let (None, Some(folder)) = (job.summary().position, folder) {
                // If it cannot be made, the turn says so.
                let _ = std::fs::create_dir_all(folder);
            }
        }
        match catch_unwind(AssertUnwindSafe(|| job.turn(now))) {
            Ok(Ok(Next::Done)) if !self.recipe.mailbox.stop.load(Ordering::Relaxed) => {
                // The target was emptied, and gets everything again.
                *job = self.recipe.job()?.succeeding(job);
                job.wake();
                Ok(Next::In(Duration::ZERO))
            }
            Ok(outcome) => outcome,
            Err(_) => {
                job.close_stream();
                let cause = "its turn panicked; please report this";
                Err(ReplicateError::new(ErrorKind::Failed, address, cause))
            }
        }
    }

    fn let_go_if_idle(&self, job: &mut Job, next: Next, now: Instant) -> Next {
        let Next::In(wanted) = next else { return next };
        if !job.is_caught_up() {
            return next;
        }
        let left = |linger: Duration| {
            (self.news_at.filter(|_| self.lingers)? + linger).checked_duration_since(now)
        };
        let (for_connection, for_stream) = (left(CONNECTION_LINGER), left(STREAM_LINGER));
        if for_connection.is_none() {
            self.disconnect(job);
        }
        if for_stream.is_none() && !job.has_old_rows() {
            job.close_stream();
            self.streams[0].leave(&self.job);
        }
        Next::In(for_connection.or(for_stream).map_or(wanted, |left| left.min(wanted)))
    }

    fn disconnect(&self, job: &mut Job) {
        job.disconnect();
        self.server.connections.leave(&self.job);
    }

    fn fail(&mut self, job: &Job, error: ReplicateError, now: Instant) -> Next {
        let Recipe { source, plan, mailbox, observer, .. } = &self.recipe;
        // After a break the backup stores pages first, and a snapshot has to wait for them.
        let is_early = error.kind() == ErrorKind::Source(mvcc_log_history::ErrorKind::Busy)
            && self.news_at.is_some_and(|at| now < at + BACKUP_PATIENCE)
            && lock(&mailbox.mail).backup_failure.is_none();
        // A target that was stopped for a reload may be fenced out by its own successor.
        if !is_early && !mailbox.stop.load(Ordering::Relaxed) {
            // The announcements do not tell what a target has lacked since before it was added.
            let is_first = lock(&mailbox.mail).status.failure.is_none() && !job.is_caught_up();
            let position = job.summary().position.filter(|_| is_first);
            let lag = position.map(|position| lag(source, position, &plan.options.stream));
            let status = &mut lock(&mailbox.mail).status;
            if let Some(Ok(Lag::Transactions { bytes, since: Some(since), .. })) = lag {
                status.behind_since = status.behind_since.into_iter().chain([since]).min();
                status.behind_bytes = status.behind_bytes.max(bytes);
            }
            status.fail(Failure::Target(error), &**observer);
        }
        Next::Retry(self.backoff.fail(Instant::now()))
    }
}
