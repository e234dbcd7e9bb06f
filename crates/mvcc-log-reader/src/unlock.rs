//! Finds the cipher and opens chunks with it.

use mvcc_log_crypto::{Cipher, FrameBinding, Sealer};
use mvcc_log_format::CHUNK_LEN;

use crate::{Corruption, Frame, ReadError, ReaderOptions};

/// The sealer that opens `stored`, which starts with the first chunk of `frame`.
pub(crate) fn find_sealer(
    options: &ReaderOptions,
    overhead: usize,
    frame: &Frame,
    stored: &[u8],
) -> Result<Sealer, ReadError> {
    let key = options.key.as_ref().ok_or(ReadError::KeyMissing)?;
    let chunk = &stored[..stored.len().min(CHUNK_LEN + overhead)];
    let candidates = options.cipher.as_ref().map_or(Cipher::ALL, std::slice::from_ref);
    candidates
        .iter()
        .filter(|cipher| cipher.overhead() == overhead)
        .filter_map(|&cipher| Sealer::new(cipher, key).ok())
        .find(|sealer| sealer.open_chunks(&mut chunk.to_vec(), 0, &binding(frame)).is_ok())
        .ok_or(ReadError::WrongKey)
}

/// Replaces `buffer[start..]`, whole chunks from number `first` on, with their plaintext.
#[inline]
pub(crate) fn open_in_place(
    sealer: &Sealer,
    frame: &Frame,
    first: u64,
    buffer: &mut Vec<u8>,
    start: usize,
) -> Result<(), ReadError> {
    let opened = open(sealer, frame, first, &mut buffer[start..])?.len();
    buffer.truncate(start + opened);
    Ok(())
}

/// Opens whole chunks from number `first` on. Their plaintext ends up at the front of `stored`.
#[inline(always)]
pub(crate) fn open<'a>(
    sealer: &Sealer,
    frame: &Frame,
    first: u64,
    stored: &'a mut [u8],
) -> Result<&'a mut [u8], ReadError> {
    sealer
        .open_chunks(stored, first, &binding(frame))
        .map_err(|_| ReadError::corrupt(frame.offset, Corruption::Authentication))
}

#[inline]
fn binding(frame: &Frame) -> FrameBinding {
    FrameBinding {
        salt: frame.end.salt.0,
        op_count: frame.header.op_count,
        commit_ts: frame.header.commit_ts.0,
        body_len: frame.header.body_len(),
    }
}
