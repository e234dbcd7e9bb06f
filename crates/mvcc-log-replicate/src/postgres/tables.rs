//! Describes, creates and drops one table of the replica, and keeps its record.

use mvcc_log_cdc::SchemaObject;

use super::layout::{Field, Layout, PREFIX};
use super::link::Link;
use super::own_tables::{self, TABLES, storable};
use crate::error::Fault;

/// A column as the server has it.
pub(super) struct HeldColumn {
    pub(super) name: String,
    pub(super) type_name: String,
    pub(super) is_key: bool,
}

impl HeldColumn {
    pub(super) fn is(&self, field: &Field) -> bool {
        self.name == field.name && self.type_name == field.kind.name()
    }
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

pub(super) fn create_table(
    link: &mut Link,
    layout: &Layout,
    object: &SchemaObject,
) -> Result<(), Fault> {
    let key = layout.key_constraint(record(link, layout, object)?);
    let (table, columns) = (link.qualified(&layout.name), layout.list(Field::definition));
    link.run(&format!("CREATE TABLE {table} ({columns}, {key})"))
}

/// Records the source's definition of a table, and returns the table's number.
pub(super) fn record(
    link: &mut Link,
    layout: &Layout,
    object: &SchemaObject,
) -> Result<i64, Fault> {
    let put = format!(
        "INSERT INTO {} (name, source_name, sql) VALUES ($1, $2, $3)
         ON CONFLICT (name) DO UPDATE SET source_name = $2, sql = $3 RETURNING id",
        link.qualified(TABLES)
    );
    let (name, sql) = (storable(object.name()), storable(object.sql().unwrap_or_default()));
    Ok(link.query_one(&put, &[&layout.name, &name, &sql])?.try_get(0)?)
}

/// Drops a table and its record, unless the replica did not make it.
pub(super) fn drop_table(link: &mut Link, name: &str) -> Result<(), Fault> {
    own_tables::forget_parked(link, name)?;
    let forget = format!("DELETE FROM {} WHERE name = $1", link.qualified(TABLES));
    if link.execute(&forget, &[&name])? > 0 {
        link.run(&format!("DROP TABLE IF EXISTS {}", link.qualified(name)))?;
    }
    Ok(())
}

/// Names may swap, so each is first renamed to a temporary one.
pub(super) fn rename_together(
    names: &[(String, String)],
    mut rename: impl FnMut(&str, &str) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let changed = || names.iter().filter(|(from, to)| from != to).enumerate();
    let between = |number: usize| format!("{PREFIX}moving_{number}");
    changed().try_for_each(|(number, (from, _))| rename(from, &between(number)))?;
    changed().try_for_each(|(number, (_, to))| rename(&between(number), to))
}
