//! What rows older than a column of a custom type read: the engine encodes the column's default, and decodes it again.

use bigdecimal::BigDecimal;

use super::{MAX_SCALE, array, jsonb};
use crate::schema::{Constant, OlderRows};
use crate::{Affinity, Column, CustomType};

/// Marks each digit of a timestamp as the engine writes it.
const TIMESTAMP: &str = "0000-00-00 00:00:00";

/// `None` if only the engine can tell.
pub(crate) fn value_of_default(column: &Column, written: &Constant) -> Option<Constant> {
    let custom = match column.custom_type() {
        Some(custom) if *written != Constant::Null => custom,
        _ => {
            return match written {
                Constant::Blob(stored) if column.array_dimensions() > 0 => {
                    array::text(None, stored).map(Constant::Text)
                }
                _ => Some(written.clone()),
            };
        }
    };
    let text = match written {
        _ if column.array_dimensions() > 0 => return None,
        Constant::Integer(integer) => integer.to_string(),
        Constant::Real(real) => format!("{real:?}"),
        Constant::Text(text) => text.clone(),
        Constant::Blob(blob) if custom == CustomType::Uuid => hex::encode(blob),
        Constant::Null | Constant::Blob(_) => String::new(),
    };
    let selected = match custom {
        CustomType::Boolean => return boolean(&text),
        // It has no encoding, so its base type applies.
        CustomType::Bigint => return Some(written.clone().with_affinity(Affinity::Integer)),
        CustomType::Uuid => uuid::Uuid::parse_str(&text).ok()?.to_string(),
        CustomType::Json | CustomType::Jsonb => jsonb::minified(&text)?,
        CustomType::Numeric => numeric(&text, *column.type_parameters().get(1)?)?,
        CustomType::Date => timestamp(&text)?[..10].to_owned(),
        CustomType::Time => {
            timestamp(&text).or_else(|| timestamp(&format!("2000-01-01 {text}")))?[11..].to_owned()
        }
        CustomType::Timestamp | CustomType::Timestamptz => timestamp(&text)?,
        _ => return Some(written.clone()),
    };
    Some(Constant::Text(selected))
}

/// What older rows read under a user-defined type. `None` if only the engine can tell.
pub(crate) fn value_of_user_default(
    column: &Column,
    older_rows: OlderRows,
    written: &Constant,
) -> Option<Constant> {
    match older_rows {
        _ if *written == Constant::Null => Some(Constant::Null),
        _ if column.array_dimensions() > 0 => None,
        OlderRows::Null => Some(Constant::Null),
        OlderRows::Default(affinity) => Some(written.clone().with_affinity(affinity)),
        OlderRows::Computed => None,
    }
}

fn boolean(text: &str) -> Option<Constant> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" | "on" | "yes" => Some(Constant::Integer(1)),
        "0" | "f" | "false" | "off" | "no" => Some(Constant::Integer(0)),
        _ => None,
    }
}

/// Digits beyond the scale are cut off, not rounded.
fn numeric(text: &str, scale: i64) -> Option<String> {
    let number: BigDecimal = text.parse().ok()?;
    let is_bounded = |scale: i64| scale.unsigned_abs() <= MAX_SCALE;
    (is_bounded(scale) && is_bounded(number.fractional_digit_count()))
        .then(|| number.with_scale(scale).to_plain_string())
}

/// A day, with or without a time of whole minutes or seconds, in UTC. The engine would carry over a day or hour too many.
fn timestamp(text: &str) -> Option<String> {
    let text = text.strip_suffix('Z').unwrap_or(text).replacen('T', " ", 1);
    let whole = text.clone()
        + TIMESTAMP.get(text.len()..).filter(|_| [10, 16, 19].contains(&text.len()))?;
    let fits = whole
        .bytes()
        .zip(TIMESTAMP.bytes())
        .all(|(byte, mark)| if mark == b'0' { byte.is_ascii_digit() } else { byte == mark });
    let last_day = match whole.get(5..7)? {
        "02" => "28",
        "04" | "06" | "09" | "11" => "30",
        _ => "31",
    };
    (fits && &whole[8..10] <= last_day && &whole[11..13] < "24").then_some(whole)
}
