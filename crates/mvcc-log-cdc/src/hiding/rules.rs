//! The patterns of a stream, numbered, so that a mark can say which of them it goes back to.

use std::collections::BTreeSet;

use super::filter::{Effect, HashKey, Pattern, Treatment};
use super::kinship::stem;
use crate::StreamOptions;
use crate::filter::NamePattern;

/// Numbers of rules.
pub(super) type RuleSet = BTreeSet<usize>;

pub(super) enum Rule {
    Columns(Pattern),
    /// A pattern that excludes tables.
    Tables(NamePattern),
}

impl Rule {
    pub(super) fn text(&self) -> &str {
        match self {
            Self::Columns(pattern) => &pattern.text,
            Self::Tables(glob) => glob.text(),
        }
    }
}

pub(super) struct Rules {
    pub(super) all: Vec<Rule>,
    shown: Vec<Pattern>,
    pub(super) key: Option<HashKey>,
}

impl Rules {
    pub(super) fn new(options: &StreamOptions) -> Self {
        let filter = &options.columns;
        let (shown, hiding): (Vec<_>, Vec<_>) =
            filter.patterns.iter().cloned().partition(|pattern| pattern.effect == Effect::Show);
        let innermost = filter.guarded.as_ref().unwrap_or(&options.filter);
        let layers = std::iter::successors(Some(innermost), |layer| layer.outer());
        let tables = layers
            .flat_map(|layer| layer.excluded())
            .filter_map(|text| NamePattern::new(text).ok());
        let all = hiding.into_iter().map(Rule::Columns).chain(tables.map(Rule::Tables)).collect();
        Self { all, shown, key: filter.key.clone() }
    }

    /// The patterns for columns, with their numbers.
    pub(super) fn patterns(&self) -> impl Iterator<Item = (usize, &Pattern)> {
        self.all.iter().enumerate().filter_map(|(number, rule)| match rule {
            Rule::Columns(pattern) => Some((number, pattern)),
            Rule::Tables(_) => None,
        })
    }

    /// Whether a pattern for columns is about a table of this name.
    pub(super) fn has_pattern_for(&self, table: &str) -> bool {
        self.patterns().any(|(_, pattern)| pattern.has_table(table))
    }

    /// The rules that exclude a table of this name, or list its columns.
    pub(super) fn for_table(&self, table: &str) -> RuleSet {
        let applies = |&number: &usize| match &self.all[number] {
            Rule::Columns(pattern) => pattern.effect == Effect::Include && pattern.has_table(table),
            Rule::Tables(glob) => glob.matches(table),
        };
        (0..self.all.len()).filter(applies).collect()
    }

    /// The rules that hide a column by its name. `of_table` are those that apply to its table.
    pub(super) fn for_column(
        &self,
        table: &str,
        of_table: &RuleSet,
        column: &str,
        is_rowid: bool,
    ) -> RuleSet {
        let lists = || self.patterns().filter(|(number, _)| of_table.contains(number));
        let is_allowed = is_rowid || lists().any(|(_, list)| list.has_column(column));
        let naming = self.patterns().filter(|(_, pattern)| {
            pattern.effect != Effect::Include
                && pattern.has_table(table)
                && pattern.has_column(column)
        });
        naming.chain(lists().take(usize::from(!is_allowed))).map(|(number, _)| number).collect()
    }

    pub(super) fn excludes_tables(&self, number: usize) -> bool {
        matches!(self.all[number], Rule::Tables(_))
    }

    /// Whether it lists a table's allowed columns.
    pub(super) fn is_list(&self, number: usize) -> bool {
        matches!(&self.all[number], Rule::Columns(pattern) if pattern.effect == Effect::Include)
    }

    /// Whether it spells one table's name, and so is not about a whole family of tables.
    pub(super) fn is_literal(&self, number: usize) -> bool {
        !self.all[number].text().contains(['*', '?', '[', '{'])
    }

    pub(super) fn treatment(&self, rules: &RuleSet) -> Option<Treatment> {
        let of = |&number: &usize| match &self.all[number] {
            Rule::Columns(pattern) if pattern.effect == Effect::Hash => Treatment::Hash,
            _ => Treatment::Exclude,
        };
        rules.iter().map(of).max()
    }

    /// Whether a `showing` pattern covers this column, or the whole table if `column` is empty. It covers the table's
    /// scratch copies too.
    pub(super) fn shows(&self, table: &str, column: &str) -> bool {
        self.shown.iter().any(|pattern| {
            (pattern.has_table(table) || pattern.has_table(&stem(table)))
                && if column.is_empty() {
                    pattern.is_for_any_column()
                } else {
                    pattern.has_column(column)
                }
        })
    }
}
