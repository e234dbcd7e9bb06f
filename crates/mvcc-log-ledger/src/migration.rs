//! Moving wide rows to the narrow shape, one bounded transaction at a time.
//!
//! A crash loses nothing as long as SQLite's transactions are atomic:
//!
//! - The switch is one transaction, so the file has the wide table or all of the new ones.
//! - A row's narrow insert, its wide delete and its checkpoint commit together, so each record is
//!   in exactly one table.
//! - A lookup reads both tables in one snapshot, so a move cannot pass between the two reads.
//! - No position is stored. What is left in the wide table is what is left to do.
//! - A step holds the write lock from before it reads, so a racing writer waits or is refused.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rusqlite::{Connection, TransactionBehavior};
use serde::Serialize;

use crate::binding::Binding;
use crate::checkpoint::{self, Checkpoint};
use crate::error::{CorruptRow, Error, Result};
use crate::ledger::Ledger;
use crate::record::Record;
use crate::schema::{Layout, Table, Tables};
use crate::shape::Shape;
use crate::wide::{self, RowKey, Scan};
use crate::{narrow, sql};

pub(crate) const DEFAULT_ROWS_PER_STEP: usize = 256;
const BYTES_PER_STEP: usize = 1 << 20;

/// What one run of a migration has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MigrationReport {
    /// The ledger's name.
    pub table: String,
    /// Whether every row was visited. If so, only corrupt rows are still wide.
    pub finished: bool,
    /// The rows that this run moved.
    pub moved: u64,
    /// The corrupt wide rows that this run came to and, once finished, the corrupt checkpoints.
    /// They are unchanged, and every run names them again.
    pub corrupt: Vec<CorruptRow>,
    /// Once finished, the SQL of the triggers and indexes of the wide table, which the narrow one
    /// does not have.
    pub retired: Vec<String>,
}

/// The move of a ledger's wide rows, for a background task that does its own scheduling.
/// [`migrate`](crate::migrate) drives one to its end.
///
/// It can be dropped at any time, and several can run at once. A row is either wide or narrow, so
/// the tables themselves say what is left to do.
///
/// ```
/// # use mvcc_log_ledger::{Ledger, Migration};
/// # let mut db = rusqlite::Connection::open_in_memory()?;
/// let mut migration = Migration::new(&Ledger::open(&db, "ledger")?);
/// while let Some(pause) = migration.step(&mut db)? {
///     std::thread::sleep(pause);
/// }
/// assert!(migration.report().corrupt.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Migration {
    tables: Tables,
    rows_per_step: usize,
    /// Every wide row up to here is corrupt and in the report. `None` after the last row.
    visited: Option<RowKey>,
    moved_at_last_restart: Option<u64>,
    report: MigrationReport,
}

/// What a step adds to the migration once its transaction has committed.
#[derive(Default)]
struct Step {
    moved: u64,
    corrupt: Vec<CorruptRow>,
    resume_after: Option<RowKey>,
}

impl Migration {
    /// A migration that has not taken a step.
    pub fn new(ledger: &Ledger) -> Self {
        Self {
            tables: ledger.tables.clone(),
            rows_per_step: DEFAULT_ROWS_PER_STEP,
            visited: Some(RowKey::new()),
            moved_at_last_restart: None,
            report: MigrationReport {
                table: ledger.name().to_owned(),
                finished: false,
                moved: 0,
                corrupt: Vec::new(),
                retired: Vec::new(),
            },
        }
    }

    /// Sets the most rows that a step visits: 256 by default, and at least 1.
    /// A step also ends once it has read 1 MiB.
    #[must_use]
    pub fn rows_per_step(mut self, rows: usize) -> Self {
        self.rows_per_step = rows.max(1);
        self
    }

    /// What the steps so far have done.
    pub fn report(&self) -> &MigrationReport {
        &self.report
    }

    /// Takes one step, in a transaction of its own. Returns how long to pause so that waiting
    /// writers get their turn, or `None` when the migration has finished.
    ///
    /// A step that fails, as with [`Error::Busy`], changes nothing and can be tried again.
    pub fn step(&mut self, db: &mut Connection) -> Result<Option<Duration>> {
        if self.report.finished {
            return Ok(None);
        }
        let tables = &self.tables;
        let shape = sql::atomically(db, || tables.layout(db))?.shape();
        let Some(visited) = self.visited.as_ref().filter(|_| shape != Shape::Narrow) else {
            return self.finish(db);
        };

        let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let locked_at = Instant::now();
        let mut layout = tables.layout(&tx)?;
        if !layout.has_narrow {
            tables.switch_to_narrow(&tx, &layout)?;
            layout = tables.layout(&tx)?;
        }
        let step = match &layout.wide {
            Some(wide) => self.move_batch(&tx, &layout, wide, visited)?,
            None => Step::default(),
        };
        tx.commit()?;

        self.report.moved += step.moved;
        self.report.corrupt.extend(step.corrupt);
        self.visited = step.resume_after;
        Ok(Some(pause_for_waiting_writers(locked_at.elapsed())))
    }

