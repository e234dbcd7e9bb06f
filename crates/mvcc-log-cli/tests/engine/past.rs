//! `query`, `history` and the guards of `undo`, with the engine as the judge.

use std::collections::BTreeMap;
use std::fmt::Write;

use mvcc_log_testkit::{Contents, Setup, values_of_event};
use serde_json::{Value, json};

use crate::common::{Invocation, mvcc_log};
use crate::old_rows::Recorded;

const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)\n";
const STOCK: Setup = Setup { plain: true, cipher: None };

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Recorded {
    fn query(&self, sql: &str) -> Invocation {
        self.ours(mvcc_log!["query", self.archive, "--format=json", sql])
    }

    /// The position of the commit that has this event.
    fn commit_with(&self, is_it: impl Fn(&Value) -> bool) -> String {
        let events = self.changes(&self.archive).ok().events();
        let mut rest = events.iter().skip_while(|event| !is_it(event));
        rest.find_map(|event| event["position"].as_str()).unwrap().to_owned()
    }
}

/// Each table has the engine's rows, and a join finds the same ones with lookups as with scans, which `+` forces.
pub(crate) fn assert_queries_give(history: &Recorded, position: &str, held: &Contents) {
    let ask = |sql: &str| history.query(sql).args(&["--until", position]);
    for (name, rows) in &held.tables {
        let table = quoted(name);
        let selected = ask(&format!("SELECT * FROM {table}")).ok().events();
        let found = Vec::from_iter(selected.iter().map(values_of_event));
        assert_eq!(found, Vec::from_iter(rows.values().cloned()), "{name} at {position}");
        let mut joins = String::from("SELECT 0 AS found, 0 AS scanned;");
        for column in selected.iter().take(1).flat_map(|row| row.as_object().unwrap().keys()) {
            for operator in ["=", ">", "<="] {
                let count = |plus| {
                    format!(
                        "(SELECT count(*) FROM {table} a CROSS JOIN {table} b WHERE {plus}b.{0} {operator} {plus}a.{0})",
                        quoted(column)
                    )
                };
                write!(joins, "SELECT {} AS found, {} AS scanned;", count(""), count("+")).unwrap();
            }
        }
        let counts = ask(&joins).run();
        assert!(
            counts.code == Some(0) || counts.stderr.contains("cannot evaluate"),
            "{}",
            counts.stderr
        );
        for pair in counts.events() {
            assert_eq!(pair["found"], pair["scanned"], "{name} at {position}: {joins}");
        }
    }
}

