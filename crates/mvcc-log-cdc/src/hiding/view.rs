//! The schema and the rows as a consumer sees them.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::{ObjectKind, Rowid};

use super::filter::Treatment;
use super::kinship::name_of;
use super::lineage::{Lineage, Link};
use super::mask::{self, Mask};
use super::tracked::Tracked;
use super::{HidingNotice, sql};
use crate::decoder::Decoder;
use crate::schema::Catalog;
use crate::{CdcError, Remedy, RowChange, SchemaChange, SchemaObject, Table};

#[derive(Default)]
pub(super) struct View {
    /// The objects that the consumer sees in another form; `None` for one that is left out.
    shown: HashMap<Rowid, Option<SchemaObject>>,
    /// By the address of the table.
    masks: HashMap<usize, Arc<Mask>>,
    /// The addresses of the tables that are left out as copies.
    omitted: HashSet<usize>,
    /// Masks for the old rows of the tables that the latest frame changed; `None` if nothing was hidden.
    old_masks: HashMap<usize, Option<Arc<Mask>>>,
}

impl View {
    /// The consumer's view of `objects`. It reuses the masks of `earlier` that still fit.
    pub(super) fn new<'o>(
        objects: impl Iterator<Item = &'o SchemaObject>,
        lineage: &Lineage,
        decoder: &Decoder,
        earlier: &Self,
        tell: &mut dyn FnMut(HidingNotice),
    ) -> Result<Self, CdcError> {
        let mut view = Self::default();
        let (tables, others): (Vec<_>, Vec<_>) = objects
            .filter(|object| !object.is_reserved())
            .partition(|object| object.table().is_some());
        let mut by_name = HashMap::new();
        for (object, table) in
            tables.into_iter().filter_map(|object| Some((object, object.table()?)))
        {
            if table.columns().is_none()
                && decoder.keeps(object)
                && lineage.rules.has_pattern_for(table.name())
            {
                return Err(cannot_mask(&decoder.path, table, unknown_columns(table)));
            }
            let Some(tracked) = lineage.of(table).filter(|tracked| tracked.has_marks()) else {
                continue;
            };
            let mut tell = |notice| {
                if decoder.keeps(object) {
                    tell(notice)
                }
            };
            match mask(object, tracked, lineage, earlier) {
                Ok(Look::Plain) => continue,
                Ok(Look::Masked(mask)) => {
                    let columns = table
                        .known_columns()
                        .iter()
                        .zip(&tracked.spelled.columns)
                        .zip(&tracked.marks.columns);
                    for ((column, _), _) in columns
                        .filter(|((_, spelled), marks)| spelled.is_empty() && !marks.is_empty())
                    {
                        tell(HidingNotice::ColumnFollowed {
                            table: table.name().to_owned(),
                            column: column.name().to_owned(),
                        });
                    }
                    let shown = object.shown_as(&mask.sql, mask.shown.clone());
                    view.shown.insert(object.rowid(), Some(shown));
                    view.masks.insert(address(table), mask);
                }
                Ok(Look::Omitted) => {
                    tell(HidingNotice::TableFollowed { table: table.name().to_owned() });
                    view.shown.insert(object.rowid(), None);
                    view.omitted.insert(address(table));
                }
                Err(cause) if decoder.keeps(object) => {
                    return Err(cannot_mask(&decoder.path, table, cause));
                }
                Err(_) => continue,
            }
            by_name.insert(name_of(table), table);
        }
        for object in others.into_iter().filter(|object| object.kind() != ObjectKind::View) {
            let Some(table) = by_name.get(&object.table_name().to_ascii_lowercase()) else {
                continue;
            };
            let is_revealing = |mask: &Mask| {
                object.kind() == ObjectKind::Index
                    && !sql::keeps_index(object.sql().unwrap_or_default(), &mask.touched)
            };
            if view.mask_of(table).is_none_or(is_revealing) {
                view.shown.insert(object.rowid(), None);
                if decoder.keeps(object) && !view.omits(table) {
                    tell(HidingNotice::IndexHidden { name: object.name().to_owned() });
                }
            }
        }
        Ok(view)
    }

    /// Adds the entries of `other` that this view lacks.
    pub(super) fn complete_with(&mut self, mut other: Self) {
        other.shown.extend(self.shown.drain());
        other.masks.extend(self.masks.drain());
        (self.shown, self.masks) = (other.shown, other.masks);
    }

    /// Adds masks for the tables that a frame replaced, under which its old rows come. Those hide whatever the table
    /// hides before or after.
    pub(super) fn mask_old_rows(
        &mut self,
        before: &Self,
        decoder: &Decoder,
        links: &[Link],
        lineage: &Lineage,
    ) {
        let (rules, Catalog { objects, superseded, .. }) = (&lineage.rules, &decoder.catalog);
        // Where only the marks have changed, old rows are as the consumer has them.
        for mask in self.masks.values().filter(|mask| !superseded.contains_key(&mask.stored.id())) {
            let table = address(&mask.stored);
            self.old_masks.insert(table, before.masks.get(&table).cloned());
        }
        for table in superseded.values().map(|replaced| &replaced.table) {
            let Some(now) = objects.with_id(table.id()) else { continue };
            let Some(new) = now.table().and_then(|now| lineage.of(now)) else { continue };
            let link = links.iter().find(|link| link.is_alter && link.new == new.version);
            // Without a link, the frame has only written the same definition again.
            let spelled = link.map_or(new, |link| &link.old).spelled.columns.iter();
            let mut treatments = Vec::from_iter(
                spelled
                    .zip(before.treatments(table))
                    .map(|(marks, had)| had.max(rules.treatment(marks))),
            );
            for &(slot, place) in link.iter().flat_map(|link| link.unexplained(&new.marks, rules)) {
                treatments[slot] = treatments[slot].max(rules.treatment(&new.marks.columns[place]));
            }
            let mut olds = decoder.all_schema_changes.iter().filter_map(SchemaChange::before);
            let old = olds.find(|old| old.id() == Some(table.id())).unwrap_or(now);
            let sql = old.sql().unwrap_or_default();
            if treatments.iter().all(Option::is_none) {
                self.old_masks.insert(address(table), None);
            } else if let Ok(mask) = Mask::new(table, sql, treatments, rules.key.as_ref()) {
                self.old_masks.insert(address(table), Some(mask.into()));
            }
        }
    }

    #[inline]
    pub(super) fn forget_old_masks(&mut self) {
        self.old_masks.clear();
    }

    /// The schema changes that the consumer sees since `before`: the decoder's, and those that hide something new.
    pub(super) fn changes_since(&self, before: &Self, decoder: &Decoder) -> Vec<SchemaChange> {
        let logged = decoder.schema_changes.iter().map(|change| (change.before(), change.after()));
        let changed: HashSet<_> = decoder
            .schema_changes
            .iter()
            .filter_map(|change| Some(change.after()?.rowid()))
            .collect();
        let rowids: std::collections::BTreeSet<_> =
            self.shown.keys().filter(|rowid| !changed.contains(rowid)).collect();
        let unchanged = rowids.into_iter().filter_map(|&rowid| decoder.catalog.objects.row(rowid));
        let unchanged = unchanged
            .filter(|object| decoder.keeps(object))
            .map(|object| (Some(object), Some(object)));
        let shown = logged.chain(unchanged).filter_map(|(old, new)| {
            match (old.and_then(|old| before.object(old)), new.and_then(|new| self.object(new))) {
                (Some(old), Some(new)) if old.entry().definition() == new.entry().definition() => {
                    None
                }
                (Some(old), Some(new)) => {
                    Some(SchemaChange::Alter { old: old.clone(), new: new.clone() })
                }
                (Some(old), None) => {
                    (new.is_none() || decoder.keeps(old)).then(|| SchemaChange::Drop(old.clone()))
                }
                (None, Some(new)) => decoder.keeps(new).then(|| SchemaChange::Create(new.clone())),
                (None, None) => None,
            }
        });
        let mut shown: Vec<_> = shown.collect();
        shown.sort_by_key(SchemaChange::order);
        shown
    }

    /// For each stored column of a table, how the consumer has it.
    pub(super) fn treatments(&self, table: &Arc<Table>) -> Vec<Option<Treatment>> {
        let plain = || vec![None; table.known_columns().len()];
        self.mask_of(table).map_or_else(plain, |mask| mask.treatments.clone())
    }

    /// An object of the catalog as the consumer sees it; `None` if it is left out.
    pub(super) fn object<'a>(&'a self, object: &'a SchemaObject) -> Option<&'a SchemaObject> {
        self.shown.get(&object.rowid()).map_or(Some(object), Option::as_ref)
    }

    #[inline]
    pub(super) fn omits(&self, table: &Arc<Table>) -> bool {
        self.omitted.contains(&address(table))
    }

    #[inline]
    pub(super) fn mask_of(&self, table: &Arc<Table>) -> Option<&Mask> {
        self.masks.get(&address(table)).map(|mask| &**mask)
    }

    /// Wraps `visit`, so that it gets rows with their hidden columns removed or hashed.
    pub(super) fn masking<'v, E: From<CdcError>>(
        &'v self,
        (lineage, path): (&'v Lineage, &'v Path),
        mut visit: impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v,
    ) -> impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v {
        let mut buffers = mask::Buffers::default();
        move |row| {
            if self.omits(row.table) {
                return Ok(());
            }
            let tables = [Some(row.table), row.old.map(|old| old.table)];
            let former = tables[1].and_then(|old| self.old_masks.get(&address(old)));
            let old_mask = former.map_or_else(|| self.mask_of(tables[1]?), Option::as_deref);
            let masks = [self.mask_of(row.table), old_mask];
            // A table that cannot be masked stops the stream, but an old row or a log by itself can still bring one.
            for table in tables.into_iter().flatten().filter(|table| table.columns().is_none()) {
                if masks[0].is_some() || lineage.rules.has_pattern_for(table.name()) {
                    let remedy = "give the database file, or leave the table out";
                    return Err(CdcError::unsupported(path, unknown_columns(table), remedy)
                        .in_table(table.name())
                        .into());
                }
            }
            let is_replaced = tables[1].is_some_and(|old| !Arc::ptr_eq(old, row.table));
            if is_replaced && former.is_none() && masks[0].is_some() {
                let cause = format!(
                    "the old rows of table {:?} cannot be written without its hidden columns",
                    row.table.name()
                );
                return Err(cannot_mask(path, row.table, cause).into());
            }
            mask::apply(row, masks, lineage.rules.key.as_ref(), &mut buffers, &mut visit)
        }
    }
}

