use crate::{FormatError, varint};

/// One SQLite value, borrowed from its record.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    /// NULL.
    Null,
    /// An integer.
    Integer(i64),
    /// A real. Never NaN, which SQLite reads as NULL.
    Real(f64),
    /// Text. SQLite does not enforce UTF-8, so this is bytes.
    Text(&'a [u8]),
    /// A blob.
    Blob(&'a [u8]),
}

/// A well-formed SQLite record: a row or an index key.
#[derive(Debug, Clone, Copy, Eq)]
pub struct Record<'a> {
    bytes: &'a [u8],
    // 32 bits are enough for any header and keep an `Op` small.
    header_len: u32,
    /// 0 until the values have been counted.
    value_count: u32,
}

impl PartialEq for Record<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl<'a> Record<'a> {
    /// Checks that `bytes` are exactly one record.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FormatError> {
        Self::check(bytes).ok_or(FormatError::Record)
    }

    /// Wraps bytes that have passed [`parse`](Self::parse) before, without checking their types again.
    #[doc(hidden)]
    #[inline(always)]
    pub fn parse_again(bytes: &'a [u8]) -> Result<Self, FormatError> {
        match varint::parse(bytes).map(|(header_len, _)| u32::try_from(header_len)) {
            Some(Ok(header_len)) if header_len as usize <= bytes.len() => {
                Ok(Self { bytes, header_len, value_count: 0 })
            }
            _ => Err(FormatError::Record),
        }
    }

    #[inline(always)]
    fn check(bytes: &'a [u8]) -> Option<Self> {
        let (header_len, after) = varint::parse(bytes)?;
        let header_len = u32::try_from(header_len).ok()?;
        let mut types = bytes.get(bytes.len() - after.len()..header_len as usize)?;
        let mut total = u64::from(header_len);
        let mut value_count = types.len() as u32;
        while let [first, rest @ ..] = types {
            let length = SHORT_LENS[usize::from(*first)];
            if length != NOT_SHORT {
                (total, types) = (total + u64::from(length), rest);
            } else {
                let (serial_type, rest) = varint::parse(types)?;
                value_count -= (types.len() - rest.len() - 1) as u32;
                total = total
                    .checked_add(content_len(serial_type))
                    .filter(|&total| total <= bytes.len() as u64)?;
                types = rest;
            }
        }
        (total == bytes.len() as u64).then_some(Self { bytes, header_len, value_count })
    }

    /// Appends `values` to `out` as a record, each in its shortest form, and returns that record.
    pub fn encode<'v, I>(values: I, out: &'a mut Vec<u8>) -> Self
    where
        I: IntoIterator<Item = Value<'v>>,
        I::IntoIter: Clone,
    {
        let values = values.into_iter();
        let start = out.len();
        let (types_len, value_count) = values.clone().fold((0, 0), |(length, count), value| {
            (length + varint::len(serial_type(value)), count + 1)
        });
        // The header's length counts its own varint.
        let own_len = varint::len((types_len + varint::len(types_len as u64 + 1)) as u64);
        let header_len = types_len + own_len;
        varint::encode(header_len as u64, out);
        values.clone().for_each(|value| varint::encode(serial_type(value), out));
        for value in values {
            match value {
                Value::Null => {}
                Value::Integer(integer) => {
                    let width = content_len(serial_type(value)) as usize;
                    out.extend_from_slice(&integer.to_be_bytes()[8 - width..]);
                }
                Value::Real(real) => out.extend_from_slice(&real.to_be_bytes()),
                Value::Text(bytes) | Value::Blob(bytes) => out.extend_from_slice(bytes),
            }
        }
        Self { bytes: &out[start..], header_len: header_len as u32, value_count }
    }

    /// The stored form.
    #[inline]
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        if self.value_count == 0 { self.values().count() } else { self.value_count as usize }
    }

    /// Whether the record has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The values, in order.
    #[inline(always)]
    pub fn values(&self) -> Values<'a> {
        let (header, contents) = self.bytes.split_at(self.header_len as usize);
        Values { types: varint::parse(header).map_or(&[], |(_, types)| types), contents }
    }

    /// The value at `index`, found by walking the values before it.
    #[inline]
    pub fn get(&self, index: usize) -> Option<Value<'a>> {
        self.values().nth(index)
    }
}

