//! An archived generation's page image, of which only the parts that are read are fetched.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mvcc_log_reader::ReadAt;

use super::{Archive, Archived, Blob, Image, In, Index, Opened, PageChunk, damaged, segment};
use crate::spool::Spool;
use crate::temporary::{Temporary, WriteAt};
use crate::{HistoryError, HistoryOptions, Snapshot, lock};

/// The ordinal for a page that is in no chunk.
const NOWHERE: u32 = u32::MAX;
/// The most that one request fetches for a scan.
const MAX_RUN_LEN: u64 = 4 << 20;

struct LazyImage {
    archive: Archive,
    sequence: u64,
    image: Image,
    /// For each page, its chunk's ordinal since the base, and its place in that chunk. Merging changes neither.
    places: Vec<(u32, u32)>,
    /// By ordinal.
    chunks: Vec<ChunkId>,
    fetched: Mutex<Fetched>,
}

/// A chunk is fetched once, so scattered reads never cost more than the whole image.
struct Fetched {
    /// The chunks as the database stores their pages, so nothing decrypted.
    file: Temporary,
    /// Where each is in the file.
    offsets: Vec<Option<u64>>,
}

impl Archive {
    /// The contents that a generation starts from. Its pages are fetched and checked as they are read, which fails
    /// once the generation is pruned.
    pub(crate) fn lazy_snapshot(
        &self,
        sequence: u64,
        options: &HistoryOptions,
    ) -> Result<Snapshot, HistoryError> {
        self.snapshot_of(self.lazy_image(sequence)?, sequence, options)
    }

    pub(crate) fn lazy_image(&self, sequence: u64) -> Result<Opened, HistoryError> {
        match self.with_generation(sequence, |index, it| LazyImage::of(self, index, it))? {
            None => self.open_image(sequence),
            Some(image) => Ok((self.path_of(sequence), Arc::new(image))),
        }
    }
}

/// Finds a chunk again in a later index, in which merging may have moved it to another segment.
struct ChunkId {
    sequence: u64,
    /// Its place among that generation's chunks of pages.
    place: usize,
    checksum: u32,
}

impl ChunkId {
    fn all_of(generation: &Archived, page_size: u32) -> impl Iterator<Item = Self> {
        let (sequence, chunks) = (generation.sequence(), generation.pages().iter().enumerate());
        chunks.filter(move |(_, (_, chunk))| chunk.page_size == page_size).map(
            move |(place, (_, chunk))| Self { sequence, place, checksum: chunk.bytes.checksum },
        )
    }

    fn find<'i>(&self, index: &'i Index) -> Option<&'i In<PageChunk>> {
        let found = index.get(self.sequence)?.pages().get(self.place);
        found.filter(|(_, chunk)| chunk.bytes.checksum == self.checksum)
    }
}

impl LazyImage {
    /// `None` for an image that is not in chunks, or that lacks pages. Fetching it whole says which.
    fn of(
        archive: &Archive,
        index: &Index,
        generation: &Archived,
    ) -> Result<Option<Self>, HistoryError> {
        let Some((image, chunks)) = index.image_chunks(generation) else { return Ok(None) };
        let count_in = |chunk: &PageChunk| chunk.bytes.len / chunk.page_size;
        if !(512..=65_536).contains(&image.page_size)
            || u64::from(image.page_count)
                > chunks.iter().map(|it| u64::from(count_in(&it.1))).sum()
        {
            return Ok(None);
        }
        let mut places = Vec::new();
        places
            .try_reserve_exact(image.page_count as usize)
            .map_err(|cause| HistoryError::io(archive.path())(cause.into()))?;
        places.resize(image.page_count as usize, (NOWHERE, 0));
        for (ordinal, (segment, chunk)) in (0..).zip(&chunks) {
            let steps = segment.page_steps.get(&chunk.bytes.at);
            let add = |number: &mut u32, &step: &i64| {
                *number = number.wrapping_add(step as u32);
                Some(*number)
            };
            let numbers: Vec<u32> = match (chunk.run_from, steps) {
                (Some(first), _) => (first..first.saturating_add(count_in(chunk))).collect(),
                (_, Some(steps)) => {
                    steps.iter().scan(0, add).take(count_in(chunk) as usize).collect()
                }
                _ => archive.entries(segment, chunk)?.into_iter().map(|entry| entry.0).collect(),
            };
            for (slot, number) in (0..).zip(numbers) {
                if let Some(place) = places.get_mut((number as usize).wrapping_sub(1)) {
                    *place = (ordinal, slot);
                }
            }
        }
        if places.iter().any(|place| place.0 == NOWHERE) {
            return Ok(None);
        }
        let generations = index.between(image.base, generation.sequence()).iter();
        let ids = generations.flat_map(|it| ChunkId::all_of(it, image.page_size));
        let file = Temporary::new(archive.store.is_sealed()).map_err(Spool::failed)?;
        Ok(Some(Self {
            archive: archive.clone(),
            sequence: generation.sequence(),
            image,
            places,
            chunks: ids.take(chunks.len()).collect(),
            fetched: Mutex::new(Fetched { file, offsets: vec![None; chunks.len()] }),
        }))
    }

