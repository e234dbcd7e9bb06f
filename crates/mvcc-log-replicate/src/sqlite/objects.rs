//! Creates and drops objects so that `sqlite_schema` spells them as the source does, and keeps the catalog of which
//! objects are the source's.

use std::collections::{HashMap, HashSet};

use mvcc_log_cdc::{ObjectKind, SchemaObject, Transaction, quoted};
use rusqlite::{Connection, ErrorCode, OptionalExtension};

use super::adapt::{self, Adapted, left_out, objection};
use super::loose;
use super::own_tables::{PREFIX, is_reserved};
use super::sql::{has_rows, select};
use crate::Event;
use crate::error::Fault;

/// An object's kind and lower-case name.
pub(super) type ObjectKey = (ObjectKind, String);

pub(super) fn key_of(object: &SchemaObject) -> ObjectKey {
    (object.kind(), object.name().to_ascii_lowercase())
}

/// A row of the replica's `sqlite_schema`.
pub(super) struct Present {
    pub(super) name: String,
    pub(super) table: String,
    pub(super) sql: String,
}

/// The replica's objects, apart from SQLite's and our own.
pub(super) fn present(db: &Connection) -> Result<HashMap<ObjectKey, Present>, Fault> {
    let mut objects = HashMap::new();
    let list = "SELECT type, name, tbl_name, sql FROM sqlite_schema WHERE sql IS NOT NULL";
    for (kind, name, table, sql) in select::<(String, String, _, _)>(db, list, [])? {
        if let Some(kind) = ObjectKind::parse(&kind)
            .filter(|_| !name.starts_with(PREFIX) && !name.starts_with("sqlite_"))
        {
            objects.insert((kind, name.to_ascii_lowercase()), Present { name, table, sql });
        }
    }
    Ok(objects)
}

/// A row of `_mvcc_log_catalog`.
pub(super) struct Recorded {
    /// The object's SQL in the source.
    pub(super) sql: Option<String>,
    pub(super) left_out: bool,
}

/// The source's objects as of the replica's position.
pub(super) fn catalog(db: &Connection) -> Result<HashMap<ObjectKey, Recorded>, Fault> {
    let mut objects = HashMap::new();
    let list = "SELECT type, name, sql, left_out FROM _mvcc_log_catalog";
    for (kind, name, sql, left_out) in select::<(String, String, _, _)>(db, list, [])? {
        if let Some(kind) = ObjectKind::parse(&kind) {
            objects.insert((kind, name.to_ascii_lowercase()), Recorded { sql, left_out });
        }
    }
    Ok(objects)
}

pub(super) fn exists(db: &Connection, object: &SchemaObject) -> Result<bool, Fault> {
    let mut select = db
        .prepare_cached("SELECT 1 FROM sqlite_schema WHERE type = ? AND name = ? COLLATE NOCASE")?;
    Ok(select.exists([object.kind().as_str(), object.name()])?)
}

/// The SQL of the table or view with this name.
pub(super) fn sql_of(db: &Connection, name: &str) -> Result<Option<String>, Fault> {
    let find =
        "SELECT sql FROM sqlite_schema WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE";
    Ok(db.prepare_cached(find)?.query_row([name], |row| row.get(0)).optional()?)
}

pub(super) fn is_held_loose(db: &Connection, table: &str) -> Result<bool, Fault> {
    Ok(sql_of(db, table)?.is_some_and(|sql| loose::is_loose(&sql)))
}

/// Gives a table or view other SQL, which has to describe the same stored data.
pub(super) fn set_sql(db: &Connection, name: &str, sql: &str) -> Result<(), Fault> {
    let find = "SELECT rowid, name, tbl_name FROM sqlite_schema WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE";
    let (rowid, name, table_name) = db.query_row(find, [name], |row| row.try_into())?;
    edit_schema(db, &[Edit { rowid, name, table_name, sql: Some(sql.to_owned()) }])
}

/// Whether the table has no key, and no index that is sure to stay.
fn is_unguarded(db: &Connection, table: &str) -> Result<bool, Fault> {
    let select = "SELECT EXISTS(SELECT 1 FROM pragma_table_info(?1))
                  AND NOT EXISTS(SELECT 1 FROM pragma_table_info(?1) WHERE pk)
                  AND NOT EXISTS(SELECT 1 FROM pragma_index_list(?1) WHERE origin <> 'c' OR name GLOB '_mvcc_log_*')";
    Ok(db.prepare_cached(select)?.query_row([table], |row| row.get(0))?)
}

