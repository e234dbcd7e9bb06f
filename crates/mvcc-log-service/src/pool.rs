//! A few threads for any number of jobs, each of which runs only when it is woken or its time has come.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mvcc_log_history::{Next, lock};

/// The longest sleep of an idle thread, and the delay before a job that has panicked is tried again.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

/// One turn of a job, which is given the current time.
type Job = Box<dyn FnMut(Instant) -> Next + Send>;

/// Threads start as they are needed, and end with the last job. Retries may hang, so they get only half of them.
pub(crate) struct Pool(Arc<Shared>);

/// A job in a [`Pool`].
#[derive(Clone)]
pub(crate) struct Task {
    pool: Arc<Shared>,
    id: u64,
}

struct Shared {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    /// One idle thread waits here for the next turn, and the others for its place.
    due: Condvar,
    vacancy: Condvar,
    dropped: Condvar,
}

#[derive(Default)]
struct State {
    slots: HashMap<u64, Slot>,
    /// The ordinary turns, and the retries.
    queues: [BTreeSet<(Instant, u64)>; 2],
    last_id: u64,
    threads: usize,
    running: usize,
    running_retries: usize,
    has_waiter: bool,
}

#[derive(Default)]
struct Slot {
    /// Absent during its turn.
    job: Option<Job>,
    due: Option<Instant>,
    is_retry: bool,
    is_cancelled: bool,
}

impl Pool {
    /// A pool of at most `max_threads` threads with this name.
    pub(crate) fn new(name: &'static str, max_threads: usize) -> Self {
        let (state, due, vacancy, dropped) = Default::default();
        Self(Arc::new(Shared { name, max_threads, state, due, vacancy, dropped }))
    }

    /// A task with no job yet, so that the job can know it.
    pub(crate) fn task(&self) -> Task {
        let mut state = self.0.lock();
        state.last_id += 1;
        Task { pool: self.0.clone(), id: state.last_id }
    }
}

impl Task {
    /// Gives it its job, which gets a first turn at once.
    pub(crate) fn start(
        &self,
        job: impl FnMut(Instant) -> Next + Send + 'static,
    ) -> io::Result<()> {
        let mut state = self.pool.lock();
        if state.threads == 0 {
            self.pool.spawn(&mut state)?;
        }
        state.slots.insert(self.id, Slot { job: Some(Box::new(job)), ..Slot::default() });
        self.pool.schedule(&mut state, self.id, Instant::now(), false);
        Ok(())
    }

    /// Has a turn begin as soon as may be, even if the last one failed.
    pub(crate) fn wake(&self) {
        self.pool.schedule(&mut self.pool.lock(), self.id, Instant::now(), true);
    }

    /// Has a turn begin after this call, and no later than `delay` if a thread is free.
    pub(crate) fn wake_within(&self, delay: Duration) {
        self.pool.schedule(&mut self.pool.lock(), self.id, Instant::now() + delay, false);
    }

    /// Drops the job in place of its next turn.
    pub(crate) fn cancel(&self) {
        self.pool.lock().slots.entry(self.id).and_modify(|slot| slot.is_cancelled = true);
        self.wake();
    }

    /// Whether the job has been dropped.
    pub(crate) fn is_done(&self) -> bool {
        !self.pool.lock().slots.contains_key(&self.id)
    }

