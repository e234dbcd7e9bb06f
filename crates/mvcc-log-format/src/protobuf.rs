//! The protobuf wire format, borrowed. prost cannot borrow, so the hot path uses this; tests hold the two equal.

use std::num::NonZeroUsize;

use crate::FormatError;

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const BYTES: u64 = 2;
const GROUP_START: u64 = 3;
const GROUP_END: u64 = 4;
const FIXED32: u64 = 5;

/// prost's recursion limit.
const MAX_GROUP_DEPTH: u32 = 100;

#[derive(Clone, Copy)]
pub(crate) enum Wire<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
    /// A wire type that no known field has.
    Other,
}

impl<'a> Wire<'a> {
    #[inline]
    pub(crate) fn varint(self) -> Result<u64, FormatError> {
        if let Self::Varint(value) = self { Ok(value) } else { Err(FormatError::Protobuf) }
    }

    #[inline]
    pub(crate) fn bytes(self) -> Result<&'a [u8], FormatError> {
        if let Self::Bytes(bytes) = self { Ok(bytes) } else { Err(FormatError::Protobuf) }
    }
}

/// Takes the next field's number and value off `message`.
#[inline(always)]
pub(crate) fn take_field<'a>(message: &mut &'a [u8]) -> Result<(u64, Wire<'a>), FormatError> {
    let field = take_key(message).and_then(|key| Some((key >> 3, take_value(message, key, 0)?)));
    field.ok_or(FormatError::Protobuf)
}

#[inline(always)]
fn take_key(message: &mut &[u8]) -> Option<u64> {
    take_varint(message).filter(|key| (8..=u64::from(u32::MAX)).contains(key))
}

#[inline(always)]
fn take_value<'a>(message: &mut &'a [u8], key: u64, depth: u32) -> Option<Wire<'a>> {
    match key & 7 {
        VARINT => take_varint(message).map(Wire::Varint),
        BYTES => take_delimited(message).map(Wire::Bytes),
        FIXED64 => message.split_off(..8).map(|_| Wire::Other),
        FIXED32 => message.split_off(..4).map(|_| Wire::Other),
        GROUP_START if depth < MAX_GROUP_DEPTH => {
            *message = after_group(message, key >> 3, depth + 1)?;
            Some(Wire::Other)
        }
        _ => None,
    }
}

/// Takes the message by value, so that its callers can keep theirs in registers.
#[cold]
fn after_group(mut message: &[u8], number: u64, depth: u32) -> Option<&[u8]> {
    loop {
        let key = take_key(&mut message)?;
        if key & 7 == GROUP_END {
            return (key >> 3 == number).then_some(message);
        }
        take_value(&mut message, key, depth)?;
    }
}

#[inline(always)]
pub(crate) fn take_delimited<'a>(message: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_varint(message)?).ok()?;
    message.split_off(..length)
}

#[inline(always)]
pub(crate) fn take_varint(message: &mut &[u8]) -> Option<u64> {
    let low = |byte: u8| u64::from(byte & 0x7f);
    let value;
    (value, *message) = match **message {
        [a @ ..0x80, ref rest @ ..] => (a.into(), rest),
        [a, b @ ..0x80, ref rest @ ..] => (low(a) | low(b) << 7, rest),
        [a, b, c @ ..0x80, ref rest @ ..] => (low(a) | low(b) << 7 | low(c) << 14, rest),
        [a, b, c, d @ ..0x80, ref rest @ ..] => {
            (low(a) | low(b) << 7 | low(c) << 14 | low(d) << 21, rest)
        }
        [a, b, c, d, e @ ..0x80, ref rest @ ..] => {
            (low(a) | low(b) << 7 | low(c) << 14 | low(d) << 21 | low(e) << 28, rest)
        }
        _ => parse_long(message)
            .and_then(|(value, length)| Some((value, message.get(length.get()..)?)))?,
    };
    Some(value)
}

#[inline(never)]
fn parse_long(bytes: &[u8]) -> Option<(u64, NonZeroUsize)> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return (index < 9 || byte <= 1).then_some((value, NonZeroUsize::new(index + 1)?));
        }
    }
    None
}

#[inline]
pub(crate) fn varint_len(value: u64) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub(crate) fn put_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// The one-byte key of a varint field numbered below 16.
pub(crate) const fn varint_key(number: u64) -> u8 {
    (number << 3 | VARINT) as u8
}

#[inline]
pub(crate) fn put_varint_field(number: u64, value: u64, out: &mut Vec<u8>) {
    out.push(varint_key(number));
    put_varint(value, out);
}

/// Starts a length-delimited field; the caller appends `length` bytes.
#[inline]
pub(crate) fn put_bytes_prefix(number: u64, length: usize, out: &mut Vec<u8>) {
    put_varint(number << 3 | BYTES, out);
    put_varint(length as u64, out);
}

#[inline]
pub(crate) fn put_bytes_field(number: u64, bytes: &[u8], out: &mut Vec<u8>) {
    put_bytes_prefix(number, bytes.len(), out);
    out.extend_from_slice(bytes);
}

#[inline]
pub(crate) fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

#[inline]
pub(crate) fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}
