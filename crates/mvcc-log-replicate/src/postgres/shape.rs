//! Gives a table that is there already the columns and key of a layout, in place, so that the user's additions stay.

use mvcc_log_cdc::{Column, CustomType, SchemaObject, quoted};

use super::additions::{self, Part, kept_tables, set_aside};
use super::layout::{Field, Layout, PREFIX};
use super::link::Link;
use super::own_tables;
use super::tables::{self, HeldColumn, held_columns};
use crate::Remedy;
use crate::error::Fault;

/// Refuses a layout in which a column of a user-defined type differs from the replica's. That happens when the source
/// lacks the type's definition.
pub(super) fn require_held_types(link: &mut Link, layout: &Layout) -> Result<(), Fault> {
    let is_user_defined = |column: &Column| column.custom_type() == Some(CustomType::UserDefined);
    let columns = layout.source.columns().unwrap_or_default();
    if !columns.iter().any(is_user_defined) {
        return Ok(());
    }
    let held = held_columns(link, &layout.name)?;
    for (column, field) in columns.iter().zip(layout.stored()) {
        if is_user_defined(column)
            && held.iter().any(|one| one.name == field.name && !one.is(field))
        {
            let (name, declared) = (column.name(), column.declared_type());
            let cause = format!(
                "the type of column {name:?} depends on the definition of {declared:?}, which only the database file is sure to have"
            );
            return Err(Fault::refused(cause).advise(Remedy::GiveDatabase));
        }
    }
    Ok(())
}

/// How a table's rows relate to the source's after it is reshaped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rows {
    /// They are the same rows, with the same rowids.
    Altered,
    /// They will be merged with those of a snapshot or of a rebuilt table.
    Replaced,
}

/// Columns go by name, and `ours` are those that came from the source. The rows are not right until they are written.
pub(super) fn reshape(
    link: &mut Link,
    layout: &Layout,
    object: &SchemaObject,
    ours: &[String],
    rows: Rows,
) -> Result<(), Fault> {
    let (table, held) = (link.qualified(&layout.name), held_columns(link, &layout.name)?);
    if held.is_empty() {
        return tables::create_table(link, layout, object);
    }
    let (held, theirs): (Vec<_>, Vec<_>) = held.iter().partition(|one| ours.contains(&one.name));
    let mut rest = held.iter();
    let in_order =
        layout.fields.iter().take_while(|field| rest.any(|one| one.name == field.name)).count();
    let is_held = |field: &Field| held.iter().any(|column| column.name == field.name);
    // A column can only be added at the end. Columns are reordered only if the user has added nothing to the table.
    let reorders = layout.fields[in_order..].iter().any(is_held)
        && theirs.is_empty()
        && additions::lost_with(link, &layout.name, Part::Whole)?.is_empty();
    let staying = if reorders { &layout.fields[..in_order] } else { &layout.fields[..] };
    let (stay, go): (Vec<&HeldColumn>, Vec<_>) =
        held.iter().partition(|column| staying.iter().any(|field| field.name == column.name));

    let id = tables::record(link, layout, object)?;
    let new_key = stay.iter().find(|column| column.is(&layout.fields[layout.key]));
    let keeps_key = new_key.is_some_and(|column| column.is_key);
    if !keeps_key {
        let old_key = held.iter().find(|column| column.is_key).map(|column| quoted(&column.name));
        drop_key(link, &layout.name)?;
        link.run(&format!("ALTER TABLE {table} ADD {PREFIX}rowid bigint"))?;
        if let Some(key) = old_key {
            link.change_rows(&format!(
                "ALTER TABLE {table} ALTER {key} DROP NOT NULL; UPDATE {table} SET {PREFIX}rowid = {key}"
            ))?;
        }
    }
    for column in go {
        drop_column(link, &layout.name, &column.name)?;
    }
    for field in &layout.fields {
        match stay.iter().find(|column| column.name == field.name) {
            Some(column) if column.is(field) => {}
            Some(_) => retype(link, &layout.name, field)?,
            None => link.run(&format!("ALTER TABLE {table} ADD {}", field.definition()))?,
        }
    }
    if keeps_key {
        return Ok(());
    }
    let key = quoted(layout.key_name());
    if new_key.is_none() || rows == Rows::Altered {
        link.change_rows(&format!("UPDATE {table} SET {key} = {PREFIX}rowid"))?;
    }
    link.change_rows(&format!(
        "DELETE FROM {table} WHERE {key} IS NULL;
         DELETE FROM {table} this USING {table} that WHERE this.{key} = that.{key} AND this.ctid > that.ctid;
         ALTER TABLE {table} DROP {PREFIX}rowid, ADD {}",
        layout.key_constraint(id)
    ))
}

