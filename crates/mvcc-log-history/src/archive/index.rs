//! What an archive holds, worked out from its manifests and from the contents of its segments.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use mvcc_log_format::{CommitTs, LogHeader, Position as LogPosition, Salt};
use mvcc_log_store::Listed;

use super::record::{Begin, Head, Image, Lineage, LogStart, Record, Time};
use super::segment::{Contents, Label, Numbers};
use super::stretches::Stretches;
use super::{Archived, Manifest, Recorded, Seal};
use crate::{FileStamp, Position};

/// An object that is missing or cannot be understood.
#[derive(Debug, Clone)]
pub struct Damage {
    /// Its name.
    pub name: String,
    /// What is wrong with it.
    pub cause: String,
}

/// A segment whose contents were read.
#[derive(Debug)]
pub struct Segment {
    /// Its name and size.
    pub object: Listed,
    /// What it holds.
    pub contents: Contents,
    /// What the catalog tells of chunks whose pages are not consecutive, by their offset: how far each page's number is
    /// from the one before.
    pub(super) page_steps: BTreeMap<u64, Vec<i64>>,
}

impl Segment {
    /// The numbers in its name.
    pub fn numbers(&self) -> Numbers {
        self.contents.label.numbers
    }
}

/// A record or a blob, with the segment that holds it.
pub type In<T> = (Arc<Segment>, T);

/// An archive as one listing showed it, and the segments that were found since.
#[derive(Debug, Clone, Default)]
pub struct Index {
    /// In ascending order.
    pub generations: Vec<Archived>,
    /// What keeps later generations, or the rest of the newest one, from being read.
    pub damage_at_end: Option<Damage>,
    /// The readable segments that no merged one has replaced, in order.
    pub segments: Vec<Arc<Segment>>,
    /// Every object.
    pub objects: Vec<Listed>,
    /// The segment that it starts from if it was pruned. Nothing of format 1 is left then.
    pub pruned_to: Option<u64>,
    /// The number of the last segment; 0 if there is none.
    pub last_segment: u64,
    /// The highest number of any generation that was met.
    pub last_sequence: u64,
    /// The database file as a backup last saw it.
    pub file: Option<FileStamp>,
    /// The generation that opens the latest complete base.
    latest_base: Option<u64>,
    /// The lineage of the last generation that was met.
    pub lineage: Option<Lineage>,
    /// The times for which it knows the database's state.
    pub stretches: Stretches,
    /// The records of a [repeat](Begin::repeats) whose frames are not all there yet.
    repeat: Vec<In<Record>>,
}

/// The name of the empty object which says that all before this segment is pruned. It is stored before anything is
/// removed, so a prune that is killed leaves a sound archive, and a segment that is lost cannot pass for pruned.
pub fn start_name(segment: u64) -> String {
    format!("{segment:012}.start")
}

/// The segment that an object of this name marks as the start.
pub fn start_in(name: &str) -> Option<u64> {
    name.strip_suffix(".start")?
        .parse()
        .ok()
        .filter(|&segment| segment > 0 && start_name(segment) == name)
}

/// The segment that the archive with these objects was pruned to, if it was.
pub(super) fn pruned_to(objects: &[Listed]) -> Option<u64> {
    objects.iter().filter_map(|object| start_in(&object.name)).max()
}

/// The segments among `objects` that are not pruned and that no merged one has replaced, in order.
pub(super) fn current_segments(objects: &[Listed]) -> Vec<(Numbers, &Listed)> {
    let start = pruned_to(objects).unwrap_or(1);
    let all = objects.iter().filter_map(|object| Some((Numbers::parse(&object.name)?, object)));
    let mut all: Vec<_> = all.filter(|(numbers, _)| numbers.last >= start).collect();
    all.sort_unstable_by_key(|(numbers, _)| {
        (Reverse(numbers.last), numbers.first.max(start), Reverse(numbers.first))
    });
    let mut reached = u64::MAX;
    all.retain(|(numbers, _)| {
        let is_current = numbers.last < reached;
        reached = if is_current { numbers.first } else { reached };
        is_current
    });
    all.reverse();
    all
}

