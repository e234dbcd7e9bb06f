use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use mvcc_log_cdc::{Table, TableId};
use mvcc_log_testkit::wait::PATIENCE;
use mvcc_log_testkit::{parse_events, values_of_event};
use rdkafka::Message;
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Map, Value, json};

use super::{Served, Sink, Stretch, Tables, lines_after_first_load};
use crate::kafka::Broker;
use crate::{free_port, make_certificates};

/// A broker takes long to start, so tests share one. It has a second port, with TLS and the user `app`.
static SHARED: LazyLock<(Broker, u16)> = LazyLock::new(|| {
    let port = free_port();
    let broker = Broker::start_with(|folder, listeners| {
        make_certificates(folder);
        let parts =
            ["server.key", "server.pem"].map(|name| std::fs::read(folder.join(name)).unwrap());
        std::fs::write(folder.join("keystore.pem"), parts.concat()).unwrap();
        format!(
            "listeners={listeners},SASL_SSL://127.0.0.1:{port}\nssl.keystore.type=PEM\nssl.keystore.location=keystore.pem\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL\n\
             sasl.enabled.mechanisms=PLAIN\nlistener.name.sasl_ssl.plain.sasl.jaas.config=\
             org.apache.kafka.common.security.plain.PlainLoginModule required user_app=\"s3cret\";"
        )
    });
    (broker, port)
});

thread_local! {
    /// Keeps the running test's topics apart from the others'.
    static TEST: Cell<usize> = const { Cell::new(0) };
}

pub struct Kafka {
    /// Empty if it uses the shared one.
    pub own: Vec<Broker>,
}

impl Kafka {
    pub fn with(own: Vec<Broker>) -> Self {
        static TESTS: AtomicUsize = AtomicUsize::new(0);
        TEST.set(TESTS.fetch_add(1, Ordering::Relaxed));
        Self { own }
    }

    pub fn broker(&self) -> &Broker {
        self.own.first().unwrap_or_else(|| &SHARED.0)
    }

    pub fn secured_port() -> u16 {
        SHARED.1
    }

    pub fn prefix(name: &str) -> String {
        format!("t{}-{name}", TEST.get())
    }

    /// The records of the tables' topics and of the one for other events.
    pub fn records(&self, name: &str) -> Vec<OwnedMessage> {
        let (tables, events) = (Self::prefix(name) + ".", Self::prefix(name) + "-events");
        self.broker().records(|topic| topic.starts_with(&tables) || topic == events)
    }

    /// The values by source transaction and in the source's order, each with its key.
    ///
    /// On the way it checks what a consumer that goes by key needs: a key's records are in one partition and in order,
    /// and a tombstone follows each delete and nothing else.
    pub fn transactions(&self, name: &str) -> Vec<Vec<(Value, Value)>> {
        let (mut transactions, mut latest) = (BTreeMap::<u64, Vec<_>>::new(), HashMap::new());
        let records = self.records(name);
        for record in &records {
            let header = record.headers().unwrap().get(0).value.unwrap();
            let number: u64 = str::from_utf8(header).unwrap().parse().unwrap();
            let [key, value] = [record.key(), record.payload()].map(|bytes| {
                serde_json::from_slice::<Value>(bytes.unwrap_or(b"null")).unwrap_or_default()
            });
            let place = (number, value["transaction"]["total_order"].as_u64().unwrap_or(u64::MAX));
            let known = latest.get(&(record.topic(), record.key())).copied();
            let (partition, earlier, was_delete) =
                known.unwrap_or((record.partition(), (0, 0), false));
            assert!(partition == record.partition() && earlier < place, "{key} {value}");
            assert_eq!(was_delete, value.is_null(), "{key} {value}");
            let place = if value.is_null() { earlier } else { place };
            latest.insert((record.topic(), record.key()), (partition, place, value["op"] == "d"));
            if !value.is_null() {
                transactions.entry(number).or_default().push((key, value));
            }
        }
        assert!(latest.values().all(|&(.., is_delete)| !is_delete), "a tombstone is missing");
        let in_order = |mut events: Vec<(Value, Value)>| {
            events.sort_by_key(|(_, value)| value["transaction"]["total_order"].as_u64());
            events
        };
        transactions.into_values().map(in_order).collect()
    }

