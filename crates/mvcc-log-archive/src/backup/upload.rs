//! Moves staged segments to a remote store, and notices a second writer there.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvcc_log_history::archive::Numbers;
use mvcc_log_history::{HistoryError, Next};
use mvcc_log_store::Store;

use super::{BackupOptions, SAVE_INTERVAL};
use crate::ArchiveError;
use crate::merge::block_of;
use crate::recorder::{Staging, store_once};

/// A rival would need longer than this to store further segments, merge them, and so free our next name.
const TOO_SOON_FOR_A_RIVAL: Duration = Duration::from_secs(1);

pub(super) struct Uploader {
    staging: Arc<Staging>,
    store: Arc<dyn Store>,
    /// How long the newest segment waits for more commits. Saves pace the shorter intervals.
    interval: Duration,
    last_began_at: Option<Instant>,
}

impl Uploader {
    pub(super) fn new(
        staging: Arc<Staging>,
        store: Arc<dyn Store>,
        options: &BackupOptions,
    ) -> Self {
        let interval = Some(options.interval).filter(|&interval| interval > SAVE_INTERVAL);
        Self { staging, store, interval: interval.unwrap_or_default(), last_began_at: None }
    }

    /// `delivered` hears of each segment once the archive has it.
    pub(super) fn turn(
        &mut self,
        now: Instant,
        is_hurried: bool,
        delivered: impl Fn(u64),
    ) -> Result<Next, ArchiveError> {
        let (staged, started) = (self.staging.segments()?, Instant::now());
        let clock = || now + started.elapsed();
        let left =
            self.last_began_at.and_then(|at| (at + self.interval).checked_duration_since(now));
        // Of several segments, all but the last are full, so waiting would save no request.
        if let (Some(left), 1, false) = (left, staged.len(), is_hurried) {
            return Ok(Next::In(left));
        }
        let local = self.staging.folder();
        for numbers in staged.iter().filter_map(|segment| Numbers::parse(&segment.name)) {
            let (name, began_at) = (numbers.name(), clock());
            let bytes = self
                .staging
                .take(numbers)
                .map_err(HistoryError::io(&local.location().join(&name)))?;
            store_once(&*self.store, &name, &bytes).map_err(|error| match error {
                ArchiveError::Refused { .. } => self.rival(),
                other => other,
            })?;
            if self
                .is_overtaken(numbers, clock())
                .map_err(HistoryError::io(self.store.location()))?
            {
                return Err(self.rival());
            }
            self.last_began_at = Some(began_at);
            local.delete(&[name]).map_err(ArchiveError::io(local.location()))?;
            delivered(numbers.last);
        }
        Ok(Next::WhenWoken)
    }

    /// Whether the name that was just taken was free only because a rival had merged or pruned its own segment away.
    fn is_overtaken(&self, stored: Numbers, now: Instant) -> io::Result<bool> {
        let before = Numbers { first: stored.first - 1, last: stored.first - 1 };
        match self.last_began_at {
            Some(at) if now <= at + TOO_SOON_FOR_A_RIVAL => return Ok(false),
            // The segment before it in the same block would have gone first.
            Some(_)
                if block_of(before.last) == block_of(stored.last)
                    && self.store.has(&before.name())? =>
            {
                return Ok(false);
            }
            _ => {}
        }
        let later = self.store.list_after(&stored.name())?;
        Ok(later.iter().any(|object| Numbers::parse(&object.name).is_some()))
    }

    /// What is staged stands in the way of every later run, so this says where it is.
    fn rival(&self) -> ArchiveError {
        let reason = format!(
            "another backup has written to this archive, so the changes that wait in {} no longer fit it",
            self.staging.folder().location().display()
        );
        let remedy = "run one backup for each archive; if this is to be that one, stop the other and remove that folder";
        ArchiveError::refused(self.store.location(), reason, remedy)
    }
}
