//! Plans that go through an archive, and on into the live log if the source has one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_reader::Input;

use super::place::Place;
use super::{Feed, Generation, History, Past, Plan, Supply, Turn, Warning, past};
use crate::archive::{Archive, Archived, Index, damaged, lacks_pages};
use crate::capture::{Capture, Need, passes};
use crate::database::Scope;
use crate::{Base, ErrorKind, HistoryError, Position, Start};

/// How long a running backup may take to show what the live database has already cut.
const BACKUP_LAG: Duration = Duration::from_secs(3);
const BACKUP_POLL: Duration = Duration::from_millis(50);

impl History {
    pub(super) fn plan_with_archive(
        &self,
        archive: &Archive,
        start: Start,
    ) -> Result<Plan, HistoryError> {
        archive.store().stop_waiting_at(&self.options.stop);
        let (index, has_database) = (archive.latest()?, self.source.has_live_log());
        let last = match self.options.until {
            None => None,
            Some(until) => match (
                archive.find(&until, &self.options)?,
                index.holders(&until).next().filter(|_| until.frame_end().is_some()),
            ) {
                (Some(last), _) => Some(last),
                // Only the live log can have the position to stop at.
                (None, Some(newest)) if has_database => {
                    let (database, capture) = self.capture(Need::Nothing)?;
                    self.check_until_in(
                        &database.log_path,
                        capture.log.bytes,
                        &Position::at_base(capture.base.boundary.min(until.highest), None),
                    )?;
                    Some(newest.sequence())
                }
                (None, None) if has_database => return self.plan_live(start),
                (None, _) => return Err(archive.lacks(&until)),
            },
        };
        let (first, resume) = match start {
            Start::Log => (oldest(archive, &index)?, None),
            Start::Now | Start::LatestSnapshot if has_database && last.is_none() => {
                return self.plan_live(start);
            }
            Start::LatestSnapshot => (find_image(archive, &index, last, false)?, None),
            Start::Snapshot => (find_image(archive, &index, last, true)?, None),
            Start::Now => {
                let newest = newest(archive, &index)?;
                (
                    newest.sequence(),
                    Some(archive.point_up_to(newest.sequence(), u64::MAX)?.position),
                )
            }
            Start::Since(time) => self.since(archive, &index, time)?,
            Start::After(position) => match self.resume_in(archive, &index, &position)? {
                Some(sequence) => {
                    (sequence, Some(position).filter(|it| it.log.is_some() && it.mark.is_none()))
                }
                None if has_database && last.is_none() => {
                    return match self.plan_live(start) {
                        Err(gap)
                            if gap.kind() == ErrorKind::Gap
                                && self.awaits_position(archive, &index, &position)? =>
                        {
                            self.plan_with_archive(archive, start)
                        }
                        Err(error)
                            if error.kind() == ErrorKind::Diverged
                                && index.has_forked_since(&position) =>
                        {
                            Err(archive.absent(&position))
                        }
                        plan => plan,
                    };
                }
                None => return Err(archive.absent(&position)),
            },
        };
        let later =
            self.options.wants_past.then(|| same_state_with_image(archive, &index, first, last));
        let (first, resume) = later.flatten().map_or((first, resume), |later| (later, None));
        let first = index
            .get(first)
            .ok_or_else(|| HistoryError::gap(archive.path(), "it was pruned meanwhile"))?;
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
        if first.is_paged() {
            let (first, position) = match start {
                Start::LatestSnapshot if self.options.wants_recent_commits => (first, None),
                Start::LatestSnapshot if last == Some(first.sequence()) => {
                    (first, self.options.until)
                }
                Start::LatestSnapshot => (first, Some(first.last_position())),
                // Its rows cannot be told before all of its pages are stored.
                Start::Log => {
                    (index.generations.iter().find(|it| index.has_image(it)).unwrap_or(first), None)
                }
                _ => (first, resume),
            };
            return self.plan_paged(archive, (first, position.unwrap_or(first.start())), start);
        }
        let wants_snapshot = matches!(start, Start::Snapshot | Start::LatestSnapshot);
        let snapshot = wants_snapshot
            .then(|| match self.options.wants_past && self.options.tables.is_some() {
                true => archive.lazy_snapshot(first.sequence(), &self.options),
                false => archive.snapshot(first.sequence(), &self.options),
            })
            .transpose()?;
        let mut generation = match self.generation(archive, first.sequence()) {
            // The database was checkpointed without the archive, so its file is the only base that leads to the end.
            Err(error) if error.kind() == ErrorKind::Gap && wants_snapshot && has_database => {
                return self.plan_live(start);
            }
            generation => generation?,
        };
        if let Some(snapshot) = snapshot.as_ref().filter(|_| generation.start.log.is_none()) {
            generation.start.fingerprint = Some(snapshot.fingerprint(Scope::ALL)?);
        }
        let past = match find_image(archive, &index, Some(first.sequence()), false) {
            _ if !self.options.wants_past || wants_snapshot => None,
            Ok(with_image) => Some(Past::Archived {
                archive: archive.clone(),
                generations: with_image..first.sequence(),
            }),
            // The backup has yet to store the pages, and the database still has them.
            Err(_) if !generation.feed.is_archive() && matches!(start, Start::After(_)) => {
                return self.plan_live(start);
            }
            Err(error) => {
                return Err(past::explain_absence(error, archive, &index, first.sequence()));
            }
        };
        Ok(Plan { generation, snapshot, resume, past })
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

    /// Where the first commit is that was seen at `time` or later.
    fn since(
        &self,
        archive: &Archive,
        index: &Index,
        time: std::time::SystemTime,
    ) -> Result<(u64, Option<Position>), HistoryError> {
        // An archive that began with its database has all that ever happened.
        let from_birth = index
            .generations
            .first()
            .filter(|first| first.sequence() == 1 && first.boundary().0 == 0);
        let began = index.stretches.all().first().filter(|first| *first.generations().start() == 1);
        if from_birth.and(began).is_some_and(|first| time <= first.from.into()) {
            return Ok((1, None));
        }
        let just_before = time.checked_sub(Duration::from_nanos(1)).unwrap_or(time);
        let point = archive.point_before_all_after(just_before)?;
        Ok((point.sequence, Some(point.position).filter(|position| position.log.is_some())))
    }

    /// The generation of this number: from the live log if it is that, and else from the archive.
    pub(super) fn generation(
        &self,
        archive: &Archive,
        sequence: u64,
    ) -> Result<Generation, HistoryError> {
        loop {
            let index = archive.index()?;
            let generation = index.get(sequence).ok_or_else(|| broken(archive, sequence))?;
            let is_open =
                index.generations.last().is_some_and(|newest| newest.sequence() == sequence)
                    && generation.manifest.seal.is_none()
                    && index.damage_at_end.is_none();
            if generation.is_paged() {
                return Ok(self
                    .paged_generation(
                        archive,
                        (generation, generation.start()),
                        false,
                        Arc::default(),
                    )?
                    .0);
            }
            if !is_open || !self.source.has_live_log() {
                return self.archived_generation(archive, generation);
            }
            match self.live_generation_of(archive, &index, generation) {
                Ok(Some(live)) => return Ok(live),
                // The engine's process may have sealed it meanwhile.
                _ if !Arc::ptr_eq(&archive.refresh()?, &index) && generation.recorded.is_none() => {
                }
                Ok(None) if generation.has_commits() => {
                    return self.archived_generation(archive, generation);
                }
                Ok(None) if self.awaits_news(archive, &index)? => {}
                Ok(None) => return Err(self.left_behind()),
                Err(error) => return Err(error),
            }
        }
    }

    /// The live log, if it is the archive's open generation.
    fn live_generation_of(
        &self,
        archive: &Archive,
        index: &Index,
        open: &Archived,
    ) -> Result<Option<Generation>, HistoryError> {
        let (database, capture) = self.capture(Need::Nothing)?;
        let expected = open.boundary();
        if capture.base.boundary < expected {
            return Err(HistoryError::diverged(
                self.source.path(),
                "the archive is ahead of this database",
            ));
        }
        let is_at_boundary = capture.base.boundary == expected;
        // Without a salt, only the file's stamp shows that it was not written outside MVCC mode.
        let is_same_log = match open.salt {
            Some(salt) => capture.log.salt == Some(salt),
            None => {
                let earlier_salt =
                    index.split_at(open.sequence()).0.iter().rev().find_map(|earlier| earlier.salt);
                let is_uncut = open.needs_earlier_log()
                    && earlier_salt.is_some()
                    && earlier_salt == capture.log.salt;
                is_at_boundary && (is_uncut || index.file == capture.look.file)
            }
        };
        if !is_same_log {
            return Ok(None);
        }
        let (schema, _) = archive.schema(open.sequence(), &self.options.reader)?;
        let live = self.live_generation(database, &capture, Some(expected), None)?;
        if is_at_boundary && schema == capture.base.schema {
            return Ok(Some(live));
        }
        // A checkpoint or a VACUUM has moved the tables, and the log is not cut yet. It is whole, and the archive has
        // the schema that it and its base start from.
        let later_base = Some(Base { is_in_wal: false, ..capture.base });
        Ok(Some(Generation {
            schema: Some(schema),
            types: self.archived_types(archive, open.sequence()),
            start: open.start(),
            is_in_wal: false,
            later_base,
            ..live
        }))
    }

    fn archived_types(&self, archive: &Archive, sequence: u64) -> crate::BaseTypes {
        crate::BaseTypes::Archived(archive.clone(), sequence, self.options.clone().into())
    }

    fn archived_generation(
        &self,
        archive: &Archive,
        generation: &Archived,
    ) -> Result<Generation, HistoryError> {
        let sequence = generation.sequence();
        let (schema, reader_options) = archive.schema(sequence, &self.options.reader)?;
        let (path, log) = archive.open_log(sequence)?;
        let first_chunk = generation.recorded.as_ref().and_then(|recorded| recorded.frames.first());
        Ok(Generation {
            len: log.size().map_err(HistoryError::io(&path))?,
            input: Input::file(log),
            schema: Some(schema),
            types: self.archived_types(archive, sequence),
            start: generation.start(),
            is_in_wal: generation.needs_earlier_log()
                && first_chunk.is_none_or(|(_, chunk)| chunk.is_beside_wal),
            feed: Feed(Supply::Archive(Place::of(archive, generation))),
            ..Generation::bare(&path, &reader_options)
        })
    }

    /// What follows an archived generation that has been read up to `place`.
    pub(super) fn turn_in_archive(
        &self,
        place: &mut Place,
        wait: Duration,
    ) -> Result<Turn, HistoryError> {
        let (archive, sequence) = (place.archive.clone(), place.sequence);
        let index = archive.index()?;
        if let Some(now) = index.get(sequence).filter(|now| now.end != place.end) {
            // A log of format 1 comes as a whole, and a salt changes the position of a generation's start.
            if place.end.is_none() && !now.is_paged() {
                return Ok(Turn::Same(self.generation(&archive, sequence)?.into()));
            }
            place.end = now.end;
            return Ok(Turn::More);
        }
        if let Some(next) = index.split_at(sequence + 1).1.first() {
            let is_recorded_break = next.recorded.is_some() && next.sequence() == sequence + 1;
            let has_image = |it: &&Archived| {
                !it.is_paged() || index.has_image(it) || it.damage_before.is_some()
            };
            let Some(readable) = index.split_at(sequence + 1).1.iter().find(has_image) else {
                // Its backup is still storing the pages, without which its rows cannot be told.
                return match self.options.follow {
                    true => place.await_more(wait, self.options.poll).map(|_| Turn::Idle),
                    false if self.options.crosses_breaks => Ok(Turn::End),
                    false => Err(lacks_pages(archive.path())),
                };
            };
            return match &next.damage_before {
                Some(damage) => Err(archive.explain(damage)),
                None if next.is_linked
                    && readable.sequence() > next.sequence()
                    && !self.options.crosses_breaks =>
                {
                    Err(broken(&archive, next.sequence()))
                }
                None if next.is_linked && next.is_paged() => {
                    let start = (readable, readable.start());
                    Ok(Turn::Next(
                        self.paged_generation(&archive, start, false, place.hints.clone())?
                            .0
                            .into(),
                    ))
                }
                None if next.is_linked && next.overlaps_earlier() => {
                    Ok(Turn::Same(self.generation(&archive, next.sequence())?.into()))
                }
                None if next.is_linked && next.sequence() == sequence + 1 => {
                    Ok(Turn::Next(self.generation(&archive, next.sequence())?.into()))
                }
                None if is_recorded_break && self.options.crosses_breaks => {
                    let mut generation = self.generation(&archive, readable.sequence())?;
                    let is_fork = next.begin().is_some_and(|begin| begin.fork.is_some());
                    generation.warnings.extend((next.follows_break() && !is_fork).then(|| {
                        Warning::Break {
                            after: index
                                .get(sequence)
                                .map(|before| before.highest)
                                .unwrap_or_default(),
                            resumes_at: next.boundary(),
                        }
                    }));
                    Ok(Turn::Next(generation.into()))
                }
                None if is_recorded_break && !next.follows_break() => Err(HistoryError::gap(
                    archive.path(),
                    format!(
                        "at generation {}, VACUUM or a checkpoint changed the schema's SQL with no commit",
                        sequence + 1
                    ),
                )),
                None if next.begin().is_some_and(|begin| begin.fork.is_some()) => {
                    let cause = format!(
                        "history breaks at generation {}: the database was set back, and timeline {} begins",
                        next.sequence(),
                        next.timeline()
                    );
                    Err(HistoryError::gap(archive.path(), cause))
                }
                None => Err(broken(&archive, sequence + 1)),
            };
        }
        if let Some(damage) = &index.damage_at_end {
            return Err(archive.explain(damage));
        }
        let newest = index.get(sequence).ok_or_else(|| broken(&archive, sequence))?;
        if self.source.has_live_log() {
            return self.join_live_log(&archive, &index, newest);
        }
        if !self.options.follow {
            return if self.options.until.is_some() {
                Err(self.until_is_behind())
            } else {
                Ok(Turn::End)
            };
        }
        // The index grows in place unless someone holds it.
        drop(index);
        Ok(if place.await_more(wait, self.options.poll)? { Turn::More } else { Turn::Idle })
    }

    /// The archive has nothing more, so the live log has to go on from its newest generation.
    fn join_live_log(
        &self,
        archive: &Archive,
        index: &Arc<Index>,
        newest: &Archived,
    ) -> Result<Turn, HistoryError> {
        if let Some(seal) = newest.manifest.seal {
            // A kill came between sealing one generation of format 1 and opening the next.
            let (database, capture) = self.capture(Need::Nothing)?;
            if capture.base.boundary.0 == seal.boundary {
                return Ok(Turn::Next(
                    self.live_generation(database, &capture, Some(capture.base.boundary), None)?
                        .into(),
                ));
            }
        } else if let Some(live) = self.live_generation_of(archive, index, newest)? {
            return Ok(Turn::Same(live.into()));
        }
        if self.awaits_news(archive, index)? { Ok(Turn::More) } else { Err(self.left_behind()) }
    }

    /// Whether the archive has more than `index` now, or within the time that a running backup would take.
    fn awaits_news(&self, archive: &Archive, index: &Arc<Index>) -> Result<bool, HistoryError> {
        let started = Instant::now();
        while Arc::ptr_eq(&archive.refresh()?, index) {
            if index.last_segment == 0 || started.elapsed() > BACKUP_LAG || self.options.stopped() {
                return Ok(false);
            }
            std::thread::sleep(BACKUP_POLL);
        }
        Ok(true)
    }

    /// Whether `position` may be in what a running backup has yet to store, and that has stored more in time.
    fn awaits_position(
        &self,
        archive: &Archive,
        index: &Arc<Index>,
        position: &Position,
    ) -> Result<bool, HistoryError> {
        Ok(index.generations.last().is_some_and(|newest| newest.highest <= position.highest)
            && self.awaits_news(archive, index)?)
    }

    fn left_behind(&self) -> HistoryError {
        HistoryError::gap(self.source.path(), "the database was checkpointed without its archive")
    }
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

/// A generation with a page image from which history is unbroken up to `last`, or up to the end: the oldest such, or
/// the newest.
fn find_image(
    archive: &Archive,
    index: &Index,
    last: Option<u64>,
    oldest: bool,
) -> Result<u64, HistoryError> {
    let last = last.map_or_else(|| newest(archive, index).map(Archived::sequence), Ok)?;
    let mut found = None;
    for generation in index.split_at(last + 1).0.iter().rev() {
        found = index.has_image(generation).then(|| generation.sequence()).or(found);
        match &generation.damage_before {
            _ if found.is_some() && !oldest => break,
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
    find_image(archive, index, Some(first), false).err()?;
    let pairs = index.split_at(first).1.windows(2);
    let unchanged = pairs.take_while(|pair| !pair[0].has_commits() && pair[1].is_linked);
    let found = unchanged.map(|pair| &pair[1]).find(|later| index.has_image(later))?.sequence();
    last.is_none_or(|last| found <= last).then_some(found)
}

fn broken(archive: &Archive, sequence: u64) -> HistoryError {
    let cause = format!(
        "history breaks at generation {sequence}: it was pruned, or a checkpoint came while nothing was archiving"
    );
    HistoryError::gap(archive.path(), cause)
}
