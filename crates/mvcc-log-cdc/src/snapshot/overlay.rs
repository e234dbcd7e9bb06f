//! The frames that a snapshot has over its pages.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use mvcc_log_format::Record;
use mvcc_log_history::{Direction, lock};

use crate::old_rows::OldRows;
use crate::{CdcError, RowAction, RowChange, Rowid, SchemaObject, Table};

pub(crate) struct Overlay {
    rows: Mutex<Box<OldRows>>,
    /// The tables as the pages have them, by name.
    in_pages: HashMap<String, SchemaObject>,
}

impl Overlay {
    pub(crate) fn new(rows: Box<OldRows>, in_pages: HashMap<String, SchemaObject>) -> Self {
        Self { rows: Mutex::new(rows), in_pages }
    }

    /// What a table was in the pages; `None` if it is younger.
    pub(crate) fn origin_of(&self, table: &Table) -> Option<&SchemaObject> {
        self.in_pages.get(lock(&self.rows).name_in_pages(table)?)
    }

    pub(crate) fn into_rows(self) -> Box<OldRows> {
        self.rows.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One table's rows in the frames, in the order of their rowids.
pub(super) struct LoggedRows<'a> {
    overlay: Option<&'a Overlay>,
    table: &'a Arc<Table>,
    /// The next one, and whether it is still there.
    next: Option<(Rowid, bool)>,
    record: Vec<u8>,
}

impl<'a> LoggedRows<'a> {
    pub(super) fn of(
        overlay: Option<&'a Overlay>,
        table: &'a Arc<Table>,
    ) -> Result<Self, CdcError> {
        let mut rows = Self { overlay, table, next: None, record: Vec::new() };
        rows.seek(Some(Rowid(i64::MIN))).map(|()| rows)
    }

    /// Visits those up to `last`, and says whether a frame has written or deleted that very row.
    #[inline(always)]
    pub(super) fn visit_up_to<E: From<CdcError>>(
        &mut self,
        last: Rowid,
        visit: &mut impl FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        while let Some((rowid, is_there)) = self.next.filter(|&(rowid, _)| rowid <= last) {
            if is_there {
                let record = Record::parse_again(&self.record).expect("its frame was verified");
                visit(&RowChange::new(RowAction::Read, self.table, rowid, record))?;
            }
            self.seek(Direction::Up.step(rowid))?;
            if rowid == last {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn seek(&mut self, from: Option<Rowid>) -> Result<(), CdcError> {
        self.next = match self.overlay.zip(from) {
            Some((overlay, from)) => {
                lock(&overlay.rows).next_in_frames(self.table, from, &mut self.record)?
            }
            None => None,
        };
        Ok(())
    }
}
