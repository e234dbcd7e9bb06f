//! Logs that outlive their database.
//!
//! A [`Backup`] keeps a live database's history in an archive from outside its process, and an [`ArchiveWriter`] from
//! inside. [`restore`] writes the database as it was at any commit, [`list`] says what there is, and [`prune`] drops
//! the old. A [`Follower`] keeps a restored database up to date, a [`Standby`] does so until the archive is free, and a
//! [`Copier`] keeps a second copy. [`convert`] rewrites any source's log as a portable one that needs no database beside it.
//!
//! # Invariants
//!
//! - A file appears whole and durable, or not at all.
//! - The source is never written.
//! - A generation links to the one before only if no change was lost between them. Otherwise there is a break.
//! - A restored database is the page image and log that the engine had, or there is an error.
//! - One writer stores at a time, and a position means one state for ever.
//! - Pruning keeps a base that is known to restore, and everything after it.
//! - What was encrypted stays encrypted, unless the caller asks otherwise.
//!
//! # Example
//!
//! ```
//! use mvcc_log_archive::{ConvertOptions, convert};
//! use mvcc_log_cdc::{Source, StreamOptions};
//!
//! # let stock_database = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/stock.db");
//! let folder = tempfile::tempdir()?;
//! let out = folder.path().join("portable.db-log");
//! let report = convert(&Source::open(stock_database)?, StreamOptions::new(), &out, &ConvertOptions::new())?;
//! assert_eq!(report.transactions, 8);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backup;
mod claim;
mod clock;
mod convert;
mod copy;
mod error;
mod lease;
mod list;
mod live;
mod merge;
mod parallel;
mod prune;
mod recorder;
mod restore;
mod staged;
mod staging;
mod standby;
mod writer;

pub use backup::{
    Backup, BackupEvent, BackupMode, BackupOptions, BackupReport, BackupStatus, Chores, Outlook,
    Pause, Wake, is_blank, missing_database, report_damage,
};
pub use clock::Clock;
pub use convert::{ConvertOptions, ConvertReport, Encryption, convert};
pub use copy::{Copier, CopyReport, rekey};
pub use error::ArchiveError;
pub use lease::{Holder, LONGEST_LEASE, Pulses, SHORTEST_LEASE};
pub use list::{
    Forked, Listing, Span, complete_at, exists, find_archives, folders_in, list, list_sealed,
};
pub use live::LiveFiles;
pub use mvcc_log_store::Location;
#[doc(hidden)]
pub use parallel::in_parallel;
pub use prune::{PruneOptions, PruneReport, prune};
pub use restore::{
    Follower, Kept, RestoreOptions, RestoreReport, RestoreTo, Unarchived, position_at, restore,
};
pub use standby::{FleetLease, Standby};
pub use writer::{ArchiveOptions, ArchiveWriter};

/// A number that no other process comes to. It is no secret.
fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::time::SystemTime::now())
}
