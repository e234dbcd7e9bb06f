//! Debezium's envelope, as `changes` prints it.

use std::path::Path;

use mvcc_log_format::Value as Cell;
use mvcc_log_testkit::case;
use mvcc_log_testkit::synthetic::{Author, portable};
use serde_json::{Value, json};

use crate::common::{Invocation, mvcc_log};

fn envelopes(source: &Path) -> Invocation {
    mvcc_log!["changes", source, "--format", "debezium"]
}

#[test]
fn an_envelope_is_spelled_as_documented() {
    let printed = envelopes(&case("shop", "portable").db()).ok();
    assert_eq!(
        printed.text().lines().last().unwrap(),
        concat!(
            r#"{"before":{"id":2},"after":null,"source":{"connector":"turso","db":"app","table":"orders","rowid":2,"#,
            r#""commit_ts":14,"snapshot":"false","position":"1-a00fd5527635d510-774-37ac38ee-0-e-x"},"op":"d","#,
            r#""transaction":{"id":"14","total_order":1,"data_collection_order":1,"last":true}}"#
        )
    );
}

#[test]
fn rows_are_numbered_within_their_transaction_and_the_last_is_marked() {
    for scenario in ["checkpoint", "keys", "shop", "triggers"] {
        let events = envelopes(&case(scenario, "plain").db()).arg("--snapshot").ok().events();
        assert!(events.len() > 3 && events.iter().all(|event| event.get("ts_ms").is_none()));
        for rows in
            events.chunk_by(|one, next| one["transaction"]["id"] == next["transaction"]["id"])
        {
            for (at, row) in rows.iter().enumerate() {
                let is_alike = |other: &&Value| other["source"]["table"] == row["source"]["table"];
                let snapshot = if row["op"] == "r" { "snapshot-" } else { "" };
                let expected = json!({
                    "id": format!("{snapshot}{}", row["source"]["commit_ts"]),
                    "total_order": at + 1,
                    "data_collection_order": rows[..=at].iter().filter(is_alike).count(),
                    "last": at + 1 == rows.len(),
                });
                assert_eq!(row["transaction"], expected, "{scenario}");
            }
        }
    }
}

#[test]
fn an_archive_gives_the_time() {
    let archive = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../mvcc-log-archive/tests/fixtures/format-2-plain");
    let commits = mvcc_log!["changes", archive, "--times"].ok().events();
    let events = envelopes(&archive).ok().events();
    assert!(!events.is_empty());
    for event in events {
        let commit =
            commits.iter().find(|commit| commit["position"] == event["source"]["position"]);
        let time: jiff::Timestamp = commit.unwrap()["time"].as_str().unwrap().parse().unwrap();
        assert_eq!([&event["ts_ms"], &event["source"]["ts_ms"]], [time.as_millisecond(); 2]);
    }
}

#[test]
fn a_field_has_its_columns_type_unless_its_value_would_not_survive_that() {
    use Cell::{Blob, Integer, Null, Real, Text};
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table("a BOOLEAN, b INT, c REAL, d DECIMAL(9,2), e DATETIME, f BLOB, g");
    author.insert(1, &[Null; 7]);
    author.insert(
        2,
        &[Integer(1), Integer(1), Real(0.5), Integer(3), Text(b"now"), Blob(b"x"), Text(b"x")],
    );
    author.insert(
        3,
        &[
            Integer(2),
            Text(b"x"),
            Real(f64::INFINITY),
            Integer(i64::MAX),
            Real(0.5),
            Integer(1),
            Text(b"\xff"),
        ],
    );
    author.end_transaction();
    let events = envelopes(&author.db()).arg("--schemas").ok().events();
    let types = |event: &Value| {
        let fields = event["schema"]["fields"][1]["fields"].as_array().unwrap().iter();
        fields.map(|field| field["type"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let declared = "boolean int64 double double string bytes string";
    assert_eq!(
        events.iter().map(types).collect::<Vec<_>>(),
        [declared, declared, "int64 string string int64 double int64 bytes"]
    );
    assert_eq!(events[0]["schema"]["name"], "app.t.Envelope");
    assert_eq!(events[2]["payload"]["after"]["g"], "/w==");
    let plain = envelopes(&author.db()).ok().events();
    assert_eq!((&events[1]["payload"], &plain[1]["after"]["a"]), (&plain[1], &json!(true)));

    mvcc_log!["changes", author.db(), "--schemas"].fails(2, "--format debezium");
    envelopes(&case("checkpoint", "portable").log()).arg("--schemas").fails(1, "give the database");
}

#[test]
fn a_follower_of_a_quiet_table_gets_a_position_to_go_on_from() {
    let db = case("shop", "portable").db();
    let end = mvcc_log!["changes", db].ok().events().pop().unwrap()["position"].clone();
    let quiet = || envelopes(&db).args(&["--table", "customers"]);
    assert!(quiet().ok().events().iter().all(|event| event["op"] != "checkpoint"));
    let last = quiet().arg("--checkpoints").ok().events().pop().unwrap();
    assert_eq!(
        [&last["op"], &last["position"], &last["source"]["position"]],
        [&json!("checkpoint"), &end, &end]
    );

    let archive =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../mvcc-log-archive/tests/fixtures/plain");
    let [native, debezium] = ["json", "debezium"].map(|format| {
        let events =
            mvcc_log!["changes", archive, "--checkpoints", "--format", format].ok().events();
        let checkpoints = events.into_iter().filter(|event| event["op"] == "checkpoint");
        checkpoints.map(|event| event["position"].clone()).collect::<Vec<_>>()
    });
    assert!(!native.is_empty() && debezium.starts_with(&native), "{native:?} {debezium:?}");
}

#[test]
#[cfg(not(feature = "kafka"))]
fn a_build_without_kafka_says_how_to_get_it() {
    mvcc_log!["status", "kafka://127.0.0.1:1/shop"].fails(2, "--features kafka");
}
