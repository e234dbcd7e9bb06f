//! A database's contents as the rows of one transaction.

use std::collections::HashSet;
use std::sync::Arc;

use mvcc_log_format::Record;
use mvcc_log_history::{self as history, SchemaEntry, Walk};

use crate::{
    Affinity, CdcError, Column, ErrorKind, Progress, Remedy, RowAction, RowChange, Rowid,
    SchemaChange, SchemaObject, Table, Value,
};

/// How much a pass over a snapshot checks besides the pages of the rows that it gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scrutiny {
    /// That they are neither free nor another object's.
    Reading,
    /// Every page, and every value against its column.
    Verifying,
}

pub(crate) struct Snapshot {
    pub(crate) stored: history::Snapshot,
    pub(crate) progress: Arc<Progress>,
}

impl Snapshot {
    /// Visits the rows of the tables that `created` has.
    #[inline]
    pub(crate) fn for_each_row<E: From<CdcError>>(
        &self,
        created: &[SchemaChange],
        scrutiny: Scrutiny,
        visit: &mut impl FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.progress.restart(self.stored.image.byte_len());
        let (mut done, mut walk) = (0, self.stored.image.walk());
        let tables = || {
            created
                .iter()
                .map(SchemaChange::object)
                .filter_map(|object| Some((object, object.table()?)))
        };
        for (object, table) in tables() {
            let width = self.width_of(table)?;
            let mut checked_columns = checked_columns(table);
            walk.for_each_record(object.root_page(), |rowid, record| {
                if record.len() > width {
                    return Err(self
                        .damaged(table, rowid, "has more values than the table has columns")
                        .into());
                }
                if let Some(misfit) = misfit(checked_columns, table, record) {
                    // ALTER COLUMN can bring this about as well as damage, so it stops only a verification.
                    let error = self.damaged(table, rowid, &misfit);
                    if scrutiny == Scrutiny::Verifying {
                        return Err(error.into());
                    }
                    tracing::warn!(
                        "{}; it is passed on as it is, as are others like it",
                        error.problem()
                    );
                    checked_columns = &[];
                }
                done += record.as_bytes().len() as u64;
                self.progress.set(done);
                let row = RowChange {
                    action: RowAction::Read,
                    table,
                    rowid,
                    record: Some(record),
                    former_key: None,
                };
                visit(&row).map_err(Halt::Visitor)
            })
            .map_err(|halt| match halt {
                Halt::Source(error) => error.in_table(table.name()).into(),
                Halt::Visitor(error) => error,
            })?;
        }
        Ok(self.check_others(walk, tables().map(|(object, _)| object), scrutiny)?)
    }

    fn check_others<'a>(
        &self,
        mut walk: Walk<'_>,
        walked: impl Iterator<Item = &'a SchemaObject>,
        scrutiny: Scrutiny,
    ) -> Result<(), CdcError> {
        let walked: HashSet<Rowid> = walked.map(SchemaObject::rowid).collect();
        let is_done = |entry: &SchemaEntry| walked.contains(&entry.rowid);
        if scrutiny == Scrutiny::Verifying && self.stored.is_whole {
            return walk.check_rest(&self.stored.base, is_done);
        }
        walk.check_apart_from(self.stored.base.schema.iter().filter(|entry| !is_done(entry)))?;
        if self.stored.is_whole { walk.check_free_pages() } else { Ok(()) }
    }

    /// The most values that a row may have.
    fn width_of(&self, table: &Table) -> Result<usize, CdcError> {
        if table.is_without_rowid() {
            let cause =
                format!("table {:?} is WITHOUT ROWID, which the log cannot describe", table.name());
            let error =
                CdcError::unsupported(self.stored.image.path(), cause, Remedy::ExcludeTable);
            return Err(error.in_table(table.name()));
        }
        Ok(table.columns().map_or(usize::MAX, <[_]>::len))
    }

    #[cold]
    fn damaged(&self, table: &Table, rowid: Rowid, how: &str) -> CdcError {
        let cause = format!("row {rowid} of table {:?} {how}", table.name());
        CdcError::new(
            ErrorKind::Corrupt,
            self.stored.image.path(),
            cause,
            "restore the database from a backup",
        )
        .in_row(rowid)
    }
}

/// Why a table's walk ends early.
enum Halt<E> {
    Source(CdcError),
    Visitor(E),
}

impl<E> From<CdcError> for Halt<E> {
    fn from(error: CdcError) -> Self {
        Self::Source(error)
    }
}

/// The columns up to the last one that rules out some storage class.
fn checked_columns(table: &Table) -> &[Column] {
    let columns = table.columns().unwrap_or_default();
    let is_checked = |column: &Column| column.is_not_null() || column.affinity() == Affinity::Text;
    &columns[..columns.iter().rposition(is_checked).map_or(0, |last| last + 1)]
}

/// How a row's values do not fit their columns, as SQLite's `quick_check` would say.
#[inline]
fn misfit(columns: &[Column], table: &Table, record: Record<'_>) -> Option<String> {
    columns.iter().zip(record.values()).enumerate().find_map(
        |(slot, (column, value))| match value {
            Value::Null if column.is_not_null() && table.rowid_alias() != Some(slot) => {
                Some(format!("has NULL in the NOT NULL column {:?}", column.name()))
            }
            Value::Integer(_) | Value::Real(_)
                if column.declared_type().eq_ignore_ascii_case("TEXT") =>
            {
                Some(format!("has a number in the TEXT column {:?}", column.name()))
            }
            _ => None,
        },
    )
}
