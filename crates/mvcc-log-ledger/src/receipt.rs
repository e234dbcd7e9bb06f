//! Rebuilding a receipt from its record, and validating a stored one against it.

use crate::json::{self, Json, Object};
use crate::record::Record;

pub(crate) fn rebuild(record: &Record) -> String {
    format!(
        concat!(
            r#"{{"operation_id":{},"idempotency":{{"key":{},"command_digest":{}}},"#,
            r#"{},"commit_sequence":{},"committed_at":{}}}"#
        ),
        Json::string(&record.operation_id),
        Json::string(&record.key),
        Json::string(&record.digest),
        record.binding.json_members(),
        record.sequence,
        record.committed_at,
    )
}

/// Holds every field of `receipt` against `record`, and returns the one that a wide row does not
/// repeat: the commit sequence.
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
