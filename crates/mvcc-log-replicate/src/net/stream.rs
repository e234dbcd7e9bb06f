//! What NATS and Kafka share, as the targets that hold events.

use mvcc_log_cdc::{JsonFormat, JsonOptions};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Remedy;
use crate::error::Fault;

/// The format of the JSON in which a stream stores its place.
pub(crate) const FORMAT: u32 = 1;

pub(crate) fn encode(stored: &impl Serialize) -> Result<String, Fault> {
    serde_json::to_string(stored).map_err(Fault::failed)
}

/// `None` if it is nothing of ours; an error if it is of a later format.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<T>, Fault> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }
    match serde_json::from_slice(bytes) {
        Ok(Versioned { format }) if format > FORMAT.into() => Err(Fault::newer_format()),
        _ => Ok(serde_json::from_slice(bytes).ok()),
    }
}

/// The event that tells consumers that a snapshot follows.
pub(crate) fn gap_event(reason: &str) -> String {
    format!(r#"{{"op":"gap","reason":{}}}"#, serde_json::Value::from(reason))
}

/// Refuses other options than `held`, which the stream began with.
pub(crate) fn require_same_events(held: JsonOptions, wanted: JsonOptions) -> Result<(), Fault> {
    if held == wanted {
        return Ok(());
    }
    let format = match (held.format, held.schemas) {
        (JsonFormat::Debezium, true) => "Debezium's format with schemas",
        (JsonFormat::Debezium, false) => "Debezium's format",
        _ => "the native format",
    };
    let integers = if held.int_strings { "strings" } else { "numbers" };
    let cause = format!("its events were written in {format}, with integers as {integers}");
    Err(Fault::refused(cause).advise(Remedy::SameEvents(held)))
}
