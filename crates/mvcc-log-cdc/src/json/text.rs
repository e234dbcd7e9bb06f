//! JSON scalars, written straight into a buffer.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

#[inline]
pub(super) fn integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub(super) fn string(text: &str, out: &mut Vec<u8>) {
    out.push(b'"');
    escaped(text, out);
    out.push(b'"');
}

/// Whether `bytes` are ASCII that can stand between quotes as it is.
#[inline]
pub(super) fn is_plain(bytes: &[u8]) -> bool {
    // Without an early exit, this compiles to vector instructions.
    let is_special = |byte: u8| {
        u8::from(!(0x20..0x7f).contains(&byte)) | u8::from(byte == b'"') | u8::from(byte == b'\\')
    };
    let any_special = |block: &[u8]| block.iter().fold(0, |any, &byte| any | is_special(byte)) != 0;
    match bytes.last_chunk::<16>() {
        Some(last) => {
            !any_special(last) && !bytes.as_chunks::<16>().0.iter().any(|block| any_special(block))
        }
        None => !any_special(bytes),
    }
}

/// Besides what JSON demands, this escapes every control character and line separator, so that an event is safe on
/// a terminal and is one line to every tool.
pub(super) fn escaped(text: &str, out: &mut Vec<u8>) {
    let mut written = 0;
    for (at, character) in text.char_indices() {
        let short = match character {
            '"' | '\\' => character as u8,
            '\n' => b'n',
            '\r' => b'r',
            '\t' => b't',
            '\0'..' ' | '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' => b'u',
            _ => continue,
        };
        out.extend_from_slice(&text.as_bytes()[written..at]);
        out.extend_from_slice(&[b'\\', short]);
        if short == b'u' {
            out.extend(
                (0..4)
                    .rev()
                    .map(|digit| b"0123456789abcdef"[(character as usize >> (4 * digit)) & 15]),
            );
        }
        written = at + character.len_utf8();
    }
    out.extend_from_slice(&text.as_bytes()[written..]);
}

/// Pieces of one value must be multiples of three bytes long, the last aside.
pub(super) fn base64(bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    let written = STANDARD.encode_slice(bytes, &mut out[start..]).unwrap_or(0);
    out.truncate(start + written);
}
