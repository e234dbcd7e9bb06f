//! Kafka at full size, and with real consumers. These take minutes, so only `cargo xtask kafka` runs them.

use std::io::Write;
use std::process::Stdio;

use mvcc_log_servers::kafka::{Broker, java};
use mvcc_log_servers::sinks::{Kafka, Served, Sink};
use mvcc_log_testkit::proxy::Proxy;
use mvcc_log_testkit::sources::{Growing, Written};
use mvcc_log_testkit::wait::eventually;
use rdkafka::Message;
use serde_json::{Value, json};

use crate::common::{Driven, debezium};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../xtask/java");

#[test]
#[ignore = "needs a server"]
fn a_cluster_survives_the_loss_of_a_broker() {
    let (mut kafka, written) = (Kafka::with(Broker::cluster()), Written::orders(30, 400));
    let mut source = Growing::of(written.engine.db.clone());
    source.grow(2);
    // It is told only of the broker that is lost. That one leads a third of the rows, whose records the proxy counts.
    let mut lost = kafka.own.pop().unwrap();
    let proxy = Proxy::counting(lost.port);
    let follower = Kafka::replicate_at(proxy.port, &source.db, "r").follow();
    kafka.await_end(&source.db, "r");
    let goal = proxy.sent_bytes() + 1;
    source.grow(20);
    eventually("the follower to write", || {
        proxy.sent_bytes() >= goal || kafka.replicate(&source.db, "r").has_caught_up()
    });
    lost.kill();
    source.grow(usize::MAX);
    kafka.await_end(&source.db, "r");
    follower.stop();
    kafka.assert_exact("r", &source.db, None);
}

/// Inserts, updates and deletes, partly in a snapshot, on a table with a rowid key, one with another key and one with none.
fn shop() -> Written {
    let mut script = String::new();
    for (table, key) in
        [("by_rowid", "INTEGER PRIMARY KEY"), ("by_key", "INT PRIMARY KEY"), ("keyless", "INT")]
    {
        script += &format!(
            "CREATE TABLE {table}(id {key}, amount INT, paid BOOLEAN)\n\
             INSERT INTO {table} SELECT value, value * 7 % 101, value % 3 = 0 FROM generate_series(1, 200)\n"
        );
    }
    script += "PRAGMA wal_checkpoint(TRUNCATE)\n";
    for table in ["by_rowid", "by_key", "keyless"] {
        script += &format!(
            "INSERT INTO {table} SELECT value, value, 1 FROM generate_series(201, 260)\n\
             UPDATE {table} SET amount = amount + 5, paid = NOT paid WHERE id % 4 = 0\n\
             UPDATE {table} SET id = id + 1000 WHERE id % 10 = 1\nDELETE FROM {table} WHERE id % 7 = 0\n"
        );
    }
    Written::by(&script)
}

/// The lines that a program in `xtask/java` prints.
fn run_java(profile: &str, program: &str, input: &str) -> Vec<String> {
    let mut command = java(profile);
    command.arg(format!("{PROGRAMS}/{program}.java")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || pipe.write_all(input.as_bytes()));
        child.wait_with_output().unwrap()
    });
    assert!(outcome.status.success(), "{program}: {}", outcome.status);
    String::from_utf8(outcome.stdout).unwrap().lines().map(String::from).collect()
}

