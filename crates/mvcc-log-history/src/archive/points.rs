//! Finds positions and times in an archive.

use std::time::SystemTime;

use mvcc_log_format::Position as LogPosition;
use mvcc_log_reader::{Frames, Input, Limits};

use super::{Archive, Archived, Index, Time};
use crate::capture::passes;
use crate::{ErrorKind, HistoryError, Position, Remedy};

/// A state of the database that an archive has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Point {
    /// Its generation.
    pub sequence: u64,
    /// Its position.
    pub position: Position,
}

impl Archived {
    /// Whether commits may have been missed right before it.
    pub(crate) fn follows_break(&self) -> bool {
        let is_redefined =
            self.recorded.as_ref().is_some_and(|recorded| recorded.begin.is_redefined);
        !self.is_linked && (!is_redefined || self.damage_before.is_some())
    }
}

impl Index {
    /// The generations that `position` may be in, the newest first.
    pub fn holders(&self, position: &Position) -> impl Iterator<Item = &Archived> {
        self.generations.iter().rev().filter(|generation| generation.holds(position))
    }

    /// The stretches between breaks, in order.
    pub fn spans(&self) -> impl DoubleEndedIterator<Item = &[Archived]> {
        self.generations.chunk_by(|_, later| !later.follows_break())
    }

    /// The nearest times around `time` that can be restored to, for a message.
    fn nearest(&self, time: Time) -> String {
        let restorable = || {
            self.generations
                .iter()
                .filter(|generation| self.has_image(generation))
                .filter_map(|generation| generation.recorded.as_ref())
        };
        let before = restorable()
            .filter(|recorded| recorded.begin.time <= time)
            .map(|recorded| recorded.confirmed_at.min(time))
            .next_back();
        match (before, restorable().map(|recorded| recorded.begin.time).find(|&begin| begin > time))
        {
            (Some(before), Some(after)) => {
                format!("the nearest times that it has are {before} and {after}")
            }
            (Some(only), None) | (None, Some(only)) => {
                format!("the nearest time that it has is {only}")
            }
            (None, None) => "it has no times at all".into(),
        }
    }
}

impl Archive {
    /// The generation that a consumer resumes in from `position`.
    pub fn find(&self, position: &Position) -> Result<Option<u64>, HistoryError> {
        Ok(self.index()?.holders(position).next().map(Archived::sequence))
    }

    /// The generation whose frames lead to `position`, if there is one. After a restore, two can differ under one salt.
    pub fn find_exactly(&self, position: &Position) -> Result<Option<u64>, HistoryError> {
        for generation in self.index()?.holders(position) {
            let Some(at) = position.log.filter(|&at| at != LogPosition::start(at.salt)) else {
                return Ok(Some(generation.sequence()));
            };
            let (path, log) = self.open_log(generation.sequence())?;
            if passes(log, Limits::default(), at).map_err(HistoryError::reading(&path))? {
                return Ok(Some(generation.sequence()));
            }
        }
        Ok(None)
    }

    /// The error for a position to restore to that no generation holds.
    pub fn lacks(&self, position: &Position) -> HistoryError {
        match self.absent(position) {
            absent if absent.kind() == ErrorKind::Corrupt || absent.kind() == ErrorKind::Io => {
                absent
            }
            absent => {
                let cause = "the archive does not hold that position: its generation was pruned or lost, or it is of another history";
                HistoryError::new(absent.kind(), self.path(), cause, Remedy::ListArchive)
            }
        }
    }

    /// The error for a position to resume from that no generation holds.
    pub(crate) fn absent(&self, position: &Position) -> HistoryError {
        let index = match self.index() {
            Ok(index) => index,
            Err(error) => return error,
        };
        if let Some(damage) = index.damage().next() {
            self.explain(damage)
        } else if Some(position.highest) > index.generations.last().map(|newest| newest.highest) {
            HistoryError::diverged(self.path(), "the position is ahead of this archive")
        } else {
            HistoryError::gap(
                self.path(),
                "the archive does not hold the position; its generation was pruned or lost",
            )
        }
    }

    /// The state after the last commit that was seen by `time`. So no commit in it was made later.
    pub fn point_at(&self, time: SystemTime) -> Result<Point, HistoryError> {
        let (index, time) = (self.index()?, Time::before(time));
        let began = |generation: &Archived| {
            generation.recorded.as_ref().is_some_and(|recorded| recorded.begin.time <= time)
        };
        let Some(place) = index.generations.iter().rposition(began) else {
            let damage = index
                .generations
                .iter()
                .find(|first| first.recorded.is_some())
                .map_or(index.damage_at_end.as_ref(), |first| first.damage_before.as_ref());
            return Err(damage.map_or_else(
                || self.no_such_time(&index, time, "before the archive's oldest base"),
                |damage| self.explain(damage),
            ));
        };
        let (generation, next) = (&index.generations[place], index.generations.get(place + 1));
        if generation.recorded.as_ref().is_some_and(|recorded| recorded.confirmed_at < time) {
            if let Some(damage) =
                next.map_or(index.damage_at_end.as_ref(), |next| next.damage_before.as_ref())
            {
                return Err(self.explain(damage));
            }
            if next.is_some_and(Archived::follows_break) {
                return Err(self.no_such_time(
                    &index,
                    time,
                    "inside a break, where commits were missed",
                ));
            }
        }
        let end = self.with_generation(generation.sequence(), |index, generation| {
            let mut chunks = index
                .chunks_of(generation)
                .filter_map(|chunk| Some((chunk, chunk.1.commits?)))
                .peekable();
            let mut straddling = None;
            while let Some((chunk, _)) = chunks.next_if(|(_, commits)| commits.time > time) {
                straddling = Some(chunk);
            }
            let times = straddling.map(|chunk| self.times(chunk)).transpose()?.unwrap_or_default();
            let within =
                times.iter().take_while(|&&(_, seen)| seen <= time).last().map(|&(end, _)| end);
            Ok(within.or(chunks.next().map(|(_, commits)| commits.end)).unwrap_or(0))
        })?;
        self.point_up_to(generation.sequence(), end)
    }

    /// The error for a time that cannot be had. `place` goes on from "that time is".
    pub fn no_such_time(&self, index: &Index, time: Time, place: &str) -> HistoryError {
        let cause = format!("{time} is {place}; {}", index.nearest(time));
        HistoryError::new(ErrorKind::Gap, self.path(), cause, Remedy::ListArchive)
    }

    /// The state after the last of a generation's commits that ends at or before this offset of its log.
    pub fn point_up_to(&self, sequence: u64, offset: u64) -> Result<Point, HistoryError> {
        let mut position =
            self.with_generation(sequence, |_, generation| Ok(generation.start()))?;
        let (path, log) = self.open_log(sequence)?;
        let mut frames = Frames::new(Input::file(log), Limits::default());
        while position.log.is_some_and(|at| at.offset < offset)
            && let Some(frame) = frames
                .next_frame()
                .map_err(HistoryError::reading(&path))?
                .filter(|frame| frame.end.offset <= offset)
        {
            if Some(frame.header.commit_ts) > position.boundary {
                position.advance(frame.end, frame.header.commit_ts);
            }
        }
        Ok(Point { sequence, position })
    }
}
