//! The stored formats of a replica. Format 1 has no origin, and becomes format 2 with its next commit.

use rusqlite::{Connection, Row};

use super::fault::damaged;
use super::{objects, oldest};
use crate::Origin;
use crate::error::Fault;

/// The format that is written.
pub(super) const FORMAT: i64 = 2;

/// The origin in a row of `_mvcc_log_state`. A newer format is refused.
pub(super) fn origin(state: &Row<'_>) -> Result<Option<Origin>, Fault> {
    match state.get("format") {
        Ok(1) => Ok(None),
        Ok(FORMAT) => {
            let origin =
                state.get::<_, String>("origin").ok().and_then(|text| Origin::parse(&text));
            origin.map(Some).ok_or_else(|| damaged("_mvcc_log_state has no valid origin"))
        }
        _ => Err(Fault::newer_format()),
    }
}

/// Adds the column that format 1 lacks.
pub(super) fn upgrade(db: &Connection) -> Result<(), Fault> {
    if !db.column_exists(None, "_mvcc_log_state", "origin")? {
        db.execute_batch("ALTER TABLE _mvcc_log_state ADD COLUMN origin TEXT")?;
    }
    Ok(())
}

/// The oldest replicas have rowids that VACUUM may change, and objects that SQLite 3.40 cannot read.
pub(super) fn has_old_faults(db: &Connection) -> bool {
    let look = || {
        let is_too_new = objects::catalog(db)?.values().any(|object| {
            !object.left_out && oldest::check(object.sql.as_deref().unwrap_or_default()).is_err()
        });
        Ok::<_, Fault>(is_too_new || !objects::unguarded_tables(db)?.is_empty())
    };
    look().unwrap_or(true)
}
