//! Plans for a database in WAL mode, and for an archive's generations of page frames.

use std::sync::{Arc, Mutex};

use mvcc_log_format::CommitTs;

use super::place::Place;
use super::{Feed, Generation, History, Past, Plan, Snapshot, Supply};
use crate::archive::{Archive, Archived, Point};
use crate::database::Scope;
use crate::wal_mode::Replay;
use crate::wal_mode::rows::{Hints, Rows, shown};
use crate::{Base, BaseTypes, HistoryError, Position, Remedy, Start, wal_mode};

impl History {
    /// Such a database has only its present contents.
    pub(super) fn plan_wal_database(&self, start: Start) -> Result<Plan, HistoryError> {
        let options = &self.options;
        if options.follow || matches!(start, Start::Log | Start::Since(_)) {
            let cause = "it is in WAL mode, where only a backup has its commits";
            return Err(self.unsupported(cause, Remedy::ReadBackup));
        }
        let snapshot = self.copy_of_database(options.snapshot_in_place)?;
        let mut position = Position::at_base(CommitTs(0), None);
        let then = if let Start::After(then) = start { Some(then) } else { options.until };
        if start != Start::Now || !options.wants_past {
            position.fingerprint = Some(snapshot.fingerprint(Scope::ALL)?);
        }
        let has_arrived = |then: Position| {
            let both = then.fingerprint.zip(position.fingerprint);
            both.is_some_and(|(then, now)| then.is_of_same_contents(&now))
        };
        if !then.is_none_or(has_arrived) {
            let cause =
                "it has changed since the position, and in WAL mode only a backup has its commits";
            return Err(self.gap(cause));
        }
        Ok(self.plan_on(self.generation_on(&snapshot, position)?, snapshot, start))
    }

    /// The pages at `position`; `None` unless the source is in WAL mode there.
    pub(super) fn pages_in_wal_mode(
        &self,
        position: &Position,
    ) -> Result<Option<Snapshot>, HistoryError> {
        let Some(archive) = self.source.archive() else {
            let is_in_wal_mode = wal_mode::is_in_wal_mode(self.source.path());
            return is_in_wal_mode.then(|| self.copy_of_database(false)).transpose();
        };
        let sequence =
            archive.index()?.holders(position).find(|it| it.is_paged()).map(Archived::sequence);
        let Some(sequence) = sequence else { return Ok(None) };
        let replay = archive.replay(Point { sequence, position: *position }, true)?;
        replay.snapshot(&self.options).map(Some)
    }

    fn copy_of_database(&self, may_stay: bool) -> Result<Snapshot, HistoryError> {
        let image = wal_mode::copy(self.source.path(), &self.options, may_stay)?;
        let base = Base { boundary: CommitTs(0), ..image.base()? };
        Ok(Snapshot { image, base, is_whole: true, late: None })
    }

    fn generation_on(
        &self,
        snapshot: &Snapshot,
        start: Position,
    ) -> Result<Generation, HistoryError> {
        let Snapshot { image, base, .. } = snapshot;
        let mut generation = Generation::bare(image.path(), &self.options.reader);
        generation.reader_options.cipher = base.cipher;
        Ok(Generation {
            schema: Some(shown(snapshot, self.options.sql)?),
            types: BaseTypes::Known(base.types.clone()),
            start,
            is_made: true,
            ..generation
        })
    }

    fn plan_on(&self, generation: Generation, snapshot: Snapshot, start: Start) -> Plan {
        if start.is_snapshot() {
            return Plan { snapshot: Some(snapshot), ..generation.into() };
        }
        let past = self.options.wants_past.then_some(Past::Copied(snapshot));
        Plan { past, ..generation.into() }
    }

    /// Begins at `position` itself. The commits before it only move pages, and none of their rows are worked out.
    pub(super) fn plan_paged(
        &self,
        archive: &Archive,
        generation: &Archived,
        position: Position,
        start: Start,
    ) -> Result<Plan, HistoryError> {
        let is_whole = start.is_snapshot() && self.options.tables.is_none();
        let replay =
            archive.replay(Point { sequence: generation.sequence(), position }, is_whole)?;
        let (generation, snapshot) = self.rows_of(replay, archive, generation, Arc::default())?;
        Ok(self.plan_on(generation, snapshot, start))
    }

    /// A generation of page frames from its start, as rows.
    pub(super) fn paged_generation(
        &self,
        archive: &Archive,
        generation: &Archived,
        hints: Arc<Mutex<Hints>>,
    ) -> Result<Generation, HistoryError> {
        let start = Point { sequence: generation.sequence(), position: generation.start() };
        Ok(self.rows_of(archive.replay(start, false)?, archive, generation, hints)?.0)
    }

    /// The rest of a generation as rows, and the contents that it starts from.
    fn rows_of(
        &self,
        replay: Replay,
        archive: &Archive,
        generation: &Archived,
        hints: Arc<Mutex<Hints>>,
    ) -> Result<(Generation, Snapshot), HistoryError> {
        let snapshot = replay.snapshot(&self.options)?;
        let made = self.generation_on(&snapshot, replay.position())?;
        let input = Rows::input(replay, &snapshot, hints.clone(), &self.options)?;
        let feed = Feed(Supply::Archive(Place::of(archive, generation, hints)));
        let len = generation.end.map_or(0, |end| end.offset);
        Ok((Generation { input, feed, len, ..made }, snapshot))
    }
}
