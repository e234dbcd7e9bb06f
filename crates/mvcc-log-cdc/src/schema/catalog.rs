//! `sqlite_schema` as of the latest frame, and what each id means in it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_format::{ObjectKind, OpBody, Rowid, TableId};
use mvcc_log_history::schema::{Schema, SchemaEdit, SchemaEntry};
use mvcc_log_history::{TYPES_TABLE, type_statement};
use mvcc_log_reader::{ReadError, Transaction};

use super::mentions::Mentions;
use super::parse::parse_table;
use super::{SchemaChange, SchemaObject, Table, UserTypes};
use crate::{CdcError, ErrorKind, Notice, StreamOptions};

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
    /// The log, for messages.
    path: PathBuf,
    /// Whether it began from a database's whole schema, or knows only what the log has shown.
    pub(crate) is_complete: bool,
    column_limit: usize,
    pub(crate) objects: Schema<SchemaObject>,
    /// The tables that the latest schema frame changed or dropped, as they were before it.
    pub(crate) superseded: HashMap<TableId, TableEntry>,
    pub(crate) notices: Vec<Notice>,
    mentions: Mentions,
    types: UserTypes,
    /// The id of the table that defines the types.
    types_table: Option<TableId>,
    /// The number of the key's index, by table name, where ALTER has reprinted the constraints in another order.
    former_key_indexes: HashMap<String, usize>,
    /// Whether any table so far has had values to decode.
    pub(crate) has_stored_forms: bool,
}

impl Catalog {
    /// `entries` is the whole schema, or `None` for a log by itself. Tables that `earlier` has are not parsed again.
    pub(crate) fn new(
        path: &Path,
        entries: Option<&[SchemaEntry]>,
        types: &[String],
        earlier: Option<&Self>,
        options: &StreamOptions,
    ) -> Result<Self, CdcError> {
        let mut catalog = Self {
            path: path.to_owned(),
            is_complete: entries.is_some(),
            column_limit: options.limits.columns,
            objects: Schema::default(),
            superseded: HashMap::new(),
            notices: Vec::new(),
            mentions: earlier
                .map_or_else(|| Mentions::new(options), |earlier| earlier.mentions.clone()),
            former_key_indexes: earlier
                .map(|earlier| earlier.former_key_indexes.clone())
                .unwrap_or_default(),
            has_stored_forms: earlier.is_some_and(|earlier| earlier.has_stored_forms),
            types: earlier.map(|earlier| earlier.types.clone()).unwrap_or_default(),
            types_table: entries.unwrap_or_default().iter().find_map(id_of_types_table),
        };
        types.iter().for_each(|sql| catalog.types.define(sql));
        for entry in entries.unwrap_or_default() {
            let known = earlier.and_then(|earlier| earlier.objects.row(entry.rowid));
            let object = match known.filter(|known| known.entry() == entry) {
                Some(known) => known.clone(),
                None => catalog.describe(entry.clone())?,
            };
            catalog.mentions.note(&object, &mut catalog.notices);
            catalog.objects.insert(object);
        }
        Ok(catalog)
    }

    /// All objects but the engine's own.
    pub(crate) fn user_objects(&self) -> impl Iterator<Item = &SchemaObject> {
        self.objects.iter().filter(|object| !object.is_reserved())
    }

    pub(crate) fn table(&self, id: TableId) -> Option<TableEntry> {
        self.entry(self.objects.with_id(id)?)
    }

    /// Whether a frame has rows of the table that defines the types.
    #[inline]
    pub(crate) fn writes_types(&self, transaction: &Transaction<'_>) -> bool {
        self.types_table.is_some_and(|id| transaction.tables().iter().any(|table| table.id == id))
    }

    /// Takes note of the types that a frame defines. Call it first, since the frame's tables may have them.
    pub(crate) fn follow_types(&mut self, transaction: &Transaction<'_>) -> Result<(), ReadError> {
        for edit in SchemaEdit::all_in(transaction)? {
            if let SchemaEdit::Put(entry) = edit {
                self.types_table = id_of_types_table(&entry).or(self.types_table);
            }
        }
        if !self.writes_types(transaction) {
            return Ok(());
        }
        let mut ops = transaction.ops();
        while let Some(op) = ops.next_op()? {
            if let OpBody::UpsertRow { record, .. } = op.body
                && Some(op.table) == self.types_table
                && let Some(sql) = type_statement(record)
            {
                self.types.define(sql);
            }
        }
        Ok(())
    }

