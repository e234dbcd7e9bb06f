//! Plans for a database and its log, and for a log by itself.

use std::time::Instant;

use mvcc_log_format::{CommitTs, Position as LogPosition};
use mvcc_log_reader::Input;

use super::copier::Copier;
use super::{Feed, Generation, History, LateFingerprint, Past, Plan, Snapshot, Supply, bare_start};
use crate::archive::Purpose;
use crate::capture::{Capture, LogCopy, Need};
use crate::database::{Fingerprint, LiveDatabase, Look};
use crate::live::{Checkpoints, Follower, Promise, Promiser};
use crate::{ErrorKind, HistoryError, Position, Remedy, SourceKind, Start, UnseenCheckpoint};

/// How often a snapshot is brought up to date again because its follower started too close to a checkpoint.
const FOLLOWER_ATTEMPTS: u32 = 10;

impl Feed {
    /// Whether a checkpoint may have come among the frames of the latest [`Turn::More`](crate::Turn::More).
    pub fn unseen_checkpoint(&self) -> Option<UnseenCheckpoint> {
        if let Supply::Live(follower) = &self.0 { follower.unseen_checkpoint() } else { None }
    }
}

impl History {
    pub(super) fn plan_bare(&self, start: Start) -> Result<Plan, HistoryError> {
        let path = self.source.path();
        let mut resume = match start {
            Start::Log | Start::Now | Start::Since(_) => None,
            Start::After(position) if position.log.is_some() => Some(position),
            Start::After(_) => {
                return Err(
                    self.gap("only the database file can confirm a position at an empty log")
                );
            }
            Start::Snapshot | Start::LatestSnapshot => {
                return Err(
                    self.unsupported("a log by itself has no snapshot", "give the database file")
                );
            }
        };
        let mut generation = Generation::bare(path, &self.options.reader);
        if self.source.kind() == SourceKind::Pipe {
            if self.options.until.is_some() || start == Start::Now {
                let cause = "a pipe cannot be searched for the position to start or stop at";
                return Err(self.unsupported(cause, "give the log as a file"));
            }
            generation.input = self.source.take_pipe()?;
            return Ok(Plan { resume, ..generation.into() });
        }
        let log = LogCopy::take(path, self.options.follow)?
            .ok_or_else(|| self.gap("a checkpoint cut the log as it was opened"))?;
        generation.start = bare_start(log.salt.map(LogPosition::start));
        if start == Start::Now {
            resume = self.end_of(path, log.bytes.clone(), generation.start)?;
        }
        self.check_until_in(path, log.bytes.clone(), &resume.unwrap_or(generation.start))?;
        self.connect(&mut generation, &log, None)?;
        Ok(Plan { resume, ..generation.into() })
    }

    pub(super) fn plan_live(&self, start: Start) -> Result<Plan, HistoryError> {
        match start {
            Start::Snapshot | Start::LatestSnapshot => self.plan_snapshot(),
            _ if self.options.wants_past => self.plan_on_copy(start),
            _ => Ok(self.plan_log(start)?.0),
        }
    }

    /// A plan for the log, with a copy of the pages that it builds on.
    fn plan_on_copy(&self, start: Start) -> Result<Plan, HistoryError> {
        let (mut copier, started) =
            (Copier::new(self, self.options.snapshot_in_place)?, Instant::now());
        loop {
            let (Capture { image, base, look, .. }, _) = copier.catch_up()?;
            let (plan, planned_at) = self.plan_log(start)?;
            if planned_at.shows_same_pages(&look) {
                let past =
                    Past::Copied(Snapshot { image, base, is_whole: copier.is_whole, late: None });
                return Ok(Plan { past: Some(past), ..plan });
            }
            if self.options.gives_up(started) {
                return Err(copier.database.too_busy());
            }
        }
    }

    fn plan_log(&self, start: Start) -> Result<(Plan, Look), HistoryError> {
        let (database, capture) = self.capture(match &start {
            Start::Log | Start::Snapshot | Start::LatestSnapshot => Need::Nothing,
            Start::Since(_) => return Err(self.until_is_behind()),
            Start::Now => Need::Position,
            Start::After(position) => Need::ProofFor(position),
        })?;
        let (path, log) = (&database.log_path, &capture.log.bytes);
        let resume = match start {
            Start::After(position) => self.place(&position, &capture)?,
            Start::Now => self.end_of(path, log.clone(), capture.start())?,
            _ => None,
        };
        self.check_until_in(path, log.clone(), &resume.unwrap_or(capture.start()))?;
        let covered = resume.map_or(Some(capture.base.boundary), |position| position.boundary);
        let fingerprint = capture.fingerprint.map(|known| Promise::new(Some(known).into()));
        let generation = self.live_generation(database, &capture, covered, fingerprint)?;
        Ok((Plan { resume, ..generation.into() }, capture.look))
    }

