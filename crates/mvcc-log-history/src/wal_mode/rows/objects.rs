//! Follows `sqlite_schema` through a commit: which object became which.
//!
//! VACUUM and auto-vacuum give objects other rowids and root pages. A consumer sees neither change, since each keeps the
//! numbers that it had when the stream entered the generation, as it does in MVCC mode until a checkpoint.

use foldhash::HashMap;
use mvcc_log_format::{ObjectKind, Record, Rowid};

use super::compare::Table;
use super::tree::Side;
use crate::{HistoryError, SchemaEntry, SqlReader};

/// What the modules of SQLite and of sqlite-vec add to a virtual table's name for the tables that hold its data.
const SHADOWS: [(&str, &[&str]); 4] = [
    ("fts5", &["data", "idx", "content", "docsize", "config"]),
    ("fts3 fts4", &["content", "segments", "segdir", "docsize", "stat"]),
    ("rtree rtree_i32 geopoly", &["node", "parent", "rowid"]),
    (
        "vec0",
        &[
            "info",
            "chunks",
            "rowids",
            "auxiliary",
            "vector_chunks",
            "metadatachunks",
            "metadatatext",
        ],
    ),
];

pub(super) struct Object {
    /// As the database has it.
    stored: SchemaEntry,
    /// As a consumer has it; `None` for what belongs to a virtual table.
    pub(super) shown: Option<SchemaEntry>,
}

/// The schema's objects, as they are stored and as a consumer has them.
pub(super) struct Objects {
    pub(super) all: Vec<Object>,
    pub(super) tables: Vec<Table>,
    /// The highest rowid and root page that an object has been shown with.
    highest_rowid: i64,
    highest_root: i64,
    pub(super) sql: SqlReader,
}

/// What a commit has done to the schema.
#[derive(Default)]
pub(super) struct SchemaChange {
    pub(super) earlier: Vec<Object>,
    /// The overflow pages of the new schema's rows.
    pub(super) overflow_pages: Vec<u32>,
    /// The indexes of the tables that have lost a column.
    pub(super) narrowed: Vec<usize>,
}

impl Objects {
    /// The objects of `schema`, whose pages `side` has.
    pub(super) fn new(
        schema: &[SchemaEntry],
        side: Side<'_>,
        is_by_sqlite: bool,
        sql: SqlReader,
    ) -> Result<Self, HistoryError> {
        let pairs = schema.iter().cloned().zip(each_shown(schema, is_by_sqlite, sql));
        let all: Vec<_> = pairs.map(|(stored, shown)| Object { stored, shown }).collect();
        let highest = |of: fn(&SchemaEntry) -> i64| schema.iter().map(of).max().unwrap_or(0).max(1);
        let (highest_rowid, highest_root) = (highest(|it| it.rowid.0), highest(|it| it.root_page));
        Ok(Self { tables: tables_of(&all, side, |_| None)?, all, highest_rowid, highest_root, sql })
    }

