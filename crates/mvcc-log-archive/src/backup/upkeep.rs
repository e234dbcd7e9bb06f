//! Merges and prunes behind a backup.

use std::time::{Duration, Instant};

use mvcc_log_history::Next;
use mvcc_log_history::archive::Archive;

use crate::merge::{block_of, merge_due};
use crate::prune::prune_archive;
use crate::{ArchiveError, PruneOptions};

pub(super) struct Upkeep {
    archive: Archive,
    retain: Option<Duration>,
    merged_block: u64,
    pruned_at: Instant,
}

impl Upkeep {
    pub(super) fn new(archive: Archive, retain: Option<Duration>, now: Instant) -> Self {
        Self { archive, retain, merged_block: 0, pruned_at: now }
    }

    /// `delivered` is the last segment that this run has brought to the archive. Merging stops once `go_on` is false.
    pub(super) fn turn(&mut self, now: Instant, delivered: u64, go_on: impl Fn() -> bool) -> Next {
        let interval = (self.retain)
            .map(|retain| (retain / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600)));
        let mut outcome = Ok(());
        if std::mem::replace(&mut self.merged_block, block_of(delivered)) < block_of(delivered) {
            outcome = merge_due(&self.archive, go_on);
        }
        if interval.is_some_and(|interval| now >= self.pruned_at + interval) {
            (outcome, self.pruned_at) = (outcome.and_then(|()| self.prune()), now);
        }
        if let Err(error) = outcome {
            tracing::warn!(%error, "old segments were not merged or pruned");
        }
        self.archive.rest();
        interval.map_or(Next::WhenWoken, |interval| Next::In(self.pruned_at + interval - now))
    }

    /// What is left to do when a backup ends.
    pub(super) fn finish(&self) -> Result<(), ArchiveError> {
        merge_due(&self.archive, || true).and_then(|()| self.prune())
    }

    fn prune(&self) -> Result<(), ArchiveError> {
        if self.retain.is_none()
            || self.archive.index()?.is_empty() && self.archive.refresh()?.is_empty()
        {
            return Ok(());
        }
        let options = PruneOptions { older_than: self.retain, ..PruneOptions::new() };
        let report = prune_archive(&self.archive, &options)?;
        if report.generations > 0 {
            tracing::info!(generations = report.generations, bytes = report.bytes, "pruned");
        }
        Ok(())
    }
}
