//! `sqlite_schema` as of the latest frame, and what each id means in it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use mvcc_log_format::{FormatError, ObjectKind, OpBody, Rowid, SchemaRow, TableId};
use mvcc_log_reader::{ReadError, Transaction};

use super::parse::parse_table;
use super::{SchemaChange, SchemaObject, Table};
use crate::Notice;

/// Why a frame's schema ops cannot be applied.
pub(crate) enum SchemaFault {
    Read(ReadError),
    Format(FormatError),
    /// A plain frame deletes a row that the catalog never saw.
    UnknownRow(Rowid),
    /// The frame does not fit the catalog. The text goes on from "the frame at offset N".
    Mismatch(String),
    TooManyColumns(String),
}

#[derive(Debug, Clone)]
pub(crate) struct TableEntry {
    pub(crate) table: Arc<Table>,
    pub(crate) is_reserved: bool,
    /// The automatic index of a primary key that is not the rowid.
    pub(crate) key_index: Option<TableId>,
}

/// One schema row before and after a frame.
struct Touched {
    order: usize,
    before: Option<SchemaObject>,
    after: Option<SchemaObject>,
}

pub(crate) struct Catalog {
    /// Whether it began from a database's whole schema, or knows only what the log has shown.
    pub(crate) is_complete: bool,
    column_limit: usize,
    objects: BTreeMap<Rowid, SchemaObject>,
    /// The schema rows of the objects with a b-tree.
    by_id: HashMap<TableId, Rowid>,
    /// The schema rows by lower-case name. Triggers have names of their own, so they are left out.
    by_name: HashMap<String, Rowid>,
    /// The tables that the latest schema frame changed or dropped, as they were before it.
    pub(crate) superseded: HashMap<TableId, TableEntry>,
    pub(crate) notices: Vec<Notice>,
}

impl Catalog {
    /// `objects` is the whole schema, or `None` for a log by itself.
    pub(crate) fn new(
        objects: Option<&[SchemaObject]>,
        column_limit: usize,
    ) -> Result<Self, SchemaFault> {
        let mut catalog = Self {
            is_complete: objects.is_some(),
            column_limit,
            objects: BTreeMap::new(),
            by_id: HashMap::new(),
            by_name: HashMap::new(),
            superseded: HashMap::new(),
            notices: Vec::new(),
        };
        for object in objects.unwrap_or_default() {
            let object = catalog.describe(object.clone())?;
            catalog.insert(object);
        }
        Ok(catalog)
    }

