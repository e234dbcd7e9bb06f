use crate::frame::le_bytes;
use crate::{DeleteIdentity, FormatError, Record, Rowid, TableId, varint};

const UPSERT_ROW: u8 = 0;
const DELETE_ROW: u8 = 1;
const UPSERT_INDEX: u8 = 2;
const DELETE_INDEX: u8 = 3;
const HEADER: u8 = 4;

const BTREE_RESIDENT: u8 = 1;
const HAS_EXTENSION: u8 = 2;

/// Tag, flags and table id.
const FIXED_LEN: usize = 6;

/// One recovery op, borrowed from its frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Op<'a> {
    /// The table or index; [`TableId::NONE`] for a header op.
    pub table: TableId,
    /// Whether the row was already in the database file's b-tree.
    pub btree_resident: bool,
    /// What the op does.
    pub body: OpBody<'a>,
    /// Protobuf bytes that recovery ignores; empty if there are none.
    pub extension: &'a [u8],
}

/// What an [`Op`] does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpBody<'a> {
    /// Writes a table row. Directly after a delete of the same rowid, the two are an update.
    UpsertRow {
        /// The row's rowid.
        rowid: Rowid,
        /// The row's stored columns.
        record: Record<'a>,
    },
    /// Deletes a table row.
    DeleteRow {
        /// The row's rowid.
        rowid: Rowid,
    },
    /// Writes an index entry: the indexed values, then the rowid.
    UpsertIndex(Record<'a>),
    /// Deletes an index entry.
    DeleteIndex(Record<'a>),
    /// Replaces the database header.
    Header(DatabaseHeader<'a>),
}

impl<'a> Op<'a> {
    /// The most bytes that stand before an op's payload, or between it and its extension.
    pub(crate) const MAX_PREFIX_LEN: usize = FIXED_LEN + 9;

    /// An op without flags or extension.
    #[inline]
    pub const fn new(table: TableId, body: OpBody<'a>) -> Self {
        Self { table, btree_resident: false, body, extension: &[] }
    }

    /// Splits one op off the front of `bytes`, checking its record too.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), FormatError> {
        Self::split::<true>(bytes)
    }

    /// Splits off an op that has passed [`parse`](Self::parse) before, without checking its record again.
    #[doc(hidden)]
    #[inline(always)]
    pub fn parse_again(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), FormatError> {
        Self::split::<false>(bytes)
    }

    #[inline(always)]
    fn split<const IS_NEW: bool>(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), FormatError> {
        let (fixed, rest) = bytes.split_first_chunk::<FIXED_LEN>().ok_or(FormatError::OpLength)?;
        let (tag, flags, table) = check_fixed(fixed)?;
        let (payload, mut rest) = varint::parse_prefixed(rest).ok_or(FormatError::OpLength)?;
        let mut extension: &[u8] = &[];
        if flags & HAS_EXTENSION != 0 {
            (extension, rest) = varint::parse_prefixed(rest).ok_or(FormatError::OpLength)?;
        }
        let body = match tag {
            UPSERT_ROW | DELETE_ROW => {
                let (rowid, record) = varint::parse(payload).ok_or(FormatError::OpLength)?;
                let rowid = Rowid(rowid as i64);
                match tag {
                    UPSERT_ROW => {
                        OpBody::UpsertRow { rowid, record: parse_record::<IS_NEW>(record)? }
                    }
                    // The engine's recovery accepts bytes after a delete's rowid, so they are no error.
                    _ => OpBody::DeleteRow { rowid },
                }
            }
            UPSERT_INDEX => OpBody::UpsertIndex(parse_record::<IS_NEW>(payload)?),
            DELETE_INDEX => OpBody::DeleteIndex(parse_record::<IS_NEW>(payload)?),
            _ => OpBody::Header(DatabaseHeader::parse(payload)?),
        };
        Ok((Self { table, btree_resident: flags & BTREE_RESIDENT != 0, body, extension }, rest))
    }

    /// How many bytes the op that starts `bytes` needs: exact if they hold it all, else a lower bound beyond them.
    pub fn needed_len(bytes: &[u8]) -> Result<u64, FormatError> {
        let Some((length, has_extension)) = Self::payload_end(bytes)? else {
            return Ok(bytes.len() as u64 + 1);
        };
        if !has_extension {
            return Ok(length);
        }
        let after = usize::try_from(length).ok().and_then(|length| bytes.get(length..));
        let extension = after.and_then(prefixed_len);
        Ok(extension.map_or(length.max(bytes.len() as u64).saturating_add(1), |extension| {
            length.saturating_add(extension)
        }))
    }

    /// Where the op's payload ends and whether an extension follows, from its first bytes alone.
    pub(crate) fn payload_end(bytes: &[u8]) -> Result<Option<(u64, bool)>, FormatError> {
        let Some((fixed, rest)) = bytes.split_first_chunk::<FIXED_LEN>() else { return Ok(None) };
        let (_, flags, _) = check_fixed(fixed)?;
        let end = prefixed_len(rest).map(|length| length.saturating_add(FIXED_LEN as u64));
        Ok(end.map(|end| (end, flags & HAS_EXTENSION != 0)))
    }

    /// Appends the stored form.
    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (tag, rowid, bytes): (_, _, &[u8]) = match self.body {
            OpBody::UpsertRow { rowid, record } => (UPSERT_ROW, Some(rowid), record.as_bytes()),
            OpBody::DeleteRow { rowid } => (DELETE_ROW, Some(rowid), &[]),
            OpBody::UpsertIndex(key) => (UPSERT_INDEX, None, key.as_bytes()),
            OpBody::DeleteIndex(key) => (DELETE_INDEX, None, key.as_bytes()),
            OpBody::Header(header) => (HEADER, None, header.0),
        };
        let has_extension = !self.extension.is_empty();
        let flags = u8::from(self.btree_resident) * BTREE_RESIDENT
            + u8::from(has_extension) * HAS_EXTENSION;
        let [a, b, c, d] = self.table.get().to_le_bytes();
        out.extend_from_slice(&[tag, flags, a, b, c, d]);
        let rowid = rowid.map(|rowid| rowid.0 as u64);
        varint::encode((rowid.map_or(0, varint::len) + bytes.len()) as u64, out);
        if let Some(rowid) = rowid {
            varint::encode(rowid, out);
        }
        out.extend_from_slice(bytes);
        if has_extension {
            varint::encode(self.extension.len() as u64, out);
            out.extend_from_slice(self.extension);
        }
    }

    /// What a row delete's extension says about the deleted row. Other ops say nothing.
    #[inline(always)]
    pub fn delete_identity(&self) -> Result<DeleteIdentity<'a>, FormatError> {
        let OpBody::DeleteRow { rowid } = self.body else { return Ok(DeleteIdentity::default()) };
        let identity = DeleteIdentity::parse(self.extension)?;
        match identity.rowid {
            Some(repeated) if repeated != rowid => Err(FormatError::DeleteRowid),
            _ => Ok(identity),
        }
    }
}

