//! Pages that lie over an image, as the database stores them.

use std::io::{self, Read};
use std::sync::Arc;

use foldhash::HashMap;
use mvcc_log_reader::ReadAt;

use crate::archive::CHUNK_LEN;
use crate::database::header::lock_page;
use crate::temporary::{Temporary, WriteAt};
use crate::{ChangedPages, DatabaseImage, HistoryError};

/// An overlay keeps so much in memory, and the rest in a temporary file.
const MEMORY_LEN: usize = 20 << 20;
const FRUGAL_LEN: usize = 1 << 20;

pub(crate) type Page = Arc<[u8]>;

/// Consecutive pages of a database that has `page_count`.
#[derive(Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct PageRun {
    pub first: u32,
    pub page_size: usize,
    pub page_count: u32,
    pub bytes: Vec<u8>,
}

impl PageRun {
    /// Reads as many pages from `first` on as fit a chunk.
    pub fn read(image: &DatabaseImage, first: u32) -> Result<Self, HistoryError> {
        let (page_size, page_count) = (image.page_size(), image.page_count());
        let count = (page_count.saturating_sub(first - 1) as usize).min(CHUNK_LEN / page_size);
        let mut bytes = vec![0; count * page_size];
        image.read_run(first, &mut bytes)?;
        Ok(Self { first, page_size, page_count, bytes })
    }

    /// The page after these, unless they are the last.
    pub fn next(&self) -> Option<u32> {
        let count = (self.bytes.len() / self.page_size) as u32;
        self.first.checked_add(count).filter(|&next| next <= self.page_count)
    }

    /// Each page with its number.
    pub fn pages(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (self.first..=u32::MAX).zip(self.bytes.chunks_exact(self.page_size))
    }
}

#[derive(Clone)]
enum Slot {
    Memory(Page),
    Spilled(Arc<Temporary>, u64),
}

/// Some pages by their numbers. Later changes do not reach a clone.
#[derive(Clone, Default)]
pub(crate) struct Overlay {
    slots: HashMap<u32, Slot>,
    page_size: usize,
    /// The file for the pages that do not fit in memory. It only grows, since clones share it.
    spill: Option<Arc<Temporary>>,
    is_frugal: bool,
}

impl Overlay {
    /// One that keeps little in memory, for pages that are seldom read.
    pub(crate) fn frugal() -> Self {
        Self { is_frugal: true, ..Self::default() }
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.slots.len() * self.page_size
    }

    pub(crate) fn contains(&self, number: u32) -> bool {
        self.slots.contains_key(&number)
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = u32> {
        self.slots.keys().copied()
    }

    pub(crate) fn sorted_numbers(&self) -> Vec<u32> {
        let mut numbers = Vec::from_iter(self.numbers());
        numbers.sort_unstable();
        numbers
    }

    pub(crate) fn get(&self, number: u32) -> io::Result<Option<Page>> {
        Ok(match self.slots.get(&number) {
            Some(Slot::Memory(page)) => Some(page.clone()),
            Some(Slot::Spilled(file, at)) => {
                let mut page = vec![0; self.page_size];
                file.read_fully_at(&mut page, *at)?;
                Some(page.into())
            }
            None => None,
        })
    }

    /// A page that can be changed where it is.
    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut [u8]> {
        match self.slots.get_mut(&number)? {
            Slot::Memory(page) => Arc::get_mut(page),
            Slot::Spilled(..) => None,
        }
    }

    pub(crate) fn insert(&mut self, number: u32, page: Page) -> io::Result<()> {
        self.page_size = page.len();
        let limit = if self.is_frugal { FRUGAL_LEN } else { MEMORY_LEN };
        let is_in_memory = || matches!(self.slots.get(&number), Some(Slot::Memory(_)));
        let slot = if self.byte_len() < limit || is_in_memory() {
            Slot::Memory(page)
        } else {
            let file = self.spill.take().map_or_else(|| Temporary::new(true).map(Arc::new), Ok)?;
            let (at, file) = (file.size()?, self.spill.insert(file));
            file.write_at(&page, at)?;
            Slot::Spilled(file.clone(), at)
        };
        self.slots.insert(number, slot);
        Ok(())
    }

    /// Moves the pages of `later` here.
    pub(crate) fn absorb(&mut self, later: &mut Self) -> io::Result<()> {
        for (number, slot) in later.slots.drain() {
            match slot {
                Slot::Memory(page) => self.insert(number, page)?,
                spilled => {
                    self.page_size = later.page_size;
                    self.slots.insert(number, spilled);
                }
            }
        }
        later.spill = None;
        Ok(())
    }

    /// Forgets the pages beyond a database's end.
    pub(crate) fn cut_to(&mut self, page_count: u32) {
        self.slots.retain(|&number, _| number <= page_count);
    }

    /// Follows a commit that has changed the database's size. SQLite never writes the page where its locks are.
    pub(crate) fn resize(&mut self, page_size: usize, from: u32, to: u32) -> io::Result<()> {
        let lock_page = lock_page(page_size);
        if to < from {
            self.cut_to(to);
        } else if from < lock_page && lock_page <= to && !self.contains(lock_page) {
            self.insert(lock_page, vec![0; page_size].into())?;
        }
        Ok(())
    }

    pub(crate) fn as_changes(&self, page_size: usize, page_count: u32) -> ChangedPages {
        let numbers = self.sorted_numbers();
        let bytes = Arc::new(InOrder { overlay: self.clone(), numbers: numbers.clone() });
        ChangedPages { page_size, page_count, numbers, bytes }
    }
}

/// An overlay's pages one after another.
struct InOrder {
    overlay: Overlay,
    numbers: Vec<u32>,
}

impl ReadAt for InOrder {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let page_size = self.overlay.page_size.max(1) as u64;
        let Some(&number) = self.numbers.get((offset / page_size) as usize) else { return Ok(0) };
        self.overlay
            .get(number)?
            .map_or(Ok(0), |page| (&page[(offset % page_size) as usize..]).read(buffer))
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.overlay.byte_len() as u64)
    }
}

/// A whole database file: an image, and the pages that were written since.
#[derive(Clone)]
pub(crate) struct PageSet {
    pub(crate) image: Arc<dyn ReadAt>,
    pub(crate) overlay: Overlay,
    pub(crate) page_size: usize,
    pub(crate) page_count: u32,
}

impl PageSet {
    pub(crate) fn get(&self, number: u32) -> io::Result<Page> {
        self.overlay.get(number)?.map_or_else(|| self.in_image(number), Ok)
    }

    /// A page that was never written is zeros, as in a file.
    pub(crate) fn in_image(&self, number: u32) -> io::Result<Page> {
        let mut page = vec![0; self.page_size];
        self.image.read_fully_at(&mut page, u64::from(number - 1) * self.page_size as u64)?;
        Ok(page.into())
    }
}

impl ReadAt for PageSet {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let (index, within) = (offset / self.page_size as u64, offset as usize % self.page_size);
        if index >= self.page_count.into() {
            return Ok(0);
        }
        if let Some(page) = self.overlay.get(index as u32 + 1)? {
            return (&page[within..]).read(buffer);
        }
        let len = buffer.len().min(self.page_size - within);
        let read = self.image.read_fully_at(&mut buffer[..len], offset)?;
        buffer[read..len].fill(0);
        Ok(len)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(u64::from(self.page_count) * self.page_size as u64)
    }
}
