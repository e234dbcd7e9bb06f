//! Logs that outlive their database.
//!
//! [`convert`] rewrites any source's log as a portable one that needs no database beside it. An
//! [`ArchiveWriter`] keeps each generation of an engine's log in a folder, and [`prune`] drops the old ones.
//!
//! # Invariants
//!
//! - A file appears whole and durable, or not at all.
//! - The source is never written.
//! - A generation links to the one before only if no change was lost between them. Otherwise it has a base.
//! - Pruning keeps a base and everything after it.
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

mod convert;
mod error;
#[allow(dead_code)]
mod hold;
mod live;
mod parts;
mod prune;
mod staged;
mod writer;

pub use convert::{ConvertOptions, ConvertReport, Encryption, convert};
pub use error::ArchiveError;
pub use live::LiveFiles;
pub use prune::{PruneOptions, PruneReport, prune};
pub use writer::{ArchiveOptions, ArchiveWriter};
