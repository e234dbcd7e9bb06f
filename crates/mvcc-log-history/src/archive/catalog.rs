//! One object that repeats the contents of the segments, so that a reader opens a large archive in a few requests.
//!
//! It is only a copy. An entry counts while a segment has its name and length, and whoever checks or changes the archive
//! reads the segments themselves.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read, Write};
use std::sync::Arc;

use mvcc_log_store::{Listed, MAX_SHORT_LEN};
use serde::{Deserialize, Serialize};

use super::{Archive, Contents, Record, Segment};
use crate::HistoryError;

pub(super) const NAME: &str = "catalog";
/// Fewer segments than this are read one by one.
pub(super) const MIN_SEGMENTS: usize = 8;
/// An archive that is shorter gets no catalog.
const MIN_ARCHIVE_LEN: u64 = 8 << 20;
/// While a backup runs, the segments that the catalog lacks come to so many times its length before it is written anew.
const GROWTH: u64 = 16;
const MAX_JSON_LEN: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    len: u64,
    contents: Contents,
    /// See [`Segment::page_steps`].
    page_steps: BTreeMap<u64, Vec<i64>>,
}

/// What a writer knows of the stored catalog.
#[derive(Default)]
pub struct Catalog {
    /// The segments that it has, and its length.
    known: Option<(HashSet<Listed>, u64)>,
}

impl Catalog {
    /// Writes the catalog anew if it lacks enough segments. With `is_last`, at a backup's end, their length does not matter.
    pub fn renew(&mut self, archive: &Archive, is_last: bool) -> Result<(), HistoryError> {
        let index = archive.latest()?;
        let len_of = |objects: &[&Listed]| objects.iter().map(|object| object.len).sum::<u64>();
        let all = Vec::from_iter(index.segments.iter().map(|segment| &segment.object));
        if all.len() < MIN_SEGMENTS || len_of(&all) < MIN_ARCHIVE_LEN {
            return Ok(());
        }
        let is_due = |(has, len): &(HashSet<Listed>, u64)| {
            let lacking = Vec::from_iter(all.iter().copied().filter(|it| !has.contains(it)));
            lacking.len() >= MIN_SEGMENTS
                && (is_last || len_of(&lacking) >= MIN_ARCHIVE_LEN.max(GROWTH * len))
        };
        if !self.known.as_ref().is_none_or(is_due) {
            return Ok(());
        }
        let (stored, len) = archive.read_catalog();
        if !is_due(self.known.insert((stored.keys().cloned().collect(), len))) {
            return Ok(());
        }
        let first_needed = index.segments.len() - index.needed_segments().len();
        let mut entries = Vec::new();
        for (place, segment) in index.segments.iter().enumerate() {
            let earlier = stored
                .get(&segment.object)
                .filter(|it| it.contents.label == segment.contents.label);
            let page_steps = match earlier {
                _ if place < first_needed => BTreeMap::new(),
                Some(earlier) => earlier.page_steps.clone(),
                None => page_steps(archive, segment)?,
            };
            let (Listed { name, len }, contents) =
                (segment.object.clone(), segment.contents.clone());
            entries.push(Entry { name, len, contents, page_steps });
        }
        let store = || {
            let mut encoder = zstd::Encoder::new(Vec::new(), 0)?;
            encoder.include_checksum(true)?;
            encoder.write_all(&serde_json::to_vec(&entries)?)?;
            let bytes = encoder.finish()?;
            if bytes.len() as u64 <= MAX_SHORT_LEN {
                archive.store.replace(NAME, &bytes)?;
            }
            Ok::<_, io::Error>(bytes.len() as u64)
        };
        let len = store().map_err(HistoryError::io(archive.path()))?;
        self.known = Some((all.into_iter().cloned().collect(), len));
        Ok(())
    }
}

fn page_steps(
    archive: &Archive,
    segment: &Segment,
) -> Result<BTreeMap<u64, Vec<i64>>, HistoryError> {
    let mut steps = BTreeMap::new();
    for record in &segment.contents.records {
        if let Record::Pages(chunk) = record
            && chunk.run_from.is_none()
        {
            let mut before = 0;
            let numbers = archive.entries(segment, chunk)?.into_iter().map(|it| i64::from(it.0));
            let of_chunk = numbers.map(|number| number - std::mem::replace(&mut before, number));
            steps.insert(chunk.bytes.at, of_chunk.collect());
        }
    }
    Ok(steps)
}

impl Archive {
    /// The segments that the catalog has, and its length. One that cannot be read has none.
    pub(super) fn read_catalog(&self) -> (HashMap<Listed, Arc<Segment>>, u64) {
        let bytes =
            self.store.read_short(NAME).ok().flatten().map(|it| it.bytes).unwrap_or_default();
        let read = || {
            let mut json = Vec::new();
            zstd::Decoder::with_buffer(&bytes[..])?.take(MAX_JSON_LEN).read_to_end(&mut json)?;
            Ok::<Vec<Entry>, io::Error>(serde_json::from_slice(&json)?)
        };
        let segments = read().unwrap_or_default().into_iter().map(|entry| {
            let Entry { name, len, contents, page_steps } = entry;
            let object = Listed { name, len };
            (object.clone(), Arc::new(Segment { object, contents, page_steps }))
        });
        (segments.collect(), bytes.len() as u64)
    }
}
