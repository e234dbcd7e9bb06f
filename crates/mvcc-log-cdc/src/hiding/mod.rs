//! Columns that stay private: left out, or replaced by a keyed hash.
//!
//! It happens before a consumer sees anything. To the consumer, a table has no excluded column, and a hashed one is text.

mod filter;
mod lineage;
mod mask;
mod notice;
mod sql;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::{ObjectKind, Rowid};

use self::filter::Treatment;
pub use self::filter::{ColumnFilter, HashKey, HiddenColumn, HiddenColumns};
use self::lineage::{Lineage, Link};
use self::mask::Mask;
pub use self::notice::HidingNotice;
use crate::decoder::Decoder;
use crate::{CdcError, ChangeStream, Notice, Remedy, RowChange, SchemaChange, SchemaObject, Table};

pub(crate) struct Hiding {
    lineage: Lineage,
    /// How the objects look that do not look as they are; `None` for an index that is left out.
    shown: HashMap<Rowid, Option<SchemaObject>>,
    /// By the address of the table, for those of the catalog and those that the latest frame replaced.
    masks: HashMap<usize, Mask>,
    /// The latest frame's schema changes, as they look.
    pub(crate) changes: Vec<SchemaChange>,
    /// Whether the latest frame hides a column whose values the consumer has had.
    pub(crate) is_late: bool,
    /// What the consumer had hidden at its position, until the stream gets there.
    resumed_with: Option<BTreeSet<(String, String)>>,
    told: BTreeSet<String>,
    notices: Vec<Notice>,
}

impl Hiding {
    pub(crate) fn new(filter: &ColumnFilter, resumes: bool) -> Self {
        let remembered = filter.remembered().filter(|_| resumes);
        let present = |names: &[HiddenColumn]| {
            let present = names.iter().filter(|name| name.is_present);
            present.map(|name| (name.table.clone(), name.column.clone())).collect()
        };
        Self {
            lineage: Lineage::new(filter),
            shown: HashMap::new(),
            masks: HashMap::new(),
            changes: Vec::new(),
            is_late: false,
            resumed_with: remembered.map(present),
            told: BTreeSet::new(),
            notices: Vec::new(),
        }
    }

    /// Learns from the schema changes that the source has ahead, so that a column is hidden under its earlier names
    /// too, and a mistyped pattern is refused before any value is out. `ahead` has every table.
    pub(crate) fn look_ahead(
        &mut self,
        source: &Path,
        decoder: &Decoder,
        ahead: Option<Result<ChangeStream, CdcError>>,
        is_snapshot: bool,
    ) -> Result<(), CdcError> {
        let mut seen: Vec<_> = tables_of(decoder).cloned().collect();
        let mut links = Vec::new();
        if let Some(Err(error)) = ahead.map(|ahead| note_schemas(ahead?, &mut seen, &mut links)) {
            // The stream itself may not meet this error, so it is no reason to stop, and none to be silent.
            self.tell(HidingNotice::RenamesUntraced { cause: error.cause().to_string() });
        }
        let idle = self
            .lineage
            .trace(&seen, &links, is_snapshot)
            .map_err(|cause| refused(source, cause))?;
        for pattern in idle {
            self.tell(HidingNotice::ColumnPatternIdle { pattern });
        }
        if self.lineage.has_idle_pattern() {
            seen.iter()
                .filter(|table| table.columns().is_some())
                .for_each(|table| self.warn_of_namesakes(table, true));
        }
        Ok(())
    }

    /// The next snapshot has to have the hidden columns that this decoder has.
    pub(crate) fn expect_columns_of(&mut self, decoder: &Decoder) {
        self.lineage.expect(&self.to_remember(decoder));
    }

    /// Starts over with a decoder's catalog.
    pub(crate) fn enter(&mut self, decoder: &Decoder) -> Result<(), CdcError> {
        (self.shown, self.masks, self.is_late) = (HashMap::new(), HashMap::new(), false);
        self.show(decoder.catalog.objects.iter(), decoder)?;
        self.changes = self.shown_changes(decoder, &HashMap::new());
        Ok(())
    }

