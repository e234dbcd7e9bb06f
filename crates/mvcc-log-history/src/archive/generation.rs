//! One generation, as an archive has it.

use mvcc_log_format::{CommitTs, LogHeader, Position as LogPosition, Salt};

use super::record::{Begin, Blob, FrameChunk, Image, LogStart, PageChunk, Time};
use super::{Damage, In, Manifest, Numbers};
use crate::Position;

/// What an archive has of one generation.
#[derive(Debug, Clone)]
pub struct Archived {
    /// Format 1 stores this. In later formats it is worked out from the records.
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
    /// The latest generation up to this one that follows damage; 0 if none does. No earlier page counts for it.
    pub(super) sound_from: u64,
    /// The first generation that starts from the same state as this one.
    pub(super) state_since: u64,
    /// Its records; `None` in format 1.
    pub recorded: Option<Recorded>,
}

/// A generation's records.
#[derive(Debug, Clone)]
pub struct Recorded {
    /// The record that begins it.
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
    /// In WAL mode, where its last state is in the WAL.
    pub wal: Option<crate::wal_mode::WalPlace>,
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
        let mark = self.begin().and_then(|begin| begin.lineage).map(|lineage| lineage.mark);
        Position::at_base(self.boundary(), self.salt).marked(mark)
    }

    /// Its first record. Format 1 has none.
    pub fn begin(&self) -> Option<&Begin> {
        self.recorded.as_ref().map(|recorded| &recorded.begin)
    }

    /// Its [`Recorded::image`], whose base may have been pruned or lost since.
    pub fn image(&self) -> Option<(Image, usize)> {
        self.recorded.as_ref()?.image
    }

    /// Its own chunks of frames. Format 1 has none.
    pub(crate) fn frames(&self) -> &[In<FrameChunk>] {
        self.recorded.as_ref().map_or(&[], |recorded| &recorded.frames)
    }

    /// Its own chunks of pages. Format 1 has none.
    pub(super) fn pages(&self) -> &[In<PageChunk>] {
        self.recorded.as_ref().map_or(&[], |recorded| &recorded.pages)
    }

    /// Its timeline, counted from 1.
    pub fn timeline(&self) -> u64 {
        self.begin().and_then(|begin| begin.lineage).map_or(1, |lineage| lineage.timeline)
    }

    /// See [`Begin::is_paged`].
    pub fn is_paged(&self) -> bool {
        self.begin().is_some_and(|begin| begin.is_paged)
    }

    /// See [`Begin::repeats`].
    pub(crate) fn is_repeat(&self) -> bool {
        self.begin().is_some_and(|begin| begin.repeats.is_some())
    }

    /// Whether its log begins with commits above its boundary that the generation before has too.
    pub fn overlaps_earlier(&self) -> bool {
        self.is_repeat() || self.begin().is_some_and(|begin| begin.log == LogStart::Overlapping)
    }

    /// Whether it starts from the state that the generation before ends in.
    pub fn starts_at_earlier_end(&self) -> bool {
        self.is_linked && !self.overlaps_earlier()
    }

    /// Whether commits may have been missed right before it.
    pub(crate) fn follows_break(&self) -> bool {
        let is_redefined = self.begin().is_some_and(|begin| begin.is_redefined);
        !self.is_linked && (!is_redefined || self.damage_before.is_some())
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
        match position.mark {
            // An empty log can get another salt with no change of state.
            Some(mark) => {
                self.start().mark == Some(mark) && position.boundary == Some(self.boundary())
            }
            None => {
                self.manifest.holds(position) && (position.log.is_none() || self.salt.is_some())
            }
        }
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
        let frames = self.frames().iter().map(|(segment, chunk)| (segment, chunk.bytes));
        let pages = self.pages().iter().map(|(segment, chunk)| (segment, chunk.bytes));
        frames
            .chain(pages)
            .filter(|(segment, _)| is_counted(segment.contents.label.numbers))
            .map(|(_, blob)| u64::from(blob.stored_len))
            .sum()
    }
}
