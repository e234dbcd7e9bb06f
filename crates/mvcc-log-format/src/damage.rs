//! Tells a torn tail from corruption.
//!
//! A crash leaves at most one bad frame, at the end. So a bad frame is corruption exactly when a sound frame
//! follows it. Its own length cannot be trusted, but each frame's checksum seed stands in the trailer just before
//! it, so any later frame can be checked on its own.

use memchr::memmem;

use crate::frame::{END_MAGIC, le_bytes};
use crate::op::prefixed_len;
use crate::portable::{RECORD_HEADER_LEN, record_len};
use crate::{FrameHeader, Op, Position, Trailer, checksum};

const WINDOW_LEN: usize = 64 * 1024;

/// The bytes of a log from a bad frame on.
pub struct Tail<'a, R> {
    /// Fills the buffer from the given offset of the log. It is asked only for bytes from `start` to `end`.
    pub read: R,
    /// Where the bad frame starts.
    pub start: Position,
    /// The length of the log.
    pub end: u64,
    /// The bytes that encryption may add to each chunk, 0 for none. All candidates, if that is not known yet.
    pub chunk_overheads: &'a [usize],
}

impl<E, R: Fn(u64, &mut [u8]) -> Result<(), E>> Tail<'_, R> {
    /// The position of the first sound frame after the bad one; `None` means a torn tail. Takes linear time.
    pub fn next_sound_frame(&self) -> Result<Option<Position>, E> {
        let found = self.search()?;
        // A torn frame may hold a whole log inside a blob.
        Ok(if found.is_some() && self.is_cut_short()? { None } else { found })
    }

    fn search(&self) -> Result<Option<Position>, E> {
        let finder = memmem::Finder::new(b"MV");
        // Checksumming at most four times the tail's length keeps the search linear.
        let mut budget = self.end.saturating_sub(self.start.offset).saturating_mul(4);
        let mut offset = self.start.offset + Trailer::LEN as u64;
        let mut window = Vec::new();
        while offset < self.end {
            // Windows overlap, so that each candidate's header is in the window where it starts.
            window.resize(self.available(offset, WINDOW_LEN + FrameHeader::MAX_LEN), 0);
            (self.read)(offset, &mut window)?;
            for at in finder.find_iter(&window).take_while(|&at| at < WINDOW_LEN) {
                if let Ok(Some(header)) = FrameHeader::parse(&window[at..])
                    && let Some(found) = self.check(offset + at as u64, &header, &mut budget)?
                {
                    return Ok(Some(found));
                }
            }
            offset += WINDOW_LEN as u64;
        }
        Ok(None)
    }

    fn check(
        &self,
        offset: u64,
        header: &FrameHeader,
        budget: &mut u64,
    ) -> Result<Option<Position>, E> {
        for &overhead in self.chunk_overheads {
            let end = offset.saturating_add(header.frame_len(overhead));
            if end > self.end {
                continue;
            }
            let body_end = end - Trailer::LEN as u64;
            let Some(trailer) = Trailer::parse(&self.array(body_end)?) else { continue };
            let before_at = offset - Trailer::LEN as u64;
            let before: [u8; Trailer::LEN] = self.array(before_at)?;
            let at = |checksum| Some(Position { offset, checksum, ..self.start });
            let stored_seed = u32::from_le_bytes(le_bytes(&before, 0));

            // No crash leaves this many candidates that almost verify. Report corruption instead of taking quadratic
            // time.
            let Some(left) = budget.checked_sub(end - offset) else { return Ok(at(stored_seed)) };
            *budget = left;
            if self.checksum(stored_seed, offset, body_end)? == trailer.checksum {
                return Ok(at(stored_seed));
            }
            // The damage may be in the stored seed. If the rest of the bad frame is whole, it gives the true one.
            if self.bad_frame_ends_at(offset, overhead)? {
                let seed = self.checksum(self.start.checksum, self.start.offset, before_at)?;
                if self.checksum(seed, offset, body_end)? == trailer.checksum {
                    return Ok(at(seed));
                }
            }
            // If the whole trailer is gone, so is the seed. Then a frame that ends exactly at the log's end counts as
            // sound.
            if before[4..] != END_MAGIC && end == self.end {
                return Ok(at(stored_seed));
            }
        }
        Ok(None)
    }

    fn bad_frame_ends_at(&self, offset: u64, overhead: usize) -> Result<bool, E> {
        let length = self.bad_header()?.map(|header| header.frame_len(overhead));
        Ok(length == Some(offset - self.start.offset))
    }

    fn bad_header(&self) -> Result<Option<FrameHeader>, E> {
        let mut buffer = [0; FrameHeader::MAX_LEN];
        Ok(FrameHeader::parse(self.prefix(self.start.offset, &mut buffer)?).ok().flatten())
    }

    /// Whether the bad frame's records and ops agree with its header right up to the end of the log.
    fn is_cut_short(&self) -> Result<bool, E> {
        let Some(header) = self.bad_header()? else { return Ok(false) };
        let frame_end = self.start.offset.saturating_add(header.frame_len(0));
        if frame_end <= self.end || !self.chunk_overheads.contains(&0) {
            return Ok(false);
        }
        let mut offset = self.start.offset + header.header_len() as u64;
        let ops_start = offset.saturating_add(header.extension_len);
        let ops_end = frame_end - Trailer::LEN as u64;
        for _ in 0..header.extension_records {
            if offset + RECORD_HEADER_LEN as u64 > self.end {
                return Ok(false);
            }
            offset += RECORD_HEADER_LEN as u64 + u64::from(record_len(&self.array(offset)?));
        }
        if offset != ops_start {
            return Ok(false);
        }
        let mut buffer = [0; Op::MAX_PREFIX_LEN];
        for _ in 0..header.op_count {
            let (length, has_extension) = match Op::payload_end(self.prefix(offset, &mut buffer)?) {
                Ok(Some(shape)) => shape,
                Ok(None) => return Ok(true),
                Err(_) => return Ok(false),
            };
            offset = offset.saturating_add(length);
            if has_extension {
                let extension = prefixed_len(self.prefix(offset, &mut buffer)?);
                offset = offset.saturating_add(extension.unwrap_or(1));
            }
            if offset > ops_end {
                return Ok(false);
            }
        }
        Ok(offset == ops_end)
    }

    fn checksum(&self, mut sum: u32, mut from: u64, to: u64) -> Result<u32, E> {
        let mut window = vec![0; (to - from).min(WINDOW_LEN as u64) as usize];
        while from < to {
            window.truncate((to - from).min(WINDOW_LEN as u64) as usize);
            (self.read)(from, &mut window)?;
            sum = checksum(sum, &window);
            from += window.len() as u64;
        }
        Ok(sum)
    }

    fn available(&self, offset: u64, wanted: usize) -> usize {
        self.end.saturating_sub(offset).min(wanted as u64) as usize
    }

    fn prefix<'b>(&self, offset: u64, buffer: &'b mut [u8]) -> Result<&'b [u8], E> {
        let length = self.available(offset, buffer.len());
        if length > 0 {
            (self.read)(offset, &mut buffer[..length])?;
        }
        Ok(&buffer[..length])
    }

    fn array<const N: usize>(&self, offset: u64) -> Result<[u8; N], E> {
        let mut bytes = [0; N];
        (self.read)(offset, &mut bytes)?;
        Ok(bytes)
    }
}