#[inline(always)]
fn parse_record<const IS_NEW: bool>(bytes: &[u8]) -> Result<Record<'_>, FormatError> {
    if IS_NEW { Record::parse(bytes) } else { Record::parse_again(bytes) }
}

#[inline(always)]
fn check_fixed(fixed: &[u8; FIXED_LEN]) -> Result<(u8, u8, TableId), FormatError> {
    let (tag, flags, id) = (fixed[0], fixed[1], i32::from_le_bytes(le_bytes(fixed, 2)));
    let valid = match tag {
        ..HEADER => id < 0 && flags <= BTREE_RESIDENT | HAS_EXTENSION,
        HEADER => id == 0 && flags == 0,
        _ => return Err(FormatError::OpTag(tag)),
    };
    if valid { Ok((tag, flags, TableId(id))) } else { Err(FormatError::OpFields) }
}

/// The length of a varint and of the bytes that it announces.
pub(crate) fn prefixed_len(bytes: &[u8]) -> Option<u64> {
    let (length, rest) = varint::parse(bytes)?;
    Some(length.saturating_add((bytes.len() - rest.len()) as u64))
}

/// The first 100 bytes of a SQLite database file, as a header op carries them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DatabaseHeader<'a>(&'a [u8; 100]);

impl<'a> DatabaseHeader<'a> {
    /// The stored length.
    pub const LEN: usize = 100;
    /// The first bytes of every unencrypted database file.
    pub const MAGIC: &'static [u8; 16] = b"SQLite format 3\0";

    /// Checks the length and the magic.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FormatError> {
        let header = bytes.try_into().ok().filter(|_| bytes.starts_with(Self::MAGIC));
        header.map(Self).ok_or(FormatError::DatabaseHeader)
    }

    /// The stored form.
    pub fn as_bytes(&self) -> &'a [u8; 100] {
        self.0
    }
}
