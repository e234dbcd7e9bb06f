//! Keeps the archive's pages equal to the database's.
//!
//! A checkpoint that was watched brings its own pages. After any other, the database is compared with the hashes of
//! what the archive has. A base is the same pass, but stores every page. Either goes a run at a time, so checkpoints
//! can come between.

use std::time::Duration;

use mvcc_log_history::archive::{
    Archive, Archived, Image, Index, PAGE_CHUNK_LEN, PageChunk, PageHashes, Record, Time,
};
use mvcc_log_history::wal_mode::PageRun;
use mvcc_log_history::{ChangedPages, HistoryError};
use mvcc_log_reader::ReaderOptions;

use super::segments::Segments;
use crate::ArchiveError;
use crate::clock::between;

/// Changed pages bring a base about only once they come to this much, however small the database is.
const MIN_PAGES_BEFORE_BASE: u64 = 16 << 20;
/// Another machine's clock may be ahead by this much without being wrong.
const LONGEST_CLOCK_LEAD: Duration = Duration::from_secs(300);

/// Whether the pages that `read` gives are just those with these hashes; `None` if `read` gives up.
pub(crate) fn pages_match(
    hashes: &PageHashes,
    mut read: impl FnMut(u32) -> Result<Option<PageRun>, HistoryError>,
) -> Result<Option<bool>, HistoryError> {
    let is_known = |(number, page): (u32, &[u8])| hashes.has(number, hashes.hash(number, page));
    let mut next = Some(1);
    while let Some(first) = next {
        let Some(run) = read(first)? else { return Ok(None) };
        if run.page_count != hashes.page_count() || !run.pages().all(is_known) {
            return Ok(Some(false));
        }
        next = run.next();
    }
    Ok(Some(true))
}

/// When every page is stored anew.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BasePolicy {
    /// See [`ArchiveOptions::rebase_percent`](crate::ArchiveOptions::rebase_percent).
    pub(crate) percent: Option<u32>,
    /// Old history can be pruned only up to a base, so retention wants one this often.
    pub(crate) age: Option<Duration>,
}

/// The generation that opens a base, and what has been stored since.
#[derive(Clone, Copy)]
struct BaseAccount {
    sequence: u64,
    time: Time,
    database_len: u64,
    logged: u64,
    paged: u64,
}

/// What the archive has of the database's pages. Only the recorder changes it.
#[derive(Default)]
pub(crate) struct Pages {
    hashes: PageHashes,
    /// The latest complete base, or the very first while that is being stored.
    base: Option<BaseAccount>,
    /// A later base, and the page that it has come to.
    next_base: Option<(BaseAccount, u32)>,
    /// From this page on, the archive may differ from the database.
    unknown_from: Option<u32>,
    /// See [`Image::is_checked`].
    is_checked: bool,
    /// Counts the passes that have made an earlier check void.
    pub(super) passes: u64,
    /// A page that has changed with no checkpoint. No base opens until one rewrites it.
    pub(crate) decayed: Option<u32>,
    /// The pages of a chunk that is not full yet, and their list.
    bytes: Vec<u8>,
    list: Vec<u8>,
}

impl Pages {
    /// Goes on from what `run`, the latest generations with no damage among them, has.
    pub(super) fn resume(
        archive: &Archive,
        index: &Index,
        run: &[Archived],
        now: Time,
    ) -> Result<Self, ArchiveError> {
        let recorded = || run.iter().filter_map(|generation| generation.recorded.as_ref());
        let (Some(first), Some(newest)) = (recorded().next(), recorded().next_back()) else {
            return Ok(Self::default());
        };
        let image = run.iter().rev().find_map(Archived::image).map(|(image, _)| image);
        let sequence =
            image.map_or(first.begin.sequence, |image| image.base.max(first.begin.sequence));
        let mut base = BaseAccount { sequence, time: now, database_len: 0, logged: 0, paged: 0 };
        let since_base = index.split_at(sequence).1.iter();
        for recorded in since_base.rev().filter_map(|generation| generation.recorded.as_ref()) {
            base.time = recorded.begin.time;
            if let Some((image, _)) = recorded.image {
                base.database_len = image.file_len();
            }
            base.logged +=
                recorded.frames.iter().map(|(_, chunk)| u64::from(chunk.bytes.len)).sum::<u64>();
            base.paged +=
                recorded.pages.iter().map(|(_, chunk)| u64::from(chunk.bytes.len)).sum::<u64>();
        }
        // A base from the future was taken under a wrong clock, and may be of any age.
        if between(now, base.time) >= LONGEST_CLOCK_LEAD {
            base.time = Time(0);
        }
        let mut hashes = archive.page_hashes(sequence, newest.begin.sequence)?;
        let unknown_from =
            newest.image.map_or(Some(1), |(image, _)| hashes.cut_to(image.page_count));
        let is_checked = newest.image.is_some_and(|(image, _)| image.is_checked);
        Ok(Self { hashes, base: Some(base), unknown_from, is_checked, ..Self::default() })
    }

