//! Brings the replica to a snapshot, writing only what differs. For an empty replica that is a plain load.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mvcc_log_cdc::{ObjectKind, RowAction, RowChange, Rowid, Table, TableId, Transaction};
use rusqlite::{Connection, Statement};

use super::additions::{Definition, Rows};
use super::held::{Held, select_all};
use super::objects::{self, key_of};
use super::oldest;
use super::rows::{Names, Row};
use super::schema::{Tables, adapted, is_adaptation};
use super::sql::has_rows;
use super::writers::Writers;
use crate::Event;
use crate::error::Fault;
use crate::merge::{self, Verdict};

/// Rows that differ are held up to this length, twice a log's at the default threshold. More take a second pass.
const MAX_WANTED_LEN: usize = 8 << 20;
const ROW_OVERHEAD: usize = 48;

pub(super) fn apply_snapshot(
    mut tables: Tables<'_>,
    writers: &mut Writers,
    snapshot: &Transaction<'_>,
    source_is_encrypted: bool,
) -> Result<(), Fault> {
    let db = tables.db;
    let is_first = !has_rows(db, "_mvcc_log_state")? && !has_rows(db, "_mvcc_log_catalog")?;
    let kept = match_objects(&mut tables, snapshot)?;
    // Rows that differ are deleted and written again, and the source may have numbered them anew.
    tables.additions.watch(db, Rows::Copied)?;
    let events = tables.events;
    if source_is_encrypted {
        objects::create_indexes_of_empty_tables(db, snapshot)?;
    }
    // Rows that differ go first, so that the unique values they hold are free for the rows that come.
    let pruned = if kept.is_empty() { Pruned::default() } else { prune(db, snapshot, &kept)? };
    let written = match &pruned.wanted {
        Some(Wanted { rows, .. }) => {
            for (table, rowid, record) in rows {
                writers.add(db, table, RowAction::Insert, Row { rowid: *rowid, record })?;
            }
            rows.len() as u64
        }
        None => write_missing(db, writers, snapshot, &kept, &pruned.complete)?,
    };
    writers.clear(db)?;
    if !is_first {
        events.push(Event::Reconciled { written, deleted: pruned.extra });
    }
    objects::complete(db, snapshot, false, events)
}

/// Writes each row whose rowid the replica lacks, and counts them.
fn write_missing(
    db: &Connection,
    writers: &mut Writers,
    snapshot: &Transaction<'_>,
    kept: &HashMap<TableId, Arc<Table>>,
    complete: &HashSet<TableId>,
) -> Result<u64, Fault> {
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
            && (complete.contains(&id) || select.exists([row.rowid().0])?)
        {
            return Ok(());
        }
        written += 1;
        writers.add(db, row.table(), RowAction::Insert, Row::of(row))
    })?;
    Ok(written)
}

/// Drops the source's objects that are gone or defined otherwise, and creates the missing tables. Returns the
/// tables that stay and have rows.
fn match_objects(
    tables: &mut Tables<'_>,
    snapshot: &Transaction<'_>,
) -> Result<HashMap<TableId, Arc<Table>>, Fault> {
    let db = tables.db;
    let mut wanted = HashMap::new();
    for object in snapshot.objects() {
        wanted.insert(key_of(object), (object, adapted(&tables.trial, object)?.sql));
    }
    let recorded = objects::catalog(db)?;
    for (key, held) in objects::present(db)? {
        let Some(source) = recorded.get(&key).filter(|source| !source.left_out) else { continue };
        let base = match key.0 {
            ObjectKind::Table => {
                Definition::of(&held.sql, source.sql.as_deref().unwrap_or_default()).base
            }
            _ => held.sql,
        };
        // An earlier version may have made what SQLite 3.40 cannot read.
        let stays = wanted.get(&key).is_some_and(|(object, sql)| is_adaptation(&base, object, sql))
            && oldest::check(&base).is_ok();
        if !stays {
            tables.drop_object(key.0, &held.name)?;
        }
    }
    for object in snapshot.objects() {
        if recorded.get(&key_of(object)).is_none_or(|known| known.sql.as_deref() != object.sql()) {
            tables.additions.make_room(db, object)?;
        }
    }
    let (present, mut kept) = (objects::present(db)?, HashMap::new());
    for (object, table) in snapshot.objects().filter_map(|object| Some((object, object.table()?))) {
        if !present.contains_key(&key_of(object)) {
            tables.create(object)?;
        } else if has_rows(db, table.name())? {
            kept.insert(table.id(), table.clone());
        }
    }
    Ok(kept)
}

