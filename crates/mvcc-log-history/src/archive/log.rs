//! An archived generation's schema, log and commit times.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use mvcc_log_format::{LogHeader, Salt};
use mvcc_log_reader::{Input, LogEnd, ReadAt, Reader, ReaderOptions};

use super::{Archive, Archived, FrameChunk, In, Index, Opened, Time, damaged};
use crate::schema::SchemaEdit;
use crate::{HistoryError, SchemaEntry, lock};

/// Enough for a reader and the thread that verifies ahead of it, each of which may straddle two chunks.
const KEPT_CHUNKS: usize = 4;

impl Archive {
    /// A generation's log, and a path for messages. That of the newest one grows with the index.
    pub fn open_log(&self, sequence: u64) -> Result<Opened, HistoryError> {
        self.with_generation(sequence, |_, generation| match &generation.recorded {
            None => self.open_format_1_log(generation),
            Some(_) => {
                let log = RecordedLog { archive: self.clone(), sequence, chunks: Mutex::default() };
                Ok((self.path_of(sequence), Arc::new(log) as _))
            }
        })
    }

    /// Each generation's log that has frames, in order.
    pub(crate) fn logs(
        &self,
    ) -> Result<impl Iterator<Item = Result<(PathBuf, Input<'static>), HistoryError>>, HistoryError>
    {
        let index = self.index()?;
        let sequences: Vec<_> = index
            .generations
            .iter()
            .filter(|generation| generation.end.is_some())
            .filter(|it| !index.get(it.sequence() + 1).is_some_and(Archived::is_repeat))
            .map(Archived::sequence)
            .collect();
        let logs = sequences
            .into_iter()
            .map(|sequence| self.open_log(sequence).map(|(path, log)| (path, Input::file(log))));
        Ok(logs.chain(index.damage().next().map(|damage| Err(self.explain(damage)))))
    }

    /// The schema that a generation starts from, as a log of one frame.
    pub(crate) fn schema_log(&self, sequence: u64) -> Result<Opened, HistoryError> {
        self.with_generation(sequence, |_, generation| {
            let Some(recorded) = &generation.recorded else {
                return self.open_format_1_schema(generation);
            };
            let (segment, blob) = &recorded.schema;
            let name = &segment.object.name;
            let known = self.cache().schema.clone();
            let bytes = match known.filter(|(of, at, _)| (of, *at) == (name, blob.at)) {
                Some((_, _, bytes)) => bytes,
                None => Arc::new(self.read_blob(segment, blob)?),
            };
            self.cache().schema = Some((name.clone(), blob.at, bytes.clone()));
            Ok((self.path().join(name), bytes))
        })
    }

    /// The schema that a generation starts from, and the options that opened it, with the cipher filled in.
    pub fn schema(
        &self,
        sequence: u64,
        options: &ReaderOptions,
    ) -> Result<(Arc<[SchemaEntry]>, ReaderOptions), HistoryError> {
        let (path, log) = self.schema_log(sequence)?;
        let failed = HistoryError::reading(&path);
        let mut reader = Reader::new(Input::file(log), options.clone());
        let frame = reader
            .next_transaction()
            .map_err(&failed)?
            .ok_or_else(|| damaged(&path, "it has no schema"))?;
        let edits = SchemaEdit::all_in(&frame).map_err(&failed)?.into_iter();
        let entries = edits
            .filter_map(|edit| if let SchemaEdit::Put(entry) = edit { Some(entry) } else { None })
            .collect();
        if reader.next_transaction().map_err(&failed)?.is_some()
            || reader.end() != Some(LogEnd::Clean)
        {
            return Err(damaged(&path, "it has more than the schema"));
        }
        let mut options = options.clone();
        options.cipher = reader.cipher();
        Ok((entries, options))
    }

    /// The ends of a chunk's commits with the times at which they were seen.
    pub(super) fn times(
        &self,
        (segment, chunk): &In<FrameChunk>,
    ) -> Result<Vec<(u64, Time)>, HistoryError> {
        let times =
            chunk.commits.map(|commits| self.read_blob(segment, &commits.times)).transpose()?;
        Ok(decode_times(&times.unwrap_or_default()).collect())
    }
}

/// Appends one entry of [`Commits::times`](super::Commits::times).
pub fn encode_time(end: u64, time: Time, out: &mut Vec<u8>) {
    out.extend_from_slice([end, time.0].map(u64::to_le_bytes).as_flattened());
}

/// Reads [`Commits::times`](super::Commits::times).
fn decode_times(bytes: &[u8]) -> impl Iterator<Item = (u64, Time)> {
    let pairs = bytes.as_chunks::<8>().0.as_chunks::<2>().0.iter();
    pairs.map(|&[end, time]| (u64::from_le_bytes(end), Time(u64::from_le_bytes(time))))
}

impl Index {
    /// The chunks of a generation's log, the latest first. Those of the generations before follow as far as it has
    /// their log.
    pub(super) fn chunks_of<'a>(
        &'a self,
        generation: &'a Archived,
    ) -> impl Iterator<Item = &'a In<FrameChunk>> {
        let (salt, mut is_complete) = (generation.salt, false);
        let generations = self.split_at(generation.sequence()).0.iter().chain([generation]).rev();
        let chunks = generations
            .map_while(|generation| generation.recorded.as_ref())
            .flat_map(|recorded| recorded.frames.iter().rev());
        chunks.take_while(move |(_, chunk)| {
            let was_complete =
                std::mem::replace(&mut is_complete, chunk.offset <= LogHeader::LEN as u64);
            !was_complete && Some(Salt(chunk.salt)) == salt
        })
    }
}

