//! The operations of a writer: look up, commit, take an epoch.

use rusqlite::Connection;

use crate::binding::{Binding, Epoch, Incarnation};
use crate::checkpoint::{self, Checkpoint};
use crate::error::{CorruptRow, Error, Result};
use crate::json::{self, Json};
use crate::record::Record;
use crate::schema::{self, Layout, Tables};
use crate::submission::Submission;
use crate::{narrow, scope, shape, sql, wide};

/// The ledger's answer to a submission. Only `New` allows the caller to write its data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the data may be written only if the outcome is `New`"]
#[non_exhaustive]
pub enum Outcome {
    /// The identity is unknown. This is its record, with the next sequence.
    New(Record),
    /// This request was committed before, as this record.
    Replay(Record),
    /// The identity was committed with another digest, as this record.
    Conflict(Record),
    /// The request was committed before, as this record, with another durability or compatibility.
    Incompatible(Record),
    /// This later epoch has superseded the submission's.
    Fenced(Epoch),
    /// The record, or the checkpoint that a new record needs, cannot be read.
    Corrupt(CorruptRow),
}

/// A ledger in the main database of a connection.
///
/// The handle holds only names. It serves any connection to the file, and stays right when another
/// connection migrates or a transaction rolls back. Statements go through the connection's cache;
/// a commit to a narrow ledger uses about a dozen, and rusqlite keeps 16 by default.
///
/// Methods take a [`Connection`], to which a transaction or savepoint dereferences. Begin writes as
/// `IMMEDIATE`: a deferred transaction that races another writer gets [`Error::Busy`] without waiting.
#[derive(Clone, Debug)]
pub struct Ledger {
    pub(crate) tables: Tables,
}

impl Ledger {
    /// Opens the ledger `name` in either shape, or creates it if nothing has that name.
    /// It reads no record, and writes only to create.
    pub fn open(db: &Connection, name: &str) -> Result<Self> {
        sql::atomically(db, || {
            if !schema::is_taken(db, name)? {
                Tables::new(name).create(db)?;
            }
            Self::find(db, Some(name))
        })
    }

    /// Opens an existing ledger without writing: `name`, or else the only table with a ledger's
    /// shape.
    pub fn find(db: &Connection, name: Option<&str>) -> Result<Self> {
        let name = sql::atomically(db, || shape::find_ledger(db, name))?;
        Ok(Self { tables: Tables::new(&name) })
    }

    /// The name of the ledger's main table.
    pub fn name(&self) -> &str {
        &self.tables.records.name
    }

    /// What [`commit`](Self::commit) would answer, without writing.
    pub fn lookup(&self, db: &Connection, submission: &Submission) -> Result<Outcome> {
        sql::atomically(db, || self.decide(db, &self.tables.layout(db)?, submission))
    }

    /// Records the submission if it is new, and prunes up to 64 records of the epochs that it
    /// supersedes in its shard and incarnation. Any other outcome writes nothing.
    ///
    /// An epoch above the current one becomes the current one. The first write to a wide ledger
    /// switches it to the narrow shape, without moving a row.
    ///
    /// # Errors
    ///
    /// [`Error::NoTransaction`] outside a transaction, and [`Error::FieldTooLong`] for a new record
    /// over the limits of [`Submission`].
    pub fn commit(&self, tx: &Connection, submission: &Submission) -> Result<Outcome> {
        self.write(tx, |layout| {
            let outcome = self.decide(tx, layout, submission)?;
            if let Outcome::New(record) = &outcome {
                let shard = self.advance(tx, layout, &record.binding, record.sequence)?;
                narrow::insert(tx, &self.tables, shard, record)?;
            }
            Ok(outcome)
        })
    }

    /// Takes the next epoch, starting from 1, which fences every earlier writer once `tx` commits.
    /// It prunes as a commit does.
    ///
    /// Records of the current epoch are never pruned. A writer that no longer needs its old keys
    /// keeps the ledger small by taking an epoch from time to time.
    pub fn take_epoch(
        &self,
        tx: &Connection,
        shard: &Json,
        incarnation: Incarnation,
    ) -> Result<Binding> {
        self.write(tx, |layout| {
            let current = self.checkpoint_for_write(tx, layout, shard, incarnation)?;
            let epoch = current.map_or(0, |current| current.epoch.0);
            let epoch = Epoch(epoch.checked_add(1).ok_or(Error::Exhausted("authority epoch"))?);
            let binding = Binding::new(shard.clone(), incarnation, epoch);
            self.advance(tx, layout, &binding, current.map_or(0, |current| current.sequence))?;
            Ok(binding)
        })
    }

