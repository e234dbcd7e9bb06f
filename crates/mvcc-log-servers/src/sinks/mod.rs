//! Each kind of target as its users read it, with none of the code that writes it.

#[cfg(feature = "kafka")]
mod kafka;
mod nats;
mod postgres;

use std::collections::BTreeMap;
use std::path::Path;

use mvcc_log_testkit::Contents;
use serde_json::Value;
use tempfile::TempDir;

#[cfg(feature = "kafka")]
pub use self::kafka::Kafka;
pub use self::nats::whole_transactions;

pub type Tables = BTreeMap<String, BTreeMap<i64, Vec<Value>>>;

/// A place for any number of targets, each with a name.
pub trait Sink: Sized {
    fn start() -> Self;

    /// The suite takes one in so many of its cases, where a run is slow.
    fn stride() -> usize {
        1
    }

    /// The folder with all that it stores.
    fn files(&self) -> &Path;

    /// The target's path or URL. In PostgreSQL the name is a schema, which no URL has.
    fn url(&self, name: &str) -> String;

    /// The stored columns of every row.
    fn tables(&self, name: &str) -> Tables;

    /// Takes out of the source's rows what this target does not tell apart.
    fn blur(_: &mut Tables) {}

    /// Fills a target with data that is no replica's, and returns a check that it is still just that.
    fn plant_other_data(&self, name: &str) -> impl Fn() -> bool;

    #[track_caller]
    fn assert_holds(&self, name: &str, expected: Contents) {
        let mut expected = expected.without_virtual_columns();
        Self::blur(&mut expected.tables);
        let held = Contents { schema: expected.schema.clone(), tables: self.tables(name) };
        assert!(held.tables.keys().eq(expected.tables.keys()), "{name}: {:?}", held.tables.keys());
        held.assert_is(&expected, name);
    }
}

/// A sink that is reached over the network.
pub trait Served: Sink {
    /// What each request that makes changes durable has in it.
    const WRITE: &str;
    /// How many such requests take a run past its preparations.
    const WRITES_TO_PROGRESS: usize;

    /// A server that no other test uses.
    fn start_alone() -> Self {
        Self::start()
    }

    fn port(&self) -> u16;

    fn url_via(port: u16, name: &str) -> String;

    fn crash_and_restart(&mut self);
}

pub struct Sqlite(TempDir);

impl Sink for Sqlite {
    fn start() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn files(&self) -> &Path {
        self.0.path()
    }

    fn url(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn tables(&self, name: &str) -> Tables {
        Contents::of_sqlite(&self.0.path().join(name)).without_virtual_columns().tables
    }

    fn plant_other_data(&self, name: &str) -> impl Fn() -> bool {
        let path = self.0.path().join(name);
        let fill = "CREATE TABLE mine(x); INSERT INTO mine VALUES(1)";
        rusqlite::Connection::open(&path).unwrap().execute_batch(fill).unwrap();
        let before = std::fs::read(&path).unwrap();
        move || std::fs::read(&path).unwrap() == before
    }
}

/// Some of a database's events.
#[derive(Debug, Clone, Copy)]
pub enum Stretch<'a> {
    /// The snapshot at this position.
    SnapshotAt(&'a str),
    After(&'a str),
    /// All that its log has.
    Log,
}

impl Stretch<'_> {
    /// The options of `changes` that give it.
    pub fn flags(&self) -> Vec<&str> {
        match *self {
            Self::SnapshotAt(position) => vec!["--snapshot", "--until", position],
            Self::After(position) => vec!["--from", position],
            Self::Log => Vec::new(),
        }
    }
}

/// The lines that a stream has to have, given the first load that its events show.
fn lines_after_first_load(
    held: &[serde_json::Value],
    print: impl Fn(Stretch<'_>) -> String,
) -> String {
    let payloads = held.iter().map(|event| event.get("payload").unwrap_or(event));
    let mut places = payloads.map(|event| event.get("source").unwrap_or(event));
    let Some(first) = places.find(|place| place["position"].is_string()) else {
        return print(Stretch::Log);
    };
    let position = first["position"].as_str().unwrap_or_default();
    if first["snapshot"] != "false" {
        return print(Stretch::SnapshotAt(position)) + &print(Stretch::After(position));
    }
    // Debezium's envelope has no event for a snapshot without rows.
    let log = print(Stretch::Log);
    log.split_inclusive('\n').skip_while(|line| !line.contains(position)).collect()
}
