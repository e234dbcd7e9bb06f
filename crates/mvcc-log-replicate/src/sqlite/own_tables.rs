//! The replica's own tables: its position, and the ledger that fences replicators.

use mvcc_log_cdc::Position;
use mvcc_log_ledger::{Binding, Incarnation, Json, Ledger, Outcome, Submission};
use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior};

use super::fault::damaged;
use super::formats::{self, FORMAT};
use crate::error::Fault;
use crate::target::{has_moved, log_new_epoch, now};
use crate::{Context, Heartbeat, Selection, TargetState};

/// Every table and index that is ours starts with this.
pub(super) const PREFIX: &str = "_mvcc_log_";
const LEDGER: &str = "_mvcc_log_ledger";
/// The table for a follower's report, which the first follower makes.
const HEARTBEAT: &str = "_mvcc_log_heartbeat";

const INCARNATION: Incarnation = Incarnation(1);
/// Only records of earlier epochs can be pruned, so a long run takes a new one this often.
const COMMITS_PER_EPOCH: u32 = 16;

const CREATE: &str = "
    CREATE TABLE _mvcc_log_state(
        id INTEGER PRIMARY KEY CHECK (id = 1), format INTEGER NOT NULL, position TEXT NOT NULL,
        selection TEXT NOT NULL, epoch INTEGER NOT NULL, updated_at INTEGER NOT NULL, last_error TEXT, origin TEXT);
    CREATE TABLE _mvcc_log_catalog(type TEXT NOT NULL, name TEXT NOT NULL, sql TEXT, left_out INTEGER NOT NULL)";

/// Whether a name is kept for our own objects. SQLite's names ignore case.
pub(super) fn is_reserved(name: &str) -> bool {
    name.to_ascii_lowercase().starts_with(PREFIX)
}

/// What this replicator knows of the replica, by which it notices another.
#[derive(Default)]
pub(super) struct Fence {
    /// The committed position, as we know it.
    pub(super) position: Option<Position>,
    /// Our committed epoch, and the one in the open transaction.
    held: Option<Binding>,
    current: Option<(Ledger, Binding)>,
    commits: u32,
}

impl Fence {
    /// Checks or takes the epoch. It has to come first in a write transaction. `false` if the epoch is ours now, but the
    /// position is not the one that we read.
    pub(super) fn claim(&mut self, db: &Connection) -> Result<bool, Fault> {
        let stored = read(db)?;
        if stored.is_none() && !has_own_tables(db)? {
            db.execute_batch(CREATE)?;
        } else if self.held.is_none() {
            formats::upgrade(db)?;
        }
        let (ledger, shard) = (Ledger::open(db, LEDGER)?, Json::string("replica"));
        let epoch =
            ledger.checkpoint(db, &shard, INCARNATION)?.map(|checkpoint| checkpoint.epoch());
        let binding = match &self.held {
            Some(held) if Some(held.epoch) != epoch => return Err(Fault::fenced()),
            Some(held) if self.commits < COMMITS_PER_EPOCH => held.clone(),
            _ => ledger.take_epoch(db, &shard, INCARNATION)?,
        };
        if self.held.is_none() {
            log_new_epoch(binding.epoch.0.cast_unsigned());
        }
        self.current = Some((ledger, binding));
        Ok(!has_moved(stored.as_ref(), self.position))
    }

    /// Stores the position. It has to come last in a write transaction.
    pub(super) fn record(
        &self,
        db: &Connection,
        position: &Position,
        context: &Context,
    ) -> Result<(), Fault> {
        let Some((ledger, binding)) = &self.current else {
            return Err(Fault::failed("no epoch is held"));
        };
        // A snapshot may bring the replica to the same position twice, but never as the same commit.
        let (to, from) =
            (position.to_string(), self.position.map(|from| from.to_string()).unwrap_or_default());
        let key = format!("{}:{to}", self.commits);
        let outcome = ledger.commit(db, &Submission::new(binding, &key, &from))?;
        if !matches!(outcome, Outcome::New(_)) {
            return Err(damaged(format_args!("its ledger refuses position {to} ({outcome:?})")));
        }
        let mut put = db.prepare_cached(
            "INSERT OR REPLACE INTO _mvcc_log_state VALUES(1, ?, ?, ?, ?, ?, NULL, ?)",
        )?;
        let (selection, origin) = (context.selection.encode(), context.origin.encode());
        put.execute((FORMAT, to, selection, binding.epoch.0, now(), origin))?;
        Ok(())
    }

