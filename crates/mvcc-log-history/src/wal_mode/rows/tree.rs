//! Table b-trees on one side of a commit, read only as far as a comparison needs.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use mvcc_log_crypto::Sealer;
use mvcc_log_format::DatabaseHeader;

use crate::HistoryError;
use crate::database::page::{Cell, Kind, cell_at};
use crate::database::wal::{half_word, word};
use crate::wal_mode::delta::differ;
use crate::wal_mode::pages::{Overlay, Page, PageSet};

/// So many pages of the image are kept in memory.
const CACHED_LEN: usize = 8 << 20;

/// What both sides share.
pub(super) struct Shared {
    pub(super) sealer: Option<Sealer>,
    pub(super) depth_limit: usize,
    pub(super) row_limit: u64,
    pub(super) cached: RefCell<HashMap<u32, Page>>,
}

/// The database before a commit, or with `written` after it.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub(super) path: &'a Path,
    pub(super) shared: &'a Shared,
    pub(super) pages: &'a PageSet,
    pub(super) written: Option<&'a Overlay>,
    pub(super) page_count: u32,
    pub(super) usable_len: usize,
}

/// A page of a b-tree.
#[derive(Clone)]
pub(super) struct Node {
    page: Page,
    pub(super) number: u32,
    pub(super) kind: Kind,
    pub(super) len: usize,
    usable_len: usize,
    header_at: usize,
}

impl Node {
    /// Where the cells of a leaf start, from this one on.
    fn starts(&self, index: usize) -> &[[u8; 2]] {
        let list = self.page[self.header_at + 8..].as_chunks().0;
        list.get(index..self.len).unwrap_or_default()
    }

    #[inline]
    fn cell(&self, index: usize) -> Option<Cell> {
        let pointer = self.header_at + if self.kind.is_leaf { 8 } else { 12 } + 2 * index;
        let start = u16::from_be_bytes(*self.page.get(pointer..)?.first_chunk()?);
        cell_at(&self.page[..self.usable_len], self.kind, start.into()).map(|(cell, _)| cell)
    }

    /// A rowid whose search leads through this node, if it is in a table at all.
    pub(super) fn key(&self) -> Option<i64> {
        self.cell(0).filter(|_| self.len > 0 && self.kind.is_table).map(|cell| cell.rowid)
    }

    /// The part of a cell's payload that is here, and the page on which it goes on.
    pub(super) fn local(&self, cell: &Cell) -> (&[u8], Option<u32>) {
        let (local, rest) = self.page[cell.payload_at as usize..].split_at(cell.local_len as usize);
        (local, (u64::from(cell.local_len) < cell.payload_len).then(|| word(rest, 0)))
    }
}

