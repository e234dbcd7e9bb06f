use std::path::Path;

use mvcc_log_cdc::archive::{ArchiveFolder, Manifest, Part};
use mvcc_log_cdc::{CommitTs, Position};
use mvcc_log_history::store::sync_folder;

use crate::{ArchiveError, parts};

/// What [`prune`] must keep. Whatever is asked, it keeps the newest base and all that follows.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// Keep at least this many of the newest generations.
    pub keep: u64,
    /// Keep what it takes to restore to this position, and to resume from it.
    pub before: Option<Position>,
    /// Report what would go, and remove nothing.
    pub dry_run: bool,
}

impl PruneOptions {
    /// Drops everything before the newest base.
    pub fn new() -> Self {
        Self::default()
    }
}

/// What [`prune`] removed, or would remove.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PruneReport {
    /// The generations removed.
    pub generations: u64,
    /// The size of the files removed.
    pub bytes: u64,
    /// The generations left.
    pub kept: u64,
    /// The replay boundary that the oldest of those starts from.
    pub starts_from: CommitTs,
}

/// Removes the generations before a base. It needs no key, and is safe beside a running engine and at any kill.
pub fn prune(path: &Path, options: &PruneOptions) -> Result<PruneReport, ArchiveError> {
    let folder = ArchiveFolder::open(path)?;
    let first = first_kept(&folder, options)?;
    let sequences = folder.sequences()?;
    let removed = sequences.partition_point(|&sequence| sequence < first.sequence);
    if removed > 0 {
        // Older history is the only way around damage here.
        folder.open_base(&first)?;
        folder.check_schema(&first)?;
    }
    let mut bytes = 0;
    // Manifests go first and the oldest first, so that what a kill leaves is a shorter archive and some stray files.
    for &part in Part::ALL {
        for sequence in folder.sequences_with(part)?.into_iter().filter(|&n| n < first.sequence) {
            let file = folder.file(sequence, part);
            bytes += file.metadata().map_or(0, |file| file.len());
            if !options.dry_run {
                parts::remove(&file)?;
            }
        }
        if !options.dry_run {
            sync_folder(path).map_err(ArchiveError::io(path))?;
        }
    }
    Ok(PruneReport {
        generations: removed as u64,
        bytes,
        kept: (sequences.len() - removed) as u64,
        starts_from: CommitTs(first.boundary),
    })
}

/// The newest generation with a base that the options allow, or else the oldest of all.
fn first_kept(folder: &ArchiveFolder, options: &PruneOptions) -> Result<Manifest, ArchiveError> {
    let limit = match &options.before {
        Some(position) => folder.holder(position)?.sequence,
        None => u64::MAX,
    };
    let mut oldest = None;
    for (count, manifest) in (1..).zip(folder.newest_first()?) {
        let manifest = manifest?;
        if count >= options.keep && manifest.sequence <= limit && manifest.base_checksum.is_some() {
            return Ok(manifest);
        }
        oldest = Some(manifest);
    }
    oldest.ok_or_else(|| {
        ArchiveError::refused(folder.path(), "it was emptied meanwhile", "check the path")
    })
}
