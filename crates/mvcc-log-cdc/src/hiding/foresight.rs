//! Reads a source ahead, so that a column is hidden from its first value on, and a mistyped pattern is refused in time.

use std::collections::{BTreeSet, HashMap};

use super::filter::Pattern;
use super::kinship::columns_of;
use super::lineage::{Foreseen, Lineage, Link};
use super::rules::{RuleSet, Rules};
use super::tracked::{Tracked, Version};
use super::tracker::Tracker;
use crate::{CdcError, ChangeStream, CommitTs, ErrorKind, Step};

/// Every version of a table from the start to the source's present end.
pub(super) struct Foresight {
    pub(super) versions: Vec<Tracked>,
    /// The tables at the end.
    pub(super) lineage: Lineage,
    /// The names of the tables that have rows.
    filled: BTreeSet<String>,
    links: Vec<Link>,
    /// When each table that is gone was dropped, by its first version.
    deaths: HashMap<Version, CommitTs>,
    /// How many frames were read.
    pub(super) frames: u64,
}

impl Foresight {
    /// `ahead` starts where `tracker` is, and has every table.
    pub(super) fn gather(
        mut tracker: Tracker,
        ahead: Option<Result<ChangeStream, CdcError>>,
    ) -> Result<Self, CdcError> {
        let mut foresight = Self {
            versions: Vec::new(),
            lineage: tracker.lineage.clone(),
            filled: BTreeSet::new(),
            links: Vec::new(),
            deaths: HashMap::new(),
            frames: 0,
        };
        match ahead.map_or(Ok(()), |ahead| foresight.read(&mut tracker, ahead?)) {
            // The real stream will report this error, so reading ahead just ends here.
            Err(error) if !matches!(error.kind(), ErrorKind::Io | ErrorKind::Busy) => {}
            outcome => outcome?,
        }
        tracker.recall();
        let filled = tracker.contents.iter().filter(|(_, contents)| !contents.is_empty);
        foresight.filled.extend(filled.map(|(name, _)| name.clone()));
        foresight.versions.extend(tracker.lineage.tables.values().cloned());
        foresight.lineage = tracker.lineage;
        Ok(foresight)
    }

    fn read(&mut self, tracker: &mut Tracker, mut stream: ChangeStream) -> Result<(), CdcError> {
        while let Some(step) = stream.next_step()? {
            let Step::Transaction(transaction) = step else { continue };
            let Some(frame) = transaction.frame() else { continue };
            let news = tracker.take(&frame, &transaction.cursor.decoder, transaction.position())?;
            self.filled.extend(news.first_filled);
            self.frames += 1;
            let lives_on = |ended: &Tracked| {
                news.links.iter().any(|link| link.is_alter && link.old.birth == ended.birth)
            };
            let dropped = news.ended.iter().filter(|ended| !lives_on(ended));
            self.deaths.extend(dropped.map(|ended| (ended.birth.clone(), frame.commit_ts())));
            self.versions.extend(news.ended);
            self.links.extend(news.links);
        }
        Ok(())
    }

    /// Works out what to hide in each version, including columns that become hidden ones later, and whether that is
    /// more than before.
    pub(super) fn trace_back(&self, rules: &Rules) -> (Foreseen, bool) {
        let entry = |tracked: &Tracked| {
            (tracked.version.clone(), (tracked.marks.clone(), tracked.cleared.clone()))
        };
        let mut found: HashMap<_, _> = self.versions.iter().map(entry).collect();
        // It is a rebuild only if both tables existed at once, and the original was dropped afterwards.
        let is_rebuild = |link: &&Link| {
            self.deaths.get(&link.old.birth).is_some_and(|&death| link.born <= death)
        };
        // For each version, which of its columns lead to one that was decided to stay in sight.
        let mut in_sight: HashMap<&Version, Vec<bool>> = HashMap::new();
        for link in self.links.iter().rev().filter(|link| link.is_alter || is_rebuild(link)) {
            let Some((later, later_cleared)) = found.get(&link.new).cloned() else { continue };
            let (marks, cleared) =
                found.entry(link.old.version.clone()).or_insert_with(|| entry(&link.old).1);
            if link.is_alter {
                // A table that is renamed to match a wildcard exclusion stays visible up to that rename.
                let reaches_back = |&&rule: &&usize| rules.is_list(rule) || rules.is_literal(rule);
                marks.table.extend(later.table.iter().filter(reaches_back));
                cleared.table |= later_cleared.table;
            }
            for &(slot, place) in &link.pairs {
                cleared.columns[slot] |= link.is_alter && later_cleared.columns[place];
            }
            // What a rule hides in a copy comes from what it hides in the original, if there is such a thing.
            let has_source =
                |rule| link.old.marks.columns.iter().any(|marks| marks.contains(&rule));
            let mut stays_in_sight = vec![false; marks.columns.len()];
            if link.is_settled && link.is_alter {
                for &(slot, place) in &link.pairs {
                    stays_in_sight[slot] |= later.columns[place].is_empty()
                        && in_sight.get(&link.new).is_none_or(|later| later[place]);
                }
                in_sight.insert(&link.old.version, stays_in_sight.clone());
            }
            for &(slot, place) in link.unexplained(&later, rules) {
                // Hiding this one would hide all that it may have become, against what was decided.
                if stays_in_sight[slot] {
                    continue;
                }
                let inherited = later.columns[place]
                    .iter()
                    .filter(|&&rule| link.is_alter || !(rules.is_list(rule) || has_source(rule)));
                marks.columns[slot].extend(inherited);
            }
        }
        let has_more =
            self.versions.iter().any(|tracked| found[&tracked.version].0 != tracked.marks);
        let renamed = (self.links.iter())
            .filter(|link| link.is_alter && link.old.version.name != link.new.name)
            .map(|link| (link.old.version.clone(), self.lineage.first_imprint(&link.old)));
        (Foreseen { marks: found, first_imprints: renamed.collect() }, has_more)
    }

    pub(super) fn has_rows(&self, tracked: &Tracked) -> bool {
        self.filled.contains(&tracked.version.name)
    }
}

/// The patterns that match a column of any of these tables.
pub(super) fn matching<'t>(
    tables: impl Iterator<Item = &'t Tracked> + Clone,
    rules: &Rules,
) -> RuleSet {
    let has_match = |pattern: &Pattern| {
        let mut named = tables.clone().filter(|it| pattern.has_table(&it.version.name));
        named.any(|it| columns_of(&it.table).iter().any(|column| pattern.has_column(column)))
    };
    rules.patterns().filter(|(_, pattern)| has_match(pattern)).map(|(number, _)| number).collect()
}

/// Why this table shows that a pattern which matches nothing is mistyped.
pub(super) fn mistake(pattern: &Pattern, tracked: &Tracked) -> Option<String> {
    let (text, table) = (&pattern.text, tracked.table.name());
    let columns = tracked.table.columns()?;
    if pattern.has_table(table) {
        return Some(format!(
            "the pattern {text:?} matches no column, although there is a table {table:?}"
        ));
    }
    let in_sight = columns.iter().zip(&tracked.marks.columns).filter(|(_, marks)| marks.is_empty());
    let namesake = in_sight
        .map(|(column, _)| column.name())
        .find(|column| !pattern.is_for_any_column() && pattern.has_column(column))?;
    Some(format!(
        "the pattern {text:?} matches no column, although table {table:?} has a column {namesake:?}"
    ))
}
