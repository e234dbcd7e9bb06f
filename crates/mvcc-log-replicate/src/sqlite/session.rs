//! The connection, and how it takes each step of a transaction.

use std::path::Path;
use std::sync::Arc;

use mvcc_log_cdc::{HeaderValues, ObjectKind, RowAction, RowChange, Rowid, Table, Transaction};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi};

use super::adapt::Trial;
use super::additions::{Additions, Rows};
use super::fault::unreachable_path;
use super::rows::Row;
use super::schema::Tables;
use super::writers::{CACHE_LEN, CACHED_STATEMENTS, Writers, set_cache_len};
use super::{first_load, loose, objects, reconcile};
use crate::error::Fault;
use crate::steps::Steps;
use crate::{Context, Event, steps};

pub(super) struct Session {
    pub(super) db: Connection,
    pub(super) writers: Writers,
    /// An encrypted source's data must stay out of SQLite's temporary files.
    source_is_encrypted: bool,
    is_first_load: bool,
    /// Whether this batch has compared the whole schema with the source's, so that it lacks nothing.
    is_complete: bool,
    additions: Additions,
    /// The names of tables that have refused a row, and are to be loosened.
    to_loosen: Vec<String>,
    pub(super) events: Vec<Event>,
}

impl Session {
    pub(super) fn open(path: &Path, create: bool) -> Result<Self, Fault> {
        if path.is_dir() {
            return Err(Fault::refused("it is a folder").advise("give the path of a file"));
        }
        let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        flags.set(OpenFlags::SQLITE_OPEN_CREATE, create);
        // An absolute path is never taken for a URI or for `:memory:`.
        let path = std::path::absolute(path).map_err(unreachable_path)?;
        let db = Connection::open_with_flags(&path, flags)?;
        tracing::debug!(path = ?path, "opened the replica");
        db.busy_timeout(first_load::LOCK_WAIT)?;
        db.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        // The log holds what triggers and foreign keys did, and the source has checked every row.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, false)?;
        db.execute_batch("PRAGMA ignore_check_constraints = ON")?;
        Ok(Self {
            db,
            writers: Writers::default(),
            source_is_encrypted: false,
            is_first_load: false,
            is_complete: false,
            additions: Additions::default(),
            to_loosen: Vec::new(),
            events: Vec::new(),
        })
    }

    pub(super) fn begin_writing(&mut self, context: &Context) -> Result<(), Fault> {
        self.source_is_encrypted = context.source_is_encrypted;
        let db = &self.db;
        if db.total_changes() == 0 {
            first_load::finish(db)?;
            self.is_first_load = first_load::prepare(db)?;
            db.execute_batch("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864")?;
            set_cache_len(db, CACHE_LEN)?;
            if self.source_is_encrypted {
                db.execute_batch("PRAGMA temp_store = MEMORY")?;
            }
            // The values of a column that has become hidden must not linger in the pages that it frees.
            if !context.selection.columns.is_empty() {
                db.execute_batch("PRAGMA secure_delete = ON")?;
            }
        }
        Ok(db.execute_batch("BEGIN IMMEDIATE")?)
    }