/// The source's tables whose rowids a VACUUM would change.
pub(super) fn unguarded_tables(db: &Connection) -> Result<Vec<String>, Fault> {
    let mut unguarded = Vec::new();
    let list = "SELECT name FROM _mvcc_log_catalog WHERE type = 'table' AND NOT left_out";
    for (table,) in select::<(String,)>(db, list, [])? {
        unguarded.extend(is_unguarded(db, &table)?.then_some(table));
    }
    Ok(unguarded)
}

/// VACUUM numbers a table's rows anew unless it has an INTEGER PRIMARY KEY or some index. An empty one will do.
pub(super) fn guard_rowids(db: &Connection, table: &str) -> Result<(), Fault> {
    if is_unguarded(db, table)? {
        let (index, table) = (quoted(&format!("{PREFIX}rowids_of_{table}")), quoted(table));
        db.execute_batch(&format!(
            "DROP INDEX IF EXISTS {index}; CREATE INDEX {index} ON {table}(0) WHERE 0"
        ))?;
    }
    Ok(())
}

pub(super) fn drop_object(db: &Connection, kind: ObjectKind, name: &str) -> Result<(), Fault> {
    if !is_reserved(name) {
        db.execute(&format!("DROP {kind} IF EXISTS {}", quoted(name)), [])?;
    }
    Ok(())
}

/// New columns for one row of `sqlite_schema`.
pub(super) struct Edit {
    pub(super) rowid: i64,
    pub(super) name: String,
    pub(super) table_name: String,
    pub(super) sql: Option<String>,
}

/// Makes all the edits at once, so that names can swap. Every connection then reads the schema again.
pub(super) fn edit_schema(db: &Connection, edits: &[Edit]) -> Result<(), Fault> {
    if edits.is_empty() {
        return Ok(());
    }
    let mut counters = Vec::new();
    if db.table_exists(None, "sqlite_sequence")? {
        let find = "SELECT q.rowid FROM sqlite_sequence q JOIN sqlite_schema s ON s.name = q.name AND s.type = 'table' WHERE s.rowid = ?";
        for edit in edits {
            let found = select::<(i64,)>(db, find, [edit.rowid])?;
            counters.extend(found.into_iter().map(|(counter,)| (&edit.name, counter)));
        }
    }
    for counter in counters {
        db.execute("UPDATE sqlite_sequence SET name = ? WHERE rowid = ?", counter)?;
    }
    let version: i32 = db.pragma_query_value(None, "schema_version", |row| row.get(0))?;
    db.execute_batch("PRAGMA writable_schema = ON")?;
    let mut update =
        db.prepare("UPDATE sqlite_schema SET name = ?, tbl_name = ?, sql = ? WHERE rowid = ?")?;
    for edit in edits {
        update.execute((&edit.name, &edit.table_name, &edit.sql, edit.rowid))?;
    }
    db.execute_batch(&format!(
        "PRAGMA schema_version = {}; PRAGMA writable_schema = RESET",
        version.wrapping_add(1)
    ))?;
    // Fail now, inside the transaction, if SQLite cannot read the result.
    db.prepare("SELECT 1 FROM _mvcc_log_state")?;
    Ok(())
}

/// Creates an object. SQLite rewrites the first words of the statement, so the source's text is put back.
pub(super) fn create(
    db: &Connection,
    kind: ObjectKind,
    name: &str,
    sql: &str,
) -> Result<(), Fault> {
    db.execute(sql, [])?;
    // `sqlite_schema` has no index, and the new row is near its end, so the search starts there.
    let find = "SELECT rowid, tbl_name, sql = ? FROM sqlite_schema WHERE type = ? AND name = ? ORDER BY rowid DESC";
    let (rowid, table_name, is_same) =
        db.query_row(find, [sql, kind.as_str(), name], |row| row.try_into())?;
    if is_same {
        return Ok(());
    }
    edit_schema(db, &[Edit { rowid, name: name.to_owned(), table_name, sql: Some(sql.to_owned()) }])
}

/// Creates indexes before their rows come. Building one afterwards is faster, but its sort would put an encrypted
/// source's data in a temporary file, or else all in memory.
pub(super) fn create_indexes_of_empty_tables(
    db: &Connection,
    transaction: &Transaction<'_>,
) -> Result<(), Fault> {
    for index in transaction.objects().filter(|object| object.kind() == ObjectKind::Index) {
        if !exists(db, index)? && !has_rows(db, index.table_name())? {
            // Whatever SQLite objects to is met again, and reported, by `complete`.
            let _objection = try_create(db, index)?;
        }
    }
    Ok(())
}

