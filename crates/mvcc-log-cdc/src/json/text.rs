//! JSON scalars, written straight into a buffer.

use base64::Engine;

use super::sink::Sink;

/// What stands around the base64 of a blob in a native event.
pub(super) const BLOB_START: &str = r#"{"base64":""#;
pub(super) const BLOB_END: &str = r#""}"#;

const EIGHT_DIGITS: u64 = 100_000_000;
const ZEROS: u64 = each(b'0');
/// simdutf8 uses vector instructions from this length on, so shorter text is padded.
const VALIDATED_LEN: usize = 64;

/// A word with this in each byte.
const fn each(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

/// An integer whose digits are worked out once, to be written any number of times.
pub(super) struct Integer<T> {
    pub(super) value: T,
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
    out.put(b".");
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

pub(super) fn string(text: &str, out: &mut impl Sink) {
    out.put(b"\"");
    escaped(text.as_bytes(), out);
    out.put(b"\"");
}

/// Writes ASCII that can stand between quotes as it is. For any other text it writes nothing, and gives `false`.
#[inline(always)]
pub(super) fn plain_string(bytes: &[u8], out: &mut impl Sink) -> bool {
    let len = bytes.len();
    let [open, inside @ .., close] = out.room(len + 2) else { return false };
    (*open, *close) = (b'"', b'"');
    let is_plain = match len {
        16.. => copy_blocks(bytes, inside),
        8.. => copy_ends::<8>(bytes, inside),
        4.. => copy_ends::<4>(bytes, inside),
        2.. => copy_ends::<2>(bytes, inside),
        1 => copy_ends::<1>(bytes, inside),
        0 => true,
    };
    out.keep(if is_plain { len + 2 } else { 0 });
    is_plain
}

/// Copies 16 bytes or more, and tells whether they are plain.
#[inline(always)]
fn copy_blocks(from: &[u8], to: &mut [u8]) -> bool {
    let (Some(last), Some(end)) = (from.last_chunk(), to.last_chunk_mut()) else { return false };
    let mut has_special = copy_block(last, end);
    for (from, to) in from.as_chunks().0.iter().zip(to.as_chunks_mut().0) {
        has_special |= copy_block(from, to);
    }
    !has_special
}

/// Tells whether a byte is not plain. Without an early exit, this compiles to vector instructions.
#[inline(always)]
fn copy_block(from: &[u8; 16], to: &mut [u8; 16]) -> bool {
    let is_special = |byte: u8| {
        u8::from(!(0x20..0x7f).contains(&byte)) | u8::from(byte == b'"') | u8::from(byte == b'\\')
    };
    let has_special = from.iter().fold(0, |any, &byte| any | is_special(byte)) != 0;
    *to = *from;
    has_special
}

/// Copies `N` to `2 * N` bytes as two pieces that may overlap, and tells whether they are plain.
#[inline(always)]
fn copy_ends<const N: usize>(from: &[u8], to: &mut [u8]) -> bool {
    let (Some(first), Some(last)) = (from.first_chunk::<N>(), from.last_chunk::<N>()) else {
        return false;
    };
    to[..N].copy_from_slice(first);
    to[from.len() - N..].copy_from_slice(last);
    if N == 8 {
        return is_plain(word_of(first, &[])) & is_plain(word_of(last, &[]));
    }
    is_plain(word_of(first, last))
}

/// These bytes, and spaces after them.
#[inline(always)]
fn word_of(first: &[u8], second: &[u8]) -> u64 {
    let mut word = [b' '; 8];
    word[..first.len()].copy_from_slice(first);
    word[first.len()..][..second.len()].copy_from_slice(second);
    u64::from_le_bytes(word)
}

#[inline(always)]
fn is_plain(word: u64) -> bool {
    (word | word.wrapping_add(each(1)) | ascii_escapes(word)) & each(0x80) == 0
}

/// Sets the high bit of the first byte that is a control, a quote or a backslash, and of no ASCII byte before it.
#[inline(always)]
fn ascii_escapes(word: u64) -> u64 {
    let equals = |byte| (word ^ each(byte)).wrapping_sub(each(1));
    word.wrapping_sub(each(b' ')) | equals(b'"') | equals(b'\\')
}

pub(super) fn is_utf8(bytes: &[u8]) -> bool {
    let mut padded = [0; VALIDATED_LEN];
    let whole = padded.get_mut(..bytes.len()).map(|start| start.copy_from_slice(bytes));
    simdutf8::basic::from_utf8(whole.map_or(bytes, |()| &padded)).is_ok()
}

/// The most that [`escaped`] writes.
#[inline(always)]
pub(super) fn escaped_room(text: &[u8]) -> usize {
    6 * text.len()
}

/// Takes whole characters of UTF-8. Besides what JSON demands, it escapes every control character and line separator,
/// so that an event is safe on a terminal and is one line to every tool.
#[inline(always)]
pub(super) fn escaped(text: &[u8], out: &mut impl Sink) {
    let mut rest = text;
    while !rest.is_empty() {
        let word = match (rest.first_chunk(), text.last_chunk()) {
            (Some(word), _) => u64::from_le_bytes(*word),
            (None, Some(last)) => u64::from_le_bytes(*last) >> (64 - 8 * rest.len()),
            (None, None) => rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        // c2 and e2 start the characters beyond ASCII that are escaped, and others. The zeros past the end are suspects too.
        let leads = (word | each(0x20)) ^ each(0xe2);
        let ascii = ascii_escapes(word) | (word ^ each(0x7f)).wrapping_sub(each(1));
        let suspects = (ascii & !word | leads.wrapping_sub(each(1)) & !leads) & each(0x80);
        let plain = suspects.trailing_zeros() as usize / 8;
        out.put_block(&word.to_le_bytes(), plain);
        rest = &rest[plain..];
        if suspects != 0 {
            rest = escape_first(rest, out);
        }
    }
}

/// Writes the first character if that needs an escape, and otherwise the first byte. Returns what is left.
#[inline(always)]
fn escape_first<'t>(text: &'t [u8], out: &mut impl Sink) -> &'t [u8] {
    let (code, rest) = match *text {
        [] => return text,
        [byte @ (b'"' | b'\\' | b'\n' | b'\r' | b'\t'), ref rest @ ..] => {
            let letter = match byte {
                b'\n' => b'n',
                b'\r' => b'r',
                b'\t' => b't',
                _ => byte,
            };
            out.put(&[b'\\', letter]);
            return rest;
        }
        [byte @ (..b' ' | 0x7f), ref rest @ ..] | [0xc2, byte @ ..0xa0, ref rest @ ..] => {
            (u16::from(byte), rest)
        }
        [0xe2, 0x80, byte @ (0xa8 | 0xa9), ref rest @ ..] => (0x2028 | u16::from(byte & 1), rest),
        [byte, ref rest @ ..] => {
            out.put(&[byte]);
            return rest;
        }
    };
    out.put(br"\u");
    out.put(&[12, 8, 4, 0].map(|shift| b"0123456789abcdef"[usize::from(code >> shift) & 15]));
    rest
}

/// Pieces of one value must be multiples of three bytes long, the last aside.
#[inline(always)]
pub(super) fn base64(bytes: &[u8], out: &mut impl Sink) {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    static STANDARD: std::sync::LazyLock<base64::engine::Simd> = std::sync::LazyLock::new(|| {
        base64::engine::Simd::standard(base64::engine::general_purpose::PAD)
    });
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    use base64::engine::general_purpose::STANDARD;
    let written = STANDARD.encode_slice(bytes, out.room(bytes.len().div_ceil(3) * 4));
    out.keep(written.unwrap_or(0));
}

#[cfg(test)]
mod tests {
    use super::super::sink::Buffer;
    use super::*;

    fn written(write: impl FnOnce(&mut Buffer)) -> String {
        let mut out = Buffer::default();
        write(&mut out);
        str::from_utf8(out.as_bytes()).unwrap().to_owned()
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
        let places = (0..10).flat_map(|before| [0, 1, 9].map(|after| (before, after)));
        for ((before, after), character) in
            places.flat_map(|place| ('\0'..'\u{2100}').map(move |c| (place, c)))
        {
            let text = format!("{}{character}{}", "!".repeat(before), "…".repeat(after));
            let quoted = written(|out| string(&text, out));
            assert_eq!(serde_json::from_str::<String>(&quoted).unwrap(), text);
            let is_escaped = character.is_control() || "\"\\\u{2028}\u{2029}".contains(character);
            assert_eq!(quoted.contains('\\'), is_escaped, "{character:?}");
        }
    }

    #[test]
    fn one_special_byte_is_seen_anywhere() {
        for (len, at) in (1..70).flat_map(|len| (0..len).map(move |at| (len, at))) {
            let mut text = Vec::from_iter((b'0'..=b'Z').cycle().take(len));
            for byte in 0..=u8::MAX {
                text[at] = byte;
                let is_plain = (b' '..=b'~').contains(&byte) && !b"\"\\".contains(&byte);
                let expected = format!("\"{}\"", String::from_utf8_lossy(&text));
                let found = written(|out| assert_eq!(plain_string(&text, out), is_plain));
                assert_eq!(found, if is_plain { &expected } else { "" });
                assert_eq!(is_utf8(&text), byte.is_ascii());
            }
        }
    }
}
