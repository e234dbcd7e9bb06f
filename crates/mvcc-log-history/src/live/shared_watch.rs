//! One source of file events for any number of databases.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::watch::explain;
use crate::Warning;

/// It has to return at once, since all events come on one thread.
type Waker = Arc<dyn Fn() + Send + Sync>;
type Wakers = Arc<Mutex<HashMap<PathBuf, Waker>>>;

/// Calls back when a file may have changed. Events can be lost, so look now and then regardless.
#[derive(Default)]
pub struct SharedWatch {
    watcher: Mutex<Option<RecommendedWatcher>>,
    wakers: Wakers,
}

/// Dropping it ends the calls.
pub struct Subscription {
    wakers: Wakers,
    files: Vec<PathBuf>,
    waker: Waker,
}

impl SharedWatch {
    /// The files' folders have to be canonical. The warning says why there are no events.
    pub fn subscribe(
        &self,
        files: Vec<PathBuf>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Subscription, Warning> {
        self.try_subscribe(files, wake).map_err(|error| Warning::Polling { cause: explain(&error) })
    }

    pub(super) fn try_subscribe(
        &self,
        files: Vec<PathBuf>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> notify::Result<Subscription> {
        let waker: Waker = Arc::new(wake);
        lock(&self.wakers).extend(files.iter().map(|file| (file.clone(), waker.clone())));
        let subscription = Subscription { wakers: self.wakers.clone(), files, waker };
        self.watch(&subscription.files).map(|()| subscription)
    }

    fn watch(&self, files: &[PathBuf]) -> notify::Result<()> {
        let watcher = &mut *lock(&self.watcher);
        let watcher = match watcher {
            Some(watcher) => watcher,
            None => {
                let wakers = self.wakers.clone();
                watcher.insert(notify::recommended_watcher(move |event| pass_on(event, &wakers))?)
            }
        };
        let mut folders: Vec<_> = files.iter().filter_map(|file| file.parent()).collect();
        folders.dedup();
        folders.iter().try_for_each(|folder| watcher.watch(folder, RecursiveMode::NonRecursive))
    }
}

fn pass_on(event: notify::Result<notify::Event>, wakers: &Wakers) {
    match event {
        Ok(event) if matches!(event.kind, EventKind::Access(_)) => {}
        Ok(event) if !event.need_rescan() => {
            let wakers = lock(wakers);
            event.paths.iter().filter_map(|path| wakers.get(path)).for_each(|wake| wake());
        }
        _ => lock(wakers).values().for_each(|wake| wake()),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut wakers = lock(&self.wakers);
        for file in &self.files {
            // A later subscription may have taken the file over.
            if wakers.get(file).is_some_and(|waker| Arc::ptr_eq(waker, &self.waker)) {
                wakers.remove(file);
            }
        }
    }
}
