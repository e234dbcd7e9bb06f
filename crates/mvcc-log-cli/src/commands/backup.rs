use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{BackupEvent, BackupOptions, BackupReport, backup, backup_command};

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
    /// Look at the files every so many milliseconds, where there are no file events.
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..))]
    poll: Option<u64>,
    /// Drop history that is older than this, such as 7d or 12h.
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    retain: Option<Duration>,
    /// Where changes wait for their upload to S3 [default: beside the database].
    #[arg(long, value_name = "DIR")]
    staging: Option<PathBuf>,
    /// Go on after a break even if the archive seems to hold another database.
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
        Ok(options)
    }
}

impl Backup {
    pub(crate) fn run(self) -> Result<Exit> {
        let mut options = self.settings.options()?;
        options.follow = self.follow;
        if !self.command.is_empty() {
            keeper::forward_signals(options.command_id.clone())?;
            let report = backup_command(
                &self.database,
                &self.archive,
                keeper::command(&self.command)?,
                &options,
                tell,
            )?;
            return report.status.map_or(Ok(Exit::Done), |status| keeper::exit_as(status));
        }
        signals::stop_gently(&options.stop)?;
        let report = backup(&self.database, &self.archive, &options, tell)?;
        let was_stopped = options.stop.load(std::sync::atomic::Ordering::Relaxed);
        anyhow::ensure!(self.follow || !was_stopped, "interrupted; run again to go on");
        output::note(format_args!("{}: {}", self.archive.display(), summary(&report)));
        Ok(Exit::Done)
    }
}

fn tell(event: BackupEvent) {
    match event {
        BackupEvent::Source(notice) => output::notice(&notice),
        BackupEvent::Trouble(error) => {
            output::warn(format_args!("{}; the backup goes on", advice::explain(&error.into())))
        }
        BackupEvent::NoDatabase(error) => output::warn(format_args!(
            "nothing has been backed up: {}",
            advice::explain(&error.into())
        )),
        note @ BackupEvent::Redefined => output::note(note),
        other => output::warn(other),
    }
}

fn summary(report: &BackupReport) -> String {
    let Some(position) = report.position else { return "nothing was stored".into() };
    let breaks =
        (report.breaks > 0).then(|| format!(", with {}", count(report.breaks, "new break")));
    format!("up to date at commit {}{}", position.commit_ts(), breaks.unwrap_or_default())
}
