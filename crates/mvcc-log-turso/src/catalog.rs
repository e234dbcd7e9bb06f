//! What each table id means as of the last accepted frame.
//!
//! It is kept from the same bytes that a reader sees, the database file and the log's schema ops, and never from the
//! engine's memory, whose ids can go stale.

use std::collections::BTreeSet;

use mvcc_log_cdc::reader::{Input, Reader};
use mvcc_log_cdc::{CdcError, Table};
use mvcc_log_format::{CommitTs, ObjectKind, Position, TableId};
use mvcc_log_history::Base;
pub(crate) use mvcc_log_history::schema::SchemaEdit;
use mvcc_log_history::schema::{Schema, SchemaEntry};
use mvcc_log_writer::{KeyLayout, SchemaContext, TableInfo};

use crate::Error;
use crate::files::Files;

struct Object {
    entry: SchemaEntry,
    /// `None` also for a table whose definition cannot be read. Its deletes carry the rowid, and no guess at a key.
    table: Option<Table>,
}

impl From<SchemaEntry> for Object {
    fn from(entry: SchemaEntry) -> Self {
        let defined =
            entry.id().zip(entry.sql.as_deref()).filter(|_| entry.kind == ObjectKind::Table);
        Self { table: defined.and_then(|(id, sql)| Table::parse(id, &entry.name, sql).ok()), entry }
    }
}

impl AsRef<SchemaEntry> for Object {
    fn as_ref(&self) -> &SchemaEntry {
        &self.entry
    }
}

pub(crate) struct Catalog {
    /// The boundary of the database file that it started from.
    pub(crate) boundary: CommitTs,
    schema: Schema<Object>,
}

impl Catalog {
    /// The database file's schema, with the log's frames up to `end` applied.
    pub(crate) fn load(files: &Files, base: &Base, end: Position) -> Result<Self, Error> {
        let (path, boundary) = (files.log_path(), base.boundary);
        let mut options = files.reader_options();
        options.cipher = base.cipher;
        let mut reader = Reader::new(Input::file(files.log.clone()), options);
        let mut schema = Schema::of(&base.schema);
        if !schema.replay(&mut reader, boundary, end).map_err(CdcError::reading(path))? {
            let reason = "the log no longer holds the frames that were written to it; open the database again";
            return Err(Error::refused(path, reason));
        }
        Ok(Self { boundary, schema })
    }

    pub(crate) fn apply(&mut self, edit: SchemaEdit) {
        self.schema.apply(edit);
    }

    /// Whether every table and index has the same id in both.
    pub(crate) fn has_ids_of(&self, other: &Self) -> bool {
        fn ids(catalog: &Catalog) -> BTreeSet<(TableId, &str)> {
            catalog
                .schema
                .iter()
                .filter_map(|Object { entry, .. }| Some((entry.id()?, &*entry.name)))
                .collect()
        }
        ids(self) == ids(other)
    }
}

impl SchemaContext for Catalog {
    #[inline]
    fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
        let object =
            self.schema.with_id(id).filter(|object| object.entry.kind != ObjectKind::Index)?;
        let key = match &object.table {
            Some(table) if table.rowid_alias().is_some() => KeyLayout::RowidAlias,
            Some(table) => KeyLayout::Slots(table.key()),
            None => KeyLayout::None,
        };
        Some(TableInfo::new(&object.entry.name, key))
    }
}
