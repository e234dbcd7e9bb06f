//! Tells a command's keeper by when the command has to be gone.
//!
//! A process that is paused or hangs cannot end its command before its lease lapses. So it keeps sending the keeper a
//! deadline through a pipe, and the keeper kills all of the command once the last one has passed.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process::Command;
use std::sync::mpsc::channel;
use std::time::Duration;

/// Names the pipe to the keeper, which is to keep it from the command.
pub const DEADLINES_VARIABLE: &str = "MVCC_LOG_DEADLINES";

/// The sending end.
pub(crate) struct Deadlines {
    pipe: PipeWriter,
    last: Duration,
}

impl Deadlines {
    /// Has `command` inherit the pipe. Drop the other end once that has started.
    pub(crate) fn pass_to(command: &mut Command) -> io::Result<(Self, PipeReader)> {
        let (reader, writer) = io::pipe()?;
        #[cfg(unix)]
        {
            use std::os::fd::AsRawFd;
            rustix::io::fcntl_setfd(&reader, rustix::io::FdFlags::empty())?;
            rustix::io::ioctl_fionbio(&writer, true)?;
            command.env(DEADLINES_VARIABLE, format!("/dev/fd/{}", reader.as_raw_fd()));
        }
        Ok((Self { pipe: writer, last: Duration::MAX }, reader))
    }

    /// A keeper that takes none goes by the last.
    pub(crate) fn send(&mut self, left: Duration) {
        self.last = now() + left;
        let _ = self.pipe.write(&(self.last.as_micros() as u64).to_le_bytes());
    }

    pub(crate) fn has_passed(&self) -> bool {
        now() > self.last
    }
}

/// For a keeper: calls `expire` once the latest deadline has passed, or their sender has gone. It does nothing in a
/// process that was given none.
pub fn watch_deadlines(expire: impl FnOnce() + Send + 'static) -> io::Result<()> {
    /// The clock runs on while the machine sleeps, and a wait does not.
    const LONGEST_WAIT: Duration = Duration::from_millis(100);
    let Some(path) = std::env::var_os(DEADLINES_VARIABLE) else { return Ok(()) };
    let (mut pipe, (sender, deadlines)) = (File::open(path)?, channel());
    std::thread::Builder::new().spawn(move || {
        let mut micros = [0; 8];
        while pipe.read_exact(&mut micros).is_ok() {
            let _ = sender.send(Duration::from_micros(u64::from_le_bytes(micros)));
        }
        let _ = sender.send(Duration::ZERO);
    })?;
    let watch = move || {
        let mut deadline = deadlines.recv().unwrap_or_default();
        while let Some(left) = deadline.checked_sub(now()) {
            let next = deadlines.recv_timeout(left.min(LONGEST_WAIT)).ok();
            deadline = next.filter(|_| now() < deadline).unwrap_or(deadline);
        }
        expire();
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

/// A clock that all processes share, and that nobody sets.
fn now() -> Duration {
    #[cfg(unix)]
    {
        use rustix::time::{ClockId, clock_gettime};
        #[cfg(target_os = "linux")]
        let time = clock_gettime(ClockId::Boottime);
        #[cfg(not(target_os = "linux"))]
        let time = clock_gettime(ClockId::Monotonic);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
    #[cfg(not(unix))]
    Duration::ZERO
}
