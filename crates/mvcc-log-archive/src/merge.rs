//! Merges small segments into large ones, so that a long history takes few requests to read.

use std::sync::Arc;

use mvcc_log_history::archive::{
    Archive, Blob, CHUNK_LEN, Commits, FrameChunk, Index, Label, Numbers, PageChunk, Record,
    Segment, SegmentBuilder,
};

use mvcc_log_history::{ErrorKind, HistoryError};

use crate::ArchiveError;

/// Segments are merged in aligned blocks of this many.
const FIRST_BLOCK: u64 = 32;
/// So many blocks make a larger one, and so on.
const FAN_IN: u64 = 8;
/// A longer first block waits for the next size. Merging it would store all again to spare few requests for each byte.
const MAX_FIRST_BLOCK_LEN: u64 = 1 << 20;
/// A segment of this length is left as it is.
const FINAL_LEN: u64 = 16 << 20;
/// A merged one is cut soon after reaching this.
const MAX_MERGED_LEN: u64 = 64 << 20;

/// A merge is due when the last segment is in a later block than before.
pub(crate) fn block_of(segment: u64) -> u64 {
    segment.saturating_sub(1) / FIRST_BLOCK
}

/// Merges all that is due. The newest segment never is: its name keeps a rival writer from going on.
///
/// A segment that turns out to be damaged is added to `damage`, and those around it are merged without it.
pub(crate) fn merge_due(
    archive: &Archive,
    damage: &mut Vec<HistoryError>,
    go_on: impl Fn() -> bool,
) -> Result<(), ArchiveError> {
    let index = archive.refresh()?;
    damage.retain(|error| index.segments.iter().any(|segment| is_about(error, segment)));
    let due = groups(&index);
    let mut waiting: Vec<_> = due.iter().rev().copied().collect();
    while let Some(group) = waiting.pop().filter(|_| go_on()) {
        let bad =
            group.iter().position(|segment| damage.iter().any(|error| is_about(error, segment)));
        if let Some(bad) = bad {
            let around = [&group[bad + 1..], &group[..bad]];
            waiting.extend(around.into_iter().filter(|part| part.len() > 1));
            continue;
        }
        match replace(archive, &index, group) {
            Err(ArchiveError::Source(error))
                if error.kind() == ErrorKind::Corrupt
                    && group.iter().any(|it| is_about(&error, it)) =>
            {
                damage.push(error);
                waiting.push(group);
            }
            outcome => outcome?,
        }
    }
    // A kill between storing a merged segment and removing its inputs leaves those behind. An object that ends where the
    // merged one does is kept, since it may be a pruned form of that.
    let index = if due.is_empty() { index.clone() } else { archive.refresh()? };
    let merged = || index.segments.iter().map(|segment| segment.numbers());
    let is_replaced =
        |old: Numbers| merged().any(|new| new.first <= old.first && old.last < new.last);
    let names = index.objects.iter().map(|object| &object.name);
    let replaced: Vec<_> =
        names.filter(|name| Numbers::parse(name).is_some_and(is_replaced)).cloned().collect();
    if replaced.is_empty() {
        return Ok(());
    }
    archive.store().delete(&replaced).map_err(ArchiveError::io(archive.path()))
}

pub(crate) fn is_about(error: &HistoryError, segment: &Segment) -> bool {
    error.path().ends_with(&segment.object.name)
}

/// Puts one object in the place of consecutive segments.
fn replace(archive: &Archive, index: &Index, group: &[Arc<Segment>]) -> Result<(), ArchiveError> {
    let mut inputs: Vec<_> = group.iter().map(|segment| segment.object.name.clone()).collect();
    // If the last input opens a base, it stays: a prune to that base would keep it, and remove the merged segment.
    let opening = group[group.len() - 1].contents.records.first();
    if matches!(opening, Some(Record::Begin(begin)) if begin.opens_base.is_some()) {
        inputs.pop();
    }
    // If another process has stored the merged segment, that one removes the inputs.
    if merge(archive, index, group)? {
        archive.store().delete(&inputs).map_err(ArchiveError::io(archive.path()))?;
        tracing::debug!(segments = inputs.len(), "merged");
    }
    Ok(())
}

fn groups(index: &Index) -> Vec<&[Arc<Segment>]> {
    // The largest block around a segment that is complete, as its size and its place.
    let block = |segment: &Segment| {
        let sizes = std::iter::successors(Some(FIRST_BLOCK), |size| size.checked_mul(FAN_IN));
        let blocks = sizes.map(|size| (size, (segment.numbers().last - 1) / size));
        blocks
            .take_while(|&(size, place)| (place + 1).saturating_mul(size) < index.last_segment)
            .last()
    };
    let mut filled = 0;
    let belong_together = |earlier: &Arc<Segment>, later: &Arc<Segment>| {
        filled += earlier.object.len;
        let joins = block(earlier).is_some()
            && block(earlier) == block(later)
            && later.contents.label.continues(&earlier.contents.label)
            && earlier.object.len.max(later.object.len) < FINAL_LEN
            && filled < MAX_MERGED_LEN;
        filled = if joins { filled } else { 0 };
        joins
    };
    let is_worth_it = |group: &&[Arc<Segment>]| {
        let is_short =
            || group.iter().map(|segment| segment.object.len).sum::<u64>() <= MAX_FIRST_BLOCK_LEN;
        group.len() > 1
            && block(&group[0]).is_some_and(|(size, _)| size > FIRST_BLOCK || is_short())
    };
    index.segments.chunk_by(belong_together).filter(is_worth_it).collect()
}

