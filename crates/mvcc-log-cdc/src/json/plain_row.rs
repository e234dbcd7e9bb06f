//! The commonest event, written from text that is prepared for each table. A test holds it equal to the general path.

use mvcc_log_format::Value;

use super::names::{Padded, TableNames};
use super::text::{self, Integer, Sink};
use crate::{RowAction, RowChange, Table};

/// A power of two, so that masking an offset shows the compiler that a block fits.
const LINE_LEN: usize = 16 * 1024;
const LONGEST_BLOCK: usize = 64;
/// More than any number takes, or the quotes around a text.
const ROOM_PER_VALUE: usize = 32;

/// A table's events, with gaps for the rowid and the values.
#[derive(Debug)]
pub(super) struct Template {
    /// Up to the rowid, for a read, an insert and an update.
    heads: [Padded<LONGEST_BLOCK>; 3],
    /// Up to the rowid as the key, if it is that.
    key: Option<Padded>,
    /// Up to each value.
    columns: Vec<Padded>,
    /// Enough for an event besides the bytes of its texts.
    room: usize,
}

impl Template {
    /// `None` unless the columns are known, and the key is the rowid or absent.
    pub(super) fn new(table: &Table, name: &str, columns: &[String]) -> Option<Self> {
        let (first, others) = columns.split_first()?;
        let (key, first) = match table.rowid_alias() {
            Some(alias) => {
                let key = Padded::new(&format!(r#","key":{{{}"#, columns[alias]));
                (Some(key), format!(r#"}},"row":{{{first}"#))
            }
            None if table.key().is_empty() => (None, format!(r#","row":{{{first}"#)),
            None => return None,
        };
        let heads = [RowAction::Read, RowAction::Insert, RowAction::Update].map(|action| {
            Padded::new(&format!(r#"{{"op":"{}","table":{name},"rowid":"#, action.as_str()))
        });
        let columns = std::iter::once(first).chain(others.iter().map(|other| format!(",{other}")));
        let columns: Vec<Padded> = columns.map(|column| Padded::new(&column)).collect();
        let gaps = columns.iter().chain(&key).map(|text| text.len() + ROOM_PER_VALUE);
        let room = heads[1].len() + ROOM_PER_VALUE + gaps.sum::<usize>() + LONGEST_BLOCK;
        Some(Self { heads, key, columns, room })
    }
}

/// Where events are put together.
#[derive(Debug)]
pub(super) struct PlainRows {
    line: Box<[u8; LINE_LEN + LONGEST_BLOCK]>,
}

impl PlainRows {
    pub(super) fn new() -> Self {
        Self { line: Box::new([0; _]) }
    }

    /// The event for a written row of moderate size, which has only NULLs, finite numbers and text that needs no
    /// escapes. `None` for any other.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        row: &RowChange<'_>,
        names: &TableNames,
        commit_ts: &Integer<u64>,
    ) -> Option<&[u8]> {
        let (template, record) = (names.template.as_ref()?, row.record?);
        // A shorter record takes defaults, whose length is not counted here.
        if template.room + record.as_bytes().len() > LINE_LEN
            || record.len() != template.columns.len()
            || row.old.is_some()
        {
            return None;
        }
        let mut line = Line { bytes: &mut self.line, len: 0 };
        let head = match row.action() {
            RowAction::Read => &template.heads[0],
            RowAction::Update => &template.heads[2],
            _ => &template.heads[1],
        };
        head.write(&mut line);
        let rowid = Integer::new(row.rowid().0);
        rowid.write(&mut line);
        if let Some(key) = &template.key {
            key.write(&mut line);
            rowid.write(&mut line);
        }
        let mut values = row.values()?;
        for before in &template.columns {
            before.write(&mut line);
            match values.next()? {
                Value::Null => line.put_block(b"null", 4),
                Value::Integer(integer) if integer == row.rowid().0 => rowid.write(&mut line),
                Value::Integer(integer) => text::integer(integer, &mut line),
                Value::Real(real) if real.is_finite() => text::real(real, &mut line),
                Value::Text(bytes) if text::is_plain(bytes) => {
                    line.put_block(b"\"", 1);
                    line.put(bytes);
                    line.put_block(b"\"", 1);
                }
                _ => return None,
            }
        }
        line.put_block(br#"},"commit_ts":.."#, 14);
        commit_ts.write(&mut line);
        line.put_block(b"}", 1);
        let len = line.len;
        self.line.get(..len)
    }
}

/// Whoever makes one has seen to it that the whole line fits.
struct Line<'a> {
    bytes: &'a mut [u8; LINE_LEN + LONGEST_BLOCK],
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
        self.bytes[self.len % LINE_LEN..][..N].copy_from_slice(block);
        self.len += used;
    }
}
