//! Brings the tables from a transaction's schema before to its schema after, without copying any.
//!
//! The engine rewrites every row when it drops or retypes a column, so by now such a table is empty, and is made anew.
//! A table that still has rows can only have been renamed or extended. Its definition is replaced in `sqlite_schema`,
//! as SQLite's own ALTER TABLE does, but with the source's text and with no guess at what the statements were.

use mvcc_log_cdc::{Column, ObjectKind, SchemaChange, SchemaObject, Transaction, Value};
use rusqlite::{Connection, OptionalExtension};

use super::adapt::{self, Trial};
use super::objects::{Edit, create, drop_object, edit_schema, exists};
use super::own_tables::PREFIX;
use super::quoted;
use super::rows::to_sqlite;
use crate::error::Fault;
use crate::{Event, Remedy};

pub(super) fn change_tables(
    db: &Connection,
    transaction: &Transaction<'_>,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    let trial = Trial::new()?;
    let (mut in_place, mut created, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
    for change in transaction.schema_changes() {
        let after = change.after().filter(|new| transaction.keeps(new));
        match (change.before(), after) {
            (Some(old), _) if old.table().is_some() && !exists(db, old)? => {
                return Err(Fault::failed(format_args!(
                    "the source changes table {:?}, which the replica lacks",
                    old.name()
                ))
                .at(old.name(), None)
                .advise(Remedy::Resync));
            }
            (Some(old), Some(new)) if new.table().is_some() && has_rows(db, old.name())? => {
                in_place.push((old, new))
            }
            // An index is edited with its table, or else made anew.
            (Some(old), Some(_)) if old.kind() == ObjectKind::Index => {}
            (before, after) => {
                if let Some(old) = before {
                    sequences.extend(after.zip(sequence(db, old)?));
                    drop_object(db, old.kind(), old.name())?;
                }
                created.extend(after.filter(|new| new.table().is_some()));
            }
        }
    }
    let mut edits = Vec::new();
    for &(old, new) in &in_place {
        plan_edits(db, &trial, transaction, (old, new), &mut edits, events)?;
    }
    drop_indexes_altered_alone(db, transaction, &in_place)?;
    edit_schema(db, &edits)?;
    for (old, new) in in_place {
        check_defaults(db, old, new, events)?;
    }
    for object in created {
        create_table(db, &trial, object, events)?;
    }
    for (object, highest) in sequences {
        db.execute("INSERT INTO sqlite_sequence VALUES(?, ?)", (object.name(), highest))?;
    }
    Ok(())
}

pub(super) fn create_table(
    db: &Connection,
    trial: &Trial,
    object: &SchemaObject,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    let adapted = adapted_table(trial, object)?;
    create(db, object, &adapted.sql).map_err(|fault| {
        let name = object.name();
        fault.during(format_args!("cannot create table {name:?}")).at(name, None)
    })?;
    events.extend(adapted.events);
    Ok(())
}

pub(super) fn adapted_table(trial: &Trial, object: &SchemaObject) -> Result<adapt::Adapted, Fault> {
    match object.table() {
        Some(table) if !object.name().to_ascii_lowercase().starts_with(PREFIX) => {
            trial.table(object, table)
        }
        _ => Err(Fault::failed(format_args!(
            "the name of table {:?} is kept for the replica's own tables",
            object.name()
        ))
        .at(object.name(), None)
        .advise(Remedy::Exclude)),
    }
}

pub(super) fn has_rows(db: &Connection, table: &str) -> Result<bool, Fault> {
    Ok(db.prepare(&format!("SELECT 1 FROM {}", quoted(table)))?.exists([])?)
}

/// The replica's own AUTOINCREMENT counter, which outlives a table that is made anew.
fn sequence(db: &Connection, table: &SchemaObject) -> Result<Option<i64>, Fault> {
    if table.table().is_none() || !db.table_exists(None, "sqlite_sequence")? {
        return Ok(None);
    }
    Ok(db
        .query_row("SELECT seq FROM sqlite_sequence WHERE name = ?", [table.name()], |row| {
            row.get(0)
        })
        .optional()?)
}

fn plan_edits(
    db: &Connection,
    trial: &Trial,
    transaction: &Transaction<'_>,
    (old, new): (&SchemaObject, &SchemaObject),
    edits: &mut Vec<Edit>,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    let adapted = adapted_table(trial, new)?;
    let automatic = |db: &Connection, table: &str| -> rusqlite::Result<Vec<String>> {
        let layout = "SELECT (SELECT group_concat(iif(c.cid < 0, c.cid, (SELECT count(*) FROM pragma_table_xinfo(?1) t WHERE t.cid < c.cid AND NOT t.hidden)) || c.desc || lower(c.coll))
                              FROM pragma_index_xinfo(i.name) c)
                      FROM pragma_index_list(?1) i WHERE origin <> 'c' ORDER BY length(name), name";
        db.prepare(layout)?.query_map([table], |row| row.get(0))?.collect()
    };
    let width = |object: &SchemaObject| {
        object.table().map(|table| (table.rowid_alias(), table.columns().map_or(0, <[_]>::len)))
    };
    let fits = matches!((width(old), width(new)), (Some(before), Some(after)) if before.0 == after.0 && before.1 <= after.1);
    if !fits
        || trial.run(&[&adapted.sql], |db| automatic(db, new.name())).ok()
            != Some(automatic(db, old.name())?)
    {
        return Err(Fault::failed(format_args!(
            "table {:?} has rows that its new definition cannot hold",
            old.name()
        ))
        .at(old.name(), None)
        .advise(Remedy::Resync));
    }
    let mut attached = db.prepare(
        "SELECT rowid, type, name, sql FROM sqlite_schema WHERE tbl_name = ? COLLATE NOCASE",
    )?;
    let rows = attached
        .query_map([old.name()], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?)))?;
    for (rowid, kind, name, sql) in
        rows.collect::<rusqlite::Result<Vec<(i64, String, String, Option<String>)>>>()?
    {
        let edit = |name: String, sql| Edit { rowid, name, table_name: new.name().to_owned(), sql };
        match (kind.as_str(), sql) {
            ("table", _) => edits.push(edit(new.name().to_owned(), Some(adapted.sql.clone()))),
            ("index", None) => {
                let number = name.rsplit('_').next().unwrap_or_default();
                edits.push(edit(format!("sqlite_autoindex_{}_{number}", new.name()), None));
            }
            ("index", Some(held)) => {
                let source = transaction
                    .objects()
                    .find(|index| index.kind() == ObjectKind::Index && index.name() == name);
                // An index that the user added to the replica stays if it still fits.
                let sql = source.map_or(held, |index| adapt::index(index).sql);
                match trial.run(&[&adapted.sql, &sql], |_| Ok(())) {
                    Ok(()) => edits.push(edit(name, Some(sql))),
                    Err(_) => drop_object(db, ObjectKind::Index, &name)?,
                }
            }
            _ => drop_object(db, ObjectKind::Trigger, &name)?,
        }
    }
    events.extend(adapted.events);
    Ok(())
}

