//! An ordinary SQLite file as a replica.

mod adapt;
mod backlog;
mod books;
mod compare;
mod fault;
mod objects;
mod reconcile;
mod rows;
mod schema;
mod session;
mod spelling;
mod writers;

use std::fmt;
use std::path::{Path, PathBuf};

use mvcc_log_cdc::{Position, Transaction};

use self::books::{Books, Claim};
use self::fault::Fault;
use self::session::Session;
use crate::diff::{Comparable, Expected};
use crate::{Context, Difference, ErrorKind, Event, ReplicateError, Target, TargetState};

/// A SQLite file with the source's objects, rows, rowids and storage classes. It is created with the first write.
pub struct SqliteTarget {
    path: PathBuf,
    session: Option<Session>,
    books: Books,
    events: Vec<Event>,
}

impl SqliteTarget {
    /// Nothing is opened before the first use.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            session: None,
            books: Books::default(),
            events: Vec::new(),
        }
    }

    fn read_state(&mut self, keep_open: bool) -> Result<Option<TargetState>, Fault> {
        self.session = None;
        self.books.position = None;
        if !self.path.try_exists()? {
            return Ok(None);
        }
        let db = self.session.insert(Session::open(&self.path, false)?).db();
        db.execute_batch("BEGIN")?;
        let state = books::read(db)?;
        self.books.position = state.as_ref().map(|state| state.position);
        if !keep_open {
            db.execute_batch("COMMIT")?;
        }
        Ok(state)
    }

    /// The session, inside a write transaction in which this replicator is known to be the current one.
    #[inline]
    fn begin(&mut self, context: &Context) -> Result<&mut Session, Fault> {
        let session = match self.session.take() {
            Some(session) => session,
            None => Session::open(&self.path, true)?,
        };
        let session = self.session.insert(session);
        if session.db().is_autocommit() {
            // SQLite goes on writing to a file that has lost its name.
            if self.books.position.is_some() && !self.path.try_exists()? {
                return Err(Fault::Message(
                    ErrorKind::Refused,
                    "it was deleted while in use; run again to build it anew".into(),
                ));
            }
            session.begin_writing(context)?;
            match self.books.claim(session.db())? {
                Claim::Held => {}
                Claim::Fenced => {
                    return Err(Fault::Other(ReplicateError::fenced(self.path.display())));
                }
                Claim::Moved => {
                    session.db().execute_batch("COMMIT")?;
                    self.books.confirm();
                    return Err(Fault::Other(ReplicateError::moved(self.path.display())));
                }
            }
        }
        Ok(session)
    }

    fn try_commit(&mut self, position: &Position, context: &Context) -> Result<(), Fault> {
        self.begin(context)?.finish()?;
        let Some(session) = &self.session else { return Ok(()) };
        self.books.record(session.db(), position, &context.selection)?;
        session.db().execute_batch("COMMIT")?;
        self.books.confirm();
        self.books.position = Some(*position);
        Ok(())
    }
}

impl Target for SqliteTarget {
    fn state(&mut self) -> Result<Option<TargetState>, ReplicateError> {
        self.read_state(false).map_err(|fault| fault.about(&self.path))
    }

    #[inline]
    fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        context: &Context,
    ) -> Result<(), ReplicateError> {
        let mut events = std::mem::take(&mut self.events);
        let applied = self
            .begin(context)
            .and_then(|session| session.apply(transaction, context, &mut events));
        self.events = events;
        applied.map_err(|fault| fault.about(&self.path))
    }

    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError> {
        self.try_commit(position, context).map_err(|fault| fault.about(&self.path))
    }

    /// A long batch pays by changing a page many times and writing it once. Appends gain nothing that way, and in
    /// short batches they use the same stretch of WAL again and never outgrow SQLite's cache.
    #[inline]
    fn is_batch_full(&self) -> bool {
        self.session.as_ref().is_some_and(Session::is_appending)
    }

    /// Closing the connection rolls back, and drops whatever it knew of the schema.
    fn rollback(&mut self) {
        self.session = None;
        self.books.abandon();
        self.events.clear();
    }

    fn record_error(&mut self, message: Option<&str>) {
        if self.books.position.is_some() {
            // The caller has the error itself; this copy is a courtesy.
            let _ = Session::open(&self.path, false)
                .and_then(|session| books::record_error(session.db(), message));
        }
    }

    fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

impl Comparable for SqliteTarget {
    fn freeze(&mut self) -> Result<Option<TargetState>, ReplicateError> {
        self.read_state(true).map_err(|fault| fault.about(&self.path))
    }

    fn compare(&mut self, expected: &Expected) -> Result<Vec<Difference>, ReplicateError> {
        let Some(session) = &self.session else { return Ok(Vec::new()) };
        compare::compare(session.db(), expected, &self.path)
            .map_err(|fault| fault.about(&self.path))
    }
}

impl fmt::Display for SqliteTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
