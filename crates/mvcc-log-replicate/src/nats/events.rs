//! A transaction's events, each in one piece.

use mvcc_log_cdc::{EventKind, JsonEncoder, JsonFormat, JsonOptions, Transaction};

use crate::net::Fault;

pub(super) fn for_each(
    transaction: &Transaction<'_>,
    options: JsonOptions,
    mut visit: impl FnMut(EventKind<'_>, &[u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut long = Vec::new();
    JsonEncoder::new(options).encode(transaction, |piece| match piece.ends {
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
    let what = match kind {
        EventKind::Row(table) => {
            let pointer = if format == JsonFormat::Debezium { "/source/rowid" } else { "/rowid" };
            let parsed = serde_json::from_slice::<serde_json::Value>(event).unwrap_or_default();
            let rowid = parsed.pointer(pointer).map(ToString::to_string).unwrap_or_default();
            format!("table {table:?}, rowid {}", rowid.trim_matches('"'))
        }
        _ => format!("commit {}", transaction.commit_ts()),
    };
    Fault::failed(format_args!(
        "{what}: event too large: it has {} bytes, and a message has room for {room}; raise the server's max_payload and \
         the stream's max_msg_size, or leave the table out with --exclude and --resync",
        event.len()
    ))
}
