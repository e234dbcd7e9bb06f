//! A private copy of a large database that checkpoints keep changing.
//!
//! The file is copied once, with no regard to checkpoints. Meanwhile a thread takes the pages that they change from
//! the WAL, and those are written over the copy. So the copy catches up at any rate of writing that can be followed.

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use mvcc_log_reader::ReadAt;

use crate::capture::{Capture, Need};
use crate::database::{FileStamp, LiveDatabase, Look, PageNumbers, Scope};
use crate::live::{ChangedPages, PageNews, Trail, Watch, between_observations};
use crate::spool::Spool;
use crate::{HistoryError, SchemaEntry, TableChoice, WriteAt, lock};

/// The file is copied in runs of this length. The tests' databases are small, and need many runs too.
const RUN_LEN: usize = if cfg!(test) { 1 << 10 } else { 1 << 20 };

pub(crate) struct CopyUpdater {
    database: LiveDatabase,
    watcher: Arc<Mutex<Watcher>>,
    copy: Arc<PageCopy>,
    /// With a choice, only the pages of the schema and of those tables are copied.
    tables: Option<TableChoice>,
    /// Whether the copy has every page that it needs, as of the latest news.
    is_complete: bool,
    /// With a choice, the root pages of the tables that the copy has. A checkpoint can bring others into the choice.
    roots: HashSet<i64>,
    /// When the watcher first missed a checkpoint's pages.
    first_loss: Option<Instant>,
}

/// Looks at the database whenever its files change, and keeps the news for the [`CopyUpdater`].
struct Watcher {
    database: LiveDatabase,
    trail: Trail,
    news: Vec<PageNews>,
}

impl Watcher {
    /// Starts a trail. The WAL's pages are its first news, since the file may not have them yet.
    fn start(database: &mut LiveDatabase) -> Result<(Trail, PageNews), HistoryError> {
        let (look, pages) = database.read(|image, _| ChangedPages::in_wal(image))?;
        Ok((Trail::from(look), PageNews::Changed(pages)))
    }

    fn look(&mut self) -> Result<(), HistoryError> {
        // The trail stays where it is until its news is kept, so an error cannot make a loss go unnoticed.
        let mut trail = self.trail.clone();
        match trail.advance(&mut self.database)? {
            Some(PageNews::Lost) => {
                let (restarted, in_wal) = Self::start(&mut self.database)?;
                (trail, self.news) = (restarted, vec![PageNews::Lost, in_wal]);
            }
            news => self.news.extend(news),
        }
        self.trail = trail;
        Ok(())
    }

    /// Runs until the updater is dropped. An error is ignored here, since the updater's next look meets it too.
    fn run(watcher: &Weak<Mutex<Self>>, mut watch: Watch) {
        while let Some(watcher) = watcher.upgrade() {
            let _ = lock(&watcher).look();
            drop(watcher);
            watch.wait();
        }
    }
}

impl CopyUpdater {
    pub(crate) fn start(database: LiveDatabase) -> Result<Self, HistoryError> {
        let files: Vec<_> =
            database.wal_paths.iter().chain([&database.path]).map(AsRef::as_ref).collect();
        // The warning about polling is dropped: a follower gives its own, and here polling only costs time.
        let (watch, _) = Watch::new(&files, database.options.poll);
        let tables = database.options.tables.clone();
        let updater = Self::unwatched(database, tables)?;
        let watched = Arc::downgrade(&updater.watcher);
        let thread = std::thread::Builder::new().name("mvcc-log-copy".into());
        thread
            .spawn(move || Watcher::run(&watched, watch))
            .map_err(HistoryError::io(&updater.database.path))?;
        Ok(updater)
    }

    /// An updater with no thread to watch for it.
    fn unwatched(
        mut database: LiveDatabase,
        tables: Option<TableChoice>,
    ) -> Result<Self, HistoryError> {
        let live = File::open(&database.path).map_err(HistoryError::io(&database.path))?;
        let (trail, in_wal) = Watcher::start(&mut database)?;
        let page_size = database.read(|image, _| Ok(image.page_size()))?.1;
        let file = tempfile::tempfile().map_err(Spool::failed)?;
        let watcher = Watcher { database: database.clone(), trail, news: vec![in_wal] };
        Ok(Self {
            database,
            watcher: Arc::new(Mutex::new(watcher)),
            copy: Arc::new(PageCopy { live, file, page_size, state: Mutex::default() }),
            tables,
            is_complete: false,
            roots: HashSet::new(),
            first_loss: None,
        })
    }

