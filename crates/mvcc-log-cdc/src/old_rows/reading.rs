//! Reads any row as the frames so far have left it.

use std::path::Path;

use mvcc_log_format::Rowid;
use mvcc_log_history::{Direction, RowFinder, SchemaEntry};

use super::OldRows;
use super::versions::Version;
use crate::schema::Catalog;
use crate::{CdcError, Table};

/// A table in the pages under the frames.
pub(crate) struct InPages<'a> {
    pub(crate) finder: &'a mut RowFinder,
    pub(crate) root: i64,
    /// The schema of those pages.
    pub(crate) schema: &'a [SchemaEntry],
}

impl OldRows {
    /// Takes the tables' ids from `catalog`, which is the one after the last frame.
    #[inline]
    pub(crate) fn renumber_if_stale(&mut self, catalog: &Catalog) {
        if self.numbers.is_stale {
            self.numbers.renumber(catalog);
        }
    }

    /// Frees most of its memory for the consumer, if the rows did not fit there anyway.
    pub(crate) fn shrink_if_spilled(&mut self) -> Result<(), CdcError> {
        self.versions.shrink_if_spilled()
    }

    /// Puts a row's record in `out`; `false` if there is no such row.
    pub(crate) fn read(
        &mut self,
        table: &Table,
        rowid: Rowid,
        path: &Path,
        out: &mut Vec<u8>,
    ) -> Result<bool, CdcError> {
        let number = self.numbers.of(table.id());
        match self.versions.get((number, rowid.0))? {
            Version::At(at) => self.versions.read(at, out).map(|()| true),
            Version::Deleted => Ok(false),
            Version::Untouched => {
                Ok(self.pages.find(number, rowid, path)?.map(|it| it.clone_into(out)).is_some())
            }
        }
    }

    /// The first rowid from `from` on that a frame has written or deleted.
    pub(crate) fn nearest_in_frames(
        &mut self,
        table: &Table,
        from: Rowid,
        direction: Direction,
    ) -> Result<Option<Rowid>, CdcError> {
        let from = (self.numbers.of(table.id()), from.0);
        Ok(self.versions.nearest(from, direction)?.map(|(rowid, _)| Rowid(rowid)))
    }

    /// The first rowid from `from` upwards that a frame has written or deleted, and whether the row is still there. If
    /// so, its record is in `out`.
    #[inline]
    pub(crate) fn next_in_frames(
        &mut self,
        table: &Table,
        from: Rowid,
        out: &mut Vec<u8>,
    ) -> Result<Option<(Rowid, bool)>, CdcError> {
        let from = (self.numbers.of(table.id()), from.0);
        let found = self.versions.nearest(from, Direction::Up)?;
        if let Some((_, Version::At(at))) = found {
            self.versions.read(at, out)?;
        }
        Ok(found.map(|(rowid, version)| (Rowid(rowid), version != Version::Deleted)))
    }

    /// The name that a table has in the pages; `None` if it is younger.
    pub(crate) fn name_in_pages(&self, table: &Table) -> Option<&str> {
        self.pages.names.get(&self.numbers.of(table.id())).map(String::as_str)
    }

    /// `None` if the table is younger than the pages.
    pub(crate) fn in_pages(
        &mut self,
        table: &Table,
        path: &Path,
    ) -> Result<Option<InPages<'_>>, CdcError> {
        self.pages.of(self.numbers.of(table.id()), path)
    }
}
