//! Decides when a backup checks, merges and prunes.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mvcc_log_history::archive::{Archive, Catalog, Time};
use mvcc_log_history::wal_mode;
use mvcc_log_history::{
    DatabaseImage, ErrorKind, HistoryError, HistoryOptions, Next, Opening, lock,
};

use super::BackupOptions;
use super::audit::{Audit, Found};
use super::chores::{Chores, Wake};
use crate::clock::{Clock, between};
use crate::merge::{block_of, merge_due};
use crate::prune::prune_archive;
use crate::{ArchiveError, PruneOptions};

/// How often a little is read back, and the archive is listed if there were commits.
const AUDIT_INTERVAL: Duration = Duration::from_secs(40);
/// How often a remote archive is listed if there were none.
const IDLE_LISTING_INTERVAL: Duration = Duration::from_secs(3600);
/// A check of the database's structure is followed by a pause of so many times its length.
const PAUSE_AFTER_CHECK: u32 = 20;
/// A shorter time with no backup is believed, whatever is retained.
const LONGEST_LIKELY_ABSENCE: Duration = Duration::from_secs(3600);

pub(super) struct Upkeep {
    archive: Archive,
    audit: Audit,
    catalog: Catalog,
    database: PathBuf,
    reading: HistoryOptions,
    retain: Option<Duration>,
    clock: Clock,
    started_at: Instant,
    /// A time with no backup before this run that may be a wrong clock's. It does not count as age at first.
    doubtful: Duration,
    /// Damaged segments that merging has met.
    unmergeable: Vec<HistoryError>,
    merged_block: u64,
    pruned_at: Instant,
    audited_at: Instant,
    listed_at: Instant,
    may_check_at: Instant,
}

impl Upkeep {
    /// The second handle of the archive reads past any cache.
    pub(super) fn new(
        database: &Path,
        [archive, uncached]: [Archive; 2],
        options: &BackupOptions,
        now: Instant,
    ) -> Self {
        Self {
            archive,
            audit: Audit::new(uncached),
            catalog: Catalog::default(),
            database: database.to_owned(),
            reading: HistoryOptions { reader: options.reader.clone(), ..Default::default() },
            retain: options.retain,
            clock: options.clock.clone(),
            started_at: now,
            doubtful: Duration::ZERO,
            unmergeable: Vec::new(),
            merged_block: 0,
            pruned_at: now,
            audited_at: now,
            listed_at: now,
            may_check_at: now,
        }
    }

    /// Notes when the run before this one was last heard of.
    pub(super) fn note_previous_run(&mut self, confirmed_at: Time) {
        let absence = between(confirmed_at, self.clock.now());
        if confirmed_at > Time(0) && Some(absence) > self.retain.max(Some(LONGEST_LIKELY_ABSENCE)) {
            self.doubtful = absence;
        }
    }

