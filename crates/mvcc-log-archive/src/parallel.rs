//! Work on many archives at once. Most of it is waiting for a store or a disk.

use std::sync::Mutex;

use mvcc_log_history::lock;

const THREADS: usize = 16;

/// The outcomes, in the order of the items.
pub fn in_parallel<I, R: Send>(items: I, work: impl Fn(I::Item) -> R + Sync) -> Vec<R>
where
    I: IntoIterator<IntoIter: ExactSizeIterator + Send>,
{
    let items = items.into_iter();
    let helpers = items.len().min(THREADS).saturating_sub(1);
    let (waiting, done) = (Mutex::new(items.enumerate()), Mutex::new(Vec::new()));
    let next = || lock(&waiting).next();
    let run = || {
        while let Some((place, item)) = next() {
            let outcome = work(item);
            lock(&done).push((place, outcome));
        }
    };
    std::thread::scope(|scope| {
        // Without a helper, the others only take longer.
        (0..helpers).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, run)));
        run();
    });
    let mut done = std::mem::take(&mut *lock(&done));
    done.sort_unstable_by_key(|&(place, _)| place);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}
