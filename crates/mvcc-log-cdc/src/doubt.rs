//! Table ids that a checkpoint has made ambiguous.
//!
//! A new table has a provisional id until a checkpoint gives it a root page. An ordinary checkpoint locks writers
//! out, so every later frame uses the new id. A passive one does not: a frame that it did not cover may use either,
//! and the old id may be another table's new one. Such a frame is a gap, until the next checkpoint covers it.
//!
//! The same goes for frames among which a follower may have missed a checkpoint that left the log uncut.

use std::collections::HashMap;

use mvcc_log_format::{ObjectKind, Rowid, TableId};
use mvcc_log_history::schema::{SchemaEdit, SchemaEntry};
use mvcc_log_reader::Transaction;

use crate::decoder::Decoder;
use crate::schema::Catalog;
use crate::{CdcError, ErrorKind, SchemaObject};

/// The objects that this log created and a checkpoint has since given root pages, by their schema rows.
#[derive(Debug, Clone, Default)]
pub(crate) struct Doubt(HashMap<Rowid, (ObjectKind, TableId)>);

impl Doubt {
    /// Takes note of a schema op that the database file already has.
    fn note(&mut self, edit: &SchemaEdit) {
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

    /// Whether `id` was the provisional one of a table that has another now.
    fn touches(&self, id: TableId, catalog: &Catalog) -> bool {
        let owner = || catalog.objects.with_id(id).map(|object| object.rowid());
        self.0.iter().any(|(&rowid, &was)| was == (ObjectKind::Table, id) && owner() != Some(rowid))
    }
}

impl Decoder {
    /// Passes over a frame that the database file has already.
    pub(crate) fn skip(&mut self, transaction: &Transaction<'_>) -> Result<(), CdcError> {
        if let Some(doubt) = &mut self.doubt {
            let edits = SchemaEdit::all_in(transaction).map_err(CdcError::reading(&self.path))?;
            edits.iter().for_each(|edit| doubt.note(edit));
        }
        Ok(())
    }

    /// A frame that does not fit the schema is no sign of damage while ids are in doubt.
    #[cold]
    pub(crate) fn excuse(&self, error: CdcError) -> CdcError {
        let is_misfit =
            error.kind() == ErrorKind::Corrupt && std::error::Error::source(&error).is_none();
        let is_in_doubt =
            self.unseen.is_some() || self.doubt.as_ref().is_some_and(|doubt| !doubt.0.is_empty());
        match error.offset() {
            Some(offset) if is_misfit && is_in_doubt => self.ambiguous(offset),
            _ => error,
        }
    }

    pub(crate) fn ambiguous(&self, offset: u64) -> CdcError {
        let cause = format!(
            "the frame at offset {offset} was written beside a passive or interrupted checkpoint that changed table \
             ids, so its tables cannot be told"
        );
        let remedy = "start again from a snapshot after the next checkpoint";
        CdcError::new(ErrorKind::Gap, &self.path, cause, remedy).at_offset(offset)
    }

    /// Whether a frame may mean another table by `id` than the catalog does.
    pub(crate) fn is_ambiguous(&self, id: TableId) -> bool {
        self.was_provisional(id) || self.may_be_taken_over(id)
    }

    fn was_provisional(&self, id: TableId) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.touches(id, &self.catalog))
    }

    /// Whether `id` is provisional, and an unseen checkpoint may have given that root page to another new table.
    fn may_be_taken_over(&self, id: TableId) -> bool {
        let objects = &self.catalog.objects;
        let is_new_table =
            |object: &&SchemaObject| object.root_page() < 0 && object.table().is_some();
        let (Some(unseen), Some(owner)) = (&self.unseen, objects.with_id(id).filter(is_new_table))
        else {
            return false;
        };
        objects.iter().filter(is_new_table).filter(|other| other.rowid() != owner.rowid()).any(
            |other| {
                let later = unseen.later_schema();
                let found = later
                    .binary_search_by_key(&other.rowid(), |entry| entry.rowid)
                    .map(|at| &later[at]);
                !found.is_ok_and(|entry| entry.name == other.name() && entry.id() != Some(id))
            },
        )
    }

    /// An object that is altered under another id would pass for one that is dropped and one that is created.
    pub(crate) fn refuse_ambiguous_edits(
        &self,
        transaction: &Transaction<'_>,
    ) -> Result<(), CdcError> {
        if self.doubt.is_none() && self.unseen.is_none() {
            return Ok(());
        }
        let has_other_id = |edit: &SchemaEdit| match edit {
            SchemaEdit::Put(entry) if entry.root_page < 0 => {
                entry.id().is_some_and(|id| self.was_provisional(id))
            }
            SchemaEdit::Put(entry) => {
                let known = self.catalog.objects.row(entry.rowid).filter(|_| self.unseen.is_some());
                entry.root_page > 0 && known.is_some_and(|known| known.root_page() < 0)
            }
            SchemaEdit::Remove(..) => false,
        };
        let edits = SchemaEdit::all_in(transaction).map_err(CdcError::reading(&self.path))?;
        if edits.iter().any(has_other_id) {
            return Err(self.ambiguous(transaction.frame().offset));
        }
        Ok(())
    }
}
