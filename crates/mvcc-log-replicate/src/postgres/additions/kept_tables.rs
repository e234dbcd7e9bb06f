//! A table that the source drops is kept under another name if the user added to it, and takes the place of the
//! next table that has its name. So the user's additions outlive a rebuild, however many transactions that takes.

use mvcc_log_cdc::quoted;

use super::{Addition, Part, columns_and_additions, lost_with, own_columns, remove, set_aside};
use crate::Event;
use crate::error::Fault;
use crate::postgres::layout::{Layout, PREFIX};
use crate::postgres::link::Link;
use crate::postgres::own_tables::{KEPT, TABLES};
use crate::postgres::{own_tables, tables};

pub(in crate::postgres) struct Kept {
    pub(in crate::postgres) name: String,
    /// The name of the table that it waits for.
    pub(in crate::postgres) awaited: String,
}

/// Drops a table, or keeps it if the user has added to it. `coming` are tables that the replica is about to have.
pub(in crate::postgres) fn retire(
    link: &mut Link,
    name: &str,
    coming: &[&str],
) -> Result<(), Fault> {
    let is_ours = !own_tables::column_names(link, name)?.is_empty();
    if !is_ours || columns_and_additions(link, name)?.is_empty() {
        return tables::drop_table(link, name);
    }
    own_tables::forget_parked(link, name)?;
    // Some migrations rebuild by renaming the old table away, creating the new one, copying, and dropping the old one.
    let keep = format!(
        "UPDATE {0} SET name = '{KEPT}' || id || '_table',
             former_name = CASE WHEN former_name = ANY($2) OR former_name IN (SELECT name FROM {0}) THEN former_name ELSE name END
         WHERE name = $1 RETURNING name",
        link.qualified(TABLES)
    );
    let kept: String = link.query_one(&keep, &[&name, &coming])?.try_get(0)?;
    link.rename(name, &kept)?;
    link.report.retired.push(kept);
    Ok(())
}

/// The kept tables, the latest first. The user may have dropped some.
pub(in crate::postgres) fn list(link: &mut Link) -> Result<Vec<Kept>, Fault> {
    let select = format!(
        "SELECT name, former_name FROM {} WHERE starts_with(name, '{KEPT}') AND to_regclass($1 || '.' || name) IS NOT NULL
         ORDER BY id DESC",
        link.qualified(TABLES)
    );
    let rows = link.query(&select, &[&quoted(&link.address.schema)])?;
    rows.iter().map(|row| Ok(Kept { name: row.try_get(0)?, awaited: row.try_get(1)? })).collect()
}

impl Kept {
    /// Gives it the name that it waited for, which is free.
    pub(in crate::postgres) fn revive(&self, link: &mut Link) -> Result<(), Fault> {
        let tables = link.qualified(TABLES);
        link.execute(&format!("DELETE FROM {tables} WHERE name = $1"), &[&self.awaited])?;
        let take =
            format!("UPDATE {tables} SET name = former_name, former_name = NULL WHERE name = $1");
        link.execute(&take, &[&self.name])?;
        link.rename(&self.name, &self.awaited)
    }

    /// Whether it can replace the new table of its name, to which the user may have added only grants.
    pub(in crate::postgres) fn can_displace(&self, link: &mut Link) -> Result<bool, Fault> {
        Ok(columns_and_additions(link, &self.awaited)?.iter().all(|addition| addition.is_settings))
    }

    /// Replaces the new table of its name, and returns the name that the new table is moved to.
    pub(in crate::postgres) fn displace(&self, link: &mut Link) -> Result<String, Fault> {
        let settings = columns_and_additions(link, &self.awaited)?;
        set_aside::record(link, &settings)?;
        let displaced = self.name.replace(KEPT, &format!("{PREFIX}new_"));
        link.rename(&self.awaited, &displaced)?;
        self.revive(link)?;
        Ok(displaced)
    }
}

/// The successor in `stage` may get its rows only in a later transaction. The values of the user's own columns would go
/// with the old rows, so they are copied first.
pub(in crate::postgres) fn save_values(
    link: &mut Link,
    layout: &Layout,
    stage: &str,
) -> Result<(), Fault> {
    let (table, theirs) = (link.qualified(&layout.name), own_columns(link, &layout.name)?);
    let is_emptied = format!("SELECT FROM {table} WHERE NOT EXISTS (TABLE {stage}) LIMIT 1");
    if theirs.is_empty() || !link.exists(&is_emptied, &[])? {
        return Ok(());
    }
    let mut number = 1;
    while link.has_table(&format!("{PREFIX}values_{number}"))? {
        number += 1;
    }
    let copy = link.qualified(&format!("{PREFIX}values_{number}"));
    let mut key = layout.source_key();
    key.extend(key.is_empty().then_some(&layout.fields[layout.key]));
    let key: Vec<_> = key.iter().map(|field| quoted(&field.name)).collect();
    let theirs: Vec<_> = theirs.iter().map(|column| quoted(&column.name)).collect();
    let (key_list, their_list) = (key.join(", "), theirs.join(", "));
    link.run(&format!("CREATE TABLE {copy} AS SELECT {key_list}, {their_list} FROM {table}"))?;
    let set: Vec<_> = theirs.iter().map(|name| format!("{name} = saved.{name}")).collect();
    let same: Vec<_> = key.iter().map(|name| format!("held.{name} = saved.{name}")).collect();
    link.report.events.push(Event::NotKept {
        what: format!("values in {their_list}"),
        sql: format!(
            "UPDATE {table} held SET {} FROM {copy} saved WHERE {}; DROP TABLE {copy}",
            set.join(", "),
            same.join(" AND ")
        ),
        cause: format!("table {:?} has come without rows, so they wait in {copy}", layout.name),
    });
    Ok(())
}

/// A kept table gets no more rows, so a foreign key from it or to it would soon stop the run.
pub(in crate::postgres) fn set_foreign_keys_aside(link: &mut Link) -> Result<(), Fault> {
    let all = list(link)?;
    for kept in &all {
        let keys = lost_with(link, &kept.name, Part::ForeignKeys)?;
        remove(link, &keys)?;
        let keys: Vec<_> = keys.into_iter().map(|key| under_awaited_names(key, &all)).collect();
        set_aside::record(link, &keys)?;
    }
    Ok(())
}

/// Reports the additions to the tables that this transaction has kept, and empties those without values of the user's.
pub(in crate::postgres) fn report(link: &mut Link) -> Result<(), Fault> {
    let (all, retired) = (list(link)?, std::mem::take(&mut link.report.retired));
    for Kept { name, awaited } in all.iter().filter(|kept| retired.contains(&kept.name)) {
        let mut rows = "its last rows";
        if own_columns(link, name)?.is_empty() {
            link.run(&format!("TRUNCATE {}", link.qualified(name)))?;
            rows = "no rows";
        }
        for addition in columns_and_additions(link, name)? {
            let Addition { what, sql, .. } = under_awaited_names(addition, &all);
            let cause = format!(
                "table {awaited:?} is gone, so it waits on {name}, which has {rows}, until a table of that name comes"
            );
            let sql = sql.unwrap_or_else(|| format!("see \\d+ {name} in psql"));
            link.report.events.push(Event::NotKept { what, sql, cause });
        }
    }
    Ok(())
}

/// Replaces the names of kept tables with the names that they will have again.
fn under_awaited_names(mut addition: Addition, all: &[Kept]) -> Addition {
    for Kept { name, awaited } in all {
        for text in addition.sql.iter_mut().chain([&mut addition.what]) {
            *text = text.replace(&quoted(name), name).replace(name, &quoted(awaited));
        }
    }
    addition
}
