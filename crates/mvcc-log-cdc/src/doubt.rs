//! Table ids that a checkpoint has made ambiguous.
//!
//! A new table has a provisional id until a checkpoint gives it a root page. An ordinary checkpoint locks writers
//! out, so every later frame uses the new id. A passive one does not: a frame that it did not cover may use either,
//! and the old id may be another table's new one. Such a frame is a gap, until the next checkpoint covers it.
//!
//! Ids are also in doubt in frames among which a follower may have missed a checkpoint that left the log uncut.

use std::collections::HashMap;
use std::path::Path;

use mvcc_log_format::{ObjectKind, Rowid, TableId};
use mvcc_log_history::UnseenCheckpoint;
use mvcc_log_history::schema::{SchemaEdit, SchemaEntry};
use mvcc_log_reader::{ReadError, Transaction};

use crate::schema::Catalog;
use crate::{CdcError, ErrorKind, SchemaObject};

#[derive(Default)]
pub(crate) struct Doubt {
    /// The provisional ids of the objects that this log created and a checkpoint has since given root pages, by their
    /// schema rows. `None` unless a passive checkpoint may be at work.
    provisional: Option<HashMap<Rowid, (ObjectKind, TableId)>>,
    pub(crate) unseen: Option<UnseenCheckpoint>,
}

impl Doubt {
    pub(crate) fn new(may_be_passive: bool) -> Self {
        Self { provisional: may_be_passive.then(HashMap::new), unseen: None }
    }

    /// The doubt after a checkpoint that may be passive, and that has replaced `catalog`.
    pub(crate) fn after_checkpoint(&mut self, catalog: &Catalog) -> Self {
        let mut provisional = self.provisional.take().unwrap_or_default();
        provisional
            .extend(catalog.objects.iter().filter_map(|object| provisional_id(object.entry())));
        Self { provisional: Some(provisional), unseen: None }
    }

    /// Takes note of the schema ops of a frame that the database file has already.
    pub(crate) fn note_checkpointed(&mut self, frame: &Transaction<'_>) -> Result<(), ReadError> {
        let Some(provisional) = &mut self.provisional else { return Ok(()) };
        for edit in SchemaEdit::all_in(frame)? {
            match edit {
                SchemaEdit::Put(entry) => provisional.extend(provisional_id(&entry)),
                SchemaEdit::Remove(rowid, _) => drop(provisional.remove(&rowid)),
            }
        }
        Ok(())
    }

    /// Turns the error for a frame that does not fit the schema into a gap, since that is no damage while ids are in doubt.
    #[cold]
    pub(crate) fn gap_if_in_doubt(&self, error: CdcError, path: &Path) -> CdcError {
        let is_misfit =
            error.kind() == ErrorKind::Corrupt && std::error::Error::source(&error).is_none();
        let is_in_doubt =
            self.unseen.is_some() || self.provisional.as_ref().is_some_and(|ids| !ids.is_empty());
        match error.offset() {
            Some(offset) if is_misfit && is_in_doubt => ambiguous(path, offset),
            _ => error,
        }
    }

    /// Whether a frame may mean another table by `id` than the catalog does.
    pub(crate) fn is_ambiguous(&self, id: TableId, catalog: &Catalog) -> bool {
        self.was_provisional(id, catalog) || self.may_be_taken_over(id, catalog)
    }

    /// Whether `id` was the provisional one of a table that has another now.
    fn was_provisional(&self, id: TableId, catalog: &Catalog) -> bool {
        let owner = || catalog.objects.with_id(id).map(|object| object.rowid());
        let mut ids = self.provisional.iter().flatten();
        ids.any(|(&rowid, &was)| was == (ObjectKind::Table, id) && owner() != Some(rowid))
    }

    /// Whether `id` is provisional, and an unseen checkpoint may have given that root page to another new table.
    fn may_be_taken_over(&self, id: TableId, catalog: &Catalog) -> bool {
        let objects = &catalog.objects;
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

    /// Whether a frame alters an object under another id, which would pass for a drop and a create.
    pub(crate) fn has_ambiguous_edits(
        &self,
        frame: &Transaction<'_>,
        catalog: &Catalog,
    ) -> Result<bool, ReadError> {
        if self.provisional.is_none() && self.unseen.is_none() {
            return Ok(false);
        }
        let has_other_id = |edit: &SchemaEdit| match edit {
            SchemaEdit::Put(entry) if entry.root_page < 0 => {
                entry.id().is_some_and(|id| self.was_provisional(id, catalog))
            }
            SchemaEdit::Put(entry) => {
                let known = catalog.objects.row(entry.rowid).filter(|_| self.unseen.is_some());
                entry.root_page > 0 && known.is_some_and(|known| known.root_page() < 0)
            }
            SchemaEdit::Remove(..) => false,
        };
        Ok(SchemaEdit::all_in(frame)?.iter().any(has_other_id))
    }
}

fn provisional_id(entry: &SchemaEntry) -> Option<(Rowid, (ObjectKind, TableId))> {
    entry.id().filter(|_| entry.root_page < 0).map(|id| (entry.rowid, (entry.kind, id)))
}

/// The gap for a frame whose ids have two meanings.
pub(crate) fn ambiguous(path: &Path, offset: u64) -> CdcError {
    let cause = format!(
        "the frame at offset {offset} was written beside a passive or interrupted checkpoint that changed table \
         ids, so its tables cannot be told"
    );
    let remedy = "start again from a snapshot after the next checkpoint";
    CdcError::new(ErrorKind::Gap, path, cause, remedy).at_offset(offset)
}
