//! Reads values back from what PostgreSQL prints. It shares no code with the exact types' writing.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mvcc_log_cdc::Value;

use super::{Scalar, Type, parsed};

pub(in crate::postgres) enum Held {
    Number(Value<'static>),
    Text(Vec<u8>),
    Blob(Vec<u8>),
}

impl Held {
    /// `printed` is a column cast to `text`. `None` if no source value gives that.
    pub(in crate::postgres) fn read(printed: &str, kind: Type) -> Option<Self> {
        Some(match kind {
            Type::Bigint | Type::Numeric | Type::Parsed(Scalar::Integer) => number(printed)?,
            Type::Double | Type::Parsed(Scalar::Float) => {
                Self::Number(Value::Real(printed.parse().ok()?))
            }
            Type::Boolean | Type::Parsed(Scalar::Flag) => {
                Self::Number(Value::Integer((printed == "true").into()))
            }
            Type::Parsed(Scalar::Decimal(_) | Scalar::Padded(_)) => {
                decimal(printed).unwrap_or_else(|| Self::Text(printed.into()))
            }
            Type::Bytea => Self::Blob(hex::decode(printed.strip_prefix(r"\x")?).ok()?),
            Type::Jsonb => number(printed).or_else(|| tagged(printed))?,
            Type::Text | Type::Parsed(_) | Type::Array(_) => Self::Text(printed.into()),
        })
    }

    pub(in crate::postgres) fn value(&self) -> Value<'_> {
        match self {
            Self::Number(number) => *number,
            Self::Text(bytes) => Value::Text(bytes),
            Self::Blob(bytes) => Value::Blob(bytes),
        }
    }

    /// Whether `printed` stands for this value.
    pub(in crate::postgres) fn is(printed: &str, kind: Type, value: Value<'_>) -> bool {
        if !kind.is_exact() {
            return parsed::is_same(printed, value, kind);
        }
        Self::read(printed, kind).is_some_and(|held| match (held.value(), value) {
            (Value::Real(this), Value::Real(that)) => this.to_bits() == that.to_bits(),
            (this, that) => this == that,
        })
    }
}

fn number(text: &str) -> Option<Held> {
    text.parse()
        .map(Value::Integer)
        .or_else(|_| text.parse().map(Value::Real))
        .ok()
        .map(Held::Number)
}

/// A decimal without the zeros of its scale, unless it has more digits than a number of SQLite's.
fn decimal(printed: &str) -> Option<Held> {
    let short = match printed.contains('.') {
        true => printed.trim_end_matches('0').trim_end_matches('.'),
        false => printed,
    };
    number(short)
        .filter(|held| !matches!(held.value(), Value::Real(real) if real.is_finite() && real.to_string() != short))
}

fn tagged(printed: &str) -> Option<Held> {
    let json: serde_json::Value = serde_json::from_str(printed).ok()?;
    let bytes = |tag: &str| BASE64_STANDARD.decode(json.get(tag)?.as_str()?).ok();
    let text = json.as_str().map(Vec::from).or_else(|| bytes("text_base64"));
    text.map(Held::Text)
        .or_else(|| bytes("base64").map(Held::Blob))
        .or_else(|| number(json.get("real")?.as_str()?))
}
