use std::fs;

use mvcc_log_format::Value as Cell;
use mvcc_log_testkit::{Contents, Model, case, corpus, crashed, logs};
use serde_json::{Value, json};

use crate::common::{mvcc_log, row_events};
use crate::synthetic::{Author, Growing, database_by_sqlite, portable};

/// Row events without their timestamps.
fn rows(events: &[Value]) -> Vec<Value> {
    let without_ts = |event: &Value| {
        event
            .as_object()
            .unwrap()
            .clone()
            .into_iter()
            .filter(|(name, _)| name != "commit_ts")
            .collect()
    };
    row_events(events).into_iter().map(without_ts).collect()
}

#[test]
fn a_snapshot_and_the_log_give_the_engines_contents_for_every_fixture() {
    for case in corpus().into_iter().chain(crashed()) {
        let model =
            Model::of(&mvcc_log!["changes", "--snapshot", case.db()].key(case.key()).ok().events());
        model.contents().assert_is(&case.expected().without_virtual_columns(), &case);
        assert_eq!(model.keyless_deletes, 0, "{case}");
    }
}

#[test]
fn a_log_with_no_checkpoint_needs_no_database() {
    for case in corpus().into_iter().filter(|case| !case.has_checkpoint()) {
        let outcome = mvcc_log!["changes", case.log()].key(case.key()).ok();
        Model::of(&outcome.events())
            .contents()
            .assert_is(&case.expected().without_virtual_columns(), &case);
        assert_eq!(outcome.stderr, "", "{case}");
        assert_eq!(
            mvcc_log!["changes", "-"].key(case.key()).with_input(&case.log_bytes()).exits(0).stdout,
            outcome.stdout,
            "{case}"
        );
    }
}

#[test]
fn events_are_spelled_as_documented() {
    let outcome = mvcc_log!["changes", case("shop", "portable").log()].ok();
    let tail: Vec<_> = outcome.text().lines().rev().take(7).collect();
    assert_eq!(
        tail.into_iter().rev().collect::<Vec<_>>().join("\n"),
        r#"{"op":"update","table":"orders","rowid":1,"key":{"id":1},"row":{"id":1,"customer":1,"total":19.5,"status":"paid"},"commit_ts":12}
{"op":"update","table":"orders","rowid":3,"key":{"id":3},"row":{"id":3,"customer":1,"total":120.25,"status":"paid"},"commit_ts":12}
{"op":"commit","commit_ts":12,"position":"1-a00fd5527635d510-6f6-9e91a144-x-c-x","meta":{"client":"till-2","request":"42"}}
{"op":"delete","table":"orders","rowid":2,"key":{"id":2},"commit_ts":14}
{"op":"commit","commit_ts":14,"position":"1-a00fd5527635d510-774-37ac38ee-x-e-x","meta":{"client":"till-2"}}
{"op":"header","user_version":7,"application_id":0,"commit_ts":17}
{"op":"commit","commit_ts":17,"position":"1-a00fd5527635d510-833-fc903869-x-11-x","meta":{"client":"till-2"}}"#
    );
}

#[test]
fn after_a_checkpoint_a_log_by_itself_gives_arrays_in_every_cipher() {
    for case in
        corpus().into_iter().filter(|case| case.scenario == "checkpoint" && case.is_portable())
    {
        let expected = [
            json!({"op": "update", "table": "b", "rowid": 2, "old_key_values": ["changed"], "values": ["changed", 2]}),
            json!({"op": "delete", "table": "b", "rowid": 3, "key_values": ["deleted"]}),
            json!({"op": "insert", "table": "c", "rowid": 2, "values": [null, "tail"]}),
            json!({"op": "insert", "table": "d", "rowid": 1, "key": {"id": 1}, "row": {"id": 1, "v": "tail"}}),
        ];
        assert_eq!(
            rows(&mvcc_log!["changes", case.log()].key(case.key()).ok().events()),
            expected,
            "{case}"
        );
    }
}

#[test]
fn a_table_that_takes_a_dropped_ones_schema_row_is_no_rename() {
    let events = mvcc_log!["changes", case("reused", "portable").log()].ok().events();
    let schema: Vec<_> = events
        .iter()
        .filter(|event| event["op"] == "schema")
        .map(|event| json!([event["action"], event["name"]]))
        .collect();
    assert_eq!(schema, [json!(["drop", "t"]), json!(["create", "u"])]);
}

