//! What the tracker learns from the database's pages, which hold the rows that are older than the log.

use std::collections::BTreeMap;

use mvcc_log_format::Rowid;
use mvcc_log_history::{Base, DatabaseImage, Snapshot};

use super::{Tracker, count_values};
use crate::hiding::kinship::columns_of;
use crate::hiding::likeness::Row;
use crate::hiding::samples::{self, SUSPECT_ROWS, Sought};
use crate::{CdcError, ErrorKind, Position};

impl Tracker {
    /// Samples the pages that the generation builds on. With `compares`, each table in them is suspected too.
    pub(in crate::hiding) fn sample_base(
        &mut self,
        pages: Option<&Snapshot>,
        compares: bool,
    ) -> Result<(), CdcError> {
        let Some(start) = self.unsampled.take() else { return Ok(()) };
        let read = |image: &DatabaseImage, base: &Base| {
            let roots = samples::root_pages(base);
            let mut found = BTreeMap::new();
            for (name, tracked) in &self.lineage.tables {
                let Some(name_in_base) =
                    self.contents.get(name).and_then(|contents| contents.name_in_base.as_ref())
                else {
                    continue;
                };
                let is_kept = self.keeps_sample(tracked);
                let rows = match roots.get(name_in_base) {
                    Some(&root) => samples::first_rows(image, root, &tracked.table, is_kept)?,
                    None => (Vec::new(), true),
                };
                found.insert(name.clone(), rows);
            }
            Ok((found, Some(base.boundary) > start.boundary()))
        };
        let (mut found, is_later) = match pages {
            Some(Snapshot { image, base, .. }) => read(image, base)?,
            None => self.history.read_pages(&start, read)?,
        };
        for (name, (rows, has_more)) in &mut found {
            let keeps_sample = self.keeps_sample(&self.lineage.tables[name]);
            let (tracked, contents) =
                (&self.lineage.tables[name], self.contents.entry(name.clone()).or_default());
            contents.is_empty =
                rows.is_empty() && !*has_more && (contents.is_empty || !contents.has_had_rows);
            for (slot, column) in columns_of(&tracked.table).into_iter().enumerate() {
                let had = count_values(rows, slot);
                if had < SUSPECT_ROWS
                    && (had == 0 || !*has_more)
                    && (!contents.has_had_rows || contents.value_counts.contains_key(&column))
                {
                    *contents.value_counts.entry(column).or_default() += had;
                } else {
                    contents.value_counts.remove(&column);
                }
            }
            let first = rows[..rows.len().min(SUSPECT_ROWS)].to_vec();
            contents.sample.is_partial |= *has_more;
            for (rowid, row) in std::mem::replace(rows, first).into_iter().filter(|_| keeps_sample)
            {
                contents.sample.rows.entry(rowid).or_insert(row);
            }
        }
        // Pages that a checkpoint has changed since may have a copy that the log is yet to show.
        if compares || (is_later && !self.is_decided()) {
            let unmarked = found.iter().filter(|(name, _)| !self.lineage.tables[*name].has_marks());
            let suspects = Vec::from_iter(unmarked.flat_map(|(_, (rows, _))| rows));
            self.search_base(pages, &start, suspects.into_iter(), false)?;
            for (name, (rows, _)) in &found {
                let all = Vec::from_iter(0..self.lineage.tables[name].marks.columns.len());
                self.compare(name, rows, &all, &BTreeMap::new());
            }
            self.lineage.spread();
        }
        self.uneventful.clear();
        Ok(())
    }

    /// Adds to each sample that is only part of its table the rows that are like `suspects`.
    ///
    /// A table is often excluded for its size, so those are searched only if `with_excluded`.
    pub(super) fn search_base<'r>(
        &mut self,
        pages: Option<&Snapshot>,
        position: &Position,
        suspects: impl Iterator<Item = &'r (Rowid, Row)>,
        with_excluded: bool,
    ) -> Result<(), CdcError> {
        let large = self.lineage.tables.iter().filter_map(|(name, tracked)| {
            let contents = self.contents.get(name).filter(|contents| contents.sample.is_partial)?;
            let is_hidden = tracked.has_hidden_columns() || (with_excluded && tracked.has_marks());
            let is_searched = is_hidden && !contents.sample.rows.is_empty();
            is_searched.then_some((name, tracked, &contents.name_in_base))
        });
        let (large, sought) = (Vec::from_iter(large), Sought::new(suspects));
        if large.is_empty() || sought.is_empty() {
            return Ok(());
        }
        let read = |image: &DatabaseImage, base: &Base| {
            let (roots, mut found) = (samples::root_pages(base), Vec::new());
            for &(name, tracked, name_in_base) in &large {
                if let Some(&root) = roots.get(name).or_else(|| roots.get(name_in_base.as_ref()?)) {
                    found.push((name.clone(), sought.rows_in(image, root, tracked)?));
                }
            }
            Ok(found)
        };
        let found = match pages {
            Some(Snapshot { image, base, .. }) => read(image, base)?,
            None => match self.history.read_pages(position, read) {
                // Checkpoints may keep interrupting the search. The sample and the names then decide alone.
                Err(error)
                    if error.kind() == ErrorKind::Busy
                        && self.history.source.archive().is_none() =>
                {
                    Vec::new()
                }
                found => found?,
            },
        };
        for (name, rows) in found {
            let sample = &mut self.contents.entry(name).or_default().sample;
            for (rowid, row) in rows {
                sample.rows.entry(rowid).or_insert(row);
            }
        }
        Ok(())
    }
}
