//! Tells from the file system alone that a database file is as it was, which spares reading or copying it.
//!
//! Every write moves a file's status change time, and no program can set that back. The clock behind it is coarse, so
//! a stamp counts only if it was taken a while after the last write.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use mvcc_log_reader::ReadAt;

use crate::HistoryError;

/// Several ticks of the slowest kernel clock, and longer than a busy application goes without a commit.
const QUIET: Duration = Duration::from_millis(50);
/// For a file system whose times are whole seconds, or even ones.
const COARSE_QUIET: Duration = Duration::from_millis(2050);

/// A digest of a file's identity, length and times.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RestStamp(pub(crate) u64);

impl RestStamp {
    /// The present one, to compare with one that [`at_rest`](Self::at_rest) gave.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        Some(status(&path.metadata().ok()?)?.0)
    }

    /// The stamp of a file that has not been written for a while. It waits for that, but only briefly.
    pub(crate) fn at_rest(path: &Path) -> Option<Self> {
        let (stamp, changed) = status(&path.metadata().ok()?)?;
        let quiet = if changed.subsec_nanos() == 0 { COARSE_QUIET } else { QUIET };
        let wait = (changed + quiet).saturating_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?);
        if wait > QUIET {
            return None;
        }
        std::thread::sleep(wait);
        stamp.if_still_of(path)
    }

    pub(crate) fn if_still_of(self, path: &Path) -> Option<Self> {
        Self::of(path).filter(|&now| now == self)
    }
}

/// The stamp, and the status change time since 1970.
#[cfg(unix)]
fn status(file: &Metadata) -> Option<(RestStamp, Duration)> {
    use std::os::unix::fs::MetadataExt;
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
    let times = [file.ctime(), file.ctime_nsec(), file.mtime(), file.mtime_nsec()];
    let fields = [file.ino(), file.len()].into_iter().chain(times.map(i64::cast_unsigned));
    let bytes = Vec::from_iter(fields.flat_map(u64::to_le_bytes));
    Some((RestStamp(xxhash_rust::xxh3::xxh3_64(&bytes)), changed))
}

#[cfg(not(unix))]
fn status(_: &Metadata) -> Option<(RestStamp, Duration)> {
    None
}

/// A file that is read where it is. Each read gives the bytes that it had under its stamp, or else a gap.
pub(crate) struct RestingFile {
    path: PathBuf,
    file: File,
    stamp: RestStamp,
}

impl RestingFile {
    /// `None` except on Linux, which is known to move a file's times before it changes any byte.
    pub(crate) fn open(path: &Path, stamp: RestStamp) -> Option<Self> {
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
