//! Narrows a table down to the rows that may meet some conditions.
//!
//! An index in the pages knows nothing of the frames. So the rows that they wrote are found by a digest of their
//! values, as are all rows of a table that is searched again and again without an index.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use mvcc_log_format::Record;
use mvcc_log_history::Direction;

use super::indexes::{Collation, KeyPart, StoredIndex, stored_indexes};
use super::{State, StateRow};
use crate::{CdcError, Rowid, Table, Value};

/// With more matches in an index than this, a scan takes less memory and little more time.
const MAX_MATCHES: usize = 1 << 20;

/// How a column has to compare to a value. A strict comparison is given as the one that includes the value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are =, >= and <=")]
pub enum Comparison {
    Equal,
    AtLeast,
    AtMost,
}

/// A condition without its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Term {
    /// The column, as an index into [`Table::columns`].
    pub slot: usize,
    /// How it is compared.
    pub comparison: Comparison,
    /// How texts are compared.
    pub collation: Collation,
}

/// A term with its value, which is compared as it is: no affinity is applied.
pub type Condition<'a> = (Term, Value<'a>);

/// Each row's digest and rowid, sorted.
type Digests = Vec<(i64, Rowid)>;

/// What is known of how to search one table.
pub(super) struct Lookups {
    indexes: Vec<StoredIndex>,
    /// By the digested columns and the rows that are covered. `None` after the first search, which may be the
    /// only one.
    digests: HashMap<(Vec<usize>, Covered), Option<Digests>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Covered {
    RowsInFrames,
    AllRows,
}

/// A hash on which keys agree if any collation calls them equal; `None` with a NULL, which equals nothing.
pub(crate) fn digest<'v>(key: impl IntoIterator<Item = Value<'v>>) -> Option<i64> {
    let mut hasher = DefaultHasher::new();
    for value in key {
        match value {
            Value::Null => return None,
            Value::Integer(integer) => (integer as f64).to_bits().hash(&mut hasher),
            Value::Real(real) => (real + 0.0).to_bits().hash(&mut hasher),
            Value::Text(bytes) => {
                String::from_utf8_lossy(bytes).trim_end().to_lowercase().hash(&mut hasher)
            }
            Value::Blob(bytes) => bytes.hash(&mut hasher),
        }
    }
    Some(hasher.finish() as i64)
}

impl KeyPart {
    fn takes(&self, term: &Term) -> bool {
        (self.slot, self.collation) == (term.slot, term.collation)
    }
}

impl StoredIndex {
    /// How many of its first columns the terms fix, and whether they bound the next.
    fn reach<'t>(&self, terms: impl Iterator<Item = &'t Term> + Clone) -> (usize, bool) {
        let is_fixed = |part: &&KeyPart| {
            terms.clone().any(|term| part.takes(term) && term.comparison == Comparison::Equal)
        };
        let fixed = self.parts.iter().take_while(is_fixed).count();
        let next = self.parts.get(fixed);
        (fixed, next.is_some_and(|part| terms.clone().any(|term| part.takes(term))))
    }

    /// Whether an entry is before those that meet the conditions on its first `count` columns, or after them.
    fn locate(&self, count: usize, conditions: &[Condition<'_>], entry: Record<'_>) -> Ordering {
        for (part, own) in self.parts.iter().zip(entry.values()).take(count) {
            let taken = || conditions.iter().filter(|(term, _)| part.takes(term));
            // Two conditions that contradict each other would put an entry on both sides.
            let first = |wanted| taken().find(|(term, _)| term.comparison == wanted);
            let bound = |wanted| first(Comparison::Equal).or(first(wanted)).map(|it| it.1);
            let is = |side, value| part.collation.compare(own, value) == side;
            let side = if bound(Comparison::AtLeast).is_some_and(|it| is(Ordering::Less, it)) {
                Ordering::Less
            } else if bound(Comparison::AtMost).is_some_and(|it| is(Ordering::Greater, it)) {
                Ordering::Greater
            } else {
                continue;
            };
            return if part.is_descending { side.reverse() } else { side };
        }
        Ordering::Equal
    }
}

