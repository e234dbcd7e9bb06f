//! A live database in WAL mode at one moment: to compare with an archive, to follow from, or to copy.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_crypto::Cipher;
use mvcc_log_reader::ReadAt;

use super::commits::{Commit, Commits};
use super::pages::{Overlay, PageRun, PageSet};
use super::{PageTailer, PagedGeneration, WalPlace, says_wal_mode};
use crate::database::{RESTORE, RestingFile, StatusDigest, page_size_in};
use crate::spool::Spool;
use crate::temporary::{Temporary, WriteAt};
use crate::{
    DatabaseImage, ErrorKind, FileStamp, HistoryError, HistoryOptions, SchemaEntry, Tail, Tailed,
};

/// The longest wait for a stamp of the file that any later write would change.
const TIME_TO_SETTLE: Duration = Duration::from_millis(100);
const COPY_LEN: usize = 256 << 10;

/// A database that stands at a place in its WAL, at first before that WAL's commits.
pub struct WalDatabase {
    commits: Commits,
    page_size: usize,
}

impl WalDatabase {
    /// `is_held` says that the application is paused.
    pub fn open(path: &Path, is_held: bool) -> Result<Self, HistoryError> {
        let began = Instant::now();
        while !is_held
            && began.elapsed() < TIME_TO_SETTLE
            && FileStamp::of(path)?.is_some_and(|it| !it.is_settled())
        {
            std::thread::sleep(Duration::from_millis(2));
        }
        let (commits, mut header) = (Commits::open(path, is_held)?, [0; 18]);
        File::open(path)
            .and_then(|file| file.read_fully_at(&mut header, 0))
            .map_err(HistoryError::io(path))?;
        let damaged =
            || HistoryError::corrupt_page(path, 1, "the header has a bad page size", RESTORE);
        Ok(Self { page_size: page_size_in(&header).ok_or_else(damaged)?, commits })
    }