    /// Call this before the decoder has a frame that the consumer gets.
    #[inline]
    pub(crate) fn approach(&mut self, decoder: &Decoder) {
        let is_known = |known: &BTreeSet<_>, mask: &Mask| {
            mask.hidden_names().all(|name| known.contains(&name))
        };
        self.is_late = self.resumed_with.take().is_some_and(|known| {
            let kept = decoder.catalog.objects.iter().filter(|object| decoder.keeps(object));
            !kept
                .filter_map(|object| self.mask_of(object.table()?))
                .all(|mask| is_known(&known, mask))
        });
    }

    /// Follows a frame's schema changes, which the decoder has applied.
    #[inline]
    pub(crate) fn follow(
        &mut self,
        frame: &mvcc_log_reader::Transaction<'_>,
        decoder: &Decoder,
        is_lent: bool,
    ) -> Result<(), CdcError> {
        self.changes.clear();
        if frame.has_schema_ops() { self.change_schema(frame, decoder, is_lent) } else { Ok(()) }
    }

    #[cold]
    fn change_schema(
        &mut self,
        frame: &mvcc_log_reader::Transaction<'_>,
        decoder: &Decoder,
        is_lent: bool,
    ) -> Result<(), CdcError> {
        let changes = &decoder.all_schema_changes;
        // A log by itself shows a table for the first time when it alters it.
        let unmet = changes.iter().filter_map(SchemaChange::before);
        let unmet: Vec<_> = unmet
            .filter(|old| !decoder.catalog.is_complete && !self.shown.contains_key(&old.rowid()))
            .collect();
        self.show(unmet.into_iter(), decoder)?;
        let links = Link::all_in(changes, frame.tables());
        links.iter().for_each(|link| self.lineage.follow(link));
        for link in links.iter().filter(|link| link.is_alter) {
            for column in self.lineage.trace_back(link) {
                let is_kept = decoder
                    .catalog
                    .objects
                    .named(link.new.name())
                    .is_some_and(|new| decoder.keeps(new));
                if is_lent && is_kept {
                    self.is_late = true;
                    self.tell(HidingNotice::ColumnHiddenLate {
                        table: link.new.name().to_owned(),
                        column,
                    });
                }
            }
        }

        let before = std::mem::take(&mut self.shown);
        let earlier_masks = std::mem::take(&mut self.masks);
        let is_same = |mask: &Mask| {
            decoder
                .catalog
                .objects
                .with_id(mask.stored.id())
                .and_then(SchemaObject::table)
                .is_some_and(|now| Arc::ptr_eq(now, &mask.stored))
        };
        self.masks = earlier_masks.into_iter().filter(|(_, mask)| is_same(mask)).collect();
        for replaced in decoder.catalog.superseded.values() {
            // Old rows come under these.
            let old = changes
                .iter()
                .filter_map(SchemaChange::before)
                .find(|old| old.id() == Some(replaced.table.id()));
            let sql = old
                .or(decoder.catalog.objects.with_id(replaced.table.id()))
                .and_then(SchemaObject::sql);
            if let Some(Ok(mask)) = self.mask(&replaced.table, sql.unwrap_or_default()) {
                self.masks.insert(address(&replaced.table), mask);
            }
        }
        self.show(decoder.catalog.objects.iter(), decoder)?;
        self.changes = self.shown_changes(decoder, &before);
        for change in changes.iter().filter(|change| decoder.keeps(change.object())) {
            let Some(table) = change.after().and_then(SchemaObject::table) else { continue };
            if let Some(pattern) = self.lineage.missed_in(table) {
                return Err(refused(&decoder.path, lineage::unmatched(pattern, table)));
            }
            if is_lent && change.before().is_none() {
                self.warn_of_namesakes(table, false);
            }
        }
        Ok(())
    }

