//! Which columns are hidden: those that a pattern names, and those that they become or were.
//!
//! The log has only the net change of a transaction's schema. Where that leaves a doubt, more is hidden.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use mvcc_log_reader::TableUse;

use super::filter::{ColumnFilter, HashKey, HiddenColumn, HiddenColumns, Treatment};
use crate::{SchemaChange, SchemaObject, Table};

/// A table before and after a transaction.
pub(super) struct Link {
    old: Arc<Table>,
    pub(super) new: Arc<Table>,
    /// Otherwise the old one was dropped and the new one created, and may have got its rows.
    pub(super) is_alter: bool,
    /// The columns of the two that may be the same.
    pairs: Vec<(usize, usize)>,
}

impl Link {
    pub(super) fn all_in(changes: &[SchemaChange], used: &[TableUse]) -> Vec<Self> {
        let table = |object: Option<&SchemaObject>| object?.table().cloned();
        let sides = || changes.iter().map(|change| (table(change.before()), table(change.after())));
        let dropped: Vec<_> =
            sides().filter_map(|(old, new)| old.filter(|_| new.is_none())).collect();
        let mut links = Vec::new();
        for (old, new) in sides().filter_map(|(old, new)| Some((old, new?))) {
            let Some(old) = old else {
                let namesake =
                    dropped.iter().find(|old| old.name().eq_ignore_ascii_case(new.name()));
                let sources = namesake.map_or(&dropped[..], std::slice::from_ref);
                links
                    .extend(sources.iter().map(|old| Self::rebuilt(old, &new, namesake.is_some())));
                continue;
            };
            let is_rewritten = used.iter().any(|used| used.id == new.id() && used.deletes > 0);
            links.push(Self::altered(&old, &new, is_rewritten));
        }
        links
    }

    /// A rename keeps a column's place, and a drop moves later ones forward and rewrites every row.
    fn altered(old: &Arc<Table>, new: &Arc<Table>, is_rewritten: bool) -> Self {
        let (before, after) = (names(old), names(new));
        let (gone, fresh) = (missing(&before, &after), missing(&after, &before));
        let mut pairs = same_names(&before, &after);
        let is_by_place = !is_rewritten && after.len() >= before.len();
        for (slot, name) in before.iter().enumerate() {
            if after
                .get(slot)
                .is_some_and(|now| now != name && (is_by_place || fresh.contains(&slot)))
            {
                pairs.push((slot, slot));
            }
        }
        for (dropped_before, &slot) in gone.iter().enumerate() {
            pairs.extend(fresh.range(slot - dropped_before..slot).map(|&place| (slot, place)));
        }
        Self { old: old.clone(), new: new.clone(), is_alter: true, pairs }
    }

    /// A rebuild under the same name may rename columns, and put them in any order.
    fn rebuilt(old: &Arc<Table>, new: &Arc<Table>, is_namesake: bool) -> Self {
        let (before, after) = (names(old), names(new));
        let mut pairs = same_names(&before, &after);
        if is_namesake {
            let fresh = missing(&after, &before);
            pairs.extend(
                missing(&before, &after)
                    .iter()
                    .flat_map(|&gone| fresh.iter().map(move |&place| (gone, place))),
            );
        }
        Self { old: old.clone(), new: new.clone(), is_alter: false, pairs }
    }
}

fn names(table: &Table) -> Vec<String> {
    table
        .columns()
        .unwrap_or_default()
        .iter()
        .map(|column| column.name().to_ascii_lowercase())
        .collect()
}

fn same_names(before: &[String], after: &[String]) -> Vec<(usize, usize)> {
    let places: HashMap<_, _> = after.iter().zip(0..).collect();
    before.iter().enumerate().filter_map(|(slot, name)| Some((slot, *places.get(name)?))).collect()
}

/// The places of those among `these` that `others` lacks.
fn missing(these: &[String], others: &[String]) -> BTreeSet<usize> {
    let others: BTreeSet<_> = others.iter().collect();
    (0..these.len()).filter(|&slot| !others.contains(&these[slot])).collect()
}

/// Indexes of the filter's patterns.
type Patterns = BTreeSet<usize>;

/// A table's name and its columns' names.
type Shape = (String, Vec<String>);

fn shape(table: &Table) -> Shape {
    (table.name().to_ascii_lowercase(), names(table))
}

#[derive(Clone)]
pub(super) struct Lineage {
    filter: ColumnFilter,
    /// Every name that a hidden column has had so far, by table and column in lower case.
    names: BTreeMap<(String, String), Patterns>,
    /// The columns that become hidden ones later. A name alone would not do: one scratch name can serve many rebuilds.
    forerunners: HashMap<Shape, BTreeMap<usize, Patterns>>,
    /// The patterns that have matched a column, or will.
    matched: Patterns,
    /// The names that the schema had at the consumer's position.
    expected: Vec<(String, String)>,
}

