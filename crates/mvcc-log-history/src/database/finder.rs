//! Looks rows up by their rowid, or through an index.

use std::cmp::Ordering;

use mvcc_log_format::{Record, Rowid, Value};

use super::DatabaseImage;
use super::page::{Cell, Page};
use crate::HistoryError;

/// The size of the page cache, which holds the upper levels of most b-trees.
const CACHE_LEN: usize = 1 << 20;

/// Which way to go from a rowid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// To higher ones.
    Up,
    /// To lower ones.
    Down,
}

impl Direction {
    /// The next rowid that way, unless this is the last.
    pub fn step(self, Rowid(from): Rowid) -> Option<Rowid> {
        from.checked_add(if self == Self::Up { 1 } else { -1 }).map(Rowid)
    }

    /// Whether `first` comes before `second`.
    pub fn is_before(self, first: Rowid, second: Rowid) -> bool {
        if self == Self::Up { first < second } else { first > second }
    }
}

/// Finds rows in a database that nothing changes any more.
pub struct RowFinder {
    image: DatabaseImage,
    /// Checked pages. Each number has one place, and 0 marks an empty one.
    cache: Vec<Page>,
    row: Vec<u8>,
    /// How many more pages the current search may enter. No sound tree needs more than the database has.
    pages_left: u32,
}

impl RowFinder {
    /// A finder in these pages.
    pub fn new(image: DatabaseImage) -> Self {
        let cache = (0..CACHE_LEN / image.page_size()).map(|_| Page::default()).collect();
        Self { image, cache, row: Vec::new(), pages_left: 0 }
    }

    /// The row of the table with this root page, if it has one.
    pub fn find(
        &mut self,
        root_page: i64,
        rowid: Rowid,
    ) -> Result<Option<Record<'_>>, HistoryError> {
        let mut number = u32::try_from(root_page).unwrap_or(0);
        for _ in 0..self.image.depth_limit {
            let place = self.load(number, true)?;
            let page = &self.cache[place];
            let at = page.cells.partition_point(|cell| cell.rowid < rowid.0);
            if !page.is_leaf {
                number = page.child(at);
                continue;
            }
            let Some(&cell) = page.cells.get(at).filter(|cell| cell.rowid == rowid.0) else {
                return Ok(None);
            };
            return self.record(place, cell).map(Some);
        }
        Err(self.image.too_deep(number))
    }

    /// The first rowid that the table has from `from` on.
    pub fn nearest(
        &mut self,
        root_page: i64,
        from: Rowid,
        direction: Direction,
    ) -> Result<Option<Rowid>, HistoryError> {
        self.pages_left = self.image.page_count;
        self.nearest_below((u32::try_from(root_page).unwrap_or(0), 0), from, direction)
    }

    fn nearest_below(
        &mut self,
        (number, depth): (u32, usize),
        from: Rowid,
        direction: Direction,
    ) -> Result<Option<Rowid>, HistoryError> {
        let place = self.enter(number, depth, true)?;
        let Page { cells, is_leaf, .. } = &self.cache[place];
        let (mut at, count) = (cells.partition_point(|cell| cell.rowid < from.0), cells.len());
        if *is_leaf {
            let is_exact = cells.get(at).is_some_and(|cell| cell.rowid == from.0);
            let at = if is_exact || direction == Direction::Up { at } else { at.wrapping_sub(1) };
            return Ok(cells.get(at).map(|cell| Rowid(cell.rowid)));
        }
        while at <= count {
            let child = self.child(number, at, true)?;
            if let found @ Some(_) = self.nearest_below((child, depth + 1), from, direction)? {
                return Ok(found);
            }
            at = if direction == Direction::Up { at + 1 } else { at.wrapping_sub(1) };
        }
        Ok(None)
    }

    /// Gives `visit` the rowid of each entry in a range of an index, until it returns `false`. `locate` says whether an
    /// entry is before the range, in it, or after it.
    pub fn for_each_indexed(
        &mut self,
        root_page: i64,
        locate: &dyn Fn(Record<'_>) -> Ordering,
        visit: &mut dyn FnMut(Rowid) -> bool,
    ) -> Result<(), HistoryError> {
        self.pages_left = self.image.page_count;
        self.indexed_below((u32::try_from(root_page).unwrap_or(0), 0), locate, visit).map(drop)
    }

    /// Returns whether to go on.
    fn indexed_below(
        &mut self,
        (number, depth): (u32, usize),
        locate: &dyn Fn(Record<'_>) -> Ordering,
        visit: &mut dyn FnMut(Rowid) -> bool,
    ) -> Result<bool, HistoryError> {
        let place = self.enter(number, depth, false)?;
        let (count, is_leaf) = (self.cache[place].cells.len(), self.cache[place].is_leaf);
        let (mut first, mut end) = (0, count);
        while first < end {
            let middle = first.midpoint(end);
            match locate(self.record(place, self.cache[place].cells[middle])?) {
                Ordering::Less => first = middle + 1,
                _ => end = middle,
            }
        }
        for at in first..=count {
            let child = self.child(number, at, false)?;
            if !is_leaf && !self.indexed_below((child, depth + 1), locate, visit)? {
                return Ok(false);
            }
            let place = self.load(number, false)?;
            let Some(&cell) = self.cache[place].cells.get(at) else { break };
            let entry = self.record(place, cell)?;
            let (is_past, Some(Value::Integer(rowid))) =
                (locate(entry).is_gt(), entry.values().last())
            else {
                return Err(self.image.corrupt(number, "a key does not end with a rowid"));
            };
            if is_past || !visit(Rowid(rowid)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn record(&mut self, place: usize, cell: Cell) -> Result<Record<'_>, HistoryError> {
        let page = &self.cache[place];
        self.image.gather(page, cell, &mut self.row, |_| Ok(()))?;
        Record::parse(&self.row).map_err(|cause| {
            self.image.corrupt(page.number, format!("row {}: {cause}", cell.rowid))
        })
    }

    /// Loads the page again, since a search below it may have taken its place in the cache.
    fn child(&mut self, number: u32, at: usize, is_table: bool) -> Result<u32, HistoryError> {
        let place = self.load(number, is_table)?;
        Ok(self.cache[place].child(at))
    }

    fn enter(&mut self, number: u32, depth: usize, is_table: bool) -> Result<usize, HistoryError> {
        if depth >= self.image.depth_limit {
            return Err(self.image.too_deep(number));
        }
        let left = self.pages_left.checked_sub(1);
        self.pages_left = left.ok_or_else(|| self.image.corrupt(number, "it is used twice"))?;
        self.load(number, is_table)
    }

    /// Returns the page's place in the cache.
    fn load(&mut self, number: u32, is_table: bool) -> Result<usize, HistoryError> {
        self.image.require_page(number)?;
        let place = number as usize % self.cache.len();
        if self.cache[place].number != number {
            // After an error the place is empty.
            let mut page = std::mem::take(&mut self.cache[place]);
            self.image.read_tree_page(number, &mut page)?;
            if page.is_table && !page.cells.is_sorted_by(|first, next| first.rowid <= next.rowid) {
                return Err(self.image.corrupt(number, "its rowids are out of order"));
            }
            self.cache[place] = page;
        }
        self.image.require_kind(&self.cache[place], is_table)?;
        Ok(place)
    }
}
