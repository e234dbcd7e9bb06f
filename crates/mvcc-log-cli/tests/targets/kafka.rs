//! What is particular to Kafka.

use std::collections::BTreeSet;

use mvcc_log_testkit::case;
use rdkafka::Message;
use rdkafka::admin::{AdminOptions, AlterConfig, ResourceSpecifier};
use serde_json::{Value, json};

use crate::common::{eventually, mvcc_log};
use crate::proxy::{Proxy, Then};
use crate::sinks::{Kafka, Served, Sink};
use crate::sources::Written;

#[test]
#[ignore = "needs a server"]
fn each_table_has_its_own_topic_and_each_row_its_key() {
    let source = Written::by(
        "CREATE TABLE a_b(x)\nCREATE TABLE \"a.b\"(x TEXT, y INT, PRIMARY KEY(y, x))\nCREATE TABLE \"é\"(x)\n\
         INSERT INTO a_b VALUES(1)\nINSERT INTO \"a.b\" VALUES('k', 1), (NULL, 2), (NULL, 2)\n\
         UPDATE \"a.b\" SET x = 'l' WHERE y = 1\nDELETE FROM a_b\n",
    );
    let kafka = Kafka::start();
    kafka.replicate(&source.engine.db, "r").ok();
    let told = |(key, event): (Value, Value)| {
        Some(format!("{} {key}", event.get("source").and(event["op"].as_str())?))
    };
    assert_eq!(
        kafka
            .transactions("r")
            .into_iter()
            .flatten()
            .filter_map(told)
            .collect::<Vec<_>>()
            .join(" "),
        r#"c {"rowid":1} c {"y":1,"x":"k"} c {"rowid":2} c {"rowid":3} d {"y":1,"x":"k"} c {"y":1,"x":"l"} d {"rowid":1}"#
    );
    let start = Kafka::prefix("r.");
    let topics = kafka.broker().partitions(|topic| topic.starts_with(&start));
    let topics: BTreeSet<_> = topics.into_iter().map(|(topic, _)| topic).collect();
    assert!(topics.len() == 3 && topics.contains(&Kafka::prefix("r.a_b")), "{topics:?}");

    source.engine.run("INSERT INTO a_b VALUES(2)\n");
    kafka.replicate(&source.engine.db, "r").arg("--schemas").fails(1, "its events were written in");
}

