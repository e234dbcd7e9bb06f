use std::sync::Arc;

use mvcc_log_format::{FormatError, Record, Rowid, Value, Values};

use crate::{Column, Table};

/// What happened to a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowAction {
    /// It is part of a snapshot.
    Read,
    /// It is new.
    Insert,
    /// It was replaced under the same rowid.
    Update,
    /// It is gone.
    Delete,
}

impl RowAction {
    /// `read`, `insert`, `update` or `delete`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }
}

/// The net effect of a transaction on one row, borrowed from the source.
#[derive(Debug, Clone, Copy)]
pub struct RowChange<'a> {
    pub(crate) action: RowAction,
    pub(crate) table: &'a Arc<Table>,
    pub(crate) rowid: Rowid,
    pub(crate) record: Option<Record<'a>>,
    /// The key of the deleted or replaced row, where the log tells it and it is not the rowid.
    pub(crate) former_key: Option<Record<'a>>,
    pub(crate) old: Option<&'a OldRow<'a>>,
}

/// The row that an update or a delete replaced, with its table as that was then.
#[derive(Debug)]
pub(crate) struct OldRow<'a> {
    pub(crate) table: &'a Arc<Table>,
    pub(crate) record: Record<'a>,
}

impl<'a> RowChange<'a> {
    /// A row that replaces none: an insert, or one of a snapshot.
    #[inline(always)]
    pub(crate) fn new(
        action: RowAction,
        table: &'a Arc<Table>,
        rowid: Rowid,
        record: Record<'a>,
    ) -> Self {
        Self { action, table, rowid, record: Some(record), former_key: None, old: None }
    }

    /// What happened.
    #[inline]
    pub fn action(&self) -> RowAction {
        self.action
    }

    /// The table, as it is after the transaction.
    #[inline]
    pub fn table(&self) -> &'a Arc<Table> {
        self.table
    }

    /// The rowid, which alone identifies the row.
    #[inline]
    pub fn rowid(&self) -> Rowid {
        self.rowid
    }

    /// The row's stored columns as `SELECT` would return them; nothing for a delete. When the table's columns are
    /// unknown, these are the record's values as they are stored.
    #[inline(always)]
    pub fn values(&self) -> Option<RowValues<'a>> {
        Some(RowValues::new(self.table, self.rowid, self.record?))
    }

    /// The whole row before an update or a delete, in the columns of [`old_table`](Self::old_table). It is always there with
    /// [`before_images`](crate::StreamOptions::before_images), and never without.
    #[inline]
    pub fn old_values(&self) -> Option<RowValues<'a>> {
        self.old.map(|old| RowValues::new(old.table, self.rowid, old.record))
    }

    /// Each value of an update, before and after.
    pub(crate) fn value_pairs(&self) -> impl Iterator<Item = (Value<'a>, Value<'a>)> + use<'a> {
        self.old_values().zip(self.values()).into_iter().flat_map(|(old, new)| old.zip(new))
    }

    /// The table of the old row, as it was before the transaction.
    #[inline]
    pub fn old_table(&self) -> Option<&'a Arc<Table>> {
        self.old.map(|old| old.table)
    }

    /// The bytes that [`Table::read_record`] makes the values of; none for a delete.
    #[doc(hidden)]
    #[inline]
    pub fn stored_record(&self) -> &'a [u8] {
        self.record.map_or(&[], |record| record.as_bytes())
    }

    /// The primary key in declared order. Absent for a table without one, or when the source does not tell it.
    #[inline(always)]
    pub fn key(&self) -> Option<KeyValues<'a>> {
        if self.table.rowid_alias().is_some() {
            return Some(KeyValues(KeyOrigin::Rowid(Some(self.rowid))));
        }
        match self.values() {
            None => self.former_key(),
            Some(_) if self.table.key().is_empty() => None,
            Some(row) => Some(KeyValues(KeyOrigin::Row(row, self.table.key().iter()))),
        }
    }

    /// The key before an update, if that differs from the key now. When the table's columns are unknown the new key
    /// is too, so the old one is given whenever the log has it.
    #[inline(always)]
    pub fn old_key(&self) -> Option<KeyValues<'a>> {
        if self.action != RowAction::Update || self.is_key_as_logged() {
            return None;
        }
        let old = self.former_key()?;
        self.key().is_none_or(|new| !new.eq(old.clone())).then_some(old)
    }

    /// A cheap test that most updates pass: the key is the row's first columns, and they still have the logged values.
    #[inline(always)]
    fn is_key_as_logged(&self) -> bool {
        let (Some(logged), Some(record), None) = (self.former_key, self.record, self.old) else {
            return false;
        };
        let (mut logged, mut values) = (logged.values(), record.values());
        for (index, &slot) in self.table.key().iter().enumerate() {
            if index != slot || logged.next().is_none_or(|value| values.next() != Some(value)) {
                return false;
            }
        }
        !self.table.key().is_empty()
    }

    #[inline]
    fn former_key(&self) -> Option<KeyValues<'a>> {
        let is_alike = |old: &&OldRow<'_>| {
            let key = self.table.key();
            !key.is_empty()
                && old.table.key().len() == key.len()
                && self.table.rowid_alias().is_none()
        };
        match self.old.filter(is_alike) {
            Some(old) => {
                Some(KeyValues(KeyOrigin::Row(self.old_values()?, old.table.key().iter())))
            }
            None => self.logged_key(),
        }
    }

    #[inline]
    pub(crate) fn logged_key(&self) -> Option<KeyValues<'a>> {
        Some(KeyValues(KeyOrigin::Logged(self.former_key?.values(), self.table, 0)))
    }
}

