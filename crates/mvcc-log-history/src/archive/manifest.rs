//! What an archive knows of one generation.

use mvcc_log_format::{CommitTs, Position as LogPosition, Salt, checksum};
use serde::{Deserialize, Serialize};

use crate::Position;

const FORMAT: u32 = 1;

/// One of a generation's files in format 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// A [`Manifest`].
    Manifest,
    /// The `sqlite_schema` rows that the generation starts from, as a log of one frame.
    Schema,
    /// The generation's log, byte for byte.
    Log,
    /// A copy of the database file at the generation's start.
    Base,
}

impl Part {
    /// Every part, the manifest first.
    pub const ALL: &[Self] = &[Self::Manifest, Self::Schema, Self::Log, Self::Base];

    /// The name of this part of a generation.
    #[doc(hidden)]
    pub fn name(self, sequence: u64) -> String {
        format!("{sequence:010}.{}", self.extension())
    }

    /// The generation whose part has this name.
    #[doc(hidden)]
    pub fn sequence_in(self, name: &str) -> Option<u64> {
        let sequence = name.split_once('.')?.0.parse().ok()?;
        (sequence < u64::MAX && name == self.name(sequence)).then_some(sequence)
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Manifest => "manifest",
            Self::Schema => "schema",
            Self::Log => "log",
            Self::Base => "base",
        }
    }
}

/// Where a generation ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Seal {
    /// The length of its log.
    pub offset: u64,
    /// The checksum of its last frame.
    pub checksum: u32,
    /// The replay boundary after the checkpoint that ended it.
    pub boundary: u64,
}

impl Seal {
    /// A generation that ends at `end`.
    pub fn new(end: LogPosition, boundary: CommitTs) -> Self {
        Self { offset: end.offset, checksum: end.checksum, boundary: boundary.0 }
    }
}

/// What an archive knows of one generation. Format 1 stores it, and in format 2 it follows from the records.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    format: u32,
    /// Its number in the archive, counted from 1.
    pub sequence: u64,
    /// The salt of its log; 0 if that never had a header.
    pub salt: u64,
    /// The replay boundary that it starts from.
    pub boundary: u64,
    /// The salt and seal of the generation that it continues; none at the start of the archive or after a break.
    pub previous: Option<(u64, Seal)>,
    /// The [`file_checksum`](super::file_checksum) of its [`Part::Base`], if it has one.
    /// In format 2 it is 0 where a base is complete, since each part of that has a checksum of its own.
    pub base_checksum: Option<u32>,
    /// Its end; none while it is the live log, or if it was lost to a break.
    pub seal: Option<Seal>,
}

impl Manifest {
    /// An open generation that continues nothing and has no base.
    pub fn new(sequence: u64, salt: Salt, boundary: CommitTs) -> Self {
        Self {
            format: FORMAT,
            sequence,
            salt: salt.0,
            boundary: boundary.0,
            previous: None,
            base_checksum: None,
            seal: None,
        }
    }

    /// What stands for a manifest in format 2.
    pub(super) fn of_format_2(sequence: u64, salt: Option<Salt>, boundary: CommitTs) -> Self {
        Self { format: 2, ..Self::new(sequence, salt.unwrap_or(Salt(0)), boundary) }
    }

    /// Whether no change was lost between `earlier` and this generation.
    pub fn continues(&self, earlier: &Self) -> bool {
        earlier.seal.is_some_and(|seal| {
            self.previous == Some((earlier.salt, seal)) && seal.boundary == self.boundary
        })
    }

    /// The stored form: a line of JSON, and a line with its CRC32C.
    pub fn encode(&self) -> Vec<u8> {
        let json = serde_json::json!(self).to_string();
        format!("{json}\n{:08x}\n", checksum(0, json.as_bytes())).into_bytes()
    }

    /// Reads the stored form; the error says what is wrong with it.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut lines = str::from_utf8(bytes).map_err(|error| error.to_string())?.lines();
        let (json, sum) = lines.next().zip(lines.next()).ok_or("it is cut short")?;
        if u32::from_str_radix(sum, 16) != Ok(checksum(0, json.as_bytes())) {
            return Err("its checksum does not match".into());
        }
        let manifest: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        match manifest.format {
            FORMAT => Ok(manifest),
            other => Err(format!("it has format {other}, which needs a newer mvcc-log")),
        }
    }

    /// Where its log ends, once it is sealed.
    pub(crate) fn end(&self) -> Option<LogPosition> {
        self.seal.map(|seal| LogPosition {
            salt: Salt(self.salt),
            offset: seal.offset,
            checksum: seal.checksum,
        })
    }

    /// Whether `position` is in this generation. After a failed cut, two generations share a salt.
    pub fn holds(&self, position: &Position) -> bool {
        let same_boundary = position.boundary.is_none_or(|boundary| boundary.0 == self.boundary);
        let in_log = |log: LogPosition| {
            log.salt.0 == self.salt
                && (position.boundary.is_some() || log.offset > self.shared_len())
        };
        same_boundary && position.log.map_or(position.boundary.is_some(), in_log)
    }

    /// How much of its log belongs to the generation before.
    pub fn shared_len(&self) -> u64 {
        self.previous.filter(|&(salt, _)| salt == self.salt).map_or(0, |(_, seal)| seal.offset)
    }
}
