//! Reads any row as the frames so far have left it.

use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::Rowid;
use mvcc_log_history::{Direction, RowFinder, SchemaEntry};

use super::versions::Version;
use super::{OldRows, no_room};
use crate::schema::Catalog;
use crate::{CdcError, Table};

/// A table in the pages under the frames.
pub(crate) struct InPages<'a> {
    pub(crate) finder: &'a mut RowFinder,
    pub(crate) root: i64,
    /// The schema of those pages.
    pub(crate) schema: &'a Arc<[SchemaEntry]>,
}

impl OldRows {
    /// Takes the tables' ids from `catalog`, which is the one after the last frame.
    pub(crate) fn settle(&mut self, catalog: &Catalog) {
        if self.numbers.is_stale {
            self.numbers.renumber(catalog);
        }
    }

    /// Leaves its memory to the consumer, if the rows did not fit there anyway.
    pub(crate) fn make_room(&mut self) -> Result<(), CdcError> {
        self.versions.shrink_if_spilled().map_err(no_room)
    }

    /// Puts a row's record in `out`; `false` if there is no such row.
    pub(crate) fn read(
        &mut self,
        (table, rowid): (&Table, Rowid),
        path: &Path,
        out: &mut Vec<u8>,
    ) -> Result<bool, CdcError> {
        let number = self.numbers.of(table.id());
        match self.versions.get((number, rowid.0)).map_err(no_room)? {
            Version::At(at) => self.versions.read(at, out).map(|()| true).map_err(no_room),
            Version::Deleted => Ok(false),
            Version::Untouched => {
                Ok(self.pages.find(number, rowid, path)?.map(|it| it.clone_into(out)).is_some())
            }
        }
    }

    /// The first rowid from `from` on that a frame has written or deleted.
    pub(crate) fn nearest_in_frames(
        &mut self,
        (table, from): (&Table, Rowid),
        direction: Direction,
    ) -> Result<Option<Rowid>, CdcError> {
        let from = (self.numbers.of(table.id()), from.0);
        Ok(self.versions.nearest(from, direction).map_err(no_room)?.map(|(rowid, _)| Rowid(rowid)))
    }

    /// The same upwards, and whether the row is still there. Its record is then in `out`.
    #[inline]
    pub(crate) fn next_in_frames(
        &mut self,
        (table, from): (&Table, Rowid),
        out: &mut Vec<u8>,
    ) -> Result<Option<(Rowid, bool)>, CdcError> {
        let from = (self.numbers.of(table.id()), from.0);
        let found = self.versions.nearest(from, Direction::Up).map_err(no_room)?;
        if let Some((_, Version::At(at))) = found {
            self.versions.read(at, out).map_err(no_room)?;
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
        let found = self.pages.of(self.numbers.of(table.id()), path)?;
        Ok(found.map(|(opened, root)| InPages {
            finder: &mut opened.finder,
            root,
            schema: &opened.schema,
        }))
    }
}
