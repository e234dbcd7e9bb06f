//! Chooses the format, and keeps its buffers from one transaction to the next.

use std::time::SystemTime;

use super::debezium::HeldTables;
use super::names::NameCache;
use super::options::{JsonFormat, JsonOptions, Stamp};
use super::sink::{Buffer, Sink};
use super::text::{self, Integer};
use super::writer::{EventPiece, EventWriter};
use crate::{CdcError, Position, RowChange, Transaction, Value};

/// Writes transactions as events. The same transaction always gives the same bytes, except that it gets its time
/// only once an archive has it.
#[derive(Debug)]
pub struct JsonEncoder {
    pub(super) options: JsonOptions,
    database: String,
    buffer: Buffer,
    pub(super) names: NameCache,
    /// Whether rows may take the fast path.
    uses_templates: bool,
    held: HeldTables,
}

impl Default for JsonEncoder {
    fn default() -> Self {
        Self::new(JsonOptions::default())
    }
}

impl JsonEncoder {
    /// An encoder with these options.
    pub fn new(options: JsonOptions) -> Self {
        Self {
            options,
            database: "main".into(),
            buffer: Buffer::default(),
            names: NameCache::default(),
            held: HeldTables::default(),
            uses_templates: !options.int_strings,
        }
    }

    /// Sets `source.db` in Debezium's envelope, in place of `main`.
    pub fn of_database(self, name: impl Into<String>) -> Self {
        Self { database: name.into(), ..self }
    }

