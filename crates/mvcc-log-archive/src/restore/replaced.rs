//! Finds out whether a database that a restore replaces has anything which the archive lacks.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::{CommitTs, Position as LogPosition};
use mvcc_log_history::archive::{Archive, Archived};
use mvcc_log_history::wal_mode::{PageRun, is_in_wal_mode};
use mvcc_log_history::{HistoryError, HistoryOptions, Opening, Position};
use mvcc_log_reader::{Frames, Input, ReadAt};

use crate::recorder::pages_match;

/// Several generations can have one boundary. Each that is tried may cost a pass over the database.
const MAX_TRIED: usize = 4;

/// Commits in a database's log that its archive never got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unarchived {
    /// How many there are.
    pub count: u64,
    /// The lowest and the highest of their timestamps.
    pub commits: (CommitTs, CommitTs),
    /// The position before the first, unless that is the log's first.
    pub after: Option<Position>,
}

/// Whether the archive can restore the very state of the database at `path`. Whatever cannot be read is not that.
///
/// The pages of generation `read` have just been read whole, and are not checked again.
pub(super) fn is_archived(
    path: &Path,
    archive: &Archive,
    read: u64,
    options: &HistoryOptions,
) -> bool {
    let check = || {
        let found = match is_in_wal_mode(path) {
            true => super::wal_mode::generation_of(path, archive, options)?,
            false => generation_of(&mut Opening::take(path, options)?, archive, options)?,
        };
        found.map_or(Ok(false), |sequence| check_objects(archive, sequence, read))
    };
    check().unwrap_or(false)
}

/// Checks what it takes to restore a generation, but for what was read for the generation `read`.
fn check_objects(archive: &Archive, sequence: u64, read: u64) -> Result<bool, HistoryError> {
    let index = archive.index()?;
    // If the archive's objects are damaged, the database is the last copy of that state.
    let base_of = |sequence| Some(index.get(sequence)?.image()?.0.base);
    let base = base_of(sequence);
    let first = if base_of(read) == base { Some(read.min(sequence)) } else { base };
    archive.check_objects(first.unwrap_or(0), sequence).map(|()| true)
}

/// Visits the end and the timestamp of each frame that the engine would recover from a log.
fn for_each_frame(
    log: Arc<dyn ReadAt>,
    options: &HistoryOptions,
    mut visit: impl FnMut(LogPosition, CommitTs),
) {
    let mut frames = Frames::new(Input::file(log), options.reader.limits);
    while let Ok(Some(frame)) = frames.next_frame() {
        visit(frame.end, frame.header.commit_ts);
    }
}

/// The highest commit that a database has.
pub(super) fn highest_of(opening: &Opening, options: &HistoryOptions) -> CommitTs {
    let mut highest = opening.base().boundary;
    for_each_frame(opening.log(), options, |_, commit_ts| highest = highest.max(commit_ts));
    highest
}

/// The commits in a database's log that no generation has.
pub(super) fn unarchived(
    opening: &Opening,
    archive: &Archive,
    options: &HistoryOptions,
) -> Result<Option<Unarchived>, HistoryError> {
    let (index, salt, mut archived) =
        (archive.index()?, opening.log_start().map(|it| it.salt), HashSet::new());
    for generation in index.generations.iter().filter(|it| it.end.is_some() && it.salt == salt) {
        let (_, log) = archive.open_log(generation.sequence())?;
        for_each_frame(log, options, |end, _| _ = archived.insert((end.offset, end.checksum)));
    }
    let (boundary, mut after, mut found) = (opening.base().boundary, None, None::<Unarchived>);
    for_each_frame(opening.log(), options, |end, commit_ts| {
        if archived.contains(&(end.offset, end.checksum)) {
            after.get_or_insert(Position::at_base(boundary, None)).advance(end, commit_ts);
        } else if commit_ts > boundary {
            let commits = (commit_ts, commit_ts);
            let found = found.get_or_insert(Unarchived { count: 0, commits, after });
            found.count += 1;
            found.commits = (found.commits.0.min(commit_ts), found.commits.1.max(commit_ts));
        }
    });
    Ok(found)
}

/// The generation that has the database's pages, and all commits of its log.
pub(super) fn generation_of(
    opening: &mut Opening,
    archive: &Archive,
    options: &HistoryOptions,
) -> Result<Option<u64>, HistoryError> {
    let (end, None) = opening.sound_end()? else { return Ok(None) };
    let (index, boundary) = (archive.index()?, opening.base().boundary);
    let candidates: Vec<&Archived> = match end.filter(|_| highest_of(opening, options) > boundary) {
        Some(end) => {
            let mut position = Position::at_base(boundary, None);
            position.advance(end, boundary);
            let sequence = archive.find(&position, options)?;
            Vec::from_iter(sequence.and_then(|sequence| index.get(sequence)))
        }
        None => index.generations.iter().rev().filter(|it| it.boundary() == boundary).collect(),
    };
    let tried = candidates.into_iter().filter(|it| index.has_image(it)).take(MAX_TRIED);
    for generation in tried.filter(|it| it.image().is_some()) {
        let hashes = archive.image_hashes(generation.sequence(), &options.reader)?;
        let pages = |first| opening.read_pages(|image| PageRun::read(image, first));
        if pages_match(&hashes, pages)? == Some(true) {
            return Ok(Some(generation.sequence()));
        }
    }
    Ok(None)
}
