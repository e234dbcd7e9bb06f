//! An ordinary SQLite file as a replica.
//!
//! Rows, schema edits, the catalog, the position and the ledger's record commit in one transaction, under
//! `synchronous = FULL`. So a crash or an I/O error leaves all of a batch or none, and the next run reads which.
//! Even our own tables are made in the first transaction, so before that the file is missing or empty.
//! Each write transaction first checks the epoch under the write lock, which fences a replicator that was paused.

mod adapt;
mod additions;
mod backlog;
mod compare;
mod fault;
mod first_load;
mod formats;
mod held;
mod lent;
mod loose;
mod lowest_real;
mod objects;
mod oldest;
mod own_tables;
mod read_only;
mod rebuild;
mod reconcile;
mod rows;
mod schema;
mod session;
mod spelling;
mod sql;
mod writers;

use std::fmt;
use std::path::{Path, PathBuf};

use mvcc_log_cdc::{Position, Transaction};

use self::fault::unreachable_path;
use self::own_tables::Fence;
use self::read_only::Unlocked;
use self::session::Session;
use crate::compare::{Comparable, Expected};
use crate::error::Fault;
use crate::{
    Context, Difference, ErrorKind, Event, Heartbeat, Remedy, ReplicateError, Target,
    TargetProfile, TargetState,
};

/// What SQLite adds to a database's name for the file itself, and for those that it keeps beside it.
const FILE_SUFFIXES: [&str; 4] = ["", "-wal", "-journal", "-shm"];
/// The longest chain of symbolic links that SQLite follows.
const MAX_LINKS: usize = 200;

/// A SQLite file with the source's objects, rows, rowids and storage classes. It is created with the first write.
pub struct SqliteTarget {
    path: PathBuf,
    session: Option<Session>,
    /// Used instead of `session` where the replica's folder is read-only.
    unlocked: Option<Unlocked>,
    fence: Fence,
    /// The tables that the next batch has to loosen.
    to_loosen: Vec<String>,
    needs_mending: bool,
}

impl SqliteTarget {
    /// Nothing is opened before the first use.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            session: None,
            unlocked: None,
            fence: Fence::default(),
            to_loosen: Vec::new(),
            needs_mending: false,
        }
    }

    fn read_state(&mut self, keep_open: bool) -> Result<Option<TargetState>, Fault> {
        (self.session, self.unlocked, self.fence.position) = (None, None, None);
        let state = match self.read_locked(keep_open) {
            Err(fault) if read_only::is_cause_of(&fault) => {
                self.session = None;
                let unlocked = Unlocked::open(&self.path).map_err(|_| fault)?;
                let state = unlocked.read(own_tables::read)?;
                self.unlocked = keep_open.then_some(unlocked);
                state
            }
            read => read?,
        };
        self.fence.position = state.as_ref().map(|state| state.position);
        Ok(state)
    }

    fn read_locked(&mut self, keep_open: bool) -> Result<Option<TargetState>, Fault> {
        if !self.path.try_exists().map_err(unreachable_path)? {
            return Ok(None);
        }
        let db = &self.session.insert(Session::open(&self.path, false)?).db;
        if first_load::is_under_way(db)? {
            self.session = None;
            return Ok(None);
        }
        db.execute_batch("BEGIN")?;
        let state = own_tables::read(db)?;
        if !keep_open {
            db.execute_batch("COMMIT")?;
        }
        Ok(state)
    }

    /// Opens a write transaction unless one is open, and checks that this replicator is the current one.
    #[inline]
    fn begin(&mut self, context: &Context) -> Result<(&mut Session, &mut Fence), Fault> {
        let session = match self.session.take() {
            Some(session) => session,
            None => Session::open(&self.path, true)?,
        };
        let session = self.session.insert(session);
        if session.db.is_autocommit() {
            // SQLite goes on writing to a file that has lost its name.
            if self.fence.position.is_some() && !self.path.try_exists().map_err(unreachable_path)? {
                return Err(Fault::refused("it was deleted while in use")
                    .advise("run again to build it anew"));
            }
            session.begin_writing(context)?;
            if !self.fence.claim(&session.db)? {
                session.commit()?;
                self.fence.confirm();
                return Err(Fault::moved());
            }
            session.begin_batch(&self.to_loosen)?;
        }
        Ok((session, &mut self.fence))
    }

    fn try_commit(&mut self, position: &Position, context: &Context) -> Result<(), Fault> {
        let (session, fence) = self.begin(context)?;
        session.finish()?;
        fence.record(&session.db, position, context)?;
        session.commit()?;
        fence.confirm();
        fence.position = Some(*position);
        self.to_loosen.clear();
        Ok(())
    }

    /// Finds the constraint that refused a row. If it is one of the source's, the run starts again without it.
    #[cold]
    fn explain(&mut self, fault: Fault, trusts_rows: bool) -> ReplicateError {
        let (Some(session), Some(table), Some(error)) =
            (&self.session, fault.table(), fault.sqlite_error())
        else {
            return fault.about(self);
        };
        if let Ok(Some(step)) = additions::remedy_for_users_index(&session.db, table, error) {
            return fault.advise(Remedy::Other(step.into())).about(self);
        }
        if session.needs_loosening(table, error, trusts_rows).unwrap_or(false) {
            self.to_loosen.push(table.to_owned());
            return Fault::new(ErrorKind::Moved, fault.cause())
                .advise("run again, with the source as a file")
                .about(self);
        }
        fault.about(self)
    }
}

