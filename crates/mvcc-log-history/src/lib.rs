//! A Turso database's past as generations: each is a page image and the verified frames that build on it.
//!
//! A [`Source`] names a database, a log or an archive. [`History`] finds a start in it and hands out one
//! [`Generation`] after another, with the evidence that no checkpoint between them lost a frame.
//!
//! This crate is the lower half of `mvcc-log-cdc`. Build on that one, since anything here that the manual does not
//! show may change.
//!
//! # Invariants
//!
//! - The source is never written, and its engine may keep running. The only lock is a SQLite reader's, for a backup that
//!   cannot hold the application.
//! - A checkpoint is crossed only with evidence that no frame was missed. Anything else is a gap.
//! - It parses no SQL and knows no column.
//! - Temporary files hold only bytes as the source stores them, so nothing decrypted.

pub mod archive;
mod capture;
mod copy_updater;
mod database;
mod error;
pub mod events;
mod live;
mod options;
mod plan;
mod position;
pub mod schema;
mod source;
mod spool;
mod temporary;
mod turns;
mod types;
pub mod wal_mode;

pub use database::{
    Base, DatabaseImage, Digester, Direction, FileStamp, HeaderValues, RowFinder, WalWriter, Walk,
    is_moved_since_written, wal_of,
};
pub use error::{ErrorKind, HistoryError, Remedy};
pub use live::{
    ChangedPages, FrameRun, Opening, PageNews, Tail, TailReader, Tailed, UnseenCheckpoint,
};
#[doc(hidden)]
pub use mvcc_log_store::lock;
pub use options::{HistoryOptions, Progress, SqlReader, Start, TableChoice};
pub use plan::{Feed, Generation, History, LateFingerprint, Past, Plan, Snapshot, Turn, Warning};
pub use position::Position;
pub use position::text::ParsePositionError;
pub use schema::SchemaEntry;
pub use source::{Source, SourceKind};
pub use temporary::WriteAt;
pub use turns::{Backoff, Next};
pub use types::{BaseTypes, TYPES_TABLE, type_statement};
