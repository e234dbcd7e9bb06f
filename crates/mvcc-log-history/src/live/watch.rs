//! Waits for a source's files to change.

use std::path::Path;
use std::time::Duration;

#[cfg(target_os = "linux")]
use super::inotify::Events;
use crate::Warning;

/// Events can be lost, so the files are looked at this often regardless.
const WITH_EVENTS: Duration = Duration::from_millis(100);
/// At the default threshold the last frame before a checkpoint stays readable for several times this.
pub(super) const WITHOUT_EVENTS: Duration = Duration::from_millis(5);

pub(crate) enum Watch {
    Events(Events),
    Poll(Duration),
}

/// Writes to one of the files may go unreported until a wait has lasted so long.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) struct Gathering {
    /// Its index.
    pub(super) file: usize,
    pub(super) time: Duration,
}

impl Watch {
    /// The warning says why it polls, unless `poll` asked for that.
    pub(crate) fn new(
        files: &[&Path],
        gathering: Option<Gathering>,
        poll: Option<Duration>,
    ) -> (Self, Option<Warning>) {
        if let Some(interval) = poll {
            return (Self::Poll(interval), None);
        }
        match Events::new(files, gathering) {
            Ok(events) => (Self::Events(events), None),
            Err(error) => {
                (Self::Poll(WITHOUT_EVENTS), Some(Warning::Polling { cause: explain(&error) }))
            }
        }
    }

    pub(crate) fn wait(&mut self) {
        match self {
            Self::Events(events) => events.wait(WITH_EVENTS),
            Self::Poll(interval) => std::thread::sleep(*interval),
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) struct Events {
    _subscription: (super::Subscription, super::SharedWatch),
    woken: std::sync::mpsc::Receiver<()>,
}

#[cfg(not(target_os = "linux"))]
impl Events {
    fn new(files: &[&Path], _: Option<Gathering>) -> notify::Result<Self> {
        let in_canonical_folder = |file: &&Path| {
            let file = std::path::absolute(file)?;
            let folder = file.parent().unwrap_or(&file).canonicalize()?;
            Ok(folder.join(file.file_name().unwrap_or_default()))
        };
        let files = files.iter().map(in_canonical_folder).collect::<std::io::Result<_>>()?;
        let (watch, (wake, woken)) =
            (super::SharedWatch::default(), std::sync::mpsc::sync_channel(1));
        // A full channel means that a wake-up is on its way already.
        let subscription =
            watch.try_subscribe(files, move || wake.try_send(()).unwrap_or_default())?;
        Ok(Self { _subscription: (subscription, watch), woken })
    }

    fn wait(&mut self, longest: Duration) {
        self.woken.recv_timeout(longest).unwrap_or_default();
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
            Watch::new(&unwatchable, None, None),
            (Watch::Poll(_), Some(Warning::Polling { .. }))
        ));
        assert!(Watch::new(&unwatchable, None, Some(WITH_EVENTS)).1.is_none());
    }
}
