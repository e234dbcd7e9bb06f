//! The bookmark is the only message of a second stream. It holds what no event can carry: the epoch, the origin, the
//! last error, and a position that moved without an event. It also outlives events that the stream's limits remove.
//! Losing it costs at most a snapshot.

use async_nats::HeaderMap;
use async_nats::jetstream::stream::Config;
use serde::{Deserialize, Serialize};

use super::link::Link;
use super::mark::{Options, StoredPosition};
use crate::ErrorKind;
use crate::error::Fault;
use crate::net::stream::{FORMAT, decode, encode};

const MAX_BYTES: i64 = 1 << 20;
/// How often a read or write is tried while another process writes the bookmark.
const TRIES: usize = 10;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bookmark {
    format: u32,
    pub(super) epoch: u64,
    pub(super) settled: Option<Settled>,
    /// Whether nothing of ours has been published since `settled`. It is kept up only where the server adds delete
    /// markers, which expire and would then look like lost events.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_quiet: bool,
    pub(super) updated_at: Option<u64>,
    pub(super) last_error: Option<String>,
    /// An encoded [`Origin`](crate::Origin).
    pub(super) origin: Option<String>,
    /// An encoded [`Heartbeat`](crate::Heartbeat).
    pub(super) heartbeat: Option<String>,
    /// Its sequence number in its own stream.
    #[serde(skip)]
    revision: u64,
}

/// Every message up to `sequence` was acknowledged, and they are all the events up to `position`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Settled {
    pub(super) sequence: u64,
    pub(super) digest: u64,
    pub(super) position: StoredPosition,
    pub(super) options: Options,
}

impl Bookmark {
    /// Creates the bookmark's stream, as durable as the events' own.
    pub(super) fn prepare(link: &Link, events: &Config) -> Result<(), Fault> {
        let config = Config {
            name: stream_name(&events.name),
            description: Some(format!("Where mvcc-log is in stream {}", events.name)),
            subjects: vec![subject(&events.name)],
            max_messages: 1,
            max_bytes: MAX_BYTES,
            storage: events.storage,
            num_replicas: events.num_replicas,
            ..Config::default()
        };
        link.ensure(config).map(drop)
    }

    pub(super) fn read(link: &Link, stream: &str) -> Result<Self, Fault> {
        let name = stream_name(stream);
        let foreign = || {
            Fault::refused(format_args!("stream {name} holds other data than its bookmark"))
                .advise("choose another stream")
        };
        for _ in 0..TRIES {
            let Some(info) = link.info(&name)? else { return Ok(Self::default()) };
            let revision = info.state.last_sequence;
            if info.config.subjects != [subject(stream)] {
                return Err(foreign());
            }
            if info.state.messages == 0 {
                return Ok(Self { revision, ..Self::default() });
            }
            if let Some(message) = link.message(&name, revision)? {
                return Ok(Self { revision, ..decode(&message.payload)?.ok_or_else(foreign)? });
            }
        }
        Err(Fault::moved())
    }

    /// Stores a change. If another process has written the bookmark meanwhile, it is read and changed again.
    pub(super) fn update(
        &mut self,
        link: &Link,
        stream: &str,
        change: impl Fn(&mut Self) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        for _ in 0..TRIES {
            let mut next = Self { format: FORMAT, revision: self.revision + 1, ..self.clone() };
            change(&mut next)?;
            let ack = link.publish(
                subject(stream).into(),
                HeaderMap::new(),
                encode(&next)?.into(),
                next.revision,
            )?;
            match link.confirm(ack, next.revision) {
                Ok(()) => {
                    *self = next;
                    return Ok(());
                }
                Err(fault) if fault.kind() == ErrorKind::Moved => *self = Self::read(link, stream)?,
                Err(fault) => return Err(fault),
            }
        }
        Err(Fault::moved())
    }

    pub(super) fn check_held_by(&self, epoch: u64) -> Result<(), Fault> {
        if self.epoch > epoch { Err(Fault::fenced()) } else { Ok(()) }
    }
}

fn stream_name(stream: &str) -> String {
    format!("{stream}_mvcc_log")
}

fn subject(stream: &str) -> String {
    format!("{}.bookmark", stream_name(stream))
}
