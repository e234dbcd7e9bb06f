//! A Kafka target's flags and secrets, a kill within a snapshot, and a backup that holds checkpoints.

use mvcc_log_servers::rdkafka::Message;
use mvcc_log_servers::sinks::{Kafka, Served, Sink};
use mvcc_log_testkit::case;
use mvcc_log_testkit::proxy::{Proxy, Then};
use mvcc_log_testkit::sources::Written;
use serde_json::{Value, json};

use crate::common::{eventually, mvcc_log};
use crate::driven::Driven;

#[test]
#[ignore = "needs a server"]
fn without_old_rows_a_delete_has_only_its_key() {
    let (kafka, source) = (Kafka::start(), mvcc_log_testkit::synthetic::Growing::shop(1));
    kafka.replicate(&source.db, "r").arg("--no-before-images").ok();
    source.grow_to(8);
    kafka.replicate(&source.db, "r").arg("--no-before-images").ok();
    let deleted = kafka.transactions("r").pop().unwrap().pop().unwrap().1;
    assert_eq!(deleted["before"], json!({ "id": 2 }));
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
    let mut run =
        mvcc_log!["replicate", source.engine.db, Kafka::url_via(proxy.port, name), "--follow"];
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
    kafka.assert_exact("same", &source.engine.db);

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
            Kafka::url_via(Kafka::secured_port(), "r"),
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
