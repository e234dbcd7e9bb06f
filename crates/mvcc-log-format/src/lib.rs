//! What the bytes of Turso's MVCC log (`app.db-log`) mean.
//!
//! A log is a [`LogHeader`] and then frames. A frame is a [`FrameHeader`], an optional extension block
//! ([`portable`]), a run of [`Op`]s and a trailer whose checksum continues that of the frame before.
//!
//! # Invariants
//!
//! - Nothing here does I/O, and no parser allocates: each borrows from the bytes that it is given.
//! - A parsed value is valid. A [`Record`] that exists can be walked without errors.
//! - Any input gives a value or a [`FormatError`], never a panic.
//! - Unknown protobuf fields and extension record types are skipped, so the format can grow.
//!
//! # Example
//!
//! ```
//! use mvcc_log_format::{Op, OpBody, Record, Rowid, TableId, Value};
//!
//! let mut bytes = Vec::new();
//! let record = Record::encode([Value::Integer(7), Value::Text(b"seven")], &mut bytes);
//! let table = TableId::new(-2).expect("ids are negative");
//!
//! let mut payload = Vec::new();
//! Op::new(table, OpBody::UpsertRow { rowid: Rowid(1), record }).encode(&mut payload);
//!
//! let (op, rest) = Op::parse(&payload)?;
//! assert!(rest.is_empty());
//! let OpBody::UpsertRow { record, .. } = op.body else { unreachable!() };
//! assert_eq!(record.get(1), Some(Value::Text(b"seven")));
//! # Ok::<(), mvcc_log_format::FormatError>(())
//! ```

mod checksum;
pub mod damage;
mod delete;
mod error;
mod frame;
mod header;
mod ids;
mod op;
pub mod portable;
mod protobuf;
mod record;
mod schema;
pub mod varint;
#[rustfmt::skip]
pub mod wire;

pub use checksum::checksum;
pub use delete::DeleteIdentity;
pub use error::FormatError;
pub use frame::{CHUNK_LEN, FrameHeader, Trailer};
pub use header::{LogHeader, Version};
pub use ids::{CommitTs, Position, Rowid, Salt, TableId};
pub use op::{DatabaseHeader, Op, OpBody};
pub use record::{Record, Value, Values};
pub use schema::{ObjectKind, SchemaRow, is_reserved_name};
