use std::sync::atomic::AtomicBool;

use mvcc_log_format::{TableId, Value};

use super::constant::Constant;
use super::{CustomType, Undecodable, UserTypes};

/// The storage class that a column prefers, by SQLite's rules for declared types.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are SQLite's five affinities")]
pub enum Affinity {
    Integer,
    Text,
    Blob,
    Real,
    Numeric,
}

impl Affinity {
    pub(super) fn of(declared_type: &str, strict: bool) -> Self {
        let name = declared_type.to_ascii_uppercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        match () {
            () if has(&["INT"]) => Self::Integer,
            () if has(&["CHAR", "CLOB", "TEXT"]) => Self::Text,
            () if has(&["BLOB"]) || name.is_empty() || (strict && name == "ANY") => Self::Blob,
            () if has(&["REAL", "FLOA", "DOUB"]) => Self::Real,
            () => Self::Numeric,
        }
    }
}

/// A stored column. Virtual columns have no slot in a row, and no `Column`.
#[derive(Debug, Clone, PartialEq)]
pub struct Column {
    pub(super) name: String,
    pub(super) declared_type: String,
    pub(super) affinity: Affinity,
    pub(crate) not_null: bool,
    pub(super) is_checked_as_json: bool,
    /// Whether its table is STRICT.
    pub(crate) is_strict: bool,
    pub(super) default: Constant,
    /// Whether `default` is as it was written, since only the engine knows what its type makes of it.
    pub(crate) has_raw_default: bool,
    pub(super) custom_type: Option<CustomType>,
    /// The built-in type whose decoding applies: its own, or the one that its user-defined type is based on.
    pub(crate) decoded_as: Option<CustomType>,
    pub(crate) undecodable: Option<Undecodable>,
    /// The type at the bottom of its user-defined one.
    pub(super) base_type: Option<String>,
    pub(super) type_parameters: Vec<i64>,
    pub(super) array_dimensions: u32,
    /// Whether a stored integer is selected as a real.
    pub(crate) is_real: bool,
}

impl Column {
    /// The name, without quotes.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The declared type's name without any size; empty if there is none.
    pub fn declared_type(&self) -> &str {
        &self.declared_type
    }

    /// The whole numbers in parentheses after the declared type, such as a `numeric`'s precision and scale.
    pub fn type_parameters(&self) -> &[i64] {
        &self.type_parameters
    }

    /// Turso's own type that it, or each of its elements, has. Values of `numeric`, `uuid` and `jsonb` are text.
    pub fn custom_type(&self) -> Option<CustomType> {
        self.custom_type
    }

    /// The column as if it were declared with the base of its user-defined type; that of a struct or a union is `blob`.
    ///
    /// `None` for other types, for an array, and where the source lacks the type's definition.
    pub fn with_base_type(&self) -> Option<Self> {
        let base = self.base_type.as_deref()?;
        Some(Self {
            declared_type: base.to_owned(),
            affinity: Affinity::of(base, self.is_strict),
            custom_type: CustomType::named(base),
            base_type: None,
            ..self.clone()
        })
    }

    /// How many `[]` follow the declared type. An array's value is text, such as `{1,NULL,"a b"}`.
    pub fn array_dimensions(&self) -> u32 {
        self.array_dimensions
    }

    /// Whether the files hold its values in another form than SELECT returns.
    pub fn has_stored_form(&self) -> bool {
        self.array_dimensions > 0 || self.decoded_as.is_some_and(CustomType::is_encoded)
    }

    /// Whether SELECT returns each value as the files hold it, and the default as it is known here.
    pub(crate) fn is_selected_as_stored(&self) -> bool {
        // ALTER COLUMN can leave any number under a boolean.
        !(self.has_stored_form() || self.has_raw_default)
            && self.undecodable.is_none()
            && self.decoded_as != Some(CustomType::Boolean)
    }

    /// The affinity that SQLite gives the declared type's name. It does not apply to a custom type or an array.
    #[inline]
    pub fn affinity(&self) -> Affinity {
        self.affinity
    }

    /// Whether its own CHECK demands `json_valid` of each value, as that of Django's `JSONField` does.
    pub fn is_checked_as_json(&self) -> bool {
        self.is_checked_as_json
    }

    /// Whether its type rules out some storage class.
    pub(crate) fn is_typed(&self) -> bool {
        self.is_strict || self.affinity == Affinity::Text
    }

