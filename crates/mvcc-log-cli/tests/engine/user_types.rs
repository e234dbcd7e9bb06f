//! Columns of user-defined types arrive as SELECT returns them, or are refused.

use std::path::{Path, PathBuf};

use mvcc_log_testkit::{Contents, Engine, Setup};
use serde_json::json;

use crate::common::{execute, mvcc_log, query, row_events};

const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)\n";
const ID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
const TYPES: &str = "CREATE DOMAIN ident AS uuid
CREATE DOMAIN user_id AS ident
CREATE DOMAIN doc AS jsonb
CREATE DOMAIN amount AS numeric
CREATE DOMAIN label AS text
CREATE TYPE loud BASE text ENCODE upper(value) DECODE value
CREATE TYPE point AS STRUCT(x INT, y INT)
CREATE TYPE shape AS UNION(dot point, name TEXT)
CREATE TABLE t(id user_id PRIMARY KEY, d doc, fee amount(9, 2), l loud, p point, s shape) STRICT
CREATE TABLE lists(labels label[], points point[]) STRICT
";
const ROWS: &str = "INSERT INTO t VALUES('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{\"a\": 1}', 2.5, 'hi', struct_pack(1, 2), union_value('name', 'x'))
INSERT INTO lists VALUES(ARRAY['a b'], ARRAY[x'0209'])
";
const CENTS: &str = "CREATE TYPE cents BASE integer ENCODE value * 100 DECODE value / 100
CREATE DOMAIN price AS cents
CREATE TABLE bills(n INT, total price) STRICT
CREATE TABLE other(n)
INSERT INTO bills VALUES(1, 5)
";

fn written(folder: &Path, script: &str) -> (Engine, PathBuf) {
    let engine = Engine::new(folder, Setup { plain: true, cipher: None });
    engine.run(script);
    (engine, folder.join("replica.db"))
}

#[test]
#[ignore = "needs the engine"]
fn domains_structs_and_unions_arrive_from_frames_and_snapshots() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "{TYPES}{ROWS}ALTER TABLE t ADD COLUMN c label DEFAULT 5\nALTER TABLE t ADD COLUMN e doc DEFAULT '[]'\n\
         CREATE DOMAIN again AS blob\nDROP DOMAIN again\n\
         BEGIN\nCREATE DOMAIN again AS jsonb\nCREATE TABLE u(v again) STRICT\nINSERT INTO u VALUES('[1]')\nCOMMIT\n"
    );
    let (engine, replica) = written(folder.path(), &script);
    mvcc_log!["replicate", engine.db, replica].ok();
    let from_log = folder.path().join("from-log.db");
    mvcc_log!["replicate", engine.log(), from_log].ok();
    engine.run(CHECKPOINT);
    let (expected, filtered) = (engine.contents(), folder.path().join("filtered.db"));
    assert_eq!(expected.tables["t"][&1][..3], [json!(ID), json!("{\"a\":1}"), json!("2.50")]);
    mvcc_log!["replicate", engine.db, filtered, "--exclude", "nothing"].ok();
    for held in [replica, from_log, filtered] {
        let held = Contents::of_sqlite(&held);
        for table in ["t", "u", "lists"] {
            assert_eq!(held.tables[table], expected.tables[table], "{table}");
        }
    }
}

