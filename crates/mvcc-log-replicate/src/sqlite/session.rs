//! The connection, and how it takes each step of a transaction.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_cdc::{HeaderValues, RowAction, RowChange, Rowid, Table, Transaction};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::fault::unreachable_path;
use super::rows::Row;
use super::writers::{CACHED_STATEMENTS, Writers};
use super::{first_load, objects, reconcile, schema};
use crate::error::Fault;
use crate::steps::Steps;
use crate::{Context, Event};

pub(super) const LOCK_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Session {
    db: Connection,
    writers: Writers,
    /// An encrypted source's data must stay out of SQLite's temporary files.
    is_confidential: bool,
    is_first_load: bool,
    events: Vec<Event>,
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
        db.busy_timeout(LOCK_WAIT)?;
        db.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        // The log holds what triggers and foreign keys did, and the source has checked every row.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, false)?;
        db.execute_batch("PRAGMA ignore_check_constraints = ON")?;
        Ok(Self {
            db,
            writers: Writers::default(),
            is_confidential: false,
            is_first_load: false,
            events: Vec::new(),
        })
    }

    #[inline]
    pub(super) fn db(&self) -> &Connection {
        &self.db
    }

    pub(super) fn begin_writing(&mut self, context: &Context) -> Result<(), Fault> {
        self.is_confidential = context.source_is_encrypted;
        let db = &self.db;
        if db.total_changes() == 0 {
            first_load::finish(db)?;
            self.is_first_load = first_load::prepare(db)?;
            db.execute_batch("PRAGMA synchronous = FULL; PRAGMA cache_size = -8192; PRAGMA journal_size_limit = 67108864")?;
            if self.is_confidential {
                db.execute_batch("PRAGMA temp_store = MEMORY")?;
            }
        }
        db.execute_batch("BEGIN IMMEDIATE")?;

        self.writers.check_schema(db)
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
        self.writers.finish(&self.db)
    }

    #[inline]
    pub(super) fn is_appending(&self) -> bool {
        self.writers.is_appending
    }

    pub(super) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

impl Steps for Session {
    fn reconcile(&mut self, snapshot: &Transaction<'_>) -> Result<(), Fault> {
        let Self { db, writers, is_confidential, events, .. } = self;
        reconcile::apply_snapshot(db, writers, snapshot, *is_confidential, events)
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
        self.writers.clear(&self.db)?;
        schema::change_tables(&self.db, transaction, &mut self.events)?;
        if self.is_confidential {
            objects::create_indexes_of_empty_tables(&self.db, transaction)?;
        }
        Ok(())
    }

    fn complete_schema(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        self.writers.clear(&self.db)?;
        objects::complete(&self.db, transaction, &mut self.events)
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
    fn has_unique_index(&mut self, table: &Arc<Table>) -> Result<bool, Fault> {
        self.writers.has_unique_index(&self.db, table)
    }
}

pub(super) fn read_header(db: &Connection) -> rusqlite::Result<HeaderValues> {
    let read = |pragma| db.pragma_query_value(None, pragma, |row| row.get(0));
    let mut header = HeaderValues::default();
    (header.user_version, header.application_id) = (read("user_version")?, read("application_id")?);
    Ok(header)
}