impl Lineage {
    pub(super) fn new(filter: &ColumnFilter) -> Self {
        let mut lineage = Self {
            filter: filter.clone(),
            names: BTreeMap::new(),
            forerunners: HashMap::new(),
            matched: Patterns::new(),
            expected: Vec::new(),
        };
        for HiddenColumn { pattern, table, column, is_present } in
            filter.remembered().unwrap_or_default()
        {
            let patterns =
                (0..filter.patterns.len()).filter(|&at| filter.patterns[at].text == *pattern);
            lineage.add_name(table, column, patterns.collect());
            lineage.expected.extend(is_present.then(|| (table.clone(), column.clone())));
        }
        lineage
    }

    pub(super) fn key(&self) -> Option<&HashKey> {
        self.filter.key.as_ref()
    }

    fn add_name(&mut self, table: &str, column: &str, patterns: Patterns) {
        if !patterns.is_empty() {
            self.matched.extend(&patterns);
            self.names
                .entry((table.to_ascii_lowercase(), column.to_ascii_lowercase()))
                .or_default()
                .extend(patterns);
        }
    }

    fn matching<'a>(&'a self, table: &'a str, column: &'a str) -> impl Iterator<Item = usize> + 'a {
        let patterns = self.filter.patterns.iter().enumerate();
        patterns
            .filter(|(_, pattern)| pattern.has_table(table) && pattern.has_column(column))
            .map(|(at, _)| at)
    }

    /// For each column, the patterns that hide it by its name.
    fn by_name(&self, table: &Table) -> Vec<Patterns> {
        let name = table.name().to_ascii_lowercase();
        let of_column = |column: String| {
            let mut patterns: Patterns = self.matching(&name, &column).collect();
            patterns.extend(self.names.get(&(name.clone(), column)).into_iter().flatten());
            patterns
        };
        names(table).into_iter().map(of_column).collect()
    }

    /// For each column, all patterns that hide it.
    fn hiding(&self, table: &Table) -> Vec<Patterns> {
        let mut all = self.by_name(table);
        for (&slot, patterns) in self.forerunners.get(&shape(table)).into_iter().flatten() {
            all[slot].extend(patterns);
        }
        all
    }

    fn treatment(&self, patterns: &Patterns) -> Option<Treatment> {
        patterns.iter().map(|&at| self.filter.patterns[at].treatment).max()
    }

    pub(super) fn treatments(&self, table: &Table) -> Vec<Option<Treatment>> {
        self.hiding(table).iter().map(|patterns| self.treatment(patterns)).collect()
    }

    /// Whether a table of this name may have a hidden column.
    pub(super) fn concerns(&self, table: &str) -> bool {
        self.filter.patterns.iter().any(|pattern| pattern.has_table(table))
            || self.names.keys().any(|(known, _)| known.eq_ignore_ascii_case(table))
            || self.forerunners.keys().any(|(known, _)| known.eq_ignore_ascii_case(table))
    }

    /// Notes the names of a table's hidden columns, and returns those that no pattern spells.
    pub(super) fn adopt(&mut self, table: &Table) -> Vec<String> {
        let columns = table.columns().unwrap_or_default();
        for (column, patterns) in columns.iter().zip(self.by_name(table)) {
            self.add_name(table.name(), column.name(), patterns);
        }
        let hidden =
            columns.iter().zip(self.hiding(table)).filter(|(_, patterns)| !patterns.is_empty());
        let followed = hidden
            .filter(|(column, _)| self.matching(table.name(), column.name()).next().is_none());
        followed.map(|(column, _)| column.name().to_owned()).collect()
    }

    /// Hides what the old table's hidden columns have become.
    pub(super) fn follow(&mut self, link: &Link) {
        let (before, after) = (self.by_name(&link.old), names(&link.new));
        for &(slot, place) in &link.pairs {
            self.add_name(link.new.name(), &after[place], before[slot].clone());
        }
    }

    /// Hides what the new table's hidden columns were, and returns those that were hidden less.
    pub(super) fn trace_back(&mut self, link: &Link) -> Vec<String> {
        let after = self.hiding(&link.new);
        self.add_forerunners(link, &after)
    }

    fn add_forerunners(&mut self, link: &Link, after: &[Patterns]) -> Vec<String> {
        let (before, names) = (self.treatments(&link.old), names(&link.new));
        let late: Vec<_> = link
            .pairs
            .iter()
            .filter(|&&(slot, place)| before[slot] < self.treatment(&after[place]))
            .collect();
        for &&(slot, place) in &late {
            self.forerunners
                .entry(shape(&link.old))
                .or_default()
                .entry(slot)
                .or_default()
                .extend(&after[place]);
        }
        late.into_iter().map(|&(_, place)| names[place].clone()).collect()
    }

    /// Learns from the tables and links that lie ahead. Returns the patterns that have no table yet; the error says
    /// which pattern is wrong, or after a snapshot which hidden column was lost sight of.
    pub(super) fn trace(
        &mut self,
        tables: &[Arc<Table>],
        links: &[Link],
        is_snapshot: bool,
    ) -> Result<Vec<String>, String> {
        let mut ahead = self.clone();
        links.iter().for_each(|link| ahead.follow(link));
        for link in links.iter().rev() {
            let mut after = ahead.by_name(&link.new);
            after
                .iter_mut()
                .zip(self.hiding(&link.new))
                .for_each(|(patterns, more)| patterns.extend(more));
            self.add_forerunners(link, &after);
        }
        let (mut seen, mut matching) = (BTreeSet::new(), Patterns::new());
        for table in tables {
            matching.extend(self.by_name(table).into_iter().flatten());
            seen.extend(
                names(table).into_iter().map(|column| (table.name().to_ascii_lowercase(), column)),
            );
        }
        self.matched.extend(&matching);
        let expected = std::mem::take(&mut self.expected);
        let was_the_last =
            |name| self.names.get(name).is_some_and(|patterns| patterns.is_disjoint(&matching));
        if let Some((table, column)) = expected.iter().find(|name| {
            is_snapshot
                && !seen.contains(name)
                && (was_the_last(*name) || self.may_live_on(name, tables))
        }) {
            return Err(format!(
                "the hidden column {column:?} of table {table:?} is gone, and the commits that would show whether it was renamed were missed"
            ));
        }
        let mut idle = Vec::new();
        for (_, pattern) in
            self.filter.patterns.iter().enumerate().filter(|(at, _)| !self.matched.contains(at))
        {
            match tables
                .iter()
                .find(|table| pattern.has_table(table.name()) && table.columns().is_some())
            {
                Some(table) => return Err(unmatched(&pattern.text, table)),
                None => idle.push(pattern.text.clone()),
            }
        }
        Ok(idle)
    }

    /// Whether a column that is gone may be in plain sight: its table is there, or another has a column of its name.
    fn may_live_on(&self, (table, column): &(String, String), tables: &[Arc<Table>]) -> bool {
        tables.iter().any(|other| {
            let is_in_sight =
                |(name, patterns): (String, Patterns)| name == *column && patterns.is_empty();
            other.name().eq_ignore_ascii_case(table)
                || names(other).into_iter().zip(self.hiding(other)).any(is_in_sight)
        })
    }

    /// The names that a snapshot after a gap has to have.
    pub(super) fn expect(&mut self, names: &HiddenColumns) {
        let present = names.names.iter().filter(|name| name.is_present);
        self.expected = present.map(|name| (name.table.clone(), name.column.clone())).collect();
    }

    pub(super) fn has_idle_pattern(&self) -> bool {
        self.matched.len() < self.filter.patterns.len()
    }

    /// A pattern that was waiting for this table, and matches nothing in it.
    pub(super) fn missed_in(&self, table: &Table) -> Option<&str> {
        let idle =
            self.filter.patterns.iter().enumerate().filter(|(at, _)| !self.matched.contains(at));
        let mut idle =
            idle.map(|(_, pattern)| pattern).filter(|pattern| !pattern.is_for_any_table());
        idle.find(|pattern| pattern.has_table(table.name())).map(|pattern| &*pattern.text)
    }

    /// The columns in plain sight that are named like a hidden one.
    pub(super) fn namesakes(&self, table: &Table, only_of_idle_patterns: bool) -> Vec<String> {
        let is_namesake = |column: &String| {
            let mut patterns = self.filter.patterns.iter().enumerate();
            let is_idle = |at| !self.matched.contains(&at);
            patterns.any(|(at, pattern)| {
                is_idle(at) && !pattern.is_for_any_column() && pattern.has_column(column)
            }) || (!only_of_idle_patterns && self.names.keys().any(|(_, hidden)| hidden == column))
        };
        let in_sight = names(table)
            .into_iter()
            .zip(self.hiding(table))
            .filter(|(_, patterns)| patterns.is_empty());
        in_sight.map(|(column, _)| column).filter(is_namesake).collect()
    }

    pub(super) fn to_remember(&self, is_present: impl Fn(&str, &str) -> bool) -> HiddenColumns {
        let mut stored = self.filter.to_hidden_columns();
        for ((table, column), patterns) in &self.names {
            let texts: BTreeSet<_> =
                patterns.iter().map(|&at| &self.filter.patterns[at].text).collect();
            stored.names.extend(texts.into_iter().map(|pattern| HiddenColumn {
                pattern: pattern.clone(),
                table: table.clone(),
                column: column.clone(),
                is_present: is_present(table, column),
            }));
        }
        stored
    }
}

pub(super) fn unmatched(pattern: &str, table: &Table) -> String {
    format!(
        "the pattern {pattern:?} matches no column, although there is a table {:?}, so it would hide nothing",
        table.name()
    )
}
