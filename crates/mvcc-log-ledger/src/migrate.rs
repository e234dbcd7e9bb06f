//! Driving a whole migration of a file, beside its other users.

use std::ops::ControlFlow;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rusqlite::Connection;

use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::migration::{DEFAULT_ROWS_PER_STEP, Migration, MigrationReport};
use crate::wide::{RowKey, Scan};
use crate::{file, sql};

const RETRY_PAUSE: Duration = Duration::from_millis(5);
const ROWS_COUNTED_PER_READ: u64 = 1024;

/// The settings of [`migrate`]. Start from the default and assign.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MigrateOptions {
    /// See [`Migration::rows_per_step`].
    pub rows_per_step: usize,
    /// How long one step may be kept from the lock before [`Error::Busy`]: 30 s by default.
    pub busy_timeout: Duration,
}

impl Default for MigrateOptions {
    fn default() -> Self {
        Self { rows_per_step: DEFAULT_ROWS_PER_STEP, busy_timeout: Duration::from_secs(30) }
    }
}

/// How far [`migrate`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The rows moved or found corrupt. It ends below `total` if another migrator took a share.
    pub done: u64,
    /// The wide rows at the start of this run.
    pub total: u64,
}

/// Migrates the ledger `table` of the file at `path`, or its only ledger, and pauses between steps
/// for other writers.
///
/// `progress` is called before the first step and after each, with no lock held. If it breaks, the
/// report is not [`finished`](MigrationReport::finished), and the next run goes on from there.
/// Corrupt rows are no error: they are in the report. Only a deleted shard row stops the run, with
/// [`Error::CorruptRow`].
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// let report = mvcc_log_ledger::migrate("store.db", None, &Default::default(), |progress| {
///     eprintln!("{} of {}", progress.done, progress.total);
///     ControlFlow::Continue(())
/// })?;
/// report.corrupt.iter().for_each(|row| eprintln!("{row}"));
/// # Ok::<(), mvcc_log_ledger::Error>(())
/// ```
pub fn migrate(
    path: impl AsRef<Path>,
    table: Option<&str>,
    options: &MigrateOptions,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<MigrationReport> {
    let mut db = file::open_writable(path.as_ref())?;
    db.busy_handler(Some(poll_briefly))?;
    let ledger = retry_while_busy(options, || Ledger::find(&db, table))?;
    let total = count_wide_rows(&db, &ledger, options)?;

    let mut migration = Migration::new(&ledger).rows_per_step(options.rows_per_step);
    let mut pause = Some(Duration::ZERO);
    loop {
        let report = migration.report();
        let done = total.min(report.moved + report.corrupt.len() as u64);
        match (progress(Progress { done, total }), pause) {
            (ControlFlow::Continue(()), Some(pause)) => sleep(pause),
            _ => return Ok(report.clone()),
        }
        pause = retry_while_busy(options, || migration.step(&mut db))?;
    }
}

/// Polls often, to find the gaps between a busy writer's commits, and not for long, because a step
/// that waits for readers to leave keeps everyone else out meanwhile.
fn poll_briefly(polls: i32) -> bool {
    sleep(Duration::from_micros(50));
    polls < 200
}

fn retry_while_busy<T>(
    options: &MigrateOptions,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(Error::Busy) if start.elapsed() < options.busy_timeout => sleep(RETRY_PAUSE),
            result => return result,
        }
    }
}

/// Counts in short reads: with a rollback journal, one long read would hold up every commit.
fn count_wide_rows(db: &Connection, ledger: &Ledger, options: &MigrateOptions) -> Result<u64> {
    let (mut total, mut next) = (0, Some(RowKey::new()));
    while let Some(after) = next {
        let count = || match ledger.tables.layout(db)?.wide {
            Some(table) => Scan::new(db, &table)?.count(&after, ROWS_COUNTED_PER_READ),
            None => Ok((0, None)),
        };
        let (rows, last) = retry_while_busy(options, || sql::atomically(db, count))?;
        (total, next) = (total + rows, last);
    }
    Ok(total)
}
