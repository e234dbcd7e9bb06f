//! Numbered pages in a temporary file, sealed with a key that only this value has.

use std::fs::File;
use std::io;

use mvcc_log_crypto::{Cipher, Key, Sealer};
use mvcc_log_history::WriteAt;
use mvcc_log_reader::ReadAt;

pub(super) const PAGE_LEN: usize = 4096;
const CIPHER: Cipher = Cipher::Aes128Gcm;
const NONCE_LEN: usize = 12;
const SEALED_LEN: usize = PAGE_LEN + CIPHER.overhead();
/// Pages that are written or read in order share one system call, up to this length.
const RUN_LEN: usize = 32 * SEALED_LEN;

pub(super) type Page = [u8; PAGE_LEN];

pub(super) struct Spill {
    file: File,
    sealer: Sealer,
    /// How many pages have been sealed, which gives each its nonce.
    sealed: u128,
    unwritten: Run,
    read_ahead: Run,
    buffer: Vec<u8>,
}

/// Sealed pages with consecutive numbers.
#[derive(Default)]
struct Run {
    first: u64,
    bytes: Vec<u8>,
}

impl Run {
    fn end(&self) -> u64 {
        self.first + (self.bytes.len() / SEALED_LEN) as u64
    }

    fn get(&self, number: u64) -> Option<&[u8]> {
        self.bytes.chunks_exact(SEALED_LEN).nth(number.checked_sub(self.first)? as usize)
    }

    fn offset(&self) -> u64 {
        self.first * SEALED_LEN as u64
    }
}

impl Spill {
    pub(super) fn new() -> io::Result<Self> {
        let sealer =
            || Sealer::new(CIPHER, &Key::from_bytes(&Key::random()?.expose()[..CIPHER.key_len()])?);
        Ok(Self {
            file: tempfile::tempfile()?,
            sealer: sealer().map_err(io::Error::other)?,
            sealed: 0,
            unwritten: Run::default(),
            read_ahead: Run::default(),
            buffer: Vec::new(),
        })
    }

    pub(super) fn write(&mut self, number: u64, page: &Page) -> io::Result<()> {
        if number != self.unwritten.end() || self.unwritten.bytes.len() == RUN_LEN {
            self.flush()?;
            self.unwritten.first = number;
        }
        if self.read_ahead.get(number).is_some() {
            self.read_ahead.bytes.clear();
        }
        page[..].clone_into(&mut self.buffer);
        self.sealed += 1;
        let nonce = &self.sealed.to_le_bytes()[..NONCE_LEN];
        let sealed = self.sealer.seal(&mut self.buffer, nonce, &number.to_le_bytes());
        sealed.map_err(io::Error::other)?;
        self.unwritten.bytes.extend_from_slice(&self.buffer);
        Ok(())
    }

    pub(super) fn read(&mut self, number: u64, page: &mut Page) -> io::Result<()> {
        if self.read_ahead.get(number).is_none() {
            self.fetch(number)?;
        }
        self.read_ahead
            .get(number)
            .ok_or(io::ErrorKind::UnexpectedEof)?
            .clone_into(&mut self.buffer);
        self.sealer.open(&mut self.buffer, &number.to_le_bytes()).map_err(io::Error::other)?;
        page.copy_from_slice(&self.buffer[..PAGE_LEN]);
        Ok(())
    }

    /// Reads this page, and more and more of the next ones while pages are asked for in order.
    fn fetch(&mut self, number: u64) -> io::Result<()> {
        self.flush()?;
        let mut run = std::mem::take(&mut self.read_ahead);
        let wanted = if number == run.end() { 2 * run.bytes.len() } else { 0 };
        run.first = number;
        run.bytes.resize(wanted.clamp(SEALED_LEN, RUN_LEN), 0);
        let offset = run.offset();
        let len = self.file.read_fully_at(&mut run.bytes, offset)?;
        run.bytes.truncate(len);
        self.read_ahead = run;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.unwritten.bytes.is_empty() {
            self.file.write_at(&self.unwritten.bytes, self.unwritten.offset())?;
            self.unwritten.bytes.clear();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_read_as_it_was_last_written_and_is_sealed_on_the_disk() {
        let (mut random, mut spill) = (fastrand::Rng::with_seed(4), Spill::new().unwrap());
        let page_of = |round: u32| {
            let mut page = [0; PAGE_LEN];
            page[..10].copy_from_slice(format!("secret{round:4}").as_bytes());
            page
        };
        let (mut written_in, mut found) = ([None; 200], [0; PAGE_LEN]);
        for round in 0..400 {
            let (first, count, write_share) =
                (random.usize(..120), random.usize(..80), random.f32());
            for (number, last) in written_in.iter_mut().enumerate().skip(first).take(count) {
                if random.f32() < write_share {
                    spill.write(number as u64, &page_of(*last.insert(round))).unwrap();
                } else {
                    let read = spill.read(number as u64, &mut found).ok();
                    assert!(read.map(|()| found) == last.map(page_of), "page {number}");
                }
            }
        }
        let mut stored = vec![0; spill.file.size().unwrap() as usize];
        spill.file.read_fully_at(&mut stored, 0).unwrap();
        assert!(stored.len() > 500_000 && !stored.windows(6).any(|word| word == b"secret"));
    }
}
