//! Reading and deleting rows in the wide shape.

use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, Row, params_from_iter};

use crate::binding::{Binding, Incarnation};
use crate::error::{CorruptRow, Error, Result};
use crate::json::Json;
use crate::receipt;
use crate::record::Record;
use crate::schema::Table;
use crate::scope::Scope;
use crate::shape::{Columns, WIDE_COLUMNS};
use crate::sql::{self, OwnedValue, StrictRow};

/// Text that was stored as a blob must be found, to be called corrupt and not absent.
pub(crate) const MATCHES_INCARNATION: &str =
    "shard_json IN (?1, CAST(?1 AS BLOB)) AND incarnation = ?2";

pub(crate) fn select(table: &Table) -> String {
    format!("SELECT {} FROM {table}", WIDE_COLUMNS.join(", "))
}

/// Validates in full a row that starts with [`WIDE_COLUMNS`].
pub(crate) fn decode(table: &Table, row: &Row<'_>) -> Result<Record> {
    let row = StrictRow(row);
    let record = || {
        let binding = row.binding()?;
        let (durability, committed_at) = (row.json(8)?, row.integer(9)?);
        let mut record = Record {
            key: row.text(3)?.to_owned(),
            digest: row.text(4)?.to_owned(),
            sequence: 0,
            operation_id: row.text(7)?.to_owned(),
            scope: Scope::from_json(row.json(6)?, &binding, &durability, committed_at),
            verbatim_receipt: None,
            binding,
            durability,
            committed_at,
        };
        let stored = row.text(5)?;
        record.sequence = receipt::validate(stored, &record)?;
        record.verbatim_receipt = (stored != record.rebuilt_receipt()).then(|| stored.to_owned());
        Ok(record)
    };
    record().map_err(|cause| row.corrupt(&table.name, 4, cause))
}

/// The fault of a wide row whose identity another row has too.
pub(crate) fn duplicate(table: &Table, record: &Record) -> CorruptRow {
    let identity = record.binding.identity(&record.key);
    CorruptRow::new(&table.name, identity, "another record has the same identity")
}

pub(crate) fn find(
    db: &Connection,
    table: &Table,
    binding: &Binding,
    key: &str,
) -> Result<Option<Record>> {
    // A row whose incarnation or epoch is no number may be this record. SQLite sorts text and
    // blobs after all numbers, so `>= ''` finds those rows and reads no sound one.
    let query = [
        "incarnation = ?2 AND authority_epoch = ?3",
        "incarnation = ?2 AND authority_epoch >= ''",
        "incarnation >= ''",
    ]
    .map(|numbers| {
        format!(
            "{} WHERE shard_json IN (?1, CAST(?1 AS BLOB)) AND {numbers}
             AND idempotency_key IN (?4, CAST(?4 AS BLOB))",
            select(table)
        )
    })
    .join(" UNION ALL ");
    let mut found = sql::collect(db, &query, binding.identity(key), |row| Ok(decode(table, row)))?;
    match found.pop().transpose()? {
        Some(record) if !found.is_empty() => Err(duplicate(table, &record).into()),
        record => Ok(record),
    }
}

pub(crate) fn has_rows(
    db: &Connection,
    table: &Table,
    shard: &Json,
    incarnation: Incarnation,
) -> Result<bool> {
    let query = format!("SELECT 1 FROM {table} WHERE {MATCHES_INCARNATION}");
    sql::exists(db, &query, (shard.as_str(), incarnation.0))
}

/// A row's rowid or primary key. An empty one stands before the first row.
pub(crate) type RowKey = Vec<OwnedValue>;

pub(crate) struct Batch {
    pub(crate) rows: Vec<(RowKey, Result<Record>)>,
    pub(crate) is_last: bool,
}

/// A wide table in storage order, which reaches every row whatever its columns hold.
pub(crate) struct Scan<'a> {
    db: &'a Connection,
    table: &'a Table,
    order: String,
    placeholders: String,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(db: &'a Connection, table: &'a Table) -> Result<Self> {
        let order = match db.column_exists(Some("main"), table.name.as_str(), "rowid")? {
            true => vec!["rowid".to_owned()],
            false => Columns::of(db, &table.name)?.primary_key,
        };
        let placeholders = vec!["?"; order.len()].join(", ");
        Ok(Self { db, table, order: order.join(", "), placeholders })
    }

    fn rows_after(&self, key: &RowKey) -> String {
        let Self { table, order, placeholders, .. } = self;
        match key.is_empty() {
            true => format!("FROM {table} ORDER BY {order}"),
            false => format!("FROM {table} WHERE ({order}) > ({placeholders}) ORDER BY {order}"),
        }
    }

    /// Reads rows until either limit is reached, and at least one.
    pub(crate) fn read(&self, after: &RowKey, max_rows: usize, max_bytes: usize) -> Result<Batch> {
        let query = format!(
            "SELECT {}, {} {}",
            WIDE_COLUMNS.join(", "),
            self.order,
            self.rows_after(after)
        );
        let mut statement = self.db.prepare_cached(&query)?;
        let mut cursor = statement.query(params_from_iter(after))?;
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while let Some(row) = cursor.next()? {
            if rows.len() >= max_rows || bytes >= max_bytes {
                return Ok(Batch { rows, is_last: false });
            }
            for column in 0..WIDE_COLUMNS.len() {
                if let ValueRef::Text(value) | ValueRef::Blob(value) = row.get_ref(column)? {
                    bytes += value.len();
                }
            }
            let key = self.require_progress(after, row_key_at(row, WIDE_COLUMNS.len())?)?;
            rows.push((key, decode(self.table, row)));
        }
        Ok(Batch { rows, is_last: true })
    }

    /// Counts up to `max_rows` rows, and gives the last one's key if there may be more.
    pub(crate) fn count(&self, after: &RowKey, max_rows: u64) -> Result<(u64, Option<RowKey>)> {
        let (order, rows) = (&self.order, self.rows_after(after));
        let last = format!("SELECT {order} {rows} LIMIT 1 OFFSET {}", max_rows - 1);
        let last = self.db.query_row(&last, params_from_iter(after), |row| row_key_at(row, 0));
        if let Some(last) = last.optional()? {
            return Ok((max_rows, Some(self.require_progress(after, last)?)));
        }
        let rest = format!("SELECT count(*) FROM (SELECT 1 {rows})");
        Ok((self.db.query_row(&rest, params_from_iter(after), |row| row.get(0))?, None))
    }

    pub(crate) fn delete(&self, key: &RowKey) -> Result<()> {
        let Self { db, table, order, placeholders } = self;
        let delete = format!("DELETE FROM {table} WHERE ({order}) = ({placeholders})");
        match sql::execute(db, &delete, params_from_iter(key))? {
            1 => Ok(()),
            _ => Err(self.out_of_order()),
        }
    }

    /// A damaged b-tree could otherwise serve the same rows for ever.
    fn require_progress(&self, from: &RowKey, to: RowKey) -> Result<RowKey> {
        if *from == to { Err(self.out_of_order()) } else { Ok(to) }
    }

    fn out_of_order(&self) -> Error {
        Error::Damaged(format!("the rows of {:?} are out of order", self.table.name))
    }
}

fn row_key_at(row: &Row<'_>, first_column: usize) -> rusqlite::Result<RowKey> {
    (first_column..row.as_ref().column_count()).map(|column| row.get(column)).collect()
}
