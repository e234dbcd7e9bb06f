//! Merges and prunes behind a backup.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_history::archive::Archive;
use mvcc_log_history::pool::Next;
use mvcc_log_history::store::Store;

use crate::merge::{FIRST_BLOCK, merge_due};
use crate::prune::prune_archive;
use crate::{ArchiveError, PruneOptions};

/// A merge is due when the last segment is in a later block than before.
pub(super) fn block_of(segment: u64) -> u64 {
    segment.saturating_sub(1) / FIRST_BLOCK
}

/// `delivered` gives the last segment that this run has brought to the archive, or `None` once it is to end.
pub(super) fn job(
    store: Arc<dyn Store>,
    retain: Option<Duration>,
    delivered: impl Fn() -> Option<u64> + Send,
) -> impl FnMut() -> Next + Send {
    let interval =
        retain.map(|retain| (retain / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600)));
    let (archive, mut merged, mut pruned_at) = (Archive::in_store(store), 0, Instant::now());
    move || {
        let Some(segment) = delivered() else { return Next::Done };
        let mut outcome = Ok(());
        if std::mem::replace(&mut merged, block_of(segment)) < block_of(segment) {
            outcome = merge_due(&archive, || delivered().is_some());
        }
        if let Some(retain) = retain.filter(|_| Some(pruned_at.elapsed()) >= interval) {
            outcome = outcome.and_then(|()| prune_older_than(&archive, retain));
            pruned_at = Instant::now();
        }
        // Neither loses anything by failing, and each is tried again.
        if let Err(error) = outcome {
            tracing::warn!(%error, "old segments were not merged or pruned");
        }
        archive.rest();
        interval.map_or(Next::WhenWoken, |interval| {
            Next::In(interval.saturating_sub(pruned_at.elapsed()))
        })
    }
}

/// What is left to do when a backup ends.
pub(super) fn finish(archive: &Archive, retain: Option<Duration>) -> Result<(), ArchiveError> {
    if archive.refresh()?.is_empty() {
        return Ok(());
    }
    merge_due(archive, || true)?;
    retain.map_or(Ok(()), |retain| prune_older_than(archive, retain))
}

fn prune_older_than(archive: &Archive, age: Duration) -> Result<(), ArchiveError> {
    if archive.refresh()?.is_empty() {
        return Ok(());
    }
    let report =
        prune_archive(archive, &PruneOptions { older_than: Some(age), ..PruneOptions::new() })?;
    if report.generations > 0 {
        tracing::info!(generations = report.generations, bytes = report.bytes, "pruned");
    }
    Ok(())
}
