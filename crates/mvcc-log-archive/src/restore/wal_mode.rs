//! Restores and follows a database in WAL mode, which is one file with no log.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use mvcc_log_history::archive::{Archive, Archived, PageHashes, Point};
use mvcc_log_history::wal_mode::{Replay, WalDatabase};
use mvcc_log_history::{DatabaseImage, ErrorKind, HistoryError, HistoryOptions, WriteAt};
use mvcc_log_reader::ReaderOptions;

pub(super) fn is_paged(archive: &Archive, point: Point) -> Result<bool, HistoryError> {
    Ok(archive.index()?.get(point.sequence).is_some_and(Archived::is_paged))
}

/// Brings `out`, which has the image of the point's generation, to that point.
pub(super) fn write_commits(
    archive: &Archive,
    point: Point,
    out: &File,
    failed: &dyn Fn(io::Error) -> HistoryError,
) -> Result<(), HistoryError> {
    let replay = archive.replay_over(point, Arc::new(out.try_clone().map_err(failed)?))?;
    let (page_size, page_count) = replay.size();
    for number in replay.changed() {
        out.write_at(&replay.page(number)?, u64::from(number - 1) * page_size as u64)
            .map_err(failed)?;
    }
    out.set_len(u64::from(page_count) * page_size as u64).map_err(failed)
}

pub(super) fn verify(
    path: &Path,
    database: &File,
    options: &HistoryOptions,
) -> Result<(), HistoryError> {
    let file = Arc::new(database.try_clone().map_err(HistoryError::io(path))?);
    DatabaseImage::check_if_readable(DatabaseImage::new(path, file, None, options))
}

/// A recent generation of the archive in which the closed database at `path` was as it is now.
pub(super) fn generation_of(
    path: &Path,
    archive: &Archive,
    options: &HistoryOptions,
) -> Result<Option<u64>, HistoryError> {
    let (mut database, mut hashes, mut reading) =
        (WalDatabase::open(path, true)?, PageHashes::default(), options.reader.clone());
    reading.cipher = WalDatabase::cipher(path, options)?;
    hashes.set_encryption(&reading);
    database.go_to_end()?;
    let add = |number, page: &[u8]| {
        hashes.set(number, page.len(), hashes.hash(number, page)).map(|()| true)
    };
    if !database.all_pages(add)? {
        let remedy = "stop the application first";
        return Err(HistoryError::new(ErrorKind::Busy, path, "it is being written", remedy));
    }
    archive.find_pages(&hashes, &options.reader)
}

/// Whether the database's WAL lacks commits that the archive has of it.
pub(super) fn is_behind(path: &Path, newest: Option<&Archived>) -> Result<bool, HistoryError> {
    let Some(place) = newest.and_then(|it| it.recorded.as_ref()?.wal) else { return Ok(false) };
    let mut database = WalDatabase::open(path, true)?;
    Ok(database.has_wal_of(&place) && !database.go_to(&place)?)
}

/// What a follower has of the generation that it is in.
pub(super) struct Following {
    sequence: u64,
    replay: Replay,
}

impl Following {
    /// Goes on to `to`, and visits the pages there that `own` lacks. Returns how many there are in all.
    pub(super) fn for_each_differing_page(
        known: &mut Option<Self>,
        archive: &Archive,
        to: Point,
        reading: &ReaderOptions,
        own: &PageHashes,
        mut visit: impl FnMut(u32, &[u8]) -> Result<(), HistoryError>,
    ) -> Result<u32, HistoryError> {
        let mut earlier = known.take().filter(|it| it.sequence == to.sequence).map(|it| it.replay);
        earlier.take_if(|replay| replay.go_to(&to.position).is_err());
        let image =
            earlier.is_none().then(|| archive.image_hashes(to.sequence, reading)).transpose()?;
        let replay = earlier.map_or_else(|| archive.replay(to, false), Ok)?;
        let ((_, page_count), mut numbers) = (replay.size(), replay.changed());
        if let Some(image) = image {
            numbers.extend((1..=page_count).filter(|&it| image.get(it) != own.get(it)));
        }
        numbers.sort_unstable();
        numbers.dedup();
        for number in numbers {
            let page = replay.page(number)?;
            if !own.has(number, own.hash(number, &page)) {
                visit(number, &page)?;
            }
        }
        *known = Some(Self { sequence: to.sequence, replay });
        Ok(page_count)
    }
}
