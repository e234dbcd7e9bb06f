//! The messages in flight. Each is stored only under its own number, so none is stored after one that was not.
//!
//! The `Nats-Expected-*` headers that demand this stay on the messages. Older servers check them again in a stream
//! that sources or mirrors ours, which then stays empty.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use async_nats::header::{NATS_EXPECTED_LAST_MESSAGE_ID, NATS_MESSAGE_ID};
use async_nats::jetstream::context::PublishAckFuture;
use async_nats::{HeaderMap, Subject};
use bytes::Bytes;

use super::link::Link;
use super::mark::{HEADER, Mark};
use crate::error::Fault;
use crate::net::stream::encode;

pub(super) const MAX_MESSAGES: usize = 512;
const MAX_BYTES: usize = 8 << 20;
/// At least what the headers take besides the mark itself.
pub(super) const HEADER_OVERHEAD: usize = 192;

struct Flight {
    ack: PublishAckFuture,
    sequence: u64,
    bytes: usize,
}

pub(super) struct Window {
    flights: VecDeque<Flight>,
    bytes: usize,
    /// The prefix of our message ids. Each message names the id before it, so it is stored only after one of ours.
    /// `None` in a replicated stream: a server that has caught up from a snapshot may not know the last id, and would
    /// then disagree with its leader.
    id_prefix: Option<u64>,
}

impl Window {
    pub(super) fn new(is_replicated: bool) -> Self {
        Self {
            flights: VecDeque::new(),
            bytes: 0,
            id_prefix: (!is_replicated).then(|| RandomState::new().hash_one(())),
        }
    }

    pub(super) fn send(
        &mut self,
        link: &Link,
        sequence: u64,
        subject: Subject,
        mark: &Mark,
        payload: &[u8],
    ) -> Result<(), Fault> {
        if self.flights.len() >= MAX_MESSAGES || self.bytes >= MAX_BYTES {
            self.confirm(link, self.flights.len().div_ceil(2))?;
        }
        let mut headers = HeaderMap::new();
        headers.insert(HEADER, encode(mark)?);
        if let Some(prefix) = self.id_prefix {
            headers.insert(NATS_MESSAGE_ID, format!("{prefix:x}-{sequence:x}"));
            if let Some(previous) = self.flights.back() {
                headers.insert(
                    NATS_EXPECTED_LAST_MESSAGE_ID,
                    format!("{prefix:x}-{:x}", previous.sequence),
                );
            }
        }
        let ack = link.publish(subject, headers, Bytes::copy_from_slice(payload), sequence)?;
        self.flights.push_back(Flight { ack, sequence, bytes: payload.len() });
        self.bytes += payload.len();
        Ok(())
    }

    /// Waits until every message is stored.
    pub(super) fn drain(&mut self, link: &Link) -> Result<(), Fault> {
        self.confirm(link, self.flights.len())
    }

    fn confirm(&mut self, link: &Link, count: usize) -> Result<(), Fault> {
        for flight in self.flights.drain(..count) {
            self.bytes -= flight.bytes;
            link.confirm(flight.ack, flight.sequence)?;
        }
        Ok(())
    }
}
