//! The rows that updates and deletes replace, which the log leaves out.
//!
//! An old row is its last version in the frames so far, or else the one in the pages that the stream started on.
//! Those pages are a private copy, and the versions are kept across checkpoints. So the database file is read once, and
//! it does not matter how far it has moved on.

mod index;
mod reading;
mod scratch;
mod spill;
mod versions;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use mvcc_log_format::{OpBody, Position as LogPosition, Record, Rowid, TableId};
use mvcc_log_history::{HistoryOptions, Past, RowFinder, SchemaEntry, TableChoice, lock};
use mvcc_log_reader as reader;

pub(crate) use self::index::RowIndex;
use self::reading::InPages;
pub(crate) use self::scratch::Scratch;
use self::versions::{Version, Versions};
use crate::decoder::Decoder;
use crate::doubt::ambiguous;
use crate::frame_rows::PlanFinder;
use crate::row::OldRow;
use crate::schema::Catalog;
use crate::{CdcError, ErrorKind, RowAction, RowChange, Table};

const FRAME_MEMORY: usize = 1 << 20;

/// What becomes of a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Taking {
    /// The consumer has the frame already, so the decoder has not checked its ids.
    Passed,
    /// It goes into a snapshot.
    Folded,
    /// The consumer gets its events.
    Delivered,
}

pub(crate) struct OldRows {
    pages: Pages,
    versions: Versions,
    numbers: TableNumbers,
    /// The end of the last frame that `versions` has.
    reached: Option<LogPosition>,
    /// A frame was taken in part, so nothing after it can be trusted.
    is_torn: bool,
    /// Set where any row may be looked up. Frames never ask for a deleted row, so otherwise those can be forgotten.
    pub(crate) keeps_deletes: bool,
    /// The old records of the latest frame, in the order of its deletes.
    of_frame: Mutex<Scratch>,
    record: Vec<u8>,
}

impl OldRows {
    /// `catalog` is that of `past`, which a log by itself lacks.
    pub(crate) fn new(
        past: Option<Past>,
        options: HistoryOptions,
        catalog: &Catalog,
        keeps_deletes: bool,
    ) -> Self {
        let mut numbers = TableNumbers::default();
        numbers.note(catalog);
        let names =
            numbers.tables.iter().map(|table| (numbers.of(table.id()), table.name().to_owned()));
        Self {
            pages: Pages { past, options, names: names.collect(), opened: None },
            versions: Versions::new(),
            numbers,
            reached: None,
            is_torn: false,
            keeps_deletes,
            of_frame: Mutex::new(Scratch::new(FRAME_MEMORY)),
            record: Vec::new(),
        }
    }

    /// Whether an error has left it unable to go on.
    pub(crate) fn is_torn(&self) -> bool {
        self.is_torn
    }

    /// The frames from here on are read under another catalog, and may begin with some that were taken already.
    pub(crate) fn expect_new_ids(&mut self) {
        self.numbers.is_stale = true;
    }

    /// Whether to [`take`](Self::take) the frame that ends at `end`. Call this before `catalog` has its schema ops.
    #[inline]
    pub(crate) fn needs_frame(
        &mut self,
        end: LogPosition,
        catalog: &Catalog,
        is_delivered: bool,
    ) -> bool {
        let is_taken =
            |reached: LogPosition| reached.salt == end.salt && end.offset <= reached.offset;
        if self.numbers.is_stale && self.reached.is_some_and(is_taken) {
            // The rows that this frame replaced have been overwritten, so they cannot be given.
            self.is_torn |= is_delivered;
            return is_delivered;
        }
        self.renumber_if_stale(catalog);
        true
    }

