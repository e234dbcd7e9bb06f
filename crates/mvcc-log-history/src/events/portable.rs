//! File events on systems other than Linux, which come by the folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::{Listener, Writes};
use crate::Warning;
use crate::lock;

/// A source of file events. They can be lost, so look at the files now and then regardless.
pub struct FileEvents {
    /// The watcher, and the folders that it has.
    watching: Mutex<(RecommendedWatcher, HashSet<PathBuf>)>,
    events: Mutex<Receiver<notify::Result<Event>>>,
}

fn polling(error: notify::Error) -> Warning {
    Warning::Polling { cause: error.to_string() }
}

impl FileEvents {
    /// The warning says why there are no events.
    pub fn new() -> Result<Self, Warning> {
        let (sender, events) = channel();
        let watcher = notify::recommended_watcher(sender).map_err(polling)?;
        Ok(Self { watching: Mutex::new((watcher, HashSet::new())), events: Mutex::new(events) })
    }

    /// Reports the writes of `file`, and its coming and going. Its folder has to be canonical.
    pub fn watch(&self, file: &Path, _: Writes) -> Result<(), Warning> {
        let (watcher, folders) = &mut *lock(&self.watching);
        if let Some(folder) = file.parent().filter(|folder| !folders.contains(*folder)) {
            watcher.watch(folder, RecursiveMode::NonRecursive).map_err(polling)?;
            folders.insert(folder.to_owned());
        }
        Ok(())
    }

    /// Waits up to `longest` for events, and passes them on.
    pub fn wait(&self, longest: Duration, listener: Listener<'_>) {
        let events = lock(&self.events);
        for event in events.recv_timeout(longest).into_iter().chain(events.try_iter()) {
            match event {
                Ok(event) if matches!(event.kind, EventKind::Access(_)) => {}
                Ok(event) if !event.need_rescan() => {
                    event.paths.iter().for_each(|path| listener(Some(path)))
                }
                _ => listener(None),
            }
        }
    }
}
