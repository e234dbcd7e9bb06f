//! What each table id means as of the last accepted frame.
//!
//! It is kept from the same bytes that a reader sees, the database file and the log's schema ops, and never from the
//! engine's memory, whose ids can go stale.

use std::collections::{BTreeMap, BTreeSet};

use mvcc_log_cdc::reader::{Input, Reader};
use mvcc_log_cdc::{Base, CdcError, Table};
use mvcc_log_format::{
    CommitTs, FormatError, ObjectKind, Op, OpBody, Position, Rowid, SchemaRow, TableId,
};
use mvcc_log_writer::{KeyLayout, SchemaContext, TableInfo};

use crate::Error;
use crate::files::Files;

/// What one schema op does to one row of `sqlite_schema`.
pub(crate) struct SchemaEdit {
    rowid: Rowid,
    /// `None` if the row is gone, or has no b-tree.
    tree: Option<Tree>,
}

struct Tree {
    id: TableId,
    name: String,
    is_index: bool,
    /// `None` if its definition cannot be read. Its deletes then carry the rowid, and no guess at a key.
    table: Option<Table>,
}

impl SchemaEdit {
    /// `None` for an op on any other table.
    #[inline]
    pub(crate) fn of(op: &Op<'_>) -> Result<Option<Self>, FormatError> {
        Ok(match op.body {
            _ if op.table != TableId::SCHEMA => None,
            OpBody::UpsertRow { rowid, record } => {
                Some(Self::set(rowid, &SchemaRow::parse(record)?))
            }
            OpBody::DeleteRow { rowid } => Some(Self { rowid, tree: None }),
            _ => None,
        })
    }

    fn set(rowid: Rowid, row: &SchemaRow<'_>) -> Self {
        let tree = row.id().map(|id| Tree {
            id,
            name: row.name.to_owned(),
            is_index: row.kind == ObjectKind::Index,
            table: row
                .sql
                .filter(|_| row.kind == ObjectKind::Table)
                .and_then(|sql| Table::parse(id, row.name, sql).ok()),
        });
        Self { rowid, tree }
    }
}

pub(crate) struct Catalog {
    /// The boundary of the database file that it started from.
    pub(crate) boundary: CommitTs,
    ids: BTreeMap<Rowid, TableId>,
    trees: BTreeMap<TableId, (Rowid, Tree)>,
}

impl Catalog {
    /// The database file's schema, with the log's frames up to `end` applied.
    pub(crate) fn load(files: &Files, base: &Base, end: Position) -> Result<Self, Error> {
        let mut catalog =
            Self { boundary: base.boundary(), ids: BTreeMap::new(), trees: BTreeMap::new() };
        for object in base.objects() {
            let (name, table_name) = (object.name(), object.table_name());
            let row =
                SchemaRow::new(object.kind(), name, table_name, object.root_page(), object.sql());
            catalog.apply(SchemaEdit::set(object.rowid(), &row));
        }
        let path = files.log_path();
        let unreadable = |error| CdcError::from_read(path, error);
        let mut options = files.reader_options();
        options.cipher = base.cipher();
        let mut reader = Reader::new(Input::file(files.log.clone()), options);
        let mut reached = Position::start(end.salt);
        while reached != end {
            let Some(frame) = reader.next_transaction().map_err(unreadable)? else {
                let reason = "the log no longer holds the frames that were written to it; open the database again";
                return Err(Error::refused(path, reason));
            };
            reached = frame.position();
            if frame.commit_ts() <= base.boundary() || !frame.has_schema_ops() {
                continue;
            }
            let mut ops = frame.ops();
            while let Some(op) = ops.next_op().map_err(unreadable)? {
                let edit = SchemaEdit::of(&op).map_err(|cause| Error::write(path)(cause.into()))?;
                edit.into_iter().for_each(|edit| catalog.apply(edit));
            }
        }
        Ok(catalog)
    }

    pub(crate) fn apply(&mut self, SchemaEdit { rowid, tree }: SchemaEdit) {
        if let Some(id) = self.ids.remove(&rowid)
            && self.trees.get(&id).is_some_and(|&(owner, _)| owner == rowid)
        {
            self.trees.remove(&id);
        }
        if let Some(tree) = tree {
            self.ids.insert(rowid, tree.id);
            self.trees.insert(tree.id, (rowid, tree));
        }
    }

    /// Whether every table and index has the same id in both.
    pub(crate) fn has_ids_of(&self, other: &Self) -> bool {
        fn ids(catalog: &Catalog) -> BTreeSet<(TableId, &str)> {
            catalog.trees.iter().map(|(&id, (_, tree))| (id, tree.name.as_str())).collect()
        }
        ids(self) == ids(other)
    }
}

impl SchemaContext for Catalog {
    #[inline]
    fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
        let (_, tree) = self.trees.get(&id).filter(|(_, tree)| !tree.is_index)?;
        let key = match &tree.table {
            Some(table) if table.rowid_alias().is_some() => KeyLayout::RowidAlias,
            Some(table) => KeyLayout::Slots(table.key()),
            None => KeyLayout::None,
        };
        Some(TableInfo::new(&tree.name, key))
    }
}
