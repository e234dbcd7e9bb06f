//! The schema as of each frame.

mod catalog;
mod change;
mod constant;
mod custom_type;
mod definition;
mod flaw;
mod from_sqlite;
mod json_check;
mod mentions;
mod parse;
mod table;
mod user_types;

use mvcc_log_history::{SchemaEntry, SqlReader};

pub(crate) use catalog::{Catalog, TableEntry, needs_database};
pub use change::{SchemaChange, SchemaObject};
pub(crate) use constant::Constant;
pub use custom_type::CustomType;
pub(crate) use definition::TableDefinition;
pub(crate) use flaw::flaw;
pub(crate) use parse::{listed_name, lower_case, names_in};
pub use parse::{
    name_in_token, parse_statement, parse_table_statement, quoted, sql_tokens,
    with_enclosed_defaults,
};
pub use table::{Affinity, Column, Table};
pub(crate) use user_types::{OlderRows, Undecodable, UserTypes};

/// What `history` has to know of SQL to work rows out from pages.
pub(crate) const SQL_READER: SqlReader =
    SqlReader { key_of, column_count, from_sqlite: from_sqlite::respelled };

fn table_of(entry: &SchemaEntry) -> Option<Table> {
    Table::parse(entry.id()?, &entry.name, entry.sql.as_deref()?).ok()
}

fn column_count(entry: &SchemaEntry) -> usize {
    table_of(entry).map_or(0, |table| table.known_columns().len())
}

fn key_of(entry: &SchemaEntry) -> (Vec<usize>, bool) {
    let key = |table: Table| (table.key().to_vec(), table.rowid_alias().is_some());
    table_of(entry).map(key).unwrap_or_default()
}
