use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use mvcc_log_archive::{
    ArchiveError, BackupEvent, BackupMode, BackupOptions, BackupReport, Kept, LONGEST_LEASE,
    Location, SHORTEST_LEASE,
};
use mvcc_log_cdc::{CdcError, Notice};
use mvcc_log_replicate::Event;
use mvcc_log_service::{Part, Report, Status, backup_with_status, lock};

use crate::advice::cause;
use crate::args::KeyArgs;
use crate::exit::Exit;
use crate::monitor::{self, Picture};
use crate::text::count;
use crate::times::parse_age;
use crate::{advice, keeper, output, signals};

const EXAMPLES: &str = "\
Examples:
  mvcc-log backup app.db backups/app
  mvcc-log backup app.db backups/app --follow --retain 7d
  mvcc-log backup app.db s3://bucket/app -- python app.py
  mvcc-log backup app.db s3://bucket/app --standby --durable -- python app.py";

const UNHELD_CHECKPOINT: &str = "a checkpoint was not held: the database is written through io_uring, or by a process outside the command. It is only followed, and one that is missed is a break";

/// Keep a database's history in an archive, from which any commit can be restored.
///
/// The database is Turso's, in MVCC or WAL mode, or SQLite's in WAL mode.
///
/// With a COMMAND, each of its checkpoints waits until it is saved, so no commit is ever missed. Otherwise a checkpoint
/// that comes while no backup is watching is a break: the state after it is stored, and the commits in it are not.
#[derive(Args)]
#[command(after_help = EXAMPLES, mut_arg("durable", |it| it.requires("command")))]
pub(crate) struct Backup {
    /// The database file.
    database: PathBuf,
    /// A folder, or s3://BUCKET/PREFIX, gs://… or az://… with that cloud's usual variables.
    archive: PathBuf,
    /// Keep running, and store new commits within a second.
    #[arg(long, short)]
    follow: bool,
    /// Serve /metrics and /health at this address, such as 127.0.0.1:9464.
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    #[command(flatten)]
    settings: BackupArgs,
    /// The application to run. Signals, standard streams and its exit status pass through.
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

// The options that `serve` takes too, as the keys of a database.
#[derive(Args)]
pub(super) struct BackupArgs {
    /// How often the archive gets new commits, from 10ms to 1h. A longer one makes fewer requests.
    #[arg(long, value_name = "TIME", default_value = "400ms", value_parser = parse_interval)]
    interval: Duration,
    /// Look at the files every so many milliseconds, where there are no file events.
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..))]
    poll: Option<u64>,
    /// Drop history that is older than this, such as 7d or 12h.
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    retain: Option<Duration>,
    /// Where changes wait for their upload to a bucket [default: beside the database].
    #[arg(long, value_name = "DIR")]
    staging: Option<PathBuf>,
    /// How long a backup that has gone silent keeps an archive in a bucket, from 1s to 1h.
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = parse_lease)]
    lease: Duration,
    /// Go on even if the database is behind the archive, or seems to be another. That begins a timeline.
    #[arg(long)]
    adopt: bool,
    /// First restore the database if it is missing.
    #[arg(long)]
    restore: bool,
    /// While another backup has the archive, keep the database up to date; then take over, and start the command.
    #[arg(long, conflicts_with = "adopt")]
    standby: bool,
    /// Let each of the command's commits return only once the archive has it.
    #[arg(long)]
    durable: bool,
    #[command(flatten)]
    key: KeyArgs,
}

impl BackupArgs {
    pub(super) fn options(&self) -> Result<BackupOptions> {
        let mut options = self.options_without_keys();
        options.reader = self.key.reader()?;
        options.archive_key = self.key.archive.key_for_writing()?;
        Ok(options)
    }

    pub(super) fn options_without_keys(&self) -> BackupOptions {
        let mut options = BackupOptions::new();
        options.poll = self.poll.map(Duration::from_millis);
        options.staging = self.staging.clone();
        options.restores = self.restore || self.standby;
        (options.retain, options.adopt) = (self.retain, self.adopt);
        (options.interval, options.lease) = (self.interval, self.lease);
        (options.is_standby, options.is_durable) = (self.standby, self.durable);
        options
    }
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(10)..=BackupOptions::LONGEST_INTERVAL;
    let interval = parse_age(text).ok().filter(|interval| allowed.contains(interval));
    interval.ok_or("give a time from 10ms to 1h with its unit, like 400ms, 10s or 5m")
}

fn parse_lease(text: &str) -> Result<Duration, &'static str> {
    let lease = parse_age(text).ok().filter(|it| (SHORTEST_LEASE..=LONGEST_LEASE).contains(it));
    lease.ok_or("give a time from 1s to 1h with its unit, like 15s or 2m")
}

