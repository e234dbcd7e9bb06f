use std::collections::BTreeMap;
use std::path::Path;

use rusqlite::Connection;
use rusqlite::types::ValueRef;
use serde_json::{Value, json};

/// A database's user objects and rows, in the form of the fixtures' `expected.json`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Contents {
    /// The SQL of each object, by type and name.
    pub schema: BTreeMap<(String, String), String>,
    /// Each table's rows by rowid, with `{"real": "1.0"}` and `{"blob": "hex"}` for those two types.
    pub tables: BTreeMap<String, BTreeMap<i64, Vec<Value>>>,
}

/// One column, as SQLite reads a CREATE statement.
#[derive(Debug, Clone)]
pub(crate) struct ColumnFacts {
    pub(crate) name: String,
    pub(crate) is_virtual: bool,
    /// Its place in the primary key, from 1; 0 if it has none.
    pub(crate) key_place: usize,
    /// What a row older than the column reads.
    pub(crate) default: Value,
}

impl Contents {
    /// Reads an `expected.json`, or the engine's dump.
    pub fn parse(bytes: &[u8]) -> Self {
        let dump: Value = serde_json::from_slice(bytes).unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let schema = dump["schema"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| ((text(&row[0]), text(&row[1])), text(&row[3])));
        let tables = dump["tables"].as_object().unwrap().iter().map(|(name, rows)| {
            let rows = rows.as_array().unwrap().iter().map(|row| row.as_array().unwrap());
            (name.clone(), rows.map(|row| (row[0].as_i64().unwrap(), row[1..].to_vec())).collect())
        });
        Self { schema: schema.collect(), tables: tables.collect() }
    }

    /// What a SQLite file holds besides a replica's own tables. It has to pass `PRAGMA integrity_check`.
    pub fn of_sqlite(path: &Path) -> Self {
        assert!(path.exists(), "{} does not exist", path.display());
        let db = Connection::open(path).unwrap();
        // The source may hold rows that a later CHECK refuses.
        db.execute_batch("PRAGMA ignore_check_constraints = ON; BEGIN").unwrap();
        assert_eq!(
            db.query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0)).unwrap(),
            "ok"
        );
        let mut contents = Self::default();
        let objects = "SELECT type, name, sql FROM sqlite_schema WHERE name NOT GLOB 'sqlite_*' AND name NOT GLOB '_mvcc_log_*'";
        for row in db
            .prepare(objects)
            .unwrap()
            .query_map([], |row| Ok(((row.get(0)?, row.get(1)?), row.get(2)?)))
            .unwrap()
        {
            contents.schema.extend([row.unwrap()]);
        }
        for (_, name) in contents.schema.keys().filter(|(kind, _)| kind == "table") {
            let mut select = db
                .prepare(&format!("SELECT _rowid_, * FROM \"{}\"", name.replace('"', "\"\"")))
                .unwrap();
            let width = select.column_count();
            let rows = select.query_map([], |row| {
                Ok((row.get(0)?, (1..width).map(|at| dumped(row.get_ref_unwrap(at))).collect()))
            });
            contents.tables.insert(name.clone(), rows.unwrap().map(Result::unwrap).collect());
        }
        contents
    }

    /// Keeps only the columns that rows store, which is what events carry.
    pub fn without_virtual_columns(mut self) -> Self {
        for (name, rows) in &mut self.tables {
            let columns = columns_of(&self.schema[&("table".to_owned(), name.clone())]);
            for row in rows.values_mut() {
                let mut columns = columns.iter();
                row.retain(|_| !columns.next().unwrap().is_virtual);
            }
        }
        self
    }

    /// Panics with the first thing that differs, which is more use than both contents in full.
    #[track_caller]
    pub fn assert_is(&self, expected: &Self, context: impl std::fmt::Display) {
        // A replica spells an object's name in its SQL as in the `name` column, which the engine does not.
        let schema = |contents: &Self| -> Vec<_> {
            contents
                .schema
                .iter()
                .map(|(key, sql)| (key.clone(), sql.to_ascii_lowercase()))
                .collect()
        };
        assert_eq!(schema(self), schema(expected), "{context}: the schema");
        self.assert_has_rows_of(expected, context);
    }

    /// Compares the tables and their rows, and not the schema.
    #[track_caller]
    pub fn assert_has_rows_of(&self, expected: &Self, context: impl std::fmt::Display) {
        assert!(
            self.tables.keys().eq(expected.tables.keys()),
            "{context}: {:?}",
            self.tables.keys()
        );
        for (name, rows) in &expected.tables {
            for rowid in rows.keys().chain(self.tables[name].keys()) {
                assert_eq!(
                    self.tables[name].get(rowid),
                    rows.get(rowid),
                    "{context}: rowid {rowid} of {name}"
                );
            }
        }
    }
}

pub(crate) fn real(real: f64) -> Value {
    json!({ "real": format!("{real:?}") })
}

fn dumped(value: ValueRef<'_>) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(integer) => integer.into(),
        ValueRef::Real(number) => real(number),
        ValueRef::Text(text) => String::from_utf8_lossy(text).into(),
        ValueRef::Blob(blob) => json!({ "blob": hex::encode(blob) }),
    }
}

/// Clauses of the workloads that SQLite may refuse, and that change no fact of a column.
const TURSOS_OWN: [&str; 5] =
    ["[]", " STRICT", " AUTOINCREMENT", " NULLS LAST", " COLLATE \"en-US\""];

pub(crate) fn columns_of(sql: &str) -> Vec<ColumnFacts> {
    let db = Connection::open_in_memory().unwrap();
    let is_strict = sql.ends_with(" STRICT");
    db.execute(&TURSOS_OWN.iter().fold(sql.to_owned(), |sql, clause| sql.replace(clause, "")), [])
        .unwrap_or_else(|error| panic!("{sql}: {error}"));
    let describe = "SELECT name, hidden > 0, pk, type, dflt_value FROM pragma_table_xinfo((SELECT name FROM sqlite_schema LIMIT 1))";
    let mut describe = db.prepare(describe).unwrap();
    let columns = describe.query_map([], |row| {
        let default = row.get::<_, Option<String>>(4)?.map_or(Value::Null, |default| {
            // In a STRICT table, ANY and custom types have no affinity.
            let declared = row.get_unwrap::<_, String>(3);
            let has_affinity = !is_strict
                || ["INT", "INTEGER", "REAL", "TEXT", "bigint"]
                    .iter()
                    .any(|name| declared == *name);
            older_rows_read(if has_affinity { &declared } else { "" }, &default)
        });
        Ok(ColumnFacts {
            name: row.get(0)?,
            is_virtual: row.get(1)?,
            key_place: row.get(2)?,
            default,
        })
    });
    columns.unwrap().map(Result::unwrap).collect()
}

fn older_rows_read(declared_type: &str, default: &str) -> Value {
    let db = Connection::open_in_memory().unwrap();
    let added = db.execute_batch(&format!("CREATE TABLE t(a); INSERT INTO t VALUES(0); ALTER TABLE t ADD b {declared_type} DEFAULT {default}"));
    added.map_or(Value::Null, |()| {
        db.query_row("SELECT b FROM t", [], |row| Ok(dumped(row.get_ref_unwrap(0)))).unwrap()
    })
}
