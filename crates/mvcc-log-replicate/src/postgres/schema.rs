//! Follows the source's DDL. Tables are altered in place, so that grants and the user's own indexes stay.

use std::collections::HashMap;

use mvcc_log_cdc::{ObjectKind, RowAction, SchemaObject, Transaction};

use super::additions::kept_tables;
use super::alter::alter_table;
use super::link::Link;
use super::own_tables::{KEPT, PARKED, TABLES};
use super::tables::{create_table, rename_together};
use crate::error::Fault;
use crate::{Event, Remedy};

/// Takes a transaction's DDL, before its rows.
pub(super) fn change_tables(link: &mut Link, transaction: &Transaction<'_>) -> Result<(), Fault> {
    let (mut altered, mut created) = (Vec::new(), Vec::new());
    for change in transaction.schema_changes() {
        match (
            change.before().and_then(SchemaObject::table),
            change.after().filter(|new| transaction.keeps(new)),
        ) {
            (Some(old), Some(new)) => altered.extend(new.table().map(|table| (old, table, new))),
            (Some(old), None) => kept_tables::retire(link, &link.layout(old)?.name, &[])?,
            (None, new) => created.extend(new),
        }
    }

    let (mut names, mut touched) = (Vec::new(), HashMap::new());
    for (old, new, _) in &altered {
        names.push((link.layout(old)?.name, link.layout(new)?.name));
        touched.insert(new.id(), Vec::new());
    }
    if !touched.is_empty() {
        transaction.for_each_row(|row| {
            if let Some(rowids) = touched.get_mut(&row.table().id()) {
                rowids.extend((row.action() != RowAction::Insert).then_some(row.rowid().0));
            }
            Ok::<_, Fault>(())
        })?;
    }
    rename_together(&names, |from, to| rename_table(link, from, to))?;
    // A table that is created under a name that another gave up succeeds that one. One that is renamed to it does not.
    let remember = format!(
        "UPDATE {} SET former_name = CASE name WHEN $2 THEN $1 END
         WHERE (name = $2 OR former_name = $2) AND NOT starts_with(name, '{KEPT}')",
        link.qualified(TABLES)
    );
    for (from, to) in names.iter().filter(|(from, to)| from != to) {
        let is_free = !names.iter().any(|(_, other)| other == from);
        link.execute(&remember, &[&is_free.then_some(from), to])?;
    }
    for (old, new, object) in altered {
        let mut touched = touched.remove(&new.id()).unwrap_or_default();
        touched.sort_unstable();
        alter_table(link, &link.layout(old)?, &link.layout(new)?, object, &touched)
            .map_err(|fault| fault.in_table(new.name()))?;
    }
    created.into_iter().try_for_each(|object| create(link, object))
}

/// Indexes and triggers are left out with no warning, as they hold no data that a reader could miss.
pub(super) fn create(link: &mut Link, object: &SchemaObject) -> Result<(), Fault> {
    match (object.table(), object.kind()) {
        (Some(table), _) => create_table(link, &link.layout(table)?, object)
            .map_err(|fault| fault.in_table(table.name())),
        (None, kind @ (ObjectKind::Table | ObjectKind::View)) => {
            let cause = "PostgreSQL gets only tables with rows of their own".into();
            let name = object.name().into();
            link.report.events.push(Event::LeftOut { kind, name, part: None, cause });
            Ok(())
        }
        _ => Ok(()),
    }
}

fn rename_table(link: &mut Link, from: &str, to: &str) -> Result<(), Fault> {
    let record = format!("UPDATE {} SET name = $2 WHERE name = $1", link.qualified(TABLES));
    if link.execute(&record, &[&from, &to])? == 0 {
        let cause = format!("the source renames table {from:?}, which the replica lacks");
        return Err(Fault::failed(cause).at(from, None).advise(Remedy::Resync));
    }
    link.rename(from, to)?;
    let parked =
        format!("UPDATE {} SET table_name = $2 WHERE table_name = $1", link.qualified(PARKED));
    link.execute(&parked, &[&from, &to]).map(drop)
}
