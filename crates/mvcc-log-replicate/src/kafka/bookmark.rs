//! The records of the state topic: one with the position, and one with the last error.

use mvcc_log_cdc::JsonOptions;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde::{Deserialize, Serialize};

use super::address::{self, KafkaAddress};
use super::client::{self, ErrorListener};
use super::{properties, topics};
use crate::error::Fault;
use crate::{ErrorKind, Origin, Selection, TargetState};

pub(super) const STATE_KEY: &str = "state";
pub(super) const ERROR_KEY: &str = "error";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bookmark {
    pub(super) format: u32,
    pub(super) epoch: u64,
    /// The position after the last whole transaction.
    pub(super) position: Option<String>,
    /// The encoded [`Selection`] and [`Origin`] that go with the position.
    pub(super) selection: Option<String>,
    pub(super) origin: Option<String>,
    pub(super) updated_at: Option<u64>,
    pub(super) schemas: bool,
    pub(super) int_strings: bool,
    /// The number of the latest source transaction that was begun.
    pub(super) transactions: u64,
    /// Set while only a part of a snapshot is committed.
    pub(super) unfinished: Option<UnfinishedSnapshot>,
    /// The position of the unfinished snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) unfinished_at: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct UnfinishedSnapshot {
    /// A digest of the whole snapshot, by which a later run recognizes it.
    pub(super) digest: u64,
    /// How many of its rows are committed.
    pub(super) rows: u64,
}

impl Bookmark {
    pub(super) fn events(&self) -> JsonOptions {
        address::events(self.schemas, self.int_strings)
    }

    pub(super) fn has_same_progress_as(&self, other: &Self) -> bool {
        (&self.position, self.transactions, self.unfinished)
            == (&other.position, other.transactions, other.unfinished)
    }

    pub(super) fn state(&self, last_error: Option<String>) -> Result<Option<TargetState>, Fault> {
        let Some(position) = &self.position else { return Ok(None) };
        let selection = self.selection.as_deref().and_then(Selection::parse);
        let (position, selection) = position.parse().ok().zip(selection).ok_or_else(|| {
            Fault::new(ErrorKind::Corrupt, "its stored position or filter is damaged")
                .advise("choose another prefix")
        })?;
        let mut state = TargetState::new(position, selection, self.epoch);
        (state.updated_at, state.last_error) = (self.updated_at, last_error);
        state.origin = self.origin.as_deref().and_then(Origin::parse);
        Ok(Some(state))
    }
}

/// Writes the error outside any transaction, so that nobody is fenced. The next bookmark clears it.
pub(super) fn record_error(address: &KafkaAddress, message: Option<&str>) -> Result<(), Fault> {
    let producer: BaseProducer<ErrorListener> = client::create(&properties::of(address, &[])?)?;
    let topic = topics::state(&address.prefix);
    topics::await_leaders(producer.client(), &topic)?;
    let record =
        BaseRecord { payload: message, ..BaseRecord::to(&topic).partition(0).key(ERROR_KEY) };
    producer.send(record).map_err(|(error, _)| client::fault(producer.client(), error))?;
    client::deliver(&producer, 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::stream::decode;

    #[test]
    fn format_1_is_read_and_a_later_one_refused() {
        let stored =
            std::fs::read(mvcc_log_testkit::fixtures().join("targets/kafka-1.json")).unwrap();
        let bookmark = decode::<Bookmark>(&stored).unwrap().unwrap();
        let state = bookmark.state(None).unwrap().unwrap();
        assert_eq!(state.position.to_string(), "1-a00fd5527635d510-833-fc903869-0-11-x");
        assert_eq!((state.epoch, state.selection.exclude), (2, vec!["audit".to_owned()]));
        assert_eq!(state.origin.unwrap().name.as_deref(), Some("shop"));
        assert_eq!(
            bookmark.unfinished,
            Some(UnfinishedSnapshot { digest: u64::MAX - 1, rows: 50_000 })
        );
        assert!(decode::<Bookmark>(br#"{"format":2}"#).is_err());
        assert_eq!(decode::<Bookmark>(b"[1]").unwrap(), None);
    }
}
