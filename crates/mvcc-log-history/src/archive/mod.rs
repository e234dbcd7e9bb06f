//! The layout of an archive, which `mvcc-log-archive` writes and a [`Source`](crate::Source) reads.
//!
//! Format 1 has a few files for each generation, and a [`Manifest`] that says what they hold. Format 2 is one
//! sequence of [`Record`]s in segments. An archive may begin in the first and go on in the second; an [`Index`] shows
//! both as generations.

mod index;
mod log;
mod manifest;
mod pages;
mod points;
mod record;
mod segment;
mod times;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mvcc_log_format::checksum;
use mvcc_log_reader::ReadAt;

pub use self::index::{
    Archived, Damage, In, Index, Recorded, Segment, current_segments, start_in, start_name,
};
pub use self::log::{decode_times, encode_time};
pub use self::manifest::{Manifest, Part, Seal};
pub use self::pages::PageHashes;
pub use self::points::Point;
pub use self::record::{
    Begin, Blob, Commits, FrameChunk, Image, LogStart, PageChunk, Record, Seen, Time,
};
use self::segment::Unreadable;
pub use self::segment::{CHUNK_LEN, Contents, Numbers, SegmentBuilder};
pub use self::times::CommitTimes;
use crate::store::{self, Listed, Store};
use crate::{ErrorKind, HistoryError};

const MAX_MANIFEST_LEN: usize = 64 * 1024;
/// How often a read starts again because a writer merged away what it was about to read.
const ATTEMPTS: u32 = 8;

/// An archive, for reading. Clones share what has been read of it.
#[derive(Debug, Clone)]
pub struct Archive {
    store: Arc<dyn Store>,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    index: Option<Arc<Index>>,
    /// An object never changes, except for a manifest when it is sealed, which changes its length.
    parsed: HashMap<(String, u64), Parsed>,
    /// The segment that was read last. A remote one has read ahead.
    open: Option<(String, Arc<dyn ReadAt>)>,
    /// The lists of pages in the segment that was last asked for them.
    lists: Option<(String, Arc<Vec<u8>>)>,
    /// The types of the generation that was last asked for them, which took all its pages.
    types: Option<(u64, Arc<[String]>)>,
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Cache")
    }
}

#[derive(Clone)]
enum Parsed {
    Manifest(Manifest),
    Segment(Arc<Segment>),
}

impl Archive {
    /// The statements that define the types which a generation starts with.
    pub(crate) fn types(
        &self,
        sequence: u64,
        options: &crate::HistoryOptions,
    ) -> Result<Arc<[String]>, HistoryError> {
        if let Some((_, types)) = self.cache().types.clone().filter(|&(of, _)| of == sequence) {
            return Ok(types);
        }
        let types = self.snapshot(sequence, options)?.base.types;
        self.cache().types = Some((sequence, types.clone()));
        Ok(types)
    }

    /// The archive in `store`, which need not hold anything yet.
    pub fn in_store(store: Arc<dyn Store>) -> Self {
        Self { store, cache: Arc::default() }
    }

    /// The archive in a folder or at an `s3://` address; an error if that holds none.
    pub fn open(location: &Path) -> Result<Self, HistoryError> {
        if location.is_file() {
            let cause = "this is a file, and an archive is a folder";
            return Err(HistoryError::unsupported(
                location,
                cause,
                "give the folder that it was backed up to",
            ));
        }
        let archive = Self::in_store(store::open(location, store::mode_within(location))?);
        if archive.index()?.is_empty() {
            let cause = if store::is_remote(location) {
                "there is no archive here"
            } else {
                "this folder is not an archive"
            };
            let remedy = "give a database file, its log, or the place of an archive";
            return Err(HistoryError::unsupported(archive.path(), cause, remedy));
        }
        Ok(archive)
    }

    /// Where it is, for messages.
    pub fn path(&self) -> &Path {
        self.store.location()
    }

    /// What holds its objects.
    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// Frees the open object and its lists of pages.
    pub fn rest(&self) {
        let mut cache = self.cache();
        (cache.open, cache.lists) = (None, None);
    }

    /// What it held when it was last looked at.
    pub fn index(&self) -> Result<Arc<Index>, HistoryError> {
        let known = self.cache().index.clone();
        known.map_or_else(|| self.refresh(), Ok)
    }

