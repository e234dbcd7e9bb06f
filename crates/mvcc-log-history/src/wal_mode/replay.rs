//! An archived generation's pages at any of its commits.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashSet;
use mvcc_log_format::{CommitTs, OpBody, Position as LogPosition, Value};
use mvcc_log_reader::{Input, ReadAt, Reader, ReaderOptions};

use super::pages::{Overlay, PageSet};
use super::tailer::{PAGE_COUNT, PAGES};
use super::{PagedGeneration, delta};
use crate::archive::{Archive, Archived, PageHashes, Point, damaged, lacks_pages};
use crate::database::header::{CHANGE_COUNTER, SCHEMA_COOKIE};
use crate::database::wal::{is_page_size, word};
use crate::spool::Spool;
use crate::{DatabaseImage, HistoryError, HistoryOptions, Position, Snapshot};

/// So many of the newest generations are searched for a state.
const SEARCHED_GENERATIONS: usize = 8;

/// Applies a generation's page frames to its image, one after another.
pub struct Replay {
    pub(super) path: PathBuf,
    reader: Reader<'static>,
    pub(super) pages: PageSet,
    pub(super) position: Position,
    /// The latest frame's pages, until they are applied.
    pub(super) written: Overlay,
    pub(super) next_count: u32,
}

/// A database near the end of an archived generation.
pub struct GenerationEnd {
    /// Its objects.
    pub schema: Arc<[crate::SchemaEntry]>,
    /// Only a generation of pages has this.
    age: Option<[u32; 2]>,
}

impl GenerationEnd {
    /// Whether a database with this first page is older. Only a change of the schema, the size or the free pages shows.
    pub fn is_after(&self, first_page: &[u8]) -> bool {
        self.age > Some(age_of(first_page))
    }
}

/// Turso's VACUUM resets the change counter, but like any VACUUM it raises the schema's cookie.
fn age_of(header: &[u8]) -> [u32; 2] {
    [SCHEMA_COOKIE, CHANGE_COUNTER].map(|at| word(header, at))
}

impl Archive {
    /// Stands at `point`, in a generation of page frames. Its image is fetched as it is read, or if `is_whole` at once.
    pub fn replay(&self, point: Point, is_whole: bool) -> Result<Replay, HistoryError> {
        let sequence = point.sequence;
        self.with_generation(sequence, |index, it| {
            index.has_image(it).then_some(()).ok_or_else(|| lacks_pages(self.path()))
        })?;
        let image =
            if is_whole { self.copy_image(sequence)? } else { self.lazy_image(sequence)?.1 };
        self.replay_over(point, image)
    }

    /// Like [`replay`](Self::replay), over the `bytes` of an image that the caller has already.
    pub fn replay_over(
        &self,
        point: Point,
        bytes: Arc<dyn ReadAt>,
    ) -> Result<Replay, HistoryError> {
        let sequence = point.sequence;
        let (start, image) = self.with_generation(sequence, |index, it| {
            let image = index.image_of(it).filter(|(it, _)| is_page_size(it.page_size as usize));
            Ok((it.start(), image.ok_or_else(|| lacks_pages(self.path()))?.0))
        })?;
        let (path, log) = self.open_log(sequence)?;
        let mut replay =
            Replay::of(&path, log, (bytes, image.page_size as usize, image.page_count), start);
        replay.go_to(&point.position).map(|()| replay)
    }

    /// The newest generation, which has page frames, as a backup goes on in it.
    pub fn paged_generation(&self, newest: &Archived) -> Result<PagedGeneration, HistoryError> {
        let Replay { pages, position, .. } = self.replay_to_end(newest)?;
        let no_salt = || damaged(self.path(), "a generation of pages has no salt");
        let end = position.log().ok_or_else(no_salt)?;
        let image_count = (!newest.has_commits()).then_some(pages.page_count);
        let PageSet { overlay: changed, page_size, page_count, .. } = pages;
        let place = newest.recorded.as_ref().and_then(|it| it.wal).unwrap_or_default();
        Ok(PagedGeneration {
            page_size,
            page_count,
            image_count,
            changed,
            end,
            highest: newest.highest,
            place,
        })
    }

