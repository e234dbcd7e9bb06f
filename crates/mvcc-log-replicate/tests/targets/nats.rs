//! What is particular to NATS.

use async_nats::HeaderMap;
use mvcc_log_replicate::ErrorKind::{Refused, Unavailable};
use mvcc_log_replicate::{Address, Remedy};
use mvcc_log_servers::Nats;
use mvcc_log_servers::sinks::{Served, Sink, whole_transactions};
use mvcc_log_testkit::proxy::{Proxy, Then};
use mvcc_log_testkit::sources::{Growing, Written};
use mvcc_log_testkit::wait::eventually;
use mvcc_log_testkit::{Model, case, fixtures, parse_events};
use serde_json::{Value, json};

use crate::common::{DIVERGED, Driven, Run, debezium, event, native};

/// Leaves the stream with about 50 more messages, in the middle of a transaction.
pub(crate) fn stop_midway(server: &Nats, source: &Written, options: impl FnOnce(Run) -> Run) {
    let (proxy, before) =
        (Proxy::start(server.port, Nats::WRITE, 50, Then::Down), server.last_sequence("S"));
    options(Nats::replicate_at(proxy.port, &source.engine.db, "S")).fails(Unavailable, "");
    eventually("the messages to be stored", || {
        (before + 40..before + 60).contains(&server.last_sequence("S"))
    });
}

pub(crate) fn gaps(server: &Nats) -> usize {
    server.messages("S").iter().filter(|message| message.subject.as_str() == "S.gap").count()
}

pub(crate) fn publish(server: &Nats, subject: &str, mark: Option<String>, payload: String) {
    let mut headers = HeaderMap::new();
    headers.insert(if mark.is_some() { "Mvcc-Log" } else { "Other" }, mark.unwrap_or("x".into()));
    server.with_client(async |context| {
        context
            .publish_with_headers(subject.to_owned(), headers, payload.into())
            .await
            .unwrap()
            .await
            .unwrap()
    });
}

#[test]
#[ignore = "needs a server"]
fn names_are_escaped_in_subjects() {
    let server = Nats::start();
    let script = ["plain_1", "a.b", "*", ">", "é %"]
        .map(|name| format!("CREATE TABLE \"{name}\"(x)\nINSERT INTO \"{name}\" VALUES(1)\n"));
    let source = Written::by(&script.concat());
    server.create("S", json!({ "subjects": ["cdc.shop.>"] }));
    server.replicate(&source.engine.db, "S").ok();
    let subjects: std::collections::BTreeSet<_> = server
        .messages("S")
        .iter()
        .map(|message| message.subject.replace("cdc.shop.", ""))
        .collect();
    assert_eq!(
        Vec::from_iter(subjects),
        ["commit", "row.%2A", "row.%3E", "row.%C3%A9%20%25", "row.a%2Eb", "row.plain_1", "schema"]
    );
}

#[test]
#[ignore = "needs a server"]
fn a_stop_midway_resumes_beyond_the_duplicate_window() {
    for (is_snapshot, mut events) in
        [(false, native()), (true, native()), (false, debezium(false)), (true, debezium(false))]
    {
        let (server, source) = (Nats::start(), Written::orders(2, 200));
        events.int_strings = true;
        let db = &source.engine.db;
        if is_snapshot {
            source.checkpoint();
        }
        server.create("S", json!({ "duplicate_window": 100_000_000 }));
        stop_midway(&server, &source, |run| run.events(events));
        stop_midway(&server, &source, |run| run.events(events));
        server.replicate(db, "S").advises(Refused, Remedy::SameEvents(events));
        server.replicate(db, "S").events(events).ok();
        server.assert_events("S", |part| server.replicate(db, "S").changes_in(events, part));
    }
}

#[test]
#[ignore = "needs a server"]
fn half_a_transaction_or_snapshot_that_is_gone_is_closed_by_one_gap() {
    for is_snapshot in [false, true] {
        let (server, source) = (Nats::start(), Written::orders(1, 200));
        if is_snapshot {
            source.checkpoint();
        }
        stop_midway(&server, &source, |run| run);
        source.engine.run("DELETE FROM orders WHERE id < 9\nPRAGMA wal_checkpoint(TRUNCATE)\n");
        stop_midway(&server, &source, |run| run);
        server.replicate(&source.engine.db, "S").ok();
        server.assert_holds("S", source.engine.contents());
        assert_eq!(gaps(&server), 1);
    }
}

