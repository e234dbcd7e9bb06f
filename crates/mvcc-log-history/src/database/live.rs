//! Consistent reads of a database that an engine may be checkpointing.
//!
//! The file changes only by copying committed WAL pages into it. So a read is whole if the WAL's committed state is
//! the same before and after it: any page that changed was read from the WAL. With no commit in the WAL a whole
//! checkpoint could fit in between, so there the file's stamp and the replay boundary must be unchanged too.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_format::CommitTs;
use mvcc_log_reader::ReadAt;
use mvcc_log_store::present;
use xxhash_rust::xxh3::xxh3_64;

use super::base::meta_root;
use super::stamp::FileStamp;
use super::wal::{WalIndex, WalState};
use super::{Base, DatabaseImage};
use crate::{HistoryError, HistoryOptions};

/// The stamps of a database file and its WAL; `None` for one that is not there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) file: Option<FileStamp>,
    pub(crate) wal: Option<FileStamp>,
}

/// The state of a database's files during one whole read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Look {
    pub(crate) boundary: CommitTs,
    /// The database file's stamp while the WAL was in the state `wal`.
    pub(crate) file: Option<FileStamp>,
    pub(crate) wal: Option<WalState>,
    /// The WAL file's stamp from just before the read.
    wal_file: Option<FileStamp>,
    /// A digest of page 1, which every VACUUM changes. It is of the decrypted page, since the engine encrypts that anew
    /// on its way from the WAL to the file.
    pub(crate) first_page: u64,
}

impl Look {
    /// The WAL, if it has a commit.
    pub(crate) fn committed(&self) -> Option<WalState> {
        self.wal.filter(|wal| wal.commit.is_some())
    }

    /// Whether both saw one file, and not another that has taken its name.
    pub(crate) fn is_of_same_file(&self, other: Option<FileStamp>) -> bool {
        self.file.zip(other).is_some_and(|(this, that)| this.is_same_file(&that))
    }

    /// Whether both saw the same pages. A WAL's pages are the same before and after they are copied to the file.
    pub(crate) fn shows_same_pages(&self, other: &Self) -> bool {
        self.boundary == other.boundary
            && self.committed() == other.committed()
            && (self.committed().is_some() || self.file == other.file)
    }
}

#[derive(Clone)]
pub(crate) struct LiveDatabase {
    pub(crate) path: PathBuf,
    pub(crate) log_path: PathBuf,
    /// Where the WAL may be: beside the file itself, and beside the link if the file was named by one.
    pub(crate) wal_paths: Vec<PathBuf>,
    pub(crate) options: HistoryOptions,
    index: WalIndex,
    /// Where the boundary was last found, so that reading it takes two pages whatever the size of the schema.
    meta_root: Option<i64>,
}

/// Where the engine keeps the WAL of a database that it has opened under this name.
#[doc(hidden)]
pub fn wal_of(name: &Path) -> PathBuf {
    let mut wal = name.as_os_str().to_owned();
    wal.push("-wal");
    wal.into()
}

impl LiveDatabase {
    /// The engine puts the log beside the file itself, but the WAL beside the name that it was opened by.
    pub(crate) fn new(path: &Path, options: &HistoryOptions) -> Result<Self, HistoryError> {
        let canonical = path.canonicalize().map_err(HistoryError::io(path))?;
        let names = if path.is_symlink() { vec![&canonical, path] } else { vec![path] };
        Ok(Self {
            path: path.to_owned(),
            log_path: names[0].with_extension("db-log"),
            wal_paths: names.into_iter().map(wal_of).collect(),
            options: options.clone(),
            index: WalIndex::default(),
            meta_root: None,
        })
    }

    /// The WAL that has contents, or else was written last.
    fn wal_path(&self) -> &Path {
        let rank =
            |wal: &&PathBuf| wal.metadata().ok().map(|wal| (wal.len() > 0, wal.modified().ok()));
        match &self.wal_paths[..] {
            [only] => only,
            all => all.iter().max_by_key(rank).unwrap_or(&all[0]),
        }
    }

    pub(crate) fn stamp(&self) -> Result<Stamp, HistoryError> {
        Ok(Stamp { file: FileStamp::of(&self.path)?, wal: FileStamp::of(self.wal_path())? })
    }

    /// Whether the file was written since `then` while its WAL lay idle, which no checkpoint does. `None` if it was
    /// written and there is no WAL to tell.
    pub(crate) fn was_written_past_wal(&self, then: &Look) -> Option<bool> {
        let Ok(Stamp { file: Some(file), wal }) = self.stamp() else { return Some(false) };
        if Some(file) == then.file || then.committed().is_some() {
            return Some(false);
        }
        // A whole checkpoint within one tick of the clock leaves the WAL's stamp too, and both times equal.
        wal.map(|wal| wal.len == 0 && Some(wal) == then.wal_file && wal.modified != file.modified)
    }

