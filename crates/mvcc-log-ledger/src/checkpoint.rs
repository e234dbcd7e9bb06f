//! The current epoch and last sequence of each shard and incarnation.
//!
//! A legacy checkpoint table has columns that we cannot fill, so it is only ever read. The ledger
//! writes its own, and the higher value of the two counts.

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Row};

use crate::binding::{Epoch, Incarnation};
use crate::error::{CorruptRow, Error, Result};
use crate::json::Json;
use crate::narrow::{self, ShardId};
use crate::schema::{Layout, Table, Tables};
use crate::sql::{self, StrictRow};
use crate::wide;

/// How far a shard's incarnation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub(crate) epoch: Epoch,
    pub(crate) sequence: i64,
}

impl Checkpoint {
    /// The current epoch. Lower ones are fenced.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// The last commit's sequence, or 0 before the first commit.
    pub fn sequence(&self) -> u64 {
        self.sequence.unsigned_abs()
    }

    pub(crate) fn highest(self, other: Self) -> Self {
        Self { epoch: self.epoch.max(other.epoch), sequence: self.sequence.max(other.sequence) }
    }
}

/// One checkpoint table.
struct CheckpointTable<'a> {
    table: &'a Table,
    select: String,
    filter: &'static str,
    is_legacy: bool,
}

impl<'a> CheckpointTable<'a> {
    fn own(tables: &'a Tables) -> Self {
        let select = format!(
            "SELECT coalesce(s.json, c.shard) AS shard, incarnation, epoch, sequence
             FROM {} c LEFT JOIN {} s ON s.id = c.shard",
            tables.checkpoints, tables.shards
        );
        let filter = "s.json = ?1 AND incarnation = ?2";
        Self { table: &tables.checkpoints, select, filter, is_legacy: false }
    }

    fn legacy(table: &'a Table) -> Self {
        let select = format!(
            "SELECT shard_json, incarnation, authority_epoch, commit_sequence FROM {table}"
        );
        Self { table, select, filter: wide::MATCHES_INCARNATION, is_legacy: true }
    }

    fn decode(&self, row: &Row<'_>) -> Result<Checkpoint> {
        let row = StrictRow(row);
        let checkpoint = || {
            if !self.is_legacy {
                narrow::require_joined_shard(row)?;
            }
            row.text(0)?;
            row.integer(1)?;
            // Only our own table has sequence 0, for an epoch that was taken before any commit.
            let sequence = row.at_least(3, if self.is_legacy { 1 } else { 0 })?;
            Ok(Checkpoint { epoch: Epoch(row.integer(2)?), sequence })
        };
        checkpoint().map_err(|cause| row.corrupt(&self.table.name, 2, cause))
    }

    fn read(
        &self,
        db: &Connection,
        shard: &Json,
        incarnation: Incarnation,
    ) -> Result<Vec<Checkpoint>> {
        let query = format!("{} WHERE {}", self.select, self.filter);
        sql::collect(db, &query, (shard.as_str(), incarnation.0), |row| Ok(self.decode(row)))?
            .into_iter()
            .collect()
    }
}

fn corrupt(table: &Table, shard: &Json, incarnation: Incarnation, cause: &str) -> CorruptRow {
    CorruptRow::new(&table.name, [shard.as_str().into(), ValueRef::Integer(incarnation.0)], cause)
}

/// What the legacy checkpoint tables say. If there are several, they have to agree.
fn read_legacy(
    db: &Connection,
    layout: &Layout,
    shard: &Json,
    incarnation: Incarnation,
) -> Result<Option<Checkpoint>> {
    let mut agreed = None;
    for table in &layout.legacy_checkpoints {
        for checkpoint in CheckpointTable::legacy(table).read(db, shard, incarnation)? {
            if *agreed.get_or_insert(checkpoint) != checkpoint {
                let cause = "another checkpoint table disagrees; rename the one of another ledger";
                return Err(corrupt(table, shard, incarnation, cause).into());
            }
        }
    }
    Ok(agreed)
}

