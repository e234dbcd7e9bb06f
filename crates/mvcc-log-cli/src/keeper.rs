//! Runs a user's command so that it cannot outlive us.
//!
//! A process that is killed cannot clean up, so a second one, the keeper, stands between us and the command. It is this
//! same program. All three stay in one process group, so the terminal treats the command as if it ran alone.

#[cfg(unix)]
mod family;
#[cfg(unix)]
mod inherit;
#[cfg(unix)]
mod unix;

#[cfg(not(unix))]
pub(crate) use self::elsewhere::{
    collect_orphans, command, exit_as, forward_signals,
    forward_signals as forward_signals_but_hang_up, raise_open_files, start_again,
};
#[cfg(unix)]
pub(crate) use self::unix::{
    Keeper, collect_orphans, command, exit_as, forward_signals, forward_signals_but_hang_up,
    raise_open_files, start_again,
};

/// Without Unix's signals there is no keeper, and the command runs directly.
#[cfg(not(unix))]
mod elsewhere {
    use std::ffi::OsString;
    use std::io;
    use std::process::{Command, ExitStatus};
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, AtomicU32};

    pub(crate) fn command(words: &[OsString]) -> io::Result<Command> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command.args(arguments);
        Ok(command)
    }

    pub(crate) fn raise_open_files() {}

    pub(crate) fn start_again() -> anyhow::Error {
        anyhow::anyhow!("start it again to have it stand by")
    }

    pub(crate) fn collect_orphans(_keeper: Option<Arc<AtomicU32>>) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn exit_as(status: ExitStatus) -> ! {
        std::process::exit(status.code().unwrap_or(1))
    }

    /// The console gives Ctrl-C to the command too, so we only have to outlive it.
    pub(crate) fn forward_signals(_pid: Arc<AtomicU32>) -> io::Result<()> {
        let is_seen = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(signal_hook::consts::SIGINT, is_seen).map(drop)
    }
}