    pub(super) fn turn(&mut self, now: Instant, chores: &Chores) -> Next {
        let unchecked = lock(&chores.findings).unchecked_pass;
        if let Some(pass) = unchecked.filter(|_| now >= self.may_check_at) {
            let structure = self.check_structure(now).map(|outcome| (pass, outcome));
            lock(&chores.findings).structure = structure;
        }
        let prune_interval = (self.retain)
            .map(|retain| (retain / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600)));
        let is_audit_due = std::mem::take(&mut lock(&chores.findings).wants_audit)
            || now >= self.audited_at + AUDIT_INTERVAL;
        if is_audit_due {
            self.audited_at = now;
        }
        let is_prune_due = prune_interval.is_some_and(|interval| now >= self.pruned_at + interval);
        if is_prune_due {
            self.pruned_at = now;
        }
        if chores.has_archive() {
            let block = block_of(chores.delivered());
            let merged = (std::mem::replace(&mut self.merged_block, block) < block)
                .then(|| self.merge(now, chores));
            let audited = is_audit_due.then(|| self.audit(now, chores));
            if is_audit_due {
                self.review_refusal(chores);
            }
            let is_catalog_due = merged.is_some() || is_audit_due;
            for outcome in merged.into_iter().chain(audited) {
                match outcome {
                    Ok(Some(found)) => lock(&chores.findings).damage = Some(found),
                    Ok(None) => {}
                    Err(ArchiveError::Source(error))
                        if let refusal @ Some(_) = self.audit.confirm_refusal(&error) =>
                    {
                        lock(&chores.findings).refusal = refusal;
                        (chores.wake)(Wake::Recorder);
                    }
                    Err(error) => tracing::warn!(%error, "the archive was not checked or merged"),
                }
            }
            if let Some(Err(error)) = is_prune_due.then(|| self.prune(now)) {
                tracing::warn!(%error, "nothing was pruned");
            }
            if is_catalog_due {
                self.renew_catalog(false);
            }
        }
        self.archive.rest();
        let prune_at = prune_interval.map(|interval| self.pruned_at + interval);
        let others = prune_at.into_iter().chain(unchecked.map(|_| self.may_check_at));
        Next::In(others.fold(self.audited_at + AUDIT_INTERVAL, Instant::min) - now)
    }

    /// Forgets that the store refuses an object, once it gives it again.
    pub(super) fn review_refusal(&self, chores: &Chores) {
        let earlier = lock(&chores.findings).refusal.as_ref().map(HistoryError::repeated);
        if earlier.is_some_and(|it| self.audit.confirm_refusal(&it).is_none()) {
            lock(&chores.findings).refusal = None;
            (chores.wake)(Wake::Recorder);
        }
    }

    /// `None` if a checkpoint came between, or the file cannot be read now.
    pub(super) fn check_structure(&mut self, now: Instant) -> Option<Result<(), HistoryError>> {
        let began = Instant::now();
        let checked = match wal_mode::is_in_wal_mode(&self.database) {
            true => wal_mode::check_structure(&self.database, &self.reading).map(Some),
            false => Opening::take(&self.database, &self.reading)
                .and_then(|mut opening| opening.read_pages(DatabaseImage::check_structure)),
        };
        let outcome = checked
            .transpose()
            .filter(|it| it.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::Corrupt));
        let least =
            if matches!(outcome, Some(Err(_))) { AUDIT_INTERVAL } else { Duration::from_secs(1) };
        self.may_check_at = now + least.max(began.elapsed() * PAUSE_AFTER_CHECK);
        outcome
    }

    fn merge(&mut self, now: Instant, chores: &Chores) -> Result<Found, ArchiveError> {
        let delivered = chores.delivered();
        merge_due(&self.archive, &mut self.unmergeable, || chores.has_archive())?;
        self.listed_at = now;
        let listed = self.audit.review(&*self.archive.index()?, delivered)?;
        Ok(listed.or(self.audit.needed_damage(&self.unmergeable)?))
    }

    fn audit(&mut self, now: Instant, chores: &Chores) -> Result<Found, ArchiveError> {
        let (delivered, has_commits) = (chores.delivered(), lock(&chores.findings).has_commits);
        if has_commits || !self.archive.is_remote() || now >= self.listed_at + IDLE_LISTING_INTERVAL
        {
            let found = self.audit.list(delivered)?;
            chores.lease.iter().try_for_each(|lease| lease.confirm())?;
            (self.listed_at, lock(&chores.findings).has_commits) = (now, false);
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(self.audit.read_back(now, delivered, || chores.has_archive())?)
    }

    /// The check at a backup's end.
    pub(super) fn audit_last(
        &mut self,
        now: Instant,
        delivered: u64,
    ) -> Result<Found, HistoryError> {
        match self.audit.list(delivered)? {
            None => self.audit.read_back(now, delivered, || true),
            found => Ok(found),
        }
    }

    /// Merges, prunes and writes the catalog, after the last check.
    pub(super) fn finish(&mut self, now: Instant) -> Result<(), ArchiveError> {
        merge_due(&self.archive, &mut self.unmergeable, || true).and_then(|()| self.prune(now))?;
        self.renew_catalog(true);
        Ok(())
    }

    fn renew_catalog(&mut self, is_last: bool) {
        if let Err(error) = self.catalog.renew(&self.archive, is_last) {
            tracing::info!(%error, "the catalog was not written, so readers make more requests");
        }
    }

    fn prune(&self, now: Instant) -> Result<(), ArchiveError> {
        let Some(retain) = self.retain else { return Ok(()) };
        if self.archive.index()?.is_empty() && self.archive.refresh()?.is_empty() {
            return Ok(());
        }
        let doubtful = if now - self.started_at < retain { self.doubtful } else { Duration::ZERO };
        let (older_than, reader) =
            (Some(retain.saturating_add(doubtful)), self.reading.reader.clone());
        let options = PruneOptions { older_than, reader, ..PruneOptions::new() };
        let report = prune_archive(&self.archive, &options, self.clock.now())?;
        if report.generations > 0 {
            tracing::info!(generations = report.generations, bytes = report.bytes, "pruned");
        }
        Ok(())
    }
}
