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
