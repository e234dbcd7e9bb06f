//! Follows a stream's commits, and marks the tables and columns that turn out to hold hidden values.
//!
//! The log does not say where a row came from. So a column's first values are compared with the hidden ones.

mod pages;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use mvcc_log_format::{CommitTs, OpBody, Rowid, TableId};
use mvcc_log_history::History;
use mvcc_log_reader::Transaction;

use super::kinship::{self, columns_of, name_of};
use super::likeness::{Cell, Likeness, Row, row_of};
use super::lineage::{Foreseen, Lineage, Link};
use super::memory::Memory;
use super::samples::{self, Contents, SUSPECT_ROWS, Sample};
use super::tracked::Tracked;
use super::verdict::{mark_copy, mark_shared_values};
use crate::decoder::Decoder;
use crate::{CdcError, Position, SchemaChange, Table};

/// How many samples of dropped tables and columns are kept. Their rows may come back from a temporary table, which is
/// not logged.
const RETIRED: usize = 4;

/// What one commit did.
#[derive(Default)]
pub(super) struct News {
    /// The table versions that the commit ended. `links` ties them to the new ones.
    pub(super) ended: Vec<Tracked>,
    pub(super) links: Vec<Link>,
    /// Whether the marks, or anything else that has to be remembered, may have changed.
    pub(super) has_changes: bool,
    /// The tables that a log by itself showed for the first time, unchanged.
    pub(super) met: Vec<String>,
    /// The tables that got their first rows in the commit.
    pub(super) first_filled: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Tracker {
    pub(super) lineage: Lineage,
    /// By the table's name in lower case.
    pub(super) contents: HashMap<String, Contents>,
    retired: VecDeque<(Tracked, Sample)>,
    /// What an earlier run had hidden, until the stream gets to where that ended.
    memory: Option<Arc<Memory>>,
    /// Where this generation starts, until its pages have been sampled. An archive's are fetched only when needed.
    unsampled: Option<Position>,
    history: History,
    boundary: Option<CommitTs>,
    /// How many of the next frames were compared already, when the source was read ahead.
    pub(super) foreseen_frames: u64,
    /// Whether the run that stored `memory` has checked every commit up to its position.
    pub(super) trusts_memory: bool,
    /// Whether an earlier reading has judged the schema's changes, which leaves only rows to compare.
    pub(super) is_rereading: bool,
    /// The tables whose rows need not be sampled or compared.
    uneventful: Vec<TableId>,
}

impl Tracker {
    pub(super) fn new(
        lineage: Lineage,
        memory: Option<Arc<Memory>>,
        history: &History,
        start: Position,
    ) -> Self {
        let contents = lineage.tables.iter().map(|(name, tracked)| {
            let contents = memory
                .as_ref()
                .map(|memory| memory.contents_of(&tracked.table))
                .unwrap_or_default();
            (name.clone(), Contents { name_in_base: Some(name.clone()), ..contents })
        });
        let (contents, unsampled) =
            (contents.collect(), history.source.has_snapshot().then_some(start));
        Self {
            lineage,
            contents,
            retired: VecDeque::new(),
            memory,
            unsampled,
            history: history.clone(),
            boundary: start.boundary(),
            foreseen_frames: 0,
            trusts_memory: false,
            is_rereading: false,
            uneventful: Vec::new(),
        }
    }

    /// Whether a table has something hidden, or will once the earlier run's marks are recalled.
    fn keeps_sample(&self, tracked: &Tracked) -> bool {
        tracked.has_marks()
            || self.memory.as_ref().is_some_and(|memory| memory.follows(&tracked.table))
    }

    /// Whether what is hidden here was decided before, by an earlier run or by reading ahead.
    fn is_decided(&self) -> bool {
        self.foreseen_frames > 0 || (self.trusts_memory && self.memory.is_some())
    }

    /// Tells the lineage whether it may still suspect anything new.
    pub(super) fn settle(&mut self) {
        self.lineage.is_settled = self.is_decided() || self.is_rereading;
    }

    /// Takes over what reading ahead has decided for the next `frames` frames.
    pub(super) fn foresee(&mut self, foreseen: Foreseen, frames: u64) {
        self.lineage.foresee(foreseen);
        (self.foreseen_frames, self.is_rereading) = (frames, false);
        self.settle();
    }

    pub(super) fn pending_memory(&self) -> Option<&Memory> {
        self.memory.as_deref()
    }

