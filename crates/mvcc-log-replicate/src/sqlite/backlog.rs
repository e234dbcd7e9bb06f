//! Row changes that wait, so that each row is written once and each table in rowid order.
//!
//! A row that stays gets only its last values, so an index of the user's never sees those in between.

use mvcc_log_cdc::{RowAction, Rowid};

/// The backlog is written out when it holds this much.
const MAX_BYTES: usize = 4 << 20;
/// A row with index entries costs more to write, so it pays to wait longer for its next change.
const MAX_BYTES_WITH_INDEXES: usize = 16 << 20;
/// A longer row gains nothing by waiting, and is not copied.
pub(super) const MAX_ROW_LEN: usize = 64 * 1024;

/// Up to so many tables keep the room that their changes took.
const TABLES_WITH_KEPT_ROOM: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Change {
    pub(super) rowid: Rowid,
    record: (u32, u32),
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
    /// A list for each table, since one table's changes are mostly in rowid order already.
    changes: Vec<Vec<Change>>,
    count: usize,
    records: Vec<u8>,
}

impl Backlog {
    /// `record` is empty for a delete.
    #[inline]
    pub(super) fn push(&mut self, table: usize, action: RowAction, rowid: Rowid, record: &[u8]) {
        if table >= self.changes.len() {
            self.changes.resize_with(table + 1, Vec::new);
        }
        let start = self.records.len() as u32;
        self.records.extend_from_slice(record);
        self.changes[table].push(Change {
            rowid,
            record: (start, self.records.len() as u32),
            action,
        });
        self.count += 1;
    }

    #[inline]
    pub(super) fn is_full(&self, has_indexes: bool) -> bool {
        let limit = if has_indexes { MAX_BYTES_WITH_INDEXES } else { MAX_BYTES };
        self.records.len() + self.count * size_of::<Change>() >= limit
    }

    pub(super) fn sort(&mut self) {
        self.changes.iter_mut().for_each(|changes| changes.sort_by_key(|change| change.rowid));
    }

    /// Each table that has changes, with them.
    pub(super) fn tables(&self) -> impl Iterator<Item = (usize, &[Change])> {
        self.changes
            .iter()
            .map(Vec::as_slice)
            .enumerate()
            .filter(|(_, changes)| !changes.is_empty())
    }

    #[inline]
    pub(super) fn record(&self, change: &Change) -> &[u8] {
        &self.records[change.record.0 as usize..change.record.1 as usize]
    }

    pub(super) fn clear(&mut self) {
        self.changes.truncate(TABLES_WITH_KEPT_ROOM);
        self.changes.iter_mut().for_each(Vec::clear);
        self.count = 0;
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