/// The values of a [`Record`].
#[derive(Debug, Clone)]
pub struct Values<'a> {
    types: &'a [u8],
    contents: &'a [u8],
}

impl<'a> Iterator for Values<'a> {
    type Item = Value<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Value<'a>> {
        self.next_into(|value| value)
    }
}

impl<'a> Values<'a> {
    /// Gives the next value to `take`. Inlined for each storage class, that needs no second branch on the class.
    #[doc(hidden)]
    #[inline(always)]
    pub fn next_into<T>(&mut self, take: impl FnOnce(Value<'a>) -> T) -> Option<T> {
        let (&first, rest) = self.types.split_first()?;
        let (serial_type, length);
        (serial_type, length, self.types) = match SHORT_LENS[usize::from(first)] {
            NOT_SHORT => {
                let (serial_type, rest) = varint::parse(self.types)?;
                (serial_type, content_len(serial_type) as usize, rest)
            }
            length => (first.into(), length.into(), rest),
        };
        let (from_here, content) = (self.contents, self.contents.split_off(..length)?);
        Some(match serial_type {
            12.. if serial_type % 2 == 0 => take(Value::Blob(content)),
            12.. => take(Value::Text(content)),
            0 => take(Value::Null),
            7 => match f64::from_be_bytes(*content.first_chunk()?) {
                real if real.is_nan() => take(Value::Null),
                real => take(Value::Real(real)),
            },
            _ => take(Value::Integer(match length {
                0 => serial_type as i64 - 8,
                _ => signed_big_endian(from_here, length),
            })),
        })
    }
}

/// The integer in the first `length` bytes, which are 1 to 8. Reading past them saves a branch on the length.
#[inline(always)]
fn signed_big_endian(bytes: &[u8], length: usize) -> i64 {
    let word = match bytes.first_chunk() {
        Some(word) => i64::from_be_bytes(*word),
        None => bytes.iter().rev().fold(0, |word, &byte| word >> 8 | u64::from(byte) << 56) as i64,
    };
    word >> (64 - 8 * length)
}

/// The content length for each serial type of one byte, which most are.
const SHORT_LENS: [u8; 256] = {
    let (mut lens, mut serial_type) = ([NOT_SHORT; 256], 0);
    while serial_type < 0x80 {
        if content_len(serial_type) < NOT_SHORT as u64 {
            lens[serial_type as usize] = content_len(serial_type) as u8;
        }
        serial_type += 1;
    }
    lens
};
const NOT_SHORT: u8 = u8::MAX;

/// The reserved types 10 and 11 get a length that no record has, so the sum rejects them.
#[inline]
const fn content_len(serial_type: u64) -> u64 {
    const FIXED: [u64; 12] = [0, 1, 2, 3, 4, 6, 8, 8, 0, 0, u64::MAX, u64::MAX];
    if serial_type < 12 { FIXED[serial_type as usize] } else { (serial_type - 12) / 2 }
}

#[inline]
fn serial_type(value: Value<'_>) -> u64 {
    match value {
        Value::Null => 0,
        Value::Integer(0) => 8,
        Value::Integer(1) => 9,
        Value::Integer(integer) => match if integer < 0 { !integer } else { integer } {
            ..0x80 => 1,
            0x80..0x8000 => 2,
            0x8000..0x80_0000 => 3,
            0x80_0000..0x8000_0000 => 4,
            0x8000_0000..0x8000_0000_0000 => 5,
            _ => 6,
        },
        Value::Real(_) => 7,
        Value::Blob(bytes) => bytes.len() as u64 * 2 + 12,
        Value::Text(bytes) => bytes.len() as u64 * 2 + 13,
    }
}
