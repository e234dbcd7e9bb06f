//! The value of a DEFAULT clause in rows older than their column.
//!
//! Turso accepts only literals, signs and parentheses there, and reads them a little differently from SQLite:
//! a number is parsed before a text column's affinity applies, and a whole real never becomes an integer.

use mvcc_log_format::Value;
use turso_parser::ast::{Expr, Literal, Name, UnaryOperator};

use super::Affinity;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Constant {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
    Blob(Vec<u8>),
}

impl Constant {
    /// A default that is no constant cannot be on an added column, and the engine reads it as NULL.
    pub(super) fn of_default(default: &Expr, affinity: Affinity) -> Self {
        evaluate(default).unwrap_or(Self::Null).with_affinity(affinity)
    }

    #[inline]
    pub(super) fn as_value(&self) -> Value<'_> {
        match self {
            Self::Null => Value::Null,
            Self::Integer(integer) => Value::Integer(*integer),
            Self::Real(real) => Value::Real(*real),
            Self::Text(text) => Value::Text(text.as_bytes()),
            Self::Blob(blob) => Value::Blob(blob),
        }
    }

    /// A number with the other sign. Any other value stays as it is.
    pub(super) fn negated(self) -> Self {
        match self {
            Self::Integer(integer) => {
                integer.checked_neg().map_or(Self::Real(-(integer as f64)), Self::Integer)
            }
            Self::Real(real) => Self::Real(-real),
            other => other,
        }
    }

    pub(crate) fn with_affinity(self, affinity: Affinity) -> Self {
        match (affinity, self) {
            (Affinity::Text, Self::Integer(integer)) => Self::Text(integer.to_string()),
            (Affinity::Text, Self::Real(real)) => Self::Text(real_as_text(real)),
            (Affinity::Real, Self::Integer(integer)) => Self::Real(integer as f64),
            (Affinity::Integer | Affinity::Numeric | Affinity::Real, Self::Text(text)) => {
                decimal(text.trim_ascii())
                    .map_or(Self::Text(text), |number| number.with_affinity(affinity))
            }
            (_, unchanged) => unchanged,
        }
    }
}

fn evaluate(expression: &Expr) -> Option<Constant> {
    Some(match expression {
        Expr::Id(name) | Expr::Name(name) => Constant::Text(name.as_str().to_owned()),
        Expr::Parenthesized(inner) if inner.len() == 1 => evaluate(&inner[0])?,
        Expr::Unary(UnaryOperator::Negative, inner) => evaluate(inner)?.negated(),
        Expr::Unary(_, inner) => evaluate(inner)?,
        Expr::Literal(Literal::Numeric(digits)) => number(&digits.replace('_', ""))?,
        Expr::Literal(Literal::String(quoted)) => {
            Constant::Text(Name::from_string(quoted).as_str().to_owned())
        }
        Expr::Literal(Literal::Blob(digits)) => Constant::Blob(
            hex::decode(digits.trim_start_matches(['x', 'X']).trim_matches('\'')).ok()?,
        ),
        Expr::Literal(Literal::True) => Constant::Integer(1),
        Expr::Literal(Literal::False) => Constant::Integer(0),
        _ => return None,
    })
}

pub(super) fn number(literal: &str) -> Option<Constant> {
    match literal.strip_prefix("0x").or(literal.strip_prefix("0X")) {
        Some(digits) => {
            u64::from_str_radix(digits, 16).ok().map(|bits| Constant::Integer(bits as i64))
        }
        None => decimal(literal),
    }
}

pub(super) fn decimal(text: &str) -> Option<Constant> {
    // Rust also parses "inf" and "nan", which are text in SQL.
    if !text.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte)) {
        return None;
    }
    text.parse().map(Constant::Integer).ok().or_else(|| text.parse().map(Constant::Real).ok())
}

/// SQLite's `%!.15g`.
fn real_as_text(real: f64) -> String {
    if real.is_infinite() {
        return if real < 0.0 { "-Inf" } else { "Inf" }.to_owned();
    }
    let with_point = |digits: &str| match digits.contains('.').then(|| digits.trim_end_matches('0'))
    {
        Some(trimmed) if trimmed.ends_with('.') => format!("{trimmed}0"),
        Some(trimmed) => trimmed.to_owned(),
        None => format!("{digits}.0"),
    };
    // Adding zero drops the sign of a negative zero.
    let real = real + 0.0;
    let scientific = format!("{real:.14e}");
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    match exponent.parse::<i32>().unwrap_or(0) {
        exponent @ -4..15 => with_point(&format!("{real:.*}", (14 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", with_point(mantissa)),
    }
}
