//! Keeps many targets in step with archives, on a bounded number of threads and connections.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_cdc::{Position, Source};
use mvcc_log_history::pool::{Backoff, Next, Pool, Task};

use crate::run::{HEARTBEAT, replicate_counting};
use crate::{Address, ErrorKind, Event, Heartbeat, Lag, ReplicateError, ReplicateOptions, Target};

/// For each server, and for all SQLite files together. A turn has one connection.
const TURNS_AT_ONCE: usize = 8;
/// A group makes no more than one report in this time, on average.
const REPORT_SPACING: Duration = Duration::from_millis(300);
/// Its multiples spread evenly between whole numbers, however many there are.
const STRIDE: f64 = 0.381;
/// What was read of an archive is kept while turns come closer than this.
const LINGER: Duration = Duration::from_secs(5);

/// Any number of targets. Each is opened only when its archive has more, and its failures are retried.
#[derive(Default)]
pub struct ReplicaGroup {
    /// By server, so that one which does not answer holds up no other.
    pools: HashMap<String, Pool>,
    /// Each member has a clone, which counts them.
    census: Arc<()>,
}

/// One target of a [`ReplicaGroup`]. Dropping it stops it.
pub struct GroupedReplica(Arc<Mailbox>);

/// How one target of a group stands. The counts are since it was added.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// Since when its archive has had something that it lacks.
    pub behind_since: Option<SystemTime>,
    /// The length of those frames.
    pub behind_bytes: u64,
    /// The rows that it has committed, those of snapshots among them.
    pub rows: u64,
    /// When it last committed.
    pub last_commit_at: Option<SystemTime>,
    /// Whether its last turn failed.
    pub is_failing: bool,
}

struct Mailbox {
    task: Task,
    stop: Arc<AtomicBool>,
    mail: Mutex<Mail>,
}

#[derive(Default)]
struct Mail {
    status: ReplicaStatus,
    /// What was announced since the last turn began: when it was first seen, and its length.
    news: Option<(SystemTime, u64)>,
    source_failure: Option<String>,
    is_source_changed: bool,
}

impl ReplicaGroup {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a target that is fed from `archive`, the backup of `database`. It waits for the first
    /// [`announce`](GroupedReplica::announce). `report` runs on the group's threads, and gets each failure too.
    ///
    /// The options `resync`, `follow`, `until` and `stop` are not used.
    pub fn add(
        &mut self,
        database: &Path,
        archive: &Path,
        address: &Address,
        options: &ReplicateOptions,
        report: impl FnMut(Result<Event, ReplicateError>) + Send + 'static,
    ) -> Result<GroupedReplica, ReplicateError> {
        let pool = self.pools.entry(server_of(address));
        let task = pool.or_insert_with(|| Pool::new("mvcc-log-target", TURNS_AT_ONCE)).task();
        let mailbox = Arc::new(Mailbox { task, stop: Arc::default(), mail: Mutex::default() });
        let mut options = options.clone();
        (options.resync, options.backup_of) = (false, Some(database.to_owned()));
        (options.stream.follow, options.stream.until) = (false, None);
        options.stream.stop = mailbox.stop.clone();
        let mut member = Member {
            mailbox: mailbox.clone(),
            census: self.census.clone(),
            archive: archive.to_owned(),
            address: address.clone(),
            target: address.target(),
            options,
            report: Box::new(report),
            source: None,
            ran_at: None,
            position: None,
            is_announced: false,
            is_behind: false,
            report_at: Instant::now(),
            phase: Some((Arc::strong_count(&self.census) as f64 * STRIDE).fract()),
            retry: None,
        };
        let started = mailbox.task.start(move || member.turn());
        started.map_err(|error| ReplicateError::new(ErrorKind::Failed, address, error))?;
        Ok(GroupedReplica(mailbox))
    }
}

/// Empty for a file.
fn server_of(address: &Address) -> String {
    let shown = address.path().map_or_else(|| address.to_string(), |_| String::new());
    let authority = shown.split('/').nth(2).unwrap_or_default();
    authority.rsplit('@').next().unwrap_or_default().to_owned()
}