#[test]
#[ignore = "needs a server"]
fn a_record_over_the_limit_is_named_and_goes_through_once_that_is_raised() {
    let source = Written::by(
        "CREATE TABLE t(x)\nINSERT INTO t VALUES(zeroblob(700000))\nINSERT INTO t VALUES(2), (zeroblob(900000))\n",
    );
    let (kafka, db) = (Kafka::start(), &source.engine.db);
    kafka.replicate(db, "r").fails(1, r#"table "t", rowid 3: record too large"#);
    assert_eq!(kafka.tables("r")["t"].len(), 1);
    eventually("the error to show", || {
        kafka.status(db, "r").ok().text().contains("record too large")
    });

    let topic = Kafka::prefix("r.t");
    let raise =
        AlterConfig::new(ResourceSpecifier::Topic(&topic)).set("max.message.bytes", "2000000");
    let raised = kafka
        .broker()
        .with_admin(async |admin| admin.alter_configs([&raise], &AdminOptions::new()).await);
    raised.unwrap().pop().unwrap().unwrap();
    eventually("the limit to apply", || kafka.replicate(db, "r").run().code == Some(0));
    kafka.assert_exact("r", db, None);
    assert!(kafka.status(db, "r").ok().json()["last_error"].is_null());
}

/// Kills a run that has committed part of a snapshot. Its short timeout makes the parts small, and the proxy lets
/// only so many commits through.
fn stop_within_a_snapshot(kafka: &Kafka, source: &Written, name: &str) {
    let config = source.engine.db.with_extension("properties");
    std::fs::write(
        &config,
        "transaction.timeout.ms=4000\nqueue.buffering.max.messages=100\nlinger.ms=50",
    )
    .unwrap();
    let proxy = Proxy::start(kafka.port(), Kafka::WRITE, 2, Then::Silence);
    let mut run = Kafka::replicate_at(proxy.port, &source.engine.db, name).arg("--follow");
    run.0.env("MVCC_LOG_KAFKA_CONFIG", config);
    let run = run.spawn();
    eventually("a part to be committed", || proxy.cuts() > 0);
    assert!(run.kill());
}

#[test]
#[ignore = "needs a server"]
fn a_snapshot_in_parts_is_resumed_or_else_announced_and_redone() {
    let (kafka, source) = (Kafka::start(), Written::orders(1, 4000));
    source.checkpoint();
    for name in ["same", "changed"] {
        stop_within_a_snapshot(&kafka, &source, name);
        let rows = kafka.tables(name).remove("orders").unwrap_or_default().len();
        assert!(rows < 4000, "{rows}");
    }
    kafka.replicate(&source.engine.db, "same").ok();
    kafka.assert_exact("same", &source.engine.db, None);

    source.engine.run("DELETE FROM orders WHERE id < 9\nPRAGMA wal_checkpoint(TRUNCATE)\n");
    kafka.replicate(&source.engine.db, "changed").ok();
    kafka.assert_holds("changed", source.engine.contents());
    assert_eq!(kafka.gaps("changed"), 1);
}

#[test]
#[ignore = "needs a server"]
fn deletes_behind_a_checkpoint_come_from_the_archive_or_else_a_gap_is_announced() {
    let (kafka, source) = (Kafka::start(), Written::orders(1, 20));
    let (db, archive) = (&source.engine.db, source.engine.db.with_file_name("archive"));
    for name in ["with", "without"] {
        kafka.replicate(db, name).ok();
    }
    let engine = source.engine.command("run");
    let mut backup = mvcc_log!["backup", db, archive, "--", engine.get_program()];
    backup.0.args(engine.get_args());
    backup.with_input(b"DELETE FROM orders WHERE id = 7\nPRAGMA wal_checkpoint(TRUNCATE)\nDELETE FROM orders WHERE id = 8\n").exits(0);

    kafka.replicate(db, "with").arg("--archive").arg(&archive).ok();
    let events = kafka.transactions("with").into_iter().flatten();
    let deleted: Vec<_> =
        events.filter(|(_, event)| event["op"] == "d").map(|(key, _)| key).collect();
    assert_eq!((deleted, kafka.gaps("with")), (vec![json!({ "id": 7 }), json!({ "id": 8 })], 0));
    kafka.replicate(db, "without").ok().says("gap: ");
    assert_eq!(kafka.gaps("without"), 1);
    kafka.assert_holds("without", source.engine.contents());
}

#[test]
#[ignore = "needs a server"]
fn the_position_is_found_behind_many_errors_and_kept_from_expiring() {
    let (kafka, db) = (Kafka::start(), case("shop", "portable").db());
    kafka.replicate(&db, "r").arg("--no-before-images").ok();
    let deleted = kafka.transactions("r").pop().unwrap().pop().unwrap().1;
    assert_eq!(deleted["before"], json!({ "id": 2 }));
    let topic = Kafka::prefix("r-state");
    kafka.produce(&topic, "error", &["old"; 40]);
    kafka.replicate(&db, "r").ok().says("applied 0 transactions");
    kafka.produce(&topic, "state", &[r#"{"format":2}"#]);
    kafka.replicate(&db, "r").fails(1, "newer");

    kafka.broker().create(&Kafka::prefix("expiring-state"), &[]);
    kafka.replicate(&db, "expiring").fails(1, "cleanup.policy");
}

#[test]
#[ignore = "needs a server"]
fn tls_and_sasl_come_from_a_file() {
    let (kafka, db) = (Kafka::start(), case("shop", "portable").db());
    let run = |authority: &str, password: &str| {
        let config = tempfile::NamedTempFile::new().unwrap();
        let properties = format!(
            "security.protocol=SASL_SSL\nssl.ca.location={}\nsasl.mechanism=PLAIN\nsasl.username=app\nsasl.password={password}\n",
            kafka.files().join(authority).display()
        );
        std::fs::write(&config, properties).unwrap();
        let url = format!(
            "{}?config={}",
            Kafka::target_at(Kafka::secured_port(), "r")[0],
            config.path().display()
        );
        let outcome = mvcc_log!["replicate", db, url, "--schemas", "-vv"].run();
        assert!(!outcome.stderr.contains("s3"), "{}", outcome.stderr);
        outcome
    };
    run("ca.pem", "s3wrong").exits(1).says("check the TLS and SASL properties");
    run("other-ca.pem", "s3cret").exits(1).says("check the TLS and SASL properties");
    run("ca.pem", "s3cret").exits(0);
    let records = kafka.broker().records(|topic| topic == Kafka::prefix("r.orders"));
    let key: Value = serde_json::from_slice(records[0].key().unwrap()).unwrap();
    assert_eq!(
        key["schema"]["fields"],
        json!([{ "type": "int64", "optional": false, "field": "id" }])
    );
}
