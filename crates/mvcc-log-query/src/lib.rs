//! Read-only SQL on a Turso database or its archive, at any commit, with no restore.
//!
//! The bundled SQLite runs the statements. Each table of a [`State`] is one of its virtual tables.
//!
//! # Invariants
//!
//! - No statement writes or attaches a file.
//! - Values are those of events.
//! - A column whose type has its own operators in Turso can be selected, and any other use of it is an error.
//! - Rows of an encrypted source stay out of temporary files.

mod aliases;
mod cursor;
mod generated;
mod plan;
mod shape;
mod table;

use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mvcc_log_cdc::{CdcError, ObjectKind, State, Value};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::types::ValueRef;
use rusqlite::{Batch, Connection, ErrorCode, Statement, ffi};

use self::shape::{Shape, TURSO_ONLY};

/// Takes what statements return.
pub trait Results {
    /// Why it cannot take more.
    type Error: From<CdcError>;

    /// A statement begins. No two of its columns have the same name.
    fn begin(&mut self, columns: &[String]) -> Result<(), Self::Error>;
    /// Its next row.
    fn row(&mut self, values: &[Value<'_>]) -> Result<(), Self::Error>;
    /// It has no more rows.
    fn end(&mut self) -> Result<(), Self::Error>;
}

/// What SQLite's callbacks share with the caller.
struct Shared {
    state: State,
    /// The error behind SQLite's, which can only carry a text.
    failure: Option<CdcError>,
}

/// What the statement that is running has done with columns whose type SQLite does not know.
#[derive(Default)]
struct Uses {
    /// How often each is named, by table and column.
    named: HashMap<(String, String), usize>,
    is_compared: bool,
    /// The views that it goes through.
    views: HashSet<String>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A database at one commit, ready for statements.
pub struct Database {
    sqlite: Connection,
    path: PathBuf,
    shared: Arc<Mutex<Shared>>,
    uses: Arc<Mutex<Uses>>,
    /// The tables and views that cannot be read, and why.
    unreadable: Vec<(String, String)>,
}

/// An empty database whose reals become text with 15 digits, as Turso's do.
fn open_sqlite() -> rusqlite::Result<Connection> {
    let sqlite = Connection::open_in_memory()?;
    #[allow(unsafe_code, reason = "no crate wraps this call")]
    // SAFETY: it takes an open connection, an int and a pointer that may be null, and sets a field of the connection.
    unsafe {
        // SQLite has no other setting for this, since it can make indexes stale. Ours have no index.
        let (digits, former): (c_int, *mut c_int) = (15, std::ptr::null_mut());
        ffi::sqlite3_test_control(ffi::SQLITE_TESTCTRL_FP_DIGITS, sqlite.handle(), digits, former);
    }
    Ok(sqlite)
}

impl Database {
    /// Reads no row yet.
    pub fn new(state: State) -> Result<Self, CdcError> {
        let path = state.path().to_owned();
        Self::set_up(state).map_err(|error| {
            let cause = format!("SQLite cannot take its schema: {error}");
            CdcError::unsupported(&path, cause, "restore it")
        })
    }

    fn set_up(state: State) -> rusqlite::Result<Self> {
        let (mut sqlite, path) = (open_sqlite()?, state.path().to_owned());
        if state.is_encrypted() {
            sqlite.pragma_update(None, "temp_store", "MEMORY")?;
        }
        let (objects, uses) = (state.objects().to_vec(), Arc::new(Mutex::new(Uses::default())));
        let (shared, noted) = (Arc::new(Mutex::new(Shared { state, failure: None })), uses.clone());
        sqlite.create_collation(TURSO_ONLY, move |first, second| {
            lock(&noted).is_compared = true;
            first.cmp(second)
        })?;
        let (mut unreadable, mut turso_only) = (Vec::new(), Vec::new());
        for object in &objects {
            let name = object.name().to_owned();
            let made = match object.kind() {
                ObjectKind::Table => Shape::of(object).and_then(|shape| {
                    turso_only.extend(shape.turso_only().map(|it| (name.clone(), it.to_owned())));
                    table::add(&sqlite, shape, shared.clone()).map_err(|error| error.to_string())
                }),
                ObjectKind::View => create_view(&sqlite, object.sql().unwrap_or_default()),
                _ => Ok(()),
            };
            unreadable.extend(made.err().map(|cause| (name, cause)));
        }
        // SQLite has the views in memory by now, and reads this table again only when the schema changes.
        sqlite.execute_batch("PRAGMA writable_schema = ON; DELETE FROM sqlite_schema")?;
        for it in &objects {
            let row = (it.kind().as_str(), it.name(), it.table_name(), it.root_page(), it.sql());
            sqlite.execute("INSERT INTO sqlite_schema VALUES(?, ?, ?, ?, ?)", row)?;
        }
        sqlite.pragma_update(None, "query_only", true)?;
        let noted = uses.clone();
        sqlite.authorizer(Some(move |context: AuthContext<'_>| match context.action {
            AuthAction::Read { table_name, column_name } => {
                lock(&noted).views.extend(context.accessor.map(str::to_owned));
                let is_it = |it: &&(String, String)| it.0 == table_name && it.1 == column_name;
                if let Some(column) = turso_only.iter().find(is_it) {
                    *lock(&noted).named.entry(column.clone()).or_default() += 1;
                }
                Authorization::Allow
            }
            AuthAction::Select | AuthAction::Function { .. } | AuthAction::Recursive => {
                Authorization::Allow
            }
            _ => Authorization::Deny,
        }))?;
        Ok(Self { sqlite, path, shared, uses, unreadable })
    }

    /// Runs each statement in `sql`. Rows are given as they are found, so an error can follow some.
    pub fn run<R: Results>(&self, sql: &str, results: &mut R) -> Result<(), R::Error> {
        let mut statements = Batch::new(&self.sqlite, sql);
        loop {
            *lock(&self.uses) = Uses::default();
            match statements.next().map_err(|error| self.explain(error))? {
                Some(statement) => self.run_one(statement, results)?,
                None => return Ok(()),
            }
        }
    }

    fn run_one<R: Results>(
        &self,
        mut statement: Statement<'_>,
        results: &mut R,
    ) -> Result<(), R::Error> {
        if !statement.readonly() || statement.column_count() == 0 {
            return Err(self.only_reads().into());
        }
        self.refuse_computing(&statement)?;
        let names = distinct_names(statement.column_names());
        let mut rows = statement.query([]).map_err(|error| self.explain(error))?;
        let mut has_begun = false;
        loop {
            let row = rows.next().map_err(|error| self.explain(error))?;
            if lock(&self.uses).is_compared {
                return Err(self
                    .turso_only("the statement compares or sorts a column that")
                    .into());
            }
            if !std::mem::replace(&mut has_begun, true) {
                results.begin(&names)?;
            }
            let Some(row) = row else { return results.end() };
            let values = (0..names.len()).map(|index| from_sqlite(row.get_ref_unwrap(index)));
            results.row(&Vec::from_iter(values))?;
        }
    }

    /// Refuses a statement that computes with a column whose type only Turso knows. Such a column may be named only as
    /// often as it is a result, and nothing may be done with that result.
    fn refuse_computing(&self, statement: &Statement<'_>) -> Result<(), CdcError> {
        let (uses, shared) = (lock(&self.uses), lock(&self.shared));
        if uses.named.is_empty() {
            return Ok(());
        }
        let views = shared.state.objects().iter().filter(|it| uses.views.contains(it.name()));
        let own = statement.expanded_sql().unwrap_or_default();
        let sql = Vec::from_iter(views.filter_map(|it| it.sql()).chain([&*own])).join("\n;");
        let words = aliases::words(&sql);
        for ((table, column), &count) in &uses.named {
            let results = statement.columns_with_metadata().filter(|result| {
                result.table_name() == Some(table) && result.origin_name() == Some(column)
            });
            if results.count() < count || aliases::is_used_as_result(&words, column) {
                return Err(self.turso_only(&format!("column {column:?} of table {table:?}")));
            }
        }
        Ok(())
    }

    fn turso_only(&self, subject: &str) -> CdcError {
        let cause = format!(
            "{subject} has a type that SQLite, which runs the query, cannot evaluate as Turso would"
        );
        let remedy = "only select it, or restore the database and ask Turso";
        CdcError::unsupported(&self.path, cause, remedy)
    }

    fn only_reads(&self) -> CdcError {
        let cause = "a query only reads, and cannot write, attach a file or run a pragma";
        let remedy = "give a SELECT statement; sqlite_schema has the schema";
        CdcError::unsupported(&self.path, cause, remedy)
    }

    fn explain(&self, error: rusqlite::Error) -> CdcError {
        if let Some(failure) = lock(&self.shared).failure.take() {
            return failure;
        }
        let (code, said) = match &error {
            rusqlite::Error::SqlInputError { error, msg, .. } => (Some(error.code), msg.clone()),
            other => (other.sqlite_error_code(), other.to_string()),
        };
        if matches!(code, Some(ErrorCode::AuthorizationForStatementDenied | ErrorCode::ReadOnly))
            || said.ends_with("may not be modified")
        {
            return self.only_reads();
        }
        let missing = said.strip_prefix("no such table: ").map(|it| it.trim_start_matches("main."));
        let is_missing =
            |it: &&(String, String)| missing.is_some_and(|name| it.0.eq_ignore_ascii_case(name));
        let (cause, remedy) = match self.unreadable.iter().find(is_missing) {
            Some((name, why)) => (
                format!("SQLite, which runs the query, cannot read {name:?}: {why}"),
                "restore the database and ask its engine",
            ),
            None if missing.is_some() => (said, "sqlite_schema lists those of that commit"),
            None => (
                format!("SQLite, which runs the query, says: {said}"),
                "check the statement; for what only Turso has, restore the database",
            ),
        };
        CdcError::unsupported(&self.path, cause, remedy)
    }
}

/// The source's schema is not trusted, so its SQL is run only if it creates a view.
fn create_view(sqlite: &Connection, sql: &str) -> Result<(), String> {
    use turso_parser::ast::Stmt::CreateView;
    match mvcc_log_cdc::parse_statement(sql)? {
        CreateView { .. } => sqlite.execute(sql, []).map(drop).map_err(|error| error.to_string()),
        _ => Err("it is not a plain view".into()),
    }
}

/// Numbers a repeated name as a subquery does, since a JSON object would keep only one of its values.
fn distinct_names<'n>(names: impl Iterator<Item = &'n str>) -> Vec<String> {
    let mut distinct: Vec<String> = Vec::new();
    for name in names {
        let numbered = (1..).map(|number| format!("{name}:{number}"));
        let free =
            std::iter::once(name.to_owned()).chain(numbered).find(|it| !distinct.contains(it));
        distinct.extend(free);
    }
    distinct
}

fn from_sqlite(value: ValueRef<'_>) -> Value<'_> {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(integer) => Value::Integer(integer),
        ValueRef::Real(real) => Value::Real(real),
        ValueRef::Text(bytes) => Value::Text(bytes),
        ValueRef::Blob(bytes) => Value::Blob(bytes),
    }
}

fn to_sqlite(value: Value<'_>) -> ValueRef<'_> {
    match value {
        Value::Null => ValueRef::Null,
        Value::Integer(integer) => ValueRef::Integer(integer),
        Value::Real(real) => ValueRef::Real(real),
        Value::Text(bytes) => ValueRef::Text(bytes),
        Value::Blob(bytes) => ValueRef::Blob(bytes),
    }
}
