//! The type that Kafka Connect is told for a column.
//!
//! SQLite lets any column hold any value, and the converter reads a value of another type as 0 or null without a word.
//! So a field has its column's type only if its value fits that, and otherwise the value's own.

use mvcc_log_format::Value;

use crate::{Affinity, Column, CustomType};

/// A double holds every integer up to this.
const EXACT_IN_A_DOUBLE: u64 = 1 << 53;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Type {
    Boolean,
    Int64,
    Double,
    String,
    Bytes,
}

impl Type {
    pub(super) fn declared(column: &Column) -> Self {
        let name = column.declared_type();
        let is = |names: &[&str]| names.iter().any(|other| name.eq_ignore_ascii_case(other));
        match (column.custom_type(), column.affinity()) {
            _ if column.array_dimensions() > 0 => Self::String,
            (Some(CustomType::Boolean), _) => Self::Boolean,
            (Some(CustomType::Bigint | CustomType::Smallint), _) => Self::Int64,
            (Some(CustomType::Bytea), _) => Self::Bytes,
            (Some(_), _) => Self::String,
            _ if is(&["BOOLEAN", "BOOL"]) => Self::Boolean,
            (_, Affinity::Integer) => Self::Int64,
            (_, Affinity::Real) => Self::Double,
            (_, Affinity::Numeric) if is(&["NUMERIC", "DECIMAL", "NUMBER"]) => Self::Double,
            (_, Affinity::Blob) if !is(&["", "ANY"]) => Self::Bytes,
            _ => Self::String,
        }
    }

    /// The type of `value` as it is written in a column of this one.
    pub(super) fn holding(self, value: Value<'_>, int_strings: bool) -> Self {
        match (self, value) {
            (Self::Boolean, Value::Integer(0..=1)) => self,
            (Self::Int64, Value::Null) | (_, Value::Integer(_)) if int_strings => Self::String,
            (_, Value::Null) => self,
            (Self::Double, Value::Integer(whole)) if whole.unsigned_abs() <= EXACT_IN_A_DOUBLE => {
                self
            }
            (_, Value::Integer(_)) => Self::Int64,
            (_, Value::Real(real)) if real.is_finite() => Self::Double,
            (_, Value::Real(_)) => Self::String,
            (_, Value::Text(bytes)) if str::from_utf8(bytes).is_ok() => Self::String,
            (_, Value::Text(_) | Value::Blob(_)) => Self::Bytes,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Boolean => "boolean",
            Self::Int64 => "int64",
            Self::Double => "double",
            Self::String => "string",
            Self::Bytes => "bytes",
        }
    }
}