impl GroupedReplica {
    /// The archive has so many more bytes of frames, the first of which was seen at this time.
    pub fn announce(&self, bytes: u64, seen_at: SystemTime) {
        let mut mail = self.0.lock();
        mail.news.get_or_insert((seen_at, 0)).1 += bytes;
        mail.status.behind_since.get_or_insert(seen_at);
        mail.status.behind_bytes += bytes;
        self.0.task.wake_within(Duration::ZERO);
    }

    /// Says why the archive is not kept up to date, or that it is again. The target records that as its error.
    pub fn set_source_failure(&self, message: Option<String>) {
        let mut mail = self.0.lock();
        mail.is_source_changed |= mail.source_failure != message;
        mail.source_failure = message;
        self.0.task.wake_within(Duration::ZERO);
    }

    /// How it stands.
    pub fn status(&self) -> ReplicaStatus {
        self.0.lock().status.clone()
    }

    /// Whether it has done all that it was told of, or has failed to.
    pub fn is_settled(&self) -> bool {
        let mail = self.0.lock();
        mail.status.is_failing || (mail.status.behind_since.is_none() && !mail.is_source_changed)
    }

    /// Has it end at the next transaction boundary.
    pub fn stop(&self) {
        self.0.stop.store(true, Ordering::Relaxed);
        self.0.task.cancel();
    }

    /// Whether it has ended.
    pub fn is_stopped(&self) -> bool {
        self.0.task.is_done()
    }
}

impl Drop for GroupedReplica {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Member {
    mailbox: Arc<Mailbox>,
    census: Arc<()>,
    archive: PathBuf,
    address: Address,
    /// It outlasts its connections, and so keeps its epoch.
    target: Box<dyn Target + Send>,
    options: ReplicateOptions,
    report: Box<dyn FnMut(Result<Event, ReplicateError>) + Send>,
    source: Option<Source>,
    ran_at: Option<Instant>,
    /// Where the last turn left the target.
    position: Option<Position>,
    is_announced: bool,
    is_behind: bool,
    report_at: Instant,
    /// The part of an interval after which the second report comes, so that members do not all report together.
    phase: Option<f64>,
    retry: Option<(Backoff, Instant)>,
}

impl Member {
    fn turn(&mut self) -> Next {
        let now = Instant::now();
        if let Some(&(_, at)) = self.retry.as_ref().filter(|&&(_, at)| at > now) {
            return Next::Retry(at - now);
        }
        let mut mail = self.mailbox.lock();
        let (has_news, is_changed) = (mail.news.take().is_some(), mail.is_source_changed);
        let source_failure = mail.source_failure.clone();
        drop(mail);
        (self.is_announced, self.is_behind) =
            (self.is_announced || has_news, self.is_behind || has_news);
        let is_due = self.is_announced && self.report_at <= now;
        if !(self.is_behind || is_changed || is_due || self.retry.is_some()) {
            self.source.take_if(|_| self.ran_at.is_none_or(|at| at.elapsed() >= LINGER));
            return self.next_by_itself();
        }
        if is_changed {
            self.report_at = now;
        }
        let work = AssertUnwindSafe(|| self.work(source_failure.as_deref()));
        let outcome = catch_unwind(work).unwrap_or_else(|_| {
            Err(ReplicateError::new(
                ErrorKind::Failed,
                &self.address,
                "its run panicked; please report this",
            ))
        });
        self.target.disconnect();
        let mut mail = self.mailbox.lock();
        let Err(error) = outcome else {
            if !self.mailbox.stop.load(Ordering::Relaxed) {
                (mail.status.behind_since, mail.status.behind_bytes) =
                    (mail.news.map(|(since, _)| since), mail.news.map_or(0, |(_, bytes)| bytes));
            }
            mail.is_source_changed = mail.source_failure != source_failure;
            (mail.status.is_failing, self.retry, self.is_behind) = (false, None, false);
            return self.next_by_itself();
        };
        drop(mail);
        self.fail(error)
    }

    fn next_by_itself(&self) -> Next {
        let until_report = self.report_at.saturating_duration_since(Instant::now());
        match (self.is_announced, &self.source) {
            (false, _) => Next::WhenWoken,
            (true, None) => Next::In(until_report),
            (true, Some(_)) => Next::In(until_report.min(LINGER)),
        }
    }

