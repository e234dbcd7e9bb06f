use std::fmt;

use crate::{FormatError, Record, TableId, Value};

/// Whether an object belongs to SQLite, Turso or its sync engine, and so stays out of the object map.
#[inline]
pub fn is_reserved_name(name: &str) -> bool {
    ["sqlite_", "__turso_internal_", "turso_sync_"].iter().any(|prefix| name.starts_with(prefix))
        || matches!(name, "turso_cdc" | "turso_cdc_version")
}

/// The `type` column of `sqlite_schema`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ObjectKind {
    /// A table.
    Table,
    /// An index.
    Index,
    /// A view.
    View,
    /// A trigger.
    Trigger,
}

impl ObjectKind {
    /// The kind that `sqlite_schema` spells this way.
    pub fn parse(name: &str) -> Option<Self> {
        [Self::Table, Self::Index, Self::View, Self::Trigger]
            .into_iter()
            .find(|kind| kind.as_str().eq_ignore_ascii_case(name))
    }

    /// The spelling in `sqlite_schema`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Index => "index",
            Self::View => "view",
            Self::Trigger => "trigger",
        }
    }
}

impl fmt::Display for ObjectKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// One row of `sqlite_schema`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct SchemaRow<'a> {
    /// What the object is.
    pub kind: ObjectKind,
    /// Its name, which may differ in letter case from the one in its SQL.
    pub name: &'a str,
    /// The table that an index or trigger belongs to; otherwise the name again.
    pub table_name: &'a str,
    /// Negative until the first checkpoint; 0 for an object without a b-tree.
    pub root_page: i64,
    /// The CREATE statement. Automatic indexes have none.
    pub sql: Option<&'a str>,
}

impl<'a> SchemaRow<'a> {
    /// A row with these columns.
    pub const fn new(
        kind: ObjectKind,
        name: &'a str,
        table_name: &'a str,
        root_page: i64,
        sql: Option<&'a str>,
    ) -> Self {
        Self { kind, name, table_name, root_page, sql }
    }

    /// Appends the row to `out` as a record, and returns that record.
    pub fn encode<'o>(&self, out: &'o mut Vec<u8>) -> Record<'o> {
        let text = |text: &'a str| Value::Text(text.as_bytes());
        let sql = self.sql.map_or(Value::Null, text);
        Record::encode(
            [
                text(self.kind.as_str()),
                text(self.name),
                text(self.table_name),
                Value::Integer(self.root_page),
                sql,
            ],
            out,
        )
    }

    /// Reads a `sqlite_schema` record.
    pub fn parse(record: Record<'a>) -> Result<Self, FormatError> {
        Self::from_values(record.values()).ok_or(FormatError::SchemaRow)
    }

    fn from_values(mut values: impl Iterator<Item = Value<'a>>) -> Option<Self> {
        let text = |value| match value {
            Value::Text(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        };
        Some(Self {
            kind: ObjectKind::parse(text(values.next()?)?)?,
            name: text(values.next()?)?,
            table_name: text(values.next()?)?,
            root_page: match values.next()? {
                Value::Integer(page) => page,
                Value::Null => 0,
                _ => return None,
            },
            sql: match values.next()? {
                Value::Null => None,
                other => Some(text(other)?),
            },
        })
    }

    /// The id under which ops address this object, if it has a b-tree.
    pub fn id(&self) -> Option<TableId> {
        TableId::from_root_page(self.root_page)
    }
}
