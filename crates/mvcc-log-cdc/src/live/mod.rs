//! Following a live log. A thread copies verified frames out as they appear and watches for checkpoints, so that
//! how fast the consumer is does not decide whether a generation's tail is seen.

mod backlog;
mod checkpoints;
mod mirror;
mod tailer;
mod watch;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_reader::Input;

use self::backlog::Backlog;
pub(crate) use self::backlog::Message;
pub(crate) use self::checkpoints::Checkpoints;
use self::mirror::Mirror;
use self::tailer::Tailer;
use crate::{CdcError, StreamOptions};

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
        options: &StreamOptions,
    ) -> Result<Self, CdcError> {
        let backlog = Arc::new(Backlog::default());
        let tailer = Tailer::new(log_path, salt, checkpoints, backlog.clone(), options);
        std::thread::Builder::new()
            .name("mvcc-log-tail".into())
            .spawn(move || tailer.run())
            .map_err(CdcError::io(log_path))?;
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
