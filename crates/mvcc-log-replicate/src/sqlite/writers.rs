//! Takes row changes for any table, and decides when and in which order they are written.

use std::sync::Arc;

use mvcc_log_cdc::{RowAction, Table, Transaction};
use rusqlite::Connection;

use super::backlog::{self, Backlog, Change, Outcome};
use super::rows::{Row, TableSql};
use crate::error::Fault;

/// The tables are forgotten when there are this many, which bounds the memory of their statements.
const MAX_TABLES: usize = 512;
/// Room for six statements of each table, and for those on the schema and our own tables.
pub(super) const CACHED_STATEMENTS: usize = 6 * MAX_TABLES + 64;

pub(super) const CACHE_LEN: usize = 8 << 20;

pub(super) fn set_cache_len(db: &Connection, bytes: usize) -> rusqlite::Result<()> {
    db.execute_batch(&format!("PRAGMA cache_size = -{}", bytes >> 10))
}

/// The writer of all tables. A change may wait until [`finish`](Self::finish), and so may its error.
#[derive(Default)]
pub(super) struct Writers {
    tables: Vec<TableSql>,
    /// Each table's address and its index in `tables`, sorted. The entry there keeps the address from being reused.
    slots: Vec<(usize, usize)>,
    has_indexes: bool,
    /// Nothing is written before the present transaction ends.
    is_holding: bool,
    schema_version: Option<i64>,
    /// The changes that wait, by their table's index in `tables`.
    backlog: Backlog,
    /// Whether the backlog, when it last ran full, held only rows that fill new pages.
    pub(super) is_appending: bool,
}

impl Writers {
    #[inline]
    pub(super) fn add(
        &mut self,
        db: &Connection,
        table: &Arc<Table>,
        action: RowAction,
        row: Row<'_>,
    ) -> Result<(), Fault> {
        let slot = self.slot(db, table)?;
        if row.record.len() > backlog::MAX_ROW_LEN && !self.is_holding {
            return self.write_at_once(db, slot, action, row);
        }
        self.backlog.push(slot, action, row.rowid, row.record);
        if self.is_holding { Ok(()) } else { self.write_if_full(db) }
    }

    /// Keeps a short transaction that may swap unique values in the backlog until [`release`](Self::release). The
    /// backlog writes deletes first, which spares the transaction a second pass.
    #[inline]
    pub(super) fn hold(&mut self, transaction: &Transaction<'_>) {
        // A change of the schema or a table that is new here may have to empty the backlog.
        self.is_holding = transaction.schema_changes().is_empty()
            && transaction.frame().is_some_and(|frame| {
                let mut tables =
                    frame.tables().iter().filter_map(|used| transaction.wanted_table(used.id));
                frame.frame().header.payload_len <= backlog::MAX_ROW_LEN as u64
                    && frame.tables().iter().any(|used| used.deletes > 0 && used.upserts > 0)
                    && tables.all(|table| self.find(table).is_some())
            });
    }

