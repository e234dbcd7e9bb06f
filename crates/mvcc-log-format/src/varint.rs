//! SQLite's variable-length integers: big-endian, seven bits a byte, and eight in a ninth.

use std::num::NonZeroUsize;

/// Splits a varint off the front of `bytes`; `None` if they end before it does.
#[inline(always)]
pub fn parse(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let low = |byte: u8| u64::from(byte & 0x7f);
    match *bytes {
        [a @ ..0x80, ref rest @ ..] => Some((a.into(), rest)),
        [a, b @ ..0x80, ref rest @ ..] => Some((low(a) << 7 | low(b), rest)),
        [a, b, c @ ..0x80, ref rest @ ..] => Some((low(a) << 14 | low(b) << 7 | low(c), rest)),
        [a, b, c, d @ ..0x80, ref rest @ ..] => {
            Some((low(a) << 21 | low(b) << 14 | low(c) << 7 | low(d), rest))
        }
        _ => {
            parse_long(bytes).and_then(|(value, length)| Some((value, bytes.get(length.get()..)?)))
        }
    }
}

/// The value and its length. They come back in registers, so that the short cases need no memory either.
#[inline(never)]
fn parse_long(bytes: &[u8]) -> Option<(u64, NonZeroUsize)> {
    let mut value = 0;
    for (length, &byte) in (1..).zip(bytes) {
        value = if length == 9 {
            value << 8 | u64::from(byte)
        } else {
            value << 7 | u64::from(byte & 0x7f)
        };
        if length == 9 || byte < 0x80 {
            return Some((value, NonZeroUsize::new(length)?));
        }
    }
    None
}

/// The length of the shortest encoding of `value`.
#[inline]
pub fn len(value: u64) -> usize {
    ((value | 1).ilog2() as usize / 7 + 1).min(9)
}

/// Appends the shortest encoding of `value`.
#[inline]
pub fn encode(value: u64, out: &mut Vec<u8>) {
    if value < 0x80 {
        return out.push(value as u8);
    }
    let length = len(value);
    let last_bits = if length == 9 { 8 } else { 7 };
    let leading = value >> last_bits;
    out.extend((0..length - 1).rev().map(|group| (leading >> (7 * group)) as u8 | 0x80));
    out.push((value & ((1 << last_bits) - 1)) as u8);
}

/// Splits off a varint length and that many bytes.
#[inline(always)]
pub(crate) fn parse_prefixed(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = parse(bytes)?;
    rest.split_at_checked(usize::try_from(length).ok()?)
}
