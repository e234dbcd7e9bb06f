//! Each message has a header with its place in the source's history, so the last one tells where to go on.
//!
//! The header is a [`Mark`] as JSON, in format 1. Its digests are XXH3, each seeded with the one before.

use async_nats::jetstream::message::StreamMessage;
use mvcc_log_cdc::{HiddenColumns, JsonFormat, JsonOptions, Position, Stamp};
use serde::{Deserialize, Serialize};

use crate::Selection;
use crate::error::Fault;
use crate::net::stream::decode;

pub(super) const HEADER: &str = "Mvcc-Log";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Part {
    /// More of its transaction follows.
    More,
    /// It completes its transaction.
    Last,
    /// A snapshot follows, which replaces all before it.
    Gap,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub(super) format: u32,
    /// The epoch of the replicator that wrote it.
    pub(super) epoch: u64,
    pub(super) part: Part,
    /// Its number within its transaction, from 1.
    pub(super) index: u64,
    /// Whether its transaction is a snapshot.
    pub(super) snapshot: bool,
    /// The positions before and after its transaction.
    pub(super) from: Option<StoredPosition>,
    pub(super) to: StoredPosition,
    /// The running digest of the stream's payloads before its transaction, and up to this message.
    pub(super) base: u64,
    pub(super) digest: u64,
    pub(super) options: Options,
    /// What its transaction's envelopes were written with. Native events and the oldest envelopes have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) stamp: Option<Stamp>,
}

impl Mark {
    /// `None` for someone else's message.
    pub(super) fn of(message: &StreamMessage) -> Result<Option<Self>, Fault> {
        message.headers.get(HEADER).map_or(Ok(None), |header| decode(header.as_str().as_bytes()))
    }
}

pub(super) fn chained(digest: u64, payload: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(payload, digest)
}

/// The options that decide which events a transaction gives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Options {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) debezium: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) int_strings: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    schemas: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    table: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    exclude: Vec<String>,
    /// The included and the excluded patterns of each outer filter.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    within: Vec<Vec<String>>,
    #[serde(skip_serializing_if = "HiddenColumns::is_empty")]
    pub(super) columns: HiddenColumns,
}

impl Options {
    pub(super) fn new(events: JsonOptions, selection: &Selection) -> Self {
        Self {
            debezium: events.format == JsonFormat::Debezium,
            int_strings: events.int_strings,
            schemas: events.schemas,
            table: selection.include.clone(),
            exclude: selection.exclude.clone(),
            within: selection.outer.iter().flat_map(|outer| outer.lists()).cloned().collect(),
            columns: selection.columns.clone(),
        }
    }

    pub(super) fn selection(&self) -> Selection {
        let lists = [&self.table, &self.exclude].into_iter().chain(&self.within).cloned();
        Selection { columns: self.columns.clone(), ..Selection::from_lists(lists) }
    }

    pub(super) fn events(&self) -> JsonOptions {
        let mut events = JsonOptions::default();
        (events.int_strings, events.schemas) = (self.int_strings, self.schemas);
        if self.debezium {
            events.format = JsonFormat::Debezium;
        }
        events
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct StoredPosition(pub(super) Position);

impl TryFrom<String> for StoredPosition {
    type Error = mvcc_log_cdc::ParsePositionError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<StoredPosition> for String {
    fn from(position: StoredPosition) -> Self {
        position.0.to_string()
    }
}