/// `None` only if nothing was ever committed: records without a checkpoint are an error, because
/// the sequence would start again.
pub(crate) fn read(
    db: &Connection,
    tables: &Tables,
    layout: &Layout,
    shard: &Json,
    incarnation: Incarnation,
) -> Result<Option<Checkpoint>> {
    let legacy = read_legacy(db, layout, shard, incarnation)?;
    if let (None, Some(table)) = (legacy, &layout.wide)
        && wide::has_rows(db, table, shard, incarnation)?
    {
        let cause = "it is missing, and can be derived only once all its wide rows are migrated";
        return Err(corrupt(table, shard, incarnation, cause).into());
    }
    if !layout.has_narrow {
        return Ok(legacy);
    }
    let own = CheckpointTable::own(tables).read(db, shard, incarnation)?.pop();
    if own.is_none() {
        narrow::require_shard_not_lost(db, tables, shard)?;
        if narrow::has_rows(db, tables, shard, incarnation)? {
            let cause = "it is missing, although there are records";
            return Err(corrupt(&tables.checkpoints, shard, incarnation, cause).into());
        }
    }
    Ok(own.into_iter().chain(legacy).reduce(Checkpoint::highest))
}

/// Raises the ledger's own checkpoint to at least `to`. A corrupt one is not overwritten, so
/// that it is still reported.
pub(crate) fn raise(
    db: &Connection,
    tables: &Tables,
    shard: ShardId,
    incarnation: Incarnation,
    to: Checkpoint,
) -> Result<()> {
    let upsert = format!(
        "INSERT INTO {} VALUES (?1, ?2, ?3, ?4)
         ON CONFLICT DO UPDATE SET epoch = max(epoch, ?3), sequence = max(sequence, ?4)
         WHERE typeof(epoch) = 'integer' AND typeof(sequence) = 'integer' AND sequence >= 0",
        tables.checkpoints
    );
    sql::execute(db, &upsert, (shard.0, incarnation.0, to.epoch.0, to.sequence)).map(drop)
}

/// The checkpoint that covers moved rows, whose highest values are `moved`. A legacy checkpoint
/// alone decides the epoch, so that moving a row fences nobody.
pub(crate) fn covering_moved_rows(
    db: &Connection,
    layout: &Layout,
    shard: &Json,
    incarnation: Incarnation,
    moved: Checkpoint,
) -> Result<Checkpoint> {
    match read_legacy(db, layout, shard, incarnation) {
        Ok(Some(legacy)) => Ok(Checkpoint { epoch: legacy.epoch, ..legacy.highest(moved) }),
        // A corrupt checkpoint stays where it is and keeps refusing commits.
        Ok(None) | Err(Error::CorruptRow(_)) => Ok(moved),
        Err(error) => Err(error),
    }
}

pub(crate) fn corrupt_rows(
    db: &Connection,
    tables: &Tables,
    layout: &Layout,
) -> Result<Vec<CorruptRow>> {
    let own = layout.has_narrow.then(|| CheckpointTable::own(tables));
    let mut corrupt = Vec::new();
    for source in layout.legacy_checkpoints.iter().map(CheckpointTable::legacy).chain(own) {
        sql::for_each(db, &source.select, |row| {
            if let Err(Error::CorruptRow(row)) = source.decode(row) {
                corrupt.push(*row);
            }
            Ok(())
        })?;
    }
    Ok(corrupt)
}

/// The fault of the ledger's own checkpoint, if it would hand out a sequence up to `last` again.
pub(crate) fn fault_if_behind(
    db: &Connection,
    tables: &Tables,
    shard: &Json,
    incarnation: Incarnation,
    last: i64,
) -> Result<Option<CorruptRow>> {
    match CheckpointTable::own(tables).read(db, shard, incarnation) {
        Ok(own) if own.iter().all(|own| own.sequence < last) => {
            let cause = format!("it is missing or behind the record with sequence {last}");
            Ok(Some(corrupt(&tables.checkpoints, shard, incarnation, &cause)))
        }
        // `corrupt_rows` reports a checkpoint that cannot be read.
        Ok(_) | Err(Error::CorruptRow(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
