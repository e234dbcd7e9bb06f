//! The extension block and the portable metadata in it: a borrowed [`PortableTxn`](crate::wire::PortableTxn).

use crate::frame::le_bytes;
use crate::protobuf::{self, take_field, varint_key, varint_len};
use crate::{CommitTs, FormatError};

/// Type, flags and length.
pub(crate) const RECORD_HEADER_LEN: usize = 8;
const PORTABLE_RECORD: u16 = 1;

const END_OFFSET: u64 = 1;
const COMMIT_TS: u64 = 2;
const STRING: u64 = 12;
const OBJECT: u64 = 13;
const META: u64 = 14;

/// Checks a block of `record_count` records and returns its `PortableTxn` message, if it has one.
#[inline(always)]
pub fn find_message(mut block: &[u8], record_count: u32) -> Result<Option<&[u8]>, FormatError> {
    let mut message = None;
    for _ in 0..record_count {
        let (header, rest) =
            block.split_first_chunk::<RECORD_HEADER_LEN>().ok_or(FormatError::ExtensionBlock)?;
        if u16::from_le_bytes(le_bytes(header, 2)) != 0 {
            return Err(FormatError::ExtensionFlags);
        }
        let mut record;
        (record, block) = rest
            .split_at_checked(record_len(header) as usize)
            .ok_or(FormatError::ExtensionBlock)?;
        if u16::from_le_bytes(le_bytes(header, 0)) == PORTABLE_RECORD {
            let found = protobuf::take_delimited(&mut record).ok_or(FormatError::Protobuf)?;
            if !record.is_empty() || message.replace(found).is_some() {
                return Err(FormatError::ExtensionBlock);
            }
        }
    }
    if block.is_empty() { Ok(message) } else { Err(FormatError::ExtensionBlock) }
}

#[inline]
pub(crate) fn record_len(header: &[u8; RECORD_HEADER_LEN]) -> u32 {
    u32::from_le_bytes(le_bytes(header, 4))
}

/// The two fields of a `PortableTxn` that differ in every frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    /// The file offset of the frame's end.
    pub end_offset: u64,
    /// The frame's commit timestamp.
    pub commit_ts: CommitTs,
}

impl Stamp {
    /// Splits the stamp off a message that starts with it, as the engine's do. The rest mostly repeats from
    /// frame to frame, and comparing it is cheaper than decoding it.
    #[inline(always)]
    pub fn split(mut message: &[u8]) -> Option<(Self, &[u8])> {
        message = message.strip_prefix(&[varint_key(END_OFFSET)])?;
        let end_offset = protobuf::take_varint(&mut message)?;
        message = message.strip_prefix(&[varint_key(COMMIT_TS)])?;
        let stamp = Self { end_offset, commit_ts: CommitTs(protobuf::take_varint(&mut message)?) };
        Some((stamp, message))
    }

    /// The length of a block with this stamp and `fields_len` bytes of further fields.
    #[inline]
    pub fn block_len(&self, fields_len: usize) -> usize {
        let message_len = self.message_len(fields_len);
        RECORD_HEADER_LEN + varint_len(message_len as u64) + message_len
    }

    /// Appends a block of one record: this stamp, then `fields` as [`Field::encode`] wrote them.
    #[inline]
    pub fn encode_block(&self, fields: &[u8], out: &mut Vec<u8>) -> Result<(), FormatError> {
        let record_len = u32::try_from(self.block_len(fields.len()) - RECORD_HEADER_LEN)
            .map_err(|_| FormatError::ExtensionBlock)?;
        out.extend_from_slice(
            &(u64::from(record_len) << 32 | u64::from(PORTABLE_RECORD)).to_le_bytes(),
        );
        protobuf::put_varint(self.message_len(fields.len()) as u64, out);
        protobuf::put_varint_field(END_OFFSET, self.end_offset, out);
        protobuf::put_varint_field(COMMIT_TS, self.commit_ts.0, out);
        out.extend_from_slice(fields);
        Ok(())
    }

    #[inline]
    fn message_len(&self, fields_len: usize) -> usize {
        2 + varint_len(self.end_offset) + varint_len(self.commit_ts.0) + fields_len
    }
}

/// One field of a `PortableTxn`. References are indexes into the message's strings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field<'a> {
    /// The file offset of the frame's end.
    EndOffset(u64),
    /// The frame's commit timestamp.
    CommitTs(CommitTs),
    /// The next entry of the string table.
    String(&'a [u8]),
    /// An entry of the object map.
    Object {
        /// The table id, not yet checked for range.
        id: i64,
        /// Its name.
        name_ref: u64,
    },
    /// An entry of the transaction's metadata.
    Meta {
        /// The key.
        key_ref: u64,
        /// The value.
        value_ref: u64,
    },
}

impl<'a> Field<'a> {
    /// Takes the next known field off `message`, skipping unknown ones; `None` at its end.
    pub fn take(message: &mut &'a [u8]) -> Result<Option<Self>, FormatError> {
        while !message.is_empty() {
            return Ok(Some(match take_field(message)? {
                (END_OFFSET, value) => Self::EndOffset(value.varint()?),
                (COMMIT_TS, value) => Self::CommitTs(CommitTs(value.varint()?)),
                (STRING, value) => Self::String(value.bytes()?),
                (OBJECT, value) => {
                    let (id, name_ref) = parse_pair(value.bytes()?)?;
                    Self::Object { id: protobuf::unzigzag(id), name_ref }
                }
                (META, value) => {
                    let (key_ref, value_ref) = parse_pair(value.bytes()?)?;
                    Self::Meta { key_ref, value_ref }
                }
                _ => continue,
            }));
        }
        Ok(None)
    }

    /// Appends the field, with zeros written out as the engine does.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::EndOffset(offset) => protobuf::put_varint_field(END_OFFSET, offset, out),
            Self::CommitTs(ts) => protobuf::put_varint_field(COMMIT_TS, ts.0, out),
            Self::String(bytes) => protobuf::put_bytes_field(STRING, bytes, out),
            Self::Object { id, name_ref } => put_pair(OBJECT, protobuf::zigzag(id), name_ref, out),
            Self::Meta { key_ref, value_ref } => put_pair(META, key_ref, value_ref, out),
        }
    }
}

/// `ObjectMap` and `MetaField` are both two varints, numbered 1 and 2.
fn parse_pair(mut message: &[u8]) -> Result<(u64, u64), FormatError> {
    let mut pair = (0, 0);
    while !message.is_empty() {
        match take_field(&mut message)? {
            (1, value) => pair.0 = value.varint()?,
            (2, value) => pair.1 = value.varint()?,
            _ => {}
        }
    }
    Ok(pair)
}

#[inline]
fn put_pair(number: u64, first: u64, second: u64, out: &mut Vec<u8>) {
    protobuf::put_bytes_prefix(number, 2 + varint_len(first) + varint_len(second), out);
    protobuf::put_varint_field(1, first, out);
    protobuf::put_varint_field(2, second, out);
}
