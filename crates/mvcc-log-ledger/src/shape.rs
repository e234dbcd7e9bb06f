//! Recognising tables by their columns. The format has no version number besides them.

use std::fmt;

use rusqlite::Connection;
use serde::Serialize;

use crate::error::{Error, Obstacle, Result};
use crate::sql;

const NARROW_COLUMNS: [&str; 13] = [
    "shard",
    "shard_incarnation",
    "epoch",
    "key",
    "digest",
    "sequence",
    "operation",
    "durability",
    "committed_at",
    "transaction_id",
    "priority",
    "opened_before",
    "verbatim",
];

/// A table with this column is wide.
pub(crate) const WIDE_MARKER: &str = "original_receipt_json";

pub(crate) const WIDE_COLUMNS: [&str; 10] = [
    "shard_json",
    "incarnation",
    "authority_epoch",
    "idempotency_key",
    "request_digest",
    WIDE_MARKER,
    "transaction_scope_json",
    "operation_id",
    "durability_json",
    "committed_at_micros",
];

/// Added to a ledger's name, it names the wide table while its rows are moved.
pub(crate) const WIDE_SUFFIX: &str = "_wide";

/// How a ledger's records are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Shape {
    /// Every row holds its receipt as JSON. No migration has begun.
    Wide,
    /// The ledger is narrow, but wide rows remain: not yet moved, or corrupt.
    Mixed,
    /// Every row is narrow.
    Narrow,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wide => "wide",
            Self::Mixed => "mixed",
            Self::Narrow => "narrow",
        })
    }
}

/// A table's column names, in lower case.
pub(crate) struct Columns {
    pub(crate) all: Vec<String>,
    pub(crate) primary_key: Vec<String>,
}

impl Columns {
    pub(crate) fn of(db: &Connection, table: &str) -> Result<Self> {
        let names = |clause| {
            let query = format!("SELECT lower(name) FROM pragma_table_info(?1, 'main') {clause}");
            sql::collect(db, &query, [table], |row| row.get(0))
        };
        Ok(Self { all: names("")?, primary_key: names("WHERE pk > 0 ORDER BY pk")? })
    }

    fn include(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.all.iter().any(|column| column == name))
    }
}

/// The ordinary tables. A view or a virtual table may not even be able to list its columns.
fn tables(db: &Connection) -> Result<Vec<(String, Columns)>> {
    let query = "SELECT name FROM main.sqlite_schema WHERE type = 'table' AND rootpage > 0";
    let mut names: Vec<String> = sql::collect(db, query, [], |row| row.get(0))?;
    names.sort();
    names.into_iter().map(|name| Columns::of(db, &name).map(|columns| (name, columns))).collect()
}

/// The stored name of the ledger called `wanted`, or of the only ledger there is.
pub(crate) fn find_ledger(db: &Connection, wanted: Option<&str>) -> Result<String> {
    let tables = tables(db)?;
    let with_columns = |names: &'static [&str]| {
        tables.iter().filter(move |(_, columns)| columns.include(names)).map(|(name, _)| name)
    };
    let is_being_moved = |table: &String| {
        with_columns(&NARROW_COLUMNS).any(|name| table.strip_suffix(WIDE_SUFFIX) == Some(name))
    };
    let mut ledgers: Vec<String> = with_columns(&NARROW_COLUMNS)
        .chain(with_columns(&WIDE_COLUMNS).filter(|table| !is_being_moved(table)))
        .cloned()
        .collect();

    let Some(wanted) = wanted else {
        return match ledgers.len() {
            0 | 1 => ledgers.pop().ok_or(Error::NoLedger),
            _ => Err(Error::SeveralLedgers(ledgers)),
        };
    };
    ledgers.into_iter().find(|name| name.eq_ignore_ascii_case(wanted)).ok_or_else(|| {
        let obstacle = match tables.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)) {
            None => Obstacle::NoSuchTable,
            Some((name, _)) if is_being_moved(name) => Obstacle::PartOfAnotherLedger,
            Some(_) => Obstacle::UnknownShape,
        };
        Error::unusable(wanted, obstacle)
    })
}

/// The tables that may hold the checkpoints of the wide ledger `ledger`: the one named after it,
/// or else all that have the shape. That name is the ledger's with `checkpoint` in place of
/// `idempotency`, or with `_checkpoint` added.
pub(crate) fn legacy_checkpoint_tables(db: &Connection, ledger: &str) -> Result<Vec<String>> {
    let candidates: Vec<String> = tables(db)?
        .into_iter()
        .filter(|(name, columns)| {
            // Other tables of a wide store have these columns too, under a longer key.
            columns.include(&["shard_json", "incarnation", "authority_epoch", "commit_sequence"])
                && !columns.include(&WIDE_COLUMNS)
                && (name.to_ascii_lowercase().contains("checkpoint")
                    || columns.primary_key == ["shard_json", "incarnation"]
                    || columns.primary_key == ["incarnation", "shard_json"])
        })
        .map(|(name, _)| name)
        .collect();
    let namesakes = [ledger.replace("idempotency", "checkpoint"), format!("{ledger}_checkpoint")];
    Ok(match namesakes.into_iter().find(|name| candidates.contains(name)) {
        Some(namesake) => vec![namesake],
        None => candidates,
    })
}