enum Look {
    Plain,
    Masked(Arc<Mask>),
    Omitted,
}

/// The error says why a pattern cannot be obeyed.
fn mask(
    object: &SchemaObject,
    tracked: &Tracked,
    lineage: &Lineage,
    earlier: &View,
) -> Result<Look, String> {
    let (rules, Some(table)) = (&lineage.rules, object.table()) else { return Ok(Look::Plain) };
    let excluding = tracked.excluding_rules(rules);
    // The table filter leaves out what a pattern excludes by name, so only copies are omitted here.
    if !excluding.is_empty() && excluding.is_disjoint(&tracked.spelled.table) {
        return Ok(Look::Omitted);
    }
    let treatments = tracked.treatments(rules);
    if treatments.iter().all(Option::is_none) {
        return Ok(Look::Plain);
    }
    if let Some(known) =
        earlier.masks.get(&address(table)).filter(|known| known.asked == treatments)
    {
        return Ok(Look::Masked(known.clone()));
    }
    let build = |treatments| {
        Mask::new(table, object.sql().unwrap_or_default(), treatments, rules.key.as_ref())
    };
    build(treatments).map(|mask| Look::Masked(mask.into())).or_else(|cause| {
        let is_named = tracked.marks.table == tracked.spelled.table;
        let asked = tracked.spelled.columns.iter().map(|marks| rules.treatment(marks)).collect();
        // A copy with nothing else in it, or with a hidden value as its rowid, is left out whole.
        if is_named && build(asked).is_err() { Err(cause) } else { Ok(Look::Omitted) }
    })
}

/// A changed table is another `Arc`, and the catalog or a mask holds it, so its address identifies it.
#[inline]
fn address(table: &Arc<Table>) -> usize {
    Arc::as_ptr(table).addr()
}

fn unknown_columns(table: &Table) -> String {
    format!("the columns of table {:?} are unknown, so none of them can be hidden", table.name())
}

fn cannot_mask(path: &Path, table: &Table, cause: String) -> CdcError {
    CdcError::unsupported(path, cause, Remedy::ExcludeTable).in_table(table.name())
}
