//! Finds what has become of a commit's rows since.

use std::collections::BTreeMap;

use super::{UndoWarning, row_index};
use crate::old_rows::{RowIndex, no_room};
use crate::{CdcError, ChangeStream, Rowid, SchemaChange, Step, Transaction};

/// The most rowids that a warning lists for one table.
const LISTED: usize = 10;

pub(super) struct Later {
    /// The commit's tables: by present name, the number that stands for each and its name then.
    tables: BTreeMap<String, (u64, String)>,
    /// The commit's rows, each with 1 until it has changed again.
    rows: RowIndex,
    changed: BTreeMap<String, (u64, Vec<Rowid>)>,
    warnings: Vec<UndoWarning>,
}

impl Later {
    pub(super) fn of(commit: &Transaction<'_>) -> Result<Self, CdcError> {
        let (mut tables, mut rows) = (BTreeMap::new(), row_index());
        commit.for_each_row(|row| {
            let (name, next) = (row.table().name(), tables.len() as u64);
            let (number, _) =
                tables.entry(name.to_owned()).or_insert_with(|| (next, name.to_owned()));
            rows.replace((*number, row.rowid().0), 1).map(drop).map_err(no_room)
        })?;
        Ok(Self { tables, rows, changed: BTreeMap::new(), warnings: Vec::new() })
    }

    /// `stream` has what follows the commit.
    pub(super) fn warnings(mut self, stream: Result<ChangeStream, CdcError>) -> Vec<UndoWarning> {
        let read = stream.and_then(|mut stream| {
            while let Some(step) = stream.next_step()? {
                if let Step::Transaction(transaction) = step {
                    self.note(&transaction)?;
                }
            }
            Ok(())
        });
        let changed = self
            .changed
            .into_iter()
            .map(|(table, (count, rowids))| UndoWarning::RowsChanged { table, count, rowids });
        let unread =
            read.err().map(|error| UndoWarning::LaterHistoryUnread { cause: error.problem() });
        changed.chain(self.warnings).chain(unread).collect()
    }

    fn note(&mut self, transaction: &Transaction<'_>) -> Result<(), CdcError> {
        let changes =
            transaction.schema_changes().iter().filter(|change| change.object().table().is_some());
        let taken: Vec<_> = changes
            .filter_map(|change| Some((change, self.tables.remove(change.before()?.name())?)))
            .collect();
        for (change, (number, table)) in taken {
            let warning = UndoWarning::TableChanged { table: table.clone() };
            // Renaming one table reprints the statements of those that refer to it.
            let [before, after] = [change.before(), change.after()]
                .map(|side| side?.table().map(|table| (table.name(), table.columns())));
            if before != after && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
            if let SchemaChange::Alter { new, .. } = change {
                self.tables.insert(new.name().to_owned(), (number, table));
            }
        }
        transaction.for_each_row(|row| {
            let Some((number, table)) = self.tables.get(row.table().name()) else { return Ok(()) };
            let key = (*number, row.rowid().0);
            if self.rows.get(key).map_err(no_room)? == Some(1) {
                self.rows.replace(key, 0).map_err(no_room)?;
                let (count, rowids) = self.changed.entry(table.clone()).or_default();
                *count += 1;
                rowids.extend((rowids.len() < LISTED).then_some(row.rowid()));
            }
            Ok(())
        })
    }
}
