//! Row changes that wait, so that each row is written once and each table in rowid order.

use mvcc_log_cdc::{RowAction, Rowid};

/// The backlog is written out when it holds this much.
const MAX_BYTES: usize = 4 << 20;
/// A row with index entries costs more to write, so it pays to wait longer for its next change.
const MAX_BYTES_WITH_INDEXES: usize = 16 << 20;
/// A longer row gains nothing by waiting, and is not copied.
pub(super) const MAX_ROW_LEN: usize = 64 * 1024;

/// One change, in 24 bytes so that sorting is quick.
#[derive(Clone, Copy)]
pub(super) struct Change {
    pub(super) rowid: Rowid,
    /// Its place in the order of arrival.
    number: u32,
    record: (u32, u32),
    pub(super) table: u16,
    pub(super) action: RowAction,
}

/// What all the changes to one row come to. The last of them has the values to write.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Insert,
    Update,
    Delete,
    /// The row came and went, or the changes contradict each other. They are made one by one, so that a counter
    /// moves and an error shows as they would have.
    Replay,
}

#[derive(Default)]
pub(super) struct Backlog {
    changes: Vec<Change>,
    records: Vec<u8>,
}

impl Backlog {
    /// `record` is empty for a delete, and no longer than [`MAX_ROW_LEN`].
    #[inline]
    pub(super) fn push(&mut self, table: u16, action: RowAction, rowid: Rowid, record: &[u8]) {
        let (number, start) = (self.changes.len() as u32, self.records.len() as u32);
        self.records.extend_from_slice(record);
        let record = (start, self.records.len() as u32);
        self.changes.push(Change { rowid, number, record, table, action });
    }

    #[inline]
    pub(super) fn is_full(&self, has_indexes: bool) -> bool {
        let limit = if has_indexes { MAX_BYTES_WITH_INDEXES } else { MAX_BYTES };
        self.records.len() + size_of_val(&self.changes[..]) >= limit
    }

    pub(super) fn sort(&mut self) {
        self.changes.sort_unstable_by_key(|change| (change.table, change.rowid, change.number));
    }

    /// The changes of each table, once they are sorted.
    pub(super) fn tables(&self) -> impl Iterator<Item = &[Change]> {
        self.changes.chunk_by(|one, next| one.table == next.table)
    }

    #[inline]
    pub(super) fn record(&self, change: &Change) -> &[u8] {
        &self.records[change.record.0 as usize..change.record.1 as usize]
    }

    pub(super) fn clear(&mut self) {
        self.changes.clear();
        self.records.clear();
    }
}

/// For each row of one table: the outcome, the last change, and all of them.
pub(super) fn rows(table: &[Change]) -> impl Iterator<Item = (Outcome, &Change, &[Change])> {
    let rows = table.chunk_by(|one, next| one.rowid == next.rowid);
    rows.map(|changes| (outcome(changes), &changes[changes.len() - 1], changes))
}

#[inline]
fn outcome(changes: &[Change]) -> Outcome {
    let needs_row =
        |change: &Change| matches!(change.action, RowAction::Update | RowAction::Delete);
    let existed = needs_row(&changes[0]);
    let exists = changes.iter().try_fold(existed, |exists, change| {
        (needs_row(change) == exists).then_some(change.action != RowAction::Delete)
    });
    match (existed, exists) {
        (false, Some(true)) => Outcome::Insert,
        (true, Some(true)) => Outcome::Update,
        (true, Some(false)) => Outcome::Delete,
        _ => Outcome::Replay,
    }
}
