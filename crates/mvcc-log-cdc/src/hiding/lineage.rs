//! Which columns and tables are hidden: those that a pattern names, and those that the schema ties to them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use mvcc_log_format::{CommitTs, Rowid};
use mvcc_log_reader::TableUse;

use super::filter::{Pattern, Treatment};
use super::kinship::{self, columns_of, name_of};
use super::references::{Reference, references_in};
use super::rules::{RuleSet, Rules};
use crate::{SchemaChange, SchemaObject, Table};

/// A table from one change of its definition to the next: its name, and the commit that began it.
pub(super) type Version = (String, CommitTs);

/// The rules that hide a table or list its columns, and those that hide each column.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Marks {
    pub(super) table: RuleSet,
    pub(super) columns: Vec<RuleSet>,
}

/// The table and the columns that are never hidden on suspicion.
#[derive(Debug, Clone, Default)]
pub(super) struct Cleared {
    pub(super) table: bool,
    pub(super) columns: Vec<bool>,
}

/// What reading ahead has found out of each version.
pub(super) type Foreseen = HashMap<Version, (Marks, Cleared)>;

/// One version of a table, and what is hidden of it.
#[derive(Clone)]
pub(super) struct Tracked {
    pub(super) table: Arc<Table>,
    pub(super) version: Version,
    /// The table's first version.
    pub(super) birth: Version,
    /// The table's row in `sqlite_schema`, which is higher for a newer table.
    pub(super) rowid: Rowid,
    /// Every rule that hides the table or a column. `spelled` has only those that match by name.
    pub(super) marks: Marks,
    pub(super) spelled: Marks,
    pub(super) cleared: Cleared,
    references: Arc<[Reference]>,
}

impl Tracked {
    pub(super) fn has_marks(&self) -> bool {
        !self.marks.table.is_empty() || self.marks.columns.iter().any(|rules| !rules.is_empty())
    }

    /// A copy in which only what a pattern names is hidden.
    pub(super) fn as_spelled(&self) -> Self {
        Self { marks: self.spelled.clone(), ..self.clone() }
    }

    pub(super) fn treatments(&self, rules: &Rules) -> Vec<Option<Treatment>> {
        self.marks.columns.iter().map(|marks| rules.treatment(marks)).collect()
    }

    pub(super) fn excluding_rules(&self, rules: &Rules) -> RuleSet {
        self.marks.table.iter().copied().filter(|&rule| rules.excludes_tables(rule)).collect()
    }

    /// Adds rules to the table, unless the user has overruled that.
    pub(super) fn suspect_table(&mut self, added: &RuleSet, rules: &Rules) {
        if !self.cleared.table {
            self.mark_table(added, rules);
        }
    }

    pub(super) fn mark_table(&mut self, added: &RuleSet, rules: &Rules) {
        if added.is_subset(&self.marks.table) {
            return;
        }
        self.marks.table.extend(added);
        for (slot, column) in columns_of(&self.table).iter().enumerate() {
            let is_rowid = self.table.rowid_alias() == Some(slot);
            if !self.cleared.columns[slot] {
                let hiding = rules.for_column(&self.version.0, &self.marks.table, column, is_rowid);
                self.spelled.columns[slot].extend(&hiding);
                self.marks.columns[slot].extend(hiding);
            }
        }
    }

    /// Adds rules to a column, unless the user has overruled that.
    pub(super) fn suspect_column(&mut self, slot: usize, added: &RuleSet) {
        if !self.cleared.columns[slot] {
            self.marks.columns[slot].extend(added);
        }
    }

    /// Adds rules to the table and to each column, unless the user has overruled that.
    fn suspect(&mut self, marks: &Marks, rules: &Rules) {
        self.suspect_table(&marks.table, rules);
        for (slot, added) in marks.columns.iter().enumerate() {
            self.suspect_column(slot, added);
        }
    }