impl Side<'_> {
    #[cold]
    pub(super) fn corrupt(&self, page: u32, cause: impl std::fmt::Display) -> HistoryError {
        HistoryError::corrupt_page(self.path, page, cause, "restore to an earlier point")
    }

    /// A page, decrypted.
    pub(super) fn page(&self, number: u32) -> Result<Page, HistoryError> {
        if !(1..=self.page_count).contains(&number) {
            return Err(self.corrupt(number, "it is referred to, but the file has no such page"));
        }
        let mut page = self.stored(number).map_err(HistoryError::io(self.path))?;
        if let Some(sealer) = &self.shared.sealer {
            sealer
                .open_page(Arc::make_mut(&mut page), number)
                .map_err(|cause| self.corrupt(number, cause))?;
        }
        Ok(page)
    }

    fn stored(&self, number: u32) -> std::io::Result<Page> {
        for overlay in self.written.into_iter().chain([&self.pages.overlay]) {
            if let Some(page) = overlay.get(number)? {
                return Ok(page);
            }
        }
        let mut cached = self.shared.cached.borrow_mut();
        if let Some(page) = cached.get(&number) {
            return Ok(page.clone());
        }
        if cached.len() * self.pages.page_size > CACHED_LEN {
            cached.clear();
        }
        self.pages.in_image(number).inspect(|page| _ = cached.insert(number, page.clone()))
    }

    /// `None` for a page of no b-tree.
    pub(super) fn as_node(&self, number: u32, page: Page) -> Option<Node> {
        let header_at = if number == 1 { DatabaseHeader::LEN } else { 0 };
        let (kind, len) = (Kind::of(page[header_at])?, half_word(&page, header_at + 3));
        Some(Node { page, number, kind, len, usable_len: self.usable_len, header_at })
    }

    pub(super) fn table_node(&self, number: u32) -> Result<Node, HistoryError> {
        let node = self.as_node(number, self.page(number)?).filter(|node| node.kind.is_table);
        node.ok_or_else(|| self.corrupt(number, "a table has it, and it is no page of a table"))
    }

    pub(super) fn cell(&self, node: &Node, index: usize) -> Result<Cell, HistoryError> {
        node.cell(index).ok_or_else(|| self.corrupt(node.number, "a cell is outside the page"))
    }

    /// The child left of a cell, or after the last.
    pub(super) fn child(&self, node: &Node, index: usize) -> Result<u32, HistoryError> {
        if index < node.len {
            self.cell(node, index).map(|cell| cell.child)
        } else {
            Ok(word(&node.page, node.header_at + 8))
        }
    }

    /// The first cell whose rowid is not less.
    fn search(&self, node: &Node, rowid: i64) -> Result<usize, HistoryError> {
        let (mut low, mut high) = (0, node.len);
        while low < high {
            let middle = low.midpoint(high);
            if self.cell(node, middle)?.rowid < rowid {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }

    /// Searches for `rowid` until it comes to the page `goal` or to a leaf. `path` gets the pages on the way, that one too.
    pub(super) fn descend(
        &self,
        root: u32,
        rowid: i64,
        goal: u32,
        path: &mut Vec<u32>,
    ) -> Result<(), HistoryError> {
        path.clear();
        let mut number = root;
        while path.len() < self.shared.depth_limit {
            path.push(number);
            if number == goal {
                return Ok(());
            }
            let node = self.table_node(number)?;
            if node.kind.is_leaf {
                return Ok(());
            }
            number = self.child(&node, self.search(&node, rowid)?)?;
        }
        Err(self.corrupt(root, "its b-tree is too deep"))
    }

    pub(super) fn find(&self, root: u32, rowid: i64) -> Result<Option<(Node, Cell)>, HistoryError> {
        let mut path = Vec::new();
        self.descend(root, rowid, 0, &mut path)?;
        let leaf = self.table_node(path[path.len() - 1])?;
        let index = self.search(&leaf, rowid)?;
        let cell = (index < leaf.len).then(|| self.cell(&leaf, index)).transpose()?;
        Ok(cell.filter(|cell| cell.rowid == rowid).map(|cell| (leaf, cell)))
    }

    /// The pages under `root` in key order, as far down as `is_opened` lets interior ones be replaced by their children.
    pub(super) fn frontier(
        &self,
        root: u32,
        is_opened: &dyn Fn(u32) -> bool,
        out: &mut Vec<u32>,
    ) -> Result<(), HistoryError> {
        let (mut waiting, mut visited) = (vec![root], 0);
        while let Some(number) = waiting.pop() {
            visited += 1;
            if visited + waiting.len().max(out.len()) > 2 * self.page_count as usize {
                return Err(self.corrupt(root, "a page of its b-tree is used twice"));
            }
            let node = is_opened(number).then(|| self.table_node(number)).transpose()?;
            let Some(interior) = node.filter(|node| !node.kind.is_leaf) else {
                out.push(number);
                continue;
            };
            for index in (0..=interior.len).rev() {
                waiting.push(self.child(&interior, index)?);
            }
        }
        Ok(())
    }

    /// Puts a cell's payload together in `row`, and shows each of its overflow pages to `note`.
    pub(super) fn gather(
        &self,
        node: &Node,
        cell: &Cell,
        row: &mut Vec<u8>,
        mut note: impl FnMut(u32),
    ) -> Result<(), HistoryError> {
        let (local, next) = node.local(cell);
        local.clone_into(row);
        let file_len = u64::from(self.page_count) * self.usable_len as u64;
        if cell.payload_len > self.shared.row_limit.min(file_len) {
            let cause = format!("row {} is longer than the file, or than the limit", cell.rowid);
            return Err(self.corrupt(node.number, cause));
        }
        let mut next = next.unwrap_or(0);
        while let missing @ 1.. = cell.payload_len as usize - row.len() {
            let page = self.page(next)?;
            note(std::mem::replace(&mut next, word(&page, 0)));
            row.extend_from_slice(&page[4..self.usable_len.min(4 + missing)]);
        }
        Ok(())
    }

    /// Visits the cells of a whole table.
    pub(super) fn for_each_cell(
        &self,
        root: u32,
        mut visit: impl FnMut(&Node, &Cell) -> Result<(), HistoryError>,
    ) -> Result<(), HistoryError> {
        let mut leaves = Vec::new();
        self.frontier(root, &|_| true, &mut leaves)?;
        let mut cells = Cells::of(*self, &leaves);
        while let Some((node, cell)) = cells.peek()? {
            visit(node, &cell)?;
            cells.pass();
        }
        Ok(())
    }
}

/// The cells of some leaves, in order.
pub(super) struct Cells<'a> {
    side: Side<'a>,
    leaves: std::slice::Iter<'a, u32>,
    leaf: Option<Node>,
    index: usize,
    passed: Option<i64>,
    next: Option<Cell>,
}

