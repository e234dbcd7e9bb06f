//! Bounds how many jobs keep something between their turns.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use crate::lock;

/// A limited number of places. A job that needs one takes it from the job that has gone longest without a turn.
pub(super) struct Shelf<T> {
    limit: usize,
    /// The least recently used first.
    keepers: Mutex<VecDeque<Weak<Mutex<T>>>>,
    let_go: fn(&mut T),
}

impl<T> Shelf<T> {
    pub(super) fn new(limit: usize, let_go: fn(&mut T)) -> Self {
        Self { limit, keepers: Mutex::default(), let_go }
    }

    /// Call this with the job locked. A job that is locked is having its turn, and keeps its place.
    pub(super) fn take_place(&self, job: &Arc<Mutex<T>>) {
        self.leave(job);
        let mut keepers = lock(&self.keepers);
        keepers.push_back(Arc::downgrade(job));
        let mut excess = keepers.len().saturating_sub(self.limit);
        keepers.retain(|keeper| {
            let let_go =
                |job: Arc<Mutex<T>>| job.try_lock().map(|mut job| (self.let_go)(&mut job)).is_ok();
            let is_gone = excess > 0 && keeper.upgrade().is_none_or(let_go);
            excess -= usize::from(is_gone);
            !is_gone
        });
    }

    /// Frees the place of a job that has let go by itself.
    pub(super) fn leave(&self, job: &Arc<Mutex<T>>) {
        lock(&self.keepers).retain(|keeper| keeper.as_ptr() != Arc::as_ptr(job));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_that_has_waited_longest_lets_go_unless_it_is_working() {
        let shelf = Shelf::new(2, |keeps: &mut bool| *keeps = false);
        let jobs = [(); 4].map(|()| Arc::new(Mutex::new(false)));
        let turn = |index: usize| {
            let mut keeps = lock(&jobs[index]);
            shelf.take_place(&jobs[index]);
            *keeps = true;
        };
        let keeping = || jobs.each_ref().map(|job| *lock(job));
        [0, 1, 0, 2].into_iter().for_each(turn);
        assert_eq!(keeping(), [true, false, true, false]);
        let working = lock(&jobs[0]);
        turn(3);
        drop(working);
        assert_eq!(keeping(), [true, false, false, true]);
    }
}
