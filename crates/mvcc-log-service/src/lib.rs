//! Drives the two jobs, [`Backup`](mvcc_log_archive::Backup) and [`Replica`](mvcc_log_replicate::Replica): it gives them
//! threads, file events, the application's paused calls, and another try after a failure.
//!
//! A [`Service`] runs any number of databases, each with a backup and the targets that this feeds. [`backup`] runs one
//! backup in the same way, and ends where a service would try again.
//!
//! Do not use either in the process that runs the engine: see [`Source`](mvcc_log_history::Source).
//!
//! # Invariants
//!
//! - A job gets a thread only when it is woken or its time has come, and threads and connections are bounded.
//! - Reading a database's files never waits for the disk or the network, and a checkpoint never for the network.
//! - A durable commit returns only while the archive has it and the lease is trusted. On any doubt it waits, or fails.
//! - A failure stays with its backup or target.
//! - While a backup fails in a way that may pass, the application's checkpoints fail too, so that its log is kept.

mod backups;
mod database;
mod deadline;
mod hold;
mod pool;
mod report;
mod service;
mod single;
mod standby;
mod targets;

use std::time::Duration;

#[doc(hidden)]
pub use mvcc_log_history::lock;

pub use database::{DatabasePlan, TargetPlan};
pub use deadline::{DEADLINES_VARIABLE, watch_deadlines};
pub use report::{Failure, Observer, Part, Report, Status};
pub use service::{CommandEvent, Service};
pub use single::{Ended, backup, backup_with_status};
pub use standby::{Candidate, Waiting};

/// The longest wait before a backup or a target that has failed is tried again.
const LONGEST_DELAY: Duration = Duration::from_secs(15);
