//! Values for parsed types, such as dates and JSON. Each is checked here, so that one that does not fit can be parked.

use mvcc_log_cdc::{Value, jsonb_text};
use serde_json::Value as Json;

use super::{Scalar, Type, moment};

/// The most digits that `numeric` takes after the point.
const MAX_DIGITS: usize = 16_383;

/// PostgreSQL's input for a value, the same for all its spellings but JSON's; `None` if it does not fit.
pub(super) fn input(value: Value<'_>, kind: Type) -> Option<String> {
    match kind {
        Type::Parsed(scalar) => scalar_input(value, scalar),
        Type::Array(scalar) => {
            let quoted = |element: Option<String>| {
                let Some(element) = element else { return Some("NULL".into()) };
                let input = scalar_input(Value::Text(element.as_bytes()), scalar)?;
                Some(format!("\"{}\"", input.replace('\\', r"\\").replace('"', "\\\"")))
            };
            let elements = elements(value)?.into_iter().map(quoted).collect::<Option<Vec<_>>>()?;
            Some(format!("{{{}}}", elements.join(",")))
        }
        _ => None,
    }
}

/// Whether what PostgreSQL prints means the same as the source's value.
pub(super) fn is_same(printed: &str, value: Value<'_>, kind: Type) -> bool {
    let held = Value::Text(printed.as_bytes());
    match kind {
        Type::Parsed(Scalar::Json) => {
            let parse = |text: &str| serde_json::from_str::<Json>(text).ok();
            let expected = input(value, kind).and_then(|text| parse(&text));
            parse(printed).zip(expected).is_some_and(|(this, that)| is_same_json(&this, &that))
        }
        Type::Array(scalar) => elements(held).zip(elements(value)).is_some_and(|(these, those)| {
            these.len() == those.len()
                && these.iter().zip(&those).all(|pair| match pair {
                    (Some(this), Some(that)) => {
                        is_same(this, Value::Text(that.as_bytes()), Type::Parsed(scalar))
                    }
                    (this, that) => this == that,
                })
        }),
        _ => input(held, kind).is_some_and(|held| Some(held) == input(value, kind)),
    }
}

fn scalar_input(value: Value<'_>, scalar: Scalar) -> Option<String> {
    let text = || match value {
        Value::Integer(integer) => Some(integer.to_string()),
        Value::Real(real) if scalar == Scalar::Text => Some(format!("{real:?}")),
        Value::Real(real) => Some(real.to_string()),
        Value::Text(bytes) => as_text(bytes).map(str::to_owned),
        // Drizzle keeps a BigInt's digits in a blob.
        Value::Blob(bytes) if matches!(scalar, Scalar::Integer | Scalar::Decimal(None)) => {
            as_text(bytes).map(str::to_owned)
        }
        Value::Null | Value::Blob(_) => None,
    };
    match scalar {
        Scalar::Integer => Some(text()?.parse::<i64>().ok()?.to_string()),
        Scalar::Float => {
            let text = text()?;
            let real: f64 = text.parse().ok()?;
            let is_rounded = text.parse::<i64>().is_ok_and(|whole| real as i128 != whole.into());
            (!is_rounded || matches!(value, Value::Real(_))).then(|| format!("{real:?}"))
        }
        Scalar::Text => text(),
        // Only an array's elements have this type. Turso prints them in one way, and PostgreSQL in another.
        Scalar::Bytes => {
            let text = text()?;
            let digits = text.strip_prefix(r"\x").or(text.strip_prefix("X'"))?;
            Some(format!(r"\x{}", hex::encode(hex::decode(digits.trim_end_matches('\'')).ok()?)))
        }
        Scalar::Flag => match text()?.to_ascii_lowercase().as_str() {
            "1" | "t" | "true" => Some("t".into()),
            "0" | "f" | "false" => Some("f".into()),
            _ => None,
        },
        Scalar::Decimal(size) => decimal(&text()?, size).or_else(|| {
            // A sum such as 0.1 + 0.2 is 0.3 in the 15 digits that a real is sure of.
            let Value::Real(real) = value else { return None };
            decimal(&format!("{real:.14e}").parse::<f64>().ok()?.to_string(), size)
        }),
        Scalar::Padded(scale) => {
            let digits = decimal(&text()?, None)?;
            let Some((whole, fraction)) = digits.split_once('.') else { return Some(digits) };
            Some(format!("{whole}.{:0<1$}", fraction.trim_end_matches('0'), usize::from(scale)))
        }
        Scalar::Timestamp(reading) => Some(moment::read(value, reading)?.to_string()),
        Scalar::Timestamptz(reading) => Some(format!("{}Z", moment::read(value, reading)?)),
        Scalar::Date(reading) => Some(moment::read_date(value, reading)?.to_string()),
        Scalar::Time(reading) => Some(moment::read_time(value, reading)?.to_string()),
        Scalar::Json => match value {
            Value::Blob(bytes) => json_in_blob(bytes),
            _ => text().filter(|text| fits_jsonb(text)),
        },
        Scalar::Uuid => {
            let bytes = match value {
                Value::Blob(bytes) => bytes.to_vec(),
                // SQLite makes a number of a UUID that has only digits. An integer has lost just its leading zeros.
                Value::Integer(digits) => hex::decode(format!("{digits:032}")).ok()?,
                Value::Real(_) => return None,
                _ => hex::decode(text()?.trim_matches(['{', '}']).replace('-', "")).ok()?,
            };
            (bytes.len() == 16).then(|| hex::encode(bytes))
        }
    }
}

