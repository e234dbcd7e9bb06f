//! What the user chose about types and indexes. A replica stores it.

use mvcc_log_cdc::{Column, Table, TableFilter};

use super::Type;
use super::moment::Reading;

/// What Alembic, drizzle-kit, Django and Prisma put before a table's name for the copy that is to replace it.
const REBUILD_PREFIXES: [&str; 4] = ["_alembic_tmp_", "__new_", "new__", "new_"];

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
    pub(in crate::postgres) is_native: bool,
    pub(in crate::postgres) builds_on_stored: bool,
    /// Whether a decimal has its declared size, moments are read as SQLite reads them, and a migration's copy of a
    /// table inherits no chosen type. Only a stored replica can have this.
    pub(in crate::postgres) is_lenient: bool,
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

    /// Types that hold what a value means: dates and times, parsed JSON, `uuid` and arrays.
    pub fn native() -> Self {
        Self { is_native: true, ..Self::default() }
    }

    /// The types that the replica has, or the native ones if it is new.
    pub fn stored() -> Self {
        Self { builds_on_stored: true, ..Self::default() }
    }

    /// Gives a type to the columns whose `TABLE.COLUMN` matches a glob. The last match counts.
    pub fn with(mut self, pattern: &str, type_name: &str) -> Result<Self, ColumnTypesError> {
        let kind = Type::named(type_name).ok_or_else(|| {
            ColumnTypesError(format!(
                "the type {type_name:?} is unknown; use bigint, double precision, numeric, numeric(P,S), text, bytea, \
                 boolean, timestamp, timestamptz, date, time, jsonb, uuid, an array of one, or any. A date or time \
                 may end in :s, :ms, :us, :ns, :julian or :cut"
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

    /// The types to write with, for a replica that has `stored`.
    pub(in crate::postgres) fn over(&self, mut stored: Self) -> Self {
        if !self.builds_on_stored {
            // Asking for what a replica has does not convert it.
            let is_lenient =
                stored.is_lenient && self.is_native == stored.is_native && self.may_parse();
            return Self { is_lenient, ..self.clone() };
        }
        self.chosen.iter().for_each(|chosen| stored.choose(chosen.clone()));
        stored
    }

    pub(in crate::postgres) fn of(&self, table: &Table, column: &Column) -> Type {
        let kind = match self.chosen_for(table, column) {
            Some(kind) => kind,
            None if !self.is_native => Type::exact(column),
            None if self.is_lenient => Type::declared(column),
            None => Type::native(column),
        };
        match kind.reading() {
            Some(Reading::Strict) if self.is_lenient => kind.read_as(Reading::Lenient),
            _ => kind,
        }
    }

    /// A migration's copy of a table gets that table's types, since it gets its values.
    pub(in crate::postgres) fn chosen_for(&self, table: &Table, column: &Column) -> Option<Type> {
        let under = |name: &str| self.chosen.iter().rfind(|chosen| chosen.matches(name, column));
        let original = REBUILD_PREFIXES.iter().find_map(|prefix| table.name().strip_prefix(prefix));
        let inherited = || under(original.filter(|_| !self.is_lenient)?);
        under(table.name()).or_else(inherited).map(|chosen| chosen.kind)
    }

    /// Each pattern with the type that was chosen for it.
    pub(in crate::postgres) fn chosen(&self) -> impl Iterator<Item = (&str, Type)> {
        self.chosen.iter().map(|one| (one.pattern.as_str(), one.kind))
    }

    /// Whether any column may get another type than its exact one.
    pub(in crate::postgres) fn may_parse(&self) -> bool {
        self.is_native || !self.chosen.is_empty()
    }

    /// The patterns that match no column of these tables.
    pub(in crate::postgres) fn unused(&self, tables: &[Table]) -> Vec<String> {
        let is_used =
            |one: &Chosen| columns(tables).any(|(table, column)| one.matches(table.name(), column));
        self.chosen.iter().filter(|one| !is_used(one)).map(|one| one.pattern.clone()).collect()
    }

    /// Each `TABLE.COLUMN` that holds strings under exact types, and that native types would parse.
    pub(in crate::postgres) fn unparsed(&self, tables: &[Table]) -> Vec<String> {
        let is_unparsed = |(table, column): &(&Table, &Column)| {
            matches!(Type::exact(column), Type::Jsonb | Type::Text)
                && !Type::native(column).is_exact()
                && self.chosen_for(table, column).is_none()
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
    fn matches(&self, table: &str, column: &Column) -> bool {
        self.matcher.keeps(&format!("{table}.{}", column.name()))
    }
}

/// The choices that a replica stores.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(in crate::postgres) struct Mapping {
    pub(in crate::postgres) types: ColumnTypes,
    pub(in crate::postgres) has_indexes: bool,
}