    /// Waits until the job has been dropped.
    pub(crate) fn join(&self) {
        let is_alive = |state: &mut State| state.slots.contains_key(&self.id);
        drop(self.pool.dropped.wait_while(self.pool.lock(), is_alive));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn spawn(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let shared = self.clone();
        std::thread::Builder::new().name(self.name.into()).spawn(move || shared.work())?;
        state.threads += 1;
        Ok(())
    }

    fn schedule(&self, state: &mut State, id: u64, at: Instant, is_urgent: bool) {
        let Some(slot) = state.slots.get_mut(&id) else { return };
        if slot.due.is_some_and(|due| due <= at) && !(is_urgent && slot.is_retry) {
            return;
        }
        if let Some(due) = slot.due.replace(at) {
            state.queues[usize::from(slot.is_retry)].remove(&(due, id));
        }
        slot.is_retry &= !is_urgent;
        if slot.job.is_some() {
            let queue = &mut state.queues[usize::from(slot.is_retry)];
            queue.insert((at, id));
            if queue.first() == Some(&(at, id)) {
                self.due.notify_one();
            }
        }
    }

    /// Waits for a turn, and takes it off its queue; `None` once there are no jobs.
    fn next_turn(&self) -> (MutexGuard<'_, State>, Option<u64>) {
        let waited = self.vacancy.wait_while(self.lock(), |state| state.has_waiter);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.has_waiter = true;
        let mut turn = None;
        while turn.is_none() && !state.slots.is_empty() {
            let open = if state.running_retries < self.max_threads.div_ceil(2) { 2 } else { 1 };
            let first = state.queues[..open].iter_mut().filter(|queue| !queue.is_empty());
            let first = first.min_by_key(|queue| queue.first().copied());
            let due = first.as_ref().and_then(|queue| queue.first()).map(|&(due, _)| due);
            match due.map_or(LONGEST_WAIT, |due| due.saturating_duration_since(Instant::now())) {
                Duration::ZERO => turn = first.and_then(BTreeSet::pop_first).map(|(_, id)| id),
                wait => {
                    let waited = self.due.wait_timeout(state, wait);
                    state = waited.unwrap_or_else(PoisonError::into_inner).0;
                }
            }
        }
        state.has_waiter = false;
        self.vacancy.notify_one();
        (state, turn)
    }

    fn work(self: Arc<Self>) {
        loop {
            let (mut state, turn) = self.next_turn();
            let Some(id) = turn else {
                state.threads -= 1;
                return;
            };
            let Some(slot) = state.slots.get_mut(&id) else { continue };
            let Some(mut job) = slot.job.take() else { continue };
            let (is_retry, is_cancelled) = (slot.is_retry, slot.is_cancelled);
            (slot.due, slot.is_retry) = (None, true);
            state.running += 1;
            state.running_retries += usize::from(is_retry);
            if state.running == state.threads
                && state.threads < self.max_threads.min(state.slots.len())
            {
                // If no thread can be started, the other jobs only wait longer.
                let _ = self.spawn(&mut state);
            }
            drop(state);
            let next = match is_cancelled {
                true => Next::Done,
                false => catch_unwind(AssertUnwindSafe(|| job(Instant::now())))
                    .unwrap_or(Next::Retry(LONGEST_WAIT)),
            };
            // A job may wake others as it is dropped, so that happens without the lock.
            let job = Some(job).filter(|_| next != Next::Done);
            self.end_turn(id, job, next, is_retry);
        }
    }

    fn end_turn(&self, id: u64, job: Option<Job>, next: Next, was_retry: bool) {
        let mut state = self.lock();
        state.running -= 1;
        state.running_retries -= usize::from(was_retry);
        if was_retry || job.is_none() {
            self.due.notify_one();
        }
        let (Some(slot), Some(job)) = (state.slots.get_mut(&id), job) else {
            state.slots.remove(&id);
            return self.dropped.notify_all();
        };
        // An urgent wake during the turn has cleared the flag.
        slot.is_retry &= matches!(next, Next::Retry(_));
        slot.job = Some(job);
        let wanted = match next {
            Next::In(delay) | Next::Retry(delay) => Instant::now().checked_add(delay),
            Next::WhenWoken | Next::Done => None,
        };
        if let Some(due) = slot.due.take().into_iter().chain(wanted).min() {
            self.schedule(&mut state, id, due, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::sync::mpsc::channel;

    use mvcc_log_testkit::wait::{PATIENCE, eventually};

    use super::*;

    #[test]
    fn a_wake_during_a_turn_brings_another() {
        let (task, turns) = (Pool::new("test", 2).task(), Arc::new(AtomicUsize::new(0)));
        let (own, counted) = (task.clone(), turns.clone());
        let job = move |_| {
            own.wake_within(Duration::ZERO);
            if counted.fetch_add(1, SeqCst) < 99 { Next::WhenWoken } else { Next::Done }
        };
        task.start(job).unwrap();
        eventually("the last turn", || task.is_done());
        assert_eq!(turns.load(SeqCst), 100);
        eventually("the threads to end", || task.pool.lock().threads == 0);
    }

    #[test]
    fn retries_that_hang_leave_half_of_the_threads_to_the_others() {
        let (pool, gate) = (Pool::new("test", 4), Arc::new(Mutex::new(())));
        let (closed, hanging) = (gate.lock().unwrap(), Arc::new(AtomicUsize::new(0)));
        let tasks: Vec<_> = (0..20).map(|_| pool.task()).collect();
        for task in &tasks {
            let (gate, hanging, mut has_failed) = (gate.clone(), hanging.clone(), false);
            let job = move |_| {
                if !std::mem::replace(&mut has_failed, true) {
                    return Next::Retry(Duration::ZERO);
                }
                hanging.fetch_add(1, SeqCst);
                drop(gate.lock());
                Next::Done
            };
            task.start(job).unwrap();
        }
        eventually("two retries", || hanging.load(SeqCst) == 2);
        let (sender, ran) = channel();
        pool.task().start(move |_| sender.send(()).map_or(Next::Done, |()| Next::Done)).unwrap();
        ran.recv_timeout(PATIENCE).unwrap();
        assert_eq!(hanging.load(SeqCst), 2);
        assert!(pool.0.lock().threads <= 4);
        drop(closed);
        tasks.iter().for_each(Task::join);
        assert_eq!(hanging.load(SeqCst), 20);
    }
}
