//! SQLite's binary JSON as the text that the engine's `json()` gives. Numbers and escapes keep their spelling, which
//! a round trip through a JSON library would lose.

/// The engine's own limit.
const MAX_DEPTH: usize = 1000;

/// An array or object that is being written.
struct Open<'a> {
    is_object: bool,
    written: usize,
    /// What follows it in its parent.
    after: &'a [u8],
}

/// The text of a blob that SQL's `jsonb()` made; `None` for any other blob.
pub fn jsonb_text(stored: &[u8]) -> Option<String> {
    let (mut out, mut open, mut rest) = (String::new(), Vec::<Open<'_>>::new(), stored);
    loop {
        let (kind, payload);
        (kind, payload, rest) = element(rest)?;
        if let Some(parent) = open.last_mut() {
            let is_label = parent.is_object && parent.written.is_multiple_of(2);
            if is_label && !(7..=10).contains(&kind) {
                return None;
            }
            if parent.written > 0 {
                out.push(if parent.is_object && !is_label { ':' } else { ',' });
            }
            parent.written += 1;
        }
        if matches!(kind, 11 | 12) && open.len() <= MAX_DEPTH {
            out.push(if kind == 12 { '{' } else { '[' });
            let after = std::mem::replace(&mut rest, payload);
            open.push(Open { is_object: kind == 12, written: 0, after });
        } else {
            scalar(kind, payload, &mut out)?;
        }
        while let Some(closed) = open.pop_if(|_| rest.is_empty()) {
            if closed.is_object && !closed.written.is_multiple_of(2) {
                return None;
            }
            out.push(if closed.is_object { '}' } else { ']' });
            rest = closed.after;
        }
        if open.is_empty() {
            // The engine respells an infinity wherever it stands, also within a string.
            return rest.is_empty().then(|| out.replace("9.0e+999", "9e999"));
        }
    }
}

/// Strict JSON without the white space between its tokens; `None` for any other text.
pub(super) fn minified(json: &str) -> Option<String> {
    serde_json::from_str::<serde_json::Value>(json).ok()?;
    let (mut is_quoted, mut is_escaped) = (false, false);
    let kept = json.chars().filter(|&character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_quoted || !character.is_ascii_whitespace()
    });
    Some(kept.collect())
}

/// The first element's kind and payload, and what follows it. The high four bits of its first byte are the size, or
/// from 12 on say that 1, 2, 4 or 8 bytes of size follow.
fn element(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (&first, rest) = bytes.split_first()?;
    let (size, rest) = match first >> 4 {
        small @ ..12 => (u64::from(small), rest),
        wide => {
            let (size, rest) = rest.split_at_checked(1 << (wide - 12))?;
            (size.iter().fold(0, |size, &byte| size << 8 | u64::from(byte)), rest)
        }
    };
    let (payload, rest) = rest.split_at_checked(size.try_into().ok()?)?;
    Some((first & 15, payload, rest))
}

fn scalar(kind: u8, payload: &[u8], out: &mut String) -> Option<()> {
    let payload = str::from_utf8(payload).ok()?;
    match kind {
        0..=2 => *out += ["null", "true", "false"][usize::from(kind)],
        3 | 5 => *out += payload,
        4 => *out += &json5_integer(payload)?,
        6 => *out += &json5_real(payload),
        7..=10 => {
            out.push('"');
            match kind {
                8 => payload.chars().for_each(|character| push_printable(character, out)),
                9 => push_json5_text(payload, out),
                _ => payload.chars().for_each(|character| push_escaped(character, out)),
            }
            out.push('"');
        }
        _ => return None,
    }
    Some(())
}

fn json5_integer(written: &str) -> Option<String> {
    let unsigned = written.strip_prefix(['+', '-']).unwrap_or(written);
    let Some(digits) = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X")) else {
        return unsigned.bytes().all(|byte| byte.is_ascii_digit()).then(|| written.to_owned());
    };
    let sign = if written.starts_with('-') { "-" } else { "" };
    match u64::from_str_radix(digits, 16) {
        Ok(number) => Some(format!("{sign}{number}")),
        Err(error) if *error.kind() == std::num::IntErrorKind::PosOverflow => {
            Some(format!("{sign}9.0e999"))
        }
        Err(_) => None,
    }
}

/// JSON5 may leave out the digits on either side of the point.
fn json5_real(written: &str) -> String {
    match written.split_once('.') {
        Some(("" | "+", fraction)) => format!("0.{fraction}"),
        Some(("-", fraction)) => format!("-0.{fraction}"),
        Some((whole, rest)) if rest.is_empty() || rest.starts_with(['e', 'E']) => {
            format!("{whole}.0{rest}")
        }
        _ => written.to_owned(),
    }
}

fn push_json5_text(written: &str, out: &mut String) {
    let mut characters = written.chars().peekable();
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            None if character == '"' => *out += "\\\"",
            None => push_printable(character, out),
            Some('\'') => out.push('\''),
            // The engine follows SQLite in giving a horizontal tab for a vertical one.
            Some('v') => *out += "\\u0009",
            Some('x') => *out += "\\u00",
            Some('0') => *out += "\\u0000",
            Some('\r') => drop(characters.next_if_eq(&'\n')),
            Some('\n' | '\u{2028}' | '\u{2029}') => {}
            Some(escaped) => out.extend(['\\', escaped]),
        }
    }
}

fn push_escaped(character: char, out: &mut String) {
    if matches!(character, '"' | '\\') {
        out.push('\\');
    }
    push_printable(character, out);
}

fn push_printable(character: char, out: &mut String) {
    match character {
        '\u{8}' => *out += "\\b",
        '\u{c}' => *out += "\\f",
        '\n' | '\r' | '\t' => out.extend(character.escape_default()),
        ..' ' => *out += &format!("\\u{:04x}", u32::from(character)),
        _ => out.push(character),
    }
}
