//! Brings a database to a later state of its archive where it is.
//!
//! It does what the engine does. Frames are appended to the log, and a checkpoint's pages go by way of the WAL. So
//! wherever this stops, the files are ones that the engine recovers from.

use std::fs::{self, File};
use std::io::{self, BufWriter};

use mvcc_log_format::{CommitTs, LogHeader, Salt, Version};
use mvcc_log_history::archive::{Archive, PageHashes, Point};
use mvcc_log_history::{HistoryError, WalWriter, WriteAt};
use mvcc_log_reader::{ReadAt, ReaderOptions};
use mvcc_log_store::{present, private_mode, sync_folder};

use super::files::Files;
use super::wal_mode::Following;
use crate::staged::stage;
use crate::{ArchiveError, random};

const READ_LEN: usize = 1 << 20;

/// What a database is known to hold.
#[derive(Default)]
pub(super) struct Held {
    /// The generation whose image its file is, if that is known.
    pub(super) image: Option<u64>,
    /// Its state, if its log is known to be that state's and nothing more.
    pub(super) point: Option<Point>,
    /// The highest commit in its log or its pages.
    pub(super) highest: CommitTs,
    /// The hashes of its file's pages, once they have been needed.
    pub(super) hashes: Option<PageHashes>,
    pub(super) following: Option<Following>,
}

/// A database's files, which no engine can open meanwhile.
pub(super) struct Locked<'f> {
    files: &'f Files,
    pub(super) database: File,
    /// A database in WAL mode has none.
    log: Option<File>,
}

impl<'f> Locked<'f> {
    /// `None` if an engine has it open. Closing any other descriptor of the database ends the lock.
    pub(super) fn take(files: &'f Files, has_log: bool) -> io::Result<Option<Self>> {
        if files.is_open() {
            return Ok(None);
        }
        let mut options = File::options();
        let database = options.read(true).write(true).open(&files.database)?;
        #[cfg(unix)]
        {
            use rustix::fs::{FlockOperation::NonBlockingLockExclusive, fcntl_lock};
            if fcntl_lock(&database, NonBlockingLockExclusive).is_err() {
                return Ok(None);
            }
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, private_mode(&files.database));
        }
        let log = has_log.then(|| options.create(true).truncate(false).open(&files.log));
        Ok(Some(Self { files, database, log: log.transpose()? }))
    }

    /// Brings the files to `to`. After an error, `held` is no longer true and has to be dropped.
    pub(super) fn update(
        &self,
        held: &mut Held,
        archive: &Archive,
        to: Point,
        reading: &ReaderOptions,
    ) -> Result<(), ArchiveError> {
        let failed = ArchiveError::io(&self.files.database);
        let Some(log) = &self.log else {
            held.point = Some(to);
            return self.update_pages(held, archive, to, reading);
        };
        let own = held.point.filter(|it| it.sequence == to.sequence);
        let kept_end = own.and_then(|it| it.position.log()).filter(|own| {
            to.position.log().is_some_and(|end| end.salt == own.salt && end.offset >= own.offset)
        });
        if held.image != Some(to.sequence) {
            self.update_pages(held, archive, to, reading)?;
        }
        if kept_end.is_none() {
            log.set_len(0).map_err(&failed)?;
        }
        let from = kept_end.map_or(0, |end| end.offset);
        super::copy_log(archive, to, from, log, &|error| self.cannot_write(error))?;
        (held.image, held.point, held.highest) =
            (Some(to.sequence), Some(to), to.position.commit_ts());
        Ok(())
    }

    fn update_pages(
        &self,
        held: &mut Held,
        archive: &Archive,
        to: Point,
        reading: &ReaderOptions,
    ) -> Result<(), ArchiveError> {
        let (failed, [other_wal, wal_path]) =
            (ArchiveError::io(&self.files.database), &self.files.wals);
        let page_size = page_size_of(archive, to).unwrap_or_default() as usize;
        let mut hashes = match held.hashes.take() {
            Some(hashes) => hashes,
            None => {
                self.hashes(page_size, &archive.schema(to.sequence, reading)?.1).map_err(&failed)?
            }
        };
        let staged = stage(wal_path, private_mode(&self.files.database)).map_err(&failed)?;
        let wal = staged.as_file().try_clone().map_err(&failed)?;
        let mut writer =
            WalWriter::new(BufWriter::new(&wal), page_size as u32, random()).map_err(&failed)?;
        let add = |number, page: &[u8]| {
            writer.add(number, page).map_err(|error| self.cannot_write(error))
        };
        let page_count = match self.log {
            Some(_) => {
                archive.for_each_differing_page((held.image, to.sequence), &hashes, add)?.page_count
            }
            None => {
                let known = &mut held.following;
                Following::for_each_differing_page(known, archive, to, reading, &hashes, add)?
            }
        };
        let apply = || {
            let pages = writer.commit(page_count)?;
            // The engine refuses a WAL beside a log with no header, and would replay frames above the new boundary.
            if let Some(log) = &self.log {
                if log.size()? < LogHeader::LEN as u64
                    || Some(held.highest) > to.position.boundary()
                {
                    log.set_len(log.size()?.min(LogHeader::LEN as u64))?;
                    log.write_at(&LogHeader::new(Version::V2, Salt(random())).encode(), 0)?;
                }
                log.sync_all()?;
            }
            staged.commit()?;
            let mut page = vec![0; page_size];
            for (number, offset) in pages {
                wal.read_fully_at(&mut page, offset)?;
                self.database.write_at(&page, u64::from(number - 1) * page_size as u64)?;
                hashes.set(number, page_size, hashes.hash(number, &page))?;
            }
            hashes.cut_to(page_count);
            self.database.set_len(u64::from(page_count) * page_size as u64)?;
            self.database.sync_all()?;
            for path in [wal_path, other_wal, &self.files.of_sqlite()[0]] {
                present(fs::remove_file(path))?;
            }
            wal_path.parent().map_or(Ok(()), sync_folder)
        };
        apply().map_err(&failed)?;
        held.hashes = Some(hashes);
        Ok(())
    }

    /// The hashes of the database file's own pages, without those in its WAL.
    fn hashes(&self, page_size: usize, reading: &ReaderOptions) -> io::Result<PageHashes> {
        let (mut hashes, mut buffer, mut number) = (PageHashes::default(), vec![0; READ_LEN], 0);
        hashes.set_encryption(reading);
        for offset in (0..self.database.size()?).step_by(READ_LEN) {
            let len = self.database.read_fully_at(&mut buffer, offset)?;
            for page in buffer[..len].chunks_exact(page_size) {
                number += 1;
                hashes.set(number, page_size, hashes.hash(number, page))?;
            }
        }
        Ok(hashes)
    }

    fn cannot_write(&self, error: io::Error) -> HistoryError {
        super::cannot_write(&self.files.database, error)
    }
}

/// `None` for a generation of format 1, and for a size that no database has.
pub(super) fn page_size_of(archive: &Archive, point: Point) -> Option<u32> {
    let size = archive.index().ok()?.get(point.sequence)?.image()?.0.page_size;
    (size.is_power_of_two() && (512..=65_536).contains(&size)).then_some(size)
}
