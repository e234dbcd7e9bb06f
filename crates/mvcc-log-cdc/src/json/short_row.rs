//! The commonest event, a row of moderate size, written from text that is prepared for each table.
//!
//! It is known to fit, so its length stays in a register. The general path, which `--int-strings` takes, needs 1.4
//! times as long on bulk inserts. A test holds the two equal.

use mvcc_log_format::Value;

use super::sink::{Buffer, Padded, Sink};
use super::text::{self, Integer};
use crate::{RowAction, RowChange, RowValues, Table};

/// A power of two, so that masking an offset shows the compiler that a block fits.
const LINE_LEN: usize = 32 * 1024;
const LONGEST_BLOCK: usize = 64;
const ROOM: usize = LINE_LEN + LONGEST_BLOCK;
/// More than any number takes, or what stands around a text or a blob.
const ROOM_PER_VALUE: usize = 32;

/// A table's events, with gaps for the rowid and the values.
#[derive(Debug)]
pub(super) struct Template {
    /// Up to the rowid, for each action in its order.
    heads: [Padded<LONGEST_BLOCK>; 4],
    /// Up to each value of the key, of the row, and of the old row.
    key: Vec<Padded>,
    columns: Vec<Padded>,
    old_columns: Vec<Padded>,
    is_key_rowid: bool,
    /// Whether the key's columns are the first, in their order.
    is_key_leading: bool,
    /// A text or blob may end up to here, and all but the texts and blobs after it will still fit.
    limit: usize,
}

