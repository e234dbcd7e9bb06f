//! Which columns and tables are hidden: those that a pattern names, and those that the schema ties to them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use mvcc_log_format::CommitTs;
use mvcc_log_reader::TableUse;

use super::filter::{Pattern, Treatment};
use super::imprint::{Imprint, name_digest};
use super::kinship::{self, columns_of, name_of};
use super::references::references_in;
use super::rules::Rules;
use super::tracked::{Cleared, Marks, Tracked, Version};
use crate::{SchemaChange, SchemaObject, Table};

/// Of the tables that have given up their names, the newest are remembered up to this many columns in all.
const DEPARTED_COLUMNS: usize = 1024;

/// What reading ahead has found out of each version.
#[derive(Clone, Default)]
pub(super) struct Foreseen {
    pub(super) marks: HashMap<Version, (Marks, Cleared)>,
    /// What each one that was renamed hid in the first reading, before marks were traced back to it.
    pub(super) first_imprints: HashMap<Version, Imprint>,
}

/// Two versions, of which the later may have the other's values in these pairs of columns.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) old: Tracked,
    pub(super) new: Version,
    /// When the table of the later one was created.
    pub(super) born: CommitTs,
    pub(super) pairs: Vec<(usize, usize)>,
    /// The places at which the rows may have kept their values, under another name.
    renamed: BTreeSet<usize>,
    /// Whether they are one table, and not two.
    pub(super) is_alter: bool,
    /// Whether an earlier run, or reading ahead, has already decided what the later version hides.
    pub(super) is_settled: bool,
}

impl Link {
    /// Whether rows that were passed on may keep their values in a column that is now hashed. Whatever else that column
    /// may have been, it would then have a mix of values and hashes.
    pub(super) fn keeps_values_to_hash(&self, place: usize, now: Option<Treatment>) -> bool {
        now == Some(Treatment::Hash) && self.renamed.contains(&place)
    }

