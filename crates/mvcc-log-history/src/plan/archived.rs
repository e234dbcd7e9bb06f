//! Finds where a stream starts in an archive, or in the live log that goes on from it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{History, Past, Plan, past};
use crate::archive::{Archive, Archived, Index, damaged, lacks_pages};
use crate::capture::{Capture, Need, passes};
use crate::database::Scope;
use crate::{ErrorKind, HistoryError, Position, Start};

impl History {
    pub(super) fn plan_with_archive(
        &self,
        archive: &Archive,
        start: Start,
    ) -> Result<Plan, HistoryError> {
        archive.store().stop_waiting_at(&self.options.stop);
        let index = archive.latest()?;
        let last = self.last_generation(archive, &index)?;
        let may_go_live = self.source.has_live_log() && last.is_none();
        let (first, resume) = match start {
            // The position to stop at is beyond the archive.
            _ if may_go_live && self.options.until.is_some() => return self.plan_live(start),
            Start::Now | Start::LatestSnapshot if may_go_live => return self.plan_live(start),
            Start::Log => (oldest(archive, &index)?, None),
            Start::LatestSnapshot => (find_image(archive, &index, last, Pick::Newest)?, None),
            Start::Snapshot => (find_image(archive, &index, last, Pick::Oldest)?, None),
            Start::Now => {
                let end = archive.point_up_to(newest(archive, &index)?.sequence(), u64::MAX)?;
                (end.sequence, Some(end.position))
            }
            Start::Since(time) => since(archive, &index, time)?,
            Start::After(position) => match self.resume_in(archive, &index, &position)? {
                Some(sequence) => {
                    (sequence, Some(position).filter(|it| it.log.is_some() && it.mark.is_none()))
                }
                None if may_go_live => return self.resume_live(archive, &index, position),
                None => return Err(archive.absent(&position)),
            },
        };
        let later =
            self.options.wants_past.then(|| same_state_with_image(archive, &index, first, last));
        let (first, resume) = later.flatten().map_or((first, resume), |later| (later, None));
        let first = index.get(first).ok_or_else(|| archive.gap("it was pruned meanwhile"))?;
        // At its start there is no frame to pass over, and a generation without frames may yet get another salt.
        let resume = resume.filter(|resume| resume.log != first.start().log);
        if let Some((last, until)) = last.zip(self.options.until) {
            let from = resume.unwrap_or(first.start());
            let is_behind = until.order(&from).is_some_and(|order| order.is_lt())
                && !from.stands_at(&until, self.options.single_writer);
            if last < first.sequence() || (last == first.sequence() && is_behind) {
                return Err(self.until_is_behind());
            }
        }
        if !first.is_paged() {
            return self.plan_from(archive, &index, first.sequence(), resume, start);
        }
        let (first, position) = match start {
            Start::LatestSnapshot if self.options.wants_recent_commits => (first, None),
            Start::LatestSnapshot if last == Some(first.sequence()) => (first, self.options.until),
            Start::LatestSnapshot => (first, Some(first.last_position())),
            // Its rows cannot be told before all of its pages are stored.
            Start::Log => {
                (index.generations.iter().find(|it| index.has_image(it)).unwrap_or(first), None)
            }
            _ => (first, resume),
        };
        self.plan_paged(archive, first, position.unwrap_or(first.start()), start)
    }

    /// The generation with the position to stop at; `None` if there is no such position, or only the live log can have it.
    fn last_generation(
        &self,
        archive: &Archive,
        index: &Index,
    ) -> Result<Option<u64>, HistoryError> {
        let Some(until) = self.options.until else { return Ok(None) };
        if let found @ Some(_) = archive.find(&until, &self.options)? {
            return Ok(found);
        }
        if !self.source.has_live_log() {
            return Err(archive.lacks(&until));
        }
        let holder = index.holders(&until).next().filter(|_| until.frame_end().is_some());
        if holder.is_some() {
            // The archive has its generation, and the live log has to have its frame.
            let (database, capture) = self.capture(Need::Nothing)?;
            let from = Position::at_base(capture.base.boundary.min(until.highest), None);
            self.check_until_in(&database.log_path, capture.log.bytes, &from)?;
        }
        Ok(holder.map(Archived::sequence))
    }

    /// A plan that begins in generation `first`, which has a log of rows.
    fn plan_from(
        &self,
        archive: &Archive,
        index: &Index,
        first: u64,
        resume: Option<Position>,
        start: Start,
    ) -> Result<Plan, HistoryError> {
        let snapshot = match start.is_snapshot() {
            false => None,
            true if self.options.wants_past && self.options.tables.is_some() => {
                Some(archive.lazy_snapshot(first, &self.options)?)
            }
            true => Some(archive.snapshot(first, &self.options)?),
        };
        let may_go_live = snapshot.is_some() && self.source.has_live_log();
        let mut generation = match self.generation(archive, first) {
            // The database was checkpointed without the archive, so its file is the only base that leads to the end.
            Err(gap) if gap.kind() == ErrorKind::Gap && may_go_live => {
                return self.plan_live(start);
            }
            generation => generation?,
        };
        if let Some(snapshot) = snapshot.as_ref().filter(|_| generation.start.log.is_none()) {
            generation.start.fingerprint = Some(snapshot.fingerprint(Scope::ALL)?);
        }
        let past = match find_image(archive, index, Some(first), Pick::Newest) {
            _ if !self.options.wants_past || snapshot.is_some() => None,
            Ok(with_image) => {
                Some(Past::Archived { archive: archive.clone(), generations: with_image..first })
            }
            // The backup has yet to store the pages, and the database still has them.
            Err(_) if !generation.feed.is_archive() && matches!(start, Start::After(_)) => {
                return self.plan_live(start);
            }
            Err(error) => return Err(past::explain_absence(error, archive, index, first)),
        };
        Ok(Plan { generation, snapshot, resume, past })
    }

