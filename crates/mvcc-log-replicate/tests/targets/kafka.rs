//! What is particular to Kafka.

use std::collections::BTreeSet;

use mvcc_log_replicate::ErrorKind::Refused;
use mvcc_log_servers::sinks::{Kafka, Sink};
use mvcc_log_testkit::case;
use mvcc_log_testkit::sources::Written;
use mvcc_log_testkit::wait::eventually;
use rdkafka::admin::{AdminOptions, AlterConfig, ResourceSpecifier};
use serde_json::Value;

use crate::common::{Driven, debezium};

#[test]
#[ignore = "needs a server"]
fn each_table_has_its_own_topic_and_each_row_its_key() {
    let (kafka, source) = (Kafka::start(), Written::by(""));
    kafka.replicate(&source.engine.db, "r").ok();
    source.engine.run(
        "CREATE TABLE a_b(x)\nCREATE TABLE \"a.b\"(x TEXT, y INT, PRIMARY KEY(y, x))\nCREATE TABLE \"é\"(x)\n\
         INSERT INTO a_b VALUES(1)\nINSERT INTO \"a.b\" VALUES('k', 1), (NULL, 2), (NULL, 2)\n\
         UPDATE \"a.b\" SET x = 'l' WHERE y = 1\nDELETE FROM a_b\n",
    );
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
    kafka
        .replicate(&source.engine.db, "r")
        .events(debezium(true))
        .fails(Refused, "its events were written in");
}

#[test]
#[ignore = "needs a server"]
fn a_record_over_the_limit_is_named_and_goes_through_once_that_is_raised() {
    let source = Written::by("CREATE TABLE t(x)\n");
    let (kafka, db) = (Kafka::start(), &source.engine.db);
    kafka.replicate(db, "r").ok();
    source.engine.run(
        "INSERT INTO t VALUES(zeroblob(700000))\nINSERT INTO t VALUES(2), (zeroblob(900000))\n",
    );
    kafka.replicate(db, "r").fails_at("t", 3, r#"table "t", rowid 3: record too large"#);
    assert_eq!(kafka.tables("r")["t"].len(), 1);
    eventually("the error to show", || {
        kafka
            .replicate(db, "r")
            .state()
            .last_error
            .is_some_and(|error| error.contains("record too large"))
    });

    let topic = Kafka::prefix("r.t");
    let raise =
        AlterConfig::new(ResourceSpecifier::Topic(&topic)).set("max.message.bytes", "2000000");
    let raised = kafka
        .broker()
        .with_admin(async |admin| admin.alter_configs([&raise], &AdminOptions::new()).await);
    raised.unwrap().pop().unwrap().unwrap();
    eventually("the limit to apply", || kafka.replicate(db, "r").run().result.is_ok());
    kafka.assert_exact("r", db, None);
    assert_eq!(kafka.replicate(db, "r").state().last_error, None);
}

#[test]
#[ignore = "needs a server"]
fn the_position_is_found_behind_many_errors_and_kept_from_expiring() {
    let (kafka, db) = (Kafka::start(), case("shop", "portable").db());
    kafka.replicate(&db, "r").ok();
    let topic = Kafka::prefix("r-state");
    kafka.produce(&topic, "error", &["old"; 40]);
    kafka.replicate(&db, "r").ok().applied(0);
    kafka.produce(&topic, "state", &[r#"{"format":2}"#]);
    kafka.replicate(&db, "r").fails(Refused, "newer");

    kafka.broker().create(&Kafka::prefix("expiring-state"), &[]);
    kafka.replicate(&db, "expiring").fails(Refused, "cleanup.policy");
}

#[test]
#[ignore = "needs a server"]
fn the_position_is_read_back_however_the_broker_compresses_it() {
    let (kafka, db) = (Kafka::start(), case("shop", "portable").db());
    for codec in ["zstd", "gzip", "lz4", "snappy"] {
        let settings = [("cleanup.policy", "compact"), ("compression.type", codec)];
        kafka.broker().create(&Kafka::prefix(&format!("{codec}-state")), &settings);
        kafka.replicate(&db, codec).ok();
        kafka.replicate(&db, codec).ok().applied(0);
    }
}
