//! Keeps the real -2^63 a real, as Turso does. Our SQLite would store it as an integer in a numeric column.
//!
//! SQLite converts a value only as it writes it, so the column goes without its type for that one statement.

use mvcc_log_cdc::{Affinity, Table, TableId, Value, parse_statement, quoted};
use rusqlite::Connection;
use turso_parser::ast::{CreateTableBody, Stmt};

use super::objects::{set_sql, sql_of};
use crate::error::Fault;

pub(super) const LOWEST: f64 = i64::MIN as f64;

#[inline(always)]
pub(super) fn is_lowest(value: Value<'_>) -> bool {
    matches!(value, Value::Real(real) if real == LOWEST)
}

/// For each of these columns, whether a row has the real -2^63 in it. The names are quoted already.
pub(super) fn held_in(
    db: &Connection,
    table: &str,
    columns: &[String],
) -> Result<Vec<bool>, Fault> {
    let test = |column| format!("total({column} = ?1 AND typeof({column}) = 'real') > 0");
    let tests = Vec::from_iter(columns.iter().map(test)).join(", ");
    let read = |row: &rusqlite::Row<'_>| (0..columns.len()).map(|at| row.get(at)).collect();
    Ok(db.query_row(&format!("SELECT {tests} FROM {table}"), [LOWEST], read)?)
}

/// Runs `write`, which puts the real -2^63 into these columns. Their names are quoted.
pub(super) fn write_as_real(
    db: &Connection,
    table: &str,
    columns: &[&String],
    write: impl FnOnce() -> rusqlite::Result<usize>,
) -> Result<(), Fault> {
    let write = || write().map(drop).map_err(|error| Fault::from(error).in_table(table));
    if columns.is_empty() {
        return write();
    }
    let Some(sql) = sql_of(db, table)? else { return write() };
    let Some(untyped) = without_types(&sql, columns) else { return write() };
    set_sql(db, table, &untyped)?;
    let written = write();
    set_sql(db, table, &sql).and(written)
}

/// `None` if none of the columns would convert the real.
fn without_types(sql: &str, names: &[&String]) -> Option<String> {
    let table = Table::parse(TableId::SCHEMA, "", sql).ok()?;
    let converting = table.columns()?.iter().filter(|column| {
        matches!(column.affinity(), Affinity::Integer | Affinity::Numeric)
            && names.contains(&&quoted(column.name()))
    });
    let converting: Vec<_> = converting.map(|column| column.name()).collect();
    let mut statement = parse_statement(sql).ok().filter(|_| !converting.is_empty())?;
    let Stmt::CreateTable {
        body: CreateTableBody::ColumnsAndConstraints { columns, options, .. },
        ..
    } = &mut statement
    else {
        return None;
    };
    if options.contains_strict() {
        return None;
    }
    for column in columns.iter_mut().filter(|column| converting.contains(&column.col_name.as_str()))
    {
        column.col_type = None;
    }
    Some(statement.to_string())
}
