//! Brings a second copy of an archive up to date.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use mvcc_log_history::archive::{
    Archive, Catalog, Index, Numbers, Sealed, Segment, damaged, is_missing, place_guard, start_in,
};
use mvcc_log_history::{ErrorKind, HistoryError, Progress};
use mvcc_log_reader::Key;
use mvcc_log_store::{Location, create_folder};

use crate::ArchiveError;
use crate::prune::remove;
use crate::recorder::store_once;

/// How often a pass starts again because the source has merged or pruned what it was about to read.
const RESTARTS: u32 = 8;

/// Copies an archive's objects after checking them. What the source has lost or damaged stays in the copy, and the copy
/// gets nothing that it would have to reach across a hole. The source's merges and prunes are taken over.
pub struct Copier {
    from: Archive,
    to: Archive,
    catalog: Catalog,
    /// Whether the copy had all that the source had when that was last looked at.
    is_in_sync: bool,
    progress: Arc<Progress>,
}

/// What one pass of a [`Copier`] did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyReport {
    /// The objects that it copied.
    pub objects: u64,
    /// Their size.
    pub bytes: u64,
}

impl Copier {
    /// Each archive comes with its key, if it is sealed or is to be.
    pub fn open(
        (from, from_key): (&Path, Option<&Key>),
        (to, to_key): (&Path, Option<&Key>),
    ) -> Result<Self, ArchiveError> {
        let (source, target) = (Location::parse(from)?, Location::parse(to)?);
        let from = Archive::open(from, from_key)?;
        if let Location::Folder(folder) = &target {
            create_folder(folder).map_err(ArchiveError::io(folder))?;
        }
        let is_same_folder = to
            .canonicalize()
            .is_ok_and(|to| from.path().canonicalize().is_ok_and(|from| from == to));
        if source == target || is_same_folder {
            let reason = "this is the source itself";
            return Err(ArchiveError::refused(to, reason, "choose another place"));
        }
        let store = target.open(source.mode_of_segments())?;
        let to = Archive::in_store(Sealed::over(store, to_key));
        let catalog = Catalog::default();
        Ok(Self { from, to, catalog, is_in_sync: false, progress: Arc::default() })
    }

