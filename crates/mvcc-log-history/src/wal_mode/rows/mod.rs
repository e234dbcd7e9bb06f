//! Makes a portable frame of each page frame, which says the same in rows.

mod compare;
mod objects;
mod tree;

use std::io;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use mvcc_log_format::{
    DatabaseHeader, ObjectKind, Op, OpBody, Position as LogPosition, Record, Rowid, TableId, Value,
};
use mvcc_log_reader::{FrameMaker, Input};
use mvcc_log_writer::{Commit, FrameEncoder, KeyLayout, SchemaContext, TableInfo};

pub(crate) use self::compare::Hints;
use self::compare::{Comparison, Roots};
use self::objects::{Object, lineage, read_schema, shadows};
use self::tree::{Shared, Side};
use super::{Replay, is_by_sqlite};
use crate::options::SqlReader;
use crate::{ErrorKind, HeaderValues, HistoryError, HistoryOptions, SchemaEntry, Snapshot, lock};

/// In the header, the count that each change of the schema raises.
const SCHEMA_COOKIE: std::ops::Range<usize> = 40..44;

/// Each entry as a consumer has it; `None` for the tables that hold the data of virtual ones.
fn each_shown(
    schema: &[SchemaEntry],
    is_by_sqlite: bool,
    sql: SqlReader,
) -> Vec<Option<SchemaEntry>> {
    let show = |entry: &SchemaEntry| {
        let own = entry.sql.as_deref().filter(|_| is_by_sqlite && entry.kind == ObjectKind::Table);
        SchemaEntry { sql: own.and_then(sql.from_sqlite).or(entry.sql.clone()), ..entry.clone() }
    };
    let entries = schema.iter().zip(shadows(schema));
    entries.map(|(entry, is_shadow)| (!is_shadow).then(|| show(entry))).collect()
}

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
    objects: Vec<Object>,
    /// The tables that have rowids: the index of each one's object, and its root page.
    tables: (Vec<usize>, Vec<Roots>),
    /// The highest rowid and root page that an object has been shown with.
    highest: (i64, i64),
    names: Names,
    sql: SqlReader,
    /// The next generation takes them over.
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
        Some(TableInfo::new(
            name,
            if *is_rowid { KeyLayout::RowidAlias } else { KeyLayout::Slots(key) },
        ))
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
        let schema = &now.base.schema;
        let shown = each_shown(schema, now.image.is_by_sqlite()?, options.sql);
        let as_object = |(stored, shown)| Object { stored, shown };
        let highest = |of: fn(&SchemaEntry) -> i64| schema.iter().map(of).max().unwrap_or(0).max(1);
        let (depth_limit, row_limit) = (options.btree_depth, options.reader.limits.op);
        let mut rows = Self {
            replay,
            shared: Shared {
                sealer: now.image.sealer().cloned(),
                depth_limit,
                row_limit,
                cached: Default::default(),
            },
            objects: schema.iter().cloned().zip(shown).map(as_object).collect(),
            tables: Default::default(),
            highest: (highest(|it| it.rowid.0), highest(|it| it.root_page)),
            names: Names::default(),
            sql: options.sql,
            hints,
            commit: Commit::portable(Default::default()),
            encoder: FrameEncoder::new(None),
        };
        let [side, _] = sides(&rows.replay, &rows.shared)?;
        rows.tables = tables_of(&rows.objects, side, |index| {
            Some(rows.objects[index].stored.root_page as u32)
        })?;
        rows.settle_schema();
        Ok(Input::made(rows))
    }

    /// From now on, the present schema is the one before the next commit.
    fn settle_schema(&mut self) {
        self.tables.1.iter_mut().for_each(|(old, new)| *old = Some(*new));
        self.names.0.clear();
        lock(&self.hints).tables.clear();
    }

    /// Puts the ops of the frame that the replay has read into the commit. Returns whether the schema has changed.
    fn describe(&mut self) -> Result<bool, HistoryError> {
        let sides = sides(&self.replay, &self.shared)?;
        let [old_first, new_first] = [sides[0].page(1)?, sides[1].page(1)?];
        let (refused, mut explained) = (refusal(&self.replay.path), None);
        let is_same = |part: std::ops::Range<usize>| old_first[part.clone()] == new_first[part];
        let (mut earlier, mut narrowed) = (Vec::new(), Vec::new());
        let has_same_schema = Arc::ptr_eq(&old_first, &new_first)
            || (is_same(SCHEMA_COOKIE) && is_same(DatabaseHeader::LEN..sides[1].usable_len));
        if !has_same_schema {
            let pages = explained.insert(Vec::new());
            let entries = read_schema(sides[1], |page| pages.push(page))?;
            let origins = lineage(&self.objects, &entries, sides)?;
            earlier = std::mem::take(&mut self.objects);
            let shown = each_shown(&entries, is_by_sqlite(&new_first), self.sql);
            for ((stored, shown), origin) in entries.iter().zip(shown).zip(&origins) {
                let (rowid, root_page) =
                    origin.and_then(|it| earlier[it].shown.as_ref()).map_or_else(
                        || {
                            self.highest = (self.highest.0 + 1, self.highest.1 + 1);
                            // A negative root page says that the generation's image does not have it.
                            (
                                Rowid(self.highest.0),
                                if stored.root_page == 0 { 0 } else { -self.highest.1 },
                            )
                        },
                        |shown| (shown.rowid, shown.root_page),
                    );
                let shown = shown.map(|shown| SchemaEntry { rowid, root_page, ..shown });
                self.objects.push(Object { stored: stored.clone(), shown });
            }
            let old_root = |index: usize| {
                let old =
                    origins[index].filter(|&it| self.tables.0.contains(&it)).map(|it| &earlier[it]);
                old.filter(|old| old.shown.is_some() == self.objects[index].shown.is_some())
                    .map(|old| old.stored.root_page as u32)
            };
            self.tables = tables_of(&self.objects, sides[1], old_root)?;
            let has_lost_column = |&table: &usize| {
                let (index, count) = (self.tables.0[table], self.sql.column_count);
                let (old, new) = (origins[index].map(|it| &earlier[it].stored), &entries[index]);
                old.is_some_and(|old| old.sql != new.sql && count(new) < count(old))
            };
            narrowed.extend((0..self.tables.0.len()).filter(has_lost_column));
            lock(&self.hints).tables.clear();
            write_schema(&mut self.commit, &earlier, &self.objects).map_err(&refused)?;
        }
        let (commit, names, key_of) = (&mut self.commit, &mut self.names, self.sql.key_of);
        let mut visit = |table: usize, rowid, old: Option<&[u8]>, new: Option<&[u8]>| {
            let Some((shown, id)) = self.objects[self.tables.0[table]]
                .shown
                .as_ref()
                .and_then(|it| Some((it, it.id()?)))
            else {
                return Ok(());
            };
            let (_, (key, is_rowid)) = names.0.entry(id).or_insert_with(|| {
                // A row that goes has the columns from before the commit.
                let before = earlier
                    .iter()
                    .filter_map(|it| it.shown.as_ref())
                    .find(|it| it.rowid == shown.rowid);
                (shown.name.clone(), key_of(before.unwrap_or(shown)))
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
        Comparison::new(sides, &self.tables.1, &mut lock(&self.hints)).run(
            explained.as_deref(),
            &narrowed,
            &mut visit,
        )?;
        if HeaderValues::of(&old_first) != HeaderValues::of(&new_first) {
            let header = DatabaseHeader::parse(&new_first[..DatabaseHeader::LEN])
                .map_err(|cause| sides[1].corrupt(1, cause))?;
            commit.push(Op::new(TableId::NONE, OpBody::Header(header))).map_err(&refused)?;
        }
        Ok(explained.is_some())
    }

    fn next(
        &mut self,
        at: LogPosition,
        out: &mut Vec<u8>,
    ) -> Result<Option<LogPosition>, HistoryError> {
        let Some((commit_ts, end)) = self.replay.read_frame()? else { return Ok(None) };
        self.commit.restart(commit_ts);
        let has_new_schema = self.describe()?;
        out.extend_from_slice(
            self.encoder
                .encode(&self.commit, &self.names, at)
                .map_err(refusal(&self.replay.path))?
                .bytes,
        );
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
            return Err(io::Error::other(HistoryError::new(
                ErrorKind::Busy,
                &self.replay.path,
                "reading it has failed",
                "try again",
            )));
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

fn sides<'a>(replay: &'a Replay, shared: &'a Shared) -> Result<[Side<'a>; 2], HistoryError> {
    let Replay { path, pages, written, next_count, .. } = replay;
    let before =
        Side { path, shared, pages, written: None, page_count: pages.page_count, usable_len: 0 };
    let after = Side { written: Some(written), page_count: *next_count, ..before };
    let measured = |side: Side<'a>| {
        Ok::<_, HistoryError>(Side {
            usable_len: pages.page_size - usize::from(side.page(1)?[20]),
            ..side
        })
    };
    Ok([measured(before)?, measured(after)?])
}

/// The tables with rowids among `objects`, each with the root page that `old_root` gives for before.
fn tables_of(
    objects: &[Object],
    side: Side<'_>,
    old_root: impl Fn(usize) -> Option<u32>,
) -> Result<(Vec<usize>, Vec<Roots>), HistoryError> {
    let mut tables = (Vec::new(), Vec::new());
    for (index, Object { stored, .. }) in objects.iter().enumerate() {
        let Ok(root @ 1..) = u32::try_from(stored.root_page) else { continue };
        let may_lack_rowids =
            || stored.sql.as_ref().is_some_and(|sql| sql.to_ascii_uppercase().contains("WITHOUT"));
        let is_index = || {
            Ok::<_, HistoryError>(
                side.as_node(root, side.page(root)?).is_some_and(|node| !node.kind.is_table),
            )
        };
        if stored.kind == ObjectKind::Table && !(may_lack_rowids() && is_index()?) {
            tables.0.push(index);
            tables.1.push((old_root(index), root));
        }
    }
    Ok(tables)
}

fn write_schema(
    commit: &mut Commit,
    old: &[Object],
    new: &[Object],
) -> Result<(), mvcc_log_writer::WriteError> {
    let shown = |objects| <[Object]>::iter(objects).filter_map(|object| object.shown.as_ref());
    let [before, after] =
        [old, new].map(|objects| HashMap::from_iter(shown(objects).map(|it| (it.rowid, it))));
    let mut record = Vec::new();
    for entry in shown(old).filter(|it| after.get(&it.rowid) != Some(it)) {
        record.clear();
        commit.delete_row(
            TableId::SCHEMA,
            entry.rowid,
            entry.encode(&mut record),
            &Names::default(),
        )?;
    }
    for entry in shown(new).filter(|it| before.get(&it.rowid) != Some(it)) {
        record.clear();
        commit.upsert_row(TableId::SCHEMA, entry.rowid, entry.encode(&mut record))?;
    }
    Ok(())
}

fn refusal(path: &std::path::Path) -> impl Fn(mvcc_log_writer::WriteError) -> HistoryError {
    move |cause| {
        HistoryError::new(
            ErrorKind::Corrupt,
            path,
            format!("a commit's rows cannot be told: {cause}"),
            "restore to an earlier point",
        )
    }
}
