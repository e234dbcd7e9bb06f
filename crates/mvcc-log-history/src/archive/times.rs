//! When an archive's commits were seen.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use mvcc_log_format::{Position as LogPosition, Salt};
use mvcc_log_reader::{Frames, Input, Limits};

use super::{Archive, FrameChunk, In, Index};
use crate::{ErrorKind, HistoryError, Position};

/// When a commit was made, as far as a backup can tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CommitTime {
    /// When it was seen, which is no earlier.
    pub seen_at: SystemTime,
    /// Set if no backup ran then: it was made between this time and `seen_at`. It is 1970 before an archive's first run.
    pub unwatched_since: Option<SystemTime>,
}

/// The end of some commits, and their time.
type Entry = (u64, CommitTime);

/// Looks up when commits were seen, which is quick for one after another.
pub struct CommitTimes {
    archive: Archive,
    /// The times that were read last, and the index that they were found by. With an `Arc` here, each new segment would
    /// copy the index.
    known: Option<(Weak<Index>, Known)>,
}

enum Known {
    /// The commits of one chunk, which come after this offset of their log.
    Chunk { salt: Salt, start: u64, times: Vec<Entry> },
    /// After a restore to an earlier commit, two logs begin alike and then part. So their commits go by end and checksum.
    Forked { salt: Salt, times: HashMap<(u64, u32), CommitTime> },
}

impl Known {
    fn of(&self, at: LogPosition) -> Option<CommitTime> {
        match self {
            Self::Chunk { salt, start, times } if *salt == at.salt && *start < at.offset => {
                time_in(times, at.offset)
            }
            Self::Forked { salt, times } if *salt == at.salt => {
                times.get(&(at.offset, at.checksum)).copied()
            }
            _ => None,
        }
    }
}

impl CommitTimes {
    /// The times in this archive.
    pub fn new(archive: Archive) -> Self {
        Self { archive, known: None }
    }

    /// When the commit that gave `position` was first seen, if the archive has it and says so.
    pub fn of(&mut self, position: &Position) -> Result<Option<CommitTime>, HistoryError> {
        let Some(at) = position.log else { return Ok(None) };
        let index = self.archive.index()?;
        let known = self.known.as_ref().filter(|(then, _)| then.as_ptr() == Arc::as_ptr(&index));
        if let Some(time) = known.and_then(|(_, known)| known.of(at)) {
            return Ok(Some(time));
        }
        let holders: Vec<_> =
            index.holders(position).filter(|holder| holder.end.is_some()).collect();
        if !holders.iter().any(|holder| holder.end.is_some_and(|end| end.offset >= at.offset)) {
            return Ok(None);
        }
        let known = match holders[..] {
            [only] => self.read_chunk(only.sequence(), at)?,
            _ => self.read_forks(holders.iter().map(|holder| holder.sequence()), at.salt)?,
        };
        let time = known.of(at);
        self.known = Some((Arc::downgrade(&index), known));
        Ok(time)
    }

    fn entries(&self, chunk: &In<FrameChunk>) -> Result<Vec<Entry>, HistoryError> {
        let unwatched_since = chunk.1.unwatched_since.map(SystemTime::from);
        let times = self.archive.times(chunk)?.into_iter();
        Ok(times
            .map(|(end, time)| (end, CommitTime { seen_at: time.into(), unwatched_since }))
            .collect())
    }

    fn read_chunk(&self, sequence: u64, at: LogPosition) -> Result<Known, HistoryError> {
        self.archive.with_generation(sequence, |index, generation| {
            let ends_later = |(_, chunk): &&In<FrameChunk>| {
                chunk.end().is_none_or(|end| end.offset >= at.offset)
            };
            let chunks = index.chunks_of(generation).take_while(ends_later);
            let chunk = chunks.filter(|(_, chunk)| chunk.commits.is_some()).last();
            Ok(Known::Chunk {
                salt: at.salt,
                start: chunk.map_or(0, |(_, chunk)| chunk.offset.min(at.offset.saturating_sub(1))),
                times: chunk.map(|chunk| self.entries(chunk)).transpose()?.unwrap_or_default(),
            })
        })
    }

    /// The generations come newest first, so a commit that several have ends up with its earliest time.
    fn read_forks(
        &self,
        sequences: impl Iterator<Item = u64>,
        salt: Salt,
    ) -> Result<Known, HistoryError> {
        let mut times = HashMap::new();
        let mut add = |sequence| {
            let mut seen = self.archive.with_generation(sequence, |index, generation| {
                let chunks = index.chunks_of(generation).map(|chunk| self.entries(chunk));
                Ok(chunks.collect::<Result<Vec<_>, _>>()?.concat())
            })?;
            seen.sort_unstable_by_key(|&(end, _)| end);
            let (path, log) = self.archive.open_log(sequence)?;
            let mut frames = Frames::new(Input::file(log), Limits::default());
            while let Some(frame) = frames.next_frame().map_err(HistoryError::reading(&path))? {
                if let Some(time) = time_in(&seen, frame.end.offset) {
                    times.insert((frame.end.offset, frame.end.checksum), time);
                }
            }
            Ok::<_, HistoryError>(())
        };
        for sequence in sequences {
            match add(sequence) {
                // A later generation may be there to stand in for a damaged one.
                Err(error) if error.kind() == ErrorKind::Corrupt => {}
                added => added?,
            }
        }
        Ok(Known::Forked { salt, times })
    }
}

/// `times` has ascending offsets, each with the time by which the frames up to there were seen.
fn time_in(times: &[Entry], end: u64) -> Option<CommitTime> {
    times.get(times.partition_point(|&(seen_to, _)| seen_to < end)).map(|&(_, time)| time)
}
