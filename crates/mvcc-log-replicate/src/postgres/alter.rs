//! Follows an ALTER TABLE. Rows that its transaction leaves alone keep their values by position, so while there are
//! any, columns go by position too. The engine writes every row when it drops a column or changes its affinity.

use mvcc_log_cdc::{Rowid, SchemaObject, Value, quoted};

use super::copy::CopyText;
use super::layout::{Field, Layout, PREFIX};
use super::link::Link;
use super::own_tables::PARKED;
use super::rows::{park, require_parking};
use super::shape::{self, Rows};
use super::tables::{record, rename_together};
use super::types::value::{self, literal};
use super::types::{Held, Type, assumptions};
use crate::error::Fault;
use crate::{Event, Remedy};

const ROWS_PER_FETCH: usize = 2000;

/// The table has its new name already. `touched` are the rows that the transaction goes on to change or delete, in
/// order.
pub(super) fn alter_table(
    link: &mut Link,
    before: &Layout,
    after: &Layout,
    object: &SchemaObject,
    touched: &[i64],
) -> Result<(), Fault> {
    let extends = (before.key, before.first_stored) == (after.key, after.first_stored)
        && before.fields.len() <= after.fields.len();
    let mut pairs: Vec<_> = before.fields.iter().zip(&after.fields).collect();
    let Some(first_rowid) = first_untouched(link, &after.name, before.key_name(), touched)? else {
        // With no row to carry over, names tell best which columns the user's objects were meant for.
        let has_moved = |(old, new): &(&Field, &Field)| {
            old.name != new.name && after.fields.iter().any(|field| field.name == old.name)
        };
        if !extends || pairs.iter().any(has_moved) {
            pairs.clear();
        }
        // A new name for the last column is taken for a drop and an add, if the rows or the type changed too.
        let is_replaced = |(old, new): &mut (&Field, &Field)| {
            old.name != new.name && (old.kind != new.kind || !touched.is_empty())
        };
        while pairs.pop_if(is_replaced).is_some() {}
        rename_columns(link, &after.name, &pairs)?;
        let ours = pairs.iter().map(|(_, new)| *new).chain(&before.fields[pairs.len()..]);
        let ours: Vec<_> = ours.map(|field| field.name.clone()).collect();
        return shape::reshape(link, after, object, &ours, Rows::Altered);
    };
    if !extends {
        return Err(
            Fault::failed("it has rows that its new definition cannot hold").advise(Remedy::Resync)
        );
    }
    record(link, after, object)?;
    rename_columns(link, &after.name, &pairs)?;
    let (old, new) = (&before.source, &after.source);
    for (slot, column) in new.columns().unwrap_or_default().iter().enumerate() {
        let change = Change { layout: after, slot };
        let (table, name) = (|| new.name().into(), || column.name().into());
        let earlier = old.columns().and_then(|columns| columns.get(slot));
        let Some((earlier, former)) = earlier.zip(before.stored().get(slot)) else {
            change.add(link, column.value_in_older_rows(), first_rowid)?;
            continue;
        };
        if earlier.value_in_older_rows() != column.value_in_older_rows() {
            link.report.events.push(Event::DefaultChanged { table: table(), column: name() });
        }
        if former.kind != change.field().kind {
            // A user who chose the former type has accepted that it loses the source's spelling.
            let may_respell = link.mapping.types.chosen_for(old, earlier).is_some();
            change.convert(link, former.kind, touched, may_respell)?;
            if may_respell && !former.kind.is_exact() {
                link.report.events.push(Event::Respelled { table: table(), column: name() });
            }
        }
    }
    Ok(())
}

/// The first row that the transaction leaves alone, if there is one.
fn first_untouched(
    link: &mut Link,
    table: &str,
    key: &str,
    touched: &[i64],
) -> Result<Option<Rowid>, Fault> {
    let select = format!(
        "SELECT held.{0} FROM {1} held WHERE NOT EXISTS (SELECT FROM unnest($1::bigint[]) t(id) WHERE t.id = held.{0})
         ORDER BY 1 LIMIT 1",
        quoted(key),
        link.qualified(table)
    );
    let first = link.query(&select, &[&touched])?;
    Ok(first.first().map(|row| row.try_get(0)).transpose()?.map(Rowid))
}

fn rename_columns(link: &mut Link, table: &str, pairs: &[(&Field, &Field)]) -> Result<(), Fault> {
    let names: Vec<_> =
        pairs.iter().map(|(old, new)| (old.name.clone(), new.name.clone())).collect();
    let parked = format!(
        "UPDATE {} SET column_name = $3 WHERE table_name = $1 AND column_name = $2",
        link.qualified(PARKED)
    );
    rename_together(&names, |from, to| {
        link.run(&format!(
            "ALTER TABLE {} RENAME {} TO {}",
            link.qualified(table),
            quoted(from),
            quoted(to)
        ))?;
        link.execute(&parked, &[&table, &from, &to]).map(drop)
    })
}