/// Creates the indexes, views and triggers that the replica lacks, and records the catalog.
///
/// `was_complete` promises that it lacked nothing before the transaction, and that only tables have been made since.
pub(super) fn complete(
    db: &Connection,
    transaction: &Transaction<'_>,
    was_complete: bool,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    let changes = transaction.schema_changes();
    let arrived =
        || changes.iter().filter_map(|change| change.after()).filter(|new| transaction.keeps(new));
    // Creating an object disturbs no other, so its cost need not grow with the schema. Dropping or altering one may
    // take others with it, or make room for one that was left out.
    let (mut objects, present, recorded): (Vec<_>, HashSet<_>, _) =
        if was_complete && changes.iter().all(|change| change.before().is_none()) {
            let tables = arrived().filter(|object| object.table().is_some());
            (arrived().collect(), tables.map(key_of).collect(), HashMap::new())
        } else {
            (transaction.objects().collect(), present(db)?.into_keys().collect(), catalog(db)?)
        };
    objects.sort_by_key(|object| object.kind());
    let mut omitted = HashSet::new();
    for &object in &objects {
        let key = key_of(object);
        let known = recorded.get(&key).filter(|known| known.sql.as_deref() == object.sql());
        let outcome = match present.contains(&key) {
            // The user has made an object of their own in its place.
            true if known.is_some_and(|known| known.left_out) => Err(String::new()),
            true if known.is_none() && object.kind() == ObjectKind::Index => {
                Ok(adapt::non_table(object).events)
            }
            true => continue,
            false => try_create(db, object)?,
        };
        let news = outcome.unwrap_or_else(|cause| {
            omitted.insert(key);
            vec![left_out(object, None, cause)]
        });
        events.extend(news.into_iter().filter(|_| known.is_none()));
    }
    let is_recorded = |object: &SchemaObject| {
        let key = key_of(object);
        recorded.get(&key).is_some_and(|known| {
            known.sql.as_deref() == object.sql() && known.left_out == omitted.contains(&key)
        })
    };
    let (unchanged, changed): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|object| is_recorded(object));
    let unchanged: HashSet<ObjectKey> = unchanged.into_iter().map(key_of).collect();
    for (kind, name) in recorded.keys().filter(|key| !unchanged.contains(key)) {
        let delete = "DELETE FROM _mvcc_log_catalog WHERE type = ? AND name = ? COLLATE NOCASE";
        db.prepare_cached(delete)?.execute([kind.as_str(), name])?;
    }
    for object in changed {
        let is_left_out = omitted.contains(&key_of(object));
        let row = (object.kind().as_str(), object.name(), object.sql(), is_left_out);
        db.prepare_cached("INSERT INTO _mvcc_log_catalog VALUES(?, ?, ?, ?)")?.execute(row)?;
    }
    arrived()
        .filter(|object| object.table().is_some())
        .try_for_each(|table| guard_rowids(db, table.name()))
}

/// The inner error is why the object has to be left out.
fn try_create(db: &Connection, object: &SchemaObject) -> Result<Result<Vec<Event>, String>, Fault> {
    let Adapted { sql, events } = adapt::non_table(object);
    if is_reserved(object.name()) {
        return Ok(Err("its name is kept for the replica's own tables".into()));
    }
    // The text comes from a file, and must do nothing but create this object.
    if !adapt::creates(&sql, object) {
        return Ok(Err("SQLite has no such kind of object".into()));
    }
    if object.kind() == ObjectKind::Index
        && loose::can_refuse(&sql)
        && is_held_loose(db, object.table_name())?
    {
        return Ok(Err(loose::CAUSE.into()));
    }
    if let Err(cause) = super::oldest::check(&sql) {
        return Ok(Err(cause));
    }
    if let Err(fault) = create(db, object.kind(), object.name(), &sql) {
        if let Some(error) = fault.sqlite_error().filter(|error| is_about_the_sql(error)) {
            return Ok(Err(objection(error)));
        }
        let what = format!("cannot create {} {:?}", object.kind(), object.name());
        return Err(fault.during(what).at(object.table_name(), None));
    }
    // SQLite looks at a view's functions only when it is used. Its tables may be missing in the source too.
    if object.kind() == ObjectKind::View
        && let Err(cause) = try_view(db, object.name())
        && cause.starts_with("no such function")
    {
        drop_object(db, ObjectKind::View, object.name())?;
        return Ok(Err(cause));
    }
    Ok(Ok(events))
}

/// The error is why SQLite cannot use the view.
pub(super) fn try_view(db: &Connection, name: &str) -> Result<(), String> {
    let prepared = db.prepare(&format!("SELECT * FROM {}", quoted(name)));
    prepared.map(drop).map_err(|error| objection(&error))
}

pub(super) fn is_about_the_sql(error: &rusqlite::Error) -> bool {
    match error {
        rusqlite::Error::SqlInputError { .. } | rusqlite::Error::MultipleStatement => true,
        other => other.sqlite_error_code() == Some(ErrorCode::Unknown),
    }
}