    /// Goes on from an image that the archive has, without knowing its pages.
    pub(super) fn after(image: &Image, time: Time) -> Self {
        let database_len = image.file_len();
        let base = BaseAccount { sequence: image.base, time, database_len, logged: 0, paged: 0 };
        let (hashes, is_checked) = (PageHashes::unknown(image), image.is_checked);
        Self { hashes, base: Some(base), is_checked, ..Self::default() }
    }

    /// Forgets all that the archive has, so that the next generation opens a base.
    pub(super) fn forget(&mut self) {
        *self = Self { passes: self.passes + 1, ..Self::default() };
    }

    /// The present generation's page image, if the archive has it.
    pub(super) fn image(&self) -> Option<Image> {
        let (page_size, page_count) = (self.hashes.page_size() as u32, self.hashes.page_count());
        let base = self.base.filter(|_| self.is_exact())?.sequence;
        Some(Image { page_size, page_count, base, is_checked: self.is_checked })
    }

    pub(super) fn note_checked(&mut self, out: &mut Segments) -> Result<(), ArchiveError> {
        self.is_checked = true;
        self.declare_image(out)
    }

    fn void_check(&mut self) {
        (self.is_checked, self.passes) = (false, self.passes + 1);
    }

    /// When the latest base opened, if that was before generation `newest` and another could open now.
    pub(super) fn outdated_base(&self, newest: u64) -> Option<Time> {
        let may_open = self.is_exact() && self.next_base.is_none() && self.decayed.is_none();
        self.base.filter(|base| may_open && base.sequence < newest).map(|base| base.time)
    }

    /// Whether the archive has the present generation's page image.
    pub(crate) fn is_exact(&self) -> bool {
        self.base.is_some() && self.unknown_from.is_none()
    }

