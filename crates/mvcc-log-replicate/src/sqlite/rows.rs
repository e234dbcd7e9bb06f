//! Reads and writes rows by rowid, through statements that are prepared once for each table.

use std::sync::Arc;

use mvcc_log_cdc::{RowAction, RowChange, Rowid, Table, Value, quoted};
use rusqlite::types::ValueRef;
use rusqlite::{CachedStatement, Connection};

use super::lent::Lending;
use super::lowest_real::{self, is_lowest};
use crate::Remedy;
use crate::error::Fault;

/// One statement inserts up to this many rows, and values. SQLite then keeps its cursor open.
const GROUP_ROWS: usize = 32;
const GROUP_VALUES: usize = 256;
/// A statement keeps room for the record that it made last, so long rows stay out of groups.
const GROUPED_ROW_LEN: usize = 1024;
/// Whether an index is unique, if there is any; and whether a type check or a function may stop an insert.
const SELECT_TRAITS: &str = "
    WITH own AS (SELECT * FROM pragma_index_list(?1) WHERE name NOT GLOB '_mvcc_log_*')
    SELECT (SELECT max(\"unique\") FROM own),
           EXISTS(SELECT 1 FROM own, pragma_index_xinfo(own.name) part WHERE own.partial OR part.cid = -2)
           OR EXISTS(SELECT 1 FROM pragma_table_xinfo(?1) WHERE hidden)
           OR EXISTS(SELECT 1 FROM pragma_table_list(?1) WHERE strict)";
const SELECT_COUNTER: &str =
    "SELECT max(CAST(seq AS INTEGER)) FROM sqlite_sequence WHERE name = ? COLLATE NOCASE";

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

/// A name for the rowid that no column hides, not even a virtual one.
pub(super) fn rowid_name(db: &Connection, table: &str) -> Result<Option<String>, Fault> {
    let free = "SELECT column1 FROM (VALUES ('_rowid_'), ('rowid'), ('oid'))
                WHERE column1 NOT IN (SELECT lower(name) FROM pragma_table_xinfo(?))";
    Ok(db.prepare_cached(free)?.query_map([table], |row| row.get(0))?.next().transpose()?)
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
            let cause = format!("the source does not tell the columns of table {name:?}");
            return Err(Fault::failed(cause).at(name, None).advise(Remedy::GiveDatabaseOrExclude));
        };
        let columns: Vec<String> = columns.iter().map(|column| quoted(column.name())).collect();
        let rowid = match table.rowid_alias() {
            Some(alias) => Some(columns[alias].clone()),
            None => rowid_name(db, name)?,
        };
        let rowid = rowid.ok_or_else(|| {
            let cause = format!(
                "table {name:?} has columns called rowid, _rowid_ and oid, so SQL cannot reach its rowids"
            );
            Fault::failed(cause).at(name, None).advise(Remedy::Exclude)
        })?;
        Ok(Self { table: quoted(name), rowid, columns })
    }
}

/// A row as the source stores it. A delete needs no record.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub(super) rowid: Rowid,
    pub(super) record: &'a [u8],
}

impl<'a> Row<'a> {
    #[inline]
    pub(super) fn of(change: &RowChange<'a>) -> Self {
        Self { rowid: change.rowid(), record: change.stored_record() }
    }
}

/// The statements that write one table, as text. The connection's cache keeps them prepared.
pub(super) struct TableSql {
    pub(super) table: Arc<Table>,
    pub(super) has_index: bool,
    pub(super) has_unique_index: bool,
    /// `insert` and `update` take the stored columns but the rowid's alias, and then the rowid.
    insert: String,
    update: String,
    delete: String,
    group_len: usize,
    /// Whether a group is quicker than single rows: if SQLite picks its rowids, and if they are given.
    allows_group: [bool; 2],
    /// The table and the columns of `insert`, quoted.
    name: String,
    columns: Vec<String>,
    select_highest: String,
}

impl TableSql {
    pub(super) fn new(db: &Connection, table: &Arc<Table>) -> Result<Self, Fault> {
        let Names { table: name, rowid, mut columns } = Names::of(db, table)?;
        table.rowid_alias().map(|alias| columns.remove(alias));
        let width = columns.len();
        columns.push(rowid.clone());
        let assignments =
            columns[..width.max(1)].iter().zip(1..).map(|(column, at)| format!("{column} = ?{at}"));
        let assignments = Vec::from_iter(assignments).join(", ");

        let (any_unique, may_abort): (Option<bool>, bool) =
            db.prepare_cached(SELECT_TRAITS)?.query_row([table.name()], |row| row.try_into())?;
        // A statement of several rows that may abort, as one with given rowids may, first copies each page that it
        // changes to a journal. Under an index those are many.
        let has_index = any_unique.is_some();
        Ok(Self {
            table: table.clone(),
            has_index,
            has_unique_index: any_unique == Some(true),
            insert: insert_sql(&name, &columns, 1),
            update: format!(
                "UPDATE OR FAIL {name} SET {assignments} WHERE {rowid} = ?{}",
                width + 1
            ),
            delete: format!("DELETE FROM {name} WHERE {rowid} = ?"),
            group_len: (GROUP_VALUES / columns.len()).clamp(1, GROUP_ROWS),
            allows_group: [width > 0 && !(has_index && may_abort), !has_index],
            select_highest: format!("SELECT max({rowid}) FROM {name}"),
            name,
            columns,
        })
    }

