//! Writes a database that stock Turso opens: a generation's page image, and a prefix of its log beside it.

mod files;
mod follow;
mod point;
mod replaced;
mod update;
mod wal_mode;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use mvcc_log_cdc::{CdcError, ErrorKind, Position, Remedy, StreamOptions};
use mvcc_log_format::{LogHeader, Version};
use mvcc_log_history::archive::{Archive, Archived, CommitTimes, Index, Point, Purpose};
use mvcc_log_history::{DatabaseImage, HistoryOptions, Progress, WriteAt};
use mvcc_log_reader::{Input, Key, ReadAt, Reader};

use self::files::{Files, NewLog};
pub(crate) use self::follow::IfForeign;
pub use self::follow::{Follower, Kept};
pub use self::point::position_at;
pub use self::replaced::Unarchived;
use crate::ArchiveError;

/// How often a restore starts again because a prune has removed what it was reading.
const RESTARTS: u32 = 8;
const COPY_LEN: u64 = 1 << 20;

/// The state to restore.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RestoreTo {
    /// The newest that the archive has.
    #[default]
    Latest,
    /// That after the last commit which the backup had seen by this time. It never has a commit that was made later.
    Time(SystemTime),
    /// That after the commit which gave this position.
    After(Position),
    /// That just before the commit which gave this position.
    Before(Position),
}

/// How to restore.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RestoreOptions {
    /// The state to restore.
    pub to: RestoreTo,
    /// Replace a database that is there, with its log and its WAL. One that is open is never replaced, and one that the
    /// archive cannot give back is [kept](RestoreReport::kept).
    pub overwrite: bool,
    /// Find the state, and write nothing.
    pub dry_run: bool,
    /// The key, the limits, the progress and the stop flag are used.
    pub reading: StreamOptions,
    /// The key of a sealed archive.
    pub archive_key: Option<Key>,
}

impl RestoreOptions {
    /// The newest state, replacing nothing.
    pub fn new() -> Self {
        Self::default()
    }
}

/// What [`restore`] wrote, or would write.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestoreReport {
    /// The position that the database is at.
    pub position: Position,
    /// When the backup saw that state come about. Format 1 has no times.
    pub time: Option<SystemTime>,
    /// The archive has later changes, whose pages its backup has not finished storing.
    pub is_behind: bool,
    /// The folder that the replaced files were moved to, if they may have commits that the archive lacks.
    pub kept: Option<PathBuf>,
}

/// Restores from the archive in a folder or at a URL. The database appears whole and verified, or not at all.
pub fn restore(
    archive: &Path,
    out: &Path,
    options: &RestoreOptions,
) -> Result<RestoreReport, ArchiveError> {
    let files = Files::of(out, archive)?;
    files.check_replaceable(options.overwrite, NewLog::ToCome)?;
    let archive = Archive::open(archive, options.archive_key.as_ref())?;
    archive.store().stop_waiting_at(&options.reading.stop);
    restore_from(&archive, out, &files, options)
}

fn restore_from(
    archive: &Archive,
    out: &Path,
    files: &Files,
    options: &RestoreOptions,
) -> Result<RestoreReport, ArchiveError> {
    let oldest = |index: &Index| index.generations.first().map(Archived::sequence);
    for _ in 0..RESTARTS {
        let began_with = oldest(&*archive.index()?);
        match attempt(archive, out, files, options) {
            Err(ArchiveError::Source(error))
                if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Gap)
                    && archive.refresh().is_ok_and(|now| oldest(&now) != began_with) => {}
            outcome => return outcome,
        }
    }
    attempt(archive, out, files, options)
}

fn attempt(
    archive: &Archive,
    out: &Path,
    files: &Files,
    options: &RestoreOptions,
) -> Result<RestoreReport, ArchiveError> {
    let mut reading = options.reading.for_history();
    let (point, is_behind) = point::find(archive, options.to, &reading)?;
    let purpose = Purpose::of(&*archive.index()?, point);
    // This refuses a wrong key before anything is fetched.
    reading.reader = archive.schema(point.sequence, &reading.reader)?.1;
    let time = time_of(archive, point)?;
    let report = RestoreReport { position: point.position, time, is_behind, kept: None };
    if options.dry_run {
        return files.check_replaceable(options.overwrite, NewLog::None).map(|_| report);
    }
    let (failed, staged) = (ArchiveError::io(out), files.stage()?);
    let [database_file, log_file] = staged.each_ref().map(|staged| staged.as_file());
    let cannot_write = |error| cannot_write(out, error);
    let image = archive.index()?.get(point.sequence).and_then(Archived::image);
    let progress = &options.reading.progress;
    progress.restart(image.map_or(0, |(image, _)| image.file_len()));
    archive.write_image(point.sequence, &Counted(database_file, progress), &cannot_write)?;
    let is_paged = wal_mode::is_paged(archive, point)?;
    match is_paged {
        true => wal_mode::write_commits(archive, point, database_file, &cannot_write)?,
        false => copy_log(archive, point, 0, log_file, &cannot_write)?,
    }
    // The disk writes while the rows are checked.
    let (synced, verified) = std::thread::scope(|scope| {
        let sync = scope.spawn(|| database_file.sync_all().and_then(|()| log_file.sync_all()));
        let verified = match is_paged {
            true => wal_mode::verify(out, database_file, &reading),
            false => verify(out, [database_file, log_file], point, &reading),
        };
        (sync.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), verified)
    });
    verified.map_err(|error| match error.kind() {
        ErrorKind::Corrupt => {
            let cause = error.cause();
            let cause = format!("the database that it holds for that point is not sound: {cause}");
            CdcError::new(ErrorKind::Corrupt, archive.path(), cause, "restore to an earlier point")
                .caused_by(error)
        }
        _ => error,
    })?;
    synced.map_err(&failed)?;
    if options.reading.stop.load(Ordering::Relaxed) {
        return Err(ArchiveError::interrupted(out));
    }
    let check = || files.check_replaceable(options.overwrite, NewLog::Is(log_file));
    let keeps_old =
        check()? && !replaced::is_archived(&files.database, archive, point.sequence, &reading);
    // The application may have been started meanwhile.
    check()?;
    Purpose::write(purpose, database_file, &files.database).map_err(&failed)?;
    let kept = files.replace_with(staged, keeps_old, !is_paged).map_err(&failed)?;
    Ok(RestoreReport { kept, ..report })
}

