//! Waits for a source's files to change.

use std::ffi::OsString;
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use crate::Warning;

/// Events can be lost, so the files are looked at this often regardless.
const WITH_EVENTS: Duration = Duration::from_millis(100);
/// At the default threshold the last frame before a checkpoint stays readable for several times this.
const WITHOUT_EVENTS: Duration = Duration::from_millis(5);

pub(crate) enum Watch {
    Events { _watcher: RecommendedWatcher, woken: Receiver<()> },
    Poll(Duration),
}

impl Watch {
    /// The warning says why it polls, unless `poll` asked for that.
    pub(crate) fn new(files: &[&Path], poll: Option<Duration>) -> (Self, Option<Warning>) {
        match poll.map_or_else(|| Self::with_events(files), |interval| Ok(Self::Poll(interval))) {
            Ok(watch) => (watch, None),
            Err(error) => {
                (Self::Poll(WITHOUT_EVENTS), Some(Warning::Polling { cause: explain(&error) }))
            }
        }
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

    pub(crate) fn wait(&self) {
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

/// Why there are no file events, with the limit to raise.
pub(super) fn explain(error: &notify::Error) -> String {
    const TOO_MANY_OPEN_FILES: i32 = 24;
    match &error.kind {
        notify::ErrorKind::MaxFilesWatch => "no inotify watch is left (raise the sysctl fs.inotify.max_user_watches)".into(),
        notify::ErrorKind::Io(error) if error.raw_os_error() == Some(TOO_MANY_OPEN_FILES) => {
            "no inotify instance is left (raise the sysctl fs.inotify.max_user_instances, or else `ulimit -n`)".into()
        }
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_comes_with_a_warning_that_names_the_limit() {
        let exhausted = notify::Error::io(std::io::Error::from_raw_os_error(24));
        assert!(explain(&exhausted).contains("fs.inotify.max_user_instances"));
        let unwatchable = [Path::new("/no such folder/app.db")];
        assert!(matches!(
            Watch::new(&unwatchable, None),
            (Watch::Poll(_), Some(Warning::Polling { .. }))
        ));
        assert!(Watch::new(&unwatchable, Some(WITH_EVENTS)).1.is_none());
    }
}
