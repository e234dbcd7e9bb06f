//! One backup by itself: a service of one, which ends where a service would try again for ever.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use mvcc_log_archive::{
    ArchiveError, BackupEvent, BackupMode, BackupOptions, BackupReport, Location, Outlook,
};
use mvcc_log_history::archive::Archive;
use mvcc_log_history::{ErrorKind, Progress};

use crate::backups::{BackupNews, Backups, CommandNews, LEASE_POLL, Member};
use crate::standby::{Standbys, is_new_trouble};
use crate::{Report, Status, Waiting};

/// How often the stop flag is looked at.
const TICK: Duration = Duration::from_millis(100);
/// How often a standby retries when its database has diverged from a free archive. Another backup may have written
/// to the archive just before.
const MAX_DIVERGENCES: u32 = 3;
/// Trouble that goes on is reported this often.
const TROUBLE_INTERVAL: Duration = Duration::from_secs(30);

/// How a single backup has ended.
#[derive(Debug, Clone, Copy)]
pub struct Ended {
    /// What it reached.
    pub report: BackupReport,
    /// How its command ended, if it had one.
    pub status: Option<ExitStatus>,
    /// Whether there was a database to back up at any time.
    pub had_database: bool,
}

enum News {
    Backup(BackupNews),
    Command(CommandNews),
}

/// Brings an archive up to date, or keeps it so as the options' mode says.
///
/// With a command, that is started once the archive is claimed, with its process id in the given place, and each of its
/// checkpoints waits until it is saved. The database need not exist yet, and the backup ends when the command does.
///
/// Any error at the start ends the run, and later one that waiting cannot cure. The command is then told to end, and is
/// waited for. Other errors are reported as [`BackupEvent::Trouble`], and tried again.
///
/// A standby that loses its lease ends with [`ArchiveError::Taken`], and can then stand by again.
pub fn backup(
    (database, archive): (&Path, &Location),
    command: Option<(Command, Arc<AtomicU32>)>,
    options: &BackupOptions,
    report: impl FnMut(Report),
) -> Result<Ended, ArchiveError> {
    backup_with_status(database, archive, command, options, report, drop)
}

/// Like [`backup`], and `show` gets the backup's status several times a second.
pub fn backup_with_status(
    database: &Path,
    archive: &Location,
    command: Option<(Command, Arc<AtomicU32>)>,
    options: &BackupOptions,
    report: impl FnMut(Report),
    mut show: impl FnMut(Status),
) -> Result<Ended, ArchiveError> {
    let mut options = options.clone();
    if command.is_some() || options.is_standby {
        options.mode = BackupMode::AwaitAndFollow;
    }
    let backups = Backups::start().map_err(ArchiveError::io(database))?;
    let (sender, news) = channel();
    let mut run = Run {
        mode: options.mode,
        report,
        has_stored: false,
        had_database: true,
        troubled_at: None,
        counts: Status::default(),
    };
    let (mut divergences, mut trouble) = (0, None);
    let member = loop {
        let known = run.stand_by(&backups, database, archive, &options);
        if options.is_standby && options.stop.load(Ordering::Relaxed) {
            return Ok(Ended { report: BackupReport::default(), status: None, had_database: true });
        }
        options.known = known?;
        let to_owner = sender.clone();
        let tell = move |news| drop(to_owner.send(News::Backup(news)));
        let mut member = Member::new(&backups, database, archive, &options, tell)?;
        member.make_sole();
        match run.start(&mut member, &options) {
            Ok(()) => break member,
            Err(error) if !options.is_standby => return Err(error),
            Err(ArchiveError::Taken { .. } | ArchiveError::Leased { .. }) => {}
            Err(error) if error.may_pass() => {
                if is_new_trouble(&mut trouble, &error) {
                    (run.report)(Report::Behind(error));
                }
            }
            Err(ArchiveError::Source(it))
                if it.kind() == ErrorKind::Diverged && divergences < MAX_DIVERGENCES =>
            {
                divergences += 1
            }
            Err(error) => return Err(error),
        }
        drop(member);
        news.try_iter().for_each(drop);
        std::thread::sleep(LEASE_POLL);
    };
    let mailbox = member.start()?;

    let (mut is_running, mut status, mut outcome) = (command.is_some(), Ok(None), None);
    if let Some((command, id)) = command {
        let program = PathBuf::from(command.get_program());
        let tell = move |news| drop(sender.send(News::Command(news)));
        let started = backups.run(command, id, options.is_durable, tell);
        let why_unheld = started.inspect_err(|_| mailbox.abandon()).map_err(|cause| {
            ArchiveError::refused(&program, format!("cannot run it: {cause}"), "check the command")
        })?;
        why_unheld.into_iter().map(Report::Unheld).for_each(&mut run.report);
    }
    let reached = loop {
        if let Some(outcome) = outcome.take_if(|_| !is_running) {
            break outcome;
        }
        show(mailbox.status(run.counts.clone()));
        match news.recv_timeout(TICK) {
            Ok(News::Backup(news)) if outcome.is_none() => {
                outcome = run.hear(news);
                if outcome.is_some() {
                    backups.command.must_end.store(true, Ordering::Relaxed);
                    mailbox.abandon();
                }
            }
            Ok(News::Command(CommandNews::Exited(exit))) => {
                (is_running, status) = (false, exit.map(Some));
                let is_fenced = backups.command.is_fenced.load(Ordering::Relaxed);
                if outcome.is_none() && options.is_standby && is_fenced {
                    outcome = Some(Err(ArchiveError::fenced(&archive.to_path())));
                    mailbox.abandon();
                }
                mailbox.finish();
            }
            _ => {}
        }
        if options.stop.load(Ordering::Relaxed) {
            mailbox.finish();
        }
    };
    let status = status.map_err(|cause| {
        let reason = format!("cannot wait for it: {cause}");
        ArchiveError::refused(Path::new("the command"), reason, "run it again")
    });
    Ok(Ended { report: reached?, status: status?, had_database: run.had_database })
}