impl<'a> Cells<'a> {
    pub(super) fn of(side: Side<'a>, leaves: &'a [u32]) -> Self {
        Self { side, leaves: leaves.iter(), leaf: None, index: 0, passed: None, next: None }
    }

    #[inline]
    pub(super) fn peek(&mut self) -> Result<Option<(&Node, Cell)>, HistoryError> {
        while self.next.is_none() {
            match self.leaf.as_ref().filter(|leaf| self.index < leaf.len) {
                Some(leaf) => {
                    let cell = self.side.cell(leaf, self.index)?;
                    if !leaf.kind.is_leaf || self.passed.replace(cell.rowid) >= Some(cell.rowid) {
                        let cause = format!("rowid {} is out of order", cell.rowid);
                        return Err(self.side.corrupt(leaf.number, cause));
                    }
                    self.next = Some(cell);
                }
                None => {
                    let Some(&number) = self.leaves.next() else { return Ok(None) };
                    (self.leaf, self.index) = (Some(self.side.table_node(number)?), 0);
                }
            }
        }
        Ok(self.leaf.as_ref().zip(self.next))
    }

    pub(super) fn pass(&mut self) {
        (self.next, self.index) = (None, self.index + 1);
    }

    /// Where both stand in versions of one leaf, passes the cells that lie in the same place and in unchanged bytes.
    /// Most commits change one cell of a leaf, so this saves reading the others.
    pub(super) fn pass_unchanged(&mut self, other: &mut Self, changed: &mut ChangedParts) {
        let (Some(old), Some(new)) = (&self.leaf, &other.leaf) else { return };
        if old.number != new.number || old.usable_len != new.usable_len {
            return;
        }
        if changed.page != old.number {
            *changed = ChangedParts::between(old, new);
        }
        let is_unchanged = |(start, other): &(&[u8; 2], &[u8; 2])| {
            start == other && changed.spares(&old.page, u16::from_be_bytes(**start).into())
        };
        let starts = old.starts(self.index).iter().zip(new.starts(other.index));
        let count = starts.take_while(is_unchanged).count();
        (self.index, other.index) = (self.index + count, other.index + count);
    }
}

/// Which of a leaf's 64 equal parts differ between two versions.
#[derive(Default)]
pub(super) struct ChangedParts {
    page: u32,
    bits: u64,
}

impl ChangedParts {
    fn between(old: &Node, new: &Node) -> Self {
        let part_len = old.page.len() / 64;
        let parts = old.page.chunks_exact(part_len).zip(new.page.chunks_exact(part_len));
        let bits = parts.rfold(0, |bits, (old, new)| bits << 1 | u64::from(differ(old, new)));
        Self { page: old.number, bits }
    }

    /// Whether the cell at `start` is short and lies wholly in unchanged parts.
    fn spares(&self, page: &[u8], start: usize) -> bool {
        /// Its length, its rowid and the number of an overflow page.
        const MOST_OVERHEAD: usize = 2 + 9 + 4;
        let payload_len = match page.get(start..) {
            Some(&[len @ ..0x80, ..]) => usize::from(len),
            Some(&[high, low @ ..0x80, ..]) => usize::from(high & 0x7f) << 7 | usize::from(low),
            _ => return false,
        };
        let shift = page.len().trailing_zeros() - 6;
        let (first, last) =
            (start >> shift, ((start + payload_len + MOST_OVERHEAD) >> shift).min(63));
        self.bits << (63 - last) >> (63 - last + first) == 0
    }
}
