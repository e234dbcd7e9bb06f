//! Where Turso's SQL is not SQLite's.

use mvcc_log_testkit::{Contents, Engine, Setup};
use serde_json::{Value, json};

use crate::common::{Outcome, mvcc_log, query, row_events};

/// Replicates after each script, and at the end compares the rows of these tables.
fn replicated(scripts: &[&str], tables: &[&str]) -> (Vec<Outcome>, Contents) {
    let folder = tempfile::tempdir().unwrap();
    let (engine, replica) = (
        Engine::new(folder.path(), Setup { plain: true, cipher: None }),
        folder.path().join("replica.db"),
    );
    let outcomes = scripts.iter().map(|script| {
        engine.run(&script.lines().map(|line| format!("{}\n", line.trim())).collect::<String>());
        let outcome = mvcc_log!["replicate", engine.db, replica].ok();
        mvcc_log!["diff", engine.db, replica].ok();
        outcome
    });
    let outcomes = outcomes.collect();
    let (ours, theirs) = (Contents::of_sqlite(&replica), engine.contents());
    tables
        .iter()
        .for_each(|&table| assert_eq!(ours.tables[table], theirs.tables[table], "{table}"));
    (outcomes, ours)
}

#[test]
#[ignore = "needs the engine"]
fn sql_that_only_turso_knows_is_left_out_and_the_rows_arrive() {
    let (mut outcomes, contents) = replicated(
        &[
            "CREATE TABLE t(k TEXT COLLATE \"en-US\" UNIQUE, u DEFAULT (uuid4_str()), c CHECK (regexp('a', c)) CHECK (c <> 'b'), PRIMARY KEY (u NULLS LAST))
             CREATE INDEX ordered ON t(c NULLS LAST)
             CREATE INDEX localised ON t(c COLLATE \"en-US\")
             CREATE VIEW fresh AS SELECT uuid4_str() AS id
             CREATE SEQUENCE counter
             CREATE TABLE sized(id INTEGER(5) PRIMARY KEY, v)
             CREATE TABLE quoted(id \"INTEGER\" PRIMARY KEY, v)
             CREATE TABLE IF NOT EXISTS main.Qualified(a ANY, b TEXT) STRICT
             INSERT INTO t(k, c) VALUES('x', 'a'), ('y', 'aa')
             INSERT INTO sized VALUES(10, 'ten')
             INSERT INTO quoted VALUES(10, 'ten')
             INSERT INTO qualified VALUES('12', 12)\n",
            "ALTER TABLE t ADD COLUMN later DEFAULT 1\nALTER TABLE t RENAME TO moved\nUPDATE moved SET c = 'ba' WHERE k = 'x'\nDELETE FROM quoted\n",
            "INSERT INTO sized VALUES(11, 'eleven')\nPRAGMA wal_checkpoint(TRUNCATE)\n",
        ],
        &["moved", "sized", "quoted", "qualified"],
    );
    outcomes
        .remove(0)
        .says("en-US")
        .says("regexp")
        .says("NULLS FIRST/LAST")
        .says(r#"left out index "localised""#)
        .says(r#"left out view "fresh""#);
    assert!(
        contents.schema[&("table".into(), "moved".into())].contains("'b'"),
        "the check that SQLite knows stays"
    );
    assert!(contents.schema.contains_key(&("index".into(), "ordered".into())));
}

#[test]
#[ignore = "needs the engine"]
fn rows_older_than_a_column_read_its_default_as_the_engine_does() {
    let defaults = [
        "DEFAULT (-5)",
        "TEXT DEFAULT 1.50",
        "INT DEFAULT '12'",
        "REAL DEFAULT 3",
        "DEFAULT abc",
        "DEFAULT TRUE",
        "DEFAULT 0x10",
        "DEFAULT -'3'",
        "DEFAULT -9223372036854775808",
        "TEXT DEFAULT 1e20",
        "TEXT DEFAULT 1e-5",
        "TEXT DEFAULT 100.0",
        "TEXT DEFAULT FALSE",
        "DEFAULT \"it's\"",
        "DEFAULT 'it''s'",
        "TEXT DEFAULT 007",
        "TEXT DEFAULT '007'",
        "INT DEFAULT ' 7 '",
        "INT DEFAULT 'inf'",
        "REAL DEFAULT '1e2'",
        "DEFAULT x'00ff'",
        "DEFAULT NULL",
        "DEFAULT 9e999",
    ];
    let added: String = defaults
        .iter()
        .enumerate()
        .map(|(number, default)| format!("ALTER TABLE t ADD COLUMN c{number} {default}\n"))
        .collect();
    replicated(&["CREATE TABLE t(a)\nINSERT INTO t VALUES(1)\n", &added], &["t"]);

    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(folder.path(), Setup::default());
    engine.run(&format!(
        "CREATE TABLE t(a)\nINSERT INTO t VALUES(1)\n{added}PRAGMA wal_checkpoint(TRUNCATE)\n"
    ));
    let events = mvcc_log!["changes", engine.db, "--snapshot"].ok().events();
    let dumped = |value: &Value| match value {
        Value::Number(number) if number.is_f64() => {
            json!({ "real": format!("{:?}", number.as_f64().unwrap()) })
        }
        blob if blob.get("base64") == Some(&json!("AP8=")) => json!({ "blob": "00ff" }),
        other => other.clone(),
    };
    assert_eq!(
        row_events(&events)[0]["row"].as_object().unwrap().values().map(dumped).collect::<Vec<_>>(),
        engine.contents().tables["t"][&1]
    );
}

#[test]
#[ignore = "needs the engine"]
fn tables_swap_names_and_columns_change_type_in_one_transaction() {
    replicated(
        &[
            "CREATE TABLE a(id INTEGER PRIMARY KEY AUTOINCREMENT, u UNIQUE, v TEXT)\nCREATE TABLE b(k TEXT PRIMARY KEY, v)\nCREATE INDEX b_v ON b(v)
             CREATE TABLE c(x, n TEXT)\nINSERT INTO a(u, v) VALUES(1, '5'), (2, '6')\nINSERT INTO b VALUES('k', 1)\nINSERT INTO c VALUES(1, '7')\n",
            "BEGIN\nALTER TABLE a RENAME TO x\nALTER TABLE b RENAME TO a\nALTER TABLE x RENAME TO b\nALTER TABLE c ALTER COLUMN n TO m INTEGER
             INSERT INTO b(u) VALUES(3)\nCOMMIT\nDELETE FROM a\n",
        ],
        &["a", "b", "c"],
    );
}

#[test]
#[ignore = "needs the engine"]
fn a_column_may_be_called_rowid() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, replica) =
        (Engine::new(folder.path(), Setup::default()), folder.path().join("replica.db"));
    engine.run("CREATE TABLE t(rowid, _rowid_)\nINSERT INTO t VALUES(7, 7), (7, 8), (7, 9)\nDELETE FROM t WHERE oid = 1\n");
    engine.run("CREATE TABLE u(rowid, _rowid_, OID)\nINSERT INTO u VALUES(7, 7, 1), (7, 7, 2), (7, 7, 3)\n");
    mvcc_log!["replicate", engine.db, replica].fails(1, "--exclude");
    assert_eq!(
        query(&replica, "SELECT group_concat(oid || ':' || _rowid_) FROM t").as_deref(),
        Some("2:8,3:9")
    );
}