pub(super) fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// A blob holds SQLite's binary JSON, or JSON's text, as Drizzle's do.
fn json_in_blob(bytes: &[u8]) -> Option<String> {
    let as_is = || as_text(bytes).filter(|text| fits_jsonb(text)).map(str::to_owned);
    let decoded = || jsonb_text(bytes).filter(|text| fits_jsonb(text));
    match bytes.first() {
        Some(b'{' | b'[') => as_is().or_else(decoded),
        _ => decoded().or_else(as_is),
    }
}

/// `jsonb` holds no NUL, and its numbers are `numeric`, so each has a limited number of digits after the point.
/// Of two members with one key it would keep the last, where SQLite reads the first.
fn fits_jsonb(text: &str) -> bool {
    let fits = |token: &str| {
        let (digits, exponent) = token.split_once(['e', 'E']).unwrap_or((token, "0"));
        let shift = exponent.parse::<i64>().map(|exponent| exponent.unsigned_abs() as usize);
        matches!(token, "true" | "false")
            || shift.is_ok_and(|shift| shift.saturating_add(digits.len()) <= MAX_DIGITS)
    };
    let plain = text.replace(r"\\", "").replace("\\\"", "");
    let outside_strings = plain.split('"').step_by(2);
    let is_mark = |next: char| next.is_ascii_whitespace() || "[]{},:".contains(next);
    let written_members: usize =
        outside_strings.clone().map(|part| part.matches(':').count()).sum();
    serde_json::from_str::<Json>(text).is_ok_and(|json| members(&json) == written_members)
        && !plain.contains(r"\u0000")
        && outside_strings.flat_map(|part| part.split(is_mark)).all(fits)
}

fn members(json: &Json) -> usize {
    match json {
        Json::Array(elements) => elements.iter().map(members).sum(),
        Json::Object(object) => object.len() + object.values().map(members).sum::<usize>(),
        _ => 0,
    }
}

/// PostgreSQL would round what has more digits than the scale, with no error.
pub(super) fn decimal(text: &str, size: Option<(u16, u16)>) -> Option<String> {
    if size.is_none() && ["inf", "Infinity"].contains(&text.strip_prefix('-').unwrap_or(text)) {
        return Some(text.replace("inf", "Infinity"));
    }
    let (sign, digits) = text.strip_prefix('-').map_or(("", text), |digits| ("-", digits));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mut all = whole.bytes().chain(fraction.bytes());
    if whole.len() + fraction.len() == 0 || !all.clone().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let sign = if all.all(|digit| digit == b'0') { "" } else { sign };
    let whole = whole.trim_start_matches('0');
    let (fraction, before, after) = match size {
        Some((precision, scale)) => {
            (fraction.trim_end_matches('0'), usize::from(precision - scale), usize::from(scale))
        }
        None => (fraction, MAX_DIGITS, MAX_DIGITS),
    };
    (whole.len() <= before && fraction.len() <= after).then(|| format!("{sign}0{whole}.{fraction}"))
}

/// The elements of `{1,NULL,"a b"}`. Turso escapes control characters as JSON does, and PostgreSQL prints them raw.
pub(super) fn elements(value: Value<'_>) -> Option<Vec<Option<String>>> {
    let Value::Text(bytes) = value else { return None };
    let mut rest = as_text(bytes)?.strip_prefix('{')?.strip_suffix('}')?;
    let mut elements = Vec::new();
    while !rest.is_empty() {
        if !elements.is_empty() {
            rest = rest.strip_prefix(',')?;
        }
        let Some(quoted) = rest.strip_prefix('"') else {
            let bare;
            (bare, rest) = rest.split_at(rest.find([',', '{', '}', '"']).unwrap_or(rest.len()));
            let bare = Some(bare.trim_ascii()).filter(|bare| !bare.is_empty())?;
            elements.push((!bare.eq_ignore_ascii_case("NULL")).then(|| bare.to_owned()));
            continue;
        };
        let (mut characters, mut element) = (quoted.chars(), String::new());
        loop {
            element.push(match characters.next()? {
                '"' => break,
                '\\' => match characters.next()? {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'u' => {
                        let digits: String = characters.by_ref().take(4).collect();
                        char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?
                    }
                    other => other,
                },
                other => other,
            });
        }
        rest = characters.as_str();
        elements.push(Some(element));
    }
    Some(elements)
}

/// `jsonb` respells numbers, and two spellings of a real may be parsed a bit apart.
fn is_same_json(this: &Json, that: &Json) -> bool {
    match (this, that) {
        (Json::Number(this), Json::Number(that)) if this.is_f64() || that.is_f64() => this
            .as_f64()
            .zip(that.as_f64())
            .is_some_and(|(this, that)| (this - that).abs() <= this.abs() * 4.0 * f64::EPSILON),
        (Json::Array(these), Json::Array(those)) => {
            these.len() == those.len() && these.iter().zip(those).all(|(a, b)| is_same_json(a, b))
        }
        (Json::Object(these), Json::Object(those)) => {
            let is_in_those =
                |(key, a)| those.get::<String>(key).is_some_and(|b| is_same_json(a, b));
            these.len() == those.len() && these.iter().all(is_in_those)
        }
        _ => this == that,
    }
}
