//! What an archive holds, worked out from its manifests and from the contents of its segments.

use std::cmp::Reverse;
use std::sync::Arc;

use mvcc_log_format::{CommitTs, LogHeader, Position as LogPosition, Salt};
use mvcc_log_store::Listed;

use super::record::{Begin, Blob, FrameChunk, Image, LogStart, PageChunk, Record, Time};
use super::segment::{Contents, Numbers};
use super::{Manifest, Seal};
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
}

/// Something in a segment.
pub type In<T> = (Arc<Segment>, T);

/// What an archive has of one generation.
#[derive(Debug, Clone)]
pub struct Archived {
    /// Stored as such in format 1, and made up in format 2.
    pub manifest: Manifest,
    /// The salt of its log; stock Turso has none before the first frame.
    pub salt: Option<Salt>,
    /// The end of the frames that the archive has.
    pub end: Option<LogPosition>,
    /// The highest commit timestamp up to there.
    pub highest: CommitTs,
    /// Whether no change was lost since the generation before.
    pub is_linked: bool,
    /// What keeps the generation before, or the rest of it, from being read.
    pub damage_before: Option<Damage>,
    /// What only format 2 has.
    pub recorded: Option<Recorded>,
}

/// A generation's records.
#[derive(Debug, Clone)]
pub struct Recorded {
    /// The first.
    pub begin: Begin,
    /// Its schema, which may stand in an earlier generation.
    pub schema: In<Blob>,
    /// Its own frames, in order of offset.
    pub frames: Vec<In<FrameChunk>>,
    /// Its pages, in order.
    pub pages: Vec<In<PageChunk>>,
    /// Its page image if that is complete, and how many of its page chunks go into it.
    pub image: Option<(Image, usize)>,
    /// When its last commit was seen.
    pub last_commit_at: Option<Time>,
    /// The last time at which the database is known to have had no other commit.
    pub confirmed_at: Time,
}

impl Archived {
    /// Its number.
    pub fn sequence(&self) -> u64 {
        self.manifest.sequence
    }

    /// The replay boundary that it starts from.
    pub fn boundary(&self) -> CommitTs {
        CommitTs(self.manifest.boundary)
    }

    /// The position before its first frame.
    pub fn start(&self) -> Position {
        Position::at_base(self.boundary(), self.salt)
    }

    /// The position after its last frame.
    pub fn last_position(&self) -> Position {
        let mut position = self.start();
        if let Some(end) = self.end.filter(|_| self.has_commits()) {
            position.advance(end, self.highest);
        }
        position
    }

    /// Whether it has frames above its boundary.
    pub fn has_commits(&self) -> bool {
        self.highest > self.boundary() && self.end.is_some()
    }

    /// Whether `position` may be in it. Two generations can share a salt, and a database that was restored can repeat one.
    pub fn holds(&self, position: &Position) -> bool {
        self.manifest.holds(position) && (position.log.is_none() || self.salt.is_some())
    }

    /// Whether its log begins with that of the generation before, or may yet turn out to.
    pub fn needs_earlier_log(&self) -> bool {
        self.recorded.as_ref().is_some_and(|recorded| match recorded.frames.first() {
            Some((_, first)) => first.offset > LogHeader::LEN as u64,
            None => !matches!(recorded.begin.log, LogStart::Empty(_)),
        })
    }

    /// The bytes of its frames and pages in the segments that `is_counted`. Format 1 has none there.
    pub fn stored_len_in(&self, is_counted: impl Fn(Numbers) -> bool) -> u64 {
        let Some(Recorded { frames, pages, .. }) = &self.recorded else { return 0 };
        let blobs = frames
            .iter()
            .map(|(segment, chunk)| (segment, chunk.bytes))
            .chain(pages.iter().map(|(segment, chunk)| (segment, chunk.bytes)));
        blobs
            .filter(|(segment, _)| is_counted(segment.contents.numbers))
            .map(|(_, blob)| u64::from(blob.stored_len))
            .sum()
    }
}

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
pub(crate) fn current_segments(objects: &[Listed]) -> Vec<(Numbers, &Listed)> {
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

    /// Every piece of damage, the oldest first.
    pub fn damage(&self) -> impl Iterator<Item = &Damage> {
        self.generations
            .iter()
            .filter_map(|generation| generation.damage_before.as_ref())
            .chain(&self.damage_at_end)
    }

    /// Whether a generation's page image can be had.
    pub fn has_image(&self, generation: &Archived) -> bool {
        match &generation.recorded {
            None => generation.manifest.base_checksum.is_some(),
            Some(recorded) => recorded.image.is_some_and(|(image, _)| {
                image.base <= generation.sequence() && self.get(image.base).is_some()
            }),
        }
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
        let fail = |cause: &str| Damage { name: numbers.name(), cause: cause.into() };
        if self
            .segments
            .first()
            .is_some_and(|first| first.contents.archive != segment.contents.archive)
        {
            return self.note(fail("it belongs to another archive"));
        }
        for record in self.kept_records(&segment) {
            if self.add_record(&segment, record).is_none() {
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
        let start = self.pruned_to.filter(|&start| segment.contents.numbers.first < start);
        let is_start = move |record: &Record| matches!(record, Record::Begin(begin) if begin.opens_base == start);
        segment
            .contents
            .records
            .iter()
            .skip_while(move |record| start.is_some() && !is_start(record))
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
            self.note_missing(Numbers { first: start, last: start });
            self.last_segment = start;
        }
    }

    /// Of several pieces of damage in a row, the first is kept.
    pub(super) fn note(&mut self, damage: Damage) {
        self.damage_at_end.get_or_insert(damage);
    }

    fn note_missing(&mut self, numbers: Numbers) {
        let cause = "it is missing, and no other object has its segments".into();
        self.note(Damage { name: numbers.name(), cause });
    }

    /// `None` for a record that is out of place.
    fn add_record(&mut self, segment: &Arc<Segment>, record: &Record) -> Option<()> {
        match record {
            Record::Begin(begin) => self.last_sequence = self.last_sequence.max(begin.sequence),
            Record::Seen(seen) => self.file = seen.file.or(self.file),
            _ => {}
        }
        match record {
            // After damage, nothing makes sense before the next base.
            Record::Begin(begin) if begin.opens_base.is_some() || self.damage_at_end.is_none() => {
                return self.begin(segment, begin);
            }
            _ if self.damage_at_end.is_some() => return Some(()),
            _ => {}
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
                    (recorded.last_commit_at, recorded.confirmed_at) =
                        (Some(commits.time), commits.time);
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
            Record::Seen(seen) => {
                recorded.confirmed_at = recorded.confirmed_at.max(seen.time);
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
        // The generation that format 1 had open goes on in format 2, under its number.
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
        let mut manifest = Manifest { format: 2, sequence, boundary, ..Manifest::default() };
        manifest.salt = salt.map_or(0, |salt| salt.0);
        let linked = earlier.as_mut().filter(|_| begin.is_linked);
        let is_linked = linked.is_some();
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
            last_commit_at: None,
            confirmed_at: begin.time,
        };
        let highest = highest.max(CommitTs(begin.boundary));
        self.push(Archived {
            manifest,
            salt,
            end,
            highest,
            is_linked,
            damage_before: None,
            recorded: Some(recorded),
        });
        Some(())
    }

    pub(super) fn push(&mut self, generation: Archived) {
        let damage_before = self.damage_at_end.take();
        self.last_sequence = self.last_sequence.max(generation.sequence());
        self.generations.push(Archived {
            is_linked: generation.is_linked && damage_before.is_none(),
            damage_before,
            ..generation
        });
    }
}
