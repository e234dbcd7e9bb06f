//! What the targets share to compare their tables with the source's.

mod expected;

use std::fmt;

use mvcc_log_cdc::{ObjectKind, Rowid};

pub(crate) use self::expected::{Comparable, Expected};

/// How many rowids of each kind a difference lists.
const LISTED_ROWIDS: usize = 20;

/// Some rows of a table: how many, and the first few.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowDifferences {
    /// How many rows.
    pub count: u64,
    /// The lowest rowids among them.
    pub rowids: Vec<Rowid>,
}

impl RowDifferences {
    fn add(&mut self, rowid: Rowid) {
        self.count += 1;
        if self.rowids.len() < LISTED_ROWIDS {
            self.rowids.push(rowid);
        }
    }
}

/// One way in which a replica is not what the source was.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum Difference {
    /// An object is missing, extra or defined otherwise, as `detail` says.
    #[non_exhaustive]
    Object { kind: ObjectKind, name: String, detail: &'static str },
    /// Rows that the replica lacks, has in excess, or has with other values.
    #[non_exhaustive]
    Rows { table: String, missing: RowDifferences, extra: RowDifferences, changed: RowDifferences },
    /// `user_version` or `application_id`.
    #[non_exhaustive]
    Header { field: &'static str, source: i32, replica: i32 },
}

impl Difference {
    pub(crate) const MISSING: &str = "missing in the replica";
    pub(crate) const EXTRA: &str = "only in the replica";
    pub(crate) const REDEFINED: &str = "defined otherwise in the replica";

    pub(crate) fn object(kind: ObjectKind, name: &str, detail: &'static str) -> Self {
        Self::Object { kind, name: name.to_owned(), detail }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object { kind, name, detail } => write!(f, "{kind} {name:?}: {detail}"),
            Self::Header { field, source, replica } => {
                write!(f, "{field}: {source} in the source, {replica} in the replica")
            }
            Self::Rows { table, missing, extra, changed } => {
                let kinds = [
                    (missing, Self::MISSING),
                    (extra, Self::EXTRA),
                    (changed, "with other values"),
                ];
                let parts =
                    kinds.into_iter().filter(|(rows, _)| rows.count > 0).map(|(rows, what)| {
                        let listed: Vec<_> = rows.rowids.iter().map(Rowid::to_string).collect();
                        let more = if rows.count > listed.len() as u64 { ", …" } else { "" };
                        format!("{} {what} (rowid {}{more})", rows.count, listed.join(", "))
                    });
                write!(f, "table {table:?}: {}", parts.collect::<Vec<_>>().join("; "))
            }
        }
    }
}
