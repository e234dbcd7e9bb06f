//! A segment: one object of formats 2 and 3. It has blobs, then the lists of its pages, then its contents, then a footer.

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::Arc;

use mvcc_log_format::checksum;
use mvcc_log_reader::ReadAt;
use serde::{Deserialize, Serialize};
use zstd::bulk::Compressor;

use super::guard::GUARD;
use super::record::{Blob, Head, Record};
use super::sealed::BrokenSeal;
use crate::spool::Spool;

/// The format that is written. Format 2 lacks some fields and records, and is read by the same code.
pub const FORMAT: u32 = 3;
/// Format 3 with page frames, which an earlier release would take for a log of rows.
const PAGED_FORMAT: u32 = 5;
/// Ends the footer, after the contents' stored length, length and CRC32C, each 32 bits and little-endian.
const MAGIC: [u8; 8] = *b"MVCCSEG\n";
const FOOTER_LEN: usize = 12 + MAGIC.len();
/// So much of a segment's end is read at first, which has the contents of most.
const END_LEN: u64 = 4 << 10;
/// What one blob may come to, and so the most that decompression allocates.
pub(super) const MAX_BLOB_LEN: usize = 64 << 20;
/// Frames are cut into blobs of about this length.
pub const CHUNK_LEN: usize = 1 << 20;
/// Blobs of pages are shorter, since a lookup fetches one for each level of a b-tree.
pub const PAGE_CHUNK_LEN: usize = 256 << 10;
/// A longer segment is built in a temporary file.
const MEMORY_LEN: usize = 8 << 20;
const COMPRESSION_LEVEL: i32 = 1;

/// The numbers of the segments that an object stands for. A writer stores one at a time, and merges them later.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Numbers {
    /// The number of the first segment, counted from 1.
    pub first: u64,
    /// The number of the last segment.
    pub last: u64,
}

impl Numbers {
    /// The numbers of an object that holds one segment.
    pub fn single(number: u64) -> Self {
        Self { first: number, last: number }
    }

    /// The object's name.
    pub fn name(self) -> String {
        format!("{:012}-{:012}.segment", self.first, self.last)
    }

    /// `None` for a name that is no segment's.
    pub fn parse(name: &str) -> Option<Self> {
        let (first, last) = name.strip_suffix(".segment")?.split_once('-')?;
        let numbers = Self { first: first.parse().ok()?, last: last.parse().ok()? };
        ((1..=numbers.last).contains(&numbers.first)
            && numbers.last < GUARD.first
            && numbers.name() == name)
            .then_some(numbers)
    }
}

/// What ties a segment to its archive and to the segment before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// A random number that all segments of one archive share.
    pub archive: u64,
    /// As in its name.
    pub numbers: Numbers,
    /// A random number that the segments of one run of a backup share. It is 0 in format 2.
    #[serde(default)]
    pub writer: u64,
    /// The writer of the segment before; 0 if that is not known.
    #[serde(default)]
    pub follows: u64,
    /// Where its writer stood, unless it was cut in the middle of a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head: Option<Head>,
}

impl Label {
    /// The label of a segment, unless that cannot be read.
    pub fn of(segment: &dyn ReadAt) -> Option<Self> {
        Some(Contents::read(segment, segment.size().ok()?).ok()?.label)
    }

    /// Whether it was written to come right after `earlier`. A number can be used twice if an object was lost.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.archive == earlier.archive
            && self.numbers.first == earlier.numbers.last + 1
            && (self.follows == 0 || self.follows == earlier.writer)
    }
}

/// What a segment holds. It is stored as compressed JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Contents {
    format: u32,
    /// Where it belongs.
    #[serde(flatten)]
    pub label: Label,
    /// Where the lists of pages start. They stand together, so that a writer can fetch them without the pages.
    pub(super) lists_at: u64,
    /// The records.
    pub records: Vec<Record>,
}

/// Why stored bytes cannot be had.
#[derive(Debug)]
pub(super) enum Unreadable {
    Io(io::Error),
    Damaged(String),
    /// It has this format, which is later than ours.
    Newer(u32),
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        match error.get_ref().filter(|cause| cause.is::<BrokenSeal>()) {
            Some(cause) => Self::Damaged(cause.to_string()),
            None => Self::Io(error),
        }
    }
}