    /// Whether SQLite could have stored this value under its type. Turso's arrays and custom types may hold any.
    #[inline]
    pub(crate) fn admits(&self, value: Value<'_>) -> bool {
        let is_own_type = |name: &&str| self.declared_type.eq_ignore_ascii_case(name);
        match (self.affinity, value) {
            (_, Value::Null)
            | (Affinity::Integer | Affinity::Real, Value::Integer(_))
            | (Affinity::Real, Value::Real(_))
            | (Affinity::Text, Value::Text(_))
            | (Affinity::Blob, Value::Blob(_)) => true,
            _ if self.is_strict => {
                self.array_dimensions > 0
                    || !["INT", "INTEGER", "REAL", "TEXT", "BLOB"].iter().any(is_own_type)
            }
            (affinity, value) => affinity != Affinity::Text || matches!(value, Value::Blob(_)),
        }
    }

    /// What the engine reads in a row that was written before this column was added.
    #[inline]
    pub fn value_in_older_rows(&self) -> Value<'_> {
        self.default.as_value()
    }
}

/// A table as of one transaction. A change to it makes a new `Table`.
#[derive(Debug)]
pub struct Table {
    pub(super) id: TableId,
    pub(super) name: String,
    pub(super) columns: Option<Vec<Column>>,
    pub(super) key: Vec<usize>,
    pub(super) rowid_alias: Option<usize>,
    pub(super) without_rowid: bool,
    /// Which of the table's automatic indexes is its primary key's, counted from 1.
    pub(super) key_index_number: Option<usize>,
    /// Whether any value may have to be decoded or refused.
    pub(crate) has_stored_forms: bool,
    /// The types that it was parsed with.
    pub(super) types: UserTypes,
    /// Whether a value that cannot be decoded has been reported.
    pub(crate) has_warned: AtomicBool,
}

impl Table {
    /// A table of which only the name is known.
    pub(crate) fn named(id: TableId, name: &str) -> Self {
        Self {
            id,
            name: name.to_owned(),
            columns: None,
            key: Vec::new(),
            rowid_alias: None,
            without_rowid: false,
            key_index_number: None,
            has_stored_forms: false,
            types: UserTypes::default(),
            has_warned: AtomicBool::new(false),
        }
    }

    /// The table that this CREATE statement defines; the error says why it defines none.
    #[doc(hidden)]
    pub fn parse(id: TableId, name: &str, sql: &str) -> Result<Self, String> {
        super::parse::parse_table(id, name, sql, &UserTypes::default())
    }

    /// This table under another CREATE statement, with the same user-defined types.
    pub(crate) fn redefined(&self, sql: &str) -> Result<Self, String> {
        super::parse::parse_table(self.id, &self.name, sql, &self.types)
    }

    /// Its id in the current generation of the log.
    pub fn id(&self) -> TableId {
        self.id
    }

    /// The name as `sqlite_schema` has it.
    #[inline]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The stored columns in table order; `None` when the source does not tell them.
    #[inline]
    pub fn columns(&self) -> Option<&[Column]> {
        self.columns.as_deref()
    }

    /// The primary key, as indexes into [`columns`](Self::columns) in declared order; empty if none is known.
    #[inline]
    pub fn key(&self) -> &[usize] {
        &self.key
    }

    /// The INTEGER PRIMARY KEY column, which is the rowid under another name.
    #[inline]
    pub fn rowid_alias(&self) -> Option<usize> {
        self.rowid_alias
    }

    /// The stored columns, which are none if the source does not tell them.
    #[inline]
    pub(crate) fn known_columns(&self) -> &[Column] {
        self.columns().unwrap_or_default()
    }

    /// The place of the stored column with this name, in any letter case.
    pub(crate) fn slot_of(&self, name: &str) -> Option<usize> {
        self.known_columns().iter().position(|column| column.name.eq_ignore_ascii_case(name))
    }

    /// The most values that a row may have.
    #[inline]
    pub(crate) fn max_values(&self) -> usize {
        self.columns().map_or(usize::MAX, <[_]>::len)
    }

    pub(crate) fn without_rowid_error(&self, source: &std::path::Path) -> crate::CdcError {
        let cause =
            format!("table {:?} is WITHOUT ROWID, which the log cannot describe", self.name);
        crate::CdcError::unsupported(source, cause, crate::Remedy::ExcludeTable)
            .in_table(&self.name)
    }

    /// Whether it is declared WITHOUT ROWID. In MVCC mode such a table takes no rows.
    pub fn is_without_rowid(&self) -> bool {
        self.without_rowid
    }
}
