//! Reading, writing and pruning rows in the narrow shape.

use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::binding::{Binding, Incarnation};
use crate::error::{Error, Result};
use crate::json::Json;
use crate::receipt;
use crate::record::Record;
use crate::schema::Tables;
use crate::scope::Scope;
use crate::sql::{self, OwnedValue, StrictRow};

const SHARD_IS_GONE: &str = "its shard's row is gone; restore that from a backup";
const PRUNED_PER_WRITE: u32 = 64;

/// At 4 KiB pages, a `WITHOUT ROWID` row or an index entry spills above 1,002 bytes and an ordinary
/// row above 4,061. A record's texts add up to 864, which leaves room for its integers and header.
pub(crate) fn require_no_overflow(record: &Record) -> Result<()> {
    require_within("key", &record.key, 256)?;
    require_within("digest", &record.digest, 160)?;
    require_within("operation id", &record.operation_id, 160)?;
    require_within("durability", record.durability.as_str(), 64)?;
    match &record.scope {
        Scope::Verbatim(scope) => require_within("scope", scope.as_str(), 4000),
        Scope::Compact { transaction_id, priority, .. } => {
            require_within("transaction id", transaction_id, 160)?;
            require_within("priority", priority, 64)
        }
    }
}

pub(crate) fn require_small_shard(shard: &Json) -> Result<()> {
    require_within("shard", shard.as_str(), 960)
}

fn require_within(field: &'static str, text: &str, limit: usize) -> Result<()> {
    match text.len() {
        bytes if bytes > limit => Err(Error::FieldTooLong { field, bytes, limit }),
        _ => Ok(()),
    }
}

/// The number that stands for a shard's JSON.
#[derive(Clone, Copy)]
pub(crate) struct ShardId(pub(crate) i64);

fn find_shard(db: &Connection, tables: &Tables, shard: &Json) -> Result<Option<ShardId>> {
    let find = format!("SELECT id FROM {} WHERE json = ?1", tables.shards);
    let id = db.prepare_cached(&find)?.query_row([shard.as_str()], |row| row.get(0)).optional()?;
    Ok(id.map(ShardId))
}

/// Fails if `shard` has no row and some shard's row was deleted. It may be that shard, whose
/// records would then look absent.
pub(crate) fn require_shard_not_lost(db: &Connection, tables: &Tables, shard: &Json) -> Result<()> {
    match find_shard(db, tables, shard)? {
        Some(_) => Ok(()),
        None => require_no_lost_shard(db, tables),
    }
}

/// Fails if a checkpoint refers to a shard's row that was deleted. A new shard could take over its
/// id, and with that its records.
pub(crate) fn require_no_lost_shard(db: &Connection, tables: &Tables) -> Result<()> {
    let Tables { shards, checkpoints, .. } = tables;
    // Ids count up from 1, so the checkpoints are searched only if an id is missing.
    let lacks_an_id = format!(
        "SELECT 1 WHERE (SELECT count(*) FROM {shards}) < (SELECT max(shard) FROM {checkpoints})"
    );
    if !sql::exists(db, &lacks_an_id, [])? {
        return Ok(());
    }
    let orphans = format!(
        "SELECT shard, incarnation FROM {checkpoints} WHERE shard NOT IN (SELECT id FROM {shards})"
    );
    sql::for_each(db, &orphans, |row| {
        Err(StrictRow(row).corrupt(&checkpoints.name, 2, SHARD_IS_GONE.to_owned()))
    })
}

/// Stores `shard` unless it is there already.
pub(crate) fn find_or_add_shard(db: &Connection, tables: &Tables, shard: &Json) -> Result<ShardId> {
    if let Some(id) = find_shard(db, tables, shard)? {
        return Ok(id);
    }
    sql::execute(
        db,
        &format!("INSERT INTO {}(json) VALUES (?1)", tables.shards),
        [shard.as_str()],
    )?;
    Ok(ShardId(db.last_insert_rowid()))
}

pub(crate) fn select(tables: &Tables) -> String {
    let Tables { records, shards, verbatim, .. } = tables;
    format!(
        "SELECT coalesce(s.json, r.shard) AS shard, shard_incarnation, epoch, key, digest, sequence,
            operation, durability, committed_at, transaction_id, priority, opened_before, verbatim,
            receipt, scope
         FROM {records} r LEFT JOIN {shards} s ON s.id = r.shard
         LEFT JOIN {verbatim} v ON v.id = r.verbatim"
    )
}

/// For a query that puts a shard's JSON in the first column, or else the id that it did not find.
pub(crate) fn require_joined_shard(row: StrictRow<'_>) -> Result<(), String> {
    if row.integer(0).is_ok() { Err(SHARD_IS_GONE.to_owned()) } else { Ok(()) }
}