impl Backup {
    pub(crate) fn run(self) -> Result<Exit> {
        crate::memory::release_long_buffers();
        let mut options = self.settings.options()?;
        let archive = Location::parse(&self.archive).map_err(CdcError::from)?;
        options.mode = if self.follow { BackupMode::Follow } else { BackupMode::Once };
        let is_told_to_end = Arc::new(AtomicBool::new(false));
        let command = if self.command.is_empty() {
            signals::stop_gently(&options.stop)?;
            keeper::collect_orphans(None)?;
            None
        } else {
            let id = Arc::new(AtomicU32::new(0));
            keeper::forward_signals(id.clone())?;
            keeper::collect_orphans(Some(id.clone()))?;
            Some((keeper::command(&self.command)?, id))
        };
        signals::note_stop(&is_told_to_end)?;
        let picture = Arc::new(Mutex::new(Picture { databases: 1, ..Picture::default() }));
        if let Some(address) = &self.listen {
            let listener = TcpListener::bind(address).context("--listen: cannot listen there")?;
            let picture = picture.clone();
            monitor::listen(listener, move || lock(&picture).clone())?;
        }
        let report = |report| {
            match &report {
                Report::StandingBy(holder) => lock(&picture).holder = Some(holder.clone()),
                Report::Behind(error) => lock(&picture).refused = vec![error.to_string()],
                Report::Recovered => lock(&picture).refused.clear(),
                _ => {}
            }
            tell("", report);
        };
        let part = Part::backup(&self.database.file_stem().unwrap_or_default().to_string_lossy());
        let show = |mut status: Status| {
            status.part = part.clone();
            *lock(&picture) = Picture { parts: vec![status], databases: 1, ..Picture::default() };
        };
        let ended =
            match backup_with_status(&self.database, &archive, command, &options, report, show) {
                Err(lost @ ArchiveError::Taken { .. })
                    if options.is_standby && !is_told_to_end.load(Ordering::Relaxed) =>
                {
                    return Err(stand_by_again(&lost));
                }
                ended => ended?,
            };
        if let Some(status) = ended.status.filter(|it| ended.had_database || !it.success()) {
            keeper::exit_as(status);
        }
        if !ended.had_database {
            return Ok(Exit::Failed);
        }
        if !self.follow && !options.is_standby && options.stop.load(Ordering::Relaxed) {
            anyhow::bail!("interrupted; run again to go on");
        }
        output::note(format!("{}: {}", self.archive.display(), summary(&ended.report)));
        Ok(Exit::Done)
    }
}

/// Returns only if this program cannot start anew.
pub(super) fn stand_by_again(lost: &ArchiveError) -> anyhow::Error {
    let ArchiveError::Taken { path, reason, .. } = lost else { return anyhow::anyhow!("{lost}") };
    output::warn(format!("{}: {reason}; standing by again", path.display()));
    keeper::start_again()
}

/// Names what a database had that its archive lacks, and where that is now.
pub(super) fn describe_kept(kept: &Kept) -> String {
    let copy = kept.database.display();
    if let (false, Some(folder)) = (kept.database.exists(), kept.database.parent()) {
        let folder = folder.display();
        return format!("the files that were left of the database are kept in {folder}");
    }
    let Some(unarchived) = kept.unarchived else {
        return format!(
            "the database may have had commits that the archive lacks, so it is kept as {copy}"
        );
    };
    let which = match unarchived.commits {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first} to {last}"),
    };
    let from = unarchived.after.map(|position| format!(" --from {position}")).unwrap_or_default();
    format!(
        "the database had {} that the archive never got ({which}), so it is kept as {copy}; `mvcc-log changes {copy}{from}` shows what they did",
        count(unarchived.count, "commit")
    )
}

/// Prints what a service reports. `part` goes before it.
pub(super) fn tell(part: &str, report: Report) {
    let note = |text: String| output::note(format!("{part}{text}"));
    let warn = |text: String| output::warn(format!("{part}{text}"));
    match report {
        Report::Backup(event) => match event {
            BackupEvent::Source(warning) => warn(advice::notice(&Notice::Source(warning))),
            BackupEvent::Trouble(error) => warn(format!("{}; the backup goes on", cause(error))),
            BackupEvent::Unrestorable(error) => {
                warn(format!("the newest commit cannot be restored: {}", cause(error)))
            }
            BackupEvent::Redefined | BackupEvent::Restorable => note(event.to_string()),
            _ => warn(event.to_string()),
        },
        Report::Target(Event::Source(notice)) => warn(advice::notice(&notice)),
        Report::Target(event @ Event::Reconciled { .. }) => note(event.to_string()),
        Report::Target(event) => warn(advice::event(&event)),
        Report::Waiting(error) => note(error.to_string()),
        Report::StandingBy(holder) => note(format!("standing by while {holder} has the lease")),
        Report::TakingOver => note("the lease has ended; taking over".into()),
        Report::Behind(error) => {
            warn(format!("{}; still standing by, and trying again", cause(error)))
        }
        Report::Kept(kept) => warn(describe_kept(&kept)),
        Report::Restored => note("the database was missing, and is restored".into()),
        Report::NothingToRestore(archive) => note(format!(
            "the database is missing, and {} has no archive yet, so nothing was restored",
            archive.display()
        )),
        Report::Unheld(reason) => warn(format!(
            "checkpoints cannot be held here ({reason}), so the database is only followed, and one that is missed is a break"
        )),
        Report::UnheldCheckpoint => warn(UNHELD_CHECKPOINT.into()),
        Report::NoDatabase(error) => warn(format!("nothing has been backed up: {}", cause(error))),
        Report::Failed(message) => warn(format!("{message}; trying again")),
        Report::Recovered => note("it works again".into()),
    }
}

fn summary(report: &BackupReport) -> String {
    let Some(position) = report.position else { return "nothing was stored".into() };
    let breaks =
        (report.breaks > 0).then(|| format!(", with {}", count(report.breaks, "new break")));
    format!("up to date at commit {}{}", position.commit_ts(), breaks.unwrap_or_default())
}
