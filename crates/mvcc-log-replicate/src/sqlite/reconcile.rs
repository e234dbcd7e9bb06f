//! Brings the replica to a snapshot, writing only what differs. For an empty replica that is a plain load.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mvcc_log_cdc::{RowChange, Table, TableId, Transaction};
use rusqlite::{Connection, Statement};

use super::adapt::Trial;
use super::fault::Fault;
use super::objects::{self, drop_object, key_of};
use super::rows::{Names, to_sqlite};
use super::schema::{adapted_table, create_table, has_rows};
use super::writers::Writers;
use crate::{Context, Event};

pub(super) fn apply_snapshot(
    db: &Connection,
    writers: &mut Writers<'_>,
    snapshot: &Transaction<'_>,
    context: &Context,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    writers.clear()?;
    let is_first = !has_rows(db, "_mvcc_log_state")? && !has_rows(db, "_mvcc_log_catalog")?;
    let kept = match_objects(db, snapshot, events)?;
    if context.source_is_encrypted {
        objects::create_indexes_of_empty_tables(db, snapshot)?;
    }
    // Rows that differ go first, so that the unique values they hold are free for the rows that come.
    let mut sweep =
        Sweep { db, unvisited: kept.clone(), current: None, complete: HashSet::new(), removed: 0 };
    if !kept.is_empty() {
        snapshot.for_each_row(|row| {
            if kept.contains_key(&row.table().id()) { sweep.visit(row) } else { Ok(()) }
        })?;
        sweep.finish()?;
    }
    let (mut written, mut lookup) = (0, None::<(TableId, Option<Statement<'_>>)>);
    snapshot.for_each_row(|row| {
        let id = row.table().id();
        if lookup.as_ref().is_none_or(|&(of, _)| of != id) {
            let names = kept.contains_key(&id).then(|| Names::of(db, row.table())).transpose()?;
            let select = names.map(|Names { table, rowid, .. }| {
                db.prepare(&format!("SELECT 1 FROM {table} WHERE {rowid} = ?"))
            });
            lookup = Some((id, select.transpose()?));
        }
        if let Some((_, Some(select))) = &mut lookup
            && (sweep.complete.contains(&id) || select.exists([row.rowid().0])?)
        {
            return Ok(());
        }
        written += 1;
        writers.insert(row)
    })?;
    writers.clear()?;
    if !is_first {
        events.push(Event::Reconciled { written, deleted: sweep.removed });
    }
    objects::complete(db, snapshot, events)
}

/// Drops the source's objects that are gone or defined otherwise, and creates the missing tables. Objects that the
/// user added to the replica stay. Returns the tables that stay and have rows.
fn match_objects(
    db: &Connection,
    snapshot: &Transaction<'_>,
    events: &mut Vec<Event>,
) -> Result<HashMap<TableId, Arc<Table>>, Fault> {
    let trial = Trial::new()?;
    let mut wanted = HashMap::new();
    for object in snapshot.objects() {
        let adapted = if object.table().is_some() {
            adapted_table(&trial, object)?
        } else {
            objects::adapted(object)
        };
        wanted.insert(key_of(object), adapted.sql);
    }
    let recorded = objects::catalog(db)?;
    for (key, (name, sql)) in objects::present(db)? {
        if wanted.get(&key) != Some(&sql)
            && (wanted.contains_key(&key) || recorded.contains_key(&key))
        {
            drop_object(db, key.0, &name)?;
        }
    }
    let (present, mut kept) = (objects::present(db)?, HashMap::new());
    for (object, table) in snapshot.objects().filter_map(|object| Some((object, object.table()?))) {
        if !present.contains_key(&key_of(object)) {
            create_table(db, &trial, object, events)?;
        } else if has_rows(db, table.name())? {
            kept.insert(table.id(), table.clone());
        }
    }
    Ok(kept)
}

/// Deletes the replica's rows that the snapshot lacks or has otherwise.
struct Sweep<'c> {
    db: &'c Connection,
    unvisited: HashMap<TableId, Arc<Table>>,
    current: Option<TableSweep<'c>>,
    /// The tables that need no row written.
    complete: HashSet<TableId>,
    /// Rows that the snapshot lacks.
    removed: u64,
}

struct TableSweep<'c> {
    id: TableId,
    select: Statement<'c>,
    delete_range: Statement<'c>,
    /// The lowest rowid not yet accounted for; `None` after the highest there is.
    next: Option<i64>,
    is_complete: bool,
}

impl<'c> Sweep<'c> {
    fn visit(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        if let Some(table) = self.unvisited.remove(&row.table().id()) {
            self.enter(Some(&table))?;
        }
        let Some(current) = &mut self.current else { return Ok(()) };
        let rowid = row.rowid().0;
        if let Some(next) = current.next.filter(|&next| next < rowid) {
            self.removed += current.delete_range.execute([next, rowid - 1])? as u64;
        }
        current.next = rowid.checked_add(1);
        let mut held = current.select.query([rowid])?;
        let is_same = held.next()?.is_some_and(|held| {
            row.values()
                .into_iter()
                .flatten()
                .enumerate()
                .all(|(slot, value)| held.get_ref(slot) == Ok(to_sqlite(value)))
        });
        drop(held);
        if !is_same {
            current.is_complete = false;
            current.delete_range.execute([rowid, rowid])?;
        }
        Ok(())
    }

    fn enter(&mut self, table: Option<&Table>) -> Result<(), Fault> {
        if let Some(mut done) = self.current.take() {
            if let Some(next) = done.next {
                self.removed += done.delete_range.execute([next, i64::MAX])? as u64;
            }
            self.complete.extend(done.is_complete.then_some(done.id));
        }
        if let Some(table) = table {
            let Names { table: name, rowid, columns } = Names::of(self.db, table)?;
            self.current = Some(TableSweep {
                id: table.id(),
                select: self.db.prepare(&format!(
                    "SELECT {} FROM {name} WHERE {rowid} = ?",
                    columns.join(", ")
                ))?,
                delete_range: self
                    .db
                    .prepare(&format!("DELETE FROM {name} WHERE {rowid} BETWEEN ? AND ?"))?,
                next: Some(i64::MIN),
                is_complete: true,
            });
        }
        Ok(())
    }

    /// The tables that were not visited are empty in the snapshot.
    fn finish(&mut self) -> Result<(), Fault> {
        for table in std::mem::take(&mut self.unvisited).into_values() {
            self.enter(Some(&table))?;
        }
        self.enter(None)
    }
}
