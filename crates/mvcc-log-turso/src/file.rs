//! One of the engine's files, behind the blocking interfaces of the reader and the writer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mvcc_log_cdc::reader::ReadAt;
use mvcc_log_writer::LogFile;
use turso_core::io::FileSyncType;
use turso_core::{Buffer, Completion, CompletionError, File, IO, LimboError, OpenFlags};

/// The engine counts the bytes of one transfer in an `i32`.
const MAX_TRANSFER: usize = 1 << 30;

/// Clones share one descriptor.
#[derive(Clone)]
pub(crate) struct EngineFile {
    io: Arc<dyn IO>,
    pub(crate) file: Arc<dyn File>,
    /// `PRAGMA fullfsync`, as of the engine's latest sync.
    full_sync: Arc<AtomicBool>,
}

impl EngineFile {
    pub(crate) fn open(io: &Arc<dyn IO>, path: &str, flags: OpenFlags) -> turso_core::Result<Self> {
        // No direct I/O, since our reads are not aligned.
        let file = io.open_file(path, flags, false)?;
        Ok(Self { io: io.clone(), file, full_sync: Arc::default() })
    }

    pub(crate) fn set_sync_type(&self, sync_type: FileSyncType) {
        self.full_sync.store(sync_type == FileSyncType::FullFsync, Ordering::Relaxed);
    }

    fn finish(&self, started: turso_core::Result<Completion>) -> io::Result<()> {
        started.and_then(|completion| self.io.wait_for_completion(completion)).map_err(to_io)
    }
}

impl ReadAt for EngineFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let target = Arc::new(Buffer::new(vec![0; buffer.len().min(MAX_TRANSFER)]));
        let count = Arc::new(std::sync::OnceLock::new());
        let report = count.clone();
        let completion = Completion::new_read(target.clone(), move |result| {
            report.get_or_init(|| result.map_or(0, |(_, count)| count as usize));
            None
        });
        self.finish(self.file.pread(offset, completion))?;
        let count = count.get().map_or(0, |&count| count.min(target.len()));
        buffer[..count].copy_from_slice(&target.as_slice()[..count]);
        Ok(count)
    }

    fn size(&self) -> io::Result<u64> {
        self.file.size().map_err(to_io)
    }
}

impl LogFile for EngineFile {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let is_whole = self.read_fully_at(buffer, offset)? == buffer.len();
        if is_whole { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    /// The engine's files write all of a buffer or fail.
    fn write_all_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        for (piece, offset) in bytes.chunks(MAX_TRANSFER).zip((offset..).step_by(MAX_TRANSFER)) {
            let buffer = Arc::new(Buffer::new(piece.to_vec()));
            self.finish(self.file.pwrite(offset, buffer, Completion::new_write(|_| {})))?;
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        ReadAt::size(self)
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.finish(self.file.truncate(length, Completion::new_trunc(|_| {})))
    }

    fn sync(&mut self) -> io::Result<()> {
        let is_full = self.full_sync.load(Ordering::Relaxed);
        let sync_type = if is_full { FileSyncType::FullFsync } else { FileSyncType::Fsync };
        self.finish(self.file.sync(Completion::new_sync(|_| {}), sync_type))
    }
}

fn to_io(error: LimboError) -> io::Error {
    match error {
        LimboError::CompletionError(CompletionError::IOError(kind, _)) => kind.into(),
        other => io::Error::other(other),
    }
}