    /// Moves on to the schema after a commit that has changed it.
    pub(super) fn follow(
        &mut self,
        sides: [Side<'_>; 2],
        is_by_sqlite: bool,
    ) -> Result<SchemaChange, HistoryError> {
        let mut overflow_pages = Vec::new();
        let entries = read_schema(sides[1], |page| overflow_pages.push(page))?;
        let origins = lineage(&self.all, &entries, sides)?;
        let earlier = std::mem::take(&mut self.all);
        let shown = each_shown(&entries, is_by_sqlite, self.sql);
        for ((stored, shown), origin) in entries.iter().zip(shown).zip(&origins) {
            let (rowid, root_page) = match origin.and_then(|it| earlier[it].shown.as_ref()) {
                Some(before) => (before.rowid, before.root_page),
                None => {
                    self.highest_rowid += 1;
                    self.highest_root += 1;
                    // A negative root page says that the generation's image does not have it.
                    let root_page = if stored.root_page == 0 { 0 } else { -self.highest_root };
                    (Rowid(self.highest_rowid), root_page)
                }
            };
            let shown = shown.map(|shown| SchemaEntry { rowid, root_page, ..shown });
            self.all.push(Object { stored: stored.clone(), shown });
        }
        let old_root = |object: usize| {
            let origin =
                origins[object].filter(|&it| self.tables.iter().any(|table| table.object == it));
            let old = &earlier[origin?];
            (old.shown.is_some() == self.all[object].shown.is_some())
                .then_some(old.stored.root_page as u32)
        };
        self.tables = tables_of(&self.all, sides[1], old_root)?;
        let has_lost_column = |&table: &usize| {
            let (object, count) = (self.tables[table].object, self.sql.column_count);
            let (old, new) = (origins[object].map(|it| &earlier[it].stored), &entries[object]);
            old.is_some_and(|old| old.sql != new.sql && count(new) < count(old))
        };
        let narrowed = (0..self.tables.len()).filter(has_lost_column).collect();
        Ok(SchemaChange { earlier, overflow_pages, narrowed })
    }
}

/// The tables with rowids among `objects`, each with the root page that `old_root` gives for before.
fn tables_of(
    objects: &[Object],
    side: Side<'_>,
    old_root: impl Fn(usize) -> Option<u32>,
) -> Result<Vec<Table>, HistoryError> {
    let mut tables = Vec::new();
    for (object, Object { stored, .. }) in objects.iter().enumerate() {
        let Ok(root @ 1..) = u32::try_from(stored.root_page) else { continue };
        let is_index = |page| side.as_node(root, page).is_some_and(|node| !node.kind.is_table);
        if stored.kind == ObjectKind::Table
            && !(stored.may_lack_rowids() && is_index(side.page(root)?))
        {
            tables.push(Table { object, old_root: old_root(object), root });
        }
    }
    Ok(tables)
}

/// Each entry as a consumer has it; `None` for the tables that hold the data of virtual ones.
pub(super) fn each_shown(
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

fn read_schema(
    side: Side<'_>,
    mut note: impl FnMut(u32),
) -> Result<Vec<SchemaEntry>, HistoryError> {
    let (mut entries, mut row) = (Vec::new(), Vec::new());
    side.for_each_cell(1, |node, cell| {
        side.gather(node, cell, &mut row, &mut note)?;
        let entry =
            Record::parse(&row).and_then(|record| SchemaEntry::parse(Rowid(cell.rowid), record));
        let corrupt = |cause| side.corrupt(node.number, format!("row {}: {cause}", cell.rowid));
        entries.push(entry.map_err(corrupt)?);
        Ok(())
    })?;
    Ok(entries)
}

/// For each entry, whether it holds or indexes the data of a virtual table.
fn shadows(entries: &[SchemaEntry]) -> Vec<bool> {
    let mut names = Vec::new();
    for table in entries.iter().filter(|it| it.kind == ObjectKind::Table && it.root_page == 0) {
        let sql = table.sql.as_deref().unwrap_or_default();
        let words = words(sql);
        let module = words.iter().skip_while(|word| *word != "using").nth(1);
        let known = SHADOWS.iter().filter(|(modules, _)| {
            modules.split(' ').any(|it| Some(it) == module.map(String::as_str))
        });
        // With this option a full-text index has no content of its own, so a table of that name is the user's.
        let sql = String::from_iter(sql.to_ascii_lowercase().split_whitespace());
        let has_own_content = !sql.contains(",content=") && !sql.contains("(content=");
        names.extend(
            known
                .flat_map(|(_, ends)| *ends)
                .filter(|&&end| has_own_content || end != "content")
                .map(|end| format!("{}_{end}", table.name).to_ascii_lowercase()),
        );
    }
    let is_shadow = |entry: &SchemaEntry| {
        let table = entry.table_name.to_ascii_lowercase();
        let numbered = table.trim_end_matches(|it: char| it.is_ascii_digit());
        names.iter().any(|name| {
            *name == table
                || (name == numbered && (name.ends_with("chunks") || name.ends_with("text")))
        })
    };
    entries.iter().map(|entry| !names.is_empty() && is_shadow(entry)).collect()
}

/// The words of some SQL, in lower case and with no quotes or signs.
fn words(sql: &str) -> Vec<String> {
    let words = sql.split(|it: char| !it.is_alphanumeric() && it != '_');
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// For each of the `new` entries, the index of the old object that it goes on from.
fn lineage(
    old: &[Object],
    new: &[SchemaEntry],
    sides: [Side<'_>; 2],
) -> Result<Vec<Option<usize>>, HistoryError> {
    let old = Vec::from_iter(old.iter().map(|object| &object.stored));
    let by_rowid = HashMap::from_iter(old.iter().enumerate().map(|(index, it)| (it.rowid, index)));
    let by_definition =
        HashMap::from_iter(old.iter().enumerate().map(|(index, it)| (it.definition(), index)));
    let in_place = |entry: &SchemaEntry| {
        by_rowid.get(&entry.rowid).copied().filter(|&it| old[it].kind == entry.kind)
    };
    let has_tree = |entry: &SchemaEntry| entry.kind == ObjectKind::Table && entry.root_page > 0;
    let (mut origins, mut is_taken) = (vec![None; new.len()], vec![false; old.len()]);
    let is_written = |page: i64| sides[1].written.is_some_and(|it| it.contains(page as u32));
    // A dropped table's rowid and root page can pass to a new one in the same commit. That writes the root page.
    // So tables are matched first by a root page that was not written, then by definition, and last by likeness.
    for round in 0..3 {
        for (entry, origin) in
            new.iter().zip(&mut origins).filter(|(it, origin)| has_tree(it) && origin.is_none())
        {
            let same_root =
                in_place(entry).filter(|&it| old[it].root_page == entry.root_page && !is_taken[it]);
            *origin = match (round, same_root) {
                (0, _) => same_root.filter(|_| !is_written(entry.root_page)),
                (1, _) => {
                    by_definition.get(&entry.definition()).copied().filter(|&it| !is_taken[it])
                }
                (_, Some(it)) => is_altered(old[it], entry, sides)?.then_some(it),
                _ => None,
            };
            origin.iter().for_each(|&it| is_taken[it] = true);
        }
    }
    let tables = new.iter().zip(&origins).filter(|(it, _)| has_tree(it));
    let tables = HashMap::from_iter(
        tables.map(|(it, origin)| (it.name.to_ascii_lowercase(), origin.map(|it| &old[it].name))),
    );
    for (entry, origin) in new.iter().zip(&mut origins).filter(|(it, _)| !has_tree(it)) {
        let is_of_same_table =
            |&it: &usize| match tables.get(&entry.table_name.to_ascii_lowercase()) {
                Some(earlier) => {
                    earlier.is_some_and(|name| name.eq_ignore_ascii_case(&old[it].table_name))
                }
                None => true,
            };
        let is_same = |&it: &usize| {
            old[it].root_page == entry.root_page
                && (old[it].name == entry.name || entry.sql.is_none())
        };
        let candidates = by_definition
            .get(&entry.definition())
            .copied()
            .into_iter()
            .chain(in_place(entry).filter(is_same));
        *origin = candidates.filter(is_of_same_table).find(|&it| !is_taken[it]);
        origin.iter().for_each(|&it| is_taken[it] = true);
    }
    Ok(origins)
}

/// Tells an ALTER TABLE beside writes to its rows from a drop and a creation. Either answer leads to the same rows.
fn is_altered(
    old: &SchemaEntry,
    new: &SchemaEntry,
    [before, after]: [Side<'_>; 2],
) -> Result<bool, HistoryError> {
    let root = new.root_page as u32;
    if before.table_node(root).is_err() || after.table_node(root).is_err() {
        return Ok(false);
    }
    let (is_written, mut pages) =
        (|page| after.written.is_some_and(|it| it.contains(page)), Vec::new());
    after.frontier(root, &is_written, &mut pages)?;
    if !pages.iter().all(|&page| is_written(page)) {
        return Ok(true);
    }
    let columns = |entry: &SchemaEntry| {
        let parts = entry.sql.as_deref().and_then(|sql| sql.split_once('('));
        words(parts.map_or("", |(_, rest)| rest))
    };
    let [earlier, later] = [old, new].map(columns);
    let is_within = |few: &[String], many: &[String]| {
        let mut many = many.iter();
        few.iter().all(|word| many.any(|other| other == word))
    };
    let has_same_columns = is_within(&earlier, &later) || is_within(&later, &earlier);
    let mut has_same_row = false;
    before.for_each_cell(root, |node, cell| {
        if !has_same_row && let Some((leaf, same)) = after.find(root, cell.rowid)? {
            has_same_row = node.local(cell) == leaf.local(&same);
        }
        Ok(())
    })?;
    // SQLite puts a table's new name in double quotes.
    let may_be_renamed = old.name == new.name
        || new.sql.as_ref().is_some_and(|sql| sql.starts_with("CREATE TABLE \""));
    Ok(if has_same_row {
        has_same_columns || earlier.len() == later.len()
    } else {
        has_same_columns && may_be_renamed
    })
}
