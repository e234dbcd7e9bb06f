//! Notices writes that no log shows. VACUUM makes them and keeps the contents; outside MVCC mode they can be anything.
//!
//! Both need an empty log, and only a digest of the contents tells them apart. That takes a pass over the database,
//! so it runs on a thread of its own while the log goes on being watched.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mvcc_log_format::CommitTs;

use super::promise::{Promise, in_background};
use crate::HistoryError;
use crate::database::{FileStamp, Fingerprint, LiveDatabase};

/// A log that stays empty this long gets a position by fingerprint.
const IDLE_BEFORE_FINGERPRINT: Duration = Duration::from_millis(50);

/// What is known of a database whose log has no frames.
pub(super) struct Unlogged {
    since: Instant,
    stamp: Option<FileStamp>,
    fingerprint: Option<Promise>,
    /// Ends a pass that nobody needs any more.
    is_obsolete: Arc<AtomicBool>,
    has_announced: bool,
}

impl Unlogged {
    pub(super) fn new(stamp: Option<FileStamp>, fingerprint: Option<Promise>) -> Self {
        let has_announced = fingerprint.is_some();
        Self {
            since: Instant::now(),
            stamp,
            fingerprint,
            is_obsolete: Arc::default(),
            has_announced,
        }
    }

    pub(super) fn was_written(&self, stamp: Option<FileStamp>) -> bool {
        stamp != self.stamp
    }

    pub(super) fn fingerprint(&self) -> Option<Fingerprint> {
        *self.fingerprint.as_ref()?.get()?
    }

    /// While the log stays empty: `true` once, when a fingerprint has become ready.
    pub(super) fn fingerprint_became_ready(
        &mut self,
        database: &LiveDatabase,
        boundary: CommitTs,
    ) -> Result<bool, HistoryError> {
        if self.fingerprint.is_none() && self.since.elapsed() > IDLE_BEFORE_FINGERPRINT {
            let (stamp, is_obsolete) = (self.stamp, self.is_obsolete.clone());
            self.fingerprint = Some(in_background(database, move |database| {
                let fingerprint = take(database, boundary, None, &is_obsolete);
                fingerprint.filter(|_| FileStamp::of(&database.path).is_ok_and(|now| now == stamp))
            })?);
        }
        Ok(self.fingerprint().is_some() && !std::mem::replace(&mut self.has_announced, true))
    }

    /// The file was written. The promise is kept with a fingerprint only if the contents are what they were; without
    /// an earlier one to compare with, there is no promise.
    pub(super) fn compare(
        &mut self,
        database: &LiveDatabase,
        boundary: CommitTs,
        stamp: Option<FileStamp>,
    ) -> Result<Option<Promise>, HistoryError> {
        let Some(before) = self.fingerprint.take() else { return Ok(None) };
        self.stamp = stamp;
        self.fingerprint = Some(in_background(database, move |database| {
            let before = (*before.wait())?;
            take(database, boundary, Some(before), &AtomicBool::new(false))
                .filter(|now| now.is_of_same_contents(&before))
        })?);
        Ok(self.fingerprint.clone())
    }
}

impl Drop for Unlogged {
    fn drop(&mut self) {
        self.is_obsolete.store(true, Ordering::Relaxed);
    }
}

/// The fingerprint of the database at `boundary`, unless it has moved on or cannot be read.
fn take(
    database: &mut LiveDatabase,
    boundary: CommitTs,
    known: Option<Fingerprint>,
    is_obsolete: &AtomicBool,
) -> Option<Fingerprint> {
    let stop = database.options.stop.clone();
    let go_on = || !is_obsolete.load(Ordering::Relaxed) && !stop.load(Ordering::Relaxed);
    let read = database.read(|image, look| match look.boundary == boundary && go_on() {
        true => image.live_fingerprint(&image.base()?, known, go_on),
        false => Ok(None),
    });
    if let Err(error) = &read {
        tracing::warn!(%error, "no position can be given while the log is empty");
    }
    read.ok()?.1
}
