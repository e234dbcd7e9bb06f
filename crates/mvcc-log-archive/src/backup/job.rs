//! One database's backup, as a job that takes turns.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_history::archive::{Archive, is_missing};
use mvcc_log_history::wal_mode::{WalDatabase, is_in_wal_mode};
use mvcc_log_history::{
    ErrorKind, HistoryError, HistoryOptions, Next, Opening, Remedy, Source, SourceKind,
};
use mvcc_log_store::{Location, Store};

use super::attach::require_use_of_key;
use super::chores::{Chores, Wake};
use super::ending::Ending;
use super::outbox::Destination;
use super::progress::Progress;
use super::session::{Caller, Session};
use super::{BackupEvent, BackupMode, BackupOptions, BackupReport, BackupStatus, CHECK_AT_REST};
use crate::ArchiveError;

/// A base is spread out by these pauses, so that it takes a part of one core. One that restores need is hurried.
const PAUSE_IN_BASE: Duration = Duration::from_millis(10);
const PAUSE_IN_NEEDED_BASE: Duration = Duration::from_millis(1);
/// So much of a database is stored before its application starts, so that a small one can be restored to its very first
/// commit.
const MEGABYTES_BEFORE_APPLICATION: u32 = 32;
/// A backup keeps its buffers only while its work comes closer together than this.
const QUIET_BEFORE_REST: Duration = Duration::from_secs(1);

/// Keeps a live database's history in an archive. `mvcc-log-service` drives it.
///
/// Give it a [`turn`](Self::turn) when it asks for one and when the database's files change, and do its
/// [`chores`](Self::chores) when it asks for those. Do not use it in the process that runs the engine: see [`Source`].
pub struct Backup {
    database: PathBuf,
    destination: Destination,
    options: BackupOptions,
    /// Absent until the archive is claimed, and after a lasting error.
    session: Option<Session>,
    /// Whether the database file was missing or empty as the latest turn began. It may be neither by the turn's error.
    was_blank: bool,
    /// When a turn last found that there is no database yet.
    absent_at: Option<Instant>,
    next_salts: Option<u64>,
    ending: Option<Ending>,
    progress: Progress,
    events: Vec<BackupEvent>,
}

/// What may come of an error of a [`Backup`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    /// The application has yet to create the database, or to put it in WAL or MVCC mode.
    NoDatabaseYet,
    /// Waiting may cure it, so the log is worth keeping.
    Passing,
    /// Going on could only do harm, or can never work.
    Lasting,
}

/// Where the application is paused.
///
/// A checkpoint is held three times: before it writes its WAL, before it cuts the log, and before it cuts the WAL. A look
/// at each gives the backup all the evidence that it needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    /// It waits until the frames are durable. Only here can the call be refused without harm to the engine, which then
    /// keeps its log.
    BeforeWal,
    /// It waits until the pages are durable. If they cannot be saved they wait in memory, and the next checkpoint is refused.
    BeforeLogCut,
    /// The cut or removal of the WAL, or the cut of an unknown file.
    Other,
    /// A write to an unknown file, which may be a WAL's header.
    BeforeUnknownWrite,
}

impl Backup {
    /// Nothing is read or written before the first turn. It asks for turns through `wake`.
    pub fn new(
        database: &Path,
        archive: &Location,
        options: &BackupOptions,
        wake: impl Fn(Wake) + Send + Sync + 'static,
    ) -> Result<Self, ArchiveError> {
        Ok(Self::in_store(database, archive.open(0o600)?, options, wake))
    }

    /// Like [`new`](Self::new) with any store, which counts as remote if its location is a URL.
    #[doc(hidden)]
    pub fn in_store(
        database: &Path,
        store: Arc<dyn Store>,
        options: &BackupOptions,
        wake: impl Fn(Wake) + Send + Sync + 'static,
    ) -> Self {
        Self {
            database: database.to_owned(),
            destination: Destination::new(store, options, Arc::new(wake)),
            options: BackupOptions {
                interval: options.interval.min(BackupOptions::LONGEST_INTERVAL),
                ..options.clone()
            },
            session: None,
            was_blank: false,
            absent_at: None,
            next_salts: None,
            ending: (options.mode == BackupMode::Once).then(Ending::default),
            progress: Progress::new(BackupStatus::default()),
            events: Vec::new(),
        }
    }

