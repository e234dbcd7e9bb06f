//! A transaction's events, each in one piece.

use mvcc_log_cdc::{EventKind, JsonEncoder, JsonFormat, Rowid, Stamp, Transaction};

use crate::Remedy;
use crate::error::Fault;

pub(super) struct Events<'a, 't> {
    pub(super) transaction: &'a Transaction<'t>,
    pub(super) encoder: JsonEncoder,
    /// For a snapshot that replaces earlier rows, the tables that those rows are of.
    pub(super) replaced_tables: Option<Vec<String>>,
}

impl Events<'_, '_> {
    pub(super) fn for_each(
        &mut self,
        stamp: Option<&Stamp>,
        mut visit: impl FnMut(EventKind<'_>, &[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        if let Some(tables) = &self.replaced_tables {
            self.encoder.forget(tables.iter().map(String::as_str));
        }
        // The encoder gives a long event in pieces.
        let mut long = Vec::new();
        self.encoder.encode_stamped(self.transaction, stamp, |piece| match piece.ends {
            Some(kind) if long.is_empty() => visit(kind, piece.bytes),
            ends => {
                long.extend_from_slice(piece.bytes);
                ends.map_or(Ok(()), |kind| visit(kind, &std::mem::take(&mut long)))
            }
        })
    }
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
