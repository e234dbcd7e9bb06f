//! Finds what has become of the undone rows since, and which triggers there are now.

use std::collections::BTreeMap;

use mvcc_log_history::Direction;

use super::UndoWarning;
use super::net::{Net, row_index};
use crate::old_rows::{RowIndex, no_room};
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
        let mut deleted_keys = row_index();
        for number in 0..net.tables.len() {
            net.for_each(number, |row, _| {
                match key_digest(row).filter(|_| row.values().is_none()) {
                    Some(key) => deleted_keys
                        .replace((number as u64, key), row.rowid().0 as u64)
                        .map(drop)
                        .map_err(no_room),
                    None => Ok(()),
                }
            })?;
        }
        let (changed, objects, warnings) = (row_index(), objects.to_vec(), Vec::new());
        let mut later = Self { numbers, changed, deleted_keys, objects, warnings };
        let read = stream.and_then(|mut stream| {
            while let Some(step) = stream.next_step()? {
                if let Step::Transaction(transaction) = step {
                    later.note(net, &transaction)?;
                }
            }
            Ok(())
        });
        for (number, table) in (0..).zip(&net.tables) {
            let (mut count, mut rowids, mut next) = (0, Vec::new(), Some(Rowid(i64::MIN)));
            while let Some(from) = next
                && let Some(((_, rowid), is_changed)) =
                    later.changed.nearest((number, from.0), Direction::Up).map_err(no_room)?
            {
                count += is_changed;
                rowids.extend((is_changed == 1 && rowids.len() < LISTED).then_some(Rowid(rowid)));
                next = Direction::Up.step(Rowid(rowid));
            }
            let table = table.name().to_owned();
            later.warnings.extend((count > 0).then_some(UndoWarning::RowsChanged {
                table,
                count,
                rowids,
            }));
        }
        let unread =
            read.err().map(|error| UndoWarning::LaterHistoryUnread { cause: error.problem() });
        later.warnings.extend(unread);
        Ok(later)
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
            // A deleted row that has come back under another rowid has changed too.
            let mut key = None;
            decoding(|row| {
                key = key_digest(row);
                Ok::<_, CdcError>(())
            })(row)?;
            let deleted = key.map(|key| self.deleted_keys.get((number as u64, key)));
            if let Some(rowid) = deleted.transpose().map_err(no_room)?.flatten() {
                let is_taken = row.values().is_some();
                self.changed
                    .replace((number as u64, rowid as i64), is_taken.into())
                    .map_err(no_room)?;
            }
            if let Some(is_changed) = net.is_changed_by(number, row)? {
                let key = (number as u64, row.rowid().0);
                self.changed.replace(key, is_changed.into()).map_err(no_room)?;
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