#[test]
fn ids_that_nothing_names_are_reported_or_refused() {
    let unmapped = case("unmapped", "portable");
    let alone = mvcc_log!["changes", unmapped.log()].ok().says("3 unnamed row ops");
    assert!(row_events(&alone.events()).is_empty());
    assert_eq!(
        row_events(&mvcc_log!["changes", unmapped.db()].ok().says(r#"omits table "b""#).events())
            .len(),
        3
    );
    mvcc_log!["verify", unmapped.db()].ok().says(r#"omits table "b""#);

    for scenario in ["checkpoint", "reused"] {
        mvcc_log!["changes", case(scenario, "plain").log()].fails(1, "the database file is needed");
        mvcc_log!["verify", case(scenario, "plain").log()].ok();
    }
    let source = Growing::new(&case("shop", "plain"), 8);
    fs::write(
        &source.log,
        logs::patched(&source.bytes, 6, b"\xfb\xff\xff\xff", b"\x9d\xff\xff\xff"),
    )
    .unwrap();
    let refused = mvcc_log!["changes", source.db].fails(3, "table id -99");
    assert_eq!(Model::of(&refused.events()).positions.len(), 6);
    mvcc_log!["verify", source.db].fails(3, "table id -99");
}

#[test]
fn the_schema_outranks_a_map_that_misnames_a_table() {
    let source = Growing::shop(8);
    fs::write(&source.log, logs::patched(&source.bytes, 5, b"orders", b"ORDEAL")).unwrap();
    let outcome = mvcc_log!["changes", source.db].ok().says(r#"misnames table "orders""#);
    Model::of(&outcome.events())
        .contents()
        .assert_is(&case("shop", "portable").expected(), "misnamed");
    mvcc_log!["verify", source.db].ok().says("misnames");
}

#[test]
fn a_key_that_the_engine_got_wrong_is_taken_from_the_index() {
    let events = mvcc_log!["changes", case("shifted", "portable").log()].ok().events();
    assert!(
        rows(&events)
            .contains(&json!({"op": "delete", "table": "t", "rowid": 1, "key": {"k": "K1"}}))
    );
    assert!(events.iter().all(|event| event.get("old_key").is_none()));
}

#[test]
fn no_flipped_byte_or_cut_gives_a_wrong_event() {
    let source = Growing::new(&case("concurrent", "portable"), 3);
    let whole = mvcc_log!["changes", source.log].ok().events();
    let prefix = |frames| {
        whole
            .split_inclusive(|event| event["op"] == "commit")
            .take(frames)
            .flatten()
            .cloned()
            .collect::<Vec<_>>()
    };
    for at in source.frames[1].clone() {
        let mut damaged = source.bytes.clone();
        damaged[at] ^= 0x55;
        let outcome = mvcc_log!["changes", "-"]
            .with_input(&damaged)
            .exits(3)
            .says(&format!("offset {}", source.frames[1].start));
        assert_eq!(outcome.events(), prefix(1));
        assert_eq!(
            mvcc_log!["changes", "-"].with_input(&source.bytes[..at + 1]).exits(0).events(),
            prefix(1 + usize::from(at + 1 == source.frames[1].end))
        );
    }
}

#[test]
fn every_position_resumes_exactly_and_a_foreign_one_is_refused() {
    let (ours, other) = (case("rename", "portable"), case("shop", "portable"));
    for (start, resume) in
        [(ours.db(), ours.db()), (ours.log(), ours.db()), (ours.db(), ours.log())]
    {
        let events = mvcc_log!["changes", start].ok().events();
        for (index, commit) in
            events.iter().enumerate().filter(|(_, event)| event["op"] == "commit")
        {
            let position = commit["position"].as_str().unwrap();
            let rest = mvcc_log!["changes", resume, "--from", position].ok().events();
            assert_eq!(
                (rest.len(), rows(&rest)),
                (events.len() - index - 1, rows(&events[index + 1..]))
            );
            assert_eq!(
                mvcc_log!["changes", resume, "--until", position].ok().events().len(),
                index + 1
            );
            for foreign in [other.db(), other.log()] {
                assert!(
                    mvcc_log!["changes", foreign, "--from", position]
                        .run()
                        .exits(5)
                        .stdout
                        .is_empty()
                );
                assert!(
                    mvcc_log!["changes", foreign, "--until", position]
                        .run()
                        .exits(5)
                        .stdout
                        .is_empty()
                );
            }
        }
    }
    mvcc_log!["changes", ours.db(), "--from", "1-2-3"].fails(2, "not a position");
}

#[test]
fn a_position_at_an_empty_log_holds_only_for_the_same_contents() {
    let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let db = database_by_sqlite(first.path(), "CREATE TABLE t(v); INSERT INTO t VALUES('a')");
    let position =
        Model::of(&mvcc_log!["changes", db, "--snapshot"].ok().events()).positions.remove(0);
    assert!(mvcc_log!["changes", db, "--from", position].ok().stdout.is_empty());
    let changed = database_by_sqlite(second.path(), "CREATE TABLE t(v); INSERT INTO t VALUES('b')");
    mvcc_log!["changes", changed, "--from", position].fails(5, "outside MVCC mode");
}

#[test]
fn snapshots_read_every_page_size_with_deep_trees_and_overflow() {
    for page_size in [512, 1024, 4096, 65536] {
        let folder = tempfile::tempdir().unwrap();
        let sql = format!(
            "PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = 1; PRAGMA user_version = 3; CREATE TABLE t(id INTEGER PRIMARY KEY, r REAL, b);
             WITH RECURSIVE n(i) AS (SELECT -20 UNION ALL SELECT i + 1 FROM n WHERE i < 3000)
             INSERT INTO t SELECT i, i, randomblob(iif(i % 500 = 0, 70000 + i, iif(i < 0, {page_size} - 30 + i, 20))) FROM n;
             ALTER TABLE t ADD late TEXT DEFAULT 'older'"
        );
        let twin = folder.path().join("twin.db");
        let db =
            database_by_sqlite(folder.path(), &format!("{sql}; VACUUM INTO '{}'", twin.display()));
        let model = Model::of(&mvcc_log!["changes", db, "--snapshot"].ok().events());
        model.contents().assert_is(&Contents::of_sqlite(&twin), page_size);
        assert_eq!(model.header, (3, 0));
    }
}

#[test]
fn values_lose_nothing_and_no_control_character_reaches_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table("a, b, c, d, \"\u{1b}[31m\"");
    author.commit.set_meta("\u{7}", "\u{9b}");
    author.insert(
        i64::MAX,
        &[
            Cell::Integer(i64::MIN),
            Cell::Real(1e21),
            Cell::Real(f64::NEG_INFINITY),
            Cell::Text(b"\xff"),
            Cell::Text("\u{7f}\u{85}é".as_bytes()),
        ],
    );
    author.end_transaction();
    let row = r#""rowid":9223372036854775807,"row":{"a":-9223372036854775808,"b":1e+21,"c":{"real":"-inf"},"d":{"text_base64":"/w=="},"\u001b[31m":"\u007f\u0085é"}"#;
    mvcc_log!["changes", author.log].ok().prints(row);
    mvcc_log!["changes", author.log, "--int-strings"]
        .ok()
        .prints(r#""rowid":"9223372036854775807","row":{"a":"-9223372036854775808","b":1e+21"#);
    for arguments in [
        &["changes"][..],
        &["changes", "--format", "text"],
        &["inspect", "--frames"],
        &["inspect", "--frames", "--json"],
    ] {
        let outcome = mvcc_log![].args(arguments).arg(&author.log).ok();
        assert!(
            !outcome.text().contains(|character: char| character.is_control() && character != '\n'),
            "{arguments:?}"
        );
    }
}

#[test]
fn long_values_are_written_in_pieces_that_join_up() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    let (text, blob) =
        ("é\"李".repeat(70_001), (0..300_001).map(|index| index as u8).collect::<Vec<_>>());
    author.define_table("a, b");
    author.insert(1, &[Cell::Text(text.as_bytes()), Cell::Blob(&blob)]);
    author.end_transaction();
    let contents = Model::of(&mvcc_log!["changes", author.log].ok().events()).contents();
    assert!(contents.tables["t"][&1] == [json!(text), json!({ "blob": hex::encode(blob) })]);
}

#[test]
fn filters_keep_commits_and_take_indexes_along() {
    let shop = case("shop", "plain");
    let names = |filter: &[&str]| {
        let model =
            Model::of(&mvcc_log!["changes", "--snapshot", shop.db()].args(filter).ok().events());
        assert_eq!(model.positions.len(), 9);
        model.contents().schema.into_keys().map(|(_, name)| name).collect::<Vec<_>>()
    };
    assert_eq!(names(&["--table", "ORD*"]), ["orders_by_customer", "orders"]);
    assert_eq!(names(&["--table", "*", "--exclude", "orders"]), ["customers"]);
    mvcc_log!["changes", shop.db(), "--table", "[a"].fails(2, "glob");
}

#[test]
fn long_names_extreme_numbers_and_rows_around_the_line_buffers_size_come_out_whole() {
    use Cell::{Integer, Null, Real, Text};
    let (folder, key, name) = (tempfile::tempdir().unwrap(), "k".repeat(70), "n".repeat(29));
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table(&format!("{name}, {key} INTEGER PRIMARY KEY, r, i"));
    let real = -f64::MIN_POSITIVE;
    let written = || (i64::MIN..).zip((15_600..16_500).step_by(7).map(|len| "x".repeat(len)));
    for (rowid, text) in written() {
        author.insert(rowid, &[Text(text.as_bytes()), Null, Real(real), Integer(i64::MIN)]);
    }
    author.end_transaction();
    let expected = written().map(|(rowid, text)| {
        let row = json!({ &name: text, &key: rowid, "r": real, "i": i64::MIN });
        json!({ "op": "insert", "table": "t", "rowid": rowid, "key": { &key: rowid }, "row": row, "commit_ts": 1 })
    });
    let events = mvcc_log!["changes", author.log].ok().events();
    assert!(row_events(&events).into_iter().cloned().eq(expected));
}
