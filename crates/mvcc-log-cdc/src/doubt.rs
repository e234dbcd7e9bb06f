//! Table ids that a passive checkpoint has made ambiguous.
//!
//! A new table has a provisional id until a checkpoint gives it a root page. An ordinary checkpoint locks writers
//! out, so every later frame uses the new id. A passive one does not: a frame that it did not cover may use either,
//! and the old id may be another table's new one. Such a frame is a gap, until the next checkpoint covers it.

use std::collections::HashMap;

use mvcc_log_format::{ObjectKind, Rowid, TableId};
use mvcc_log_history::schema::{SchemaEdit, SchemaEntry};

use crate::schema::Catalog;

/// The objects that this log created and a checkpoint has since given root pages, by their schema rows.
#[derive(Debug, Clone, Default)]
pub(crate) struct Doubt(HashMap<Rowid, (ObjectKind, TableId)>);

impl Doubt {
    /// Takes note of a schema op that the database file already has.
    pub(crate) fn note(&mut self, edit: &SchemaEdit) {
        match edit {
            SchemaEdit::Put(entry) => self.note_entry(entry),
            SchemaEdit::Remove(rowid, _) => drop(self.0.remove(rowid)),
        }
    }

    pub(crate) fn note_entry(&mut self, entry: &SchemaEntry) {
        if let Some(id) = entry.id().filter(|_| entry.root_page < 0) {
            self.0.insert(entry.rowid, (entry.kind, id));
        }
    }

    /// Whether a frame that does not fit the schema may only be using old ids.
    pub(crate) fn is_possible(&self) -> bool {
        !self.0.is_empty()
    }

    /// Whether `id` was the provisional one of a table that has another now.
    pub(crate) fn touches(&self, id: TableId, catalog: &Catalog) -> bool {
        let owner = || catalog.objects.with_id(id).map(|object| object.rowid());
        self.0.iter().any(|(&rowid, &was)| was == (ObjectKind::Table, id) && owner() != Some(rowid))
    }
}