#[test]
#[ignore = "needs the engine"]
fn lookups_in_deep_indexes_under_later_frames_give_the_engines_rows() {
    let setup = Setup { plain: true, cipher: Some("aegis256") };
    let history = Recorded::of("CREATE TABLE unused(x)\n", setup).unwrap();
    let conditions = [
        "id = 4007",
        "id = '12'",
        "id BETWEEN -5 AND 30.5",
        "id IN (3, 5, 9000)",
        "code = 'CODE77'",
        "code > 'code990'",
        "kind = 3 AND score < 50",
        "kind = '4' AND score >= 4900.5",
        "score = 21",
        "score < 9",
        "tag = 7",
        "tag = '7'",
        "long = printf('%.1500c', 'x') || 50",
        "twice = 24",
        "kind = NULL",
        "kind IS NULL",
        "score > 5 AND score < 3",
    ];
    let answers = String::from_iter(conditions.iter().enumerate().map(|(number, condition)| {
        format!("INSERT INTO answers SELECT {number}, id FROM t NOT INDEXED WHERE {condition}\n")
    }));
    history.engine.run(&format!(
        "CREATE TABLE t(id INTEGER PRIMARY KEY, code TEXT COLLATE NOCASE UNIQUE, kind INT, score REAL, tag TEXT, long, twice AS (id * 2))\n\
         CREATE INDEX pair ON t(kind, score DESC)\nCREATE INDEX scores ON t(score DESC)\nCREATE INDEX longs ON t(long)\n\
         INSERT INTO t SELECT value, 'code' || value, value % 7, value, value % 9, iif(value % 50, NULL, printf('%.1500c', 'x') || value) FROM generate_series(-3, 5000)\n\
         {CHECKPOINT}DELETE FROM t WHERE id % 5 = 0 AND id <> 50 OR id BETWEEN 1000 AND 3000\nUPDATE t SET score = 21, kind = NULL WHERE id % 400 = 1\n\
         INSERT INTO t(id, code, kind, score) VALUES(9000, 'zz', 3, 1)\nALTER TABLE t RENAME COLUMN kind TO sort\nALTER TABLE t RENAME COLUMN sort TO kind\n\
         CREATE TABLE answers(number, id)\n{answers}"
    ));
    let mut expected: BTreeMap<i64, Vec<Value>> = BTreeMap::new();
    for row in history.engine.contents().tables["answers"].values() {
        expected.entry(row[0].as_i64().unwrap()).or_default().push(json!({ "id": row[1] }));
    }
    history.ours(mvcc_log!["backup", history.engine.db, history.archive]).ok();
    for (number, condition) in (0..).zip(conditions) {
        let mut rows = expected.remove(&number).unwrap_or_default();
        rows.sort_by_key(|row| std::cmp::Reverse(row["id"].as_i64()));
        let sql = format!("SELECT id FROM t WHERE {condition} ORDER BY id DESC");
        assert_eq!(history.query(&sql).ok().events(), rows, "{condition}");
        let live = history.ours(mvcc_log!["query", history.engine.db, sql, "--format=json"]);
        assert_eq!(live.ok().events(), rows, "{condition}");
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_type_with_operators_of_its_own_can_only_be_selected() {
    let script = "CREATE TABLE t(id uuid PRIMARY KEY, fee numeric(9, 2), list INTEGER[]) STRICT\nCREATE VIEW v AS SELECT fee FROM t\n\
                  CREATE VIEW renamed AS SELECT fee AS paid FROM v\n\
                  INSERT INTO t VALUES('01234567-89ab-cdef-0123-456789abcdef', '12.5', ARRAY[1]), (uuid4_str(), '9', NULL)\n";
    let history = Recorded::of(script, STOCK).unwrap();
    let by_key =
        history.query("SELECT fee, list FROM t WHERE id = '01234567-89AB-cdef-0123-456789abcdef'");
    assert_eq!(by_key.ok().json(), json!({ "fee": "12.50", "list": "{1}" }));
    for sql in [
        "SELECT fee + 1 FROM t",
        "SELECT fee FROM t ORDER BY 1",
        "SELECT fee FROM v WHERE fee > 10",
        "SELECT hex(list) FROM t",
        "SELECT fee, fee * 2 FROM v",
        "SELECT paid, paid * 2 FROM renamed",
        "SELECT fee, fee || '' FROM (SELECT fee FROM t)",
        "SELECT fee AS paid FROM t WHERE paid + 0 > 10",
    ] {
        assert_eq!(
            history.query(sql).fails(1, "cannot evaluate as Turso would").text(),
            "",
            "{sql}"
        );
    }
    assert_eq!(history.query("SELECT * FROM renamed LIMIT 1").ok().json()["paid"], "12.50");
    history.query("SELECT uuid4()").fails(1, "no such function: uuid4");
}

#[test]
#[ignore = "needs the engine"]
fn a_real_becomes_the_text_that_the_engine_makes_of_it() {
    let select = "SELECT CAST(x AS TEXT) AS a, x || '' AS b, length(x) AS c, text AS d FROM t";
    let script = format!(
        "CREATE TABLE t(x REAL, text AS (x || ''))\n\
         INSERT INTO t VALUES(0.1 + 0.2), (1.0 / 3), (1e15), (123456789012345678), (-2.5e-7 / 3), (100)\n\
         CREATE TABLE answers(a, b, c, d)\nINSERT INTO answers {select}\n"
    );
    let history = Recorded::of(&script, STOCK).unwrap();
    let found = history.query(select).ok().events();
    assert_eq!(found[0]["a"], "0.3");
    assert_eq!(found, history.query("SELECT * FROM answers").ok().events());
}

#[test]
#[ignore = "needs the engine"]
fn a_history_never_mixes_rows_whose_keys_are_spelled_alike() {
    let script = "CREATE TABLE t(k PRIMARY KEY, v)\n\
        INSERT INTO t VALUES('007', 'a'), (7, 'b'), ('10', 'c'), (x'10', 'd'), ('8', 'e')\n\
        UPDATE t SET k = 8 WHERE k = '8'\nUPDATE t SET v = 'f' WHERE k = 8\n";
    let history = Recorded::of(script, STOCK).unwrap();
    let of = |key| mvcc_log!["history", history.archive, "t", key, "--format=json"];
    of("007").fails(1, "fits rows 1 and 2");
    of("10").fails(1, "fits rows 3 and 4");
    let values =
        |key| Vec::from_iter(of(key).ok().events().iter().map(|it| it["row"]["v"].clone()));
    assert_eq!(values("7"), ["b"]);
    assert_eq!(values("8"), ["e", "e", "f"]);
}

#[test]
#[ignore = "needs the engine"]
fn a_rows_history_goes_through_a_rename_a_rebuild_and_a_new_key() {
    let script = format!(
        "CREATE TABLE old(code TEXT PRIMARY KEY, n)\nCREATE TABLE who(name, secret)\nINSERT INTO old VALUES('a', 1), ('b', 1)\n{CHECKPOINT}\
         ALTER TABLE old RENAME TO t\nBEGIN\nUPDATE t SET n = 2\nINSERT INTO who VALUES('ann', 'hush')\nCOMMIT\n\
         CREATE TABLE copy(code TEXT PRIMARY KEY, n)\nINSERT INTO copy SELECT code, 3 FROM t\nDROP TABLE t\nALTER TABLE copy RENAME TO t\n\
         CREATE TABLE copy(code TEXT PRIMARY KEY, n)\nINSERT INTO copy VALUES('a', 99)\nUPDATE t SET code = 'c', n = 4 WHERE code = 'a'\n"
    );
    let history = Recorded::of(&script, STOCK).unwrap();
    let versions =
        mvcc_log!["history", history.archive, "T", "a", "--format=json", "--meta-table=who"]
            .ok()
            .events();
    let told = versions
        .iter()
        .map(|it| json!([it["table"], it["old_row"]["n"], it["row"]["n"], it["meta"]["name"]]));
    let expected = json!([
        ["old", null, 1, null],
        ["t", 1, 2, "ann"],
        ["copy", null, 3, null],
        ["t", 3, 4, null]
    ]);
    assert_eq!(Value::from_iter(told), expected);
    assert!(versions.iter().all(|it| it["time"].is_string() && it["position"].is_string()));
    mvcc_log!["history", history.archive, "t", "a", "b"].fails(1, "one value for each");
    mvcc_log!["history", history.archive, "none", "a"].fails(1, "never had a table");

    let changes =
        || mvcc_log!["changes", history.archive, "--meta-table=who", "--exclude-column=who.secret"];
    assert!(!changes().ok().prints(r#""meta":{"name":"ann"}"#).text().contains("hush"));
    assert!(!changes().arg("--table=t").fails(1, "let the filter keep it").text().contains("hush"));
}

#[test]
#[ignore = "needs the engine"]
fn undoing_a_range_of_one_table_passes_over_what_has_changed_since() {
    let script = format!(
        "CREATE TABLE t(v TEXT COLLATE NOCASE, w)\nCREATE TABLE other(x)\nINSERT INTO t VALUES('a', 0), ('b', 0), ('c', 0), ('d', 0), ('e', 0)\n\
         INSERT INTO other VALUES('start')\nUPDATE t SET v = 'x'\n{CHECKPOINT}UPDATE t SET v = 'y'\nALTER TABLE other ADD COLUMN y\nDELETE FROM t WHERE rowid > 3\n\
         INSERT INTO other(x) VALUES('end')\nUPDATE t SET v = 'Y' WHERE rowid = 1\nINSERT INTO t(rowid, v, w) VALUES(4, 'new', 0)\nUPDATE t SET w = 1 WHERE rowid = 3\nUPDATE t SET w = 0\n"
    );
    for (flags, values) in
        [(&[][..], ["Y", "b", "c", "new", "e"]), (&["--overwrite"], ["a", "b", "c", "d", "e"])]
    {
        let history = Recorded::of(&script, STOCK).unwrap();
        let [start, end] =
            ["start", "end"].map(|word| history.commit_with(|it| it["row"]["x"] == word));
        let undo =
            || mvcc_log!["undo", history.archive, "--from", start, "--until", end].args(flags);
        assert_eq!(undo().fails(1, "alter table \"other\"").text(), "");
        undo().args(&["--table=t", "--exclude=othr"]).ok().says("\"othr\" matches no table");
        history.engine.run(
            undo().arg("--table=t").ok().says("2 rows have changed since (rowid 1, 4)").text(),
        );
        let tables = history.engine.contents().tables;
        assert_eq!(Vec::from_iter(tables["t"].values().map(|row| row[0].clone())), values);
        assert_eq!(tables["other"].len(), 2);
    }
}

#[test]
#[ignore = "needs the engine"]
fn rows_that_a_new_default_or_type_changes_reach_a_replica() {
    let tables = "CREATE TABLE t(id INTEGER PRIMARY KEY, fee numeric(9, 2)) STRICT\nINSERT INTO t VALUES(1, 12.5), (2, NULL)\n\
                  ALTER TABLE t ADD COLUMN state TEXT DEFAULT 'old'\nINSERT INTO t VALUES(3, NULL, 'old')\n";
    for (alter, changed) in
        [("state TO stage TEXT DEFAULT 'new'", &[1, 2][..]), ("fee TO raw BLOB", &[1])]
    {
        let script =
            format!("{tables}{CHECKPOINT}ALTER TABLE t ALTER COLUMN {alter}\n{CHECKPOINT}");
        let history = Recorded::of(&script, STOCK).unwrap();
        let events = history.changes(&history.archive).ok().events();
        let updates = Vec::from_iter(events.iter().filter(|it| it["op"] == "update"));
        assert_eq!(Vec::from_iter(updates.iter().map(|it| it["rowid"].clone())), changed);
        assert_eq!(updates[0]["old_row"], json!({ "id": 1, "fee": "12.50", "state": "old" }));
        let (replica, before) = (
            history.archive.with_file_name("replica.db"),
            history.commit_with(|it| it["rowid"] == 3),
        );
        mvcc_log!["replicate", history.archive, replica, "--until", before].ok();
        assert!(!mvcc_log!["replicate", history.archive, replica].ok().stderr.contains("resync"));
        Contents::of_sqlite(&replica).assert_has_rows_of(&history.engine.contents(), alter);
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_consumer_of_envelopes_holds_the_engines_rows_after_each_schema_change() {
    let tables = format!(
        "CREATE TABLE t(id INTEGER PRIMARY KEY, v)\nCREATE TABLE u(id INTEGER PRIMARY KEY)\nINSERT INTO t VALUES(1, 1), (2, 2)\nINSERT INTO u VALUES(7)\n{CHECKPOINT}"
    );
    for change in [
        "DROP TABLE t",
        "BEGIN\nUPDATE t SET v = 5 WHERE id = 1\nALTER TABLE t RENAME TO x\nALTER TABLE u RENAME TO t\nCOMMIT",
        "ALTER TABLE t ADD COLUMN w DEFAULT 3",
    ] {
        let history = Recorded::of(&format!("{tables}{change}\n"), STOCK).unwrap();
        let mut held = Contents::default().tables;
        for event in mvcc_log!["changes", history.archive, "--format=debezium"].ok().events() {
            let rows = held.entry(event["source"]["table"].as_str().unwrap().into()).or_default();
            match event["op"] == "t" {
                true => rows.clear(),
                false => drop(rows.insert(
                    event["source"]["rowid"].as_i64().unwrap(),
                    values_of_event(&event["after"]),
                )),
            }
        }
        held.retain(|_, rows| !rows.is_empty());
        assert_eq!(held, history.engine.contents().tables, "{change}");
        mvcc_log!["changes", history.archive, "--format=debezium", "--schemas"].ok().events();
    }
}

#[test]
#[ignore = "needs the engine"]
fn undoing_passes_over_a_deleted_row_whose_key_has_come_back() {
    let script = "CREATE TABLE t(code TEXT PRIMARY KEY, n)\nINSERT INTO t VALUES('a', 1), ('b', 1), ('c', 1)\n\
                  DELETE FROM t WHERE code < 'c'\nINSERT INTO t VALUES('a', 2)\n";
    let history = Recorded::of(script, STOCK).unwrap();
    let undone = mvcc_log!["undo", history.archive, history.commit_with(|it| it["op"] == "delete")];
    history.engine.run(undone.ok().says("1 row has changed since (rowid 1)").text());
    let rows = Value::from_iter(history.engine.contents().tables["t"].values().cloned());
    assert_eq!(rows, json!([["b", 1], ["c", 1], ["a", 2]]));
}

#[test]
#[ignore = "needs the engine"]
fn undoing_keeps_a_row_with_another_key_that_has_got_a_deleted_ones_rowid() {
    let script = "CREATE TABLE t(code TEXT PRIMARY KEY, n)\nINSERT INTO t VALUES('a', 1), ('b', 2)\n\
                  DELETE FROM t WHERE code = 'b'\nINSERT INTO t(rowid, code, n) VALUES(2, 'c', 3)\n";
    for flags in [&[][..], &["--overwrite"]] {
        let history = Recorded::of(script, STOCK).unwrap();
        let deletion = history.commit_with(|it| it["op"] == "delete");
        let undone = mvcc_log!["undo", history.archive, deletion].args(flags).ok();
        history.engine.run(&undone.text().repeat(2));
        let rows = Value::from_iter(history.engine.contents().tables["t"].values().cloned());
        assert_eq!(rows, json!([["a", 1], ["c", 3], ["b", 2]]));
    }
}
