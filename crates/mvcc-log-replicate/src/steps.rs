//! The order in which a replica takes the parts of a source transaction.
//!
//! Rows that go or change are deleted first, under the old schema. Then the tables change, which leaves the other rows
//! as they are, by position. Then rows are written, and last come new indexes, views and triggers. So unique values can
//! swap, and no step sees a state that breaks a constraint. A transaction that needs none of this goes in log order.

use std::collections::HashMap;
use std::sync::Arc;

use mvcc_log_cdc::{HeaderValues, RowAction, RowChange, Rowid, Table, Transaction};

use crate::error::Fault;

/// A target that holds tables. It may put row changes off, but not past a step that changes the schema.
pub(crate) trait Steps {
    /// Whether it alters tables before it changes any row, so that an update never becomes a delete and an insert.
    const UPDATES_IN_PLACE: bool = false;

    /// Makes all objects and rows equal to the snapshot's.
    fn reconcile(&mut self, snapshot: &Transaction<'_>) -> Result<(), Fault>;

    fn delete(&mut self, table: &Arc<Table>, rowid: Rowid) -> Result<(), Fault>;

    fn insert(&mut self, row: &RowChange<'_>) -> Result<(), Fault>;

    fn update(&mut self, row: &RowChange<'_>) -> Result<(), Fault>;

    /// Drops, alters and creates tables.
    fn change_tables(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault>;

    /// Creates the indexes, views and triggers that are missing.
    fn complete_schema(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault>;

    fn set_header(&mut self, header: HeaderValues) -> Result<(), Fault>;

    /// Whether this table would refuse a row while another row still holds the same unique value.
    fn needs_deletes_first(&mut self, table: &Arc<Table>) -> Result<bool, Fault>;
}

#[inline]
pub(crate) fn apply(replica: &mut impl Steps, transaction: &Transaction<'_>) -> Result<(), Fault> {
    if transaction.is_snapshot() {
        replica.reconcile(transaction)?;
        return replica.set_header(transaction.header().unwrap_or_default());
    }
    if transaction.schema_changes().is_empty() {
        apply_rows(replica, transaction)?;
    } else {
        apply_with_schema(replica, transaction)?;
    }
    transaction.header().map_or(Ok(()), |header| replica.set_header(header))
}

#[inline]
fn apply_rows(replica: &mut impl Steps, transaction: &Transaction<'_>) -> Result<(), Fault> {
    let deletes_first = may_swap_unique_values(replica, transaction)?;
    if deletes_first {
        transaction.for_each_row(|row| {
            if row.action() != RowAction::Insert && replica.needs_deletes_first(row.table())? {
                replica.delete(row.table(), row.rowid())?;
            }
            Ok::<_, Fault>(())
        })?;
    }
    transaction.for_each_row(|row| {
        let is_deleted = deletes_first && replica.needs_deletes_first(row.table())?;
        match (row.action(), is_deleted) {
            (RowAction::Delete, true) => Ok(()),
            (RowAction::Delete, false) => replica.delete(row.table(), row.rowid()),
            (RowAction::Update, false) => replica.update(row),
            _ => replica.insert(row),
        }
    })
}

/// Whether one row may take a unique value before the row that had it has given it up.
#[inline]
fn may_swap_unique_values(
    replica: &mut impl Steps,
    transaction: &Transaction<'_>,
) -> Result<bool, Fault> {
    for used in transaction.frame().map_or(&[][..], |frame| frame.tables()) {
        if used.deletes > 0
            && used.upserts > 0
            && let Some(table) = transaction.wanted_table(used.id)
            && replica.needs_deletes_first(table)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cold]
fn apply_with_schema<S: Steps>(
    replica: &mut S,
    transaction: &Transaction<'_>,
) -> Result<(), Fault> {
    if S::UPDATES_IN_PLACE {
        replica.change_tables(transaction)?;
        apply_rows(replica, transaction)?;
        return replica.complete_schema(transaction);
    }
    let before_alter: HashMap<_, _> = transaction
        .schema_changes()
        .iter()
        .filter_map(|change| Some((change.after()?.table()?.id(), change.before()?.table()?)))
        .collect();
    transaction.for_each_row(|row| {
        let table = before_alter.get(&row.table().id()).copied().unwrap_or(row.table());
        if row.action() == RowAction::Insert { Ok(()) } else { replica.delete(table, row.rowid()) }
    })?;
    replica.change_tables(transaction)?;
    transaction.for_each_row(|row| {
        if row.action() == RowAction::Delete { Ok(()) } else { replica.insert(row) }
    })?;
    replica.complete_schema(transaction)
}
