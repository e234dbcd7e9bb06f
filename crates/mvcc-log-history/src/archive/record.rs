//! The records of formats 2 and 3. An archive is one sequence of them, cut into segments.

use std::num::NonZeroU32;
use std::time::{Duration, SystemTime};

use mvcc_log_format::{LogHeader, Position as LogPosition, Salt, Version};
use serde::{Deserialize, Serialize};

use crate::FileStamp;
use crate::wal_mode::WalPlace;

/// A moment, in microseconds since 1970.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// The last moment of the year 9998, which every calendar can still show.
    const LATEST: u64 = 253_370_764_799_999_999;

    /// The first moment that is not before `time`.
    pub fn after(time: SystemTime) -> Self {
        Self::before(time + Duration::from_nanos(999))
    }

    /// The last moment that is not after `time`.
    pub fn before(time: SystemTime) -> Self {
        let micros = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
        Self(micros.min(Self::LATEST.into()) as u64)
    }

    /// The present.
    pub fn now() -> Self {
        Self::after(SystemTime::now())
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + Duration::from_micros(time.0.min(Time::LATEST))
    }
}

/// RFC 3339, in UTC.
impl std::fmt::Display for Time {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let timestamp = jiff::Timestamp::from_microsecond(self.0.min(Self::LATEST) as i64);
        write!(f, "{:.6}", timestamp.map_err(|_| std::fmt::Error)?)
    }
}

/// Some bytes of a segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    /// Where they start in the segment. For a list of pages, this counts from the start of the segment's lists.
    pub at: u64,
    /// How many are stored.
    pub stored_len: u32,
    /// How many there are after decompression.
    pub len: u32,
    /// The CRC32C of the stored ones.
    pub checksum: u32,
    /// Whether they are a zstd frame. What is encrypted would not shrink.
    pub is_compressed: bool,
}

/// One thing that a backup saw.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each variant is explained by its type")]
pub enum Record {
    Begin(Begin),
    Frames(FrameChunk),
    Pages(PageChunk),
    Image(Image),
    Seen(Seen),
    /// From this time on commits are seen as they are made, and by one clock.
    Watch(Time),
}

impl Record {
    /// Whether it is of a database in WAL mode.
    pub(super) fn is_paged(&self) -> bool {
        matches!(
            self,
            Self::Begin(Begin { is_paged: true, .. })
                | Self::Frames(FrameChunk { wal: Some(_), .. })
                | Self::Seen(Seen { wal: Some(_), .. })
        )
    }

    /// The parts of its segment that it points to. The lists of pages there start at `lists_at`.
    pub(super) fn blobs(&self, lists_at: u64) -> impl Iterator<Item = Blob> + use<> {
        let blobs = match self {
            Self::Begin(begin) => [begin.schema, None],
            Self::Frames(chunk) => [Some(chunk.bytes), chunk.commits.map(|commits| commits.times)],
            Self::Pages(PageChunk { bytes, list, .. }) => {
                [Some(Blob { at: lists_at.saturating_add(list.at), ..*list }), Some(*bytes)]
            }
            Self::Image(_) | Self::Seen(_) | Self::Watch(_) => [None, None],
        };
        blobs.into_iter().flatten()
    }
}

/// A generation begins. The records up to the next one of these are its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Begin {
    /// Its number, counted from 1.
    pub sequence: u64,
    /// When it was seen.
    pub time: Time,
    /// The replay boundary that it starts from.
    pub boundary: u64,
    /// Whether no change was lost since the generation before. Otherwise a stream of changes has a gap here.
    pub is_linked: bool,
    /// Whether all that was lost is a change of the schema that no commit made: VACUUM can respell SQL, and a
    /// checkpoint can bring back a dropped trigger. Every state can be restored, so this is no break.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_redefined: bool,
    /// What is known of its log before it has frames.
    pub log: LogStart,
    /// If every page is stored anew from here on, the number of the segment that this record opens.
    pub opens_base: Option<u64>,
    /// Its `sqlite_schema` as a log of one frame; none if that is as in the generation before.
    pub schema: Option<Blob>,
    /// Which history it belongs to. Format 2 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    /// Set if it begins its timeline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<Fork>,
    /// Whether it was found when a backup began to look, so that it may have begun long before its time.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unwatched: bool,
    /// Whether it builds on nothing before it, because some of that is damaged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_fresh: bool,
    /// Set if no checkpoint began it: it stands for the generation before, so that older ones can be pruned. Its first
    /// frames repeat that one's log up to this offset, and it counts only once they are all there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeats: Option<u64>,
    /// Whether the database is in WAL mode, so that its log has [page frames](crate::wal_mode) and its schema is empty.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_paged: bool,
}