#[test]
#[ignore = "needs a server"]
fn half_a_transaction_that_the_source_took_back_is_closed_by_a_gap() {
    let (server, source) = (Nats::start(), Written::orders(1, 200));
    stop_midway(&server, &source, |run| run);
    Growing::of(source.engine.db.clone()).grow(1);
    source.engine.run("INSERT INTO orders SELECT value, 'other', 0 FROM generate_series(1, 200)\n");
    server.replicate(&source.engine.db, "S").ok().reports(event!(Gap { .. }));
    server.assert_holds("S", source.engine.contents());
}

#[test]
#[ignore = "needs a server"]
fn an_interrupted_resync_is_finished_without_being_asked_again() {
    let (server, source) = (Nats::start(), Written::orders(1, 200));
    source.checkpoint();
    server.replicate(&source.engine.db, "S").ok();
    stop_midway(&server, &source, Run::resync);
    server.replicate(&source.engine.db, "S").ok();
    server.assert_holds("S", source.engine.contents());
    assert_eq!(gaps(&server), 1);
}

#[test]
#[ignore = "needs a server"]
fn trimmed_and_deleted_streams_go_on() {
    let (server, source) = (Nats::start(), Written::orders(1, 200));
    let (db, purge) = (&source.engine.db, || {
        assert_eq!(server.api("STREAM.PURGE.S", json!({}))["success"], true)
    });
    server.replicate(db, "S").ok();
    purge();
    source.engine.run("DELETE FROM orders WHERE id = 5\n");
    server.replicate(db, "S").ok();
    let ops: Vec<_> = parse_events(server.lines("S").as_bytes())
        .iter()
        .map(|event| event["op"].clone())
        .collect();
    assert_eq!(ops, ["delete", "commit"]);

    source.engine.run("UPDATE orders SET n = 9\n");
    stop_midway(&server, &source, |run| run);
    purge();
    server.replicate(db, "S").ok().reports(event!(Gap { .. }));
    server.assert_holds("S", source.engine.contents());

    for stream in ["S", "S_mvcc_log"] {
        assert_eq!(server.api(&format!("STREAM.DELETE.{stream}"), json!({}))["success"], true);
        server.replicate(db, "S").ok();
        server.assert_exact("S", db, None);
    }
}

#[test]
#[ignore = "needs a server"]
fn a_checkpoint_that_is_crossed_gives_no_gap() {
    let (server, source) = (Nats::start(), Written::orders(1, 5));
    let db = &source.engine.db;
    let follower =
        server.replicate(db, "S").with(|options| options.stream.single_writer = true).follow();
    server.await_end(db, "S");
    source.checkpoint();
    server.await_end(db, "S");
    follower.stop();
    // No message has the position after the checkpoint, and without it this run would see a gap.
    source.engine.run("DELETE FROM orders WHERE id = 2\n");
    server.replicate(db, "S").ok();
    server.assert_holds("S", source.engine.contents());
    assert_eq!(gaps(&server), 0);
}

#[test]
#[ignore = "needs a server"]
fn a_stream_that_keeps_little_or_nothing_gets_each_event_once() {
    let (server, source) = (Nats::start(), Written::orders(2, 20));
    let settings = [
        json!({ "retention": "interest" }),
        json!({ "max_msgs": 1 }),
        json!({ "max_msgs_per_subject": 1 }),
    ];
    for (stream, settings) in ["A", "B", "C"].into_iter().zip(settings) {
        server.create(stream, settings);
        let run = || server.replicate(&source.engine.db, stream);
        let (mut events, first) = (run().changes(native()), run().ok().result.unwrap().position);
        source.engine.run("UPDATE orders SET n = n + 1\n");
        run().ok();
        let first = first.unwrap().to_string();
        events += &run().changes_in(native(), mvcc_log_servers::sinks::Stretch::After(&first));
        assert_eq!(server.last_sequence(stream), events.lines().count() as u64, "{stream}");
    }
    let impossible = server.replicate(&source.engine.db, "D").address(|address| {
        if let Address::Nats(address) = address {
            address.replicas = Some(3);
        }
    });
    assert_eq!(
        impossible.follow().wait().fails(Refused, "").remedy(),
        Some(&Remedy::CheckReplicas)
    );
}

