//! What a new process must set between fork and exec, which the standard library has no safe way to ask for.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

pub(super) const FORWARDED: [c_int; 6] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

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
    IGNORED.get_or_init(|| FORWARDED.into_iter().filter(is_ignored).collect())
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
