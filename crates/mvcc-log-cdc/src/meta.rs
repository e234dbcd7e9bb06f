//! A transaction's metadata from the row that it writes to a table of the application's.

use mvcc_log_format::OpBody;

use crate::cursor::Cursor;
use crate::frame_rows::PlanFinder;
use crate::selected::{refuse_column, select};
use crate::{CdcError, RowAction, RowChange, StreamOptions, Value};

/// The columns of the last row that the cursor's frame writes to the table of this name.
pub(crate) fn of_frame(
    cursor: &Cursor,
    name: &str,
    options: &StreamOptions,
) -> Result<Vec<(String, String)>, CdcError> {
    let (decoder, mut meta) = (&cursor.decoder, Vec::new());
    let mut tables = decoder.plans.iter().filter_map(|plan| plan.named.as_ref());
    let (Some(table), Some(frame)) =
        (tables.find(|table| table.name().eq_ignore_ascii_case(name)), cursor.reader.current())
    else {
        return Ok(meta);
    };
    let refused = |cause: &str, remedy: &'static str| {
        CdcError::unsupported(&decoder.path, format!("table {name:?} {cause}"), remedy)
            .in_table(name)
    };
    let Some(columns) = table.columns() else {
        return Err(refused("has columns that this log does not tell", "give the database file"));
    };
    // What is hidden in a table is worked out only while it gives events.
    let hiding = cursor.hiding.as_ref().filter(|hiding| {
        hiding.table(table).is_some()
            && PlanFinder::new(&decoder.plans).wanted(table.id()).is_some()
    });
    if hiding.is_none() && !options.columns.is_empty() {
        let cause = "is left out, so hidden columns could show in its metadata";
        return Err(refused(cause, "let the filter keep it"));
    }
    let mut note = |row: &RowChange<'_>| {
        let named = row.table().known_columns().iter().zip(row.values().into_iter().flatten());
        meta = named.filter_map(|(it, value)| Some((it.name().to_owned(), text(value)?))).collect();
        Ok::<_, CdcError>(())
    };
    let (mut ops, mut selected) = (frame.ops(), Vec::new());
    while let Some(op) = ops.next_op().map_err(CdcError::reading(&decoder.path))? {
        let OpBody::UpsertRow { rowid, record } = op.body else { continue };
        if op.table != table.id() {
            continue;
        }
        for (slot, column) in columns.iter().enumerate().filter(|_| !decoder.as_stored) {
            refuse_column(&decoder.path, table, column, slot < record.len())?;
        }
        let record = select(table, 0.., record, &mut selected);
        let row = RowChange::new(RowAction::Insert, table, rowid, record);
        match hiding {
            Some(hiding) => hiding.masking(&decoder.path, &mut note)(&row)?,
            None => note(&row)?,
        }
    }
    Ok(meta)
}

fn text(value: Value<'_>) -> Option<String> {
    Some(match value {
        Value::Null => return None,
        Value::Integer(integer) => integer.to_string(),
        Value::Real(real) => format!("{real:?}"),
        Value::Text(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        Value::Blob(bytes) => hex::encode(bytes),
    })
}
