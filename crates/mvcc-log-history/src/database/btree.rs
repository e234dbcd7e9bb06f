//! Walks a table b-tree in rowid order, holding one page for each level.

use mvcc_log_format::{DatabaseHeader, Record, Rowid, varint};

use super::DatabaseImage;
use super::wal::word;
use crate::HistoryError;

const INTERIOR: u8 = 5;
const LEAF: u8 = 13;

struct Page {
    number: u32,
    bytes: Vec<u8>,
    is_leaf: bool,
    /// Where the page's header starts: after the database header on page 1.
    header_at: usize,
    cell_count: usize,
    next_cell: usize,
}

impl Page {
    fn cell(&self, index: usize) -> Option<&[u8]> {
        let pointers_at = self.header_at + if self.is_leaf { 8 } else { 12 };
        let pointer = self.bytes.get(pointers_at + 2 * index..)?.first_chunk()?;
        let start = usize::from(u16::from_be_bytes(*pointer));
        self.bytes.get(start..).filter(|_| start >= pointers_at + 2 * self.cell_count)
    }

    /// The next child of an interior page; the right-most one follows the cells.
    fn child(&self) -> Option<u32> {
        if self.next_cell == self.cell_count {
            return Some(word(&self.bytes, self.header_at + 8));
        }
        self.cell(self.next_cell).map(|cell| word(cell, 0))
    }
}

pub(crate) struct TableCursor<'a> {
    image: &'a DatabaseImage,
    path: Vec<Page>,
    spare: Vec<u8>,
    /// A row that goes on in overflow pages, put together.
    row: Vec<u8>,
    /// A sound tree uses no page twice, so running out of these means a cycle.
    pages_left: u32,
    previous: Option<Rowid>,
}

impl<'a> TableCursor<'a> {
    pub(crate) fn new(image: &'a DatabaseImage, root_page: i64) -> Result<Self, HistoryError> {
        let mut cursor = Self {
            image,
            path: Vec::new(),
            spare: Vec::new(),
            row: Vec::new(),
            pages_left: image.page_count,
            previous: None,
        };
        let root = u32::try_from(root_page)
            .map_err(|_| image.corrupt(1, format!("a table has root page {root_page}")))?;
        cursor.descend(root)?;
        Ok(cursor)
    }

    pub(crate) fn next_row(&mut self) -> Result<Option<(Rowid, Record<'_>)>, HistoryError> {
        loop {
            let Some(page) = self.path.last_mut() else { return Ok(None) };
            if page.next_cell >= page.cell_count + usize::from(!page.is_leaf) {
                self.spare = std::mem::take(&mut page.bytes);
                self.path.pop();
            } else if page.is_leaf {
                page.next_cell += 1;
                return self.read_cell().map(Some);
            } else {
                let child = page
                    .child()
                    .ok_or_else(|| self.image.corrupt(page.number, "a cell is outside the page"))?;
                page.next_cell += 1;
                self.descend(child)?;
            }
        }
    }

    fn descend(&mut self, number: u32) -> Result<(), HistoryError> {
        let image = self.image;
        if self.path.iter().any(|page| page.number == number) {
            return Err(image.corrupt(number, "it is its own ancestor"));
        }
        if self.path.len() >= image.depth_limit {
            return Err(image.corrupt(
                number,
                format!("its b-tree is deeper than the limit of {} levels", image.depth_limit),
            ));
        }
        let mut bytes = std::mem::take(&mut self.spare);
        visit(image, &mut self.pages_left, number, &mut bytes)?;
        let header_at = if number == 1 { DatabaseHeader::LEN } else { 0 };
        let is_leaf = match bytes[header_at] {
            LEAF => true,
            INTERIOR => false,
            other => return Err(image.corrupt(number, format!("a table's page has type {other}"))),
        };
        let cell_count =
            usize::from(u16::from_be_bytes([bytes[header_at + 3], bytes[header_at + 4]]));
        self.path.push(Page { number, bytes, is_leaf, header_at, cell_count, next_cell: 0 });
        Ok(())
    }

    fn read_cell(&mut self) -> Result<(Rowid, Record<'_>), HistoryError> {
        let (image, page) = (self.image, &self.path[self.path.len() - 1]);
        let outside = || image.corrupt(page.number, "a cell is outside the page");
        let (length, rest) =
            page.cell(page.next_cell - 1).and_then(varint::parse).ok_or_else(outside)?;
        let (rowid, rest) = varint::parse(rest).ok_or_else(outside)?;
        let rowid = Rowid(rowid as i64);
        if self.previous.replace(rowid) >= Some(rowid) {
            return Err(image.corrupt(page.number, format!("rowid {rowid} is out of order")));
        }
        let (mut payload, rest) =
            rest.split_at_checked(local_len(length, image.usable_len)).ok_or_else(outside)?;
        if (payload.len() as u64) < length {
            if length > u64::from(self.pages_left) * image.usable_len as u64 + payload.len() as u64
            {
                return Err(
                    image.corrupt(page.number, format!("row {rowid} is longer than the file"))
                );
            }
            if length > image.row_limit {
                let cause = format!(
                    "row {rowid} on page {} is over the limit of {} bytes",
                    page.number, image.row_limit
                );
                let error = HistoryError::unsupported(
                    &image.path,
                    cause,
                    "raise the limit in the library's options",
                );
                return Err(error.on_page(page.number).in_row(rowid));
            }
            self.row.clear();
            self.row
                .try_reserve_exact(length as usize)
                .map_err(|cause| HistoryError::io(&image.path)(cause.into()))?;
            self.row.extend_from_slice(payload);
            let mut next = word(rest, 0);
            while let missing @ 1.. = length as usize - self.row.len() {
                visit(image, &mut self.pages_left, next, &mut self.spare)?;
                next = word(&self.spare, 0);
                self.row.extend_from_slice(&self.spare[4..self.spare.len().min(4 + missing)]);
            }
            payload = &self.row;
        }
        let record = Record::parse(payload)
            .map_err(|cause| image.corrupt(page.number, format!("row {rowid}: {cause}")))?;
        Ok((rowid, record))
    }
}

fn visit(
    image: &DatabaseImage,
    pages_left: &mut u32,
    number: u32,
    bytes: &mut Vec<u8>,
) -> Result<(), HistoryError> {
    *pages_left = pages_left
        .checked_sub(1)
        .ok_or_else(|| image.corrupt(number, "a table uses more pages than the file has"))?;
    image.read_page(number, bytes)
}

/// How much of a payload SQLite keeps on the leaf.
fn local_len(payload_len: u64, usable_len: usize) -> usize {
    let usable = usable_len as u64;
    let (most, least) = (usable - 35, (usable - 12) * 32 / 255 - 23);
    if payload_len <= most {
        return payload_len as usize;
    }
    let filling = least + (payload_len - least) % (usable - 4);
    (if filling <= most { filling } else { least }) as usize
}
