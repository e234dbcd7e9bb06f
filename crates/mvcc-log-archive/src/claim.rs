//! A folder that one writer has to itself.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_store::{Folder, Store, sync_folder};

use crate::ArchiveError;

const LOCK_FILE: &str = "writer.lock";
/// An unfinished file this old was left by a kill. A younger one may be a prune's.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub(crate) struct ClaimedFolder {
    path: PathBuf,
    lock: File,
}

impl ClaimedFolder {
    /// Creates the folder if need be, and locks it against other writers.
    pub(crate) fn take(path: &Path) -> Result<Self, ArchiveError> {
        let failed = ArchiveError::io(path);
        let absolute = std::path::absolute(path).map_err(&failed)?;
        if absolute.is_file() {
            return Err(ArchiveError::refused(
                path,
                "this is a file, and an archive is a folder",
                "choose another",
            ));
        }
        let created = absolute.ancestors().take_while(|folder| !folder.exists()).count();
        DirBuilder::new().recursive(true).create(&absolute).map_err(&failed)?;
        absolute.ancestors().skip(1).take(created).try_for_each(sync_folder).map_err(&failed)?;
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let lock =
            options.append(true).create(true).open(absolute.join(LOCK_FILE)).map_err(&failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(cause) => failed(cause),
            TryLockError::WouldBlock => {
                let reason = "another open database or another backup writes to this archive";
                ArchiveError::refused(path, reason, "give each its own folder")
            }
        })?;
        for file in fs::read_dir(&absolute).map_err(&failed)?.flatten() {
            let age = file
                .metadata()
                .and_then(|file| file.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if file.file_name().to_string_lossy().starts_with(Folder::UNFINISHED)
                && age > Some(ABANDONED_AFTER)
            {
                fs::remove_file(file.path()).map_err(&failed)?;
            }
        }
        // Whoever stored the newest object may have been stopped before syncing its name.
        sync_folder(&absolute).map_err(&failed)?;
        Ok(Self { path: absolute, lock })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The folder as a store whose new files have this Unix mode.
    pub(crate) fn store(&self, mode: u32) -> Arc<dyn Store> {
        Arc::new(Folder::at(&self.path).with_mode(mode))
    }
}

/// Closing would not do: a child process that is being started shares the descriptor, and so the lock.
impl Drop for ClaimedFolder {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}