    /// Checks that the tables' topics have exactly the envelopes that `print` gives from the first load on. Where a
    /// table is altered or dropped, they have deletes in place of its truncation, which [`Sink::tables`] checks.
    #[track_caller]
    pub fn assert_events(&self, name: &str, print: impl Fn(Stretch<'_>) -> String) {
        let all =
            Vec::from_iter(self.transactions(name).into_iter().flatten().map(|(_, event)| event));
        let altering =
            all.iter().filter(|event| event["op"] == "schema" && event["action"] != "create");
        let altering: HashSet<_> = altering.map(|event| event["commit_ts"].as_u64()).collect();
        let comparable = |mut event: Value| {
            if !altering.contains(&event["source"]["commit_ts"].as_u64()) {
                return (event["op"] != "schema").then_some(event);
            }
            event["transaction"] = Value::Null;
            (event["op"] != "d" && event["op"] != "t").then_some(event)
        };
        let printed = parse_events(lines_after_first_load(&all, print).as_bytes());
        let [held, printed] =
            [all.clone(), printed].map(|it| Vec::from_iter(it.into_iter().filter_map(comparable)));
        let first_difference = held.iter().zip(&printed).find(|(held, printed)| held != printed);
        assert_eq!((first_difference, held.len()), (None, printed.len()), "{name}");
    }

    pub fn gaps(&self, name: &str) -> usize {
        self.transactions(name).iter().filter(|events| events[0].1["op"] == "gap").count()
    }

    pub fn produce(&self, topic: &str, key: &str, values: &[&str]) {
        let producer: BaseProducer = self.broker().client().create().unwrap();
        for &value in values {
            producer.send(BaseRecord::to(topic).partition(0).key(key).payload(value)).unwrap();
        }
        producer.flush(PATIENCE).unwrap();
    }
}

/// A consumer that goes by keys and adds changes up, as Flink does. It knows nothing of gaps or schema changes.
#[derive(Default)]
struct Consumer {
    /// Each row's rowid and values, by table and key.
    rows: BTreeMap<String, HashMap<String, (i64, Value)>>,
}

impl Consumer {
    fn take(&mut self, key: &Value, envelope: &Value, table: Option<&Table>) {
        let (source, after) = (&envelope["source"], &envelope["after"]);
        let rows = self.rows.entry(source["table"].as_str().unwrap().to_owned()).or_default();
        let held = match after.is_null() {
            true => rows.remove(&key.to_string()),
            false => {
                rows.insert(key.to_string(), (source["rowid"].as_i64().unwrap(), after.clone()))
            }
        };
        let changes_row = envelope["op"] == "u" || envelope["op"] == "d";
        assert_eq!(held.is_some(), changes_row, "{key} {envelope}");
        for (column, old) in envelope["before"].as_object().into_iter().flatten() {
            assert_eq!(held.as_ref().unwrap().1[column], *old, "{column} in {envelope}");
        }
        if let Some(table) = table.filter(|_| !after.is_null()) {
            let names = table.key().iter().map(|&slot| table.columns().unwrap()[slot].name());
            let own: Map<_, _> = names.map(|name| (name.to_owned(), after[name].clone())).collect();
            let is_key = !own.is_empty() && !own.values().any(Value::is_null);
            assert_eq!(*key, if is_key { json!(own) } else { json!({ "rowid": source["rowid"] }) });
        }
    }
}

/// Without a schema, the envelope tells neither a blob from text nor a boolean's number.
fn blur(tables: &mut Tables) {
    for value in tables.values_mut().flat_map(|rows| rows.values_mut()).flatten() {
        *value = match (value["blob"].as_str(), value["real"].as_str(), value.as_bool()) {
            (Some(blob), ..) => {
                base64::prelude::BASE64_STANDARD.encode(hex::decode(blob).unwrap()).into()
            }
            (_, Some("inf"), _) => "Infinity".into(),
            (_, Some("-inf"), _) => "-Infinity".into(),
            (.., Some(flag)) => u8::from(flag).into(),
            _ => continue,
        };
    }
}

impl Sink for Kafka {
    fn start() -> Self {
        Self::with(Vec::new())
    }

