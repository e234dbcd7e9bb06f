//! Writes the statements that reverse one row's change.

use std::fmt::Write;

use mvcc_log_format::{Record, Value};
use turso_parser::token::TokenType;

use crate::row::is_same;
use crate::{RowChange, Table, quoted, sql_tokens};

const ROWID_NAMES: [&str; 3] = ["rowid", "_rowid_", "oid"];
/// Turso allows 100 levels of expression, and each AND in a row is one.
const GUARDS_IN_A_ROW: usize = 40;

/// A whole statement without its comments and line breaks.
pub(super) fn on_one_line(sql: &str) -> String {
    let words = sql_tokens(sql)
        .map(|(kind, span)| if kind == TokenType::TK_NONE { " " } else { &sql[span] });
    String::from_iter(words).trim_end_matches([' ', ';']).to_owned() + ";"
}

fn all_of(guards: &[String]) -> String {
    if guards.len() <= GUARDS_IN_A_ROW {
        return guards.join(" AND ");
    }
    let (first, rest) = guards.split_at(guards.len() / 2);
    format!("({}) AND ({})", all_of(first), all_of(rest))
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

/// How statements on one table are spelled.
pub(super) struct Spelling {
    table: String,
    rowid: String,
    /// Each column's quoted name; `None` for one that cannot be set, or is the rowid.
    columns: Vec<Option<String>>,
    /// Follows INSERT and UPDATE, so that a table's ON CONFLICT REPLACE deletes no later row.
    conflict: &'static str,
    /// Follows a text in a guard, so that a column's collation calls no other text equal.
    collation: &'static str,
    has_guards: bool,
    /// Whether an INSERT can be a SELECT. There, Turso takes any column with a name of the rowid for an integer.
    can_select: bool,
}

impl Spelling {
    /// `None` if its columns have taken every name of the rowid. `all_names` includes virtual columns, and `words` are
    /// those of its SQL. Both are in lower case.
    pub(super) fn new(
        table: &Table,
        all_names: &[String],
        words: &[String],
        is_generated: impl Fn(&str) -> bool,
        overwrite: bool,
    ) -> Option<Self> {
        let columns = table.columns()?;
        let unshadowed =
            ROWID_NAMES.into_iter().find(|name| !all_names.iter().any(|taken| taken == name));
        let rowid = table
            .rowid_alias()
            .map(|alias| quoted(columns[alias].name()))
            .or(unshadowed.map(str::to_owned))?;
        let settable = columns.iter().enumerate().map(|(slot, column)| {
            (table.rowid_alias() != Some(slot) && !is_generated(column.name()))
                .then(|| quoted(column.name()))
        });
        let with = |word: &str, then| if words.iter().any(|it| it == word) { then } else { "" };
        Some(Self {
            table: quoted(table.name()),
            rowid,
            columns: settable.collect(),
            conflict: with("conflict", " OR ABORT"),
            collation: with("collate", " COLLATE BINARY"),
            has_guards: !overwrite,
            can_select: !all_names.iter().any(|name| ROWID_NAMES.contains(&name.as_str())),
        })
    }

    /// The condition that a row is as the change left it. `stored` is its record as the files hold it.
    fn guard(&self, row: &RowChange<'_>, stored: Option<Record<'_>>) -> String {
        let mut guards = vec![format!("{} = {}", self.rowid, row.rowid())];
        let values = row.values().filter(|_| self.has_guards).into_iter().flatten();
        let columns = self.columns.iter().zip(row.table().known_columns());
        for (slot, ((name, column), value)) in columns.zip(values).enumerate() {
            let Some(name) = name else { continue };
            let mut guard = match (value, column.array_dimensions()) {
                (Value::Null, _) => format!("{name} IS "),
                // In an expression, an array is its stored form.
                (_, 1..) => match stored.and_then(|record| record.get(slot)) {
                    Some(Value::Blob(bytes)) => {
                        guards.push(format!("hex({name}) = '{}'", hex::encode_upper(bytes)));
                        continue;
                    }
                    _ => continue,
                },
                (Value::Text(_), _) if column.has_stored_form() => {
                    format!("CAST({name} AS TEXT) IS ")
                }
                _ => format!("{name} IS "),
            };
            literal(value, &mut guard);
            guards.push(guard + if matches!(value, Value::Text(_)) { self.collation } else { "" });
        }
        all_of(&guards)
    }

    pub(super) fn delete(&self, row: &RowChange<'_>, stored: Option<Record<'_>>) -> String {
        format!("DELETE FROM {} WHERE {};", self.table, self.guard(row, stored))
    }

    /// The condition that no row has its rowid.
    fn is_absent(&self, row: &RowChange<'_>) -> String {
        format!("NOT EXISTS (SELECT 1 FROM {} WHERE {} = {})", self.table, self.rowid, row.rowid())
    }

    /// The condition that a row has a deleted row's primary key; `None` unless that key alone tells which row it is.
    fn has_key_of(&self, row: &RowChange<'_>) -> Option<String> {
        let key = row.key().filter(|_| row.values().is_none())?;
        let guards = row.table().key().iter().zip(key).map(|(&slot, value)| {
            let mut guard = format!("{} = ", self.columns.get(slot)?.as_ref()?);
            literal(value, &mut guard);
            (!matches!(value, Value::Null)).then_some(guard)
        });
        Some(all_of(&guards.collect::<Option<Vec<_>>>()?))
    }

    /// Whether its insert takes a new rowid if a row with another key has got its own.
    pub(super) fn may_move(&self, row: &RowChange<'_>) -> bool {
        self.has_key_of(row).is_some()
    }

    /// A statement that fails if the row is gone. The insert that follows its delete could not tell who deleted it.
    pub(super) fn require(&self, row: &RowChange<'_>) -> Option<String> {
        let absent = self.is_absent(row);
        self.has_guards.then(|| format!("SELECT abs(-9223372036854775807 - ({absent}));"))
    }

    /// Puts the old row back. If another is in its place, that is passed over or fails, or without guards is replaced.
    pub(super) fn insert(&self, row: &RowChange<'_>) -> String {
        let (table, name, rowid) = (&self.table, &self.rowid, row.rowid());
        let (rowid, is_free) = match self.has_key_of(row) {
            Some(key) => (
                format!(
                    "nullif({rowid}, (SELECT {name} FROM {table} WHERE {name} = {rowid} AND ({key}) IS NOT 1))"
                ),
                format!("NOT EXISTS (SELECT 1 FROM {table} WHERE {key})"),
            ),
            None => (rowid.to_string(), self.is_absent(row)),
        };
        let conflict = if self.has_guards { self.conflict } else { " OR REPLACE" };
        let mut sql = format!("INSERT{conflict} INTO {table}({name}");
        self.columns.iter().flatten().for_each(|name| sql.extend([", ", name]));
        let selects = self.has_guards && self.can_select;
        sql.extend([") ", if selects { "SELECT " } else { "VALUES(" }, &rowid]);
        let values = self.columns.iter().zip(row.old_values().into_iter().flatten());
        for (_, value) in values.filter(|(name, _)| name.is_some()) {
            sql.push_str(", ");
            literal(value, &mut sql);
        }
        if selects { format!("{sql} WHERE {is_free};") } else { sql + ");" }
    }

    /// What sets an update's columns back; empty if it changed none.
    pub(super) fn settings(&self, row: &RowChange<'_>) -> String {
        let mut settings = String::new();
        for (name, (old, new)) in self.columns.iter().zip(row.value_pairs()) {
            if let Some(name) = name.as_ref().filter(|_| !is_same(old, new)) {
                settings.extend([if settings.is_empty() { "" } else { ", " }, name, " = "]);
                literal(old, &mut settings);
            }
        }
        settings
    }

    pub(super) fn update(&self, row: &RowChange<'_>, stored: Option<Record<'_>>) -> String {
        let (settings, guard) = (self.settings(row), self.guard(row, stored));
        format!("UPDATE{} {} SET {settings} WHERE {guard};", self.conflict, self.table)
    }
}
