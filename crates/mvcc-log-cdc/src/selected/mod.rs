//! Turns the stored forms of Turso's types and arrays into what SELECT returns.
//!
//! Such a row is written anew as a record of the selected values, so nothing downstream knows of stored forms, and
//! rows of other tables pay nothing.

mod array;
mod default;
mod jsonb;
mod refusal;

use std::sync::atomic::Ordering;

use bigdecimal::BigDecimal;
use bigdecimal::num_bigint::{BigInt, Sign};
use mvcc_log_format::{Record, Value};

pub(crate) use self::default::{value_of_default, value_of_user_default};
pub use self::jsonb::jsonb_text;
pub(crate) use self::refusal::refuse_column;
use crate::row::OldRow;
use crate::{CdcError, ChangeStream, Column, CustomType, RowChange, Table, Transaction};

/// The most digits after the point, as in PostgreSQL. Each is a byte of text that the stored form does not pay for.
const MAX_SCALE: u64 = 16_383;
/// The engine's own limit on the 32-bit words of a number.
const MAX_LIMBS: usize = 65_536;

/// What SELECT makes of a stored value.
enum Selected<'a> {
    Plain(Value<'a>),
    Text(String),
}

impl Selected<'_> {
    fn as_value(&self) -> Value<'_> {
        match self {
            Self::Plain(value) => *value,
            Self::Text(text) => Value::Text(text.as_bytes()),
        }
    }
}

impl ChangeStream {
    /// The user's tables that the filter keeps, as far as the stream has read.
    #[doc(hidden)]
    pub fn tables(&mut self) -> impl Iterator<Item = &Table> {
        self.cursor.decoder.kept_objects().filter_map(|object| Some(&**object.table()?))
    }
}

impl Transaction<'_> {
    /// Wraps `visit`, so that it gets rows with the values that SELECT returns. A value that only the engine can
    /// work out is an error, unless stored forms are accepted.
    pub(crate) fn selecting<E: From<CdcError>>(
        self,
        visit: impl FnMut(&RowChange<'_>) -> Result<(), E>,
    ) -> Result<impl FnMut(&RowChange<'_>) -> Result<(), E>, CdcError> {
        let refuses = !self.cursor.decoder.as_stored;
        if refuses {
            self.refuse_undecodable()?;
        }
        let mut visit = decoding(visit);
        Ok(move |row: &RowChange<'_>| {
            if refuses && (row.table.has_stored_forms || row.old.is_some()) {
                self.refuse_unknown_defaults(row)?;
            }
            visit(row)
        })
    }
}

/// Wraps `visit`, so that it gets rows with the values that SELECT returns. What cannot be decoded stays as stored.
pub(crate) fn decoding<T>(
    mut visit: impl FnMut(&RowChange<'_>) -> T,
) -> impl FnMut(&RowChange<'_>) -> T {
    let (mut record, mut key, mut old_record) = (Vec::new(), Vec::new(), Vec::new());
    move |row| {
        let old = row.old.filter(|old| old.table.has_stored_forms);
        let old = old.map(|old| OldRow {
            record: select(old.table, 0.., old.record, &mut old_record),
            ..*old
        });
        let (table, row) = (row.table, RowChange { old: old.as_ref().or(row.old), ..*row });
        if !table.has_stored_forms {
            return visit(&row);
        }
        visit(&RowChange {
            record: row.record.map(|stored| select(table, 0.., stored, &mut record)),
            former_key: row
                .former_key
                .map(|stored| select(table, table.key().iter().copied(), stored, &mut key)),
            ..row
        })
    }
}

/// Writes a record of what SELECT returns to `out`. `stored` has the values of the columns in `slots`.
pub(crate) fn select<'o>(
    table: &Table,
    slots: impl Iterator<Item = usize>,
    stored: Record<'_>,
    out: &'o mut Vec<u8>,
) -> Record<'o> {
    let columns = table.known_columns();
    let values = slots.map_while(|slot| columns.get(slot)).zip(stored.values());
    let values: Vec<_> = values
        .map(|(column, value)| {
            of_column(column, value).unwrap_or_else(|| {
                warn_once(table, column);
                Selected::Plain(value)
            })
        })
        .collect();
    out.clear();
    Record::encode(values.iter().map(Selected::as_value), out)
}

