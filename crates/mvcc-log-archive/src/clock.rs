//! A backup's two clocks: the wall clock for the times that it records, and a steady one for its lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_history::archive::Time;

/// If the two clocks part by more than this, the wall clock was set or the machine slept.
const TOLERATED_DRIFT: Duration = Duration::from_secs(1);

/// The machine's clocks, which a simulation can move.
#[doc(hidden)]
#[derive(Debug, Clone, Default)]
pub struct Clock {
    /// Microseconds that are added to both clocks, and to the wall clock alone.
    skipped: Arc<AtomicU64>,
    error: Arc<AtomicI64>,
}

/// Both clocks at one moment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reading {
    pub(crate) instant: Instant,
    pub(crate) time: Time,
}

impl Clock {
    pub fn instant(&self) -> Instant {
        Instant::now() + Duration::from_micros(self.skipped.load(Relaxed))
    }

    pub fn now(&self) -> Time {
        self.shifted(Time::now())
    }

    pub fn skip(&self, span: Duration) {
        self.skipped.fetch_add(span.as_micros() as u64, Relaxed);
    }

    pub fn set_wrong_by(&self, seconds: i64) {
        self.error.store(seconds * 1_000_000, Relaxed);
    }

    /// What it showed when the system's clock showed `time`.
    pub(crate) fn shifted(&self, time: Time) -> Time {
        Time((time.0 + self.skipped.load(Relaxed)).saturating_add_signed(self.error.load(Relaxed)))
    }

    pub(crate) fn read(&self) -> Reading {
        Reading { instant: self.instant(), time: self.now() }
    }
}

impl Reading {
    /// The time since `earlier` by whichever clock shows more. The steady one stands still while the machine sleeps.
    pub(crate) fn at_most_since(self, earlier: Self) -> Duration {
        (self.instant - earlier.instant).max(between(earlier.time, self.time))
    }

    pub(crate) fn has_jumped_since(self, earlier: Self) -> bool {
        let expected =
            Time::before(SystemTime::from(earlier.time) + (self.instant - earlier.instant));
        Duration::from_micros(expected.0.abs_diff(self.time.0)) > TOLERATED_DRIFT
    }
}

/// Zero if `later` is not later.
pub(crate) fn between(earlier: Time, later: Time) -> Duration {
    Duration::from_micros(later.0.saturating_sub(earlier.0))
}