    pub(super) fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.list.shrink_to_fit();
    }

    /// Whether the archive has anything in segments to go on from.
    pub(crate) fn has_base(&self) -> bool {
        self.base.is_some()
    }

    /// The first page of the run that is wanted next, for the present image or for a base.
    pub(crate) fn wanted(&self) -> Option<u32> {
        self.unknown_from.or(self.next_base.map(|(_, next)| next))
    }

    pub(crate) fn has(&self, number: u32, page: &[u8]) -> bool {
        self.hashes.has(number, self.hashes.hash(number, page))
    }

    /// Whether two pages are the same, however often they were encrypted.
    pub(crate) fn is_same(&self, number: u32, one: &[u8], other: &[u8]) -> bool {
        self.hashes.hash(number, one) == self.hashes.hash(number, other)
    }

    /// Call this between chunks.
    pub(super) fn set_encryption(&mut self, reading: &ReaderOptions) {
        self.hashes.set_encryption(reading);
    }

    /// Whether the archive has just the pages that `read` gives; `None` if that gives up.
    pub(crate) fn equals(
        &self,
        read: impl FnMut(u32) -> Result<Option<PageRun>, HistoryError>,
    ) -> Result<Option<bool>, HistoryError> {
        if self.is_exact() { pages_match(&self.hashes, read) } else { Ok(Some(false)) }
    }

    pub(super) fn note_logged(&mut self, bytes: u64) {
        self.accounts().for_each(|account| account.logged += bytes);
    }

    fn accounts(&mut self) -> impl Iterator<Item = &mut BaseAccount> {
        self.base.iter_mut().chain(self.next_base.iter_mut().map(|(account, _)| account))
    }

    /// Opens a base with this generation if one is due, and says whether it did.
    pub(super) fn opens_base(&mut self, sequence: u64, time: Time, policy: BasePolicy) -> bool {
        let account = BaseAccount { sequence, time, database_len: 0, logged: 0, paged: 0 };
        let Some(base) = self.base else {
            self.base = Some(account);
            return true;
        };
        let reaches = |bytes: u64, of: u64| {
            policy.percent.is_some_and(|percent| bytes >= of.saturating_mul(percent.into()) / 100)
        };
        let age = between(base.time, time);
        // The base's own pages count among those stored since it opened.
        let changed = base.paged.saturating_sub(base.database_len);
        let is_due = reaches(base.logged, base.database_len)
            || reaches(changed, (2 * base.database_len).max(MIN_PAGES_BEFORE_BASE))
            || policy.age.is_some_and(|limit| age >= limit);
        let opens =
            is_due && base.database_len > 0 && self.next_base.is_none() && self.decayed.is_none();
        if opens {
            self.next_base = Some((account, 1));
        }
        opens
    }

    /// A generation has begun, with these pages changed, or with `None` any.
    pub(super) fn begin(
        &mut self,
        changes: Option<&[ChangedPages]>,
        out: &mut Segments,
    ) -> Result<(), ArchiveError> {
        let has_known_size = |changed: &ChangedPages| changed.page_size == self.hashes.page_size();
        let Some(changes) = changes.filter(|changes| changes.iter().all(has_known_size)) else {
            (self.unknown_from, self.decayed) = (Some(1), None);
            self.void_check();
            return Ok(());
        };
        for changed in changes {
            let mut page = vec![0; changed.page_size];
            for (index, &number) in (0..).zip(&changed.numbers) {
                let read = changed.bytes.read_fully_at(&mut page, index * changed.page_size as u64);
                read.map_err(|cause| out.failed(cause))?;
                self.decayed.take_if(|decayed| *decayed == number);
                // A pass that has yet to reach the page will find it.
                let is_still_to_come = self.unknown_from.is_some_and(|from| from <= number);
                if !is_still_to_come {
                    self.store(number, &page, self.hashes.hash(number, &page), false, out)?;
                }
            }
        }
        let page_count =
            changes.last().map_or(self.hashes.page_count(), |changed| changed.page_count);
        self.unknown_from =
            self.unknown_from.into_iter().chain(self.hashes.cut_to(page_count)).min();
        self.declare_image(out)
    }

    /// Takes the run that [`wanted`](Self::wanted) asked for, which has to be of the present generation's image.
    pub(super) fn add_run(
        &mut self,
        run: &PageRun,
        out: &mut Segments,
    ) -> Result<(), ArchiveError> {
        if run.page_size != self.hashes.page_size() {
            // A chunk has pages of one size. None of the new ones is known, so this pass stores them all.
            self.close(out)?;
        }
        // A comparison that starts over need not keep to the runs of a base, which then joins in where it can.
        let is_for_base = self
            .next_base
            .is_some_and(|(_, next)| run.first <= next && run.next().is_none_or(|end| next < end));
        let was_exact = self.is_exact();
        for (number, page) in run.pages() {
            let hash = self.hashes.hash(number, page);
            if was_exact && self.hashes.has_other(number, hash) {
                // The archive has the page as the engine wrote it, and a base would put the damage in its place.
                (self.decayed, self.next_base) = (Some(number), None);
                return Ok(());
            }
            self.store(number, page, hash, is_for_base, out)?;
        }
        if self.unknown_from == Some(run.first) {
            self.unknown_from = run.next().or_else(|| self.hashes.cut_to(run.page_count));
        }
        match (&mut self.next_base, run.next()) {
            (Some((_, next)), Some(following)) if is_for_base => *next = following,
            (Some(_), None) if is_for_base => {
                self.base = self.next_base.take().map(|(account, _)| account);
                self.void_check();
            }
            _ if was_exact => return Ok(()),
            _ => {}
        }
        if was_exact && self.next_base.is_some() { Ok(()) } else { self.declare_image(out) }
    }

    fn declare_image(&mut self, out: &mut Segments) -> Result<(), ArchiveError> {
        let (Some(image), Some(base)) = (self.image(), &mut self.base) else { return Ok(()) };
        if base.database_len == 0 {
            base.database_len = image.file_len();
            tracing::info!(generation = base.sequence, bytes = base.database_len, "stored a base");
        }
        self.close(out)?;
        out.push(Record::Image(image))
    }

    /// Adds a page to the open chunk. One that the archive has already is skipped, unless it is for a base.
    fn store(
        &mut self,
        number: u32,
        page: &[u8],
        hash: u64,
        is_for_base: bool,
        out: &mut Segments,
    ) -> Result<(), ArchiveError> {
        if !is_for_base && self.hashes.has(number, hash) {
            return Ok(());
        }
        self.hashes
            .add(number, page.len(), hash, &mut self.list)
            .map_err(|cause| out.failed(cause))?;
        self.bytes.extend_from_slice(page);
        self.accounts().for_each(|account| account.paged += page.len() as u64);
        if self.bytes.len() < PAGE_CHUNK_LEN { Ok(()) } else { self.close(out) }
    }

    pub(super) fn close(&mut self, out: &mut Segments) -> Result<(), ArchiveError> {
        if self.bytes.is_empty() {
            return Ok(());
        }
        let is_keyed = self.hashes.is_keyed();
        let bytes = out.add_blob(&self.bytes, !is_keyed)?;
        let chunk = PageChunk {
            page_size: self.hashes.page_size() as u32,
            bytes,
            list: out.builder.add_list(&self.list),
            is_keyed,
            run_from: PageChunk::run_in(&self.list),
        };
        self.bytes.clear();
        self.list.clear();
        out.push(Record::Pages(chunk))
    }
}
