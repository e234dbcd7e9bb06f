//! Goes from one archived generation to the next, and on into the live log if the source has one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_reader::Input;

use super::place::Place;
use super::{Feed, Generation, History, Supply, Turn, Warning};
use crate::archive::{Archive, Archived, Index, lacks_pages};
use crate::capture::Need;
use crate::{Base, BaseTypes, HistoryError};

/// How long a running backup may take to show what the live database has already cut.
const BACKUP_LAG: Duration = Duration::from_secs(3);
const BACKUP_POLL: Duration = Duration::from_millis(50);

impl History {
    /// The generation of this number: from the live log if it is that, and else from the archive.
    pub(super) fn generation(
        &self,
        archive: &Archive,
        sequence: u64,
    ) -> Result<Generation, HistoryError> {
        loop {
            let index = archive.index()?;
            let generation = index.get(sequence).ok_or_else(|| broken(archive, sequence))?;
            if generation.is_paged() {
                return self.paged_generation(archive, generation, Arc::default());
            }
            let is_open = index.after(sequence).is_empty()
                && generation.manifest.seal.is_none()
                && index.damage_at_end.is_none();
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
            let cause = "the archive is ahead of this database";
            return Err(HistoryError::diverged(self.source.path(), cause));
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

    fn archived_types(&self, archive: &Archive, sequence: u64) -> BaseTypes {
        BaseTypes::Archived(archive.clone(), sequence, self.options.clone().into())
    }

    fn archived_generation(
        &self,
        archive: &Archive,
        generation: &Archived,
    ) -> Result<Generation, HistoryError> {
        let sequence = generation.sequence();
        let (schema, reader_options) = archive.schema(sequence, &self.options.reader)?;
        let (path, log) = archive.open_log(sequence)?;
        let first_chunk = generation.frames().first();
        Ok(Generation {
            len: log.size().map_err(HistoryError::io(&path))?,
            input: Input::file(log),
            schema: Some(schema),
            types: self.archived_types(archive, sequence),
            start: generation.start(),
            is_in_wal: generation.needs_earlier_log()
                && first_chunk.is_none_or(|(_, chunk)| chunk.is_beside_wal),
            feed: Feed(Supply::Archive(Place::of(archive, generation, Arc::default()))),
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
        if let Some(next) = index.after(sequence).first() {
            let is_readable = |it: &&Archived| {
                !it.is_paged() || index.has_image(it) || it.damage_before.is_some()
            };
            return match index.after(sequence).iter().find(is_readable) {
                Some(readable) => self.turn_to(place, &index, next, readable),
                // Its backup is still storing the pages, without which its rows cannot be told.
                None if self.options.follow => {
                    place.await_more(wait, self.options.poll).map(|_| Turn::Idle)
                }
                None if self.options.crosses_breaks => Ok(Turn::End),
                None => Err(lacks_pages(archive.path())),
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
            return self.turn_at_end();
        }
        // The index grows in place unless someone holds it.
        drop(index);
        Ok(if place.await_more(wait, self.options.poll)? { Turn::More } else { Turn::Idle })
    }

    /// Goes on from `place` to the `next` generation. From that one on, `readable` is the first whose rows can be told.
    fn turn_to(
        &self,
        place: &Place,
        index: &Index,
        next: &Archived,
        readable: &Archived,
    ) -> Result<Turn, HistoryError> {
        let (archive, expected) = (&place.archive, place.sequence + 1);
        if let Some(damage) = &next.damage_before {
            return Err(archive.explain(damage));
        }
        if next.is_linked {
            if readable.sequence() > next.sequence() && !self.options.crosses_breaks {
                return Err(broken(archive, next.sequence()));
            } else if next.is_paged() {
                let generation = self.paged_generation(archive, readable, place.hints.clone())?;
                return Ok(Turn::Next(generation.into()));
            } else if next.overlaps_earlier() {
                return Ok(Turn::Same(self.generation(archive, next.sequence())?.into()));
            } else if next.sequence() == expected {
                return Ok(Turn::Next(self.generation(archive, expected)?.into()));
            }
        }
        let is_recorded_break = next.recorded.is_some() && next.sequence() == expected;
        let is_fork = next.begin().is_some_and(|begin| begin.fork.is_some());
        if is_recorded_break && self.options.crosses_breaks {
            let mut generation = self.generation(archive, readable.sequence())?;
            if next.follows_break() && !is_fork {
                let after = index.get(place.sequence).map(|it| it.highest).unwrap_or_default();
                generation.warnings.push(Warning::Break { after, resumes_at: next.boundary() });
            }
            Ok(Turn::Next(generation.into()))
        } else if is_recorded_break && !next.follows_break() {
            Err(archive.gap(format!(
                "at generation {expected}, VACUUM or a checkpoint changed the schema's SQL with no commit"
            )))
        } else if is_fork {
            let (sequence, timeline) = (next.sequence(), next.timeline());
            Err(archive.gap(format!(
                "history breaks at generation {sequence}: the database was set back, and timeline {timeline} begins"
            )))
        } else {
            Err(broken(archive, expected))
        }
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
                let covered = Some(capture.base.boundary);
                let live = self.live_generation(database, &capture, covered, None)?;
                return Ok(Turn::Next(live.into()));
            }
        } else if let Some(live) = self.live_generation_of(archive, index, newest)? {
            return Ok(Turn::Same(live.into()));
        }
        if self.awaits_news(archive, index)? { Ok(Turn::More) } else { Err(self.left_behind()) }
    }

    /// Whether the archive has more than `index` now, or within the time that a running backup would take.
    pub(super) fn awaits_news(
        &self,
        archive: &Archive,
        index: &Arc<Index>,
    ) -> Result<bool, HistoryError> {
        let started = Instant::now();
        while Arc::ptr_eq(&archive.refresh()?, index) {
            if index.last_segment == 0 || started.elapsed() > BACKUP_LAG || self.options.stopped() {
                return Ok(false);
            }
            std::thread::sleep(BACKUP_POLL);
        }
        Ok(true)
    }

    fn left_behind(&self) -> HistoryError {
        self.gap("the database was checkpointed without its archive")
    }
}

fn broken(archive: &Archive, sequence: u64) -> HistoryError {
    let cause = format!(
        "history breaks at generation {sequence}: it was pruned, or a checkpoint came while nothing was archiving"
    );
    archive.gap(cause)
}
