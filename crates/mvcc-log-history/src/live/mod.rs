//! Following a live log. A thread copies verified frames out as they appear and watches for checkpoints, so that
//! how fast the consumer is does not decide whether a generation's tail is seen.

mod backlog;
mod checkpoints;
mod mirror;
mod tailer;
mod watch;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_reader::Input;

use self::backlog::Backlog;
pub(crate) use self::backlog::Message;
pub(crate) use self::checkpoints::Checkpoints;
use self::mirror::Mirror;
use self::tailer::Tailer;
use crate::{ErrorKind, HistoryError, HistoryOptions};

/// The consumer's end.
pub(crate) struct Follower {
    backlog: Arc<Backlog>,
    mirror: Arc<Mirror>,
}

impl Follower {
    /// `checkpoints` is `None` for a log by itself, which cannot be followed across one.
    pub(crate) fn start(
        log_path: &Path,
        salt: Option<mvcc_log_format::Salt>,
        checkpoints: Option<Checkpoints>,
        options: &HistoryOptions,
    ) -> Result<Self, HistoryError> {
        let backlog = Arc::new(Backlog::default());
        let tailer = Tailer::new(log_path, salt, checkpoints, backlog.clone(), options);
        spawn_reporting(log_path, backlog.clone(), move || tailer.run())?;
        Ok(Self { backlog, mirror: Arc::default() })
    }

    /// The input for a generation that is about to begin.
    pub(crate) fn new_input(&mut self) -> Input<'static> {
        self.mirror = Arc::default();
        Input::file(self.mirror.clone())
    }

    /// Call this only when the reader is at its end: new frames take the place of those before.
    pub(crate) fn receive(&mut self, wait: Duration) -> Option<Message> {
        let message = self.backlog.pop(wait)?;
        if let Message::Frames(segment) = &message {
            self.mirror.show(segment.clone());
        }
        Some(message)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.backlog.close();
    }
}

/// Runs `work` on a thread. Its error is the backlog's last message, and so is a panic, or the consumer would wait for ever.
fn spawn_reporting(
    path: &Path,
    backlog: Arc<Backlog>,
    work: impl FnOnce() -> Result<(), HistoryError> + Send + 'static,
) -> Result<(), HistoryError> {
    let panicked = HistoryError::new(
        ErrorKind::Io,
        path,
        "the thread that follows it panicked",
        "please report this",
    );
    let report = move || {
        if let Err(error) = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(panicked)) {
            backlog.push(Message::Failed(error));
        }
    };
    let thread = std::thread::Builder::new().name("mvcc-log-tail".into());
    thread.spawn(report).map(drop).map_err(HistoryError::io(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_of_the_tailer_reaches_its_consumer() {
        let backlog = Arc::new(Backlog::default());
        spawn_reporting(Path::new("app.db-log"), backlog.clone(), || panic!("on purpose")).unwrap();
        let Some(Message::Failed(error)) = backlog.pop(Duration::from_secs(60)) else {
            panic!("the consumer was left waiting");
        };
        assert!(error.cause().contains("panicked"), "{error}");
    }
}
