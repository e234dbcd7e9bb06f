//! The schema as of each frame.

mod catalog;
mod change;
mod constant;
mod custom_type;
mod definition;
mod flaw;
mod json_check;
mod mentions;
mod parse;
mod table;
mod user_types;

pub(crate) use catalog::{Catalog, TableEntry, needs_database};
pub use change::{SchemaChange, SchemaObject};
pub(crate) use constant::Constant;
pub use custom_type::CustomType;
pub(crate) use definition::TableDefinition;
pub(crate) use flaw::flaw;
pub(crate) use parse::{listed_name, lower_case, names_in};
pub use parse::{parse_statement, sql_tokens, with_enclosed_defaults};
pub use table::{Affinity, Column, Table};
pub(crate) use user_types::{OlderRows, Undecodable, UserTypes};

/// See [`mvcc_log_history::KeyOf`].
pub(crate) fn key_of(entry: &mvcc_log_history::SchemaEntry) -> Option<Vec<usize>> {
    let parse =
        |id| parse::parse_table(id, &entry.name, entry.sql.as_deref()?, &UserTypes::default()).ok();
    match entry.id().and_then(parse) {
        Some(table) => table.rowid_alias().is_none().then(|| table.key().to_vec()),
        None => Some(Vec::new()),
    }
}
