use std::fmt;
use std::str::FromStr;

use mvcc_log_format::{CommitTs, Position as LogPosition, Salt};

const VERSION: &str = "1";
const ABSENT: &str = "x";

/// A transaction boundary in a source's history. Its text form is opaque, and every later release reads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    /// The place in the log. An empty log has no salt, and so no place.
    pub(crate) log: Option<LogPosition>,
    /// The database's replay boundary when this generation began. A log by itself does not tell it.
    pub(crate) boundary: Option<CommitTs>,
    /// The highest commit timestamp up to here.
    pub(crate) highest: CommitTs,
    /// A digest of the database's contents, where no frame stands for them.
    pub(crate) fingerprint: Option<u64>,
}

impl Position {
    /// The highest commit timestamp up to this position.
    pub fn commit_ts(&self) -> CommitTs {
        self.highest
    }

    /// The place in the log, unless the log was empty.
    pub fn log(&self) -> Option<LogPosition> {
        self.log
    }

    pub(crate) fn at_base(
        boundary: CommitTs,
        salt: Option<Salt>,
        fingerprint: Option<u64>,
    ) -> Self {
        Self {
            log: salt.map(LogPosition::start),
            boundary: Some(boundary),
            highest: boundary,
            fingerprint,
        }
    }

    /// Whether both stand at the same place, even if one was read with less knowledge of the source.
    pub(crate) fn same_place(&self, other: &Self) -> bool {
        match (self.log, other.log) {
            (Some(this), Some(that)) if this.salt == that.salt => this == that,
            // A checkpoint with nothing to do changes the salt, and not the place.
            _ => self.highest == other.highest && self.is_at_base() && other.is_at_base(),
        }
    }

    pub(crate) fn is_at_base(&self) -> bool {
        self.boundary == Some(self.highest)
    }

    /// Appends the text form: seven hex fields. This runs for every transaction, hence no `fmt`.
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let fields = [
            self.log.map(|log| log.salt.0),
            self.log.map(|log| log.offset),
            self.log.map(|log| log.checksum.into()),
            self.boundary.map(|boundary| boundary.0),
            Some(self.highest.0),
            self.fingerprint,
        ];
        out.extend_from_slice(VERSION.as_bytes());
        for field in fields {
            out.push(b'-');
            match field {
                None => out.extend_from_slice(ABSENT.as_bytes()),
                Some(value) => {
                    let unused = (value | 1).leading_zeros() / 4;
                    let (shifted, end) = (value << (4 * unused), out.len() + 16 - unused as usize);
                    out.extend_from_slice(
                        [(shifted >> 32) as u32, shifted as u32].map(hex_digits).as_flattened(),
                    );
                    out.truncate(end);
                }
            }
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let fields =
            text.strip_prefix(VERSION)?.strip_prefix('-')?.split('-').map(|field| match field {
                ABSENT => Some(None),
                digits => u64::from_str_radix(digits, 16).ok().map(Some),
            });
        let fields: Vec<Option<u64>> = fields.take(7).collect::<Option<_>>()?;
        let [salt, offset, checksum, boundary, highest, fingerprint] = fields[..] else {
            return None;
        };
        let log = match (salt, offset, checksum) {
            (Some(salt), Some(offset), Some(checksum)) => {
                Some(LogPosition { salt: Salt(salt), offset, checksum: checksum.try_into().ok()? })
            }
            (None, None, None) => None,
            _ => return None,
        };
        Some(Self {
            log,
            boundary: boundary.map(CommitTs),
            highest: CommitTs(highest?),
            fingerprint,
        })
    }
}

/// Spreads the eight nibbles over the bytes of a word, and makes digits of them all at once.
fn hex_digits(value: u32) -> [u8; 8] {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let mut spread = u64::from(value);
    spread = (spread | spread << 16) & 0x0000_ffff_0000_ffff;
    spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
    spread = (spread | spread << 4) & (15 * ONES);
    let letters = (spread + 6 * ONES) >> 4 & ONES;
    (spread + u64::from(b'0') * ONES + letters * u64::from(b'a' - b'0' - 10)).to_be_bytes()
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = Vec::new();
        self.write(&mut text);
        f.pad(&String::from_utf8_lossy(&text))
    }
}

/// The text is not a [`Position`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not a position; use the whole `position` field of a commit event")]
#[non_exhaustive]
pub struct ParsePositionError;

/// Surrounding white space and double quotes, as `jq` leaves them, do not matter.
impl FromStr for Position {
    type Err = ParsePositionError;

    fn from_str(text: &str) -> Result<Self, ParsePositionError> {
        Self::parse(text.trim().trim_matches('"')).ok_or(ParsePositionError)
    }
}
