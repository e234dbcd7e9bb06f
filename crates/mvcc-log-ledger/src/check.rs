//! Validating and measuring a ledger without writing.

use std::collections::BTreeMap;
use std::path::Path;

use rusqlite::Connection;
use serde::Serialize;

use crate::binding::Binding;
use crate::error::{CorruptRow, Error, Result};
use crate::ledger::Ledger;
use crate::record::Record;
use crate::schema::{Layout, Table, Tables};
use crate::shape::Shape;
use crate::{checkpoint, file, migration, narrow, sql, wide};

/// The state of a ledger, from one snapshot of its file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// The ledger's name.
    pub table: String,
    /// How its records are stored.
    pub shape: Shape,
    /// The records in the wide shape, corrupt ones included.
    pub wide_rows: u64,
    /// The records in the narrow shape, corrupt ones included.
    pub narrow_rows: u64,
    /// The size of the pages of the ledger's tables and indexes.
    pub ledger_bytes: u64,
    /// How many of those pages are overflow pages.
    pub overflow_pages: u64,
    /// The size of the whole database, with free pages.
    pub file_bytes: u64,
    /// The size of the database's free pages. SQLite reuses them, but the file does not shrink.
    pub free_bytes: u64,
    /// What to do to get space back, in order, as sentences for a person.
    pub reclaim: Vec<String>,
    /// The records and checkpoints that cannot be trusted.
    pub corrupt: Vec<CorruptRow>,
}

/// Validates every page, record and checkpoint of the ledger `table` of the file at `path`, or of
/// its only ledger. Corrupt rows are in the report; damaged pages are [`Error::Damaged`].
///
/// It is one read transaction, which holds up commits unless the file is in WAL mode. If a killed
/// writer left a rollback journal, it reads a recovered copy in the temporary folder. Copying
/// releases the process's POSIX locks on the file, so after a crash let the process's own
/// connections read first.
pub fn check(path: impl AsRef<Path>, table: Option<&str>) -> Result<CheckReport> {
    let reader = file::open_read_only(path.as_ref())?;
    let db = &reader.db;
    // Otherwise SQLite's integrity check calls the file damaged for one bad row, which we can name.
    db.pragma_update(None, "ignore_check_constraints", true)?;
    sql::atomically(db, || inspect(db, &Ledger::find(db, table)?.tables))
}

fn inspect(db: &Connection, tables: &Tables) -> Result<CheckReport> {
    let layout = tables.layout(db)?;
    let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
    let page_size = pragma("page_size")?;
    let mut report = CheckReport {
        table: tables.records.name.clone(),
        shape: layout.shape(),
        wide_rows: 0,
        narrow_rows: 0,
        ledger_bytes: 0,
        overflow_pages: 0,
        file_bytes: pragma("page_count")? * page_size,
        free_bytes: pragma("freelist_count")? * page_size,
        reclaim: Vec::new(),
        corrupt: Vec::new(),
    };
    let narrow_tables = tables.narrow().into_iter().filter(|_| layout.has_narrow);
    for table in narrow_tables.chain(&layout.wide) {
        let (pages, overflow_pages) = check_pages(db, table)?;
        report.ledger_bytes += pages * page_size;
        report.overflow_pages += overflow_pages;
    }

    if let Some(table) = &layout.wide {
        check_wide_rows(db, tables, &layout, table, &mut report)?;
    }
    let movable = report.wide_rows - report.corrupt.len() as u64;
    report.corrupt.extend(checkpoint::corrupt_rows(db, tables, &layout)?);
    if layout.has_narrow {
        check_narrow_rows(db, tables, &mut report)?;
    }

    if movable > 0 {
        report.reclaim.push(format!("Migrate the ledger to narrow {movable} wide rows."));
    }
    if movable > 0 || report.free_bytes > 0 {
        const INCREMENTAL: u64 = 2;
        report.reclaim.push(String::from(match pragma("auto_vacuum")? {
            INCREMENTAL => "Run PRAGMA incremental_vacuum to return free pages to the file system.",
            _ => {
                "Run VACUUM to return free pages to the file system. It keeps other writers out \
                  while it runs, and needs spare disk of up to twice the space in use."
            }
        }));
    }
    Ok(report)
}

/// The number of pages and of overflow pages in a table and its indexes, which must be sound.
fn check_pages(db: &Connection, table: &Table) -> Result<(u64, u64)> {
    let verify = "SELECT * FROM pragma_integrity_check(?1) LIMIT 1";
    let verdict: String = db.query_row(verify, [&table.name], |row| row.get(0))?;
    if verdict != "ok" {
        let faults: Vec<&str> = verdict.lines().take(3).collect();
        return Err(Error::Damaged(format!("table {:?}: {faults:?}", table.name)));
    }
    let count = "SELECT count(*), count(*) FILTER (WHERE pagetype = 'overflow')
                 FROM sqlite_schema tree CROSS JOIN dbstat page ON page.name = tree.name
                 WHERE tree.tbl_name = ?1 AND tree.rootpage > 0";
    Ok(db.query_row(count, [&table.name], |row| row.try_into())?)
}

fn check_wide_rows(
    db: &Connection,
    tables: &Tables,
    layout: &Layout,
    table: &Table,
    report: &mut CheckReport,
) -> Result<()> {
    sql::for_each(db, &wide::select(table), |row| {
        report.wide_rows += 1;
        let mut record = wide::decode(table, row);
        if layout.has_narrow {
            record = record.and_then(|record| {
                migration::require_no_narrow_duplicate(db, tables, table, record)
            });
        }
        report.keep_if_sound(record).map(drop)
    })
}

fn check_narrow_rows(db: &Connection, tables: &Tables, report: &mut CheckReport) -> Result<()> {
    let mut last_sequences = BTreeMap::new();
    sql::for_each(db, &narrow::select(tables), |row| {
        report.narrow_rows += 1;
        let record = report.keep_if_sound(narrow::decode(tables, row))?;
        if let Some(Record { binding: Binding { shard, incarnation, .. }, sequence, .. }) = record {
            let last = last_sequences.entry((shard, incarnation)).or_insert(sequence);
            *last = sequence.max(*last);
        }
        Ok(())
    })?;
    for ((shard, incarnation), last) in last_sequences {
        report.corrupt.extend(checkpoint::fault_if_behind(db, tables, &shard, incarnation, last)?);
    }
    Ok(())
}

impl CheckReport {
    /// The record if it is sound; a corrupt one goes into the report.
    fn keep_if_sound(&mut self, record: Result<Record>) -> Result<Option<Record>> {
        match record {
            Err(Error::CorruptRow(row)) => {
                self.corrupt.push(*row);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
