//! Small pieces of SQL that most modules need.

use rusqlite::Connection;

use crate::error::Fault;

pub(super) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(super) fn has_rows(db: &Connection, table: &str) -> Result<bool, Fault> {
    Ok(db.prepare(&format!("SELECT 1 FROM {}", quoted(table)))?.exists([])?)
}