    /// Goes on after a checkpoint, which gives ids other meanings.
    #[cold]
    fn enter(&mut self, position: Position) {
        (self.boundary, self.uneventful) = (position.boundary(), Vec::new());
        if let Some(unsampled) = &mut self.unsampled {
            *unsampled = position;
            self.contents
                .iter_mut()
                .for_each(|(name, contents)| contents.name_in_base = Some(name.clone()));
        }
    }

    /// Hides what the earlier run had hidden. Call it once the stream has reached that run's position, or passed it in
    /// a gap.
    pub(super) fn recall(&mut self) -> bool {
        let Some(memory) = self.memory.take() else { return false };
        self.settle();
        memory.mark(&mut self.lineage);
        for (name, tracked) in &self.lineage.tables {
            if let Some(contents) = self.contents.get_mut(name).filter(|_| self.unsampled.is_some())
            {
                let known = memory.contents_of(&tracked.table);
                contents.is_empty |= known.is_empty;
                contents.value_counts.extend(known.value_counts);
            }
        }
        self.lineage.spread();
        self.uneventful.clear();
        true
    }

    /// Follows a commit, whose schema changes the decoder has applied.
    #[inline]
    pub(super) fn take(
        &mut self,
        frame: &Transaction<'_>,
        decoder: &Decoder,
        position: Position,
    ) -> Result<News, CdcError> {
        if position.boundary() != self.boundary {
            self.enter(position);
        }
        let is_uneventful =
            frame.tables().iter().all(|used| self.uneventful.binary_search(&used.id).is_ok());
        let news = match is_uneventful && !frame.has_schema_ops() && self.memory.is_none() {
            true => Ok(News::default()),
            false => self.examine(frame, decoder, position),
        };
        self.foreseen_frames = self.foreseen_frames.saturating_sub(1);
        news
    }

    #[inline(never)]
    fn examine(
        &mut self,
        frame: &Transaction<'_>,
        decoder: &Decoder,
        position: Position,
    ) -> Result<News, CdcError> {
        let mut news = News::default();
        self.settle();
        if self.memory.as_ref().is_some_and(|memory| frame.commit_ts() > memory.commit_ts) {
            news.has_changes = self.recall();
        }
        if frame.has_schema_ops() {
            let changes = &decoder.all_schema_changes;
            // Hidden values are compared with what the same commit writes, so they are sampled before they go.
            if changes.iter().any(|change| self.loses_hidden_values(change)) && !self.is_decided() {
                self.sample_base(None, false)?;
            }
            self.move_contents(changes);
            (news.ended, news.links) =
                self.lineage.change(changes, frame.tables(), frame.commit_ts());
            if !decoder.catalog.is_complete {
                news.met = self.lineage.meet(decoder.catalog.objects.iter());
                let unknown = |name: &String| (name.clone(), Contents::unknown());
                self.contents.extend(news.met.iter().map(unknown));
            }
            self.lineage.spread();
            (news.has_changes, self.uneventful) = (true, Vec::new());
        }
        let mut written = self.written_rows(frame, decoder, false)?;
        let mut suspects = Vec::new();
        for (name, rows) in &written {
            let (tracked, Some(contents)) =
                (&self.lineage.tables[name], self.contents.get_mut(name))
            else {
                continue;
            };
            if !rows.is_empty() {
                contents.has_had_rows = true;
                news.first_filled
                    .extend(std::mem::take(&mut contents.is_empty).then(|| name.clone()));
            }
            // A column is compared again each time that its values double.
            let mut places = Vec::new();
            let columns = if contents.value_counts.is_empty() {
                Vec::new()
            } else {
                columns_of(&tracked.table)
            };
            for (place, column) in columns.iter().enumerate() {
                let Some(had) = contents.value_counts.get_mut(column) else { continue };
                let count = count_values(rows, place);
                places.extend((count > 0 && count >= *had).then_some(place));
                *had += count;
            }
            contents.value_counts.retain(|_, had| *had < SUSPECT_ROWS);
            suspects.extend((!places.is_empty()).then(|| (name.clone(), places)));
        }
        news.has_changes |= !suspects.is_empty() || !news.first_filled.is_empty();
        if !suspects.is_empty() && !self.is_decided() {
            self.sample_base(None, false)?;
            let first_rows =
                news.first_filled.iter().flat_map(|name| written[name].iter().take(SUSPECT_ROWS));
            self.search_base(None, &position, first_rows, true)?;
            for (name, places) in &suspects {
                let has_value = |(_, row): &&(Rowid, Row)| {
                    places.iter().any(|&place| row[place] != Cell::BLANK)
                };
                let rows = Vec::from_iter(
                    written[name].iter().filter(has_value).take(SUSPECT_ROWS).cloned(),
                );
                self.compare(name, &rows, places, &written);
            }
            self.lineage.spread();
            written = self.written_rows(frame, decoder, true)?;
            self.uneventful.clear();
        } else if frame.tables().iter().any(|used| used.deletes > used.upserts) {
            written = self.written_rows(frame, decoder, true)?;
        }
        self.keep_samples(written, frame, decoder);
        Ok(news)
    }