/// Whether two values are equal and have the same storage class.
pub(crate) fn is_same(first: Value<'_>, second: Value<'_>) -> bool {
    match (first, second) {
        (Value::Real(first), Value::Real(second)) => first.to_bits() == second.to_bits(),
        _ => first == second,
    }
}

/// A REAL column may store a whole number as an integer.
#[inline(always)]
fn as_selected<'a>(value: Value<'a>, column: &Column) -> Value<'a> {
    match value {
        Value::Integer(integer) if column.is_real => Value::Real(integer as f64),
        other => other,
    }
}

/// The values of a row, in table order.
#[derive(Debug, Clone)]
pub struct RowValues<'a> {
    stored: Values<'a>,
    columns: std::slice::Iter<'a, Column>,
    until_alias: usize,
    rowid: Rowid,
}

impl<'a> RowValues<'a> {
    #[inline(always)]
    fn new(table: &'a Table, rowid: Rowid, record: Record<'a>) -> Self {
        Self {
            stored: record.values(),
            columns: table.known_columns().iter(),
            until_alias: table.rowid_alias().unwrap_or(usize::MAX),
            rowid,
        }
    }
}

impl Table {
    /// The values of a row whose [`RowChange::stored_record`] was kept.
    #[doc(hidden)]
    #[inline(always)]
    pub fn read_record<'a>(
        &'a self,
        rowid: Rowid,
        stored: &'a [u8],
    ) -> Result<RowValues<'a>, FormatError> {
        Ok(RowValues::new(self, rowid, Record::parse_again(stored)?))
    }
}

impl<'a> Iterator for RowValues<'a> {
    type Item = Value<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Value<'a>> {
        self.next_into(|value| value)
    }
}

impl<'a> RowValues<'a> {
    /// See [`Values::next_into`].
    #[inline(always)]
    pub(crate) fn next_into<T>(&mut self, mut take: impl FnMut(Value<'a>) -> T) -> Option<T> {
        let Some(column) = self.columns.next() else { return self.stored.next().map(take) };
        let is_alias = self.until_alias == 0;
        self.until_alias = self.until_alias.wrapping_sub(1);
        if is_alias {
            self.stored.next();
            return Some(take(Value::Integer(self.rowid.0)));
        }
        let stored = self.stored.next_into(
            #[inline(always)]
            |value| take(as_selected(value, column)),
        );
        Some(stored.unwrap_or_else(|| take(column.value_in_older_rows())))
    }
}

/// The values of a primary key, in declared order.
#[derive(Debug, Clone)]
pub struct KeyValues<'a>(KeyOrigin<'a>);

#[derive(Debug, Clone)]
enum KeyOrigin<'a> {
    Rowid(Option<Rowid>),
    Row(RowValues<'a>, std::slice::Iter<'a, usize>),
    /// A delete's key record, or an index entry, which has the rowid after the key.
    Logged(Values<'a>, &'a Table, usize),
}

impl<'a> Iterator for KeyValues<'a> {
    type Item = Value<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Value<'a>> {
        match &mut self.0 {
            KeyOrigin::Rowid(rowid) => rowid.take().map(|rowid| Value::Integer(rowid.0)),
            KeyOrigin::Row(row, slots) => row.clone().nth(*slots.next()?),
            KeyOrigin::Logged(values, table, index) => {
                let Some(columns) = table.columns() else { return values.next() };
                let slot = *table.key().get(*index)?;
                *index += 1;
                values.next().map(|value| as_selected(value, &columns[slot]))
            }
        }
    }
}
