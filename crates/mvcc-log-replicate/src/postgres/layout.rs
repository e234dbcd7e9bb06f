//! The names and types that a source table has in PostgreSQL. They follow from its definition and the mapping.

use std::sync::Arc;

use mvcc_log_cdc::{Table, quoted};

use super::types::{ColumnTypes, Type};
use crate::Remedy;
use crate::error::Fault;
use crate::net::with_hash;

/// PostgreSQL cuts longer names without an error.
pub(super) const NAME_LIMIT: usize = 63;
/// Every name that is ours starts with this, but for [`ROWID`].
pub(super) const PREFIX: &str = "_mvcc_log_";
const ROWID: &str = "_rowid";
const TAKEN_COLUMNS: [&str; 7] = [ROWID, "tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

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
    pub(super) source: Arc<Table>,
    pub(super) name: String,
    /// The rowid column if the table needs one, then the source's stored columns.
    pub(super) fields: Vec<Field>,
    /// The field that holds the rowid.
    pub(super) key: usize,
    /// The field of the source's first column.
    pub(super) first_stored: usize,
}

impl Layout {
    pub(super) fn of(table: &Arc<Table>, types: &ColumnTypes) -> Result<Self, Fault> {
        let columns = table.columns().ok_or_else(|| {
            Fault::failed(format_args!("the columns of table {:?} are unknown", table.name()))
                .at(table.name(), None)
                .advise(Remedy::GiveDatabaseOrExclude)
        })?;
        let rowid =
            table.rowid_alias().is_none().then(|| Field { name: ROWID.into(), kind: Type::Bigint });
        let stored = columns.iter().enumerate().map(|(slot, column)| Field {
            name: mapped(column.name(), &TAKEN_COLUMNS),
            kind: if table.rowid_alias() == Some(slot) {
                Type::Bigint
            } else {
                types.of(table, column)
            },
        });
        Ok(Self {
            source: table.clone(),
            name: mapped(table.name(), &[]),
            first_stored: usize::from(rowid.is_some()),
            fields: rowid.into_iter().chain(stored).collect(),
            key: table.rowid_alias().unwrap_or(0),
        })
    }

    pub(super) fn stored(&self) -> &[Field] {
        &self.fields[self.first_stored..]
    }

    /// The fields of the source's primary key, which need not be the rowid.
    pub(super) fn source_key(&self) -> Vec<&Field> {
        self.source.key().iter().filter_map(|&slot| self.stored().get(slot)).collect()
    }

    pub(super) fn key_name(&self) -> &str {
        &self.fields[self.key].name
    }

    /// The usual name of the key's index could be that of another source table, so it has the table's number.
    pub(super) fn key_constraint(&self, id: i64) -> String {
        format!("CONSTRAINT {PREFIX}key_{id} PRIMARY KEY ({})", quoted(self.key_name()))
    }

    /// The text that `item` gives for each field, separated by commas.
    pub(super) fn list(&self, item: impl Fn(&Field) -> String) -> String {
        self.fields.iter().map(item).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn column_names(&self) -> String {
        self.list(|field| quoted(&field.name))
    }
}

/// A name that PostgreSQL cannot take becomes its first 46 bytes at most, `~` and 16 hex digits of its XXH3 hash.
fn mapped(name: &str, taken: &[&str]) -> String {
    let is_usable = (1..=NAME_LIMIT).contains(&name.len())
        && !name.contains('\0')
        && !name.starts_with(PREFIX)
        && !taken.contains(&name);
    if is_usable { name.to_owned() } else { with_hash(&name.replace('\0', ""), name, NAME_LIMIT) }
}
