//! The names and types that a source table has in PostgreSQL. They follow from its definition alone.

use mvcc_log_cdc::{Affinity, Column, Table};

use crate::Remedy;
use crate::error::Fault;
use crate::net::with_hash;

/// PostgreSQL cuts longer names without an error.
pub(super) const NAME_LIMIT: usize = 63;
/// Every name that is ours starts with this, but for [`ROWID`].
pub(super) const PREFIX: &str = "_mvcc_log_";
const ROWID: &str = "_rowid";
const TAKEN_COLUMNS: [&str; 7] = [ROWID, "tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Type {
    Bigint,
    Double,
    Text,
    Bytea,
    Numeric,
    Boolean,
    /// Any value, with its storage class.
    Jsonb,
}

impl Type {
    fn of(column: &Column) -> Self {
        match (column.affinity(), column.declared_type().to_ascii_uppercase().as_str()) {
            (Affinity::Integer, _) => Self::Bigint,
            (Affinity::Real, _) => Self::Double,
            (Affinity::Text, _) => Self::Text,
            (Affinity::Blob, declared) if declared.contains("BLOB") => Self::Bytea,
            (Affinity::Numeric, "NUMERIC" | "DECIMAL") => Self::Numeric,
            (Affinity::Numeric, "BOOLEAN" | "BOOL") => Self::Boolean,
            _ => Self::Jsonb,
        }
    }

    /// As `format_type` gives it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Bigint => "bigint",
            Self::Double => "double precision",
            Self::Text => "text",
            Self::Bytea => "bytea",
            Self::Numeric => "numeric",
            Self::Boolean => "boolean",
            Self::Jsonb => "jsonb",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Field {
    pub(super) name: String,
    pub(super) kind: Type,
}

impl Field {
    pub(super) fn definition(&self) -> String {
        format!("{} {}", quoted(&self.name), self.kind.name())
    }
}

#[derive(Debug, Clone)]
pub(super) struct Layout {
    pub(super) name: String,
    /// The rowid column if the table needs one, then the source's stored columns.
    pub(super) fields: Vec<Field>,
    /// The field that holds the rowid.
    pub(super) key: usize,
    /// The field of the source's first column.
    pub(super) first_stored: usize,
}

impl Layout {
    pub(super) fn of(table: &Table) -> Result<Self, Fault> {
        let columns = table.columns().ok_or_else(|| {
            Fault::failed(format_args!("the columns of table {:?} are unknown", table.name()))
                .at(table.name(), None)
                .advise(Remedy::GiveDatabaseOrExclude)
        })?;
        let rowid =
            table.rowid_alias().is_none().then(|| Field { name: ROWID.into(), kind: Type::Bigint });
        let stored = columns.iter().map(|column| Field {
            name: mapped(column.name(), &TAKEN_COLUMNS),
            kind: Type::of(column),
        });
        Ok(Self {
            name: mapped(table.name(), &[]),
            first_stored: usize::from(rowid.is_some()),
            fields: rowid.into_iter().chain(stored).collect(),
            key: table.rowid_alias().unwrap_or(0),
        })
    }

    pub(super) fn stored(&self) -> &[Field] {
        &self.fields[self.first_stored..]
    }

    pub(super) fn key_name(&self) -> &str {
        &self.fields[self.key].name
    }

    /// Something of each field, separated by commas.
    pub(super) fn list(&self, item: impl Fn(&Field) -> String) -> String {
        self.fields.iter().map(item).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn column_names(&self) -> String {
        self.list(|field| quoted(&field.name))
    }
}

fn mapped(name: &str, taken: &[&str]) -> String {
    let is_usable = (1..=NAME_LIMIT).contains(&name.len())
        && !name.contains('\0')
        && !name.starts_with(PREFIX)
        && !taken.contains(&name);
    if is_usable { name.to_owned() } else { with_hash(&name.replace('\0', ""), name, NAME_LIMIT) }
}

pub(super) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