    /// Prepares a batch, once this replicator is known to hold the epoch.
    pub(super) fn begin_batch(&mut self, to_loosen: &[String]) -> Result<(), Fault> {
        (self.to_loosen, self.is_complete) = (to_loosen.to_vec(), false);
        if self.writers.check_schema(&self.db)? || !to_loosen.is_empty() {
            self.additions.never_had_any = false;
            let (mut tables, _) = self.begin_change()?;
            tables.loosen()?;
            self.additions.bring_back(&self.db)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn apply(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        self.writers.hold(transaction);
        steps::apply(self, transaction)?;
        self.writers.release(&self.db)?;
        if self.additions.has_columns() { self.end_transaction() } else { Ok(()) }
    }

    #[inline(never)]
    fn end_transaction(&mut self) -> Result<(), Fault> {
        self.writers.finish(&self.db)?;
        self.additions.end_transaction(&self.db)
    }

    /// Writes the rows that wait, and notes the user's additions, since the schema is about to change.
    fn begin_change(&mut self) -> Result<(Tables<'_>, &mut Writers), Fault> {
        let Self { db, writers, additions, to_loosen, events, .. } = self;
        writers.clear(db)?;
        additions.begin_change(db)?;
        Ok((Tables { db, trial: Trial::new()?, additions, to_loosen, events }, writers))
    }

    /// Whether SQLite has refused a row that the source does hold, under a constraint that is the source's too.
    /// Without `trusts_rows`, a row that the user wrote may be the cause, which only a resync can rule out.
    pub(super) fn needs_loosening(
        &self,
        table: &str,
        error: &rusqlite::Error,
        trusts_rows: bool,
    ) -> Result<bool, Fault> {
        let key = (ObjectKind::Table, table.to_ascii_lowercase());
        let source_sql = objects::catalog(&self.db)?.remove(&key).and_then(|table| table.sql);
        let is_clash = error.to_string().starts_with("UNIQUE");
        let Some(failure) = error.sqlite_error() else { return Ok(false) };
        let is_explained = match (failure.code, failure.extended_code.get()) {
            (_, ffi::SQLITE_CONSTRAINT_ROWID) => false,
            (ErrorCode::ConstraintViolation, constraint) => {
                let key_index = "SELECT 1 FROM pragma_index_list(?) WHERE origin = 'pk'";
                let is_rowid = constraint == ffi::SQLITE_CONSTRAINT_PRIMARYKEY
                    && !self.db.prepare(key_index)?.exists([table])?;
                let may_clash = source_sql.is_some_and(|sql| loose::may_hold_clashes(&sql));
                !is_rowid && (trusts_rows || (is_clash && may_clash))
            }
            // A function in an index has failed.
            (ErrorCode::Unknown, _) => {
                objects::present(&self.db)?.iter().any(|((kind, _), held)| {
                    *kind == ObjectKind::Index
                        && held.table == table
                        && loose::can_refuse(&held.sql)
                }) && !super::fault::is_lacking(error)
            }
            _ => false,
        };
        Ok(is_explained
            && !self.to_loosen.iter().any(|name| name == table)
            && !objects::is_held_loose(&self.db, table)?)
    }

    pub(super) fn commit(&mut self) -> Result<(), Fault> {
        if self.is_first_load {
            first_load::mark(&self.db)?;
        }
        self.db.execute_batch("COMMIT")?;
        // The commit stands whatever becomes of this, and the next run that writes tries again.
        if std::mem::take(&mut self.is_first_load)
            && let Err(error) = first_load::finish(&self.db)
        {
            tracing::warn!(%error, "the new replica is not in WAL mode yet");
        }
        Ok(())
    }

    /// Writes the rows that wait. It has to come before a commit.
    pub(super) fn finish(&mut self) -> Result<(), Fault> {
        self.writers.finish(&self.db)?;
        self.additions.report(&self.db, &mut self.events)
    }
}

impl Steps for Session {
    fn reconcile(&mut self, snapshot: &Transaction<'_>) -> Result<(), Fault> {
        let source_is_encrypted = self.source_is_encrypted;
        let (tables, writers) = self.begin_change()?;
        reconcile::apply_snapshot(tables, writers, snapshot, source_is_encrypted)?;
        self.additions.bring_back(&self.db)
    }

    #[inline]
    fn delete(&mut self, table: &Arc<Table>, rowid: Rowid) -> Result<(), Fault> {
        self.writers.add(&self.db, table, RowAction::Delete, Row { rowid, record: &[] })
    }

    #[inline]
    fn insert(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        self.writers.add(&self.db, row.table(), RowAction::Insert, Row::of(row))
    }

    #[inline]
    fn update(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        self.writers.add(&self.db, row.table(), RowAction::Update, Row::of(row))
    }

    fn change_tables(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        let (mut tables, _) = self.begin_change()?;
        tables.additions.follow_renames(tables.db, transaction)?;
        tables.change(transaction)?;
        self.additions.watch(&self.db, Rows::Same)?;
        if self.source_is_encrypted {
            objects::create_indexes_of_empty_tables(&self.db, transaction)?;
        }
        Ok(())
    }

    fn complete_schema(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        self.writers.clear(&self.db)?;
        // The user's additions, early indexes and newly hidden columns change objects that the transaction does not name.
        let was_complete = std::mem::replace(&mut self.is_complete, true)
            && self.additions.never_had_any
            && !self.source_is_encrypted
            && transaction.hidden_columns().is_none();
        objects::complete(&self.db, transaction, was_complete, &mut self.events)?;
        self.additions.bring_back(&self.db)
    }

    fn set_header(&mut self, header: HeaderValues) -> Result<(), Fault> {
        let held = read_header(&self.db)?;
        if held.user_version != header.user_version {
            self.db.pragma_update(None, "user_version", header.user_version)?;
        }
        if held.application_id != header.application_id {
            self.db.pragma_update(None, "application_id", header.application_id)?;
        }
        Ok(())
    }

    #[inline]
    fn needs_deletes_first(&mut self, table: &Arc<Table>) -> Result<bool, Fault> {
        self.writers.needs_deletes_first(&self.db, table)
    }
}

pub(super) fn read_header(db: &Connection) -> rusqlite::Result<HeaderValues> {
    let read = |pragma| db.pragma_query_value(None, pragma, |row| row.get(0));
    let mut header = HeaderValues::default();
    (header.user_version, header.application_id) = (read("user_version")?, read("application_id")?);
    Ok(header)
}