#[test]
#[ignore = "needs a server"]
fn nothing_is_stored_behind_a_message_that_a_full_stream_refuses() {
    let server = Nats::start();
    let source =
        Written::by("CREATE TABLE t(x)\nINSERT INTO t VALUES(1), (zeroblob(30000)), (2), (3)\n");
    let mut config =
        json!({ "name": "S", "subjects": ["S.>"], "discard": "new", "max_bytes": 20_000 });
    server.create("S", config.clone());
    server.replicate(&source.engine.db, "S").fails(Unavailable, "limits");
    assert_eq!(parse_events(server.lines("S").as_bytes()).pop().unwrap()["rowid"], 1);
    config["max_bytes"] = json!(-1);
    assert!(server.api("STREAM.UPDATE.S", config)["error"].is_null());
    server.replicate(&source.engine.db, "S").ok();
    server.assert_exact("S", &source.engine.db, None);
}

#[test]
#[ignore = "needs a server"]
fn a_foreign_or_stray_message_among_ours_is_never_passed_over() {
    for is_ours in [false, true] {
        let (server, source) = (Nats::start(), Written::orders(1, 200));
        stop_midway(&server, &source, |run| run);
        let last = server.messages("S").pop().unwrap();
        let (mark, payload) = (
            last.headers.get("Mvcc-Log").unwrap().to_string(),
            String::from_utf8(last.payload.into()).unwrap(),
        );
        publish(&server, "S.row.orders", is_ours.then(|| mark.clone()), payload.clone());
        publish(&server, "S.row.orders", Some(mark), payload);
        if !is_ours {
            server
                .replicate(&source.engine.db, "S")
                .fails(Refused, &format!("message {} is not", last.sequence + 1));
            assert_eq!(
                server.api("STREAM.MSG.DELETE.S", json!({ "seq": last.sequence + 1 }))["success"],
                true
            );
        }
        server.replicate(&source.engine.db, "S").ok().reports(event!(Gap { .. }));
        server.api("STREAM.PURGE.S", json!({ "seq": last.sequence + 3 }));
        server.assert_holds("S", source.engine.contents());
    }
}

