//! Quotes names and values for SQL, and writes the statements that reverse one row's change.

use std::fmt::Write;

use mvcc_log_format::Value;

use crate::{RowChange, Table};

pub(super) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// What would end a line, or what a terminal would obey.
pub(super) fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn literal(value: Value<'_>, out: &mut String) {
    let _ = match value {
        Value::Null => write!(out, "NULL"),
        Value::Integer(integer) => write!(out, "{integer}"),
        Value::Real(real) if real.is_infinite() => {
            write!(out, "{}9e999", if real < 0.0 { "-" } else { "" })
        }
        // Debug formatting always has a point or an exponent, and reads back as the same number.
        Value::Real(real) => write!(out, "{real:?}"),
        Value::Blob(blob) => write!(out, "x'{}'", hex::encode(blob)),
        Value::Text(bytes) => match str::from_utf8(bytes) {
            Ok(text) if !text.contains(is_unprintable) => {
                write!(out, "'{}'", text.replace('\'', "''"))
            }
            _ => write!(out, "CAST(x'{}' AS TEXT)", hex::encode(bytes)),
        },
    };
}

/// Whether two values are equal and have the same storage class.
pub(super) fn is_same(first: Value<'_>, second: Value<'_>) -> bool {
    match (first, second) {
        (Value::Real(first), Value::Real(second)) => first.to_bits() == second.to_bits(),
        _ => first == second,
    }
}

/// How statements on one table are spelled.
pub(super) struct Spelling {
    table: String,
    rowid: String,
    /// Each column's quoted name; `None` for one that cannot be set, or is the rowid.
    columns: Vec<Option<String>>,
}

impl Spelling {
    /// `None` if its columns have taken every name of the rowid.
    pub(super) fn new(
        table: &Table,
        all_names: &[String],
        is_generated: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let columns = table.columns()?;
        let unshadowed = ["rowid", "_rowid_", "oid"]
            .into_iter()
            .find(|name| !all_names.iter().any(|taken| taken == name));
        let rowid = table
            .rowid_alias()
            .map(|alias| quoted(columns[alias].name()))
            .or(unshadowed.map(str::to_owned))?;
        let settable = columns.iter().enumerate().map(|(slot, column)| {
            (table.rowid_alias() != Some(slot) && !is_generated(column.name()))
                .then(|| quoted(column.name()))
        });
        Some(Self { table: quoted(table.name()), rowid, columns: settable.collect() })
    }

    pub(super) fn delete(&self, row: &RowChange<'_>) -> String {
        format!("DELETE FROM {} WHERE {} = {};", self.table, self.rowid, row.rowid())
    }

    /// Puts the old row back.
    pub(super) fn insert(&self, row: &RowChange<'_>) -> String {
        let mut sql = format!("INSERT INTO {}({}", self.table, self.rowid);
        self.columns.iter().flatten().for_each(|name| sql.extend([", ", name]));
        let _ = write!(sql, ") VALUES({}", row.rowid());
        for (_, value) in self
            .columns
            .iter()
            .zip(row.old_values().into_iter().flatten())
            .filter(|(name, _)| name.is_some())
        {
            sql.push_str(", ");
            literal(value, &mut sql);
        }
        sql + ");"
    }

    /// Sets the columns that changed back, so that later changes to others stay. `None` if none did.
    pub(super) fn update(&self, row: &RowChange<'_>) -> Option<String> {
        let mut settings = String::new();
        for (name, (old, new)) in self.columns.iter().zip(row.old_values()?.zip(row.values()?)) {
            if let Some(name) = name.as_ref().filter(|_| !is_same(old, new)) {
                settings.extend([if settings.is_empty() { "" } else { ", " }, name, " = "]);
                literal(old, &mut settings);
            }
        }
        (!settings.is_empty()).then(|| {
            format!("UPDATE {} SET {settings} WHERE {} = {};", self.table, self.rowid, row.rowid())
        })
    }
}
