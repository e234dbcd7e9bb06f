//! What neither the standard library nor rustix has a safe way to do with signals and new processes.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use rustix::process::Pid;

/// Every signal that can be caught, but those which tell of our own faults and children.
pub(super) fn forwarded() -> impl Iterator<Item = c_int> {
    #[cfg(target_os = "linux")]
    let all = (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    #[cfg(not(target_os = "linux"))]
    let all = 1..32;
    let own = [libc::SIGBUS, libc::SIGCHLD];
    all.filter(move |signal| {
        !own.contains(signal) && !signal_hook::consts::FORBIDDEN.contains(signal)
    })
}

pub(super) fn send(process: Pid, signal: c_int) {
    // It may have ended, or belong to another user by now.
    // SAFETY: the call takes two numbers and touches no memory. rustix has no safe way to name a real-time signal.
    unsafe { libc::kill(process.as_raw_nonzero().get(), signal) };
}

/// The forwarded signals that this process was started to ignore, as by `nohup`. Ask before handling any.
pub(super) fn ignored_signals() -> &'static [c_int] {
    static IGNORED: OnceLock<Vec<c_int>> = OnceLock::new();
    let is_ignored = |&signal: &c_int| {
        // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        }
    };
    // Every Rust program ignores SIGPIPE, and its children do not.
    IGNORED.get_or_init(|| {
        forwarded().filter(|&signal| signal != libc::SIGPIPE).filter(is_ignored).collect()
    })
}

/// Has the command ignore them too. Our handlers would otherwise reset them to their default.
pub(super) fn keep_ignored_signals(command: &mut Command) {
    let ignored = ignored_signals();
    // SAFETY: `signal` may be called between fork and exec, and nothing here allocates or locks.
    unsafe {
        command.pre_exec(move || {
            for &signal in ignored {
                libc::signal(signal, libc::SIG_IGN);
            }
            Ok(())
        });
    }
}

/// Has the kernel kill the command when the thread that starts it ends.
#[cfg(target_os = "linux")]
pub(super) fn die_with_us(command: &mut Command) {
    use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
    let us = getpid();
    // SAFETY: these are plain system calls, and nothing here allocates or locks.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // We may have died before that took effect.
            if getppid() == Some(us) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
        });
    }
}