    /// The pairs whose later column is hidden more than any column that it may have been.
    pub(super) fn unexplained<'a>(
        &'a self,
        later: &'a Marks,
        rules: &'a Rules,
    ) -> impl Iterator<Item = &'a (usize, usize)> {
        self.pairs.iter().filter(|&&(slot, place)| {
            let now = rules.treatment(&later.columns[place]);
            let was_less = |slot: usize| rules.treatment(&self.old.marks.columns[slot]) < now;
            if slot == place && self.keeps_values_to_hash(place, now) {
                return was_less(slot);
            }
            self.pairs.iter().all(|&(source, other)| other != place || was_less(source))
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
    /// What the tables that gave up their names hid, the oldest first. Unlike `former`, this outlasts a restart.
    pub(super) departed: Vec<Imprint>,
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
        let (tables, former, departed, foreseen) = Default::default();
        let mut lineage =
            Self { rules, tables, former, departed, foreseen, is_complete, is_settled: false };
        lineage.meet(objects);
        lineage
    }

    /// A lineage with the same rules that has just these tables.
    pub(super) fn with_only(&self, tables: impl Iterator<Item = Tracked>) -> Self {
        let tables = tables.map(|tracked| (tracked.version.name.clone(), tracked)).collect();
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
        let version = Version { name: name.clone(), since };
        // Foreign keys matter only to patterns for columns.
        let sql = object.sql().filter(|_| rules.patterns().next().is_some());
        let mut tracked = Tracked {
            table: table.clone(),
            version: version.clone(),
            birth: version,
            rowid: object.rowid(),
            marks: spelled.clone(),
            spelled,
            cleared,
            references: references_in(sql.unwrap_or_default()).into(),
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
        if let Some((marks, cleared)) = self.foreseen.marks.get(&tracked.version).filter(fits) {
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
            if change.after().is_none_or(|new| !new.name().eq_ignore_ascii_case(&old.version.name))
            {
                // One scratch name serves the rebuilds of many tables.
                if !kinship::is_all_scratch(&old.version.name) {
                    self.former.insert(old.version.name.clone(), old.clone());
                }
                dropped.extend(change.after().is_none().then_some(old));
            }
        }
        let (rules, mut links) = (self.rules.clone(), Vec::new());
        for (change, old) in changes.iter().zip(&olds) {
            let Some(mut new) = change.after().and_then(|new| self.track(new, at)) else {
                continue;
            };
            let predecessor = self.former.remove(&new.version.name);
            let mut link = |old: &Tracked, new: &Tracked, pairs, is_alter| {
                let renamed = match is_alter {
                    true => kinship::renamed_in_place(&old.table, &new.table),
                    false => BTreeSet::new(),
                };
                links.push(Link {
                    old: old.clone(),
                    new: new.version.clone(),
                    born: new.birth.since,
                    pairs,
                    renamed,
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
            for &original in &dropped {
                if !self.is_settled && new.is_named_as_copy_of(original) {
                    new.suspect_copy_of(original, true, &rules);
                    if self.guards_its_rows(original) {
                        new.suspect_table(&original.excluding_rules(&rules), &rules);
                    }
                }
            }
            // A table may be a copy of the one whose name it takes. If there is none, a new table may be a copy of one
            // with like columns that this commit drops.
            let may_rename = predecessor.is_some();
            let mut originals = Vec::from_iter(&predecessor);
            if old.is_none() && predecessor.is_none() {
                originals = dropped.clone();
                originals.retain(|gone| kinship::resembles(&new.table, &gone.table));
            }
            for original in originals {
                if !self.is_settled {
                    new.suspect_copy_of(original, may_rename, &rules);
                }
                let mut pairs = kinship::same_names(&original.table, &new.table);
                if may_rename {
                    pairs.extend(kinship::renamed_in_copy(&original.table, &new.table));
                }
                link(original, &new, pairs, false);
            }
            if let Some(imprint) = self.take_departed(name_digest(&new.version.name, ""))
                && !self.is_settled
            {
                new.suspect_imprint(&imprint, true, &rules);
            }
            self.tables.insert(new.version.name.clone(), new);
        }
        for old in olds.iter().flatten().filter(|old| old.has_marks()) {
            let name = &old.version.name;
            // The next table of a name like `users_new` is suspected by that alone.
            let is_copy_of = |(other, tracked): (&String, &Tracked)| {
                kinship::is_named_after(name, other) && tracked.has_marks()
            };
            if self.former.contains_key(name) && !self.tables.iter().any(is_copy_of) {
                // A table that is only renamed has marks from its later names, which cast no suspicion on this one.
                let is_dropped = dropped.iter().any(|gone| gone.version == old.version);
                self.add_departed(if is_dropped {
                    old.parting_imprint(&rules)
                } else {
                    self.first_imprint(old)
                });
            }
        }
        (olds.into_iter().flatten().collect(), links)
    }

    /// What a version hid before marks were traced back to it from its later names.
    pub(super) fn first_imprint(&self, ended: &Tracked) -> Imprint {
        let foreseen = self.foreseen.first_imprints.get(&ended.version).cloned();
        foreseen.unwrap_or_else(|| ended.parting_imprint(&self.rules))
    }

    fn take_departed(&mut self, table: u32) -> Option<Imprint> {
        let place = self.departed.iter().position(|imprint| imprint.table == table)?;
        Some(self.departed.remove(place))
    }

    fn add_departed(&mut self, imprint: Imprint) {
        self.take_departed(imprint.table);
        self.departed.extend(imprint.hides_anything().then_some(imprint));
        let columns = |all: &[Imprint]| all.iter().map(|it| it.columns.len()).sum::<usize>();
        while self.departed.len() > 1 && columns(&self.departed) > DEPARTED_COLUMNS {
            self.departed.remove(0);
        }
    }

    /// Takes over a table that an earlier run saw give up its name. In a gap, another may have taken that.
    pub(super) fn recall_departed(&mut self, imprint: Imprint) {
        match self.tables.iter_mut().find(|(name, _)| name_digest(name, "") == imprint.table) {
            Some((_, successor)) => successor.suspect_imprint(&imprint, true, &self.rules),
            None => self.add_departed(imprint),
        }
    }

    /// Takes in the tables that a log by itself has shown without changing them, and returns their names.
    pub(super) fn meet<'o>(
        &mut self,
        objects: impl Iterator<Item = &'o SchemaObject>,
    ) -> Vec<String> {
        let unmet =
            objects.filter(|object| object.table().is_some_and(|table| self.of(table).is_none()));
        let met = Vec::from_iter(unmet.filter_map(|object| self.track(object, CommitTs(0))));
        let names = met.iter().map(|tracked| tracked.version.name.clone()).collect();
        self.tables.extend(met.into_iter().map(|tracked| (tracked.version.name.clone(), tracked)));
        names
    }

    /// Whether rows that are like this table's are to be left out. A scratch copy of a table in sight hides nothing.
    pub(super) fn guards_its_rows(&self, tracked: &Tracked) -> bool {
        let name = &tracked.version.name;
        let is_copy_of = |(original, other): (&String, &Tracked)| {
            kinship::is_named_after(name, original) && !other.is_excluded(&self.rules)
        };
        let is_spelled = tracked.spelled.table.iter().any(|&rule| self.rules.excludes_tables(rule));
        tracked.is_excluded(&self.rules)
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
                let (name, guards_rows) = (&original.version.name, self.guards_its_rows(original));
                for (other, tracked) in &mut self.tables {
                    if tracked.is_named_as_copy_of(original) {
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
                    for reference in
                        tracked.references.clone().iter().filter(|it| it.parent == *name)
                    {
                        let parent = match &reference.parent_column {
                            Some(column) => original.table.slot_of(column),
                            None => original.table.key().get(reference.place).copied(),
                        };
                        if let Some((parent, slot)) =
                            parent.zip(tracked.table.slot_of(&reference.column))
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
    let (from, to) = (&old.version.name, &new.version.name);
    // An excluded scratch table that replaces a table in sight is that table's rebuild.
    let is_rebuild = kinship::is_all_scratch(from)
        || kinship::is_named_after(from, to)
        || predecessor.is_some_and(|replaced| !replaced.is_excluded(rules));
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
    // A table with no column in sight is left out. A new column must not bring it back without its rows.
    if old.treatments(rules).iter().all(|&treatment| treatment == Some(Treatment::Exclude)) {
        let all = old.marks.columns.iter().flatten().copied().collect();
        (0..new.marks.columns.len()).for_each(|place| new.suspect_column(place, &all));
    }
}
