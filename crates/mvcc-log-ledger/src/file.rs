//! Opening a database file that must already exist.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rusqlite::{Connection, OpenFlags, ffi};
use tempfile::TempDir;

use crate::error::{Error, Result};

/// An absolute path, which SQLite cannot take for a URI or for `:memory:`.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = path.canonicalize()?;
    if !path.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file").into());
    }
    Ok(path)
}

pub(crate) fn open_writable(path: &Path) -> Result<Connection> {
    Ok(Connection::open_with_flags(resolve(path)?, OpenFlags::SQLITE_OPEN_READ_WRITE)?)
}

/// A connection that never writes to the file it was opened for.
pub(crate) struct Reader {
    pub(crate) db: Connection,
    _copy: Option<TempDir>,
}

pub(crate) fn open_read_only(path: &Path) -> Result<Reader> {
    let path = resolve(path)?;
    let db = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    match db.execute_batch("SELECT 1 FROM sqlite_schema LIMIT 0") {
        Ok(()) => Ok(Reader { db, _copy: None }),
        Err(rusqlite::Error::SqliteFailure(error, _))
            if error.extended_code.get() == ffi::SQLITE_READONLY_ROLLBACK =>
        {
            open_recovered_copy(&path)
        }
        Err(error) => Err(error.into()),
    }
}

/// A killed writer left a journal that must be rolled back before reading. That is a write, so
/// it happens in a copy.
fn open_recovered_copy(path: &Path) -> Result<Reader> {
    let mut journal = path.as_os_str().to_owned();
    journal.push("-journal");
    let stamp = || fs::metadata(&journal).and_then(|file| Ok((file.len(), file.modified()?))).ok();

    let folder = TempDir::new()?;
    let copy = folder.path().join("copy");
    let before = stamp();
    let copied =
        fs::copy(&journal, folder.path().join("copy-journal")).and_then(|_| fs::copy(path, &copy));
    if before.is_none() || before != stamp() {
        return Err(Error::Busy);
    }
    copied?;
    Ok(Reader { db: open_writable(&copy)?, _copy: Some(folder) })
}
