use std::path::Path;
use std::time::{Duration, SystemTime};

use mvcc_log_format::CommitTs;
use mvcc_log_history::archive::{
    Archive, Archived, Index, Numbers, Part, Time, is_missing, start_in, start_name,
};
use mvcc_log_history::{DatabaseImage, ErrorKind, HistoryError, HistoryOptions, Position};
use mvcc_log_reader::{Key, ReaderOptions};

use crate::ArchiveError;
use crate::merge::merge;

/// What [`prune`] must keep. Whatever is asked, it keeps the newest base and all that follows.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// Keep at least this many of the newest generations.
    pub keep: u64,
    /// Keep what it takes to restore to this position, and to resume from it.
    pub before: Option<Position>,
    /// Keep what it takes to restore to any time within this long.
    pub older_than: Option<Duration>,
    /// Report what would go, and remove nothing.
    pub dry_run: bool,
    /// The key of an encrypted database. It is needed only if no backup has checked the base that is kept.
    pub reader: ReaderOptions,
    /// The key of a sealed archive.
    pub archive_key: Option<Key>,
}

impl PruneOptions {
    /// Drops everything before the newest base.
    pub fn new() -> Self {
        Self::default()
    }
}

/// What [`prune`] removed, or would remove.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PruneReport {
    /// The generations removed.
    pub generations: u64,
    /// The size of the files removed.
    pub bytes: u64,
    /// The generations left.
    pub kept: u64,
    /// The replay boundary that the oldest of those starts from.
    pub starts_from: CommitTs,
}

/// Removes the generations before a base. It is safe beside a running writer and at any kill.
pub fn prune(path: &Path, options: &PruneOptions) -> Result<PruneReport, ArchiveError> {
    prune_archive(&Archive::open(path, options.archive_key.as_ref())?, options, Time::now())
}

pub(crate) fn prune_archive(
    archive: &Archive,
    options: &PruneOptions,
    now: Time,
) -> Result<PruneReport, ArchiveError> {
    let reading = HistoryOptions { reader: options.reader.clone(), ..Default::default() };
    let index = archive.refresh()?;
    let (first, complete) = first_kept(archive, &index, options, &reading, now)?;
    let (removed, kept) = index.split_at(first.sequence());
    let complete = complete.filter(|_| !removed.is_empty() || first.damage_before.is_some());
    if let Some(complete) = complete {
        require_restorable(archive, &index, (first, complete), &reading)?;
    }
    let start = (first.begin().and_then(|begin| begin.opens_base).filter(|_| complete.is_some()))
        .or(index.pruned_to);
    // A kill can leave a segment beside its pruned form.
    let first_segment = index.segments.first().map(|first| first.numbers());
    let has_pruned_form = |old: Numbers| {
        first_segment.is_some_and(|new| old.first < new.first && old.last == new.last)
    };
    let is_pruned = |name: &str| {
        let mut sequences = Part::ALL.iter().filter_map(|part| part.sequence_in(name));
        let numbers = Numbers::parse(name);
        let last = numbers.map(|numbers| numbers.last).or(start_in(name));
        sequences.any(|sequence| start.is_some() || sequence < first.sequence())
            || numbers.is_some_and(has_pruned_form)
            || last.is_some_and(|last| Some(last) < start)
    };
    let mut pruned: Vec<_> =
        index.objects.iter().filter(|object| is_pruned(&object.name)).collect();
    // What a kill leaves of format 1 is a shorter archive and some stray files, if the oldest manifests go first.
    pruned.sort_by_key(|object| Part::Manifest.sequence_in(&object.name).is_none());
    let straddles = |numbers: Numbers| Some(numbers.first) < start && Some(numbers.last) >= start;
    let in_straddling = |generation: &Archived| generation.stored_len_in(straddles);
    let bytes =
        pruned.iter().map(|object| object.len).chain(removed.iter().map(in_straddling)).sum();
    if !options.dry_run {
        let names: Vec<_> = pruned.iter().map(|object| object.name.clone()).collect();
        remove(archive, start, &names)?;
    }
    Ok(PruneReport {
        generations: removed.len() as u64,
        bytes,
        kept: kept.len() as u64,
        starts_from: first.boundary(),
    })
}

