//! Where an archive ends.

use std::sync::Arc;

use mvcc_log_format::{CommitTs, Position, Salt};
use mvcc_log_history::archive::{Archive, Archived, Head};
use mvcc_log_history::schema::Schema;
use mvcc_log_history::{HistoryError, SchemaEntry};
use mvcc_log_reader::{Input, Reader, ReaderOptions};

/// The archive's newest generation.
#[derive(Debug, Clone)]
pub(crate) struct Tip {
    pub(crate) sequence: u64,
    pub(crate) boundary: CommitTs,
    /// The highest commit timestamp in it, or its boundary.
    pub(crate) highest: CommitTs,
    /// How far the archive has the log that it uses, or used last if that has not been seen to be cut.
    pub(crate) log_end: Option<Position>,
    pub(crate) has_own_frames: bool,
    pub(crate) schema: Arc<[SchemaEntry]>,
    /// For the open generation of format 1, which has yet to begin in format 2: whether it is linked.
    pub(super) unbegun: Option<bool>,
    /// Format 1 has sealed it. Its boundary and schema here are those at its end.
    pub(crate) is_sealed: bool,
    /// See [`Archived::is_paged`].
    pub(crate) is_paged: bool,
}

impl Tip {
    pub(super) fn of(newest: &Archived, run: &[Archived], schema: Arc<[SchemaEntry]>) -> Self {
        let has_log =
            |generation: &&Archived| generation.end.is_some() || !generation.needs_earlier_log();
        let owner = run.iter().rfind(has_log);
        let log_end = owner.and_then(|owner| owner.end.or(owner.salt.map(Position::start)));
        Self {
            sequence: newest.sequence(),
            boundary: newest.boundary(),
            highest: newest.highest,
            log_end,
            has_own_frames: newest.end.is_some(),
            schema,
            is_sealed: false,
            is_paged: newest.is_paged(),
            unbegun: (newest.recorded.is_none() && newest.end.is_none())
                .then_some(newest.manifest.previous.is_some()),
        }
    }

    pub(crate) fn at(head: &Head, schema: Arc<[SchemaEntry]>) -> Self {
        let position = |(salt, offset, checksum)| Position { salt: Salt(salt), offset, checksum };
        Self {
            sequence: head.sequence,
            boundary: CommitTs(head.boundary),
            highest: CommitTs(head.highest),
            log_end: head.log_end.map(position),
            has_own_frames: head.has_own_frames,
            schema,
            unbegun: None,
            is_sealed: false,
            is_paged: false,
        }
    }

    /// Format 1 may end between sealing a generation and opening the next. That one has no schema stored, so all that
    /// is known of it is what the log led to.
    pub(super) fn past_seal(
        self,
        archive: &Archive,
        newest: &Archived,
        reading: &ReaderOptions,
    ) -> Result<Self, HistoryError> {
        let (None, Some(end)) = (&newest.recorded, newest.end) else { return Ok(self) };
        let (path, log) = archive.open_log(self.sequence)?;
        let mut schema: Schema = Schema::of(&self.schema);
        schema
            .replay(&mut Reader::new(Input::file(log), reading.clone()), self.boundary, end)
            .map_err(HistoryError::reading(&path))?;
        let schema = schema.iter().cloned().collect();
        Ok(Self {
            boundary: self.highest,
            log_end: None,
            has_own_frames: false,
            schema,
            is_sealed: true,
            ..self
        })
    }

    /// Whether frames that start here belong to this generation.
    pub(super) fn takes(&self, start: Position) -> bool {
        self.unbegun.is_none()
            && (self.log_end == Some(start)
                || (!self.has_own_frames && start == Position::start(start.salt)))
    }

    /// The end of the frames that the archive has of the log, if it has any.
    pub(crate) fn frames_end(&self) -> Option<Position> {
        self.log_end.filter(|&end| end != Position::start(end.salt))
    }
}
