use std::fmt;
use std::sync::Arc;

use crate::aead::{self, Aead};
use crate::cipher::TAG_LEN;
use crate::{Cipher, CryptoError, Key};

const CHUNK_LEN: usize = 32 * 1024;
/// The part of page 1 that stays readable, as associated data.
const CLEAR_HEADER_LEN: usize = 100;

/// What a frame's chunks are bound to, so that none can be moved, dropped or replayed elsewhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FrameBinding {
    /// The log's salt.
    pub salt: u64,
    /// The frame's op count.
    pub op_count: u32,
    /// The frame's commit timestamp.
    pub commit_ts: u64,
    /// The plaintext length of the whole body.
    pub body_len: u64,
}

impl FrameBinding {
    fn associated_data(&self, chunk: u64) -> Result<[u8; 32], CryptoError> {
        let index = u32::try_from(chunk).map_err(|_| CryptoError::Length)?;
        let is_last = chunk + 1 == self.body_len.div_ceil(CHUNK_LEN as u64);
        let mut data = [0; 32];
        data[..8].copy_from_slice(&self.salt.to_le_bytes());
        data[8..16].copy_from_slice(&if is_last { self.body_len } else { 0 }.to_le_bytes());
        data[16..20].copy_from_slice(&self.op_count.to_le_bytes());
        data[20..28].copy_from_slice(&self.commit_ts.to_le_bytes());
        data[28..].copy_from_slice(&index.to_le_bytes());
        Ok(data)
    }
}

/// A cipher with its key. Clones share the key.
#[derive(Clone)]
pub struct Sealer {
    cipher: Cipher,
    aead: Arc<dyn Aead>,
}

impl Sealer {
    /// Fails if the key has the wrong length for the cipher.
    pub fn new(cipher: Cipher, key: &Key) -> Result<Self, CryptoError> {
        let aead = aead::for_cipher(cipher, key)
            .ok_or(CryptoError::KeyLength { cipher, found: key.expose().len() })?;
        Ok(Self { cipher, aead: aead.into() })
    }

    /// The cipher.
    pub fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// Seals `buffer[start..]`, a whole frame body, and grows the buffer by the chunks' tags and nonces.
    pub fn seal_body(
        &self,
        buffer: &mut Vec<u8>,
        start: usize,
        frame: &FrameBinding,
    ) -> Result<(), CryptoError> {
        let body_len = buffer.len().checked_sub(start).ok_or(CryptoError::Length)?;
        if body_len as u64 != frame.body_len {
            return Err(CryptoError::Length);
        }
        let overhead = self.cipher.overhead();
        let chunks = body_len.div_ceil(CHUNK_LEN);
        buffer.resize(buffer.len() + chunks * overhead, 0);
        let body = &mut buffer[start..];
        // Last chunk first, so that none moves onto plaintext that is still needed.
        for chunk in (0..chunks).rev() {
            let (from, to) = (chunk * CHUNK_LEN, chunk * (CHUNK_LEN + overhead));
            let length = CHUNK_LEN.min(body_len - from);
            body.copy_within(from..from + length, to);
            let (text, suffix) = body[to..to + length + overhead].split_at_mut(length);
            let (tag, nonce) = suffix.split_at_mut(TAG_LEN);
            aead::fill_random(nonce)?;
            let bound = frame.associated_data(chunk as u64)?;
            tag.copy_from_slice(&self.aead.seal(nonce, &bound, text).ok_or(CryptoError::Length)?);
        }
        Ok(())
    }

    /// Opens consecutive whole chunks of a body, starting with chunk number `first`, and returns their plaintext,
    /// moved to the front of `stored`.
    pub fn open_chunks<'a>(
        &self,
        stored: &'a mut [u8],
        first: u64,
        frame: &FrameBinding,
    ) -> Result<&'a mut [u8], CryptoError> {
        let stride = CHUNK_LEN + self.cipher.overhead();
        let mut opened = 0;
        for (chunk, from) in (first..).zip((0..stored.len()).step_by(stride)) {
            let to = stored.len().min(from + stride);
            let length = self.open(&mut stored[from..to], &frame.associated_data(chunk)?)?;
            if from != opened {
                stored.copy_within(from..from + length, opened);
            }
            opened += length;
        }
        Ok(&mut stored[..opened])
    }

    /// Opens the database page with this number, counted from 1. Tag and nonce stay in its reserved bytes.
    pub fn open_page(&self, page: &mut [u8], number: u32) -> Result<(), CryptoError> {
        let clear_len = if number == 1 { CLEAR_HEADER_LEN } else { 0 };
        let (clear, sealed) = page.split_at_mut_checked(clear_len).ok_or(CryptoError::Length)?;
        self.open(sealed, clear).map(drop)
    }

    /// Seals `text` in place, and appends its tag and the nonce. No nonce may come twice with another text.
    pub fn seal(&self, text: &mut Vec<u8>, nonce: &[u8], bound: &[u8]) -> Result<(), CryptoError> {
        let tag = self.aead.seal(nonce, bound, text).ok_or(CryptoError::Length)?;
        text.extend(tag.iter().chain(nonce));
        Ok(())
    }

    /// Opens what [`seal`](Self::seal) has made, in place, and returns the length of its text.
    pub fn open(&self, chunk: &mut [u8], bound: &[u8]) -> Result<usize, CryptoError> {
        let length = chunk.len().checked_sub(self.cipher.overhead()).ok_or(CryptoError::Length)?;
        let (text, suffix) = chunk.split_at_mut(length);
        let (tag, nonce) = suffix.split_first_chunk().ok_or(CryptoError::Length)?;
        self.aead.open(nonce, bound, text, tag).ok_or(CryptoError::Authentication)?;
        Ok(length)
    }
}

impl fmt::Debug for Sealer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sealer({})", self.cipher)
    }
}
