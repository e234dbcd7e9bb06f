//! Brings the replica to a snapshot. Rows of a table that has some are staged, and only what differs is written.

use std::collections::HashSet;

use mvcc_log_cdc::Transaction;

use super::layout::{Field, Layout, PREFIX, quoted};
use super::link::Link;
use super::own_tables::{self, PARKED};
use super::rows::{Destination, Writers};
use super::schema;
use crate::Event;
use crate::error::Fault;

/// `writers` has nothing pending.
pub(super) fn apply_snapshot(
    link: &mut Link,
    writers: &mut Writers,
    snapshot: &Transaction<'_>,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    let held: HashSet<_> = own_tables::tables(link)?.into_iter().map(|(name, _)| name).collect();
    if held.is_empty() {
        snapshot.objects().try_for_each(|object| schema::create(link, object, events))?;
        return snapshot.for_each_row(|row| writers.insert(link, row));
    }
    let tables = snapshot.objects().filter_map(|object| object.table());
    let wanted =
        tables.map(|table| Ok(Layout::of(table)?.name)).collect::<Result<HashSet<_>, Fault>>()?;
    for name in held.difference(&wanted) {
        schema::drop_table(link, name)?;
    }
    let (parked, staged_parked) = (link.qualified(PARKED), format!("pg_temp.{PREFIX}stage_parked"));
    link.run(&format!("CREATE TABLE {staged_parked} (LIKE {parked})"))?;
    let mut staged = Vec::new();
    for object in snapshot.objects() {
        let Some(table) = object.table() else { continue };
        let layout = Layout::of(table)?;
        if held.contains(&layout.name) {
            schema::reshape(link, &layout, object).map_err(|fault| fault.in_table(table.name()))?;
        } else {
            schema::create(link, object, events)?;
        }
        let mut rows = link.qualified(&layout.name);
        if schema::first_rowid(link, &layout.name, layout.key_name())?.is_some() {
            rows = format!("pg_temp.{PREFIX}stage_{}", staged.len());
            link.run(&format!("CREATE TABLE {rows} ({})", layout.list(Field::definition)))?;
            staged.push((table.name(), layout, rows.clone()));
        }
        writers.redirect(link, table, Destination { rows, parked: staged_parked.clone() })?;
    }
    let (mut written, mut deleted, parked_before) = (0, 0, writers.parked);
    snapshot.for_each_row(|row| {
        written += 1;
        writers.insert(link, row)
    })?;
    writers.finish(link)?;
    for (source_name, layout, stage) in staged {
        let (table, key) = (link.qualified(&layout.name), quoted(layout.key_name()));
        let columns: Vec<_> = layout.fields.iter().map(|field| quoted(&field.name)).collect();
        let merged = merge(link, &table, &stage, &[&key], &columns)
            .map_err(|fault| fault.in_table(source_name))?;
        (written, deleted) = (written - merged.unchanged, deleted + merged.deleted);
    }
    let key = ["table_name", "rowid", "column_name"];
    let columns: Vec<_> = key.into_iter().chain(["value"]).map(Into::into).collect();
    let unchanged = merge(link, &parked, &staged_parked, &key, &columns)?.unchanged;
    writers.parked = (writers.parked - unchanged).max(parked_before);
    events.push(Event::Reconciled { written, deleted });
    Ok(())
}

struct Merged {
    unchanged: u64,
    deleted: u64,
}

/// Makes `table` equal to `stage`, and drops that.
fn merge(
    link: &mut Link,
    table: &str,
    stage: &str,
    key: &[&str],
    columns: &[String],
) -> Result<Merged, Fault> {
    let same_key = key
        .iter()
        .map(|name| format!("held.{name} = staged.{name}"))
        .collect::<Vec<_>>()
        .join(" AND ");
    let [held, staged] = ["held", "staged"].map(|side| {
        columns.iter().map(|name| format!("{side}.{name}")).collect::<Vec<_>>().join(", ")
    });
    link.run(&format!("ANALYZE {stage}"))?;
    let gone = format!(
        "DELETE FROM {table} held WHERE NOT EXISTS (SELECT FROM {stage} staged WHERE {same_key})"
    );
    let deleted = link.execute(&gone, &[])?;
    // `*<>` compares stored bytes, where `<>` would take 1 for 1.0 and 0 for -0.
    link.run(&format!(
        "DELETE FROM {table} held USING {stage} staged WHERE {same_key} AND ROW({held})::record *<> ROW({staged})::record"
    ))?;
    let unchanged: i64 =
        link.query_one(&format!("SELECT count(*) FROM {table}"), &[])?.try_get(0)?;
    link.run(&format!(
        "INSERT INTO {table} ({}) SELECT {staged} FROM {stage} staged WHERE NOT EXISTS (SELECT FROM {table} held WHERE {same_key});
         DROP TABLE {stage}",
        columns.join(", ")
    ))?;
    Ok(Merged { unchanged: unchanged.cast_unsigned(), deleted })
}
