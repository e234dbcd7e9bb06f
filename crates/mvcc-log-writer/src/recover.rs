//! Finds where an existing log can be appended to.

use mvcc_log_crypto::{Cipher, Sealer};
use mvcc_log_format::damage::Tail;
use mvcc_log_format::{CHUNK_LEN, FrameHeader, LogHeader, Position, Trailer, checksum};

use crate::encoder::binding;
use crate::{LogFile, WriteError};

const WINDOW_LEN: u64 = 256 * 1024;

pub(crate) struct Survey<'a, F> {
    file: &'a F,
    pub(crate) len: u64,
}

impl<'a, F: LogFile> Survey<'a, F> {
    pub(crate) fn new(file: &'a F) -> Result<Self, WriteError> {
        Ok(Self { file, len: file.size().map_err(WriteError::io("measure"))? })
    }

    pub(crate) fn header(&self) -> Result<Option<LogHeader>, WriteError> {
        let bytes = self.read(0, LogHeader::LEN as u64)?;
        LogHeader::parse(&bytes).map_err(|_| WriteError::Corrupt { offset: 0 })
    }

    /// Whether a frame, or the header, ends at `position`.
    pub(crate) fn has_boundary(&self, position: Position) -> Result<bool, WriteError> {
        let trailer = Trailer { checksum: position.checksum }.encode();
        let offset = position.offset.saturating_sub(Trailer::LEN as u64);
        Ok(position == Position::start(position.salt)
            || self.read(offset, Trailer::LEN as u64)? == trailer)
    }

    /// The end of the last sound frame, provided that only a torn tail follows it.
    pub(crate) fn sound_end(
        &self,
        header: LogHeader,
        sealer: Option<&Sealer>,
    ) -> Result<Position, WriteError> {
        let overhead = sealer.map_or(0, |sealer| sealer.cipher().overhead());
        let (mut at, mut unproven) = (Position::start(header.salt), sealer);
        while let Some((frame, end)) = self.frame_at(at, overhead)? {
            if let Some(sealer) = unproven.take_if(|_| frame.body_len() > 0) {
                let length = frame.body_len().min(CHUNK_LEN as u64) + overhead as u64;
                let mut chunk = self.read(at.offset + frame.header_len() as u64, length)?;
                sealer
                    .open_chunks(&mut chunk, 0, &binding(at.salt, &frame))
                    .map_err(|_| WriteError::KeyMismatch)?;
            }
            at = end;
        }
        // Under the wrong layout a sound frame looks torn, and would be cut off.
        for &other in Cipher::OVERHEADS {
            if self.frame_at(at, other)?.is_some() {
                return Err(WriteError::KeyMismatch);
            }
        }
        self.require_torn_tail(at).map(|()| at)
    }

    pub(crate) fn require_torn_tail(&self, at: Position) -> Result<(), WriteError> {
        let read = |offset, out: &mut [u8]| {
            self.file.read_exact_at(out, offset).map_err(WriteError::io("read"))
        };
        let tail = Tail { read, start: at, end: self.len, chunk_overheads: Cipher::OVERHEADS };
        match tail.next_sound_frame()? {
            Some(_) => Err(WriteError::Corrupt { offset: at.offset }),
            None => Ok(()),
        }
    }

    fn frame_at(
        &self,
        at: Position,
        overhead: usize,
    ) -> Result<Option<(FrameHeader, Position)>, WriteError> {
        let Ok(Some(header)) =
            FrameHeader::parse(&self.read(at.offset, FrameHeader::MAX_LEN as u64)?)
        else {
            return Ok(None);
        };
        let mut end =
            Position { offset: at.offset.saturating_add(header.frame_len(overhead)), ..at };
        if end.offset > self.len {
            return Ok(None);
        }
        let body_end = end.offset - Trailer::LEN as u64;
        for offset in (at.offset..body_end).step_by(WINDOW_LEN as usize) {
            end.checksum =
                checksum(end.checksum, &self.read(offset, WINDOW_LEN.min(body_end - offset))?);
        }
        Ok(self.has_boundary(end)?.then_some((header, end)))
    }

    /// Up to `length` bytes.
    fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>, WriteError> {
        let mut bytes = vec![0; length.min(self.len.saturating_sub(offset)) as usize];
        if !bytes.is_empty() {
            self.file.read_exact_at(&mut bytes, offset).map_err(WriteError::io("read"))?;
        }
        Ok(bytes)
    }
}
