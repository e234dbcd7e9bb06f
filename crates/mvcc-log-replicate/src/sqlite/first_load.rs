//! The first transaction of a new file, which may be as large as the source.
//!
//! In WAL mode each page would be on the disk twice. A rollback journal keeps only pages that were there before, and
//! a new file has none, so the first load uses one. The file goes into WAL mode after its commit.

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode};

/// How long a connection waits for another's lock.
pub(super) const LOCK_WAIT: Duration = Duration::from_secs(5);
const LOCK_RETRY: Duration = Duration::from_millis(2);
/// A view that exists from the first commit until the file is in WAL mode, so the next run finishes the switch after
/// a crash. Once it is gone, the mode is the user's choice.
const MARK: &str = "_mvcc_log_first_load";

/// Sets the page size of a new file, and returns whether the file is new. If so, [`mark`] it before the commit.
pub(super) fn prepare(db: &Connection) -> rusqlite::Result<bool> {
    if db.query_row("PRAGMA page_count", [], |row| row.get::<_, i64>(0))? > 0 {
        return Ok(false);
    }
    // Twice the usual page halves the system calls of a large batch, and a small one still writes little.
    db.execute_batch("PRAGMA page_size = 8192").map(|()| true)
}

pub(super) fn mark(db: &Connection) -> rusqlite::Result<()> {
    db.execute_batch(&format!("CREATE VIEW IF NOT EXISTS {MARK} AS SELECT 1"))
}

/// Puts a marked file in WAL mode, which lets others read while we write.
pub(super) fn finish(db: &Connection) -> rusqlite::Result<()> {
    let deadline = Instant::now() + LOCK_WAIT;
    while db.prepare("SELECT 1 FROM sqlite_schema WHERE name = ?")?.exists([MARK])? {
        match db.execute_batch(&format!("PRAGMA journal_mode = WAL; DROP VIEW IF EXISTS {MARK}")) {
            // The switch asks for the write lock while it holds a read lock. Waiting could deadlock then, so SQLite
            // skips the busy timeout and fails at once if another replicator is writing.
            Err(error) if is_busy(&error) && Instant::now() < deadline => {
                std::thread::sleep(LOCK_RETRY);
            }
            done => return done,
        }
    }
    Ok(())
}

/// Whether another connection's first load keeps readers out. Nothing is committed then.
pub(super) fn is_under_way(db: &Connection) -> rusqlite::Result<bool> {
    // Bytes 16 to 19 of a journal count the pages that the file had before.
    let mut header = [0; 20];
    let Some(path) = db.path() else { return Ok(false) };
    let read =
        File::open(format!("{path}-journal")).and_then(|mut file| file.read_exact(&mut header));
    if read.is_err() || header[16..] != [0; 4] {
        return Ok(false);
    }
    db.busy_timeout(Duration::ZERO)?;
    let probe = db.query_row("PRAGMA schema_version", [], |_| Ok(()));
    db.busy_timeout(LOCK_WAIT)?;
    Ok(probe.is_err_and(|error| is_busy(&error)))
}

fn is_busy(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}
