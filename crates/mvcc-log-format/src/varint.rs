//! SQLite's variable-length integers: big-endian, seven bits a byte, and eight in a ninth.

/// Splits a varint off the front of `bytes`; `None` if they end before it does.
#[inline]
pub fn parse(bytes: &[u8]) -> Option<(u64, &[u8])> {
    match *bytes {
        [a, ..] if a < 0x80 => Some((a.into(), &bytes[1..])),
        [a, b, ..] if b < 0x80 => Some((u64::from(a & 0x7f) << 7 | u64::from(b), &bytes[2..])),
        [a, b, c, ..] if c < 0x80 => {
            let value = u64::from(a & 0x7f) << 14 | u64::from(b & 0x7f) << 7 | u64::from(c);
            Some((value, &bytes[3..]))
        }
        _ => parse_long(bytes),
    }
}

fn parse_long(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().enumerate() {
        if index == 8 {
            return Some((value << 8 | u64::from(byte), &bytes[9..]));
        }
        value = value << 7 | u64::from(byte & 0x7f);
        if byte < 0x80 {
            return Some((value, &bytes[index + 1..]));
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
#[inline]
pub(crate) fn parse_prefixed(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = parse(bytes)?;
    rest.split_at_checked(usize::try_from(length).ok()?)
}
