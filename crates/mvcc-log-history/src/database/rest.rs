//! Reads a database file that is at rest where it is, which spares copying it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_reader::ReadAt;

use super::stamp::{StatusDigest, status};
use crate::HistoryError;

/// A file that is read where it is. Each read gives the bytes that it had under its stamp, or else a gap.
pub(crate) struct RestingFile {
    path: PathBuf,
    file: File,
    stamp: StatusDigest,
}

impl RestingFile {
    /// `None` except on Linux, which is known to move a file's times before it changes any byte.
    pub(crate) fn open(path: &Path, stamp: StatusDigest) -> Option<Self> {
        let file = File::open(path).ok().filter(|_| cfg!(target_os = "linux"))?;
        Some(Self { path: path.to_owned(), file, stamp })
    }
}

impl ReadAt for RestingFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let length = ReadAt::read_at(&self.file, buffer, offset)?;
        if status(&self.file.metadata()?).is_some_and(|(now, _)| now == self.stamp) {
            return Ok(length);
        }
        let cause = "it was written while a snapshot was read from it";
        Err(io::Error::other(HistoryError::gap(&self.path, cause)))
    }

    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }
}