    /// Takes the statements out of the cache for a run of rows. A lookup for each row would cost a fifth of the time.
    pub(super) fn writer<'c>(&'c self, db: &'c Connection) -> Result<Writer<'c>, Fault> {
        let prepare = |sql| {
            db.prepare_cached(sql).map_err(|error| Fault::from(error).in_table(self.table.name()))
        };
        Ok(Writer {
            db,
            sql: self,
            insert: prepare(&self.insert)?,
            update: prepare(&self.update)?,
            delete: prepare(&self.delete)?,
            insert_groups: [None, None],
        })
    }

    /// The highest rowid that the table has or has counted, and at least 0. SQLite picks its next rowid above it.
    pub(super) fn highest_rowid(&self, db: &Connection) -> Result<i64, Fault> {
        let first = |row: &rusqlite::Row<'_>| row.get::<_, Option<i64>>(0);
        let held = db.prepare_cached(&self.select_highest)?.query_row([], first)?;
        let mut counter = None;
        if db.table_exists(None, "sqlite_sequence")? {
            let mut select = db.prepare_cached(SELECT_COUNTER)?;
            counter = select.query_row([self.table.name()], first)?;
        }
        Ok(held.max(counter).unwrap_or(0).max(0))
    }
}

/// OR FAIL outranks the table's own conflict clauses.
fn insert_sql(table: &str, columns: &[String], rows: usize) -> String {
    let row = format!("({})", vec!["?"; columns.len()].join(", "));
    let (columns, rows) = (columns.join(", "), vec![row; rows].join(", "));
    format!("INSERT OR FAIL INTO {table}({columns}) VALUES {rows}")
}

pub(super) struct Writer<'c> {
    db: &'c Connection,
    sql: &'c TableSql,
    insert: CachedStatement<'c>,
    update: CachedStatement<'c>,
    delete: CachedStatement<'c>,
    /// The statements for a group without and with rowids, prepared when first needed.
    insert_groups: [Option<CachedStatement<'c>>; 2],
}

