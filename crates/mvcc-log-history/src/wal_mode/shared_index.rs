//! SQLite's `-shm` file: how much of the WAL its processes count as committed, and a reader's locks.
//!
//! Turso has no such file. Nothing here writes, or takes a lock that an ordinary reader would not.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mvcc_log_reader::ReadAt;

/// Each process that has the file open holds a shared lock here. The next one to find none starts the file anew.
const IN_USE: (i64, i64) = (128, 1);
/// The last of the readers' locks. While one is held the WAL does not begin anew, and writers go on at its end.
const READER: (i64, i64) = (127, 1);
/// In the database file. It keeps the last connection from removing the WAL as it closes.
const SHARED: (i64, i64) = ((1 << 30) + 2, 510);
/// As a reader's mark, this keeps no checkpoint from any frame.
const NO_MARK: u32 = u32::MAX;
/// Checkpoints begin at 1,000 frames by default, and the WAL has to be free to begin anew then.
const LOCKED_FRAMES: u32 = 500;
/// The locks outlast the application's connections by this long, for one that connects anew for each request. Kept for
/// good, they would fail a program that wants the database to itself.
const TIME_ALONE: Duration = Duration::from_secs(1);

pub(super) struct SharedIndex {
    database: PathBuf,
    path: PathBuf,
    /// The database and this file, while they are locked.
    locked: Option<[File; 2]>,
    is_reader: bool,
    /// When another process was last known to use the file, and the WAL's salts and length then.
    used: Option<(Instant, (u64, u32))>,
}

/// What the file says.
pub(super) struct Published {
    pub(super) salts: u64,
    pub(super) frames: u32,
    checkpointed: u32,
    mark: u32,
}

impl SharedIndex {
    pub(super) fn of(database: &Path) -> Self {
        let mut path = database.as_os_str().to_owned();
        path.push("-shm");
        Self {
            database: database.to_owned(),
            path: path.into(),
            locked: None,
            is_reader: false,
            used: None,
        }
    }

    /// `None` unless a process uses the file. Then every commit in the WAL counts, since the next process recovers it.
    pub(super) fn read(&self) -> Option<Published> {
        let mut bytes = [0; 120];
        match &self.locked {
            Some([_, file]) => file.read_fully_at(&mut bytes, 0).ok()?,
            None => self.open_if_in_use()?.read_fully_at(&mut bytes, 0).ok()?,
        };
        let word = |at: usize| u32::from_ne_bytes(bytes.as_chunks().0[at / 4]);
        // The header is there twice, and the second is written first.
        Some(Published {
            salts: u64::from_be_bytes(bytes.as_chunks().0[4]),
            frames: word(16),
            checkpointed: word(96),
            mark: word(116),
        })
    }

    /// Takes or drops the locks. The WAL is free to begin anew once it is long, or checkpointed and `is_settled`.
    pub(super) fn keep_locks(&mut self, may_lock: bool, is_settled: bool) {
        if !may_lock {
            (self.locked, self.is_reader) = (None, false);
            return;
        }
        self.locked = self.locked.take().or_else(|| self.lock());
        let (Some([_, file]), Some(now)) = (&self.locked, self.read()) else { return };
        let state = (now.salts, now.frames);
        match self.used.filter(|&(_, then)| then == state && !locks::is_taken(file, IN_USE)) {
            Some((at, _)) if at.elapsed() > TIME_ALONE => {
                return self.keep_locks(false, is_settled);
            }
            Some(_) => {}
            None => self.used = Some((Instant::now(), state)),
        }
        let wants = now.frames < LOCKED_FRAMES
            && now.mark == NO_MARK
            && !(now.checkpointed > 0 && is_settled);
        if wants != self.is_reader && locks::share(file, READER, wants) {
            self.is_reader = wants;
        }
    }

    fn open_if_in_use(&self) -> Option<File> {
        File::open(&self.path).ok().filter(|file| locks::is_taken(file, IN_USE))
    }

    /// Only while a process uses the file: one that is left from before a crash must not be kept alive.
    fn lock(&self) -> Option<[File; 2]> {
        let file = self.open_if_in_use()?;
        let (database, mut header) = (File::open(&self.database).ok()?, [0; 100]);
        // Turso cannot open a database that has any lock, so one that SQLite has only read gets none.
        database.read_fully_at(&mut header, 0).ok().filter(|_| super::is_by_sqlite(&header))?;
        let is_locked = locks::share(&database, SHARED, true) && locks::share(&file, IN_USE, true);
        (is_locked && locks::is_taken(&file, IN_USE)).then_some([database, file])
    }
}

/// Locks that belong to a descriptor, so that closing another one of the same file does not drop them.
#[cfg(target_os = "linux")]
mod locks {
    use std::fs::File;

    use nix::fcntl::{FcntlArg, fcntl};
    use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, SEEK_SET, c_int, flock};

    fn on(kind: c_int, (l_start, l_len): (i64, i64)) -> flock {
        flock { l_type: kind as _, l_whence: SEEK_SET as _, l_start, l_len, l_pid: 0 }
    }

    /// Whether another has a lock there.
    pub(super) fn is_taken(file: &File, range: (i64, i64)) -> bool {
        let mut lock = on(F_WRLCK, range);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && c_int::from(lock.l_type) != F_UNLCK
    }

    pub(super) fn share(file: &File, range: (i64, i64), is_on: bool) -> bool {
        fcntl(file, FcntlArg::F_OFD_SETLK(&on(if is_on { F_RDLCK } else { F_UNLCK }, range)))
            .is_ok()
    }
}

#[cfg(not(target_os = "linux"))]
mod locks {
    pub(super) fn is_taken(_: &std::fs::File, _: (i64, i64)) -> bool {
        false
    }

    pub(super) fn share(_: &std::fs::File, _: (i64, i64), _: bool) -> bool {
        false
    }
}
