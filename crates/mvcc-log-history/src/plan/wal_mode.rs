//! Plans for a database in WAL mode, and for an archive's generations of page frames.

use std::sync::{Arc, Mutex};

use mvcc_log_format::CommitTs;

use super::place::Place;
use super::{Feed, Generation, History, Past, Plan, Snapshot, Supply};
use crate::archive::{Archive, Archived, Point};
use crate::database::Scope;
use crate::wal_mode::rows::{Hints, Rows, shown};
use crate::{Base, BaseTypes, ErrorKind, HistoryError, Position, Remedy, Start, wal_mode};

impl History {
    /// Such a database has only its present contents.
    pub(super) fn plan_wal_database(&self, start: Start) -> Result<Plan, HistoryError> {
        let (path, options) = (self.source.path(), &self.options);
        if options.follow || matches!(start, Start::Log | Start::Since(_)) {
            let cause = "it is in WAL mode, where only a backup has its commits";
            return Err(HistoryError::unsupported(path, cause, Remedy::ReadBackup));
        }
        let snapshot = self.copy_of_database(options.snapshot_in_place)?;
        let mut position = Position::at_base(CommitTs(0), None);
        let then = if let Start::After(then) = start { Some(then) } else { options.until };
        if start != Start::Now || !options.wants_past {
            position.fingerprint = Some(snapshot.fingerprint(Scope::ALL)?);
        }
        let has_arrived = |then: Position| {
            then.fingerprint
                .zip(position.fingerprint)
                .is_some_and(|(then, now)| then.is_of_same_contents(&now))
        };
        if !then.is_none_or(has_arrived) {
            let cause =
                "it has changed since the position, and in WAL mode only a backup has its commits";
            return Err(HistoryError::new(ErrorKind::Gap, path, cause, Remedy::TakeSnapshot));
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
        sequence
            .map(|sequence| {
                archive
                    .replay(Point { sequence, position: *position }, true)?
                    .snapshot(&self.options)
            })
            .transpose()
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
        match start {
            Start::Snapshot | Start::LatestSnapshot => {
                Plan { snapshot: Some(snapshot), ..generation.into() }
            }
            _ => Plan {
                past: self.options.wants_past.then_some(Past::Copied(snapshot)),
                ..generation.into()
            },
        }
    }

    /// Begins at `position` itself. The commits before it only move pages, and none of their rows are worked out.
    pub(super) fn plan_paged(
        &self,
        archive: &Archive,
        (generation, position): (&Archived, Position),
        start: Start,
    ) -> Result<Plan, HistoryError> {
        let is_whole = matches!(start, Start::Snapshot | Start::LatestSnapshot)
            && self.options.tables.is_none();
        let (generation, snapshot) =
            self.paged_generation(archive, (generation, position), is_whole, Arc::default())?;
        Ok(self.plan_on(generation, snapshot, start))
    }

    pub(super) fn paged_generation(
        &self,
        archive: &Archive,
        (generation, position): (&Archived, Position),
        is_whole: bool,
        hints: Arc<Mutex<Hints>>,
    ) -> Result<(Generation, Snapshot), HistoryError> {
        let replay =
            archive.replay(Point { sequence: generation.sequence(), position }, is_whole)?;
        let snapshot = replay.snapshot(&self.options)?;
        let made = self.generation_on(&snapshot, replay.position())?;
        let input = Rows::input(replay, &snapshot, hints.clone(), &self.options)?;
        let feed = Feed(Supply::Archive(Place::of(archive, generation).with_hints(hints)));
        Ok((
            Generation { input, feed, len: generation.end.map_or(0, |end| end.offset), ..made },
            snapshot,
        ))
    }
}