    /// The pages of the first of these chunks, and of those others that the same request can bring.
    fn fetch(&self, wanted: Range<usize>) -> Result<Vec<Vec<u8>>, HistoryError> {
        let Self { archive, sequence, .. } = self;
        archive.with_generation(*sequence, |index, generation| {
            let mut chunks = self.chunks[wanted.clone()].iter().map_while(|id| id.find(index));
            let Some((segment, first)) = chunks.next().filter(|_| index.has_image(generation))
            else {
                let cause = format!("the pages of generation {sequence} were pruned");
                return Err(archive.damage_or_gap(index, cause));
            };
            let (start, mut blobs) = (first.bytes.at, vec![first.bytes]);
            let end_of = |blob: &Blob| blob.at.saturating_add(blob.stored_len.into());
            let mut end = end_of(&first.bytes);
            for (other, chunk) in chunks {
                let is_next = Arc::ptr_eq(other, segment) && chunk.bytes.at == end;
                if !is_next || end_of(&chunk.bytes) - start > MAX_RUN_LEN {
                    break;
                }
                end = end_of(&chunk.bytes);
                blobs.push(chunk.bytes);
            }
            let read = || {
                let object = archive.open_object(&segment.object.name)?;
                let mut run = vec![0; (end - start).min(segment::MAX_BLOB_LEN as u64) as usize];
                object.read_only_at(&mut run, start)?;
                let cut = |stored: &mut [u8], at: u64| run.read_fully_at(stored, at - start);
                let unpack = |blob| {
                    segment::unpack(blob, segment::read_stored_by(&*object, blob, cut)?, Vec::new())
                };
                blobs.iter().map(unpack).collect::<Result<_, _>>()
            };
            read().map_err(|error| archive.unreadable(&segment.object.name, error))
        })
    }

    /// Fetches a chunk, and returns where it is in the file. A scan reads ahead by half of the run that it has behind it.
    fn store(&self, ordinal: usize, fetched: &mut Fetched) -> Result<u64, HistoryError> {
        let (before, from_it) = fetched.offsets.split_at(ordinal);
        let behind = before.iter().rev().take_while(|it| it.is_some()).count();
        let count = from_it.iter().take(1 + behind / 2).take_while(|it| it.is_none()).count();
        let start = fetched.file.size().map_err(Spool::failed)?;
        let mut at = start;
        for (pages, offset) in
            self.fetch(ordinal..ordinal + count)?.iter().zip(&mut fetched.offsets[ordinal..])
        {
            fetched.file.write_at(pages, at).map_err(Spool::failed)?;
            (*offset, at) = (Some(at), at + pages.len() as u64);
        }
        Ok(start)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<usize, HistoryError> {
        let page_size = u64::from(self.image.page_size);
        let Some(&(ordinal, slot)) = self.places.get((offset / page_size) as usize) else {
            return Ok(0);
        };
        let mut fetched = lock(&self.fetched);
        let chunk_at = match fetched.offsets[ordinal as usize] {
            Some(at) => at,
            None => self.store(ordinal as usize, &mut fetched)?,
        };
        let within = offset % page_size;
        let len = buffer.len().min((page_size - within) as usize);
        let at = chunk_at + u64::from(slot) * page_size + within;
        match fetched.file.read_fully_at(&mut buffer[..len], at).map_err(Spool::failed)? {
            read if read == len => Ok(len),
            _ => Err(damaged(self.archive.path(), "a chunk is shorter than its pages")),
        }
    }
}

impl ReadAt for LazyImage {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read(buffer, offset).map_err(io::Error::other)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.image.file_len())
    }
}