    /// Brings the copy up to the present, and returns a look at the database and log that it is equal to.
    pub(crate) fn catch_up(&mut self) -> Result<(Capture, Scope), HistoryError> {
        loop {
            let options = &self.database.options;
            let first_loss = self.first_loss.filter(|_| !self.is_complete);
            if options.stopped() || first_loss.is_some_and(|at| options.gives_up(at)) {
                return Err(self.database.too_busy());
            }
            if self.tables.is_none() && !self.is_complete {
                self.copy_all()?;
            }
            self.apply_news(false)?;
            let mut capture = Capture::take(&mut self.database, Need::Nothing)?;
            if !self.apply_news(true)?.shows_same_pages(&capture.look) {
                continue;
            }
            let live = self.copy.live.metadata().map_err(HistoryError::io(&self.database.path))?;
            if !capture.look.is_of_same_file(Some(FileStamp::new(&live))) {
                let cause = "the database was replaced by another file while it was copied";
                return Err(HistoryError::diverged(&self.database.path, cause));
            }
            capture.image = capture.image.over(self.copy.clone());
            let Some(TableChoice(is_wanted)) = &self.tables else {
                if self.is_complete {
                    return Ok((capture, Scope::ALL));
                }
                continue;
            };
            // Only an empty log needs a digest, whose scope may have more tables than were chosen.
            let scope = Scope::of(&capture.base, &**is_wanted);
            let is_needed = |table: &&SchemaEntry| capture.log.is_empty() || is_wanted(&table.name);
            let needed: Vec<_> = scope.tables(&capture.base).filter(is_needed).collect();
            if self.is_complete && needed.iter().all(|table| self.roots.contains(&table.root_page))
            {
                return Ok((capture, scope));
            }
            self.fetch_tables(&capture, &needed)?;
        }
    }

    /// Copies the pages that the copy lacks, until there are none or the trail is lost.
    fn copy_all(&mut self) -> Result<(), HistoryError> {
        let (copy, mut run) = (self.copy.clone(), vec![0; RUN_LEN]);
        let mut offset = 0;
        self.is_complete = true;
        while self.is_complete {
            between_observations();
            let length = copy
                .live
                .read_fully_at(&mut run, offset)
                .map_err(HistoryError::io(&self.database.path))?;
            if length == 0 {
                break;
            }
            copy.fill(offset, &run[..length - length % copy.page_size]).map_err(Spool::failed)?;
            offset += RUN_LEN as u64;
            self.apply_news(false)?;
            self.is_complete &= !self.database.options.stopped();
        }
        Ok(())
    }

    /// Walks the chosen tables in the copy, which fetches each page that it lacks from the live file.
    ///
    /// A fetched page may be newer than the rest and mislead the walk. So the copy is complete only after a walk that
    /// needed nothing, or that no checkpoint came near. Later checkpoints bring every page that they add to a table.
    fn fetch_tables(
        &mut self,
        capture: &Capture,
        tables: &[&SchemaEntry],
    ) -> Result<(), HistoryError> {
        lock(&self.copy.state).is_fetching = true;
        let mut walk = capture.image.walk();
        // Real damage is met again, and reported, when the rows are read.
        let _ = walk.check_apart_from(std::iter::empty());
        tables.iter().for_each(|table| drop(walk.check(table)));
        self.roots = tables.iter().map(|table| table.root_page).collect();
        let mut state = lock(&self.copy.state);
        let (has_fetched, failure) = (std::mem::take(&mut state.has_fetched), state.failure.take());
        state.is_fetching = false;
        drop(state);
        failure.map_or(Ok(()), |error| Err(Spool::failed(error)))?;
        // The news comes last, since a lost trail undoes this.
        self.is_complete = true;
        let is_undisturbed = self.apply_news(true)?.shows_same_pages(&capture.look);
        self.is_complete &= is_undisturbed || !has_fetched;
        Ok(())
    }

