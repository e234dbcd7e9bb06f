//! Digests of some rows of each table that has something hidden, and which other columns are still to be filled.

use std::collections::{BTreeMap, HashMap, HashSet};

use mvcc_log_format::Rowid;
use mvcc_log_history::{Base, DatabaseImage};

use super::kinship::name_of;
use super::likeness::{COMMON, Cell, Row, row_of};
use super::tracked::Tracked;
use crate::{CdcError, Table};

/// The most values in a table's sample, and the most bytes of the database that are read for it.
const SAMPLE_CELLS: usize = 1 << 18;
const SAMPLE_BYTES: usize = 16 << 20;
/// How many rows of a suspect are compared. A column that has had this many values is no longer suspected.
pub(super) const SUSPECT_ROWS: usize = 64;

#[derive(Clone, Default)]
pub(super) struct Sample {
    pub(super) rows: BTreeMap<Rowid, Row>,
    /// Whether the table may have rows that the sample lacks.
    pub(super) is_partial: bool,
}

/// Whether a sample that has `rows` rows of this table has room for another.
pub(super) fn fits(rows: usize, table: &Table) -> bool {
    rows * table.columns().map_or(1, <[_]>::len) < SAMPLE_CELLS
}

/// What is known of one table's rows.
#[derive(Clone, Default)]
pub(super) struct Contents {
    /// Its name in the pages that this generation builds on, if it is there.
    pub(super) name_in_base: Option<String>,
    /// Kept only for a table with something hidden.
    pub(super) sample: Sample,
    /// How many values each column has had, by name, for those that have had few.
    pub(super) value_counts: HashMap<String, usize>,
    /// Whether it is known never to have had a row.
    pub(super) is_empty: bool,
    /// Whether the stream has met a row of it in the log.
    pub(super) has_had_rows: bool,
}

impl Contents {
    /// For a table whose earlier rows the source does not have.
    pub(super) fn unknown() -> Self {
        Self { sample: Sample { is_partial: true, ..Sample::default() }, ..Self::default() }
    }
}

/// The first rows of a table in the database file, and whether it has more. A sample that `is_kept` is longer.
pub(super) fn first_rows(
    image: &DatabaseImage,
    root_page: i64,
    table: &Table,
    is_kept: bool,
) -> Result<(Vec<(Rowid, Row)>, bool), CdcError> {
    let Some(columns) = table.columns().filter(|_| !table.is_without_rowid()) else {
        return Ok((Vec::new(), true));
    };
    let wanted = if is_kept { SAMPLE_CELLS / columns.len().max(1) } else { SUSPECT_ROWS };
    let (mut rows, mut bytes) = (Vec::new(), 0);
    // The walk ends with an error, or with `None` once there are enough rows.
    let walked: Result<(), Option<CdcError>> =
        image.walk().for_each_record(root_page, |rowid, record| {
            rows.push((rowid, row_of(table, rowid, record)));
            bytes += record.as_bytes().len();
            if rows.len() < wanted && bytes < SAMPLE_BYTES { Ok(()) } else { Err(None) }
        });
    match walked {
        // Damage is for the snapshot to report, which may not even want this table.
        Err(Some(error)) if error.kind() != crate::ErrorKind::Corrupt => {
            Err(error.in_table(&name_of(table)))
        }
        walked => Ok((rows, walked.is_err())),
    }
}

/// The rowids and the telling values of some suspect rows.
pub(super) struct Sought {
    rowids: HashSet<Rowid>,
    values: HashSet<Cell>,
}

impl Sought {
    pub(super) fn new<'r>(rows: impl Iterator<Item = &'r (Rowid, Row)>) -> Self {
        let mut sought = Self { rowids: HashSet::new(), values: HashSet::new() };
        for (rowid, row) in rows {
            sought.rowids.insert(*rowid);
            sought.values.extend(row.iter().filter(|cell| cell.can_point_to_a_row()));
        }
        sought
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rowids.is_empty()
    }

    /// The rows of a whole table that have one of the rowids, or one of the values in a hidden column.
    pub(super) fn rows_in(
        &self,
        image: &DatabaseImage,
        root_page: i64,
        tracked: &Tracked,
    ) -> Result<Vec<(Rowid, Row)>, CdcError> {
        // With no hidden column, it is the whole table that is excluded.
        let is_all_hidden = !tracked.has_hidden_columns();
        let (mut rows, mut counts) = (Vec::new(), HashMap::new());
        let walked = image.walk().for_each_record(root_page, |rowid, record| {
            let hidden = record
                .values()
                .zip(&tracked.marks.columns)
                .filter(|(_, marks)| is_all_hidden || !marks.is_empty());
            let mut found =
                hidden.map(|(value, _)| Cell::of(value)).filter(|cell| self.values.contains(cell));
            // One more than the limit shows that a value is common.
            let mut is_needed = |cell| {
                *counts.entry(cell).and_modify(|count| *count += 1).or_insert(0u64) <= COMMON.into()
            };
            if found.any(&mut is_needed) || self.rowids.contains(&rowid) {
                rows.push((rowid, row_of(&tracked.table, rowid, record)));
            }
            Ok::<_, CdcError>(())
        });
        match walked {
            Err(error) if error.kind() != crate::ErrorKind::Corrupt => Err(error),
            _ => Ok(rows),
        }
    }
}

/// The root page of each table, by name in lower case.
pub(super) fn root_pages(base: &Base) -> HashMap<String, i64> {
    let tables = base
        .schema
        .iter()
        .filter(|entry| entry.kind == crate::ObjectKind::Table && entry.root_page > 0);
    tables.map(|entry| (entry.name.to_ascii_lowercase(), entry.root_page)).collect()
}
