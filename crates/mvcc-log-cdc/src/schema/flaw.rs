//! Damage to an object's SQL in the database file, which has no checksum. SQLite calls it a malformed schema.

use mvcc_log_format::ObjectKind;
use mvcc_log_history::SchemaEntry;
use mvcc_log_history::schema::Schema;
use turso_parser::ast::{Expr, Name, Stmt};

use super::parse::{TOO_DEEP, parse_statement};
use super::{SchemaObject, TableDefinition};

/// What is wrong with the SQL of `object`, or with how it fits the rest of `schema`.
pub(crate) fn flaw(object: &SchemaObject, schema: &Schema) -> Option<String> {
    let entry = object.entry();
    if object.table().is_some_and(|table| table.key_index_number.is_some() && !table.without_rowid)
    {
        let is_its_own = |index: &SchemaEntry| {
            index.sql.is_none() && index.table_name.eq_ignore_ascii_case(&entry.name)
        };
        let first = schema.named(&format!("sqlite_autoindex_{}_1", entry.name));
        if first.is_none() && !schema.iter().any(is_its_own) {
            return Some("its primary key is not the rowid, and has no index".into());
        }
    }
    let table = schema.named(&entry.table_name).filter(|table| table.kind == ObjectKind::Table);
    if entry.kind == ObjectKind::Index && table.is_none() {
        return Some("it belongs to no table".into());
    }
    let statement = match parse_statement(entry.sql.as_deref()?) {
        Ok(statement) => statement,
        Err(cause) => {
            return (cause != TOO_DEEP).then(|| format!("its SQL cannot be parsed ({cause})"));
        }
    };
    let (kind, name, table_name) = match &statement {
        Stmt::CreateTable { tbl_name, .. } => (ObjectKind::Table, tbl_name, &tbl_name.name),
        Stmt::CreateIndex { idx_name, tbl_name, .. } => (ObjectKind::Index, idx_name, tbl_name),
        Stmt::CreateView { view_name, .. } => (ObjectKind::View, view_name, &view_name.name),
        Stmt::CreateTrigger { trigger_name, tbl_name, .. } => {
            (ObjectKind::Trigger, trigger_name, &tbl_name.name)
        }
        _ => return None,
    };
    if kind != entry.kind
        || differs(&name.name, &entry.name)
        || differs(table_name, &entry.table_name)
    {
        return Some("its SQL defines another object".into());
    }
    let Stmt::CreateIndex { columns: indexed, .. } = &statement else { return None };
    let columns = TableDefinition::parse(table?.sql.as_deref()?)?.columns;
    indexed.iter().find_map(|indexed| match &*indexed.expr {
        Expr::Id(name)
            if !name.quoted()
                && columns.iter().all(|column| differs(&column.col_name, name.as_str())) =>
        {
            Some(format!("its table has no column {:?}", name.as_str()))
        }
        _ => None,
    })
}

/// A name with quotes in it has several spellings, so two such names pass for the same.
fn differs(spelled: &Name, name: &str) -> bool {
    let has_quotes = |name: &str| name.contains(['"', '\'', '`', '[']);
    !(spelled.as_str().eq_ignore_ascii_case(name)
        || (has_quotes(spelled.as_str()) && has_quotes(name)))
}