    /// Hides what a copy of `original` would have of its hidden columns. `may_rename` allows for other names.
    pub(super) fn suspect_copy_of(&mut self, original: &Self, may_rename: bool, rules: &Rules) {
        let lists =
            original.marks.table.iter().copied().filter(|&rule| rules.is_list(rule)).collect();
        self.suspect_table(&lists, rules);
        // A list says by itself which names are shown, and needs no guess.
        let named = |slot: usize| &original.marks.columns[slot] - &lists;
        let pairs = kinship::same_names(&original.table, &self.table);
        pairs.iter().for_each(|&(slot, place)| self.suspect_column(place, &named(slot)));
        let guesses = if may_rename {
            kinship::renamed_in_copy(&original.table, &self.table)
        } else {
            Vec::new()
        };
        let has_home = |slot: usize| {
            guesses.iter().any(|&(gone, place)| {
                gone == slot && self.marks.columns[place] == original.marks.columns[slot]
            })
        };
        let homeless: Vec<_> = guesses.iter().filter(|&&(slot, _)| !has_home(slot)).collect();
        homeless.into_iter().for_each(|&(slot, place)| self.suspect_column(place, &named(slot)));
    }
}

/// Two versions, of which the later may have the other's values in these pairs of columns.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) old: Tracked,
    pub(super) new: Version,
    /// When the table of the later one was created.
    pub(super) born: CommitTs,
    pub(super) pairs: Vec<(usize, usize)>,
    /// Whether they are one table, and not two.
    pub(super) is_alter: bool,
    /// Whether an earlier run, or reading ahead, has already decided what the later version hides.
    pub(super) is_settled: bool,
}

impl Link {
    /// The pairs whose later column is hidden more than any column that it may have been.
    pub(super) fn unexplained<'a>(
        &'a self,
        later: &'a Marks,
        rules: &'a Rules,
    ) -> impl Iterator<Item = &'a (usize, usize)> {
        self.pairs.iter().filter(|&&(_, place)| {
            let mut sources = self.pairs.iter().filter(|&&(_, other)| other == place);
            sources.all(|&(slot, _)| {
                rules.treatment(&self.old.marks.columns[slot])
                    < rules.treatment(&later.columns[place])
            })
        })
    }
}

#[derive(Clone)]
pub(super) struct Lineage {
    pub(super) rules: Arc<Rules>,
    /// The present tables, by name in lower case.
    pub(super) tables: BTreeMap<String, Tracked>,
    /// The table that last had each name, for the table that takes it next.
    former: HashMap<String, Tracked>,
    foreseen: Foreseen,
    /// Whether the schema is known whole, which it is not for a log by itself.
    is_complete: bool,
    /// Set while an earlier run, or reading ahead, has decided what is hidden. Nothing new is suspected then.
    pub(super) is_settled: bool,
}

