//! Every version of a position's text form: a version, and then hex fields with a dash before each.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use mvcc_log_format::{CommitTs, Position as LogPosition, Salt};

use super::Position;
use crate::database::{Fingerprint, Scope, StatusDigest};

/// Salt, offset, checksum, boundary, highest commit and digest. It is written whenever those say everything.
const VERSION: &str = "1";
/// The fields of version 1, the digest's scope, and the file's stamp if there is one.
const EXTENDED_VERSION: &str = "2";
/// The fields of version 1, the mark, and then those that version 2 adds if they are needed.
const MARKED_VERSION: &str = "3";
const ABSENT: &str = "x";

#[doc(hidden)]
impl Position {
    /// What starts the tag that may follow the text form, and says what a stream had hidden there.
    pub const TAG_START: &str = "-h";

    /// What [`write`](Self::write) needs.
    pub const TEXT_ROOM: usize = 1 + 9 * 17;

    /// Writes the text form and returns its length. This runs for every transaction, hence no `fmt`.
    #[inline(always)]
    pub fn write(&self, out: &mut [u8]) -> usize {
        let mut len = 1;
        write_field(self.log.map(|log| log.salt.0), out, &mut len);
        write_field(self.log.map(|log| log.offset), out, &mut len);
        write_field(self.log.map(|log| log.checksum.into()), out, &mut len);
        write_field(self.boundary.map(|boundary| boundary.0), out, &mut len);
        write_field(Some(self.highest.0), out, &mut len);
        write_field(self.fingerprint.map(|fingerprint| fingerprint.digest), out, &mut len);
        self.mark.into_iter().for_each(|mark| write_field(Some(mark.get().into()), out, &mut len));
        let extended =
            self.fingerprint.filter(|known| known.scope != Scope::ALL || known.stamp.is_some());
        if let Some(Fingerprint { scope, stamp, .. }) = extended {
            write_field(Some(scope.0), out, &mut len);
            stamp.into_iter().for_each(|stamp| write_field(Some(stamp.0), out, &mut len));
        }
        let version = match (self.mark, extended) {
            (None, None) => VERSION,
            (None, Some(_)) => EXTENDED_VERSION,
            (Some(_), _) => MARKED_VERSION,
        };
        out[0] = version.as_bytes()[0];
        len
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.split_once(Self::TAG_START).map_or(text, |(position, _)| position);
        let (version, fields) = text.split_once('-')?;
        let fields = fields.split('-').map(|field| match field {
            ABSENT => Some(None),
            digits => u64::from_str_radix(digits, 16).ok().map(Some),
        });
        let fields: Vec<Option<u64>> = fields.take(10).collect::<Option<_>>()?;
        let (&[salt, offset, checksum, boundary, highest, digest], rest) =
            fields.split_first_chunk()?;
        let (mark, version, rest) = match (version, rest) {
            (MARKED_VERSION, &[Some(mark), ref rest @ ..]) => {
                let mark = NonZeroU32::new(mark.try_into().ok()?)?;
                (Some(mark), if rest.is_empty() { VERSION } else { EXTENDED_VERSION }, rest)
            }
            _ => (None, version, rest),
        };
        let (scope, stamp) = match (version, rest) {
            (VERSION, []) => (Scope::ALL, None),
            (EXTENDED_VERSION, &[Some(tables)]) if digest.is_some() => (Scope(tables), None),
            (EXTENDED_VERSION, &[Some(tables), Some(stamp)]) if digest.is_some() => {
                (Scope(tables), Some(StatusDigest(stamp)))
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
            mark,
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