    /// What it holds now. That is the same `Arc` as before if nothing has changed.
    pub fn refresh(&self) -> Result<Arc<Index>, HistoryError> {
        let (mut suspect, mut attempts) = (None, 1..);
        loop {
            let objects = self.store.list().map_err(HistoryError::io(self.path()))?;
            if let Some(known) = self.cache().index.clone().filter(|known| known.objects == objects)
            {
                return Ok(known);
            }
            // A listing beside a merge or a prune can miss an object, so damage counts only when it repeats.
            let is_final = attempts.next() >= Some(ATTEMPTS) || suspect.as_ref() == Some(&objects);
            let index = self.read_index(&objects)?;
            if is_final || index.damage().next().is_none() {
                return Ok(self.cache().index.insert(Arc::new(index)).clone());
            }
            suspect = Some(objects);
        }
    }

    fn read_index(&self, objects: &[Listed]) -> Result<Index, HistoryError> {
        let (mut index, mut parsed) = (Index::of(objects), HashMap::new());
        let mut parse =
            |object: &Listed, read: &dyn Fn(&dyn ReadAt) -> Result<Parsed, Unreadable>| {
                let key = (object.name.clone(), object.len);
                let known = self.cache().parsed.get(&key).cloned();
                let damage = |cause| Ok(Err(Damage { name: object.name.clone(), cause }));
                match known.map_or_else(|| read(&*self.open_object(&object.name)?), Ok) {
                    Ok(read) => Ok(Ok(parsed.entry(key).or_insert(read).clone())),
                    Err(Unreadable::Damaged(cause)) => damage(cause),
                    Err(Unreadable::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                        damage("it is missing".into())
                    }
                    Err(Unreadable::Io(error)) => {
                        Err(HistoryError::io(&self.path().join(&object.name))(error))
                    }
                }
            };
        let unpruned = if index.pruned_to.is_none() { objects } else { &[] };
        for (sequence, object) in unpruned
            .iter()
            .filter_map(|object| Some((Part::Manifest.sequence_in(&object.name)?, object)))
        {
            match parse(object, &|bytes| read_manifest(bytes, sequence).map(Parsed::Manifest))? {
                Ok(Parsed::Manifest(manifest)) => index.add_manifest(Ok(manifest)),
                Ok(Parsed::Segment(_)) => {}
                Err(damage) => index.add_manifest(Err(damage)),
            }
        }
        for (numbers, object) in current_segments(objects) {
            let read = |bytes: &dyn ReadAt| {
                let contents = Contents::read(bytes, object.len, numbers)?;
                Ok(Parsed::Segment(Arc::new(Segment { object: object.clone(), contents })))
            };
            match parse(object, &read)? {
                Ok(Parsed::Segment(segment)) => index.add_segment(numbers, Ok(segment)),
                Ok(Parsed::Manifest(_)) => {}
                Err(damage) => index.add_segment(numbers, Err(damage)),
            }
        }
        index.finish();
        self.cache().parsed = parsed;
        Ok(index)
    }

