use mvcc_log_format::{ObjectKind, TableId};
use mvcc_log_history::Warning;

use crate::HidingNotice;

/// Something that a person should hear of, and that does not stop the stream.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum Notice {
    /// A virtual table, whose rows are in no b-tree of its own.
    #[error("{table:?} is a virtual table, so it is left out, with the tables that hold its data")]
    VirtualTable {
        /// Its name.
        table: String,
    },
    /// The log ends in `len` bytes from `offset` that are no whole frame.
    #[error(
        "torn tail: the {len} bytes from offset {offset} are no whole frame, which is normal during a write or after \
         a crash"
    )]
    #[non_exhaustive]
    TornTail { offset: u64, len: u64 },
    /// `count` row ops were left out because nothing in the log names their tables.
    #[error(
        "{count} unnamed row ops were left out (table ids {}). These are normally internal tables, but Turso can \
         omit a user table; give the database file to be sure",
        listed(ids)
    )]
    #[non_exhaustive]
    UnnamedOps { count: u64, ids: Vec<TableId> },
    /// The frame at `offset` has no name for a user table, which the schema supplies.
    #[error(
        "the object map of the frame at offset {offset} omits table {table:?} (id {id}); the schema names it"
    )]
    #[non_exhaustive]
    MapOmits { offset: u64, id: TableId, table: String },
    /// The frame at `offset` calls a table `mapped`, and the schema outranks it.
    #[error(
        "the object map of the frame at offset {offset} misnames table {table:?} (id {id}) as {mapped:?}; the \
         schema's name is used"
    )]
    #[non_exhaustive]
    MapMisnames { offset: u64, id: TableId, table: String, mapped: String },
    /// A table's CREATE statement was not understood, so its rows come without column names.
    #[error("the columns of table {table:?} are unknown, so its rows come as arrays: {cause}")]
    #[non_exhaustive]
    ColumnsUnknown { table: String, cause: String },
    /// `frames` frames were skipped because the database file holds them already.
    #[error(
        "skipped {frames} frames that the database file already holds. That is normal during or after an interrupted \
         checkpoint; otherwise the log is not this database's"
    )]
    #[non_exhaustive]
    AlreadyCheckpointed { frames: u64 },
    /// Something about the source's files.
    #[error(transparent)]
    Source(Warning),
    /// The filter has patterns that include tables, and keeps no object of the schema.
    #[error("no table matches the filter yet; check its patterns")]
    FilterKeepsNothing,
    /// One of the filter's patterns matches no table of the schema.
    #[error(
        "the pattern {pattern:?} matches no table yet, so it {} nothing",
        if *excludes { "excludes" } else { "includes" }
    )]
    #[non_exhaustive]
    PatternUnmatched { pattern: String, excludes: bool },
    /// A column has a type that cannot be decoded, and [`as_stored`](crate::StreamOptions::as_stored) passes it on.
    #[error(
        "column {column:?} of table {table:?} has the user-defined type {type_name:?}, so its values come as stored, \
         which may not be what SELECT returns"
    )]
    #[non_exhaustive]
    TypeAsStored { table: String, column: String, type_name: String },
    /// Rows older than this column come with its default as it is written, which its type may read otherwise.
    /// Only with [`as_stored`](crate::StreamOptions::as_stored).
    #[error(
        "any rows older than column {column:?} of table {table:?} come with its default as stored, which SELECT may \
         spell otherwise"
    )]
    #[non_exhaustive]
    DefaultAsStored { table: String, column: String },
    /// ALTER COLUMN has given a column a type that reads the same bytes otherwise, and has rewritten no row.
    #[error(
        "column {column:?} of table {table:?} has a new type and keeps its values as stored, so SELECT returns older \
         ones otherwise than they were passed on. A snapshot after the next checkpoint has them right"
    )]
    #[non_exhaustive]
    TypeChangedInPlace { table: String, column: String },
    /// ALTER has reprinted a table's PRIMARY KEY and UNIQUE constraints in another order than their indexes have.
    #[error(
        "ALTER has reordered the constraints of table {table:?}, so Turso will mix up their indexes when it next \
         opens the database, and old keys in events may be wrong. Rebuild that table in the source"
    )]
    #[non_exhaustive]
    IndexesReordered { table: String },
    /// A user's object is left out, since it has a name that Turso keeps for its own.
    #[error("left out {kind} {name:?}: Turso keeps such names for its own objects, so rename it")]
    #[non_exhaustive]
    ReservedName { kind: ObjectKind, name: String },
    /// A sequence is left out, as all are.
    #[error("left out sequence {name:?}: only the values that rows took from it arrive")]
    #[non_exhaustive]
    SequenceLeftOut { name: String },
    /// Something is hidden that no pattern names, or a pattern hides nothing yet.
    #[error(transparent)]
    Hiding(HidingNotice),
    /// A key was given, and the source is not encrypted.
    #[error("the source is not encrypted, so the key is not used")]
    KeyUnused,
}

/// The items, with commas between them.
pub(crate) fn listed(items: &[impl ToString]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(", ")
}
