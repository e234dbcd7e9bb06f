//! What the file system says of a file, which spares reading it.
//!
//! A [`FileStamp`] tells that a file was written or replaced. It leaves out the status change time, so that `chmod`
//! does not pass for a write. A [`StatusDigest`] proves that a file was not written. It has that time, which every write
//! moves and no program can set back. The clock is coarse, so the digest counts only if it was taken a while after the
//! last write. Archives and targets store the first, and positions the second.

use std::fs::Metadata;
use std::path::Path;
use std::time::{Duration, SystemTime};

use mvcc_log_store::present;
use serde::{Deserialize, Serialize};

use crate::HistoryError;

/// A file's identity, length and times.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileStamp {
    pub(crate) len: u64,
    /// The times of its birth and of the last write, in nanoseconds since 1970.
    created: Option<u64>,
    pub(super) modified: Option<u64>,
    /// Device and inode, where there are such.
    pub(crate) identity: (u64, u64),
}

impl FileStamp {
    /// `None` if there is no such file.
    pub fn of(path: &Path) -> Result<Option<Self>, HistoryError> {
        let metadata = present(path.metadata()).map_err(HistoryError::io(path))?;
        Ok(metadata.as_ref().map(Self::new))
    }

    pub(crate) fn new(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            (metadata.dev(), metadata.ino())
        };
        #[cfg(not(unix))]
        let identity = (0, 0);
        let [created, modified] = [metadata.created(), metadata.modified()].map(|time| {
            Some(time.ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos() as u64)
        });
        Self { len: metadata.len(), created, modified, identity }
    }

    /// Whether both are of one file. Devices are numbered anew at a restart, and inodes are used again.
    pub fn is_same_file(&self, other: &Self) -> bool {
        (self.identity.1, self.created) == (other.identity.1, other.created)
    }

    /// Whether the clock has moved on since the last write, so that the next one gives another stamp.
    pub(crate) fn is_settled(&self) -> bool {
        /// More than a tick of the slowest kernel clock.
        const TICK: Duration = Duration::from_millis(12);
        let is_past = |nanos: u64| {
            let wait = if nanos.is_multiple_of(1_000_000_000) { COARSE_QUIET } else { TICK };
            let age = (SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)).elapsed();
            // A time in the future is from before the clock was set back.
            age.unwrap_or_else(|ahead| ahead.duration()) > wait
        };
        self.modified.is_some_and(is_past)
    }

    pub(crate) fn is_written_after(&self, other: &Self) -> bool {
        self.modified.zip(other.modified).is_some_and(|(own, other)| own > other)
    }

    /// Whether both are of one file, which was not written in between.
    pub fn is_same_state(&self, other: &Self) -> bool {
        self.is_same_file(other) && (self.len, self.modified) == (other.len, other.modified)
    }
}

/// Several ticks of the slowest kernel clock, and longer than a busy application goes without a commit.
const QUIET: Duration = Duration::from_millis(50);
/// For a file system that rounds its times to one or two seconds.
const COARSE_QUIET: Duration = Duration::from_millis(2050);

/// A digest of a file's inode, length, modification time and status change time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StatusDigest(pub(crate) u64);

impl StatusDigest {
    /// The digest of a file that has not been written for a while. It waits for that, but only briefly.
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

    /// This digest, if the file still has it.
    pub(crate) fn if_still_of(self, path: &Path) -> Option<Self> {
        let (now, _) = status(&path.metadata().ok()?)?;
        (now == self).then_some(self)
    }
}

/// Whether a file has got its name, owner or mode after its last write, as one that was moved into place has.
pub fn is_moved_since_written(file: &Metadata) -> bool {
    let written =
        file.modified().ok().and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok());
    status(file).zip(written).is_some_and(|((_, changed), written)| changed > written + QUIET)
}

/// The digest, and the status change time since 1970.
#[cfg(unix)]
pub(super) fn status(file: &Metadata) -> Option<(StatusDigest, Duration)> {
    use std::os::unix::fs::MetadataExt;
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
    let times = [file.ctime(), file.ctime_nsec(), file.mtime(), file.mtime_nsec()];
    let fields = [file.ino(), file.len()].into_iter().chain(times.map(i64::cast_unsigned));
    let bytes = Vec::from_iter(fields.flat_map(u64::to_le_bytes));
    Some((StatusDigest(xxhash_rust::xxh3::xxh3_64(&bytes)), changed))
}

#[cfg(not(unix))]
pub(super) fn status(_: &Metadata) -> Option<(StatusDigest, Duration)> {
    None
}
