use std::collections::BTreeMap;

use base64::Engine;
use serde_json::{Map, Value, json};

use crate::Contents;
use crate::contents::{ColumnFacts, columns_of, real};

/// Parses the output of `mvcc-log changes`.
pub fn parse_events(output: &[u8]) -> Vec<Value> {
    let lines = str::from_utf8(output).unwrap().lines();
    lines
        .map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{line}: {error}")))
        .collect()
}

/// The events that change rows.
pub fn row_events(events: &[Value]) -> Vec<&Value> {
    events.iter().filter(|event| event.get("rowid").is_some()).collect()
}

struct Table {
    /// The stored columns now, and before the transaction.
    columns: Vec<ColumnFacts>,
    columns_before: Vec<ColumnFacts>,
    rows: BTreeMap<i64, Vec<Value>>,
}

/// Folds events as a careful consumer would, and panics at any that cannot be right: an insert of a row that is there,
/// a change to one that is not, a key that is not the row's, or columns that are not the table's.
#[derive(Default)]
pub struct Model {
    schema: BTreeMap<(String, String), String>,
    tables: BTreeMap<String, Table>,
    /// The latest header event's `user_version` and `application_id`.
    pub header: (i64, i64),
    /// Deletes, from tables with a key, that came without one.
    pub keyless_deletes: usize,
    /// Whether any old key will do, as the engine has mixed up the indexes that tell them.
    pub takes_any_old_key: bool,
    /// Whether an alter may take away last columns that hold only NULL, as when they turn out to be hidden.
    pub takes_late_hiding: bool,
    /// Old rows, each of which was the row that the model held.
    pub old_rows: usize,
    /// Gap events.
    pub gaps: usize,
    /// The position of each commit.
    pub positions: Vec<String>,
}

impl Model {
    /// The model after these events.
    pub fn of(events: &[Value]) -> Self {
        let mut model = Self::default();
        model.fold(events);
        model
    }

    /// Applies whole transactions. A gap event empties the model, since a snapshot follows it.
    pub fn fold(&mut self, events: &[Value]) {
        for mut transaction in events.split_inclusive(|event| event["op"] == "commit") {
            while let [gap, rest @ ..] = transaction
                && gap["op"] == "gap"
            {
                *self = Self {
                    gaps: self.gaps + 1,
                    old_rows: self.old_rows,
                    keyless_deletes: self.keyless_deletes,
                    takes_any_old_key: self.takes_any_old_key,
                    ..Self::default()
                };
                transaction = rest;
            }
            let Some((commit, changes)) = transaction.split_last() else { continue };
            assert_eq!(commit["op"], "commit", "the events end inside a transaction");
            assert!(
                changes.iter().all(|event| event["commit_ts"] == commit["commit_ts"]),
                "{transaction:?}"
            );
            let schema_len = changes.iter().take_while(|event| event["op"] == "schema").count();
            self.change_schema(&changes[..schema_len]);
            changes[schema_len..].iter().for_each(|event| self.change(event));
            self.end_transaction(schema_len > 0);
            self.positions.push(text(&commit["position"]));
        }
    }

    /// What the model holds.
    pub fn contents(&self) -> Contents {
        Contents {
            schema: self.schema.clone(),
            tables: self
                .tables
                .iter()
                .map(|(name, table)| (name.clone(), table.rows.clone()))
                .collect(),
        }
    }

    fn change_schema(&mut self, events: &[Value]) {
        let mut take_old = |event: &Value| {
            let name = text(event.get("old_name").unwrap_or(&event["name"]));
            let sql = self.schema.remove(&(text(&event["type"]), name.clone()));
            // A table that is renamed into a filter is new to its consumer.
            if sql.is_none() && event["type"] == "table" && event["name"] != name {
                return None;
            }
            assert_eq!(sql.as_deref(), Some(event["old_sql"].as_str().unwrap()), "{event}");
            (event["type"] == "table").then(|| self.tables.remove(&name).unwrap())
        };
        let old: Vec<_> = events
            .iter()
            .map(|event| (event["action"] != "create").then(|| take_old(event)).flatten())
            .collect();
        for (event, old) in events.iter().zip(old).filter(|(event, _)| event["action"] != "drop") {
            let (name, sql) = (text(&event["name"]), text(&event["sql"]));
            assert_eq!(
                self.schema.insert((text(&event["type"]), name.clone()), sql.clone()),
                None,
                "{event}"
            );
            if event["type"] == "table" {
                let columns: Vec<_> =
                    columns_of(&sql).into_iter().filter(|column| !column.is_virtual).collect();
                let (columns_before, rows) =
                    old.map_or((columns.clone(), BTreeMap::new()), |old| (old.columns, old.rows));
                self.tables.insert(name, Table { columns, columns_before, rows });
            }
        }
    }

