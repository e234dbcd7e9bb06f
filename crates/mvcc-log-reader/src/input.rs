use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::Position;

/// Large enough to make system calls rare, small enough to stay in the processor's cache.
const READ_AHEAD: usize = 256 * 1024;
/// Reads double from this, so that a short look at a log touches little memory.
const FIRST_READ: usize = 4 * 1024;

/// Bytes that can be read at any offset, and that may change or grow between reads.
pub trait ReadAt: Send + Sync {
    /// Reads up to `buffer.len()` bytes from `offset`; 0 means the end.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// The current length.
    fn size(&self) -> io::Result<u64>;

    /// Reads until the buffer is full or the bytes end, and returns how many there were.
    fn read_fully_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.read_at(&mut buffer[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    /// Like [`read_fully_at`](Self::read_fully_at), when what follows is probably not wanted. Nothing is read ahead.
    fn read_only_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_fully_at(buffer, offset)
    }
}

impl ReadAt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::read_at(self, buffer, offset);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_read(self, buffer, offset);
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }
}

impl ReadAt for Vec<u8> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        from(self, offset).read(buffer)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }
}

impl<T: ReadAt + ?Sized> ReadAt for Arc<T> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        (**self).read_at(buffer, offset)
    }

    fn read_only_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        (**self).read_only_at(buffer, offset)
    }

    fn size(&self) -> io::Result<u64> {
        (**self).size()
    }
}

#[inline]
fn from(bytes: &[u8], offset: u64) -> &[u8] {
    usize::try_from(offset).ok().and_then(|offset| bytes.get(offset..)).unwrap_or_default()
}

