//! The checksum layer: where frames are, whether they are whole, and how the log ends. It needs no key.

use std::io::Write;

use mvcc_log_crypto::Cipher;
use mvcc_log_format::damage::Tail;
use mvcc_log_format::{
    CommitTs, FormatError, FrameHeader, LogHeader, Position, Salt, Trailer, Version, checksum,
};

use crate::large::Windows;
use crate::layout::{Layout, sound_frame};
use crate::{Input, Limits, ReadError};

/// A frame whose checksum matched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frame {
    /// Its header.
    pub header: FrameHeader,
    /// Where it starts.
    pub offset: u64,
    /// Where it ends: the position to resume from once it is dealt with.
    pub end: Position,
}

/// How a log that is not corrupt ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogEnd {
    /// Exactly after a frame or the header, or with no bytes at all.
    Clean,
    /// In bytes that are no frame, with no sound frame after them: a write in progress, or one cut by a crash.
    #[non_exhaustive]
    Torn {
        /// Where those bytes start.
        offset: u64,
        /// How many there are.
        len: u64,
    },
}

/// Walks a log's frames and checks their checksums, without opening them. [`Reader`](crate::Reader) builds on it.
pub struct Frames<'a> {
    pub(crate) input: Input<'a>,
    limits: Limits,
    header: Option<LogHeader>,
    position: Option<Position>,
    /// The frame that was found last, and the checksum that it continues.
    pub(crate) latest: Frame,
    seed: u32,
    /// What encryption adds to each chunk. The log does not say, so the first frame with a body shows it.
    overhead: Option<usize>,
    pub(crate) windows: Windows,
    end: Option<LogEnd>,
    after_damage: Option<Position>,
}

impl<'a> Frames<'a> {
    /// Nothing is read before the first call that needs it.
    pub fn new(input: Input<'a>, limits: Limits) -> Self {
        Self {
            input,
            limits,
            header: None,
            position: None,
            latest: Frame {
                header: FrameHeader::plain(CommitTs(0), 0, 0),
                offset: 0,
                end: Position::start(Salt(0)),
            },
            seed: 0,
            overhead: None,
            windows: Windows::default(),
            end: None,
            after_damage: None,
        }
    }

    /// The log's header; `None` while the log is empty.
    pub fn header(&mut self) -> Result<Option<LogHeader>, ReadError> {
        if self.header.is_none() {
            self.input.forget();
            let bytes = self.input.fill(0, LogHeader::LEN).map_err(ReadError::io(0))?;
            self.header = LogHeader::parse(bytes).map_err(|cause| ReadError::corrupt(0, cause))?;
            self.position = self.header.map(|header| Position::start(header.salt));
        }
        Ok(self.header)
    }

    /// Where the next frame starts; `None` before the header is read.
    pub fn position(&self) -> Option<Position> {
        self.position
    }

    /// How the log ended, if the last call to [`next_frame`](Self::next_frame) found no frame.
    pub fn end(&self) -> Option<LogEnd> {
        self.end
    }

    /// Goes on from `position`, after checking that this log's salt and checksum chain lead there.
    pub fn resume(&mut self, position: Position) -> Result<(), ReadError> {
        if self.header()?.is_none_or(|header| header.salt != position.salt) {
            return Err(ReadError::OtherGeneration);
        }
        if self.input.is_pipe() && position != Position::start(position.salt) {
            let offset = position.offset.saturating_sub(Trailer::LEN as u64);
            self.input.fill(offset, Trailer::LEN).map_err(ReadError::io(offset))?;
        }
        self.check_chain(position)?;
        self.position = Some(position);
        Ok(())
    }

