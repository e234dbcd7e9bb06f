use std::fmt;

use mvcc_log_format::{CommitTs, ObjectKind, TableId};
use mvcc_log_history::Warning;

use crate::HidingNotice;

/// Something that a person should hear of, and that does not stop the stream.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum Notice {
    /// The log ends in `len` bytes from `offset` that are no whole frame.
    #[non_exhaustive]
    TornTail { offset: u64, len: u64 },
    /// `count` row ops were left out because nothing in the log names their tables.
    #[non_exhaustive]
    UnnamedOps { count: u64, ids: Vec<TableId> },
    /// The frame at `offset` has no name for a user table, which the schema supplies.
    #[non_exhaustive]
    MapOmits { offset: u64, id: TableId, table: String },
    /// The frame at `offset` calls a table `mapped`, and the schema outranks it.
    #[non_exhaustive]
    MapMisnames { offset: u64, id: TableId, table: String, mapped: String },
    /// A table's CREATE statement was not understood, so its rows come without column names.
    #[non_exhaustive]
    ColumnsUnknown { table: String, cause: String },
    /// `frames` frames were skipped because the database file holds them already.
    #[non_exhaustive]
    AlreadyCheckpointed { frames: u64 },
    /// The database has no log beside it, which is read as an empty one.
    LogMissing,
    /// The filter has patterns that include tables, and keeps no object of the schema.
    FilterKeepsNothing,
    /// One of the filter's patterns matches no table of the schema.
    #[non_exhaustive]
    PatternUnmatched { pattern: String, excludes: bool },
    /// A column has a type that cannot be decoded, and [`as_stored`](crate::StreamOptions::as_stored) passes it on.
    #[non_exhaustive]
    TypeAsStored { table: String, column: String, type_name: String },
    /// Rows older than this column come with its default as it is written, which its type may read otherwise.
    /// Only with [`as_stored`](crate::StreamOptions::as_stored).
    #[non_exhaustive]
    DefaultAsStored { table: String, column: String },
    /// ALTER COLUMN has given a column a type that reads the same bytes otherwise, and has rewritten no row.
    #[non_exhaustive]
    TypeChangedInPlace { table: String, column: String },
    /// ALTER has reprinted a table's PRIMARY KEY and UNIQUE constraints in another order than their indexes have.
    #[non_exhaustive]
    IndexesReordered { table: String },
    /// A user's object is left out, since it has a name that Turso keeps for its own.
    #[non_exhaustive]
    ReservedName { kind: ObjectKind, name: String },
    /// A sequence is left out, as all are.
    #[non_exhaustive]
    SequenceLeftOut { name: String },
    /// Something is hidden that no pattern names, or a pattern hides nothing yet.
    Hiding(HidingNotice),
    /// A key was given, and the source is not encrypted.
    KeyUnused,
    /// A checkpoint has cut the log and not the WAL. If it was killed there, stock Turso refuses to open the files.
    WalWithoutLog,
    /// A survey has gone on across a break in an archive, between these commits.
    #[non_exhaustive]
    Break { after: CommitTs, resumes_at: CommitTs },
    /// There are no file events, for this reason, so a follower polls and may miss checkpoints.
    #[non_exhaustive]
    Polling { cause: String },
}

impl Notice {
    #[doc(hidden)]
    pub fn of(warning: Warning) -> Self {
        match warning {
            Warning::LogMissing => Self::LogMissing,
            Warning::Break { after, resumes_at } => Self::Break { after, resumes_at },
            Warning::WalWithoutLog => Self::WalWithoutLog,
            Warning::Polling { cause } => Self::Polling { cause },
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TornTail { offset, len } => write!(
                f,
                "torn tail: the {len} bytes from offset {offset} are no whole frame, which is normal during a \
                 write or after a crash"
            ),
            Self::UnnamedOps { count, ids } => {
                let ids: Vec<String> = ids.iter().map(TableId::to_string).collect();
                write!(
                    f,
                    "{count} unnamed row ops were left out (table ids {}). These are normally internal tables, \
                     but Turso can omit a user table; give the database file to be sure",
                    ids.join(", ")
                )
            }
            Self::MapOmits { offset, id, table } => write!(
                f,
                "the object map of the frame at offset {offset} omits table {table:?} (id {id}); the schema names it"
            ),
            Self::MapMisnames { offset, id, table, mapped } => write!(
                f,
                "the object map of the frame at offset {offset} misnames table {table:?} (id {id}) as {mapped:?}; \
                 the schema's name is used"
            ),
            Self::ColumnsUnknown { table, cause } => {
                write!(f, "the columns of table {table:?} are unknown, so its rows come as arrays: {cause}")
            }
            Self::AlreadyCheckpointed { frames } => write!(
                f,
                "skipped {frames} frames that the database file already holds. That is normal during or after an \
                 interrupted checkpoint; otherwise the log is not this database's"
            ),
            Self::LogMissing => {
                f.write_str("there is no log beside the database, so any commits since its last checkpoint are missing")
            }
            Self::PatternUnmatched { pattern, excludes } => {
                let effect = if *excludes { "excludes" } else { "includes" };
                write!(f, "the pattern {pattern:?} matches no table yet, so it {effect} nothing")
            }
            Self::TypeAsStored { table, column, type_name } => write!(
                f,
                "column {column:?} of table {table:?} has the user-defined type {type_name:?}, so its values come as \
                 stored, which may not be what SELECT returns"
            ),
            Self::DefaultAsStored { table, column } => write!(
                f,
                "any rows older than column {column:?} of table {table:?} come with its default as stored, which SELECT \
                 may spell otherwise"
            ),
            Self::TypeChangedInPlace { table, column } => write!(
                f,
                "column {column:?} of table {table:?} has a new type and keeps its values as stored, so SELECT returns \
                 older ones otherwise than they were passed on. A snapshot after the next checkpoint has them right"
            ),
            Self::IndexesReordered { table } => write!(
                f,
                "ALTER has reordered the constraints of table {table:?}, so Turso will mix up their indexes when it next \
                 opens the database, and old keys in events may be wrong. Rebuild that table in the source"
            ),
            Self::ReservedName { kind, name } => {
                write!(f, "left out {kind} {name:?}: Turso keeps such names for its own objects, so rename it")
            }
            Self::Hiding(notice) => notice.fmt(f),
            Self::SequenceLeftOut { name } => {
                write!(f, "left out sequence {name:?}: only the values that rows took from it arrive")
            }
            Self::FilterKeepsNothing => f.write_str("no table matches the filter yet; check its patterns"),
            Self::Polling { cause } => write!(f, "{cause}, so the files are polled instead. That takes more processor time, and misses checkpoints that are over within a few milliseconds, each of which is a gap"),
            Self::WalWithoutLog => f.write_str(
                "a checkpoint has cut the log but not the WAL. That is normal for a moment while the application runs. If \
                 it was killed there, no row is lost, but stock Turso refuses to open the database (\"WAL has committed \
                 frames but logical log header is missing\"). With nothing running, move the -wal file away, or restore \
                 from a backup",
            ),
            Self::Break { after, resumes_at } => write!(f, "the archive has a break after commit {after}, and goes on from the state at commit {resumes_at}"),
            Self::KeyUnused => f.write_str("the source is not encrypted, so the key is not used"),
        }
    }
}
