//! Starts the keeper and passes signals to it, and is the keeper in that process.

use std::ffi::{OsString, c_int};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::Result;
use clap::Args;
use mvcc_log_service::{DEADLINES_VARIABLE, watch_deadlines};
use rustix::process::{
    Pid, Resource, Rlimit, WaitOptions, getpid, getrlimit, getsid, setrlimit, waitpid,
};
use signal_hook::consts::{SIGCHLD, SIGCONT, SIGHUP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::iterator::{Signals, SignalsInfo};
use signal_hook::low_level::emulate_default_handler;
use signal_hook::low_level::siginfo::{Cause, Origin};

use super::family::{Family, children};
use super::inherit::{self, forwarded, send};
use crate::exit::Exit;
use crate::logging;

/// Whoever signals this program by name hits both of its processes. Within this time, the two count as one.
const ECHO: Duration = Duration::from_millis(250);

const STOPPING: [c_int; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

/// The limit on open files that we were started with, if we have raised it.
static OPEN_FILES: OnceLock<u64> = OnceLock::new();

/// Raises our limit on open files as far as is allowed. The command gets the old one back, as `select` may need that.
pub(crate) fn raise_open_files() {
    let limit = getrlimit(Resource::Nofile);
    let raised = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    if let (Some(old), Ok(())) = (limit.current, raised) {
        let _ = OPEN_FILES.set(old);
    }
}

/// Where this program was when first asked. An upgrade may replace it there later.
fn program() -> io::Result<&'static PathBuf> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get().map_or_else(|| env::current_exe().map(|path| PROGRAM.get_or_init(|| path)), Ok)
}

fn limit_open_files(limit: Option<u64>) -> io::Result<()> {
    if limit.is_some() {
        setrlimit(Resource::Nofile, Rlimit { current: limit, ..getrlimit(Resource::Nofile) })?;
    }
    Ok(())
}

/// Runs this program anew in this process, so that nothing is left of a lease that it has lost. It returns only an error.
pub(crate) fn start_again() -> anyhow::Error {
    let start = || {
        limit_open_files(OPEN_FILES.get().copied())?;
        let (mut again, mut words) = (Command::new(program()?), env::args_os());
        again.arg0(words.next().unwrap_or_default()).args(words);
        inherit::keep_ignored_signals(&mut again);
        Ok(again.exec())
    };
    anyhow::Error::new(start().unwrap_or_else(|error: io::Error| error))
        .context("cannot start again as a standby")
}

/// A command that runs `words` under a keeper. The keeper ends as they do, once all that they started has ended.
pub(crate) fn command(words: &[OsString]) -> io::Result<Command> {
    let mut keeper = Command::new(program()?);
    keeper.args(["keeper", "--parent", &std::process::id().to_string()]);
    keeper.args(OPEN_FILES.get().map(|limit| format!("--open-files={limit}")));
    keeper.arg("--").args(words);
    inherit::keep_ignored_signals(&mut keeper);
    Ok(keeper)
}

/// Passes signals on to the keeper with this id. While that is 0, they end this process as usual.
pub(crate) fn forward_signals(pid: Arc<AtomicU32>) -> io::Result<()> {
    forward(pid, forwarded())
}

/// Passes on every signal but SIGHUP, for a process that has its own use for that one.
pub(crate) fn forward_signals_but_hang_up(pid: Arc<AtomicU32>) -> io::Result<()> {
    forward(pid, forwarded().filter(|&signal| signal != SIGHUP))
}

fn forward(pid: Arc<AtomicU32>, signals: impl IntoIterator<Item = c_int>) -> io::Result<()> {
    let ignored = inherit::ignored_signals();
    let mut signals = SignalsInfo::<WithOrigin>::new(signals)?;
    thread::Builder::new().spawn(move || {
        for origin in &mut signals {
            match Pid::from_raw(pid.load(Ordering::SeqCst) as i32) {
                _ if is_own(&origin) => {}
                None if ignored.contains(&origin.signal) => {}
                None if [SIGCONT, SIGURG, SIGWINCH].contains(&origin.signal) => {}
                None if STOPPING.contains(&origin.signal) => {
                    drop(emulate_default_handler(origin.signal))
                }
                None => end_by(origin.signal),
                // The shell waits for this process to stop.
                Some(_) if is_from_terminal(&origin) && STOPPING.contains(&origin.signal) => {
                    if !ignored.contains(&origin.signal) {
                        drop(emulate_default_handler(origin.signal));
                    }
                }
                Some(_) if is_from_terminal(&origin) => {}
                Some(keeper) => send(keeper, origin.signal),
            }
        }
    })?;
    Ok(())
}

/// As a container's first process, collects the orphans that the system hands to it. `keeper` has the id of the one
/// child that is waited for elsewhere, while that runs.
pub(crate) fn collect_orphans(keeper: Option<Arc<AtomicU32>>) -> io::Result<()> {
    if std::process::id() != 1 {
        return Ok(());
    }
    let mut signals = Signals::new([SIGCHLD])?;
    let collect = move || {
        for _ in &mut signals {
            let own = keeper.as_ref().map(|id| id.load(Ordering::SeqCst) as i32);
            // While the id is 0, any child may be the keeper.
            if own == Some(0) {
                continue;
            }
            for child in children().filter(|child| own != Some(child.as_raw_nonzero().get())) {
                let _ = waitpid(Some(child), WaitOptions::NOHANG);
            }
        }
    };
    thread::Builder::new().spawn(collect).map(drop)
}

/// Whether this process has caused it, as by writing to a closed pipe.
fn is_own(origin: &Origin) -> bool {
    origin.process.is_some_and(|sender| sender.pid as u32 == std::process::id())
}

/// Whether a signal only repeats one that came by the other way at `first_at`. See [`ECHO`].
fn is_echo(origin: &Origin, first: &Origin, first_at: Instant) -> bool {
    first.signal == origin.signal && first.process != origin.process && first_at.elapsed() < ECHO
}

/// Whether the terminal gave this signal to our whole process group. It tells only a session's leader of a hang-up.
fn is_from_terminal(origin: &Origin) -> bool {
    // macOS gives no cause, and names no sender for the terminal.
    let is_kernels =
        origin.cause == Cause::Kernel || cfg!(target_os = "macos") && origin.process.is_none();
    is_kernels && !(origin.signal == SIGHUP && getsid(None) == Ok(getpid()))
}

/// Ends this process as another one ended: with its exit code, or by its signal.
pub(crate) fn exit_as(status: ExitStatus) -> ! {
    let Some(signal) = status.signal() else { std::process::exit(status.code().unwrap_or(1)) };
    end_by(signal)
}

fn end_by(signal: c_int) -> ! {
    // A core file of ours could replace the command's, and would hold keys.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // A container's first process cannot die of its own signal.
    if std::process::id() != 1 {
        let _ = emulate_default_handler(signal);
    }
    std::process::exit(128 + signal)
}

/// Run a command, and kill all of it if the process that started this one dies, or may have lost its lease.
#[derive(Args)]
pub(crate) struct Keeper {
    /// That process.
    #[arg(long)]
    parent: u32,
    /// The command's limit on open files.
    #[arg(long)]
    open_files: Option<u64>,
    /// The command and its arguments.
    #[arg(last = true, required = true)]
    words: Vec<OsString>,
}

impl Keeper {
    pub(crate) fn run(self) -> Result<Exit> {
        let parent = self.parent;
        limit_open_files(self.open_files)?;
        let is_orphaned = move || std::os::unix::process::parent_id() != parent;
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).env_remove(DEADLINES_VARIABLE);
        inherit::keep_ignored_signals(&mut command);
        let mut signals = SignalsInfo::<WithOrigin>::new(forwarded().chain([SIGCHLD]))?;
        wake_when(is_orphaned)?;
        static IS_TOO_LATE: AtomicBool = AtomicBool::new(false);
        watch_deadlines(|| {
            IS_TOO_LATE.store(true, Ordering::SeqCst);
            send(getpid(), SIGCHLD);
        })?;
        anyhow::ensure!(
            !is_orphaned(),
            "process {parent} has ended, so its command is not started"
        );
        let mut family = Family::start(command).unwrap_or_else(|error| self.cannot_start(&error));

        let mut last: Option<(Origin, Instant)> = None;
        loop {
            if is_orphaned() || IS_TOO_LATE.load(Ordering::SeqCst) {
                family.kill();
                return Ok(Exit::Failed);
            }
            if let Some(status) = family.collect()? {
                exit_as(status);
            }
            for origin in signals.wait().filter(|it| it.signal != SIGCHLD && !is_own(it)) {
                if is_from_terminal(&origin) {
                    family.signal_outside_our_group(origin.signal);
                } else if !last.take().is_some_and(|(first, at)| is_echo(&origin, &first, at)) {
                    family.signal(origin.signal);
                    last = Some((origin, Instant::now()));
                }
            }
        }
    }

    /// Exits with the code that a shell would give.
    fn cannot_start(&self, error: &io::Error) -> ! {
        let (code, step) = match error.kind() {
            io::ErrorKind::NotFound => {
                (127, "check its name and PATH, and give its arguments as separate words")
            }
            _ => (126, "check that it is a program and may be run"),
        };
        let program = self.words[0].display();
        logging::say(tracing::Level::ERROR, &format!("cannot start {program}: {error}; {step}"));
        std::process::exit(code)
    }
}

/// Has SIGCHLD sent to this process when its parent has died. It may come at other times too.
#[cfg(target_os = "linux")]
fn wake_when(_is_orphaned: impl Fn() -> bool) -> io::Result<()> {
    Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::CHILD))?)
}

#[cfg(not(target_os = "linux"))]
fn wake_when(is_orphaned: impl Fn() -> bool + Send + 'static) -> io::Result<()> {
    let watch = move || {
        while !is_orphaned() {
            thread::sleep(Duration::from_millis(100));
        }
        send(getpid(), SIGCHLD);
    };
    thread::Builder::new().spawn(watch).map(drop)
}
