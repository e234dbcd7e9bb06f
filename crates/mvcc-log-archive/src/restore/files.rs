//! Puts a restored database in its place.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_history::archive::file_checksum;
use mvcc_log_history::{Remedy, wal_of};
use mvcc_log_reader::ReadAt;
use mvcc_log_store::sync_folder;

use crate::ArchiveError;

/// What is known of the restored log. A restore that was killed may have left just that, and is not in the way then.
#[derive(Clone, Copy)]
pub(super) enum NewLog<'a> {
    ToCome,
    None,
    Is(&'a File),
}

/// The files of the database to write.
pub(super) struct Files {
    pub(super) folder: PathBuf,
    database: PathBuf,
    log: PathBuf,
    wals: [PathBuf; 2],
}

impl Files {
    pub(super) fn of(out: &Path, archive: &Path) -> Result<Self, ArchiveError> {
        let refuse = |reason| Err(ArchiveError::refused(out, reason, "choose another output"));
        let absolute = std::path::absolute(out).map_err(ArchiveError::io(out))?;
        // The engine keeps the log beside the file that a link leads to.
        let database = absolute.canonicalize().unwrap_or(absolute);
        let (Some(folder), false) = (database.parent(), database.is_dir()) else {
            return refuse("this is a folder");
        };
        let (folder, log) = (
            folder.canonicalize().map_err(ArchiveError::io(out))?,
            database.with_extension("db-log"),
        );
        if log == database {
            return refuse("that is the name of a log");
        }
        if archive.canonicalize().is_ok_and(|archive| archive == folder) {
            return refuse("this is inside the archive");
        }
        let wals = [out, &database].map(wal_of);
        Ok(Self { folder, database, log, wals })
    }

    pub(super) fn check_replaceable(
        &self,
        overwrite: bool,
        new_log: NewLog<'_>,
    ) -> Result<(), ArchiveError> {
        let has_contents = |path: &&PathBuf| path.metadata().is_ok_and(|file| file.len() > 0);
        let checksum = |file: &File| file.size().ok().zip(file_checksum(file).ok());
        let log = match new_log {
            NewLog::ToCome => None,
            NewLog::Is(new)
                if File::open(&self.log).is_ok_and(|old| checksum(&old) == checksum(new)) =>
            {
                None
            }
            _ => Some(&self.log),
        };
        match [&self.database].into_iter().chain(&self.wals).chain(log).find(has_contents) {
            Some(existing) if !overwrite => {
                Err(ArchiveError::refused(existing, "it exists", Remedy::Overwrite))
            }
            Some(_) if self.is_open() => Err(ArchiveError::refused(
                &self.database,
                "it is open",
                "stop the application first",
            )),
            _ => Ok(()),
        }
    }

    /// An engine that has connected twice can lose its lock on the database file, and keep only the others.
    fn is_open(&self) -> bool {
        [&self.database, &self.log].into_iter().chain(&self.wals).any(|file| is_locked(file))
    }

    /// The database goes first and comes last, so that it is never there with another one's log or WAL.
    pub(super) fn replace_with(&self, database: &Path, log: &Path) -> io::Result<()> {
        for old in [&self.database].into_iter().chain(&self.wals) {
            match fs::remove_file(old) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => sync_folder(&self.folder)?,
            }
        }
        for (new, name) in [(log, &self.log), (database, &self.database)] {
            fs::rename(new, name)?;
            sync_folder(&self.folder)?;
        }
        Ok(())
    }
}

/// Whether an engine in another process has its lock on the file. Asking takes none.
fn is_locked(path: &Path) -> bool {
    #[cfg(unix)]
    if let Ok(file) = File::open(path) {
        use rustix::process::{Flock, FlockType, fcntl_getlk};
        return fcntl_getlk(&file, &Flock::from(FlockType::WriteLock))
            .is_ok_and(|holder| holder.is_some());
    }
    false
}
