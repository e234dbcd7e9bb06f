//! Finds the user's index that has refused a row of the source's.

use mvcc_log_cdc::ObjectKind;
use rusqlite::{Connection, ErrorCode};

use super::survey::{Kind, survey};
use crate::error::Fault;
use crate::sqlite::fault::is_lacking;
use crate::sqlite::loose;

/// How SQLite's message lists the columns of a unique index.
const UNIQUE_COLUMNS: &str = "
    SELECT group_concat(?2 || '.' || name, ', ') FROM pragma_index_info(?1)
    WHERE (SELECT \"unique\" FROM pragma_index_list(?2) WHERE name = ?1)";

/// What to do about `error`, if an index of the user's on this table has caused it.
pub(in crate::sqlite) fn remedy_for_users_index(
    db: &Connection,
    table: &str,
    error: &rusqlite::Error,
) -> Result<Option<String>, Fault> {
    let message = error.to_string();
    let clash = message.strip_prefix("UNIQUE constraint failed: ");
    let is_from_a_function =
        error.sqlite_error_code() == Some(ErrorCode::Unknown) && !is_lacking(error);
    let mut suspects = Vec::new();
    for index in survey(db)? {
        if index.kind != Kind::Object(ObjectKind::Index) || !index.is_on(table) {
            continue;
        }
        let name = index.name;
        let columns: Option<String> =
            db.query_row(UNIQUE_COLUMNS, [&name, &index.table], |row| row.get(0))?;
        if clash.is_some_and(|about| {
            Some(about) == columns.as_deref() || about == format!("index '{name}'")
        }) {
            return Ok(Some(format!(
                "the index {name:?} is not the source's; drop it, or make it without UNIQUE"
            )));
        }
        if is_from_a_function && loose::computes(&index.sql) {
            suspects.push(name);
        }
    }
    suspects.sort_unstable();
    Ok((!suspects.is_empty()).then(|| {
        format!("the indexes {suspects:?} are not the source's; drop or change the one whose expression fails on this row")
    }))
}