    /// Runs `read` on a generation, and again if objects were merged under it.
    fn with_generation<T>(
        &self,
        sequence: u64,
        mut read: impl FnMut(&Index, &Archived) -> Result<T, HistoryError>,
    ) -> Result<T, HistoryError> {
        let mut index = self.index()?;
        for attempt in 1.. {
            let Some(generation) = index.get(sequence) else { break };
            match read(&index, generation) {
                Err(error) if is_missing(&error) && attempt < ATTEMPTS => {
                    let earlier = std::mem::replace(&mut index, self.refresh()?);
                    if Arc::ptr_eq(&earlier, &index) {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
        let damage = index.damage().next().map(|damage| self.explain(damage));
        Err(damage.unwrap_or_else(|| {
            HistoryError::gap(self.path(), format!("generation {sequence} was pruned"))
        }))
    }

    /// A blob as it is stored, checked.
    pub fn read_stored(&self, segment: &Segment, blob: &Blob) -> Result<Vec<u8>, HistoryError> {
        let name = &segment.object.name;
        let read = || segment::read_stored(&*self.open_object(name)?, blob, 0);
        read().map_err(|error| self.unreadable(name, error))
    }

    /// A blob's bytes, checked.
    pub fn read_blob(&self, segment: &Segment, blob: &Blob) -> Result<Vec<u8>, HistoryError> {
        self.read_blob_reusing(segment, blob, Vec::new())
    }

    fn read_blob_reusing(
        &self,
        segment: &Segment,
        blob: &Blob,
        spare: Vec<u8>,
    ) -> Result<Vec<u8>, HistoryError> {
        segment::unpack(blob, self.read_stored(segment, blob)?, spare)
            .map_err(|error| self.unreadable(&segment.object.name, error))
    }

    /// The list of a chunk's pages, checked.
    pub fn read_list(&self, segment: &Segment, chunk: &PageChunk) -> Result<Vec<u8>, HistoryError> {
        let (name, lists_at) = (&segment.object.name, segment.contents.lists_at);
        let read = || {
            let known = self.cache().lists.clone().filter(|(known, _)| known == name);
            let lists = match known {
                Some((_, lists)) => lists,
                None => {
                    let mut lists = vec![
                        0;
                        segment
                            .object
                            .len
                            .saturating_sub(lists_at)
                            .min(segment::MAX_BLOB_LEN as u64)
                            as usize
                    ];
                    self.open_object(name)?.read_fully_at(&mut lists, lists_at)?;
                    self.cache().lists.insert((name.clone(), Arc::new(lists))).1.clone()
                }
            };
            segment::read_stored(&*lists, &chunk.list, 0)
        };
        read().map_err(|error| self.unreadable(name, error))
    }

    fn open_object(&self, name: &str) -> io::Result<Arc<dyn ReadAt>> {
        if let Some((_, object)) = self.cache().open.as_ref().filter(|(open, _)| open == name) {
            return Ok(object.clone());
        }
        let object = self.store.open(name)?;
        // A manifest is replaced under its name.
        self.cache().open = Numbers::parse(name).map(|_| (name.to_owned(), object.clone()));
        Ok(object)
    }

    /// Opens a file of format 1 that the manifest promises.
    fn open_part(
        &self,
        sequence: u64,
        part: Part,
    ) -> Result<(PathBuf, Arc<dyn ReadAt>), HistoryError> {
        let name = part.name(sequence);
        let object =
            self.store.open(&name).map_err(|error| self.unreadable(&name, error.into()))?;
        Ok((self.path().join(name), object))
    }

    fn unreadable(&self, name: &str, error: Unreadable) -> HistoryError {
        let path = self.path().join(name);
        match error {
            Unreadable::Damaged(cause) => damaged(&path, cause),
            Unreadable::Io(error) if error.kind() == io::ErrorKind::NotFound => {
                damaged(&path, "it is missing").caused_by(error)
            }
            Unreadable::Io(error) => HistoryError::io(&path)(error),
        }
    }

    /// Damage as an error.
    pub fn explain(&self, damage: &Damage) -> HistoryError {
        damaged(&self.path().join(&damage.name), &damage.cause)
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Index {
    /// Whether it has nothing of an archive, sound or not.
    pub fn is_empty(&self) -> bool {
        self.generations.is_empty() && self.damage_at_end.is_none() && self.last_segment == 0
    }
}

fn read_manifest(object: &dyn ReadAt, sequence: u64) -> Result<Manifest, Unreadable> {
    let mut bytes = vec![0; MAX_MANIFEST_LEN];
    let length = object.read_fully_at(&mut bytes, 0)?;
    match Manifest::parse(&bytes[..length]).map_err(Unreadable::Damaged)? {
        manifest if manifest.sequence == sequence => Ok(manifest),
        other => Err(Unreadable::Damaged(format!("it is that of generation {}", other.sequence))),
    }
}

/// Whether an object was gone when it was to be read.
pub fn is_missing(error: &HistoryError) -> bool {
    let source =
        std::error::Error::source(error).and_then(|source| source.downcast_ref::<io::Error>());
    source.is_some_and(|source| source.kind() == io::ErrorKind::NotFound)
}

pub(crate) fn damaged(path: &Path, cause: impl std::fmt::Display) -> HistoryError {
    let cause = format!("damaged archive file: {cause}");
    HistoryError::new(ErrorKind::Corrupt, path, cause, "restore it from a copy of the archive")
}

/// The CRC32C of a whole file. Database pages have no checksums of their own.
pub fn file_checksum(file: &dyn ReadAt) -> io::Result<u32> {
    let (mut sum, mut offset, mut buffer) = (0, 0, vec![0; 256 * 1024]);
    while let length @ 1.. = file.read_fully_at(&mut buffer, offset)? {
        sum = checksum(sum, &buffer[..length]);
        offset += length as u64;
    }
    Ok(sum)
}
