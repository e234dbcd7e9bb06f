//! Follows the source's DDL. Tables are altered in place, so that grants and the user's own indexes stay.
//!
//! The rows that a transaction changes are deleted by now, and the engine changes every row when it drops or retypes a
//! column. So a table that still has rows can only have been renamed or extended, and its columns go by position.

use mvcc_log_cdc::{ObjectKind, Rowid, SchemaObject, Table, Transaction};

use super::OnBadValue;
use super::layout::{Field, Layout, PREFIX, Type, quoted};
use super::link::Link;
use super::own_tables::{PARKED, TABLES, storable};
use super::rows::bad_value;
use super::value::literal;
use crate::error::Fault;
use crate::{Event, Remedy};

/// A column as the server has it.
pub(super) struct HeldColumn {
    name: String,
    type_name: String,
    is_key: bool,
}

impl HeldColumn {
    pub(super) fn is(&self, field: &Field) -> bool {
        self.name == field.name && self.type_name == field.kind.name()
    }
}

/// Returns how many values were parked.
pub(super) fn change_tables(
    link: &mut Link,
    transaction: &Transaction<'_>,
    events: &mut Vec<Event>,
) -> Result<u64, Fault> {
    let (mut altered, mut created, mut parked) = (Vec::new(), Vec::new(), 0);
    for change in transaction.schema_changes() {
        match (
            change.before().and_then(SchemaObject::table),
            change.after().filter(|new| transaction.keeps(new)),
        ) {
            (Some(old), Some(new)) => altered.extend(new.table().map(|table| (old, table, new))),
            (Some(old), None) => drop_table(link, &Layout::of(old)?.name)?,
            (None, new) => created.extend(new),
        }
    }
    let mut names = Vec::new();
    for (old, new, _) in &altered {
        names.push((Layout::of(old)?.name, Layout::of(new)?.name));
    }
    rename_together(&names, |from, to| rename_table(link, from, to))?;
    for (old, new, object) in altered {
        parked += alter_table(link, old, new, object, events)
            .map_err(|fault| fault.in_table(new.name()))?;
    }
    for object in created {
        create(link, object, events)?;
    }
    Ok(parked)
}

/// Indexes and triggers are left out without a word, as they hold no data that a reader could miss.
pub(super) fn create(
    link: &mut Link,
    object: &SchemaObject,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    match (object.table(), object.kind()) {
        (Some(table), _) => create_table(link, &Layout::of(table)?, object)
            .map_err(|fault| fault.in_table(table.name())),
        (None, kind @ (ObjectKind::Table | ObjectKind::View)) => {
            let cause = "PostgreSQL gets only tables with rows of their own".into();
            events.push(Event::LeftOut { kind, name: object.name().into(), part: None, cause });
            Ok(())
        }
        _ => Ok(()),
    }
}

fn create_table(link: &mut Link, layout: &Layout, object: &SchemaObject) -> Result<(), Fault> {
    let id = record(link, layout, object)?;
    // The usual name of the key's index could be that of another source table.
    link.run(&format!(
        "CREATE TABLE {} ({}, CONSTRAINT {PREFIX}key_{id} PRIMARY KEY ({}))",
        link.qualified(&layout.name),
        layout.list(Field::definition),
        quoted(layout.key_name())
    ))
}

fn record(link: &mut Link, layout: &Layout, object: &SchemaObject) -> Result<i64, Fault> {
    let put = format!(
        "INSERT INTO {} (name, source_name, sql) VALUES ($1, $2, $3)
         ON CONFLICT (name) DO UPDATE SET source_name = $2, sql = $3 RETURNING id",
        link.qualified(TABLES)
    );
    let (name, sql) = (storable(object.name()), storable(object.sql().unwrap_or_default()));
    Ok(link.query_one(&put, &[&layout.name, &name, &sql])?.try_get(0)?)
}

/// A table that the replica did not make is never dropped.
pub(super) fn drop_table(link: &mut Link, name: &str) -> Result<(), Fault> {
    link.execute(
        &format!("DELETE FROM {} WHERE table_name = $1", link.qualified(PARKED)),
        &[&name],
    )?;
    if link.execute(&format!("DELETE FROM {} WHERE name = $1", link.qualified(TABLES)), &[&name])?
        > 0
    {
        link.run(&format!("DROP TABLE IF EXISTS {}", link.qualified(name)))?;
    }
    Ok(())
}

/// Names may swap, so each goes by way of one that nothing has.
fn rename_together(
    names: &[(String, String)],
    mut rename: impl FnMut(&str, &str) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let changed = || names.iter().filter(|(from, to)| from != to).enumerate();
    let between = |number: usize| format!("{PREFIX}moving_{number}");
    changed().try_for_each(|(number, (from, _))| rename(from, &between(number)))?;
    changed().try_for_each(|(number, (_, to))| rename(&between(number), to))
}

fn rename_table(link: &mut Link, from: &str, to: &str) -> Result<(), Fault> {
    if link.execute(
        &format!("UPDATE {} SET name = $2 WHERE name = $1", link.qualified(TABLES)),
        &[&from, &to],
    )? == 0
    {
        return Err(Fault::failed(format_args!(
            "the source renames table {from:?}, which the replica lacks"
        ))
        .at(from, None)
        .advise(Remedy::Resync));
    }
    link.run(&format!("ALTER TABLE {} RENAME TO {}", link.qualified(from), quoted(to)))?;
    let parked =
        format!("UPDATE {} SET table_name = $2 WHERE table_name = $1", link.qualified(PARKED));
    link.execute(&parked, &[&from, &to]).map(drop)
}

