//! Databases in WAL mode, of Turso or of SQLite, which have no log of rows.
//!
//! A backup stores each commit as a **page frame**: a frame of the usual log whose ops are the pages that it wrote. So
//! positions, times and all upkeep of an archive are the same in both modes, and a restore needs no schema. For a
//! consumer, `rows` turns each page frame into a portable one that stands at the same position.

mod commits;
mod delta;
mod live;
mod pages;
mod replay;
pub(crate) mod rows;
mod shared_index;
mod tailer;

use std::fs::File;
use std::path::Path;

use mvcc_log_reader::ReadAt;

pub use self::commits::WalPlace;
pub(crate) use self::live::copy;
pub use self::live::{WalDatabase, check_structure};
pub use self::pages::PageRun;
pub use self::replay::{GenerationEnd, Replay};
pub(crate) use self::tailer::PageTailer;
pub use self::tailer::{PagedGeneration, WalPause};

/// Whether the header of the database file at `path` says WAL mode.
pub fn is_in_wal_mode(path: &Path) -> bool {
    let mut start = [0; 20];
    File::open(path).and_then(|file| file.read_fully_at(&mut start, 0)).is_ok()
        && says_wal_mode(&start)
}

pub(crate) fn says_wal_mode(first_page: &[u8]) -> bool {
    first_page.get(18..20) == Some(&[2, 2])
}

/// Whether SQLite was the last to write this header. Turso puts its version where SQLite repeats its count of changes.
pub(crate) fn is_by_sqlite(first_page: &[u8]) -> bool {
    use crate::database::wal::word;
    word(first_page, 92) != word(first_page, 96)
}
