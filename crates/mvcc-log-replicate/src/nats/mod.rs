//! A NATS JetStream stream of the source's events.
//!
//! A stream has no transactions. Instead each message is published with the sequence number that it must get, and
//! marked with its place. A run that stopped anywhere goes on by skipping the events that are there, once their digest
//! shows that they are this transaction's. If they are not, a gap event and a snapshot follow.

mod address;
mod bookmark;
mod events;
mod link;
mod mark;
mod publisher;
mod subjects;
mod tail;
mod window;

use std::fmt;
use std::time::Duration;

use async_nats::jetstream::stream::Config;
use mvcc_log_cdc::{CdcError, JsonFormat, Position, Transaction};

pub use self::address::NatsAddress;
use self::bookmark::Bookmark;
use self::link::Link;
use self::mark::Options;
use self::publisher::{Outcome, Publisher};
use self::subjects::Subjects;
use self::tail::Tail;
use crate::error::Fault;
use crate::net::Server;
use crate::net::stream::require_same_events;
use crate::target::{claim_epoch, log_new_epoch};
use crate::{
    Context, ErrorKind, Event, Heartbeat, Origin, Remedy, ReplicateError, Target, TargetProfile,
    TargetState,
};

/// Time for a fenced replicator to notice, or for messages that are still on their way to land.
const SETTLING_TIME: Duration = Duration::from_millis(200);

pub(crate) struct NatsTarget {
    address: NatsAddress,
    peers: Vec<Server>,
    /// The connection until the first write. Then the publisher has it.
    idle: Option<Link>,
    publisher: Option<Publisher>,
    /// The tail and the highest epoch that `state` found.
    seen_tail: Tail,
    seen_epoch: u64,
    /// Our epoch, once it is stored.
    epoch: Option<u64>,
    /// A tail that the source's next transaction did not continue.
    dead_end: Option<Tail>,
    gap: Option<String>,
    events: Vec<Event>,
}

impl NatsTarget {
    pub(crate) fn new(address: &NatsAddress) -> Self {
        Self {
            address: address.clone(),
            peers: Vec::new(),
            idle: None,
            publisher: None,
            seen_tail: Tail::default(),
            seen_epoch: 0,
            epoch: None,
            dead_end: None,
            gap: None,
            events: Vec::new(),
        }
    }

    fn take_link(&mut self) -> Result<Link, Fault> {
        self.idle.take().map_or_else(|| Link::open(&self.address, &mut self.peers), Ok)
    }

    fn read_state(&mut self) -> Result<Option<TargetState>, Fault> {
        let link = self.take_link()?;
        // In this order, the bookmark is never ahead of the stream.
        let bookmark = Bookmark::read(&link, &self.address.stream)?;
        (self.seen_tail, self.seen_epoch) = match link.info(&self.address.stream)? {
            Some(info) => {
                Subjects::of(&info.config)?;
                Tail::read(&link, &info, &bookmark)?
            }
            None => Default::default(),
        };
        self.idle = Some(link);
        let tail = &self.seen_tail;
        Ok(tail.position.zip(tail.options.as_ref()).map(|(position, options)| {
            let mut state = TargetState::new(position, options.selection(), self.seen_epoch);
            (state.updated_at, state.last_error) = (bookmark.updated_at, bookmark.last_error);
            state.origin = bookmark.origin.as_deref().and_then(Origin::parse);
            state.heartbeat = bookmark.heartbeat.as_deref().and_then(Heartbeat::parse);
            state
        }))
    }

    /// Creates the streams, takes an epoch, and makes sure that the tail is still the one that `state` found.
    fn claim(&mut self, context: &Context) -> Result<Publisher, Fault> {
        let options = Options::new(self.address.events, &context.selection);
        if let Some(held) = &self.seen_tail.options {
            require_same_events(held.events(), options.events())?;
        }
        let link = self.take_link()?;
        let name = &self.address.stream;
        let info = link.ensure(Config {
            name: name.clone(),
            subjects: vec![Subjects::pattern(name)],
            num_replicas: self.address.replicas.map_or(0, usize::from),
            ..Config::default()
        })?;
        Bookmark::prepare(&link, &info.config)?;
        let mut bookmark = Bookmark::read(&link, name)?;
        bookmark.update(&link, name, |bookmark| {
            bookmark.epoch = claim_epoch(self.epoch, bookmark.epoch.max(self.seen_epoch))?;
            // Events show before the first commit, and a run may stop between the two.
            if info.state.last_sequence == 0 {
                bookmark.origin = Some(context.origin.encode());
            }
            // A position beside an empty stream is left from one that was deleted.
            bookmark
                .settled
                .take_if(|settled| info.state.last_sequence == 0 && settled.sequence > 0);
            Ok(())
        })?;
        if self.epoch.replace(bookmark.epoch).is_none() {
            log_new_epoch(bookmark.epoch);
        }
        let info = link.info(name)?.ok_or_else(Fault::moved)?;
        let (tail, _) = Tail::read(&link, &info, &bookmark)?;
        if tail != self.seen_tail {
            return Err(Fault::moved());
        }
        Publisher::new(link, &info, bookmark, tail, context.origin.database_name(), options)
    }

