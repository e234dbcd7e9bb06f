use crate::frame::le_bytes;
use crate::{FormatError, Salt, checksum};

const CHECKSUM_AT: usize = 52;

/// The log's format version. It can turn from 2 to 3 in place, under the same salt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Version {
    /// Plain frames only.
    V2 = 2,
    /// Plain and extension frames.
    V3 = 3,
}

/// The first 56 bytes of a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogHeader {
    /// Which frames may follow.
    pub version: Version,
    /// Seeds the checksum chain and binds encrypted chunks to this generation.
    pub salt: Salt,
}

impl LogHeader {
    /// The stored length.
    pub const LEN: usize = 56;
    /// The first bytes of every log that is not empty.
    pub const MAGIC: [u8; 4] = *b"2LML";

    /// A header with these fields.
    pub const fn new(version: Version, salt: Salt) -> Self {
        Self { version, salt }
    }

    /// Parses the start of a file. Fewer than 56 bytes, or 56 zeros, are an empty log: `None`.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, FormatError> {
        let Some(stored) = bytes.first_chunk::<{ Self::LEN }>() else { return Ok(None) };
        if *stored == [0; Self::LEN] {
            return Ok(None);
        }
        if stored[..4] != Self::MAGIC {
            return Err(FormatError::LogMagic);
        }
        let mut blanked = *stored;
        blanked[CHECKSUM_AT..].fill(0);
        if checksum(0, &blanked) != u32::from_le_bytes(le_bytes(stored, CHECKSUM_AT)) {
            return Err(FormatError::LogHeaderChecksum);
        }
        let version = match stored[4] {
            2 => Version::V2,
            3 => Version::V3,
            other => return Err(FormatError::LogVersion(other)),
        };
        let length = usize::from(u16::from_le_bytes(le_bytes(stored, 6)));
        if stored[5] > 1 || length != Self::LEN || blanked[16..].iter().any(|&byte| byte != 0) {
            return Err(FormatError::LogHeaderFields);
        }
        Ok(Some(Self { version, salt: Salt(u64::from_le_bytes(le_bytes(stored, 8))) }))
    }

    /// The stored form.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&Self::MAGIC);
        bytes[4] = self.version as u8;
        bytes[6] = Self::LEN as u8;
        bytes[8..16].copy_from_slice(&self.salt.0.to_le_bytes());
        let sum = checksum(0, &bytes);
        bytes[CHECKSUM_AT..].copy_from_slice(&sum.to_le_bytes());
        bytes
    }
}
