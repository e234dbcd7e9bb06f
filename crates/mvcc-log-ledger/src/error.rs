//! What can go wrong, and how a corrupt row is named.

use std::{fmt, io};

use rusqlite::ErrorCode;
use rusqlite::types::ValueRef;
use serde::Serialize;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed ledger operation. The operation changed nothing, apart from finished migration steps.
///
/// The message does not repeat what [`source`](std::error::Error::source) says, so show both.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// A row that the operation needs cannot be read.
    CorruptRow(Box<CorruptRow>),
    /// The file is not a SQLite database, its pages are damaged, or a ledger table is gone.
    Damaged(String),
    /// Another connection held a lock for too long.
    Busy,
    /// No table has a ledger's shape.
    NoLedger,
    /// These tables all have a ledger's shape, and none was named.
    SeveralLedgers(Vec<String>),
    /// The named table cannot be used as a ledger, or cannot be migrated without loss.
    #[non_exhaustive]
    Unusable {
        /// The ledger's name.
        table: String,
        /// What is in the way.
        obstacle: Obstacle,
        /// The obstacle as a sentence for a person.
        cause: String,
    },
    /// A write was asked for outside a transaction, where it could not be atomic with the data.
    NoTransaction,
    /// A field of a new record would push its row into an overflow page.
    #[non_exhaustive]
    FieldTooLong {
        /// Which field.
        field: &'static str,
        /// Its size.
        bytes: usize,
        /// The largest size accepted.
        limit: usize,
    },
    /// The text given to [`Json::parse`](crate::Json::parse) is not one JSON value.
    InvalidJson(String),
    /// The named counter has reached `i64::MAX`.
    Exhausted(&'static str),
    /// The file cannot be reached.
    Io(io::Error),
    /// Any other failure of SQLite.
    Sqlite(rusqlite::Error),
}

impl Error {
    /// Whether the stored data is at fault, as opposed to the request or the environment.
    pub fn is_corrupt(&self) -> bool {
        matches!(self, Self::CorruptRow(_) | Self::Damaged(_))
    }

    pub(crate) fn unusable(table: &str, obstacle: Obstacle) -> Self {
        Self::Unusable { table: table.to_owned(), cause: obstacle.to_string(), obstacle }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CorruptRow(row) => row.fmt(f),
            Self::Damaged(fault) => write!(
                f,
                "damaged or not a SQLite database: {fault}; check the path or restore a backup"
            ),
            Self::Busy => f.write_str("another connection holds the database's lock; try again"),
            Self::NoLedger => f.write_str("no table has the shape of an idempotency ledger"),
            Self::SeveralLedgers(tables) => {
                write!(f, "several tables have the shape of a ledger: {tables:?}; name one")
            }
            Self::Unusable { table, cause, .. } => {
                write!(f, "cannot use table {table:?} as a ledger: {cause}")
            }
            Self::NoTransaction => f.write_str(
                "the ledger writes only inside the caller's transaction; begin one first",
            ),
            Self::FieldTooLong { field, bytes, limit } => {
                write!(f, "the {field} has {bytes} bytes, and the limit is {limit}")
            }
            Self::InvalidJson(fault) => write!(f, "invalid JSON: {fault}"),
            Self::Exhausted(counter) => {
                write!(f, "the {counter} cannot go any higher; start a new incarnation")
            }
            Self::Io(_) => f.write_str("cannot open or copy the file"),
            // SQLite's message is often just the text of its result code, which is the source.
            Self::Sqlite(error) => match std::error::Error::source(error) {
                Some(code) if code.to_string().ends_with(&error.to_string()) => {
                    f.write_str("SQLite failed")
                }
                _ => error.fmt(f),
            },
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io(error) => Some(error),
            Self::Sqlite(error) => error.source(),
            _ => None,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => Self::Busy,
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::Damaged(error.to_string().escape_debug().to_string())
            }
            _ => Self::Sqlite(error),
        }
    }
}

impl From<CorruptRow> for Error {
    fn from(row: CorruptRow) -> Self {
        Self::CorruptRow(Box::new(row))
    }
}

/// Why a table cannot be used as a ledger, or cannot be migrated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Obstacle {
    /// There is no table of that name.
    #[error("there is no such table")]
    NoSuchTable,
    /// Its columns are those of neither shape.
    #[error("its columns are neither the wide shape nor the narrow one")]
    UnknownShape,
    /// It holds the wide rows of another ledger.
    #[error("it is part of another ledger; leave out the suffix _wide")]
    PartOfAnotherLedger,
    /// The ledger needs this name, and another object has it.
    #[error("it needs the name {0:?}, which is taken; rename that")]
    NameTaken(String),
    /// The wide table has this column, for which a narrow row has no place.
    #[error("a narrow row has no place for its column {0:?}; drop that")]
    ExtraColumn(String),
    /// This table has a foreign key to the wide one.
    #[error("moving its rows would break a foreign key of {0:?}; remove that key")]
    ReferencedBy(String),
}

/// The place and fault of a record or checkpoint that cannot be trusted.
///
/// The identity is text because a corrupt row may hold any type in any column. Values are cut at
/// 1,024 bytes. `Display` escapes control characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CorruptRow {
    /// The table that holds the row now.
    pub table: String,
    /// The shard's JSON, or its number when the JSON is lost.
    pub shard: String,
    /// The incarnation.
    pub incarnation: String,
    /// The authority epoch; `None` for a checkpoint.
    pub epoch: Option<String>,
    /// The idempotency key; `None` for a checkpoint.
    pub key: Option<String>,
    /// What is wrong.
    pub cause: String,
}

impl CorruptRow {
    /// `identity` is shard and incarnation, followed for a record by epoch and key.
    pub(crate) fn new<'a>(
        table: &str,
        identity: impl IntoIterator<Item = ValueRef<'a>>,
        cause: impl Into<String>,
    ) -> Self {
        let mut identity = identity.into_iter().map(describe);
        Self {
            table: table.to_owned(),
            shard: identity.next().unwrap_or_default(),
            incarnation: identity.next().unwrap_or_default(),
            epoch: identity.next(),
            key: identity.next(),
            cause: cause.into(),
        }
    }
}

fn describe(value: ValueRef<'_>) -> String {
    const MAX_BYTES: usize = 1024;
    match value {
        ValueRef::Null => "NULL".to_owned(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => format!("{number:?}"),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) if bytes.len() > MAX_BYTES => {
            format!("{}…", String::from_utf8_lossy(&bytes[..MAX_BYTES]))
        }
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}

impl fmt::Display for CorruptRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { table, shard, incarnation, epoch, key, cause } = self;
        let (what, epoch) = match (key, epoch) {
            (Some(key), Some(epoch)) => (format!("record {key}"), format!(", epoch {epoch}")),
            _ => ("checkpoint".to_owned(), String::new()),
        };
        format!(
            "corrupt {what} in {table} (shard {shard}, incarnation {incarnation}{epoch}): {cause}"
        )
        .chars()
        .try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}
