//! Times `mvcc-log replicate` against a bare transactional producer that has the same records ready-made, on one
//! broker, in turns.
//!
//! `cargo xtask kafka --bench`. An argument is the number of rows, in thousands.

use std::process::Command;
use std::time::{Duration, Instant};

use mvcc_log_servers::kafka::Broker;
use mvcc_log_servers::rdkafka::Message;
use mvcc_log_servers::rdkafka::message::OwnedMessage;
use mvcc_log_servers::rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use mvcc_log_testkit::wait::PATIENCE;
use mvcc_log_testkit::{Engine, Setup};

const ROUNDS: usize = 5;
/// The replicator's own, so that only its work makes the difference.
const SETTINGS: [(&str, &str); 5] = [
    ("partitioner", "murmur2_random"),
    ("batch.size", "262144"),
    ("queue.buffering.max.kbytes", "131072"),
    ("retry.backoff.ms", "20"),
    ("delivery.report.only.error", "true"),
];

fn workload(thousands: usize) -> String {
    let insert = |number: usize| {
        format!(
            "INSERT INTO orders SELECT value, value * 7919 % 50000, 'new', value % 9973 / 8.0, \
             printf('order %d, deliver to the side door between nine and five', value) FROM generate_series({}, {})\n",
            number * 1000 + 1,
            number * 1000 + 1000
        )
    };
    let start = "PRAGMA synchronous=OFF\nPRAGMA mvcc_checkpoint_threshold=-1\n\
                 CREATE TABLE orders(id INTEGER PRIMARY KEY, customer INTEGER, status TEXT, total REAL, note TEXT)\n";
    start.to_owned() + &(0..thousands).map(insert).collect::<String>()
}

/// It commits each second, as the replicator does.
fn send_bare(broker: &Broker, topic: &str, records: &[OwnedMessage]) {
    let mut config = broker.client();
    config.extend(SETTINGS.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let producer: BaseProducer = config.set("transactional.id", topic).create().unwrap();
    producer.client().fetch_metadata(Some(topic), PATIENCE).unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    let mut thousands = records.chunks(1000).peekable();
    while thousands.peek().is_some() {
        producer.begin_transaction().unwrap();
        let opened = Instant::now();
        while let Some(thousand) = thousands.next_if(|_| opened.elapsed() < Duration::from_secs(1))
        {
            for made in thousand {
                let record =
                    BaseRecord::to(topic).key(made.key().unwrap()).payload(made.payload().unwrap());
                let mut record = record.headers(made.headers().unwrap().clone());
                while let Err((_, unsent)) = producer.send(record) {
                    producer.poll(Duration::from_millis(1));
                    record = unsent;
                }
            }
        }
        while producer.in_flight_count() > 0 {
            producer.poll(Duration::from_millis(1));
        }
        producer.commit_transaction(PATIENCE).unwrap();
    }
}

fn main() {
    let thousands = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1000);
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(folder.path(), Setup::default());
    engine.run(&workload(thousands));
    let broker = Broker::start_with(|_, _| String::new());
    let replicate = |prefix: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mvcc-log"));
        command
            .arg("replicate")
            .arg(&engine.db)
            .arg(format!("kafka://127.0.0.1:{}/{prefix}", broker.port));
        let outcome = command.output().unwrap();
        assert!(outcome.status.success(), "{outcome:?}");
    };
    replicate("first");
    let records = broker.records(|topic| topic == "first.orders");
    assert_eq!(records.len(), thousands * 1000);

    let mut times = [const { Vec::new() }; 2];
    for round in 0..ROUNDS {
        let (ours, bare) = (format!("ours{round}"), format!("bare{round}"));
        broker.create(&bare, &[]);
        let jobs: [&dyn Fn(); 2] = [&|| replicate(&ours), &|| send_bare(&broker, &bare, &records)];
        for (job, times) in jobs.iter().zip(&mut times) {
            let start = Instant::now();
            job();
            times.push(start.elapsed().as_secs_f64());
        }
    }
    assert_eq!(
        broker.records(|topic| ["ours0.orders", "bare0"].contains(&topic)).len(),
        2 * records.len()
    );
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    println!("{} rows, medians of {ROUNDS} rounds", records.len());
    for (name, own) in ["mvcc-log replicate", "bare producer"].iter().zip(&times) {
        println!("{name:<20}{:6.2} s ({:.2} to {:.2})", own[ROUNDS / 2], own[0], own[ROUNDS - 1]);
    }
    println!("our rate / its rate = {:.2}", times[1][ROUNDS / 2] / times[0][ROUNDS / 2]);
}
