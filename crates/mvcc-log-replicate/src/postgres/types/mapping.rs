//! What the user chose about types and indexes. A replica stores it.

use mvcc_log_cdc::{Column, Table, TableFilter};
use serde_json::json;

use super::Type;

/// Which PostgreSQL type each column gets.
///
/// ```
/// use mvcc_log_replicate::ColumnTypes;
///
/// let types = ColumnTypes::native().with("orders.placed", "timestamptz")?;
/// assert!(types.with("orders.total", "money").is_err());
/// # Ok::<(), mvcc_log_replicate::ColumnTypesError>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ColumnTypes {
    is_native: bool,
    builds_on_stored: bool,
    chosen: Vec<Chosen>,
}

#[derive(Debug, Clone)]
struct Chosen {
    pattern: String,
    matcher: TableFilter,
    kind: Type,
}

impl PartialEq for Chosen {
    fn eq(&self, other: &Self) -> bool {
        (&self.pattern, self.kind) == (&other.pattern, other.kind)
    }
}

impl Eq for Chosen {}

/// A column's pattern or type is not understood.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct ColumnTypesError(String);

impl ColumnTypes {
    /// Types that give every value back as the source has it. Dates and JSON are `jsonb` strings.
    pub fn exact() -> Self {
        Self::default()
    }

    /// Types for reports: dates and times, parsed JSON, `uuid`, `numeric` with its scale, and arrays.
    pub fn native() -> Self {
        Self { is_native: true, ..Self::default() }
    }

    /// The types that the replica has, or the exact ones if it is new.
    pub fn stored() -> Self {
        Self { builds_on_stored: true, ..Self::default() }
    }

    /// Gives a type to the columns whose `TABLE.COLUMN` matches a glob. The last match counts.
    pub fn with(mut self, pattern: &str, type_name: &str) -> Result<Self, ColumnTypesError> {
        let kind = Type::named(type_name).ok_or_else(|| {
            ColumnTypesError(format!(
                "the type {type_name:?} is unknown; use bigint, double precision, numeric, numeric(P,S), text, bytea, \
                 boolean, timestamp, timestamptz, date, time, jsonb, uuid, an array of one, or any"
            ))
        })?;
        if !pattern.contains('.') {
            return Err(ColumnTypesError(format!("{pattern:?} is no TABLE.COLUMN")));
        }
        let matcher = TableFilter::new(&[pattern], &[])
            .map_err(|error| ColumnTypesError(error.to_string()))?;
        self.choose(Chosen { pattern: pattern.to_owned(), matcher, kind });
        Ok(self)
    }

    fn choose(&mut self, chosen: Chosen) {
        self.chosen.retain(|earlier| earlier.pattern != chosen.pattern);
        self.chosen.push(chosen);
    }

    pub(in crate::postgres) fn builds_on_stored(&self) -> bool {
        self.builds_on_stored
    }

    /// What these come to for a replica that has `stored`.
    pub(in crate::postgres) fn over(&self, mut stored: Self) -> Self {
        if !self.builds_on_stored {
            return self.clone();
        }
        self.chosen.iter().for_each(|chosen| stored.choose(chosen.clone()));
        stored
    }

    pub(in crate::postgres) fn of(&self, table: &Table, column: &Column) -> Type {
        match self.chosen.iter().rfind(|chosen| chosen.matches(table, column)) {
            Some(chosen) => chosen.kind,
            None if self.is_native => Type::native(column),
            None => Type::exact(column),
        }
    }

    /// The patterns that match no column of these tables.
    pub(in crate::postgres) fn unused(&self, tables: &[Table]) -> Vec<String> {
        let is_used =
            |one: &Chosen| columns(tables).any(|(table, column)| one.matches(table, column));
        self.chosen.iter().filter(|one| !is_used(one)).map(|one| one.pattern.clone()).collect()
    }

    /// Each `TABLE.COLUMN` that holds strings by default, and that native types would parse.
    pub(in crate::postgres) fn unparsed(&self, tables: &[Table]) -> Vec<String> {
        let is_unparsed = |(table, column): &(&Table, &Column)| {
            matches!(Type::exact(column), Type::Jsonb | Type::Text)
                && !Type::native(column).is_exact()
                && !self.chosen.iter().any(|one| one.matches(table, column))
        };
        let found = columns(tables).filter(|_| !self.is_native).filter(is_unparsed);
        found.map(|(table, column)| format!("{}.{}", table.name(), column.name())).collect()
    }
}

/// The columns whose type can be chosen, which the rowid's cannot.
fn columns(tables: &[Table]) -> impl Iterator<Item = (&Table, &Column)> {
    tables.iter().flat_map(|table| {
        let all = table.columns().unwrap_or_default().iter().enumerate();
        all.filter(|(slot, _)| Some(*slot) != table.rowid_alias()).map(move |(_, one)| (table, one))
    })
}

impl Chosen {
    fn matches(&self, table: &Table, column: &Column) -> bool {
        self.matcher.keeps(&format!("{}.{}", table.name(), column.name()))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(in crate::postgres) struct Mapping {
    pub(in crate::postgres) types: ColumnTypes,
    pub(in crate::postgres) has_indexes: bool,
}

impl Mapping {
    /// `None` for the default.
    pub(in crate::postgres) fn encode(&self) -> Option<String> {
        let name = |kind: Type| if kind == Type::Jsonb { "any".into() } else { kind.name() };
        let chosen: Vec<_> =
            self.types.chosen.iter().map(|one| (&one.pattern, name(one.kind))).collect();
        let stored =
            json!({ "native": self.types.is_native, "types": chosen, "indexes": self.has_indexes });
        (*self != Self::default()).then(|| stored.to_string())
    }

    pub(in crate::postgres) fn parse(stored: &str) -> Option<Self> {
        let fields: serde_json::Value = serde_json::from_str(stored).ok()?;
        let base = ColumnTypes { is_native: fields["native"].as_bool()?, ..ColumnTypes::default() };
        let types = fields["types"]
            .as_array()?
            .iter()
            .try_fold(base, |types, pair| types.with(pair[0].as_str()?, pair[1].as_str()?).ok())?;
        Some(Self { types, has_indexes: fields["indexes"].as_bool()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_is_read_back_as_it_was_stored() {
        let names = "any;int;real;text;blob;bool;numeric;decimal(9, 2);numeric(4);datetime;timestamptz;date;time;\
                     json;uuid;text[];bytea[];numeric(3,1)[];timestamptz[]";
        let types = names
            .split(';')
            .fold(ColumnTypes::native(), |all, name| all.with("t.*", name).unwrap());
        let mapping = Mapping { types, has_indexes: true };
        assert_eq!(Mapping::parse(&mapping.encode().unwrap()), Some(mapping));
        for name in ["money", "numeric(0)", "numeric(2,3)", "time(3)", "text[][]", "text; DROP"] {
            assert!(ColumnTypes::exact().with("t.c", name).is_err(), "{name}");
        }
    }
}
