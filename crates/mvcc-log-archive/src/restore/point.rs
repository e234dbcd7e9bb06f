//! Finds the state that a restore is to reach.

use std::time::SystemTime;

use mvcc_log_history::archive::{Archive, Archived, Index, Point, Time};
use mvcc_log_history::{ErrorKind, HistoryError, HistoryOptions, Position, Remedy};

use super::RestoreTo;
use crate::lease::known_until;

/// The position that [`RestoreTo::Time`] leads to. It is an error if the archive does not know that time.
pub fn position_at(archive: &Archive, time: SystemTime) -> Result<Position, HistoryError> {
    Ok(point_at(archive, time)?.position)
}

fn point_at(archive: &Archive, time: SystemTime) -> Result<Point, HistoryError> {
    archive.point_at(time, known_until(archive, Time::before(time))?)
}

/// A state whose generation has a page image, and whether the archive has later commits that cannot be restored yet.
pub(super) fn find(
    archive: &Archive,
    to: RestoreTo,
    options: &HistoryOptions,
) -> Result<(Point, bool), HistoryError> {
    let point = match to {
        RestoreTo::Latest => return latest(archive, &*archive.index()?),
        RestoreTo::Time(time) => point_at(archive, time)?,
        RestoreTo::After(position) | RestoreTo::Before(position) => {
            let sequence =
                archive.find(&position, options)?.ok_or_else(|| archive.lacks(&position))?;
            let end = position.frame_end().map(|at| at.offset);
            match (to, end) {
                (RestoreTo::Before(_), None) => {
                    let cause = "that position is a checkpoint's or a snapshot's, and has no one commit before it";
                    let remedy = "give the position of a commit event";
                    return Err(HistoryError::unsupported(archive.path(), cause, remedy));
                }
                (RestoreTo::Before(_), Some(end)) => archive.point_up_to(sequence, end - 1)?,
                (_, end) => archive.point_up_to(sequence, end.unwrap_or(0))?,
            }
        }
    };
    let index = archive.index()?;
    match (with_image(archive, &index, point)?, to) {
        (Some(point), _) => Ok((point, false)),
        (None, RestoreTo::Time(time)) => {
            let place = "in a generation whose pages were not stored";
            Err(archive.no_such_time(&index, Time::before(time), place))
        }
        (None, _) => Err(without_image(archive, &index, point.sequence)),
    }
}

pub(super) fn latest(archive: &Archive, index: &Index) -> Result<(Point, bool), HistoryError> {
    if let Some(damage) = &index.damage_at_end {
        return Err(archive.explain(damage));
    }
    let mut is_behind = false;
    for generation in index.generations.iter().rev() {
        let sequence = generation.sequence();
        if index.has_image(generation) {
            let point = match generation.recorded {
                Some(_) => Point { sequence, position: generation.last_position() },
                None => archive.point_up_to(sequence, u64::MAX)?,
            };
            return Ok((point, is_behind));
        }
        if let Some(damage) = &generation.damage_before {
            return Err(archive.explain(damage));
        }
        if generation.recorded.is_none() && generation.has_commits() {
            break;
        }
        is_behind |= generation.has_commits() || !generation.is_linked;
    }
    Err(without_image(archive, index, index.last_sequence))
}

/// Moves a point to a generation that has a page image, with its state unchanged: the end of one is the start of the next, if that is linked.
fn with_image(
    archive: &Archive,
    index: &Index,
    point: Point,
) -> Result<Option<Point>, HistoryError> {
    let (earlier, from_it) = index.split_at(point.sequence);
    let Some((generation, later)) = from_it.split_first() else { return Ok(None) };
    if index.has_image(generation) {
        return Ok(Some(point));
    }
    let is_at_start = point.position == generation.start();
    let before = earlier.last().filter(|_| is_at_start && generation.starts_at_earlier_end());
    if let Some(before) = before.filter(|before| index.has_image(before)) {
        return archive.point_up_to(before.sequence(), u64::MAX).map(Some);
    }
    let is_at_end = !generation.has_commits() || point.position.log() == generation.end;
    let next = later
        .first()
        .filter(|next| is_at_end && next.starts_at_earlier_end() && index.has_image(next));
    Ok(next.map(|next| Point { sequence: next.sequence(), position: next.start() }))
}

fn without_image(archive: &Archive, index: &Index, sequence: u64) -> HistoryError {
    if index.get(sequence).is_some_and(|generation: &Archived| generation.recorded.is_none()) {
        let cause = format!(
            "generation {sequence} is in format 1, which has pages only where it has a base"
        );
        let remedy = "replicate the archive up to that position instead";
        return HistoryError::unsupported(archive.path(), cause, remedy);
    }
    let cause = format!(
        "the pages of generation {sequence} were not all stored before the backup ended or the next checkpoint came"
    );
    HistoryError::new(ErrorKind::Gap, archive.path(), cause, Remedy::ListArchive)
}