fn damaged<T>(cause: impl Into<String>) -> Result<T, Unreadable> {
    Err(Unreadable::Damaged(cause.into()))
}

impl Contents {
    pub(super) fn read(object: &dyn ReadAt, len: u64) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Some(footer_at) = len.checked_sub(FOOTER_LEN as u64) else {
            return damaged("it is cut short");
        };
        let end_at = len.saturating_sub(END_LEN);
        let mut end = vec![0; (len - end_at) as usize];
        object.read_only_at(&mut end, end_at)?;
        let footer = &end[end.len() - FOOTER_LEN..];
        let [stored_len, raw_len, sum] =
            [0, 1, 2].map(|index| u32::from_le_bytes(footer.as_chunks().0[index]));
        let Some(at) =
            footer_at.checked_sub(stored_len.into()).filter(|_| footer.ends_with(&MAGIC))
        else {
            return damaged("it does not end as a segment does");
        };
        let blob = Blob { at, stored_len, len: raw_len, checksum: sum, is_compressed: true };
        let read = |stored: &mut [u8], at: u64| match at.checked_sub(end_at) {
            Some(within) => end.read_fully_at(stored, within),
            None => object.read_only_at(stored, at),
        };
        let json = unpack(&blob, read_stored_by(object, &blob, read)?, Vec::new())?;
        match (serde_json::from_slice::<Self>(&json), serde_json::from_slice(&json)) {
            (_, Ok(Versioned { format })) if format > FORMAT && format != PAGED_FORMAT => {
                Err(Unreadable::Newer(format))
            }
            (Ok(contents), _) => Ok(contents),
            (Err(error), _) => damaged(error.to_string()),
        }
    }
}

/// The end of a segment that tells nothing but its format. Its bytes never change, so its zstd frame is spelled out: one
/// block that is stored as it is.
pub(super) fn ending_of_format(format: u32) -> Vec<u8> {
    let json = format!(r#"{{"format":{format}}}"#);
    let len = json.len() as u8;
    let frame =
        [&[0x28, 0xb5, 0x2f, 0xfd, 0x20, len, len << 3 | 1, 0, 0][..], json.as_bytes()].concat();
    let footer = [frame.len() as u32, len.into(), checksum(0, &frame)].map(u32::to_le_bytes);
    [&frame[..], footer.as_flattened(), &MAGIC].concat()
}

/// A blob's stored bytes, checked.
pub(super) fn read_stored(object: &dyn ReadAt, blob: &Blob) -> Result<Vec<u8>, Unreadable> {
    read_stored_by(object, blob, |stored, at| object.read_fully_at(stored, at))
}

/// Like [`read_stored`], for a caller that has the bytes already or wants none read ahead. `read` fills a buffer from
/// an offset of the object.
pub(super) fn read_stored_by(
    object: &dyn ReadAt,
    blob: &Blob,
    read: impl FnOnce(&mut [u8], u64) -> io::Result<usize>,
) -> Result<Vec<u8>, Unreadable> {
    let at = blob.at;
    if blob.len.max(blob.stored_len) as usize > MAX_BLOB_LEN {
        return damaged(format!("a part at offset {at} is over the limit of {MAX_BLOB_LEN} bytes"));
    }
    if at.saturating_add(blob.stored_len.into()) > object.size()? {
        return damaged("it is cut short");
    }
    let mut stored = vec![0; blob.stored_len as usize];
    read(&mut stored, at)?;
    if checksum(0, &stored) != blob.checksum {
        return damaged(format!("the checksum of the part at offset {at} does not match"));
    }
    Ok(stored)
}

/// Decompresses into `spare`, so that a run of blobs does not allocate a megabyte for each.
pub(super) fn unpack(
    blob: &Blob,
    stored: Vec<u8>,
    mut spare: Vec<u8>,
) -> Result<Vec<u8>, Unreadable> {
    let bytes = if blob.is_compressed {
        spare.clear();
        spare.reserve(blob.len as usize);
        zstd::bulk::Decompressor::new()?.decompress_to_buffer(&stored, &mut spare).map(|_| spare)
    } else {
        Ok(stored)
    };
    match bytes {
        Ok(bytes) if bytes.len() == blob.len as usize => Ok(bytes),
        _ => damaged(format!("the part at offset {} does not come to its stated length", blob.at)),
    }
}

/// Each thread has one compressor, since its tables are too large for every open archive to keep its own.
fn compress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    thread_local!(static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default());
    COMPRESSOR.with_borrow_mut(|compressor| {
        compressor.set_compression_level(COMPRESSION_LEVEL)?;
        compressor.compress(bytes)
    })
}

