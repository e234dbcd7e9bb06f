//! Private copies of a source's bytes, exactly as they are stored: what is encrypted there is encrypted here.

use std::io::{self, Write};
use std::sync::Arc;

use mvcc_log_reader::ReadAt;

use crate::temporary::{BLOCK_LEN, Temporary, WriteAt};
use crate::{ErrorKind, HistoryError};

/// Once there is a file, bytes go to it in pieces of this length. Sealing makes a copy of each.
const PIECE_LEN: usize = 512 * BLOCK_LEN;

/// Bytes in memory, or past a limit in a temporary file that has no name.
pub(crate) struct Spool {
    memory: Vec<u8>,
    file: Option<Temporary>,
    is_sealed: bool,
    memory_limit: usize,
    len: u64,
}

impl Spool {
    pub(crate) fn new(memory_limit: usize) -> Self {
        Self { memory: Vec::new(), file: None, is_sealed: false, memory_limit, len: 0 }
    }

    /// For bytes that may be a sealed archive's.
    pub(crate) fn sealed(memory_limit: usize) -> Self {
        Self { is_sealed: true, ..Self::new(memory_limit) }
    }

    /// Moves this many bytes from the memory to the file.
    fn spill(&mut self, count: usize) -> io::Result<()> {
        if let Some(file) = &self.file {
            let offsets = (self.len - self.memory.len() as u64..).step_by(PIECE_LEN);
            for (piece, offset) in self.memory[..count].chunks(PIECE_LEN).zip(offsets) {
                file.write_at(piece, offset)?;
            }
            self.memory.drain(..count);
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The bytes, if none have gone to the file.
    pub(crate) fn in_memory(&self) -> Option<&[u8]> {
        self.file.is_none().then_some(&self.memory)
    }

    pub(crate) fn finish(mut self) -> io::Result<Arc<dyn ReadAt>> {
        self.spill(self.memory.len())?;
        if let Some(file) = self.file {
            return Ok(Arc::new(file));
        }
        self.memory.shrink_to_fit();
        Ok(Arc::new(self.memory))
    }

    pub(crate) fn failed(error: io::Error) -> HistoryError {
        let cause = format!("cannot keep a temporary copy of the source here: {error}");
        let remedy = "set TMPDIR to a folder with room";
        HistoryError::new(ErrorKind::Io, &std::env::temp_dir(), cause, remedy).caused_by(error)
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.memory.len() + bytes.len() > self.memory_limit {
            if self.file.is_none() {
                self.file = Some(Temporary::new(self.is_sealed)?);
            }
            self.flush()?;
            if self.memory_limit > PIECE_LEN {
                self.memory_limit = PIECE_LEN;
                self.memory.shrink_to(PIECE_LEN);
            }
        }
        self.memory.extend_from_slice(bytes);
        self.len += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.spill(self.memory.len() / BLOCK_LEN * BLOCK_LEN)
    }
}

/// A stretch of other bytes.
pub(crate) struct Stretch {
    pub(crate) bytes: Arc<dyn ReadAt>,
    pub(crate) start: u64,
    pub(crate) len: u64,
}

impl ReadAt for Stretch {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self.len.saturating_sub(offset).min(buffer.len() as u64) as usize {
            0 => Ok(0),
            length => self.bytes.read_at(&mut buffer[..length], self.start + offset),
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.len.min(self.bytes.size()?.saturating_sub(self.start)))
    }
}
