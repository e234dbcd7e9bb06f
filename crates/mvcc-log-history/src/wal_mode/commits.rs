//! Reads a live WAL's commits in order, and goes on in the next WAL only with evidence that none was missed.
//!
//! Any one of these is evidence:
//!
//! 1. The application was held before it wrote the new header, and the old WAL was read to its end then.
//! 2. The database file is as it was before the old WAL was read to its end. A later commit would have been copied to it.
//! 3. The new WAL is the very next, and has not yet overwritten the old one's last frame.
//!
//! None counts if the file was last written before the old WAL's last commit. Then someone has removed that WAL.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use mvcc_log_reader::ReadAt;
use mvcc_log_store::present;
use serde::{Deserialize, Serialize};

use super::pages::PageRun;
use super::shared_index::SharedIndex;
use crate::archive::CHUNK_LEN;
use crate::database::wal::{
    Checksum, FRAME_HEADER_LEN, HEADER_LEN, WalHeader, stored_checksum, word,
};
use crate::{FileStamp, HistoryError, wal_of};

/// The WAL is read in windows. The first is short, since most looks find little.
const FIRST_WINDOW: usize = 128 << 10;
const WINDOW: usize = 1 << 20;
/// A commit up to this long is read in one piece.
const LONGEST_WINDOW: usize = 4 << 20;
/// A frame that SQLite has not published so long after a write is not about to be.
const TIME_TO_PUBLISH: Duration = Duration::from_secs(5);

/// Where in its WAL a database is in some state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalPlace {
    /// The WAL's two salts, where its last commit ends, and the checksum there; `None` while it has no header.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    end: Option<(u64, u64, Checksum)>,
    /// The salts of the next WAL, whose header the application was about to write.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next: Option<u64>,
    /// The database file before the WAL was read up to here, if any later write gives it another stamp.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<FileStamp>,
    /// Whether the WAL is known to have commits that this state of the file lacks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_ahead_of_file: bool,
}

/// One transaction's pages.
pub(super) struct Commit<'a> {
    pub(super) page_size: usize,
    pub(super) page_count: u32,
    /// The last version of each page, in ascending order, and where it is in the WAL.
    pub(super) pages: &'a [(u32, u64)],
    /// The part of the WAL from this offset on. A long commit has none.
    window: Option<(u64, &'a [u8])>,
    wal: &'a File,
    header: WalHeader,
}

impl Commit<'_> {
    pub(super) fn is_long(&self) -> bool {
        self.window.is_none()
    }

    /// If this fails, what was visited may not be the commit's.
    pub(super) fn for_each_page(
        &self,
        mut visit: impl FnMut(u32, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some((start, bytes)) = self.window {
            let page_at = |offset: u64| &bytes[(offset - start) as usize..][..self.page_size];
            return self
                .pages
                .iter()
                .try_for_each(|&(number, offset)| visit(number, page_at(offset)));
        }
        let mut page = vec![0; self.page_size];
        for &(number, offset) in self.pages {
            self.wal.read_fully_at(&mut page, offset).and_then(|_| visit(number, &page))?;
        }
        match WalHeader::read(self.wal)? == Some(self.header) {
            true => Ok(()),
            false => Err(io::ErrorKind::StaleNetworkFileHandle.into()),
        }
    }
}

/// What the WAL has around the last frame that was taken.
struct WalEnd {
    /// Whether it still has that frame.
    is_intact: bool,
    /// Whether it has just got a later one.
    has_more: bool,
    /// The WAL's stamp, if that frame was its last write.
    last_write: Option<FileStamp>,
}

pub(super) struct Commits {
    pub(super) database: PathBuf,
    wal_paths: Vec<PathBuf>,
    /// The stamp of the database file that is followed.
    pub(super) stamp: FileStamp,
    /// The file's stamp at the start, if any later write gives it another.
    opened: Option<FileStamp>,
    pub(super) place: WalPlace,
    header: Option<WalHeader>,
    wal: Option<File>,
    /// Where the newest version of each page is, up to the place.
    in_wal: HashMap<u32, u64>,
    pub(super) page_count: Option<u32>,
    /// How many WALs it has begun on.
    pub(super) restarts: u64,
    pub(super) shared: SharedIndex,
    pub(super) may_lock: bool,
    /// Set while the application is paused.
    pub(super) is_held: bool,
    /// Whether the next WAL is taken as the very next, since the held call's header could not be seen.
    takes_any_next: bool,
    /// Whether the engine is syncing a commit, which it has yet to publish.
    pub(super) takes_unpublished: bool,
    /// Whether something is about to happen that no file event will tell of.
    pub(super) is_expecting: bool,
    /// A long transaction is not searched for its end again before this, while the database file stays as it is.
    pub(super) search_at: Option<Instant>,
    window: Vec<u8>,
}