/// Validates a row of [`select`].
pub(crate) fn decode(tables: &Tables, row: &Row<'_>) -> Result<Record> {
    let row = StrictRow(row);
    let record = || {
        require_joined_shard(row)?;
        if !row.is_null(12) && row.is_null(13) && row.is_null(14) {
            return Err("its verbatim text is gone".to_owned());
        }
        let scope = match row.is_null(14) {
            true => Scope::Compact {
                transaction_id: row.text(9)?.to_owned(),
                priority: row.text(10)?.to_owned(),
                opened_before: row.integer(11)?,
            },
            false => Scope::Verbatim(row.json(14)?),
        };
        let mut record = Record {
            binding: row.binding()?,
            key: row.text(3)?.to_owned(),
            digest: row.text(4)?.to_owned(),
            sequence: row.at_least(5, 1)?,
            operation_id: row.text(6)?.to_owned(),
            durability: row.json(7)?,
            committed_at: row.integer(8)?,
            scope,
            verbatim_receipt: None,
        };
        if !row.is_null(13) {
            let stored = row.text(13)?;
            if receipt::validate(stored, &record)? != record.sequence {
                return Err("the receipt's commit_sequence differs from the row's".to_owned());
            }
            record.verbatim_receipt = Some(stored.to_owned());
        }
        Ok(record)
    };
    record().map_err(|cause| row.corrupt(&tables.records.name, 4, cause))
}

pub(crate) fn find(
    db: &Connection,
    tables: &Tables,
    binding: &Binding,
    key: &str,
) -> Result<Option<Record>> {
    let query = format!(
        "{} WHERE s.json = ?1 AND shard_incarnation = ?2 AND epoch = ?3
         AND key IN (?4, CAST(?4 AS BLOB))",
        select(tables)
    );
    let mut found = sql::collect(db, &query, binding.identity(key), |row| Ok(decode(tables, row)))?;
    found.pop().transpose()
}

pub(crate) fn has_rows(
    db: &Connection,
    tables: &Tables,
    shard: &Json,
    incarnation: Incarnation,
) -> Result<bool> {
    let query = format!(
        "SELECT 1 FROM {} s CROSS JOIN {} r
         WHERE s.json = ?1 AND r.shard = s.id AND shard_incarnation = ?2",
        tables.shards, tables.records
    );
    sql::exists(db, &query, (shard.as_str(), incarnation.0))
}

pub(crate) fn insert(
    db: &Connection,
    tables: &Tables,
    shard: ShardId,
    record: &Record,
) -> Result<()> {
    let (transaction_id, priority, opened_before, scope) = match &record.scope {
        Scope::Compact { transaction_id, priority, opened_before } => {
            (Some(transaction_id), Some(priority), Some(opened_before), None)
        }
        Scope::Verbatim(scope) => (None, None, None, Some(scope.as_str())),
    };
    // Text that cannot be rebuilt goes to a rowid table, where four times as much fits in a page.
    let mut verbatim = None;
    if scope.is_some() || record.verbatim_receipt.is_some() {
        let keep = format!("INSERT INTO {}(receipt, scope) VALUES (?1, ?2)", tables.verbatim);
        sql::execute(db, &keep, (&record.verbatim_receipt, scope))?;
        verbatim = Some(db.last_insert_rowid());
    }
    let insert = format!("INSERT INTO {} VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)", tables.records);
    let values = params![
        shard.0,
        record.binding.incarnation.0,
        record.binding.epoch.0,
        record.key,
        record.digest,
        record.sequence,
        record.operation_id,
        record.durability.as_str(),
        record.committed_at,
        transaction_id,
        priority,
        opened_before,
        verbatim,
    ];
    sql::execute(db, &insert, values).map(drop)
}

/// Deletes a bounded number of the records that the epoch of `current` supersedes.
pub(crate) fn prune(
    db: &Connection,
    tables: &Tables,
    shard: ShardId,
    current: &Binding,
) -> Result<()> {
    let Tables { records, verbatim, .. } = tables;
    let rows = format!("FROM {records} WHERE shard = ?1 AND shard_incarnation = ?2");
    let superseded: Vec<(OwnedValue, OwnedValue, Option<OwnedValue>)> = sql::collect(
        db,
        &format!("SELECT epoch, key, verbatim {rows} AND epoch < ?3 LIMIT {PRUNED_PER_WRITE}"),
        (shard.0, current.incarnation.0, current.epoch.0),
        |row| row.try_into(),
    )?;
    for (epoch, key, verbatim_id) in superseded {
        let delete = format!("DELETE {rows} AND epoch = ?3 AND key = ?4");
        sql::execute(db, &delete, (shard.0, current.incarnation.0, epoch, key))?;
        if let Some(id) = verbatim_id {
            sql::execute(db, &format!("DELETE FROM {verbatim} WHERE id = ?1"), [id])?;
        }
    }
    Ok(())
}
