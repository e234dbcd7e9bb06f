//! Finds out whether a database that a restore replaces has anything which the archive lacks.

use std::path::Path;

use mvcc_log_format::Position as LogPosition;
use mvcc_log_history::archive::{Archive, Archived};
use mvcc_log_history::{HistoryError, HistoryOptions, Opening, Position};

use crate::recorder::PageRun;

/// Several generations can have one boundary. Each that is tried may cost a pass over the database.
const MAX_TRIED: usize = 4;

/// Whether the archive can restore the very state of the database at `path`. Whatever cannot be read is not that.
///
/// The pages of generation `read` have just been read whole, and are not checked again.
pub(super) fn is_archived(
    path: &Path,
    archive: &Archive,
    read: u64,
    options: &HistoryOptions,
) -> bool {
    compare(path, archive, read, options).unwrap_or(false)
}

fn compare(
    path: &Path,
    archive: &Archive,
    read: u64,
    options: &HistoryOptions,
) -> Result<bool, HistoryError> {
    let (mut opening, index) = (Opening::take(path, options)?, archive.index()?);
    let (end, None) = opening.sound_end()? else { return Ok(false) };
    let boundary = opening.base().boundary;
    let candidates: Vec<&Archived> = match end.filter(|&end| end != LogPosition::start(end.salt)) {
        Some(end) => {
            let mut position = Position::at_base(boundary, None);
            position.advance(end, boundary);
            Vec::from_iter(
                archive.find(&position, options)?.and_then(|sequence| index.get(sequence)),
            )
        }
        None => index.generations.iter().rev().filter(|it| it.boundary() == boundary).collect(),
    };
    for generation in candidates.into_iter().filter(|it| index.has_image(it)).take(MAX_TRIED) {
        let Some((image, _)) = generation.recorded.as_ref().and_then(|it| it.image) else {
            continue;
        };
        let mut hashes = archive.page_hashes(image.base, generation.sequence())?;
        hashes.cut_to(image.page_count);
        hashes.set_encryption(&archive.schema(generation.sequence(), &options.reader)?.1);
        let pages = |first| opening.read_pages(|image| PageRun::read(image, first));
        if PageRun::all_have(&hashes, pages)? == Some(true) {
            // It is the last copy if the archive's own is damaged.
            let base_of_read =
                index.get(read).and_then(|it| it.recorded.as_ref()?.image).map(|(it, _)| it.base);
            let first = if base_of_read == Some(image.base) {
                read.min(generation.sequence())
            } else {
                image.base
            };
            return archive.check_objects(first, generation.sequence()).map(|()| true);
        }
    }
    Ok(false)
}
