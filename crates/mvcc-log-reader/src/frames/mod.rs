//! The checksum layer: where frames are, whether they are whole, and how the log ends. It needs no key.

mod end;
mod probe;

use std::io::Write;

use mvcc_log_format::{CommitTs, FrameHeader, LogHeader, Position, Salt, Trailer, Version};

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
        if let (None, Some(maker)) = (self.header, self.input.maker()) {
            self.position = maker.start();
            self.header = self.position.map(|start| LogHeader::new(Version::V3, start.salt));
        } else if self.header.is_none() {
            self.input.forget();
            let bytes = self.input.fill(0, LogHeader::LEN).map_err(ReadError::io(0))?;
            self.header = LogHeader::parse(bytes).map_err(|cause| ReadError::corrupt(0, cause))?;
            self.position = self.header.map(|header| Position::start(header.salt));
        }
        Ok(self.header)
    }

    /// Where the next frame starts; `None` before the header is read.
    pub(crate) fn position(&self) -> Option<Position> {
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
        self.input.forget();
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

    /// The log's layout; `None` until a frame with a body has shown it.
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
        if self.input.maker().is_some() {
            return self.advance_to_made();
        }
        let probed =
            self.position.filter(|_| self.end.is_none()).map(|at| self.probe(at)).transpose()?;
        let frame = match probed {
            Some(Ok(frame)) => Some(frame),
            _ => self.next_frame_afresh()?,
        };
        Ok(frame.inspect(|frame| self.accept(frame)).is_some())
    }

    pub(crate) fn skip_damage(&mut self) -> Option<u64> {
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
        if self.input.maker().is_some() {
            Some(self.input.buffered(frame.offset))
        } else if self.is_streamed(length) {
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

    /// The frame keeps its own end, which its metadata names, until [`place_made`](Self::place_made).
    fn advance_to_made(&mut self) -> Result<bool, ReadError> {
        self.header()?;
        let Some(at) = self.position else { return Ok(false) };
        let end = self.input.make(at).map_err(ReadError::io(at.offset))?;
        let bytes = self.input.buffered(at.offset);
        let frame = bytes
            .first_chunk()
            .and_then(FrameHeader::from_bytes)
            .and_then(|header| sound_frame(header, bytes, at));
        match (end, frame) {
            (Some(end), Some(frame)) => {
                (self.latest, self.position, self.end) = (frame, Some(end), None)
            }
            (Some(_), None) => {
                return Err(ReadError::io(at.offset)(std::io::ErrorKind::InvalidData.into()));
            }
            (None, _) => self.end = Some(LogEnd::Clean),
        }
        Ok(end.is_some())
    }

    #[inline]
    pub(crate) fn place_made(&mut self) {
        if let (Some(_), Some(end)) = (self.input.maker(), self.position) {
            self.latest.end = end;
        }
    }

    #[inline]
    fn is_streamed(&self, frame_len: u64) -> bool {
        frame_len > self.limits.buffered_frame && self.input.is_file()
    }
}
