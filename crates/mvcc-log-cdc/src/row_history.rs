//! Each version of one row, through the renames of its table.

use std::collections::BTreeSet;

use crate::{
    CdcError, ChangeStream, Notice, Position, RowChange, Rowid, SchemaObject, Source, SourceKind,
    Start, Step, StreamOptions, Table, TableFilter, Transaction, Value,
};

/// Which row of a table is meant.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowChoice {
    /// The one with this rowid.
    Rowid(Rowid),
    /// The one with this primary key, as a person types its values: a number, a text, or a blob in hex.
    Key(Vec<String>),
}

impl RowChoice {
    /// `None` unless this row is meant. Otherwise the kinds of its key's values, since `7` spells a number and a text.
    fn find_in(&self, row: &RowChange<'_>) -> Option<Vec<Kind>> {
        let typed = match self {
            Self::Rowid(rowid) => return (row.rowid() == *rowid).then(Vec::new),
            Self::Key(typed) => typed,
        };
        let mut keys = [row.key(), row.old_key()].into_iter().flatten();
        keys.find_map(|key| {
            let is_whole = key.clone().count() == typed.len();
            is_whole.then(|| key.zip(typed).map(|(it, text)| spelled(text, it)).collect())?
        })
    }
}

#[derive(PartialEq)]
enum Kind {
    Number,
    Text,
    Blob,
}

/// The value's kind, if the text spells it.
fn spelled(text: &str, value: Value<'_>) -> Option<Kind> {
    match value {
        Value::Null => None,
        Value::Integer(integer) => (text.trim().parse() == Ok(integer)).then_some(Kind::Number),
        Value::Real(real) => (text.trim().parse() == Ok(real)).then_some(Kind::Number),
        Value::Text(bytes) => (text.as_bytes() == bytes).then_some(Kind::Text),
        Value::Blob(bytes) => {
            let quoted = text.strip_prefix(['x', 'X']).map(|rest| rest.trim_matches('\''));
            (hex::decode(quoted.unwrap_or(text)).ok()? == bytes).then_some(Kind::Blob)
        }
    }
}

/// Visits each version of a row with its transaction, oldest first, and returns what there is to tell a person.
///
/// It starts at the oldest state from which the source's history is unbroken, so the first version may be a snapshot's.
/// `table` is any name that the table has had. A table that took its name, as a migration's copy does, goes on with
/// its history. Of `options`, `until`, `meta_table`, `as_stored`, the key, the limits and the stop flag count.
pub fn row_history<E: From<CdcError>>(
    source: &Source,
    table: &str,
    choice: &RowChoice,
    options: &StreamOptions,
    mut visit: impl FnMut(&Transaction<'_>, &RowChange<'_>) -> Result<(), E>,
) -> Result<Vec<Notice>, E> {
    if !source.has_snapshot() || source.kind() == SourceKind::Pipe {
        let cause = "a log by itself has no earlier rows";
        return Err(CdcError::unsupported(source.path(), cause, "give the database file").into());
    }
    let reading = StreamOptions {
        start: Start::Snapshot,
        replays_log: true,
        until: options.until,
        as_stored: options.as_stored,
        before_images: true,
        ..options.for_reading()
    };
    let names = Names::trace(source, table, choice, &reading)?;
    let filter = TableFilter::of_names(names.spans.iter().map(|span| span.name.as_str()));
    let (meta_table, until) = (options.meta_table.clone(), names.until.or(options.until));
    let mut stream = ChangeStream::open(
        source,
        StreamOptions {
            filter,
            meta_table,
            until,
            only_logged_rows: false,
            restarts: true,
            ..reading
        },
    )?;
    let (mut notices, mut ordinal, mut last) = (Vec::new(), 0, None);
    while let Some(step) = stream.next_step()? {
        match step {
            Step::Transaction(transaction) => {
                transaction.for_each_row(|row| {
                    let Some(kinds) = choice.find_in(row) else { return Ok(()) };
                    let Some(span) = names.span_of(row.table(), ordinal) else { return Ok(()) };
                    // A migration may change the key's type, and an update its value.
                    if let Some((last_span, last_kinds, rowid)) = &last
                        && (*last_span == span && *last_kinds != kinds && *rowid != row.rowid())
                    {
                        return Err(two_rows(source, table, [*rowid, row.rowid()]).into());
                    }
                    last = Some((span, kinds, row.rowid()));
                    visit(&transaction, row)
                })?;
                ordinal += 1;
            }
            Step::Notice(Notice::PatternUnmatched { .. } | Notice::FilterKeepsNothing) => {}
            Step::Notice(notice) => notices.push(notice),
            _ => {}
        }
    }
    Ok(notices)
}