    #[inline]
    pub(super) fn release(&mut self, db: &Connection) -> Result<(), Fault> {
        if std::mem::take(&mut self.is_holding) { self.write_if_full(db) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn needs_deletes_first(
        &mut self,
        db: &Connection,
        table: &Arc<Table>,
    ) -> Result<bool, Fault> {
        if self.is_holding {
            return Ok(false);
        }
        self.slot(db, table).map(|slot| self.tables[slot].has_unique_index)
    }

    /// Writes the changes that wait. It has to come before a commit.
    pub(super) fn finish(&mut self, db: &Connection) -> Result<(), Fault> {
        self.is_appending = false;
        self.write_backlog(db)
    }

    /// Writes the changes that wait, and forgets the tables and their statements.
    pub(super) fn clear(&mut self, db: &Connection) -> Result<(), Fault> {
        if !self.tables.is_empty() {
            self.write_backlog(db)?;
            self.tables.clear();
            self.slots.clear();
            self.has_indexes = false;
            db.flush_prepared_statement_cache();
        }
        Ok(())
    }

    /// Someone may have added an index of their own since the last transaction. Returns whether the schema has changed.
    pub(super) fn check_schema(&mut self, db: &Connection) -> Result<bool, Fault> {
        let version =
            db.prepare_cached("PRAGMA schema_version")?.query_row([], |row| row.get(0))?;
        let has_changed = self.schema_version.replace(version) != Some(version);
        if has_changed {
            self.clear(db)?;
        }
        Ok(has_changed)
    }

    #[inline]
    fn write_if_full(&mut self, db: &Connection) -> Result<(), Fault> {
        if self.backlog.is_full(self.has_indexes) { self.overflow(db) } else { Ok(()) }
    }

    #[cold]
    fn write_at_once(
        &mut self,
        db: &Connection,
        slot: usize,
        action: RowAction,
        row: Row<'_>,
    ) -> Result<(), Fault> {
        self.write_backlog(db)?;
        if row.record.len() < 4 * CACHE_LEN {
            return self.tables[slot].writer(db)?.write(action, row);
        }
        // Memory is at its peak now, and these pages only pass through the cache.
        set_cache_len(db, CACHE_LEN / 16)?;
        self.tables[slot].writer(db)?.write(action, row)?;
        Ok(set_cache_len(db, CACHE_LEN)?)
    }

    fn write_backlog(&mut self, db: &Connection) -> Result<(), Fault> {
        self.backlog.sort();
        self.write_sorted(db)
    }

    fn write_sorted(&mut self, db: &Connection) -> Result<(), Fault> {
        for (slot, changes) in self.backlog.tables() {
            write_table(db, &self.tables[slot], changes, &self.backlog)?;
        }
        self.backlog.clear();
        Ok(())
    }

    #[cold]
    fn overflow(&mut self, db: &Connection) -> Result<(), Fault> {
        self.backlog.sort();
        self.is_appending = true;
        for (slot, changes) in self.backlog.tables() {
            let table = &self.tables[slot];
            self.is_appending &= !table.has_index
                && changes.iter().all(|change| change.action == RowAction::Insert)
                && changes[0].rowid.0 > table.highest_rowid(db)?;
        }
        self.write_sorted(db)
    }

    #[inline]
    fn slot(&mut self, db: &Connection, table: &Arc<Table>) -> Result<usize, Fault> {
        self.find(table).map_or_else(|| self.open(db, table), Ok)
    }

    #[inline]
    fn find(&self, table: &Arc<Table>) -> Option<usize> {
        let found = self.slots.binary_search_by_key(&Arc::as_ptr(table).addr(), |slot| slot.0);
        found.ok().map(|at| self.slots[at].1)
    }

    #[cold]
    fn open(&mut self, db: &Connection, table: &Arc<Table>) -> Result<usize, Fault> {
        // A checkpoint or DDL gives a table a new address. Its changes under two slots would lose their order.
        let is_known = self.tables.iter().any(|known| known.table.name() == table.name());
        if is_known || self.tables.len() == MAX_TABLES {
            self.clear(db)?;
        }
        let sql = TableSql::new(db, table).map_err(|fault| fault.in_table(table.name()))?;
        self.has_indexes |= sql.has_index;
        self.tables.push(sql);
        self.slots.push((Arc::as_ptr(table).addr(), self.tables.len() - 1));
        self.slots.sort();
        Ok(self.tables.len() - 1)
    }
}

/// Under a unique index, every row that changes goes first. What stays was there all along, so it conflicts with none
/// of the values that follow.
fn write_table(
    db: &Connection,
    table: &TableSql,
    changes: &[Change],
    backlog: &Backlog,
) -> Result<(), Fault> {
    let row = |change: &Change| Row { rowid: change.rowid, record: backlog.record(change) };
    let (mut writer, is_unique, mut has_replays) =
        (table.writer(db)?, table.has_unique_index, false);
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