    /// What a database has to fit to go on from a generation, if that can be read.
    pub fn end_of(&self, generation: &Archived, options: &HistoryOptions) -> Option<GenerationEnd> {
        if !generation.is_paged() {
            let (schema, _) = self.schema(generation.sequence(), &options.reader).ok()?;
            return Some(GenerationEnd { schema, age: None });
        }
        let end = self.replay_to_end(generation).ok()?.snapshot(options).ok()?;
        Some(GenerationEnd { age: Some(age_of(end.image.header_bytes())), schema: end.base.schema })
    }

    fn replay_to_end(&self, generation: &Archived) -> Result<Replay, HistoryError> {
        let (sequence, position) = (generation.sequence(), generation.last_position());
        self.replay(Point { sequence, position }, false)
    }

    /// The hashes of a generation's image, under the encryption of `reading`.
    pub fn image_hashes(
        &self,
        sequence: u64,
        reading: &ReaderOptions,
    ) -> Result<PageHashes, HistoryError> {
        let image = self.with_generation(sequence, |_, it| Ok(it.image()))?;
        let (image, _) = image.ok_or_else(|| lacks_pages(self.path()))?;
        let mut hashes = self.page_hashes(image.base, sequence)?;
        hashes.set_encryption(&self.schema(sequence, reading)?.1);
        hashes.cut_to(image.page_count);
        Ok(hashes)
    }

    /// A recent generation in which the database had just the pages with these hashes, at any commit.
    pub fn find_pages(
        &self,
        own: &PageHashes,
        reading: &ReaderOptions,
    ) -> Result<Option<u64>, HistoryError> {
        let index = self.index()?;
        let generations =
            index.generations.iter().rev().filter(|it| it.is_paged() && index.has_image(it));
        for generation in generations.take(SEARCHED_GENERATIONS) {
            let (sequence, position) = (generation.sequence(), generation.start());
            let hashes = self.image_hashes(sequence, reading)?;
            let mut replay = self.replay(Point { sequence, position }, false)?;
            let differs = |&number: &u32| hashes.get(number) != own.get(number);
            let mut differing: HashSet<_> = (1..=own.page_count()).filter(differs).collect();
            loop {
                if differing.is_empty() && replay.pages.page_count == own.page_count() {
                    return Ok(Some(sequence));
                }
                if replay.read_frame()?.is_none() {
                    break;
                }
                for number in replay.written.numbers().filter(|&it| it <= own.page_count()) {
                    let page =
                        replay.written.get(number).map_err(Spool::failed)?.unwrap_or_default();
                    if own.has(number, hashes.hash(number, &page)) {
                        differing.remove(&number);
                    } else {
                        differing.insert(number);
                    }
                }
                replay.apply()?;
            }
        }
        Ok(None)
    }
}

impl Replay {
    /// `image` has so many pages of this size, and `log` starts at `start`.
    #[doc(hidden)]
    pub fn of(
        path: &Path,
        log: Arc<dyn ReadAt>,
        (image, page_size, page_count): (Arc<dyn ReadAt>, usize, u32),
        start: Position,
    ) -> Self {
        Self {
            path: path.to_owned(),
            reader: Reader::new(Input::file(log), ReaderOptions::new()),
            pages: PageSet { image, overlay: Overlay::default(), page_size, page_count },
            position: start,
            written: Overlay::default(),
            next_count: page_count,
        }
    }

    /// Applies the frames up to a position that is not behind.
    pub fn go_to(&mut self, position: &Position) -> Result<(), HistoryError> {
        let Some(goal) = position.frame_end() else { return Ok(()) };
        while self.position.log().is_none_or(|at| at.offset < goal.offset)
            && self.read_frame()?.is_some()
        {
            self.apply()?;
        }
        if self.position.log() != Some(goal) {
            let cause = "its commits do not lead through the position";
            return Err(HistoryError::diverged(&self.path, cause));
        }
        Ok(())
    }

