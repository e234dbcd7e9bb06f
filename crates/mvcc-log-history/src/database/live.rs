//! Consistent reads of a database that an engine may be checkpointing.
//!
//! The file changes only by copying committed WAL pages into it. So a read is whole if the WAL's committed state is
//! the same before and after it: any page that changed was read from the WAL. With no commit in the WAL a whole
//! checkpoint could fit in between, so there the file's stamp and the replay boundary must be unchanged too.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind as IoErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_reader::ReadAt;

use super::wal::WalIndex;
use super::{Base, DatabaseImage};
use crate::{ErrorKind, HistoryError, HistoryOptions};

/// What the file system says of a file without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStamp {
    pub(crate) len: u64,
    modified: Option<SystemTime>,
    /// Device and inode, where there are such.
    pub(crate) identity: (u64, u64),
}

impl FileStamp {
    /// `None` if there is no such file.
    pub(crate) fn of(path: &Path) -> Result<Option<Self>, HistoryError> {
        present(path.metadata())
            .map(|found| found.map(|metadata| Self::new(&metadata)))
            .map_err(HistoryError::io(path))
    }

    pub(crate) fn new(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            (metadata.dev(), metadata.ino())
        };
        #[cfg(not(unix))]
        let identity = (0, 0);
        Self { len: metadata.len(), modified: metadata.modified().ok(), identity }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) file: Option<FileStamp>,
    pub(crate) wal: Option<FileStamp>,
}

pub(crate) struct LiveDatabase {
    pub(crate) path: PathBuf,
    pub(crate) log_path: PathBuf,
    pub(crate) wal_path: PathBuf,
    options: HistoryOptions,
    index: WalIndex,
}

impl LiveDatabase {
    /// The engine puts the log beside the file itself, but the WAL beside the name that it was opened by.
    pub(crate) fn new(path: &Path, options: &HistoryOptions) -> Result<Self, HistoryError> {
        let canonical = path.canonicalize().map_err(HistoryError::io(path))?;
        let is_link = path.is_symlink();
        let wal_of = |path: &Path| {
            let mut wal_path = path.as_os_str().to_owned();
            wal_path.push("-wal");
            PathBuf::from(wal_path)
        };
        let has_contents = |wal: &Path| wal.metadata().map(|metadata| metadata.len() > 0).ok();
        let (by_name, by_file) = (wal_of(path), wal_of(&canonical));
        Ok(Self {
            path: path.to_owned(),
            log_path: if is_link { &canonical } else { path }.with_extension("db-log"),
            wal_path: if !is_link || has_contents(&by_name) > has_contents(&by_file) {
                by_name
            } else {
                by_file
            },
            options: options.clone(),
            index: WalIndex::default(),
        })
    }

    pub(crate) fn stamp(&self) -> Result<Stamp, HistoryError> {
        Ok(Stamp { file: FileStamp::of(&self.path)?, wal: FileStamp::of(&self.wal_path)? })
    }

    /// Runs `read` until no checkpoint interrupts it. It returns `None` to be run again for reasons of its own.
    pub(crate) fn read<T>(
        &mut self,
        mut read: impl FnMut(&DatabaseImage, &Base) -> Result<Option<T>, HistoryError>,
    ) -> Result<(Base, T), HistoryError> {
        let started = Instant::now();
        let mut failed_before = false;
        for attempt in 0u32.. {
            let file_before = FileStamp::of(&self.path)?;
            let outcome = self.image().and_then(|image| {
                image.require_mvcc()?;
                let base = image.base()?;
                Ok(read(&image, &base)?.map(|value| (base, value)))
            });
            let wal_before = self.index.identity();
            let after = self.image();
            let undisturbed = self.index.identity() == wal_before
                && (wal_before.is_some() || FileStamp::of(&self.path)? == file_before);
            match outcome {
                Ok(Some((base, value))) if undisturbed => {
                    let boundary =
                        || after.and_then(|image| image.base()).ok().map(|base| base.boundary);
                    if wal_before.is_some() || boundary() == Some(base.boundary) {
                        return Ok((base, value));
                    }
                }
                // File times are coarse, so an error counts only when it repeats.
                Err(error) if undisturbed && std::mem::replace(&mut failed_before, true) => {
                    return Err(error);
                }
                _ => {}
            }
            if attempt >= 3 {
                if started.elapsed() > self.options.patience || self.options.stopped() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(attempt.min(20).into()));
            }
        }
        let remedy =
            "try again when writes are slower, or raise `PRAGMA mvcc_checkpoint_threshold`";
        Err(HistoryError::new(
            ErrorKind::Busy,
            &self.path,
            "checkpoints kept changing it while it was read",
            remedy,
        ))
    }

    pub(crate) fn base(&mut self) -> Result<Base, HistoryError> {
        self.read(|_, _| Ok(Some(()))).map(|(base, ())| base)
    }

    fn image(&mut self) -> Result<DatabaseImage, HistoryError> {
        let file = Arc::new(File::open(&self.path).map_err(HistoryError::io(&self.path))?);
        let wal = present(File::open(&self.wal_path)).map_err(HistoryError::io(&self.wal_path))?;
        let wal = wal.map(|wal| Arc::new(wal) as Arc<dyn ReadAt>);
        self.index.refresh(wal.as_deref()).map_err(HistoryError::io(&self.wal_path))?;
        DatabaseImage::with_index(&self.path, file, wal, &self.index, &self.options)
    }
}

pub(crate) fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == IoErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
