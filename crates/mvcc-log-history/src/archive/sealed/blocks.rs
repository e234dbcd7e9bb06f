//! An object as sealed blocks, each of which opens by itself, and only in its own place.

use std::io::{self, Read};
use std::sync::{Arc, LazyLock, Mutex};

use mvcc_log_crypto::{Sealer, random_bytes};
use mvcc_log_reader::ReadAt;

use super::{CIPHER, NONCE_LEN, SEALED_FORMAT};
use crate::archive::segment;
use crate::lock;

const BLOCK_LEN: u64 = 16 << 10;
const STORED_BLOCK_LEN: u64 = BLOCK_LEN + CIPHER.overhead() as u64;

/// Each object ends in this, in the clear. It reads as a segment of a later format, which a release that cannot unseal
/// then refuses. Otherwise it would see damage, and store a clear base after it.
static TRAILER: LazyLock<Vec<u8>> = LazyLock::new(|| segment::ending_of_format(SEALED_FORMAT));

/// The cause of an [`io::Error`] for an object that is not as it was sealed.
#[derive(Debug, thiserror::Error)]
#[error("its seal is broken, so it was changed, or is another object or another archive's")]
pub(crate) struct BrokenSeal;

pub(super) fn broken() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, BrokenSeal)
}

/// An empty object has one block too.
fn block_count(len: u64) -> u64 {
    len.div_ceil(BLOCK_LEN).max(1)
}

fn blocks_len(len: u64) -> u64 {
    len + block_count(len) * CIPHER.overhead() as u64
}

/// The length of the text in an object of this length.
pub(super) fn opened_len(stored_len: u64) -> u64 {
    let blocks = stored_len.saturating_sub(TRAILER.len() as u64);
    blocks.saturating_sub(blocks.div_ceil(STORED_BLOCK_LEN) * CIPHER.overhead() as u64)
}

/// Whether an object ends as a sealed one does.
pub(super) fn looks_sealed(object: &dyn ReadAt) -> io::Result<bool> {
    let mut end = vec![0; TRAILER.len()];
    object.read_only_at(&mut end, object.size()?.saturating_sub(TRAILER.len() as u64))?;
    Ok(end == *TRAILER)
}

/// Which object the blocks belong to.
pub(super) struct Binding {
    pub(super) sealer: Sealer,
    pub(super) name: String,
}

impl Binding {
    fn of_block(&self, index: u64, object_len: u64) -> Vec<u8> {
        [&index.to_le_bytes()[..], &object_len.to_le_bytes(), self.name.as_bytes()].concat()
    }
}

/// The bytes to store. Reading them again gives the same.
pub(super) struct Sealing<'a> {
    binding: Binding,
    text: &'a dyn ReadAt,
    len: u64,
    /// Each block has its index in the last eight bytes.
    nonce: [u8; NONCE_LEN],
}

impl<'a> Sealing<'a> {
    pub(super) fn new(binding: Binding, text: &'a dyn ReadAt) -> io::Result<Self> {
        Ok(Self {
            binding,
            text,
            len: text.size()?,
            nonce: random_bytes().map_err(io::Error::other)?,
        })
    }
}

impl ReadAt for Sealing<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if let Some(within) = offset.checked_sub(blocks_len(self.len)) {
            return TRAILER.read_at(buffer, within);
        }
        let (index, mut nonce) = (offset / STORED_BLOCK_LEN, self.nonce);
        let mut block = Vec::with_capacity(STORED_BLOCK_LEN as usize);
        block.resize(BLOCK_LEN.min(self.len - index * BLOCK_LEN) as usize, 0);
        if self.text.read_fully_at(&mut block, index * BLOCK_LEN)? < block.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        nonce[NONCE_LEN - 8..].copy_from_slice(&index.to_le_bytes());
        let bound = self.binding.of_block(index, self.len);
        self.binding.sealer.seal(&mut block, &nonce, &bound).map_err(io::Error::other)?;
        (&block[(offset % STORED_BLOCK_LEN) as usize..]).read(buffer)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(blocks_len(self.len) + TRAILER.len() as u64)
    }
}

/// The text of a stored object.
pub(super) struct Opened {
    binding: Binding,
    stored: Arc<dyn ReadAt>,
    len: u64,
    /// The block that was opened last, and its index. Most reads begin in the block in which the one before ended.
    last: Mutex<(u64, Vec<u8>)>,
}

