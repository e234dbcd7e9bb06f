//! JSON scalars, written straight into a buffer.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// Somewhere to append to.
pub(super) trait Sink {
    fn put(&mut self, bytes: &[u8]);

    /// Appends the first `used` bytes. A copy of fixed size needs no call.
    fn put_block<const N: usize>(&mut self, block: &[u8; N], used: usize);
}

impl Sink for Vec<u8> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    #[inline(always)]
    fn put_block<const N: usize>(&mut self, block: &[u8; N], used: usize) {
        self.extend_from_slice(block);
        self.truncate(self.len() - N + used);
    }
}

const EIGHT_DIGITS: u64 = 100_000_000;
const ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);

/// An integer whose digits are worked out once, to be written any number of times.
pub(super) struct Integer<T> {
    value: T,
    /// Up to eight digits and their count, which is 0 for a longer or negative number.
    digits: u64,
    len: usize,
}

impl<T: itoa::Integer + TryInto<u64>> Integer<T> {
    #[inline(always)]
    pub(super) fn new(value: T) -> Self {
        let Ok(small @ ..EIGHT_DIGITS) = value.try_into() else {
            return Self { value, digits: 0, len: 0 };
        };
        let digits = digits_of(small);
        let leading_zeros = (digits | 1 << 56).trailing_zeros() as usize / 8;
        Self { value, digits: (digits + ZEROS) >> (8 * leading_zeros), len: 8 - leading_zeros }
    }

    #[inline(always)]
    pub(super) fn write(&self, out: &mut impl Sink) {
        match self.len {
            0 => out.put(itoa::Buffer::new().format(self.value).as_bytes()),
            len => out.put_block(&self.digits.to_le_bytes(), len),
        }
    }
}

#[inline(always)]
pub(super) fn integer(value: impl itoa::Integer + TryInto<u64>, out: &mut impl Sink) {
    Integer::new(value).write(out);
}

/// The shortest decimal that reads back as this finite real, always with a point or an exponent.
#[inline(always)]
pub(super) fn real(value: f64, out: &mut impl Sink) {
    // Prices and measures mostly have few decimals. With under 16 digits, a decimal that reads back is the shortest.
    let thousandths = (value * 1000.0 + 0.5) as i64;
    if !(1..EIGHT_DIGITS as i64 * 1000).contains(&thousandths)
        || thousandths as f64 / 1000.0 != value
    {
        return out.put(zmij::Buffer::new().format_finite(value).as_bytes());
    }
    integer(thousandths / 1000, out);
    out.put_block(b".", 1);
    let fraction = (thousandths % 1000) as u32;
    let decimals = (fraction / 100) | (fraction / 10 % 10) << 8 | (fraction % 10) << 16;
    out.put_block(
        &(decimals + ZEROS as u32).to_le_bytes(),
        (decimals | 1).ilog2() as usize / 8 + 1,
    );
}

/// Eight decimal digits, one to a byte with the first lowest. They stay in a register: copying digits that were just
/// stored one by one stalls the processor.
#[inline(always)]
fn digits_of(value: u64) -> u64 {
    let fours = (value / 10_000) | (value % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let twos = hundreds | (fours - 100 * hundreds) << 16;
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (twos - 10 * tens) << 8
}

pub(super) fn string(text: &str, out: &mut Vec<u8>) {
    out.push(b'"');
    escaped(text, out);
    out.push(b'"');
}

/// Whether `bytes` are ASCII that can stand between quotes as it is.
#[inline(always)]
pub(super) fn is_plain(bytes: &[u8]) -> bool {
    // Without an early exit, this compiles to vector instructions.
    let is_special = |byte: u8| {
        u8::from(!(0x20..0x7f).contains(&byte)) | u8::from(byte == b'"') | u8::from(byte == b'\\')
    };
    let any_special =
        |block: &[u8; 16]| block.iter().fold(0, |any, &byte| any | is_special(byte)) != 0;
    let Some(last) = bytes.last_chunk() else {
        return bytes.iter().all(|&byte| is_special(byte) == 0);
    };
    let mut has_special = any_special(last);
    for block in bytes.as_chunks().0 {
        has_special |= any_special(block);
    }
    !has_special
}

/// Besides what JSON demands, this escapes every control character and line separator, so that an event is safe on
/// a terminal and is one line to every tool.
pub(super) fn escaped(text: &str, out: &mut Vec<u8>) {
    let mut written = 0;
    // The last two start the characters beyond ASCII that are escaped, and others.
    let is_suspect =
        |&(_, byte): &(usize, u8)| matches!(byte, ..b' ' | b'"' | b'\\' | 0x7f | 0xc2 | 0xe2);
    for (at, _) in text.bytes().enumerate().filter(is_suspect) {
        let Some(character) = text[at..].chars().next() else { break };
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

#[cfg(test)]
mod tests {
    use super::*;

    fn written(write: impl FnOnce(&mut Vec<u8>)) -> String {
        let mut out = Vec::new();
        write(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn the_short_paths_write_what_the_general_ones_do() {
        let powers =
            (0..19).flat_map(|exponent| [-1, 0, 1].map(|offset| 10i64.pow(exponent) + offset));
        for number in (-20..30_000)
            .chain((0..200_000_000_000).step_by(7_654_321))
            .chain((0..100_000_000).step_by(9_973))
            .chain(powers)
        {
            assert_eq!(written(|out| integer(number, out)), number.to_string());
            for value in
                [1.0, 8.0, 100.0, 1000.0, 10_000.0, 3.0].map(|divisor| number as f64 / divisor)
            {
                assert_eq!(
                    written(|out| real(value, out)),
                    zmij::Buffer::new().format_finite(value)
                );
            }
        }
        assert_eq!(written(|out| real(-0.0, out)), "-0.0");
    }

    #[test]
    fn just_the_controls_and_line_separators_are_escaped() {
        for character in '\0'..'\u{3000}' {
            let text = format!("é{character}…");
            let quoted = written(|out| string(&text, out));
            assert_eq!(serde_json::from_str::<String>(&quoted).unwrap(), text);
            let is_escaped = character.is_control() || "\"\\\u{2028}\u{2029}".contains(character);
            assert_eq!(quoted.contains('\\'), is_escaped, "{character:?}");
        }
    }

    #[test]
    fn one_special_byte_is_seen_anywhere() {
        for (length, special) in (1..50)
            .flat_map(|length| [0, 0x1f, b'"', b'\\', 0x7f, 0xff].map(|special| (length, special)))
        {
            assert!(is_plain(&vec![b'~'; length]));
            assert!((0..length).all(|at| {
                !is_plain(
                    &(0..length)
                        .map(|index| if index == at { special } else { b' ' })
                        .collect::<Vec<_>>(),
                )
            }));
        }
    }
}