fn drop_indexes_altered_alone(
    db: &Connection,
    transaction: &Transaction<'_>,
    in_place: &[(&SchemaObject, &SchemaObject)],
) -> Result<(), Fault> {
    for change in transaction.schema_changes() {
        if let SchemaChange::Alter { old, new } = change
            && old.kind() == ObjectKind::Index
            && !(old.name() == new.name()
                && in_place
                    .iter()
                    .any(|(table, _)| table.name().eq_ignore_ascii_case(old.table_name())))
        {
            drop_object(db, ObjectKind::Index, old.name())?;
        }
    }
    Ok(())
}

/// The rows that are left have no value in an added column, and SQLite reads a few defaults otherwise than Turso.
fn check_defaults(
    db: &Connection,
    old: &SchemaObject,
    new: &SchemaObject,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    let [before, after] = [old, new]
        .map(|object| object.table().and_then(|table| table.columns()).unwrap_or_default());
    let table = quoted(new.name());
    for (slot, column) in after.iter().enumerate() {
        let (name, value) = (quoted(column.name()), to_sqlite(column.value_in_older_rows()));
        match before.get(slot) {
            Some(earlier) if earlier.value_in_older_rows() != column.value_in_older_rows() => {
                events.push(Event::DefaultChanged {
                    table: new.name().to_owned(),
                    column: column.name().to_owned(),
                });
            }
            Some(_) => {}
            None => {
                let is_read_alike =
                    db.query_row(&format!("SELECT {name} FROM {table} LIMIT 1"), [], |row| {
                        Ok(row.get_ref(0)? == value)
                    })?;
                if !is_read_alike || depends_on_sqlite_version(db, new, column)? {
                    db.execute(&format!("UPDATE OR FAIL {table} SET {name} = ?"), [value])?;
                }
            }
        }
    }
    Ok(())
}

/// Versions of SQLite disagree on the text that a default such as `0.00` or `false` gives.
fn depends_on_sqlite_version(
    db: &Connection,
    table: &SchemaObject,
    column: &Column,
) -> Result<bool, Fault> {
    let Value::Text(text) = column.value_in_older_rows() else { return Ok(false) };
    let find = "SELECT coalesce(dflt_value, '') FROM pragma_table_xinfo(?) WHERE name = ?";
    let written: String = db.query_row(find, [table.name(), column.name()], |row| row.get(0))?;
    Ok(!written.trim_start_matches('(').starts_with(['\'', '"']) && written.as_bytes() != text)
}
