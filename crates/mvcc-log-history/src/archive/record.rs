//! The records of format 2. An archive is one sequence of them, cut into segments.

use std::time::{Duration, SystemTime};

use mvcc_log_format::{LogHeader, Position as LogPosition, Salt, Version};
use serde::{Deserialize, Serialize};

use crate::FileStamp;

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
    /// Where they start: in the segment, or for a list of pages among those lists.
    pub at: u64,
    /// How many are stored.
    pub stored_len: u32,
    /// How many that makes.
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
}

/// The archive had all of the database's commits at this time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    /// When.
    pub time: Time,
    /// The database file then, by which a later run knows it again.
    pub file: Option<FileStamp>,
    /// The log then, if the generation has no frames of its own.
    pub log: Option<LogStart>,
}
