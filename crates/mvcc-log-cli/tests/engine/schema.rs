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
    mvcc_log!["replicate", engine.db, replica].ok();
    engine.run("CREATE TABLE u(rowid, _rowid_, OID)\nINSERT INTO u VALUES(7, 7, 1), (7, 7, 2), (7, 7, 3)\n");
    mvcc_log!["replicate", engine.db, replica].fails(1, "--exclude");
    assert_eq!(
        query(&replica, "SELECT group_concat(oid || ':' || _rowid_) FROM t").as_deref(),
        Some("2:8,3:9")
    );
}

#[test]
#[ignore = "needs the engine"]
fn rows_that_break_a_reprinted_definition_arrive() {
    let (mut outcomes, _) = replicated(
        &[
            "CREATE TABLE codes(code TEXT COLLATE NOCASE, n INT, UNIQUE(code COLLATE BINARY))
             INSERT INTO codes VALUES('a', 1), ('A', 2)
             CREATE TABLE pairs(a, b, UNIQUE(b), PRIMARY KEY(a))\nINSERT INTO pairs VALUES(1, 2), (2, 1)
             CREATE TABLE holes(k, v)\nINSERT INTO holes VALUES(1, NULL)\n",
            "ALTER TABLE codes ADD COLUMN note TEXT\nALTER TABLE pairs ADD COLUMN c\nALTER TABLE holes ALTER COLUMN v TO w NOT NULL\n",
            "UPDATE holes SET k = 2, w = 0\nINSERT INTO pairs VALUES(3, 3, 3)\nPRAGMA wal_checkpoint(TRUNCATE)\n",
        ],
        &["codes", "pairs", "holes"],
    );
    outcomes.remove(1).says(r#"of table "codes""#).says(r#"of table "holes""#);
}

#[test]
#[ignore = "needs the engine"]
fn what_sqlite_3_40_lacks_is_left_out_with_a_warning() {
    let (mut outcomes, contents) = replicated(
        &["CREATE TABLE tickets(no INT PRIMARY KEY AUTOINCREMENT, what TEXT CHECK (octet_length(what) < 9))
           CREATE TRIGGER keep BEFORE DELETE ON tickets BEGIN SELECT RAISE(ABORT, 'keep ' || OLD.no); END
           INSERT INTO tickets VALUES(5, 'a')\n"],
        &["tickets"],
    );
    outcomes
        .remove(0)
        .says("AUTOINCREMENT")
        .says("octet_length")
        .says(r#"left out trigger "keep""#);
    assert!(
        matches!(Vec::from_iter(contents.schema.values())[..], [sql] if !sql.contains("CHECK"))
    );
}

#[test]
#[ignore = "needs the engine"]
fn a_type_that_changes_with_no_rewrite_reaches_a_replica_and_is_named_for_a_log_by_itself() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, replica) =
        (Engine::new(folder.path(), Setup::default()), folder.path().join("replica.db"));
    engine.run("CREATE TABLE t(k INT, doc jsonb) STRICT\nINSERT INTO t VALUES(1, '[1]')\nALTER TABLE t ALTER COLUMN doc TO raw BLOB\n");
    for command in ["replicate", "diff"] {
        mvcc_log![command, engine.db, replica].ok();
    }
    mvcc_log!["changes", engine.db.with_extension("db-log")].ok().says("\"raw\"").says("as stored");
    Contents::of_sqlite(&replica).assert_has_rows_of(&engine.contents(), "the replica");
}

#[test]
#[ignore = "needs the engine"]
fn a_delete_has_its_key_after_alter_has_reordered_the_constraints() {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
    engine.run(
        "CREATE TABLE t(k INT, u INT, UNIQUE(u), PRIMARY KEY(k))\nINSERT INTO t VALUES(1, 10)\n\
         ALTER TABLE t ADD COLUMN c\nALTER TABLE t RENAME TO moved\nDELETE FROM moved WHERE k = 1\n",
    );
    let events = mvcc_log!["changes", engine.db].ok().says("reordered the constraints").events();
    assert_eq!(row_events(&events)[1]["key"], json!({ "k": 1 }));
}

#[test]
#[ignore = "needs the engine"]
fn a_strict_column_may_keep_values_of_its_former_type() {
    let script = "CREATE TABLE t(k INT, v TEXT) STRICT\nINSERT INTO t VALUES(1, 'a'), (2, '5')\nALTER TABLE t ALTER COLUMN v TO n INT\n";
    for ending in ["", "PRAGMA wal_checkpoint(TRUNCATE)\n"] {
        replicated(&[&format!("{script}{ending}")], &["t"]).0.remove(0).says("STRICT");
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_key_that_the_engine_lets_in_twice_arrives_twice() {
    let scripts = [
        "CREATE TABLE t(k INT, u INT, UNIQUE(u), PRIMARY KEY(k))\nINSERT INTO t VALUES(1, 10)\nALTER TABLE t ADD COLUMN c\n",
        "INSERT INTO t VALUES(1, 20, 0)\n",
    ];
    assert_eq!(replicated(&scripts, &["t"]).1.tables["t"].len(), 2);
}
