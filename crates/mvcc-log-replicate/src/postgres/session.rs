//! One write transaction, and the order in which a source transaction's parts are applied.
//!
//! With DDL, rows that go or change are deleted first, under the old schema. Then the tables change, which leaves the
//! other rows as they are, and last rows are written.

use std::collections::HashMap;

use mvcc_log_cdc::{HeaderValues, Position, RowAction, Transaction};

use super::link::Link;
use super::rows::Writers;
use super::{books, reconcile, schema};
use crate::net::Fault;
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

    pub(super) fn apply(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        let Self { link, writers, events, header, .. } = self;
        if transaction.is_snapshot() {
            *header = transaction.header().unwrap_or_default();
            writers.finish(link)?;
            return reconcile::apply_snapshot(link, writers, transaction, events);
        }
        *header = transaction.header().unwrap_or(*header);
        if transaction.schema_changes().is_empty() {
            return transaction.for_each_row(|row| {
                if row.action() != RowAction::Insert {
                    writers.delete(link, row.table(), row.rowid())?;
                }
                if row.action() == RowAction::Delete { Ok(()) } else { writers.insert(link, row) }
            });
        }
        let altered = transaction
            .schema_changes()
            .iter()
            .filter_map(|change| Some((change.after()?.table()?.id(), change.before()?.table()?)));
        let before: HashMap<_, _> = altered.collect();
        transaction.for_each_row(|row| match row.action() {
            RowAction::Insert => Ok(()),
            _ => writers.delete(
                link,
                before.get(&row.table().id()).copied().unwrap_or(row.table()),
                row.rowid(),
            ),
        })?;
        writers.finish(link)?;
        writers.parked += schema::change_tables(link, transaction, events)?;
        transaction.for_each_row(|row| match row.action() {
            RowAction::Delete => Ok(()),
            _ => writers.insert(link, row),
        })
    }

    /// Gives the connection back, with what there is to tell.
    pub(super) fn commit(
        mut self,
        position: &Position,
        selection: &Selection,
    ) -> Result<(Link, Vec<Event>), Fault> {
        self.writers.finish(&mut self.link)?;
        books::record(&mut self.link, position, selection, self.epoch, self.header)?;
        self.link.run("COMMIT")?;
        let values = self.writers.parked;
        self.events.extend((values > 0).then_some(Event::Parked { values }));
        Ok((self.link, self.events))
    }
}
