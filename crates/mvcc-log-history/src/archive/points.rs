//! Finds positions and times in an archive.

use std::time::SystemTime;

use mvcc_log_reader::{Frames, Input, Limits};

use super::stretches::{LeadUp, Stretch};
use super::{Archive, Archived, Index, Time};
use crate::capture::passes;
use crate::{ErrorKind, HistoryError, HistoryOptions, Position, Remedy};

/// A state of the database that an archive has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Point {
    /// Its generation.
    pub sequence: u64,
    /// Its position.
    pub position: Position,
}

impl Index {
    /// The generations that `position` may be in, the newest first.
    pub fn holders(&self, position: &Position) -> impl Iterator<Item = &Archived> {
        self.generations.iter().rev().filter(|generation| generation.holds(position))
    }

    /// The runs of generations between breaks, in order.
    pub fn spans(&self) -> impl DoubleEndedIterator<Item = &[Archived]> {
        self.generations.chunk_by(|_, later| !later.follows_break())
    }

    /// The nearest times around `time` that can be restored to, for a message.
    fn nearest(&self, time: Time) -> String {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for stretch in self.stretches.all() {
            let (first, last) = stretch.generations().into_inner();
            for generation in self.between(first, last).iter().filter(|it| self.has_image(it)) {
                let Some(recorded) = &generation.recorded else { continue };
                let sequence = generation.sequence();
                let from = if sequence == first { stretch.from } else { recorded.begin.time };
                let to = if sequence == last { stretch.to } else { recorded.confirmed_at };
                before.extend(Some(to).filter(|&to| to < time));
                after.extend(Some(from.min(to)).filter(|&from| from > time));
            }
        }
        match (before.iter().max(), after.iter().min()) {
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
    /// The newest generation that has the very state at `position`. After a restore, two can differ under one salt or
    /// one boundary. The options' key is needed if only a digest of the contents can tell.
    pub fn find(
        &self,
        position: &Position,
        options: &HistoryOptions,
    ) -> Result<Option<u64>, HistoryError> {
        let index = self.index()?;
        if position.log.is_none() && position.mark.is_none() {
            return self.find_by_contents(&index, position, options);
        }
        for generation in index.holders(position) {
            let Some(at) = position.frame_end() else { return Ok(Some(generation.sequence())) };
            let (path, log) = self.open_log(generation.sequence())?;
            if passes(log, Limits::default(), at).map_err(HistoryError::reading(&path))? {
                return Ok(Some(generation.sequence()));
            }
        }
        Ok(None)
    }

    /// A position at an empty log fits any generation with its boundary. After a break or a fork, that is not evidence
    /// enough.
    fn find_by_contents(
        &self,
        index: &Index,
        position: &Position,
        options: &HistoryOptions,
    ) -> Result<Option<u64>, HistoryError> {
        let mut states: Vec<_> = index.holders(position).collect();
        states.dedup_by_key(|generation| generation.state_since);
        let Some(then) = position.fingerprint else {
            // A position with neither digest nor mark comes from an archive of format 1 or 2.
            let is_unmarked = |it: &&Archived| {
                index.get(it.state_since).is_some_and(|it| it.start().mark.is_none())
            };
            states.retain(is_unmarked);
            return Ok(states.first().filter(|_| states.len() == 1).map(|only| only.sequence()));
        };
        for state in &states {
            let first = index.get(state.state_since).unwrap_or(state);
            let was_linked =
                first.begin().map_or(first.manifest.previous.is_some(), |it| it.is_linked);
            if was_linked && states.len() == 1 && !index.has_forked_since(position) {
                return Ok(Some(state.sequence()));
            }
            let Some(pictured) = [*state, first].into_iter().find(|it| index.has_image(it)) else {
                continue;
            };
            let snapshot = self.snapshot(pictured.sequence(), options)?;
            if snapshot.fingerprint(then.scope)?.is_of_same_contents(&then) {
                return Ok(Some(state.sequence()));
            }
        }
        Ok(None)
    }

    /// The error for a position to restore to that no generation holds.
    pub fn lacks(&self, position: &Position) -> HistoryError {
        let absent = self.absent(position);
        if matches!(absent.kind(), ErrorKind::Corrupt | ErrorKind::Io) {
            return absent;
        }
        let cause = "the archive does not hold that position: its generation was pruned or lost, or it is of another history";
        HistoryError::new(absent.kind(), self.path(), cause, Remedy::ListArchive)
    }

    /// The error for a position to resume from that no generation holds.
    pub(crate) fn absent(&self, position: &Position) -> HistoryError {
        let index = match self.index() {
            Ok(index) => index,
            Err(error) => return error,
        };
        if let Some(damage) = index.damage().next() {
            self.explain(damage)
        } else if index.has_forked_since(position) {
            let cause = "the archive does not hold the position; it was pruned, or is on a timeline that a restore has left";
            self.gap(cause)
        } else if Some(position.highest) > index.generations.last().map(|newest| newest.highest) {
            HistoryError::diverged(self.path(), "the position is ahead of this archive")
        } else {
            self.gap("the archive does not hold the position; its generation was pruned or lost")
        }
    }

    /// The state after the last commit that was seen by `time`. So no commit in it was made later. It is an error if
    /// the archive does not know what the database held then. `known_until` is what its writer has said of its end.
    pub fn point_at(
        &self,
        time: SystemTime,
        known_until: Option<Time>,
    ) -> Result<Point, HistoryError> {
        let (index, time) = (self.index()?, Time::before(time));
        let stretches = index.stretches.covering(time, known_until);
        let points = stretches.iter().map(|stretch| self.point_in(stretch, time));
        let mut points = points.collect::<Result<Vec<_>, _>>()?;
        points.dedup_by_key(|point| point.position);
        match points[..] {
            [] => Err(self.unknown_time(&index, time)),
            [only] => Ok(only),
            [one, .., other] => {
                let cause = format!(
                    "a clock was wrong, so {time} came twice: at position {} and at {}",
                    one.position, other.position
                );
                let remedy = "give one of those positions";
                Err(HistoryError::new(ErrorKind::Gap, self.path(), cause, remedy))
            }
        }
    }

    /// The state before the first commit that may have been made after `time`.
    pub(crate) fn point_before_all_after(&self, time: SystemTime) -> Result<Point, HistoryError> {
        let (index, time) = (self.index()?, Time::before(time));
        match (index.stretches.covering(time, None).first(), index.stretches.around(time)) {
            (Some(stretch), _) => self.point_in(stretch, time),
            (None, (Some(before), next))
                if next.is_none_or(|next| next.lead_up != LeadUp::Break) =>
            {
                self.point_in(before, time)
            }
            _ => Err(self.unknown_time(&index, time)),
        }
    }

    fn point_in(&self, stretch: &Stretch, time: Time) -> Result<Point, HistoryError> {
        let index = self.index()?;
        let later = index.between(stretch.first.0 + 1, stretch.last.0);
        let has_begun = |it: &&Archived| {
            time >= stretch.to || it.begin().is_some_and(|begin| begin.time <= time)
        };
        let sequence = later.iter().rfind(has_begun).map_or(stretch.first.0, Archived::sequence);
        let end = self.with_generation(sequence, |_, generation| {
            let chunks = generation.frames();
            let mut end = match chunks.first() {
                _ if sequence == stretch.first.0 => stretch.first.1,
                Some((_, first)) => first.offset,
                None => u64::MAX,
            };
            let limit = if sequence == stretch.last.0 { stretch.last.1 } else { u64::MAX };
            for chunk in chunks {
                match chunk.1.commits.filter(|commits| end < commits.end && commits.end <= limit) {
                    Some(commits) if commits.time <= time => end = commits.end,
                    Some(_) => {
                        let seen = self.times(chunk)?.into_iter().take_while(|&(_, at)| at <= time);
                        return Ok(seen.last().map_or(end, |(within, _)| within.max(end)));
                    }
                    None => {}
                }
            }
            Ok(end)
        })?;
        self.point_up_to(sequence, end)
    }

    fn unknown_time(&self, index: &Index, time: Time) -> HistoryError {
        let (before, next) = index.stretches.around(time);
        let damage = match next {
            Some(next) => index
                .get(next.first.0)
                .filter(|_| next.lead_up == LeadUp::Break)
                .and_then(|it| it.damage_before.as_ref()),
            None => index.damage_at_end.as_ref(),
        };
        if let Some(damage) = damage {
            return self.explain(damage);
        }
        let place = match next.filter(|next| time < next.from).map(|next| next.lead_up) {
            _ if before.is_none() => "before the archive's oldest base",
            Some(LeadUp::Break) => "inside a break, where commits were missed",
            Some(LeadUp::Commits) => "in a span in which commits were made while no backup ran",
            Some(LeadUp::Nothing) => "between two runs of the backup whose clocks do not agree",
            None => "later than the archive is known to have every commit",
        };
        self.no_such_time(index, time, place)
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
