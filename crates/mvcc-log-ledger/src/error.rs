//! What can go wrong, and how a corrupt row is named.

use std::fmt;

use rusqlite::ErrorCode;
use rusqlite::types::ValueRef;
use serde::Serialize;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed ledger operation. The operation changed nothing, apart from finished migration steps.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A row that the operation needs cannot be read.
    #[error("{0}")]
    CorruptRow(Box<CorruptRow>),
    /// The file is not a SQLite database, its pages are damaged, or a ledger table is gone.
    #[error("damaged or not a SQLite database: {0}; check the path or restore a backup")]
    Damaged(String),
    /// Another connection held a lock for too long.
    #[error("another connection holds the database's lock; try again")]
    Busy,
    /// No table has a ledger's shape.
    #[error("no table has the shape of an idempotency ledger")]
    NoLedger,
    /// These tables all have a ledger's shape, and none was named.
    #[error("several tables have the shape of a ledger: {0:?}; name one")]
    SeveralLedgers(Vec<String>),
    /// The named table cannot be used as a ledger, or cannot be migrated without loss.
    #[error("cannot use table {table:?} as a ledger: {cause}")]
    #[non_exhaustive]
    Unusable {
        /// The ledger's name.
        table: String,
        /// What is in the way.
        cause: String,
    },
    /// A write was asked for outside a transaction, where it could not be atomic with the data.
    #[error("the ledger writes only inside the caller's transaction; begin one first")]
    NoTransaction,
    /// A field of a new record would push its row into an overflow page.
    #[error("the {field} has {bytes} bytes, and the limit is {limit}")]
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
    #[error("invalid JSON: {0}")]
    InvalidJson(String),
    /// The named counter has reached `i64::MAX`.
    #[error("the {0} cannot go any higher; start a new incarnation")]
    Exhausted(&'static str),
    /// The file cannot be reached.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// Any other failure of SQLite.
    #[error(transparent)]
    Sqlite(rusqlite::Error),
}

impl Error {
    /// Whether the stored data is at fault, as opposed to the request or the environment.
    pub fn is_corrupt(&self) -> bool {
        matches!(self, Self::CorruptRow(_) | Self::Damaged(_))
    }

    pub(crate) fn unusable(table: &str, cause: impl Into<String>) -> Self {
        Self::Unusable { table: table.to_owned(), cause: cause.into() }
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