    /// Gives each of the transaction's events to `emit`, in order.
    #[inline]
    pub fn encode<E: From<CdcError>>(
        &mut self,
        transaction: &Transaction<'_>,
        emit: impl FnMut(EventPiece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let stamp = match self.options.format {
            JsonFormat::Native => None,
            JsonFormat::Debezium => Some(self.stamp(transaction)?),
        };
        self.encode_stamped(transaction, stamp.as_ref(), emit)
    }

    #[doc(hidden)]
    pub fn stamp(&self, transaction: &Transaction<'_>) -> Result<Stamp, CdcError> {
        let age =
            transaction.time()?.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Ok(Stamp { db: self.database.clone(), ts_ms: age.map(|age| age.as_millis() as u64) })
    }

    /// Encodes with a stored stamp, to repeat earlier events byte for byte. `None` gives the older envelope, which lacks
    /// the database, the time and the transaction.
    #[doc(hidden)]
    #[inline]
    pub fn encode_stamped<E: From<CdcError>>(
        &mut self,
        transaction: &Transaction<'_>,
        stamp: Option<&Stamp>,
        emit: impl FnMut(EventPiece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut writer = self.writer(emit);
        let written = match self.options.format {
            JsonFormat::Native => writer.native(transaction, &mut self.names, self.uses_templates),
            JsonFormat::Debezium => {
                let stale = self.options.truncates.then(|| self.held.stale_at(transaction));
                writer.debezium(transaction, (stamp, &stale.unwrap_or_default()), &mut self.names)
            }
        };
        self.buffer = writer.out;
        written
    }

    /// The native events before a transaction's rows.
    #[inline(always)]
    pub(super) fn encode_opening<E: From<CdcError>>(
        &mut self,
        transaction: &Transaction<'_>,
        commit_ts: &Integer<u64>,
        emit: impl FnMut(EventPiece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut writer = self.writer(emit);
        let written = writer.opening(transaction, commit_ts);
        self.buffer = writer.out;
        written
    }

    /// Appends a row's native event to `out`, with a line ending.
    #[inline(always)]
    pub(super) fn put_row(
        &mut self,
        row: &RowChange<'_>,
        commit_ts: &Integer<u64>,
        out: &mut Buffer,
    ) {
        let template = self.names.of(row.table()).template.as_ref().filter(|_| self.uses_templates);
        if template.and_then(|it| it.write(row, commit_ts, out)).is_none() {
            let Ok(()) = self.encode_row(row, commit_ts, |piece| {
                out.put(piece.bytes);
                Ok::<_, std::convert::Infallible>(())
            });
        }
        out.put(b"\n");
    }

    /// A row's native event, of any length.
    pub(super) fn encode_row<E>(
        &mut self,
        row: &RowChange<'_>,
        commit_ts: &Integer<u64>,
        emit: impl FnMut(EventPiece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut writer = self.writer(emit);
        let written = writer.any_row(row, &mut self.names, commit_ts);
        self.buffer = writer.out;
        written
    }

    /// The native events after a transaction's rows.
    #[inline(always)]
    pub(super) fn encode_closing<E: From<CdcError>>(
        &mut self,
        transaction: &Transaction<'_>,
        commit_ts: &Integer<u64>,
        emit: impl FnMut(EventPiece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut writer = self.writer(emit);
        let written = writer.closing(transaction, commit_ts);
        self.buffer = writer.out;
        written
    }

    /// Gives `emit` one row's event, with the fields of its commit added.
    pub fn encode_version<E: From<CdcError>>(
        &mut self,
        transaction: &Transaction<'_>,
        row: &RowChange<'_>,
        emit: impl FnMut(EventPiece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut writer = self.writer(emit);
        let written = writer.version(transaction, row, &mut self.names);
        self.buffer = writer.out;
        written
    }

    /// Gives `emit` an object whose values are written as in events.
    pub fn encode_object<E>(
        &mut self,
        names: &[String],
        values: &[Value<'_>],
        emit: impl FnMut(EventPiece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut writer = self.writer(emit);
        let written = writer.object(names, values);
        self.buffer = writer.out;
        written
    }

    /// The writer takes the buffer. Put it back afterwards, so that its memory is used again.
    #[inline(always)]
    fn writer<F>(&mut self, emit: F) -> EventWriter<F> {
        self.buffer.clear();
        let out = std::mem::take(&mut self.buffer);
        EventWriter { out, options: self.options, names_booleans: false, emit }
    }

    /// The event for a [`Step::Gap`](crate::Step::Gap). Debezium's format has none.
    pub fn gap(&mut self, reason: &CdcError) -> Option<&[u8]> {
        self.held.is_after_gap = true;
        self.single_field(r#"{"op":"gap","reason":"#, &reason.cause())
    }

    /// Has the next transaction truncate all its tables, and these too.
    #[doc(hidden)]
    pub fn forget<'t>(&mut self, tables: impl IntoIterator<Item = &'t str>) {
        self.held.is_after_gap = true;
        tables.into_iter().for_each(|table| self.held.add(table));
    }

    /// The event for a [`Step::Checkpoint`](crate::Step::Checkpoint), with the stream's
    /// [tag](crate::ChangeStream::position_tag) after its position. In Debezium's format it has the position in
    /// `source` too, as rows do, but it is no envelope and is not for Debezium's own consumers.
    pub fn checkpoint(&mut self, position: &Position, tag: &str) -> Option<&[u8]> {
        let position = format!("{position}{tag}");
        let start = r#"{"op":"checkpoint","position":"#;
        if self.options.format == JsonFormat::Native {
            return self.single_field(start, &position);
        }
        let db = serde_json::Value::from(self.database.as_str());
        let source = format!(r#"{{"connector":"turso","db":{db},"position":"{position}"}}"#);
        let mut event = format!(r#"{start}"{position}","source":{source}}}"#);
        if self.options.schemas {
            event = format!(r#"{{"schema":null,"payload":{event}}}"#);
        }
        self.buffer.clear();
        self.buffer.put(event.as_bytes());
        Some(self.buffer.as_bytes())
    }

    fn single_field(&mut self, start: &str, value: &str) -> Option<&[u8]> {
        self.buffer.clear();
        self.buffer.put(start.as_bytes());
        text::string(value, &mut self.buffer);
        self.buffer.put(b"}");
        (self.options.format == JsonFormat::Native).then_some(self.buffer.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ChangeStream, Source, Start, Step, StreamOptions};

    #[test]
    fn the_short_row_path_writes_what_the_general_one_does() {
        for case in mvcc_log_testkit::corpus().into_iter().filter(|case| case.key().is_none()) {
            let [fast, general] = [true, false].map(|uses_templates| {
                let (mut encoder, mut out) =
                    (JsonEncoder { uses_templates, ..JsonEncoder::default() }, Vec::new());
                let before_images = case.is_portable();
                let options = StreamOptions {
                    before_images,
                    replays_log: true,
                    ..StreamOptions::new().starting(Start::Snapshot)
                };
                let mut stream =
                    ChangeStream::open(&Source::open(case.db()).unwrap(), options).unwrap();
                while let Some(step) = stream.next_step().unwrap() {
                    let Step::Transaction(transaction) = step else { continue };
                    let collect = |piece: EventPiece<'_>| {
                        out.extend_from_slice(piece.bytes);
                        Ok::<_, CdcError>(())
                    };
                    encoder.encode(&transaction, collect).unwrap();
                }
                out
            });
            assert!(!fast.is_empty() && fast == general, "{case}");
        }
    }
}