    /// Works out how these objects look.
    fn show<'o>(
        &mut self,
        objects: impl Iterator<Item = &'o SchemaObject>,
        decoder: &Decoder,
    ) -> Result<(), CdcError> {
        let (indexes, others): (Vec<_>, Vec<_>) = objects
            .filter(|object| !object.is_reserved())
            .partition(|object| object.kind() == ObjectKind::Index);
        for (object, table) in
            others.into_iter().filter_map(|object| Some((object, object.table()?)))
        {
            if !self.masks.contains_key(&address(table)) {
                let mask = match self.mask(table, object.sql().unwrap_or_default()) {
                    Some(Ok(mask)) => mask,
                    Some(Err(cause)) if decoder.keeps(object) => {
                        return Err(CdcError::unsupported(
                            &decoder.path,
                            cause,
                            Remedy::ExcludeTable,
                        )
                        .in_table(table.name()));
                    }
                    _ => continue,
                };
                for column in
                    self.lineage.adopt(table).into_iter().filter(|_| decoder.keeps(object))
                {
                    self.tell(HidingNotice::ColumnFollowed {
                        table: table.name().to_owned(),
                        column,
                    });
                }
                self.masks.insert(address(table), mask);
            }
            let shown =
                self.mask_of(table).map(|mask| object.shown_as(&mask.sql, mask.shown.clone()));
            self.shown.insert(object.rowid(), shown);
        }
        for index in indexes {
            let table =
                decoder.catalog.objects.named(index.table_name()).and_then(SchemaObject::table);
            let mask = table.and_then(|table| self.mask_of(table));
            if mask.is_some_and(|mask| {
                !sql::keeps_index(index.sql().unwrap_or_default(), &mask.touched)
            }) {
                self.shown.insert(index.rowid(), None);
                if decoder.keeps(index) {
                    self.tell(HidingNotice::IndexHidden { name: index.name().to_owned() });
                }
            }
        }
        Ok(())
    }

    /// `None` if nothing of the table is hidden.
    fn mask(&self, table: &Arc<Table>, sql: &str) -> Option<Result<Mask, String>> {
        if !self.lineage.concerns(table.name()) {
            return None;
        }
        if table.columns().is_none() {
            return Some(Err(unknown_columns(table)));
        }
        let treatments = self.lineage.treatments(table);
        treatments
            .iter()
            .any(Option::is_some)
            .then(|| Mask::new(table, sql, treatments, self.lineage.key()))
    }

    /// The decoder's changes, with the objects before them as they were `before`.
    fn shown_changes(
        &self,
        decoder: &Decoder,
        before: &HashMap<Rowid, Option<SchemaObject>>,
    ) -> Vec<SchemaChange> {
        let look = |object: &SchemaObject, shown: &HashMap<Rowid, Option<SchemaObject>>| {
            shown.get(&object.rowid()).cloned().unwrap_or_else(|| Some(object.clone()))
        };
        let shown = decoder.schema_changes.iter().filter_map(|change| {
            let old = change.before().and_then(|old| look(old, before));
            match (old, change.after().and_then(|new| look(new, &self.shown))) {
                (Some(old), Some(new)) if old.entry().definition() == new.entry().definition() => {
                    None
                }
                (Some(old), Some(new)) => Some(SchemaChange::Alter { old, new }),
                (old, new) => old.map(SchemaChange::Drop).or(new.map(SchemaChange::Create)),
            }
        });
        let mut shown: Vec<_> = shown.collect();
        shown.sort_by_key(|change| (change.after().is_some(), change.before().is_none()));
        shown
    }

    /// An ORM that rebuilds a table in autocommit copies its rows into one of another name first.
    fn warn_of_namesakes(&mut self, table: &Table, only_of_idle_patterns: bool) {
        for column in self.lineage.namesakes(table, only_of_idle_patterns) {
            self.tell(HidingNotice::ColumnNotHidden { table: table.name().to_owned(), column });
        }
    }

    fn tell(&mut self, notice: HidingNotice) {
        if self.told.insert(notice.to_string()) {
            self.notices.push(Notice::Hiding(notice));
        }
    }

    #[inline]
    pub(crate) fn give_notices(&mut self, to: &mut Vec<Notice>) {
        to.append(&mut self.notices);
    }

    /// What a later run has to be told, so that it goes on hiding the same columns.
    pub(crate) fn to_remember(&self, decoder: &Decoder) -> HiddenColumns {
        self.lineage.to_remember(|table, column| {
            let columns =
                decoder.catalog.objects.named(table).and_then(|object| object.table()?.columns());
            columns
                .unwrap_or_default()
                .iter()
                .any(|known| known.name().eq_ignore_ascii_case(column))
        })
    }

    /// An object of the catalog as it looks; `None` if it is left out.
    pub(crate) fn object<'a>(&'a self, object: &'a SchemaObject) -> Option<&'a SchemaObject> {
        self.shown.get(&object.rowid()).map_or(Some(object), Option::as_ref)
    }

    /// A table as it looks.
    pub(crate) fn table<'a>(&'a self, table: &'a Arc<Table>) -> &'a Arc<Table> {
        self.mask_of(table).map_or(table, |mask| &mask.shown)
    }

    #[inline]
    fn mask_of(&self, table: &Arc<Table>) -> Option<&Mask> {
        self.masks.get(&address(table))
    }

    /// Wraps `visit`, so that it gets rows as they look.
    pub(crate) fn masking<'v, E: From<CdcError>>(
        &'v self,
        path: &'v Path,
        mut visit: impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v,
    ) -> impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v {
        let mut buffers = mask::Buffers::default();
        move |row| {
            let tables = [Some(row.table), row.old.map(|old| old.table)];
            let masks = tables.map(|table| self.mask_of(table?));
            for (table, mask) in tables.into_iter().flatten().zip(masks) {
                // A table that cannot be masked stops the stream, but an old row or a log by itself can still bring one.
                let is_exposed = table.columns().is_none() && self.lineage.concerns(table.name());
                if is_exposed
                    || (masks[0].is_some()
                        && mask.is_none()
                        && self.lineage.treatments(table).iter().any(Option::is_some))
                {
                    let remedy = "give the database file, or leave the table out";
                    return Err(CdcError::unsupported(path, unknown_columns(table), remedy)
                        .in_table(table.name())
                        .into());
                }
            }
            mask::apply(row, masks, self.lineage.key(), &mut buffers, &mut visit)
        }
    }
}

