//! What the user is told of a value: that it fits only by a guess or by rounding, or why it does not fit.

use mvcc_log_cdc::{Table, Value};

use super::moment::{self, Reading, Unit};
use super::{Scalar, Type, parsed};
use crate::{Assumption, Event};

/// What has been assumed of each column's values. Each is told once.
#[derive(Default)]
pub(in crate::postgres) struct Assumptions {
    /// Each with its table and column.
    made: Vec<(String, String, Assumption)>,
    /// How many of them have been reported.
    told: usize,
}

impl Assumptions {
    /// Notes any assumption by which a value has fitted its type.
    #[inline]
    pub(in crate::postgres) fn note(
        &mut self,
        table: &Table,
        slot: usize,
        value: Value<'_>,
        kind: Type,
    ) {
        if kind.is_exact() || value == Value::Null {
            return;
        }
        let Some(assumption) = assumed(value, kind) else { return };
        let (table, column) = (table.name(), column_name(table, slot));
        if !self.made.iter().any(|made| (&*made.0, &*made.1, made.2) == (table, column, assumption))
        {
            self.made.push((table.into(), column.into(), assumption));
        }
    }

    pub(in crate::postgres) fn take_events(&mut self) -> impl Iterator<Item = Event> {
        let news = &self.made[std::mem::replace(&mut self.told, self.made.len())..];
        news.iter().cloned().map(|(table, column, assumption)| Event::Assumed {
            table,
            column,
            assumption,
        })
    }
}

pub(in crate::postgres) fn column_name(table: &Table, slot: usize) -> &str {
    table.columns().and_then(|columns| columns.get(slot)).map_or("", |column| column.name())
}

fn assumed(value: Value<'_>, kind: Type) -> Option<Assumption> {
    match (kind, value) {
        (Type::Array(scalar), _) => {
            let elements = parsed::elements(value).filter(|_| kind.reading().is_some())?;
            let mut elements = elements.iter().flatten();
            elements.find_map(|text| assumed(Value::Text(text.as_bytes()), Type::Parsed(scalar)))
        }
        (Type::Parsed(Scalar::Uuid), Value::Integer(_)) => Some(Assumption::UuidDigits),
        (Type::Parsed(Scalar::Decimal(size)), Value::Real(real)) => {
            parsed::decimal(&real.to_string(), size).is_none().then_some(Assumption::FifteenDigits)
        }
        _ => match moment::guessed_unit(value, kind.reading()?) {
            Some(Unit::JulianDays) => Some(Assumption::JulianDays),
            Some(Unit::Seconds) => Some(Assumption::Seconds),
            Some(_) => Some(Assumption::Milliseconds),
            None => (kind.reading() == Some(Reading::Lenient)
                && !fits(value, kind, Reading::Strict))
            .then_some(Assumption::AsSqliteReads),
        },
    }
}

/// Why a value does not fit, where its storage class does not tell, and which type would take it.
pub(in crate::postgres) fn explain_misfit(value: Value<'_>, kind: Type) -> Option<String> {
    let name = kind.name();
    let name = name.replace(" without time zone", "").replace(" with time zone", "tz");
    match kind {
        Type::Parsed(Scalar::Json) => Some(
            r"it is not JSON, or has what jsonb lacks: \u0000, half a surrogate pair, a key twice, or over 127 levels".into(),
        ),
        Type::Parsed(Scalar::Decimal(Some(_))) if moment::is_number(value) => {
            Some("it has more digits, which the type numeric holds".into())
        }
        Type::Parsed(Scalar::Uuid) if matches!(value, Value::Real(_)) => {
            Some("SQLite took its digits for a number, and rounded that".into())
        }
        _ if kind.reading().is_none() => None,
        _ if fits(value, kind, Reading::Cut) => {
            Some(format!("it is more precise, and the type {name}:cut would cut the rest off"))
        }
        Type::Parsed(Scalar::Time(_)) => None,
        _ => moment::is_number(value).then(|| {
            format!("its unit is in doubt, and the type {name}:s, :ms, :us, :ns or :julian would give it")
        }),
    }
}

fn fits(value: Value<'_>, kind: Type, reading: Reading) -> bool {
    parsed::input(value, kind.read_as(reading)).is_some()
}
