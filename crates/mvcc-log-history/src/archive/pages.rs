//! An archived generation's page image.

use std::io;

use std::sync::{Arc, mpsc};

use mvcc_log_crypto::PageDigester;
use mvcc_log_reader::{ReadAt, ReaderOptions};
use xxhash_rust::xxh3::xxh3_64;

use super::{Archive, Archived, Image, In, Index, Opened, PageChunk, Record, Segment, damaged};
use crate::database::PageNumbers;
use crate::spool::Spool;
use crate::temporary::{Temporary, WriteAt};
use crate::{DatabaseImage, HistoryError, HistoryOptions, Snapshot};

/// A page's number and hash.
const ENTRY_LEN: usize = 12;
/// Marks a page that the archive has, but whose hash is not known.
const UNKNOWN_HASH: u64 = 1;
/// Linux caches a file in pieces as long as its writes, and a later change to one page of a long piece is slow.
const WRITE_LEN: usize = 64 << 10;

/// A chunk's pages, with the number and hash of each.
struct Pages {
    page_size: usize,
    entries: Vec<(u32, u64)>,
    bytes: Vec<u8>,
}

fn entries_in(list: &[u8]) -> impl Iterator<Item = (u32, u64)> {
    (list.as_chunks::<ENTRY_LEN>().0.iter()).map(|&[a, b, c, d, hash @ ..]| {
        (u32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(hash))
    })
}

impl PageChunk {
    /// The [`run_from`](Self::run_from) of a chunk with this list.
    pub fn run_in(list: &[u8]) -> Option<u32> {
        let first = entries_in(list).next()?.0;
        let is_next = |((number, _), expected): ((u32, u64), u64)| u64::from(number) == expected;
        entries_in(list).zip(u64::from(first)..).all(is_next).then_some(first)
    }
}

impl Pages {
    /// Each run of pages with consecutive numbers, and its first number.
    fn runs(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut rest = &self.bytes[..];
        let runs = self.entries.chunk_by(|before, after| before.0.checked_add(1) == Some(after.0));
        runs.map(move |run| {
            let pages;
            (pages, rest) = rest.split_at(run.len() * self.page_size);
            (run[0].0, pages)
        })
    }
}

fn plain_hash(page: &[u8]) -> u64 {
    xxh3_64(page).max(1)
}

/// The hash of each page that an archive has. It shows which pages a missed checkpoint has changed.
#[derive(Debug, Default)]
pub struct PageHashes {
    page_size: usize,
    /// By number less one; 0 for a page that is not there.
    hashes: Vec<u64>,
    digester: Option<PageDigester>,
}

impl PageHashes {
    /// From now on, pages are encrypted as these options say.
    pub fn set_encryption(&mut self, reading: &ReaderOptions) {
        let encryption = reading.cipher.zip(reading.key.as_ref());
        self.digester = encryption.and_then(|(cipher, key)| PageDigester::new(cipher, key).ok());
    }

    /// See [`PageChunk::is_keyed`].
    pub fn is_keyed(&self) -> bool {
        self.digester.is_some()
    }

    /// What tells one state of a page from another, however often it is encrypted anew. It is never 0.
    pub fn hash(&self, number: u32, page: &[u8]) -> u64 {
        match &self.digester {
            Some(digester) => digester.digest(page, number).max(1),
            None => plain_hash(page),
        }
    }

    /// Whether the page with this hash is the one that the archive has under this number.
    pub fn has(&self, number: u32, hash: u64) -> bool {
        self.get(number) == Some(hash)
    }

    /// The hash of a page that is there.
    pub fn get(&self, number: u32) -> Option<u64> {
        self.hashes.get(number as usize - 1).copied()
    }

    /// The hashes of an image whose pages the archive has, for a writer who cannot ask it which they are.
    pub fn unknown(image: &Image) -> Self {
        let hashes = vec![UNKNOWN_HASH; image.page_count as usize];
        Self { page_size: image.page_size as usize, hashes, digester: None }
    }

    /// Whether the archive is known to have another page under this number than the one with this hash.
    pub fn has_other(&self, number: u32, hash: u64) -> bool {
        self.get(number).is_some_and(|own| own > UNKNOWN_HASH && own != hash)
    }

    /// Notes a page, and appends its entry to a [`PageChunk::list`].
    pub fn add(
        &mut self,
        number: u32,
        page_size: usize,
        hash: u64,
        list: &mut Vec<u8>,
    ) -> io::Result<()> {
        list.extend(number.to_le_bytes().into_iter().chain(hash.to_le_bytes()));
        self.set(number, page_size, hash)
    }

    /// Notes a page.
    pub fn set(&mut self, number: u32, page_size: usize, hash: u64) -> io::Result<()> {
        if std::mem::replace(&mut self.page_size, page_size) != page_size {
            self.hashes.clear();
        }
        if let Some(more) = (number as usize).checked_sub(self.hashes.len()) {
            self.hashes.try_reserve(more)?;
            self.hashes.resize(number as usize, 0);
        }
        self.hashes[number as usize - 1] = hash;
        Ok(())
    }

