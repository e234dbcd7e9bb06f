//! The keeper's children: the command, and on Linux each of its descendants whose parent has ended.
//!
//! Only children are signalled. Their ids stay theirs until we collect them, so no stranger is ever hit.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::{fs, io};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, WaitOptions, getpgid, getpgrp, getpid, wait};
use signal_hook::consts::{SIGKILL, SIGTERM};

use super::inherit::send;

pub(super) struct Family {
    command: Pid,
    /// How the command ended.
    status: Option<ExitStatus>,
    /// The last signal that was passed on, and the living children that got it.
    passed: Option<(c_int, Vec<Pid>)>,
}

impl Family {
    pub(super) fn start(mut command: Command) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        {
            rustix::process::set_child_subreaper(Some(getpid()))?;
            super::inherit::die_with_us(&mut command);
        }
        Ok(Self { command: Pid::from_child(&command.spawn()?), status: None, passed: None })
    }

    pub(super) fn signal(&mut self, signal: c_int) {
        let children = self.children();
        children.iter().for_each(|&child| send(child, signal));
        // One that ends nobody, such as a change of the window's size, must not make us forget one that does.
        if signal == SIGTERM || self.passed.as_ref().is_none_or(|(last, _)| *last != SIGTERM) {
            self.passed = Some((signal, children));
        }
    }

    /// For a signal that the rest of our process group has had already.
    pub(super) fn signal_outside_our_group(&self, signal: c_int) {
        for child in self.children() {
            if getpgid(Some(child)) != Ok(getpgrp()) {
                send(child, signal);
            }
        }
    }

    /// Collects the children that have ended. Once none is left, tells how the command did.
    pub(super) fn collect(&mut self) -> io::Result<Option<ExitStatus>> {
        loop {
            let (child, status) = match wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) => (child, ExitStatus::from_raw(status.as_raw())),
                Ok(None) => return Ok(None),
                Err(Errno::CHILD) => return Ok(self.status),
                Err(error) => return Err(error.into()),
            };
            if child == self.command {
                self.status.get_or_insert(status);
            }
            self.pass_to_orphans(child, status);
        }
    }

    /// A wrapper such as `sh -c` dies of a signal without passing it on, and we would wait for its children for ever.
    fn pass_to_orphans(&mut self, ended: Pid, status: ExitStatus) {
        let Some((signal, mut told)) = self.passed.take() else { return };
        if told.contains(&ended) && (signal == SIGTERM || status.signal() == Some(signal)) {
            for child in self.children() {
                if !told.contains(&child) {
                    send(child, signal);
                    told.push(child);
                }
            }
        }
        told.retain(|&child| child != ended);
        self.passed = Some((signal, told));
    }

    /// Kills every descendant. The children of each one that dies become ours, and are next.
    pub(super) fn kill(mut self) {
        loop {
            self.signal(SIGKILL);
            match retry_on_intr(|| wait(WaitOptions::empty())) {
                Ok(Some((child, status))) if child == self.command => {
                    self.status = Some(ExitStatus::from_raw(status.as_raw()));
                }
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }

    fn children(&self) -> Vec<Pid> {
        let command = self.status.is_none().then_some(self.command);
        children().filter(|&child| Some(child) != command).chain(command).collect()
    }
}

/// This process's children, where the system lists them.
pub(super) fn children() -> impl Iterator<Item = Pid> {
    let us = getpid().as_raw_nonzero().to_string();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(move |process| {
        let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        // After the name, which is in parentheses and may hold anything, come the state and the parent.
        let stat = fs::read(process.path().join("stat")).ok()?;
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let parent = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
        (parent == us).then_some(pid)
    })
}
