//! What a copy of a table would have to hide, in a form that outlasts the table.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// The digest of a column's name, or of the table's if `column` is empty.
pub(super) fn name_digest(table: &str, column: &str) -> u32 {
    xxh3_64(format!("{table}\0{column}").as_bytes()) as u32
}

/// A table's names as digests, and the rules that apply to each. A rule is its number, or its digest where it is stored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Imprint<R: Ord = usize> {
    pub(super) table: u32,
    /// The rules that list the table's allowed columns, or that leave its successor out.
    #[serde(rename = "lists")]
    pub(super) table_rules: BTreeSet<R>,
    /// Each digest is of the column's name alone, so that it can be found in another table.
    pub(super) columns: Vec<(u32, BTreeSet<R>)>,
}

impl<R: Ord + Copy> Imprint<R> {
    pub(super) fn hides_anything(&self) -> bool {
        !self.table_rules.is_empty() || self.columns.iter().any(|(_, rules)| !rules.is_empty())
    }

    /// The same imprint, with each rule named in another way.
    pub(super) fn with_rules<S: Ord, I: IntoIterator<Item = S>>(
        &self,
        rename: impl Fn(R) -> I,
    ) -> Imprint<S> {
        let renamed = |rules: &BTreeSet<R>| rules.iter().copied().flat_map(&rename).collect();
        let columns = self.columns.iter().map(|(name, rules)| (*name, renamed(rules))).collect();
        Imprint { table: self.table, table_rules: renamed(&self.table_rules), columns }
    }
}
