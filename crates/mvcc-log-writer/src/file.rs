use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

/// The storage under a [`LogWriter`](crate::LogWriter). An engine implements it over its own I/O.
pub trait LogFile {
    /// Fills `buffer` from `offset`.
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Writes all of `bytes` at `offset`. After an error, any part of them may have been written.
    fn write_all_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// The current length.
    fn size(&self) -> io::Result<u64>;
    /// Cuts the file to `length` bytes.
    fn truncate(&mut self, length: u64) -> io::Result<()>;
    /// Makes all writes and cuts so far durable.
    fn sync(&mut self) -> io::Result<()>;
}

/// The file must be open for reading and writing, not appending. A new one is durable once its folder is synced too.
impl LogFile for File {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut file = self;
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(buffer)
    }

    fn write_all_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::write_all_at(self, bytes, offset);
        #[cfg(not(unix))]
        return self.seek(SeekFrom::Start(offset)).and_then(|_| io::Write::write_all(self, bytes));
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.set_len(length)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}
