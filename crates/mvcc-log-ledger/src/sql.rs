//! Small helpers over rusqlite.

use rusqlite::types::{Assign, FromSql, FromSqlResult, Value, ValueRef};
use rusqlite::{Connection, Params, Row, ToSql};

use crate::binding::{Binding, Epoch, Incarnation};
use crate::error::{CorruptRow, Error, Result};
use crate::json::Json;

pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A table's name as SQL, out of the reach of a temporary table with the same name.
pub(crate) fn in_main(name: &str) -> String {
    format!("main.{}", quote(name))
}

pub(crate) fn execute(db: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(params)?)
}

pub(crate) fn exists(db: &Connection, sql: &str, params: impl Params) -> Result<bool> {
    Ok(db.prepare_cached(sql)?.exists(params)?)
}

pub(crate) fn collect<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    Ok(db.prepare_cached(sql)?.query_map(params, read)?.collect::<Result<_, _>>()?)
}

pub(crate) fn for_each(
    db: &Connection,
    sql: &str,
    mut visit: impl FnMut(&Row<'_>) -> Result<()>,
) -> Result<()> {
    let mut statement = db.prepare(sql)?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        visit(row)?;
    }
    Ok(())
}

/// Runs `work` on one snapshot and undoes it if it fails, inside a transaction or not.
pub(crate) fn atomically<T>(db: &Connection, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let undo = match db.is_autocommit() {
        true => "ROLLBACK",
        false => "ROLLBACK TO mvcc_log_ledger; RELEASE mvcc_log_ledger",
    };
    execute(db, "SAVEPOINT mvcc_log_ledger", [])?;
    work()
        .and_then(|value| execute(db, "RELEASE mvcc_log_ledger", []).map(|_| value))
        // After some errors SQLite has rolled back already; the first error is the one to tell.
        .inspect_err(|_| _ = db.execute_batch(undo))
}

/// An owned SQL value. Unlike [`Value`], it can hold text that is not UTF-8.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OwnedValue {
    Text(Vec<u8>),
    Other(Value),
}

impl FromSql for OwnedValue {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Ok(match value {
            ValueRef::Text(bytes) => Self::Text(bytes.to_vec()),
            other => Self::Other(other.try_into()?),
        })
    }
}

impl ToSql for OwnedValue {
    fn to_sql(&self, target: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Text(bytes) => ValueRef::Text(bytes).to_sql(target),
            Self::Other(value) => value.to_sql(target),
        }
    }
}

/// A stored row, read without coercion. An error is the cause for which the row is corrupt.
#[derive(Clone, Copy)]
pub(crate) struct StrictRow<'a>(pub(crate) &'a Row<'a>);

impl<'a> StrictRow<'a> {
    pub(crate) fn value(self, column: usize) -> ValueRef<'a> {
        self.0.get_ref(column).unwrap_or(ValueRef::Null)
    }

    pub(crate) fn is_null(self, column: usize) -> bool {
        self.value(column) == ValueRef::Null
    }

    pub(crate) fn text(self, column: usize) -> Result<&'a str, String> {
        match self.value(column) {
            ValueRef::Text(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
        .ok_or_else(|| self.is_not(column, "UTF-8 text"))
    }

    pub(crate) fn json(self, column: usize) -> Result<Json, String> {
        Json::parse(self.text(column)?).map_err(|_| self.is_not(column, "JSON"))
    }

    pub(crate) fn integer(self, column: usize) -> Result<i64, String> {
        self.value(column).as_i64().map_err(|_| self.is_not(column, "an integer"))
    }

    pub(crate) fn at_least(self, column: usize, least: i64) -> Result<i64, String> {
        let number = self.value(column).as_i64().ok().filter(|&number| number >= least);
        number.ok_or_else(|| self.is_not(column, &format!("an integer of at least {least}")))
    }

    /// The shard, incarnation and epoch in its first three columns.
    pub(crate) fn binding(self) -> Result<Binding, String> {
        Ok(Binding::new(self.json(0)?, Incarnation(self.integer(1)?), Epoch(self.integer(2)?)))
    }

    /// Names the row by its first `identity_columns` columns.
    pub(crate) fn corrupt(self, table: &str, identity_columns: usize, cause: String) -> Error {
        CorruptRow::new(table, (0..identity_columns).map(|column| self.value(column)), cause).into()
    }

    fn is_not(self, column: usize, expected: &str) -> String {
        format!("{} is not {expected}", self.0.as_ref().column_name(column).unwrap_or("a column"))
    }
}