type Reading = fn(&(dyn ReadAt + 'static), &mut [u8], u64) -> io::Result<usize>;

impl Opened {
    pub(super) fn new(binding: Binding, stored: Arc<dyn ReadAt>) -> io::Result<Self> {
        let len = opened_len(stored.size()?);
        if blocks_len(len) + TRAILER.len() as u64 != stored.size()? {
            return Err(broken());
        }
        let opened = Self { binding, stored, len, last: Mutex::new((u64::MAX, Vec::new())) };
        // No read would check the one block of an empty object, so that is done here.
        if len == 0 {
            opened.open_blocks(ReadAt::read_fully_at, (0, 0), |_| {})?;
        }
        Ok(opened)
    }

    fn open_blocks(
        &self,
        read: Reading,
        (first, last): (u64, u64),
        mut take: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let (start, end) =
            (first * STORED_BLOCK_LEN, blocks_len(self.len).min((last + 1) * STORED_BLOCK_LEN));
        let trailer_len = if last + 1 == block_count(self.len) { TRAILER.len() } else { 0 };
        let mut stored = vec![0; (end - start) as usize + trailer_len];
        read(&*self.stored, &mut stored, start)?;
        let (blocks, trailer) = stored.split_at_mut((end - start) as usize);
        if *trailer != TRAILER[..trailer_len] {
            return Err(broken());
        }
        for (index, block) in (first..).zip(blocks.chunks_mut(STORED_BLOCK_LEN as usize)) {
            let bound = self.binding.of_block(index, self.len);
            let len = self.binding.sealer.open(block, &bound).map_err(|_| broken())?;
            take(&block[..len]);
            if index == last {
                *lock(&self.last) = (index, block[..len].to_vec());
            }
        }
        Ok(())
    }

    fn read(&self, read: Reading, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let end = offset.saturating_add(buffer.len() as u64).min(self.len);
        if offset >= end {
            return Ok(0);
        }
        let (mut first, last) = (offset / BLOCK_LEN, (end - 1) / BLOCK_LEN);
        let (mut skipped, mut filled) = ((offset % BLOCK_LEN) as usize, 0);
        let mut take = |text: &[u8]| {
            filled +=
                (&text[std::mem::take(&mut skipped)..]).read(&mut buffer[filled..]).unwrap_or(0);
        };
        if let (index, text) = &*lock(&self.last)
            && *index == first
        {
            take(text);
            first += 1;
        }
        if first <= last {
            self.open_blocks(read, (first, last), take)?;
        }
        Ok(filled)
    }
}

impl ReadAt for Opened {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read(ReadAt::read_fully_at, buffer, offset)
    }

    fn read_only_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read(ReadAt::read_only_at, buffer, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.len)
    }
}

#[cfg(test)]
mod tests {
    use mvcc_log_crypto::Key;
    use mvcc_log_store::copy_all;

    use super::*;

    #[test]
    fn any_range_comes_back_and_no_changed_byte_does() {
        let (mut random, sealer) =
            (fastrand::Rng::with_seed(1), Sealer::new(CIPHER, &Key::random().unwrap()).unwrap());
        let binding = |name: &str| Binding { sealer: sealer.clone(), name: name.into() };
        let whole = |name, stored: &[u8]| {
            let mut text = Vec::new();
            copy_all(&Opened::new(binding(name), Arc::new(stored.to_vec()))?, &mut text)
                .map(|()| text)
        };
        for len in [0, 1, 16_383, 16_384, 16_385, 32_768, 100_000] {
            let (text, mut stored) = (Vec::from_iter((0..len).map(|_| random.u8(..))), Vec::new());
            copy_all(&Sealing::new(binding("a"), &text).unwrap(), &mut stored).unwrap();
            assert_eq!(
                (whole("a", &stored).unwrap(), opened_len(stored.len() as u64)),
                (text.clone(), len as u64)
            );
            assert!(whole("b", &stored).is_err() && whole("a", &stored[1..]).is_err());
            let opened = Opened::new(binding("a"), Arc::new(stored.clone())).unwrap();
            for _ in 0..50 {
                let (at, mut range) = (random.usize(..=len), vec![0; random.usize(..40_000)]);
                let count = opened.read_only_at(&mut range, at as u64).unwrap();
                assert_eq!(range[..count], text[at..len.min(at + range.len())]);
                let mut changed = stored.clone();
                changed[random.usize(..stored.len())] ^= 1 << random.u8(..8);
                assert!(whole("a", &changed).is_err());
            }
        }
    }
}
