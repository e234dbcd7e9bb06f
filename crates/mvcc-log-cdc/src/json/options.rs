//! What decides the bytes of events, besides the transaction.

use serde::{Deserialize, Serialize};

/// The shape of events.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum JsonFormat {
    /// Schema, row, header and commit events.
    #[default]
    Native,
    /// Debezium's envelope, for rows only.
    Debezium,
}

/// How events are written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct JsonOptions {
    /// The shape.
    pub format: JsonFormat,
    /// Writes rowids and integer values as strings, for readers whose numbers are doubles.
    pub int_strings: bool,
    /// Gives a commit event the [`time`](crate::Transaction::time) of its transaction, where the source has one.
    pub times: bool,
    /// Starts each transaction with an event that has its commit's fields. Debezium's format has none.
    pub begins: bool,
    /// Wraps each of Debezium's envelopes in Kafka Connect's `schema` and `payload`.
    pub schemas: bool,
    /// Gives Debezium's truncate event for a table that is dropped, renamed or [sent anew](crate::Transaction::resends),
    /// and for each after a gap. It goes with [`resends_altered_tables`](crate::StreamOptions::resends_altered_tables).
    pub truncates: bool,
    /// Writes each position as a [`TaggedPosition`](crate::TaggedPosition), if the stream hides anything.
    pub position_tags: bool,
}

/// The database's name and the time in a transaction's envelopes. They can differ between two readings, so a target
/// stores them to repeat its events.
#[doc(hidden)]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub(super) db: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ts_ms: Option<u64>,
}
