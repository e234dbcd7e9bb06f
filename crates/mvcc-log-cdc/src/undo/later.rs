//! Finds what has become of the undone rows since, and which triggers there are now.

use std::collections::BTreeMap;

use super::UndoWarning;
use super::net::{Net, row_index};
use crate::old_rows::RowIndex;
use crate::selected::decoding;
use crate::state::digest;
use crate::{
    CdcError, ChangeStream, RowChange, Rowid, SchemaChange, SchemaObject, Step, Transaction,
};

/// The most rowids that a warning lists for one table.
const LISTED: usize = 100;

pub(super) struct Later {
    /// The number of each of the undone tables, by its present name.
    numbers: BTreeMap<String, usize>,
    /// The rows that have changed again, each with 1 unless it has changed back.
    changed: RowIndex,
    /// For each deleted row whose key is not its rowid: its rowid by the key's digest.
    deleted_keys: RowIndex,
    /// The rowids of those rows.
    deleted_rowids: RowIndex,
    /// The schema as far as history was read.
    pub(super) objects: Vec<SchemaObject>,
    pub(super) warnings: Vec<UndoWarning>,
}

impl Later {
    /// `stream` has what follows the commits, which left these `objects`.
    pub(super) fn read(
        net: &mut Net,
        objects: &[SchemaObject],
        stream: Result<ChangeStream, CdcError>,
    ) -> Result<Self, CdcError> {
        let numbers = net.tables.iter().map(|table| table.name().to_owned()).zip(0..).collect();
        let (mut deleted_keys, mut deleted_rowids) = (row_index(), row_index());
        for number in 0..net.tables.len() {
            net.for_each(number, |row, _| {
                if let Some(key) = key_digest(row).filter(|_| row.values().is_none()) {
                    deleted_keys.replace((number as u64, key), row.rowid().0 as u64)?;
                    deleted_rowids.replace((number as u64, row.rowid().0), 1)?;
                }
                Ok::<_, CdcError>(())
            })?;
        }
        let (changed, objects, warnings) = (row_index(), objects.to_vec(), Vec::new());
        let mut later = Self { numbers, changed, deleted_keys, deleted_rowids, objects, warnings };
        let read = stream.and_then(|mut stream| {
            while let Some(step) = stream.next_step()? {
                if let Step::Transaction(transaction) = step {
                    later.note(net, &transaction)?;
                }
            }
            Ok(())
        });
        later.warn_of_changed_rows(net)?;
        if let Err(error) = read {
            later.warnings.push(UndoWarning::LaterHistoryUnread { cause: error.problem() });
        }
        Ok(later)
    }

    fn warn_of_changed_rows(&mut self, net: &Net) -> Result<(), CdcError> {
        let mut by_table: BTreeMap<u64, (u64, Vec<Rowid>)> = BTreeMap::new();
        self.changed.for_each(|(number, rowid), is_changed| {
            if is_changed == 1 {
                let (count, rowids) = by_table.entry(number).or_default();
                *count += 1;
                rowids.extend((rowids.len() < LISTED).then_some(Rowid(rowid)));
            }
            Ok(())
        })?;
        for (number, (count, rowids)) in by_table {
            let table = net.tables[number as usize].name().to_owned();
            self.warnings.push(UndoWarning::RowsChanged { table, count, rowids });
        }
        Ok(())
    }

    fn note(&mut self, net: &mut Net, transaction: &Transaction<'_>) -> Result<(), CdcError> {
        if !transaction.schema_changes().is_empty() {
            self.objects = transaction.objects().cloned().collect();
        }
        let changes =
            transaction.schema_changes().iter().filter(|change| change.object().table().is_some());
        let taken: Vec<_> = changes
            .filter_map(|change| Some((change, self.numbers.remove(change.before()?.name())?)))
            .collect();
        for (change, number) in taken {
            let warning = UndoWarning::TableChanged { table: net.tables[number].name().to_owned() };
            if changes_table(change) && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
            if let SchemaChange::Alter { new, .. } = change {
                self.numbers.insert(new.name().to_owned(), number);
            }
        }
        transaction.for_each_row_as_stored(|row| {
            let Some(&number) = self.numbers.get(row.table().name()) else { return Ok(()) };
            // A deleted row with a key has changed if its key has come back, whatever has become of its rowid.
            if let Some(key) = decoding(key_digest)(row)
                && let Some(rowid) = self.deleted_keys.get((number as u64, key))?
            {
                let is_taken = row.values().is_some();
                self.changed.replace((number as u64, rowid as i64), is_taken.into())?;
            }
            if self.deleted_rowids.get((number as u64, row.rowid().0))?.is_none()
                && let Some(is_changed) = net.is_changed_by(number, row)?
            {
                self.changed.replace((number as u64, row.rowid().0), is_changed.into())?;
            }
            Ok(())
        })
    }
}

/// `None` if its key is its rowid, or it has none.
fn key_digest(row: &RowChange<'_>) -> Option<i64> {
    digest(row.key().filter(|_| row.table().rowid_alias().is_none())?)
}

/// Whether a table has come, gone, or got another name or other columns. Renaming one table also reprints the
/// statements of those that refer to it.
pub(super) fn changes_table(change: &SchemaChange) -> bool {
    let [before, after] = [change.before(), change.after()]
        .map(|side| side?.table().map(|table| (table.name(), table.columns())));
    before != after
}
