//! A folder that one writer has to itself.

use std::fs::{self, File, TryLockError};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use mvcc_log_store::{Folder, Store, create_folder, sync_folder};

use crate::ArchiveError;
use crate::lease::{Beat, LOCK_FILE, Signature, decode, encode, own_name, printable};

/// An unfinished file this old was left by a kill. A younger one may be a prune's.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub(crate) struct ClaimedFolder {
    path: PathBuf,
    lock: File,
    is_released: AtomicBool,
}

impl ClaimedFolder {
    /// Creates the folder if need be, and locks it against other writers.
    pub(crate) fn take(path: &Path) -> Result<Self, ArchiveError> {
        let failed = ArchiveError::io(path);
        let absolute = std::path::absolute(path).map_err(&failed)?;
        if absolute.is_file() {
            let reason = "this is a file, and an archive is a folder";
            return Err(ArchiveError::refused(path, reason, "choose another"));
        }
        create_folder(&absolute).map_err(&failed)?;
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.write(true).create(true).truncate(false);
        let lock = options.open(absolute.join(LOCK_FILE)).map_err(&failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(cause) => failed(cause),
            TryLockError::WouldBlock => match signer_of(&absolute) {
                Some(holder) if holder != own_name() => ArchiveError::taken(path, &holder),
                _ => {
                    let reason = "another open database or another backup writes to this archive";
                    ArchiveError::refused(path, reason, "give each its own folder")
                }
            },
        })?;
        for file in fs::read_dir(&absolute).map_err(&failed)?.flatten() {
            let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
            let is_unfinished = file.file_name().to_string_lossy().starts_with(Folder::UNFINISHED);
            if is_unfinished && age() > Some(ABANDONED_AFTER) {
                fs::remove_file(file.path()).map_err(&failed)?;
            }
        }
        // Whoever stored the newest object may have been stopped before syncing its name.
        sync_folder(&absolute).map_err(&failed)?;
        let claimed = Self { path: absolute, lock, is_released: AtomicBool::new(false) };
        // A full disk must not keep a backup from starting, and the name is only for messages.
        let _ = claimed.sign(None);
        Ok(claimed)
    }

    /// Who has the folder now, if anyone does.
    pub(crate) fn holder_of(path: &Path) -> Option<String> {
        let lock = File::open(path.join(LOCK_FILE)).ok()?;
        match lock.try_lock_shared() {
            Err(TryLockError::WouldBlock) => {
                Some(signer_of(path).unwrap_or("another process".into()))
            }
            // Unlock it by hand: a child process that is being started shares the descriptor, and would keep the lock.
            _ => lock.unlock().ok().and(None),
        }
    }

    /// Writes the holder's name and its latest beat into the lock file.
    pub(crate) fn sign(&self, beat: Option<Beat>) -> Result<(), ArchiveError> {
        let (mut file, note) = (&self.lock, encode(&Signature { holder: own_name(), beat }));
        file.rewind().and_then(|()| file.write_all(&note)).map_err(ArchiveError::io(&self.path))
    }

    /// What tells this folder from any other on a running machine.
    pub(crate) fn stamp_of_lock(&self) -> Option<(u64, u64, Option<SystemTime>)> {
        let file = self.lock.metadata().ok()?;
        #[cfg(unix)]
        let (device, inode) = {
            use std::os::unix::fs::MetadataExt;
            (file.dev(), file.ino())
        };
        #[cfg(not(unix))]
        let (device, inode) = (0, 0);
        Some((device, inode, file.created().ok()))
    }

    /// Whether the lock file is still in the folder, which someone may have removed or emptied.
    pub(crate) fn is_in_place(&self) -> bool {
        self.path.join(LOCK_FILE).exists()
    }

    /// Unlocks the folder. Closing the file would not do: a child process that is being started shares the descriptor, and so the lock.
    pub(crate) fn release(&self) {
        if !self.is_released.swap(true, Ordering::SeqCst) {
            let _ = (self.lock.set_len(0), self.lock.unlock());
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The folder as a store whose new files have this Unix mode.
    pub(crate) fn store(&self, mode: u32) -> Arc<dyn Store> {
        Arc::new(Folder::at(&self.path).with_mode(mode))
    }
}

fn signer_of(folder: &Path) -> Option<String> {
    let note = Folder::at(folder).read_short(LOCK_FILE).ok()??;
    decode(&note.bytes).map(|Signature { holder, .. }| printable(&holder))
}

impl Drop for ClaimedFolder {
    fn drop(&mut self) {
        self.release();
    }
}
