//! Following a live log. A thread copies verified frames out as they appear and watches for checkpoints, so that
//! how fast the consumer is does not decide whether a generation's tail is seen.

mod backlog;
mod checkpoints;
mod mirror;
mod promise;
mod tail;
mod tailer;
#[cfg(test)]
pub(crate) mod tests;
mod trail;
mod unlogged;
mod watch;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_format::{Position as LogPosition, Salt};
use mvcc_log_reader::Input;

pub(crate) use self::backlog::{Backlog, Message};
pub(crate) use self::checkpoints::Checkpoints;
use self::mirror::Mirror;
pub use self::promise::UnseenCheckpoint;
pub(crate) use self::promise::{Promise, Promiser};
pub use self::tail::{FrameRun, Opening, Tail, TailReader, Tailed};
use self::tailer::Tailer;
pub(crate) use self::trail::Trail;
pub use self::trail::{ChangedPages, PageNews};
pub(crate) use self::watch::Watch;
use crate::{ErrorKind, HistoryError, HistoryOptions, Warning, lock};

/// How often a consumer looks whether a digest is ready.
const PROMISE_POLL: Duration = Duration::from_millis(5);

/// Here the tests let a simulated engine take its next steps.
#[inline]
pub(crate) fn between_observations() {
    #[cfg(test)]
    tests::let_the_engine_run();
}

/// The consumer's end.
pub(crate) struct Follower {
    backlog: Arc<Backlog>,
    mirror: Arc<Mirror>,
    /// A message that was taken from the backlog, and is not ready yet.
    held: Option<Message>,
}

impl Follower {
    /// `checkpoints` is `None` for a log by itself, which cannot be followed across one.
    pub(crate) fn start(
        log_path: &Path,
        salt: Option<Salt>,
        checkpoints: Option<Checkpoints>,
        options: &HistoryOptions,
    ) -> Result<(Self, Option<Warning>), HistoryError> {
        let tailer = Tailer::new(log_path, salt.map(LogPosition::start), checkpoints, options);
        let (watch, warning) = Watch::new(&tailer.files(), options.poll);
        let backlog = tailer.backlog.clone();
        spawn_reporting(log_path, backlog.clone(), move || follow(tailer, watch))?;
        Ok((Self { backlog, mirror: Arc::default(), held: None }, warning))
    }

    /// Waits until the thread has reached the log's end, or is far ahead; `false` if it met a gap before that.
    pub(crate) fn has_started_well(&self) -> bool {
        self.backlog.wait_for_start()
    }

    /// The latest frames' [`FrameRun::unseen_checkpoint`].
    pub(crate) fn unseen_checkpoint(&self) -> Option<UnseenCheckpoint> {
        lock(&self.mirror.0).as_ref()?.unseen_checkpoint.clone()
    }

    /// The input for a generation that is about to begin.
    pub(crate) fn new_input(&mut self) -> Input<'static> {
        self.mirror = Arc::default();
        Input::file(self.mirror.clone())
    }

    /// Call this only when the reader is at its end: new frames take the place of those before.
    pub(crate) fn receive(&mut self, wait: Duration) -> Option<Message> {
        let message = self.held.take().or_else(|| self.backlog.pop(wait))?;
        match message {
            Message::Frames(ref run) => *lock(&self.mirror.0) = Some(run.clone()),
            Message::Unless(promise, error) => {
                return match promise.get() {
                    Some(Some(_)) => self.receive(wait),
                    Some(None) => Some(Message::Failed(error)),
                    None => {
                        std::thread::sleep(wait.min(PROMISE_POLL));
                        self.held = Some(Message::Unless(promise, error));
                        None
                    }
                };
            }
            _ => {}
        }
        Some(message)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.backlog.close();
    }
}

/// Takes a tailer's steps until the consumer is gone.
fn follow(mut tailer: Tailer, mut watch: Watch) -> Result<(), HistoryError> {
    let (backlog, mut has_caught_up) = (tailer.backlog.clone(), false);
    crate::events::wake_promptly();
    while backlog.wait_for_room() {
        if !tailer.step()? {
            if !std::mem::replace(&mut has_caught_up, true) {
                backlog.push(Message::CaughtUp);
            }
            watch.wait();
        }
    }
    Ok(())
}

/// Runs `work` on a thread. Its error is the backlog's last message, and so is a panic, or the consumer would wait for ever.
fn spawn_reporting(
    path: &Path,
    backlog: Arc<Backlog>,
    work: impl FnOnce() -> Result<(), HistoryError> + Send + 'static,
) -> Result<(), HistoryError> {
    let cause = "the thread that follows it panicked";
    let panicked = HistoryError::new(ErrorKind::Io, path, cause, "please report this");
    let report = move || {
        if let Err(error) = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(panicked)) {
            backlog.push(Message::Failed(error));
        }
    };
    let thread = std::thread::Builder::new().name("mvcc-log-tail".into());
    thread.spawn(report).map(drop).map_err(HistoryError::io(path))
}