#[derive(Default)]
struct Pruned {
    /// The tables that need no row written.
    complete: HashSet<TableId>,
    /// How many rows the snapshot lacks.
    extra: u64,
    /// All the rows that are to be written, unless there are too many to hold.
    wanted: Option<Wanted>,
}

#[derive(Default)]
struct Wanted {
    rows: Vec<(Arc<Table>, Rowid, Vec<u8>)>,
    len: usize,
}

impl Pruned {
    fn want(&mut self, row: &RowChange<'_>) {
        let Some(wanted) = &mut self.wanted else { return };
        let Row { rowid, record } = Row::of(row);
        wanted.len += record.len() + ROW_OVERHEAD;
        if wanted.len > MAX_WANTED_LEN {
            self.wanted = None;
        } else {
            wanted.rows.push((row.table().clone(), rowid, record.to_vec()));
        }
    }
}

/// Deletes the rows of `tables` that the snapshot lacks or has otherwise.
fn prune(
    db: &Connection,
    snapshot: &Transaction<'_>,
    tables: &HashMap<TableId, Arc<Table>>,
) -> Result<Pruned, Fault> {
    let mut pruned = Pruned { wanted: Some(Wanted::default()), ..Pruned::default() };
    let selects = tables.values().map(|table| Ok((table, select_all(db, table)?)));
    let mut selects = selects.collect::<Result<Vec<_>, Fault>>()?;
    let mut unvisited: HashMap<_, _> =
        selects.iter_mut().map(|(table, select)| (table.id(), (&**table, select))).collect();
    let mut current: Option<(Held<'_>, Pruner<'_>)> = None;
    snapshot.for_each_row(|row| {
        let id = row.table().id();
        if current.as_ref().is_none_or(|(_, pruner)| pruner.table != id) {
            if let Some((held, pruner)) = current.take() {
                pruner.finish(held, &mut pruned)?;
            }
            if let Some((table, select)) = unvisited.remove(&id) {
                current = Some((Held::new(select)?, Pruner::new(db, table)?));
            }
        }
        let mut is_held = false;
        if let Some((held, pruner)) = &mut current {
            let values = row.values().into_iter().flatten();
            merge::compare_up_to(held, row.rowid(), values, |verdict, rowid| {
                is_held = verdict == Verdict::Same;
                pruner.take(verdict, rowid)
            })?;
        }
        if !is_held {
            pruned.want(row);
        }
        Ok::<_, Fault>(())
    })?;
    if let Some((held, pruner)) = current {
        pruner.finish(held, &mut pruned)?;
    }
    // These are empty in the snapshot.
    for (table, select) in unvisited.into_values() {
        Pruner::new(db, table)?.finish(Held::new(select)?, &mut pruned)?;
    }
    Ok(pruned)
}

/// Deletes one table's rows that differ, each unbroken run of them with one statement.
struct Pruner<'c> {
    table: TableId,
    delete_range: Statement<'c>,
    /// The first and last rowid of the run that is not deleted yet.
    run: Option<[i64; 2]>,
    is_complete: bool,
    extra: u64,
}

impl<'c> Pruner<'c> {
    fn new(db: &'c Connection, table: &Table) -> Result<Self, Fault> {
        let Names { table: name, rowid, .. } = Names::of(db, table)?;
        let delete_range =
            db.prepare(&format!("DELETE FROM {name} WHERE {rowid} BETWEEN ? AND ?"))?;
        Ok(Self { table: table.id(), delete_range, run: None, is_complete: true, extra: 0 })
    }

    fn take(&mut self, verdict: Verdict, Rowid(rowid): Rowid) -> Result<(), Fault> {
        self.is_complete &= matches!(verdict, Verdict::Same | Verdict::Extra);
        self.extra += u64::from(verdict == Verdict::Extra);
        match verdict {
            Verdict::Same => self.delete_run()?,
            Verdict::Extra | Verdict::Changed => self.run.get_or_insert([rowid; 2])[1] = rowid,
            Verdict::Missing => {}
        }
        Ok(())
    }

    fn delete_run(&mut self) -> rusqlite::Result<()> {
        self.run.take().map_or(Ok(()), |run| self.delete_range.execute(run).map(drop))
    }

    fn finish(mut self, mut held: Held<'_>, pruned: &mut Pruned) -> Result<(), Fault> {
        merge::compare_rest(&mut held, |verdict, rowid| self.take(verdict, rowid))?;
        self.delete_run()?;
        pruned.complete.extend(self.is_complete.then_some(self.table));
        pruned.extra += self.extra;
        Ok(())
    }
}
