//! Frames too large to hold: they are verified in one pass over the file and lent window by window in later ones.

use mvcc_log_format::{CHUNK_LEN, Trailer, checksum};

use crate::{Frame, Input, ReadError};

/// A window is a whole number of encryption chunks.
pub(crate) const WINDOW_CHUNKS: u64 = 8;
pub(crate) const WINDOW_PLAINTEXT_LEN: u64 = WINDOW_CHUNKS * CHUNK_LEN as u64;

/// The running checksum at each window's edges. It proves that a later pass reads the bytes that were verified.
#[derive(Default)]
pub(crate) struct Windows {
    body_start: u64,
    body_end: u64,
    stored_len: u64,
    checksums: Vec<u32>,
}

impl Windows {
    /// Reads the body of a frame and returns its checksum; `None` if the file ends first.
    /// `seed` already covers the frame's header.
    pub(crate) fn survey(
        &mut self,
        input: &Input<'_>,
        frame: &Frame,
        overhead: usize,
        seed: u32,
    ) -> Result<Option<u32>, ReadError> {
        self.body_start = frame.offset + frame.header.header_len() as u64;
        self.body_end = frame.end.offset - Trailer::LEN as u64;
        self.stored_len = WINDOW_CHUNKS * (CHUNK_LEN + overhead) as u64;
        self.checksums.clear();
        self.checksums.push(seed);
        let (mut sum, mut window) = (seed, Vec::new());
        for index in 0..self.count() {
            window.clear();
            if !self.append_unchecked(input, index, &mut window)? {
                return Ok(None);
            }
            sum = checksum(sum, &window);
            self.checksums.push(sum);
        }
        Ok(Some(sum))
    }

    pub(crate) fn count(&self) -> u64 {
        (self.body_end - self.body_start).div_ceil(self.stored_len)
    }

    /// Appends one window as it is stored. `false` if the file no longer holds what was verified.
    pub(crate) fn append(
        &self,
        input: &Input<'_>,
        index: u64,
        out: &mut Vec<u8>,
    ) -> Result<bool, ReadError> {
        let start = out.len();
        let Some(&[before, after, ..]) = self.checksums.get(index as usize..) else {
            return Ok(false);
        };
        Ok(self.append_unchecked(input, index, out)? && checksum(before, &out[start..]) == after)
    }

    fn append_unchecked(
        &self,
        input: &Input<'_>,
        index: u64,
        out: &mut Vec<u8>,
    ) -> Result<bool, ReadError> {
        let offset = self.body_start + index * self.stored_len;
        let length = self.stored_len.min(self.body_end - offset) as usize;
        let start = out.len();
        out.resize(start + length, 0);
        Ok(input.read_fresh(offset, &mut out[start..]).map_err(ReadError::io(offset))? == length)
    }
}
