//! Streams the transactions of Turso's MVCC log from a slice, a file or a pipe.
//!
//! # Invariants
//!
//! - Nothing from a frame reaches the caller before the whole frame is verified: checksum, authentication tags,
//!   metadata, ops and records.
//! - A table id is resolved through the map of its own frame only. An op that the frame does not name is
//!   [`Target::Unresolved`], never dropped.
//! - Ops and values are lent, with no copy or allocation per op. A frame of any size in a file needs a few MiB
//!   plus its largest op.
//! - A clean end, a torn tail ([`LogEnd`]), corruption and a missing or wrong key ([`ReadError`]) are distinct.
//!   An error never moves the reader on, and after the end it can be asked again, for a log that grows.
//! - The source is never written or locked.
//!
//! # Example
//!
//! ```
//! use mvcc_log_reader::{Input, LogEnd, Reader, ReaderOptions, Target};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop.db-log");
//! let mut reader = Reader::new(Input::open(path)?, ReaderOptions::new());
//! let mut order_ops = 0;
//! while let Some(transaction) = reader.next_transaction()? {
//!     let mut ops = transaction.ops();
//!     while let Some(op) = ops.next_op()? {
//!         order_ops += usize::from(transaction.target(&op) == Target::Table("orders"));
//!     }
//! }
//! assert_eq!(order_ops, 8);
//! assert_eq!(reader.end(), Some(LogEnd::Clean));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod ahead;
mod body;
mod error;
mod frames;
mod input;
mod large;
mod layout;
mod metadata;
mod ops;
mod options;
mod reader;
mod summary;
mod transaction;
mod unlock;

pub use error::{Corruption, ReadError};
pub use frames::{Frame, Frames, LogEnd};
pub use input::{FrameMaker, Input, ReadAt};
pub use mvcc_log_crypto::{Cipher, Key};
pub use mvcc_log_format as format;
pub use mvcc_log_format::Position;
pub use ops::Ops;
pub use options::{Limits, ReaderOptions};
pub use reader::Reader;
pub use summary::TableUse;
pub use transaction::{Target, Transaction};
