//! Validating a stored receipt against its record.

use crate::json::{self, Object};
use crate::record::Record;

/// Compares every field of `receipt` with `record`. Returns the commit sequence, the one field for
/// which a wide row has no column.
pub(crate) fn validate(receipt: &str, record: &Record) -> Result<i64, String> {
    const FIELDS: [&str; 7] = [
        "operation_id",
        "idempotency",
        "shard_id",
        "incarnation",
        "authority_epoch",
        "commit_sequence",
        "committed_at",
    ];
    let [operation_id, idempotency, shard, incarnation, epoch, sequence, committed_at] =
        Object::exactly(receipt, FIELDS).map_err(|fault| format!("the receipt {fault}"))?;
    let [key, digest] = Object::exactly(idempotency, ["key", "command_digest"])
        .map_err(|fault| format!("the receipt's idempotency {fault}"))?;

    let is_string = |text, expected: &str| json::as_string(text).as_deref() == Some(expected);
    let is_integer = |text: &str, expected: i64| text.parse() == Ok(expected);
    for (field, agrees) in [
        ("operation_id", is_string(operation_id, &record.operation_id)),
        ("idempotency.key", is_string(key, &record.key)),
        ("idempotency.command_digest", is_string(digest, &record.digest)),
        ("shard_id", json::same(shard, record.binding.shard.as_str())),
        ("incarnation", is_integer(incarnation, record.binding.incarnation.0)),
        ("authority_epoch", is_integer(epoch, record.binding.epoch.0)),
        ("committed_at", is_integer(committed_at, record.committed_at)),
    ] {
        if !agrees {
            return Err(format!("the receipt's {field} differs from the row's in value or type"));
        }
    }
    sequence.parse().ok().filter(|&sequence| sequence > 0).ok_or_else(|| {
        format!("the receipt's commit_sequence, {sequence:.32}, is not a positive 64-bit integer")
    })
}