impl Template {
    /// `None` if the columns are unknown or very many. `columns` has each `"name":`.
    pub(super) fn new(table: &Table, name: &str, columns: &[String]) -> Option<Self> {
        let heads = [RowAction::Read, RowAction::Insert, RowAction::Update, RowAction::Delete].map(
            |action| {
                Padded::new(&format!(r#"{{"op":"{}","table":{name},"rowid":"#, action.as_str()))
            },
        );
        let object = |field: &str, slots: Vec<usize>| {
            let starts = std::iter::once(field).chain(std::iter::repeat(","));
            Vec::from_iter(
                starts
                    .zip(slots)
                    .map(|(start, slot)| Padded::new(&format!("{start}{}", columns[slot]))),
            )
        };
        columns.first()?;
        let key = object(r#","key":{"#, table.key().to_vec());
        let row = object(
            if key.is_empty() { r#","row":{"# } else { r#"},"row":{"# },
            (0..columns.len()).collect(),
        );
        let old_columns = object(r#"},"old_row":{"#, (0..columns.len()).collect());
        let gaps =
            key.iter().chain(&row).chain(&old_columns).map(|text| text.len() + ROOM_PER_VALUE);
        let room = heads[1].len() + gaps.sum::<usize>() + 4 * ROOM_PER_VALUE;
        Some(Self {
            heads,
            key,
            columns: row,
            old_columns,
            is_key_rowid: table.rowid_alias().is_some(),
            is_key_leading: table.key().iter().copied().eq(0..table.key().len()),
            limit: LINE_LEN.checked_sub(room)?,
        })
    }

    /// Appends a row's event to `out`; `None` for a row that needs the general path.
    #[inline(always)]
    pub(super) fn write(
        &self,
        row: &RowChange<'_>,
        commit_ts: &Integer<u64>,
        out: &mut Buffer,
    ) -> Option<()> {
        let mut line = Line { bytes: out.room(ROOM).first_chunk_mut()?, len: 0, limit: self.limit };
        self.heads[row.action() as usize].write(&mut line);
        let rowid = Integer::new(row.rowid().0);
        rowid.write(&mut line);
        let mut is_open = true;
        if self.is_key_rowid {
            self.key.first()?.write(&mut line);
            rowid.write(&mut line);
        } else if row.old_key().is_some() {
            return None;
        } else if let Some(values) = row.values().filter(|_| self.is_key_leading) {
            line.values(&self.key, values, &rowid)?;
        } else if let Some(key) = row.key() {
            line.len = line.by_value().others(self.key.iter(), key)?;
        } else {
            is_open = false;
        }
        if let Some(values) = row.values() {
            line.values(&self.columns, values, &rowid)?;
        } else if !is_open {
            return None;
        }
        if let Some(old) = row.old {
            std::sync::Arc::ptr_eq(old.table, row.table).then_some(())?;
            line.len = line.by_value().old_row(&self.old_columns, row.old_values()?, &rowid)?;
        }
        line.put_block(br#"},"commit_ts":.."#, 14);
        commit_ts.write(&mut line);
        line.put_block(b"}", 1);
        let len = line.len;
        out.keep(len);
        Some(())
    }
}

struct Line<'a> {
    bytes: &'a mut [u8; ROOM],
    len: usize,
    limit: usize,
}

impl Line<'_> {
    /// A copy to pass to a function, which returns the new length. A reference would keep `self` out of the registers.
    #[inline(always)]
    fn by_value(&mut self) -> Line<'_> {
        Line { bytes: self.bytes, ..*self }
    }

    #[inline(always)]
    fn values(
        &mut self,
        gaps: &[Padded],
        mut values: RowValues<'_>,
        rowid: &Integer<i64>,
    ) -> Option<()> {
        for before in gaps {
            before.write(self);
            values.next_into(
                #[inline(always)]
                |value| match value {
                    Value::Integer(integer) if integer == rowid.value => {
                        rowid.write(self);
                        Some(())
                    }
                    other => self.value(other),
                },
            )??;
        }
        Some(())
    }

    #[inline(never)]
    fn old_row(
        mut self,
        gaps: &[Padded],
        values: RowValues<'_>,
        rowid: &Integer<i64>,
    ) -> Option<usize> {
        self.values(gaps, values, rowid).map(|()| self.len)
    }

    #[inline(never)]
    fn others<'v>(
        mut self,
        gaps: std::slice::Iter<'_, Padded>,
        mut values: impl Iterator<Item = Value<'v>>,
    ) -> Option<usize> {
        for before in gaps {
            before.write(&mut self);
            self.value(values.next()?)?;
        }
        Some(self.len)
    }

    #[inline(always)]
    fn value(&mut self, value: Value<'_>) -> Option<()> {
        match value {
            Value::Null => self.put_block(b"null", 4),
            Value::Integer(integer) => text::integer(integer, self),
            Value::Real(real) if real.is_finite() => text::real(real, self),
            Value::Real(_) => return None,
            Value::Text(bytes)
                if self.len + bytes.len() < self.limit && text::plain_string(bytes, self) => {}
            Value::Text(bytes) => self.len = self.by_value().other_text(bytes)?,
            Value::Blob(bytes) => self.len = self.by_value().blob(bytes)?,
        }
        Some(())
    }

    #[inline(never)]
    fn other_text(mut self, bytes: &[u8]) -> Option<usize> {
        (self.len + text::escaped_room(bytes) < self.limit && text::is_utf8(bytes)).then(|| {
            self.put_block(b"\"", 1);
            text::escaped(bytes, &mut self);
            self.put_block(b"\"", 1);
            self.len
        })
    }

    #[inline(never)]
    fn blob(mut self, bytes: &[u8]) -> Option<usize> {
        (self.len + bytes.len().div_ceil(3) * 4 < self.limit).then(|| {
            self.put(text::BLOB_START.as_bytes());
            text::base64(bytes, &mut self);
            self.put(text::BLOB_END.as_bytes());
            self.len
        })
    }
}

impl Sink for Line<'_> {
    #[inline(always)]
    fn room(&mut self, len: usize) -> &mut [u8] {
        &mut self.bytes[self.len % LINE_LEN..][..len]
    }

    #[inline(always)]
    fn keep(&mut self, len: usize) {
        self.len += len;
    }
}
