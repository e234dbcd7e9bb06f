use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{
    BackupEvent, BackupMode, BackupOptions, BackupReport, LONGEST_LEASE, Location, SHORTEST_LEASE,
};
use mvcc_log_cdc::{CdcError, Notice};
use mvcc_log_replicate::Event;
use mvcc_log_service::{Report, backup};

use crate::args::KeyArgs;
use crate::exit::Exit;
use crate::text::count;
use crate::times::parse_age;
use crate::{advice, keeper, output, signals};

const EXAMPLES: &str = "\
Examples:
  mvcc-log backup app.db backups/app
  mvcc-log backup app.db backups/app --follow --retain 7d
  mvcc-log backup app.db s3://bucket/app -- python app.py";

/// Keep a database's history in an archive, from which any commit can be restored.
///
/// With a COMMAND, each of its checkpoints waits until it is saved, so no commit is ever missed. Otherwise a checkpoint
/// that comes while no backup is watching is a break: the state after it is stored, and the commits in it are not.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Backup {
    /// The database file.
    database: PathBuf,
    /// A folder, or s3://BUCKET/PREFIX with the usual AWS_* variables.
    archive: PathBuf,
    /// Keep running, and store new commits within a second.
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    settings: BackupArgs,
    /// The application to run. Signals, standard streams and its exit status pass through.
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

// The options that `serve` takes too, as the keys of a database.
#[derive(Args)]
pub(super) struct BackupArgs {
    /// How often the archive gets new commits, from 10ms to 1h. A longer one makes fewer requests to S3.
    #[arg(long, value_name = "TIME", default_value = "400ms", value_parser = parse_interval)]
    interval: Duration,
    /// Look at the files every so many milliseconds, where there are no file events.
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..))]
    poll: Option<u64>,
    /// Drop history that is older than this, such as 7d or 12h.
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    retain: Option<Duration>,
    /// Where changes wait for their upload to S3 [default: beside the database].
    #[arg(long, value_name = "DIR")]
    staging: Option<PathBuf>,
    /// How long a backup that has gone silent keeps an archive in S3, from 1s to 1h.
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = parse_lease)]
    lease: Duration,
    /// Go on even if the database is behind the archive, or seems to be another. That begins a timeline.
    #[arg(long)]
    adopt: bool,
    #[command(flatten)]
    key: KeyArgs,
}

impl BackupArgs {
    pub(super) fn options(&self) -> Result<BackupOptions> {
        let mut options = BackupOptions::new();
        (options.reader, options.poll) = (self.key.reader()?, self.poll.map(Duration::from_millis));
        (options.retain, options.staging, options.adopt) =
            (self.retain, self.staging.clone(), self.adopt);
        (options.interval, options.lease) = (self.interval, self.lease);
        Ok(options)
    }
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    let interval = parse_age(text).ok().filter(|interval| allowed.contains(interval));
    interval
        .ok_or_else(|| "give a time from 10ms to 1h with its unit, like 400ms, 10s or 5m".into())
}

fn parse_lease(text: &str) -> Result<Duration, String> {
    let lease =
        parse_age(text).ok().filter(|lease| (SHORTEST_LEASE..=LONGEST_LEASE).contains(lease));
    lease.ok_or_else(|| "give a time from 1s to 1h with its unit, like 15s or 2m".into())
}

impl Backup {
    pub(crate) fn run(self) -> Result<Exit> {
        let mut options = self.settings.options()?;
        let archive = Location::parse(&self.archive).map_err(CdcError::from)?;
        options.mode = if self.follow { BackupMode::Follow } else { BackupMode::Once };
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
        let ended =
            backup((&self.database, &archive), command, &options, |report| tell("", report))?;
        if let Some(status) = ended.status.filter(|status| ended.had_database || !status.success())
        {
            keeper::exit_as(status);
        }
        if !ended.had_database {
            return Ok(Exit::Failed);
        }
        let was_stopped = options.stop.load(Ordering::Relaxed);
        anyhow::ensure!(self.follow || !was_stopped, "interrupted; run again to go on");
        output::note(format_args!("{}: {}", self.archive.display(), summary(&ended.report)));
        Ok(Exit::Done)
    }
}

/// Prints what a service reports. `part` goes before it.
pub(super) fn tell(part: &str, report: Report) {
    let (note, warn) = (
        |text: &dyn Display| output::note(format_args!("{part}{text}")),
        |text: &dyn Display| output::warn(format_args!("{part}{text}")),
    );
    match report {
        Report::Backup(BackupEvent::Source(warning)) => {
            warn(&advice::notice(&Notice::Source(warning)))
        }
        Report::Backup(BackupEvent::Trouble(error)) => {
            warn(&format_args!("{}; the backup goes on", advice::explain(&error.into())))
        }
        Report::Backup(event @ (BackupEvent::Redefined | BackupEvent::Restorable)) => note(&event),
        Report::Backup(BackupEvent::Unrestorable(error)) => warn(&format_args!(
            "the newest commit cannot be restored: {}",
            advice::explain(&error.into())
        )),
        Report::Waiting(error) => note(&error),
        Report::Backup(event) => warn(&event),
        Report::Target(Event::Source(notice)) => warn(&advice::notice(&notice)),
        Report::Target(event @ Event::Reconciled { .. }) => note(&event),
        Report::Target(event) => warn(&advice::event(&event)),
        Report::Unheld(cause) => warn(&format_args!(
            "checkpoints cannot be held here ({cause}), so the database is only followed, and one that is missed is a break"
        )),
        Report::UnheldCheckpoint => warn(
            &"a checkpoint was not held: the database is written through io_uring, or by a process outside the command. It is only followed, and one that is missed is a break",
        ),
        Report::NoDatabase(error) => {
            warn(&format_args!("nothing has been backed up: {}", advice::explain(&error.into())))
        }
        Report::Failed(message) => warn(&format_args!("{message}; trying again")),
        Report::Recovered => note(&"it works again"),
    }
}

fn summary(report: &BackupReport) -> String {
    let Some(position) = report.position else { return "nothing was stored".into() };
    let breaks =
        (report.breaks > 0).then(|| format!(", with {}", count(report.breaks, "new break")));
    format!("up to date at commit {}{}", position.commit_ts(), breaks.unwrap_or_default())
}
