//! Puts a restored database in its place.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_history::archive::{Time, file_checksum};
use mvcc_log_history::{Remedy, wal_of};
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Location, create_folder, present, sync_folder};

use crate::staged::{StagedFile, stage};
use crate::{ArchiveError, is_blank};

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
    pub(super) database: PathBuf,
    pub(super) log: PathBuf,
    pub(super) wals: [PathBuf; 2],
    /// The Unix mode for a file that replaces none.
    mode: u32,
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
        let real_folder = present(folder.canonicalize()).map_err(ArchiveError::io(out))?;
        let (folder, log) =
            (real_folder.unwrap_or(folder.into()), database.with_extension("db-log"));
        if log == database {
            return refuse("that is the name of a log");
        }
        if archive.canonicalize().is_ok_and(|archive| archive == folder) {
            return refuse("this is inside the archive");
        }
        let wals = [out, &database].map(wal_of);
        let mode = Location::parse(archive).map_or(0o600, |at| at.mode_of_segments());
        Ok(Self { folder, database, log, wals, mode })
    }

    /// Whether there is anything to replace, or an error if that may not be done.
    pub(super) fn check_replaceable(
        &self,
        overwrite: bool,
        new_log: NewLog<'_>,
    ) -> Result<bool, ArchiveError> {
        let has_contents = |path: &&PathBuf| !is_blank(path);
        let checksum = |file: &File| file.size().ok().zip(file_checksum(file).ok());
        let is_old_log = |new| File::open(&self.log).is_ok_and(|it| checksum(&it) == checksum(new));
        let log = match new_log {
            NewLog::ToCome => None,
            NewLog::Is(new) if is_old_log(new) => None,
            _ => Some(&self.log),
        };
        match [&self.database].into_iter().chain(&self.wals).chain(log).find(has_contents) {
            Some(existing) if !overwrite => {
                Err(ArchiveError::refused(existing, "it exists", Remedy::Overwrite))
            }
            Some(_) if self.is_open() => {
                let remedy = "stop the application first";
                Err(ArchiveError::refused(&self.database, "it is open", remedy))
            }
            existing => Ok(existing.is_some()),
        }
    }

    /// The new database and its log, with no names yet. They get the owner and mode of what they replace.
    pub(super) fn stage(&self) -> Result<[StagedFile; 2], ArchiveError> {
        create_folder(&self.folder).map_err(ArchiveError::io(&self.folder))?;
        let stage = |path: &Path| {
            let file = stage(path, self.mode).map_err(ArchiveError::io(path))?;
            if let Ok(old) = path.metadata().or_else(|_| self.database.metadata()) {
                take_over_rights(file.as_file(), &old).map_err(|cause| {
                    let reason = format!("a new file cannot be given its owner and mode: {cause}");
                    ArchiveError::refused(path, reason, "restore as its owner, or to another place")
                })?;
            }
            Ok::<_, ArchiveError>(file)
        };
        Ok([stage(&self.database)?, stage(&self.log)?])
    }

    /// An engine that has connected twice can lose its lock on the database file, and keep only the others.
    pub(super) fn is_open(&self) -> bool {
        [&self.database, &self.log].into_iter().chain(&self.wals).any(|file| is_locked(file))
    }

    fn new_kept_folder(&self) -> io::Result<PathBuf> {
        let (name, time) = (self.database.file_name().unwrap_or_default().display(), Time::now());
        let kept =
            self.folder.join(format!("{name}.replaced-{}", time.to_string().replace(':', "")));
        create_folder(&kept).map(|()| kept)
    }

    /// Copies the files that are there to a folder beside them, and returns that.
    pub(super) fn keep_copy(&self) -> io::Result<PathBuf> {
        let kept = self.new_kept_folder()?;
        for old in [&self.log].into_iter().chain(&self.wals).chain([&self.database]) {
            let copy = kept.join(old.file_name().unwrap_or_default());
            if present(fs::copy(old, &copy))?.is_some() {
                File::open(copy)?.sync_all()?;
            }
        }
        sync_folder(&kept).map(|()| kept)
    }

    /// Puts the new files in place. With `keeps_old`, the old ones go to a folder beside them, which is returned.
    ///
    /// The database goes first and comes last, so that it is never there with another one's log or WAL.
    pub(super) fn replace_with(
        &self,
        [database, log]: [StagedFile; 2],
        keeps_old: bool,
        has_log: bool,
    ) -> io::Result<Option<PathBuf>> {
        let kept = keeps_old.then(|| self.new_kept_folder()).transpose()?;
        let log_if_unused = Some(&self.log).filter(|_| keeps_old || !has_log);
        let of_sqlite = self.of_sqlite();
        let beside = self.wals.iter().chain(&of_sqlite).chain(log_if_unused);
        for old in [&self.database].into_iter().chain(beside) {
            if let Some(kept) = &kept {
                present(fs::rename(old, kept.join(old.file_name().unwrap_or_default())))?;
                sync_folder(kept)?;
            } else {
                present(fs::remove_file(old))?;
            }
            sync_folder(&self.folder)?;
        }
        if has_log {
            log.commit()?;
        }
        database.commit().map(|()| kept)
    }

    /// SQLite's index of the WAL, and its rollback journal, which it would apply to any database of that name.
    pub(super) fn of_sqlite(&self) -> [PathBuf; 2] {
        ["-shm", "-journal"].map(|suffix| {
            let mut name = self.database.clone().into_os_string();
            name.push(suffix);
            name.into()
        })
    }
}

fn take_over_rights(file: &File, old: &fs::Metadata) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let new = file.metadata()?;
        if (new.uid(), new.gid()) != (old.uid(), old.gid()) {
            std::os::unix::fs::fchown(file, Some(old.uid()), Some(old.gid()))?;
        }
    }
    file.set_permissions(old.permissions())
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
