//! The connection, and the order in which a transaction's parts are applied.
//!
//! Rows that go or change are deleted first, under the old schema. Then the schema changes, which leaves the other
//! rows as they are, by position. Then rows are written, and last come new indexes, views and triggers. So unique
//! values can swap, and no step sees a state that breaks a constraint.

use std::path::Path;
use std::time::{Duration, Instant};

use mvcc_log_cdc::{HeaderValues, RowAction, Transaction};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::fault::Fault;
use super::writers::Writers;
use super::{objects, reconcile, schema};
use crate::{Context, ErrorKind, Event};

const LOCK_WAIT: Duration = Duration::from_secs(5);
const LOCK_RETRY: Duration = Duration::from_millis(2);

self_cell::self_cell! {
    /// Statements borrow their connection, and a cache lookup for each row would cost a fifth of the time.
    pub(super) struct Session {
        owner: Connection,
        #[covariant]
        dependent: Writers,
    }
}

impl Session {
    pub(super) fn open(path: &Path, create: bool) -> Result<Self, Fault> {
        if path.is_dir() {
            return Err(Fault::Message(
                ErrorKind::Refused,
                "it is a folder; give the path of a file".into(),
            ));
        }
        let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        flags.set(OpenFlags::SQLITE_OPEN_CREATE, create);
        // An absolute path is never taken for a URI or for `:memory:`.
        let db = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
        db.busy_timeout(LOCK_WAIT)?;
        db.set_prepared_statement_cache_capacity(64);
        // The log holds what triggers and foreign keys did, and the source has checked every row.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, false)?;
        db.execute_batch("PRAGMA ignore_check_constraints = ON")?;
        Ok(Self::new(db, |db| Writers::new(db)))
    }

    #[inline]
    pub(super) fn db(&self) -> &Connection {
        self.borrow_owner()
    }

    pub(super) fn begin_writing(&mut self, context: &Context) -> Result<(), Fault> {
        let db = self.db();
        if db.total_changes() == 0 {
            set_up_if_new(db)?;
            db.execute_batch("PRAGMA synchronous = FULL; PRAGMA cache_size = -8192; PRAGMA journal_size_limit = 67108864")?;
            if context.source_is_encrypted {
                db.execute_batch("PRAGMA temp_store = MEMORY")?;
            }
        }
        db.execute_batch("BEGIN IMMEDIATE")?;
        self.with_dependent_mut(|_, writers| writers.check_schema())
    }

    /// Writes the rows that wait. It has to come before a commit.
    pub(super) fn finish(&mut self) -> Result<(), Fault> {
        self.with_dependent_mut(|_, writers| writers.finish())
    }

    #[inline]
    pub(super) fn is_appending(&self) -> bool {
        self.borrow_dependent().is_appending
    }

    #[inline]
    pub(super) fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        context: &Context,
        events: &mut Vec<Event>,
    ) -> Result<(), Fault> {
        self.with_dependent_mut(|db, writers| {
            if transaction.is_snapshot() {
                reconcile::apply_snapshot(db, writers, transaction, context, events)?;
                return set_header(db, transaction.header().unwrap_or_default());
            }
            if transaction.schema_changes().is_empty() {
                apply_rows(writers, transaction)?;
            } else {
                apply_with_schema(db, writers, transaction, context, events)?;
            }
            transaction.header().map_or(Ok(()), |header| set_header(db, header))
        })
    }
}

/// Puts a new file in WAL mode, which lets others read while we write. A user's later choice of mode stands.
fn set_up_if_new(db: &Connection) -> rusqlite::Result<()> {
    let deadline = Instant::now() + LOCK_WAIT;
    while db.query_row("PRAGMA page_count", [], |row| row.get::<_, i64>(0))? == 0 {
        // Twice the usual page halves the system calls of a large batch, and a small one still writes little.
        match db.execute_batch("PRAGMA page_size = 8192; PRAGMA journal_mode = WAL") {
            // The switch asks for the write lock while it holds a read lock. Waiting could deadlock then, so SQLite
            // skips the busy timeout and fails at once if another replicator is making the same switch.
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && Instant::now() < deadline =>
            {
                std::thread::sleep(LOCK_RETRY);
            }
            done => return done,
        }
    }
    Ok(())
}

#[inline]
fn apply_rows(writers: &mut Writers<'_>, transaction: &Transaction<'_>) -> Result<(), Fault> {
    let deletes_first = writers.may_swap_unique_values(transaction)?;
    if deletes_first {
        transaction.for_each_row(|row| {
            if row.action() != RowAction::Insert && writers.has_unique_index(row.table())? {
                writers.delete(row.table(), row.rowid())?;
            }
            Ok::<_, Fault>(())
        })?;
    }
    transaction.for_each_row(|row| {
        match (row.action(), deletes_first && writers.has_unique_index(row.table())?) {
            (RowAction::Delete, true) => Ok(()),
            (RowAction::Delete, false) => writers.delete(row.table(), row.rowid()),
            (RowAction::Update, false) => writers.update(row),
            _ => writers.insert(row),
        }
    })
}

#[cold]
fn apply_with_schema(
    db: &Connection,
    writers: &mut Writers<'_>,
    transaction: &Transaction<'_>,
    context: &Context,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    writers.clear()?;
    let before = schema::tables_before(transaction);
    transaction.for_each_row(|row| match row.action() {
        RowAction::Insert => Ok(()),
        _ => writers
            .delete(before.get(&row.table().id()).copied().unwrap_or(row.table()), row.rowid()),
    })?;
    writers.clear()?;
    schema::change_tables(db, transaction, events)?;
    if context.source_is_encrypted {
        objects::create_indexes_of_empty_tables(db, transaction)?;
    }
    transaction.for_each_row(|row| match row.action() {
        RowAction::Delete => Ok(()),
        _ => writers.insert(row),
    })?;
    writers.clear()?;
    objects::complete(db, transaction, events)
}

fn set_header(db: &Connection, header: HeaderValues) -> Result<(), Fault> {
    for (pragma, value) in
        [("user_version", header.user_version), ("application_id", header.application_id)]
    {
        if db.pragma_query_value(None, pragma, |row| row.get::<_, i32>(0))? != value {
            db.pragma_update(None, pragma, value)?;
        }
    }
    Ok(())
}
