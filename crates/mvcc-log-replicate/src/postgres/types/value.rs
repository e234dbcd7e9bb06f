//! Values in COPY's text format.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mvcc_log_cdc::Value;

use super::Type;
use super::parsed::{self, as_text};

pub(in crate::postgres) const NULL: &[u8] = br"\N";

/// Appends the value, or nothing and `false` if it does not fit this type.
#[inline]
pub(in crate::postgres) fn write(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> bool {
    match (value, kind) {
        (Value::Null, _) => out.extend_from_slice(NULL),
        (Value::Integer(integer), Type::Bigint | Type::Numeric | Type::Jsonb)
        | (Value::Integer(integer @ (0 | 1)), Type::Boolean) => write_integer(integer, out),
        (Value::Real(real), Type::Double | Type::Numeric) if real.is_infinite() => {
            out.extend_from_slice(if real < 0.0 { b"-Infinity" } else { b"Infinity" })
        }
        (Value::Real(real), Type::Double) => {
            out.extend_from_slice(zmij::Buffer::new().format(real).as_bytes())
        }
        (Value::Real(real), Type::Numeric | Type::Jsonb) if is_decimal(real) => {
            // `numeric` keeps a point, which tells a real from an integer, but drops an exponent.
            let digits = real.to_string();
            out.extend_from_slice(digits.as_bytes());
            out.extend_from_slice(if digits.contains('.') { b"" } else { b".0" });
        }
        (Value::Real(real), Type::Jsonb) => write_tagged("real", &format!("{real:?}"), out),
        (Value::Text(bytes), Type::Text) if is_plain(bytes) => out.extend_from_slice(bytes),
        (Value::Text(bytes), Type::Text | Type::Jsonb) => match (as_text(bytes), kind) {
            (Some(text), Type::Text) => escape(text.as_bytes(), out),
            (None, Type::Text) => return false,
            (Some(text), _) => return serde_json::to_writer(Escaping(out), text).is_ok(),
            (None, _) => write_tagged("text_base64", &BASE64_STANDARD.encode(bytes), out),
        },
        (Value::Blob(bytes), Type::Bytea | Type::Jsonb) => {
            write_around_digits(kind, out, |out| write_digits(bytes, kind, out))
        }
        _ => match parsed::input(value, kind) {
            Some(text) => escape(text.as_bytes(), out),
            None => return false,
        },
    }
    true
}

/// The value as a constant in a statement, if it fits. An `E` string has the same escapes as COPY.
pub(in crate::postgres) fn literal(value: Value<'_>, kind: Type) -> Option<String> {
    let mut text = Vec::new();
    match value {
        Value::Null => Some("NULL".into()),
        _ => write(value, kind, &mut text).then(|| {
            format!("E'{}'::{}", String::from_utf8_lossy(&text).replace('\'', "''"), kind.name())
        }),
    }
}

/// What kind of value it is, without its contents.
pub(in crate::postgres) fn describe(value: Value<'_>) -> &'static str {
    match value {
        Value::Null => "NULL",
        Value::Integer(_) => "an integer",
        Value::Real(_) => "a real",
        Value::Text(bytes) if bytes.contains(&0) => "text with a NUL",
        Value::Text(bytes) if as_text(bytes).is_none() => "text that is not UTF-8",
        Value::Text(_) => "text",
        Value::Blob(_) => "a blob",
    }
}

#[inline]
pub(in crate::postgres) fn write_integer(integer: i64, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes());
}

/// A blob for `bytea`, or else for `jsonb`.
pub(in crate::postgres) fn write_around_digits(
    kind: Type,
    out: &mut Vec<u8>,
    digits: impl FnOnce(&mut Vec<u8>),
) {
    let (before, after) =
        if kind == Type::Bytea { (r"\\x", "") } else { (r#"{"base64":""#, r#""}"#) };
    out.extend_from_slice(before.as_bytes());
    digits(out);
    out.extend_from_slice(after.as_bytes());
}

pub(in crate::postgres) fn write_digits(blob: &[u8], kind: Type, out: &mut Vec<u8>) {
    let digits = if kind == Type::Bytea { hex::encode(blob) } else { BASE64_STANDARD.encode(blob) };
    out.extend_from_slice(digits.as_bytes());
}

/// Escapes text as it is written, so that a long one is not copied first.
struct Escaping<'a>(&'a mut Vec<u8>);

impl std::io::Write for Escaping<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        escape(bytes, self.0);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub(in crate::postgres) fn escape(bytes: &[u8], out: &mut Vec<u8>) {
    for &byte in bytes {
        match byte {
            b'\\' => out.extend_from_slice(br"\\"),
            b'\n' => out.extend_from_slice(br"\n"),
            b'\r' => out.extend_from_slice(br"\r"),
            b'\t' => out.extend_from_slice(br"\t"),
            _ => out.push(byte),
        }
    }
}

fn write_tagged(tag: &str, text: &str, out: &mut Vec<u8>) {
    out.extend_from_slice(format!(r#"{{"{tag}":"{text}"}}"#).as_bytes());
}

/// `numeric` has no negative zero.
fn is_decimal(real: f64) -> bool {
    real.is_finite() && (real != 0.0 || real.is_sign_positive())
}

/// Whether no byte needs an escape. The loop has no early exit, so that it is vectorised.
#[inline]
fn is_plain(bytes: &[u8]) -> bool {
    bytes.iter().fold(true, |plain, &byte| plain & (b' '..=b'~').contains(&byte) & (byte != b'\\'))
}
