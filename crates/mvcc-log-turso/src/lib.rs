//! Turso, unpatched, committing through `mvcc-log-writer`.
//!
//! Open a database with [`OpenOptions`] and use the engine's own connections as usual. Give an archive folder, and
//! history outlives checkpoints.
//!
//! # Invariants
//!
//! - Every commit, from every connection, is one portable frame that names its user tables and carries its delete
//!   keys. If a table cannot be named, the commit fails and nothing is written.
//! - With an archive, the log is cut only once its generation is durable there. Whatever the archive cannot vouch
//!   for is recorded as a break, and followed by a new base.
//! - The files are ordinary Turso files, in both directions.
//! - No descriptor of the database, its WAL or its log is closed while the database is open, since that would drop
//!   the engine's lock. The application must not open them either.
//!
//! # Example
//!
//! ```
//! use mvcc_log_turso::OpenOptions;
//!
//! let folder = tempfile::tempdir()?;
//! let history = folder.path().join("history");
//! let database = OpenOptions::new().archive(&history).open(folder.path().join("app.db"))?;
//!
//! let connection = database.connect()?;
//! connection.set_mvcc_log_meta("client".into(), Some("till-1".into()));
//! connection.execute("CREATE TABLE orders(id INTEGER PRIMARY KEY, total REAL)")?;
//! connection.execute("INSERT INTO orders VALUES(1, 19.5)")?;
//! connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")?;
//! assert_eq!(mvcc_log_archive::list(&history)?.spans[0].generations, 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod catalog;
mod claim;
mod database;
mod error;
mod file;
mod files;
mod journal;
mod options;
mod staging;
mod storage;
mod watched;

pub use database::Database;
pub use error::Error;
pub use mvcc_log_archive::ArchiveOptions;
pub use mvcc_log_crypto::{Cipher, Key};
pub use options::OpenOptions;
pub use turso_core;
