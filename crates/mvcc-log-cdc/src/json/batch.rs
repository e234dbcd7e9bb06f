//! Events that are copied out of a stream, so that any thread can format them.

use std::sync::Arc;

use mvcc_log_format::{Record, Rowid};

use super::encoder::JsonEncoder;
use super::sink::{Buffer, Sink};
use super::text::Integer;
use super::writer::EventPiece;
use crate::row::OldRow;
use crate::{RowAction, RowChange, Table};

/// Long enough to pay for its way to another core, and short enough to stay in that core's cache.
const FULL_LEN: usize = 128 * 1024;
/// Defaults and column names can make a row's event far longer than its record, so formatting pauses at this length.
const LONGEST_TEXT: usize = 1 << 20;
const ABSENT: u32 = u32::MAX;

/// One event, or a piece of one. The lengths are of the next bytes in [`Batch::bytes`].
#[derive(Debug)]
enum Item {
    /// Text that is formatted already.
    Text(u32),
    /// The timestamp of the rows that follow.
    CommitTs(u64),
    /// `lens` are those of the record, the former key and the old record; `tables` are the row's and the old row's.
    Row { action: RowAction, rowid: Rowid, tables: [u16; 2], lens: [u32; 3] },
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    items: Vec<Item>,
    bytes: Vec<u8>,
    tables: Vec<Arc<Table>>,
    /// The index of the table that was last added, by the low bits of its id.
    recent: [u16; 16],
    /// The timestamp of the latest row that was added, and of the latest that was formatted.
    added_ts: Option<u64>,
    formatted_ts: u64,
    /// How many items and bytes are formatted.
    done: (usize, usize),
    pub(super) text: Buffer,
}

impl Batch {
    /// A longer row is not worth a copy.
    #[inline(always)]
    pub(super) fn takes(row: &RowChange<'_>) -> bool {
        records(row).into_iter().flatten().map(|it| it.as_bytes().len()).sum::<usize>() < FULL_LEN
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.bytes.len() + self.items.len() * size_of::<Item>() >= FULL_LEN
    }

    pub(super) fn is_formatted(&self) -> bool {
        self.done.0 == self.items.len()
    }

    pub(super) fn clear(&mut self) {
        self.items.clear();
        self.bytes.clear();
        self.tables.clear();
        self.text.clear();
        (self.added_ts, self.done) = (None, (0, 0));
    }

    #[inline(always)]
    pub(super) fn add_text(&mut self, piece: EventPiece<'_>) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(piece.bytes);
        if piece.ends.is_some() {
            self.bytes.push(b'\n');
        }
        self.items.push(Item::Text((self.bytes.len() - start) as u32));
    }

    #[inline(always)]
    pub(super) fn add_row(&mut self, row: &RowChange<'_>, commit_ts: u64) {
        if self.added_ts.replace(commit_ts) != Some(commit_ts) {
            self.items.push(Item::CommitTs(commit_ts));
        }
        let tables = [self.index_of(row.table), row.old.map_or(0, |old| self.index_of(old.table))];
        let [record, former_key, old] = records(row);
        let lens = [self.copy(record), self.copy(former_key), self.copy(old)];
        self.items.push(Item::Row { action: row.action, rowid: row.rowid, tables, lens });
    }

    #[inline(always)]
    fn copy(&mut self, record: Option<Record<'_>>) -> u32 {
        let Some(record) = record else { return ABSENT };
        self.bytes.extend_from_slice(record.as_bytes());
        record.as_bytes().len() as u32
    }

    #[inline(always)]
    fn index_of(&mut self, table: &Arc<Table>) -> u16 {
        let index = &mut self.recent[table.id().get() as usize % 16];
        if !self.tables.get(usize::from(*index)).is_some_and(|known| Arc::ptr_eq(known, table)) {
            *index = self.tables.len() as u16;
            self.tables.push(table.clone());
        }
        *index
    }

    /// Adds the next events to `text`, until there are no more or that is long.
    pub(super) fn format(&mut self, encoder: &mut JsonEncoder) {
        let Self { items, bytes, tables, text, done, .. } = self;
        let (mut rest, mut commit_ts) = (&bytes[done.1..], Integer::new(self.formatted_ts));
        while text.len() < LONGEST_TEXT
            && let Some(item) = items.get(done.0)
        {
            done.0 += 1;
            match *item {
                Item::Text(len) => text.put(take(&mut rest, len)),
                Item::CommitTs(value) => commit_ts = Integer::new(value),
                Item::Row { action, rowid, tables: [table, old_table], lens } => {
                    let record = take_record(&mut rest, lens[0]);
                    let former_key = take_record(&mut rest, lens[1]);
                    let old = take_record(&mut rest, lens[2])
                        .map(|record| OldRow { table: &tables[usize::from(old_table)], record });
                    let (table, old) = (&tables[usize::from(table)], old.as_ref());
                    let row = RowChange { action, table, rowid, record, former_key, old };
                    encoder.put_row(&row, &commit_ts, text);
                }
            }
        }
        (done.1, self.formatted_ts) = (bytes.len() - rest.len(), commit_ts.value);
    }
}

#[inline(always)]
fn records<'a>(row: &RowChange<'a>) -> [Option<Record<'a>>; 3] {
    [row.record, row.former_key, row.old.map(|old| old.record)]
}

#[inline(always)]
fn take<'a>(rest: &mut &'a [u8], len: u32) -> &'a [u8] {
    let taken;
    (taken, *rest) = rest.split_at(len as usize);
    taken
}

#[inline(always)]
fn take_record<'a>(rest: &mut &'a [u8], len: u32) -> Option<Record<'a>> {
    match len {
        ABSENT => None,
        _ => Some(Record::parse_again(take(rest, len)).expect("it was copied whole")),
    }
}
