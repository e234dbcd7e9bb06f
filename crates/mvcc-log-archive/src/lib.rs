//! Logs that outlive their database.
//!
//! A [`Backup`] keeps a live database's history in an archive from outside its process, and an [`ArchiveWriter`] from
//! inside. [`restore`] writes the database as it was at any commit, [`list`] says what there is, and [`prune`] drops
//! the old. [`convert`] rewrites any source's log as a portable one that needs no database beside it.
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
mod error;
mod lease;
mod list;
mod live;
mod merge;
mod prune;
mod recorder;
mod restore;
mod staged;
mod staging;
mod writer;

pub use backup::{
    Backup, BackupEvent, BackupMode, BackupOptions, BackupReport, BackupStatus, Chores, Outlook,
    Pause, Wake, report_damage,
};
pub use clock::Clock;
pub use convert::{ConvertOptions, ConvertReport, Encryption, convert};
pub use error::ArchiveError;
pub use lease::{LONGEST_LEASE, Pulses, SHORTEST_LEASE};
pub use list::{Forked, Listing, Span, complete_at, exists, list};
pub use live::LiveFiles;
pub use mvcc_log_store::Location;
pub use prune::{PruneOptions, PruneReport, prune};
pub use restore::{RestoreOptions, RestoreReport, RestoreTo, position_at, restore};
pub use writer::{ArchiveOptions, ArchiveWriter};

/// A number that no other process comes to. It is no secret.
fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::time::SystemTime::now())
}
