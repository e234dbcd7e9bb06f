//! Backs a live database up from outside its process: once, by following it, or with its checkpoints held.

mod attach;
mod group;
mod outbox;
mod session;
mod upkeep;

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_cdc::reader::ReaderOptions;
use mvcc_log_cdc::{ErrorKind, Notice, Position, Source, SourceKind};

pub use self::group::{BackupGroup, BackupStatus, GroupEvent, GroupedBackup};
use self::outbox::Chores;
use self::session::{Report, Session, Watching};
use crate::hold::{Application, Happening, Held, Moment};
use crate::{ArchiveError, ArchiveOptions};

/// How long a wait goes on before the stop flag is looked at.
const WAIT: Duration = Duration::from_millis(100);
/// With checkpoints held there is no race, so the files are looked at this often instead of at every commit. That is
/// how much later than a commit its time can be.
const HELD_POLL: Duration = Duration::from_millis(10);
/// So many megabytes of a database are stored before its application starts, so that a small one can be restored to
/// its very first commit.
const RUNS_BEFORE_START: u32 = 32;
/// A run that is to end gives up after this many more breaks, each of which starts the comparison of pages again.
const MAX_BREAKS_IN_ONE_RUN: u64 = 100;

/// How to back up.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct BackupOptions {
    /// The key of an encrypted database, and the limits on frames.
    pub reader: ReaderOptions,
    /// When bases are taken.
    pub archive: ArchiveOptions,
    /// Keep going until the stop flag is set.
    pub follow: bool,
    /// Look at the files this often instead of waking on file events, which network file systems lack.
    pub poll: Option<Duration>,
    /// Prune as it goes, keeping what it takes to restore to any time within this long.
    pub retain: Option<Duration>,
    /// Where segments wait for a remote store; beside the database by default. It has to outlast a restart.
    pub staging: Option<PathBuf>,
    /// Go on after a break even if the archive seems to hold another database.
    pub adopt: bool,
    /// Setting this ends a backup that has no command, once all that it has seen is stored.
    pub stop: Arc<AtomicBool>,
    /// The id of the command's process while that runs, and otherwise 0, for passing signals on.
    pub command_id: Arc<AtomicU32>,
}

impl BackupOptions {
    /// Once, with no key.
    pub fn new() -> Self {
        Self::default()
    }
}

/// Something that a person should hear of during a backup.
#[derive(Debug)]
#[non_exhaustive]
pub enum BackupEvent {
    /// A notice about the database's files.
    Source(Notice),
    /// Commits were missed, for this reason. The state after them is stored, and they are not.
    #[non_exhaustive]
    Break {
        /// The reason.
        cause: String,
    },
    /// The engine changed an object's SQL with no commit. Restores lose nothing, but a stream of changes has a gap.
    Redefined,
    /// Checkpoints cannot be held, for this reason, so the database is only followed.
    Unheld(std::io::Error),
    /// The command has run for some seconds, or has ended, and for this reason there is no database to back up.
    NoDatabase(ArchiveError),
    /// Something failed, and the backup goes on.
    Trouble(ArchiveError),
    /// In a group: the archive has more, or is known to be up to date for the first time.
    #[non_exhaustive]
    Stored {
        /// The length of the new frames.
        bytes: u64,
        /// When the first of them was seen.
        seen_at: SystemTime,
    },
    /// In a group: nothing is stored for now, and it will be tried again.
    Failed(ArchiveError),
    /// In a group: that is over.
    Recovered,
}

impl fmt::Display for BackupEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(notice) => notice.fmt(f),
            Self::Break { cause } => {
                write!(f, "break: {cause}; the archive goes on from the state after it")
            }
            Self::Redefined => f.write_str(
                "VACUUM or a checkpoint has changed the schema's SQL with no commit; restores lose nothing, but consumers of changes need a snapshot there",
            ),
            Self::Unheld(cause) => write!(
                f,
                "checkpoints cannot be held here ({cause}), so the database is only followed, and one that is missed is a break"
            ),
            Self::NoDatabase(error) => write!(f, "nothing has been backed up: {error}"),
            Self::Trouble(error) => write!(f, "{error}; the backup goes on"),
            Self::Stored { bytes, .. } => write!(f, "stored {bytes} bytes of log"),
            Self::Failed(error) => write!(f, "{error}; trying again"),
            Self::Recovered => f.write_str("it works again"),
        }
    }
}

/// What a backup reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupReport {
    /// The archive's newest position; `None` if it is still empty.
    pub position: Option<Position>,
    /// The breaks that this run recorded.
    pub breaks: u64,
    /// How the command ended, if there was one.
    pub status: Option<ExitStatus>,
}

/// Brings the archive in a folder or at an `s3://` address up to date, or with [`BackupOptions::follow`] keeps it so.
///
/// Do not call this from the process that runs the engine: see [`Source`].
pub fn backup(
    database: &Path,
    archive: &Path,
    options: &BackupOptions,
    mut report: impl FnMut(BackupEvent),
) -> Result<BackupReport, ArchiveError> {
    require_database(database, options)?;
    let mut session = Session::open(
        (database, archive),
        options,
        &Chores::new(1),
        Watching::InThread,
        &mut report,
    )?;
    session.catch_up(Duration::ZERO)?;
    while options.follow && !options.stop.load(Ordering::Relaxed) {
        follow(&mut session, WAIT)?;
    }
    let report = finish(&mut session, options)?;
    session.damage.take().map_or(Ok(report), |damage| Err(damage.into()))
}

