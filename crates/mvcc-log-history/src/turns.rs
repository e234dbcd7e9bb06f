//! What the jobs that take turns have in common. Each gets the time as a parameter, and never sleeps between turns.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::from_millis(200);

/// When a job wants its next turn, unless it is woken before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// After this long.
    In(Duration),
    /// After this long, to try again what has failed. Such a turn may hang.
    Retry(Duration),
    /// Only when it is woken.
    WhenWoken,
    /// Never, since it has ended.
    Done,
}

/// Delays that double, with jitter so that jobs which failed together come back apart.
#[derive(Debug, Clone)]
pub struct Backoff {
    longest: Duration,
    /// The latest delay before its jitter, and when it is over.
    latest: Option<(Duration, Instant)>,
}

impl Backoff {
    /// Delays of up to `longest`.
    pub fn up_to(longest: Duration) -> Self {
        Self { longest, latest: None }
    }

    /// Starts the delay after one more failure, and returns it.
    pub fn fail(&mut self, now: Instant) -> Duration {
        let full = self.latest.map_or(FIRST_DELAY, |(full, _)| full * 2).min(self.longest);
        let delay = full / 1000 * (500 + (RandomState::new().hash_one(()) % 500) as u32);
        self.latest = Some((full, now + delay));
        delay
    }

    /// What is left of the delay, unless it is over.
    pub fn left(&self, now: Instant) -> Option<Duration> {
        self.latest?.1.checked_duration_since(now).filter(|left| !left.is_zero())
    }

    /// Forgets the failures; `false` if there were none.
    pub fn clear(&mut self) -> bool {
        self.latest.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_a_limit_and_differ() {
        let (longest, now) = (Duration::from_secs(15), Instant::now());
        let mut backoff = Backoff::up_to(longest);
        let delays: Vec<_> = (0..40).map(|_| backoff.fail(now)).collect();
        assert!(delays[0] <= FIRST_DELAY && delays[2] >= 2 * FIRST_DELAY);
        assert!(delays[10..].iter().all(|delay| (longest / 2..longest).contains(delay)));
        assert!(delays[10..].iter().any(|delay| *delay != delays[10]));
        assert_eq!((backoff.left(now), backoff.left(now + delays[39])), (Some(delays[39]), None));
        assert!(backoff.clear() && backoff.fail(now) <= FIRST_DELAY);
    }
}
