//! A Turso log, database or archive as one ordered stream of named changes.
//!
//! Open a [`Source`], then pull [`Step`]s from a [`ChangeStream`]. Each [`Transaction`] has its schema changes, its
//! rows and a [`Position`] to resume from. Steps borrow from the stream, which is the fast way;
//! [`ChangeStream::into_events`] gives owned [`Event`]s instead.
//!
//! # Invariants
//!
//! - The source is never written or locked, and its engine may keep running.
//! - Each change comes once and in log order, or the stream says that it cannot: it crosses a checkpoint only with
//!   evidence that nothing was missed.
//! - Names and columns come from the schema as of each frame, which outranks the frame's object map. A key is never
//!   a guess.
//! - A snapshot is one consistent state, and the log goes on from it with no gap and no overlap.
//! - Temporary files hold nothing decrypted: only bytes as the source stores them, or sealed with a key that dies with
//!   the stream.
//!
//! # Example
//!
//! ```
//! use mvcc_log_cdc::{CdcError, ChangeStream, Source, Start, Step, StreamOptions};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop.db");
//! let source = Source::open(path)?;
//! let mut stream = ChangeStream::open(&source, StreamOptions::new().starting(Start::Snapshot))?;
//! let mut changes = Vec::new();
//! while let Some(step) = stream.next_step()? {
//!     if let Step::Transaction(transaction) = step {
//!         transaction.for_each_row(|row| {
//!             changes.push(format!("{} {} {}", row.action().as_str(), row.table().name(), row.rowid()));
//!             Ok::<_, CdcError>(())
//!         })?;
//!     }
//! }
//! assert_eq!(changes.last().unwrap(), "read orders 3");
//! # Ok::<(), CdcError>(())
//! ```

mod cursor;
mod decoder;
mod doubt;
mod events;
mod filter;
mod frame_rows;
mod hiding;
mod index_keys;
mod json;
mod meta;
mod notice;
mod old_rows;
mod options;
mod outline;
mod resend;
mod row;
mod row_history;
mod schema;
mod selected;
mod snapshot;
mod state;
mod stream;
mod survey;
mod transaction;
mod undo;

pub use events::{Commit, Event, Events, OwnedValue, Row};
pub use filter::{PatternError, TableFilter};
pub use hiding::{
    ColumnFilter, HashKey, HiddenColumn, HiddenColumns, HidingNotice, TaggedPosition,
};
pub use json::{
    EventKind, EventPiece, HeldRow, JsonEncoder, JsonFormat, JsonLines, JsonOptions, KeyedEvent,
    Retract, Stamp,
};
pub use mvcc_log_format::{CommitTs, ObjectKind, Rowid, TableId, Value};
pub use mvcc_log_history::{
    Direction, ErrorKind, HeaderValues, HistoryError as CdcError, ParsePositionError, Position,
    Progress, Remedy, Source, SourceKind, Start, Warning,
};
pub use mvcc_log_reader::{self as reader, Cipher, Key};
pub use notice::Notice;
pub use options::{OnGap, SourceLimits, StreamOptions};
pub use row::{KeyValues, RowAction, RowChange, RowValues};
pub use row_history::{RowChoice, row_history};
pub use schema::{
    Affinity, Column, CustomType, SchemaChange, SchemaObject, Table, name_in_token,
    parse_statement, parse_table_statement, quoted, sql_tokens, with_enclosed_defaults,
};
pub use selected::jsonb_text;
pub use state::{Collation, Comparison, Condition, Moment, State, StateRow, Term};
pub use stream::{ChangeStream, Step};
pub use survey::{Depth, Survey, TableTotals};
pub use transaction::Transaction;
pub use undo::{Commits, UndoOptions, UndoWarning, undo};