/// A file whose length so far counts as progress.
struct Counted<'a>(&'a File, &'a Progress);

impl WriteAt for Counted<'_> {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.1.set(self.1.bytes().0.max(offset + bytes.len() as u64));
        self.0.write_at(bytes, offset)
    }
}

fn cannot_write(out: &Path, error: io::Error) -> CdcError {
    let cause = format!("cannot write it: {error}");
    let remedy = "check the folder's permissions and free space";
    CdcError::new(ErrorKind::Io, out, cause, remedy).caused_by(error)
}

fn time_of(archive: &Archive, point: Point) -> Result<Option<SystemTime>, CdcError> {
    let index = archive.index()?;
    let Some(generation) = index.get(point.sequence) else { return Ok(None) };
    if point.position != generation.start() {
        return Ok(CommitTimes::new(archive.clone()).of(&point.position)?.map(|time| time.seen_at));
    }
    // The state at a generation's start came about with the last commit before it, unless there is a break between.
    let mut newest_first =
        index.split_at(point.sequence + 1).0.windows(2).rev().take_while(|pair| pair[1].is_linked);
    let committed = newest_first.find_map(|pair| {
        pair[0].recorded.as_ref().filter(|_| !pair[1].overlaps_earlier())?.last_commit_at
    });
    let began = generation.recorded.as_ref().map(|recorded| recorded.begin.time);
    Ok(committed.or(began).map(SystemTime::from))
}

/// Writes the point's log to `out`, which has it up to the offset `from` already.
fn copy_log(
    archive: &Archive,
    point: Point,
    from: u64,
    out: &File,
    failed: &dyn Fn(io::Error) -> CdcError,
) -> Result<(), CdcError> {
    let Some(end) = point.position.log() else { return Ok(()) };
    if end == mvcc_log_format::Position::start(end.salt) {
        // By this salt a backup knows the restored database for the archive's own.
        return out.write_at(&LogHeader::new(Version::V2, end.salt).encode(), 0).map_err(failed);
    }
    let (path, log) = archive.open_log(point.sequence)?;
    let mut buffer = vec![0; COPY_LEN.min(end.offset) as usize];
    let mut copy = |offset: u64, len: u64| {
        let length =
            log.read_fully_at(&mut buffer[..len as usize], offset).map_err(CdcError::io(&path))?;
        out.write_at(&buffer[..length], offset).map_err(failed)
    };
    // The header's version can change under the same salt.
    copy(0, LogHeader::LEN as u64)?;
    let mut offsets = (from.max(LogHeader::LEN as u64)..end.offset).step_by(COPY_LEN as usize);
    offsets.try_for_each(|offset| copy(offset, COPY_LEN.min(end.offset - offset)))
}

/// Reads every row and frame, which have to lead to the point.
fn verify(
    path: &Path,
    [database, log]: [&File; 2],
    point: Point,
    options: &HistoryOptions,
) -> Result<(), CdcError> {
    let share = |file: &File| file.try_clone().map(Arc::new).map_err(CdcError::io(path));
    let image = DatabaseImage::new(path, share(database)?, None, options)?;
    let base = image.check_structure().and_then(|()| image.base())?;
    let (mut reader, mut reached) =
        (Reader::new(Input::file(share(log)?), options.reader.clone()), None);
    while let Some(transaction) = reader.next_transaction().map_err(CdcError::reading(path))? {
        let frame = transaction.frame();
        reached = Some(frame.end).filter(|_| frame.header.commit_ts > base.boundary).or(reached);
    }
    let position = point.position;
    let wanted = position.log().filter(|_| Some(position.commit_ts()) > position.boundary());
    if Some(base.boundary) != position.boundary() || reached != wanted {
        let cause = "its pages and frames do not lead there";
        return Err(CdcError::new(ErrorKind::Corrupt, path, cause, Remedy::ListArchive));
    }
    Ok(())
}
