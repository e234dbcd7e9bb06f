use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use mvcc_log_format::{CommitTs, Position as LogPosition, Salt};

use crate::database::{Fingerprint, RestStamp, Scope};

const VERSION: &str = "1";
/// Also has the scope of its fingerprint, and the stamp if there is one.
const EXTENDED_VERSION: &str = "2";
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
    pub(crate) fingerprint: Option<Fingerprint>,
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

    /// Whether this position is before, at or after another of the same history.
    ///
    /// `None` if the two do not tell: overlapping writers can leave the same highest commit in different
    /// generations, and a frame may have been overwritten.
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        let same_log = self.log.zip(other.log).filter(|(this, that)| this.salt == that.salt);
        // The database file under one of them holds every commit of the other.
        let builds_on = |later: &Self, earlier: &Self| {
            later.boundary > earlier.boundary && later.boundary >= Some(earlier.highest)
        };
        match same_log {
            Some((this, that)) if this == that && self.highest == other.highest => {
                Some(Ordering::Equal)
            }
            _ if builds_on(self, other) => Some(Ordering::Greater),
            _ if builds_on(other, self) => Some(Ordering::Less),
            Some((this, that)) => {
                Some(this.offset.cmp(&that.offset)).filter(|order| order.is_ne() || this == that)
            }
            // A checkpoint with nothing to do changes the salt, and not the place.
            None => Some(self.highest.cmp(&other.highest))
                .filter(|order| order.is_ne() || (self.is_at_base() && other.is_at_base())),
        }
    }
}

#[doc(hidden)]
impl Position {
    /// The position before a generation's first frame.
    pub fn at_base(boundary: CommitTs, salt: Option<Salt>) -> Self {
        let log = salt.map(LogPosition::start);
        Self { log, boundary: Some(boundary), highest: boundary, fingerprint: None }
    }

    /// The boundary that its generation began from; a log by itself does not tell it.
    #[inline]
    pub fn boundary(&self) -> Option<CommitTs> {
        self.boundary
    }

    /// Moves past frames that end at `end`, and whose highest commit is `commit_ts`.
    #[inline(always)]
    pub fn advance(&mut self, end: LogPosition, commit_ts: CommitTs) {
        // Field by field, which is measurably faster than a copy of the whole.
        let LogPosition { salt, offset, checksum } = end;
        self.log = Some(LogPosition { salt, offset, checksum });
        self.highest = self.highest.max(commit_ts);
        self.fingerprint = None;
    }

    /// Stays at its place in a log that a checkpoint has left uncut.
    pub fn rebase(&mut self, boundary: CommitTs) {
        (self.boundary, self.highest) = (Some(boundary), self.highest.max(boundary));
    }

    /// Whether a later run could confirm it: by its frames, or else by the database's contents.
    pub fn is_provable(&self) -> bool {
        self.log.is_some() || self.fingerprint.is_some()
    }

    /// Whether it has a newer file stamp than `older`, which makes it quicker to confirm.
    pub fn renews(&self, older: &Self) -> bool {
        self.fingerprint
            .zip(older.fingerprint)
            .is_some_and(|(this, that)| this.stamp.is_some() && this.stamp != that.stamp)
    }

    /// Whether the source is in the same state here as at `goal`.
    #[inline]
    pub fn stands_at(&self, goal: &Self, single_writer: bool) -> bool {
        // With one writer, a generation's last commit and the base after it are the same state.
        self.order(goal) == Some(Ordering::Equal)
            || (self.log.is_some() && self.log == goal.log)
            || (single_writer && self.is_at_base() && self.highest == goal.highest)
    }

    fn is_at_base(&self) -> bool {
        self.boundary == Some(self.highest)
    }

    /// What starts the tag that may follow the text form, and says what a stream had hidden there.
    pub const TAG_START: &str = "-h";

    /// What [`write`](Self::write) needs.
    pub const TEXT_ROOM: usize = 1 + 8 * 17;

