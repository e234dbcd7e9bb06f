//! Walks b-trees in key order, holding one page for each level, and checks how their pages fit together.

use std::fmt::Display;

use mvcc_log_format::{Record, Rowid};

use super::page::{Cell, Page, PageNumbers};
use super::wal::word;
use super::{DatabaseImage, header};
use crate::{Base, HistoryError, SchemaEntry};

/// One pass over some of a database's b-trees. No page may turn up twice in it.
pub struct Walk<'a> {
    image: &'a DatabaseImage,
    used: PageNumbers,
    /// The pages from the root down, and after them spare ones.
    levels: Vec<Level>,
    /// A row that goes on in overflow pages, put together.
    row: Vec<u8>,
}

#[derive(Default)]
struct Level {
    page: Page,
    next_cell: usize,
}

/// What is known of the tree that is being walked.
struct Tree {
    is_table: bool,
    leaf_depth: Option<usize>,
    /// The latest rowid, of a row or of a divider between two subtrees.
    latest: Option<i64>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(image: &'a DatabaseImage) -> Self {
        Self { image, used: PageNumbers::default(), levels: Vec::new(), row: Vec::new() }
    }

    /// Visits the rows of the table with this root page, in rowid order.
    #[inline]
    pub fn for_each_record<E: From<HistoryError>>(
        &mut self,
        root_page: i64,
        visit: impl FnMut(Rowid, Record<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.walk(root_page, true, visit)
    }

    /// Checks a table or index, and tells whether it holds nothing.
    pub fn is_empty(&mut self, entry: &SchemaEntry) -> Result<bool, HistoryError> {
        self.check(entry)?;
        Ok(self.levels.first().is_some_and(|root| root.page.is_leaf && root.page.cells.is_empty()))
    }

    /// Checks a table or index, and gives none of its rows.
    pub fn check(&mut self, entry: &SchemaEntry) -> Result<(), HistoryError> {
        let is_table = self.image.has_rowids(entry)?;
        self.walk(entry.root_page, is_table, |_, _| Ok::<_, HistoryError>(()))
            .map_err(|error| error.in_table(&entry.table_name))
    }

    #[inline]
    fn walk<E: From<HistoryError>>(
        &mut self,
        root_page: i64,
        is_table: bool,
        mut visit: impl FnMut(Rowid, Record<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (image, mut depth) = (self.image, 0);
        let mut tree = Tree { is_table, leaf_depth: None, latest: None };
        let root = u32::try_from(root_page)
            .map_err(|_| image.corrupt(1, format!("a table has root page {root_page}")))?;
        self.descend(root, 0, &mut tree)?;
        loop {
            let Level { page, next_cell } = &mut self.levels[depth];
            let (index, number) = (std::mem::replace(next_cell, *next_cell + 1), page.number);
            let (cell, is_leaf) = (page.cells.get(index).copied(), page.is_leaf);
            if let (Some(cell), true) = (cell, is_leaf) {
                tree.pass(cell.rowid, true).map_err(|cause| image.corrupt(number, cause))?;
                let (rowid, payload) = (Rowid(cell.rowid), self.payload(depth, cell)?);
                let record = Record::parse(payload).map_err(|cause| match is_table {
                    true => image.corrupt_row(number, rowid, cause),
                    false => image.corrupt(number, format!("a key: {cause}")),
                })?;
                visit(rowid, record)?;
            } else if !is_leaf && index <= page.cells.len() {
                let child = page.child(index);
                // The cell before divides the subtree that was just left from this one.
                if let Some(divider) = index.checked_sub(1).map(|before| page.cells[before]) {
                    tree.pass(divider.rowid, false)
                        .map_err(|cause| image.corrupt(number, cause))?;
                    if !is_table {
                        Record::parse(self.payload(depth, divider)?)
                            .map_err(|cause| image.corrupt(number, format!("a key: {cause}")))?;
                    }
                }
                depth += 1;
                self.descend(child, depth, &mut tree)?;
            } else if depth == 0 {
                return Ok(());
            } else {
                depth -= 1;
            }
        }
    }

    fn descend(&mut self, number: u32, depth: usize, tree: &mut Tree) -> Result<(), HistoryError> {
        let image = self.image;
        if self.levels[..depth].iter().any(|level| level.page.number == number) {
            return Err(image.corrupt(number, "it is its own ancestor"));
        }
        if depth >= image.depth_limit {
            return Err(image.too_deep(number));
        }
        if self.levels.len() == depth {
            self.levels.push(Level::default());
        }
        self.claim(number)?;
        let Level { page, next_cell } = &mut self.levels[depth];
        *next_cell = 0;
        image.read_tree_page(number, page)?;
        image.require_kind(page, tree.is_table)?;
        if page.is_leaf && *tree.leaf_depth.get_or_insert(depth) != depth {
            let cause = "it is not as deep as the other leaves of its b-tree";
            return Err(image.corrupt(number, cause));
        }
        Ok(())
    }

    #[inline]
    fn payload(&mut self, depth: usize, cell: Cell) -> Result<&[u8], HistoryError> {
        if u64::from(cell.local_len) < cell.payload_len {
            let (image, used) = (self.image, &mut self.used);
            image.gather(&self.levels[depth].page, cell, &mut self.row, |number| {
                claim(image, used, number)
            })?;
            return Ok(&self.row);
        }
        Ok(&self.levels[depth].page.bytes[cell.payload_at as usize..][..cell.local_len as usize])
    }

    /// Notes a page as used.
    fn claim(&mut self, number: u32) -> Result<(), HistoryError> {
        claim(self.image, &mut self.used, number)
    }

    /// Checks that no page of the pass so far belongs to the schema or is the root of one of `others`.
    pub fn check_apart_from<'e>(
        &mut self,
        others: impl Iterator<Item = &'e SchemaEntry>,
    ) -> Result<(), HistoryError> {
        self.walk(1, true, |_, _| Ok::<_, HistoryError>(()))?;
        others
            .filter(|entry| entry.root_page > 0)
            .try_for_each(|entry| self.claim(u32::try_from(entry.root_page).unwrap_or(0)))
    }

    /// Checks the list of free pages, and that the pass so far has used none of them.
    pub fn check_free_pages(&mut self) -> Result<(), HistoryError> {
        let (image, mut page) = (self.image, Vec::new());
        let (mut trunk, mut count) = (word(&image.header, header::FIRST_FREE_TRUNK), 0u64);
        while trunk != 0 {
            self.claim(trunk)?;
            image.read_page(trunk, &mut page)?;
            let leaves = word(&page, 4) as usize;
            if leaves > page.len() / 4 - 2 {
                return Err(image.corrupt(trunk, "it lists more free pages than fit in it"));
            }
            (0..leaves).try_for_each(|leaf| self.claim(word(&page, 8 + 4 * leaf)))?;
            (trunk, count) = (word(&page, 0), count + 1 + leaves as u64);
        }
        let stated = word(&image.header, header::FREE_PAGE_COUNT);
        if u64::from(stated) != count {
            let cause =
                format!("its header counts {stated} free pages, and their list has {count}");
            return Err(image.corrupt(1, cause));
        }
        Ok(())
    }

    /// Checks all that the pass has not reached: the trees for which `is_done` says no, and the free pages. Then
    /// every page has to be accounted for.
    pub fn check_rest(
        mut self,
        base: &Base,
        is_done: impl Fn(&SchemaEntry) -> bool,
    ) -> Result<(), HistoryError> {
        self.check_apart_from(std::iter::empty())?;
        let mut trees = base.schema.iter().filter(|entry| entry.root_page != 0 && !is_done(entry));
        trees.try_for_each(|entry| self.check(entry))?;
        self.check_free_pages()?;
        self.account_for_pages()
    }

    /// Checks that the pass has used each page, but for those that the header sets aside.
    fn account_for_pages(&self) -> Result<(), HistoryError> {
        let Self { image, used, .. } = self;
        let field = |at| word(&image.header, at);
        if field(header::INCREMENTAL_VACUUM) != 0 && field(header::AUTO_VACUUM) == 0 {
            let cause = "its header has incremental vacuuming on, and vacuuming off";
            return Err(image.corrupt(1, cause));
        }
        // The engine goes by the header's count, and may leave unused pages beyond it.
        let stated = field(header::PAGE_COUNT);
        let count = if stated == 0 { image.page_count } else { stated };
        let lock_page = header::lock_page(image.page_size());
        let is_pointer_map = |page| header::is_pointer_map(&image.header, image.usable_len, page);
        let is_reserved = |number| {
            number == lock_page
                || is_pointer_map(number)
                || (number == lock_page + 1 && is_pointer_map(lock_page))
        };
        if let Some(number) = (1..=count).find(|&it| !used.contains(it) && !is_reserved(it)) {
            image.require_page(number)?;
            return Err(image.corrupt(number, "no table, index or list of free pages has it"));
        }
        if let Some(number) = (1..=count).find(|&it| used.contains(it) && is_reserved(it)) {
            return Err(image.corrupt(number, "it is in use, and the header reserves it"));
        }
        if let Some(number) = (count..=image.page_count).skip(1).find(|&it| used.contains(it)) {
            let cause = format!("it is in use, and the header counts only {count} pages");
            return Err(image.corrupt(number, cause));
        }
        Ok(())
    }
}

fn claim(image: &DatabaseImage, used: &mut PageNumbers, number: u32) -> Result<(), HistoryError> {
    image.require_page(number)?;
    if used.insert(number) { Ok(()) } else { Err(image.corrupt(number, "it is used twice")) }
}

impl DatabaseImage {
    /// Checks every table and index, and the list of free pages. No restore gives out a database that fails this.
    pub fn check_structure(&self) -> Result<(), HistoryError> {
        let (base, mut walk) = (self.base()?, self.walk());
        let mut trees = base.schema.iter().filter(|entry| entry.root_page != 0);
        trees.try_for_each(|entry| walk.check(entry))?;
        walk.check_free_pages()
    }

