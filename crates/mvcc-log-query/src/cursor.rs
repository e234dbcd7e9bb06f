//! One scan of a virtual table, in the order of its rowids.

use std::ffi::{CStr, c_int};

use mvcc_log_cdc::{Direction, Rowid, StateRow};
use rusqlite::vtab::{Context, Filters, VTabCursor};
use rusqlite::{Error, ffi};

use crate::plan::Search;
use crate::shape::Origin;
use crate::table::VirtualTable;
use crate::{from_sqlite, to_sqlite};

#[repr(C)]
pub(crate) struct Cursor<'a> {
    base: ffi::sqlite3_vtab_cursor,
    table: &'a VirtualTable,
    rest: Rest,
    row: StateRow,
    has_row: bool,
}

/// The rows that are still to come.
enum Rest {
    /// All from one rowid up to another.
    Between([Rowid; 2], Direction),
    /// These, the last first.
    Listed(Vec<Rowid>),
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(table: &'a VirtualTable) -> Self {
        let (base, row, has_row) = Default::default();
        Self { base, table, rest: Rest::Listed(Vec::new()), row, has_row }
    }
}

#[allow(unsafe_code, reason = "rusqlite has no safe way to a virtual table")]
// SAFETY: the struct is `repr(C)` and begins with `sqlite3_vtab_cursor`, which is all that the trait asks.
unsafe impl VTabCursor for Cursor<'_> {
    fn filter(
        &mut self,
        place: c_int,
        _: Option<&CStr>,
        values: &Filters<'_>,
    ) -> rusqlite::Result<()> {
        let plans = self.table.plans.borrow();
        let plan = plans.get(place as usize).ok_or(Error::InvalidQuery)?;
        let Search { rowids: [lowest, highest], conditions } =
            plan.search(values.iter().map(from_sqlite));
        let candidates = match lowest < highest && !conditions.is_empty() {
            true => self
                .table
                .with_state(|state| state.candidates(&self.table.shape.table, &conditions))?,
            false => None,
        };
        self.rest = match (candidates, plan.direction) {
            (None, Direction::Up) => Rest::Between([lowest, highest], Direction::Up),
            (None, Direction::Down) => Rest::Between([highest, lowest], Direction::Down),
            (Some(mut rowids), direction) => {
                rowids.retain(|rowid| (lowest..=highest).contains(rowid));
                if direction == Direction::Up {
                    rowids.reverse();
                }
                Rest::Listed(rowids)
            }
        };
        drop(plans);
        self.next()
    }

    fn next(&mut self) -> rusqlite::Result<()> {
        let (table, row) = (&self.table.shape.table, &mut self.row);
        self.has_row = self.table.with_state(|state| match &mut self.rest {
            Rest::Listed(rowids) => {
                while let Some(rowid) = rowids.pop() {
                    if state.find(table, rowid, row)? {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            &mut Rest::Between([from, last], direction) => {
                let is_found = state.seek(table, [from, last], direction, row)?;
                self.rest = match direction.step(row.rowid()).filter(|_| is_found) {
                    Some(next) => Rest::Between([next, last], direction),
                    None => Rest::Listed(Vec::new()),
                };
                Ok(is_found)
            }
        })?;
        Ok(())
    }

    fn eof(&self) -> bool {
        !self.has_row
    }

    fn column(&self, context: &mut Context, index: c_int) -> rusqlite::Result<()> {
        let (shape, index) = (&self.table.shape, index as usize);
        let stored =
            |slot| self.table.with_state(|state| state.value(&shape.table, &self.row, slot));
        match shape.fields.get(index).ok_or(Error::InvalidColumnIndex(index))?.origin {
            Origin::Stored(slot) => context.set_result(to_sqlite(stored(slot)?)),
            Origin::Generated(_) => {
                let slots = 0..shape.table.columns().map_or(0, <[_]>::len);
                let values = slots.map(stored).collect::<Result<Vec<_>, _>>()?;
                self.table
                    .generator()?
                    .with_value(&values, index, |it| context.set_result(to_sqlite(it)))
            }
        }
    }

    fn rowid(&self) -> rusqlite::Result<i64> {
        Ok(self.row.rowid().0)
    }
}
