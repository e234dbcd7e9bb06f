//! Reads a replica in a folder that cannot be written.
//!
//! SQLite needs a `-shm` file to lock a database in WAL mode, and cannot make one there. So this reads with no lock,
//! and checks afterwards that no writer came through another mount.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::fault::unreachable_path;
use super::with_suffix;
use crate::ErrorKind;
use crate::error::Fault;

/// The length and time of the file, its WAL and its journal.
type Stamps = [Option<(u64, Option<SystemTime>)>; 3];

pub(super) struct Unlocked {
    db: Connection,
    path: PathBuf,
    before: Stamps,
}

pub(super) fn is_cause_of(fault: &Fault) -> bool {
    let code = fault.sqlite_error().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly))
}

fn stamps(path: &Path) -> Stamps {
    ["", "-wal", "-journal"].map(|suffix| {
        let file = with_suffix(path, suffix).metadata().ok().filter(|file| file.len() > 0)?;
        Some((file.len(), file.modified().ok()))
    })
}

impl Unlocked {
    pub(super) fn open(path: &Path) -> Result<Self, Fault> {
        let path = path.canonicalize().map_err(unreachable_path)?;
        let before = stamps(&path);
        // `immutable` would overlook a WAL or a journal. An exclusive reader keeps the WAL's index in memory.
        let how = if before[1..] == [None, None] { "immutable=1" } else { "vfs=unix-none" };
        let name = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let db = Connection::open_with_flags(format!("file:{name}?{how}"), flags)?;
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        Ok(Self { db, path, before })
    }

    pub(super) fn read<T>(
        &self,
        read: impl FnOnce(&Connection) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let outcome = read(&self.db);
        if stamps(&self.path) == self.before {
            return outcome;
        }
        let cause = "it was written while it was read, and cannot be locked in a read-only folder";
        Err(Fault::new(ErrorKind::Unavailable, cause).advise("run again"))
    }
}
