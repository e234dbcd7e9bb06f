//! The net effect of some commits: each row that they touched, as they found it and as they left it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::Record;
use mvcc_log_history::Direction;

use crate::old_rows::{RowIndex, Scratch};
use crate::row::{OldRow, is_same};
use crate::selected::{decoding, refuse_column};
use crate::{CdcError, RowAction, RowChange, Rowid, Table, Transaction};

const INDEX_MEMORY: usize = 2 << 20;
const RECORD_MEMORY: usize = 8 << 20;
/// Stands for the record of a row that is not there.
const ABSENT: u64 = u64::MAX;

pub(super) fn row_index() -> RowIndex {
    RowIndex::new(INDEX_MEMORY)
}

/// A table's place in `tables` is its number in the indexes.
pub(super) struct Net {
    pub(super) tables: Vec<Arc<Table>>,
    numbers: HashMap<String, usize>,
    /// Where `records` has each row as the commits found it, and as they left it.
    found: RowIndex,
    left: RowIndex,
    /// As the files hold them.
    records: Scratch,
}

impl Net {
    pub(super) fn new() -> Self {
        let (found, left, records) = (row_index(), row_index(), Scratch::new(RECORD_MEMORY));
        Self { tables: Vec::new(), numbers: HashMap::new(), found, left, records }
    }

    /// Adds the next commit, whose tables are still defined as in those before.
    pub(super) fn add(&mut self, commit: &Transaction<'_>, path: &Path) -> Result<(), CdcError> {
        commit.for_each_row_as_stored(|row| {
            let table = row.table();
            let number = self.numbers.get(table.name()).copied().unwrap_or_else(|| {
                self.numbers.insert(table.name().to_owned(), self.tables.len());
                self.tables.push(table.clone());
                self.tables.len() - 1
            });
            let mut keep = |record: Option<Record<'_>>| {
                let Some(record) = record else { return Ok(ABSENT) };
                let mut lacking = table.known_columns().iter().skip(record.len());
                lacking.try_for_each(|column| refuse_column(path, table, column, false))?;
                self.records.push(record.as_bytes())
            };
            let key = (number as u64, row.rowid().0);
            if self.left.replace(key, keep(row.record)?)?.is_none() {
                self.found.replace(key, keep(row.old.map(|old| old.record))?)?;
            }
            Ok(())
        })
    }

    fn read<'o>(&mut self, at: u64, out: &'o mut Vec<u8>) -> Result<Option<Record<'o>>, CdcError> {
        if at == ABSENT {
            return Ok(None);
        }
        self.records.get(at, out)?;
        Ok(Record::parse_again(out).ok())
    }

    /// Visits the rows of a table that are not as they were, by rowid. Each has the values that SELECT returns, and
    /// comes with its new record as it is stored.
    pub(super) fn for_each<E: From<CdcError>>(
        &mut self,
        number: usize,
        mut visit: impl FnMut(&RowChange<'_>, Option<Record<'_>>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (table, [mut old, mut new]) = (&self.tables[number].clone(), [Vec::new(), Vec::new()]);
        let mut next = Some(Rowid(i64::MIN));
        while let Some(from) = next
            && let Some((key, found)) =
                self.found.nearest((number as u64, from.0), Direction::Up)?
        {
            let (rowid, left) = (Rowid(key.1), self.left.get(key)?);
            next = Direction::Up.step(rowid);
            let old = self.read(found, &mut old)?.map(|record| OldRow { table, record });
            let record = self.read(left.unwrap_or(ABSENT), &mut new)?;
            let action = match (&old, record) {
                (None, None) => continue,
                (None, Some(_)) => RowAction::Insert,
                (Some(_), None) => RowAction::Delete,
                (Some(_), Some(_)) => RowAction::Update,
            };
            let row =
                RowChange { action, table, rowid, record, former_key: None, old: old.as_ref() };
            decoding(|row| visit(row, record))(&row)?;
        }
        Ok(())
    }

    /// Whether a later change, as it is stored, leaves a row other than the commits did; `None` if they left it alone.
    pub(super) fn is_changed_by(
        &mut self,
        number: usize,
        later: &RowChange<'_>,
    ) -> Result<Option<bool>, CdcError> {
        let key = (number as u64, later.rowid().0);
        let Some(left) = self.left.get(key)? else { return Ok(None) };
        let (mut bytes, table) = (Vec::new(), self.tables[number].clone());
        let record = self.read(left, &mut bytes)?;
        let left =
            record.map(|record| RowChange::new(RowAction::Read, &table, later.rowid(), record));
        Ok(Some(match (left.as_ref().and_then(RowChange::values), later.values()) {
            (Some(left), Some(now)) => !left.zip(now).all(|(left, now)| is_same(left, now)),
            (left, now) => left.is_some() != now.is_some(),
        }))
    }
}
