//! Builds, seals and appends frames of Turso's MVCC log, byte for byte as the engine does.
//!
//! An engine collects a transaction's ops in a [`Commit`] and describes its tables through [`SchemaContext`].
//! A [`FrameEncoder`] turns that into a frame without any I/O; a [`LogWriter`] does so on top of a file.
//!
//! # Invariants
//!
//! - Every user table in a portable frame is named by that frame. If one cannot be, the commit fails and nothing
//!   is written. Reserved objects stay out of the map.
//! - A delete's key is projected while the op is serialized. No deleted row is kept.
//! - A frame counts only once it is accepted. After a failed write or sync, nothing is built on a doubtful frame.
//! - Once their buffers have grown, a reused `Commit` and encoder allocate nothing.
//!
//! # Example
//!
//! ```
//! use mvcc_log_writer::format::{CommitTs, Record, Rowid, TableId, Value};
//! use mvcc_log_writer::{Commit, KeyLayout, LogWriter, SchemaContext, TableInfo, WriterOptions};
//!
//! const NOTES: TableId = TableId::new(-2).unwrap();
//!
//! struct Schema;
//! impl SchemaContext for Schema {
//!     fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
//!         (id == NOTES).then(|| TableInfo::new("notes", KeyLayout::RowidAlias))
//!     }
//! }
//!
//! let mut log = LogWriter::create(tempfile::tempfile()?, WriterOptions::new())?;
//! let mut row = Vec::new();
//! let mut commit = Commit::portable(CommitTs(1));
//! commit.set_meta("client", "till-1");
//! commit.upsert_row(NOTES, Rowid(1), Record::encode([Value::Null, Value::Text(b"hi")], &mut row))?;
//! let position = log.commit(&commit, &Schema)?;
//! assert_eq!(position.offset, log.file().metadata()?.len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod commit;
mod encoder;
mod error;
mod file;
mod log;
mod metadata;
mod recover;
mod schema;

pub use commit::Commit;
pub use encoder::{EncodedFrame, FrameEncoder};
pub use error::WriteError;
pub use file::LogFile;
pub use log::{LogWriter, WriterOptions};
pub use mvcc_log_crypto::{Cipher, Key, Sealer};
pub use mvcc_log_format as format;
pub use mvcc_log_format::Position;
pub use schema::{KeyLayout, SchemaContext, TableInfo};
