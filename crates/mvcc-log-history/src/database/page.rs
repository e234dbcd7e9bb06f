//! One b-tree page, checked as strictly as SQLite's `quick_check` does: every byte has exactly one use.

use mvcc_log_format::{DatabaseHeader, varint};

use super::wal::{half_word, word};

const INDEX_INTERIOR: u8 = 2;
const TABLE_INTERIOR: u8 = 5;
const INDEX_LEAF: u8 = 10;
const TABLE_LEAF: u8 = 13;
/// A cell takes at least the room of a free block, which it may become.
const MIN_CELL_LEN: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) is_table: bool,
    pub(crate) is_leaf: bool,
}

impl Kind {
    /// By the first byte of a page's header.
    pub(crate) fn of(first: u8) -> Option<Self> {
        let is_table = matches!(first, TABLE_INTERIOR | TABLE_LEAF);
        let is_leaf = matches!(first, INDEX_LEAF | TABLE_LEAF);
        (is_table || is_leaf || first == INDEX_INTERIOR).then_some(Self { is_table, is_leaf })
    }
}

/// Where a cell's parts are in its page.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cell {
    /// The page to its left; 0 in a leaf.
    pub(crate) child: u32,
    /// 0 in an index.
    pub(crate) rowid: i64,
    pub(crate) payload_len: u64,
    pub(crate) payload_at: u32,
    /// How much of the payload is here. If that is not all, the first overflow page's number follows.
    pub(crate) local_len: u32,
}

#[derive(Default)]
pub(super) struct Page {
    pub(super) number: u32,
    pub(super) bytes: Vec<u8>,
    pub(super) is_table: bool,
    pub(super) is_leaf: bool,
    pub(super) cells: Vec<Cell>,
    /// The child after the last cell; 0 in a leaf.
    right_child: u32,
    /// The start and end of each cell and free block.
    extents: Vec<(u32, u32)>,
}

impl Page {
    /// Parses `bytes`; the error says what is wrong with them.
    pub(super) fn parse(&mut self) -> Result<(), String> {
        let header_at = if self.number == 1 { DatabaseHeader::LEN } else { 0 };
        let first = self.bytes[header_at];
        let kind = Kind::of(first).ok_or_else(|| format!("a b-tree page has type {first}"))?;
        (self.is_table, self.is_leaf) = (kind.is_table, kind.is_leaf);
        self.right_child = if self.is_leaf { 0 } else { word(&self.bytes, header_at + 8) };
        let pointers_at = header_at + if self.is_leaf { 8 } else { 12 };
        let cell_count = half_word(&self.bytes, header_at + 3);
        let contents_at = match half_word(&self.bytes, header_at + 5) {
            0 => 65_536,
            offset => offset,
        };
        if pointers_at + 2 * cell_count > contents_at || contents_at > self.bytes.len() {
            return Err(format!("its {cell_count} cells do not fit it"));
        }
        self.cells.clear();
        self.extents.clear();
        for index in 0..cell_count {
            let start = half_word(&self.bytes, pointers_at + 2 * index);
            let (cell, end) =
                cell_at(&self.bytes, kind, start).ok_or("a cell is outside the page")?;
            self.cells.push(cell);
            self.extents.push((start as u32, end as u32));
        }
        self.list_free_blocks(half_word(&self.bytes, header_at + 1))?;
        self.account_for_bytes(contents_at, self.bytes[header_at + 7].into())
    }

    /// The page to the left of the cell at `index`, or after the last one.
    #[inline]
    pub(super) fn child(&self, index: usize) -> u32 {
        self.cells.get(index).map_or(self.right_child, |cell| cell.child)
    }

    fn list_free_blocks(&mut self, mut start: usize) -> Result<(), String> {
        while start != 0 {
            let (next, end) =
                (half_word(&self.bytes, start), start + half_word(&self.bytes, start + 2));
            if end < start + MIN_CELL_LEN || end > self.bytes.len() || (1..end).contains(&next) {
                return Err(format!("the free block at byte {start} is out of place"));
            }
            self.extents.push((start as u32, end as u32));
            start = next;
        }
        Ok(())
    }

    /// The header counts the bytes between cells and free blocks. So a lost cell shows, as does one that has moved.
    fn account_for_bytes(&mut self, contents_at: usize, fragments: usize) -> Result<(), String> {
        self.extents.sort_unstable();
        let (mut reached, mut unused) = (contents_at, 0);
        for &(start, end) in &self.extents {
            unused += (start as usize)
                .checked_sub(reached)
                .ok_or_else(|| format!("byte {start} has two uses"))?;
            reached = end as usize;
        }
        unused += self.bytes.len() - reached;
        if unused != fragments {
            return Err(format!(
                "{unused} of its bytes belong to no cell, and its header says {fragments}"
            ));
        }
        Ok(())
    }
}

/// The cell that starts here in the usable bytes of a page, and its end.
#[inline]
pub(crate) fn cell_at(bytes: &[u8], kind: Kind, start: usize) -> Option<(Cell, usize)> {
    let mut rest = bytes.get(start..)?;
    let (mut child, mut payload_len, mut rowid) = (0, 0, 0);
    if !kind.is_leaf {
        (child, rest) = (word(rest, 0), rest.get(4..)?);
    }
    if kind.is_leaf || !kind.is_table {
        (payload_len, rest) = varint::parse(rest)?;
    }
    if kind.is_table {
        (rowid, rest) = varint::parse(rest)?;
    }
    let (payload_at, local_len) =
        (bytes.len() - rest.len(), local_len(bytes.len() as u64, kind, payload_len));
    let pointer_len = if (local_len as u64) < payload_len { 4 } else { 0 };
    let end = (payload_at + local_len + pointer_len).max(start + MIN_CELL_LEN);
    let (payload_at, local_len) = (payload_at as u32, local_len as u32);
    let cell = Cell { child, rowid: rowid as i64, payload_len, payload_at, local_len };
    (end <= bytes.len()).then_some((cell, end))
}

/// How much of a payload SQLite keeps in the cell.
#[inline]
fn local_len(usable: u64, kind: Kind, payload_len: u64) -> usize {
    let most = if kind.is_table { usable - 35 } else { (usable - 12) * 64 / 255 - 23 };
    if payload_len <= most {
        return payload_len as usize;
    }
    let least = (usable - 12) * 32 / 255 - 23;
    let filling = least + (payload_len - least) % (usable - 4);
    (if filling <= most { filling } else { least }) as usize
}

/// A set of page numbers.
#[derive(Debug, Default)]
pub(crate) struct PageNumbers(Vec<u64>);

impl PageNumbers {
    /// `false` if it was there already.
    pub(crate) fn insert(&mut self, number: u32) -> bool {
        let was_absent = !self.contains(number);
        let index = number as usize / 64;
        if self.0.len() <= index {
            self.0.resize(index + 1, 0);
        }
        self.0[index] |= 1 << (number % 64);
        was_absent
    }

    pub(crate) fn contains(&self, number: u32) -> bool {
        self.0.get(number as usize / 64).is_some_and(|bits| bits >> (number % 64) & 1 == 1)
    }
}