/// Runs the application, and holds each cut of its log until that generation is durable on this machine. So the
/// archive has no break. While nothing can be stored, its checkpoints fail and its log grows. The database need not
/// exist yet.
///
/// It ends when the command does. After an error the command is told to end, and is waited for.
pub fn backup_command(
    database: &Path,
    archive: &Path,
    command: Command,
    options: &BackupOptions,
    mut report: impl FnMut(BackupEvent),
) -> Result<BackupReport, ArchiveError> {
    let options = &BackupOptions { follow: true, ..options.clone() };
    let exists = database.metadata().is_ok_and(|file| file.len() > 0);
    if exists
        && let Err(error) = require_database(database, options)
        && !is_not_ready(&error)
    {
        return Err(error);
    }
    let mut session = Session::open(
        (database, archive),
        options,
        &Chores::new(1),
        Watching::OnRequest,
        &mut report,
    )?;
    match session.catch_up(Duration::ZERO) {
        Err(error) if !exists || is_not_ready(&error) => {}
        caught_up => caught_up
            .and_then(|()| session.add_pages(RUNS_BEFORE_START))
            .and_then(|_| session.save())?,
    }
    let program = PathBuf::from(command.get_program());
    let cannot_run = |cause| {
        ArchiveError::refused(&program, format!("cannot run it: {cause}"), "check the command")
    };
    let (mut application, unheld) = Application::start(command).map_err(cannot_run)?;
    options.command_id.store(application.id(), Ordering::Relaxed);
    if let Some(cause) = unheld {
        session.tell(BackupEvent::Unheld(cause));
        session.watch_in_thread()?;
    }
    let outcome = supervise(&mut session, &mut application);
    if outcome.is_err() {
        application.terminate();
        // Nothing more can be stored, so its checkpoints go on as they come.
        while matches!(application.next(WAIT), Ok(Happening::Held(_) | Happening::Nothing)) {}
    }
    options.command_id.store(0, Ordering::Relaxed);
    let status = outcome?;
    if !session.is_attached()
        && let Err(error) = session.catch_up(Duration::ZERO)
    {
        if !is_not_ready(&error) {
            return Err(error);
        }
        let event =
            if session.files.is_empty() { BackupEvent::NoDatabase } else { BackupEvent::Trouble };
        session.tell(event(error));
    }
    Ok(BackupReport { status: Some(status), ..finish(&mut session, options)? })
}

/// Refuses a URL at which no archive can be. Nothing is read or written.
pub fn check_location(archive: &Path) -> Result<(), ArchiveError> {
    Ok(mvcc_log_history::store::open(archive, 0o600).map(drop)?)
}

/// Refuses what is no database, and a wrong key, before the archive is touched.
fn require_database(database: &Path, options: &BackupOptions) -> Result<(), ArchiveError> {
    if Source::open(database)?.kind() != SourceKind::Database {
        return Err(ArchiveError::refused(
            database,
            "this is no database file",
            "give the database first and the archive second",
        ));
    }
    let reading =
        mvcc_log_history::HistoryOptions { reader: options.reader.clone(), ..Default::default() };
    Ok(mvcc_log_history::Opening::take(database, &reading).map(drop)?)
}

/// Whether the application has yet to create the database, or to put it in MVCC mode.
fn is_not_ready(error: &ArchiveError) -> bool {
    let ArchiveError::Source(error) = error else { return false };
    let is_empty = || !error.path().metadata().is_ok_and(|file| file.len() > 0);
    error.kind() == ErrorKind::Unsupported
        || mvcc_log_history::archive::is_missing(error)
        || (error.page().is_some() && is_empty())
}

/// Whether going on could only do harm, or can never work.
fn is_fatal(error: &ArchiveError) -> bool {
    match error {
        ArchiveError::Source(error) => matches!(error.kind(), ErrorKind::Key | ErrorKind::Diverged),
        ArchiveError::Io { .. } => false,
        _ => true,
    }
}

/// Reports an error that waiting may cure, and returns any other.
fn survive(
    session: &mut Session<impl Report>,
    outcome: Result<(), ArchiveError>,
) -> Result<bool, ArchiveError> {
    match outcome {
        Ok(()) => return Ok(true),
        Err(error) if is_fatal(&error) => return Err(error),
        Err(error @ ArchiveError::Source(_)) if session.files.is_empty() => {
            session.tell_no_database(error)
        }
        Err(error) => session.tell_trouble(error),
    }
    Ok(false)
}

/// Takes what there is or comes within `wait`, works on pages, and saves what is due.
fn advance(session: &mut Session<impl Report>, wait: Duration) -> Result<(), ArchiveError> {
    session.catch_up(patience(session, wait))?;
    session.add_pages(if session.lacks_image() { 4 } else { 1 })?;
    if session.save_due_in() == Some(Duration::ZERO) { session.save() } else { Ok(()) }
}

