//! The schemas that Kafka Connect's `JsonConverter` reads a payload by.

use std::sync::Arc;

use mvcc_log_format::Value;

use super::connect_type::Type;
use super::options::Stamp;
use super::text;
use super::writer::{EventPiece, EventWriter};
use crate::{Column, KeyValues, RowValues, Table};

/// The old row with its table, or else the old key.
type Before<'a> = (Option<(&'a Arc<Table>, RowValues<'a>)>, Option<KeyValues<'a>>);

impl<E, F: FnMut(EventPiece<'_>) -> Result<(), E>> EventWriter<F> {
    /// Writes an envelope's schema, up to where its payload begins.
    pub(super) fn envelope_schema(
        &mut self,
        stamp: &Stamp,
        table: &Table,
        (old, old_key): Before<'_>,
        after: Option<RowValues<'_>>,
    ) {
        self.raw(r#"{"schema":{"type":"struct","fields":["#);
        match (old, old_key) {
            (Some((table, values)), _) => self.row_schema(stamp, table, "before", values),
            (None, key) => {
                let in_slot = |slot| {
                    let place = table.key().iter().position(|&part| part == slot);
                    place.and_then(|place| key.clone()?.nth(place)).unwrap_or(Value::Null)
                };
                self.row_schema(stamp, table, "before", (0..).map(in_slot));
            }
        }
        self.raw(",");
        self.row_schema(stamp, table, "after", after.into_iter().flatten());
        self.raw(concat!(
            r#",{"type":"struct","fields":[{"type":"string","optional":false,"field":"connector"},"#,
            r#"{"type":"string","optional":false,"field":"db"},{"type":"int64","optional":true,"field":"ts_ms"},"#,
            r#"{"type":"string","optional":false,"field":"table"},"#,
        ));
        self.rowid_field();
        self.raw(concat!(
            r#",{"type":"int64","optional":false,"field":"commit_ts"},{"type":"string","optional":false,"field":"snapshot"},"#,
            r#"{"type":"string","optional":false,"field":"position"}],"#,
            r#""optional":false,"name":"io.debezium.connector.turso.Source","field":"source"},"#,
            r#"{"type":"string","optional":false,"field":"op"},{"type":"int64","optional":true,"field":"ts_ms"},"#,
            r#"{"type":"struct","fields":[{"type":"string","optional":false,"field":"id"},"#,
            r#"{"type":"int64","optional":false,"field":"total_order"},"#,
            r#"{"type":"int64","optional":false,"field":"data_collection_order"},"#,
            r#"{"type":"boolean","optional":false,"field":"last"}],"#,
            r#""optional":true,"name":"event.block","field":"transaction"}],"optional":false,"#,
        ));
        self.schema_name(stamp, table, "Envelope");
        self.raw(r#"},"payload":"#);
    }

    /// Writes a key's schema, up to where its payload begins. A row without a key has its rowid for one.
    pub(super) fn key_schema(&mut self, stamp: &Stamp, table: &Table, key: Option<KeyValues<'_>>) {
        self.raw(r#"{"schema":{"type":"struct","fields":["#);
        match key.zip(table.columns()) {
            Some((key, columns)) => {
                self.fields(table.key().iter().map(|&slot| &columns[slot]).zip(key), false)
            }
            None => self.rowid_field(),
        }
        self.raw(r#"],"optional":false,"#);
        self.schema_name(stamp, table, "Key");
        self.raw(r#"},"payload":"#);
    }

    fn row_schema<'v>(
        &mut self,
        stamp: &Stamp,
        table: &Table,
        field: &str,
        values: impl Iterator<Item = Value<'v>>,
    ) {
        self.raw(r#"{"type":"struct","fields":["#);
        let values = values.chain(std::iter::repeat(Value::Null));
        self.fields(table.known_columns().iter().zip(values), true);
        self.raw(r#"],"optional":true,"#);
        self.schema_name(stamp, table, "Value");
        self.raw(r#","field":""#);
        self.raw(field);
        self.raw(r#""}"#);
    }

    fn fields<'c, 'v>(
        &mut self,
        columns: impl Iterator<Item = (&'c Column, Value<'v>)>,
        is_optional: bool,
    ) {
        for (index, (column, value)) in columns.enumerate() {
            self.raw(if index > 0 { "," } else { "" });
            self.field(Type::declared(column), value, column.name(), is_optional);
        }
    }

    fn rowid_field(&mut self) {
        self.field(Type::Int64, Value::Null, "rowid", false);
    }

    fn field(&mut self, declared: Type, value: Value<'_>, name: &str, is_optional: bool) {
        self.raw(r#"{"type":""#);
        self.raw(declared.holding(value, self.options.int_strings).name());
        self.raw(r#"","optional":"#);
        self.raw(if is_optional { r#"true,"field":"# } else { r#"false,"field":"# });
        text::string(name, &mut self.out);
        self.raw("}");
    }

    fn schema_name(&mut self, stamp: &Stamp, table: &Table, ending: &str) {
        self.raw(r#""name":""#);
        for part in [&stamp.db, ".", table.name(), ".", ending] {
            text::escaped(part.as_bytes(), &mut self.out);
        }
        self.raw("\"");
    }
}
