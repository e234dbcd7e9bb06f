//! Small pieces of SQL that most modules need.

use mvcc_log_cdc::quoted;
use rusqlite::{Connection, Params, Row};

use crate::error::Fault;

pub(super) fn has_rows(db: &Connection, table: &str) -> Result<bool, Fault> {
    Ok(db.prepare(&format!("SELECT 1 FROM {}", quoted(table)))?.exists([])?)
}

/// All the rows of a query, each as a tuple.
pub(super) fn select<T>(db: &Connection, sql: &str, values: impl Params) -> rusqlite::Result<Vec<T>>
where
    T: for<'r> TryFrom<&'r Row<'r>, Error = rusqlite::Error>,
{
    db.prepare_cached(sql)?.query_map(values, |row| T::try_from(row))?.collect()
}