    /// Resumes from a position that the archive lacks. If the live log lacks it too, a running backup may yet store it.
    fn resume_live(
        &self,
        archive: &Archive,
        index: &Arc<Index>,
        position: Position,
    ) -> Result<Plan, HistoryError> {
        let start = Start::After(position);
        let may_come = index.generations.last().is_some_and(|it| it.highest <= position.highest);
        let plan = self.plan_live(start);
        match plan.as_ref().err().map(HistoryError::kind) {
            Some(ErrorKind::Gap) if may_come && self.awaits_news(archive, index)? => {
                self.plan_with_archive(archive, start)
            }
            Some(ErrorKind::Diverged) if index.has_forked_since(&position) => {
                Err(archive.absent(&position))
            }
            _ => plan,
        }
    }

    /// The generation that a consumer resumes in from `position`.
    fn resume_in(
        &self,
        archive: &Archive,
        index: &Index,
        position: &Position,
    ) -> Result<Option<u64>, HistoryError> {
        let Some(at) = position.frame_end() else { return archive.find(position, &self.options) };
        let mut holders = index.holders(position).map(Archived::sequence);
        let (newest, is_forked) = (holders.next(), index.has_forked_since(position));
        // Reading the generation shows whether it leads there. The archive may also have yet to get those frames.
        if holders.next().is_none() && !is_forked {
            return Ok(newest);
        }
        if let found @ Some(_) = archive.find(position, &self.options)? {
            return Ok(found);
        }
        if is_forked && newest.is_some() {
            let has_database = self.source.has_live_log();
            let live = has_database.then(|| self.capture(Need::Nothing)).transpose()?;
            let is_live = |(_, capture): (_, Capture)| {
                passes(capture.log.bytes, self.options.reader.limits, at).unwrap_or(false)
            };
            if !live.is_some_and(is_live) {
                return Err(archive.absent(position));
            }
        }
        Ok(newest)
    }
}

/// Where the first commit is that was seen at `time` or later.
fn since(
    archive: &Archive,
    index: &Index,
    time: SystemTime,
) -> Result<(u64, Option<Position>), HistoryError> {
    // An archive that began with its database has all that ever happened.
    let from_birth =
        index.generations.first().filter(|it| it.sequence() == 1 && it.boundary().0 == 0);
    let began = index.stretches.all().first().filter(|first| *first.generations().start() == 1);
    if from_birth.and(began).is_some_and(|first| time <= first.from.into()) {
        return Ok((1, None));
    }
    let just_before = time.checked_sub(Duration::from_nanos(1)).unwrap_or(time);
    let point = archive.point_before_all_after(just_before)?;
    Ok((point.sequence, Some(point.position).filter(|position| position.log.is_some())))
}

fn oldest(archive: &Archive, index: &Index) -> Result<u64, HistoryError> {
    let first = index.generations.first().map_or_else(|| newest(archive, index), Ok)?;
    first.damage_before.as_ref().map_or(Ok(first.sequence()), |damage| Err(archive.explain(damage)))
}

fn newest<'a>(archive: &Archive, index: &'a Index) -> Result<&'a Archived, HistoryError> {
    if let Some(damage) = &index.damage_at_end {
        return Err(archive.explain(damage));
    }
    index.generations.last().ok_or_else(|| damaged(archive.path(), "it has no generation"))
}

/// Which of several generations to take.
#[derive(PartialEq)]
enum Pick {
    Oldest,
    Newest,
}

/// A generation with a page image from which history is unbroken up to `last`, or up to the end.
fn find_image(
    archive: &Archive,
    index: &Index,
    last: Option<u64>,
    pick: Pick,
) -> Result<u64, HistoryError> {
    let last = last.map_or_else(|| newest(archive, index).map(Archived::sequence), Ok)?;
    let mut found = None;
    for generation in index.split_at(last + 1).0.iter().rev() {
        found = index.has_image(generation).then(|| generation.sequence()).or(found);
        match &generation.damage_before {
            _ if found.is_some() && pick == Pick::Newest => break,
            Some(damage) => return Err(archive.explain(damage)),
            None if !generation.is_linked => break,
            None => {}
        }
    }
    found.ok_or_else(|| match index.last_segment {
        0 => damaged(archive.path(), "a generation is missing, so no base leads to the end"),
        _ => lacks_pages(archive.path()),
    })
}

/// For a generation that no page image leads to, a later one up to `last` that has one and starts in the same state.
/// The engine changes a new database's pages several times before its first commit, faster than they may be stored.
fn same_state_with_image(
    archive: &Archive,
    index: &Index,
    first: u64,
    last: Option<u64>,
) -> Option<u64> {
    find_image(archive, index, Some(first), Pick::Newest).err()?;
    let pairs = index.split_at(first).1.windows(2);
    let unchanged = pairs.take_while(|pair| !pair[0].has_commits() && pair[1].is_linked);
    let found = unchanged.map(|pair| &pair[1]).find(|later| index.has_image(later))?.sequence();
    last.is_none_or(|last| found <= last).then_some(found)
}