impl Index {
    /// The generation of this number.
    pub fn get(&self, sequence: u64) -> Option<&Archived> {
        self.generations
            .get(self.generations.binary_search_by_key(&sequence, Archived::sequence).ok()?)
    }

    /// The generations before and from this number.
    pub fn split_at(&self, sequence: u64) -> (&[Archived], &[Archived]) {
        self.generations.split_at(
            self.generations.partition_point(|generation| generation.sequence() < sequence),
        )
    }

    /// The generations from `first` to `last`, both included.
    pub(super) fn between(&self, first: u64, last: u64) -> &[Archived] {
        let later = self.split_at(first).1;
        &later[..later.partition_point(|generation| generation.sequence() <= last)]
    }

    /// The generations after this number.
    pub(crate) fn after(&self, sequence: u64) -> &[Archived] {
        self.split_at(sequence + 1).1
    }

    /// Every piece of damage, the oldest first.
    pub fn damage(&self) -> impl Iterator<Item = &Damage> {
        self.generations
            .iter()
            .filter_map(|generation| generation.damage_before.as_ref())
            .chain(&self.damage_at_end)
    }

    /// Whether a generation's page image can be had.
    pub fn has_image(&self, generation: &Archived) -> bool {
        match generation.recorded {
            None => generation.manifest.base_checksum.is_some(),
            Some(_) => self.image_of(generation).is_some(),
        }
    }

    /// A generation's [`Recorded::image`], if its base is there and no damage lies between the two.
    pub(crate) fn image_of(&self, generation: &Archived) -> Option<(Image, usize)> {
        generation.image().filter(|(image, _)| {
            (generation.sound_from..=generation.sequence()).contains(&image.base)
                && self.get(image.base).is_some()
        })
    }

    /// The label of the last segment, if that can be read.
    pub fn last_label(&self) -> Option<&Label> {
        let last = self.segments.last().map(|last| &last.contents.label);
        last.filter(|last| last.numbers.last == self.last_segment)
    }

    /// Where the writer stood last, as far as the segments that can be read tell.
    pub fn head(&self) -> Option<Head> {
        self.segments.iter().rev().find_map(|segment| segment.contents.label.head)
    }

    /// The random number that its segments share.
    pub fn id(&self) -> Option<u64> {
        Some(self.segments.first()?.contents.label.archive)
    }

    /// The last time at which its newest generation is known to have had every commit.
    pub fn confirmed_at(&self) -> Option<Time> {
        Some(self.generations.last()?.recorded.as_ref()?.confirmed_at)
    }

    /// Whether `position` may be on a timeline that was left, or before the fork of one.
    pub fn has_forked_since(&self, position: &Position) -> bool {
        self.lineage.is_some_and(|it| it.abandoned > 0 && position.highest.0 <= it.abandoned)
    }

    /// The latest generations, with no damage known among them. A writer goes on from these alone.
    pub fn sound_run(&self) -> &[Archived] {
        let starts_anew = |generation: &Archived| {
            generation.damage_before.is_some() || generation.begin().is_some_and(|it| it.is_fresh)
        };
        if self.damage_at_end.is_some() {
            return &[];
        }
        &self.generations[self.generations.iter().rposition(starts_anew).unwrap_or(0)..]
    }

    /// The generation that opens the base which the newest state builds on, or will once its pages are stored.
    fn newest_base(&self) -> Option<u64> {
        let run = self.sound_run();
        let image = run.iter().rev().find_map(Archived::image);
        image.map(|(image, _)| image.base).or(run.first().map(Archived::sequence))
    }

