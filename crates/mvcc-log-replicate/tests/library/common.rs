//! Short ways to run the library and to look into a replica.

use std::fmt;
use std::path::Path;

use mvcc_log_cdc::{Position, Source, StreamOptions, TableFilter, Transaction};
use mvcc_log_replicate::{
    Address, Context, DiffReport, Event, Lag, ReplicateError, ReplicateOptions, SqliteTarget,
    Target, TargetState, diff, replicate,
};
use rusqlite::{Connection, OpenFlags};

/// Brings the replica up to date, and returns what was reported.
pub(crate) fn run_with(
    db: &Path,
    replica: &Path,
    options: &ReplicateOptions,
) -> Result<Vec<Event>, ReplicateError> {
    let (source, mut events) = (Source::open(db)?, Vec::new());
    replicate(&source, &mut SqliteTarget::new(replica), options, |event| events.push(event))?;
    Ok(events)
}

pub(crate) fn run(db: &Path, replica: &Path) -> Result<Vec<Event>, ReplicateError> {
    run_with(db, replica, &ReplicateOptions::new())
}

pub(crate) fn filter(include: &[&str], exclude: &[&str]) -> TableFilter {
    TableFilter::new(include, exclude).unwrap()
}

pub(crate) fn filtered(filter: TableFilter) -> ReplicateOptions {
    let mut options = ReplicateOptions::new();
    options.stream.filter = filter;
    options
}

pub(crate) fn resyncing(mut options: ReplicateOptions) -> ReplicateOptions {
    options.resync = true;
    options
}

pub(crate) fn resync(db: &Path, replica: &Path) -> Result<Vec<Event>, ReplicateError> {
    run_with(db, replica, &resyncing(ReplicateOptions::new()))
}

pub(crate) fn only(pattern: &str) -> ReplicateOptions {
    filtered(filter(&[pattern], &[]))
}

pub(crate) fn compare(db: &Path, replica: &Path) -> Result<DiffReport, ReplicateError> {
    diff(&Source::open(db)?, &Address::Sqlite(replica.into()), &StreamOptions::new())
}

#[track_caller]
pub(crate) fn assert_up_to_date(db: &Path, replica: &Path) {
    let report = compare(db, replica).unwrap();
    assert_eq!(report.differences, []);
    assert!(matches!(report.lag, Lag::Transactions { count: 0, .. }), "{:?}", report.lag);
}

pub(crate) fn state(replica: &Path) -> TargetState {
    SqliteTarget::new(replica).state().unwrap().unwrap()
}

/// The first column of the first row, as text; `None` if the query fails or finds nothing.
pub(crate) fn query(path: &Path, sql: &str) -> Option<String> {
    let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE).ok()?;
    db.query_row(&format!("SELECT CAST(({sql}) AS TEXT)"), [], |row| row.get(0)).ok()?
}

pub(crate) fn execute(path: &Path, sql: &str) {
    Connection::open(path).unwrap().execute_batch(sql).unwrap();
}

/// The calls of a target that a test can act after.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    State,
    /// Unlike the others, this comes before the target sees the transaction.
    Apply,
    Commit,
}

/// A SQLite replica that lets a test act at an exact moment of a run.
pub(crate) struct Hooked<F>(SqliteTarget, F);

impl<F: FnMut(Call)> Hooked<F> {
    pub(crate) fn new(replica: &Path, after: F) -> Self {
        Self(SqliteTarget::new(replica), after)
    }
}

impl<F> fmt::Display for Hooked<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<F: FnMut(Call)> Target for Hooked<F> {
    fn state(&mut self) -> Result<Option<TargetState>, ReplicateError> {
        self.0.state().inspect(|_| (self.1)(Call::State))
    }

    fn apply(&mut self, change: &Transaction<'_>, context: &Context) -> Result<(), ReplicateError> {
        (self.1)(Call::Apply);
        self.0.apply(change, context)
    }

    fn profile(&self) -> mvcc_log_replicate::TargetProfile {
        let mut profile = mvcc_log_replicate::TargetProfile::default();
        profile.can_take_snapshot_back = self.0.profile().can_take_snapshot_back;
        profile
    }

    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError> {
        self.0.commit(position, context).inspect(|()| (self.1)(Call::Commit))
    }

    fn rollback(&mut self) {
        self.0.rollback();
    }

    fn record_error(&mut self, message: Option<&str>) {
        self.0.record_error(message);
    }
}