    /// Whether a change drops a table that has something hidden, or a hidden column.
    fn loses_hidden_values(&self, change: &SchemaChange) -> bool {
        let Some(old) = change.before().and_then(|old| self.lineage.of(old.table()?)) else {
            return false;
        };
        let Some(new) = change.after().and_then(|new| new.table()) else { return old.has_marks() };
        let (before, after) = (columns_of(&old.table), columns_of(new));
        before
            .iter()
            .zip(&old.marks.columns)
            .any(|(column, marks)| !marks.is_empty() && !after.contains(column))
    }

    /// Keeps each table's contents under its present name, and counts new columns as unfilled.
    fn move_contents(&mut self, changes: &[SchemaChange]) {
        let olds: Vec<_> = changes
            .iter()
            .map(|change| self.contents.remove(&name_of(change.before()?.table()?)))
            .collect();
        for (change, contents) in changes.iter().zip(olds) {
            let [old, new] = [change.before(), change.after()].map(|side| side?.table());
            let mut contents = contents.unwrap_or_else(|| match old {
                Some(_) => Contents::unknown(),
                None => Contents { is_empty: true, ..Contents::default() },
            });
            if self.loses_hidden_values(change) && !contents.sample.rows.is_empty() {
                let tracked = old.and_then(|old| self.lineage.of(old)).cloned();
                self.retired.extend(tracked.map(|tracked| (tracked, contents.sample.clone())));
                self.retired.drain(..self.retired.len().saturating_sub(RETIRED));
            }
            let Some(new) = new else { continue };
            let before = old.map(|old| columns_of(old)).unwrap_or_default();
            let after = columns_of(new);
            contents.value_counts.retain(|column, _| after.contains(column));
            // After a dropped column, the sample and the pages have the others in their former places. The commit has every row.
            let has_moved = |(slot, column): (usize, &String)| {
                after.iter().position(|now| now == column).is_some_and(|place| place != slot)
            };
            if after.len() < before.len() || before.iter().enumerate().any(has_moved) {
                (contents.name_in_base, contents.sample) = (None, Sample::default());
            }
            let added = after.into_iter().filter(|column| !before.contains(column));
            contents.value_counts.extend(added.map(|column| (column, 0)));
            self.contents.insert(name_of(new), contents);
        }
    }

    /// The rows of a frame that are worth a look, by table. With `forgets`, its deleted rows leave the samples.
    fn written_rows(
        &mut self,
        frame: &Transaction<'_>,
        decoder: &Decoder,
        forgets: bool,
    ) -> Result<BTreeMap<String, Vec<(Rowid, Row)>>, CdcError> {
        let mut wanted: BTreeMap<TableId, (&Table, bool, &mut Contents, Vec<_>)> = BTreeMap::new();
        let mut taken: Vec<_> = (frame.tables().iter())
            .filter_map(|used| {
                let table = decoder.catalog.objects.with_id(used.id)?.table()?;
                let is_kept = self.keeps_sample(self.lineage.of(table)?);
                Some((&**table, is_kept, self.contents.remove_entry(&name_of(table))?))
            })
            .collect();
        for (table, is_kept, (_, contents)) in &mut taken {
            wanted.insert(table.id(), (*table, *is_kept, contents, Vec::new()));
        }
        let mut ops = frame.ops();
        let mut read = || {
            while let Some(op) = ops.next_op()? {
                let Some((table, is_kept, contents, rows)) = wanted.get_mut(&op.table) else {
                    continue;
                };
                match op.body {
                    OpBody::UpsertRow { rowid, record }
                        if rows.len() < SUSPECT_ROWS
                            || (*is_kept && samples::fits(rows.len(), table)) =>
                    {
                        rows.push((rowid, row_of(table, rowid, record)));
                    }
                    OpBody::UpsertRow { .. } => contents.sample.is_partial = true,
                    OpBody::DeleteRow { rowid } if forgets => {
                        drop(contents.sample.rows.remove(&rowid))
                    }
                    _ => {}
                }
            }
            Ok(())
        };
        let outcome = read().map_err(CdcError::reading(&decoder.path));
        let written =
            wanted.into_values().map(|(table, _, _, rows)| (name_of(table), rows)).collect();
        self.contents.extend(taken.into_iter().map(|(_, _, entry)| entry));
        outcome.map(|()| written)
    }