    fn change(&mut self, event: &Value) {
        if event["op"] == "header" {
            self.header = (
                event["user_version"].as_i64().unwrap(),
                event["application_id"].as_i64().unwrap(),
            );
            return;
        }
        let table = self
            .tables
            .get_mut(event["table"].as_str().unwrap())
            .unwrap_or_else(|| panic!("no such table: {event}"));
        let rowid = event["rowid"].as_i64().unwrap();
        let old = table.rows.remove(&rowid);
        assert_eq!(
            old.is_some(),
            event["op"] == "update" || event["op"] == "delete",
            "the row's presence: {event}"
        );
        if let Some(old_row) = event.get("old_row").and_then(Value::as_object) {
            assert!(
                old_row.keys().eq(table.columns_before.iter().map(|column| &column.name)),
                "the old columns: {event}"
            );
            assert_eq!(Some(values(old_row)), old, "{event}");
            self.old_rows += 1;
        }
        if let Some(old) = old.filter(|_| !self.takes_any_old_key) {
            let claimed = event
                .get("old_key")
                .or(event.get("key"))
                .map(|key| values(key.as_object().unwrap()));
            let held = key_of(&table.columns_before, &old);
            self.keyless_deletes += usize::from(claimed.is_none() && held.is_some());
            assert!(claimed.is_none() || claimed == held, "the old key is {held:?}: {event}");
            assert!(event.get("old_key").is_none_or(|old_key| *old_key != event["key"]), "{event}");
        }
        if event["op"] != "delete" {
            let row = event["row"].as_object().unwrap_or_else(|| panic!("no row: {event}"));
            assert!(
                row.keys().eq(table.columns.iter().map(|column| &column.name)),
                "the columns: {event}"
            );
            assert_eq!(
                event.get("key").map(|key| values(key.as_object().unwrap())),
                key_of(&table.columns, &values(row)),
                "{event}"
            );
            table.rows.insert(rowid, values(row));
        }
    }

    /// Rows that the transaction left alone keep their values by position, and take the defaults of added columns.
    fn end_transaction(&mut self, changed_schema: bool) {
        for (name, table) in self.tables.iter_mut().filter(|_| changed_schema) {
            for (rowid, row) in &mut table.rows {
                while self.takes_late_hiding
                    && row.len() > table.columns.len()
                    && row.pop_if(|last| last.is_null()).is_some()
                {}
                assert!(
                    row.len() <= table.columns.len(),
                    "rowid {rowid} of {name} kept a dropped column"
                );
                row.extend(table.columns[row.len()..].iter().map(|column| column.default.clone()));
            }
            table.columns_before = table.columns.clone();
        }
    }
}

fn key_of(columns: &[ColumnFacts], row: &[Value]) -> Option<Vec<Value>> {
    let key: BTreeMap<_, _> = columns
        .iter()
        .zip(row)
        .filter(|(column, _)| column.key_place > 0)
        .map(|(column, value)| (column.key_place, value.clone()))
        .collect();
    (!key.is_empty()).then(|| key.into_values().collect())
}

/// A `row` or an `old_row`, in the form of [`Contents`].
pub fn values_of_event(row: &Value) -> Vec<Value> {
    values(row.as_object().unwrap_or_else(|| panic!("{row} is no row")))
}

fn values(object: &Map<String, Value>) -> Vec<Value> {
    let dumped = |value: &Value| match value {
        Value::Number(number) if number.is_f64() => real(number.as_f64().unwrap()),
        Value::Object(tagged) if tagged.contains_key("base64") => {
            json!({ "blob": hex::encode(base64::prelude::BASE64_STANDARD.decode(text(&tagged["base64"])).unwrap()) })
        }
        other => other.clone(),
    };
    object.values().map(dumped).collect()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).to_owned()
}
