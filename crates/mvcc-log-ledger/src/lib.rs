//! Idempotent commits inside the caller's SQLite transaction.
//!
//! A writer that may be retried records each commit in a [`Ledger`], in the same transaction as
//! its data, and writes the data only when the answer is [`Outcome::New`].
//!
//! ```
//! use mvcc_log_ledger::{Incarnation, Json, Ledger, Outcome, Submission};
//! use rusqlite::{Connection, TransactionBehavior::Immediate};
//!
//! let mut db = Connection::open_in_memory()?;
//! db.execute("CREATE TABLE payments(cents)", [])?;
//! let ledger = Ledger::open(&db, "payments_ledger")?;
//!
//! let tx = db.transaction_with_behavior(Immediate)?;
//! let binding = ledger.take_epoch(&tx, &Json::string("till-1"), Incarnation(1))?;
//! tx.commit()?;
//!
//! for _attempt in 0..2 {
//!     let tx = db.transaction_with_behavior(Immediate)?;
//!     match ledger.commit(&tx, &Submission::new(&binding, "payment-17", "sha256:5e1f"))? {
//!         Outcome::New(_) => _ = tx.execute("INSERT INTO payments VALUES(1950)", [])?,
//!         Outcome::Replay(original) => assert_eq!(original.sequence(), 1),
//!         refused => return Err(format!("{refused:?}").into()),
//!     }
//!     tx.commit()?;
//! }
//! assert_eq!(db.query_row("SELECT count(*) FROM payments", [], |row| row.get(0)), Ok(1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Records are *narrow*: receipts and scopes are rebuilt from the row, not stored. A table in the
//! older *wide* shape answers as it is, and [`migrate`] or [`Migration`] moves its rows while
//! commits go on. [`check`] validates and measures either shape.
//!
//! # Invariants
//!
//! - A record that cannot be read is corrupt, never absent.
//! - A record is deleted only when its epoch is superseded, because only then is it unreachable.
//! - A receipt, scope and shard come back byte for byte.
//! - Opening, a commit and a migration step each read a bounded number of records. A shard's first
//!   commit and a migration step also count the shards.
//! - The name of every table and index that a ledger creates starts with the ledger's name.

mod binding;
mod check;
mod checkpoint;
mod error;
mod file;
mod json;
mod ledger;
mod migrate;
mod migration;
mod narrow;
mod receipt;
mod record;
mod schema;
mod scope;
mod shape;
mod sql;
mod submission;
mod wide;

pub use binding::{Binding, Epoch, Incarnation};
pub use check::{CheckReport, check};
pub use checkpoint::Checkpoint;
pub use error::{CorruptRow, Error, Obstacle};
pub use json::Json;
pub use ledger::{Ledger, Outcome};
pub use migrate::{MigrateOptions, Progress, migrate};
pub use migration::{Migration, MigrationReport};
pub use record::Record;
pub use shape::Shape;
pub use submission::Submission;