    /// Only reads, so a run with nothing to move takes no write lock.
    fn finish(&mut self, db: &Connection) -> Result<Option<Duration>> {
        let Self { tables, report, .. } = self;
        let findings = sql::atomically(db, || {
            let layout = tables.layout(db)?;
            if let Some(wide) = &layout.wide {
                let unreported = format!("SELECT 1 FROM {wide} LIMIT 1 OFFSET ?1");
                if sql::exists(db, &unreported, [report.corrupt.len()])? {
                    return Ok(None);
                }
            }
            Ok(Some((checkpoint::corrupt_rows(db, tables, &layout)?, tables.retired_objects(db)?)))
        })?;
        let Some((corrupt, retired)) = findings else { return self.start_over() };
        report.corrupt.extend(corrupt);
        report.retired = retired;
        report.finished = true;
        Ok(None)
    }

    /// Scans again from the first row, since a `VACUUM` between two steps can renumber rowids. It gives up once a whole
    /// scan has moved nothing.
    fn start_over(&mut self) -> Result<Option<Duration>> {
        if self.moved_at_last_restart.replace(self.report.moved) == Some(self.report.moved) {
            let table = &self.tables.wide.name;
            return Err(Error::Damaged(format!("some rows of {table:?} cannot be reached")));
        }
        self.visited = Some(RowKey::new());
        self.report.corrupt.clear();
        Ok(Some(Duration::ZERO))
    }

    fn move_batch(
        &self,
        tx: &Connection,
        layout: &Layout,
        wide: &Table,
        after: &RowKey,
    ) -> Result<Step> {
        let tables = &self.tables;
        narrow::require_no_lost_shard(tx, tables)?;
        let scan = Scan::new(tx, wide)?;
        let batch = scan.read(after, self.rows_per_step, BYTES_PER_STEP)?;
        let mut step = Step::default();
        let mut reached = HashMap::new();
        for (row_key, row) in batch.rows {
            match row.and_then(|row| require_no_narrow_duplicate(tx, tables, wide, row)) {
                Ok(record) => {
                    let shard = narrow::find_or_add_shard(tx, tables, &record.binding.shard)?;
                    narrow::insert(tx, tables, shard, &record)?;
                    scan.delete(&row_key)?;
                    step.moved += 1;

                    let Binding { shard: json, incarnation, epoch } = record.binding;
                    let moved = Checkpoint { epoch, sequence: record.sequence };
                    let (_, highest) = reached.entry((json, incarnation)).or_insert((shard, moved));
                    *highest = highest.highest(moved);
                }
                Err(Error::CorruptRow(row)) => step.corrupt.push(*row),
                Err(error) => return Err(error),
            }
            step.resume_after = Some(row_key);
        }
        for ((json, incarnation), (shard, moved)) in reached {
            let inherited = checkpoint::covering_moved_rows(tx, layout, &json, incarnation, moved)?;
            checkpoint::raise(tx, tables, shard, incarnation, inherited)?;
        }
        if batch.is_last {
            step.resume_after = None;
            tables.drop_wide_if_empty(tx)?;
        }
        Ok(step)
    }
}

/// Gives the wide record back, or calls it corrupt if a narrow one has its identity.
pub(crate) fn require_no_narrow_duplicate(
    db: &Connection,
    tables: &Tables,
    wide: &Table,
    record: Record,
) -> Result<Record> {
    match narrow::find(db, tables, &record.binding, &record.key) {
        Ok(None) => Ok(record),
        Ok(Some(_)) | Err(Error::CorruptRow(_)) => Err(wide::duplicate(wide, &record).into()),
        Err(error) => Err(error),
    }
}

/// SQLite has no queue for its lock. A waiter polls, and sleeps at most 2 ms longer than it has
/// waited so far, up to 100 ms. Pausing that long lets it wake while the lock is free.
fn pause_for_waiting_writers(held: Duration) -> Duration {
    held.min(Duration::from_millis(100)) + Duration::from_millis(3)
}
