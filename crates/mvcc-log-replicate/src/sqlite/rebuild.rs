//! Carries a table's rows over to a definition that cannot take the place of its own.

use mvcc_log_cdc::quoted;
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::lowest_real::{self, LOWEST};
use super::rows::rowid_name;
use super::sql::select;
use crate::error::Fault;

/// A table's rows and its AUTOINCREMENT counter, while it is made anew.
pub(super) struct SavedRows {
    /// A scratch table with the rowid and these many values.
    scratch: String,
    width: usize,
    counter: Option<i64>,
}

impl SavedRows {
    /// Drops the table, having kept its first `width` stored columns. `number` tells several apart.
    pub(super) fn take(
        db: &Connection,
        table: &str,
        width: usize,
        number: usize,
    ) -> Result<Self, Fault> {
        let (scratch, (rowid, mut columns)) =
            (format!("_mvcc_log_carried_{number}"), stored_columns(db, table)?);
        columns.truncate(width);
        let mut counter = None;
        if db.table_exists(None, "sqlite_sequence")? {
            counter = db.query_row(
                "SELECT max(seq) FROM sqlite_sequence WHERE name = ?",
                [table],
                |row| row.get(0),
            )?;
        }
        let slots: String = (0..columns.len()).map(|slot| format!(", c{slot}")).collect();
        let (table, listed) = (quoted(table), columns.join(", "));
        db.execute_batch(&format!(
            "CREATE TABLE {scratch}(id INTEGER PRIMARY KEY{slots});
             INSERT INTO {scratch} SELECT {rowid}, {listed} FROM {table}; DROP TABLE {table}"
        ))?;
        Ok(Self { scratch, width: columns.len(), counter })
    }

    /// Fills the new table by position. `added` has the values of its further columns.
    pub(super) fn restore(
        self,
        db: &Connection,
        table: &str,
        alias: Option<usize>,
        added: Vec<ValueRef<'_>>,
    ) -> Result<(), Fault> {
        let (rowid, mut columns) = stored_columns(db, table)?;
        let value = |slot: usize| {
            if slot < self.width {
                format!("c{slot}")
            } else {
                format!("?{}", slot - self.width + 1)
            }
        };
        let mut values: Vec<_> = (0..columns.len()).map(value).collect();
        let mut is_lowest =
            lowest_real::held_in(db, &self.scratch, &values[..self.width.min(values.len())])?;
        is_lowest.extend(added.iter().map(|&value| value == ValueRef::Real(LOWEST)));
        match alias {
            Some(slot) => values[slot] = format!("coalesce(id, {})", values[slot]),
            None => {
                columns.push(rowid);
                values.push("id".into());
            }
        }
        let (scratch, name) = (&self.scratch, quoted(table));
        let copy = format!(
            "INSERT OR FAIL INTO {name}({}) SELECT {} FROM {scratch}",
            columns.join(", "),
            values.join(", ")
        );
        let lowest = columns.iter().zip(is_lowest).filter_map(|(name, is)| is.then_some(name));
        lowest_real::write_as_real(db, table, &Vec::from_iter(lowest), || {
            db.execute(&copy, rusqlite::params_from_iter(added))
        })?;
        db.execute_batch(&format!("DROP TABLE {scratch}"))?;
        if let Some(counter) = self.counter {
            db.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table])?;
            db.execute("INSERT INTO sqlite_sequence VALUES(?, ?)", (table, counter))?;
        }
        Ok(())
    }
}

/// How SQL reaches the rowid, and the stored columns.
fn stored_columns(db: &Connection, table: &str) -> Result<(String, Vec<String>), Fault> {
    let list = "SELECT name, pk FROM pragma_table_xinfo(?) WHERE hidden <> 2";
    let columns: Vec<(String, bool)> = select(db, list, [table])?;
    let alias = columns.iter().find(|(_, is_key)| *is_key).map(|(name, _)| quoted(name));
    let rowid = rowid_name(db, table)?.or(alias).unwrap_or("NULL".into());
    Ok((rowid, columns.iter().map(|(name, _)| quoted(name)).collect()))
}
