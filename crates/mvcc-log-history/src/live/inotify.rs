//! File events on Linux, taken by the thread that waits for them.
//!
//! `notify` would pass each through a thread of its own, and cannot hear of one file in a folder but not of another.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::watch::{Gathering, WITHOUT_EVENTS};

const ARRIVALS_AND_DEPARTURES: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);
const WRITES: WatchFlags = WatchFlags::MODIFY.union(WatchFlags::ATTRIB);

pub(crate) struct Events {
    inotify: OwnedFd,
    files: Vec<PathBuf>,
    gathering: Option<Gathering>,
    /// The watch on the gathered file. It ends with its first event, so that further writes wake nobody.
    gathered_watch: Option<i32>,
    /// Whether each file that exists has a watch.
    is_complete: bool,
}

impl Events {
    pub(super) fn new(files: &[&Path], gathering: Option<Gathering>) -> notify::Result<Self> {
        let start = || {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            let files = files.iter().map(std::path::absolute).collect::<io::Result<Vec<_>>>()?;
            for folder in files.iter().filter_map(|file| file.parent()) {
                inotify::add_watch(&inotify, folder, ARRIVALS_AND_DEPARTURES)?;
            }
            let mut events =
                Self { inotify, files, gathering, gathered_watch: None, is_complete: true };
            events.watch_files()?;
            io::Result::Ok(events)
        };
        start().map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::NOSPC) => notify::Error::new(notify::ErrorKind::MaxFilesWatch),
            _ => notify::Error::io(error),
        })
    }

    /// Look at the files after this: it renews the watches last, so each later write has an event.
    pub(super) fn wait(&mut self, longest: Duration) {
        let began = Instant::now();
        let mut until = began + if self.is_complete { longest } else { WITHOUT_EVENTS };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            let mut descriptors = [PollFd::new(&self.inotify, PollFlags::IN)];
            if poll(&mut descriptors, Timespec::try_from(left).ok().as_ref()).is_err() {
                std::thread::sleep(left.min(WITHOUT_EVENTS));
            }
            let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
            while let Ok(event) = events.next() {
                let is_ours = event.file_name().is_none_or(|name| {
                    let mut names = self.files.iter().filter_map(|file| file.file_name());
                    names.any(|ours| ours.as_bytes() == name.to_bytes())
                });
                match &self.gathering {
                    Some(gathering) if Some(event.wd()) == self.gathered_watch => {
                        until = until.min(began + gathering.time)
                    }
                    _ if is_ours => until = began,
                    _ => {}
                }
                if events.is_buffer_empty() {
                    break;
                }
            }
        }
        self.is_complete = self.watch_files().is_ok();
    }

    /// A watch is on a file, not on its name, and another file may have taken that.
    fn watch_files(&mut self) -> io::Result<()> {
        for (index, file) in self.files.iter().enumerate() {
            let is_gathered =
                self.gathering.as_ref().is_some_and(|gathering| gathering.file == index);
            let flags = if is_gathered { WRITES | WatchFlags::ONESHOT } else { WRITES };
            match inotify::add_watch(&self.inotify, file, flags) {
                Ok(watch) if is_gathered => self.gathered_watch = Some(watch),
                Ok(_) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A wait that no event ends would outlast the test run.
    const FOR_EVER: Duration = Duration::from_secs(3600);

    fn is_pending(events: &Events) -> bool {
        let mut descriptors = [PollFd::new(&events.inotify, PollFlags::IN)];
        poll(&mut descriptors, Some(&Timespec::default())) == Ok(1)
    }

    #[test]
    fn files_are_heard_of_as_they_come_change_and_are_replaced_and_their_neighbours_are_not() {
        let folder = tempfile::tempdir().unwrap();
        let [log, wal, other] = ["log", "wal", "other"].map(|name| folder.path().join(name));
        let write = |path: &Path| std::fs::write(path, "x").unwrap();
        write(&other);
        let gathering = Gathering { file: 0, time: Duration::ZERO };
        let mut events = Events::new(&[&log, &wal], Some(gathering)).unwrap();
        write(&other);
        assert!(!is_pending(&events));

        let replace = || std::fs::rename(&other, &wal).unwrap();
        let changes: [&dyn Fn(); 7] = [
            &|| write(&log),
            &|| write(&log),
            &|| write(&log),
            &|| write(&wal),
            &|| write(&wal),
            &replace,
            &|| write(&wal),
        ];
        for (step, change) in changes.into_iter().enumerate() {
            change();
            assert!(is_pending(&events), "step {step}");
            while is_pending(&events) {
                events.wait(Duration::from_millis(1));
            }
        }

        // A checkpoint does not wait with the log.
        events.gathering = Some(Gathering { file: 0, time: FOR_EVER });
        [&log, &wal].into_iter().for_each(|path| write(path));
        events.wait(FOR_EVER);
    }
}
