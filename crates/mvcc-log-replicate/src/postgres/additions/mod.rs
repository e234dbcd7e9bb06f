//! What the user added to the replica: finding it, and keeping it while the source's tables change under it.

pub(super) mod kept_tables;
pub(super) mod set_aside;

use mvcc_log_cdc::quoted;

use super::link::Link;
use super::{own_tables, tables};
use crate::error::Fault;

/// An index, view, grant, column or other object that the user added.
pub(super) struct Addition {
    pub(super) what: String,
    /// `None` for what is not safely made again, such as a policy.
    pub(super) sql: Option<String>,
    /// The statement that drops it, if it is a constraint or an index.
    removal: Option<String>,
    /// Whether it is a table's or a column's grants, comments and the like.
    is_settings: bool,
}

/// A part of a table that is about to go.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Whole,
    Column(&'a str),
    Key,
    /// The foreign keys from it and to it.
    ForeignKeys,
    /// The foreign keys to it from tables that the source fills.
    ReplicatedReferrers,
    /// Its unique indexes and exclusion constraints, but for its key.
    Uniques,
}

/// What would be lost with this part of a table, in an order in which constraints can be made again.
pub(super) fn lost_with(
    link: &mut Link,
    table: &str,
    part: Part<'_>,
) -> Result<Vec<Addition>, Fault> {
    if link.is_scratch {
        return Ok(Vec::new());
    }
    let referrers = format!(
        "'pg_constraint'::regclass, oid, 0 FROM given JOIN pg_constraint ON confrelid = given.id
         WHERE conrelid IN (SELECT to_regclass(format('%s.%I', connamespace::regnamespace, ours.name)) FROM {} ours)
             AND connamespace = (SELECT relnamespace FROM pg_class WHERE oid = given.id)",
        link.qualified(own_tables::TABLES)
    );
    let start = match part {
        Part::Whole => "'pg_class'::regclass, id, 0 FROM given",
        Part::Column(_) => {
            "'pg_class'::regclass, id, attnum FROM given JOIN pg_attribute ON (attrelid, attname) = (id, name)"
        }
        Part::Key => {
            "'pg_constraint'::regclass, oid, 0 FROM given JOIN pg_constraint ON conrelid = id AND contype = 'p'"
        }
        Part::ForeignKeys => {
            "'pg_constraint'::regclass, oid, 0 FROM given JOIN pg_constraint ON id IN (conrelid, confrelid) AND contype = 'f'"
        }
        Part::ReplicatedReferrers => &referrers,
        Part::Uniques => {
            "'pg_class'::regclass, indexrelid, 0 FROM given JOIN pg_index
             ON indrelid = id AND (indisunique OR indisexclusion) AND NOT indisprimary"
        }
    };
    let column = if let Part::Column(name) = part { name } else { "" };
    let select = format!(
        "WITH RECURSIVE given(id, name) AS (SELECT oid, $2::text FROM pg_class WHERE oid = to_regclass($1)),
         start(classid, objid, objsubid) AS (SELECT {start}),\n{}",
        include_str!("lost_with.sql")
    );
    let rows = link.query(&select, &[&link.qualified(table), &column])?;
    rows.iter()
        .map(|row| {
            Ok(Addition {
                what: row.try_get(0)?,
                sql: row.try_get::<_, Option<_>>(1)?.map(on_one_line),
                removal: row.try_get(2)?,
                is_settings: row.try_get(3)?,
            })
        })
        .collect()
}

/// Drops those that are constraints or indexes.
pub(super) fn remove(link: &mut Link, additions: &[Addition]) -> Result<(), Fault> {
    additions.iter().filter_map(|one| one.removal.as_ref()).try_for_each(|sql| link.run(sql))
}

/// PostgreSQL prints a view on many lines, and a warning has one. Quoted text stays as it is.
fn on_one_line(sql: &str) -> String {
    let (mut line, mut quote) = (String::new(), None);
    for next in sql.chars() {
        match (quote, next) {
            (None, ' ' | '\n') => {
                line.extend((!line.ends_with(' ')).then_some(' '));
                continue;
            }
            (None, '\'' | '"') => quote = Some(next),
            (Some(open), _) if open == next => quote = None,
            _ => {}
        }
        line.push(next);
    }
    line
}

/// The user's columns that hold values of their own.
fn own_columns(link: &mut Link, table: &str) -> Result<Vec<tables::HeldColumn>, Fault> {
    let ours = own_tables::column_names(link, table)?;
    let mut held = tables::held_columns(link, table)?;
    held.retain(|column| !ours.contains(&column.name));
    Ok(held)
}

fn columns_and_additions(link: &mut Link, table: &str) -> Result<Vec<Addition>, Fault> {
    let theirs = own_columns(link, table)?;
    let addition = |column: &tables::HeldColumn| Addition {
        what: format!("column {:?}", column.name),
        sql: Some(format!(
            "ALTER TABLE {} ADD {} {}",
            link.qualified(table),
            quoted(&column.name),
            column.type_name
        )),
        removal: None,
        is_settings: false,
    };
    let mut all: Vec<_> = theirs.iter().map(addition).collect();
    all.extend(lost_with(link, table, Part::Whole)?);
    Ok(all)
}