/// Stores consecutive segments as one, without any pruned records. `false` if that exists already.
pub(crate) fn merge(
    archive: &Archive,
    index: &Index,
    inputs: &[Arc<Segment>],
) -> Result<bool, ArchiveError> {
    let (Some(first), Some(last)) = (inputs.first(), inputs.last()) else { return Ok(false) };
    let numbers = Numbers {
        first: first.numbers().first.max(index.pruned_to.unwrap_or(1)),
        last: last.numbers().last,
    };
    let failed = ArchiveError::io(archive.path());
    let mut merger = Merger { archive, builder: SegmentBuilder::default(), frames: None };
    for segment in inputs {
        index.kept_records(segment).try_for_each(|record| merger.add(segment, record))?;
    }
    merger.close_frames()?;
    let label = Label { numbers, follows: first.contents.label.follows, ..last.contents.label };
    let bytes = merger.builder.finish(label).map_err(&failed)?;
    archive.store().create_if_free(&numbers.name(), &bytes).map_err(failed)
}

struct Merger<'a> {
    archive: &'a Archive,
    builder: SegmentBuilder,
    /// Short chunks of frames that become one, which compresses better: its record, its bytes and its times.
    frames: Option<(FrameChunk, Vec<u8>, Vec<u8>)>,
}

impl Merger<'_> {
    fn add(&mut self, segment: &Segment, record: &Record) -> Result<(), ArchiveError> {
        let record = match record.clone() {
            Record::Frames(chunk)
                if (chunk.bytes.len as usize) < CHUNK_LEN / 2 && chunk.commits.is_some() =>
            {
                return self.join_frames(segment, chunk);
            }
            Record::Frames(chunk) => {
                let bytes = self.copy(segment, &chunk.bytes)?;
                let commits = chunk.commits.map(|commits| {
                    self.copy(segment, &commits.times).map(|times| Commits { times, ..commits })
                });
                Record::Frames(FrameChunk { bytes, commits: commits.transpose()?, ..chunk })
            }
            Record::Pages(chunk) => {
                let list = self.builder.add_list(&self.archive.read_list(segment, &chunk)?);
                Record::Pages(PageChunk { bytes: self.copy(segment, &chunk.bytes)?, list, ..chunk })
            }
            Record::Begin(mut begin) => {
                begin.schema =
                    begin.schema.map(|schema| self.copy(segment, &schema)).transpose()?;
                Record::Begin(begin)
            }
            other @ (Record::Image(_) | Record::Seen(_) | Record::Watch(_)) => other,
        };
        self.close_frames()?;
        self.builder.records.push(record);
        Ok(())
    }

    fn copy(&mut self, segment: &Segment, blob: &Blob) -> Result<Blob, ArchiveError> {
        let stored = self.archive.read_stored(segment, blob)?;
        self.builder.add_stored(blob, &stored).map_err(ArchiveError::io(self.archive.path()))
    }

    fn join_frames(&mut self, segment: &Segment, chunk: FrameChunk) -> Result<(), ArchiveError> {
        let follows = |(joined, bytes, _): &(FrameChunk, Vec<u8>, _)| {
            joined.salt == chunk.salt
                && joined.unwatched_since == chunk.unwatched_since
                && joined.offset + bytes.len() as u64 == chunk.offset
                && bytes.len() < CHUNK_LEN
        };
        if !self.frames.as_ref().is_some_and(follows) {
            self.close_frames()?;
        }
        let (joined, bytes, times) =
            self.frames.get_or_insert_with(|| (chunk.clone(), Vec::new(), Vec::new()));
        bytes.extend(self.archive.read_blob(segment, &chunk.bytes)?);
        if let Some((earlier, later)) = joined.commits.zip(chunk.commits) {
            times.extend(self.archive.read_blob(segment, &later.times)?);
            joined.wal = chunk.wal;
            joined.commits = Some(Commits { highest: earlier.highest.max(later.highest), ..later });
        }
        joined.is_portable = chunk.is_portable;
        Ok(())
    }

    fn close_frames(&mut self) -> Result<(), ArchiveError> {
        let Some((mut chunk, bytes, times)) = self.frames.take() else { return Ok(()) };
        let failed = ArchiveError::io(self.archive.path());
        chunk.bytes = self.builder.add(&bytes, chunk.bytes.is_compressed).map_err(&failed)?;
        if let Some(commits) = &mut chunk.commits {
            commits.times = self.builder.add(&times, true).map_err(&failed)?;
        }
        self.builder.records.push(Record::Frames(chunk));
        Ok(())
    }
}