    /// Forgets the pages beyond the database's end, and returns the first one before it that is not there.
    pub fn cut_to(&mut self, page_count: u32) -> Option<u32> {
        self.hashes.truncate(page_count as usize);
        let present =
            self.hashes.iter().position(|&hash| hash == 0).unwrap_or(self.hashes.len()) as u32;
        (present < page_count).then(|| present + 1)
    }

    /// The length of a page; 0 while there is none.
    pub fn page_size(&self) -> usize {
        self.page_size
    }

    /// The highest page number.
    pub fn page_count(&self) -> u32 {
        self.hashes.len() as u32
    }
}

impl Index {
    /// The page chunks of the generations from `first` to `last`, with only the first `of_last` chunks of the last.
    pub(super) fn page_chunks(
        &self,
        first: u64,
        last: u64,
        of_last: usize,
    ) -> impl Iterator<Item = &In<PageChunk>> {
        self.between(first, last).iter().flat_map(move |generation| {
            let count = if generation.sequence() == last { of_last } else { usize::MAX };
            generation.pages().iter().take(count)
        })
    }

    /// A generation's image and the chunks that make it up. A later chunk's page replaces an earlier one's.
    pub(super) fn image_chunks(
        &self,
        generation: &Archived,
    ) -> Option<(Image, Vec<&In<PageChunk>>)> {
        let (image, own) = self.image_of(generation)?;
        let chunks = self.page_chunks(image.base, generation.sequence(), own);
        Some((image, chunks.filter(|(_, chunk)| chunk.page_size == image.page_size).collect()))
    }
}

impl Archive {
    /// The pages that the newest generation has so far, from the base that generation `base` opens.
    pub fn page_hashes(&self, base: u64, newest: u64) -> Result<PageHashes, HistoryError> {
        self.with_generation(newest, |index, _| {
            let mut hashes = PageHashes::default();
            for (segment, chunk) in index.page_chunks(base, newest, usize::MAX) {
                for (number, hash) in self.entries(segment, chunk)? {
                    hashes
                        .set(number, chunk.page_size as usize, hash)
                        .map_err(HistoryError::io(self.path()))?;
                }
            }
            Ok(hashes)
        })
    }

    pub(super) fn entries(
        &self,
        segment: &Segment,
        chunk: &PageChunk,
    ) -> Result<Vec<(u32, u64)>, HistoryError> {
        let list = self.read_list(segment, chunk)?;
        let entries = Vec::from_iter(entries_in(&list));
        let fits = entries.len() as u64 * u64::from(chunk.page_size) == u64::from(chunk.bytes.len);
        if !fits
            || !(512..=65_536).contains(&chunk.page_size)
            || entries.iter().any(|&(number, _)| number == 0)
            || chunk.run_from.is_some_and(|first| PageChunk::run_in(&list) != Some(first))
        {
            let path = self.path().join(&segment.object.name);
            return Err(damaged(&path, "a list does not fit its pages"));
        }
        Ok(entries)
    }

    /// Each page is checked against its hash, unless that takes the key; a checksum covers them all.
    fn read_pages(
        &self,
        (segment, chunk): &In<PageChunk>,
        spare: Vec<u8>,
    ) -> Result<Pages, HistoryError> {
        let entries = self.entries(segment, chunk)?;
        let bytes = self.read_blob_reusing(segment, &chunk.bytes, spare)?;
        let page_size = chunk.page_size as usize;
        for (&(number, hash), page) in entries.iter().zip(bytes.chunks_exact(page_size)) {
            if !chunk.is_keyed && plain_hash(page) != hash {
                let path = self.path().join(&segment.object.name);
                return Err(damaged(&path, format!("page {number} does not have its hash")));
            }
        }
        Ok(Pages { page_size, entries, bytes })
    }