/// Decides what a single run makes of its backup's news.
struct Run<R> {
    mode: BackupMode,
    report: R,
    has_stored: bool,
    had_database: bool,
    troubled_at: Option<Instant>,
    counts: Status,
}

impl<R: FnMut(Report)> Run<R> {
    /// Restores the database, or waits for its archive, if the options say so. Returns the archive if it was read.
    fn stand_by(
        &mut self,
        backups: &Backups,
        database: &Path,
        archive: &Location,
        options: &BackupOptions,
    ) -> Result<Option<Archive>, ArchiveError> {
        let mut waiting = Waiting {
            find: &mut || Ok(vec![(database.to_owned(), archive.clone(), options.clone())]),
            report: &mut |_, report| (self.report)(report),
            progress: &Progress::default(),
            stop: &options.stop,
        };
        let mut standbys = Standbys::new(backups, &mut waiting);
        if !standbys.wait(None)? {
            let reason = "interrupted before its backup began";
            return Err(ArchiveError::refused(database, reason, "run it again"));
        }
        Ok(standbys.members.remove(database).map(|member| member.standby.archive().clone()))
    }

    /// Claims the archive, after waiting to see whether another holder still lives.
    fn start(&mut self, member: &mut Member, options: &BackupOptions) -> Result<(), ArchiveError> {
        let mut has_waited = false;
        loop {
            let outcome = member.backup.start(Instant::now());
            member.backup.take_events().into_iter().for_each(|event| self.pass_on(event));
            match outcome {
                Err(error @ ArchiveError::Leased { .. })
                    if !options.stop.load(Ordering::Relaxed) && !options.is_standby =>
                {
                    if !std::mem::replace(&mut has_waited, true) {
                        (self.report)(Report::Waiting(error));
                    }
                    std::thread::sleep(LEASE_POLL);
                }
                outcome => return outcome,
            }
        }
    }

    /// The run's outcome, if this ends it.
    fn hear(&mut self, news: BackupNews) -> Option<Result<BackupReport, ArchiveError>> {
        match news {
            BackupNews::Event(event) => self.pass_on(event),
            BackupNews::Recovered => self.counts.failure = None,
            BackupNews::Unheld => (self.report)(Report::UnheldCheckpoint),
            BackupNews::Failed(error, Outlook::Lasting) => return Some(Err(error)),
            BackupNews::Failed(error, outlook) => {
                self.counts.failure = Some(error.to_string());
                self.counts.errors += 1;
                if self.troubled_at.is_none_or(|at| at.elapsed() > TROUBLE_INTERVAL) {
                    self.troubled_at = Some(Instant::now());
                    self.warn(error, outlook);
                }
            }
            BackupNews::Ended(reached, None) => return Some(Ok(reached)),
            // The database has switched to a rollback journal, so its latest commits are not saved.
            BackupNews::Ended(_, Some((ArchiveError::Source(error), _)))
                if self.has_stored && error.kind() == ErrorKind::Unsupported =>
            {
                return Some(Err(error.into()));
            }
            // An application may well remove its database, or never make one.
            BackupNews::Ended(reached, Some((error, outlook @ Outlook::NoDatabaseYet)))
                if self.mode != BackupMode::Once =>
            {
                self.had_database = self.has_stored;
                self.warn(error, outlook);
                return Some(Ok(reached));
            }
            BackupNews::Ended(_, Some((error, _))) => return Some(Err(error)),
        }
        None
    }

    fn pass_on(&mut self, event: BackupEvent) {
        self.counts.count_gap(&event);
        if let BackupEvent::Unrestorable(error) = &event {
            self.counts.failure = Some(error.to_string());
        }
        match event {
            BackupEvent::Stored { .. } => self.has_stored = true,
            event => (self.report)(Report::Backup(event)),
        }
    }

    fn warn(&mut self, error: ArchiveError, outlook: Outlook) {
        (self.report)(match outlook {
            Outlook::NoDatabaseYet if !self.has_stored => Report::NoDatabase(error),
            _ => Report::Backup(BackupEvent::Trouble(error)),
        });
    }
}