/// Adds each table that a stream has or comes to have, and each link between two of them.
fn note_schemas(
    mut stream: ChangeStream,
    seen: &mut Vec<Arc<Table>>,
    links: &mut Vec<Link>,
) -> Result<(), CdcError> {
    seen.extend(tables_of(&stream.cursor().decoder).cloned());
    while let Some(step) = stream.next_step()? {
        let crate::Step::Transaction(transaction) = step else { continue };
        let changes = transaction.schema_changes();
        if let Some(frame) = transaction.frame().filter(|_| !changes.is_empty()) {
            links.extend(Link::all_in(changes, frame.tables()));
            let sides = changes.iter().flat_map(|change| [change.before(), change.after()]);
            seen.extend(sides.filter_map(|side| side?.table().cloned()));
        }
    }
    Ok(())
}

fn tables_of(decoder: &Decoder) -> impl Iterator<Item = &Arc<Table>> {
    decoder
        .catalog
        .objects
        .iter()
        .filter(|object| !object.is_reserved())
        .filter_map(SchemaObject::table)
}

/// A changed table is another `Arc`, and its mask holds it, so its address identifies it.
#[inline]
fn address(table: &Arc<Table>) -> usize {
    Arc::as_ptr(table).addr()
}

fn unknown_columns(table: &Table) -> String {
    format!("the columns of table {:?} are unknown, so none of them can be hidden", table.name())
}

fn refused(path: &Path, cause: String) -> CdcError {
    CdcError::unsupported(path, cause, Remedy::NameHiddenColumn)
}