#[test]
#[ignore = "needs a server"]
fn an_event_over_the_limit_is_named_and_its_transaction_not_begun() {
    let server = Nats::start_with(|_| "max_payload: 400000".into());
    let source = Written::by("CREATE TABLE t(x)\n");
    let db = &source.engine.db;
    server.replicate(db, "S").ok();
    source.engine.run(
        "INSERT INTO t VALUES(zeroblob(250000))\nINSERT INTO t VALUES(2), (zeroblob(300000))\n",
    );
    server.replicate(db, "S").fails_at("t", 3, r#"table "t", rowid 3: event too large"#);
    assert_eq!(Model::of(&whole_transactions(&server.lines("S"))).contents().tables["t"].len(), 1);
    assert!(server.replicate(db, "S").state().last_error.unwrap().contains("event too large"));
    server.create("SMALL", json!({ "max_msg_size": 2000 }));
    server.replicate(db, "SMALL").events(debezium(false)).fails_at(
        "t",
        1,
        "rowid 1: event too large",
    );
}

#[test]
#[ignore = "needs a server"]
fn a_stored_stream_of_format_1_goes_on_and_a_newer_one_is_refused() {
    let (server, case) = (Nats::start(), case("shop", "portable"));
    server.create("S", json!({}));
    server.create("S_mvcc_log", json!({ "subjects": ["S_mvcc_log.bookmark"], "max_msgs": 1 }));
    for message in parse_events(&std::fs::read(fixtures().join("targets/nats-1.jsonl")).unwrap()) {
        let text = |name: &str| message[name].as_str().map(str::to_owned);
        publish(&server, &text("subject").unwrap(), text("mark"), text("payload").unwrap());
    }
    server.replicate(&case.db(), "S").ok();
    server.assert_exact("S", &case.db(), None);
    server
        .replicate(&mvcc_log_testkit::case("checkpoint", "portable").db(), "S")
        .advises(DIVERGED, Remedy::SameSourceOrResync);
    publish(&server, "S.commit", Some(r#"{"format":2}"#.into()), "{}".into());
    server.replicate(&case.db(), "S").fails(Refused, "newer");
}

#[test]
#[ignore = "needs a server"]
fn a_cluster_survives_the_loss_of_its_leader() {
    let (mut nodes, written) = (Nats::cluster(), Written::orders(30, 400));
    let mut source = Growing::of(written.engine.db.clone());
    source.grow(1);
    let info = |node: &Nats| -> Value { node.api("STREAM.INFO.S", json!({})) };
    eventually("the cluster to form", || nodes[0].replicate(&source.db, "S").run().result.is_ok());
    assert_eq!(info(&nodes[0])["config"]["num_replicas"], 3);
    let name = info(&nodes[0])["cluster"]["leader"].clone();
    let mut leader =
        nodes.remove(nodes.iter().position(|node| name == format!("n{}", node.port)).unwrap());

    // It is told of the leader only, and has to find the others.
    let follower = leader.replicate(&source.db, "S").follow();
    source.grow(25);
    eventually("some messages", || nodes[0].last_sequence("S") > 1000);
    leader.kill();
    source.grow(usize::MAX);
    nodes[0].await_end(&source.db, "S");
    follower.stop().reports(event!(Retrying { .. }));
    assert_ne!(info(&nodes[0])["cluster"]["leader"], name);
    nodes[0].assert_exact("S", &source.db, None);
}

#[test]
#[ignore = "needs a server"]
fn a_consumer_of_debezium_events_that_goes_by_key_survives_swapped_keys() {
    let (server, source) = (
        Nats::start(),
        Written::by(
            "CREATE TABLE t(k TEXT PRIMARY KEY, v INT)\nINSERT INTO t VALUES('a', 1), ('b', 2), ('c', 3), ('d', 4)\nBEGIN\n\
         UPDATE t SET k = 'x' WHERE v = 1\nUPDATE t SET k = 'a' WHERE v = 2\nUPDATE t SET k = 'b' WHERE v = 1\n\
         DELETE FROM t WHERE v = 4\nUPDATE t SET k = 'd' WHERE v = 3\nCOMMIT\nUPDATE t SET v = 5 WHERE k = 'd'\n",
        ),
    );
    server.replicate(&source.engine.db, "S").events(debezium(false)).ok();
    let mut rows = serde_json::Map::new();
    for event in parse_events(server.lines("S").as_bytes()) {
        if let Some(key) = event["before"]["k"].as_str() {
            assert!(rows.remove(key).is_some(), "{event}");
        }
        if let Some(key) = event["after"]["k"].as_str() {
            assert_eq!(rows.insert(key.into(), event["after"]["v"].clone()), None, "{event}");
        }
    }
    assert_eq!(Value::from(rows), json!({ "a": 2, "b": 1, "d": 5 }));
}

#[test]
#[ignore = "needs a server"]
fn debezium_truncates_what_is_dropped_renamed_or_behind_a_gap() {
    let source = Written::by(
        "CREATE TABLE a(x)\nCREATE TABLE \"b c\"(x)\nINSERT INTO a VALUES(1)\nINSERT INTO \"b c\" VALUES(2)\n",
    );
    let server = Nats::start();
    let told_after = |script: &str| {
        let before = server.replicate(&source.engine.db, "S").events(debezium(false));
        source.engine.run(script);
        before.ok();
        let events = mvcc_log_testkit::parse_events(server.lines("S").as_bytes());
        let told = |event: &serde_json::Value| {
            Some(format!("{} {}", event["op"].as_str()?, event["source"]["table"].as_str()?))
        };
        Vec::from_iter(events.iter().filter_map(told)).join(", ")
    };
    assert_eq!(told_after(""), "r a, r b c");
    assert!(told_after("ALTER TABLE a RENAME TO d\n").ends_with("r b c, t a, c d"));
    let after_gap = told_after("DROP TABLE \"b c\"\nPRAGMA wal_checkpoint(TRUNCATE)\n");
    assert!(after_gap.ends_with("c d, t a, t b c, t d, r d"), "{after_gap}");
}
