//! Looks single rows up by their rowid.

use mvcc_log_format::{Record, Rowid};

use super::DatabaseImage;
use super::page::Page;
use crate::HistoryError;

/// The size of the page cache, which holds the upper levels of most b-trees.
const CACHE_LEN: usize = 1 << 20;

/// Finds rows in a database that nothing changes any more.
pub struct RowFinder {
    image: DatabaseImage,
    /// Checked pages. Each number has one place, and 0 marks an empty one.
    cache: Vec<Page>,
    row: Vec<u8>,
}

impl RowFinder {
    /// A finder in these pages.
    pub fn new(image: DatabaseImage) -> Self {
        let cache = (0..CACHE_LEN / image.page_size()).map(|_| Page::default()).collect();
        Self { image, cache, row: Vec::new() }
    }

    /// The row of the table with this root page, if it has one.
    pub fn find(
        &mut self,
        root_page: i64,
        rowid: Rowid,
    ) -> Result<Option<Record<'_>>, HistoryError> {
        let mut number = u32::try_from(root_page).unwrap_or(0);
        for _ in 0..self.image.depth_limit {
            let place = self.load(number)?;
            let page = &self.cache[place];
            let cell = page.cells.get(page.cells.partition_point(|cell| cell.rowid < rowid.0));
            if !page.is_leaf {
                number = cell.map_or(page.right_child, |cell| cell.child);
                continue;
            }
            let Some(&cell) = cell.filter(|cell| cell.rowid == rowid.0) else { return Ok(None) };
            self.image.gather(&self.cache[place], cell, &mut self.row, |_| Ok(()))?;
            let record = Record::parse(&self.row);
            return record
                .map(Some)
                .map_err(|cause| self.image.corrupt(number, format!("row {rowid}: {cause}")));
        }
        Err(self.image.too_deep(number))
    }

    /// Returns the page's place in the cache.
    fn load(&mut self, number: u32) -> Result<usize, HistoryError> {
        self.image.require_page(number)?;
        let place = number as usize % self.cache.len();
        if self.cache[place].number != number {
            // After an error the place is empty.
            let mut page = std::mem::take(&mut self.cache[place]);
            page.number = number;
            self.image.read_page(number, &mut page.bytes)?;
            page.parse().map_err(|cause| self.image.corrupt(number, cause))?;
            if !page.is_table {
                return Err(self.image.corrupt(number, "a table has the page of an index"));
            }
            self.cache[place] = page;
        }
        Ok(place)
    }
}
