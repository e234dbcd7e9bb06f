//! Makes a portable frame of each page frame, which says the same in rows.

mod compare;
mod objects;
mod tree;

use std::io;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use mvcc_log_format::{
    DatabaseHeader, Op, OpBody, Position as LogPosition, Record, Rowid, TableId, Value,
};
use mvcc_log_reader::{FrameMaker, Input};
use mvcc_log_writer::{Commit, FrameEncoder, KeyLayout, SchemaContext, TableInfo, WriteError};

use self::compare::Comparison;
pub(crate) use self::compare::Hints;
use self::objects::{Object, Objects, SchemaChange, each_shown};
use self::tree::{Shared, Side};
use super::{Replay, is_by_sqlite};
use crate::database::header::SCHEMA_COOKIE;
use crate::options::SqlReader;
use crate::{ErrorKind, HeaderValues, HistoryError, HistoryOptions, SchemaEntry, Snapshot, lock};

/// A snapshot's schema as a consumer has it.
pub(crate) fn shown(
    snapshot: &Snapshot,
    sql: SqlReader,
) -> Result<Arc<[SchemaEntry]>, HistoryError> {
    let entries = each_shown(&snapshot.base.schema, snapshot.image.is_by_sqlite()?, sql);
    Ok(entries.into_iter().flatten().collect())
}

/// The rows of the commits after the place of a [`Replay`].
pub(crate) struct Rows {
    replay: Replay,
    shared: Shared,
    schema: Objects,
    names: Names,
    /// Shared with the next generation, which takes them over.
    hints: Arc<Mutex<Hints>>,
    commit: Commit,
    encoder: FrameEncoder,
}

/// Each table's name, the places of its key in its records, and whether that is the rowid.
#[derive(Default)]
struct Names(HashMap<TableId, (String, (Vec<usize>, bool))>);

impl SchemaContext for Names {
    fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
        let (name, (key, is_rowid)) = self.0.get(&id)?;
        let layout = if *is_rowid { KeyLayout::RowidAlias } else { KeyLayout::Slots(key) };
        Some(TableInfo::new(name, layout))
    }
}

impl Rows {
    /// `now` is the replay's snapshot.
    pub(crate) fn input(
        replay: Replay,
        now: &Snapshot,
        hints: Arc<Mutex<Hints>>,
        options: &HistoryOptions,
    ) -> Result<Input<'static>, HistoryError> {
        let is_by_sqlite = now.image.is_by_sqlite()?;
        let shared = Shared {
            sealer: now.image.sealer().cloned(),
            depth_limit: options.btree_depth,
            row_limit: options.reader.limits.op,
            cached: Default::default(),
        };
        let [side, _] = sides(&replay, &shared)?;
        let schema = Objects::new(&now.base.schema, side, is_by_sqlite, options.sql)?;
        let (commit, encoder) = (Commit::portable(Default::default()), FrameEncoder::new(None));
        let mut rows =
            Self { replay, shared, schema, names: Names::default(), hints, commit, encoder };
        rows.settle_schema();
        Ok(Input::made(rows))
    }

    /// From now on, the present schema is the one before the next commit.
    fn settle_schema(&mut self) {
        self.schema.tables.iter_mut().for_each(|table| table.old_root = Some(table.root));
        self.names.0.clear();
        lock(&self.hints).tables.clear();
    }

    /// Puts the ops of the frame that the replay has read into the commit. Returns whether the schema has changed.
    fn describe(&mut self) -> Result<bool, HistoryError> {
        let sides = sides(&self.replay, &self.shared)?;
        let [old_first, new_first] = [sides[0].page(1)?, sides[1].page(1)?];
        let refused = refusal(&self.replay.path);
        let is_same = |part: std::ops::Range<usize>| old_first[part.clone()] == new_first[part];
        let has_same_schema = Arc::ptr_eq(&old_first, &new_first)
            || (is_same(SCHEMA_COOKIE..SCHEMA_COOKIE + 4)
                && is_same(DatabaseHeader::LEN..sides[1].usable_len));
        let mut change = SchemaChange::default();
        if !has_same_schema {
            change = self.schema.follow(sides, is_by_sqlite(&new_first))?;
            lock(&self.hints).tables.clear();
            write_schema(&mut self.commit, &change.earlier, &self.schema.all).map_err(&refused)?;
        }
        let SchemaChange { earlier, overflow_pages, narrowed } = change;
        let (commit, names, schema) = (&mut self.commit, &mut self.names, &self.schema);
        let mut visit = |table: usize, rowid, old: Option<&[u8]>, new: Option<&[u8]>| {
            let Some(shown) = &schema.all[schema.tables[table].object].shown else { return Ok(()) };
            let Some(id) = shown.id() else { return Ok(()) };
            let (_, (key, is_rowid)) = names.0.entry(id).or_insert_with(|| {
                // A row that goes has the columns from before the commit.
                let before = shown_of(&earlier).find(|it| it.rowid == shown.rowid);
                (shown.name.clone(), (schema.sql.key_of)(before.unwrap_or(shown)))
            });
            let parse = |row| {
                Record::parse(row).map_err(|cause| {
                    sides[1].corrupt(1, format!("row {rowid} of {:?}: {cause}", shown.name))
                })
            };
            // Turso's DROP COLUMN stores the rowid in its alias, where nothing reads it, and VACUUM takes it out again.
            if let (Some(old), Some(new), true) = (old, new, *is_rowid && !has_same_schema)
                && !narrowed.contains(&table)
                && differ_only_at(key[0], parse(old)?, parse(new)?)
            {
                return Ok(());
            }
            if let Some(old) = old {
                commit.delete_row(id, Rowid(rowid), parse(old)?, names).map_err(&refused)?;
            }
            new.map_or(Ok(()), |new| {
                commit.upsert_row(id, Rowid(rowid), parse(new)?).map_err(&refused)
            })
        };
        let schema_pages = (!has_same_schema).then_some(&overflow_pages[..]);
        Comparison::new(sides, &schema.tables, &mut lock(&self.hints)).run(
            schema_pages,
            &narrowed,
            &mut visit,
        )?;
        if HeaderValues::of(&old_first) != HeaderValues::of(&new_first) {
            let header = DatabaseHeader::parse(&new_first[..DatabaseHeader::LEN])
                .map_err(|cause| sides[1].corrupt(1, cause))?;
            commit.push(Op::new(TableId::NONE, OpBody::Header(header))).map_err(&refused)?;
        }
        Ok(!has_same_schema)
    }

    fn next(
        &mut self,
        at: LogPosition,
        out: &mut Vec<u8>,
    ) -> Result<Option<LogPosition>, HistoryError> {
        let Some((commit_ts, end)) = self.replay.read_frame()? else { return Ok(None) };
        self.commit.restart(commit_ts);
        let has_new_schema = self.describe()?;
        let frame = self.encoder.encode(&self.commit, &self.names, at);
        out.extend_from_slice(frame.map_err(refusal(&self.replay.path))?.bytes);
        if has_new_schema {
            self.settle_schema();
        }
        self.replay.apply().map(|()| Some(end))
    }
}