impl Lineage {
    pub(super) fn new<'o>(
        rules: Arc<Rules>,
        objects: impl Iterator<Item = &'o SchemaObject>,
        is_complete: bool,
    ) -> Self {
        let (tables, former, foreseen) = Default::default();
        let mut lineage = Self { rules, tables, former, foreseen, is_complete, is_settled: false };
        lineage.meet(objects);
        lineage
    }

    /// A lineage with the same rules that has just these tables.
    pub(super) fn with_only(&self, tables: impl Iterator<Item = Tracked>) -> Self {
        let tables = tables.map(|tracked| (tracked.version.0.clone(), tracked)).collect();
        Self { tables, ..Self::new(self.rules.clone(), std::iter::empty(), true) }
    }

    pub(super) fn of(&self, table: &Table) -> Option<&Tracked> {
        self.tables.get(&name_of(table))
    }

    /// A new version, with what its names and reading ahead say of it.
    fn track(&self, object: &SchemaObject, since: CommitTs) -> Option<Tracked> {
        let (table, rules) = (object.table().filter(|_| !object.is_reserved())?, &self.rules);
        let (name, columns) = (name_of(table), columns_of(table));
        let spell = |name: &str| {
            let of_table = rules.for_table(name);
            let of_column = |(column, slot): (&String, usize)| {
                rules.for_column(name, &of_table, column, table.rowid_alias() == Some(slot))
            };
            Marks { columns: columns.iter().zip(0..).map(of_column).collect(), table: of_table }
        };
        let spelled = spell(&name);
        let cleared = Cleared {
            table: rules.shows(&name, ""),
            columns: columns.iter().map(|column| rules.shows(&name, column)).collect(),
        };
        let has_column_rules = rules.patterns().next().is_some();
        let mut tracked = Tracked {
            table: table.clone(),
            version: (name.clone(), since),
            birth: (name.clone(), since),
            rowid: object.rowid(),
            marks: spelled.clone(),
            spelled,
            cleared,
            references: references_in(
                object.sql().filter(|_| has_column_rules).unwrap_or_default(),
            )
            .into(),
        };
        self.apply_foresight(&mut tracked);
        // A log by itself may never show the table that this one is named after.
        let stem = kinship::stem(&name);
        if !self.is_complete && !self.is_settled && stem != name && !self.tables.contains_key(&stem)
        {
            tracked.suspect(&spell(&stem), rules);
        }
        Some(tracked)
    }

    fn apply_foresight(&self, tracked: &mut Tracked) {
        let fits = |(marks, _): &&(Marks, _)| marks.columns.len() == tracked.marks.columns.len();
        if let Some((marks, cleared)) = self.foreseen.get(&tracked.version).filter(fits) {
            tracked.cleared = cleared.clone();
            tracked.suspect(marks, &self.rules);
        }
    }

    /// Takes what reading ahead has found, for the present tables and those to come.
    pub(super) fn foresee(&mut self, foreseen: Foreseen) {
        self.foreseen = foreseen;
        let mut tables = std::mem::take(&mut self.tables);
        tables.values_mut().for_each(|tracked| self.apply_foresight(tracked));
        self.tables = tables;
    }

    /// Follows a commit's changes to the schema. Returns the versions that it ends, and how they are tied to new ones.
    pub(super) fn change(
        &mut self,
        changes: &[SchemaChange],
        used: &[TableUse],
        at: CommitTs,
    ) -> (Vec<Tracked>, Vec<Link>) {
        // Two tables can swap names, so all old names go before any new one comes.
        let mut take = |old: &SchemaObject| {
            let known = self.tables.remove(&name_of(old.table()?));
            known.or_else(|| self.track(old, CommitTs(0)))
        };
        let olds: Vec<_> = changes.iter().map(|change| take(change.before()?)).collect();
        let mut dropped = Vec::new();
        for (change, old) in changes.iter().zip(&olds) {
            let Some(old) = old else { continue };
            if change.after().is_none_or(|new| !new.name().eq_ignore_ascii_case(&old.version.0)) {
                // One scratch name serves the rebuilds of many tables.
                if !kinship::is_all_scratch(&old.version.0) {
                    self.former.insert(old.version.0.clone(), old.clone());
                }
                dropped.extend(change.after().is_none().then_some(old));
            }
        }
        let (rules, mut links) = (self.rules.clone(), Vec::new());
        for (change, old) in changes.iter().zip(&olds) {
            let Some(mut new) = change.after().and_then(|new| self.track(new, at)) else {
                continue;
            };
            let predecessor = self.former.remove(&new.version.0);
            let mut link = |old: &Tracked, new: &Tracked, pairs, is_alter| {
                links.push(Link {
                    old: old.clone(),
                    new: new.version.clone(),
                    born: new.birth.1,
                    pairs,
                    is_alter,
                    is_settled: self.is_settled,
                });
            };
            if let Some(old) = old {
                let is_rewritten =
                    used.iter().any(|used| used.id == new.table.id() && used.deletes > 0);
                let pairs = kinship::altered(&old.table, &new.table, is_rewritten);
                inherit(old, &mut new, &pairs, predecessor.as_ref(), &rules);
                link(old, &new, pairs, true);
            }
            let is_alike = |gone: &&&Tracked| kinship::resembles(&new.table, &gone.table);
            let unrelated = Vec::from_iter(
                dropped.iter().filter(|_| old.is_none() && predecessor.is_none()).filter(is_alike),
            );
            let is_named_after =
                |gone: &&&Tracked| kinship::is_named_after(&new.version.0, &gone.version.0);
            for original in Vec::from_iter(dropped.iter().filter(is_named_after)) {
                if !self.is_settled && kinship::could_be_copy(&new.table, &original.table) {
                    new.suspect_copy_of(original, true, &rules);
                    if self.guards_its_rows(original) {
                        new.suspect_table(&original.excluding_rules(&rules), &rules);
                    }
                }
            }
            for (original, may_rename) in predecessor
                .iter()
                .map(|old| (old, true))
                .chain(unrelated.into_iter().map(|old| (*old, false)))
            {
                if !self.is_settled {
                    new.suspect_copy_of(original, may_rename, &rules);
                }
                let mut pairs = kinship::same_names(&original.table, &new.table);
                pairs.extend(
                    kinship::renamed_in_copy(&original.table, &new.table)
                        .into_iter()
                        .filter(|_| may_rename),
                );
                link(original, &new, pairs, false);
            }
            self.tables.insert(new.version.0.clone(), new);
        }
        (olds.into_iter().flatten().collect(), links)
    }

    /// Takes in the tables that a log by itself has shown without changing them, and returns their names.
    pub(super) fn meet<'o>(
        &mut self,
        objects: impl Iterator<Item = &'o SchemaObject>,
    ) -> Vec<String> {
        let unmet =
            objects.filter(|object| object.table().is_some_and(|table| self.of(table).is_none()));
        let met = Vec::from_iter(unmet.filter_map(|object| self.track(object, CommitTs(0))));
        let names = met.iter().map(|tracked| tracked.version.0.clone()).collect();
        self.tables.extend(met.into_iter().map(|tracked| (tracked.version.0.clone(), tracked)));
        names
    }

    /// Whether rows that are like this table's are to be left out. A scratch copy of a table in sight hides nothing.
    pub(super) fn guards_its_rows(&self, tracked: &Tracked) -> bool {
        let name = &tracked.version.0;
        let is_copy_of = |(original, other): (&String, &Tracked)| {
            kinship::is_named_after(name, original) && other.excluding_rules(&self.rules).is_empty()
        };
        let is_spelled = tracked.spelled.table.iter().any(|&rule| self.rules.excludes_tables(rule));
        !tracked.excluding_rules(&self.rules).is_empty()
            && !(is_spelled
                && (kinship::is_all_scratch(name) || self.tables.iter().any(is_copy_of)))
    }

    /// Spreads the marks to the tables that are named after a marked one, and along foreign keys.
    pub(super) fn spread(&mut self) {
        let rules = self.rules.clone();
        while !self.is_settled {
            let marked: Vec<_> =
                self.tables.values().filter(|tracked| tracked.has_marks()).cloned().collect();
            for original in &marked {
                let (name, guards_rows) = (&original.version.0, self.guards_its_rows(original));
                for (other, tracked) in &mut self.tables {
                    if kinship::is_named_after(other, name)
                        && kinship::could_be_copy(&tracked.table, &original.table)
                    {
                        tracked.suspect_copy_of(original, true, &rules);
                        if guards_rows {
                            tracked.suspect_table(&original.excluding_rules(&rules), &rules);
                        }
                    }
                    // A table that takes a pattern's name, long after the last one that had it, may be made from a copy.
                    let names_it = |(rule, pattern): (usize, &Pattern)| {
                        !pattern.is_for_any_table()
                            && pattern.has_table(other)
                            && original.marks.columns.iter().any(|marks| marks.contains(&rule))
                    };
                    if !tracked.has_marks() && rules.patterns().any(names_it) {
                        tracked.suspect_copy_of(original, false, &rules);
                    }
                    for reference in tracked
                        .references
                        .clone()
                        .iter()
                        .filter(|reference| reference.parent == *name)
                    {
                        let slot_of = |table: &Table, name| {
                            columns_of(table).iter().position(|column| column == name)
                        };
                        let parent = match &reference.parent_column {
                            Some(column) => slot_of(&original.table, column),
                            None => original.table.key().get(reference.place).copied(),
                        };
                        if let Some((parent, slot)) =
                            parent.zip(slot_of(&tracked.table, &reference.column))
                        {
                            tracked.suspect_column(slot, &original.marks.columns[parent]);
                        }
                    }
                }
            }
            let now = self.tables.values().filter(|tracked| tracked.has_marks());
            if now.map(|tracked| &tracked.marks).eq(marked.iter().map(|tracked| &tracked.marks)) {
                return;
            }
        }
    }
}

/// Carries marks across an ALTER. What was hidden stays so whatever it is called now, since no commit brings its values.
fn inherit(
    old: &Tracked,
    new: &mut Tracked,
    pairs: &[(usize, usize)],
    predecessor: Option<&Tracked>,
    rules: &Rules,
) {
    new.birth = old.birth.clone();
    let (from, to) = (&old.version.0, &new.version.0);
    // An excluded scratch table that replaces a table in sight is that table's rebuild.
    let is_rebuild = kinship::is_all_scratch(from)
        || kinship::is_named_after(from, to)
        || predecessor.is_some_and(|replaced| replaced.excluding_rules(rules).is_empty());
    let is_released = |rule: &usize| {
        rules.excludes_tables(*rule)
            && old.spelled.table.contains(rule)
            && (is_rebuild || new.cleared.table)
    };
    let kept = old.marks.table.iter().copied().filter(|rule| !is_released(rule)).collect();
    new.mark_table(&kept, rules);
    for &(slot, place) in pairs {
        new.marks.columns[place].extend(&old.marks.columns[slot]);
    }
}