    /// Records what the files show, saves what is due, and says when to call again.
    ///
    /// After an error the next turn tries again, unless the backup [is ending](Self::is_ending).
    pub fn turn(&mut self, now: Instant) -> Result<Next, ArchiveError> {
        if self.options.stop.load(Ordering::Relaxed) {
            self.end();
        }
        let (looked_at, stamps) =
            (SystemTime::now(), self.session.as_ref().and_then(Session::stamps));
        let outcome = self.work(now);
        self.take_stock(looked_at, now, outcome.as_ref().err());
        let is_complete = self.progress.status.behind_since.is_none();
        self.session.iter().for_each(|session| session.attest(stamps.filter(|_| is_complete)));
        outcome
    }

    /// Claims the archive for a run by itself, and waits for a store that is in trouble. After
    /// [`Leased`](ArchiveError::Leased), call it again.
    ///
    /// Beside an application, that may have yet to create the database. The start of one that exists is stored.
    pub fn start(&mut self, now: Instant) -> Result<(), ArchiveError> {
        let awaits = self.options.mode == BackupMode::AwaitAndFollow;
        let unless_absent = |backup: &Self, error| match backup.outlook(&error) {
            Outlook::NoDatabaseYet if awaits => Ok(()),
            _ => Err(error),
        };
        self.was_blank = is_blank(&self.database);
        self.require_database().or_else(|error| unless_absent(self, error))?;
        let (looked_at, mode) = (SystemTime::now(), self.options.mode);
        let must_be_new = self.was_blank && awaits && !self.options.adopt;
        let missing = missing_database(&self.database, self.archive().path());
        let session = match self.open(Caller::Start, now) {
            Ok(session) if must_be_new && !session.outbox.archive.index()?.is_empty() => {
                self.close();
                return Err(missing);
            }
            Ok(session) => session,
            Err(error) => {
                if !(awaits && self.destination.wrote_last && error.outage().is_some()) {
                    return Err(error);
                }
                // Its checkpoints are refused until the store is back, so the log keeps its commits.
                return if must_be_new { Err(missing) } else { Ok(()) };
            }
        };
        if mode == BackupMode::Once {
            return Ok(());
        }
        let mut store_start = || {
            session.catch_up()?;
            session.add_pages(1).and_then(|_| session.save())?;
            // Once the archive has a segment of this run, no earlier writer can add to it.
            session.outbox.flush(now)?;
            if awaits {
                session.finish_paged_image()?;
            }
            session.add_pages(if awaits { MEGABYTES_BEFORE_APPLICATION } else { 0 })?;
            session.save()
        };
        let outcome = store_start();
        self.take_stock(looked_at, now, outcome.as_ref().err());
        outcome.or_else(|error| unless_absent(self, error))
    }

    /// Does what has to be done while the application is paused. The flag says whether its call may go on.
    pub fn hold(&mut self, pause: Pause, now: Instant) -> (bool, Result<(), ArchiveError>) {
        let looked_at = SystemTime::now();
        let salts = self.next_salts.take();
        let outcome = self.session(now).and_then(|session| session.hold(pause, salts));
        // In WAL mode that call is part of a commit, and not of a checkpoint.
        let is_refused = pause == Pause::BeforeWal
            && !is_in_wal_mode(&self.database)
            && self.session.as_ref().is_some_and(|session| session.has_seen_database)
            && outcome.as_ref().is_err_and(|error| self.outlook(error) != Outlook::NoDatabaseYet);
        self.take_stock(looked_at, now, outcome.as_ref().err());
        (!is_refused, outcome)
    }

