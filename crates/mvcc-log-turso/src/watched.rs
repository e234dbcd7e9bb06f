//! The database file, watched for what the engine does not tell its storage: that a checkpoint has committed, or
//! that the database is leaving MVCC mode.

use std::sync::Arc;

use turso_core::io::FileSyncType;
use turso_core::{Buffer, Completion, File, Result};

use crate::Error;
use crate::storage::Storage;

/// Where page 1 has its read and write versions, which stay clear under encryption.
const VERSIONS: std::ops::Range<usize> = 18..20;
const MVCC_VERSIONS: [u8; 2] = [255, 255];

pub(crate) struct WatchedFile(pub(crate) Arc<Storage>);

impl WatchedFile {
    fn file(&self) -> &dyn File {
        &*self.0.files.database.file
    }

    fn watch(&self, offset: u64, buffer: &Buffer) -> Result<()> {
        let stays_in_mvcc = offset > 0 || buffer.as_slice().get(VERSIONS) == Some(&MVCC_VERSIONS);
        self.0.step(|journal| {
            journal.note_page_write();
            match journal.logged_len() {
                _ if stays_in_mvcc => Ok(()),
                // Writes in another mode move neither log nor boundary, so the break is made before the first.
                0 => journal.break_off(),
                _ => Err(Error::refused(
                    self.0.files.log_path(),
                    "it has commits that leaving MVCC mode would lose; stop other writers first",
                )),
            }
        })
    }
}

impl File for WatchedFile {
    fn pwrite(&self, offset: u64, buffer: Arc<Buffer>, done: Completion) -> Result<Completion> {
        self.watch(offset, &buffer)?;
        self.file().pwrite(offset, buffer, done)
    }

    fn pwritev(
        &self,
        offset: u64,
        buffers: Vec<Arc<Buffer>>,
        done: Completion,
    ) -> Result<Completion> {
        buffers.first().map_or(Ok(()), |first| self.watch(offset, first))?;
        self.file().pwritev(offset, buffers, done)
    }

    fn pread(&self, offset: u64, done: Completion) -> Result<Completion> {
        self.file().pread(offset, done)
    }

    fn sync(&self, done: Completion, sync_type: FileSyncType) -> Result<Completion> {
        self.file().sync(done, sync_type)
    }

    fn truncate(&self, length: u64, done: Completion) -> Result<Completion> {
        self.file().truncate(length, done)
    }

    fn size(&self) -> Result<u64> {
        self.file().size()
    }

    fn lock_file(&self, exclusive: bool) -> Result<()> {
        self.file().lock_file(exclusive)
    }

    fn unlock_file(&self) -> Result<()> {
        self.file().unlock_file()
    }
}
