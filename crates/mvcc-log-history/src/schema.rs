//! `sqlite_schema` as rows, and the one replay of a log's schema ops over them.

use std::collections::{BTreeMap, HashMap};

use mvcc_log_format::{
    CommitTs, FormatError, ObjectKind, Op, OpBody, Position, Record, Rowid, SchemaRow, TableId,
    is_reserved_name,
};
use mvcc_log_reader::{ReadError, Reader, Transaction};

/// One row of `sqlite_schema`: a table, index, view or trigger.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are the row's columns")]
pub struct SchemaEntry {
    pub rowid: Rowid,
    pub kind: ObjectKind,
    pub name: String,
    pub table_name: String,
    pub root_page: i64,
    pub sql: Option<String>,
}

/// All of an object that a checkpoint leaves as it is: kind, name, table and SQL.
pub type Definition<'a> = (ObjectKind, &'a str, &'a str, Option<&'a str>);

impl SchemaEntry {
    /// Reads a `sqlite_schema` record.
    pub fn parse(rowid: Rowid, record: Record<'_>) -> Result<Self, FormatError> {
        let row = SchemaRow::parse(record)?;
        Ok(Self {
            rowid,
            kind: row.kind,
            name: row.name.to_owned(),
            table_name: row.table_name.to_owned(),
            root_page: row.root_page,
            sql: row.sql.map(str::to_owned),
        })
    }

    /// Appends its record to `out`, and returns that record.
    pub fn encode<'a>(&self, out: &'a mut Vec<u8>) -> Record<'a> {
        SchemaRow::new(self.kind, &self.name, &self.table_name, self.root_page, self.sql.as_deref())
            .encode(out)
    }

    /// The id under which ops address it, if it has a b-tree.
    pub fn id(&self) -> Option<TableId> {
        TableId::from_root_page(self.root_page)
    }

    /// Whether it is the engine's own, or belongs to such a table.
    pub fn is_reserved(&self) -> bool {
        is_reserved_name(&self.name) || is_reserved_name(&self.table_name)
    }

    /// Whether its SQL may say WITHOUT ROWID. Only its root page tells for sure.
    pub(crate) fn may_lack_rowids(&self) -> bool {
        self.sql.as_ref().is_some_and(|sql| sql.to_ascii_uppercase().contains("WITHOUT"))
    }

    /// See [`Definition`].
    pub fn definition(&self) -> Definition<'_> {
        (self.kind, &self.name, &self.table_name, self.sql.as_deref())
    }
}

impl AsRef<Self> for SchemaEntry {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// What one op does to one row of `sqlite_schema`.
#[derive(Debug, Clone)]
pub enum SchemaEdit {
    /// The row is written.
    Put(SchemaEntry),
    /// The row is deleted. Only a portable frame says what it was.
    Remove(Rowid, Option<SchemaEntry>),
}

impl SchemaEdit {
    /// `None` for an op on any other table.
    #[inline]
    pub fn of(op: &Op<'_>) -> Result<Option<Self>, FormatError> {
        Ok(match op.body {
            _ if op.table != TableId::SCHEMA => None,
            OpBody::UpsertRow { rowid, record } => {
                Some(Self::Put(SchemaEntry::parse(rowid, record)?))
            }
            OpBody::DeleteRow { rowid } => {
                let old = op.delete_identity()?.old_record;
                Some(Self::Remove(
                    rowid,
                    old.map(|old| SchemaEntry::parse(rowid, old)).transpose()?,
                ))
            }
            _ => None,
        })
    }

    /// A frame's edits, in order.
    pub fn all_in(frame: &Transaction<'_>) -> Result<Vec<Self>, ReadError> {
        let (mut ops, mut edits) = (frame.ops(), Vec::new());
        while frame.has_schema_ops()
            && let Some(op) = ops.next_op()?
        {
            edits.extend(
                Self::of(&op).map_err(|cause| ReadError::corrupt(frame.frame().offset, cause))?,
            );
        }
        Ok(edits)
    }
}

/// `sqlite_schema` at one moment. `T` is an entry with whatever its user has worked out about it.
#[derive(Debug, Clone)]
pub struct Schema<T = SchemaEntry> {
    rows: BTreeMap<Rowid, T>,
    by_id: BTreeMap<TableId, Rowid>,
    /// By lower-case name. Triggers have names of their own, so they are left out.
    by_name: HashMap<String, Rowid>,
}

impl<T> Default for Schema<T> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), by_id: BTreeMap::new(), by_name: HashMap::new() }
    }
}