impl State {
    fn lookups(&mut self, table: &Table) -> Result<&mut Lookups, CdcError> {
        use std::collections::hash_map::Entry;
        Ok(match self.lookups.entry(table.id()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let pages = self.rows.in_pages(table, &self.path)?;
                let indexes = pages.map(|pages| stored_indexes(pages.schema, pages.root, table));
                new.insert(Lookups {
                    indexes: indexes.unwrap_or_default(),
                    digests: HashMap::new(),
                })
            }
        })
    }

    /// For the best index: how many of its first columns the terms fix, and whether they bound the next.
    pub fn index_reach(
        &mut self,
        table: &Table,
        terms: &[Term],
    ) -> Result<(usize, bool), CdcError> {
        let indexes = self.lookups(table)?.indexes.iter();
        Ok(indexes.map(|index| index.reach(terms.iter())).max().unwrap_or_default())
    }

    /// The rowids of all rows that meet the conditions and perhaps of others, ascending. `None` means that all rows have
    /// to be looked at.
    pub fn candidates(
        &mut self,
        table: &Table,
        conditions: &[Condition<'_>],
    ) -> Result<Option<Vec<Rowid>>, CdcError> {
        let terms = conditions.iter().map(|(term, _)| term);
        let indexes = self.lookups(table)?.indexes.iter();
        let best = indexes.map(|index| (index.reach(terms.clone()), index)).max_by_key(|it| it.0);
        let best = best.filter(|&(reach, _)| reach != (0, false)).map(|it| (it.0, it.1.clone()));
        let equal = conditions.iter().filter(|(term, _)| term.comparison == Comparison::Equal);
        let equal = Vec::from_iter(equal.copied());
        let (Some(((fixed, is_bounded), index)), Some(pages)) =
            (best, self.rows.in_pages(table, &self.path)?)
        else {
            return self.digested(table, &equal, Covered::AllRows);
        };
        let (mut rowids, count) = (Vec::new(), fixed + usize::from(is_bounded));
        let locate = |entry: Record<'_>| index.locate(count, conditions, entry);
        pages.finder.for_each_indexed(index.root, &locate, &mut |rowid| {
            rowids.push(rowid);
            rowids.len() <= MAX_MATCHES
        })?;
        if rowids.len() > MAX_MATCHES {
            return Ok(None);
        }
        match self.digested(table, &equal, Covered::RowsInFrames)? {
            Some(written) => rowids.extend(written),
            None => self.for_each(table, Covered::RowsInFrames, |row| rowids.push(row.rowid()))?,
        }
        rowids.sort_unstable();
        rowids.dedup();
        Ok(Some(rowids))
    }

    /// The covered rows whose digest is that of these values. `None` at the first search by these columns, for which a
    /// scan is cheaper.
    fn digested(
        &mut self,
        table: &Table,
        equal: &[Condition<'_>],
        covered: Covered,
    ) -> Result<Option<Vec<Rowid>>, CdcError> {
        let key = (Vec::from_iter(equal.iter().map(|(term, _)| term.slot)), covered);
        match self.lookups(table)?.digests.get(&key).map(Option::is_some) {
            _ if equal.is_empty() => return Ok(None),
            None => drop(self.lookups(table)?.digests.insert(key.clone(), None)),
            Some(false) => {
                let mut all = Vec::new();
                self.for_each(table, covered, |row| {
                    let values = key.0.iter().map(|&slot| row.value(table, slot));
                    all.extend(digest(values).map(|digest| (digest, row.rowid())));
                })?;
                all.sort_unstable();
                self.lookups(table)?.digests.insert(key.clone(), Some(all));
            }
            Some(true) => {}
        }
        let wanted = digest(equal.iter().map(|&(_, value)| value));
        Ok(self.lookups(table)?.digests[&key].as_ref().map(|all| {
            let from = all[all.partition_point(|it| Some(it.0) < wanted)..].iter();
            from.take_while(|it| Some(it.0) == wanted).map(|it| it.1).collect()
        }))
    }

    fn for_each(
        &mut self,
        table: &Table,
        covered: Covered,
        mut visit: impl FnMut(&StateRow),
    ) -> Result<(), CdcError> {
        if covered == Covered::AllRows {
            return self.for_each_row(table, |row| {
                visit(row);
                Ok(())
            });
        }
        let (mut row, mut next) = (StateRow::default(), Some(Rowid(i64::MIN)));
        while let Some(from) = next
            && let Some(rowid) = self.rows.nearest_in_frames(table, from, Direction::Up)?
        {
            if self.find(table, rowid, &mut row)? {
                visit(&row);
            }
            next = Direction::Up.step(rowid);
        }
        Ok(())
    }
}
