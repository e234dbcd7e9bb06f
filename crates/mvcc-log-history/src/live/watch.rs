//! Waits for a source's files to change.

use std::ffi::OsString;
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};

/// Events can be lost, so the files are looked at this often regardless.
const WITH_EVENTS: Duration = Duration::from_millis(100);
/// At the default threshold the last frame before a checkpoint stays readable for several times this.
const WITHOUT_EVENTS: Duration = Duration::from_millis(5);

pub(super) enum Watch {
    Events { _watcher: RecommendedWatcher, woken: Receiver<()> },
    Poll(Duration),
}

impl Watch {
    pub(super) fn new(files: &[&Path], poll: Option<Duration>) -> Self {
        if let Some(interval) = poll {
            return Self::Poll(interval);
        }
        Self::with_events(files).unwrap_or_else(|error| {
            tracing::debug!(%error, "no file events, so polling");
            Self::Poll(WITHOUT_EVENTS)
        })
    }

    /// Watches the folders, since the files come and go.
    fn with_events(files: &[&Path]) -> notify::Result<Self> {
        let names: Vec<OsString> =
            files.iter().filter_map(|file| file.file_name()).map(OsString::from).collect();
        let (wake, woken) = sync_channel(1);
        let mut watcher =
            notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
                let is_ours = |path: &Path| {
                    path.file_name().is_some_and(|name| names.iter().any(|ours| ours == name))
                };
                let matters = event.map_or(true, |event| {
                    !matches!(event.kind, EventKind::Access(_))
                        && (event.need_rescan() || event.paths.iter().any(|path| is_ours(path)))
                });
                if matters {
                    // A full channel means that a wake-up is on its way already.
                    let _ = wake.try_send(());
                }
            })?;
        for file in files {
            let file = std::path::absolute(file)?;
            watcher.watch(file.parent().unwrap_or(&file), RecursiveMode::NonRecursive)?;
        }
        Ok(Self::Events { _watcher: watcher, woken })
    }

    pub(super) fn wait(&self) {
        match self {
            Self::Events { woken, .. } => {
                if woken.recv_timeout(WITH_EVENTS)
                    == Err(std::sync::mpsc::RecvTimeoutError::Disconnected)
                {
                    std::thread::sleep(WITHOUT_EVENTS);
                }
            }
            Self::Poll(interval) => std::thread::sleep(*interval),
        }
    }
}
