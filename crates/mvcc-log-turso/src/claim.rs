//! Keeps one process from opening a database twice. The second open would share the first one's `fcntl` locks, and
//! drop them on closing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use turso_core::{LimboError, MemoryIO, OpenFlags, SqliteDialect};

use crate::Error;

/// The open databases, by the path of their log: `app.db` and `app.sqlite` share one.
static OPEN_LOGS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// The right to open a database's files. Drop it after them.
pub(crate) struct Claim {
    log_path: PathBuf,
}

impl Claim {
    pub(crate) fn take(path: &str) -> Result<Self, Error> {
        let log_path = canonical(Path::new(path))?.with_extension("db-log");
        let mut open = OPEN_LOGS.lock().unwrap_or_else(PoisonError::into_inner);
        if engine_has_open(path) || !open.insert(log_path.clone()) {
            return Err(Error::AlreadyOpen { path: path.into() });
        }
        Ok(Self { log_path })
    }

    pub(crate) fn log_path(&self) -> &Path {
        &self.log_path
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        OPEN_LOGS.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.log_path);
    }
}

/// The engine looks in its registry before it asks the I/O layer for the file, and an empty layer has none.
fn engine_has_open(path: &str) -> bool {
    let options = turso_core::OpenOptions::new(Arc::new(SqliteDialect)).flags(OpenFlags::ReadOnly);
    let found = turso_core::Database::open(Arc::new(MemoryIO::new()), path, options);
    matches!(found, Ok(_) | Err(LimboError::InvalidArgument(_)))
}

/// The canonical path of a file that need not exist yet.
fn canonical(path: &Path) -> Result<PathBuf, Error> {
    if let Ok(existing) = path.canonicalize() {
        return Ok(existing);
    }
    let absolute = std::path::absolute(path).map_err(Error::io(path))?;
    match (absolute.parent(), absolute.file_name()) {
        (Some(folder), Some(name)) if !absolute.is_symlink() => {
            Ok(folder.canonicalize().map_err(Error::io(folder))?.join(name))
        }
        _ => Err(Error::refused(path, "it leads to no file; give the database's own path")),
    }
}