    /// Notes that the write transaction has committed, with its epoch.
    pub(super) fn confirm(&mut self) {
        let binding = self.current.take().map(|(_, binding)| binding);
        self.commits = if binding == self.held { self.commits + 1 } else { 1 };
        self.held = binding;
    }
}

fn has_own_tables(db: &Connection) -> Result<bool, Fault> {
    Ok(db
        .prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = '_mvcc_log_state'")?
        .exists([])?)
}

/// `None` for an empty database; an error for one with other data.
pub(super) fn read(db: &Connection) -> Result<Option<TargetState>, Fault> {
    if !has_own_tables(db)? {
        let first = "SELECT type || ' ' || name FROM sqlite_schema WHERE name NOT LIKE 'sqlite\\_%' ESCAPE '\\'
                     UNION ALL SELECT 'a user_version' FROM pragma_user_version WHERE user_version
                     UNION ALL SELECT 'an application_id' FROM pragma_application_id WHERE application_id";
        return match db.query_row(first, [], |row| row.get::<_, String>(0)).optional()? {
            None => Ok(None),
            Some(found) => Err(Fault::refused(format_args!(
                "it holds other data ({found}) and is no replica, so it is left as it is"
            ))
            .advise("choose another target")),
        };
    }
    let damaged = |what: &str| damaged(format_args!("_mvcc_log_state {what}"));
    let mut select = db.prepare_cached(
        "SELECT format, position, selection, epoch, updated_at, last_error, * FROM _mvcc_log_state",
    )?;
    let mut rows = select.query([])?;
    let row = rows.next()?.ok_or_else(|| damaged("is empty"))?;
    let origin = formats::origin(row)?;
    let text = |index| row.get::<_, String>(index).ok();
    let number = |index| row.get::<_, u64>(index).ok();
    let invalid = |what| damaged(&format!("has no valid {what}"));
    let mut state = TargetState {
        position: text(1).and_then(|text| text.parse().ok()).ok_or_else(|| invalid("position"))?,
        selection: text(2)
            .as_deref()
            .and_then(Selection::parse)
            .ok_or_else(|| invalid("selection"))?,
        epoch: number(3).ok_or_else(|| invalid("epoch"))?,
        updated_at: number(4),
        last_error: text(5),
        origin,
        heartbeat: None,
    };
    if db.table_exists(None, HEARTBEAT)? {
        let stored =
            db.query_row(&format!("SELECT * FROM {HEARTBEAT}"), [], |row| row.get::<_, String>(0));
        state.heartbeat = stored.optional()?.as_deref().and_then(Heartbeat::parse);
    }
    Ok(Some(state))
}

/// Does nothing if another replicator has moved the replica from `position`.
pub(super) fn record_heartbeat(
    db: &Connection,
    position: Position,
    heartbeat: Option<Heartbeat>,
) -> Result<(), Fault> {
    let transaction = Transaction::new_unchecked(db, TransactionBehavior::Immediate)?;
    if read(db)?.is_some_and(|state| state.position == position) {
        db.execute_batch(&format!(
            "CREATE TABLE IF NOT EXISTS {HEARTBEAT}(latest TEXT NOT NULL); DELETE FROM {HEARTBEAT}"
        ))?;
        if let Some(heartbeat) = heartbeat {
            db.execute(&format!("INSERT INTO {HEARTBEAT} VALUES(?)"), [heartbeat.encode()])?;
        }
        record_error(db, None)?;
    }
    Ok(transaction.commit()?)
}

pub(super) fn record_error(db: &Connection, message: Option<&str>) -> Result<(), Fault> {
    db.execute("UPDATE _mvcc_log_state SET last_error = ?1 WHERE last_error IS NOT ?1", [message])?;
    Ok(())
}
