//! The commonest event, written without a growing buffer's bookkeeping. A test holds it equal to the general path.

use mvcc_log_format::Value;

use super::text::{self, Sink};
use super::writer::TableNames;
use crate::{RowAction, RowChange};

pub(super) const SCRATCH_LEN: usize = 16 * 1024;
/// More than the event's fixed text and numbers, and than a number with the block that it is copied in.
const FIXED_ROOM: usize = 256;
const ROOM_PER_VALUE: usize = 32;

struct Line<'a> {
    bytes: &'a mut [u8],
    len: usize,
}

impl Sink for Line<'_> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    #[inline(always)]
    fn put_block<const N: usize>(&mut self, block: &[u8; N], used: usize) {
        self.bytes[self.len..self.len + N].copy_from_slice(block);
        self.len += used;
    }
}

/// The event for a written row of moderate size, whose key is its rowid or absent, and which has only NULLs, finite
/// numbers and text that needs no escapes. `None` for any other.
#[inline(always)]
pub(super) fn write<'a>(
    row: &RowChange<'_>,
    commit_ts: u64,
    scratch: &'a mut [u8],
) -> Option<&'a [u8]> {
    let (table, record) = (row.table(), row.record?);
    let names = TableNames::of(table);
    let room =
        FIXED_ROOM + 2 * names.total_len + ROOM_PER_VALUE * record.len() + record.as_bytes().len();
    let has_plain_key = table.rowid_alias().is_some() || table.key().is_empty();
    // A record of another length takes defaults, or has no column names.
    if room > scratch.len()
        || !has_plain_key
        || record.is_empty()
        || record.len() != names.columns.len()
    {
        return None;
    }
    let mut line = Line { bytes: scratch, len: 0 };
    match row.action() {
        RowAction::Read => line.put(br#"{"op":"read","table":"#),
        RowAction::Update => line.put(br#"{"op":"update","table":"#),
        _ => line.put(br#"{"op":"insert","table":"#),
    }
    names.table.write(0, &mut line);
    line.put(br#","rowid":"#);
    text::integer(row.rowid().0, &mut line);
    if let Some(alias) = table.rowid_alias() {
        line.put(br#","key":{"#);
        names.columns[alias].write(1, &mut line);
        text::integer(row.rowid().0, &mut line);
        line.put(b"}");
    }
    line.put(br#","row":"#);
    let first_comma = line.len;
    for (name, value) in names.columns.iter().zip(row.values()?) {
        name.write(0, &mut line);
        match value {
            Value::Null => line.put(b"null"),
            Value::Integer(integer) => text::integer(integer, &mut line),
            Value::Real(real) if real.is_finite() => text::real(real, &mut line),
            Value::Text(bytes) if text::is_plain(bytes) => {
                line.put(b"\"");
                line.put(bytes);
                line.put(b"\"");
            }
            _ => return None,
        }
    }
    line.bytes[first_comma] = b'{';
    line.put(br#"},"commit_ts":"#);
    text::integer(commit_ts, &mut line);
    line.put(b"}");
    let len = line.len;
    Some(&scratch[..len])
}
