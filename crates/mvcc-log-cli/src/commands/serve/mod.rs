mod config;
mod dry_run;
mod http;
mod metrics;
mod pattern;
mod plan;
mod roster;
mod served;

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use mvcc_log_archive::{BackupGroup, GroupEvent};
use mvcc_log_replicate::GroupedReplica;

use self::config::{Config, Mistake};
use self::metrics::Picture;
use self::roster::{Checked, Roster};
use self::served::{Served, lock};
use crate::exit::Exit;
use crate::text::count;
use crate::{advice, keeper, output, signals};

/// How often signals and folders are looked at.
const TICK: Duration = Duration::from_millis(200);
/// After a signal, targets get this long to take the last of their backups.
const LAST_CALL: Duration = Duration::from_secs(5);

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
        // Before any handler is set, since the command is to ignore the signals that we were started to ignore.
        let command =
            (!self.command.is_empty()).then(|| keeper::command(&self.command)).transpose()?;
        signals::note_hang_up(&reload)?;
        let checked = Checked::read(&self.config)?;
        if self.dry_run {
            return dry_run::print(&checked);
        }
        let roster = Arc::<Mutex<Roster>>::default();
        listen(&checked.config, &roster)?;
        let command_id = Arc::new(AtomicU32::new(0));
        if self.command.is_empty() {
            signals::stop_gently(&stop)?;
        } else {
            signals::note_stop(&stop)?;
            keeper::forward_signals_but_hang_up(command_id.clone())?;
        }
        let mut backups = BackupGroup::new();
        let mut config = lock(&roster).adopt(checked, &backups);
        output::note(format_args!(
            "serving {}",
            count(lock(&roster).served.len() as u64, "database")
        ));
        if let Some(command) = command {
            let unheld = backups.run(command, command_id);
            unheld.context("cannot run the command")?.into_iter().for_each(output::warn);
        }
        let status = loop {
            let event = backups.wait(TICK);
            if reload.swap(false, Ordering::Relaxed) {
                config = read_again(config, &roster, &backups);
            }
            let is_stopped = self.command.is_empty() && stop.load(Ordering::Relaxed);
            lock(&roster).scan(&config, &backups, event.is_some() || is_stopped);
            match event {
                Some(GroupEvent::Exited(status)) => break Some(status),
                _ if is_stopped => break None,
                _ => {}
            }
        };
        wind_down(&roster, &stop);
        match status {
            Some(status) => keeper::exit_as(status.context("cannot wait for the command")?),
            None => Ok(Exit::Done),
        }
    }
}

fn listen(config: &Config, roster: &Arc<Mutex<Roster>>) -> Result<()> {
    let Some((addresses, line)) = &config.listen else { return Ok(()) };
    let listener = TcpListener::bind(&addresses[..])
        .with_context(|| Mistake(*line, "cannot listen there".into()).in_file(&config.file))?;
    output::note(format_args!("listening on http://{}", listener.local_addr()?));
    Ok(http::serve(listener, roster.clone())?)
}

/// A file with a mistake changes nothing.
fn read_again(old: Config, roster: &Mutex<Roster>, backups: &BackupGroup) -> Config {
    let mut checked = match Checked::read(&old.file) {
        Ok(checked) => checked,
        Err(error) => {
            lock(roster).is_file_refused = true;
            output::warn(format_args!("{}; the earlier settings stay", advice::explain(&error)));
            return old;
        }
    };
    let addresses = |config: &Config| config.listen.clone().map(|(addresses, _)| addresses);
    if addresses(&checked.config) != addresses(&old) {
        output::warn("a change of `listen` takes a restart");
        checked.config.listen = old.listen;
    }
    let config = lock(roster).adopt(checked, backups);
    output::note(format_args!("reloaded {}", config.file.display()));
    config
}

/// Finishes the backups, lets the targets take what they stored, and stops those between transactions.
fn wind_down(roster: &Mutex<Roster>, stop: &AtomicBool) {
    let wait_until = |holds: &mut dyn FnMut(&Served) -> bool| {
        while !lock(roster).everyone().all(&mut *holds) {
            std::thread::sleep(TICK / 10);
        }
    };
    lock(roster).everyone().for_each(|served| served.backup.finish());
    wait_until(&mut |served| served.backup.is_finished());
    let began = Instant::now();
    wait_until(&mut |served| {
        served.is_drained() || (stop.load(Ordering::Relaxed) && began.elapsed() > LAST_CALL)
    });
    for served in lock(roster).everyone() {
        lock(&served.heard).targets.iter().for_each(|target| target.replica.stop());
    }
    wait_until(&mut |served| served.all_targets(GroupedReplica::is_stopped));
    for failure in Picture::of(&lock(roster)).failures() {
        output::warn(format_args!("still failing at the end: {failure}"));
    }
}