    fn fail(&mut self, error: ReplicateError) -> Next {
        let (mut backoff, _) = self.retry.take().unwrap_or((Backoff::default(), Instant::now()));
        let delay = backoff.next_delay();
        (self.retry, self.source) = (Some((backoff, Instant::now() + delay)), None);
        (self.is_behind, self.report_at) = (self.is_announced, Instant::now());
        // After a break the backup stores pages first, and a snapshot has to wait for them.
        let is_busy = error.kind() == ErrorKind::Source(mvcc_log_cdc::ErrorKind::Busy);
        if !is_busy || self.mailbox.lock().source_failure.is_some() {
            (self.report)(Err(error));
            self.mailbox.lock().status.is_failing = true;
        }
        Next::Retry(delay)
    }

    fn work(&mut self, source_failure: Option<&str>) -> Result<(), ReplicateError> {
        let state = self.target.state()?;
        let position = state.as_ref().map(|state| state.position);
        if position.is_none() && self.position.take().is_some() {
            // It was deleted, and our epoch with it.
            self.target = self.address.target();
        }
        if source_failure.is_none()
            && !self.is_behind
            && state.as_ref().is_some_and(|state| state.last_error.is_some())
        {
            // Not every target keeps heartbeats, which would clear it.
            self.target.record_error(None);
        }
        let updated_at = state.and_then(|state| state.updated_at).map(Duration::from_secs);
        let updated_at = updated_at.and_then(|at| SystemTime::UNIX_EPOCH.checked_add(at));
        self.mailbox.lock().status.last_commit_at = updated_at;
        if self.is_announced && (self.is_behind || position != self.position) {
            self.catch_up(position).inspect_err(|error| {
                // The run records its own errors, and one of the archive may come before it.
                if error
                    .source_error()
                    .is_some_and(|error| error.kind() != mvcc_log_cdc::ErrorKind::Busy)
                {
                    self.target.record_error(Some(&error.to_string()));
                }
            })?;
        }
        let members = u32::try_from(Arc::strong_count(&self.census)).unwrap_or(u32::MAX);
        let interval = Duration::from_secs(HEARTBEAT.max(REPORT_SPACING * members).as_secs());
        let is_due = self.report_at <= Instant::now();
        match source_failure {
            Some(message) => self.target.record_error(Some(message)),
            None if is_due && self.is_announced && !self.mailbox.stop.load(Ordering::Relaxed) => {
                self.target.record_heartbeat(Some(Heartbeat::now(interval)));
            }
            None => {}
        }
        if is_due {
            self.report_at = Instant::now() + interval.mul_f64(self.phase.take().unwrap_or(1.0));
        }
        Ok(())
    }

    fn catch_up(&mut self, from: Option<Position>) -> Result<(), ReplicateError> {
        let source = self.source.take().map_or_else(|| Source::open(&self.archive), Ok)?;
        if let (None, Some(folder)) = (from, self.address.path().and_then(Path::parent)) {
            // If it cannot be made, the run says so.
            let _ = std::fs::create_dir_all(folder);
        }
        let mailbox = &self.mailbox;
        let mut count = |rows| {
            let status = &mut mailbox.lock().status;
            (status.rows, status.last_commit_at) = (status.rows + rows, Some(SystemTime::now()));
        };
        let report = |event| (self.report)(Ok(event));
        match replicate_counting(
            &source,
            &mut *self.target,
            &self.options,
            report,
            Some(&mut count),
        ) {
            Ok(summary) => self.position = summary.position,
            Err(error) => {
                if let (Some(position), None) = (from, &self.retry) {
                    self.measure_lag(&source, position);
                }
                return Err(error);
            }
        }
        let is_busy = self.ran_at.replace(Instant::now()).is_some_and(|at| at.elapsed() < LINGER);
        self.source = is_busy.then_some(source);
        Ok(())
    }

    /// The announcements do not tell what a target has lacked since before it was added.
    fn measure_lag(&self, source: &Source, position: Position) {
        if let Ok(Lag::Transactions { bytes, since: Some(since), .. }) =
            crate::lag(source, position, &self.options.stream)
        {
            let status = &mut self.mailbox.lock().status;
            status.behind_since = status.behind_since.into_iter().chain([since]).min();
            status.behind_bytes = status.behind_bytes.max(bytes);
        }
    }
}