fn two_rows(source: &Source, table: &str, [one, other]: [Rowid; 2]) -> CdcError {
    let cause = format!(
        "that key fits rows {one} and {other} of table {table:?}, whose keys differ only in type"
    );
    CdcError::unsupported(source.path(), cause, "give the rowid").in_table(table)
}

/// A table under one name, from one transaction up to another. Transactions are counted from the snapshot.
struct Span {
    /// In lower case.
    name: String,
    ordinals: std::ops::Range<u64>,
    /// The same for all spans of one table.
    table: usize,
    key_len: usize,
}

/// The names that the rows are under.
struct Names {
    spans: Vec<Span>,
    /// The last commit whose names are known.
    until: Option<Position>,
}

impl Names {
    fn trace(
        source: &Source,
        name: &str,
        choice: &RowChoice,
        reading: &StreamOptions,
    ) -> Result<Self, CdcError> {
        let unread = StreamOptions { filter: TableFilter::nothing(), ..reading.clone() };
        let mut stream = ChangeStream::open(source, unread)?;
        let (mut spans, mut ordinal, mut until) = (Vec::<Span>::new(), 0, None);
        while let Some(step) = stream.next_step()? {
            let Step::Transaction(transaction) = step else { continue };
            let decoder = &transaction.cursor.decoder;
            let mut sides: Vec<(Option<&SchemaObject>, Option<&SchemaObject>)> = Vec::new();
            match transaction.frame() {
                None => sides.extend(decoder.catalog.objects.iter().map(|it| (None, Some(it)))),
                Some(frame) if frame.has_schema_ops() => sides
                    .extend(decoder.all_schema_changes.iter().map(|it| (it.before(), it.after()))),
                Some(_) => {}
            }
            // A transaction's changes take effect together, so names may have been swapped.
            let mut end = |old: &SchemaObject| {
                let name = old.table()?.name().to_ascii_lowercase();
                let span = spans.iter_mut().rfind(|span| span.name == name)?;
                span.ordinals.end = ordinal;
                Some(span.table)
            };
            let ended = Vec::from_iter(sides.iter().map(|(old, _)| old.and_then(&mut end)));
            for (earlier, (_, new)) in ended.into_iter().zip(sides) {
                let Some(new) = new.and_then(SchemaObject::table) else { continue };
                spans.push(Span {
                    name: new.name().to_ascii_lowercase(),
                    ordinals: ordinal..u64::MAX,
                    table: earlier.unwrap_or(spans.len()),
                    key_len: new.key().len(),
                });
            }
            until = (!transaction.is_snapshot()).then(|| transaction.position());
            ordinal += 1;
        }
        let refused = |cause: String, remedy: &'static str| {
            Err(CdcError::unsupported(source.path(), cause, remedy).in_table(name))
        };
        let named = || spans.iter().filter(|span| span.name.eq_ignore_ascii_case(name));
        match (named().next_back(), choice) {
            (None, _) => {
                return refused(format!("it has never had a table {name:?}"), "check the name");
            }
            (Some(Span { key_len: 0, .. }), RowChoice::Key(_)) => {
                return refused(format!("table {name:?} has no primary key"), "give the rowid");
            }
            (Some(Span { key_len, .. }), RowChoice::Key(typed)) if *key_len != typed.len() => {
                let cause =
                    format!("the primary key of table {name:?} has {key_len} of its columns");
                return refused(cause, "give one value for each");
            }
            _ => {}
        }
        let tables = BTreeSet::from_iter(named().map(|span| span.table));
        spans.retain(|span| tables.contains(&span.table));
        Ok(Self { spans, until })
    }

    fn span_of(&self, table: &Table, ordinal: u64) -> Option<usize> {
        let is_it = |span: &Span| span.name.eq_ignore_ascii_case(table.name());
        self.spans.iter().position(|span| span.ordinals.contains(&ordinal) && is_it(span))
    }
}