    /// Checks the structure of an image that may have failed to open. One in UTF-16 cannot be read, and passes.
    pub fn check_if_readable(opened: Result<Self, HistoryError>) -> Result<(), HistoryError> {
        match opened {
            Err(error) if error.kind() == crate::ErrorKind::Unsupported => Ok(()),
            opened => opened?.check_structure(),
        }
    }

    pub(super) fn read_tree_page(&self, number: u32, page: &mut Page) -> Result<(), HistoryError> {
        page.number = number;
        self.read_page(number, &mut page.bytes)?;
        page.parse().map_err(|cause| self.corrupt(number, cause))
    }

    #[inline]
    pub(super) fn require_kind(&self, page: &Page, is_table: bool) -> Result<(), HistoryError> {
        if page.is_table != is_table {
            let cause = "a table has the page of an index, or an index that of a table";
            return Err(self.corrupt(page.number, cause));
        }
        Ok(())
    }

    /// Puts a payload together in `row`, from its cell and its overflow pages.
    pub(super) fn gather(
        &self,
        page: &Page,
        cell: Cell,
        row: &mut Vec<u8>,
        mut claim: impl FnMut(u32) -> Result<(), HistoryError>,
    ) -> Result<(), HistoryError> {
        let (rowid, mut overflow_page) = (Rowid(cell.rowid), Vec::new());
        let (number, length) = (page.number, cell.payload_len);
        let corrupt = |fault| self.corrupt(number, format!("row {rowid} {fault}")).in_row(rowid);
        if length > self.byte_len() {
            return Err(corrupt("is longer than the file"));
        }
        if length > self.row_limit {
            let limit = self.row_limit;
            let cause = format!("row {rowid} on page {number} is over the limit of {limit} bytes");
            let remedy = "raise the limit in the library's options";
            let error = HistoryError::unsupported(&self.path, cause, remedy);
            return Err(error.on_page(number).in_row(rowid));
        }
        let (local, rest) =
            page.bytes[cell.payload_at as usize..].split_at(cell.local_len as usize);
        row.clear();
        row.try_reserve_exact(length as usize)
            .map_err(|cause| HistoryError::io(&self.path)(cause.into()))?;
        row.extend_from_slice(local);
        let mut next = if row.len() as u64 == length { 0 } else { word(rest, 0) };
        while let missing @ 1.. = length as usize - row.len() {
            claim(next)?;
            self.read_page(next, &mut overflow_page)?;
            next = word(&overflow_page, 0);
            row.extend_from_slice(&overflow_page[4..overflow_page.len().min(4 + missing)]);
        }
        if next != 0 {
            return Err(corrupt("has more overflow pages than it needs"));
        }
        Ok(())
    }

    pub(super) fn too_deep(&self, number: u32) -> HistoryError {
        let cause = format!("its b-tree is deeper than the limit of {} levels", self.depth_limit);
        self.corrupt(number, cause)
    }

    #[cold]
    pub(super) fn corrupt_row(&self, page: u32, rowid: Rowid, cause: impl Display) -> HistoryError {
        self.corrupt(page, format!("row {rowid}: {cause}")).in_row(rowid)
    }
}

impl Tree {
    /// Checks the order of rowids: a row's is above all before it, and a divider may repeat the row before it.
    #[inline]
    fn pass(&mut self, rowid: i64, is_row: bool) -> Result<(), String> {
        match self.latest.replace(rowid) {
            Some(latest) if self.is_table && (latest > rowid || (latest == rowid && is_row)) => {
                Err(format!("rowid {rowid} is out of order"))
            }
            _ => Ok(()),
        }
    }
}