    /// Counts the source's objects as a pass goes through them.
    pub fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }

    /// Copies what is new. If the source has damage, that is the error, after all that could be copied.
    pub fn turn(&mut self, now: Instant) -> Result<CopyReport, ArchiveError> {
        let mut report = CopyReport::default();
        if std::mem::take(&mut self.is_in_sync) {
            let mut has_more = false;
            while self.from.look_for_more(now)? {
                has_more = true;
            }
            if !has_more {
                self.is_in_sync = true;
                return Ok(report);
            }
        } else {
            self.from.refresh().and_then(|_| self.to.refresh())?;
        }
        for _ in 0..RESTARTS {
            let before = self.from.index()?;
            match self.copy(&before, &mut report) {
                Err(ArchiveError::Source(error))
                    if is_missing(&error) && self.from.refresh()?.objects != before.objects =>
                {
                    self.to.refresh()?;
                }
                outcome => {
                    self.is_in_sync = outcome.is_ok();
                    return outcome.map(|()| report);
                }
            }
        }
        let cause = "it changes too quickly";
        Err(HistoryError::new(ErrorKind::Busy, self.from.path(), cause, "try again").into())
    }

    /// Has the copy open quickly, as a backup does at its end.
    pub fn finish(mut self) -> Result<(), ArchiveError> {
        Ok(self.catalog.renew(&self.to, true)?)
    }

    fn copy(&mut self, source: &Index, report: &mut CopyReport) -> Result<(), ArchiveError> {
        let copy = self.to.index()?;
        self.require_same_history(source, &copy)?;
        let start = source.pruned_to.max(copy.pruned_to);
        let sound: HashSet<_> = copy.segments.iter().map(|segment| &segment.object).collect();
        let spans = Vec::from_iter(copy.segments.iter().map(|segment| segment.numbers()));
        let (mut reached, mut damage, mut only_appends) =
            (start.map_or(0, |start| start - 1), None, true);
        self.progress.restart(source.segments.len() as u64);
        let segments = source.segments.iter().inspect(|_| self.progress.add_one());
        for segment in segments.filter(|it| Some(it.numbers().last) >= start) {
            reached = reach(&spans, reached);
            if segment.numbers().first > reached + 1 {
                break;
            }
            if !sound.contains(&segment.object) {
                match self.store(segment, &copy) {
                    Err(ArchiveError::Source(error))
                        if error.kind() == ErrorKind::Corrupt && !is_missing(&error) =>
                    {
                        damage.get_or_insert(error);
                        continue;
                    }
                    stored => stored?,
                }
                only_appends &= segment.numbers().first > copy.last_segment;
                report.objects += 1;
                report.bytes += segment.object.len;
            }
            reached = reached.max(segment.numbers().last);
        }
        let damage =
            damage.or_else(|| source.damage().next().map(|damage| self.from.explain(damage)));
        if let Some(damage) = damage {
            let remedy = match reach(&spans, reached) >= source.last_segment {
                true => {
                    "the copy is sound and up to date, and can give the source that object back"
                }
                false => {
                    "the copy ends before it, and goes on once the source is mended, or pruned past it"
                }
            };
            return Err(damage.with_remedy(remedy).into());
        }
        if only_appends && start == copy.pruned_to {
            self.to.set_written(reached);
        } else {
            self.drop_replaced(source, start)?;
        }
        drop(copy);
        self.to.latest()?;
        Ok(self.catalog.renew(&self.to, false)?)
    }

    fn store(&self, segment: &Segment, copy: &Index) -> Result<(), ArchiveError> {
        let (bytes, name, store) =
            (self.from.fetch_checked(segment)?, &segment.object.name, &**self.to.store());
        let failed = ArchiveError::io(self.to.path());
        if copy.is_empty() && segment.numbers().first <= self.from.index()?.pruned_to.unwrap_or(1) {
            place_guard(store, segment.contents.label.archive).map_err(&failed)?;
        }
        match copy.objects.iter().any(|object| object.name == *name) {
            // The copy's object is damaged. Deleting nothing syncs the folder, which makes its replacement durable.
            true => store.replace(name, &bytes).and_then(|()| store.delete(&[])).map_err(failed),
            false => store_once(store, name, &bytes),
        }
    }

    /// Removes what the source has merged or pruned. The copy has to have all of the source's objects by now.
    fn drop_replaced(&self, source: &Index, start: Option<u64>) -> Result<(), ArchiveError> {
        let wanted: HashSet<_> =
            source.segments.iter().map(|segment| &segment.object.name).collect();
        let is_replaced = |name: &&String| match Numbers::parse(name) {
            Some(numbers) => !wanted.contains(name) || Some(numbers.last) < start,
            None => start_in(name).is_some_and(|mark| Some(mark) < start),
        };
        let copy = self.to.refresh()?;
        let names = copy.objects.iter().map(|object| &object.name).filter(is_replaced).cloned();
        remove(&self.to, start, &Vec::from_iter(names))
    }

    /// Refuses a copy that has anything which the source has not pruned and does not have.
    fn require_same_history(&self, source: &Index, copy: &Index) -> Result<(), HistoryError> {
        let refuse = |cause: &str| {
            let remedy = "keep it, and copy to another place";
            Err(HistoryError::new(ErrorKind::Diverged, self.to.path(), cause, remedy))
        };
        if source.generations.iter().any(|it| it.recorded.is_none()) {
            let remedy = "back the database up once more, prune the archive, and copy it then";
            let cause = "it begins in format 1";
            return Err(HistoryError::unsupported(self.from.path(), cause, remedy));
        }
        if !copy.is_empty() && copy.id().zip(source.id()).is_none_or(|(own, other)| own != other) {
            return match source.damage().next().filter(|_| source.id().is_none()) {
                Some(damage) => Err(self.from.explain(damage)),
                None => refuse("it holds another archive"),
            };
        }
        if copy.last_segment > source.last_segment {
            let lost = self.from.path().join(Numbers::single(source.last_segment + 1).name());
            let cause =
                "it is missing, and the copy has it; unless a backup has written to the copy";
            return Err(damaged(&lost, cause));
        }
        let (Some(label), Some(newest)) = (copy.last_label(), copy.generations.last()) else {
            return Ok(());
        };
        let same_place = source.segments.iter().find(|it| it.numbers().last == label.numbers.last);
        let has_newest = source.get(newest.sequence()).map_or(
            source.generations.first().is_some_and(|first| first.sequence() > newest.sequence()),
            |own| {
                own.start().boundary() == newest.start().boundary()
                    && own.highest >= newest.highest
                    && own.begin().map(|it| it.time) == newest.begin().map(|it| it.time)
            },
        );
        let is_other_writers =
            same_place.is_some_and(|it| it.contents.label.writer != label.writer);
        match is_other_writers || (!has_newest && source.damage().next().is_none()) {
            true => refuse(
                "its newest commits are not the source's: a backup has written to it, or the source has lost them",
            ),
            false => Ok(()),
        }
    }
}

/// How far the segments with these numbers lead on from `reached`, with no hole.
fn reach(spans: &[Numbers], reached: u64) -> u64 {
    let later = &spans[spans.partition_point(|span| span.last <= reached)..];
    let mut end = reached;
    for span in later {
        if span.first > end + 1 {
            break;
        }
        end = span.last;
    }
    end
}

/// Has just `new_keys` open a sealed archive from now on. Its data stays as it is, and a backup that runs goes on.
pub fn rekey(archive: &Path, key: &Key, new_keys: &[Key]) -> Result<(), ArchiveError> {
    if new_keys.is_empty() {
        return Err(ArchiveError::refused(archive, "with no key nobody could open it", "give one"));
    }
    Archive::open(archive, Some(key))?;
    let location = Location::parse(archive)?;
    Ok(Sealed::rekey(location.open(location.mode_of_segments())?, key, new_keys)?)
}
