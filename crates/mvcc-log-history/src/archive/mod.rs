//! The layout of an archive, which `mvcc-log-archive` writes and a [`Source`](crate::Source) reads.
//!
//! Format 1 has a few files for each generation, and a [`Manifest`] that says what they hold. Formats 2 and 3 are one
//! sequence of [`Record`]s in segments. An archive may begin in one format and go on in a later one; an [`Index`] shows
//! all as generations.

mod catalog;
mod delta;
mod format_1;
mod generation;
mod guard;
mod index;
mod lazy_image;
mod listing;
mod log;
mod manifest;
pub mod note;
mod pages;
mod points;
mod purpose;
mod record;
mod sealed;
mod segment;
mod stretches;
mod times;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use mvcc_log_crypto::Key;
use mvcc_log_format::checksum;
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Location, Store};

pub use self::catalog::Catalog;
pub use self::format_1::Part;
pub use self::generation::{Archived, Recorded};
pub use self::guard::{is_guard, place_guard};
use self::index::current_segments;
pub use self::index::{Damage, In, Index, Segment, start_in, start_name};
use self::listing::Listing;
pub use self::log::encode_time;
pub use self::manifest::{Manifest, Seal};
pub use self::pages::PageHashes;
pub use self::points::Point;
pub use self::purpose::Purpose;
pub use self::record::{
    Begin, Blob, Commits, Fork, FrameChunk, Head, Image, Lineage, LogStart, PageChunk, Record,
    Seen, Time,
};
use self::sealed::needs_key;
pub use self::sealed::{Sealed, is_keys};
use self::segment::Unreadable;
pub use self::segment::{
    CHUNK_LEN, Contents, FORMAT, Label, Numbers, PAGE_CHUNK_LEN, SegmentBuilder,
};
pub use self::stretches::{Stretch, Stretches};
pub use self::times::{CommitTime, CommitTimes};
use crate::{ErrorKind, HistoryError};

/// How often a read starts again because a writer merged away what it was about to read.
const ATTEMPTS: u32 = 8;

/// A file's path for messages, and its bytes.
type Opened = (PathBuf, Arc<dyn ReadAt>);

