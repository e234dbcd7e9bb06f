use mvcc_log_crypto::Sealer;
use mvcc_log_format::{FormatError, Op};

use crate::large::{WINDOW_CHUNKS, WINDOW_PLAINTEXT_LEN};
use crate::{Frame, Frames, ReadError, unlock};

/// A cursor over one transaction's ops, in log order. Several can be open at once.
pub struct Ops<'a> {
    frame: &'a Frame,
    remaining: u32,
    /// The ops not yet lent, when the frame is in memory.
    rest: &'a [u8],
    streamed: Option<Box<Streamed<'a>>>,
}

impl<'a> Ops<'a> {
    #[inline]
    pub(crate) fn in_memory(frame: &'a Frame, payload: &'a [u8]) -> Self {
        Self { frame, remaining: frame.header.op_count, rest: payload, streamed: None }
    }

    pub(crate) fn streamed(body: Streamed<'a>) -> Self {
        let frame = body.frame;
        Self { streamed: Some(Box::new(body)), ..Self::in_memory(frame, &[]) }
    }

    /// The next op. The frame is verified already, so this fails only when a frame too large to hold
    /// cannot be read again from its file.
    #[inline(always)]
    pub fn next_op(&mut self) -> Result<Option<Op<'_>>, ReadError> {
        let offset = self.frame.offset;
        let Some(remaining) = self.remaining.checked_sub(1) else {
            let unread =
                self.streamed.as_ref().map_or(self.rest.len() as u64, |body| body.unread());
            return if unread == 0 {
                Ok(None)
            } else {
                Err(ReadError::corrupt(offset, FormatError::OpCount))
            };
        };
        let bytes = match &mut self.streamed {
            None => self.rest,
            Some(body) => body.take_op()?,
        };
        let (op, after) = Op::parse_again(bytes).map_err(|cause| {
            ReadError::corrupt(offset, if bytes.is_empty() { FormatError::OpCount } else { cause })
        })?;
        self.rest = &self.rest[self.rest.len() - after.len()..];
        self.remaining = remaining;
        Ok(Some(op))
    }
}

/// The plaintext of a frame that is too large to hold, a window at a time.
pub(crate) struct Streamed<'a> {
    frames: &'a Frames<'a>,
    frame: &'a Frame,
    sealer: Option<&'a Sealer>,
    op_limit: u64,
    buffer: Vec<u8>,
    /// Where the unread bytes start in `buffer`; past its end before the first window is read.
    cursor: usize,
    /// Where the unread bytes start in the plaintext body.
    consumed: u64,
    next_window: u64,
}

impl<'a> Streamed<'a> {
    pub(crate) fn new(
        frames: &'a Frames<'a>,
        frame: &'a Frame,
        sealer: Option<&'a Sealer>,
        op_limit: u64,
        start: u64,
    ) -> Self {
        Self {
            frames,
            frame,
            sealer,
            op_limit,
            buffer: Vec::new(),
            cursor: (start % WINDOW_PLAINTEXT_LEN) as usize,
            consumed: start,
            next_window: start / WINDOW_PLAINTEXT_LEN,
        }
    }

    fn unread(&self) -> u64 {
        self.frame.header.body_len() - self.consumed
    }

    fn buffered(&self) -> &[u8] {
        self.buffer.get(self.cursor..).unwrap_or_default()
    }

    /// The bytes of exactly one op, checked, since they come from the file anew.
    fn take_op(&mut self) -> Result<&[u8], ReadError> {
        let offset = self.frame.offset;
        loop {
            let needed = Op::needed_len(self.buffered())
                .map_err(|cause| ReadError::corrupt(offset, cause))?;
            if needed <= self.buffered().len() as u64 {
                let bytes = self.take(needed as usize)?;
                return Op::parse(bytes)
                    .map(|_| bytes)
                    .map_err(|cause| ReadError::corrupt(offset, cause));
            }
            if needed > self.unread() {
                let cause =
                    if self.unread() == 0 { FormatError::OpCount } else { FormatError::OpLength };
                return Err(ReadError::corrupt(offset, cause));
            }
            if needed > self.op_limit {
                return Err(ReadError::TooLarge { offset, what: "an op", limit: self.op_limit });
            }
            self.fill(needed as usize)?;
        }
    }

    /// The next `length` bytes, which must be within the body.
    pub(crate) fn take(&mut self, length: usize) -> Result<&[u8], ReadError> {
        if self.buffered().len() < length {
            self.fill(length)?;
        }
        self.cursor += length;
        self.consumed += length as u64;
        Ok(&self.buffer[self.cursor - length..self.cursor])
    }

    fn fill(&mut self, length: usize) -> Result<(), ReadError> {
        let spent = self.cursor.min(self.buffer.len());
        self.buffer.drain(..spent);
        self.cursor -= spent;
        // Room for the last window's overshoot, so that a large op never doubles the buffer.
        let capacity = self.cursor + length + 2 * WINDOW_PLAINTEXT_LEN as usize;
        self.buffer
            .try_reserve_exact(capacity - self.buffer.len())
            .map_err(|cause| ReadError::io(self.frame.offset)(cause.into()))?;
        while self.buffered().len() < length {
            let start = self.buffer.len();
            self.frames.append_window(self.frame, self.next_window, &mut self.buffer)?;
            if let Some(sealer) = self.sealer {
                unlock::open_in_place(
                    sealer,
                    self.frame,
                    self.next_window * WINDOW_CHUNKS,
                    &mut self.buffer,
                    start,
                )?;
            }
            self.next_window += 1;
        }
        Ok(())
    }
}
