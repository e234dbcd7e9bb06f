//! Keeps a target equal to a Turso database, with each source transaction applied exactly once.
//!
//! [`replicate`] drives any [`Target`]. [`Address`] opens the built-in ones, and [`lag`] and [`diff`] report on
//! them. To test a target of your own, write transactions with a [`LogBuilder`].
//!
//! A run logs through `tracing`: rare events at `info` and each batch at `debug`, never a value, key or password.
//!
//! # Features
//!
//! SQLite is always there. `postgres`, `nats` and `kafka` each add the addresses of that scheme. They block like the
//! rest of this crate, each on a runtime of its own, so call them outside any async task.
//!
//! # Invariants
//!
//! - No file of the source is ever a target.
//! - Data and position commit together, so a run that stops at any moment loses and doubles nothing.
//! - Source transactions are batched but never split: a target only ever shows a state that the source had.
//! - A replicator takes a new epoch when it first has something to write, which fences any older one.
//! - After a missed checkpoint the target is reconciled with a snapshot in one step. A source that was rewound or
//!   replaced, another source, and a target with other data, are refused with the target untouched.
//!
//! # Example
//!
//! ```
//! use mvcc_log_cdc::Source;
//! use mvcc_log_replicate::{ReplicateOptions, SqliteTarget, replicate};
//!
//! # let database = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop.db");
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("replica.db");
//! let mut target = SqliteTarget::new(&path);
//! replicate(&Source::open(database)?, &mut target, &ReplicateOptions::new(), |event| eprintln!("{event}"))?;
//!
//! let replica = rusqlite::Connection::open(&path)?;
//! assert_eq!(replica.query_row("SELECT count(*) FROM orders", [], |row| row.get(0)), Ok(2));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod builder;
mod compare;
mod diff;
mod error;
mod event;
mod identity;
#[cfg(feature = "kafka")]
mod kafka;
mod merge;
#[cfg(feature = "nats")]
mod nats;
#[cfg(any(feature = "kafka", feature = "nats", feature = "postgres"))]
mod net;
mod origin;
#[cfg(feature = "postgres")]
mod postgres;
mod remedy;
mod run;
mod selection;
mod sqlite;
mod status;
mod steps;
mod target;

pub use address::Address;
pub use builder::{BuildError, LogBuilder};
pub use compare::{Difference, RowDifferences};
pub use diff::{DiffReport, diff};
pub use error::{ErrorKind, ReplicateError};
pub use event::{Assumption, Event};
#[cfg(feature = "kafka")]
pub use kafka::KafkaAddress;
#[cfg(feature = "nats")]
pub use nats::NatsAddress;
pub use origin::{Origin, check_source};
#[cfg(feature = "postgres")]
pub use postgres::{ColumnTypes, ColumnTypesError, OnBadValue, PostgresAddress};
pub use remedy::Remedy;
pub use run::{HEARTBEAT, Replica, ReplicateOptions, Summary, replicate};
pub use selection::Selection;
pub use sqlite::SqliteTarget;
pub use status::{Ailment, Lag, check_health, lag, record_failure};
pub use target::{Context, Heartbeat, Target, TargetProfile, TargetState, check_separate};