/// A column that is added to, or retyped in, a table that has rows.
struct Change<'a> {
    layout: &'a Layout,
    slot: usize,
}

impl Change<'_> {
    fn field(&self) -> &Field {
        &self.layout.stored()[self.slot]
    }

    fn spelling_is_lost(&self, from: Type) -> Fault {
        Fault::failed(format_args!(
            "column {:?} changes its type, and the replica has its values only as {}, not as the source spells them",
            assumptions::column_name(&self.layout.source, self.slot),
            from.name()
        ))
        .advise(Remedy::CheckpointAndResync)
    }

    fn add(&self, link: &mut Link, value: Value<'_>, first_rowid: Rowid) -> Result<(), Fault> {
        let (field, table) = (self.field(), link.qualified(&self.layout.name));
        let default = literal(value, field.kind);
        if default.is_some() {
            link.assumptions.note(&self.layout.source, self.slot, value, field.kind);
        } else {
            require_parking(link, self.layout, self.slot, first_rowid, value)?;
            let park = format!(
                "INSERT INTO {} SELECT $1, {}, $2, {} FROM {table}",
                link.qualified(PARKED),
                quoted(self.layout.key_name()),
                literal(value, Type::Jsonb).unwrap_or_default()
            );
            link.report.parked += link.execute(&park, &[&self.layout.name, &field.name])?;
        }
        // A constant default fills the older rows without rewriting them.
        link.run(&format!(
            "ALTER TABLE {table} ADD {} DEFAULT {}; ALTER TABLE {table} ALTER {} DROP DEFAULT",
            field.definition(),
            default.as_deref().unwrap_or("NULL"),
            quoted(&field.name)
        ))
    }

    /// Reads the values back and writes them again, so that they fit or are parked as new ones would be.
    fn convert(
        &self,
        link: &mut Link,
        from: Type,
        touched: &[i64],
        may_respell: bool,
    ) -> Result<(), Fault> {
        let (field, name) = (self.field(), &self.layout.name);
        let (table, key, column) =
            (link.qualified(name), quoted(self.layout.key_name()), quoted(&field.name));
        let (side, converted) = (link.qualified(PARKED), format!("pg_temp.{PREFIX}converted"));
        link.run(&format!("CREATE TABLE {converted} (id bigint, value {})", field.kind.name()))?;
        let declare = format!(
            "DECLARE former CURSOR FOR SELECT held.{key}, held.{column}::text, side.value::text FROM {table} held
             LEFT JOIN {side} side ON (side.table_name, side.column_name, side.rowid) = ($1, $2, held.{key})"
        );
        link.execute(&declare, &[name, &field.name])?;
        // The cursor still sees the parked values that this deletes.
        let unpark = format!("DELETE FROM {side} WHERE table_name = $1 AND column_name = $2");
        link.execute(&unpark, &[name, &field.name])?;
        let fetch = format!("FETCH {ROWS_PER_FETCH} FROM former");
        while let rows = link.query(&fetch, &[])?
            && !rows.is_empty()
        {
            let (mut text, mut parked_text) = (CopyText::default(), CopyText::default());
            for row in rows {
                let rowid = Rowid(row.try_get(0)?);
                let (printed, kind) = match (row.try_get(1)?, row.try_get(2)?) {
                    _ if touched.binary_search(&rowid.0).is_ok() => continue,
                    (Some(printed), _) => (printed, from),
                    (None, Some(printed)) => (printed, Type::Jsonb),
                    (None, None) => continue,
                };
                let held = Held::read(printed, kind);
                let foreign = || Fault::failed("it has a value that is not the source's");
                let held = held.ok_or_else(|| foreign().advise(Remedy::Resync))?;
                text.bytes.extend_from_slice(format!("{rowid}\t").as_bytes());
                let fits = text.write(held.value(), field.kind);
                // A value that does not fit is parked as it is spelled.
                if !may_respell && !kind.converts_to(if fits { field.kind } else { Type::Jsonb }) {
                    return Err(self.spelling_is_lost(from));
                }
                if fits {
                    link.assumptions.note(&self.layout.source, self.slot, held.value(), field.kind);
                } else {
                    park(link, self.layout, self.slot, rowid, held.value(), &mut parked_text)?;
                    text.bytes.extend_from_slice(value::NULL);
                }
                text.bytes.push(b'\n');
            }
            let client = link.client()?;
            for (into, text) in [(&converted, text), (&side, parked_text)] {
                link.wait(text.send_all(&client, into))??;
            }
        }
        link.run("CLOSE former")?;
        if from.name() != field.kind.name() {
            shape::retype(link, name, field)?;
        }
        link.change_rows(&format!(
            "UPDATE {table} held SET {column} = c.value FROM {converted} c WHERE c.id = held.{key};
             DROP TABLE {converted}"
        ))
    }
}
