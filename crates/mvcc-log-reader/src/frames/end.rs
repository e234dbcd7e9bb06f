//! Decides what it means that no frame follows: a clean end, a torn tail, corruption, or a file that was rewritten.

use mvcc_log_crypto::Cipher;
use mvcc_log_format::damage::Tail;
use mvcc_log_format::{LogHeader, Position, Trailer};

use super::{Frame, Frames, LogEnd};
use crate::ReadError;

impl Frames<'_> {
    /// The buffer showed no frame. A live file may have changed under it, so look again before judging.
    #[cold]
    pub(super) fn next_frame_afresh(&mut self) -> Result<Option<Frame>, ReadError> {
        (self.end, self.after_damage) = (None, None);
        self.header()?;
        let Some(at) = self.position else {
            let len = self.input.known_len().map_err(ReadError::io(0))?;
            self.end = Some(if len == 0 { LogEnd::Clean } else { LogEnd::Torn { offset: 0, len } });
            return Ok(None);
        };
        let mut suspected = false;
        loop {
            self.input.forget();
            let cause = match self.probe(at)? {
                Ok(frame) => return Ok(Some(frame)),
                Err(cause) => cause,
            };
            let found = self.search_tail(at);
            if self.input.is_file() {
                // An end that was caused by a cut or a rewrite must not pass for the end of this history.
                self.fresh_header(at)?;
                self.check_chain(at)?;
            }
            match found? {
                (None, len) => {
                    let offset = at.offset;
                    self.end =
                        Some(if len == 0 { LogEnd::Clean } else { LogEnd::Torn { offset, len } });
                    return Ok(None);
                }
                // A writer may have finished the bad frame, and more, while we searched.
                (Some(_), _) if !suspected && self.input.is_file() => suspected = true,
                (Some(next), _) => {
                    self.after_damage = Some(next);
                    let next_sound_frame = Some(next.offset);
                    return Err(ReadError::Corrupt {
                        offset: at.offset,
                        cause: cause.into(),
                        next_sound_frame,
                    });
                }
            }
        }
    }

    /// The first sound frame after `at`, and how many bytes follow `at`.
    fn search_tail(&mut self, at: Position) -> Result<(Option<Position>, u64), ReadError> {
        let mut wanted = self.input.buffered(at.offset).len().max(64 * 1024);
        loop {
            let exhausted = !self.input.is_pipe()
                || self.input.fill(at.offset, wanted).map_err(ReadError::io(at.offset))?.len()
                    < wanted;
            let end = self.input.known_len().map_err(ReadError::io(at.offset))?;
            let read = |offset, out: &mut [u8]| {
                let count = self.input.read_fresh(offset, out).map_err(ReadError::io(offset))?;
                out[count..].fill(0);
                Ok(())
            };
            let chunk_overheads =
                self.overhead.as_ref().map_or(Cipher::OVERHEADS, std::slice::from_ref);
            let found = Tail { read, start: at, end, chunk_overheads }.next_sound_frame()?;
            if found.is_some() || exhausted {
                return Ok((found, end.saturating_sub(at.offset)));
            }
            let limit = self.limits.pipe_frame;
            if wanted as u64 >= limit {
                return Err(ReadError::TooLarge {
                    offset: at.offset,
                    what: "a frame from a pipe",
                    limit,
                });
            }
            wanted = wanted.saturating_mul(2).min(usize::try_from(limit).unwrap_or(usize::MAX));
        }
    }

    /// The header as it is in the file now, which must still have the salt of `position`.
    pub(super) fn fresh_header(&self, position: Position) -> Result<LogHeader, ReadError> {
        let mut bytes = [0; LogHeader::LEN];
        let mut parsed = Ok(None);
        // A read can meet the header half rewritten, so a bad one is read twice.
        for _ in 0..2 {
            let count = self.input.read_fresh(0, &mut bytes).map_err(ReadError::io(0))?;
            parsed = LogHeader::parse(&bytes[..count]);
            if parsed.is_ok() {
                break;
            }
        }
        let header = parsed.map_err(|cause| ReadError::corrupt(0, cause))?;
        header.filter(|header| header.salt == position.salt).ok_or(ReadError::OtherGeneration)
    }

    pub(super) fn check_chain(&self, position: Position) -> Result<(), ReadError> {
        let expected = Trailer { checksum: position.checksum };
        if position == Position::start(position.salt)
            || self.trailer_before(position.offset)? == Some(expected)
        {
            return Ok(());
        }
        if self.input.is_file() {
            self.fresh_header(position)?;
        }
        Err(ReadError::Rewritten { offset: position.offset })
    }

    pub(super) fn trailer_before(&self, end: u64) -> Result<Option<Trailer>, ReadError> {
        let length = self.input.known_len().map_err(ReadError::io(end))?;
        if !((LogHeader::LEN + Trailer::LEN) as u64..=length).contains(&end) {
            return Ok(None);
        }
        let (offset, mut bytes) = (end - Trailer::LEN as u64, [0; Trailer::LEN]);
        self.input.read_fresh(offset, &mut bytes).map_err(ReadError::io(offset))?;
        Ok(Trailer::parse(&bytes))
    }
}