impl Writer<'_> {
    #[inline]
    pub(super) fn write(&mut self, action: RowAction, row: Row<'_>) -> Result<(), Fault> {
        let statement = match action {
            RowAction::Delete => &mut self.delete,
            RowAction::Update => &mut self.update,
            RowAction::Insert | RowAction::Read => &mut self.insert,
        };
        let mut has_lowest = false;
        let result = Lending::execute(statement, |lending| match action {
            RowAction::Delete => lending.bind(1, Value::Integer(row.rowid.0)),
            _ => bind(lending, 0, &self.sql.table, row, true, &mut has_lowest).map(drop),
        });
        match result {
            Ok(1) if has_lowest => self.keep_lowest_reals(&[row]),
            Ok(1) => Ok(()),
            result => Err(self.failure(result.err(), action, row.rowid)),
        }
    }

    /// Inserts rows, which come with ascending rowids. Those at the end of the table go in groups.
    pub(super) fn insert_all<'r>(
        &mut self,
        mut rows: impl Iterator<Item = Row<'r>>,
    ) -> Result<(), Fault> {
        if self.sql.allows_group == [false; 2] {
            return rows.try_for_each(|row| self.write(RowAction::Insert, row));
        }
        let (mut group, mut waiting) = ([Row { rowid: Rowid(0), record: &[] }; GROUP_ROWS], 0);
        // The table's highest rowid, once that is one of these.
        let mut highest = None::<i64>;
        for row in rows {
            (group[waiting], waiting) = (row, waiting + 1);
            let is_short = row.record.len() <= GROUPED_ROW_LEN;
            if is_short && waiting < self.sql.group_len {
                continue;
            }
            let rows = &group[..std::mem::take(&mut waiting)];
            let is_at_end = highest.is_some()
                || (is_short && rows[0].rowid.0 > self.sql.highest_rowid(self.db)?);
            let is_dense =
                highest.is_some_and(|highest| row.rowid.0.abs_diff(highest) == rows.len() as u64);
            if is_short && is_at_end {
                self.append_group(rows, !is_dense)?
            } else {
                self.insert_each(rows)?
            }
            highest = is_at_end.then_some(row.rowid.0);
        }
        self.insert_each(&group[..waiting])
    }

    fn insert_each(&mut self, rows: &[Row<'_>]) -> Result<(), Fault> {
        rows.iter().try_for_each(|&row| self.write(RowAction::Insert, row))
    }

    /// SQLite searches for each rowid that it is given, and not for one that it picks. So where it would pick the
    /// right ones, they are left out, and the result is checked.
    fn append_group(&mut self, rows: &[Row<'_>], with_rowids: bool) -> Result<(), Fault> {
        let (db, kind) = (self.db, usize::from(with_rowids));
        let (first, last) = (rows[0].rowid, rows[rows.len() - 1].rowid);
        let statement = match &mut self.insert_groups[kind] {
            Some(statement) => statement,
            None if !self.sql.allows_group[kind] => return self.insert_each(rows),
            none => {
                let TableSql { name, columns, group_len, .. } = self.sql;
                let columns = &columns[..columns.len() - usize::from(!with_rowids)];
                none.insert(db.prepare_cached(&insert_sql(name, columns, *group_len))?)
            }
        };
        let (inserted_before, mut has_lowest) = (db.last_insert_rowid(), false);
        let result = Lending::execute(statement, |lending| {
            let bind_next = |bound, &row| {
                bind(lending, bound, &self.sql.table, row, with_rowids, &mut has_lowest)
            };
            rows.iter().try_fold(0, bind_next).map(drop)
        });
        match result {
            Ok(count) if count == rows.len() && db.last_insert_rowid() == last.0 => {
                if has_lowest {
                    self.keep_lowest_reals(rows)
                } else {
                    Ok(())
                }
            }
            Ok(_) => {
                let table = self.sql.table.name();
                let cause = format!(
                    "rowids {first} to {last} of table {table:?} did not go in as they are"
                );
                Err(Fault::failed(cause).at(table, None).advise(Remedy::Resync))
            }
            Err(error) => {
                // Some errors reset the count of changes, and none resets the last rowid.
                let inserted = db.last_insert_rowid();
                let accepted = match rows.iter().position(|row| row.rowid.0 == inserted) {
                    Some(last) if inserted != inserted_before => last + 1,
                    _ => db.changes() as usize,
                };
                let refused = rows[accepted.min(rows.len() - 1)].rowid;
                Err(self.failure(Some(error), RowAction::Insert, refused))
            }
        }
    }

    /// Writes again those of the rows in which SQLite has made an integer of the real -2^63.
    #[cold]
    fn keep_lowest_reals(&mut self, rows: &[Row<'_>]) -> Result<(), Fault> {
        let table = &*self.sql.table;
        let names = Names::of(self.db, table)?.columns;
        for &row in rows {
            let values = table.read_record(row.rowid, row.record).map_err(Fault::failed)?;
            let lowest = names.iter().zip(values).filter(|&(_, value)| is_lowest(value));
            let columns: Vec<_> = lowest.map(|(name, _)| name).collect();
            if !columns.is_empty() {
                lowest_real::write_as_real(self.db, table.name(), &columns, || {
                    Lending::execute(&mut self.update, |lending| {
                        bind(lending, 0, table, row, true, &mut false).map(drop)
                    })
                })?;
            }
        }
        Ok(())
    }

    /// The fault of a write. `error` is `None` if the statement found no row.
    #[cold]
    fn failure(&self, error: Option<rusqlite::Error>, action: RowAction, rowid: Rowid) -> Fault {
        let verb = if action == RowAction::Delete { "delete or update" } else { action.as_str() };
        let fault = error.map_or_else(
            || Fault::failed("the replica has no such row").advise(Remedy::Resync),
            Fault::from,
        );
        let table = self.sql.table.name();
        fault
            .during(format_args!("cannot {verb} rowid {rowid} of table {table:?}"))
            .at(table, Some(rowid))
    }
}

/// Binds a row after so many other parameters, and returns how many are bound then.
#[inline]
fn bind<'v>(
    lending: &mut Lending<'v, '_, '_>,
    mut bound: usize,
    table: &'v Table,
    row: Row<'v>,
    with_rowid: bool,
    has_lowest: &mut bool,
) -> rusqlite::Result<usize> {
    let values = table.read_record(row.rowid, row.record);
    let values = values.map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))?;
    let alias = table.rowid_alias();
    for (slot, value) in values.enumerate() {
        if alias != Some(slot) {
            bound += 1;
            *has_lowest |= is_lowest(value);
            lending.bind(bound, value)?;
        }
    }
    if with_rowid {
        bound += 1;
        lending.bind(bound, Value::Integer(row.rowid.0))?;
    }
    Ok(bound)
}
