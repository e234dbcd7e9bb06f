//! Reads the replica back and compares it with what is expected.

use mvcc_log_cdc::ObjectKind;
use rusqlite::Connection;

use super::adapt::Trial;
use super::held::{Held, select_all};
use super::objects::{self, key_of};
use super::schema::{adapted, is_held_as};
use super::session::read_header;
use crate::Difference;
use crate::compare::Expected;
use crate::error::Fault;

pub(super) fn compare(db: &Connection, expected: &Expected) -> Result<Vec<Difference>, Fault> {
    let (trial, recorded, mut present) =
        (Trial::new()?, objects::catalog(db)?, objects::present(db)?);
    let mut differences = Vec::new();
    for object in expected.objects.iter() {
        let wanted = adapted(&trial, object)?;
        let detail = match present.remove(&key_of(object)) {
            _ if recorded.get(&key_of(object)).is_some_and(|known| known.left_out) => continue,
            None => Difference::MISSING,
            Some(held) if !is_held_as(&held.sql, object, &wanted.sql) => Difference::REDEFINED,
            Some(_) => {
                if let Some(table) = object.table().filter(|table| !table.is_without_rowid()) {
                    let mut select = select_all(db, table)?;
                    differences.extend(expected.compare_rows(table, Held::new(&mut select)?)?);
                }
                continue;
            }
        };
        differences.push(Difference::object(object.kind(), object.name(), detail));
    }
    // A column, index, view or trigger that the user added to the replica changes no data.
    let mut extra: Vec<_> = present
        .into_iter()
        .filter(|((kind, _), held)| *kind == ObjectKind::Table && expected.filter.keeps(&held.name))
        .map(|(_, held)| held.name)
        .collect();
    extra.sort_unstable();
    differences.extend(
        extra.iter().map(|name| Difference::object(ObjectKind::Table, name, Difference::EXTRA)),
    );
    differences.extend(expected.compare_header(read_header(db)?));
    Ok(differences)
}
