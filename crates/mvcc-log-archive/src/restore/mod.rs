//! Writes a database that stock Turso opens: a generation's page image, and a prefix of its log beside it.

mod files;
mod point;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use mvcc_log_cdc::{
    CdcError, ChangeStream, ErrorKind, Position, Remedy, Source, Start, Step, StreamOptions,
};
use mvcc_log_format::{LogHeader, Version};
use mvcc_log_history::DatabaseImage;
use mvcc_log_history::archive::{Archive, CommitTimes, Point};
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Folder, Location};

use self::files::{Files, NewLog};
use crate::ArchiveError;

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
    /// Replace a database that is there, with its log and its WAL. One that is open is never replaced.
    pub overwrite: bool,
    /// Find the state, and write nothing.
    pub dry_run: bool,
    /// The key, the limits, the stop flag and progress are used.
    pub reading: StreamOptions,
}

impl RestoreOptions {
    /// The newest state, replacing nothing.
    pub fn new() -> Self {
        Self::default()
    }
}

/// What [`restore`] wrote, or would write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestoreReport {
    /// The position that the database is at.
    pub position: Position,
    /// When the backup saw that state come about. Format 1 has no times.
    pub time: Option<SystemTime>,
    /// The archive has later changes, whose pages its backup has not finished storing.
    pub is_behind: bool,
}

/// Restores from the archive in a folder or at an `s3://` address. The database appears whole and verified, or not at all.
pub fn restore(
    archive: &Path,
    out: &Path,
    options: &RestoreOptions,
) -> Result<RestoreReport, ArchiveError> {
    let files = Files::of(out, archive)?;
    files.check_replaceable(options.overwrite, NewLog::ToCome)?;
    let mode = Location::parse(archive).map_err(CdcError::from)?.mode_of_segments();
    let archive = Archive::open(archive)?;
    let (point, is_behind) = point::find(&archive, options.to)?;
    // This refuses a wrong key before anything is fetched.
    archive.schema(point.sequence, &options.reading.reader)?;
    let report =
        RestoreReport { position: point.position, time: time_of(&archive, point)?, is_behind };
    if options.dry_run {
        return files.check_replaceable(options.overwrite, NewLog::None).map(|()| report);
    }
    let failed = ArchiveError::io(out);
    let mut builder = tempfile::Builder::new();
    let scratch = builder.prefix(Folder::UNFINISHED).tempdir_in(&files.folder).map_err(&failed)?;
    let (database, log) =
        (scratch.path().join("restored.db"), scratch.path().join("restored.db-log"));
    let (database_file, log_file) =
        (create(&database, mode).map_err(&failed)?, create(&log, mode).map_err(&failed)?);
    let cannot_write = |error: io::Error| {
        CdcError::new(
            ErrorKind::Io,
            out,
            format!("cannot write it: {error}"),
            "check the folder's permissions and free space",
        )
        .caused_by(error)
    };
    archive.write_image(point.sequence, &database_file, &cannot_write)?;
    copy_log(&archive, point, &log_file, &cannot_write)?;
    // The disk writes while the rows are checked.
    let (synced, verified) = std::thread::scope(|scope| {
        let sync = scope.spawn(|| database_file.sync_all().and_then(|()| log_file.sync_all()));
        let verified = verify(&database, point, &options.reading);
        (sync.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), verified)
    });
    verified.map_err(|error| match error.kind() {
        ErrorKind::Corrupt => {
            let cause = format!(
                "the database that it holds for that point is not sound: {}",
                error.cause()
            );
            CdcError::new(ErrorKind::Corrupt, archive.path(), cause, "restore to an earlier point")
                .caused_by(error)
        }
        _ => error,
    })?;
    synced.map_err(&failed)?;
    if options.reading.stop.load(Ordering::Relaxed) {
        return Err(ArchiveError::refused(
            out,
            "interrupted, so nothing was written",
            "run it again",
        ));
    }
    files.check_replaceable(options.overwrite, NewLog::Is(&log_file))?;
    files.replace_with(&database, &log).map_err(&failed)?;
    Ok(report)
}

fn time_of(archive: &Archive, point: Point) -> Result<Option<SystemTime>, CdcError> {
    let index = archive.index()?;
    let Some(generation) = index.get(point.sequence) else { return Ok(None) };
    if point.position != generation.start() {
        return CommitTimes::new(archive.clone()).of(&point.position);
    }
    // The state at a generation's start came about with the last commit before it, unless there is a break between.
    let mut newest_first =
        index.split_at(point.sequence + 1).0.windows(2).rev().take_while(|pair| pair[1].is_linked);
    let committed = newest_first.find_map(|pair| pair[0].recorded.as_ref()?.last_commit_at);
    Ok(committed
        .or(generation.recorded.as_ref().map(|recorded| recorded.begin.time))
        .map(SystemTime::from))
}

fn create(path: &Path, mode: u32) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
    options.read(true).write(true).create_new(true).open(path)
}

fn copy_log(
    archive: &Archive,
    point: Point,
    mut out: &File,
    failed: &dyn Fn(io::Error) -> CdcError,
) -> Result<(), CdcError> {
    let Some(end) = point.position.log() else { return Ok(()) };
    if end == mvcc_log_format::Position::start(end.salt) {
        // By this salt a backup knows the restored database for the archive's own.
        return out.write_all(&LogHeader::new(Version::V2, end.salt).encode()).map_err(failed);
    }
    let (path, log) = archive.open_log(point.sequence)?;
    let mut buffer = vec![0; COPY_LEN.min(end.offset) as usize];
    (0..end.offset).step_by(COPY_LEN as usize).try_for_each(|offset| {
        let piece = &mut buffer[..COPY_LEN.min(end.offset - offset) as usize];
        let length = log.read_fully_at(piece, offset).map_err(CdcError::io(&path))?;
        out.write_all(&piece[..length]).map_err(failed)
    })
}

/// Reads every row and frame, which have to lead to the point.
fn verify(database: &Path, point: Point, reading: &StreamOptions) -> Result<(), CdcError> {
    let mut options = StreamOptions::new();
    (options.reader, options.limits, options.progress) =
        (reading.reader.clone(), reading.limits, reading.progress.clone());
    let file = std::sync::Arc::new(File::open(database).map_err(CdcError::io(database))?);
    let image = DatabaseImage::new(database, file, None, &options.for_history())?;
    let (base, mut walk) = (image.base()?, image.walk());
    base.schema
        .iter()
        .filter(|entry| entry.root_page != 0)
        .try_for_each(|entry| walk.check(entry))?;
    walk.check_free_pages()?;
    let mut stream = ChangeStream::open(&Source::open(database)?, options.starting(Start::Log))?;
    let mut reached = None;
    while let Some(step) = stream.next_step()? {
        if let Step::Transaction(transaction) = step {
            reached = transaction.position().log();
        }
    }
    let wanted = point
        .position
        .log()
        .filter(|_| Some(point.position.commit_ts()) > point.position.boundary());
    if Some(base.boundary) != point.position.boundary() || reached != wanted {
        return Err(CdcError::new(
            ErrorKind::Corrupt,
            database,
            "its pages and frames do not lead there",
            Remedy::ListArchive,
        ));
    }
    Ok(())
}