    /// Applies a frame's schema ops. Returns their net effect on user objects: drops, then alters, then creates.
    /// If `tolerant`, the delete of an unknown row is passed over.
    pub(crate) fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        tolerant: bool,
    ) -> Result<Vec<SchemaChange>, CdcError> {
        let mut touched: Vec<Touched> =
            self.net_effect(transaction, tolerant)?.into_values().collect();
        touched.sort_unstable_by_key(|row| row.order);
        self.superseded = touched
            .iter()
            .filter_map(|row| self.entry(row.before.as_ref()?))
            .map(|entry| (entry.table.id, entry))
            .collect();
        for object in touched.iter().filter_map(|row| row.before.as_ref()) {
            self.objects.remove(object.rowid());
        }
        let mut changes = Vec::new();
        for Touched { before, after, .. } in touched {
            if let Some(object) = &after {
                self.refuse_twin(object, transaction.frame().offset)?;
                self.mentions.note(object, &mut self.notices);
                self.objects.insert(object.clone());
            }
            let visible =
                |object: Option<SchemaObject>| object.filter(|object| !object.is_reserved());
            match (visible(before), visible(after)) {
                (Some(old), Some(new)) if old.continues_as(&new) => {
                    if old.entry().definition() != new.entry().definition() {
                        self.mentions.note_alter(&old, &new, &mut self.notices);
                        changes.push(SchemaChange::Alter { old, new });
                    }
                }
                (old, new) => changes.extend(
                    old.map(SchemaChange::Drop).into_iter().chain(new.map(SchemaChange::Create)),
                ),
            }
        }
        changes.sort_by_key(SchemaChange::order);
        self.follow_key_indexes(&changes);
        Ok(changes)
    }

    /// Remembers the index of a key whose constraint ALTER has reprinted in another place. The indexes keep their
    /// numbers, and the running engine goes on using each as before.
    fn follow_key_indexes(&mut self, changes: &[SchemaChange]) {
        let mut kept = Vec::new();
        for change in changes {
            let Some(old) = change.before().and_then(SchemaObject::table) else { continue };
            let former = self.former_key_indexes.remove(&old.name);
            let Some(new) = change.after().and_then(SchemaObject::table) else { continue };
            if let Some((was, is)) = former.or(old.key_index_number).zip(new.key_index_number)
                && was != is
            {
                self.notices.extend(
                    former.is_none().then(|| Notice::IndexesReordered { table: new.name.clone() }),
                );
                kept.push((new.name.clone(), was));
            }
        }
        self.former_key_indexes.extend(kept);
    }

    fn net_effect(
        &mut self,
        transaction: &Transaction<'_>,
        tolerant: bool,
    ) -> Result<HashMap<Rowid, Touched>, CdcError> {
        let mut touched: HashMap<Rowid, Touched> = HashMap::new();
        let (offset, mut unknown) = (transaction.frame().offset, Vec::new());
        for edit in SchemaEdit::all_in(transaction).map_err(CdcError::reading(&self.path))? {
            let (SchemaEdit::Put(SchemaEntry { rowid, .. }) | SchemaEdit::Remove(rowid, _)) = edit;
            if !touched.contains_key(&rowid) {
                let known = self.objects.row(rowid);
                let before = match &edit {
                    SchemaEdit::Put(_) => known.cloned(),
                    // A plain frame deletes a row that a log by itself has never shown.
                    SchemaEdit::Remove(_, None) if known.is_none() && !self.is_complete => {
                        unknown.push(rowid);
                        None
                    }
                    SchemaEdit::Remove(_, logged) => self.deleted(rowid, logged.clone(), offset)?,
                };
                touched.insert(rowid, Touched { order: touched.len(), before, after: None });
            }
            let after = match edit {
                SchemaEdit::Put(entry) => Some(self.describe(entry)?),
                SchemaEdit::Remove(..) => None,
            };
            touched.entry(rowid).and_modify(|row| row.after = after);
        }
        // A rename rewrites every schema row. One that comes back with a real root page is the object that it was,
        // since a new object has none yet, and if that is reserved nobody needs to know more of it.
        let is_internal = |rowid: &Rowid| {
            touched[rowid]
                .after
                .as_ref()
                .is_some_and(|after| after.is_reserved() && after.root_page() > 0)
        };
        match unknown.into_iter().find(|rowid| !tolerant && !is_internal(rowid)) {
            Some(rowid) => {
                Err(needs_database(&self.path, offset, &format!("changes schema row {rowid}")))
            }
            None => Ok(touched),
        }
    }

    /// The object that a delete removes. `logged` is the old record, which only portable frames carry.
    fn deleted(
        &mut self,
        rowid: Rowid,
        logged: Option<SchemaEntry>,
        offset: u64,
    ) -> Result<Option<SchemaObject>, CdcError> {
        let known = self.objects.row(rowid);
        let Some(logged) = logged else { return Ok(known.cloned()) };
        let is_it = |known: &SchemaObject| {
            known.kind() == logged.kind && known.name().eq_ignore_ascii_case(&logged.name)
        };
        // A log by itself may not have shown the object, or may go on with real root pages after an interrupted checkpoint.
        if !self.is_complete && !known.is_some_and(|it| is_it(it) && it.id() == logged.id()) {
            return self.describe(logged).map(Some);
        }
        if let Some(other) = known.filter(|known| !is_it(known)) {
            let (logged, other) = (&logged.name, other.name());
            let cause =
                format!("deletes {logged:?} from the schema, whose row {rowid} is {other:?}");
            return Err(CdcError::mismatch(&self.path, offset, cause));
        }
        // As in the engine's recovery, deleting a row that is not there does nothing.
        Ok(known.cloned())
    }

    fn refuse_twin(&self, object: &SchemaObject, offset: u64) -> Result<(), CdcError> {
        let same_name =
            self.objects.named(object.name()).filter(|_| object.kind() == ObjectKind::Table);
        match same_name.or(object.id().and_then(|id| self.objects.with_id(id))) {
            Some(twin) if self.is_complete && !object.is_reserved() => {
                let (kind, name, twin) = (object.kind(), object.name(), twin.name());
                let cause = format!(
                    "creates {kind} {name:?}, but the schema has {twin:?} under that name or root page"
                );
                Err(CdcError::mismatch(&self.path, offset, cause))
            }
            _ => Ok(()),
        }
    }

    fn describe(&mut self, entry: SchemaEntry) -> Result<SchemaObject, CdcError> {
        let mut object = SchemaObject::from(entry);
        let (ObjectKind::Table, Some(id)) = (object.kind(), object.id()) else { return Ok(object) };
        let table = parse_table(id, object.name(), object.sql().unwrap_or_default(), &self.types)
            .unwrap_or_else(|cause| {
                if !object.is_reserved() {
                    self.notices
                        .push(Notice::ColumnsUnknown { table: object.name().to_owned(), cause });
                }
                Table::named(id, object.name())
            });
        if table.columns().is_some_and(|columns| columns.len() > self.column_limit) {
            let cause =
                format!("table {:?} has more than {} columns", table.name, self.column_limit);
            let remedy = "raise the limit in the library's options";
            return Err(CdcError::unsupported(&self.path, cause, remedy).in_table(&table.name));
        }
        self.has_stored_forms |= table.has_stored_forms;
        object.table = Some(Arc::new(table));
        Ok(object)
    }

    fn entry(&self, object: &SchemaObject) -> Option<TableEntry> {
        let table = object.table.clone()?;
        let former = self.former_key_indexes.get(&table.name).copied();
        let number = table.key_index_number.map(|number| former.unwrap_or(number));
        let index = number
            .and_then(|it| self.objects.named(&format!("sqlite_autoindex_{}_{it}", table.name)));
        let key_index = index
            .filter(|index| index.table_name().eq_ignore_ascii_case(&table.name))
            .and_then(SchemaObject::id);
        Some(TableEntry { table, is_reserved: object.is_reserved(), key_index })
    }
}

fn id_of_types_table(entry: &SchemaEntry) -> Option<TableId> {
    entry.id().filter(|_| entry.name == TYPES_TABLE)
}

/// `what` goes on from "the plain frame at offset N".
pub(crate) fn needs_database(path: &Path, offset: u64, what: &str) -> CdcError {
    let cause = format!("the plain frame at offset {offset} {what}, which this log does not name");
    let remedy = "the database file is needed, so give its path instead of the log's";
    CdcError::new(ErrorKind::NeedsDatabase, path, cause, remedy).at_offset(offset)
}
