//! One write transaction, and how it takes each step of a source transaction.

use std::sync::Arc;

use mvcc_log_cdc::{HeaderValues, Position, RowChange, Rowid, Table, Transaction};

use super::link::Link;
use super::rows::Writers;
use super::{own_tables, reconcile, schema};
use crate::error::Fault;
use crate::steps::Steps;
use crate::{Event, Selection};

pub(super) struct Batch {
    link: Link,
    pub(super) epoch: u64,
    header: HeaderValues,
    writers: Writers,
    events: Vec<Event>,
}

impl Batch {
    pub(super) fn new(link: Link, epoch: u64, header: HeaderValues) -> Self {
        Self { link, epoch, header, writers: Writers::default(), events: Vec::new() }
    }

    /// Gives the connection back, with what there is to tell.
    pub(super) fn commit(
        mut self,
        position: &Position,
        selection: &Selection,
    ) -> Result<(Link, Vec<Event>), Fault> {
        self.writers.finish(&mut self.link)?;
        own_tables::record(&mut self.link, position, selection, self.epoch, self.header)?;
        self.link.run("COMMIT")?;
        let values = self.writers.parked;
        self.events.extend((values > 0).then_some(Event::Parked { values }));
        Ok((self.link, self.events))
    }
}

impl Steps for Batch {
    fn reconcile(&mut self, snapshot: &Transaction<'_>) -> Result<(), Fault> {
        self.writers.finish(&mut self.link)?;
        reconcile::apply_snapshot(&mut self.link, &mut self.writers, snapshot, &mut self.events)
    }

    #[inline]
    fn delete(&mut self, table: &Arc<Table>, rowid: Rowid) -> Result<(), Fault> {
        self.writers.delete(&mut self.link, table, rowid)
    }

    #[inline]
    fn insert(&mut self, row: &RowChange<'_>) -> Result<(), Fault> {
        self.writers.insert(&mut self.link, row)
    }

    fn change_tables(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        self.writers.finish(&mut self.link)?;
        self.writers.parked +=
            schema::change_tables(&mut self.link, transaction, &mut self.events)?;
        Ok(())
    }

    fn set_header(&mut self, header: HeaderValues) -> Result<(), Fault> {
        self.header = header;
        Ok(())
    }
}