/// A log that is put together from chunks as it is read.
struct RecordedLog {
    archive: Archive,
    sequence: u64,
    /// The chunks that were read last, the latest first.
    chunks: Mutex<VecDeque<(ChunkId, Vec<u8>)>>,
}

/// A chunk's offset in its log, and its checksum.
type ChunkId = (u64, u32);

impl RecordedLog {
    fn read(
        &self,
        index: &Index,
        generation: &Archived,
        buffer: &mut [u8],
        offset: u64,
    ) -> Result<usize, HistoryError> {
        let Some(mut limit) = generation.end.map(|end| end.offset).filter(|&end| offset < end)
        else {
            return Ok(0);
        };
        let mut chunks = index.chunks_of(generation);
        let lacking = || self.archive.lacks_part("the start of the log", self.sequence);
        if offset < LogHeader::LEN as u64 {
            let header = chunks.next().ok_or_else(lacking)?.1.header().encode();
            return Ok((&header[offset as usize..]).read(buffer).unwrap_or(0));
        }
        let (segment, chunk) = chunks
            .find(|(_, chunk)| {
                limit = if chunk.offset > offset { limit.min(chunk.offset) } else { limit };
                chunk.offset <= offset
            })
            .ok_or_else(lacking)?;
        let mut kept = lock(&self.chunks);
        let id = (chunk.offset, chunk.bytes.checksum);
        let place = match kept.iter().position(|(known, _)| *known == id) {
            Some(place) => place,
            None => {
                kept.truncate(KEPT_CHUNKS - 1);
                kept.push_front((id, self.archive.read_blob(segment, &chunk.bytes)?));
                0
            }
        };
        let (_, bytes) = &kept[place];
        let bytes = bytes
            .get((offset - chunk.offset) as usize..)
            .filter(|bytes| !bytes.is_empty())
            .ok_or_else(lacking)?;
        Ok(bytes.take(limit - offset).read(buffer).unwrap_or(0))
    }
}

impl ReadAt for RecordedLog {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let read =
            |index: &Index, generation: &Archived| self.read(index, generation, buffer, offset);
        self.archive.with_generation(self.sequence, read).map_err(io::Error::other)
    }

    fn size(&self) -> io::Result<u64> {
        let len = |_: &Index, generation: &Archived| Ok(generation.end.map_or(0, |end| end.offset));
        self.archive.with_generation(self.sequence, len).map_err(io::Error::other)
    }
}