    fn stride() -> usize {
        if std::env::var_os("MVCC_LOG_EVERY_CASE").is_some() { 1 } else { 7 }
    }

    fn files(&self) -> &Path {
        self.broker().folder.path()
    }

    fn url(&self, name: &str) -> String {
        Self::url_via(self.port(), name)
    }

    fn tables(&self, name: &str) -> Tables {
        let (mut consumer, mut definitions) =
            (Consumer::default(), BTreeMap::<String, Table>::new());
        for transaction in self.transactions(name) {
            let (envelopes, others): (Vec<_>, Vec<_>) =
                transaction.iter().partition(|(_, event)| event.get("source").is_some());
            for (_, event) in &others {
                definitions.retain(|name, _| {
                    let old_name = event.get("old_name").unwrap_or(&event["name"]);
                    let is_replaced = event["type"] == "table" && event["action"] != "create";
                    event["op"] != "gap" && !(is_replaced && old_name == name)
                });
            }
            for (_, event) in
                others.iter().filter(|(_, it)| it["type"] == "table" && it["action"] != "drop")
            {
                let table = Table::parse(TableId::SCHEMA, "t", event["sql"].as_str().unwrap());
                definitions.insert(event["name"].as_str().unwrap().to_owned(), table.unwrap());
            }
            for (key, envelope) in envelopes {
                consumer.take(
                    key,
                    envelope,
                    definitions.get(envelope["source"]["table"].as_str().unwrap()),
                );
            }
        }
        let mut tables = Tables::new();
        for (name, table) in definitions {
            let in_order = |(rowid, row): (i64, Value)| {
                let columns = table.columns().unwrap().iter().map(|column| column.name());
                let row: Map<_, _> =
                    columns.map(|name| (name.to_owned(), row[name].clone())).collect();
                (rowid, values_of_event(&row.into()))
            };
            let rows = consumer.rows.remove(&name).unwrap_or_default();
            tables.insert(name, rows.into_values().map(in_order).collect());
        }
        assert!(consumer.rows.values().all(HashMap::is_empty), "stale rows: {:?}", consumer.rows);
        blur(&mut tables);
        tables
    }

    fn blur(tables: &mut Tables) {
        blur(tables);
    }

    fn plant_other_data(&self, name: &str) -> impl Fn() -> bool {
        let prefix = Self::prefix(name);
        let topic = format!("{prefix}.mine");
        self.broker().create(&topic, &[]);
        self.produce(&topic, "k", &["x"]);
        move || {
            self.records(name).len() == 1
                && self
                    .broker()
                    .partitions(|other| other.starts_with(&prefix) && other != topic)
                    .is_empty()
        }
    }
}

impl Served for Kafka {
    /// The number of the request EndTxn, and the version that librdkafka sends.
    const WRITE: &str = "\0\x1a\0\x01";
    const WRITES_TO_PROGRESS: usize = 2;

    fn start_alone() -> Self {
        Self::with(vec![Broker::start_with(|_, _| String::new())])
    }

    fn port(&self) -> u16 {
        self.broker().port
    }

    fn url_via(port: u16, name: &str) -> String {
        format!("kafka://127.0.0.1:{port}/{}", Self::prefix(name))
    }

    fn crash_and_restart(&mut self) {
        self.own[0].kill();
        self.own[0].launch();
        self.own[0].await_brokers(1);
    }
}
