//! File events on Linux, taken by the thread that waits for them.
//!
//! `notify` would pass each through a thread of its own, and cannot hear of one file in a folder but not of another.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::{Listener, POLL_WITHOUT_EVENTS, Writes};
use crate::Warning;
use crate::lock;

const ARRIVALS_AND_DEPARTURES: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);
const WRITES: WatchFlags = WatchFlags::MODIFY.union(WatchFlags::ATTRIB);

/// A source of file events. They can be lost, so look at the files now and then regardless.
pub struct FileEvents {
    inotify: OwnedFd,
    /// The file or folder of each watch.
    watched: Mutex<HashMap<i32, PathBuf>>,
}

/// Names the limit to raise, if one was reached.
fn polling(error: Errno) -> Warning {
    let cause = match error {
        Errno::NOSPC => "no inotify watch is left (raise the sysctl fs.inotify.max_user_watches)".into(),
        Errno::MFILE => "no inotify instance is left (raise the sysctl fs.inotify.max_user_instances, or else `ulimit -n`)".into(),
        other => other.to_string(),
    };
    Warning::Polling { cause }
}

impl FileEvents {
    /// The warning says why there are no events.
    pub fn new() -> Result<Self, Warning> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        Ok(Self { inotify: inotify.map_err(polling)?, watched: Mutex::default() })
    }

    /// Reports the writes of `file`, and its coming and going. Its folder has to be canonical.
    ///
    /// A watch is on a file and not on its name, so call this again after each event, and then look at the file.
    pub fn watch(&self, file: &Path, writes: Writes) -> Result<(), Warning> {
        // The lock keeps an event from being read before its watch is known.
        let mut watched = lock(&self.watched);
        let mut add = |path: &Path, flags| {
            let watch = inotify::add_watch(&self.inotify, path, flags)?;
            if watched.get(&watch).is_none_or(|known| known != path) {
                watched.insert(watch, path.to_owned());
            }
            Ok(())
        };
        add(file.parent().unwrap_or(file), ARRIVALS_AND_DEPARTURES).map_err(polling)?;
        match add(file, if writes == Writes::Next { WRITES | WatchFlags::ONESHOT } else { WRITES })
        {
            Err(Errno::NOENT) => Ok(()),
            added => added.map_err(polling),
        }
    }

    /// Waits up to `longest` for events, and passes them on. Some may be about other files in the same folders.
    pub fn wait(&self, longest: Duration, listener: Listener<'_>) {
        let mut descriptors = [PollFd::new(&self.inotify, PollFlags::IN)];
        if poll(&mut descriptors, Timespec::try_from(longest).ok().as_ref()).is_err() {
            std::thread::sleep(longest.min(POLL_WITHOUT_EVENTS));
        }
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let mut watched = lock(&self.watched);
            match (watched.get(&event.wd()), event.file_name()) {
                _ if event.events().contains(ReadFlags::IGNORED) => {
                    drop(watched.remove(&event.wd()))
                }
                (Some(folder), Some(name)) => {
                    listener(Some(&folder.join(OsStr::from_bytes(name.to_bytes()))))
                }
                // The queue's overflow has no watch.
                (file, _) => listener(file.map(PathBuf::as_path)),
            }
            if events.is_buffer_empty() {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_heard_of_as_they_come_change_and_are_replaced_and_their_neighbours_are_not() {
        let folder = tempfile::tempdir().unwrap();
        let [log, wal, other] = ["log", "wal", "other"].map(|name| folder.path().join(name));
        let write = |path: &Path| std::fs::write(path, "x").unwrap();
        write(&other);
        let events = FileEvents::new().unwrap();
        let heard = || {
            let mut paths = Vec::new();
            events.wait(Duration::ZERO, &mut |path| paths.push(path.unwrap().to_owned()));
            paths.dedup();
            paths
        };
        let heard_of = |change: &dyn Fn()| {
            events.watch(&log, Writes::Next).and(events.watch(&wal, Writes::All)).unwrap();
            change();
            heard()
        };
        assert!(heard_of(&|| write(&other)).is_empty());
        for file in [&log, &log, &log, &wal, &wal] {
            assert_eq!(heard_of(&|| write(file)), [&**file]);
        }
        assert!(heard_of(&|| std::fs::rename(&other, &wal).unwrap()).contains(&wal));
        assert_eq!(
            heard_of(&|| [&log, &wal].map(|file| write(file)).into_iter().for_each(drop)),
            [&*log, &wal]
        );
        write(&log);
        write(&wal);
        assert_eq!(heard(), [wal]);
    }

    #[test]
    fn the_warning_names_the_limit() {
        assert!(format!("{:?}", polling(Errno::MFILE)).contains("fs.inotify.max_user_instances"));
        assert!(format!("{:?}", polling(Errno::NOSPC)).contains("fs.inotify.max_user_watches"));
    }
}