/// Older history is the only way around damage, so it stays unless a state from the base that `first` opens is sound.
fn require_restorable(
    archive: &Archive,
    index: &Index,
    (first, complete): (&Archived, &Archived),
    reading: &HistoryOptions,
) -> Result<(), HistoryError> {
    let checked = index.split_at(complete.sequence()).1.iter().find(|generation| {
        generation.image().is_some_and(|(it, _)| it.is_checked && it.base == first.sequence())
            && index.has_image(generation)
    });
    archive.check_objects(first.sequence(), checked.unwrap_or(complete).sequence())?;
    if checked.is_some() {
        return Ok(());
    }
    let is_of_format_3 = complete.begin().is_some_and(|begin| begin.lineage.is_some());
    let snapshot = archive
        .schema(complete.sequence(), &reading.reader)
        .and_then(|_| archive.snapshot(complete.sequence(), reading));
    // Earlier formats have no record of a check, and were always pruned with no key.
    let may_lack_key = reading.reader.key.is_none() && !is_of_format_3;
    match DatabaseImage::check_if_readable(snapshot.map(|snapshot| snapshot.image)) {
        Err(error) if error.kind() == ErrorKind::Key && may_lack_key => Ok(()),
        outcome => outcome,
    }
}

pub(crate) fn remove(
    archive: &Archive,
    start: Option<u64>,
    names: &[String],
) -> Result<(), ArchiveError> {
    let (store, failed) = (archive.store(), ArchiveError::io(archive.path()));
    if let Some(start) = start
        && archive.index().is_ok_and(|index| index.pruned_to != Some(start))
    {
        store.create_if_free(&start_name(start), &Vec::new()).map_err(&failed)?;
    }
    let (manifests, others) =
        names.split_at(names.partition_point(|name| Part::Manifest.sequence_in(name).is_some()));
    for names in [manifests, others].into_iter().filter(|names| !names.is_empty()) {
        store.delete(names).map_err(&failed)?;
    }
    // A merged segment may have records from both sides of the start.
    let index = archive.refresh()?;
    let straddling = index.segments.first().filter(|it| Some(it.numbers().first) < index.pruned_to);
    let Some(straddling) = straddling else { return Ok(()) };
    match merge(archive, &index, std::slice::from_ref(straddling)) {
        Ok(_) => store.delete(std::slice::from_ref(&straddling.object.name)).map_err(failed),
        // The writer has just merged it, and the next prune finds that.
        Err(ArchiveError::Source(error)) if is_missing(&error) => Ok(()),
        Err(error) => Err(error),
    }
}

/// For each generation, a time that it cannot have begun before. A clock that was behind does not make it older than
/// what it follows, and one that was ahead counts for its own generations alone.
fn ages(index: &Index, now: Time) -> Vec<Option<Time>> {
    // Format 1 has no times, but it is older than all segments.
    let earliest = index.generations.iter().find_map(|generation| Some(generation.begin()?.time));
    let mut reached = Time(0);
    let began = |generation: &Archived| {
        let Some(recorded) = &generation.recorded else { return earliest };
        let began = recorded.begin.time.max(reached);
        let past = [began, recorded.confirmed_at].into_iter().filter(|&time| time <= now);
        reached = past.fold(reached, Time::max);
        Some(began)
    };
    index.generations.iter().map(began).collect()
}

/// The generation that opens the newest base which the options allow, and the one in which that base is complete; or
/// else the oldest of all.
fn first_kept<'a>(
    archive: &Archive,
    index: &'a Index,
    options: &PruneOptions,
    reading: &HistoryOptions,
    now: Time,
) -> Result<(&'a Archived, Option<&'a Archived>), ArchiveError> {
    let limit = match &options.before {
        Some(position) => (archive.find(position, reading)?)
            .or(index.holders(position).last().map(Archived::sequence))
            .ok_or_else(|| archive.lacks(position))?,
        None => u64::MAX,
    };
    let horizon = options.older_than.map(|age| {
        Time::before(SystemTime::from(now).checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH))
    });
    if let Some(damage) = &index.damage_at_end {
        return Err(archive.explain(damage).into());
    }
    let newest_first = index.generations.iter().zip(ages(index, now)).rev();
    for (count, (complete, began)) in (1..).zip(newest_first) {
        let is_allowed = count >= options.keep
            && complete.sequence() <= limit
            && horizon.is_none_or(|horizon| began.is_some_and(|began| began <= horizon));
        let base = complete.image().map_or(complete.sequence(), |(image, _)| image.base);
        let from_base = index.split_at(base).1;
        let stands_alone = from_base
            .iter()
            .find(|generation| generation.end.is_some() || !generation.needs_earlier_log())
            .is_some_and(|first| !first.needs_earlier_log());
        let completes_base = complete.manifest.base_checksum.is_some() && index.has_image(complete);
        if is_allowed && completes_base && stands_alone {
            return Ok((&from_base[0], Some(complete)));
        }
    }
    let oldest = index.generations.first().ok_or_else(|| {
        ArchiveError::refused(archive.path(), "it was emptied meanwhile", "check the path")
    })?;
    Ok((oldest, None))
}
