/// A type that a STRICT table's column can have in Turso and not in SQLite. Elsewhere these names mean nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants are the names of Turso's built-in types")]
pub enum CustomType {
    Bigint,
    Boolean,
    Bytea,
    Cidr,
    Date,
    Inet,
    Json,
    Jsonb,
    Macaddr,
    Macaddr8,
    Numeric,
    Smallint,
    Time,
    Timestamp,
    Timestamptz,
    Uuid,
    Varchar,
    /// Made by CREATE TYPE or CREATE DOMAIN. A struct or a union is a blob, as in SELECT.
    UserDefined,
}

impl CustomType {
    /// What a STRICT table means by this declared type; `None` for SQLite's own.
    pub(super) fn named(declared_type: &str) -> Option<Self> {
        let name = declared_type.trim_matches(['"', '\'', '`', '[', ']']).to_ascii_lowercase();
        Some(match name.as_str() {
            "" | "any" | "blob" | "int" | "integer" | "real" | "text" => return None,
            "bigint" | "int8" => Self::Bigint,
            "boolean" | "bool" => Self::Boolean,
            "bytea" => Self::Bytea,
            "cidr" => Self::Cidr,
            "date" => Self::Date,
            "inet" => Self::Inet,
            "json" => Self::Json,
            "jsonb" => Self::Jsonb,
            "macaddr" => Self::Macaddr,
            "macaddr8" => Self::Macaddr8,
            "numeric" => Self::Numeric,
            "smallint" | "int2" => Self::Smallint,
            "time" => Self::Time,
            "timestamp" => Self::Timestamp,
            "timestamptz" => Self::Timestamptz,
            "uuid" => Self::Uuid,
            "varchar" => Self::Varchar,
            _ => Self::UserDefined,
        })
    }

    /// Whether it is stored as a blob and selected as text.
    pub(crate) fn is_encoded(self) -> bool {
        matches!(self, Self::Jsonb | Self::Numeric | Self::Uuid)
    }
}