/// One round of following.
fn follow(session: &mut Session<impl Report>, wait: Duration) -> Result<(), ArchiveError> {
    let trouble = session.outbox.take_trouble().map_or(Ok(()), Err);
    survive(session, trouble)?;
    let outcome = advance(session, wait);
    if !survive(session, outcome)? && session.watching == Watching::InThread {
        std::thread::sleep(wait);
    }
    Ok(())
}

/// How long the session can wait. A base is spread out, so that it takes a part of one core.
fn patience(session: &Session<impl Report>, longest: Duration) -> Duration {
    let for_pages = session.wants_pages().then(|| {
        if session.lacks_image() && !session.outbox.is_congested() {
            Duration::from_millis(1)
        } else {
            HELD_POLL
        }
    });
    [for_pages, session.save_due_in()].into_iter().flatten().fold(longest, Duration::min)
}

/// Backs up until the application ends.
fn supervise(
    session: &mut Session<impl Report>,
    application: &mut Application,
) -> Result<ExitStatus, ArchiveError> {
    let failed = |cause| {
        ArchiveError::refused(
            Path::new("the command"),
            format!("cannot wait for it: {cause}"),
            "run it again",
        )
    };
    loop {
        let is_held = session.watching == Watching::OnRequest;
        let wait = if is_held { patience(session, HELD_POLL) } else { Duration::ZERO };
        match application.next(wait).map_err(failed)? {
            Happening::Held(held) => {
                let outcome = answer(session, held);
                survive(session, outcome)?;
            }
            Happening::Exited(status) => return Ok(status),
            Happening::Nothing => {}
        }
        follow(session, if is_held { Duration::ZERO } else { HELD_POLL })?;
    }
}

/// Looks at the files while the application waits.
///
/// A checkpoint is held at three moments: before it writes its WAL, before it cuts the log, and before it cuts the
/// WAL. A look at each gives the tail all the evidence that it needs. The first waits until the frames are durable,
/// and the second until the pages are.
///
/// Only the first can be refused without harm to the engine, which then keeps its log. If the pages cannot be saved
/// after all, they wait in memory, and the next checkpoint is refused.
fn answer(session: &mut Session<impl Report>, held: Held) -> Result<(), ArchiveError> {
    let is_file = |path: &PathBuf| {
        held.file.as_ref().is_none_or(|file| path.canonicalize().is_ok_and(|path| path == *file))
    };
    if !session.files.is_empty() && !session.files.iter().any(is_file) {
        held.release();
        return Ok(());
    }
    let mut outcome = session.catch_up(Duration::ZERO);
    let starts_wal =
        held.moment == Moment::WalStart && held.file.is_some() && session.files.iter().any(is_file);
    if starts_wal {
        // A new database's first pages are about to change, and without them its first commits cannot be restored.
        outcome = outcome.and_then(|()| session.add_pages(session.lacks_image().into()).map(drop));
        session.expect_wal();
        outcome = outcome.and_then(|()| session.save_before_checkpoint());
    } else if held.moment == Moment::Cut
        && (session.has_unsaved_pages || session.files.first().is_some_and(is_file))
    {
        // VACUUM and the setting up of a database change pages, and cut only the WAL.
        outcome = outcome.and_then(|()| session.add_pages(1)).and_then(|_| session.save());
    }
    if starts_wal && outcome.as_ref().is_err_and(|error| !is_not_ready(error)) {
        held.fail();
    } else {
        held.release();
    }
    outcome
}

/// Stores the pages that are still wanted, and waits until the archive has everything.
fn finish(
    session: &mut Session<impl Report>,
    options: &BackupOptions,
) -> Result<BackupReport, ArchiveError> {
    let (mut progress_at, breaks_before) = (Instant::now(), session.breaks);
    let mut await_upload = |session: &mut Session<_>| {
        let trouble = session.outbox.take_trouble().map_or(Ok(()), Err);
        survive(session, trouble).and_then(|_| session.outbox.await_upload(&mut progress_at))
    };
    if session.is_attached() {
        session.catch_up_fully()?;
    }
    // An interrupted base is started again later, but without an image nothing newer can be restored.
    while if options.stop.load(Ordering::Relaxed) {
        options.follow && session.lacks_image()
    } else {
        session.wants_pages()
    } {
        if session.breaks > breaks_before + MAX_BREAKS_IN_ONE_RUN {
            session.save()?;
            let reason = "checkpoints come too quickly for its pages to be stored";
            return Err(ArchiveError::refused(
                &session.database,
                reason,
                "run the application under the backup, which holds them",
            ));
        }
        if !session.add_pages(4)? && session.outbox.is_congested() {
            await_upload(session)?;
        }
        session.catch_up(Duration::ZERO)?;
    }
    let report = session.save_last()?;
    while !session.outbox.is_drained()? {
        await_upload(session)?;
    }
    if let Err(error) = session.outbox.finish() {
        session.tell(BackupEvent::Trouble(error));
    }
    Ok(report)
}
