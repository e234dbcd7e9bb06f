//! Looks for a sound frame at one place, reading what that takes and trying each layout until one is known.

use mvcc_log_crypto::Cipher;
use mvcc_log_format::{FormatError, FrameHeader, Position, Trailer, Version, checksum};

use super::{Frame, Frames};
use crate::ReadError;

impl Frames<'_> {
    /// The inner error says why there is no sound frame at `at`.
    #[inline]
    pub(super) fn probe(&mut self, at: Position) -> Result<Result<Frame, FormatError>, ReadError> {
        let mut parsed = FrameHeader::parse(self.input.buffered(at.offset));
        // The shortest frame is shorter than the longest header, and a pipe must not be asked for too much.
        for wanted in [FrameHeader::MAX_LEN - Trailer::LEN, FrameHeader::MAX_LEN] {
            if parsed == Ok(None) {
                parsed = FrameHeader::parse(
                    self.input.fill(at.offset, wanted).map_err(ReadError::io(at.offset))?,
                );
            }
        }
        let header = match parsed {
            Ok(Some(header)) => header,
            Ok(None) => return Ok(Err(FormatError::FrameLength)),
            Err(cause) => return Ok(Err(cause)),
        };
        let probed = match self.overhead {
            Some(overhead) => self.probe_body(at, header, overhead)?,
            None => self.probe_each_layout(at, header)?,
        };
        if let Ok(frame) = &probed
            && header.extended
            && self.header.is_some_and(|log| log.version == Version::V2)
        {
            self.require_upgrade(frame)?;
        }
        Ok(probed)
    }

    #[cold]
    fn probe_each_layout(
        &mut self,
        at: Position,
        header: FrameHeader,
    ) -> Result<Result<Frame, FormatError>, ReadError> {
        let mut cause = FormatError::FrameLength;
        for &overhead in Cipher::OVERHEADS {
            match self.probe_body(at, header, overhead)? {
                Ok(frame) => {
                    self.overhead = (header.body_len() > 0).then_some(overhead);
                    return Ok(Ok(frame));
                }
                Err(FormatError::FrameLength) => {}
                Err(closer) => cause = closer,
            }
        }
        Ok(Err(cause))
    }

    #[inline]
    fn probe_body(
        &mut self,
        at: Position,
        header: FrameHeader,
        overhead: usize,
    ) -> Result<Result<Frame, FormatError>, ReadError> {
        let length = header.frame_len(overhead);
        let mut frame = Frame {
            header,
            offset: at.offset,
            end: Position { offset: at.offset.saturating_add(length), ..at },
        };
        let found = if self.is_streamed(length) {
            self.checksums_of_streamed(&frame, overhead)?
        } else if length > self.limits.pipe_frame && self.input.is_pipe() {
            None
        } else {
            let wanted = usize::try_from(length).unwrap_or(usize::MAX);
            let bytes = self.input.fill(at.offset, wanted).map_err(ReadError::io(at.offset))?;
            bytes.get(..wanted).and_then(<[u8]>::split_last_chunk).and_then(|(covered, trailer)| {
                Some((Trailer::parse(trailer)?.checksum, checksum(at.checksum, covered)))
            })
        };
        Ok(match found {
            None => Err(FormatError::FrameLength),
            Some((stored, computed)) if stored != computed => Err(FormatError::FrameChecksum),
            Some((stored, _)) => {
                frame.end.checksum = stored;
                Ok(frame)
            }
        })
    }

    /// The stored and the computed checksum. `frame.end` still holds the seed.
    fn checksums_of_streamed(
        &mut self,
        frame: &Frame,
        overhead: usize,
    ) -> Result<Option<(u32, u32)>, ReadError> {
        let Some(trailer) = self.trailer_before(frame.end.offset)? else { return Ok(None) };
        let header = &self.input.buffered(frame.offset)[..frame.header.header_len()];
        let seed = checksum(frame.end.checksum, header);
        let computed = self.windows.survey(&self.input, frame, overhead, seed)?;
        Ok(computed.map(|computed| (trailer.checksum, computed)))
    }

    #[cold]
    fn require_upgrade(&mut self, frame: &Frame) -> Result<(), ReadError> {
        if self.input.is_file() {
            self.header = Some(self.fresh_header(frame.end)?);
        }
        if self.header.is_some_and(|log| log.version == Version::V2) {
            self.after_damage = Some(frame.end);
            return Err(ReadError::corrupt(frame.offset, FormatError::FrameVersion));
        }
        Ok(())
    }
}
