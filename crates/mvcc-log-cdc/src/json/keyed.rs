//! Debezium's envelopes as whole records, each with a key.

use std::cell::RefCell;
use std::sync::Arc;

use super::debezium::{Counts, Envelope, for_each_envelope};
use super::encoder::JsonEncoder;
use super::names::NameCache;
use super::options::{JsonFormat, JsonOptions, Stamp};
use super::retraction::HeldRow;
use super::sink::Buffer;
use super::text::Integer;
use super::writer::{EventKind, EventPiece, EventWriter};
use crate::{CdcError, ErrorKind, Rowid, Table, Transaction};

/// An envelope with the key of its row.
#[doc(hidden)]
#[derive(Debug)]
pub struct KeyedEvent<'a> {
    pub table: &'a Table,
    pub rowid: Rowid,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub is_delete: bool,
    /// Whether it deletes a row that no frame does.
    pub is_retraction: bool,
}

/// Takes a row that consumers hold and have to forget, with its key.
#[doc(hidden)]
pub type Retract<'a, E> = &'a mut dyn FnMut(&[u8], HeldRow<'_>) -> Result<(), E>;

impl JsonEncoder {
    /// The transaction's schema events, in the native format, since Debezium's has none.
    #[doc(hidden)]
    pub fn schema_events(&self, transaction: &Transaction<'_>) -> Result<Vec<Vec<u8>>, CdcError> {
        let (mut events, mut event) = (Vec::new(), Vec::new());
        let emit = |piece: EventPiece<'_>| {
            event.extend_from_slice(piece.bytes);
            events.extend(piece.ends.map(|_| std::mem::take(&mut event)));
            Ok::<_, CdcError>(())
        };
        let (out, options) = (Buffer::default(), self.options);
        EventWriter { out, options, names_booleans: false, emit }
            .schema_events(transaction, &Integer::new(transaction.commit_ts().0))?;
        Ok(events)
    }

    /// Gives each of the transaction's envelopes to `visit`, whatever the encoder's format. Deletes of the rows that
    /// `stale` gives come first.
    #[doc(hidden)]
    pub fn encode_keyed<E: From<CdcError>>(
        &mut self,
        transaction: &Transaction<'_>,
        stale: impl FnOnce(Retract<'_, E>) -> Result<(), E>,
        mut visit: impl FnMut(KeyedEvent<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let stamp = self.stamp(transaction)?;
        let options = JsonOptions { format: JsonFormat::Debezium, ..self.options };
        let (key, value) = (RefCell::default(), RefCell::default());
        let (mut key_writer, mut value_writer) = (joining(&key, options), joining(&value, options));
        // An event says whether it is the last, so it is left open until the next one comes.
        let mut open: Option<(Arc<Table>, Rowid, [bool; 2])> = None;
        let mut close =
            |open: Option<(Arc<Table>, _, [bool; 2])>, writer: &mut EventWriter<_>, is_last| {
                let Some((table, rowid, [is_delete, is_retraction])) = open else { return Ok(()) };
                writer.close_envelope(&table, Some(is_last))?;
                visit(KeyedEvent {
                    table: &table,
                    rowid,
                    key: &key.borrow(),
                    value: &value.borrow(),
                    is_delete,
                    is_retraction,
                })
            };
        let mut counts = Counts::default();
        stale(&mut |held_key, row| {
            let earlier = open.as_ref().map(|(table, ..)| table.clone());
            close(open.take(), &mut value_writer, false)?;
            held_key.clone_into(&mut key.borrow_mut());
            value.borrow_mut().clear();
            let (table, rowid) = value_writer.open_retraction(
                (transaction, &stamp),
                (row, earlier),
                &mut counts,
                &mut self.names,
            );
            open = Some((table, rowid, [true; 2]));
            Ok(())
        })?;
        for_each_envelope(transaction, &counts, |envelope| {
            close(open.take(), &mut value_writer, false)?;
            let (table, rowid) = (envelope.row.table(), envelope.row.rowid());
            if envelope.lacks_key() {
                let cause = format!(
                    "the log does not tell the key of rowid {rowid} of table {:?}",
                    table.name()
                );
                let (path, remedy) = (&transaction.cursor.decoder.path, "read it with old rows");
                let error = CdcError::new(ErrorKind::NeedsDatabase, path, cause, remedy);
                return Err(error.in_table(table.name()).in_row(rowid).into());
            }
            key.borrow_mut().clear();
            value.borrow_mut().clear();
            write_key(&mut key_writer, envelope, &stamp, &mut self.names)?;
            value_writer.open_envelope(transaction, envelope, Some(&stamp), &mut self.names)?;
            open = Some((table.clone(), rowid, [envelope.op == "d", false]));
            Ok::<_, E>(())
        })?;
        close(open, &mut value_writer, true)
    }
}

/// A writer that joins an event's pieces in `whole`.
fn joining(
    whole: &RefCell<Vec<u8>>,
    options: JsonOptions,
) -> EventWriter<impl FnMut(EventPiece<'_>) -> Result<(), CdcError>> {
    let emit = |piece: EventPiece<'_>| {
        whole.borrow_mut().extend_from_slice(piece.bytes);
        Ok(())
    };
    EventWriter { out: Buffer::default(), options, names_booleans: true, emit }
}

fn write_key(
    writer: &mut EventWriter<impl FnMut(EventPiece<'_>) -> Result<(), CdcError>>,
    envelope: &Envelope<'_, '_>,
    stamp: &Stamp,
    cache: &mut NameCache,
) -> Result<(), CdcError> {
    let (table, key) = (envelope.row.table(), envelope.key());
    if writer.options.schemas {
        writer.key_schema(stamp, table, key.clone());
    }
    match key {
        Some(key) => writer.values(cache.of(table), table.key().iter().copied(), key)?,
        None => {
            writer.raw(r#"{"rowid":"#);
            writer.wide_integer(envelope.row.rowid().0);
            writer.raw("}");
        }
    }
    writer.raw(if writer.options.schemas { "}" } else { "" });
    writer.finish(EventKind::Row(table.name()))
}