    /// Says which salts the header has that the next [`hold`](Self::hold) is for.
    pub fn expect_wal(&mut self, salts: Option<u64>) {
        self.next_salts = salts;
    }

    /// Says whether it may take the locks of a SQLite reader, which stand in for the hold.
    pub fn allow_locks(&mut self, may_lock: bool) {
        if let Some(session) = &mut self.session {
            session.allow_locks(may_lock && self.options.mode != BackupMode::Once);
        }
    }

    /// Saves the database's present commits at once, and returns the segment that [`Chores::has_stored`] has to hold for.
    /// `None` if they cannot be restored yet, so ask again.
    pub fn secure(&mut self, now: Instant) -> Result<Option<u64>, ArchiveError> {
        let looked_at = SystemTime::now();
        let outcome = self.session(now).and_then(Session::secure);
        self.take_stock(looked_at, now, outcome.as_ref().err());
        outcome
    }

    /// Has the next turns store all that the database has now, and then give [`Next::Done`].
    pub fn end(&mut self) {
        self.ending.get_or_insert_default();
    }

    /// Whether it is on its last turns. An error of one of those is final.
    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// Lets go of the archive. The next turn starts from what that has.
    pub fn close(&mut self) {
        if let Some(mut session) = self.session.take() {
            // What was read is sound, and waits in the staging folder if it cannot go further.
            let _ = session.save();
        }
        self.progress = Progress::new(self.status().clone());
    }

    /// Whether it has the archive. Getting that may take as long as a server does not answer.
    pub fn is_open(&self) -> bool {
        self.session.is_some()
    }

    /// Whether it follows the database, and all that it has read is durable on this machine.
    pub fn is_saved(&self) -> bool {
        self.session.as_ref().is_some_and(|it| it.is_attached() && it.save_due_in().is_none())
    }

    /// What may come of one of its errors.
    pub fn outlook(&self, error: &ArchiveError) -> Outlook {
        let is_empty = || self.was_blank || is_blank(&self.database);
        let is_about_archive = |error: &HistoryError| {
            [Some(error.path()), error.path().parent()].contains(&Some(self.archive().path()))
                && error.path() != self.database
        };
        match error {
            ArchiveError::Source(error) => match error.kind() {
                ErrorKind::Unsupported if is_about_archive(error) => Outlook::Lasting,
                ErrorKind::Unsupported => Outlook::NoDatabaseYet,
                ErrorKind::Key | ErrorKind::Diverged => Outlook::Lasting,
                _ if is_about_archive(error) => Outlook::Passing,
                _ if is_missing(error) || (error.page().is_some() && is_empty()) => {
                    Outlook::NoDatabaseYet
                }
                _ => Outlook::Passing,
            },
            ArchiveError::Io { .. } | ArchiveError::Leased { .. } => Outlook::Passing,
            ArchiveError::Refused { path, .. } if *path == self.database && is_empty() => {
                Outlook::NoDatabaseYet
            }
            _ => Outlook::Lasting,
        }
    }

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<BackupEvent> {
        std::mem::take(&mut self.events)
    }

    /// How far the archive is behind the database.
    pub fn status(&self) -> &BackupStatus {
        &self.progress.status
    }

    /// What it reached, once a turn has given [`Next::Done`].
    pub fn report(&self) -> BackupReport {
        self.ending.as_ref().and_then(Ending::report).unwrap_or_default()
    }

    /// The archive, for readers in this process. They find new segments with no request to the store.
    pub fn archive(&self) -> &Archive {
        &self.destination.archive
    }

    /// The work that may wait for the network, while it has the archive.
    pub fn chores(&self) -> Option<&Arc<Chores>> {
        self.session.as_ref().map(|session| &session.outbox.chores)
    }

