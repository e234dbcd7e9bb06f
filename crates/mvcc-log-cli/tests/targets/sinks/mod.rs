//! What the suite needs to know of each kind of target. Contents are read without any of the product's code.

#[cfg(feature = "kafka")]
mod kafka;
mod nats;
mod postgres;

use std::collections::BTreeMap;
use std::path::Path;

use mvcc_log_testkit::{Contents, wait};
use serde_json::Value;
use tempfile::TempDir;

#[cfg(feature = "kafka")]
pub(crate) use self::kafka::Kafka;
pub(crate) use self::nats::whole_transactions;
use crate::common::{Invocation, Running, eventually, execute, mvcc_log};
use crate::proxy::{Proxy, Then};

pub(crate) type Tables = BTreeMap<String, BTreeMap<i64, Vec<Value>>>;

/// A place for any number of targets, each with a name.
pub(crate) trait Sink: Sized {
    /// Options that `replicate` needs to take any source.
    const OPTIONS: &[&str] = &[];
    /// Options that give it old rows, if it takes them.
    const WITH_OLD_ROWS: &[&str] = &[];

    fn start() -> Self;

    /// The suite takes one in so many of its cases, where a run is slow.
    fn stride() -> usize {
        1
    }

    /// The folder with all that it stores.
    fn files(&self) -> &Path;

    fn target(&self, name: &str) -> Vec<String>;

    /// The stored columns of every row.
    fn tables(&self, name: &str) -> Tables;

    /// Takes out of the source's rows what this target does not tell apart.
    fn blur(_: &mut Tables) {}

    /// Fills a target with data that is no replica's, and returns a check that it is still just that.
    fn plant_other_data(&self, name: &str) -> impl Fn() -> bool;

    /// Starts a follower, and returns it at a random point of its work, or when it has caught up.
    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running;

    /// Checks, after a history without gaps, whatever else shows that nothing was lost or doubled.
    fn assert_exact(&self, name: &str, db: &Path, key: Option<&str>) {
        on(mvcc_log!["diff", db], self.target(name)).key(key).ok();
    }

    fn replicate(&self, db: &Path, name: &str) -> Invocation {
        on(mvcc_log!["replicate", db], self.target(name)).args(Self::OPTIONS)
    }

    fn status(&self, db: &Path, name: &str) -> Invocation {
        on(mvcc_log!["status", "--json", "--source", db], self.target(name))
    }

    fn has_caught_up(&self, db: &Path, name: &str) -> bool {
        let status = self.status(db, name).run();
        status.code == Some(0) && status.json()["lag"]["transactions"] == 0
    }

    #[track_caller]
    fn await_end(&self, db: &Path, name: &str) {
        eventually("the target to catch up", || self.has_caught_up(db, name));
    }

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
pub(crate) trait Served: Sink {
    /// What each request that makes changes durable has in it.
    const WRITE: &str;
    /// A number of those that a run gets past its preparations with.
    const WRITES_TO_PROGRESS: usize;
    /// What a follower says of a lost connection.
    const ON_RETRY: &str = "trying again";

    /// A server that no other test uses.
    fn start_alone() -> Self {
        Self::start()
    }

    fn port(&self) -> u16;

    fn target_at(port: u16, name: &str) -> Vec<String>;

    fn crash_and_restart(&mut self);

    /// The follower is held up after a random number of bytes, from within its log-in to beyond a batch.
    fn follow_until_held_up(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running {
        let bytes = 2f64.powf(10.0 + 9.0 * random.f64()) as usize;
        let proxy = Proxy::start(self.port(), "", bytes, Then::Silence);
        let follower = Self::replicate_at(proxy.port, db, name).arg("--follow").spawn();
        eventually("the follower to write", || proxy.cuts() > 0 || self.has_caught_up(db, name));
        follower
    }

    fn replicate_at(port: u16, db: &Path, name: &str) -> Invocation {
        on(mvcc_log!["replicate", db], Self::target_at(port, name)).args(Self::OPTIONS)
    }
}

pub(crate) fn on(command: Invocation, target: Vec<String>) -> Invocation {
    target.iter().fold(command, Invocation::arg)
}

pub(crate) struct Sqlite(TempDir);

impl Sink for Sqlite {
    fn start() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn files(&self) -> &Path {
        self.0.path()
    }

    fn target(&self, name: &str) -> Vec<String> {
        vec![self.0.path().join(name).display().to_string()]
    }

    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running {
        let files =
            ["", "-wal", "-shm"].map(|suffix| self.0.path().join(format!("{name}{suffix}")));
        let follower = self.replicate(db, name).arg("--follow").spawn();
        // Asking for the status takes longer than a batch, so most looks go to the files alone.
        let mut looks = 0;
        wait::file_changes(&files, random.usize(1..8), || {
            looks += 1;
            looks % 2000 == 0 && self.has_caught_up(db, name)
        });
        follower
    }

    fn tables(&self, name: &str) -> Tables {
        Contents::of_sqlite(&self.0.path().join(name)).without_virtual_columns().tables
    }

    fn plant_other_data(&self, name: &str) -> impl Fn() -> bool {
        let path = self.0.path().join(name);
        execute(&path, "CREATE TABLE mine(x); INSERT INTO mine VALUES(1)");
        let before = std::fs::read(&path).unwrap();
        move || std::fs::read(&path).unwrap() == before
    }
}
