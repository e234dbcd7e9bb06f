//! Names, values and events for a person to read.

use std::fmt::Write as _;
use std::io::{self, Write};

use anyhow::Result;
use mvcc_log_cdc::{HeaderValues, RowChange, Table, Transaction, Value};

use crate::times::format_time;

/// Longer values are cut; JSON has them whole.
const SHOWN_LEN: usize = 200;

/// Escapes what a terminal would obey, and what would reorder the line.
pub(crate) fn escaped(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// JSON lets some control characters through, which a terminal would obey.
pub(crate) fn escaped_json(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    for character in json.chars() {
        if character.is_control() {
            let _ = write!(out, "\\u{:04x}", character as u32);
        } else {
            out.push(character);
        }
    }
    out
}

/// A value as SQL would spell it.
pub(crate) fn value(value: Value<'_>) -> String {
    let (bytes, is_text) = match value {
        Value::Null => return "NULL".into(),
        Value::Integer(integer) => return integer.to_string(),
        Value::Real(real) => return format!("{real:?}"),
        Value::Text(bytes) => (bytes, true),
        Value::Blob(bytes) => (bytes, false),
    };
    let (mut out, shown) = match str::from_utf8(bytes).ok().filter(|_| is_text) {
        Some(text) => {
            let shown = text.floor_char_boundary(SHOWN_LEN);
            (format!("'{}'", escaped(&text[..shown].replace('\'', "''"))), shown)
        }
        None => {
            let shown = bytes.len().min(SHOWN_LEN / 2);
            let digits = format!("x'{}'", hex::encode(&bytes[..shown]));
            (if is_text { format!("CAST({digits} AS TEXT)") } else { digits }, shown)
        }
    };
    if shown < bytes.len() {
        let _ = write!(out, "… ({} bytes)", bytes.len());
    }
    out
}

pub(crate) fn write_transaction(
    out: &mut impl Write,
    transaction: &Transaction<'_>,
    with_time: bool,
) -> Result<()> {
    for change in transaction.schema_changes() {
        let object = change.object();
        let mut line = format!("{} {} {}", change.action(), object.kind(), object.name());
        if let Some(old) = change.before().filter(|old| old.name() != object.name()) {
            write!(line, " (was {})", old.name())?;
        }
        if let Some(sql) = change.after().and_then(|new| new.sql()) {
            write!(line, ": {sql}")?;
        }
        writeln!(out, "{}", escaped(&line))?;
    }
    transaction.for_each_row(|row| write_row(out, row).map_err(anyhow::Error::from))?;
    if let Some(header) = transaction.header() {
        let HeaderValues { user_version, application_id, .. } = header;
        writeln!(out, "header user_version={user_version} application_id={application_id}")?;
    }
    write_commit(out, transaction, with_time)
}

pub(crate) fn write_commit(
    out: &mut impl Write,
    transaction: &Transaction<'_>,
    with_time: bool,
) -> Result<()> {
    write!(out, "commit {}", transaction.commit_ts())?;
    if with_time && let Some(time) = transaction.time()? {
        match transaction.made_after()? {
            None => write!(out, " at {}", format_time(time))?,
            Some(std::time::UNIX_EPOCH) => write!(out, " before {}", format_time(time))?,
            Some(start) => {
                write!(out, " between {} and {}", format_time(start), format_time(time))?
            }
        }
    }
    for (key, value) in transaction.meta() {
        write!(out, " {}={}", escaped(key), escaped(value))?;
    }
    Ok(writeln!(out, " position {}{}", transaction.position(), transaction.position_tag())?)
}

pub(crate) fn write_row(out: &mut impl Write, row: &RowChange<'_>) -> io::Result<()> {
    let table = row.table();
    write!(out, "{} {} rowid {}", row.action().as_str(), escaped(table.name()), row.rowid())?;
    match (row.values(), row.key()) {
        (Some(values), _) => write!(out, ": {}", listed(table, 0.., values))?,
        (None, Some(key)) => write!(out, ": {}", listed(table, table.key().iter().copied(), key))?,
        (None, None) => {}
    }
    if let Some((table, values)) = row.old_table().zip(row.old_values()) {
        write!(out, " (was {})", listed(table, 0.., values))?;
    } else if let Some(key) = row.old_key() {
        write!(out, " (key was {})", listed(table, table.key().iter().copied(), key))?;
    }
    writeln!(out)
}

fn listed<'a>(
    table: &Table,
    mut slots: impl Iterator<Item = usize>,
    values: impl Iterator<Item = Value<'a>>,
) -> String {
    let columns = table.columns().unwrap_or_default();
    let items = values.map(|item| match slots.next().and_then(|slot| columns.get(slot)) {
        Some(column) => format!("{}={}", escaped(column.name()), value(item)),
        None => value(item),
    });
    items.collect::<Vec<_>>().join(", ")
}

/// `1 row`, `2 rows`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
