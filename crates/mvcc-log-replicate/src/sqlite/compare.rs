//! Reads the replica back and compares it with what is expected.

use std::path::Path;

use mvcc_log_cdc::{ObjectKind, Rowid, Table};
use rusqlite::Connection;
use rusqlite::fallible_streaming_iterator::FallibleStreamingIterator;

use super::adapt::Trial;
use super::fault::Fault;
use super::objects::{self, key_of};
use super::rows::{Names, to_sqlite};
use super::schema::adapted_table;
use crate::diff::Expected;
use crate::{Difference, RowDifferences};

pub(super) fn compare(
    db: &Connection,
    expected: &Expected,
    path: &Path,
) -> Result<Vec<Difference>, Fault> {
    let (trial, recorded, mut present) =
        (Trial::new()?, objects::catalog(db)?, objects::present(db)?);
    let mut differences = Vec::new();
    for object in expected.objects() {
        let wanted = if object.table().is_some() {
            adapted_table(&trial, object)?
        } else {
            objects::adapted(object)
        };
        let detail = match present.remove(&key_of(object)) {
            None if recorded.get(&key_of(object)).is_some_and(|&(_, left_out)| left_out) => {
                continue;
            }
            None => Difference::MISSING,
            Some((_, sql)) if sql != wanted.sql => Difference::REDEFINED,
            Some(_) => {
                let rows = object
                    .table()
                    .map(|table| compare_rows(db, expected, table, path))
                    .transpose()?;
                differences.extend(rows.flatten());
                continue;
            }
        };
        differences.push(Difference::Object {
            kind: object.kind(),
            name: object.name().to_owned(),
            detail,
        });
    }
    // An index, view or trigger that the user added to the replica changes no data.
    let mut extra: Vec<_> = present
        .into_iter()
        .filter(|((kind, _), (name, _))| *kind == ObjectKind::Table && expected.keeps(name))
        .collect();
    extra.sort_unstable();
    differences.extend(extra.into_iter().map(|((kind, _), (name, _))| Difference::Object {
        kind,
        name,
        detail: Difference::EXTRA,
    }));
    for (field, source) in [
        ("user_version", expected.header.user_version),
        ("application_id", expected.header.application_id),
    ] {
        let replica = db.pragma_query_value(None, field, |row| row.get(0))?;
        differences.extend((replica != source).then_some(Difference::Header {
            field,
            source,
            replica,
        }));
    }
    Ok(differences)
}

fn compare_rows(
    db: &Connection,
    expected: &Expected,
    table: &Table,
    path: &Path,
) -> Result<Option<Difference>, Fault> {
    let Names { table: name, rowid, columns } = Names::of(db, table)?;
    let mut select =
        db.prepare(&format!("SELECT {rowid}, {} FROM {name} ORDER BY 1", columns.join(", ")))?;
    let mut rows = select.query([])?;
    let [mut missing, mut extra, mut changed]: [RowDifferences; 3] = Default::default();
    rows.advance()?;
    let mut visit =
        |rowid: Option<Rowid>, values: &[mvcc_log_cdc::Value<'_>]| -> rusqlite::Result<()> {
            while let Some(held) = rows.get() {
                let held_rowid = Rowid(held.get(0)?);
                if rowid.is_some_and(|rowid| rowid < held_rowid) {
                    break;
                }
                if rowid != Some(held_rowid) {
                    extra.add(held_rowid);
                    rows.advance()?;
                    continue;
                }
                if !values
                    .iter()
                    .enumerate()
                    .all(|(slot, &value)| held.get_ref(slot + 1) == Ok(to_sqlite(value)))
                {
                    changed.add(held_rowid);
                }
                return rows.advance();
            }
            rowid.into_iter().for_each(|rowid| missing.add(rowid));
            Ok(())
        };
    expected
        .for_each_row(table, |rowid, values| {
            visit(Some(rowid), values).map_err(|error| Fault::from(error).about(path))
        })
        .map_err(Fault::Other)?;
    visit(None, &[])?;
    Ok(Difference::rows(table.name(), [missing, extra, changed]))
}