impl FrameMaker for Rows {
    fn start(&self) -> Option<LogPosition> {
        self.replay.position.log()
    }

    fn make(&mut self, at: LogPosition, out: &mut Vec<u8>) -> io::Result<Option<LogPosition>> {
        // After a failure the replay is in the middle of a frame.
        if self.replay.position.log() != Some(at) {
            let (path, cause) = (&self.replay.path, "reading it has failed");
            let error = HistoryError::new(ErrorKind::Busy, path, cause, "try again");
            return Err(io::Error::other(error));
        }
        self.next(at, out).map_err(io::Error::other)
    }
}

fn differ_only_at(place: usize, old: Record<'_>, new: Record<'_>) -> bool {
    let is_same = |(at, pair)| match pair {
        (Value::Real(old), Value::Real(new)) => f64::to_bits(old) == new.to_bits(),
        (old, new) => at == place || old == new,
    };
    old.values().count() == new.values().count()
        && old.values().zip(new.values()).enumerate().all(is_same)
}

/// The database before and after the frame that the replay has read.
fn sides<'a>(replay: &'a Replay, shared: &'a Shared) -> Result<[Side<'a>; 2], HistoryError> {
    let Replay { path, pages, written, next_count, .. } = replay;
    let before =
        Side { path, shared, pages, written: None, page_count: pages.page_count, usable_len: 0 };
    let after = Side { written: Some(written), page_count: *next_count, ..before };
    let measured = |side: Side<'a>| {
        side.page(1)
            .map(|first| Side { usable_len: pages.page_size - usize::from(first[20]), ..side })
    };
    Ok([measured(before)?, measured(after)?])
}

fn shown_of(objects: &[Object]) -> impl Iterator<Item = &SchemaEntry> {
    objects.iter().filter_map(|object| object.shown.as_ref())
}

fn write_schema(commit: &mut Commit, old: &[Object], new: &[Object]) -> Result<(), WriteError> {
    let [before, after] =
        [old, new].map(|objects| HashMap::from_iter(shown_of(objects).map(|it| (it.rowid, it))));
    let (mut record, no_names) = (Vec::new(), Names::default());
    for entry in shown_of(old).filter(|it| after.get(&it.rowid) != Some(it)) {
        record.clear();
        commit.delete_row(TableId::SCHEMA, entry.rowid, entry.encode(&mut record), &no_names)?;
    }
    for entry in shown_of(new).filter(|it| before.get(&it.rowid) != Some(it)) {
        record.clear();
        commit.upsert_row(TableId::SCHEMA, entry.rowid, entry.encode(&mut record))?;
    }
    Ok(())
}

fn refusal(path: &std::path::Path) -> impl Fn(WriteError) -> HistoryError {
    move |cause| {
        let cause = format!("a commit's rows cannot be told: {cause}");
        HistoryError::new(ErrorKind::Corrupt, path, cause, "restore to an earlier point")
    }
}
