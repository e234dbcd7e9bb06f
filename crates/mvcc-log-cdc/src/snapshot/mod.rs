//! A database's contents as the rows of one transaction.

mod overlay;

use std::collections::HashSet;
use std::sync::Arc;

use mvcc_log_history::schema::Schema;

use mvcc_log_history::{self as history, SchemaEntry, Walk};

use self::overlay::LoggedRows;
pub(crate) use self::overlay::Overlay;
use crate::schema::flaw;
use crate::{
    CdcError, Column, ErrorKind, Progress, RowAction, RowChange, Rowid, SchemaChange, Table, Value,
};

/// How much a pass over a snapshot checks besides the pages of the rows that it gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scrutiny {
    /// Checks that the pages that are read are neither free nor another object's.
    Reading,
    /// Checks every page. What the engine may have left malformed is an error too, and not only a warning.
    Verifying,
}

impl Scrutiny {
    /// Reports a flaw that may be damage or the engine's doing: as a warning when reading, and as an error when
    /// verifying.
    fn suspect(self, error: CdcError) -> Result<(), CdcError> {
        if self == Self::Verifying {
            return Err(error);
        }
        tracing::warn!("{}; it is passed on as it is", error.problem());
        Ok(())
    }
}

pub(crate) struct Snapshot {
    pub(crate) stored: history::Snapshot,
    pub(crate) overlay: Option<Overlay>,
    /// The database's header, after any frames.
    pub(crate) header: Vec<u8>,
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
        self.check_sql(created, scrutiny)?;
        self.progress.restart(self.stored.image.byte_len());
        let (mut done, mut walk) = (0, self.stored.image.walk());
        let objects = created.iter().map(SchemaChange::object);
        let mut tables =
            Vec::from_iter(objects.filter_map(|object| Some((object, object.table()?))));
        let mut walked = HashSet::new();
        let mut digester = self.stored.digester();
        if self.stored.late.is_some() {
            tables.sort_unstable_by_key(|(object, _)| object.name());
        }
        for &(object, present) in &tables {
            let mut logged = LoggedRows::of(self.overlay.as_ref(), present)?;
            let origin = self.overlay.as_ref().map_or(Some(object), |it| it.origin_of(present));
            let Some((object, table)) = origin.and_then(|it| Some((it, it.table()?))) else {
                logged.visit_up_to(Rowid(i64::MAX), visit)?;
                continue;
            };
            walked.insert(object.rowid());
            // In MVCC mode such a table takes no rows, but it may have some from before.
            if table.is_without_rowid()
                && (walk.is_empty(object.entry())? || scrutiny == Scrutiny::Verifying)
            {
                continue;
            }
            if present.is_without_rowid() {
                return Err(present.without_rowid_error(self.stored.image.path()).into());
            }
            let width = present.max_values();
            let (checked_columns, mut has_warned) = (checked_columns(table), false);
            let is_digested =
                digester.as_mut().map(|digester| digester.enter(object.entry())).transpose()?;
            let mut digested = digester.as_mut().filter(|_| is_digested == Some(true));
            walk.for_each_record(object.root_page(), |rowid, record| {
                digested.iter_mut().for_each(|digester| digester.add_row(rowid, record.as_bytes()));
                done += record.as_bytes().len() as u64;
                self.progress.set(done);
                if logged.visit_up_to(rowid, visit).map_err(Halt::Visitor)? {
                    return Ok(());
                }
                if record.len() > width {
                    return Err(self
                        .damaged(table, rowid, "has more values than the table has columns")
                        .into());
                }
                for (slot, (column, value)) in
                    checked_columns.iter().zip(record.values()).enumerate()
                {
                    let is_mistyped = !column.admits(value);
                    if is_mistyped && !column.is_strict {
                        return Err(self.mistyped(table, rowid, column).into());
                    }
                    // Turso's ALTER COLUMN adds NOT NULL or a STRICT type without looking at the rows.
                    let is_missing = matches!(value, Value::Null)
                        && column.not_null
                        && table.rowid_alias() != Some(slot);
                    if (is_mistyped || is_missing) && !std::mem::replace(&mut has_warned, true) {
                        scrutiny.suspect(self.misfit(table, rowid, column, is_missing))?;
                    }
                }
                visit(&RowChange::new(RowAction::Read, present, rowid, record))
                    .map_err(Halt::Visitor)
            })
            .map_err(|halt| match halt {
                Halt::Source(error) => error.in_table(table.name()).into(),
                Halt::Visitor(error) => error,
            })?;
            logged.visit_up_to(Rowid(i64::MAX), visit)?;
        }
        digester.map(|digester| self.stored.keep_digest(digester)).transpose()?;
        Ok(self.check_others(walk, &walked, scrutiny)?)
    }

    /// A newer Turso may write SQL that this parser lacks, so a flaw stops only a verification.
    fn check_sql(&self, created: &[SchemaChange], scrutiny: Scrutiny) -> Result<(), CdcError> {
        let schema = Schema::of(&self.stored.base.schema);
        let stored: HashSet<_> = self.stored.base.schema.iter().map(|it| it.definition()).collect();
        let objects = created.iter().map(SchemaChange::object);
        for object in objects.filter(|it| stored.contains(&it.entry().definition())) {
            // The catalog has a notice for a table that it could not parse.
            let is_told = scrutiny == Scrutiny::Reading
                && object.table().is_some_and(|table| table.columns().is_none());
            if let Some(flaw) = flaw(object, &schema).filter(|_| !is_told) {
                let cause = format!(
                    "the schema's {} {:?} is malformed: {flaw}",
                    object.kind(),
                    object.name()
                );
                scrutiny.suspect(self.corrupt(cause).in_table(object.table_name()))?;
            }
        }
        Ok(())
    }

    /// Checks the pages outside the tables whose schema rows are in `walked`.
    fn check_others(
        &self,
        mut walk: Walk<'_>,
        walked: &HashSet<Rowid>,
        scrutiny: Scrutiny,
    ) -> Result<(), CdcError> {
        let is_done = |entry: &SchemaEntry| walked.contains(&entry.rowid);
        if scrutiny == Scrutiny::Verifying && self.stored.is_whole {
            return walk.check_rest(&self.stored.base, is_done);
        }
        walk.check_apart_from(self.stored.base.schema.iter().filter(|entry| !is_done(entry)))?;
        if self.stored.is_whole { walk.check_free_pages() } else { Ok(()) }
    }

    #[cold]
    fn mistyped(&self, table: &Table, rowid: Rowid, column: &Column) -> CdcError {
        let how = format!(
            "has a value of the wrong type in the {} column {:?}",
            column.declared_type(),
            column.name()
        );
        self.damaged(table, rowid, &how)
    }

    #[cold]
    fn misfit(&self, table: &Table, rowid: Rowid, column: &Column, is_missing: bool) -> CdcError {
        let what = if is_missing {
            "NULL in the NOT NULL"
        } else {
            "a value of the wrong type in the STRICT"
        };
        let how = format!(
            "is the first with {what} column {:?}, through damage or ALTER COLUMN",
            column.name()
        );
        self.damaged(table, rowid, &how)
    }

    #[cold]
    fn damaged(&self, table: &Table, rowid: Rowid, how: &str) -> CdcError {
        self.corrupt(format!("row {rowid} of table {:?} {how}", table.name())).in_row(rowid)
    }

    fn corrupt(&self, cause: String) -> CdcError {
        let remedy = "restore the database from a backup";
        CdcError::new(ErrorKind::Corrupt, self.stored.image.path(), cause, remedy)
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
    let columns = table.known_columns();
    let is_checked = |column: &Column| column.not_null || column.is_typed();
    &columns[..columns.iter().rposition(is_checked).map_or(0, |last| last + 1)]
}
