//! What tells one database's schema from another's, whatever the filter keeps.

use crate::cursor::Cursor;
use crate::{ChangeStream, Table, Transaction};

/// Where a database header has the number that each change of the schema raises.
const SCHEMA_VERSION_AT: usize = 40;

#[doc(hidden)]
impl<'a> Transaction<'a> {
    /// `PRAGMA schema_version`, for a snapshot or a transaction that sets the header.
    #[inline]
    pub fn schema_version(&self) -> Option<u32> {
        let read = |header: &[u8]| {
            Some(u32::from_be_bytes(*header.get(SCHEMA_VERSION_AT..)?.first_chunk()?))
        };
        match self.snapshot {
            Some(snapshot) => read(&snapshot.header),
            None => read(self.frame()?.database_header()?.as_bytes()),
        }
    }

    /// All the user's tables after this transaction, with no regard to filters.
    pub fn all_tables(&self) -> impl Iterator<Item = &'a Table> + use<'a> {
        all_tables(self.cursor)
    }
}

#[doc(hidden)]
impl ChangeStream {
    /// All the user's tables at the stream's position, with no regard to filters.
    pub fn all_tables(&mut self) -> impl Iterator<Item = &Table> {
        all_tables(&self.cursor)
    }
}

fn all_tables(cursor: &Cursor) -> impl Iterator<Item = &Table> {
    cursor.decoder.catalog.user_objects().filter_map(|object| Some(&**object.table()?))
}