impl Target for SqliteTarget {
    fn state(&mut self) -> Result<Option<TargetState>, ReplicateError> {
        let state = self.read_state(false).map_err(|fault| fault.about(&self))?;
        let is_old = |state: &TargetState| state.origin.as_ref().is_none_or(|it| !it.is_decoded);
        self.needs_mending = state.as_ref().is_some_and(is_old)
            && self.session.as_ref().is_some_and(|session| formats::has_old_faults(&session.db));
        Ok(state)
    }

    #[inline]
    fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        context: &Context,
    ) -> Result<(), ReplicateError> {
        let applied = self.begin(context).and_then(|(session, _)| session.apply(transaction));
        applied.map_err(|fault| {
            // A snapshot replaces every row, and the source has never checked a new constraint against its old ones.
            let trusts_rows = context.is_fresh
                || transaction.is_snapshot()
                || !transaction.schema_changes().is_empty();
            self.explain(fault, trusts_rows)
        })
    }

    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError> {
        self.try_commit(position, context).map_err(|fault| self.explain(fault, context.is_fresh))
    }

    /// A batch of appends ends early. Long batches help only where a page changes many times, while short ones reuse
    /// the same stretch of WAL and never outgrow SQLite's cache.
    #[inline]
    fn is_batch_full(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.writers.is_appending)
    }

    /// Closing the connection rolls back, and drops whatever it knew of the schema.
    fn rollback(&mut self) {
        self.session = None;
    }

    fn record_error(&mut self, message: Option<&str>) {
        if self.fence.position.is_some() {
            // A failure to record it is ignored, since the caller has the error too.
            let _ = Session::open(&self.path, false)
                .and_then(|session| own_tables::record_error(&session.db, message));
        }
    }

    fn record_heartbeat(&mut self, heartbeat: Option<Heartbeat>) {
        let Some(position) = self.fence.position else { return };
        let record =
            |session: &Session| own_tables::record_heartbeat(&session.db, position, heartbeat);
        // A failure is ignored: `status` shows the report as late, and the next may get through.
        let _ = match &self.session {
            Some(session) => record(session),
            None => Session::open(&self.path, false).and_then(|session| record(&session)),
        };
    }

    fn take_events(&mut self) -> Vec<Event> {
        self.session.as_mut().map(|session| std::mem::take(&mut session.events)).unwrap_or_default()
    }

    fn profile(&self) -> TargetProfile {
        TargetProfile {
            can_take_snapshot_back: true,
            keeps_origin: true,
            needs_mending: self.needs_mending,
            ..TargetProfile::default()
        }
    }

    /// SQLite follows a symbolic link, even to a file that is not there yet, and keeps its companions beside that.
    fn written_files(&self) -> Vec<PathBuf> {
        let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
        let chain = std::iter::successors(Some(self.path.clone()), follow).take(MAX_LINKS);
        let file = chain.last().unwrap_or_default();
        FILE_SUFFIXES.map(|suffix| with_suffix(&file, suffix)).into()
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl Comparable for SqliteTarget {
    fn freeze(&mut self) -> Result<Option<TargetState>, Fault> {
        self.read_state(true)
    }

    fn compare(&mut self, expected: &Expected) -> Result<Vec<Difference>, Fault> {
        if let Some(unlocked) = &self.unlocked {
            return unlocked.read(|db| compare::compare(db, expected));
        }
        let Some(session) = &self.session else { return Ok(Vec::new()) };
        compare::compare(&session.db, expected)
    }
}

impl fmt::Display for SqliteTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