#[test]
#[ignore = "needs a server"]
fn flink_gives_the_engines_own_sums() {
    const SUMS: &str = "count(*), sum(id), sum(amount), sum(CASE WHEN paid THEN amount ELSE 0 END)";
    let (kafka, source) = (Kafka::start(), shop());
    // A gap, a new column, a rename and a drop, each of which leaves rows that no frame deletes.
    for script in [
        "",
        "DELETE FROM by_key WHERE id % 5 = 0\nDELETE FROM keyless WHERE id < 50\nPRAGMA wal_checkpoint(TRUNCATE)\n",
        "UPDATE keyless SET amount = amount + 1\nALTER TABLE by_rowid ADD COLUMN note TEXT DEFAULT 'none'\n\
         ALTER TABLE by_key RENAME TO old\nCREATE TABLE by_key(id INT PRIMARY KEY, amount INT, paid BOOLEAN)\n\
         INSERT INTO by_key SELECT * FROM old WHERE id > 99\nDROP TABLE old\n",
    ] {
        source.engine.run(script);
        kafka.replicate(&source.engine.db, "r").ok();
    }
    assert_eq!(kafka.gaps("r"), 1);
    let (mut statements, mut queries) = (String::new(), Vec::new());
    for table in ["by_key", "by_rowid", "keyless"] {
        statements += &format!(
            "CREATE TABLE {table}(id BIGINT, amount BIGINT, paid BOOLEAN) WITH ('connector' = 'kafka', 'topic' = '{}.{table}', \
             'properties.bootstrap.servers' = '127.0.0.1:{}', 'properties.isolation.level' = 'read_committed', \
             'format' = 'debezium-json', 'scan.startup.mode' = 'earliest-offset', 'scan.bounded.mode' = 'latest-offset')\n",
            Kafka::prefix("r"),
            kafka.port()
        );
        queries.push(format!("SELECT '{table}', {SUMS} FROM {table}"));
    }
    let query = queries.join(" UNION ALL ");
    let by_flink = run_java("flink", "FlinkQuery", &format!("{statements}{query}\n"));

    source.engine.run(&format!("CREATE TABLE sums(name, a, b, c, d)\nINSERT INTO sums {query}\n"));
    let sums = source.engine.contents().tables.remove("sums").unwrap().into_values();
    let by_engine: Vec<_> =
        sums.map(|row| Value::from(row).to_string().replace('"', "").replace(',', ", ")).collect();
    println!("{by_flink:?}");
    assert_eq!((by_flink, by_engine.len()), (by_engine, 3));
}

#[test]
#[ignore = "needs a server"]
fn connects_converter_and_debeziums_transform_take_the_records() {
    let (kafka, source) = (Kafka::start(), shop());
    source.engine.run(
        "CREATE TABLE odd(id INTEGER PRIMARY KEY, n INT, r REAL, b BLOB, t TEXT)\n\
         INSERT INTO odd VALUES(1, 9223372036854775807, 0.5, x'00ff', 'é'), (2, 'many', 9e999, 7, NULL)\n",
    );
    kafka.replicate(&source.engine.db, "r").events(debezium(true)).ok();
    kafka.replicate(&source.engine.db, "plain").ok();
    let records = kafka.broker().records(|topic| topic.starts_with(&Kafka::prefix("r.")));
    let line = |record: &rdkafka::message::OwnedMessage| {
        let [key, value] = [record.key(), record.payload()]
            .map(|bytes| str::from_utf8(bytes.unwrap_or(b"")).unwrap());
        format!("{}\t{key}\t{value}\n", record.topic().rsplit('.').next().unwrap())
    };
    let mut held = std::collections::BTreeMap::new();
    for flat in run_java("connect", "Flatten", &records.iter().map(line).collect::<String>()) {
        let [table, key, row]: [Value; 3] = serde_json::from_str(&flat).unwrap();
        held.insert((table.as_str().unwrap().to_owned(), key.to_string()), row);
    }
    held.retain(|_, row| !row.is_null());

    let mut expected = std::collections::BTreeMap::new();
    for (key, event) in kafka.transactions("plain").into_iter().flatten() {
        if let Some(table) = event["source"]["table"].as_str() {
            expected.insert((table.to_owned(), key.to_string()), event["after"].clone());
        }
    }
    expected.retain(|_, row| !row.is_null());
    kafka.assert_holds("plain", source.engine.contents());
    assert_eq!(held, expected);
    let odd = &held[&("odd".to_owned(), r#"{"id":2}"#.to_owned())];
    assert_eq!(*odd, json!({ "id": 2, "n": "many", "r": "Infinity", "b": 7, "t": null }));
}
