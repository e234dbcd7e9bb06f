//! One version of a table, and the marks that say what is hidden of it.

use std::collections::HashMap;
use std::sync::Arc;

use mvcc_log_format::{CommitTs, Rowid};

use super::filter::Treatment;
use super::imprint::{Imprint, name_digest};
use super::kinship::{columns_of, could_be_copy, is_named_after};
use super::references::Reference;
use super::rules::{RuleSet, Rules};
use crate::Table;

/// A table from one change of its definition to the next.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Version {
    /// In lower case.
    pub(super) name: String,
    /// The commit that began it.
    pub(super) since: CommitTs,
}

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
    pub(super) references: Arc<[Reference]>,
}

impl Tracked {
    pub(super) fn has_marks(&self) -> bool {
        !self.marks.table.is_empty() || self.has_hidden_columns()
    }

    pub(super) fn has_hidden_columns(&self) -> bool {
        self.marks.columns.iter().any(|rules| !rules.is_empty())
    }

    pub(super) fn is_excluded(&self, rules: &Rules) -> bool {
        self.marks.table.iter().any(|&rule| rules.excludes_tables(rule))
    }

    /// Whether its name is the original's with scratch words around it, and its columns allow for a copy.
    pub(super) fn is_named_as_copy_of(&self, original: &Self) -> bool {
        is_named_after(&self.version.name, &original.version.name)
            && could_be_copy(&self.table, &original.table)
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

    /// Adds rules to the table, and hides the columns that they do not allow.
    pub(super) fn mark_table(&mut self, added: &RuleSet, rules: &Rules) {
        if added.is_subset(&self.marks.table) {
            return;
        }
        self.marks.table.extend(added);
        for (slot, column) in columns_of(&self.table).iter().enumerate() {
            let is_rowid = self.table.rowid_alias() == Some(slot);
            if !self.cleared.columns[slot] {
                let hiding =
                    rules.for_column(&self.version.name, &self.marks.table, column, is_rowid);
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
    pub(super) fn suspect(&mut self, marks: &Marks, rules: &Rules) {
        self.suspect_table(&marks.table, rules);
        for (slot, added) in marks.columns.iter().enumerate() {
            self.suspect_column(slot, added);
        }
    }

    fn column_digests(&self) -> impl Iterator<Item = u32> + use<> {
        columns_of(&self.table).into_iter().map(|column| name_digest("", &column))
    }

    pub(super) fn imprint(&self, rules: &Rules) -> Imprint {
        let lists = self.marks.table.iter().copied().filter(|&rule| rules.is_list(rule));
        Imprint {
            table: name_digest(&self.version.name, ""),
            table_rules: lists.collect(),
            columns: self.column_digests().zip(self.marks.columns.clone()).collect(),
        }
    }

    /// The imprint for the table that takes its name. If it was left out as a suspected copy, that one is too.
    pub(super) fn parting_imprint(&self, rules: &Rules) -> Imprint {
        let mut imprint = self.imprint(rules);
        imprint.table_rules.extend(&self.excluding_rules(rules) - &self.spelled.table);
        imprint
    }

    /// Hides what a copy of `original` would have of its hidden columns. `may_rename` allows for other names.
    pub(super) fn suspect_copy_of(&mut self, original: &Self, may_rename: bool, rules: &Rules) {
        self.suspect_imprint(&original.imprint(rules), may_rename, rules);
    }

    pub(super) fn suspect_imprint(&mut self, original: &Imprint, may_rename: bool, rules: &Rules) {
        self.suspect_table(&original.table_rules, rules);
        let mut fresh: HashMap<_, _> = self.column_digests().zip(0..).collect();
        let mut gone = Vec::new();
        for (name, marks) in &original.columns {
            match fresh.remove(name) {
                // A list says by itself which names are shown, and needs no guess.
                Some(place) => self.suspect_column(place, &(marks - &original.table_rules)),
                None => gone.extend((may_rename && !marks.is_empty()).then_some(marks)),
            }
        }
        // A hidden column that is gone may be any of the new ones, unless one of those is hidden in the same way.
        fresh.retain(|_, place| self.table.rowid_alias() != Some(*place));
        gone.retain(|&marks| fresh.values().all(|&place| self.marks.columns[place] != *marks));
        let homeless =
            &gone.into_iter().flatten().copied().collect::<RuleSet>() - &original.table_rules;
        fresh.into_values().for_each(|place| self.suspect_column(place, &homeless));
    }
}
