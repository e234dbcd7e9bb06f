//! Reads the replica back and compares it with what is expected. It decodes, and so shows faults of the encoding.

use std::pin::{Pin, pin};

use futures_util::{FutureExt, StreamExt};
use mvcc_log_cdc::{ObjectKind, Rowid, Value, quoted};
use tokio_postgres::{Row, RowStream};

use super::layout::Layout;
use super::link::Link;
use super::own_tables::{self, PARKED};
use super::tables::held_columns;
use super::types::{self, Type};
use crate::compare::Expected;
use crate::error::Fault;
use crate::merge::HeldRows;
use crate::{Difference, TargetState};

/// Opens the transaction that is compared. DDL is not isolated, so the tables are locked before a replicator goes on.
pub(super) fn freeze(link: &mut Link) -> Result<Option<TargetState>, Fault> {
    let key = own_tables::lock_key(link);
    link.run(&format!("SELECT pg_advisory_lock_shared({key})"))?;
    link.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL TimeZone = UTC")?;
    let stored = own_tables::read(link)?;
    if let Some(stored) = &stored {
        link.mapping = stored.mapping.clone();
        for (name, _) in own_tables::tables(link)? {
            if !held_columns(link, &name)?.is_empty() {
                link.run(&format!("LOCK {} IN ACCESS SHARE MODE", link.qualified(&name)))?;
            }
        }
    }
    link.run(&format!("SELECT pg_advisory_unlock_shared({key})"))?;
    Ok(stored.map(|stored| stored.state))
}

pub(super) fn compare(link: &mut Link, expected: &Expected) -> Result<Vec<Difference>, Fault> {
    let header = own_tables::read(link)?.map(|stored| stored.header).unwrap_or_default();
    let (mut extra, mut differences) = (own_tables::tables(link)?, Vec::new());
    let table_difference = |name: &str, detail| Difference::object(ObjectKind::Table, name, detail);
    for table in expected.objects.iter().filter_map(|object| object.table()) {
        let layout = link.layout(table)?;
        extra.retain(|(name, _)| *name != layout.name);
        let held = held_columns(link, &layout.name)?;
        if held.is_empty() {
            differences.push(table_difference(table.name(), Difference::MISSING));
        } else if !layout.fields.iter().all(|field| held.iter().any(|column| column.is(field))) {
            differences.push(table_difference(table.name(), Difference::REDEFINED));
        } else {
            differences.extend(compare_rows(link, expected, &layout)?);
        }
    }
    let extra = extra.iter().filter(|(_, name)| expected.filter.keeps(name));
    differences.extend(extra.map(|(_, name)| table_difference(name, Difference::EXTRA)));
    differences.extend(expected.compare_header(header));
    Ok(differences)
}

fn compare_rows(
    link: &mut Link,
    expected: &Expected,
    layout: &Layout,
) -> Result<Option<Difference>, Fault> {
    let columns = layout.list(|field| {
        let cast = if matches!(field.kind, Type::Bigint | Type::Bytea) { "" } else { "::text" };
        format!("held.{}{cast}", quoted(&field.name))
    });
    let (key, rows, parked) =
        (quoted(layout.key_name()), link.qualified(&layout.name), link.qualified(PARKED));
    let select = format!(
        "SELECT {columns}, parked.names, parked.texts FROM {rows} held LEFT JOIN (
             SELECT rowid, array_agg(column_name) names, array_agg(value::text) texts FROM {parked} WHERE table_name = $1 GROUP BY rowid
         ) parked ON parked.rowid = held.{key} ORDER BY held.{key}"
    );
    let client = link.client()?;
    let rows = pin!(link.wait(client.query_raw(&select, [&layout.name]))??);
    let mut held = Held { link, layout, rows, current: None };
    held.advance()?;
    expected.compare_rows(&layout.source, held)
}

/// Each row has the layout's fields, and then the names and texts of its parked values.
struct Held<'a> {
    link: &'a Link,
    layout: &'a Layout,
    rows: Pin<&'a mut RowStream>,
    current: Option<Row>,
}

impl HeldRows for Held<'_> {
    fn rowid(&self) -> Result<Option<Rowid>, Fault> {
        Ok(self.current.as_ref().map(|row| row.try_get(self.layout.key)).transpose()?.map(Rowid))
    }

    fn has_values<'v>(&self, values: impl Iterator<Item = Value<'v>>) -> Result<bool, Fault> {
        self.current.as_ref().map_or(Ok(false), |row| row_is(row, self.layout, values))
    }

    fn advance(&mut self) -> Result<(), Fault> {
        let next = match self.rows.next().now_or_never() {
            Some(ready) => ready,
            None => self.link.wait(self.rows.next())?,
        };
        self.current = next.transpose()?;
        Ok(())
    }
}

/// A parked value counts as its column's while that holds NULL.
fn row_is<'v>(
    row: &Row,
    layout: &Layout,
    values: impl Iterator<Item = Value<'v>>,
) -> Result<bool, Fault> {
    let list = |at| {
        row.try_get::<_, Option<Vec<&str>>>(layout.fields.len() + at).map(Option::unwrap_or_default)
    };
    let (parked_names, parked_texts) = (list(0)?, list(1)?);
    for ((index, field), value) in
        layout.fields.iter().enumerate().skip(layout.first_stored).zip(values)
    {
        let in_column = match field.kind {
            Type::Bigint => {
                row.try_get::<_, Option<_>>(index)?.map(|held| Value::Integer(held) == value)
            }
            Type::Bytea => {
                row.try_get::<_, Option<_>>(index)?.map(|held| Value::Blob(held) == value)
            }
            kind => {
                row.try_get::<_, Option<_>>(index)?.map(|text| types::Held::is(text, kind, value))
            }
        };
        let parked = parked_names.iter().zip(&parked_texts).find(|(name, _)| **name == field.name);
        let is_equal = match (in_column, parked) {
            (Some(is_equal), None) => is_equal,
            (None, Some((_, text))) => types::Held::is(text, Type::Jsonb, value),
            (None, None) => value == Value::Null,
            (Some(_), Some(_)) => false,
        };
        if !is_equal {
            return Ok(false);
        }
    }
    Ok(true)
}