/// Warns of a value that does not fit its type. ALTER COLUMN leaves such values when it changes a type.
#[cold]
fn warn_once(table: &Table, column: &Column) {
    if !table.has_warned.swap(true, Ordering::Relaxed) {
        tracing::warn!(
            "column {:?} of table {:?} has a value that is none of its type's; it is passed on as stored, as are others like it",
            column.name(),
            table.name()
        );
    }
}

/// `None` if the bytes are no value of the column's type, so that SELECT fails on them.
fn of_column<'a>(column: &Column, value: Value<'a>) -> Option<Selected<'a>> {
    match (value, column.array_dimensions()) {
        (Value::Null, _) => Some(Selected::Plain(value)),
        (_, 0) => of_type(column.decoded_as, value),
        (Value::Blob(elements), _) => array::text(column.decoded_as, elements).map(Selected::Text),
        _ => column.decoded_as.is_none().then_some(Selected::Plain(value)),
    }
}

/// NULL comes here only as an array's element.
fn of_type(custom: Option<CustomType>, value: Value<'_>) -> Option<Selected<'_>> {
    let boolean = |is_true: bool| Selected::Plain(Value::Integer(is_true.into()));
    Some(match (custom, value) {
        (Some(CustomType::Boolean), Value::Null) => boolean(false),
        (Some(CustomType::Boolean), Value::Integer(number)) => boolean(number != 0),
        (Some(CustomType::Boolean), Value::Real(number)) => boolean(number != 0.0),
        (_, Value::Null) => Selected::Plain(value),
        (Some(CustomType::Uuid), Value::Blob(bytes)) if bytes.len() == 16 => {
            Selected::Text(uuid::Uuid::from_slice(bytes).ok()?.to_string())
        }
        (Some(CustomType::Uuid), _) => Selected::Plain(Value::Null),
        (Some(CustomType::Numeric), Value::Blob(bytes)) => {
            Selected::Text(decimal(bytes)?.to_plain_string())
        }
        (Some(CustomType::Jsonb), Value::Blob(bytes)) => Selected::Text(jsonb_text(bytes)?),
        (Some(CustomType::Jsonb), Value::Text(text)) => {
            Selected::Text(jsonb::minified(str::from_utf8(text).ok()?)?)
        }
        (Some(CustomType::Boolean | CustomType::Numeric | CustomType::Jsonb), _) => return None,
        _ => Selected::Plain(value),
    })
}

/// Version 1, a sign bit, the scale as an i64, and then the count and the 32-bit words of the digits, little-endian.
fn decimal(stored: &[u8]) -> Option<BigDecimal> {
    let (&[1, flags], rest) = stored.split_first_chunk()? else { return None };
    let (scale, rest) = rest.split_first_chunk()?;
    let (count, limbs) = rest.split_first_chunk()?;
    let (scale, count) = (i64::from_le_bytes(*scale), u32::from_le_bytes(*count) as usize);
    let sign = if flags & 1 == 0 { Sign::Plus } else { Sign::Minus };
    (scale.unsigned_abs() <= MAX_SCALE && count <= MAX_LIMBS && limbs.len() == 4 * count)
        .then(|| BigDecimal::new(BigInt::from_bytes_le(sign, limbs), scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_forms_are_unreadable_and_size_nothing() {
        let number = |scale: i64, count: u32| {
            [&[1, 0][..], &scale.to_le_bytes(), &count.to_le_bytes(), &[7, 0, 0, 0]].concat()
        };
        assert_eq!(decimal(&number(2, 1)).unwrap().to_plain_string(), "0.07");
        for damaged in [number(i64::MIN, 1), number(1 << 40, 1), number(2, u32::MAX), vec![1]] {
            assert_eq!(decimal(&damaged), None);
        }
        let mut nested = vec![0x0b];
        for _ in 0..2000 {
            nested.splice(..0, [&[0xdb][..], &(nested.len() as u16).to_be_bytes()].concat());
        }
        for damaged in [&[][..], &[0xfb; 9], &[0x0d], &[0x2c, 0x13, b'1'], &[0x17, 0xff], &nested] {
            assert!(jsonb_text(damaged).is_none(), "{damaged:?}");
        }
        assert!(array::text(None, &[9, 1]).is_none());
    }
}