    /// Writes changed pages over the copy, and returns the look that it has then caught up with.
    fn apply_news(&mut self, looks_first: bool) -> Result<Look, HistoryError> {
        let mut watcher = lock(&self.watcher);
        if looks_first {
            watcher.look()?;
        }
        let (all_news, look) = (std::mem::take(&mut watcher.news), watcher.trail.latest());
        drop(watcher);
        for news in all_news {
            match news {
                PageNews::Changed(pages) if pages.page_size == self.copy.page_size => {
                    let mut page = vec![0; pages.page_size];
                    for (index, &number) in (0..).zip(&pages.numbers) {
                        let at = index * pages.page_size as u64;
                        pages.bytes.read_fully_at(&mut page, at).map_err(Spool::failed)?;
                        self.copy.replace(number, &page).map_err(Spool::failed)?;
                    }
                }
                PageNews::Changed(_) => return Err(self.database.too_busy()),
                PageNews::Lost => {
                    tracing::info!(
                        "a checkpoint was missed, so the snapshot's copy is compared with the database"
                    );
                    let mut state = lock(&self.copy.state);
                    (state.current, state.has_stale_pages) = (PageNumbers::default(), true);
                    self.is_complete = false;
                    self.first_loss.get_or_insert_with(Instant::now);
                }
            }
        }
        Ok(look)
    }
}

/// Pages at their own offsets in a temporary file, which is sparse where there are none.
struct PageCopy {
    live: File,
    file: File,
    page_size: usize,
    state: Mutex<CopyState>,
}

#[derive(Default)]
struct CopyState {
    /// The pages that are up to date, or that news which is on its way will update.
    current: PageNumbers,
    /// Whether other pages are in the file too. Most of them will turn out right, and need not be written again.
    has_stale_pages: bool,
    /// Reading a page that is not current fetches it.
    is_fetching: bool,
    has_fetched: bool,
    /// Why a fetched page could not be kept.
    failure: Option<io::Error>,
}

impl PageCopy {
    fn replace(&self, number: u32, page: &[u8]) -> io::Result<()> {
        lock(&self.state).current.insert(number);
        self.write(u64::from(number - 1) * self.page_size as u64, page)
    }

    /// Takes those of the pages at `offset` that are not current. A page from the WAL may be newer than the file's.
    fn fill(&self, offset: u64, pages: &[u8]) -> io::Result<()> {
        let (mut state, mut stale) = (lock(&self.state), Vec::new());
        if state.has_stale_pages {
            stale.resize(pages.len(), 0);
            self.file.read_fully_at(&mut stale, offset)?;
        }
        let first = (offset / self.page_size as u64) as u32 + 1;
        // The start of the pages that are still to be written, which go in one call.
        let mut unwritten = 0;
        for (number, at) in (first..).zip((0..pages.len()).step_by(self.page_size)) {
            let page = at..at + self.page_size;
            if !state.current.insert(number)
                || stale.get(page.clone()) == Some(&pages[page.clone()])
            {
                self.write(offset + unwritten as u64, &pages[unwritten..at])?;
                unwritten = page.end;
            }
        }
        self.write(offset + unwritten as u64, &pages[unwritten..])
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() { Ok(()) } else { self.file.write_at(bytes, offset) }
    }
}

impl ReadAt for PageCopy {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut state = lock(&self.state);
        let number = (offset / self.page_size as u64) as u32 + 1;
        if state.is_fetching && !state.current.contains(number) && buffer.len() == self.page_size {
            state.has_fetched = true;
            drop(state);
            between_observations();
            let length = self.live.read_fully_at(buffer, offset)?;
            if let Err(error) = self.fill(offset, &buffer[..length - length % self.page_size]) {
                lock(&self.state).failure = Some(error);
            }
            return Ok(length);
        }
        // A page of zeros that was never written may lie beyond the end.
        let length = self.file.read_fully_at(buffer, offset)?;
        buffer[length..].fill(0);
        Ok(buffer.len())
    }

    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }
}
