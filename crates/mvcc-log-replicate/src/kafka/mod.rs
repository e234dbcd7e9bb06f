//! Kafka topics of the source's rows, in Debezium's envelope.
//!
//! Records and a bookmark with the position commit in one Kafka transaction. Only a snapshot takes several, and the
//! bookmark then says how far it has come. The transactional id fences an older replicator at the broker, and the
//! epoch in the bookmark keeps that one from taking the id back.

mod address;
mod bookmark;
mod client;
mod held;
mod properties;
mod reader;
mod topics;
mod writer;

use std::fmt;
use std::time::Duration;

use mvcc_log_cdc::{CdcError, Position, Transaction};

pub use self::address::KafkaAddress;
use self::bookmark::Bookmark;
use self::reader::Reader;
use self::writer::Writer;
use crate::error::Fault;
use crate::net::stream::require_same_events;
use crate::target::{claim_epoch, log_new_epoch};
use crate::{Context, ErrorKind, Event, ReplicateError, Target, TargetProfile, TargetState};

/// Time for a newer replicator to store its epoch.
const TAKEOVER_TIME: Duration = Duration::from_millis(500);

pub(crate) struct KafkaTarget {
    address: KafkaAddress,
    reader: Option<Reader>,
    /// Set by the first write, and dropped by a rollback.
    writer: Option<Writer>,
    /// What `state` found.
    seen: Bookmark,
    /// Our epoch, once it is stored.
    epoch: Option<u64>,
    gap: Option<String>,
    events: Vec<Event>,
}

impl KafkaTarget {
    pub(crate) fn new(address: &KafkaAddress) -> Self {
        let (reader, writer, seen, epoch, gap, events) = Default::default();
        Self { address: address.clone(), reader, writer, seen, epoch, gap, events }
    }

    fn take_reader(&mut self) -> Result<Reader, Fault> {
        self.reader.take().map_or_else(|| Reader::connect(&self.address), Ok)
    }

    fn read_state(&mut self) -> Result<Option<TargetState>, Fault> {
        let reader = self.take_reader()?;
        let stored = reader.read_own()?;
        self.reader = Some(reader);
        self.seen = stored.bookmark.unwrap_or_default();
        self.seen.state(stored.last_error)
    }

    /// Takes the transactional id and an epoch, and makes sure that the bookmark is still the one that `state` found.
    fn claim(&mut self, context: &Context) -> Result<Writer, Fault> {
        if self.seen.transactions > 0 {
            require_same_events(self.seen.events(), self.address.events())?;
        }
        let own = self.epoch;
        // Taking the transactional id would cut off a newer replicator, so look for one first.
        claim_epoch(own, self.seen.epoch)?;
        // Whoever takes the id before our first epoch is stored is the newer one.
        let while_claiming = |fault: Fault| match fault.kind() {
            ErrorKind::Moved if own.is_none() => Fault::fenced(),
            _ => fault,
        };
        let reader = self.take_reader()?;
        let mut writer = Writer::connect(&self.address, context).map_err(while_claiming)?;
        let stored = reader.read_settled()?.bookmark.unwrap_or_default();
        self.reader = Some(reader);

        let epoch = claim_epoch(own, stored.epoch)?;
        let has_moved = !stored.has_same_progress_as(&self.seen);
        writer.bookmark = Bookmark { epoch, ..stored };
        if own.is_none() {
            log_new_epoch(epoch);
            writer.commit_bookmark().map_err(while_claiming)?;
            self.epoch = Some(epoch);
        }
        if has_moved { Err(Fault::moved()) } else { Ok(writer) }
    }

    fn write<T>(
        &mut self,
        context: &Context,
        work: impl FnOnce(&mut Writer, &Reader) -> Result<T, Fault>,
    ) -> Result<T, ReplicateError> {
        let writer = self.writer.take().map_or_else(|| self.claim(context), Ok);
        let done = writer.and_then(|writer| {
            let reader = self.take_reader()?;
            work(self.writer.insert(writer), self.reader.insert(reader))
        });
        if let Err(fault) = &done {
            // The reader's clients would keep reporting this error after it is over, so it is made anew.
            self.reader = None;
            if fault.kind() == ErrorKind::Moved {
                std::thread::sleep(TAKEOVER_TIME);
            }
        }
        done.map_err(|fault| fault.about(&self.address))
    }
}

impl Target for KafkaTarget {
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
        let announced = self
            .write(context, |writer, reader| writer.publish(transaction, gap, context, reader))?;
        self.events.extend(announced.filter(|_| !is_reported).map(|reason| Event::Gap { reason }));
        Ok(())
    }

    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError> {
        self.write(context, |writer, _| writer.commit(position, context))
    }

    fn is_batch_full(&self) -> bool {
        self.writer.as_ref().is_some_and(Writer::is_full)
    }

    fn rollback(&mut self) {
        (self.writer, self.gap) = (None, None);
    }

    fn disconnect(&mut self) {
        self.rollback();
        self.reader = None;
    }

    fn record_error(&mut self, message: Option<&str>) {
        if self.epoch.unwrap_or(self.seen.epoch) > 0 {
            // A failure to record it is ignored, since the caller has the error too.
            let _ = bookmark::record_error(&self.address, message);
        }
    }

    fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn gap(&mut self, reason: &CdcError, _: &Context) -> Result<(), ReplicateError> {
        self.gap = Some(reason.cause());
        Ok(())
    }

    fn profile(&self) -> TargetProfile {
        TargetProfile {
            holds_events: true,
            wants_old_rows: self.address.before_images,
            keeps_origin: true,
            lacks_schema_changes: true,
            needs_snapshot: self.seen.unfinished.is_some(),
            unfinished_snapshot: self.seen.unfinished_at.as_ref().and_then(|at| at.parse().ok()),
            ..TargetProfile::default()
        }
    }
}

impl fmt::Display for KafkaTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
