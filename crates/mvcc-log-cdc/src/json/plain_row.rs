//! The commonest event, written from text that is prepared for each table. A test holds it equal to the general path.

use std::sync::Arc;

use mvcc_log_format::{Rowid, Value};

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
    pub(super) fn write<const HAS_OLD_ROW: bool>(
        &mut self,
        row: &RowChange<'_>,
        names: &TableNames,
        commit_ts: &Integer<u64>,
    ) -> Option<&[u8]> {
        let (template, record) = (names.template.as_ref()?, row.record?);
        // A shorter record takes defaults, whose length is not counted here.
        if template.room + record.as_bytes().len() > LINE_LEN
            || record.len() != template.columns.len()
        {
            return None;
        }
        if HAS_OLD_ROW {
            let old = row.old.filter(|old| Arc::ptr_eq(old.table, row.table))?.record;
            let room = 2 * template.room + record.as_bytes().len() + old.as_bytes().len();
            (room <= LINE_LEN && old.len() == record.len()).then_some(())?;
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
            line.value(values.next()?, row.rowid(), &rowid)?;
        }
        if HAS_OLD_ROW {
            line.put_block(br#"},"old_row":..."#, 12);
            for (index, (name, value)) in names.columns.iter().zip(row.old_values()?).enumerate() {
                line.put_block(if index == 0 { b"{" } else { b"," }, 1);
                name.write(&mut line);
                line.value(value, row.rowid(), &rowid)?;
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

impl Line<'_> {
    /// `None` for a value that needs the general path. `digits` are those of `rowid`.
    #[inline(always)]
    fn value(&mut self, value: Value<'_>, rowid: Rowid, digits: &Integer<i64>) -> Option<()> {
        match value {
            Value::Null => self.put_block(b"null", 4),
            Value::Integer(integer) if integer == rowid.0 => digits.write(self),
            Value::Integer(integer) => text::integer(integer, self),
            Value::Real(real) if real.is_finite() => text::real(real, self),
            Value::Text(bytes) if text::is_plain(bytes) => {
                self.put_block(b"\"", 1);
                self.put(bytes);
                self.put_block(b"\"", 1);
            }
            _ => return None,
        }
        Some(())
    }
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