/// An archive, for reading. Clones share what has been read of it.
#[derive(Clone)]
pub struct Archive {
    store: Arc<dyn Store>,
    listing: Arc<Listing>,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    /// The segment that was read last. A remote one has read ahead.
    open: Option<(String, Arc<dyn ReadAt>)>,
    /// The lists of pages in the segment that was last asked for them.
    lists: Option<(String, Arc<Vec<u8>>)>,
    /// The schema that was read last, by its segment and its place there. Most generations have that of the one before.
    schema: Option<(String, u64, Arc<Vec<u8>>)>,
    /// The types of the generation that was last asked for them.
    types: Option<(u64, Arc<[String]>)>,
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.store.fmt(f)
    }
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
        let types = self.lazy_snapshot(sequence, options)?.base.types;
        self.cache().types = Some((sequence, types.clone()));
        Ok(types)
    }

    /// The archive in `store`, which need not hold anything yet.
    pub fn in_store(store: Arc<dyn Store>) -> Self {
        Self { store, listing: Arc::default(), cache: Arc::default() }
    }

    /// The archive at `location`, which need not hold anything yet. Nothing is read.
    pub fn at(location: &Location, key: Option<&Key>) -> Result<Self, HistoryError> {
        Ok(Self::in_store(Sealed::over(location.open(location.mode_of_segments())?, key)))
    }

    /// A handle for another reader or writer, who reaches the same objects through `store`. They share the index, and
    /// each has its own open object.
    pub fn through(&self, store: Arc<dyn Store>) -> Self {
        Self { store, listing: self.listing.clone(), cache: Arc::default() }
    }

    /// The archive in a folder or at a URL, with its key if it is sealed; an error if there is none.
    pub fn open(location: &Path, key: Option<&Key>) -> Result<Self, HistoryError> {
        Self::open_trusting(location, key, false)
    }

    /// With `trusts_catalog`, a remote archive's index is built from its catalog, which saves a request for each segment.
    pub(crate) fn open_trusting(
        location: &Path,
        key: Option<&Key>,
        trusts_catalog: bool,
    ) -> Result<Self, HistoryError> {
        if location.is_file() {
            let cause = "this is a file, and an archive is a folder";
            let remedy = "give the folder that it was backed up to";
            return Err(HistoryError::unsupported(location, cause, remedy));
        }
        let archive = Self::at(&Location::parse(location)?, key)?;
        archive.listing.trust_catalog(trusts_catalog && archive.is_remote());
        if archive.index()?.is_empty() {
            let cause = if archive.is_remote() {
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

    /// Whether it is reached over the network.
    pub fn is_remote(&self) -> bool {
        Location::is_url(self.path())
    }

    /// What holds its objects.
    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// Frees the open object, its lists of pages, and the schema.
    pub fn rest(&self) {
        let mut cache = self.cache();
        (cache.open, cache.lists, cache.schema) = (None, None, None);
    }

    /// Runs `read` on a generation, and again if objects were merged under it.
    pub(crate) fn with_generation<T>(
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
        Err(self.damage_or_gap(&index, format!("generation {sequence} was pruned")))
    }

    /// A whole segment, every part of which is checked.
    pub fn fetch_checked(&self, segment: &Segment) -> Result<Vec<u8>, HistoryError> {
        let name = &segment.object.name;
        let fetch = || {
            let mut bytes = Vec::new();
            mvcc_log_store::copy_all(&*self.store.open(name)?, &mut bytes)?;
            let Contents { label, lists_at, records, .. } =
                Contents::read(&bytes, bytes.len() as u64)?;
            if label != segment.contents.label {
                return Err(Unreadable::Damaged("it has changed since it was listed".into()));
            }
            let mut blobs = records.iter().flat_map(|record| record.blobs(lists_at));
            blobs.try_for_each(|blob| segment::read_stored(&bytes, &blob).map(drop))?;
            Ok(bytes)
        };
        fetch().map_err(|error| self.unreadable(name, error))
    }

    /// A blob as it is stored, checked.
    pub fn read_stored(&self, segment: &Segment, blob: &Blob) -> Result<Vec<u8>, HistoryError> {
        let name = &segment.object.name;
        let read = || segment::read_stored(&*self.open_object(name)?, blob);
        read().map_err(|error| self.unreadable(name, error))
    }

    /// A blob's bytes, checked.
    pub fn read_blob(&self, segment: &Segment, blob: &Blob) -> Result<Vec<u8>, HistoryError> {
        self.read_blob_reusing(segment, blob, Vec::new())
    }

    /// Decompresses into the room of `spare`.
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
                    let len = segment.object.len.saturating_sub(lists_at);
                    let mut lists = vec![0; len.min(segment::MAX_BLOB_LEN as u64) as usize];
                    self.open_object(name)?.read_fully_at(&mut lists, lists_at)?;
                    self.cache().lists.insert((name.clone(), Arc::new(lists))).1.clone()
                }
            };
            segment::read_stored(&*lists, &chunk.list)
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

    fn unreadable(&self, name: &str, error: Unreadable) -> HistoryError {
        let path = self.path().join(name);
        match error {
            Unreadable::Damaged(cause) => damaged(&path, cause),
            Unreadable::Newer(sealed::SEALED_FORMAT) if !self.store.is_sealed() => {
                needs_key(self.path())
            }
            Unreadable::Newer(format) => newer_format(&path, format),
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

    /// The error for something that `index` lacks. Damage, if there is any, is the likelier cause.
    fn damage_or_gap(&self, index: &Index, cause: String) -> HistoryError {
        index.damage().next().map_or_else(|| self.gap(cause), |damage| self.explain(damage))
    }

    pub(crate) fn gap(&self, cause: impl std::fmt::Display) -> HistoryError {
        HistoryError::gap(self.path(), cause)
    }

    fn lacks_part(&self, part: &str, sequence: u64) -> HistoryError {
        damaged(self.path(), format!("it lacks {part} of generation {sequence}"))
    }

    /// What messages call a generation's log or image, which is no single object.
    fn path_of(&self, sequence: u64) -> PathBuf {
        self.path().join(format!("generation {sequence}"))
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        crate::lock(&self.cache)
    }
}

impl Index {
    /// Whether it has nothing of an archive, sound or not.
    pub fn is_empty(&self) -> bool {
        self.generations.is_empty() && self.damage_at_end.is_none() && self.last_segment == 0
    }
}

/// The objects that hold history have a number as their name. The others are a writer's notes.
fn is_numbered(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_digit())
}

/// Whether an object was gone when it was to be read.
pub fn is_missing(error: &HistoryError) -> bool {
    let source =
        std::error::Error::source(error).and_then(|source| source.downcast_ref::<io::Error>());
    source.is_some_and(|source| source.kind() == io::ErrorKind::NotFound)
}

/// The error for an object that is not as it was stored.
pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> HistoryError {
    let cause = format!("damaged archive file: {cause}");
    HistoryError::new(ErrorKind::Corrupt, path, cause, "restore it from a copy of the archive")
}

/// The error for an object that a later release has written.
pub fn newer_format(path: &Path, format: u32) -> HistoryError {
    let cause = format!("it has format {format}, which needs a newer mvcc-log");
    HistoryError::unsupported(path, cause, "upgrade mvcc-log")
}

/// The error for an archive that has no complete page image yet.
pub(crate) fn lacks_pages(path: &Path) -> HistoryError {
    let cause = "its backup has not stored all pages yet";
    HistoryError::new(ErrorKind::Busy, path, cause, "let the backup run, and try again")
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