    /// The record with this identity, fenced or not. A corrupt one is [`Error::CorruptRow`].
    pub fn get(&self, db: &Connection, binding: &Binding, key: &str) -> Result<Option<Record>> {
        sql::atomically(db, || {
            let layout = self.tables.layout(db)?;
            let record = self.find_record(db, &layout, binding, key)?;
            if record.is_none() && layout.has_narrow {
                narrow::require_shard_not_lost(db, &self.tables, &binding.shard)?;
            }
            Ok(record)
        })
    }

    /// The current epoch and last sequence, or `None` if the incarnation was never written to.
    pub fn checkpoint(
        &self,
        db: &Connection,
        shard: &Json,
        incarnation: Incarnation,
    ) -> Result<Option<Checkpoint>> {
        let tables = &self.tables;
        sql::atomically(db, || {
            checkpoint::read(db, tables, &tables.layout(db)?, shard, incarnation)
        })
    }

    fn write<T>(&self, tx: &Connection, work: impl FnOnce(&Layout) -> Result<T>) -> Result<T> {
        if tx.is_autocommit() {
            return Err(Error::NoTransaction);
        }
        sql::atomically(tx, || work(&self.tables.layout(tx)?))
    }

    /// Moves the checkpoint up to `binding` and `sequence`, and prunes records of earlier epochs.
    fn advance(
        &self,
        tx: &Connection,
        layout: &Layout,
        binding: &Binding,
        sequence: i64,
    ) -> Result<narrow::ShardId> {
        if !layout.has_narrow {
            self.tables.switch_to_narrow(tx, layout)?;
        }
        let shard = narrow::find_or_add_shard(tx, &self.tables, &binding.shard)?;
        let reached = Checkpoint { epoch: binding.epoch, sequence };
        checkpoint::raise(tx, &self.tables, shard, binding.incarnation, reached)?;
        narrow::prune(tx, &self.tables, shard, binding)?;
        Ok(shard)
    }

    /// The checkpoint that a write starts from.
    fn checkpoint_for_write(
        &self,
        db: &Connection,
        layout: &Layout,
        shard: &Json,
        incarnation: Incarnation,
    ) -> Result<Option<Checkpoint>> {
        let current = checkpoint::read(db, &self.tables, layout, shard, incarnation)?;
        if current.is_none() {
            narrow::require_small_shard(shard)?;
        }
        Ok(current)
    }

    fn find_record(
        &self,
        db: &Connection,
        layout: &Layout,
        binding: &Binding,
        key: &str,
    ) -> Result<Option<Record>> {
        let narrow = match layout.has_narrow {
            true => narrow::find(db, &self.tables, binding, key)?,
            false => None,
        };
        let Some(table) = &layout.wide else { return Ok(narrow) };
        match (narrow, wide::find(db, table, binding, key)?) {
            (Some(_), Some(record)) => Err(wide::duplicate(table, &record).into()),
            (narrow, wide) => Ok(narrow.or(wide)),
        }
    }

    fn decide(&self, db: &Connection, layout: &Layout, submission: &Submission) -> Result<Outcome> {
        match self.classify(db, layout, submission.to_record()) {
            Err(Error::CorruptRow(row)) => Ok(Outcome::Corrupt(*row)),
            other => other,
        }
    }

    fn classify(&self, db: &Connection, layout: &Layout, submitted: Record) -> Result<Outcome> {
        let binding = &submitted.binding;
        let original = self.find_record(db, layout, binding, &submitted.key)?;
        match (self.checkpoint_for_write(db, layout, &binding.shard, binding.incarnation), original)
        {
            // Fencing outranks a replay. Otherwise the answer would change once the record is pruned.
            (Ok(Some(current)), _) if binding.epoch < current.epoch => {
                Ok(Outcome::Fenced(current.epoch))
            }
            // A known record is answered even if the checkpoint is corrupt, since nothing is written.
            (Ok(_) | Err(Error::CorruptRow(_)), Some(original)) => {
                Ok(answer_retry(original, &submitted))
            }
            (Err(error), _) => Err(error),
            (Ok(current), None) => {
                narrow::require_no_overflow(&submitted)?;
                let last = current.map_or(0, |current| current.sequence);
                let sequence = last.checked_add(1).ok_or(Error::Exhausted("commit sequence"))?;
                Ok(Outcome::New(Record { sequence, ..submitted }))
            }
        }
    }
}

fn answer_retry(original: Record, retry: &Record) -> Outcome {
    if original.digest != retry.digest {
        Outcome::Conflict(original)
    } else if json::same(original.durability.as_str(), retry.durability.as_str())
        && scope::compatible(&original.scope_json(), &retry.scope_json())
    {
        Outcome::Replay(original)
    } else {
        Outcome::Incompatible(original)
    }
}