    /// In the order of `sqlite_schema`.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &SchemaObject> {
        self.objects.values()
    }

    pub(crate) fn object(&self, id: TableId) -> Option<&SchemaObject> {
        self.objects.get(self.by_id.get(&id)?)
    }

    pub(crate) fn named(&self, name: &str) -> Option<&SchemaObject> {
        self.objects.get(self.by_name.get(&name.to_ascii_lowercase())?)
    }

    pub(crate) fn table(&self, id: TableId) -> Option<TableEntry> {
        self.entry(self.object(id)?)
    }

    /// Whether the user's objects are defined as in `other`, whatever their pages and rowids.
    pub(crate) fn defines_same_objects(&self, other: &Self) -> bool {
        fn definitions(catalog: &Catalog) -> Vec<(ObjectKind, &str, &str, Option<&str>)> {
            let mut all: Vec<_> = catalog
                .objects()
                .filter(|object| !object.is_reserved())
                .map(SchemaObject::definition)
                .collect();
            all.sort_unstable();
            all
        }
        definitions(self) == definitions(other)
    }

    /// Applies a frame's schema ops. Returns their net effect on user objects: drops, then alters, then creates.
    /// If `tolerant`, the delete of an unknown row is passed over.
    pub(crate) fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        tolerant: bool,
    ) -> Result<Vec<SchemaChange>, SchemaFault> {
        let mut touched: Vec<Touched> =
            self.net_effect(transaction, tolerant)?.into_values().collect();
        touched.sort_unstable_by_key(|row| row.order);
        self.superseded = touched
            .iter()
            .filter_map(|row| self.entry(row.before.as_ref()?))
            .map(|entry| (entry.table.id, entry))
            .collect();
        for object in touched.iter().filter_map(|row| row.before.as_ref()) {
            self.remove(object.rowid);
        }
        let mut changes = Vec::new();
        for Touched { before, after, .. } in touched {
            if let Some(object) = &after {
                self.refuse_twin(object)?;
                self.insert(object.clone());
            }
            let visible =
                |object: Option<SchemaObject>| object.filter(|object| !object.is_reserved());
            match (visible(before), visible(after)) {
                (Some(old), Some(new)) if old.continues_as(&new) => {
                    if old.definition() != new.definition() {
                        changes.push(SchemaChange::Alter { old, new });
                    }
                }
                (old, new) => changes.extend(
                    old.map(SchemaChange::Drop).into_iter().chain(new.map(SchemaChange::Create)),
                ),
            }
        }
        changes.sort_by_key(|change| (change.after().is_some(), change.before().is_none()));
        Ok(changes)
    }

    fn net_effect(
        &mut self,
        transaction: &Transaction<'_>,
        tolerant: bool,
    ) -> Result<HashMap<Rowid, Touched>, SchemaFault> {
        let mut touched: HashMap<Rowid, Touched> = HashMap::new();
        let (mut ops, mut unknown) = (transaction.ops(), Vec::new());
        while let Some(op) = ops.next_op().map_err(SchemaFault::Read)? {
            let (rowid, record, is_delete) = match op.body {
                _ if op.table != TableId::SCHEMA => continue,
                OpBody::UpsertRow { rowid, record } => (rowid, Some(record), false),
                OpBody::DeleteRow { rowid } => {
                    (rowid, op.delete_identity().map_err(SchemaFault::Format)?.old_record, true)
                }
                _ => continue,
            };
            let row = record.map(SchemaRow::parse).transpose().map_err(SchemaFault::Format)?;
            let logged = row.map(|row| SchemaObject::from_row(rowid, &row));
            if !touched.contains_key(&rowid) {
                let before = match is_delete.then(|| self.deleted(rowid, logged.clone())) {
                    None => self.objects.get(&rowid).cloned(),
                    Some(Err(SchemaFault::UnknownRow(_))) => {
                        unknown.push(rowid);
                        None
                    }
                    Some(deleted) => deleted?,
                };
                touched.insert(rowid, Touched { order: touched.len(), before, after: None });
            }
            let after =
                logged.filter(|_| !is_delete).map(|object| self.describe(object)).transpose()?;
            touched.entry(rowid).and_modify(|row| row.after = after);
        }
        // A rename rewrites every schema row. One that comes back with a real root page is the object that it was,
        // since a new object has none yet, and if that is reserved nobody needs to know more of it.
        let is_internal = |rowid: &Rowid| {
            touched[rowid]
                .after
                .as_ref()
                .is_some_and(|after| after.is_reserved() && after.root_page > 0)
        };
        match unknown.into_iter().find(|rowid| !tolerant && !is_internal(rowid)) {
            Some(rowid) => Err(SchemaFault::UnknownRow(rowid)),
            None => Ok(touched),
        }
    }

    /// The object that a delete removes. `logged` is the old record, which only portable frames carry.
    fn deleted(
        &mut self,
        rowid: Rowid,
        logged: Option<SchemaObject>,
    ) -> Result<Option<SchemaObject>, SchemaFault> {
        match (self.objects.get(&rowid), logged) {
            (Some(known), Some(logged))
                if known.kind != logged.kind || !known.name.eq_ignore_ascii_case(&logged.name) =>
            {
                if !self.is_complete {
                    return self.describe(logged).map(Some);
                }
                let (logged, known) = (&logged.name, &known.name);
                Err(SchemaFault::Mismatch(format!(
                    "deletes {logged:?} from the schema, whose row {rowid} is {known:?}"
                )))
            }
            // After an interrupted checkpoint a log by itself goes on with real root pages.
            (Some(known), Some(logged)) if !self.is_complete && known.id() != logged.id() => {
                self.describe(logged).map(Some)
            }
            (Some(known), _) => Ok(Some(known.clone())),
            // As in the engine's recovery, deleting a row that is not there does nothing.
            (None, _) if self.is_complete => Ok(None),
            (None, Some(logged)) => self.describe(logged).map(Some),
            (None, None) => Err(SchemaFault::UnknownRow(rowid)),
        }
    }

    fn refuse_twin(&self, object: &SchemaObject) -> Result<(), SchemaFault> {
        let same_name = self.named(&object.name).filter(|_| object.kind == ObjectKind::Table);
        match same_name.or(object.id().and_then(|id| self.object(id))) {
            Some(twin) if self.is_complete && !object.is_reserved() => {
                Err(SchemaFault::Mismatch(format!(
                    "creates {} {:?}, but the schema has {:?} under that name or root page",
                    object.kind, object.name, twin.name
                )))
            }
            _ => Ok(()),
        }
    }

    fn describe(&mut self, mut object: SchemaObject) -> Result<SchemaObject, SchemaFault> {
        let (ObjectKind::Table, Some(id)) = (object.kind, object.id()) else { return Ok(object) };
        let table = parse_table(id, &object.name, object.sql().unwrap_or_default()).unwrap_or_else(
            |cause| {
                if !object.is_reserved() {
                    self.notices.push(Notice::ColumnsUnknown { table: object.name.clone(), cause });
                }
                Table::named(id, &object.name)
            },
        );
        if table.columns().is_some_and(|columns| columns.len() > self.column_limit) {
            return Err(SchemaFault::TooManyColumns(object.name));
        }
        object.table = Some(Arc::new(table));
        Ok(object)
    }

    fn entry(&self, object: &SchemaObject) -> Option<TableEntry> {
        let table = object.table.clone()?;
        let index = table
            .key_index_number
            .and_then(|number| self.named(&format!("sqlite_autoindex_{}_{number}", table.name)));
        let key_index = index
            .filter(|index| index.table_name.eq_ignore_ascii_case(&table.name))
            .and_then(SchemaObject::id);
        Some(TableEntry { table, is_reserved: object.is_reserved(), key_index })
    }

    fn insert(&mut self, object: SchemaObject) {
        self.remove(object.rowid);
        if let Some(id) = object.id() {
            self.by_id.insert(id, object.rowid);
        }
        if object.kind != ObjectKind::Trigger {
            self.by_name.insert(object.name.to_ascii_lowercase(), object.rowid);
        }
        self.objects.insert(object.rowid, object);
    }

    fn remove(&mut self, rowid: Rowid) {
        let Some(object) = self.objects.remove(&rowid) else { return };
        if let Some(id) = object.id().filter(|id| self.by_id.get(id) == Some(&rowid)) {
            self.by_id.remove(&id);
        }
        let name = object.name.to_ascii_lowercase();
        if self.by_name.get(&name) == Some(&rowid) {
            self.by_name.remove(&name);
        }
    }
}
