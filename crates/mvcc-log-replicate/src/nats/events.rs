//! A transaction's events, each in one piece.

use mvcc_log_cdc::{EventKind, JsonEncoder, JsonFormat, Rowid, Stamp, Transaction};

use crate::Remedy;
use crate::error::Fault;

/// `held` is set for a snapshot that replaces earlier rows, and has the tables that those are of.
pub(super) fn for_each(
    (transaction, held): (&Transaction<'_>, Option<&[String]>),
    encoder: &mut JsonEncoder,
    stamp: Option<&Stamp>,
    mut visit: impl FnMut(EventKind<'_>, &[u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    held.into_iter().for_each(|tables| encoder.forget(tables.iter().map(String::as_str)));
    let mut long = Vec::new();
    encoder.encode_stamped(transaction, stamp, |piece| match piece.ends {
        Some(kind) if long.is_empty() => visit(kind, piece.bytes),
        ends => {
            long.extend_from_slice(piece.bytes);
            ends.map_or(Ok(()), |kind| visit(kind, &std::mem::take(&mut long)))
        }
    })
}

#[cold]
pub(super) fn too_large(
    transaction: &Transaction<'_>,
    format: JsonFormat,
    kind: EventKind<'_>,
    event: &[u8],
    room: usize,
) -> Fault {
    let cause =
        format!("event too large: it has {} bytes, and a message has room for {room}", event.len());
    let fault = Fault::failed(cause).advise(Remedy::RaiseMessageLimit);
    let EventKind::Row(table) = kind else {
        return fault.during(format_args!("commit {}", transaction.commit_ts()));
    };
    // The encoder tells an event's table, but not its rowid.
    let pointer = if format == JsonFormat::Debezium { "/source/rowid" } else { "/rowid" };
    let parsed = serde_json::from_slice::<serde_json::Value>(event).unwrap_or_default();
    let rowid = parsed
        .get("payload")
        .unwrap_or(&parsed)
        .pointer(pointer)
        .and_then(|rowid| rowid.as_i64().or_else(|| rowid.as_str()?.parse().ok()));
    match rowid.map(Rowid) {
        Some(rowid) => {
            fault.during(format_args!("table {table:?}, rowid {rowid}")).at(table, Some(rowid))
        }
        None => fault.in_table(table),
    }
}
