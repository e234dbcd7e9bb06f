//! Takes row changes for any table, and decides when and in which order they are written.

use std::collections::HashMap;
use std::sync::Arc;

use mvcc_log_cdc::{RowAction, RowChange, Rowid, Table, Transaction};
use rusqlite::Connection;

use super::backlog::{self, Backlog, Change, Outcome};
use super::fault::Fault;
use super::rows::{Row, Writer};

/// The writers are dropped when there are this many, which bounds their memory.
const MAX_WRITERS: usize = 512;

/// A change may wait until [`finish`](Self::finish), and so may its error.
pub(super) struct Writers<'c> {
    db: &'c Connection,
    writers: Vec<Writer<'c>>,
    /// By the address of the table, which its writer keeps alive.
    slots: HashMap<*const Table, usize>,
    latest: usize,
    schema_version: i64,
    /// Its tables are slots.
    backlog: Backlog,
    /// Whether the backlog, when it last ran full, held only rows that fill new pages.
    pub(super) is_appending: bool,
}

impl<'c> Writers<'c> {
    pub(super) fn new(db: &'c Connection) -> Self {
        let (writers, slots, backlog) = Default::default();
        Self { db, writers, slots, latest: 0, schema_version: 0, backlog, is_appending: false }
    }

    #[inline]
    pub(super) fn insert(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        self.add(row.table(), RowAction::Insert, Row::of(row))
    }

    #[inline]
    pub(super) fn update(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        self.add(row.table(), RowAction::Update, Row::of(row))
    }

    #[inline]
    pub(super) fn delete(&mut self, table: &Arc<Table>, rowid: Rowid) -> Result<(), Fault> {
        self.add(table, RowAction::Delete, Row { rowid, record: &[] })
    }

    #[inline]
    pub(super) fn has_unique_index(&mut self, table: &Arc<Table>) -> Result<bool, Fault> {
        self.slot(table).map(|slot| self.writers[slot].has_unique_index)
    }

    /// Whether one row may take a unique value before the row that had it has given it up.
    #[inline]
    pub(super) fn may_swap_unique_values(
        &mut self,
        transaction: &Transaction<'_>,
    ) -> Result<bool, Fault> {
        for used in transaction.frame().map_or(&[][..], |frame| frame.tables()) {
            if used.deletes > 0
                && used.upserts > 0
                && let Some(table) = transaction.wanted_table(used.id)
                && self.has_unique_index(table)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes the changes that wait. It has to come before a commit.
    pub(super) fn finish(&mut self) -> Result<(), Fault> {
        self.is_appending = false;
        self.write_backlog()
    }

    fn write_backlog(&mut self) -> Result<(), Fault> {
        self.backlog.sort();
        self.write_sorted()
    }

    fn write_sorted(&mut self) -> Result<(), Fault> {
        for changes in self.backlog.tables() {
            write_table(&mut self.writers[usize::from(changes[0].table)], changes, &self.backlog)?;
        }
        self.backlog.clear();
        Ok(())
    }

    /// Writes the changes that wait, and drops the statements.
    pub(super) fn clear(&mut self) -> Result<(), Fault> {
        self.write_backlog()?;
        self.writers.clear();
        self.slots.clear();
        Ok(())
    }

    /// Someone may have added an index of their own since the last transaction.
    pub(super) fn check_schema(&mut self) -> Result<(), Fault> {
        let version =
            self.db.prepare_cached("PRAGMA schema_version")?.query_row([], |row| row.get(0))?;
        if std::mem::replace(&mut self.schema_version, version) != version {
            self.clear()?;
        }
        Ok(())
    }

    #[inline]
    fn add(&mut self, table: &Arc<Table>, action: RowAction, row: Row<'_>) -> Result<(), Fault> {
        let slot = self.slot(table)?;
        if row.record.len() > backlog::MAX_ROW_LEN {
            self.write_backlog()?;
            return self.writers[slot].write(action, row);
        }
        self.backlog.push(slot as u16, action, row.rowid, row.record);
        if self.backlog.is_full() { self.overflow() } else { Ok(()) }
    }

    #[cold]
    fn overflow(&mut self) -> Result<(), Fault> {
        self.backlog.sort();
        self.is_appending = true;
        for changes in self.backlog.tables() {
            let writer = &self.writers[usize::from(changes[0].table)];
            self.is_appending &= !writer.has_index
                && changes.iter().all(|change| change.action == RowAction::Insert)
                && changes[0].rowid.0 > writer.highest_rowid()?;
        }
        self.write_sorted()
    }

    #[inline]
    fn slot(&mut self, table: &Arc<Table>) -> Result<usize, Fault> {
        if !self.writers.get(self.latest).is_some_and(|writer| Arc::ptr_eq(&writer.table, table)) {
            self.latest = match self.slots.get(&Arc::as_ptr(table)) {
                Some(&slot) => slot,
                None => self.open(table)?,
            };
        }
        Ok(self.latest)
    }

    #[cold]
    fn open(&mut self, table: &Arc<Table>) -> Result<usize, Fault> {
        // A checkpoint makes the source's tables anew. Changes to one table under two slots would lose their order.
        let is_known = self.writers.iter().any(|writer| writer.table.name() == table.name());
        if is_known || self.writers.len() == MAX_WRITERS {
            self.clear()?;
        }
        self.writers.push(
            Writer::new(self.db, table)
                .map_err(|fault| fault.during(format_args!("table {:?}", table.name())))?,
        );
        self.slots.insert(Arc::as_ptr(table), self.writers.len() - 1);
        Ok(self.writers.len() - 1)
    }
}

/// Under a unique index, every row that changes goes first. What stays was there all along, so it conflicts with none
/// of the values that follow.
fn write_table(
    writer: &mut Writer<'_>,
    changes: &[Change],
    backlog: &Backlog,
) -> Result<(), Fault> {
    let row = |change: &Change| Row { rowid: change.rowid, record: backlog.record(change) };
    let (is_unique, mut has_replays) = (writer.has_unique_index, false);
    for (outcome, last, _) in backlog::rows(changes) {
        match outcome {
            Outcome::Update if !is_unique => writer.write(RowAction::Update, row(last))?,
            Outcome::Update | Outcome::Delete => writer.write(RowAction::Delete, row(last))?,
            Outcome::Replay => has_replays = true,
            Outcome::Insert => {}
        }
    }
    if has_replays {
        let replays = backlog::rows(changes).filter(|(outcome, ..)| *outcome == Outcome::Replay);
        for change in replays.flat_map(|(_, _, all)| all) {
            writer.write(change.action, row(change))?;
        }
    }
    writer.insert_all(backlog::rows(changes).filter_map(|(outcome, last, _)| {
        (outcome == Outcome::Insert || (outcome == Outcome::Update && is_unique)).then(|| row(last))
    }))
}