    /// Changes fields of the bookmark that only `status` reads, so a failure is ignored.
    fn annotate(&mut self, change: impl Fn(&mut Bookmark)) {
        let _ = self.take_link().and_then(|link| {
            let mut bookmark = Bookmark::read(&link, &self.address.stream)?;
            if bookmark.epoch > 0 {
                bookmark.update(&link, &self.address.stream, |bookmark| {
                    change(bookmark);
                    Ok(())
                })?;
            }
            self.idle = Some(link);
            Ok(())
        });
    }

    fn write<T>(
        &mut self,
        context: &Context,
        work: impl FnOnce(&mut Publisher) -> Result<T, Fault>,
    ) -> Result<T, ReplicateError> {
        let done = match &mut self.publisher {
            Some(publisher) => work(publisher),
            None => {
                self.claim(context).and_then(|publisher| work(self.publisher.insert(publisher)))
            }
        };
        if done.as_ref().is_err_and(|fault| fault.kind() == ErrorKind::Moved) {
            std::thread::sleep(SETTLING_TIME);
        }
        done.map_err(|fault| fault.about(&self.address))
    }
}

impl Target for NatsTarget {
    fn state(&mut self) -> Result<Option<TargetState>, ReplicateError> {
        self.rollback();
        self.read_state().map_err(|fault| fault.about(&self.address))
    }

    fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        context: &Context,
    ) -> Result<(), ReplicateError> {
        let gap = self.gap.take();
        let is_reported = gap.is_some();
        match self.write(context, |publisher| publisher.publish(transaction, gap))? {
            Outcome::PublishedAfterGap(reason) if !is_reported => {
                self.events.push(Event::Gap { reason })
            }
            Outcome::Published | Outcome::PublishedAfterGap(_) => {}
            Outcome::DoesNotFit => {
                self.dead_end = Some(self.seen_tail.clone());
                let cause = "it ends in part of a transaction that this source does not give";
                return Err(Fault::new(ErrorKind::Moved, cause)
                    .advise(Remedy::GiveDatabase)
                    .about(&self.address));
            }
        }
        Ok(())
    }

    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError> {
        self.write(context, |publisher| publisher.commit(*position, &context.origin))
    }

    /// What was published stays, and the next `state` finds it.
    fn rollback(&mut self) {
        (self.publisher, self.idle, self.gap) = (None, None, None);
    }

    fn record_error(&mut self, message: Option<&str>) {
        self.annotate(|bookmark| bookmark.last_error = message.map(Into::into));
    }

    fn record_heartbeat(&mut self, heartbeat: Option<Heartbeat>) {
        let epoch = self.epoch.unwrap_or(self.seen_epoch);
        self.annotate(|bookmark| {
            if bookmark.epoch <= epoch {
                (bookmark.heartbeat, bookmark.last_error) =
                    (heartbeat.as_ref().map(Heartbeat::encode), None);
            }
        });
    }

    fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn gap(&mut self, reason: &CdcError, _: &Context) -> Result<(), ReplicateError> {
        self.gap = Some(reason.cause());
        Ok(())
    }

    fn profile(&self) -> TargetProfile {
        let is_dead_end = self.dead_end.as_ref() == Some(&self.seen_tail);
        TargetProfile {
            holds_events: true,
            lacks_schema_changes: self.address.events.format == JsonFormat::Debezium,
            unfinished_snapshot: self.seen_tail.unfinished_snapshot,
            keeps_origin: true,
            needs_snapshot: self.seen_tail.needs_snapshot() || is_dead_end,
            ..TargetProfile::default()
        }
    }
}

impl fmt::Display for NatsTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
