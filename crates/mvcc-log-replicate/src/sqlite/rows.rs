//! Reads and writes rows by rowid, through statements that are prepared once for each table.

use std::collections::HashMap;
use std::sync::Arc;

use mvcc_log_cdc::{RowChange, Rowid, Table, Transaction, Value};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Statement};

use super::fault::{Fault, REPAIR};
use super::quoted;

/// Each checkpoint makes the source's tables anew, so the writers are dropped when there are this many.
const MAX_WRITERS: usize = 512;

#[inline]
pub(super) fn to_sqlite(value: Value<'_>) -> ValueRef<'_> {
    match value {
        Value::Null => ValueRef::Null,
        Value::Integer(integer) => ValueRef::Integer(integer),
        Value::Real(real) => ValueRef::Real(real),
        Value::Text(bytes) => ValueRef::Text(bytes),
        Value::Blob(bytes) => ValueRef::Blob(bytes),
    }
}

/// How a table is spelled in SQL.
pub(super) struct Names {
    pub(super) table: String,
    pub(super) rowid: String,
    pub(super) columns: Vec<String>,
}

impl Names {
    pub(super) fn of(db: &Connection, table: &Table) -> Result<Self, Fault> {
        let name = table.name();
        let Some(columns) = table.columns() else {
            return Err(Fault::failed(format!(
                "the source does not tell the columns of table {name:?}; give the database file, or leave the table out with --exclude"
            )));
        };
        let columns: Vec<String> = columns.iter().map(|column| quoted(column.name())).collect();
        // Virtual columns can hide a name for the rowid too.
        let free = "SELECT column1 FROM (VALUES ('_rowid_'), ('rowid'), ('oid'))
                    WHERE column1 NOT IN (SELECT lower(name) FROM pragma_table_xinfo(?))";
        let rowid = match table.rowid_alias() {
            Some(alias) => Some(columns[alias].clone()),
            None => {
                db.prepare_cached(free)?.query_map([name], |row| row.get(0))?.next().transpose()?
            }
        };
        let rowid = rowid.ok_or_else(|| {
            Fault::failed(format!("table {name:?} has columns called rowid, _rowid_ and oid, so SQL cannot reach its rowids; leave it out with --exclude"))
        })?;
        Ok(Self { table: quoted(name), rowid, columns })
    }
}

pub(super) struct Writer<'c> {
    table: Arc<Table>,
    pub(super) has_unique_index: bool,
    /// Each takes the stored columns and then, unless one of them is its alias, the rowid.
    insert: Statement<'c>,
    update: Statement<'c>,
    delete: Statement<'c>,
}

impl<'c> Writer<'c> {
    fn new(db: &'c Connection, table: &Arc<Table>) -> Result<Self, Fault> {
        let Names { table: name, rowid, mut columns } = Names::of(db, table)?;
        let rowid_slot = table.rowid_alias().unwrap_or_else(|| {
            columns.push(rowid.clone());
            columns.len() - 1
        });
        let assignments: Vec<String> = columns
            .iter()
            .enumerate()
            .filter(|&(slot, _)| slot != rowid_slot || columns.len() == 1)
            .map(|(slot, column)| format!("{column} = ?{}", slot + 1))
            .collect();
        // OR FAIL outranks the table's own conflict clauses, and needs no statement journal.
        let insert = format!(
            "INSERT OR FAIL INTO {name}({}) VALUES({})",
            columns.join(", "),
            vec!["?"; columns.len()].join(", ")
        );
        let update = format!(
            "UPDATE OR FAIL {name} SET {} WHERE {rowid} = ?{}",
            assignments.join(", "),
            rowid_slot + 1
        );
        Ok(Self {
            table: table.clone(),
            has_unique_index: db
                .prepare_cached("SELECT 1 FROM pragma_index_list(?) WHERE \"unique\"")?
                .exists([table.name()])?,
            insert: db.prepare(&insert)?,
            update: db.prepare(&update)?,
            delete: db.prepare(&format!("DELETE FROM {name} WHERE {rowid} = ?"))?,
        })
    }