fn drop_key(link: &mut Link, table: &str) -> Result<(), Fault> {
    let lost = additions::lost_with(link, table, Part::Key)?;
    set_aside::record(link, &lost)?;
    let find = "SELECT conname::text FROM pg_constraint WHERE conrelid = to_regclass($1) AND contype = 'p'";
    let table = link.qualified(table);
    for row in link.query(find, &[&table])? {
        let key = quoted(row.try_get(0)?);
        link.run(&format!("ALTER TABLE {table} DROP CONSTRAINT {key} CASCADE"))?;
    }
    Ok(())
}

fn drop_column(link: &mut Link, table: &str, column: &str) -> Result<(), Fault> {
    let lost = additions::lost_with(link, table, Part::Column(column))?;
    set_aside::record(link, &lost)?;
    link.run(&format!("ALTER TABLE {} DROP {} CASCADE", link.qualified(table), quoted(column)))
}

/// Changes a column's type, and leaves NULL in it. PostgreSQL refuses that for a column that a view uses, so such a
/// column is dropped and added again.
pub(super) fn retype(link: &mut Link, table: &str, field: &Field) -> Result<(), Fault> {
    let alter = format!("ALTER TABLE {}", link.qualified(table));
    let in_place =
        format!("{alter} ALTER {} TYPE {} USING NULL", quoted(&field.name), field.kind.name());
    if link.attempt(|link| link.run(&in_place))?.is_ok() {
        return Ok(());
    }
    drop_column(link, table, &field.name)?;
    link.run(&format!("{alter} ADD {}", field.definition()))
}

/// Reshapes a table for the rows in `stage`, which are to replace its own.
pub(super) fn prepare_merge(
    link: &mut Link,
    layout: &Layout,
    object: &SchemaObject,
    stage: &str,
) -> Result<(), Fault> {
    let ours = own_tables::column_names(link, &layout.name)?;
    let before = held_columns(link, &layout.name)?;
    reshape(link, layout, object, &ours, Rows::Replaced)?;
    let has_own_columns = before.iter().any(|column| !ours.contains(&column.name));
    kept_tables::save_values(link, layout, stage)?;
    let referrers = "SELECT FROM pg_constraint WHERE confrelid = to_regclass($1)";
    let table = link.qualified(&layout.name);
    if layout.first_stored > 0 && (has_own_columns || link.exists(referrers, &[&table])?) {
        renumber(link, layout, object, &before, stage)?;
    }
    Ok(())
}

/// Gives the replica's rows the rowids that they have in `stage`, so that the user's values and references stay with
/// them when the source has copied the table. Rows are matched by the source's key, or else by all their values.
fn renumber(
    link: &mut Link,
    layout: &Layout,
    object: &SchemaObject,
    before: &[HeldColumn],
    stage: &str,
) -> Result<(), Fault> {
    let has_values = |field: &&Field| before.iter().any(|column| column.is(field));
    let key = layout.source_key();
    let has_key = !key.is_empty() && key.iter().all(has_values);
    let identity = if has_key { key } else { layout.stored().iter().filter(has_values).collect() };
    let identity: Vec<_> = identity.iter().map(|field| quoted(&field.name)).collect();
    let (table, rowid) = (link.qualified(&layout.name), quoted(layout.key_name()));
    let [held, staged] = [&table[..], stage].map(|rows| {
        format!(
            "SELECT {rowid} id, ROW({0})::text said, row_number() OVER (PARTITION BY ROW({0})::text ORDER BY {rowid}) twin
             FROM {rows}",
            identity.join(", ")
        )
    });
    let moves = format!("pg_temp.{PREFIX}moves");
    // A row that goes gives way to the one that has its rowid now. It is deleted later, with the rows that refer to it.
    let wanted = if has_key { format!("{rowid} FROM {stage}") } else { format!("id FROM {moves}") };
    link.run(&format!(
        "CREATE TABLE {moves} AS
         SELECT held.id former, staged.id FROM ({held}) held JOIN ({staged}) staged USING (said, twin);
         ANALYZE {moves};
         INSERT INTO {moves} SELECT going.id, free.id FROM (
             SELECT {rowid} id, row_number() OVER () place FROM {table} held
             WHERE {rowid} IN (SELECT {wanted}) AND NOT EXISTS (SELECT FROM {moves} m WHERE m.former = held.{rowid})
         ) going JOIN (
             SELECT id, row_number() OVER () place FROM (
                 SELECT generate_series(1, 2 * (SELECT count(*) FROM {table}) + (SELECT count(*) FROM {stage})) id
                 EXCEPT SELECT {rowid} FROM {table} EXCEPT SELECT {rowid} FROM {stage}) unused
         ) free USING (place)"
    ))?;
    if link.exists(&format!("SELECT FROM {moves} WHERE former <> id LIMIT 1"), &[])? {
        drop_key(link, &layout.name)?;
        let constraint = layout.key_constraint(tables::record(link, layout, object)?);
        link.change_rows(&format!(
"UPDATE {table} held SET {rowid} = m.id FROM {moves} m WHERE m.former = held.{rowid} AND m.former <> m.id;
             ALTER TABLE {table} ADD {constraint}"
        ))?;
    }
    link.run(&format!("DROP TABLE {moves}"))
}
