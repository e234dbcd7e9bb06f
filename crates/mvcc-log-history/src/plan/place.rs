//! A reader's place in an archive that may still grow.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mvcc_log_format::Position as LogPosition;

use crate::HistoryError;
use crate::archive::{Archive, Archived, damaged};
use crate::wal_mode::rows::Hints;

/// How often a follower asks for the next segment, unless it is told otherwise.
const POLL_IN_FOLDER: Duration = Duration::from_millis(100);
const POLL_IN_S3: Duration = Duration::from_millis(200);
/// Each request to S3 costs money, so the pause grows to this while nothing comes.
const IDLE_POLL_IN_S3: Duration = Duration::from_secs(1);

/// How much of an archived generation a reader has been given.
pub(super) struct Place {
    pub(super) archive: Archive,
    pub(super) sequence: u64,
    pub(super) end: Option<LogPosition>,
    /// What one generation of page frames leaves to the next.
    pub(super) hints: Arc<Mutex<Hints>>,
    asked_at: Instant,
    grown_at: Instant,
}

impl Place {
    pub(super) fn of(archive: &Archive, generation: &Archived, hints: Arc<Mutex<Hints>>) -> Self {
        let (sequence, end, now) = (generation.sequence(), generation.end, Instant::now());
        Self { archive: archive.clone(), sequence, end, hints, asked_at: now, grown_at: now }
    }

    /// Whether the archive has grown, after a wait of up to `wait`.
    pub(super) fn await_more(
        &mut self,
        wait: Duration,
        poll: Option<Duration>,
    ) -> Result<bool, HistoryError> {
        if let Some(has_more) = self.archive.add_written()? {
            std::thread::sleep(if has_more { Duration::ZERO } else { wait });
            return Ok(has_more);
        }
        let pause = match self.archive.is_remote() {
            // After a hit there may be more.
            _ if self.asked_at == self.grown_at => Duration::ZERO,
            true => ((self.asked_at - self.grown_at) / 4)
                .min(IDLE_POLL_IN_S3)
                .max(poll.unwrap_or(POLL_IN_S3)),
            false => poll.unwrap_or(POLL_IN_FOLDER),
        };
        let left = pause.saturating_sub(self.asked_at.elapsed());
        std::thread::sleep(left.min(wait));
        if left > wait {
            return Ok(false);
        }
        self.asked_at = Instant::now();
        let has_more = self.archive.look_for_more(self.asked_at)?;
        if has_more {
            self.grown_at = self.asked_at;
        }
        Ok(has_more)
    }

    /// Whether the generation will get no more frames. A reader that ended at `reached` must have had all so far.
    pub(super) fn is_exhausted(
        &mut self,
        path: &Path,
        reached: Option<LogPosition>,
        is_torn: bool,
    ) -> Result<bool, HistoryError> {
        let index = self.archive.index()?;
        let Some(now) = index.get(self.sequence) else { return Ok(false) };
        // The log grows under the reader when the archive is looked at again.
        let has_grown = |reached: LogPosition, end: LogPosition| {
            reached.offset > end.offset && Some(reached.offset) <= now.end.map(|end| end.offset)
        };
        if reached.zip(self.end).is_some_and(|(reached, end)| has_grown(reached, end)) {
            self.end = reached;
        }
        let is_at_known_end = self.end.map(|end| end.offset) == now.end.map(|end| end.offset);
        if is_at_known_end {
            self.end = now.end;
        }
        if self.end.is_some() && (reached != self.end || (is_torn && is_at_known_end)) {
            return Err(damaged(path, "it does not end where its manifest says"));
        }
        Ok(is_at_known_end
            && (now.manifest.seal.is_some() || !index.after(self.sequence).is_empty()))
    }
}