    /// Takes a frame's rows. If the consumer gets the frame, its old rows are looked up now, so that none can be missing later.
    pub(crate) fn take(
        &mut self,
        frame: &reader::Transaction<'_>,
        decoder: &Decoder,
        taking: Taking,
    ) -> Result<(), CdcError> {
        let offset = frame.frame().offset;
        if std::mem::replace(&mut self.is_torn, true) {
            let cause = format!(
                "the old rows of the frame at offset {offset} were lost to an earlier error"
            );
            let remedy = "start again from the last position";
            return Err(CdcError::unsupported(&decoder.path, cause, remedy));
        }
        let mut ids = frame.tables().iter().map(|table| table.id);
        if taking == Taking::Passed
            && ids.any(|id| decoder.doubt.is_ambiguous(id, &decoder.catalog))
        {
            return Err(ambiguous(&decoder.path, offset));
        }
        if self.versions.is_due_for_compaction() && !self.keeps_deletes {
            let present: HashSet<_> =
                self.numbers.tables.iter().map(|table| self.numbers.of(table.id())).collect();
            let is_there = |number| !decoder.catalog.is_complete || present.contains(&number);
            self.versions.compact(is_there)?;
        }
        self.take_ops(frame, decoder, taking == Taking::Delivered)?;
        if frame.has_schema_ops() {
            self.numbers.note(&decoder.catalog);
        }
        (self.reached, self.is_torn) = (Some(frame.position()), false);
        Ok(())
    }

    #[inline]
    fn take_ops(
        &mut self,
        frame: &reader::Transaction<'_>,
        decoder: &Decoder,
        is_delivered: bool,
    ) -> Result<(), CdcError> {
        let of_frame = self.of_frame.get_mut().unwrap_or_else(PoisonError::into_inner);
        of_frame.clear();
        let (mut ops, mut plans) =
            (frame.ops(), PlanFinder::new(if is_delivered { &decoder.plans } else { &[] }));
        // An update is a delete and then an upsert, so each delete waits for the next op on a row.
        let mut deleted = None;
        while let Some(op) = ops.next_op().map_err(CdcError::reading(&decoder.path))? {
            let (OpBody::UpsertRow { rowid, .. } | OpBody::DeleteRow { rowid }) = op.body else {
                continue;
            };
            let (number, versions) = (self.numbers.of(op.table), &mut self.versions);
            let key = (number, rowid.0);
            match (deleted.take(), op.body) {
                (Some((same, old)), OpBody::UpsertRow { record, .. }) if same == key => {
                    versions.update(key, old, record.as_bytes())?;
                    continue;
                }
                (Some((other, _)), _) => versions.delete(other)?,
                (None, _) => {}
            }
            match op.body {
                // Tables outside the filter too, since they may be renamed into it.
                OpBody::UpsertRow { record, .. } => versions.put(key, record.as_bytes())?,
                _ => {
                    let version = versions.get(key)?;
                    deleted = Some((key, version));
                    let Some((table, _)) = plans.wanted(op.table) else { continue };
                    let place = |error: CdcError| error.in_table(table.name()).in_row(rowid);
                    let record = match version {
                        Version::At(at) => {
                            self.versions.read(at, &mut self.record)?;
                            Some(&self.record[..])
                        }
                        Version::Untouched => {
                            self.pages.find(number, rowid, &decoder.path).map_err(place)?
                        }
                        Version::Deleted => None,
                    };
                    let record =
                        record.ok_or_else(|| place(absent(frame, decoder, table, rowid)))?;
                    of_frame.push(record)?;
                }
            }
        }
        deleted.map_or(Ok(()), |(key, _)| self.versions.delete(key))
    }

    /// Wraps `visit`, so that the latest frame's updates and deletes come with their old rows.
    pub(crate) fn adding<'v, E: From<CdcError>>(
        &'v self,
        decoder: &'v Decoder,
        mut visit: impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v,
    ) -> impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v {
        let (mut at, mut bytes) = (0, Vec::new());
        move |row| {
            if row.action == RowAction::Insert {
                return visit(row);
            }
            at = lock(&self.of_frame).get(at, &mut bytes)?;
            let replaced = decoder.catalog.superseded.get(&row.table.id());
            let table = replaced.map_or(row.table, |entry| &entry.table);
            let record =
                Record::parse(&bytes).ok().filter(|record| record.len() <= table.max_values());
            let record = record.ok_or_else(|| too_wide(decoder, table, row.rowid))?;
            visit(&RowChange { old: Some(&OldRow { table, record }), ..*row })
        }
    }
}

/// Numbers that tables keep across checkpoints, which give them other ids.
#[derive(Default)]
struct TableNumbers {
    /// How many catalogs there have been. A new table's number is made of this and its id.
    catalogs: u64,
    /// The numbers of the tables that came from the catalog before, sorted by id.
    inherited: Vec<(TableId, u64)>,
    /// The tables after the last frame that was taken.
    tables: Vec<Arc<Table>>,
    /// Whether the ids in `tables` are from an earlier catalog.
    is_stale: bool,
}

