//! Lets one thread wait for a source's files to change.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::Warning;
use crate::events::{FileEvents, POLL_WITHOUT_EVENTS, Writes, in_canonical_folder};

/// Events can be lost, so the files are looked at this often regardless.
const POLL_WITH_EVENTS: Duration = Duration::from_millis(100);

pub(crate) struct Watch {
    events: Option<FileEvents>,
    files: Vec<PathBuf>,
    longest_wait: Duration,
}

impl Watch {
    /// The warning says why it polls, unless `poll` asked for that.
    pub(crate) fn new(files: &[&Path], poll: Option<Duration>) -> (Self, Option<Warning>) {
        let files = files.iter().map(|file| in_canonical_folder(file)).collect();
        let (events, warning) = match poll.is_none().then(FileEvents::new).transpose() {
            Ok(events) => (events, None),
            Err(warning) => (None, Some(warning)),
        };
        let mut watch = Self { events, files, longest_wait: poll.unwrap_or(POLL_WITHOUT_EVENTS) };
        let warning = warning.or_else(|| watch.renew());
        (watch, warning)
    }

    /// Look at the files after this: it renews the watches last, so each later write has an event.
    pub(crate) fn wait(&mut self) {
        let Some(events) = &self.events else { return std::thread::sleep(self.longest_wait) };
        let (until, mut has_changed) = (Instant::now() + self.longest_wait, false);
        while !has_changed && let Some(left) = until.checked_duration_since(Instant::now()) {
            events.wait(left, &mut |path| {
                has_changed |= path.is_none_or(|path| self.files.iter().any(|ours| ours == path));
            });
        }
        self.renew();
    }

    fn renew(&mut self) -> Option<Warning> {
        let events = self.events.as_ref()?;
        let warning = self.files.iter().try_for_each(|file| events.watch(file, Writes::All)).err();
        self.longest_wait = if warning.is_some() { POLL_WITHOUT_EVENTS } else { POLL_WITH_EVENTS };
        warning
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_comes_with_a_warning_unless_it_was_asked_for() {
        let unwatchable = [Path::new("/no such folder/app.db")];
        let (watch, warning) = Watch::new(&unwatchable, None);
        assert!(matches!(warning, Some(Warning::Polling { .. })));
        assert_eq!(watch.longest_wait, POLL_WITHOUT_EVENTS);
        assert!(Watch::new(&unwatchable, Some(POLL_WITH_EVENTS)).1.is_none());
    }
}