#[test]
#[ignore = "needs the engine"]
fn keys_and_old_rows_are_decoded_by_the_types_in_an_archives_pages() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, _) = written(folder.path(), &format!("{TYPES}{ROWS}{CHECKPOINT}DELETE FROM t\n"));
    let archive = folder.path().join("archive");
    mvcc_log!["backup", engine.db, archive, "--", "true"].ok();
    for source in [&engine.db, &archive] {
        let events = mvcc_log!["changes", source].ok().events();
        assert_eq!(row_events(&events)[0]["key"], json!({ "id": ID }));
        let events = mvcc_log!["changes", source, "--before-images"].ok().events();
        assert_eq!(row_events(&events)[0]["old_row"]["fee"], "2.50");
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_computed_type_is_refused_unless_it_is_left_out_or_wanted_as_stored() {
    for ending in ["", CHECKPOINT] {
        let folder = tempfile::tempdir().unwrap();
        let (engine, replica) = written(folder.path(), &format!("{CENTS}{ending}"));
        let changes = || mvcc_log!["changes", engine.db, "--snapshot"];
        assert!(!changes().fails(1, "--as-stored").says("\"total\"").text().contains("\"row\""));
        mvcc_log!["replicate", engine.db, replica].fails(1, "--as-stored");
        changes().args(&["--exclude", "bills"]).ok();
        let events = changes().args(&["--exclude-column", "bills.total"]).ok().events();
        assert_eq!(row_events(&events)[0]["row"], json!({ "n": 1 }));
        let events = changes().arg("--as-stored").ok().says("as stored").events();
        assert_eq!(row_events(&events)[0]["row"]["total"], 500);
        let [archive, restored, converted] =
            ["archive", "restored.db", "converted.db-log"].map(|name| folder.path().join(name));
        mvcc_log!["verify", engine.db].ok();
        mvcc_log!["inspect", engine.db].ok();
        mvcc_log!["convert", engine.db, converted].ok();
        mvcc_log!["backup", engine.db, archive, "--", "true"].ok();
        mvcc_log!["restore", archive, restored].ok();
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_default_that_cannot_be_computed_is_refused_only_where_rows_may_read_it() {
    let folder = tempfile::tempdir().unwrap();
    let default = "timestamp DEFAULT '2020-01-02 10:00:00.500+02:00'";
    let script = format!("CREATE TABLE t(a {default}) STRICT\nINSERT INTO t DEFAULT VALUES\n");
    let (engine, replica) = written(folder.path(), &script);
    assert!(!mvcc_log!["replicate", engine.db, replica].ok().stderr.contains("as stored"));
    engine.run(&format!("ALTER TABLE t ADD COLUMN b {default}\n"));
    mvcc_log!["replicate", engine.db, replica].fails(1, "--as-stored").says("\"b\"");
    engine.run(CHECKPOINT);
    let changes = || mvcc_log!["changes", engine.db, "--snapshot"];
    changes().fails(1, "--as-stored");
    changes().args(&["--exclude-column", "t.b"]).ok();
    changes().arg("--as-stored").ok().says("as stored");
}

#[test]
#[ignore = "needs the engine"]
fn a_replica_with_the_stored_forms_of_domains_is_mended_once() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, replica) = written(folder.path(), &format!("{TYPES}{ROWS}"));
    mvcc_log!["replicate", engine.db, replica].ok();
    execute(
        &replica,
        "UPDATE t SET d = x'00'; UPDATE _mvcc_log_state SET origin = json_remove(origin, '$.user_types')",
    );
    mvcc_log!["replicate", engine.log(), replica].fails(1, "database file");
    mvcc_log!["replicate", engine.db, replica].ok().says("mended");
    assert_eq!(query(&replica, "SELECT d FROM t").as_deref(), Some("{\"a\":1}"));
    assert!(!mvcc_log!["replicate", engine.db, replica].ok().stderr.contains("mended"));
}

#[test]
#[ignore = "needs the engine"]
fn the_lowest_integer_and_its_real_keep_their_types_in_a_replica() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, replica) = written(folder.path(), "CREATE TABLE t(a NUMERIC UNIQUE, b INT)\n");
    for script in [
        "INSERT INTO t VALUES(-9223372036854775808.0, -9223372036854775808)\n",
        "INSERT INTO t SELECT value, -9223372036854775808.0 FROM generate_series(1, 99)\n",
        "ALTER TABLE t ADD COLUMN c DEFAULT -0x8000000000000000\n",
        "ALTER TABLE t ADD COLUMN d INT DEFAULT -9223372036854775808.0\n",
        "UPDATE t SET c = 1 WHERE a < 3\n",
        "ALTER TABLE t DROP COLUMN c\n",
    ] {
        engine.run(script);
        mvcc_log!["replicate", engine.db, replica].ok();
        Contents::of_sqlite(&replica).assert_has_rows_of(&engine.contents(), script);
    }
    assert_eq!(query(&replica, "SELECT * FROM pragma_integrity_check").as_deref(), Some("ok"));
    mvcc_log!["diff", engine.db, replica].ok();
}