impl TableNumbers {
    #[inline]
    fn of(&self, id: TableId) -> u64 {
        let inherited = self.inherited.binary_search_by_key(&id, |&(id, _)| id);
        inherited
            .map_or(self.catalogs << 32 | u64::from(id.get() as u32), |at| self.inherited[at].1)
    }

    fn note(&mut self, catalog: &Catalog) {
        self.tables = catalog.objects.iter().filter_map(|object| object.table().cloned()).collect();
    }

    /// `catalog` has the same tables, perhaps under other ids.
    fn renumber(&mut self, catalog: &Catalog) {
        let new_id = |table: &Table| catalog.objects.named(table.name())?.id();
        let mut inherited: Vec<_> = self
            .tables
            .iter()
            .filter_map(|table| Some((new_id(table)?, self.of(table.id()))))
            .collect();
        inherited.sort_unstable();
        (self.inherited, self.catalogs, self.is_stale) = (inherited, self.catalogs + 1, false);
        self.note(catalog);
    }
}

/// The pages that the stream started on.
struct Pages {
    past: Option<Past>,
    options: HistoryOptions,
    /// The names of the tables in these pages, by number.
    names: HashMap<u64, String>,
    opened: Option<Opened>,
}

/// The pages, once they are needed.
struct Opened {
    finder: RowFinder,
    /// The root page of each table that was copied.
    roots: HashMap<String, i64>,
    schema: Arc<[SchemaEntry]>,
}

impl Pages {
    /// `None` if the table is younger than the pages.
    fn of(&mut self, number: u64, path: &Path) -> Result<Option<InPages<'_>>, CdcError> {
        let (Some(past), Some(name)) = (&self.past, self.names.get(&number)) else {
            return Ok(None);
        };
        let opened = match &mut self.opened {
            Some(opened) => opened,
            unopened => {
                let snapshot = past.open(&self.options)?;
                let choice = self.options.tables.as_ref().filter(|_| !snapshot.is_whole);
                let copied = (snapshot.base.schema.iter()).filter(|entry| {
                    entry.root_page > 0 && choice.is_none_or(|TableChoice(has)| has(&entry.name))
                });
                let roots = copied.map(|entry| (entry.name.clone(), entry.root_page)).collect();
                let (finder, schema) = (RowFinder::new(snapshot.image), snapshot.base.schema);
                unopened.insert(Opened { finder, roots, schema })
            }
        };
        let Some(&root) = opened.roots.get(name) else {
            let cause = format!(
                "table {name:?} was renamed into the filter, so its old rows were not copied"
            );
            return Err(CdcError::unsupported(path, cause, "let the filter keep that name too"));
        };
        Ok(Some(InPages { finder: &mut opened.finder, root, schema: &opened.schema }))
    }

    fn find(&mut self, number: u64, rowid: Rowid, path: &Path) -> Result<Option<&[u8]>, CdcError> {
        let Some(pages) = self.of(number, path)? else { return Ok(None) };
        Ok(pages.finder.find(pages.root, rowid)?.map(|record| record.as_bytes()))
    }
}

#[cold]
fn absent(
    frame: &reader::Transaction<'_>,
    decoder: &Decoder,
    table: &Table,
    rowid: Rowid,
) -> CdcError {
    let (offset, change) =
        (frame.frame().offset, format!("changes row {rowid} of table {:?}", table.name()));
    if decoder.catalog.is_complete {
        let cause = format!("{change}, which the database does not have");
        return CdcError::mismatch(&decoder.path, offset, cause);
    }
    let cause =
        format!("the frame at offset {offset} {change}, whose old row is from before this log");
    let remedy = "give the database file or its archive instead of the log";
    CdcError::new(ErrorKind::NeedsDatabase, &decoder.path, cause, remedy).at_offset(offset)
}

#[cold]
fn too_wide(decoder: &Decoder, table: &Table, rowid: Rowid) -> CdcError {
    let cause = format!(
        "the old row {rowid} of table {:?} has more values than the table has columns",
        table.name()
    );
    let remedy = "check that the log is this database's";
    let error = CdcError::new(ErrorKind::Corrupt, &decoder.path, cause, remedy);
    error.in_table(table.name()).in_row(rowid)
}
