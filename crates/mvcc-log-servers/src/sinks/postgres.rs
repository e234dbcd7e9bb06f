use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use super::{Served, Sink, Tables};
use crate::Postgres;

impl Sink for Postgres {
    fn start() -> Self {
        Self::start_with(|_| "fsync = off")
    }

    fn files(&self) -> &Path {
        self.folder.path()
    }

    fn url(&self, name: &str) -> String {
        Self::url_via(self.port, name)
    }

    fn tables(&self, name: &str) -> Tables {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (client, connection) = tokio_postgres::connect(&Self::url_at(self.port), NoTls).await.unwrap();
            tokio::spawn(connection);
            client.batch_execute(&format!("SET search_path = \"{name}\"")).await.unwrap();
            let mut tables = Tables::new();
            let list = r"SELECT coalesce(source_name, tablename), tablename::text, format('%I.%I', schemaname, tablename)
                         FROM pg_tables LEFT JOIN _mvcc_log_tables ON name = tablename
                         WHERE schemaname = current_schema AND tablename !~ '^_mvcc_log_(state|tables|parked|set_aside|kept_\d+_table)$'";
            for table in client.query(list, &[]).await.unwrap() {
                tables.insert(table.get(0), rows(&client, table.get(1), table.get(2)).await);
            }
            tables
        })
    }

    fn plant_other_data(&self, name: &str) -> impl Fn() -> bool {
        self.sql(&format!("CREATE SCHEMA {name}; CREATE TABLE {name}.mine AS SELECT 1 x"));
        let objects = format!(
            "SELECT relname, (TABLE {name}.mine) FROM pg_class WHERE relnamespace = '{name}'::regnamespace"
        );
        move || self.sql(&objects) == "mine|1"
    }
}

/// Reads a table by the documented mapping.
async fn rows(client: &Client, table: &str, quoted: &str) -> BTreeMap<i64, Vec<Value>> {
    let key = "SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
               WHERE indrelid = to_regclass($1) AND indisprimary";
    let key: String = client.query_one(key, &[&quoted]).await.unwrap().get(0);
    let parked = client
        .query(
            "SELECT rowid, column_name, value::text FROM _mvcc_log_parked WHERE table_name = $1",
            &[&table],
        )
        .await
        .unwrap();
    let mut parked: BTreeMap<(i64, &str), &str> =
        parked.iter().map(|row| ((row.get(0), row.get(1)), row.get(2))).collect();
    // In a STRICT table `numeric` is Turso's own type, which SELECT gives as text.
    let is_strict = r"SELECT FROM _mvcc_log_tables WHERE name = $1 AND sql ~* 'STRICT\s*$'";
    let is_strict = client.execute(is_strict, &[&table]).await.unwrap() > 0;
    let select = format!("TABLE {quoted}");
    let (statement, mut rows) = (client.prepare(&select).await.unwrap(), BTreeMap::new());
    for message in client.simple_query(&select).await.unwrap() {
        let SimpleQueryMessage::Row(row) = message else { continue };
        let rowid = row.get(key.as_str()).unwrap().parse().unwrap();
        let stored =
            statement.columns().iter().enumerate().filter(|(_, column)| column.name() != "_rowid");
        let values = stored.map(|(index, column)| match row.get(index) {
            Some(text) if is_strict && column.type_().name() == "numeric" => text.into(),
            Some(text) => dumped(text, column.type_().name()),
            None => parked
                .remove(&(rowid, column.name()))
                .map_or(Value::Null, |text| dumped(text, "jsonb")),
        });
        rows.insert(rowid, values.collect());
    }
    assert!(parked.is_empty(), "values are parked for no row of {table}: {parked:?}");
    rows
}

fn dumped(text: &str, type_name: &str) -> Value {
    let real = |text: &str| json!({ "real": format!("{:?}", text.parse::<f64>().unwrap()) });
    match type_name {
        "text" => text.into(),
        "float8" => real(text),
        "bool" => i64::from(text == "t").into(),
        "bytea" => json!({ "blob": text.strip_prefix(r"\x").unwrap() }),
        _ if !text.starts_with(['"', '{']) => {
            text.parse::<i64>().map_or_else(|_| real(text), Value::from)
        }
        _ => {
            let value: Value = serde_json::from_str(text).unwrap();
            let bytes = |tag| {
                value
                    .get(tag)
                    .map(|text: &Value| BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap())
            };
            match (bytes("base64"), bytes("text_base64")) {
                (Some(blob), _) => json!({ "blob": hex::encode(blob) }),
                (_, Some(text)) => String::from_utf8_lossy(&text).into(),
                _ => value,
            }
        }
    }
}

impl Served for Postgres {
    const WRITE: &str = "COMMIT";
    const WRITES_TO_PROGRESS: usize = 1;

    fn port(&self) -> u16 {
        self.port
    }

    fn url_via(port: u16, _: &str) -> String {
        Self::url_at(port)
    }

    fn crash_and_restart(&mut self) {
        self.control("restart");
    }
}