    /// Runs `read` until no checkpoint interrupts it.
    pub(crate) fn read<T>(
        &mut self,
        mut read: impl FnMut(&DatabaseImage, &Look) -> Result<T, HistoryError>,
    ) -> Result<(Look, T), HistoryError> {
        self.read_until_some(|image, look| read(image, look).map(Some))
    }

    /// Like [`read`](Self::read), but also runs `read` again when that returns `None`.
    pub(crate) fn read_until_some<T>(
        &mut self,
        mut read: impl FnMut(&DatabaseImage, &Look) -> Result<Option<T>, HistoryError>,
    ) -> Result<(Look, T), HistoryError> {
        let started = Instant::now();
        let mut failed_before = false;
        for attempt in 0u32.. {
            crate::live::between_observations();
            let Stamp { file: file_before, wal: wal_file } = self.stamp()?;
            let outcome = self.image().and_then(|image| {
                image.require_mvcc()?;
                crate::live::between_observations();
                let (boundary, mut page) = (self.boundary(&image)?, Vec::new());
                image.read_page(1, &mut page)?;
                let (file, wal) = (FileStamp::of(&self.path)?, self.index.state());
                let look = Look { boundary, file, wal, wal_file, first_page: xxh3_64(&page) };
                Ok(read(&image, &look)?.map(|value| (look, value)))
            });
            let committed = |index: &WalIndex| index.state().filter(|wal| wal.commit.is_some());
            let wal_before = committed(&self.index);
            crate::live::between_observations();
            let after = self.image();
            let undisturbed = committed(&self.index) == wal_before
                && (wal_before.is_some() || FileStamp::of(&self.path)? == file_before);
            let is_whole = |(look, _): &(Look, T)| {
                wal_before.is_some()
                    || after.and_then(|image| self.boundary(&image)).ok() == Some(look.boundary)
            };
            match outcome.map(|read| read.filter(|_| undisturbed).filter(is_whole)) {
                Ok(Some(read)) => return Ok(read),
                // File times are coarse, so an error counts only when it repeats.
                Err(error) if undisturbed && std::mem::replace(&mut failed_before, true) => {
                    return Err(error);
                }
                _ => {}
            }
            if attempt >= 3 {
                if self.options.gives_up(started) {
                    break;
                }
                std::thread::sleep(Duration::from_millis(attempt.min(20).into()));
            }
        }
        Err(self.too_busy())
    }

    /// Runs `read` if the pages are still those that `then` saw.
    pub(crate) fn read_as_of<T>(
        &mut self,
        then: Look,
        mut read: impl FnMut(&DatabaseImage) -> Result<T, HistoryError>,
    ) -> Result<Option<T>, HistoryError> {
        let if_same = |image: &DatabaseImage, now: &Look| {
            now.shows_same_pages(&then).then(|| read(image)).transpose()
        };
        Ok(self.read(if_same)?.1)
    }

    pub(crate) fn too_busy(&self) -> HistoryError {
        let remedy =
            "try again when writes are slower, or raise `PRAGMA mvcc_checkpoint_threshold`";
        HistoryError::too_busy(&self.path, remedy)
    }

    pub(crate) fn look(&mut self) -> Result<Look, HistoryError> {
        self.read(|_, _| Ok(())).map(|(look, ())| look)
    }

    pub(crate) fn base(&mut self) -> Result<(Look, Base), HistoryError> {
        self.read(|image, _| image.base())
    }

    fn boundary(&mut self, image: &DatabaseImage) -> Result<CommitTs, HistoryError> {
        if let Some(Ok(Some(boundary))) = self.meta_root.map(|root| image.boundary_at(root)) {
            return Ok(boundary);
        }
        let base = image.base()?;
        self.meta_root = meta_root(&base.schema);
        Ok(base.boundary)
    }

    /// The pages as they are now. A checkpoint may change them while they are read.
    pub(crate) fn image(&mut self) -> Result<DatabaseImage, HistoryError> {
        let file = Arc::new(File::open(&self.path).map_err(HistoryError::io(&self.path))?);
        let wal_path = self.wal_path().to_owned();
        let wal = present(File::open(&wal_path)).map_err(HistoryError::io(&wal_path))?;
        let wal = wal.map(|wal| Arc::new(wal) as Arc<dyn ReadAt>);
        self.index.refresh(wal.as_deref()).map_err(HistoryError::io(&wal_path))?;
        DatabaseImage::with_index(&self.path, file, wal, &self.index, &self.options)
    }
}
