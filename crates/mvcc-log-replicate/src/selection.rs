use std::collections::BTreeSet;
use std::{fmt, iter};

use mvcc_log_cdc::{HiddenColumns, PatternError, TableFilter};
use serde_json::{Value, json};

/// The patterns that a target was built with. They cannot change without a new snapshot.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Selection {
    /// Patterns that include tables, sorted; all tables if there are none.
    pub include: Vec<String>,
    /// Patterns that exclude tables, sorted.
    pub exclude: Vec<String>,
    /// A second selection that a table has to pass too, as with [`TableFilter::within`].
    pub outer: Option<Box<Self>>,
    /// The columns that it does not hold as they are, with the names that they have been followed to.
    pub columns: HiddenColumns,
}

impl Selection {
    /// The patterns of a filter, and of those that it is within.
    pub(crate) fn of(filter: &TableFilter) -> Self {
        fn sorted<'a>(patterns: impl Iterator<Item = &'a str>) -> Vec<String> {
            patterns.collect::<BTreeSet<_>>().into_iter().map(str::to_owned).collect()
        }
        let filters = iter::successors(Some(filter), |filter| filter.outer());
        Self::from_lists(
            filters.flat_map(|filter| [sorted(filter.included()), sorted(filter.excluded())]),
        )
    }

    /// The filter with these patterns.
    pub(crate) fn filter(&self) -> Result<TableFilter, PatternError> {
        let own = TableFilter::new(&self.include, &self.exclude)?;
        Ok(match &self.outer {
            Some(outer) => own.within(outer.filter()?),
            None => own,
        })
    }

    /// The stored form: a JSON array of the included and the excluded patterns, then those of each outer selection.
    /// With hidden columns it is an object around that array. Releases that cannot hide columns refuse such an object.
    pub fn encode(&self) -> String {
        let tables = json!(self.lists().collect::<Vec<_>>());
        if self.columns.is_empty() {
            tables
        } else {
            json!({ "tables": tables, "columns": self.columns })
        }
        .to_string()
    }

    /// Reads the stored form.
    pub fn parse(stored: &str) -> Option<Self> {
        let (tables, columns) = match serde_json::from_str(stored).ok()? {
            Value::Object(mut parts) => {
                (parts.remove("tables")?, serde_json::from_value(parts.remove("columns")?).ok()?)
            }
            tables => (tables, HiddenColumns::default()),
        };
        let lists: Vec<Vec<String>> = serde_json::from_value(tables).ok()?;
        (!lists.is_empty() && lists.len().is_multiple_of(2))
            .then(|| Self { columns, ..Self::from_lists(lists) })
    }

    /// This selection, and then each outer selection.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |layer| layer.outer.as_deref())
    }

    /// Each layer's included and then its excluded patterns.
    pub(crate) fn lists(&self) -> impl Iterator<Item = &Vec<String>> {
        self.layers().flat_map(|layer| [&layer.include, &layer.exclude])
    }

    /// The reverse of [`lists`](Self::lists). A layer without patterns keeps every table, and is dropped.
    pub(crate) fn from_lists(lists: impl IntoIterator<Item = Vec<String>>) -> Self {
        let mut lists = lists.into_iter();
        let layers: Vec<_> = iter::from_fn(|| lists.next().zip(lists.next()))
            .filter(|(include, exclude)| !include.is_empty() || !exclude.is_empty())
            .collect();
        let innermost =
            layers.into_iter().rfold(None, |outer: Option<Self>, (include, exclude)| {
                Some(Self { include, exclude, outer: outer.map(Box::new), ..Self::default() })
            });
        innermost.unwrap_or_default()
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.include[..] {
            [] => write!(f, "for all tables")?,
            tables => write!(f, "for the tables {tables:?}")?,
        }
        if !self.exclude.is_empty() {
            write!(f, " except {:?}", self.exclude)?;
        }
        let HiddenColumns { exclude, hash, include, show, key, .. } = &self.columns;
        if !include.is_empty() {
            write!(f, ", with only the columns {include:?}")?;
        }
        if !show.is_empty() {
            write!(f, ", showing the columns {show:?}")?;
        }
        if !exclude.is_empty() {
            write!(f, ", without the columns {exclude:?}")?;
        }
        if let Some(key) = key {
            write!(
                f,
                ", with the columns {hash:?} hashed under the key whose fingerprint is {key}"
            )?;
        }
        self.outer.iter().try_for_each(|outer| write!(f, ", within a filter {outer}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_within_another_is_stored_whole_and_a_plain_one_as_ever() {
        let filter =
            |include: &[&str], exclude: &[&str]| TableFilter::new(include, exclude).unwrap();
        let plain = Selection::of(&filter(&["b", "a"], &["c"]));
        assert_eq!(plain.encode(), r#"[["a","b"],["c"]]"#);
        assert_eq!(Selection::parse(r#"[["a","b"],["c"]]"#), Some(plain.clone()));
        assert_eq!(Selection::of(&filter(&["b", "a"], &["c"]).within(filter(&[], &[]))), plain);
        assert_eq!(Selection::of(&filter(&[], &[]).within(filter(&["b", "a"], &["c"]))), plain);
        for damaged in ["[]", r#"[["a"]]"#, r#"[["a"],[],["b"]]"#] {
            assert_eq!(Selection::parse(damaged), None);
        }

        let nested =
            filter(&["a*"], &[]).within(filter(&["*z"], &[])).within(filter(&[], &["abz"]));
        let stored = Selection::parse(&Selection::of(&nested).encode()).unwrap().filter().unwrap();
        assert_eq!(
            ["az", "ab", "bz", "abz"].map(|name| stored.keeps(name)),
            [true, false, false, false]
        );
    }
}
