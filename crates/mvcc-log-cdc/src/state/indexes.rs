//! Which indexes in the pages can find a table's rows, and the order of their entries.

use std::cmp::Ordering;

use mvcc_log_format::ObjectKind;
use mvcc_log_history::SchemaEntry;
use turso_parser::ast::{ColumnConstraint, Expr, SortOrder, Stmt};

use crate::schema::{TableDefinition, listed_name, lower_case, names_in};
use crate::{Column, Table, Value, parse_statement};

/// How two texts are compared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are SQLite's three collations")]
pub enum Collation {
    Binary,
    NoCase,
    RightTrim,
}

impl Collation {
    /// `None` for a collation that SQLite does not have.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "binary" => Some(Self::Binary),
            "nocase" => Some(Self::NoCase),
            "rtrim" => Some(Self::RightTrim),
            _ => None,
        }
    }

    /// SQL's order of values, except that numbers which round to the same real are equal.
    pub(super) fn compare(self, first: Value<'_>, second: Value<'_>) -> Ordering {
        let rank = |value| match value {
            Value::Null => (0, 0.0),
            Value::Integer(integer) => (1, integer as f64),
            Value::Real(real) => (1, real),
            Value::Text(_) => (2, 0.0),
            Value::Blob(_) => (3, 0.0),
        };
        match (self, first, second) {
            (Self::NoCase, Value::Text(first), Value::Text(second)) => first
                .iter()
                .map(u8::to_ascii_lowercase)
                .cmp(second.iter().map(u8::to_ascii_lowercase)),
            (Self::RightTrim, Value::Text(first), Value::Text(second)) => {
                without_end_spaces(first).cmp(without_end_spaces(second))
            }
            (_, Value::Text(first), Value::Text(second))
            | (_, Value::Blob(first), Value::Blob(second)) => first.cmp(second),
            _ => rank(first).partial_cmp(&rank(second)).unwrap_or(Ordering::Equal),
        }
    }
}

fn without_end_spaces(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

#[derive(Debug, Clone, Copy)]
pub(super) struct KeyPart {
    pub(super) slot: usize,
    pub(super) collation: Collation,
    pub(super) is_descending: bool,
}

/// An index that has an entry for every row in the pages.
#[derive(Debug, Clone)]
pub(super) struct StoredIndex {
    pub(super) root: i64,
    /// Its first columns, as far as their entries are the values that the table has now.
    pub(super) parts: Vec<KeyPart>,
}

/// The indexes of the table with this root page in `schema`. `now` is what has become of that table.
pub(super) fn stored_indexes(schema: &[SchemaEntry], root: i64, now: &Table) -> Vec<StoredIndex> {
    let described = schema.iter().find(|entry| entry.root_page == root).and_then(|entry| {
        let sql = entry.sql.as_deref()?;
        Some((entry, now.redefined(sql).ok()?, TableDefinition::parse(sql)?))
    });
    let Some((owner, then, definition)) = described else { return Vec::new() };
    let part = |name: &str, collation: Option<String>, is_descending| {
        let slot = then.slot_of(name)?;
        let declared = definition.column_constraints().filter_map(|(column, it)| match it {
            ColumnConstraint::Collate { collation_name } if lower_case(column) == name => {
                Some(lower_case(collation_name))
            }
            _ => None,
        });
        let collation = collation.or(declared.last());
        let collation =
            collation.map_or(Some(Collation::Binary), |name| Collation::named(&name))?;
        let is_valid =
            is_still_indexed(now.known_columns().get(slot)?, &then.known_columns()[slot])
                && then.rowid_alias() != Some(slot);
        is_valid.then_some(KeyPart { slot, collation, is_descending })
    };
    let own = schema.iter().filter(|entry| {
        entry.kind == ObjectKind::Index && entry.table_name.eq_ignore_ascii_case(&owner.name)
    });
    let automatic = automatic_keys(&definition, &then);
    let is_numbered = automatic.len() == own.clone().filter(|entry| entry.sql.is_none()).count();
    let parts_of = |entry: &SchemaEntry| -> Option<Vec<KeyPart>> {
        let Some(sql) = &entry.sql else {
            let number: usize =
                entry.name.rsplit('_').next()?.parse().ok().filter(|_| is_numbered)?;
            let names = automatic.get(number.checked_sub(1)?)?.as_ref()?;
            return Some(names.iter().map_while(|name| part(name, None, false)).collect());
        };
        let Stmt::CreateIndex { columns, using: None, where_clause: None, .. } =
            parse_statement(sql).ok()?
        else {
            return None;
        };
        let parts = columns.iter().map_while(|column| {
            let (named, collation) = match &*column.expr {
                Expr::Collate(inner, name) => (&**inner, Some(lower_case(name))),
                other => (other, None),
            };
            let is_plain = matches!(named, Expr::Id(_) | Expr::Name(_)) && column.nulls.is_none();
            let name = listed_name(named).filter(|_| is_plain)?;
            part(&name, collation, column.order == Some(SortOrder::Desc))
        });
        Some(parts.collect())
    };
    own.filter_map(|entry| Some(StoredIndex { root: entry.root_page, parts: parts_of(entry)? }))
        .collect()
}

/// Whether index entries that were made under `then` are the values that the column has `now`.
fn is_still_indexed(now: &Column, then: &Column) -> bool {
    [now, then].iter().all(|column| column.is_selected_as_stored())
        && now.affinity() == then.affinity()
        && now.value_in_older_rows() == then.value_in_older_rows()
}

/// The columns of each automatic index, in the order of their numbers; `None` if its constraint sets an order.
fn automatic_keys(definition: &TableDefinition, table: &Table) -> Vec<Option<Vec<String>>> {
    let mut keys: Vec<(Option<Vec<String>>, bool)> = Vec::new();
    for set in definition.unique_sets().filter(|set| !set.is_key || table.rowid_alias().is_none()) {
        let sql = set.sql.to_string();
        let sets_order = |word: String| ["desc", "collate", "nulls"].contains(&word.as_str());
        let is_plain =
            !(names_in(&sql).any(sets_order) || set.is_key && definition.has_descending_key());
        match keys.iter_mut().find(|(columns, _)| *columns == set.columns) {
            Some((_, are_plain)) => *are_plain &= is_plain,
            None => keys.push((set.columns, is_plain)),
        }
    }
    keys.into_iter().map(|(columns, is_plain)| columns.filter(|_| is_plain)).collect()
}