    #[inline]
    pub(super) fn insert(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        let result = write(&mut self.insert, row);
        self.check(result, "insert", row.rowid())
    }

    #[inline]
    pub(super) fn update(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        let result = write(&mut self.update, row);
        self.check(result, "update", row.rowid())
    }

    #[inline]
    pub(super) fn delete(&mut self, rowid: Rowid) -> Result<(), Fault> {
        let result =
            self.delete.raw_bind_parameter(1, rowid.0).and_then(|()| self.delete.raw_execute());
        self.check(result, "delete or update", rowid)
    }

    #[inline]
    fn check(
        &self,
        result: rusqlite::Result<usize>,
        action: &str,
        rowid: Rowid,
    ) -> Result<(), Fault> {
        let what = || format!("cannot {action} rowid {rowid} of table {:?}", self.table.name());
        match result {
            Ok(1) => Ok(()),
            Ok(_) => {
                Err(Fault::failed(format!("{}: the replica has no such row; {REPAIR}", what())))
            }
            Err(error) => Err(Fault::from(error).during(what())),
        }
    }
}

#[inline]
fn write(statement: &mut Statement<'_>, row: &RowChange<'_>) -> rusqlite::Result<usize> {
    let mut index = 1;
    if let Some(values) = row.values() {
        for value in values {
            statement.raw_bind_parameter(index, to_sqlite(value))?;
            index += 1;
        }
    }
    if row.table().rowid_alias().is_none() {
        statement.raw_bind_parameter(index, row.rowid().0)?;
    }
    statement.raw_execute()
}

pub(super) struct Writers<'c> {
    db: &'c Connection,
    writers: Vec<Writer<'c>>,
    /// By the address of the table, which its writer keeps alive.
    slots: HashMap<*const Table, usize>,
    latest: usize,
    schema_version: i64,
}

impl<'c> Writers<'c> {
    pub(super) fn new(db: &'c Connection) -> Self {
        Self { db, writers: Vec::new(), slots: HashMap::new(), latest: 0, schema_version: 0 }
    }

    #[inline]
    pub(super) fn of(&mut self, table: &Arc<Table>) -> Result<&mut Writer<'c>, Fault> {
        if !self.writers.get(self.latest).is_some_and(|writer| Arc::ptr_eq(&writer.table, table)) {
            self.latest = self.find(table)?;
        }
        Ok(&mut self.writers[self.latest])
    }

    /// Whether one row may take a unique value before the row that had it has given it up.
    #[inline]
    pub(super) fn may_swap_unique_values(
        &mut self,
        transaction: &Transaction<'_>,
    ) -> Result<bool, Fault> {
        for used in transaction.frame().map_or(&[][..], |frame| frame.tables()) {
            if used.deletes > 0
                && used.upserts > 0
                && let Some(table) = transaction.wanted_table(used.id)
                && self.of(table)?.has_unique_index
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn clear(&mut self) {
        self.writers.clear();
        self.slots.clear();
    }

    /// Someone may have added an index of their own since the last transaction.
    pub(super) fn check_schema(&mut self) -> Result<(), Fault> {
        let version =
            self.db.prepare_cached("PRAGMA schema_version")?.query_row([], |row| row.get(0))?;
        if std::mem::replace(&mut self.schema_version, version) != version {
            self.clear();
        }
        Ok(())
    }

    fn find(&mut self, table: &Arc<Table>) -> Result<usize, Fault> {
        if let Some(&slot) = self.slots.get(&Arc::as_ptr(table)) {
            return Ok(slot);
        }
        if self.writers.len() == MAX_WRITERS {
            self.clear();
        }
        self.writers.push(
            Writer::new(self.db, table)
                .map_err(|fault| fault.during(format_args!("table {:?}", table.name())))?,
        );
        self.slots.insert(Arc::as_ptr(table), self.writers.len() - 1);
        Ok(self.writers.len() - 1)
    }
}
