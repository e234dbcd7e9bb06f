//! Writes staged rows as deletes, updates and inserts. Tables with foreign keys take theirs in one statement, at whose
//! end PostgreSQL checks those keys, so it sees only a state that the source committed.

use std::sync::Arc;

use mvcc_log_cdc::quoted;

use super::layout::{Layout, PREFIX};
use super::link::Link;
use super::own_tables::{self, TABLES};

use super::additions::{self, Addition, Part};
use crate::Remedy;
use crate::error::Fault;

pub(super) struct Staged {
    pub(super) layout: Arc<Layout>,
    pub(super) stage: String,
    /// Whether the stage has all the rows that the table is to have. Otherwise it has its changes, as numbered steps.
    pub(super) is_whole: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Merged {
    pub(super) deleted: u64,
    pub(super) updated: u64,
    pub(super) inserted: u64,
}

/// Returns the counts of each table.
pub(super) fn apply(link: &mut Link, all: &[Staged]) -> Result<Vec<Merged>, Fault> {
    let (mut with_foreign_keys, mut counts) = (Vec::new(), Vec::new());
    for staged in all {
        if staged.is_whole {
            link.run(&format!("ANALYZE {}", staged.stage))?;
        }
        let find = "SELECT FROM pg_constraint WHERE contype = 'f' AND to_regclass($1) IN (conrelid, confrelid)";
        if link.exists(find, &[&link.qualified(&staged.layout.name)])? {
            with_foreign_keys.push(staged);
        } else {
            counts.extend(apply_together(link, &[staged])?);
        }
    }
    if !with_foreign_keys.is_empty() {
        counts.extend(apply_together(link, &with_foreign_keys)?);
    }
    for Staged { stage, is_whole, .. } in all {
        link.run(&format!("{} {stage}", if *is_whole { "DROP TABLE" } else { "TRUNCATE" }))?;
    }
    Ok(counts)
}

/// Merges tables in one statement. PostgreSQL may refuse that although its result is valid: a foreign key reacts to a
/// deleted row even if another takes over its key, and a unique index is checked row by row. Such keys and indexes
/// are then dropped for the statement, and made anew after it.
fn apply_together(link: &mut Link, group: &[&Staged]) -> Result<Vec<Merged>, Fault> {
    let mut outcome = link.attempt(|link| write(link, group))?;
    let mut lifted: Vec<Addition> = Vec::new();
    for part in [Part::ReplicatedReferrers, Part::Uniques] {
        if outcome.is_ok() {
            break;
        }
        let mut more = Vec::new();
        for staged in group {
            more.extend(additions::lost_with(link, &staged.layout.name, part)?);
        }
        if more.is_empty() || more.iter().any(|one| one.sql.is_none()) {
            continue;
        }
        lifted.retain(|one| more.iter().all(|other| other.sql != one.sql));
        lifted.splice(..0, more);
        outcome = link.attempt(|link| {
            additions::remove(link, &lifted)?;
            let counts = write(link, group)?;
            lifted.iter().filter_map(|one| one.sql.as_ref()).try_for_each(|sql| link.run(sql))?;
            Ok(counts)
        })?;
    }
    outcome.map_err(|fault| match group {
        [only] => fault.in_table(only.layout.source.name()),
        _ => fault,
    })
}

fn write(link: &mut Link, group: &[&Staged]) -> Result<Vec<Merged>, Fault> {
    let before = reactions(link, group)?;
    let (steps, counts): (Vec<_>, Vec<_>) =
        group.iter().enumerate().map(|(number, staged)| steps(link, number, staged)).unzip();
    let statement = format!("WITH {} VALUES {}", steps.join(", "), counts.join(", "));
    let rows = link.firing_triggers(|link| link.query(&statement, &[]))?;
    let mut merged = Vec::new();
    for (row, staged) in rows.iter().zip(group) {
        let count = |at: usize| row.try_get(at).map(i64::cast_unsigned);
        if count(3)? > 0 {
            return Err(lacking_row().in_table(staged.layout.source.name()));
        }
        merged.push(Merged { deleted: count(0)?, updated: count(1)?, inserted: count(2)? });
    }
    if before.is_empty() {
        return Ok(merged);
    }
    for (earlier, later) in before.iter().zip(reactions(link, group)?) {
        let ours = group.iter().zip(&merged).find(|(staged, _)| staged.layout.name == later.table);
        let ours = ours.map_or_else(Merged::default, |(_, merged)| *merged);
        let sets_our_column = |link: &mut Link| {
            let columns = own_tables::column_names(link, &later.table)?;
            Ok::<_, Fault>(later.set_columns.iter().any(|name| columns.contains(name)))
        };
        if later.is_uncounted
            || later.deleted > earlier.deleted + ours.deleted
            || later.updated > earlier.updated + ours.updated && sets_our_column(link)?
        {
            let Reaction { key, table, .. } = later;
            let cause = format!(
                "your foreign key {key:?} would change rows of {table:?} that the source keeps"
            );
            return Err(Fault::failed(cause).advise("drop that foreign key, and run again"));
        }
    }
    Ok(merged)
}

/// One table's part of the statement, and its row of counts: deleted, updated, inserted and lacking.
fn steps(
    link: &Link,
    number: usize,
    Staged { layout, stage, is_whole, .. }: &Staged,
) -> (String, String) {
    let (table, key) = (link.qualified(&layout.name), quoted(layout.key_name()));
    let same_key = format!("held.{key} = staged.{key}");
    let is_new = format!("NOT EXISTS (SELECT FROM {table} held WHERE {same_key})");
    let [held, staged] = ["held", "staged"]
        .map(|side| layout.list(|field| format!("{side}.{}", quoted(&field.name))));
    let in_order = |direction| {
        format!(
            "(SELECT DISTINCT ON ({key}) * FROM {stage} ORDER BY {key}, {PREFIX}step {direction})"
        )
    };
    let (rows, is_gone, differs, lacking) = if *is_whole {
        // `*<>` compares stored bytes, where `<>` would take 1 for 1.0 and 0 for -0.
        let differs = format!("ROW({held})::record *<> ROW({staged})::record");
        let is_gone = format!("NOT EXISTS (SELECT FROM {stage} staged WHERE {same_key})");
        (stage.clone(), is_gone, differs, "0::bigint".into())
    } else {
        let (first, last) = (in_order("ASC"), in_order("DESC"));
        (
            format!("(SELECT * FROM {last} staged WHERE NOT {PREFIX}gone)"),
            format!("held.{key} IN (SELECT {key} FROM {last} staged WHERE {PREFIX}gone)"),
            "true".into(),
            format!("(SELECT count(*) FROM {first} staged WHERE {PREFIX}gone AND {is_new})"),
        )
    };
    let others = layout.fields.iter().filter(|field| field.name != layout.key_name());
    let set: Vec<_> =
        others.map(|field| format!("{0} = staged.{0}", quoted(&field.name))).collect();
    let [deleted, updated, inserted] = ["deleted", "updated", "inserted"]
        .map(|step| format!("(SELECT count(*) FROM {step}_{number})"));
    // Each step reads the count of the one before, and so runs after it.
    let update = match set.join(", ") {
        none if none.is_empty() => format!("SELECT WHERE {deleted} < 0"),
        set => format!(
            "UPDATE {table} held SET {set} FROM {rows} staged WHERE {same_key} AND {differs} AND {deleted} >= 0 RETURNING 1"
        ),
    };
    let steps = format!(
        "deleted_{number} AS (DELETE FROM {table} held WHERE {is_gone} RETURNING 1), updated_{number} AS ({update}),
         inserted_{number} AS (
             INSERT INTO {table} ({}) SELECT {staged} FROM {rows} staged WHERE {is_new} AND {updated} >= 0 RETURNING 1)",
        layout.column_names()
    );
    (steps, format!("({deleted}, {updated}, {inserted}, {lacking})"))
}

/// A foreign key that deletes or changes rows of a replicated table, and that table's counts in this transaction.
struct Reaction {
    key: String,
    table: String,
    set_columns: Vec<String>,
    deleted: u64,
    updated: u64,
    /// Whether it may fire while the server keeps no counts.
    is_uncounted: bool,
}

fn reactions(link: &mut Link, group: &[&Staged]) -> Result<Vec<Reaction>, Fault> {
    let select = format!(
        "SELECT conname::text, name,
             ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY(conkey)
                   AND (confdeltype IN ('n', 'd') OR confupdtype IN ('c', 'n', 'd'))),
             pg_stat_get_xact_tuples_deleted(conrelid), pg_stat_get_xact_tuples_updated(conrelid),
             confrelid = ANY($1::text[]::regclass[]) AND NOT current_setting('track_counts')::boolean
         FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid JOIN {} ON name = relname
         WHERE relnamespace = $2::text::regnamespace
             AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
         ORDER BY k.oid",
        link.qualified(TABLES)
    );
    let tables: Vec<_> = group.iter().map(|staged| link.qualified(&staged.layout.name)).collect();
    let rows = link.query(&select, &[&tables, &quoted(&link.address.schema)])?;
    rows.iter()
        .map(|row| {
            Ok(Reaction {
                key: row.try_get(0)?,
                table: row.try_get(1)?,
                set_columns: row.try_get(2)?,
                deleted: row.try_get(3).map(i64::cast_unsigned)?,
                updated: row.try_get(4).map(i64::cast_unsigned)?,
                is_uncounted: row.try_get(5)?,
            })
        })
        .collect()
}

pub(super) fn lacking_row() -> Fault {
    Fault::failed("the source changes a row that the replica lacks").advise(Remedy::Resync)
}
