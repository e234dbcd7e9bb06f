//! Keeps the values of the user's columns while their rows are deleted and written again.
//!
//! A value waits under its rowid. Across a rebuild, which may number the rows anew, it waits under its row's primary
//! key, as text. Temporary triggers do the work row by row: they fire though the replica's own are switched off.

use mvcc_log_cdc::quoted;
use rusqlite::Connection;

use super::survey::Addition;
use crate::error::Fault;
use crate::sqlite::rows::rowid_name;
use crate::sqlite::sql::{has_rows, select};

const VALUES: &str = "_mvcc_log_aside_values";

/// How to find a table's rows again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::sqlite) enum Rows {
    /// The rows keep their rowids.
    Same,
    /// The rows may get other rowids, as in a new table.
    Copied,
}

/// The SQL for one column of the user's.
pub(super) struct Values {
    name: String,
    table: String,
    column: String,
    rowid: String,
    key: Vec<String>,
    /// The table's and the column's name, as literals.
    owner: String,
}

impl Values {
    /// `None` for a generated column, which has none of its own.
    pub(super) fn of(db: &Connection, table: &str, column: &str) -> Result<Option<Self>, Fault> {
        let is_stored = "SELECT 1 FROM pragma_table_info(?) WHERE name = ?";
        if !db.prepare_cached(is_stored)?.exists([table, column])? {
            return Ok(None);
        }
        let list = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk";
        let key: Vec<_> =
            select::<(String,)>(db, list, [table])?.iter().map(|(name,)| quoted(name)).collect();
        let Some(rowid) = rowid_name(db, table)?.or(key.first().cloned()) else { return Ok(None) };
        Ok(Some(Self {
            name: table.to_owned(),
            table: quoted(table),
            column: quoted(column),
            rowid,
            key,
            owner: owner(table, column),
        }))
    }

    /// Keeps all the values for the column that `after` describes. `false` if no key can find their rows again.
    pub(super) fn stash(
        &self,
        db: &Connection,
        after: &Addition,
        rows: Rows,
    ) -> Result<bool, Fault> {
        let Self { table, column, .. } = self;
        let row = match rows {
            Rows::Same => self.rowid.clone(),
            Rows::Copied if self.key.is_empty() => return Ok(!has_rows(db, &self.name)?),
            Rows::Copied => self.key_of(table),
        };
        // Rows that this transaction has deleted already have theirs waiting, under their rowids.
        if rows == Rows::Copied {
            self.forget(db, "row < ''")?;
        }
        let (before, after) = (&self.owner, owner(&after.table, &after.name));
        db.execute_batch(&format!(
            "UPDATE OR REPLACE {VALUES} SET (table_name, column_name) = ({after}) WHERE (table_name, column_name) = ({before});
             INSERT OR REPLACE INTO {VALUES} SELECT {after}, {row}, {column} FROM {table}"
        ))?;
        Ok(true)
    }

    /// Gives the rows that are there their values.
    pub(super) fn restore(&self, db: &Connection) -> Result<(), Fault> {
        Ok(db.execute_batch(&self.restoring("1"))?)
    }

    /// From now on a deleted row leaves its value, and an inserted one takes any that waits for it.
    pub(super) fn watch(&self, db: &Connection, number: usize, rows: Rows) -> Result<(), Fault> {
        let Self { table, column, rowid, owner, .. } = self;
        let row = if rows == Rows::Copied && !self.key.is_empty() {
            self.key_of("OLD")
        } else {
            format!("OLD.{rowid}")
        };
        let restoring = self.restoring(&format!("{rowid} = NEW.{rowid}"));
        Ok(db.execute_batch(&format!(
            "CREATE TEMP TRIGGER _mvcc_log_stash_{number} BEFORE DELETE ON main.{table} BEGIN
                 INSERT OR REPLACE INTO {VALUES} VALUES({owner}, {row}, OLD.{column}); END;
             CREATE TEMP TRIGGER _mvcc_log_restore_{number} AFTER INSERT ON main.{table} BEGIN {restoring}; END"
        ))?)
    }

    pub(super) fn unwatch(db: &Connection, number: usize) -> Result<(), Fault> {
        Ok(db.execute_batch(&format!(
            "DROP TRIGGER IF EXISTS temp._mvcc_log_stash_{number}; DROP TRIGGER IF EXISTS temp._mvcc_log_restore_{number}"
        ))?)
    }

    /// After a source transaction, rows that have not come back are gone. A rebuilt table may be filled only later.
    /// Returns how many values are lost because no row has their primary key.
    pub(super) fn forget_unclaimed(&self, db: &Connection) -> Result<i64, Fault> {
        let Self { table, owner, .. } = self;
        if !has_rows(db, &self.name)? {
            return self.forget(db, "row < ''").map(|()| 0);
        }
        let count = format!(
            "SELECT count(value) FROM {VALUES} WHERE (table_name, column_name) = ({owner}) AND row >= ''
             AND row NOT IN (SELECT {} FROM {table})",
            self.key_of(table)
        );
        let lost = db.prepare_cached(&count)?.query_row([], |row| row.get(0))?;
        self.forget(db, "1").map(|()| lost)
    }

    /// Numbers sort before text, so `row < ''` picks the values that wait under a rowid.
    fn forget(&self, db: &Connection, condition: &str) -> Result<(), Fault> {
        let sql = format!(
            "DELETE FROM {VALUES} WHERE (table_name, column_name) = ({}) AND {condition}",
            self.owner
        );
        Ok(db.prepare_cached(&sql)?.execute([]).map(drop)?)
    }

    fn restoring(&self, condition: &str) -> String {
        let Self { table, column, rowid, owner, .. } = self;
        let waiting = format!(
            "SELECT _mvcc_log_v.value FROM {VALUES} _mvcc_log_v
             WHERE (_mvcc_log_v.table_name, _mvcc_log_v.column_name) = ({owner})
             AND _mvcc_log_v.row IN ({table}.{rowid}, {})",
            self.key_of(table)
        );
        format!("UPDATE {table} SET {column} = ({waiting}) WHERE {condition} AND EXISTS({waiting})")
    }

    fn key_of(&self, table: &str) -> String {
        self.key
            .iter()
            .fold("''".into(), |text, column| format!("{text} || quote({table}.{column}) || ','"))
    }
}

fn owner(table: &str, column: &str) -> String {
    [table, column].map(|name| format!("'{}'", name.replace('\'', "''"))).join(", ")
}