    fn plan_snapshot(&self) -> Result<Plan, HistoryError> {
        let may_stay = self.options.snapshot_in_place && self.source.archive.is_none();
        let (mut copier, mut attempts) = (Copier::new(self, may_stay)?, 1..);
        loop {
            let (capture, scope) = copier.catch_up()?;
            // The follower starts before the digest, which may take long.
            let promiser = capture.log.is_empty().then(Promiser::new);
            let promise = promiser.as_ref().map(|promiser| promiser.promise().clone());
            let (database, covered) = (copier.database.clone(), Some(capture.base.boundary));
            let mut generation = self.live_generation(database, &capture, covered, promise)?;
            if let Supply::Live(follower) = &generation.feed.0
                && attempts.next() < Some(FOLLOWER_ATTEMPTS)
                && !follower.has_started_well()
            {
                continue;
            }
            let (stamp, is_in_place) = (copier.stamp_for(&capture), copier.is_in_place());
            let is_whole = copier.is_whole;
            drop(copier);
            let (Capture { image, base, log, .. }, mut late) = (capture, None);
            match promiser {
                Some(promiser) if is_in_place => {
                    late = Some(LateFingerprint { scope, stamp, promiser }.into())
                }
                Some(promiser) => {
                    let found = image.fingerprint(&base, scope)?;
                    generation.start.fingerprint = Some(Fingerprint { stamp, ..found });
                    promiser.keep(generation.start.fingerprint);
                }
                None => {}
            }
            self.check_until_in(&generation.path, log.bytes, &generation.start)?;
            let snapshot = Some(Snapshot { image, base, is_whole, late });
            return Ok(Plan { snapshot, ..generation.into() });
        }
    }

    pub(super) fn capture(&self, need: Need<'_>) -> Result<(LiveDatabase, Capture), HistoryError> {
        let mut database = LiveDatabase::new(self.source.path(), &self.options)?;
        let capture = Capture::take(&mut database, need)?;
        Ok((database, capture))
    }

    pub(super) fn live_generation(
        &self,
        database: LiveDatabase,
        capture: &Capture,
        covered: Option<CommitTs>,
        fingerprint: Option<Promise>,
    ) -> Result<Generation, HistoryError> {
        let mut generation = Generation {
            schema: Some(capture.base.schema.clone()),
            types: crate::BaseTypes::Known(capture.base.types.clone()),
            start: capture.start(),
            is_in_wal: capture.base.is_in_wal,
            warnings: capture.warning().into_iter().collect(),
            ..Generation::bare(&database.log_path, &self.options.reader)
        };
        generation.reader_options.cipher = capture.base.cipher;
        let checkpoints = Checkpoints::new(database, capture.look, covered, fingerprint);
        self.connect(&mut generation, &capture.log, Some(checkpoints))?;
        Ok(generation)
    }

    fn connect(
        &self,
        generation: &mut Generation,
        log: &LogCopy,
        checkpoints: Option<Checkpoints>,
    ) -> Result<(), HistoryError> {
        generation.len = log.len;
        if self.options.follow {
            let (mut follower, warning) =
                Follower::start(&generation.path, log.salt, checkpoints, &self.options)?;
            generation.warnings.extend(warning);
            generation.input = follower.new_input();
            generation.feed = Feed(Supply::Live(follower));
        } else {
            generation.input = Input::file(log.bytes.clone());
        }
        Ok(())
    }

    /// Where `position` is in the captured log; `None` if it is equal to the log's start.
    fn place(
        &self,
        position: &Position,
        capture: &Capture,
    ) -> Result<Option<Position>, HistoryError> {
        let (path, boundary) = (self.source.path(), capture.base.boundary);
        let in_this_log = position.log.is_some_and(|log| Some(log.salt) == capture.log.salt);
        let needed =
            if in_this_log { position.boundary.unwrap_or_default() } else { position.highest };
        if boundary < needed {
            let cause = format!(
                "the position is after commit {needed}, which this source does not have; it was rewound or replaced"
            );
            return Err(HistoryError::diverged(path, cause));
        }
        if in_this_log {
            return Ok(Some(*position));
        }
        match (position.fingerprint, capture.fingerprint) {
            (Some(then), Some(now)) if then.is_of_same_contents(&now) => Ok(None),
            (Some(_), Some(_)) => Err(HistoryError::diverged(
                path,
                "its contents changed without a commit; it was replaced, or written outside MVCC mode",
            )),
            _ if Purpose::read(path).is_some_and(|it| it.has_abandoned(position.highest)) => {
                let cause = "a restore has set the database back, and the position may be of the timeline that it left";
                Err(self.gap(cause))
            }
            _ if self.options.single_writer && position.highest == boundary => Ok(None),
            _ if position.highest == boundary => Err(HistoryError::new(
                ErrorKind::Gap,
                path,
                "a checkpoint cut the log after the position, and nothing proves that no commit was missed",
                Remedy::TakeSnapshotOrDeclareSingleWriter,
            )),
            _ => Err(self.gap(format!(
                "a checkpoint cut the log, with the commits after {} up to {boundary}",
                position.highest
            ))),
        }
    }
}