fn alter_table(
    link: &mut Link,
    old: &Table,
    new: &Table,
    object: &SchemaObject,
    events: &mut Vec<Event>,
) -> Result<u64, Fault> {
    let (before, after) = (Layout::of(old)?, Layout::of(new)?);
    let pairs = || before.fields.iter().zip(&after.fields);
    let extends = (before.key, before.first_stored) == (after.key, after.first_stored)
        && before.fields.len() <= after.fields.len()
        && pairs().all(|(old, new)| old.kind == new.kind);
    let Some(first_rowid) = first_rowid(link, &after.name, before.key_name())? else {
        // With no row to carry over, names tell best which columns the user's indexes were meant for.
        let has_moved = |(old, new): (&Field, &Field)| old != new && after.fields.contains(old);
        if extends && !pairs().any(has_moved) {
            rename_columns(link, &before, &after)?;
        }
        return reshape(link, &after, object).map(|()| 0);
    };
    if !extends {
        return Err(
            Fault::failed("it has rows that its new definition cannot hold").advise(Remedy::Resync)
        );
    }
    record(link, &after, object)?;
    rename_columns(link, &before, &after)?;
    let (table, mut parked) = (link.qualified(&after.name), 0);
    for (slot, (column, field)) in
        new.columns().unwrap_or_default().iter().zip(after.stored()).enumerate()
    {
        let value = column.value_in_older_rows();
        if let Some(earlier) = old.columns().and_then(|columns| columns.get(slot)) {
            if earlier.value_in_older_rows() != value {
                events.push(Event::DefaultChanged {
                    table: new.name().into(),
                    column: column.name().into(),
                });
            }
            continue;
        }
        let default = literal(value, field.kind);
        if default.is_none() {
            if link.address.on_bad_value == OnBadValue::Stop {
                return Err(bad_value(new, slot, first_rowid, value, field.kind));
            }
            let (key, whole) =
                (quoted(after.key_name()), literal(value, Type::Jsonb).unwrap_or_default());
            let park = format!(
                "INSERT INTO {} SELECT $1, {key}, $2, {whole} FROM {table}",
                link.qualified(PARKED)
            );
            parked += link.execute(&park, &[&after.name, &field.name])?;
        }
        // A constant default fills the older rows without rewriting them.
        link.run(&format!(
            "ALTER TABLE {table} ADD {} DEFAULT {}; ALTER TABLE {table} ALTER {} DROP DEFAULT",
            field.definition(),
            default.as_deref().unwrap_or("NULL"),
            quoted(&field.name)
        ))?;
    }
    Ok(parked)
}

fn rename_columns(link: &mut Link, before: &Layout, after: &Layout) -> Result<(), Fault> {
    let names: Vec<_> = before
        .fields
        .iter()
        .zip(&after.fields)
        .map(|(old, new)| (old.name.clone(), new.name.clone()))
        .collect();
    let parked = format!(
        "UPDATE {} SET column_name = $3 WHERE table_name = $1 AND column_name = $2",
        link.qualified(PARKED)
    );
    rename_together(&names, |from, to| {
        link.run(&format!(
            "ALTER TABLE {} RENAME {} TO {}",
            link.qualified(&after.name),
            quoted(from),
            quoted(to)
        ))?;
        link.execute(&parked, &[&after.name, &from, &to]).map(drop)
    })
}

pub(super) fn first_rowid(link: &mut Link, table: &str, key: &str) -> Result<Option<Rowid>, Fault> {
    let lowest = link
        .query_one(&format!("SELECT min({}) FROM {}", quoted(key), link.qualified(table)), &[])?;
    Ok(lowest.try_get::<_, Option<i64>>(0)?.map(Rowid))
}

/// A table's columns in order, without generated ones, which only the user adds. Empty if there is no such table.
pub(super) fn held_columns(link: &mut Link, table: &str) -> Result<Vec<HeldColumn>, Fault> {
    let describe = "SELECT attname::text, format_type(atttypid, atttypmod),
                           EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p' AND conkey = ARRAY[attnum])
                    FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                    ORDER BY attnum";
    let rows = link.query(describe, &[&link.qualified(table)])?;
    rows.iter()
        .map(|row| {
            Ok(HeldColumn {
                name: row.try_get(0)?,
                type_name: row.try_get(1)?,
                is_key: row.try_get(2)?,
            })
        })
        .collect()
}

/// Gives a table this layout, keeping the columns that have the right name, type and order. The rows that stay are
/// not right until they are reconciled.
pub(super) fn reshape(
    link: &mut Link,
    layout: &Layout,
    object: &SchemaObject,
) -> Result<(), Fault> {
    let held = held_columns(link, &layout.name)?;
    let mut rest = held.iter();
    let kept: Vec<_> =
        layout.fields.iter().map_while(|field| rest.find(|column| column.is(field))).collect();
    if !kept.get(layout.key).is_some_and(|column| column.is_key) {
        drop_table(link, &layout.name)?;
        return create_table(link, layout, object);
    }
    record(link, layout, object)?;
    let dropped = held.iter().filter(|column| !kept.iter().any(|kept| kept.name == column.name));
    let steps: Vec<_> = dropped
        .map(|column| format!("DROP {}", quoted(&column.name)))
        .chain(
            layout.fields[kept.len()..].iter().map(|field| format!("ADD {}", field.definition())),
        )
        .collect();
    if steps.is_empty() {
        return Ok(());
    }
    link.run(&format!("ALTER TABLE {} {}", link.qualified(&layout.name), steps.join(", ")))
}