impl Commits {
    /// Stands before the first commit of the present WAL. `is_held` says that the application is paused.
    pub(super) fn open(path: &Path, is_held: bool) -> Result<Self, HistoryError> {
        let failed = HistoryError::io(path);
        let database = path.canonicalize().map_err(&failed)?;
        let stamp = FileStamp::new(&database.metadata().map_err(&failed)?);
        let mut wal_paths = vec![wal_of(&database)];
        // Turso keeps the WAL beside the name that it was opened by.
        wal_paths.extend(path.is_symlink().then(|| wal_of(path)));
        let mut commits = Self {
            shared: SharedIndex::of(&database),
            database: path.to_owned(),
            wal_paths,
            stamp,
            opened: Some(stamp).filter(|it| is_held || it.is_settled()),
            place: WalPlace::default(),
            header: None,
            wal: None,
            in_wal: HashMap::default(),
            page_count: None,
            restarts: 0,
            may_lock: false,
            is_held: false,
            takes_any_next: false,
            takes_unpublished: false,
            is_expecting: false,
            search_at: None,
            window: Vec::new(),
        };
        let present = commits.present().map_err(&failed)?;
        commits.begin(present);
        commits.place.file = commits.opened.filter(|_| commits.header.is_none());
        Ok(commits)
    }

    /// Whether the file and the WAL's header are as they were at the place. If so, the file has no later commit.
    pub(super) fn rely_on_file(&mut self) -> Result<bool, HistoryError> {
        let header = self.present_header()?;
        let (then, now) = (self.place.file.or(self.opened), FileStamp::of(&self.database)?);
        self.place.file = then.filter(|then| {
            header == self.header && now.is_some_and(|now| then.is_same_state(&now))
        });
        Ok(self.place.file.is_some())
    }

    pub(super) fn wal_path(&self) -> &Path {
        let has_header =
            |path: &&PathBuf| path.metadata().is_ok_and(|wal| wal.len() >= HEADER_LEN as u64);
        match &self.wal_paths[..] {
            [only] => only,
            all => all.iter().find(has_header).unwrap_or(&all[0]),
        }
    }

    /// The WAL that is there now, if it has a header.
    fn present(&self) -> io::Result<Option<(File, WalHeader)>> {
        let Some(wal) = present(File::open(self.wal_path()))? else { return Ok(None) };
        Ok(WalHeader::read(&wal)?.map(|header| (wal, header)))
    }

    fn present_header(&self) -> Result<Option<WalHeader>, HistoryError> {
        Ok(self.present().map_err(HistoryError::io(&self.database))?.map(|(_, header)| header))
    }

    fn begin(&mut self, wal: Option<(File, WalHeader)>) {
        (self.wal, self.header) = wal.unzip();
        self.place.end =
            self.header.map(|header| (header.salts(), HEADER_LEN as u64, header.checksum()));
        (self.page_count, self.search_at, self.restarts) = (None, None, self.restarts + 1);
        self.in_wal.clear();
        self.place.is_ahead_of_file = false;
        if self.header.is_some() {
            (self.place.next, self.takes_any_next) = (None, false);
        }
    }

    pub(super) fn has_wal_of(&self, place: &WalPlace) -> bool {
        self.place.end.zip(place.end).is_some_and(|(own, other)| own.0 == other.0)
    }

    /// Goes from the start of the WAL to where the database was at `place`; `false` without evidence of where that is.
    pub(super) fn go_to(&mut self, place: &WalPlace) -> Result<bool, HistoryError> {
        (self.place.file, self.place.is_ahead_of_file) = (place.file, place.is_ahead_of_file);
        if let Some((_, offset, _)) = place.end.filter(|_| self.has_wal_of(place)) {
            while self.scan(offset, &mut |_| Ok(()))? {}
            return Ok(self.place.end == place.end);
        }
        let is_next = self.header.is_some_and(|header| Some(header.salts()) == place.next);
        self.place.is_ahead_of_file = false;
        Ok(if self.has_file_of(place)? { !place.is_ahead_of_file } else { is_next })
    }