    /// Writes the text form, a version and hex fields, and returns its length. This runs for every transaction, hence
    /// no `fmt`.
    #[inline(always)]
    pub fn write(&self, out: &mut [u8]) -> usize {
        let mut len = 1;
        write_field(self.log.map(|log| log.salt.0), out, &mut len);
        write_field(self.log.map(|log| log.offset), out, &mut len);
        write_field(self.log.map(|log| log.checksum.into()), out, &mut len);
        write_field(self.boundary.map(|boundary| boundary.0), out, &mut len);
        write_field(Some(self.highest.0), out, &mut len);
        write_field(self.fingerprint.map(|fingerprint| fingerprint.digest), out, &mut len);
        let extended =
            self.fingerprint.filter(|known| known.scope != Scope::ALL || known.stamp.is_some());
        if let Some(Fingerprint { scope, stamp, .. }) = extended {
            write_field(Some(scope.0), out, &mut len);
            stamp.into_iter().for_each(|stamp| write_field(Some(stamp.0), out, &mut len));
        }
        out[0] = if extended.is_some() { EXTENDED_VERSION } else { VERSION }.as_bytes()[0];
        len
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.split_once(Self::TAG_START).map_or(text, |(position, _)| position);
        let (version, fields) = text.split_once('-')?;
        let fields = fields.split('-').map(|field| match field {
            ABSENT => Some(None),
            digits => u64::from_str_radix(digits, 16).ok().map(Some),
        });
        let fields: Vec<Option<u64>> = fields.take(9).collect::<Option<_>>()?;
        let (&[salt, offset, checksum, boundary, highest, digest], rest) =
            fields.split_first_chunk()?;
        let (scope, stamp) = match (version, rest) {
            (VERSION, []) => (Scope::ALL, None),
            (EXTENDED_VERSION, &[Some(tables)]) if digest.is_some() => (Scope(tables), None),
            (EXTENDED_VERSION, &[Some(tables), Some(stamp)]) if digest.is_some() => {
                (Scope(tables), Some(RestStamp(stamp)))
            }
            _ => return None,
        };
        let fingerprint = digest.map(|digest| Fingerprint { digest, scope, stamp });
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

/// Writes a dash and up to 16 digits after the first `len` bytes.
#[inline(always)]
fn write_field(field: Option<u64>, out: &mut [u8], len: &mut usize) {
    let out = &mut out[*len..][..17];
    out[0] = b'-';
    let Some(value) = field else {
        out[1] = ABSENT.as_bytes()[0];
        return *len += 2;
    };
    let unused = (value | 1).leading_zeros() / 4;
    let shifted = value << (4 * unused);
    out[1..9].copy_from_slice(&hex_digits((shifted >> 32) as u32));
    if unused < 8 {
        out[9..17].copy_from_slice(&hex_digits(shifted as u32));
    }
    *len += 17 - unused as usize;
}

/// Spreads the eight nibbles over the bytes of a word, and makes digits of them all at once.
#[inline(always)]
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
        let mut text = [0; Self::TEXT_ROOM];
        let len = self.write(&mut text);
        f.pad(&String::from_utf8_lossy(&text[..len]))
    }
}

/// The text is not a [`Position`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, thiserror::Error)]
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

#[cfg(test)]
mod tests {
    use super::Ordering::{Equal, Greater, Less};
    use super::*;

    #[test]
    fn positions_are_ordered_as_far_as_they_tell() {
        let cases = [
            ("within a log, whatever the commits", "a-100-1-5-9-x", "a-200-2-5-9-x", Some(Less)),
            ("with and without the database", "a-100-1-x-9-x", "a-100-1-5-9-x", Some(Equal)),
            ("an overwritten frame", "a-100-1-5-9-x", "a-100-2-5-9-x", None),
            ("a generation's end and the next base", "a-200-2-5-9-x", "x-x-x-9-9-7", Some(Less)),
            ("a snapshot over an uncut log", "a-38-0-9-9-x", "a-200-2-5-9-x", Some(Greater)),
            ("a checkpoint with nothing to do", "a-38-0-9-9-x", "b-38-1-9-9-x", Some(Equal)),
            ("later generations", "a-200-2-5-9-x", "b-100-3-c-e-x", Some(Less)),
            ("logs by themselves", "a-200-2-x-9-x", "b-100-3-x-9-x", None),
        ];
        for (case, first, second, order) in cases {
            let [first, second]: [Position; 2] =
                [first, second].map(|fields| format!("1-{fields}").parse().unwrap());
            assert_eq!(first.order(&second), order, "{case}");
            assert_eq!(second.order(&first), order.map(Ordering::reverse), "{case}");
        }
    }
}