    /// Reads the next frame into `written`, and returns its commit and its end.
    pub(super) fn read_frame(&mut self) -> Result<Option<(CommitTs, LogPosition)>, HistoryError> {
        let (failed, unread) = (HistoryError::reading(&self.path), HistoryError::io(&self.path));
        let Some(frame) = self.reader.next_transaction().map_err(&failed)? else { return Ok(None) };
        let unfit = || {
            let cause = format!("commit {} does not fit the pages before it", frame.commit_ts());
            damaged(&self.path, cause)
        };
        let (mut ops, pages) = (frame.ops(), &self.pages);
        while let Some(op) = ops.next_op().map_err(&failed)? {
            let (OpBody::UpsertRow { rowid, record }, PAGES) = (op.body, op.table) else {
                return Err(unfit());
            };
            let number =
                u32::try_from(rowid.0).ok().filter(|number| (1..=self.next_count).contains(number));
            let page = match (record.get(0), number) {
                (Some(Value::Integer(count)), _) if rowid == PAGE_COUNT => {
                    // Each new page has an op. The lock page has none, and this op makes up for it.
                    let most =
                        i64::from(pages.page_count) + i64::from(frame.frame().header.op_count);
                    self.next_count = u32::try_from(count)
                        .ok()
                        .filter(|_| (1..=most).contains(&count))
                        .ok_or_else(unfit)?;
                    continue;
                }
                (Some(Value::Blob(page)), Some(_)) if page.len() == pages.page_size => {
                    Arc::from(page)
                }
                (Some(Value::Blob(delta)), Some(number)) => {
                    let old = pages.get(number).map_err(&unread)?;
                    let mut page = Arc::<[u8]>::from(&*old);
                    let mut failure = None;
                    let source = |number| {
                        let number =
                            Some(number).filter(|it| (1..=pages.page_count).contains(it))?;
                        pages.get(number).map_err(|error| failure = Some(error)).ok()
                    };
                    delta::apply(&old, delta, Arc::make_mut(&mut page), source)
                        .ok_or_else(|| failure.map_or_else(unfit, &unread))?;
                    page
                }
                _ => return Err(unfit()),
            };
            self.written.insert(rowid.0 as u32, page).map_err(Spool::failed)?;
        }
        self.position.advance(frame.position(), frame.commit_ts());
        Ok(Some((frame.commit_ts(), frame.position())))
    }

    pub(super) fn apply(&mut self) -> Result<(), HistoryError> {
        let PageSet { overlay, page_size, page_count, .. } = &mut self.pages;
        overlay.absorb(&mut self.written).map_err(Spool::failed)?;
        let earlier_count = std::mem::replace(page_count, self.next_count);
        overlay.resize(*page_size, earlier_count, self.next_count).map_err(Spool::failed)
    }

    /// The position after the last frame that was read.
    pub fn position(&self) -> Position {
        self.position
    }

    /// The length of a page, and how many there are.
    pub fn size(&self) -> (usize, u32) {
        (self.pages.page_size, self.pages.page_count)
    }

    /// The pages that the frames so far have written, in ascending order.
    pub fn changed(&self) -> Vec<u32> {
        self.pages.overlay.sorted_numbers()
    }

    /// A page as it is now.
    pub fn page(&self, number: u32) -> Result<Arc<[u8]>, HistoryError> {
        self.pages.get(number).map_err(HistoryError::io(&self.path))
    }

    /// The contents as they are now.
    pub fn snapshot(&self, options: &HistoryOptions) -> Result<Snapshot, HistoryError> {
        let image = DatabaseImage::new(&self.path, Arc::new(self.pages.clone()), None, options)?;
        let base =
            crate::Base { boundary: self.position.boundary().unwrap_or_default(), ..image.base()? };
        Ok(Snapshot { image, base, is_whole: true, late: None })
    }
}
