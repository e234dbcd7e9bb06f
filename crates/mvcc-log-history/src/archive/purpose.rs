//! The note by which a backup knows that a database is behind its archive on purpose.
//!
//! It is an extended attribute of the file, which goes where the file is moved. A file system without those gets a hidden
//! file beside it. The note counts only while the archive ends where the restore found it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use mvcc_log_format::CommitTs;
use mvcc_log_store::{Folder, Store, present};
use serde::{Deserialize, Serialize};

use super::note::{decode, encode};
use super::{Fork, Index, Point};

#[cfg(any(target_os = "linux", target_os = "macos"))]
const ATTRIBUTE: &str = "user.mvcc-log.restored";

/// Where a restore has gone back from.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Purpose {
    end: End,
    /// What it went back to.
    pub fork: Fork,
}

/// Where an archive ends, as far as that matters to one who goes back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct End {
    archive: Option<u64>,
    timeline: u64,
    highest: u64,
    is_restorable: bool,
}

impl End {
    fn of(index: &Index) -> Option<Self> {
        let newest = index.generations.last()?;
        Some(Self {
            archive: index.id(),
            timeline: index.lineage.map_or(1, |lineage| lineage.timeline),
            highest: newest.highest.0.max(index.head().map_or(0, |head| head.highest)),
            is_restorable: index.has_image(newest) && index.damage_at_end.is_none(),
        })
    }
}

impl Purpose {
    /// `None` if the point is the archive's end.
    pub fn of(index: &Index, point: Point) -> Option<Self> {
        let (generation, newest) = (index.get(point.sequence)?, index.generations.last()?);
        let commit = Some(point.position.commit_ts().0);
        let is_end = index.damage_at_end.is_none()
            && point == Point { sequence: newest.sequence(), position: newest.last_position() };
        let purpose =
            Self { end: End::of(index)?, fork: Fork { parent: generation.timeline(), commit } };
        (!is_end).then_some(purpose)
    }

    /// The note of a database, if it has one.
    pub fn read(database: &Path) -> Option<Self> {
        let database = database.canonicalize().ok()?;
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        {
            let mut note = [0; 512];
            if let Ok(len) = rustix::fs::getxattr(&database, ATTRIBUTE, &mut note[..]) {
                return decode(&note[..len]);
            }
        }
        let beside = file_beside(&database);
        decode(&Folder::at(beside.parent()?).read_short(beside.file_name()?.to_str()?).ok()??.bytes)
    }

    /// The timeline that the archive was on.
    pub fn timeline(&self) -> u64 {
        self.end.timeline
    }

    /// Whether a commit with this timestamp was left behind. The engine gives those timestamps out again.
    pub(crate) fn has_abandoned(&self, CommitTs(commit): CommitTs) -> bool {
        self.fork.commit < Some(commit) && commit <= self.end.highest
    }

    /// Whether the archive still ends where the restore found it.
    pub fn holds_for(&self, index: &Index) -> bool {
        End::of(index) == Some(self.end)
    }

    /// Notes it, or that there is none, for the file that is about to get the name `database`.
    pub fn write(purpose: Option<Self>, file: &File, database: &Path) -> io::Result<()> {
        present(fs::remove_file(file_beside(database)))?;
        let Some(note) = purpose.as_ref().map(encode) else { return Ok(()) };
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        if rustix::fs::fsetxattr(file, ATTRIBUTE, &note, rustix::fs::XattrFlags::empty()).is_ok() {
            return Ok(());
        }
        fs::write(file_beside(database), note)
    }
}

fn file_beside(database: &Path) -> PathBuf {
    database
        .with_file_name(format!(".{}-restored", database.file_name().unwrap_or_default().display()))
}
