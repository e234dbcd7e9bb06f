//! Memory of any size. What does not fit its budget goes to a sealed temporary file.

use std::io;

use super::spill::{PAGE_LEN, Page, Spill};
use crate::{CdcError, ErrorKind};

/// A cache that has shrunk keeps 64 pages.
const SHRUNK_MASK: u64 = 63;

struct Cached {
    number: u64,
    is_dirty: bool,
    bytes: Box<Page>,
}

/// Holds either numbered pages or a sequence of byte strings.
pub(crate) struct Scratch {
    /// Each page number has one place here.
    cache: Vec<Cached>,
    /// One less than the number of places, which is a power of two.
    mask: u64,
    page_count: u64,
    /// The end of the last byte string.
    len: u64,
    spill: Option<Spill>,
}

impl Scratch {
    pub(crate) fn new(memory: usize) -> Self {
        let mask = (1 << (memory / PAGE_LEN).max(1).ilog2()) - 1;
        Self { cache: Vec::new(), mask, page_count: 0, len: 0, spill: None }
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// Forgets the byte strings.
    pub(super) fn clear(&mut self) {
        (self.page_count, self.len) = (0, 0);
    }

    /// Gives up all memory but that for a few pages.
    pub(super) fn shrink(&mut self) -> Result<(), CdcError> {
        self.mask &= SHRUNK_MASK;
        for place in self.mask as usize + 1..self.cache.len() {
            self.save(place)?;
        }
        self.cache.truncate(self.mask as usize + 1);
        Ok(())
    }

    /// Adds a page with any contents, and returns its number.
    pub(super) fn add_page(&mut self) -> Result<u64, CdcError> {
        let number = self.page_count;
        if (number & self.mask) as usize == self.cache.len() {
            self.cache.push(Cached { number, is_dirty: true, bytes: Box::new([0; PAGE_LEN]) });
        }
        self.make_room(number)?.is_dirty = true;
        self.page_count += 1;
        Ok(number)
    }

    #[inline]
    pub(super) fn page(&mut self, number: u64) -> Result<&Page, CdcError> {
        Ok(&self.fetch(number)?.bytes)
    }

    #[inline]
    pub(super) fn page_mut(&mut self, number: u64) -> Result<&mut Page, CdcError> {
        let cached = self.fetch(number)?;
        cached.is_dirty = true;
        Ok(&mut cached.bytes)
    }

    /// Adds a byte string, and returns where it is.
    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Result<u64, CdcError> {
        let at = self.len;
        self.append(&(bytes.len() as u64).to_le_bytes())?;
        self.append(bytes).map(|()| at)
    }

    /// Replaces the byte string at `at` with one that is no longer, if both lie in one page. Returns whether it did.
    #[inline]
    pub(super) fn overwrite(&mut self, at: u64, bytes: &[u8]) -> Result<bool, CdcError> {
        let (number, offset) = locate(at);
        let Some((len, room)) = self.page_mut(number)?[offset..].split_first_chunk_mut() else {
            return Ok(false);
        };
        let fits = bytes.len() <= room.len().min(u64::from_le_bytes(*len) as usize);
        if fits {
            *len = (bytes.len() as u64).to_le_bytes();
            room[..bytes.len()].copy_from_slice(bytes);
        }
        Ok(fits)
    }

    /// Puts the byte string at `at` in `out`, and returns where the next one is.
    #[inline]
    pub(crate) fn get(&mut self, at: u64, out: &mut Vec<u8>) -> Result<u64, CdcError> {
        let mut len = [0; 8];
        let at = self.read(at, &mut len)?;
        out.resize(u64::from_le_bytes(len).min(self.len) as usize, 0);
        self.read(at, out)
    }

    #[inline]
    fn append(&mut self, mut bytes: &[u8]) -> Result<(), CdcError> {
        while !bytes.is_empty() {
            let (number, offset) = locate(self.len);
            if number == self.page_count {
                self.add_page()?;
            }
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(PAGE_LEN - offset));
            self.page_mut(number)?[offset..][..part.len()].copy_from_slice(part);
            self.len += part.len() as u64;
        }
        Ok(())
    }

    #[inline]
    fn read(&mut self, mut at: u64, mut out: &mut [u8]) -> Result<u64, CdcError> {
        if at + out.len() as u64 > self.len {
            return Err(no_room(io::ErrorKind::UnexpectedEof.into()));
        }
        while !out.is_empty() {
            let (number, offset) = locate(at);
            let part;
            (part, out) = out.split_at_mut(out.len().min(PAGE_LEN - offset));
            part.copy_from_slice(&self.page(number)?[offset..][..part.len()]);
            at += part.len() as u64;
        }
        Ok(at)
    }

    #[inline]
    fn fetch(&mut self, number: u64) -> Result<&mut Cached, CdcError> {
        let place = (number & self.mask) as usize;
        if self.cache[place].number != number {
            self.make_room(number)?;
            let spill = self.spill.as_mut().ok_or(io::ErrorKind::UnexpectedEof.into());
            spill
                .and_then(|spill| spill.read(number, &mut self.cache[place].bytes))
                .map_err(no_room)?;
        }
        Ok(&mut self.cache[place])
    }

    /// Gives this page its place in the cache, and saves the page that was there.
    fn make_room(&mut self, number: u64) -> Result<&mut Cached, CdcError> {
        let place = (number & self.mask) as usize;
        self.save(place)?;
        let cached = &mut self.cache[place];
        (cached.number, cached.is_dirty) = (number, false);
        Ok(cached)
    }

    fn save(&mut self, place: usize) -> Result<(), CdcError> {
        let Cached { number, is_dirty, bytes } = &self.cache[place];
        if !is_dirty || *number >= self.page_count {
            return Ok(());
        }
        let spill = match &mut self.spill {
            Some(spill) => spill,
            absent => absent.insert(Spill::new().map_err(no_room)?),
        };
        spill.write(*number, bytes).map_err(no_room)
    }
}

#[cold]
fn no_room(error: io::Error) -> CdcError {
    let cause = format!("cannot keep rows in a temporary file here: {error}");
    CdcError::new(ErrorKind::Io, &std::env::temp_dir(), cause, "set TMPDIR to a folder with room")
        .caused_by(error)
}

#[inline]
fn locate(at: u64) -> (u64, usize) {
    (at / PAGE_LEN as u64, at as usize % PAGE_LEN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_come_back_whole_from_the_disk() {
        let (mut random, mut scratch) = (fastrand::Rng::with_seed(1), Scratch::new(2 * PAGE_LEN));
        for _ in 0..3 {
            scratch.clear();
            let strings: Vec<_> =
                (0..200).map(|n| format!("secret {n} ").repeat(random.usize(..900))).collect();
            let mut places: Vec<_> =
                strings.iter().map(|text| (scratch.push(text.as_bytes()).unwrap(), text)).collect();
            random.shuffle(&mut places);
            for (at, text) in places {
                let mut found = vec![1];
                scratch.get(at, &mut found).unwrap();
                assert_eq!(found, text.as_bytes());
            }
        }
        assert_eq!(scratch.cache.len(), 2);
    }
}