    /// The damage that keeps the newest state from being restored, as far as a listing shows.
    pub fn damage_to_newest(&self) -> Option<&Damage> {
        let run = self.sound_run();
        let Some((first, newest)) = run.first().zip(run.last()) else {
            return self.damage_at_end.as_ref();
        };
        let lacks_log = newest.end.is_some() && run.iter().all(Archived::needs_earlier_log);
        let lacks_pages = self.newest_base() < Some(first.sequence());
        first.damage_before.as_ref().filter(|_| lacks_log || lacks_pages)
    }

    /// The segments that a restore of the newest state reads, and all between them.
    pub fn needed_segments(&self) -> &[Arc<Segment>] {
        let Some(newest) = self.sound_run().last() else { return &[] };
        let base = self.newest_base().and_then(|base| self.get(base)?.begin()?.opens_base);
        // A log that was not cut may go on, and its next commit then needs all of it.
        let has_own_log = |it: &&Archived| it.end.is_some() || !it.needs_earlier_log();
        let logged = self.sound_run().iter().rfind(has_own_log).unwrap_or(newest);
        let log = self.chunks_of(logged).map(|(segment, _)| segment.numbers().last);
        let first = log.chain(base).min().unwrap_or(u64::MAX);
        &self.segments[self.segments.partition_point(|segment| segment.numbers().last < first)..]
    }

    pub(super) fn add_segment(&mut self, numbers: Numbers, segment: Result<Arc<Segment>, Damage>) {
        let expected = std::mem::replace(&mut self.last_segment, numbers.last) + 1;
        if numbers.first > expected {
            self.note_missing(Numbers { first: expected, last: numbers.first - 1 });
        }
        let segment = match segment {
            Ok(segment) => segment,
            Err(damage) => return self.note(damage),
        };
        let label = &segment.contents.label;
        let fail = |cause: &str| Damage { name: numbers.name(), cause: cause.into() };
        if self.id().is_some_and(|id| id != label.archive) {
            return self.note(fail("it belongs to another archive"));
        }
        let earlier = self.segments.last().filter(|it| it.numbers().last + 1 == numbers.first);
        if earlier.is_some_and(|earlier| !label.continues(&earlier.contents.label)) {
            self.note(fail("it does not follow the segment before it, which another backup wrote"));
        }
        for record in self.kept_records(&segment) {
            if self.add_unless_partial(&segment, record).is_none() {
                self.note(fail("its records do not follow from those before"));
            }
        }
        self.segments.push(segment);
    }