    /// The cipher of the database at `path`, which the options' key has to open.
    pub fn cipher(path: &Path, options: &HistoryOptions) -> Result<Option<Cipher>, HistoryError> {
        let file = Arc::new(File::open(path).map_err(HistoryError::io(path))?);
        match DatabaseImage::new(path, file, None, options) {
            Ok(image) => Ok(image.sealer().map(|sealer| sealer.cipher())),
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Its schema, if a quick look gives that.
    pub fn schema(&self, options: &HistoryOptions) -> Option<Arc<[SchemaEntry]>> {
        let open =
            |path: &Path| File::open(path).ok().map(|file| Arc::new(file) as Arc<dyn ReadAt>);
        let path = &self.commits.database;
        let image = DatabaseImage::new(path, open(path)?, open(self.wal_path()), options).ok()?;
        Some(image.base().ok()?.schema)
    }

    /// Where its WAL is.
    pub fn wal_path(&self) -> &Path {
        self.commits.wal_path()
    }

    /// The database file's stamp.
    pub fn stamp(&self) -> FileStamp {
        self.commits.stamp
    }

    /// Whether `place` is in its present WAL.
    pub fn has_wal_of(&self, place: &WalPlace) -> bool {
        self.commits.has_wal_of(place)
    }

    /// Whether the WAL of `place` is gone, with commits that never reached the file.
    pub fn has_lost_wal_of(&self, place: &WalPlace) -> Result<bool, HistoryError> {
        self.commits.has_lost_wal_of(place)
    }

    /// Goes to where it was at `place`; `false` without evidence of where that is.
    pub fn go_to(&mut self, place: &WalPlace) -> Result<bool, HistoryError> {
        self.commits.go_to(place)
    }

    /// Goes past the WAL's commits. That is a gap if the WAL begins anew meanwhile, unseen.
    pub fn go_to_end(&mut self) -> Result<(), HistoryError> {
        while self.commits.read(&mut |_| Ok(()))? {}
        Ok(())
    }

    /// The length of a page, and how many there are.
    pub fn size(&self) -> Result<(usize, u32), HistoryError> {
        if let Some(page_count) = self.commits.page_count {
            return Ok((self.page_size, page_count));
        }
        let len = FileStamp::of(&self.commits.database)?.map_or(0, |file| file.len);
        Ok((self.page_size, (len / self.page_size as u64) as u32))
    }

    /// Page 1; `None` if the database has left WAL mode by now.
    pub fn first_page(&self) -> Result<Option<Vec<u8>>, HistoryError> {
        let mut page = self.commits.read_run(1, self.page_size)?.bytes;
        page.truncate(self.page_size);
        Ok(says_wal_mode(&page).then_some(page))
    }

    /// Visits its pages until `visit` gives `false`. Returns whether it took them all, and no checkpoint came meanwhile.
    pub fn all_pages(
        &mut self,
        mut visit: impl FnMut(u32, &[u8]) -> io::Result<bool>,
    ) -> Result<bool, HistoryError> {
        let (path, mut first) = (self.commits.database.clone(), 1u64);
        while first <= self.size()?.1.into() {
            let PageRun { page_size, page_count, bytes, .. } =
                self.commits.read_run(first as u32, self.page_size)?;
            for (number, page) in (first as u32..=page_count).zip(bytes.chunks_exact(page_size)) {
                if !visit(number, page).map_err(HistoryError::io(&path))? {
                    return Ok(false);
                }
            }
            first += (bytes.len() / page_size) as u64;
        }
        self.commits.rely_on_file()
    }

    /// Whether the WAL, from its start, has every page that the database ever had besides page 1.
    pub fn has_grown_from_one_page(&self) -> Result<bool, HistoryError> {
        let (mut commits, mut count, mut is_whole) =
            (Commits::open(&self.commits.database, false)?, 1, true);
        let mut visit = |commit: &Commit<'_>| {
            let new = commit.pages.iter().filter(|&&(number, _)| number > count).count() as u32;
            is_whole &= count > 1
                || (count + new == commit.page_count
                    && commit.pages.first().is_some_and(|it| it.0 == 1));
            count = count.max(commit.page_count);
            Ok(())
        };
        commits.takes_unpublished = true;
        let mut reads = std::iter::repeat_with(|| commits.read(&mut visit));
        let is_read = matches!(reads.find(|read| !matches!(read, Ok(true))), Some(Ok(false)));
        Ok(is_read && is_whole && count > 1 && commits.restarts == 1)
    }

    /// Follows it from its place, which is where `generation` ends. `only_page` is given if the database had just that
    /// page at the generation's start, and is passed on as its image.
    pub fn tail(
        self,
        generation: PagedGeneration,
        cipher: Option<Cipher>,
        only_page: Option<Vec<u8>>,
    ) -> Tail {
        let tailer = PageTailer::new(self.commits, generation, cipher.is_some());
        if let Some(bytes) = only_page {
            let image = PageRun { first: 1, page_size: bytes.len(), page_count: 1, bytes };
            tailer.backlog.tell_backup(Tailed::Run(image));
        }
        Tail::of_pages(tailer)
    }

    /// Where it stands.
    pub fn place(&self) -> WalPlace {
        self.commits.place
    }
}

/// The database at `path` as of its latest commit, which nothing changes any more. With `may_stay`, a file at rest is
/// not copied, and reading it fails once it is written.
pub(crate) fn copy(
    path: &Path,
    options: &HistoryOptions,
    may_stay: bool,
) -> Result<DatabaseImage, HistoryError> {
    let began = Instant::now();
    loop {
        match try_copy(path, may_stay) {
            Err(gap) if gap.kind() == ErrorKind::Gap => {
                if options.gives_up(began) {
                    let remedy = "try again when writes are slower, or read a backup of it";
                    return Err(HistoryError::too_busy(path, remedy));
                }
            }
            pages => return DatabaseImage::new(path, Arc::new(pages?), None, options),
        }
    }
}

/// Copies the file with no regard to checkpoints, and lays each commit since before the copy began over it.
fn try_copy(path: &Path, may_stay: bool) -> Result<PageSet, HistoryError> {
    let at_rest = StatusDigest::at_rest(path).filter(|_| may_stay);
    let database = WalDatabase::open(path, false)?;
    let at_rest = at_rest.filter(|_| {
        StatusDigest::at_rest(database.wal_path()).is_some() || !database.wal_path().exists()
    });
    let ((page_size, mut page_count), mut commits) = (database.size()?, database.commits);
    let (mut overlay, failed) = (Overlay::frugal(), HistoryError::io(path));
    let mut catch_up = |commits: &mut Commits| {
        let mut visit = |commit: &Commit<'_>| {
            page_count = commit.page_count;
            commit.for_each_page(|number, page| overlay.insert(number, page.into()))
        };
        while commits.read(&mut visit)? {}
        Ok::<_, HistoryError>(())
    };
    let image: Arc<dyn ReadAt> = match at_rest.and_then(|stamp| RestingFile::open(path, stamp)) {
        Some(file) => Arc::new(file),
        None => {
            let (file, copy) =
                (File::open(path).map_err(&failed)?, Temporary::new(false).map_err(Spool::failed)?);
            let (mut run, mut offset) = (vec![0; COPY_LEN], 0);
            while let len @ 1.. = file.read_fully_at(&mut run, offset).map_err(&failed)? {
                copy.write_at(&run[..len], offset).map_err(Spool::failed)?;
                offset += len as u64;
                catch_up(&mut commits)?;
            }
            Arc::new(copy)
        }
    };
    catch_up(&mut commits)?;
    Ok(PageSet { image, overlay, page_size, page_count })
}

/// Checks the b-trees of the live database at `path`. Those of a database in UTF-16 cannot be read, and pass.
pub fn check_structure(path: &Path, options: &HistoryOptions) -> Result<(), HistoryError> {
    let options = HistoryOptions { patience: Duration::from_secs(1), ..options.clone() };
    DatabaseImage::check_if_readable(copy(path, &options, true))
}