    fn work(&mut self, now: Instant) -> Result<Next, ArchiveError> {
        if let Some(mut ending) = self.ending.take() {
            let next = self.session(now).and_then(|session| ending.turn(session, now));
            self.ending = Some(ending);
            return next;
        }
        let session = self.session(now)?;
        let quiet_before = session.active_at.map_or(Duration::MAX, |at| now - at);
        session.advance()?;
        let for_pages = session.wants_pages().then(|| {
            let is_needed = session.lacks_image() && !session.outbox.is_congested();
            if is_needed { PAUSE_IN_NEEDED_BASE } else { PAUSE_IN_BASE }
        });
        if let Some(pause) = for_pages.into_iter().chain(session.save_due_in()).min() {
            return Ok(Next::In(pause));
        }
        let is_active = session.active_at == Some(now);
        if quiet_before < QUIET_BEFORE_REST {
            let quiet = if is_active { Duration::ZERO } else { quiet_before };
            return Ok(Next::In(QUIET_BEFORE_REST - quiet));
        }
        let for_renewal = session.renewal_due_in().map(|left| left.max(QUIET_BEFORE_REST / 4));
        session.rest();
        if !is_active && quiet_before >= CHECK_AT_REST {
            self.destination.forget_recent();
        }
        Ok(Next::In(for_renewal.map_or(CHECK_AT_REST, |left| left.min(CHECK_AT_REST))))
    }

    fn session(&mut self, now: Instant) -> Result<&mut Session, ArchiveError> {
        let is_attached = self.session.as_ref().is_some_and(Session::is_attached);
        self.was_blank = !is_attached && is_blank(&self.database);
        match self.session.take() {
            Some(session) => Ok(self.session.insert(session).at(now)),
            None => self.require_database().and_then(|()| self.open(Caller::Turn, now)),
        }
    }

    fn open(&mut self, caller: Caller, now: Instant) -> Result<&mut Session, ArchiveError> {
        let Self { database, destination, options, events, .. } = self;
        let mut session = Session::open(database, destination, options, caller, now, events)?;
        session.absent_at = self.absent_at;
        let status = &mut self.progress.status;
        status.last_commit_at = status.last_commit_at.or(session.last_archived_commit_at());
        Ok(self.session.insert(session))
    }

    /// Refuses what is no database, and a wrong key, before the archive is touched.
    fn require_database(&self) -> Result<(), ArchiveError> {
        if Source::open(&self.database)?.kind() != SourceKind::Database {
            let remedy = "name the database itself, and not its log or its archive";
            return Err(ArchiveError::refused(&self.database, "this is no database file", remedy));
        }
        let reading = HistoryOptions { reader: self.options.reader.clone(), ..Default::default() };
        let cipher = match is_in_wal_mode(&self.database) {
            true => WalDatabase::cipher(&self.database, &reading)?,
            false => Opening::take(&self.database, &reading)?.base().cipher,
        };
        require_use_of_key(cipher, &self.database, &self.options)
    }

    fn take_stock(&mut self, looked_at: SystemTime, now: Instant, error: Option<&ArchiveError>) {
        self.absent_at = error
            .filter(|error| self.was_blank && self.outlook(error) == Outlook::NoDatabaseYet)
            .map(|_| now);
        if let Some(session) = &mut self.session {
            session.absent_at = self.absent_at.or(session.absent_at);
            if error.is_some() {
                // What was read before the failure is sound. If it cannot be saved, the first error says why.
                let _ = session.save();
            }
            session.review_faults();
            self.events.append(&mut session.events);
            self.events.extend(self.progress.update(session, looked_at, error.is_none()));
        }
        if let Some(error) = error {
            self.progress.status.behind_since.get_or_insert(looked_at);
            if self.outlook(error) == Outlook::Lasting {
                self.close();
            }
        }
    }
}

/// The error for a database that an application would make anew, although it has an archive.
pub fn missing_database(database: &Path, archive: &Path) -> ArchiveError {
    let cause = format!("it is missing, and has an archive at {}", archive.display());
    HistoryError::new(ErrorKind::Diverged, database, cause, Remedy::RestoreFirst).into()
}

/// Whether a database file is missing or empty.
pub fn is_blank(database: &Path) -> bool {
    !database.metadata().is_ok_and(|file| file.len() > 0)
}
