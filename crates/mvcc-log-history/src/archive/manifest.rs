//! What an archive knows of one generation.

use mvcc_log_format::{Position as LogPosition, Salt};
use serde::Deserialize;

use crate::Position;

/// Where a generation ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Seal {
    /// The length of its log.
    pub offset: u64,
    /// The checksum of its last frame.
    pub checksum: u32,
    /// The replay boundary after the checkpoint that ended it.
    pub boundary: u64,
}

/// What an archive knows of one generation. Format 1 stores it, and in later ones it follows from the records.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    pub(super) format: u32,
    /// Its number in the archive, counted from 1.
    pub sequence: u64,
    /// The salt of its log; 0 if that never had a header.
    pub salt: u64,
    /// The replay boundary that it starts from.
    pub boundary: u64,
    /// The salt and seal of the generation that it continues; none at the start of the archive or after a break.
    pub previous: Option<(u64, Seal)>,
    /// The [`file_checksum`](super::file_checksum) of its [base](super::Part::Base), if it has one.
    /// After format 1 it is 0 where a base is complete, since each part of that has a checksum of its own.
    pub base_checksum: Option<u32>,
    /// Its end; none while it is the live log, or if it was lost to a break.
    pub seal: Option<Seal>,
}

impl Manifest {
    /// Whether no change was lost between `earlier` and this generation.
    pub fn continues(&self, earlier: &Self) -> bool {
        earlier.seal.is_some_and(|seal| {
            self.previous == Some((earlier.salt, seal)) && seal.boundary == self.boundary
        })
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
    pub(crate) fn shared_len(&self) -> u64 {
        self.previous.filter(|&(salt, _)| salt == self.salt).map_or(0, |(_, seal)| seal.offset)
    }
}
