//! Runs an application, and pauses the system calls that begin and end each of its checkpoints.
//!
//! The pause covers the command and all that it starts. It is for cooperating programs, and is no sandbox: calls made
//! through io_uring, or by a program for another architecture, pass by it.

#[cfg_attr(
    not(all(
        target_os = "linux",
        target_endian = "little",
        target_pointer_width = "64",
        any(target_arch = "x86_64", target_arch = "aarch64")
    )),
    path = "unsupported.rs"
)]
mod seccomp;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use mvcc_log_history::{FileStamp, wal_of};

use self::seccomp::Listener;

/// Which call is paused. It may concern any file, so look at [`Held::file`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moment {
    /// A write of 32 bytes at offset 0, as of a WAL's header.
    WalStart,
    /// A truncation to nothing, or the removal of what may be a WAL.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux has the hold"))]
    Cut,
    /// A sync of what may be a log or a WAL, by which the engine ends a commit.
    Sync,
}

/// A paused call. It goes on when this and its clones are dropped.
#[derive(Debug, Clone)]
pub(crate) struct Held {
    pub moment: Moment,
    /// The file as its process names it, with links resolved; `None` if the process does not let us see it.
    pub file: Option<PathBuf>,
    pub since: Instant,
    /// For a WAL's header, its salts if the process lets us see them.
    pub salts: Option<u64>,
    stamp: Option<FileStamp>,
    is_guarded: bool,
    call: Arc<Call>,
}

#[derive(Debug)]
struct Call {
    id: u64,
    listener: Arc<Listener>,
    /// The call fails unless this is 0 when the last `Held` is dropped.
    vetoes: AtomicU32,
}

impl Held {
    /// Whether its file is the one at `path`.
    pub(crate) fn is_on(&self, path: &Path) -> bool {
        let other = FileStamp::of(path).ok().flatten();
        self.stamp.zip(other).is_some_and(|(own, other)| own.is_same_file(&other))
    }

    /// Whether its file is this database's log or WAL.
    pub(crate) fn is_on_log_of(&self, database: &Path) -> bool {
        self.is_on(&database.with_extension("db-log")) || self.is_on(&wal_of(database))
    }

    /// Whether its file's name means something else here, as when the process has mounts of its own.
    pub(crate) fn has_another_name(&self) -> bool {
        let is_removed = |file: &Path| file.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
        self.stamp.is_some()
            && self.file.as_ref().is_some_and(|file| !is_removed(file) && !self.is_on(file))
    }

    /// Lets the call go on. Its process may have been killed meanwhile, and then it never happens.
    pub(crate) fn release(self) {
        self.call.vetoes.fetch_sub(self.is_guarded.into(), Ordering::Relaxed);
    }

    /// Has the call fail unless this very value is [released](Self::release).
    pub(crate) fn guarded(self) -> Self {
        self.call.vetoes.fetch_add((!self.is_guarded).into(), Ordering::Relaxed);
        Self { is_guarded: true, ..self }
    }

    /// Fails the call with `EIO`.
    ///
    /// Never fail the cut of a log. Turso 0.8 has changed its salt by then, and goes on to append frames that its own
    /// recovery rejects.
    pub(crate) fn fail(self) {
        self.call.vetoes.fetch_add(1, Ordering::Relaxed);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.listener.answer(self.id, *self.vetoes.get_mut() == 0);
    }
}

#[derive(Debug)]
pub(crate) enum Happening {
    Held(Held),
    Exited(ExitStatus),
    Nothing,
}

enum Event {
    Held(io::Result<Held>),
    Ended,
}

/// A running command. Once this is dropped, no call is paused any more. If this process dies, calls wait for ever.
#[derive(Debug)]
pub(crate) struct Application {
    child: Child,
    events: Receiver<Event>,
}

impl Application {
    /// Starts the command. If the system offers no pause, it runs without, and the reason comes back beside it.
    ///
    /// With `holds_syncs`, the syncs of logs are paused too, and it does not run without.
    pub(crate) fn start(
        mut command: Command,
        holds_syncs: bool,
    ) -> io::Result<(Self, Option<io::Error>)> {
        // A filter belongs to a thread and what that starts, and cannot be taken off. So it gets a thread of its own.
        let filtered = thread::scope(|scope| {
            let starter = thread::Builder::new().spawn_scoped(scope, || {
                Listener::install(holds_syncs).map(|listener| {
                    let child = listener.spawn_sharing(&mut command);
                    (listener, child)
                })
            })?;
            starter.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        });
        let (sender, events) = channel();
        let (child, why_unheld) = match filtered {
            Ok((listener, child)) => {
                let (child, sender) = (child?, sender.clone());
                thread::Builder::new().spawn(move || take_calls(&Arc::new(listener), &sender))?;
                (child, None)
            }
            Err(reason) if holds_syncs => {
                let message = format!(
                    "its commits cannot be held here, so they would not be durable ({reason})"
                );
                return Err(io::Error::new(reason.kind(), message));
            }
            Err(reason) => (command.spawn()?, Some(reason)),
        };
        #[cfg(unix)]
        {
            use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
            let pid = Pid::from_child(&child);
            // The child is left for `next` to collect, so that its id is no other process's until then.
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            thread::Builder::new().spawn(move || {
                let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
                let _ = sender.send(Event::Ended);
            })?;
        }
        Ok((Self { child, events }, why_unheld))
    }

    /// Waits up to `wait` for a paused call or the command's end. After the end, it tells of that again.
    pub(crate) fn next(&mut self, wait: Duration) -> io::Result<Happening> {
        let wait = if self.child.try_wait()?.is_some() { Duration::ZERO } else { wait };
        match self.events.recv_timeout(wait) {
            Ok(Event::Held(held)) => return held.map(Happening::Held),
            Ok(Event::Ended) | Err(RecvTimeoutError::Timeout) => {}
            // No thread watches the command on this system.
            Err(RecvTimeoutError::Disconnected) => {
                thread::sleep(wait.min(Duration::from_millis(50)));
            }
        }
        Ok(self.child.try_wait()?.map_or(Happening::Nothing, Happening::Exited))
    }

    /// The command's process id.
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Asks the command to end, with SIGTERM.
    pub(crate) fn terminate(&mut self) {
        #[cfg(unix)]
        if let Ok(None) = self.child.try_wait() {
            use rustix::process::{Pid, Signal, kill_process};
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        }
        #[cfg(not(unix))]
        let _ = self.child.kill();
    }
}

/// Takes each call at once, however busy the owner is: until it is taken, a signal can interrupt it. The engine
/// repeats an interrupted call, but another part of the application may not.
fn take_calls(listener: &Arc<Listener>, events: &Sender<Event>) {
    while let Some(held) = listener.take().transpose() {
        let has_failed = held.is_err();

        if let Ok(Held { moment: Moment::Sync, file: Some(file), .. }) = &held
            && !is_log(file)
        {
            continue;
        }
        // With nobody left to hear of it, the call is dropped here, and so goes on.
        let _ = events.send(Event::Held(held));
        if has_failed {
            return;
        }
    }
}

fn is_log(file: &Path) -> bool {
    is_wal(file) || file.extension().is_some_and(|extension| extension == "db-log")
}

pub(crate) fn is_wal(file: &Path) -> bool {
    file.as_os_str().as_encoded_bytes().ends_with(b"-wal")
}
