mod config;
mod discovery;
mod dry_run;
mod fleet;
mod pattern;
mod plan;

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use mvcc_log_archive::ArchiveError;
use mvcc_log_service::{CommandEvent, Failure, Observer, Part, Report, Service, lock};

use self::config::{Config, Mistake};
use self::discovery::{Checked, Discovery};
use self::fleet::Fleet;
use super::backup::{stand_by_again, tell};
use crate::exit::{Exit, usage};
use crate::text::count;
use crate::{advice, keeper, monitor, output, signals};

/// How often signals and folders are looked at.
const TICK: Duration = Duration::from_millis(200);

const EXAMPLE: &str = "\
Example of a file:
  listen = \"127.0.0.1:9464\"        # /metrics and /health

  [[database]]
  path = \"tenants/*.db\"
  backup = \"backups/{name}\"        # other keys are the options of `backup`
  retain = \"7d\"

  [[database.target]]
  url = \"replicas/{name}.db\"       # other keys are the options of `replicate`
  exclude-column = [\"users.ssn\"]";

/// Back up and replicate many databases in one process.
///
/// SIGHUP reads the file again, and SIGTERM ends on transaction boundaries. With a COMMAND, each of its checkpoints waits
/// until it is saved, so no commit is ever missed.
#[derive(Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Serve {
    /// A TOML file. Its paths are relative to it, and ~ and ${NAME} are expanded.
    config: PathBuf,
    /// Check the file, list the databases, backups, targets and hidden columns, and start nothing.
    #[arg(long)]
    dry_run: bool,
    /// The application to run. Its standard streams, its exit status and all signals but SIGHUP pass through.
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Serve {
    pub(crate) fn run(self) -> Result<Exit> {
        let (stop, reload) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        keeper::raise_open_files();
        crate::memory::release_long_buffers();
        // Before any handler is set, since the command is to ignore the signals that we were started to ignore.
        let command =
            (!self.command.is_empty()).then(|| keeper::command(&self.command)).transpose()?;
        signals::note_hang_up(&reload)?;
        let mut checked = Checked::read(&self.config)?;
        let mut fleet = Fleet::of(&checked)?;
        if self.dry_run {
            return dry_run::print(&checked);
        }
        let [durable, standby, restore] = ["durable", "standby", "restore"]
            .map(|key| checked.config.first_with(key).map(|entry| entry.line));
        if let (Some(line), None) = (durable, &command) {
            let cause = "`durable` holds the commits of a COMMAND; give one after --";
            return Err(checked.config.error(Mistake(line, cause.into())));
        }
        let service = Arc::new(Service::start(Terminal)?);
        let discovery = Arc::new(Mutex::new(Discovery::new(service.clone())));
        listen(&checked.config, &discovery)?;
        let command_id = Arc::new(AtomicU32::new(0));
        if self.command.is_empty() {
            signals::stop_gently(&stop)?;
        } else {
            signals::note_stop(&stop)?;
            keeper::forward_signals_but_hang_up(command_id.clone())?;
        }
        keeper::collect_orphans(command.as_ref().map(|_| command_id.clone()))?;
        if !fleet.stand_by(&service, &discovery, &stop)? {
            return Ok(Exit::Done);
        }
        fleet.require_none_missing(command.is_some())?;
        if standby.or(restore).is_some() {
            // Databases may have been restored meanwhile.
            checked = Checked::of(checked.config)?;
        }
        let stand_by_if_fenced =
            || match standby.is_some() && service.is_fenced() && !stop.load(Ordering::Relaxed) {
                true => Err(stand_by_again(&ArchiveError::fenced(&self.config))),
                false => Ok(()),
            };
        let mut config = lock(&discovery).adopt(checked);
        let served = lock(&discovery).served.len() as u64;
        output::note(format!("serving {}", count(served, "database")));
        warn_of_missing_folders(&config);
        if let Some(command) = command {
            if let Some(refused) = service.await_claims().first() {
                service.wind_down(&AtomicBool::new(true));
                stand_by_if_fenced()?;
                let cause = refused.failure.as_deref().unwrap_or_default();
                anyhow::bail!("the command was not started: {}: {cause}", refused.part);
            }
            let started = service.run(command, command_id, durable.is_some());
            if let Some(cause) = started.context("cannot run the command")? {
                tell("", Report::Unheld(cause));
            }
        }
        let status = loop {
            let event = service.wait(TICK);
            if reload.swap(false, Ordering::Relaxed) {
                config = read_again(config, &discovery);
            }
            let is_stopped = self.command.is_empty() && stop.load(Ordering::Relaxed);
            lock(&discovery).scan(&config, event.is_some() || is_stopped);
            match event {
                Some(CommandEvent::Exited(status)) => break Some(status),
                _ if is_stopped || (self.command.is_empty() && service.is_fenced()) => break None,
                _ => {}
            }
        };
        stand_by_if_fenced()?;
        service.wind_down(&stop);
        let picture = lock(&discovery).picture();
        for failure in picture.failures() {
            output::warn(format!("still failing at the end: {failure}"));
        }
        let has_missed_folder = status.is_some() && warn_of_missing_folders(&config);
        let is_backed_up = picture.is_backed_up() && !has_missed_folder;
        let status = status.transpose().context("cannot wait for the command")?;
        match status.filter(|status| !status.success() && !service.has_ended_command()) {
            Some(status) => keeper::exit_as(status),
            None if is_backed_up && !service.has_ended_command() => Ok(Exit::Done),
            None => Ok(Exit::Failed),
        }
    }
}

/// A `path` whose folder is missing may be mistyped, which leaves its databases with no backup. `true` if there is one.
fn warn_of_missing_folders(config: &Config) -> bool {
    let missing = config.entries.iter().filter_map(|entry| {
        let cause = format!("there is no folder {}", entry.pattern.missing_folder()?.display());
        Some(Mistake(entry.line, cause).in_file(&config.file))
    });
    missing.map(output::warn).count() > 0
}

fn listen(config: &Config, discovery: &Arc<Mutex<Discovery>>) -> Result<()> {
    let Some((addresses, line)) = &config.listen else { return Ok(()) };
    let listener = TcpListener::bind(&addresses[..])
        .with_context(|| Mistake(*line, "cannot listen there".into()).in_file(&config.file))?;
    let discovery = discovery.clone();
    Ok(monitor::listen(listener, move || lock(&discovery).picture())?)
}

/// A file with a mistake changes nothing.
fn read_again(old: Config, discovery: &Mutex<Discovery>) -> Config {
    let needs_no_restart = |new: Checked| {
        let is_new =
            |key: &&str| new.config.first_with(key).is_some() && old.first_with(key).is_none();
        match ["durable", "standby"].into_iter().find(is_new) {
            Some(key) => {
                Err(usage(format!("{}: turning `{key}` on takes a restart", old.file.display())))
            }
            None => Ok(new),
        }
    };
    let mut checked = match Checked::read(&old.file).and_then(needs_no_restart) {
        Ok(checked) => checked,
        Err(error) => {
            lock(discovery).is_file_refused = true;
            output::warn(format!("{}; the earlier settings stay", advice::explain(&error)));
            return old;
        }
    };
    let addresses = |config: &Config| config.listen.clone().map(|(addresses, _)| addresses);
    if addresses(&checked.config) != addresses(&old) {
        output::warn("a change of `listen` takes a restart");
        checked.config.listen = old.listen;
    }
    let config = lock(discovery).adopt(checked);
    output::note(format!("reloaded {}", config.file.display()));
    config
}

/// Prints what the service reports, and words its errors for the command line.
struct Terminal;

impl Observer for Terminal {
    fn hear(&self, part: &Part, report: Report) {
        tell(&format!("{part}: "), report);
    }

    fn explain(&self, failure: Failure) -> String {
        match failure {
            Failure::Backup(error) => advice::cause(error),
            Failure::Target(error) => advice::cause(error),
        }
    }
}
