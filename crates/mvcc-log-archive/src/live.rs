use std::path::Path;
use std::sync::Arc;

use mvcc_log_cdc::reader::{Frames, Input, Limits, ReadAt};
use mvcc_log_cdc::{Base, CdcError, DatabaseImage};
use mvcc_log_format::{CommitTs, Position};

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
    ) -> Result<Self, CdcError> {
        Ok(Self { base: image.base()?, image, log_path, log, end })
    }

    /// The database's schema and replay boundary.
    pub fn base(&self) -> &Base {
        &self.base
    }

    /// The Unix mode for the archive's files.
    pub(crate) fn mode(&self) -> u32 {
        mvcc_log_history::store::private_mode(self.image.pages().path())
    }

    /// The end of the frames that the database file holds. A checkpoint locks writers out, so those come first.
    pub(crate) fn checkpointed_end(&self) -> Result<Position, CdcError> {
        walk(self.log.clone(), self.end, self.base.boundary(), self.log_path)
    }

    /// Whether the log passes through `position`.
    pub(crate) fn passes(&self, position: Position) -> Result<bool, CdcError> {
        Ok(position.offset <= self.end.offset
            && walk(self.log.clone(), position, CommitTs(u64::MAX), self.log_path)? == position)
    }
}

/// Checks frames up to `end`, or up to the first one above `highest`, and returns where that leaves it.
pub(crate) fn walk(
    log: Arc<dyn ReadAt>,
    end: Position,
    highest: CommitTs,
    path: &Path,
) -> Result<Position, CdcError> {
    let mut frames = Frames::new(Input::file(log), Limits::default());
    let mut reached = Position::start(end.salt);
    while reached.offset < end.offset {
        match frames.next_frame().map_err(|error| CdcError::from_read(path, error))? {
            Some(frame) if frame.header.commit_ts <= highest => reached = frame.end,
            _ => break,
        }
    }
    Ok(reached)
}
