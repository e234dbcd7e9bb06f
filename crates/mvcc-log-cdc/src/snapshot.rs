//! A database's contents as the rows of one transaction.

use std::sync::Arc;

use mvcc_log_history::{Base, DatabaseImage};

use crate::{
    CdcError, ErrorKind, Progress, Remedy, RowAction, RowChange, Rowid, SchemaChange, Table,
};

pub(crate) struct Snapshot {
    pub(crate) image: DatabaseImage,
    pub(crate) base: Base,
    pub(crate) progress: Arc<Progress>,
}

impl Snapshot {
    /// Visits the rows of the tables that `created` has.
    #[inline]
    pub(crate) fn for_each_row<E: From<CdcError>>(
        &self,
        created: &[SchemaChange],
        visit: &mut impl FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.progress.restart(self.image.byte_len());
        let mut done = 0;
        for object in created.iter().map(SchemaChange::object) {
            let Some(table) = object.table() else { continue };
            let width = self.width_of(table)?;
            self.image.for_each_record(object.root_page(), |rowid, record| {
                if record.len() > width {
                    return Err(self.too_wide(table, rowid).into());
                }
                done += record.as_bytes().len() as u64;
                self.progress.set(done);
                visit(&RowChange {
                    action: RowAction::Read,
                    table,
                    rowid,
                    record: Some(record),
                    former_key: None,
                })
            })?;
        }
        Ok(())
    }

    /// The most values that a row may have.
    fn width_of(&self, table: &Table) -> Result<usize, CdcError> {
        if table.is_without_rowid() {
            let cause =
                format!("table {:?} is WITHOUT ROWID, which the log cannot describe", table.name());
            let error = CdcError::unsupported(self.image.path(), cause, Remedy::ExcludeTable);
            return Err(error.in_table(table.name()));
        }
        Ok(table.columns().map_or(usize::MAX, <[_]>::len))
    }

    #[cold]
    fn too_wide(&self, table: &Table, rowid: Rowid) -> CdcError {
        let name = table.name();
        let cause =
            format!("row {rowid} of table {name:?} has more values than the table has columns");
        CdcError::new(
            ErrorKind::Corrupt,
            self.image.path(),
            cause,
            "restore the database from a backup",
        )
        .in_table(name)
        .in_row(rowid)
    }
}