    /// The next sound frame; `None` at the end, which [`end`](Self::end) describes.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Frame>, ReadError> {
        Ok(self.advance()?.then_some(self.latest))
    }

    /// Moves [`latest`](Self::latest) to the next sound frame; `false` at the end.
    #[inline(always)]
    pub(crate) fn advance(&mut self) -> Result<bool, ReadError> {
        if self.advance_in_buffer().is_some() { Ok(true) } else { self.advance_with_reads() }
    }

    /// The common case: a small sound frame of the known layout that is in memory already. The frame is written where
    /// it stays, because passing it up through layers of `Result` took a third of the time for a small one.
    #[inline(always)]
    fn advance_in_buffer(&mut self) -> Option<()> {
        let (at, layout) = self.position.zip(self.layout()).filter(|_| self.end.is_none())?;
        let bytes = self.input.buffered(at.offset);
        let (header, length) = layout.measure(bytes)?;
        self.accept(&sound_frame(header, bytes.get(..length)?, at)?);
        Some(())
    }

    /// `None` before a frame with a body has shown it.
    #[inline(always)]
    pub(crate) fn layout(&self) -> Option<Layout> {
        Some(Layout {
            overhead: self.overhead?,
            allows_extended: self.header?.version != Version::V2,
            longest_frame: self.limits.buffered_frame.min(self.limits.pipe_frame),
        })
    }

    /// Makes the sound frame at the position the latest one.
    #[inline(always)]
    pub(crate) fn accept(&mut self, frame: &Frame) {
        if let Some(at) = &mut self.position {
            (self.seed, at.offset, at.checksum) =
                (at.checksum, frame.end.offset, frame.end.checksum);
        }
        (self.latest, self.end) = (*frame, None);
    }

    /// Moves past frames that are known to be sound.
    #[inline]
    pub(crate) fn skip_to(&mut self, position: Position) {
        self.position = Some(position);
    }

    #[inline(never)]
    fn advance_with_reads(&mut self) -> Result<bool, ReadError> {
        let probed =
            self.position.filter(|_| self.end.is_none()).map(|at| self.probe(at)).transpose()?;
        let frame = match probed {
            Some(Ok(frame)) => Some(frame),
            _ => self.next_frame_afresh()?,
        };
        Ok(frame.inspect(|frame| self.accept(frame)).is_some())
    }

    /// After [`ReadError::Corrupt`], moves to the next sound frame and returns its offset, if there is one.
    /// The transactions in between are lost, so this is for looking at damage, not for consuming changes.
    pub fn skip_damage(&mut self) -> Option<u64> {
        self.position = Some(self.after_damage.take()?);
        self.position.map(|position| position.offset)
    }

    /// Writes the frame that [`next_frame`](Self::next_frame) just returned, as it is stored.
    pub fn copy_frame(&self, frame: &Frame, out: &mut impl Write) -> Result<(), ReadError> {
        let mut write = |bytes: &[u8]| out.write_all(bytes).map_err(ReadError::io(frame.offset));
        if let Some(stored) = self.stored(frame) {
            return write(stored);
        }
        write(&self.input.buffered(frame.offset)[..frame.header.header_len()])?;
        let mut window = Vec::new();
        for index in 0..self.windows.count() {
            window.clear();
            self.append_window(frame, index, &mut window)?;
            write(&window)?;
        }
        write(&Trailer { checksum: frame.end.checksum }.encode())
    }

    /// The latest frame's bytes, unless it is too large to hold.
    #[inline]
    pub(crate) fn stored(&self, frame: &Frame) -> Option<&[u8]> {
        let length = frame.end.offset - frame.offset;
        if self.is_streamed(length) {
            None
        } else {
            self.input.buffered(frame.offset).get(..length as usize)
        }
    }

    pub(crate) fn append_window(
        &self,
        frame: &Frame,
        index: u64,
        out: &mut Vec<u8>,
    ) -> Result<(), ReadError> {
        if self.windows.append(&self.input, index, out)? {
            return Ok(());
        }
        self.fresh_header(frame.end)?;
        Err(ReadError::Rewritten { offset: frame.end.offset })
    }

    #[inline]
    pub(crate) fn overhead(&self) -> usize {
        self.overhead.unwrap_or(0)
    }

    /// Steps back before the latest frame, whose contents are bad, so that it cannot be passed by accident.
    pub(crate) fn reject(&mut self) {
        self.position =
            Some(Position { offset: self.latest.offset, checksum: self.seed, ..self.latest.end });
        self.after_damage = Some(self.latest.end);
    }

    #[inline]
    fn is_streamed(&self, frame_len: u64) -> bool {
        frame_len > self.limits.buffered_frame && self.input.is_file()
    }

    /// The buffer showed no frame. A live file may have changed under it, so look again before judging.
    #[cold]
    fn next_frame_afresh(&mut self) -> Result<Option<Frame>, ReadError> {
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

    /// The inner error says why there is no sound frame at `at`.
    #[inline]
    fn probe(&mut self, at: Position) -> Result<Result<Frame, FormatError>, ReadError> {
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
    fn fresh_header(&self, position: Position) -> Result<LogHeader, ReadError> {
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

    fn check_chain(&self, position: Position) -> Result<(), ReadError> {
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

    fn trailer_before(&self, end: u64) -> Result<Option<Trailer>, ReadError> {
        let length = self.input.known_len().map_err(ReadError::io(end))?;
        if !((LogHeader::LEN + Trailer::LEN) as u64..=length).contains(&end) {
            return Ok(None);
        }
        let (offset, mut bytes) = (end - Trailer::LEN as u64, [0; Trailer::LEN]);
        self.input.read_fresh(offset, &mut bytes).map_err(ReadError::io(offset))?;
        Ok(Trailer::parse(&bytes))
    }
}
