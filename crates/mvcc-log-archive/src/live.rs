use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::{CommitTs, Position};
use mvcc_log_history::{Base, DatabaseImage, FrameRun, HistoryError};
use mvcc_log_reader::{Frames, Input, Limits, ReadAt};

/// A database and its log at a moment when the engine writes neither, read through the engine's own handles.
pub struct LiveFiles<'a> {
    pub(crate) image: DatabaseImage,
    pub(crate) base: Base,
    pub(crate) log_path: &'a Path,
    pub(crate) log: Arc<dyn ReadAt>,
    pub(crate) end: Position,
}

impl<'a> LiveFiles<'a> {
    /// Reads the database's schema and boundary. The log's accepted frames stop at `end`; its path is for messages.
    pub fn new(
        image: DatabaseImage,
        log_path: &'a Path,
        log: Arc<dyn ReadAt>,
        end: Position,
    ) -> Result<Self, HistoryError> {
        Ok(Self { base: image.base()?, image, log_path, log, end })
    }

    /// The database's schema and replay boundary.
    pub fn base(&self) -> &Base {
        &self.base
    }

    /// The Unix mode for the archive's files.
    pub(crate) fn mode(&self) -> u32 {
        mvcc_log_store::private_mode(self.image.path())
    }

    /// The accepted frames from `start` on, up to the first one above `highest`.
    pub(crate) fn frames(
        &self,
        start: Position,
        highest: CommitTs,
    ) -> Result<Option<FrameRun>, HistoryError> {
        FrameRun::read(self.log.clone(), start, self.end.offset, highest)
            .map_err(HistoryError::reading(self.log_path))
    }

    /// Whether the log passes through `position`.
    pub(crate) fn passes(&self, position: Position) -> bool {
        let mut frames = Frames::new(Input::file(self.log.clone()), Limits::default());
        position.salt == self.end.salt
            && position.offset <= self.end.offset
            && (position == Position::start(position.salt) || frames.resume(position).is_ok())
    }
}
