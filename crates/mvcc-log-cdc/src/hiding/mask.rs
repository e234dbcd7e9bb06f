//! A table with hidden columns as its consumer sees it, and its rows.

use std::collections::HashMap;
use std::sync::Arc;

use mvcc_log_format::{Record, Value};

use super::filter::{HashKey, Treatment};
use super::sql;
use crate::row::OldRow;
use crate::{RowChange, Table};

pub(super) struct Mask {
    pub(super) stored: Arc<Table>,
    pub(super) shown: Arc<Table>,
    /// The statement that would create `shown`.
    pub(super) sql: String,
    /// For each column of `stored`: what was asked for, and that with the generated columns that follow from it.
    pub(super) asked: Vec<Option<Treatment>>,
    pub(super) treatments: Vec<Option<Treatment>>,
    /// The hidden columns by name in lower case, with the generated ones that follow from them.
    pub(super) touched: HashMap<String, Treatment>,
}

impl Mask {
    /// The error says why the table cannot be shown so.
    pub(super) fn new(
        stored: &Arc<Table>,
        sql: &str,
        asked: Vec<Option<Treatment>>,
        key: Option<&HashKey>,
    ) -> Result<Self, String> {
        let (name, columns) = (stored.name(), stored.known_columns());
        let hidden = columns.iter().zip(asked.iter().copied()).filter_map(|(column, treatment)| {
            Some((column.name().to_ascii_lowercase(), treatment?))
        });
        let mut touched = hidden.collect();
        let hashed_default = |name: &str| {
            let column = &columns[stored.slot_of(name)?];
            Some(String::from_utf8_lossy(&key?.hash(column.value_in_older_rows())?).into_owned())
        };
        let sql = sql::hide_in_table(sql, &mut touched, hashed_default)?;
        let treatments: Vec<_> = columns
            .iter()
            .map(|column| touched.get(&column.name().to_ascii_lowercase()).copied())
            .collect();
        if let Some(alias) = stored.rowid_alias().filter(|&alias| treatments[alias].is_some()) {
            let column = columns[alias].name();
            return Err(format!(
                "column {column:?} of table {name:?} is its rowid, which identifies each row and cannot be hidden"
            ));
        }
        if treatments.iter().all(|&treatment| treatment == Some(Treatment::Exclude)) {
            return Err(format!("every column of table {name:?} is excluded"));
        }
        let shown = stored.redefined(&sql).map_err(|cause| {
            format!("table {name:?} cannot be written without its hidden columns: {cause}")
        })?;
        Ok(Self { stored: stored.clone(), shown: Arc::new(shown), sql, asked, treatments, touched })
    }

    /// `values` are those of the columns in `slots`.
    fn record<'o, 'v>(
        &self,
        slots: impl Iterator<Item = usize>,
        values: impl Iterator<Item = Value<'v>>,
        key: Option<&HashKey>,
        out: &'o mut Vec<u8>,
    ) -> Record<'o> {
        let shown =
            slots.zip(values).filter_map(|(slot, value)| match self.treatments.get(slot)? {
                None => Some((value, None)),
                Some(Treatment::Hash) => Some((Value::Null, key.and_then(|key| key.hash(value)))),
                Some(Treatment::Exclude) => None,
            });
        let shown: Vec<_> = shown.collect();
        out.clear();
        let values =
            shown.iter().map(|(value, hash)| hash.as_ref().map_or(*value, |it| Value::Text(it)));
        Record::encode(values, out)
    }
}

#[derive(Default)]
pub(super) struct Buffers([Vec<u8>; 3]);

/// Visits a row as it looks under the masks of its table and of its old row's.
#[inline]
pub(super) fn apply<E>(
    row: &RowChange<'_>,
    [mask, old_mask]: [Option<&Mask>; 2],
    key: Option<&HashKey>,
    Buffers([for_row, for_key, for_old_row]): &mut Buffers,
    visit: &mut impl FnMut(&RowChange<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let old = old_mask.zip(row.old_values()).map(|(mask, values)| OldRow {
        table: &mask.shown,
        record: mask.record(0.., values, key, for_old_row),
    });
    let shown = RowChange { old: old.as_ref().or(row.old), ..*row };
    let Some(mask) = mask else { return visit(&shown) };
    let former_key = row.logged_key().filter(|_| !mask.shown.key().is_empty());
    visit(&RowChange {
        table: &mask.shown,
        record: row.values().map(|values| mask.record(0.., values, key, for_row)),
        former_key: former_key
            .map(|values| mask.record(mask.stored.key().iter().copied(), values, key, for_key)),
        ..shown
    })
}
