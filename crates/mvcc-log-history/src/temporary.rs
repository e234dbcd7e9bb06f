//! A temporary file that has no name, and can be sealed with a key that only this value has.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use mvcc_log_crypto::{Cipher, Key, Sealer};
use mvcc_log_reader::ReadAt;

/// Writes begin at a multiple of this, the size of the smallest page.
pub(crate) const BLOCK_LEN: usize = 512;
const CIPHER: Cipher = Cipher::Aegis128L;
const STORED_LEN: usize = BLOCK_LEN + CIPHER.overhead();

/// A file that pages can be written to.
pub trait WriteAt {
    /// Writes all of `bytes` at `offset`.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
}

impl WriteAt for File {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut file = self;
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes))
    }
}

pub(crate) struct Temporary {
    file: File,
    sealer: Option<Sealer>,
    /// How many blocks have been sealed, which gives each its nonce.
    sealed: AtomicU64,
    len: AtomicU64,
}

impl Temporary {
    pub(crate) fn new(is_sealed: bool) -> io::Result<Self> {
        let sealer =
            || Sealer::new(CIPHER, &Key::from_bytes(&Key::random()?.expose()[..CIPHER.key_len()])?);
        let sealer = is_sealed.then(sealer).transpose().map_err(io::Error::other)?;
        Ok(Self { file: tempfile::tempfile()?, sealer, sealed: 0.into(), len: 0.into() })
    }
}

impl WriteAt for Temporary {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.len.fetch_max(offset + bytes.len() as u64, Ordering::Relaxed);
        let Some(sealer) = &self.sealer else { return self.file.write_at(bytes, offset) };
        let first = offset / BLOCK_LEN as u64;
        let (mut stored, mut block) =
            (Vec::with_capacity(bytes.len() / BLOCK_LEN * STORED_LEN), Vec::new());
        for (index, text) in (first..).zip(bytes.chunks(BLOCK_LEN)) {
            text.clone_into(&mut block);
            block.resize(BLOCK_LEN, 0);
            let nonce = u128::from(self.sealed.fetch_add(1, Ordering::Relaxed)).to_le_bytes();
            sealer.seal(&mut block, &nonce, &index.to_le_bytes()).map_err(io::Error::other)?;
            stored.extend_from_slice(&block);
        }
        self.file.write_at(&stored, first * STORED_LEN as u64)
    }
}

impl ReadAt for Temporary {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let Some(sealer) = &self.sealer else { return self.file.read_at(buffer, offset) };
        let wanted = self.size()?.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let (first, mut skipped) = (offset / BLOCK_LEN as u64, offset as usize % BLOCK_LEN);
        let count = if wanted == 0 { 0 } else { (skipped + wanted).div_ceil(BLOCK_LEN) };
        let (mut stored, mut filled) = (vec![0; count * STORED_LEN], 0);
        self.file.read_fully_at(&mut stored, first * STORED_LEN as u64)?;
        for (index, block) in (first..).zip(stored.chunks_mut(STORED_LEN)) {
            sealer.open(block, &index.to_le_bytes()).map_err(io::Error::other)?;
            filled += (&block[std::mem::take(&mut skipped)..BLOCK_LEN])
                .read(&mut buffer[filled..wanted])?;
        }
        Ok(filled)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.len.load(Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_one_gives_its_bytes_back_and_has_none_of_them_on_the_disk() {
        let (file, text) = (Temporary::new(true).unwrap(), b"a secret row. ".repeat(300));
        file.write_at(&text[1024..], 1024).and_then(|()| file.write_at(&text[..1024], 0)).unwrap();
        for offset in [0, 1, 511, 512, 4000, 4200] {
            let mut read = vec![0; 700];
            let len = file.read_fully_at(&mut read, offset as u64).unwrap();
            assert_eq!(read[..len], text[offset..text.len().min(offset + 700)]);
        }
        let mut stored = Vec::new();
        mvcc_log_store::copy_all(&file.file, &mut stored).unwrap();
        assert!(stored.len() > text.len() && !stored.windows(6).any(|word| word == b"secret"));
    }
}
