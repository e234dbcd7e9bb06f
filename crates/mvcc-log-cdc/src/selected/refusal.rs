//! Stops a consumer before it gets a stored form in the place of a value.

use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::Record;

use crate::schema::Undecodable;
use crate::{CdcError, Column, Remedy, RowChange, SchemaObject, Table, Transaction};

impl Transaction<'_> {
    /// Looks at the tables as the consumer sees them, so what is left out is not refused.
    pub(crate) fn refuse_undecodable(&self) -> Result<(), CdcError> {
        let decoder = &self.cursor.decoder;
        for change in self.schema_changes() {
            let after = change.after().filter(|new| self.keeps(new));
            let Some(table) = after.and_then(SchemaObject::table) else { continue };
            refuse_types(&decoder.path, table)?;
            // A target gives an added column's default to the rows that it has.
            if let Some(earlier) = change.before().and_then(|old| old.table()?.columns()) {
                let mut added = table.known_columns().iter().skip(earlier.len());
                added.try_for_each(|column| refuse_default(&decoder.path, table, column))?;
            }
        }
        let plans = decoder.plans.iter().filter(|plan| plan.wanted && !self.is_snapshot());
        for plan in plans {
            let replaced = decoder.catalog.superseded.get(&plan.id).map(|entry| &entry.table);
            let of_old_rows = replaced.filter(|_| self.cursor.old_rows.is_some());
            let tables = plan.named.iter().chain(of_old_rows);
            for table in tables.filter_map(|table| self.cursor.shown(table)) {
                refuse_types(&decoder.path, table)?;
            }
        }
        Ok(())
    }

    /// Refuses a row that is older than a column whose default only the engine can work out.
    pub(crate) fn refuse_unknown_defaults(&self, row: &RowChange<'_>) -> Result<(), CdcError> {
        let check = |table: &Arc<Table>, record: Record<'_>| {
            let shown = self.cursor.shown(table).map_or(&[][..], |shown| shown.known_columns());
            let lacking = table.known_columns().iter().skip(record.len());
            lacking
                .filter(|column| shown.iter().any(|other| other.name() == column.name()))
                .try_for_each(|column| refuse_default(&self.cursor.decoder.path, table, column))
        };
        row.record.map_or(Ok(()), |record| check(row.table, record))?;
        row.old.map_or(Ok(()), |old| check(old.table, old.record))
    }
}

fn refuse_types(path: &Path, table: &Table) -> Result<(), CdcError> {
    table.known_columns().iter().try_for_each(|column| refuse_column(path, table, column, true))
}

/// Refuses a column that cannot be decoded, or whose default is unknown unless the row `is_stored` with it.
pub(crate) fn refuse_column(
    path: &Path,
    table: &Table,
    column: &Column,
    is_stored: bool,
) -> Result<(), CdcError> {
    let Some(why) = column.undecodable else {
        return if is_stored { Ok(()) } else { refuse_default(path, table, column) };
    };
    let why = match why {
        Undecodable::Computed => "whose DECODE expression only Turso can compute",
        Undecodable::Undefined => "whose definition only the database file has",
    };
    Err(refused(path, table, column, &format!("the type {:?}, {why}", column.declared_type())))
}

fn refuse_default(path: &Path, table: &Table, column: &Column) -> Result<(), CdcError> {
    let what = "a default that only Turso can compute for older rows";
    if column.has_raw_default { Err(refused(path, table, column, what)) } else { Ok(()) }
}

fn refused(path: &Path, table: &Table, column: &Column, what: &str) -> CdcError {
    let cause = format!("column {:?} of table {:?} has {what}", column.name(), table.name());
    CdcError::unsupported(path, cause, Remedy::AcceptStoredForm).in_table(table.name())
}