    /// A segment's records, without any that are pruned.
    pub fn kept_records<'a>(
        &self,
        segment: &'a Segment,
    ) -> impl Iterator<Item = &'a Record> + use<'a> {
        let start = self.pruned_to.filter(|&start| segment.numbers().first < start);
        let is_pruned = move |record: &&Record| match record {
            Record::Begin(begin) if begin.opens_base == start => false,
            _ => start.is_some(),
        };
        segment.contents.records.iter().skip_while(is_pruned)
    }

    /// An index of `objects` that nothing has been added to.
    pub(super) fn of(objects: &[Listed]) -> Self {
        let pruned_to = pruned_to(objects);
        Self {
            objects: objects.to_vec(),
            pruned_to,
            last_segment: pruned_to.map_or(0, |start| start - 1),
            ..Self::default()
        }
    }

    /// Notes it if even the segment to start from is missing.
    pub(super) fn finish(&mut self) {
        if let Some(start) = self.pruned_to.filter(|&start| self.last_segment < start) {
            self.note_missing(Numbers::single(start));
            self.last_segment = start;
        }
    }

    /// Of several pieces of damage in a row, the first is kept.
    pub(super) fn note(&mut self, damage: Damage) {
        self.damage_at_end.get_or_insert(damage);
        self.repeat.clear();
    }

    fn note_missing(&mut self, numbers: Numbers) {
        let cause = "it is missing, and no other object has its segments".into();
        self.note(Damage { name: numbers.name(), cause });
    }

    /// Holds a repeat back until its frames are all there. One that a kill cut short is dropped.
    fn add_unless_partial(&mut self, segment: &Arc<Segment>, record: &Record) -> Option<()> {
        let wanted = match self.repeat.first() {
            Some((_, Record::Begin(begin))) => begin.repeats,
            _ => None,
        };
        match (record, wanted) {
            (Record::Frames(chunk), Some(wanted)) if chunk.offset < wanted => {
                self.repeat.push((segment.clone(), record.clone()));
                if chunk.commits.is_none_or(|commits| commits.end < wanted) {
                    return Some(());
                }
                let records = std::mem::take(&mut self.repeat);
                records.iter().try_for_each(|(segment, record)| self.add_record(segment, record))
            }
            (Record::Begin(Begin { repeats: Some(_), .. }), _) => {
                self.repeat = vec![(segment.clone(), record.clone())];
                Some(())
            }
            _ => {
                self.repeat.clear();
                self.add_record(segment, record)
            }
        }
    }

    /// `None` for a record that is out of place.
    fn add_record(&mut self, segment: &Arc<Segment>, record: &Record) -> Option<()> {
        match record {
            Record::Begin(begin) => {
                self.last_sequence = self.last_sequence.max(begin.sequence);
                self.lineage = begin.lineage;
            }
            Record::Seen(seen) => self.file = seen.file.or(self.file),
            _ => {}
        }
        // After damage, nothing makes sense before the next base.
        let opens_base = matches!(record, Record::Begin(Begin { opens_base: Some(_), .. }));
        if self.damage_at_end.is_none() || opens_base {
            self.add_to_generations(segment, record)?;
            self.stretches.add(record, self.generations.last()?);
        }
        Some(())
    }

    fn add_to_generations(&mut self, segment: &Arc<Segment>, record: &Record) -> Option<()> {
        if let Record::Begin(begin) = record {
            return self.begin(segment, begin);
        }
        let (newest, earlier) = self.generations.split_last_mut()?;
        let recorded = newest.recorded.as_mut()?;
        match record {
            Record::Begin(_) => {}
            Record::Frames(chunk) => {
                // Only the last chunks of a writer that was stopped within a long frame are ever replaced.
                while recorded
                    .frames
                    .pop_if(|(_, last)| last.offset >= chunk.offset && last.commits.is_none())
                    .is_some()
                {}
                let follows = match recorded.frames.last() {
                    Some((_, last)) => {
                        last.salt == chunk.salt
                            && (last.offset..=last.offset.saturating_add(last.bytes.len.into()))
                                .contains(&chunk.offset)
                    }
                    None => chunk.offset >= LogHeader::LEN as u64,
                };
                let chunk_end = chunk.offset.checked_add(chunk.bytes.len.into())?;
                (follows && chunk.commits.is_none_or(|commits| commits.end <= chunk_end))
                    .then_some(())?;
                recorded.frames.push((segment.clone(), chunk.clone()));
                if let Some(commits) = chunk.commits {
                    (newest.salt, newest.manifest.salt, newest.end) =
                        (Some(Salt(chunk.salt)), chunk.salt, chunk.end());
                    newest.highest = newest.highest.max(CommitTs(commits.highest));
                    (recorded.confirmed_at, recorded.wal) = (commits.time, chunk.wal);
                    if Some(commits.end) > recorded.begin.repeats {
                        recorded.last_commit_at = Some(commits.time);
                    }
                }
            }
            Record::Pages(chunk) => recorded.pages.push((segment.clone(), chunk.clone())),
            Record::Image(image) => {
                recorded.image = Some((*image, recorded.pages.len()));
                let has_base = image.base == recorded.begin.sequence
                    || earlier.binary_search_by_key(&image.base, Archived::sequence).is_ok();
                if has_base && self.latest_base.replace(image.base) != Some(image.base) {
                    newest.manifest.base_checksum = Some(0);
                }
            }
            Record::Watch(time) => recorded.confirmed_at = *time,
            Record::Seen(seen) => {
                recorded.wal = seen.wal.or(recorded.wal);
                if seen.time > Time(0) {
                    recorded.confirmed_at = seen.time;
                }
                if let (Some(LogStart::Empty(salt)), None) = (seen.log, newest.end) {
                    recorded.frames.clear();
                    (recorded.begin.log, newest.salt, newest.manifest.salt) =
                        (LogStart::Empty(salt), salt.map(Salt), salt.unwrap_or(0));
                }
            }
        }
        Some(())
    }

    fn begin(&mut self, segment: &Arc<Segment>, begin: &Begin) -> Option<()> {
        // The generation that format 1 had open goes on in segments, under its number.
        self.generations.pop_if(|open| {
            open.recorded.is_none() && open.end.is_none() && open.sequence() == begin.sequence
        });
        let earlier = self.generations.last_mut();
        let is_in_order =
            earlier.as_ref().is_none_or(|earlier| earlier.sequence() < begin.sequence);
        (is_in_order && begin.sequence < u64::MAX).then_some(())?;
        let mut earlier = earlier.filter(|earlier| {
            self.damage_at_end.is_none() && earlier.sequence() + 1 == begin.sequence
        });
        let inherited = || Some(earlier.as_ref()?.recorded.as_ref()?.schema.clone());
        let schema = begin.schema.map(|blob| (segment.clone(), blob)).or_else(inherited)?;
        let (salt, end, highest) = match (begin.log, &earlier) {
            (LogStart::Empty(salt), _) => (salt.map(Salt), None, CommitTs(0)),
            (LogStart::Overlapping, Some(earlier)) => (earlier.salt, earlier.end, earlier.highest),
            _ => (None, None, CommitTs(0)),
        };
        let Begin { sequence, boundary, .. } = *begin;
        let mut manifest =
            Manifest { format: super::FORMAT, sequence, boundary, ..Manifest::default() };
        manifest.salt = salt.map_or(0, |salt| salt.0);
        let linked = earlier.as_mut().filter(|_| begin.is_linked);
        let is_linked = linked.is_some();
        let repeated = linked.as_ref().filter(|_| begin.repeats.is_some());
        let last_commit_at = repeated.and_then(|it| it.recorded.as_ref()?.last_commit_at);
        if let Some(earlier) = linked {
            let end = earlier.end.unwrap_or(LogPosition::start(Salt(earlier.manifest.salt)));
            let seal = Seal { offset: end.offset, checksum: end.checksum, boundary };
            earlier.manifest.seal = Some(seal);
            manifest.previous = Some((earlier.manifest.salt, seal));
        }
        let recorded = Recorded {
            begin: begin.clone(),
            schema,
            frames: Vec::new(),
            pages: Vec::new(),
            image: None,
            last_commit_at,
            confirmed_at: begin.time,
            wal: None,
        };
        let highest = highest.max(CommitTs(begin.boundary));
        self.push(Archived {
            manifest,
            salt,
            end,
            highest,
            is_linked,
            damage_before: None,
            sound_from: 0,
            state_since: 0,
            recorded: Some(recorded),
        });
        Some(())
    }

    pub(super) fn push(&mut self, generation: Archived) {
        let damage_before = self.damage_at_end.take();
        self.last_sequence = self.last_sequence.max(generation.sequence());
        let (sequence, earlier) = (generation.sequence(), self.generations.last());
        let is_linked = generation.is_linked && damage_before.is_none();
        let alike = earlier.filter(|it| is_linked && it.boundary() == generation.boundary());
        self.generations.push(Archived {
            is_linked,
            state_since: alike.map_or(sequence, |earlier| earlier.state_since),
            sound_from: match damage_before {
                Some(_) => sequence,
                None => earlier.map_or(0, |earlier| earlier.sound_from),
            },
            damage_before,
            ..generation
        });
    }
}