impl<T: AsRef<SchemaEntry>> Schema<T> {
    /// The rows in rowid order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.rows.values()
    }

    /// The row with this rowid.
    pub fn row(&self, rowid: Rowid) -> Option<&T> {
        self.rows.get(&rowid)
    }

    /// The table or index with this id.
    #[inline]
    pub fn with_id(&self, id: TableId) -> Option<&T> {
        self.rows.get(self.by_id.get(&id)?)
    }

    /// The table, index or view with this name, in any letter case.
    pub fn named(&self, name: &str) -> Option<&T> {
        self.rows.get(self.by_name.get(&name.to_ascii_lowercase())?)
    }

    /// Writes a row, in place of any with its rowid.
    pub fn insert(&mut self, row: T) {
        let entry = row.as_ref();
        self.remove(entry.rowid);
        if let Some(id) = entry.id() {
            self.by_id.insert(id, entry.rowid);
        }
        if entry.kind != ObjectKind::Trigger {
            self.by_name.insert(entry.name.to_ascii_lowercase(), entry.rowid);
        }
        self.rows.insert(entry.rowid, row);
    }

    /// Deletes a row. Its id or name may have passed to another row already, which then keeps it.
    pub fn remove(&mut self, rowid: Rowid) -> Option<T> {
        let row = self.rows.remove(&rowid)?;
        if let Some(id) = row.as_ref().id().filter(|id| self.by_id.get(id) == Some(&rowid)) {
            self.by_id.remove(&id);
        }
        let name = row.as_ref().name.to_ascii_lowercase();
        if self.by_name.get(&name) == Some(&rowid) {
            self.by_name.remove(&name);
        }
        Some(row)
    }

    /// Whether the user's objects are defined as in `other`, whatever their pages and rowids.
    ///
    /// After a checkpoint they should be. But Turso 0.8.3 can bring back a dropped trigger or view there, and its
    /// VACUUM can respell an object's SQL. No frame shows either.
    pub fn defines_same_objects(&self, other: &[SchemaEntry]) -> bool {
        fn sorted<'a>(entries: impl Iterator<Item = &'a SchemaEntry>) -> Vec<Definition<'a>> {
            let mut all: Vec<_> =
                entries.filter(|entry| !entry.is_reserved()).map(SchemaEntry::definition).collect();
            all.sort_unstable();
            all
        }
        sorted(self.iter().map(AsRef::as_ref)) == sorted(other.iter())
    }
}

impl<T: AsRef<SchemaEntry> + From<SchemaEntry>> Schema<T> {
    /// The schema with these rows.
    pub fn of(entries: &[SchemaEntry]) -> Self {
        let mut schema = Self::default();
        entries.iter().for_each(|entry| schema.insert(entry.clone().into()));
        schema
    }

    /// Does what the engine's recovery does with a schema op.
    pub fn apply(&mut self, edit: SchemaEdit) {
        match edit {
            SchemaEdit::Put(entry) => self.insert(entry.into()),
            SchemaEdit::Remove(rowid, _) => drop(self.remove(rowid)),
        }
    }

    /// Applies the frames above `boundary`, up to `end`. `false` if the log does not pass through there.
    pub fn replay(
        &mut self,
        reader: &mut Reader<'_>,
        boundary: CommitTs,
        end: Position,
    ) -> Result<bool, ReadError> {
        let mut reached = reader.position().unwrap_or(Position::start(end.salt));
        while reached.offset < end.offset
            && let Some(frame) = reader.next_transaction()?
        {
            reached = frame.position();
            if frame.commit_ts() > boundary {
                SchemaEdit::all_in(&frame)?.into_iter().for_each(|edit| self.apply(edit));
            }
        }
        Ok(reached == end)
    }
}
