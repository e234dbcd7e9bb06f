//! Works out where in a source's history a stream starts, and what follows each generation.

mod archived;
mod live;

use std::path::PathBuf;
use std::sync::Arc;

use mvcc_log_format::{CommitTs, Position as LogPosition};
use mvcc_log_reader::{Frames, Input, ReadAt, ReaderOptions};

use crate::archive::Manifest;
use crate::live::Follower;
use crate::{
    Base, CdcError, DatabaseImage, ErrorKind, Notice, Position, SchemaObject, Source, SourceKind,
    Start, StreamOptions,
};

/// What comes after a generation's input ends.
pub(crate) enum Feed {
    Nothing,
    /// The archive's next generation, which is to continue this sealed one.
    Archive(Manifest),
    /// The archive's generation of this number, once it is sealed.
    Awaited(u64, Option<Manifest>),
    Live(Follower),
}

/// One stretch of log, read under one schema.
pub(crate) struct Generation {
    pub(crate) path: PathBuf,
    pub(crate) input: Input<'static>,
    pub(crate) len: u64,
    pub(crate) reader_options: ReaderOptions,
    /// `None` for a log by itself.
    pub(crate) schema: Option<Arc<[SchemaObject]>>,
    /// The position before the first frame. Frames up to its boundary are skipped.
    pub(crate) start: Position,
    /// The base for the frames above its boundary, when a checkpoint has left the log uncut.
    pub(crate) later_base: Option<Base>,
    pub(crate) feed: Feed,
    pub(crate) notices: Vec<Notice>,
}

pub(crate) struct Plan {
    pub(crate) generation: Generation,
    pub(crate) snapshot: Option<(DatabaseImage, Base)>,
    /// A position within the generation, up to which frames are passed over.
    pub(crate) resume: Option<Position>,
}

impl From<Generation> for Plan {
    fn from(generation: Generation) -> Self {
        Self { generation, snapshot: None, resume: None }
    }
}

pub(crate) struct Planner<'a> {
    pub(crate) source: &'a Source,
    pub(crate) options: &'a StreamOptions,
}

impl Planner<'_> {
    pub(crate) fn plan(&self, start: Start) -> Result<Plan, CdcError> {
        match (&self.source.archive, self.source.kind()) {
            (Some(archive), _) => self.plan_with_archive(archive, start),
            (None, SourceKind::Database) => self.plan_live(start),
            (None, _) => self.plan_bare(start),
        }
    }

    /// Refuses an `until` that reading on from `from` in this log would not meet, before anything is passed on.
    fn check_until_in(
        &self,
        path: &std::path::Path,
        log: Arc<dyn ReadAt>,
        from: &Position,
    ) -> Result<(), CdcError> {
        let Some(until) = self.options.until.filter(|_| !self.options.ends_at(from)) else {
            return Ok(());
        };
        let offset = |position: &Position| position.log.map_or(0, |log| log.offset);
        let is_behind =
            offset(&until) < offset(from) || until.highest < from.boundary.unwrap_or_default();
        match until.log {
            Some(log_position) if !is_behind => self.check_in(path, log, log_position),
            _ => Err(self.until_is_behind()),
        }
    }

    fn check_in(
        &self,
        path: &std::path::Path,
        log: Arc<dyn ReadAt>,
        position: LogPosition,
    ) -> Result<(), CdcError> {
        Frames::new(Input::file(log), self.options.reader.limits).resume(position).map_err(
            |error| match error {
                mvcc_log_reader::ReadError::OtherGeneration => self.until_is_behind(),
                other => CdcError::from_read(path, other),
            },
        )
    }

    pub(crate) fn until_is_behind(&self) -> CdcError {
        let message = "the position to stop at is not ahead in this source's history; to go back, restore into a new \
                       target from an archive that holds the position";
        CdcError::new(ErrorKind::Diverged, self.source.path(), message)
    }
}

/// The position before the first frame of a log by itself.
fn bare_start(log: Option<LogPosition>) -> Position {
    Position { log, boundary: None, highest: CommitTs(0), fingerprint: None }
}
