//! Writes the files of one generation.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use mvcc_log_cdc::archive::{Manifest, file_checksum};
use mvcc_log_cdc::{Base, DatabaseImage};
use mvcc_log_crypto::Sealer;
use mvcc_log_format::{CommitTs, Position, TableId};
use mvcc_log_writer::{Commit, LogWriter, SchemaContext, TableInfo, WriterOptions};

use crate::live::walk;
use crate::staged::{StagedFile, stage};
use crate::{ArchiveError, LiveFiles};

const COPY_LEN: u64 = 256 * 1024;

/// A schema frame has no rows of other tables.
struct NoTables;

impl SchemaContext for NoTables {
    fn table(&self, _id: TableId) -> Option<TableInfo<'_>> {
        None
    }
}

pub(crate) fn write_manifest(
    path: &Path,
    mode: u32,
    manifest: &Manifest,
) -> Result<(), ArchiveError> {
    publish(path, mode, |staged| staged.as_file().write_all(&manifest.encode()))
}

/// Returns the copy's checksum.
pub(crate) fn write_base(
    path: &Path,
    mode: u32,
    image: &DatabaseImage,
) -> Result<u32, ArchiveError> {
    publish(path, mode, |staged| {
        image.copy_to(&mut staged.as_file())?;
        file_checksum(staged.as_file())
    })
}

pub(crate) fn write_schema(
    path: &Path,
    mode: u32,
    base: &Base,
    sealer: Option<Sealer>,
) -> Result<(), ArchiveError> {
    let (failed, refused) = (ArchiveError::io(path), ArchiveError::write(path));
    let (mut commit, mut record) = (Commit::portable(base.boundary()), Vec::new());
    for object in base.objects() {
        record.clear();
        let row = object.encode(&mut record);
        commit.upsert_row(TableId::SCHEMA, object.rowid(), row).map_err(&refused)?;
    }
    let staged = stage(path, mode).map_err(&failed)?;
    let file = staged.as_file().try_clone().map_err(&failed)?;
    LogWriter::create(file, WriterOptions::new().with_sealer(sealer))
        .and_then(|mut log| log.append(&commit, &NoTables))
        .map_err(&refused)?;
    staged.commit().map_err(&failed)
}

/// Copies the log up to `end` into a synced file that has no name yet, and checks every frame of the copy.
pub(crate) fn stage_log(
    path: &Path,
    mode: u32,
    live: &LiveFiles<'_>,
    end: Position,
) -> Result<StagedFile, ArchiveError> {
    let failed = ArchiveError::io(path);
    let staged = stage(path, mode).map_err(&failed)?;
    let mut buffer = vec![0; COPY_LEN.min(end.offset) as usize];
    for offset in (0..end.offset).step_by(COPY_LEN as usize) {
        let piece = &mut buffer[..COPY_LEN.min(end.offset - offset) as usize];
        let length = live.log.read_fully_at(piece, offset).map_err(&failed)?;
        staged.as_file().write_all(&piece[..length]).map_err(&failed)?;
    }
    let copy = Arc::new(staged.as_file().try_clone().map_err(&failed)?);
    let is_whole = copy.metadata().map_err(&failed)?.len() == end.offset;
    if !is_whole || walk(copy, end, CommitTs(u64::MAX), live.log_path)? != end {
        let reason = "the log no longer holds the frames that were written to it";
        return Err(ArchiveError::refused(
            live.log_path,
            reason,
            "check the disk, and open the database again",
        ));
    }
    staged.as_file().sync_all().map_err(&failed)?;
    Ok(staged)
}

fn publish<T>(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&StagedFile) -> io::Result<T>,
) -> Result<T, ArchiveError> {
    let staged = stage(path, mode).map_err(ArchiveError::io(path))?;
    let filled = fill(&staged).and_then(|result| staged.commit().map(|()| result));
    filled.map_err(ArchiveError::io(path))
}

/// Removes a file that may be gone already.
pub(crate) fn remove(path: &Path) -> Result<(), ArchiveError> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(ArchiveError::io(path)(error)),
        _ => Ok(()),
    }
}
