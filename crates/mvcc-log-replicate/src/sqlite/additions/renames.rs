//! Works out what the source's renames make of the user's SQL, by having SQLite do them on an empty copy of the schema.

use mvcc_log_cdc::{Column, ObjectKind, SchemaChange, Transaction, quoted};
use rusqlite::{Connection, OptionalExtension};

use super::definition::part_at;
use super::survey::{Addition, survey};
use crate::error::Fault;
use crate::sqlite::objects;
use crate::sqlite::sql::has_rows;

pub(super) struct Rename {
    pub(super) from: String,
    pub(super) to: String,
    columns: Vec<(String, String)>,
}

/// The renames in a transaction, before any of it is applied to the schema.
pub(super) fn find(db: &Connection, transaction: &Transaction<'_>) -> Result<Vec<Rename>, Fault> {
    let mut renames = Vec::new();
    for change in transaction.schema_changes() {
        let Some(table) = change.object().table() else { continue };
        let rename = match change {
            SchemaChange::Alter { old, new }
                if transaction.keeps(new) && objects::exists(db, old)? =>
            {
                let [before, after] = [old.table(), Some(table)]
                    .map(|table| table.and_then(|table| table.columns()).unwrap_or_default());
                let columns = renamed_columns(before, after, has_rows(db, old.name())?);
                Rename { from: old.name().to_owned(), to: new.name().to_owned(), columns }
            }
            SchemaChange::Drop(old) => {
                let Some(to) = successor(db, old.name(), transaction)? else { continue };
                Rename { from: old.name().to_owned(), to, columns: Vec::new() }
            }
            SchemaChange::Create(new) => {
                db.execute("DELETE FROM _mvcc_log_renamed WHERE former <> ?", [new.name()])?;
                continue;
            }
            SchemaChange::Alter { .. } => continue,
        };
        if rename.from != rename.to || !rename.columns.is_empty() {
            renames.push(rename);
        }
    }
    for Rename { from, to, .. } in renames.iter().filter(|rename| rename.from != rename.to) {
        db.execute("DELETE FROM _mvcc_log_renamed WHERE name IN (?, ?)", [from, to])?;
        db.execute("INSERT INTO _mvcc_log_renamed VALUES(?, ?)", [to, from])?;
    }
    Ok(renames)
}

/// Some migrations rename a table out of the way, create its successor, copy the rows and drop it. A former name is on
/// record only until a table of another name is created.
fn successor(
    db: &Connection,
    dropped: &str,
    transaction: &Transaction<'_>,
) -> Result<Option<String>, Fault> {
    let take = "DELETE FROM _mvcc_log_renamed WHERE name = ? RETURNING former";
    let former: Option<String> = db.query_row(take, [dropped], |row| row.get(0)).optional()?;
    let exists = |name: &str| {
        transaction
            .objects()
            .any(|object| object.table().is_some() && object.name().eq_ignore_ascii_case(name))
    };
    Ok(former.filter(|former| exists(former) && !exists(dropped)))
}

/// Rows that are left keep their values by position. Without any, a column that keeps its name is the same column.
fn renamed_columns(before: &[Column], after: &[Column], has_rows: bool) -> Vec<(String, String)> {
    let lacks = |columns: &[Column], column: &Column| {
        columns.iter().all(|other| other.name() != column.name())
    };
    let is_renamed = |(old, new): &(&Column, &Column)| {
        old.name() != new.name()
            && (has_rows
                || (before.len() <= after.len() && lacks(after, old) && lacks(before, new)))
    };
    before
        .iter()
        .zip(after)
        .filter(is_renamed)
        .map(|(old, new)| (old.name().to_owned(), new.name().to_owned()))
        .collect()
}

/// Each addition as it is after the renames. What SQLite cannot rewrite keeps its SQL, and is named if that fails.
pub(super) fn follow(
    db: &Connection,
    renames: &[Rename],
    additions: &[Addition],
) -> Result<Vec<Addition>, Fault> {
    let copy = Connection::open_in_memory()?;
    // With this, an object that does not work does not stop an ALTER.
    copy.execute_batch("PRAGMA writable_schema = ON; PRAGMA foreign_keys = OFF; CREATE TABLE _mvcc_log_catalog(type, name, sql, left_out)")?;
    let attempt = |sql: &str| drop(copy.execute(sql, []));
    let mut held: Vec<_> = objects::present(db)?.into_iter().collect();
    held.sort_by_key(|((kind, _), _)| *kind);
    let recorded = objects::catalog(db)?;
    for (key, object) in held {
        let is_users = recorded.get(&key).is_none_or(|known| known.left_out);
        if is_users || matches!(key.0, ObjectKind::Table | ObjectKind::View) {
            attempt(&object.sql);
        }
    }
    let mut tables = Vec::new();
    for Rename { from, to, columns } in renames {
        for (old, new) in one_by_one(columns) {
            attempt(&format!(
                "ALTER TABLE {} RENAME COLUMN {} TO {}",
                quoted(from),
                quoted(&old),
                quoted(&new)
            ));
        }
        tables.extend((!from.eq_ignore_ascii_case(to)).then(|| (from.clone(), to.clone())));
    }
    for (old, new) in one_by_one(&tables) {
        attempt(&format!("DROP TABLE IF EXISTS {}", quoted(&new)));
        attempt(&format!("ALTER TABLE {} RENAME TO {}", quoted(&old), quoted(&new)));
    }
    let rewritten = survey(&copy)?;
    Ok(additions.iter().map(|addition| after(addition, renames, &rewritten)).collect())
}

fn after(addition: &Addition, renames: &[Rename], rewritten: &[Addition]) -> Addition {
    let rename = renames.iter().find(|rename| addition.is_on(&rename.from));
    let mut after = addition.clone();
    after.table = rename.map_or(after.table, |rename| rename.to.clone());
    // To the copy, whose catalog is empty, every table is the user's.
    let is_it = |other: &&Addition| match addition.is_part_of_table() {
        true => other.stands_alone() && other.is_on(&after.table),
        false => other.key() == addition.key(),
    };
    let is_replaced = rename.is_none() && renames.iter().any(|rename| addition.is_on(&rename.to));
    let sql =
        rewritten.iter().find(is_it).filter(|_| !is_replaced).and_then(|found| {
            match addition.place {
                Some(place) => part_at(&found.sql, place),
                None => Some(found.sql.clone()),
            }
        });
    after.sql = sql.unwrap_or(after.sql);
    after
}

/// Steps that have the effect of renaming all at once: a name that another takes is given up first.
fn one_by_one(renames: &[(String, String)]) -> Vec<(String, String)> {
    let (mut first, mut second) = (Vec::new(), Vec::new());
    for (number, (from, to)) in renames.iter().enumerate() {
        let mut from = from.clone();
        if renames.iter().any(|(_, taken)| taken.eq_ignore_ascii_case(&from)) {
            let aside = format!("mvcc_log_renaming_{number}");
            first.push((std::mem::replace(&mut from, aside.clone()), aside));
        }
        second.push((from, to.clone()));
    }
    first.into_iter().chain(second).collect()
}
