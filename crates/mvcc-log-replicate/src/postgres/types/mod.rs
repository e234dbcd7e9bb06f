//! The PostgreSQL type of each source column, and how values get into it and back.

pub(super) mod assumptions;
mod held;
mod mapping;
mod moment;
mod parsed;
pub(super) mod value;

use mvcc_log_cdc::{Affinity, Column, CustomType};

pub(super) use self::held::Held;
pub(super) use self::mapping::Mapping;
pub use self::mapping::{ColumnTypes, ColumnTypesError};
use self::moment::Reading;

/// PostgreSQL's limit on a declared precision.
const MAX_PRECISION: u16 = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Type {
    Bigint,
    Double,
    Text,
    Bytea,
    Numeric,
    Boolean,
    /// Any value, with its storage class.
    Jsonb,
    /// The value is parsed, as a date or as JSON. Unlike the types above, it does not keep how the value was spelled.
    Parsed(Scalar),
    Array(Scalar),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scalar {
    Integer,
    Float,
    Text,
    Bytes,
    Flag,
    /// With its precision and scale.
    Decimal(Option<(u16, u16)>),
    /// A decimal with all its digits, and zeros up to this scale. SQLite does not round to a declared one.
    Padded(u16),
    Timestamp(Reading),
    Timestamptz(Reading),
    Date(Reading),
    Time(Reading),
    Json,
    Uuid,
}

impl Type {
    /// The mapping that gives every value back as it was.
    pub(super) fn exact(column: &Column) -> Self {
        // `jsonb` holds every value, but a user-defined type's name may promise what its base does not keep.
        match (Self::exact_by_name(column), column.with_base_type()) {
            (Self::Jsonb, _) => Self::Jsonb,
            (kind, None) => kind,
            (_, Some(base)) => Self::exact_by_name(&base),
        }
    }

    fn exact_by_name(column: &Column) -> Self {
        match (column.affinity(), column.declared_type().to_ascii_uppercase().as_str()) {
            _ if column.array_dimensions() > 0 => Self::Text,
            _ if column.custom_type() == Some(CustomType::Numeric) => {
                Self::Parsed(Scalar::Decimal(None))
            }
            (Affinity::Integer, _) => Self::Bigint,
            (Affinity::Real, _) => Self::Double,
            (Affinity::Text, _) => Self::Text,
            (Affinity::Blob, declared) if declared.contains("BLOB") => Self::Bytea,
            (Affinity::Numeric, "NUMERIC" | "DECIMAL") => Self::Numeric,
            (Affinity::Numeric, "BOOLEAN" | "BOOL") => Self::Boolean,
            _ => Self::Jsonb,
        }
    }

    /// The default mapping, which holds what a value means.
    pub(super) fn native(column: &Column) -> Self {
        if column.custom_type() == Some(CustomType::UserDefined) && column.array_dimensions() == 0 {
            return column.with_base_type().map_or(Self::Jsonb, |base| Self::native(&base));
        }
        let is_declared = |name: &str| column.declared_type().eq_ignore_ascii_case(name);
        match Self::declared(column) {
            kind if column.custom_type().is_some() || column.array_dimensions() > 0 => kind,
            Self::Parsed(Scalar::Decimal(Some((_, scale)))) => Self::Parsed(Scalar::Padded(scale)),
            Self::Text if column.is_checked_as_json() => Self::Parsed(Scalar::Json),
            Self::Jsonb if is_declared("binary") || is_declared("varbinary") => Self::Bytea,
            kind => kind,
        }
    }

    /// What the declared type's name and size are in PostgreSQL.
    pub(super) fn declared(column: &Column) -> Self {
        let declared = column.declared_type().to_ascii_lowercase();
        let named = match declared.as_str() {
            _ if column.custom_type() == Some(CustomType::UserDefined) => None,
            "inet" | "cidr" | "macaddr" | "macaddr8" => Some(Scalar::Text),
            name => Scalar::named(name, column.type_parameters()),
        };
        match (column.array_dimensions(), named, column.affinity()) {
            (0, Some(Scalar::Bytes), _) => Self::Bytea,
            (0, Some(Scalar::Decimal(None)), _) | (0, None, _) | (2.., ..) => Self::exact(column),
            (0, Some(scalar), Affinity::Numeric) if scalar != Scalar::Flag => Self::Parsed(scalar),
            (0, ..) => Self::exact(column),
            (_, Some(scalar), _) => Self::Array(scalar),
            (_, None, _) => Self::Array(Scalar::Text),
        }
    }

    /// A type as a user writes it, such as `numeric(10, 2)`, `text[]` or `timestamp:ms`.
    pub(super) fn named(written: &str) -> Option<Self> {
        let written = written.trim().to_ascii_lowercase();
        if let Some((name, suffix)) = written.split_once(':') {
            let (kind, reading) = (Self::named(name)?, Reading::named(suffix)?);
            return kind.reading().map(|_| kind.read_as(reading));
        }
        let element = written.strip_suffix("[]");
        let scalar = element.unwrap_or(&written);
        let (name, parameters) = match scalar.split_once('(') {
            Some((name, list)) => {
                let numbers = list.strip_suffix(')')?.split(',').map(|n| n.trim().parse().ok());
                (name, numbers.collect::<Option<Vec<_>>>()?)
            }
            None => (scalar, Vec::new()),
        };
        match (Scalar::named(name.trim(), &parameters), element) {
            _ if written == "any" => Some(Self::Jsonb),
            (Some(scalar), _)
                if !(parameters.is_empty() || matches!(scalar, Scalar::Decimal(Some(_)))) =>
            {
                None
            }
            (Some(Scalar::Bytes), None) => Some(Self::Bytea),
            (scalar, None) => scalar.map(Self::Parsed),
            (scalar, Some(_)) => scalar.map(Self::Array),
        }
    }

    /// The name that [`named`](Self::named) reads back.
    pub(super) fn written(self) -> String {
        match self.reading().and_then(Reading::suffix) {
            Some(suffix) => format!("{}:{suffix}", self.name()),
            None if self == Self::Jsonb => "any".into(),
            None => self.name(),
        }
    }

    /// Whether its name has a suffix such as `:ms`.
    pub(super) fn has_suffix(self) -> bool {
        self.reading().and_then(Reading::suffix).is_some()
    }

    /// The name as PostgreSQL's `format_type` gives it.
    pub(super) fn name(self) -> String {
        match self {
            Self::Bigint | Self::Parsed(Scalar::Integer) => "bigint",
            Self::Double | Self::Parsed(Scalar::Float) => "double precision",
            Self::Text | Self::Parsed(Scalar::Text) => "text",
            Self::Bytea | Self::Parsed(Scalar::Bytes) => "bytea",
            Self::Numeric | Self::Parsed(Scalar::Decimal(None) | Scalar::Padded(_)) => "numeric",
            Self::Boolean | Self::Parsed(Scalar::Flag) => "boolean",
            Self::Jsonb | Self::Parsed(Scalar::Json) => "jsonb",
            Self::Parsed(Scalar::Timestamp(_)) => "timestamp without time zone",
            Self::Parsed(Scalar::Timestamptz(_)) => "timestamp with time zone",
            Self::Parsed(Scalar::Date(_)) => "date",
            Self::Parsed(Scalar::Time(_)) => "time without time zone",
            Self::Parsed(Scalar::Uuid) => "uuid",
            Self::Parsed(Scalar::Decimal(Some((precision, scale)))) => {
                return format!("numeric({precision},{scale})");
            }
            Self::Array(scalar) => return Self::Parsed(scalar).name() + "[]",
        }
        .to_owned()
    }

    /// Whether it gives a value back as the source has it.
    pub(super) fn is_exact(self) -> bool {
        !matches!(self, Self::Parsed(_) | Self::Array(_))
    }

    /// Whether a value that PostgreSQL prints gives under `next` what the source's own spelling would.
    pub(super) fn converts_to(self, next: Self) -> bool {
        use Scalar::{Date, Decimal, Padded, Timestamp, Timestamptz};
        match (self, next) {
            (Self::Parsed(Decimal(_) | Padded(_)), _) => true,
            (
                Self::Parsed(Timestamp(this) | Timestamptz(this) | Date(this)),
                Self::Parsed(Timestamp(that) | Timestamptz(that) | Date(that)),
            ) => this == that,
            _ => self.is_exact(),
        }
    }

    /// `None` unless it holds dates or times.
    fn reading(mut self) -> Option<Reading> {
        self.reading_mut().copied()
    }

    fn read_as(mut self, reading: Reading) -> Self {
        self.reading_mut().into_iter().for_each(|own| *own = reading);
        self
    }

    fn reading_mut(&mut self) -> Option<&mut Reading> {
        use Scalar::{Date, Time, Timestamp, Timestamptz};
        let (Self::Parsed(scalar) | Self::Array(scalar)) = self else { return None };
        match scalar {
            Timestamp(reading) | Timestamptz(reading) | Date(reading) | Time(reading) => {
                Some(reading)
            }
            _ => None,
        }
    }
}

impl Scalar {
    fn named(name: &str, parameters: &[i64]) -> Option<Self> {
        Some(match name {
            "bigint" | "int" | "integer" | "int8" | "smallint" | "int2" => Self::Integer,
            "double precision" | "float8" | "real" => Self::Float,
            "text" | "varchar" => Self::Text,
            "bytea" | "blob" => Self::Bytes,
            "boolean" | "bool" => Self::Flag,
            "numeric" | "decimal" => {
                let at = |index: usize| parameters.get(index).map_or(Ok(0), |&n| u16::try_from(n));
                let size = at(0).ok().zip(at(1).ok());
                Self::Decimal(size.filter(|&(precision, scale)| {
                    (scale.max(1)..=MAX_PRECISION).contains(&precision)
                }))
            }
            "timestamp" | "datetime" | "timestamp without time zone" => {
                Self::Timestamp(Reading::Strict)
            }
            "timestamptz" | "timestamp with time zone" => Self::Timestamptz(Reading::Strict),
            "date" => Self::Date(Reading::Strict),
            "time" | "time without time zone" => Self::Time(Reading::Strict),
            "json" | "jsonb" => Self::Json,
            "uuid" | "guid" => Self::Uuid,
            _ => return None,
        })
    }
}
