use std::sync::Arc;

use mvcc_log_format::{ObjectKind, Rowid, TableId};
use mvcc_log_history::SchemaEntry;

use super::Table;

/// A table, index, view or trigger: one row of `sqlite_schema`.
#[derive(Debug, Clone)]
pub struct SchemaObject {
    entry: SchemaEntry,
    pub(crate) table: Option<Arc<Table>>,
}

#[doc(hidden)]
impl From<SchemaEntry> for SchemaObject {
    fn from(entry: SchemaEntry) -> Self {
        Self { entry, table: None }
    }
}

#[doc(hidden)]
impl AsRef<SchemaEntry> for SchemaObject {
    fn as_ref(&self) -> &SchemaEntry {
        &self.entry
    }
}

impl SchemaObject {
    /// This table under another definition.
    pub(crate) fn shown_as(&self, sql: &str, table: Arc<Table>) -> Self {
        Self {
            entry: SchemaEntry { sql: Some(sql.into()), ..self.entry.clone() },
            table: Some(table),
        }
    }

    pub(crate) fn entry(&self) -> &SchemaEntry {
        &self.entry
    }

    /// Its row in `sqlite_schema`.
    pub fn rowid(&self) -> Rowid {
        self.entry.rowid
    }

    /// What it is.
    pub fn kind(&self) -> ObjectKind {
        self.entry.kind
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// The table that an index or trigger belongs to; otherwise the name again.
    pub fn table_name(&self) -> &str {
        &self.entry.table_name
    }

    /// `sqlite_schema.rootpage`.
    pub fn root_page(&self) -> i64 {
        self.entry.root_page
    }

    /// The CREATE statement as the engine reprinted it. Automatic indexes have none.
    pub fn sql(&self) -> Option<&str> {
        self.entry.sql.as_deref()
    }

    /// The columns and key, if this is a table with rows of its own and comes from a stream.
    pub fn table(&self) -> Option<&Arc<Table>> {
        self.table.as_ref()
    }

    /// Appends its `sqlite_schema` record to `out`, and returns that record.
    pub fn encode<'a>(&self, out: &'a mut Vec<u8>) -> mvcc_log_format::Record<'a> {
        self.entry.encode(out)
    }

    /// The notices that a stream gives once for this object, such as that a column's values come as stored.
    #[doc(hidden)]
    pub fn notices(&self) -> Vec<crate::Notice> {
        let mut notices = super::mentions::about(self);
        // A default matters only to rows that are older than its column.
        notices.retain(|notice| !matches!(notice, crate::Notice::DefaultAsStored { .. }));
        notices
    }

    pub(crate) fn id(&self) -> Option<TableId> {
        self.entry.id()
    }

    /// What a pattern has to match: its table's name, or that of the sequence that it stands for.
    pub(crate) fn name_for_filter(&self) -> &str {
        self.table_name().strip_prefix(super::mentions::SEQUENCE).unwrap_or(self.table_name())
    }

    pub(crate) fn is_reserved(&self) -> bool {
        self.entry.is_reserved()
    }

    /// Whether `later`, in the same schema row, is this object still. A new table can take a dropped one's rowid,
    /// but not its root page; views and triggers have no root page, and cannot be renamed.
    pub(crate) fn continues_as(&self, later: &Self) -> bool {
        self.entry.kind == later.entry.kind
            && self.id() == later.id()
            && (self.id().is_some() || self.entry.name.eq_ignore_ascii_case(&later.entry.name))
    }

    pub(crate) fn is_virtual_table(&self) -> bool {
        self.entry.kind == ObjectKind::Table && self.entry.root_page == 0
    }
}

/// What one transaction did to one object, all in all. A transaction's schema changes take effect together.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "schema changes are rare")]
pub enum SchemaChange {
    /// The object is gone, with its rows.
    Drop(SchemaObject),
    /// The object has another name or definition. Rows that the transaction leaves alone keep their values by
    /// column position.
    Alter {
        /// As it was.
        old: SchemaObject,
        /// As it is.
        new: SchemaObject,
    },
    /// The object is new.
    Create(SchemaObject),
}

impl SchemaChange {
    /// The object before the transaction.
    pub fn before(&self) -> Option<&SchemaObject> {
        match self {
            Self::Drop(old) | Self::Alter { old, .. } => Some(old),
            Self::Create(_) => None,
        }
    }

    /// The object after the transaction.
    pub fn after(&self) -> Option<&SchemaObject> {
        match self {
            Self::Create(new) | Self::Alter { new, .. } => Some(new),
            Self::Drop(_) => None,
        }
    }

    /// The object as it is, or as it was if it is gone.
    pub fn object(&self) -> &SchemaObject {
        match self {
            Self::Drop(object) | Self::Alter { new: object, .. } | Self::Create(object) => object,
        }
    }

    /// Sorts drops before alters, and those before creates.
    pub(crate) fn order(&self) -> u8 {
        match self {
            Self::Drop(_) => 0,
            Self::Alter { .. } => 1,
            Self::Create(_) => 2,
        }
    }

    /// `create`, `alter` or `drop`.
    pub fn action(&self) -> &'static str {
        match self {
            Self::Drop(_) => "drop",
            Self::Alter { .. } => "alter",
            Self::Create(_) => "create",
        }
    }
}