    /// Adds a frame's rows to the samples, and notes the tables whose rows need no more looks.
    fn keep_samples(
        &mut self,
        written: BTreeMap<String, Vec<(Rowid, Row)>>,
        frame: &Transaction<'_>,
        decoder: &Decoder,
    ) {
        for (name, rows) in written {
            let keeps_sample = self.keeps_sample(&self.lineage.tables[&name]);
            let (tracked, Some(Contents { sample, .. })) =
                (&self.lineage.tables[&name], self.contents.get_mut(&name))
            else {
                continue;
            };
            for (rowid, row) in rows {
                if keeps_sample
                    && (samples::fits(sample.rows.len(), &tracked.table)
                        || sample.rows.contains_key(&rowid))
                {
                    sample.rows.insert(rowid, row);
                } else {
                    sample.is_partial = true;
                }
            }
        }
        for used in frame.tables() {
            let table = decoder.catalog.objects.with_id(used.id).and_then(|object| object.table());
            let known = table
                .and_then(|table| self.lineage.of(table).zip(self.contents.get(&name_of(table))));
            let is_watched = known.is_some_and(|(tracked, contents)| {
                self.keeps_sample(tracked) || !contents.value_counts.is_empty() || contents.is_empty
            });
            if !is_watched && let Err(at) = self.uneventful.binary_search(&used.id) {
                self.uneventful.insert(at, used.id);
            }
        }
    }

    /// Hides whatever these rows share with a hidden table. Only the columns in `places` are compared.
    fn compare(
        &mut self,
        name: &str,
        rows: &[(Rowid, Row)],
        places: &[usize],
        written: &BTreeMap<String, Vec<(Rowid, Row)>>,
    ) {
        let (lineage, mut suspect) = (&self.lineage, self.lineage.tables[name].clone());
        let present = lineage.tables.iter().filter(|(_, tracked)| tracked.has_marks());
        let present = present.filter_map(|(name, tracked)| {
            Some((tracked, &self.contents.get(name)?.sample, written.get(name)))
        });
        let retired = self.retired.iter().map(|(tracked, sample)| (tracked, sample, None));
        // A table that only gains a column does not become a copy by that.
        let is_whole = 2 * places.len() >= suspect.marks.columns.len();
        for (original, sample, fresh) in present.chain(retired).filter(|_| !rows.is_empty()) {
            // A suspected copy must not cast suspicion on a table that is older than itself.
            let is_named =
                original.spelled.columns.iter().flatten().any(|&rule| !lineage.rules.is_list(rule));
            if !is_named
                && (original.birth.since, original.rowid) > (suspect.birth.since, suspect.rowid)
            {
                continue;
            }
            let fresh = fresh.into_iter().flatten().map(|(rowid, row)| (*rowid, row));
            let originals = sample.rows.iter().map(|(rowid, row)| (*rowid, row)).chain(fresh);
            let table = suspect.table.clone();
            let likeness = Likeness::new((&table, rows), (&original.table, originals));
            let is_same = original.version == suspect.version;
            mark_shared_values(&mut suspect, original, &likeness, places, is_same, &lineage.rules);
            if original.birth == suspect.birth || !is_whole {
                continue;
            }
            // If the sample lacks some rows, similar column names count as a copy.
            let is_alike = sample.is_partial
                && suspect.rowid >= original.rowid
                && kinship::resembles(&table, &original.table);
            if let Some(pairs) = likeness.copied_rows(false) {
                mark_copy(&mut suspect, original, &pairs, &lineage.rules);
            } else if is_alike {
                suspect.suspect_copy_of(original, false, &lineage.rules);
            }
            let now = lineage.tables.get(&original.version.name);
            let is_retired = now.is_none_or(|now| now.version != original.version);
            if lineage.guards_its_rows(original)
                && (suspect.rowid > original.rowid || is_retired)
                && likeness.copied_rows(true).is_some()
            {
                suspect.suspect_table(&original.excluding_rules(&lineage.rules), &lineage.rules);
            }
        }
        self.lineage.tables.insert(name.to_owned(), suspect);
    }
}

fn count_values(rows: &[(Rowid, Row)], slot: usize) -> usize {
    rows.iter().filter(|(_, row)| row.get(slot).is_some_and(|&cell| cell != Cell::BLANK)).count()
}
