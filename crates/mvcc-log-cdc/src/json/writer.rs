//! Builds one event at a time, and hands a very long one over in pieces so that memory stays bounded.

use mvcc_log_format::Value;

use super::names::TableNames;
use super::plain_row::PlainRows;
use super::{EventKind, EventPiece, JsonFormat, JsonOptions, text};

/// A multiple of three, so that base64 pieces join up.
const PIECE_LEN: usize = 3 * 32 * 1024;

pub(super) struct EventWriter<'a, F> {
    pub(super) out: &'a mut Vec<u8>,
    pub(super) plain_rows: Option<&'a mut PlainRows>,
    pub(super) options: JsonOptions,
    /// Debezium's consumers go by the declared type, and Flink reads any number as false.
    pub(super) names_booleans: bool,
    pub(super) emit: F,
}

impl<E, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<'_, F> {
    #[inline(always)]
    pub(super) fn raw(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }

    #[inline]
    pub(super) fn finish(&mut self, kind: EventKind<'_>) -> Result<(), E> {
        self.hand_over(Some(kind))
    }

    /// An integer that comes from the data, and so may be beyond JavaScript's range.
    #[inline(always)]
    pub(super) fn wide_integer(&mut self, value: i64) {
        if self.options.int_strings {
            self.out.push(b'"');
            text::integer(value, self.out);
            self.out.push(b'"');
        } else {
            text::integer(value, self.out);
        }
    }

    /// A row or key: an object under the names of the columns in `slots`, or an array if those are unknown.
    #[inline(always)]
    pub(super) fn values<'v>(
        &mut self,
        names: &TableNames,
        mut slots: impl Iterator<Item = usize>,
        values: impl Iterator<Item = Value<'v>>,
    ) -> Result<(), E> {
        let columns = &names.columns;
        let is_object = names.of.columns().is_some();
        self.out.push(if is_object { b'{' } else { b'[' });
        for (index, value) in values.enumerate() {
            if index > 0 {
                self.out.push(b',');
            }
            let slot = slots.next().unwrap_or(usize::MAX);
            if let Some(name) = columns.get(slot) {
                name.write(self.out);
            }
            match value {
                Value::Integer(flag @ 0..=1)
                    if self.names_booleans && names.booleans.get(slot) == Some(&true) =>
                {
                    self.raw(if flag == 1 { "true" } else { "false" });
                }
                _ => self.value(value)?,
            }
        }
        self.out.push(if is_object { b'}' } else { b']' });
        Ok(())
    }

    #[inline(always)]
    fn value(&mut self, value: Value<'_>) -> Result<(), E> {
        match value {
            Value::Null => self.raw("null"),
            Value::Integer(integer) => self.wide_integer(integer),
            Value::Real(real) if real.is_finite() => text::real(real, self.out),
            Value::Text(bytes)
                if bytes.len() + self.out.len() < PIECE_LEN && text::is_plain(bytes) =>
            {
                self.out.push(b'"');
                self.out.extend_from_slice(bytes);
                self.out.push(b'"');
            }
            other => return self.uncommon_value(other),
        }
        Ok(())
    }

    #[inline(never)]
    fn uncommon_value(&mut self, value: Value<'_>) -> Result<(), E> {
        let is_debezium = self.options.format == JsonFormat::Debezium;
        match value {
            Value::Real(real) if is_debezium => {
                self.raw(if real < 0.0 { r#""-Infinity""# } else { r#""Infinity""# })
            }
            Value::Real(real) => {
                self.raw(if real < 0.0 { r#"{"real":"-inf"}"# } else { r#"{"real":"inf"}"# })
            }
            Value::Blob(bytes) if is_debezium => self.base64("\"", bytes, "\"")?,
            Value::Blob(bytes) => self.base64(r#"{"base64":""#, bytes, r#""}"#)?,
            Value::Text(bytes) => match str::from_utf8(bytes) {
                Ok(text) => self.string(text)?,
                Err(_) if is_debezium && self.options.schemas => self.base64("\"", bytes, "\"")?,
                Err(_) => self.base64(r#"{"text_base64":""#, bytes, r#""}"#)?,
            },
            Value::Null | Value::Integer(_) => {}
        }
        Ok(())
    }

    pub(super) fn string(&mut self, mut rest: &str) -> Result<(), E> {
        self.out.push(b'"');
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_LEN));
            if text::is_plain(piece.as_bytes()) {
                self.raw(piece)
            } else {
                text::escaped(piece, self.out)
            }
            self.relieve()?;
        }
        self.out.push(b'"');
        Ok(())
    }

    fn base64(&mut self, before: &str, bytes: &[u8], after: &str) -> Result<(), E> {
        self.raw(before);
        for piece in bytes.chunks(PIECE_LEN) {
            text::base64(piece, self.out);
            self.relieve()?;
        }
        self.raw(after);
        Ok(())
    }

    fn relieve(&mut self) -> Result<(), E> {
        if self.out.len() < PIECE_LEN { Ok(()) } else { self.hand_over(None) }
    }

    #[inline]
    fn hand_over(&mut self, ends: Option<EventKind<'_>>) -> Result<(), E> {
        let result = (self.emit)(EventPiece { bytes: self.out, ends });
        self.out.clear();
        result
    }
}