    /// Whether the WAL of `place` is gone, with commits that never reached the file.
    pub(super) fn has_lost_wal_of(&self, place: &WalPlace) -> Result<bool, HistoryError> {
        Ok(place.is_ahead_of_file && !self.has_wal_of(place) && self.has_file_of(place)?)
    }

    fn has_file_of(&self, place: &WalPlace) -> Result<bool, HistoryError> {
        let now = FileStamp::of(&self.database)?;
        Ok(place.file.zip(now).is_some_and(|(then, now)| then.is_same_state(&now)))
    }

    /// The application is held before it writes a header with these salts, or with `None` one that cannot be seen. Call
    /// this once the WAL has been read to its end.
    pub(super) fn expect(&mut self, salts: Option<u64>) {
        (self.place.next, self.takes_any_next) = (salts, salts.is_none());
    }

    /// Visits the next few commits; `false` if there are none. Anything that may have been missed is a gap.
    pub(super) fn read(
        &mut self,
        visit: &mut dyn FnMut(&Commit<'_>) -> io::Result<()>,
    ) -> Result<bool, HistoryError> {
        let database = self.database.clone();
        let (failed, gap) =
            (HistoryError::io(&database), |cause: &str| Err(HistoryError::gap(&database, cause)));
        let present = self.present().map_err(&failed)?;
        let Some(stamp) = FileStamp::of(&database)?.filter(|now| now.is_same_file(&self.stamp))
        else {
            return gap("the database was removed, or replaced by another file");
        };
        let (header, is_trusted) =
            (present.as_ref().map(|(_, header)| *header), self.is_held || stamp.is_settled());
        if self.wal.is_none() && self.header.is_some() {
            self.wal =
                present.as_ref().map(|(wal, _)| wal.try_clone()).transpose().map_err(&failed)?;
        }
        let published = self.shared.read().filter(|_| !self.takes_unpublished);
        let limit = self.header.zip(published).filter(|(own, it)| own.salts() == it.salts);
        let limit = limit.map_or(u64::MAX, |(own, it)| {
            HEADER_LEN as u64 + u64::from(it.frames) * own.frame_len() as u64
        });
        let is_untouched = self.place.file.is_some_and(|then| then.is_same_state(&stamp));
        // A checkpoint may have put a long commit's pages into the file, where a copy finds them.
        self.search_at.take_if(|_| !is_untouched);
        if self.scan(limit, visit)? {
            self.takes_any_next = false;
            self.place.is_ahead_of_file = is_untouched;
            return Ok(true);
        }
        if header == self.header && (header.is_some() || is_untouched) {
            let end = self.look_at_end().map_err(&failed)?;
            if self.present_header()? != header {
                return Ok(true);
            }
            if !end.is_intact {
                return gap("the WAL no longer has a commit that it had");
            }
            self.stamp = stamp;
            let is_newer = end.last_write.is_some_and(|it| it.is_written_after(&stamp));
            self.place.is_ahead_of_file = is_newer || (is_untouched && self.place.is_ahead_of_file);
            self.place.file = Some(stamp).filter(|_| is_untouched || is_trusted);
            self.shared.keep_locks(self.may_lock, self.place.file.is_some());
            self.is_expecting = self.place.file.is_none() || (end.has_more && limit != u64::MAX);
            return Ok(false);
        }
        if is_untouched && self.place.is_ahead_of_file {
            // The database may be being deleted, so its last state stands until the application writes again.
            return match header.is_some() || self.is_held {
                true => gap("the WAL was removed, with commits that the database file lacks"),
                false => Ok(false),
            };
        }
        let is_expected =
            header.is_some_and(|it| self.takes_any_next || Some(it.salts()) == self.place.next);
        let is_next = header.zip(self.header).is_some_and(|(new, old)| new.follows(&old));
        if !(is_untouched || is_expected || (is_next && self.has_old_end().map_err(&failed)?)) {
            // The expected WAL may have begun, and been checkpointed, between the looks at the two files.
            if self.present_header()? != header {
                return Ok(true);
            }
            return gap("the database file changed, and commits may have left its WAL unseen");
        }
        self.begin(present);
        Ok(true)
    }

    fn look_at_end(&self) -> io::Result<WalEnd> {
        let (Some(wal), Some(header), Some((_, offset, checksum))) =
            (&self.wal, self.header, self.place.end)
        else {
            return Ok(WalEnd { is_intact: true, has_more: false, last_write: None });
        };
        // Taken before the frames are read, so that it is never the stamp of a frame that was not seen.
        let stamp = FileStamp::new(&wal.metadata()?);
        let frame_at = |offset| {
            let mut frame = [0; FRAME_HEADER_LEN];
            wal.read_fully_at(&mut frame, offset).map(|_| header.owns(&frame).then_some(frame))
        };
        let is_intact = match offset.checked_sub(header.frame_len() as u64) {
            Some(last) => frame_at(last)?.is_some_and(|frame| stored_checksum(&frame) == checksum),
            None => true,
        };
        let is_recent = || {
            let written_at = wal.metadata().and_then(|it| it.modified());
            written_at.is_ok_and(|at| at.elapsed().unwrap_or_default() < TIME_TO_PUBLISH)
        };
        let has_next = frame_at(offset)?.is_some();
        let last_write = (offset > HEADER_LEN as u64 && !has_next).then_some(stamp);
        Ok(WalEnd { is_intact, has_more: has_next && is_recent(), last_write })
    }

    /// Whether the file still shows how the old WAL ended. A limit on its size cuts it off within a frame.
    fn has_old_end(&self) -> io::Result<bool> {
        let (Some(wal), Some(header), Some((_, offset, _))) =
            (&self.wal, self.header, self.place.end)
        else {
            return Ok(false);
        };
        let len = wal.size()?;
        let is_uncut = len == offset || len >= offset + header.frame_len() as u64;
        let is_same_file = WalHeader::read(wal)?.is_some_and(|now| now.follows(&header));
        Ok(offset > HEADER_LEN as u64 && is_uncut && is_same_file && self.look_at_end()?.is_intact)
    }

    /// Visits the commits of one window that end by `limit`, or else one long commit.
    fn scan(
        &mut self,
        limit: u64,
        visit: &mut dyn FnMut(&Commit<'_>) -> io::Result<()>,
    ) -> Result<bool, HistoryError> {
        self.try_scan(limit, visit).map_err(|error| match error.kind() {
            io::ErrorKind::StaleNetworkFileHandle => {
                HistoryError::gap(&self.database, "a long commit left the WAL as it was read")
            }
            _ => HistoryError::io(self.wal_path())(error),
        })
    }

    fn try_scan(
        &mut self,
        limit: u64,
        visit: &mut dyn FnMut(&Commit<'_>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let (Some(wal), Some(header), Some((salts, start, mut checksum))) =
            (&self.wal, self.header, self.place.end)
        else {
            return Ok(false);
        };
        let (frame_len, page_size) = (header.frame_len(), header.page_size());
        let (mut pages, mut offset, mut window_at) = (Vec::new(), start, Some(start));
        self.window.clear();
        loop {
            let wanted =
                if offset == start { FIRST_WINDOW } else { WINDOW } / frame_len * frame_len;
            let wanted = (wanted as u64).min(limit.saturating_sub(offset)) as usize;
            if self.window.len() + wanted > LONGEST_WINDOW {
                if window_at.take().is_some()
                    && !has_commit(wal, header, offset, &mut self.search_at)?
                {
                    return Ok(false);
                }
                self.window.clear();
            }
            let filled = self.window.len();
            self.window.resize(filled + wanted, 0);
            let len = wal.read_fully_at(&mut self.window[filled..], offset)?;
            let mut is_at_end = len < wanted.max(1);
            for frame in self.window[filled..filled + len].chunks_exact(frame_len) {
                let Some((number, page_count)) = header.take_frame(frame, &mut checksum) else {
                    is_at_end = true;
                    break;
                };
                pages.push((number, offset + FRAME_HEADER_LEN as u64));
                offset += frame_len as u64;
                if page_count == 0 {
                    continue;
                }
                pages.sort_unstable_by_key(|&(number, offset)| (number, u64::MAX - offset));
                pages.dedup_by_key(|(number, _)| *number);
                pages.retain(|&(number, _)| number <= page_count);
                let window = window_at.map(|at| (at, &self.window[..]));
                visit(&Commit { page_size, page_count, pages: &pages, window, wal, header })?;
                self.in_wal.extend(pages.drain(..));
                self.place =
                    WalPlace { end: Some((salts, offset, checksum)), next: None, ..self.place };
                (self.page_count, self.search_at) = (Some(page_count), None);
                if window_at.is_none() {
                    return Ok(true);
                }
            }
            let has_taken = self.place.end.is_some_and(|(_, end, _)| end > start);
            if is_at_end || (has_taken && self.window.len() > FIRST_WINDOW) {
                self.search_at.take_if(|_| is_at_end);
                return Ok(has_taken);
            }
        }
    }

    /// About a megabyte of the database from page `first` on: the file under the WAL's pages up to the place. A later
    /// commit may have got into it by a checkpoint, and after a restart it means nothing.
    pub(super) fn read_run(&self, first: u32, page_size: usize) -> Result<PageRun, HistoryError> {
        let read = || {
            let file = File::open(&self.database)?;
            let page_count = self.page_count.unwrap_or((file.size()? / page_size as u64) as u32);
            let mut bytes = vec![0; CHUNK_LEN / page_size * page_size];
            file.read_fully_at(&mut bytes, u64::from(first - 1) * page_size as u64)?;
            let wal = self.present()?.filter(|(_, header)| Some(*header) == self.header);
            for (number, page) in (first..=u32::MAX).zip(bytes.chunks_exact_mut(page_size)) {
                if let (Some((wal, _)), Some(&offset)) = (&wal, self.in_wal.get(&number)) {
                    wal.read_fully_at(page, offset)?;
                }
            }
            Ok(PageRun { first, page_size, page_count, bytes })
        };
        read().map_err(HistoryError::io(&self.database))
    }

    /// Frees the descriptor and the buffer until the next read.
    pub(super) fn rest(&mut self) {
        (self.wal, self.window) = (None, Vec::new());
    }
}

/// Whether a frame from `offset` on claims to end a commit. After a search in vain, it does not search before `search_at`.
fn has_commit(
    wal: &File,
    header: WalHeader,
    offset: u64,
    search_at: &mut Option<Instant>,
) -> io::Result<bool> {
    let (began, mut frame) = (Instant::now(), [0; FRAME_HEADER_LEN]);
    if search_at.is_some_and(|at| began < at) {
        return Ok(false);
    }
    for offset in (offset..).step_by(header.frame_len()) {
        if wal.read_fully_at(&mut frame, offset)? < frame.len() || !header.owns(&frame) {
            break;
        } else if word(&frame, 4) > 0 {
            return Ok(true);
        }
    }
    *search_at = Some(began + began.elapsed() * 10);
    Ok(false)
}

#[cfg(test)]
mod tests {
    use mvcc_log_format::CommitTs;

    use super::*;
    use crate::wal_mode::{PageTailer, PagedGeneration, WalPause};

    #[test]
    fn a_long_commit_is_found_when_it_matters_although_a_search_has_just_failed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("app.db");
        let db = rusqlite::Connection::open(&path).unwrap();
        let run = |sql| db.execute_batch(sql).unwrap();
        run(
            "CREATE TABLE t(v); PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0; INSERT INTO t VALUES(0)",
        );
        let start = PagedGeneration::new((4096, 2), CommitTs(0));
        let mut tailer = PageTailer::new(Commits::open(&path, false).unwrap(), start, false);
        for (commit, pause) in (2..).zip([Some(WalPause::Sync), Some(WalPause::None), None]) {
            while tailer.step().unwrap() {}
            run("INSERT INTO t VALUES(zeroblob(5000000))");
            tailer.commits.search_at = Some(Instant::now() + Duration::from_secs(3600));
            match pause {
                Some(pause) => tailer.look_while(pause).unwrap(),
                None => {
                    run("PRAGMA wal_checkpoint");
                    tailer.pass_run(1).unwrap();
                }
            }
            assert_eq!(tailer.generation().unwrap().highest, CommitTs(commit), "{pause:?}");
        }
    }
}