enum Origin<'a> {
    Slice(&'a [u8]),
    File(Arc<dyn ReadAt + 'a>),
    Pipe(Box<dyn Read + Send + 'a>),
    Made(Box<dyn FrameMaker + 'a>),
}

/// Makes a frame for each frame of another log, as it is needed. Each stands at the position of the one that it is for.
#[doc(hidden)]
pub trait FrameMaker: Send {
    /// The position before the first.
    fn start(&self) -> Option<Position>;

    /// Appends the next one to `out`, clear and as it would be stored at `at`. Returns where the one that it is for ends.
    fn make(&mut self, at: Position, out: &mut Vec<u8>) -> io::Result<Option<Position>>;
}

/// Where a log's bytes come from.
pub struct Input<'a> {
    origin: Origin<'a>,
    /// `buffer[..filled]` holds the bytes from offset `start`. A slice needs none.
    buffer: Vec<u8>,
    start: u64,
    filled: usize,
    read_ahead: usize,
}

impl<'a> Input<'a> {
    /// A log in memory. Unencrypted ops are lent straight from it.
    pub fn slice(bytes: &'a [u8]) -> Self {
        Self::from_origin(Origin::Slice(bytes))
    }

    /// A file, or anything else that can be read at any offset.
    pub fn file(file: impl ReadAt + 'a) -> Self {
        Self::from_origin(Origin::File(Arc::new(file)))
    }

    /// A stream that is read once, from the start of the log. Each frame is held whole.
    pub fn pipe(stream: impl Read + Send + 'a) -> Self {
        Self::from_origin(Origin::Pipe(Box::new(stream)))
    }

    /// Opens a path for reading only: as a file if it is a regular one, else as a pipe.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(if file.metadata()?.is_file() { Self::file(file) } else { Self::pipe(file) })
    }

    #[doc(hidden)]
    pub fn made(maker: impl FrameMaker + 'a) -> Self {
        Self::from_origin(Origin::Made(Box::new(maker)))
    }

    #[inline]
    pub(crate) fn maker(&self) -> Option<&(dyn FrameMaker + 'a)> {
        if let Origin::Made(maker) = &self.origin { Some(&**maker) } else { None }
    }

    /// Has the next made frame be all that is buffered, at the offset of `at`.
    pub(crate) fn make(&mut self, at: Position) -> io::Result<Option<Position>> {
        let Origin::Made(maker) = &mut self.origin else { return Ok(None) };
        self.buffer.clear();
        let end = maker.make(at, &mut self.buffer);
        (self.start, self.filled) = (at.offset, self.buffer.len());
        end
    }

    fn from_origin(origin: Origin<'a>) -> Self {
        Self { origin, buffer: Vec::new(), start: 0, filled: 0, read_ahead: FIRST_READ }
    }

    pub(crate) fn is_file(&self) -> bool {
        matches!(self.origin, Origin::File(_))
    }

    pub(crate) fn shared_file(&self) -> Option<Arc<dyn ReadAt + 'a>> {
        if let Origin::File(file) = &self.origin { Some(file.clone()) } else { None }
    }

    pub(crate) fn is_pipe(&self) -> bool {
        matches!(self.origin, Origin::Pipe(_))
    }

    /// The bytes from `offset` that are in memory.
    #[inline]
    pub(crate) fn buffered(&self, offset: u64) -> &[u8] {
        match self.origin {
            Origin::Slice(bytes) => from(bytes, offset),
            _ => from(&self.buffer[..self.filled], offset.wrapping_sub(self.start)),
        }
    }

    /// Brings `wanted` bytes from `offset` into memory, or as many as there are, and lets earlier ones go.
    #[inline]
    pub(crate) fn fill(&mut self, offset: u64, wanted: usize) -> io::Result<&[u8]> {
        if self.buffered(offset).len() < wanted {
            self.refill(offset, wanted)?;
        }
        Ok(self.buffered(offset))
    }

    fn refill(&mut self, offset: u64, wanted: usize) -> io::Result<()> {
        let buffered_end = self.start + self.filled as u64;
        match &mut self.origin {
            Origin::Slice(_) | Origin::Made(_) => return Ok(()),
            Origin::Pipe(_) if offset < self.start => {
                return Err(io::Error::new(ErrorKind::NotSeekable, "a pipe cannot be read again"));
            }
            Origin::Pipe(pipe) if offset > buffered_end => {
                io::copy(&mut pipe.take(offset - buffered_end), &mut io::sink())?;
            }
            _ => {}
        }
        if self.filled >= self.read_ahead {
            self.read_ahead = (2 * self.read_ahead).min(READ_AHEAD);
        }
        let kept = self.buffered(offset).len();
        self.buffer.copy_within(self.filled - kept..self.filled, 0);
        (self.start, self.filled) = (offset, kept);
        while self.filled < wanted {
            if self.filled == self.buffer.len() || self.buffer.len() < self.read_ahead {
                // Grow with the bytes that really arrive, never by what a header claims.
                let grown = (self.filled * 2).min(wanted).max(self.read_ahead);
                self.buffer.try_reserve_exact(grown - self.buffer.len())?;
                self.buffer.resize(grown, 0);
            }
            let limit = self.buffer.len().min(wanted.max(self.read_ahead));
            let free = &mut self.buffer[self.filled..limit];
            let read = match &mut self.origin {
                Origin::Slice(_) | Origin::Made(_) => Ok(0),
                Origin::File(file) => file.read_at(free, offset + self.filled as u64),
                Origin::Pipe(pipe) => pipe.read(free),
            };
            match read {
                Ok(0) => break,
                Ok(count) => self.filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Forgets what was read from a file, which may have changed since.
    pub(crate) fn forget(&mut self) {
        if self.is_file() {
            self.filled = 0;
        }
    }

    /// A file's length now; otherwise the end of what is in memory.
    pub(crate) fn known_len(&self) -> io::Result<u64> {
        match &self.origin {
            Origin::Slice(bytes) => Ok(bytes.len() as u64),
            Origin::File(file) => file.size(),
            Origin::Pipe(_) | Origin::Made(_) => Ok(self.start + self.filled as u64),
        }
    }

    /// Reads past the buffer from a file, and from memory otherwise. Returns how many bytes there were.
    pub(crate) fn read_fresh(&self, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        match &self.origin {
            Origin::File(file) => file.read_fully_at(out, offset),
            _ => self.buffered(offset).read(out),
        }
    }
}
