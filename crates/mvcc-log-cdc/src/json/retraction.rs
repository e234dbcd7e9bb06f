//! The envelope that deletes a row, made from the last one that a consumer had of it.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::debezium::Counts;
use super::names::NameCache;
use super::options::Stamp;
use super::writer::{EventPiece, EventWriter};
use crate::{CdcError, Rowid, Table, TableId, Transaction};

/// A row as an earlier envelope left it.
#[doc(hidden)]
#[derive(Debug)]
pub struct HeldRow<'a> {
    schema: Option<Json>,
    after: &'a RawValue,
    table: String,
    rowid: Rowid,
}

#[derive(Deserialize)]
struct Wrapped<'a> {
    schema: Json,
    #[serde(borrow)]
    payload: Payload<'a>,
}

#[derive(Deserialize)]
struct Payload<'a> {
    #[serde(borrow)]
    after: Option<&'a RawValue>,
    source: Origin,
}

#[derive(Deserialize)]
struct Origin {
    table: String,
    rowid: Json,
}

impl<'a> HeldRow<'a> {
    /// `None` for a delete, and for what is no envelope of ours.
    pub fn of(envelope: &'a [u8], has_schema: bool) -> Option<Self> {
        let (schema, Payload { after, source }) = match has_schema {
            true => {
                serde_json::from_slice(envelope).map(|it: Wrapped| (Some(it.schema), it.payload))
            }
            false => serde_json::from_slice(envelope).map(|payload| (None, payload)),
        }
        .ok()?;
        let rowid = source.rowid.as_i64().or_else(|| source.rowid.as_str()?.parse().ok())?;
        Some(Self { schema, after: after?, table: source.table, rowid: Rowid(rowid) })
    }
}

impl<E: From<CdcError>, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<F> {
    /// Leaves the envelope open, and returns its table and rowid. `table` is that of the row before.
    pub(super) fn open_retraction(
        &mut self,
        (transaction, stamp): (&Transaction<'_>, &Stamp),
        (row, table): (HeldRow<'_>, Option<Arc<Table>>),
        counts: &mut Counts,
        cache: &mut NameCache,
    ) -> (Arc<Table>, Rowid) {
        if let Some(mut schema) = row.schema {
            // The types of `before`, the first field, are now those that `after` had.
            let types = schema["fields"][1]["fields"].clone();
            schema.pointer_mut("/fields/0/fields").into_iter().for_each(|it| *it = types.clone());
            self.raw(&format!(r#"{{"schema":{schema},"payload":"#));
        }
        let table = (table.filter(|table| table.name() == row.table))
            .unwrap_or_else(|| Table::named(TableId::SCHEMA, &row.table).into());
        self.raw(r#"{"before":"#);
        self.raw(row.after.get());
        self.raw(r#","after":null"#);
        let place = (cache.of(&table), Some(row.rowid));
        self.origin(transaction, place, ("d", counts.next(&row.table)), Some(stamp));
        (table, row.rowid)
    }
}
