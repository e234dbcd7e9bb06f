use std::fmt;
use std::time::Duration;

use mvcc_log_cdc::{Notice, ObjectKind};

use crate::Remedy;

/// Something that a person should hear of during replication.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum Event {
    /// A notice of the source's stream.
    Source(Notice),
    /// Changes were missed, and a snapshot will take their place.
    #[non_exhaustive]
    Gap { reason: String },
    /// A target with data was brought to a snapshot by writing and deleting so many rows.
    #[non_exhaustive]
    Reconciled { written: u64, deleted: u64 },
    /// The target has an object, or `part` of it, otherwise than the source, or not at all.
    #[non_exhaustive]
    LeftOut { kind: ObjectKind, name: String, part: Option<String>, cause: String },
    /// The source changed a column's default. Rows older than the column take the new one there, which a log by itself
    /// does not show.
    /// A [`diff`](crate::diff) shows whether there are any, and a resync after the next checkpoint repairs them.
    #[non_exhaustive]
    DefaultChanged { table: String, column: String },
    /// So many values did not fit their columns, and went into the target's side table.
    #[non_exhaustive]
    Parked { values: u64 },
    /// An earlier version wrote the target, and may have left it wrong in ways that a snapshot now mends.
    Mending,
    /// Something that the user added to the target cannot stay as it is. `sql` would make it again.
    #[non_exhaustive]
    NotKept { what: String, sql: String, cause: String },
    /// The source is encrypted, and the target is not.
    PlaintextTarget,
    /// In PostgreSQL these columns, each as `TABLE.COLUMN`, hold text that native types would parse.
    #[non_exhaustive]
    NotNative { columns: Vec<String> },
    /// A PostgreSQL type was chosen for a pattern that matches no column.
    #[non_exhaustive]
    TypeForNoColumn { pattern: String },
    /// Values of this column got into its PostgreSQL type by an assumption. A chosen type replaces that.
    #[non_exhaustive]
    Assumed { table: String, column: String, assumption: Assumption },
    /// A column left the PostgreSQL type that was chosen for it, so its older values are spelled as that type printed them.
    /// A resync after the next checkpoint brings back the source's spelling.
    #[non_exhaustive]
    Respelled { table: String, column: String },
    /// The source is a log by itself, so the target has only what that log shows.
    NoSnapshot,
    /// The target is unavailable, and will be tried again after `delay`. `cause` is the whole message, and `problem`
    /// and `remedy` are its parts, as in a [`ReplicateError`](crate::ReplicateError).
    #[non_exhaustive]
    Retrying { cause: String, problem: String, remedy: Option<Remedy>, delay: Duration },
}

/// How values that do not say what they mean are read. See [`Event::Assumed`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Assumption {
    /// Numbers are Julian days.
    JulianDays,
    /// Numbers are seconds since 1970.
    Seconds,
    /// Numbers that could have another unit are milliseconds since 1970.
    Milliseconds,
    /// Integers are UUIDs of decimal digits only, of which SQLite dropped the leading zeros.
    UuidDigits,
    /// Reals mean their first 15 digits, which fit a `numeric` of fixed scale.
    FifteenDigits,
    /// Text means what it does to SQLite's date functions, which cut fractions and make up missing dates.
    AsSqliteReads,
}

impl fmt::Display for Assumption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::JulianDays => "numbers without a unit, which by their size are read as Julian days",
            Self::Seconds => "numbers without a unit, which by their size are read as seconds since 1970",
            Self::Milliseconds => "numbers without a unit, which by their size are read as milliseconds since 1970",
            Self::UuidDigits => "integers, which are read as UUIDs that have lost their leading zeros",
            Self::FifteenDigits => "reals that fit its scale once they are rounded to 15 digits",
            Self::AsSqliteReads => "moments that are finer than a microsecond or lack a real date, which are read as SQLite would",
        })
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(notice) => notice.fmt(f),
            Self::Gap { reason } => write!(f, "gap: {reason}; reconciling with a snapshot"),
            Self::Reconciled { written, deleted } => {
                write!(f, "reconciled with a snapshot: {written} rows written, {deleted} deleted")
            }
            Self::LeftOut { kind, name, part: None, cause } => write!(f, "left out {kind} {name:?}: {cause}"),
            Self::LeftOut { kind, name, part: Some(part), cause } => write!(f, "left out `{part}` of {kind} {name:?}: {cause}"),
            Self::DefaultChanged { table, column } => write!(
                f,
                "the default of column {column:?} in table {table:?} changed, and the log does not say which rows \
                 were older than the column"
            ),
            Self::Parked { values } => write!(f, "values that do not fit their columns went into _mvcc_log_parked: {values}"),
            Self::Mending => f.write_str("an earlier version wrote the target, so it is mended once with a snapshot"),
            Self::NotKept { what, sql, cause } => write!(f, "your {what}: {cause}. Its SQL: {sql}"),
            Self::PlaintextTarget => f.write_str("the source is encrypted, and the target holds its data in plaintext"),
            Self::NotNative { columns } => {
                write!(f, "these columns hold strings, which PostgreSQL does not take for dates, JSON or the like: {columns:?}")
            }
            Self::TypeForNoColumn { pattern } => write!(f, "a type is given for {pattern:?}, which matches no column whose type can be chosen"),
            Self::Assumed { table, column, assumption } => write!(f, "column {column:?} in table {table:?} has {assumption}"),
            Self::Respelled { table, column } => write!(
                f,
                "the type of column {column:?} in table {table:?} changed, and its older values are spelled as the former \
                 type printed them"
            ),
            Self::NoSnapshot => f.write_str(
                "a log by itself has no snapshot, so anything from before the database's last checkpoint is missing",
            ),
            Self::Retrying { cause, delay, .. } => write!(f, "{cause}; trying again in {delay:?}"),
        }
    }
}
