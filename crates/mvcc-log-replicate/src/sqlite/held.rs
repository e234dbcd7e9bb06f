//! Reads a table back in rowid order.

use mvcc_log_cdc::{Rowid, Table, Value};
use rusqlite::fallible_streaming_iterator::FallibleStreamingIterator;
use rusqlite::{Connection, Rows, Statement};

use super::rows::{Names, to_sqlite};
use crate::error::Fault;
use crate::merge::HeldRows;

/// The statement for a [`Held`]: the rowid, then the stored columns.
pub(super) fn select_all<'c>(db: &'c Connection, table: &Table) -> Result<Statement<'c>, Fault> {
    let Names { table, rowid, columns } = Names::of(db, table)?;
    Ok(db.prepare(&format!("SELECT {rowid}, {} FROM {table} ORDER BY 1", columns.join(", ")))?)
}

/// A cursor over a table. Rows that it has passed may be deleted while it is open.
pub(super) struct Held<'s>(Rows<'s>);

impl<'s> Held<'s> {
    pub(super) fn new(select_all: &'s mut Statement<'_>) -> Result<Self, Fault> {
        let mut held = Self(select_all.query([])?);
        held.advance()?;
        Ok(held)
    }
}

impl HeldRows for Held<'_> {
    fn rowid(&self) -> Result<Option<Rowid>, Fault> {
        Ok(self.0.get().map(|row| row.get(0)).transpose()?.map(Rowid))
    }

    fn has_values<'v>(&self, values: impl Iterator<Item = Value<'v>>) -> Result<bool, Fault> {
        Ok(self.0.get().is_some_and(|row| {
            (1..).zip(values).all(|(index, value)| row.get_ref(index) == Ok(to_sqlite(value)))
        }))
    }

    fn advance(&mut self) -> Result<(), Fault> {
        Ok(self.0.advance()?)
    }
}
