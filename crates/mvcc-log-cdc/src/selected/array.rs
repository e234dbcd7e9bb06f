//! An array is stored as a record, and selected as text in PostgreSQL's style.

use mvcc_log_format::{Record, Value};

use super::of_type;
use crate::CustomType;

/// The engine's own limit on an array whose elements it decodes.
const MAX_DECODED_ELEMENTS: usize = 1024;

/// An inner array is a blob like any other to the engine, and so it is here.
pub(super) fn text(element_type: Option<CustomType>, stored: &[u8]) -> Option<String> {
    // A header that counts only itself, or none at all.
    if matches!(stored, [] | [1]) {
        return Some("{}".into());
    }
    let record = Record::parse(stored).ok()?;
    if element_type.is_some_and(CustomType::is_encoded) && record.len() > MAX_DECODED_ELEMENTS {
        return None;
    }
    let mut out = String::new();
    for element in record.values() {
        out.push(if out.is_empty() { '{' } else { ',' });
        match of_type(element_type, element)?.as_value() {
            Value::Null => out += "NULL",
            Value::Integer(integer) => out += itoa::Buffer::new().format(integer),
            // Adding zero drops the sign of a negative zero.
            Value::Real(real) if real.fract() == 0.0 => out += &format!("{:.1}", real + 0.0),
            Value::Real(real) => out += &real.to_string(),
            Value::Text(text) => push_text(str::from_utf8(text).ok()?, &mut out),
            Value::Blob(blob) => out += &format!("\"X'{}'\"", hex::encode_upper(blob)),
        }
    }
    Some(out + "}")
}

fn push_text(text: &str, out: &mut String) {
    let is_special = |character: char| {
        ",{}\"\\".contains(character) || character.is_whitespace() || character.is_control()
    };
    if !(text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special)) {
        return out.push_str(text);
    }
    out.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' | '\n' | '\r' | '\t' => out.extend(character.escape_default()),
            _ if character.is_control() => *out += &format!("\\u{:04x}", u32::from(character)),
            _ => out.push(character),
        }
    }
    out.push('"');
}
