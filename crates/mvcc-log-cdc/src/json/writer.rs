//! Builds one event at a time, and hands a very long one over in pieces so that memory stays bounded.

use mvcc_log_format::Value;

use super::names::TableNames;
use super::options::{JsonFormat, JsonOptions};
use super::sink::{Buffer, Sink};
use super::text;
use crate::{Position, Transaction};

/// A multiple of three, so that base64 pieces join up.
const PIECE_LEN: usize = 3 * 32 * 1024;

/// What an event is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind<'a> {
    /// A schema change.
    Schema,
    /// A row of this table.
    Row(&'a str),
    /// The database header.
    Header,
    /// The end of a transaction.
    Commit,
    /// The start of a transaction, with [`JsonOptions::begins`].
    Begin,
}

/// An event without a line ending, or a piece of a very long one.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct EventPiece<'a> {
    /// The next bytes.
    pub bytes: &'a [u8],
    /// Set on the piece that completes an event.
    pub ends: Option<EventKind<'a>>,
}

impl EventPiece<'_> {
    /// Writes the bytes, and a line ending if they complete an event.
    #[inline(always)]
    pub fn write_to(&self, out: &mut impl std::io::Write) -> std::io::Result<()> {
        out.write_all(self.bytes)?;
        if self.ends.is_some() { out.write_all(b"\n") } else { Ok(()) }
    }
}

pub(super) struct EventWriter<F> {
    pub(super) out: Buffer,
    pub(super) options: JsonOptions,
    /// Writes 0 and 1 in a boolean column as `false` and `true`, since Flink reads any number there as false.
    pub(super) names_booleans: bool,
    pub(super) emit: F,
}

impl<E, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<F> {
    #[inline(always)]
    pub(super) fn raw(&mut self, text: &str) {
        self.out.put(text.as_bytes());
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, kind: EventKind<'_>) -> Result<(), E> {
        self.hand_over(Some(kind))
    }

    /// An integer that comes from the data, and so may be beyond JavaScript's range.
    #[inline(always)]
    pub(super) fn wide_integer(&mut self, value: i64) {
        if self.options.int_strings {
            self.raw("\"");
            text::integer(value, &mut self.out);
            self.raw("\"");
        } else {
            text::integer(value, &mut self.out);
        }
    }

    #[inline(always)]
    pub(super) fn position(&mut self, transaction: &Transaction<'_>) {
        let len = transaction.cursor.position.write(self.out.room(Position::TEXT_ROOM));
        self.out.keep(len);
        if self.options.position_tags {
            self.raw(transaction.position_tag());
        }
    }

    /// A row or key: an object under the names of the columns in `slots`, or an array if those are unknown.
    pub(super) fn values<'v>(
        &mut self,
        names: &TableNames,
        mut slots: impl Iterator<Item = usize>,
        values: impl Iterator<Item = Value<'v>>,
    ) -> Result<(), E> {
        let columns = &names.columns;
        let is_object = names.of.columns().is_some();
        let mut separator = if is_object { b'{' } else { b'[' };
        for value in values {
            let slot = slots.next().unwrap_or(usize::MAX);
            match columns.get(slot) {
                Some(name) => name.write_starting(separator, &mut self.out),
                None => self.out.put(&[separator]),
            }
            separator = b',';
            match value {
                Value::Integer(flag @ 0..=1)
                    if self.names_booleans && names.booleans.get(slot) == Some(&true) =>
                {
                    self.raw(if flag == 1 { "true" } else { "false" });
                }
                _ => self.value(value)?,
            }
        }
        if separator != b',' {
            self.out.put(&[separator]);
        }
        self.out.put(&[if is_object { b'}' } else { b']' }]);
        Ok(())
    }

    /// Any values under any names.
    pub(super) fn object(&mut self, names: &[String], values: &[Value<'_>]) -> Result<(), E> {
        self.raw("{");
        for (index, (name, &value)) in names.iter().zip(values).enumerate() {
            self.raw(if index > 0 { "," } else { "" });
            self.string(name)?;
            self.raw(":");
            self.value(value)?;
        }
        self.raw("}");
        self.finish(EventKind::Row(""))
    }

    #[inline(always)]
    fn value(&mut self, value: Value<'_>) -> Result<(), E> {
        match value {
            Value::Null => self.raw("null"),
            Value::Integer(integer) => self.wide_integer(integer),
            Value::Real(real) if real.is_finite() => text::real(real, &mut self.out),
            Value::Real(real) => self.infinity(real < 0.0),
            Value::Text(bytes) if self.plain_string(bytes) => {}
            Value::Text(bytes) => return self.other_text(bytes),
            Value::Blob(bytes) => return self.blob(bytes),
        }
        Ok(())
    }

    #[cold]
    fn infinity(&mut self, is_negative: bool) {
        self.raw(match (self.options.format, is_negative) {
            (JsonFormat::Debezium, true) => r#""-Infinity""#,
            (JsonFormat::Debezium, false) => r#""Infinity""#,
            (JsonFormat::Native, true) => r#"{"real":"-inf"}"#,
            (JsonFormat::Native, false) => r#"{"real":"inf"}"#,
        });
    }

    #[inline(never)]
    fn blob(&mut self, bytes: &[u8]) -> Result<(), E> {
        match self.options.format {
            JsonFormat::Debezium => self.base64("\"", bytes, "\""),
            JsonFormat::Native => self.base64(text::BLOB_START, bytes, text::BLOB_END),
        }
    }

    #[inline(never)]
    fn other_text(&mut self, bytes: &[u8]) -> Result<(), E> {
        if text::is_utf8(bytes) {
            self.escaped_string(bytes)
        } else if self.options.format == JsonFormat::Debezium && self.options.schemas {
            self.blob(bytes)
        } else {
            self.base64(r#"{"text_base64":""#, bytes, r#""}"#)
        }
    }

    #[inline(always)]
    pub(super) fn string(&mut self, text: &str) -> Result<(), E> {
        if self.plain_string(text.as_bytes()) {
            Ok(())
        } else {
            self.escaped_string(text.as_bytes())
        }
    }

    #[inline(always)]
    fn plain_string(&mut self, bytes: &[u8]) -> bool {
        bytes.len() + self.out.len() < PIECE_LEN && text::plain_string(bytes, &mut self.out)
    }

    /// `rest` is UTF-8.
    #[inline(never)]
    fn escaped_string(&mut self, mut rest: &[u8]) -> Result<(), E> {
        self.raw("\"");
        while !rest.is_empty() {
            let end = (PIECE_LEN..rest.len()).find(|&at| !(0x80..0xc0).contains(&rest[at]));
            let piece;
            (piece, rest) = rest.split_at(end.unwrap_or(rest.len()));
            text::escaped(piece, &mut self.out);
            self.hand_over_if_long()?;
        }
        self.raw("\"");
        Ok(())
    }

    #[inline(always)]
    fn base64(&mut self, before: &str, bytes: &[u8], after: &str) -> Result<(), E> {
        self.raw(before);
        for piece in bytes.chunks(PIECE_LEN) {
            text::base64(piece, &mut self.out);
            self.hand_over_if_long()?;
        }
        self.raw(after);
        Ok(())
    }

    fn hand_over_if_long(&mut self) -> Result<(), E> {
        if self.out.len() < PIECE_LEN { Ok(()) } else { self.hand_over(None) }
    }

    #[inline(always)]
    fn hand_over(&mut self, ends: Option<EventKind<'_>>) -> Result<(), E> {
        let result = (self.emit)(EventPiece { bytes: self.out.as_bytes(), ends });
        self.out.clear();
        result
    }
}