/// A generation's place among the histories that an archive holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    /// Its timeline, counted from 1.
    pub timeline: u64,
    /// A random name for the state that it starts from, which positions there carry.
    pub mark: NonZeroU32,
    /// The highest commit timestamp that any earlier timeline reached; 0 if there is none.
    pub abandoned: u64,
}

/// How a timeline began.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fork {
    /// The timeline that it went back to.
    pub parent: u64,
    /// The last commit that it shares with its parent, if a restore has noted that.
    pub commit: Option<u64>,
}

/// Where a writer stood at the end of a segment. That is enough to go on without the archive, and to know the database
/// again when the segments before are lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// The number of the newest generation.
    pub sequence: u64,
    /// The boundary that it starts from.
    pub boundary: u64,
    /// The highest commit timestamp in it.
    pub highest: u64,
    /// The salt, offset and checksum at which the archive's part of the log ends.
    pub log_end: Option<(u64, u64, u32)>,
    /// Whether any of those frames are this generation's.
    pub has_own_frames: bool,
    /// Its lineage.
    pub lineage: Option<Lineage>,
    /// The database file as it was last recorded.
    pub file: Option<FileStamp>,
    /// Its page image, if that is complete.
    pub image: Option<Image>,
    /// The last time at which the archive had every commit.
    pub confirmed_at: Time,
}

/// A generation's log before it has frames of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogStart {
    /// It is empty, with this salt if it has a header.
    Empty(Option<u64>),
    /// The checkpoint has not cut the log before yet. If it fails to, this generation goes on in that log.
    Uncut,
    /// It is the log before, which has frames above the boundary already: the checkpoint was passive.
    Overlapping,
}

/// A stretch of a generation's log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameChunk {
    /// The log's salt.
    pub salt: u64,
    /// Whether the log's header has version 3.
    pub is_portable: bool,
    /// See [`Base::is_in_wal`](crate::Base::is_in_wal).
    pub is_beside_wal: bool,
    /// Where in the log the bytes start. They replace any that an earlier chunk has from there on.
    pub offset: u64,
    /// The bytes. A long frame goes on in the next chunk.
    pub bytes: Blob,
    /// The commits that end in it, if any do.
    pub commits: Option<Commits>,
    /// Set if nothing watched while the commits were made. They were made after this time, which is 0 if it is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unwatched_since: Option<Time>,
    /// For page frames, where in the WAL the last of its commits ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal: Option<WalPlace>,
}

/// The commits that end in a [`FrameChunk`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commits {
    /// Where the last one ends.
    pub end: u64,
    /// Its checksum.
    pub checksum: u32,
    /// Their highest commit timestamp.
    pub highest: u64,
    /// When the last one was seen.
    pub time: Time,
    /// Pairs of an offset and the [`Time`] at which the frames up to there were seen, each 64 bits and little-endian.
    pub times: Blob,
}

impl FrameChunk {
    /// The header of its log.
    pub fn header(&self) -> LogHeader {
        LogHeader::new(if self.is_portable { Version::V3 } else { Version::V2 }, Salt(self.salt))
    }

    /// Where its last commit ends.
    pub fn end(&self) -> Option<LogPosition> {
        self.commits.map(|commits| LogPosition {
            salt: Salt(self.salt),
            offset: commits.end,
            checksum: commits.checksum,
        })
    }
}

/// Pages as the database stores them. Each replaces any earlier one with its number.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageChunk {
    /// The length of a page.
    pub page_size: u32,
    /// The pages, one after another.
    pub bytes: Blob,
    /// For each its number in 32 bits and its [hash](super::PageHashes::hash) in 64, little-endian.
    pub list: Blob,
    /// Whether those hashes take the database's key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_keyed: bool,
    /// The first page's number, if the others follow it one by one. A reader then finds a page without the list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_from: Option<u32>,
}

/// The pages so far are exactly the database file that this generation builds on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// The length of a page.
    pub page_size: u32,
    /// How many there are.
    pub page_count: u32,
    /// The generation that opens the latest complete base. No earlier page is needed.
    pub base: u64,
    /// Whether its b-trees were found sound after that base, and only watched checkpoints have changed them since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_checked: bool,
}

impl Image {
    /// The length of the database file.
    pub fn file_len(&self) -> u64 {
        u64::from(self.page_count) * u64::from(self.page_size)
    }
}

/// The archive had all of the database's commits at this time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    /// The time of that look.
    pub time: Time,
    /// The database file then, by which a later run knows it again.
    pub file: Option<FileStamp>,
    /// The log then, if the generation has no frames of its own.
    pub log: Option<LogStart>,
    /// In WAL mode, where that state is in the WAL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal: Option<WalPlace>,
}