/// Puts one segment together after another.
pub struct SegmentBuilder {
    blobs: Spool,
    lists: Vec<u8>,
    /// The records so far.
    pub records: Vec<Record>,
}

impl Default for SegmentBuilder {
    fn default() -> Self {
        Self { blobs: Spool::sealed(MEMORY_LEN), lists: Vec::new(), records: Vec::new() }
    }
}

impl SegmentBuilder {
    /// The bytes stored so far.
    pub fn stored_len(&self) -> u64 {
        self.blobs.len()
    }

    /// Adds a blob.
    pub fn add(&mut self, bytes: &[u8], is_compressed: bool) -> io::Result<Blob> {
        let compressed = is_compressed.then(|| compress(bytes)).transpose()?;
        let stored = compressed.as_deref().unwrap_or(bytes);
        if bytes.len().max(stored.len()) > MAX_BLOB_LEN {
            return Err(io::Error::other(format!(
                "a schema or a segment's contents is over the limit of {MAX_BLOB_LEN} bytes"
            )));
        }
        let (stored_len, len) = (stored.len() as u32, bytes.len() as u32);
        self.add_stored(
            &Blob { at: 0, stored_len, len, checksum: checksum(0, stored), is_compressed },
            stored,
        )
    }

    /// Adds a blob of another segment as it is stored there.
    pub fn add_stored(&mut self, blob: &Blob, stored: &[u8]) -> io::Result<Blob> {
        let at = self.blobs.len();
        self.blobs.write_all(stored).map(|()| Blob { at, ..*blob })
    }

    /// Adds the list of some pages.
    pub fn add_list(&mut self, list: &[u8]) -> Blob {
        let (at, len) = (self.lists.len() as u64, list.len() as u32);
        self.lists.extend_from_slice(list);
        Blob { at, stored_len: len, len, checksum: checksum(0, list), is_compressed: false }
    }

    /// Adds all that another one has, which has to be short enough to be in memory.
    pub fn append(&mut self, other: &Self) -> io::Result<()> {
        let (blobs_at, lists_at) = (self.blobs.len(), self.lists.len() as u64);
        self.blobs.write_all(other.blobs.in_memory().ok_or(io::ErrorKind::FileTooLarge)?)?;
        self.lists.extend_from_slice(&other.lists);
        for mut record in other.records.iter().cloned() {
            match &mut record {
                Record::Begin(begin) => {
                    begin.schema.iter_mut().for_each(|blob| blob.at += blobs_at)
                }
                Record::Frames(chunk) => {
                    chunk.bytes.at += blobs_at;
                    chunk.commits.iter_mut().for_each(|commits| commits.times.at += blobs_at);
                }
                Record::Pages(chunk) => {
                    chunk.bytes.at += blobs_at;
                    chunk.list.at += lists_at;
                }
                Record::Image(_) | Record::Seen(_) | Record::Watch(_) => {}
            }
            self.records.push(record);
        }
        Ok(())
    }

    /// Returns the object's bytes, and starts another segment.
    pub fn finish(&mut self, label: Label) -> io::Result<Arc<dyn ReadAt>> {
        let format = if self.records.iter().any(Record::is_paged) { PAGED_FORMAT } else { FORMAT };
        self.finish_as(format, label)
    }

    pub(super) fn finish_as(&mut self, format: u32, label: Label) -> io::Result<Arc<dyn ReadAt>> {
        let (lists_at, records) = (self.blobs.len(), std::mem::take(&mut self.records));
        self.blobs.write_all(&std::mem::take(&mut self.lists))?;
        let contents = Contents { format, label, lists_at, records };
        let blob = self.add(&serde_json::to_vec(&contents)?, true)?;
        let footer = [blob.stored_len, blob.len, blob.checksum].map(u32::to_le_bytes);
        self.blobs.write_all(footer.as_flattened())?;
        self.blobs.write_all(&MAGIC)?;
        std::mem::replace(&mut self.blobs, Spool::sealed(MEMORY_LEN)).finish()
    }
}