    /// Visits each chunk's pages, while another thread reads those of the next.
    fn for_each_chunk<'c>(
        &self,
        chunks: impl Iterator<Item = &'c In<PageChunk>> + Send,
        mut visit: impl FnMut(&Pages) -> Result<(), HistoryError>,
    ) -> Result<(), HistoryError> {
        let ((give, taken), (give_back, spares)) = (mpsc::sync_channel(1), mpsc::channel());
        std::thread::scope(|scope| {
            let read = move || {
                for chunk in chunks {
                    let pages = self.read_pages(chunk, spares.try_recv().unwrap_or_default());
                    let has_failed = pages.is_err();
                    if give.send(pages).is_err() || has_failed {
                        break;
                    }
                }
            };
            std::thread::Builder::new()
                .spawn_scoped(scope, read)
                .map_err(HistoryError::io(self.path()))?;
            taken.into_iter().try_for_each(|pages| {
                let pages = pages?;
                visit(&pages).map(|()| drop(give_back.send(pages.bytes)))
            })
        })
    }

    /// Writes the database file that a generation builds on into the empty file `out`, checking all that it reads.
    pub fn write_image(
        &self,
        sequence: u64,
        out: &dyn WriteAt,
        failed: &dyn Fn(io::Error) -> HistoryError,
    ) -> Result<(), HistoryError> {
        // Merging keeps page chunks as they are, so after an interruption those that are done can be skipped.
        let (mut done, mut written, mut done_from) = (0, PageNumbers::default(), None);
        self.with_generation(sequence, |index, generation| {
            if generation.recorded.is_none() {
                let ((_, base), mut piece) =
                    (self.open_format_1_base(generation)?, vec![0; WRITE_LEN]);
                for at in (0..base.size().map_err(failed)?).step_by(WRITE_LEN) {
                    let len = base.read_fully_at(&mut piece, at).map_err(failed)?;
                    out.write_at(&piece[..len], at).map_err(failed)?;
                }
                return Ok(());
            }
            let lacking = |part: &str| self.lacks_part(part, sequence);
            let (Image { page_size, page_count, base, .. }, chunks) =
                index.image_chunks(generation).ok_or_else(|| lacking("the pages"))?;
            if done_from.replace(base) != Some(base) {
                (done, written) = (0, PageNumbers::default());
            }

            let image_len = u64::from(page_count) * u64::from(page_size);
            if image_len > chunks.iter().map(|(_, chunk)| u64::from(chunk.bytes.len)).sum() {
                return Err(lacking("some pages"));
            }
            self.for_each_chunk(chunks.into_iter().skip(done), |pages| {
                for (first, run) in pages.runs() {
                    let offset = u64::from(first - 1) * u64::from(page_size);
                    let run =
                        &run[..image_len.saturating_sub(offset).min(run.len() as u64) as usize];
                    for index in 0..run.len() as u32 / page_size {
                        written.insert(first + index);
                    }
                    for (at, piece) in (offset..).step_by(WRITE_LEN).zip(run.chunks(WRITE_LEN)) {
                        out.write_at(piece, at).map_err(failed)?;
                    }
                }
                done += 1;
                Ok(())
            })?;
            (1..=page_count)
                .find(|&number| !written.contains(number))
                .map_or(Ok(()), |number| Err(lacking(&format!("page {number}"))))
        })
    }

    /// The database file that a generation builds on, checked, and a path for messages.
    pub(super) fn open_image(&self, sequence: u64) -> Result<Opened, HistoryError> {
        let stored = self.with_generation(sequence, |_, generation| {
            generation.recorded.is_none().then(|| self.open_format_1_base(generation)).transpose()
        })?;
        match stored {
            Some(stored) => Ok(stored),
            None => Ok((self.path_of(sequence), self.copy_image(sequence)?)),
        }
    }

    /// The database file that a generation builds on, checked, in a temporary file that has no name.
    pub fn copy_image(&self, sequence: u64) -> Result<Arc<dyn ReadAt>, HistoryError> {
        let copy = Temporary::new(self.store.is_sealed()).map_err(Spool::failed)?;
        self.write_image(sequence, &copy, &Spool::failed)?;
        Ok(Arc::new(copy))
    }

    /// The contents that a generation starts from, fetched and checked whole.
    pub fn snapshot(
        &self,
        sequence: u64,
        options: &HistoryOptions,
    ) -> Result<Snapshot, HistoryError> {
        self.snapshot_of(self.open_image(sequence)?, sequence, options)
    }

    pub(super) fn snapshot_of(
        &self,
        (path, file): Opened,
        sequence: u64,
        options: &HistoryOptions,
    ) -> Result<Snapshot, HistoryError> {
        let image = DatabaseImage::new(&path, file, None, options)?;
        let (mut base, index) = (image.base()?, self.index()?);
        let generation = index.get(sequence);
        base.boundary =
            generation.filter(|it| it.is_paged()).map_or(base.boundary, Archived::boundary);
        if generation.is_some_and(|generation| generation.boundary() != base.boundary) {
            return Err(damaged(&path, "its pages have another boundary than the generation"));
        }
        Ok(Snapshot { image, base, is_whole: true, late: None })
    }

    /// Checks a record's blobs against their checksums, which needs no key. Returns their stored length.
    pub fn check_record(&self, segment: &Segment, record: &Record) -> Result<u64, HistoryError> {
        let blobs = record.blobs(segment.contents.lists_at);
        blobs.map(|blob| Ok(self.read_stored(segment, &blob)?.len() as u64)).sum()
    }

    /// Checks the generations from `first` to `last` against their checksums, which needs no key. A log of format 1
    /// has none but those of its frames, which reading them checks.
    pub fn check_objects(&self, first: u64, last: u64) -> Result<(), HistoryError> {
        // What was read before may have been damaged since.
        self.rest();
        for sequence in self.index()?.between(first, last).iter().map(Archived::sequence) {
            self.schema_log(sequence)?;
            self.with_generation(sequence, |_, generation| {
                if generation.recorded.is_none() && generation.manifest.base_checksum.is_some() {
                    self.open_format_1_base(generation)?;
                }
                let mut spare = Vec::new();
                for chunk in generation.pages() {
                    spare = self.read_pages(chunk, spare)?.bytes;
                }
                for chunk in generation.frames() {
                    self.times(chunk)?;
                    self.read_stored(&chunk.0, &chunk.1.bytes)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
