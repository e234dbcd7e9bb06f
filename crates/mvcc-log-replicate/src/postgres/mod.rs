//! A schema in a PostgreSQL database as a replica.

mod additions;
mod address;
mod alter;
mod certificates;
mod compare;
mod connect;
mod copy;
mod fault;
mod formats;
mod indexes;
mod layout;
mod link;
mod merge;
mod own_tables;
mod parameters;
mod reconcile;
mod rows;
mod schema;
mod session;
mod shape;
mod tables;
mod tls;
mod types;

use std::fmt;

use mvcc_log_cdc::{Position, Transaction};

pub use self::address::{OnBadValue, PostgresAddress};
use self::link::Link;
use self::session::Batch;
pub use self::types::{ColumnTypes, ColumnTypesError};
use crate::compare::{Comparable, Expected};
use crate::error::Fault;
use crate::target::{claim_epoch, has_moved, log_new_epoch};
use crate::{
    Context, Difference, Event, Heartbeat, ReplicateError, Target, TargetProfile, TargetState,
};

pub(crate) struct PostgresTarget {
    address: PostgresAddress,
    /// The connection between write transactions. During one, the batch has it.
    idle: Option<Link>,
    batch: Option<Batch>,
    /// The committed position, as we know it.
    position: Option<Position>,
    /// Our epoch, once it is committed.
    epoch: Option<u64>,
    /// Whether the address asks for other types or indexes than the replica has, which takes a snapshot.
    needs_conversion: bool,
    events: Vec<Event>,
}

impl PostgresTarget {
    pub(crate) fn new(address: &PostgresAddress) -> Self {
        Self {
            address: address.clone(),
            idle: None,
            batch: None,
            position: None,
            epoch: None,
            needs_conversion: false,
            events: Vec::new(),
        }
    }

    fn take_link(&mut self) -> Result<Link, Fault> {
        self.idle.take().map_or_else(|| Link::open(&self.address), Ok)
    }

    /// Runs `work` on the connection, which is closed if that fails.
    fn with_link<T>(
        &mut self,
        work: impl FnOnce(&mut Link) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut link = self.take_link()?;
        let result = work(&mut link)?;
        self.idle = Some(link);
        Ok(result)
    }

    /// Opens a write transaction in which this replicator is known to be the current one.
    fn begin(&mut self) -> Result<Batch, Fault> {
        let mut link = self.take_link()?;
        // Checks that are put off to the commit would stand in the way of DDL.
        link.run(&format!(
            "BEGIN; SET CONSTRAINTS ALL IMMEDIATE; SELECT pg_advisory_xact_lock({})",
            own_tables::lock_key(&link)
        ))?;
        let stored = own_tables::read(&mut link)?;
        let state = stored.as_ref().map(|stored| &stored.state);
        let epoch = claim_epoch(self.epoch, state.map_or(0, |state| state.epoch))?;
        if self.epoch.is_none() {
            log_new_epoch(epoch);
        }
        if has_moved(state, self.position) {
            // The epoch is kept even so, which stops the other replicator from moving it again.
            if stored.is_some() {
                own_tables::record_epoch(&mut link, epoch)?;
                link.run("COMMIT")?;
                self.epoch = Some(epoch);
            }
            return Err(Fault::moved());
        }
        match &stored {
            None => own_tables::create(&mut link)?,
            Some(stored) if stored.needs_upgrade => formats::upgrade(&mut link)?,
            Some(_) => {}
        }
        link.mapping = self.address.mapping(stored.as_ref().map(|stored| &stored.mapping));
        Ok(Batch::new(link, epoch, stored, self.epoch.is_none()))
    }

    fn try_commit(&mut self, position: &Position, context: &Context) -> Result<(), Fault> {
        let batch = self.batch.take().map_or_else(|| self.begin(), Ok)?;
        let epoch = batch.epoch;
        let (link, events) = batch.commit(position, context)?;
        (self.idle, self.position, self.epoch) = (Some(link), Some(*position), Some(epoch));
        self.needs_conversion = false;
        self.events.extend(events);
        Ok(())
    }
}

impl Target for PostgresTarget {
    fn state(&mut self) -> Result<Option<TargetState>, ReplicateError> {
        self.rollback();
        self.position = None;
        let read = self.with_link(own_tables::read).map_err(|fault| fault.about(&self.address))?;
        self.needs_conversion = read
            .as_ref()
            .is_some_and(|stored| stored.mapping != self.address.mapping(Some(&stored.mapping)));
        let state = read.map(|stored| stored.state);
        self.position = state.as_ref().map(|state| state.position);
        Ok(state)
    }

    fn apply(&mut self, transaction: &Transaction<'_>, _: &Context) -> Result<(), ReplicateError> {
        let applied = match &mut self.batch {
            Some(batch) => batch.apply(transaction),
            None => self.begin().and_then(|batch| self.batch.insert(batch).apply(transaction)),
        };
        applied.map_err(|fault| fault.about(&self.address))
    }

    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError> {
        self.try_commit(position, context).map_err(|fault| fault.about(&self.address))
    }

    fn profile(&self) -> TargetProfile {
        TargetProfile {
            can_take_snapshot_back: true,
            keeps_origin: true,
            needs_snapshot: self.needs_conversion,
            ..TargetProfile::default()
        }
    }

    /// Closing the connection rolls back, and needs no answer from the server.
    fn rollback(&mut self) {
        self.batch = None;
    }

    fn disconnect(&mut self) {
        (self.batch, self.idle) = (None, None);
    }

    fn record_error(&mut self, message: Option<&str>) {
        if self.position.is_some() {
            // A failure to record it is ignored, since the caller has the error too.
            let _ = self.with_link(|link| own_tables::record_error(link, message));
        }
    }

    fn record_heartbeat(&mut self, heartbeat: Option<Heartbeat>) {
        if let (Some(position), None) = (self.position, &self.batch) {
            // A failure is ignored: `status` shows the report as late, and the next may get through.
            let _ = self.with_link(|link| own_tables::record_heartbeat(link, position, heartbeat));
        }
    }

    fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

impl Comparable for PostgresTarget {
    fn freeze(&mut self) -> Result<Option<TargetState>, Fault> {
        self.with_link(compare::freeze)
    }

    fn compare(&mut self, expected: &Expected) -> Result<Vec<Difference>, Fault> {
        self.with_link(|link| compare::compare(link, expected))
    }
}

impl fmt::Display for PostgresTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
