//! The commands that write to each kind of target, and that ask about it.

use std::path::Path;

use mvcc_log_servers::sinks::{Served, Sink, Sqlite, Stretch};
use mvcc_log_servers::{Nats, Postgres};
use mvcc_log_testkit::proxy::{Proxy, Then};
use mvcc_log_testkit::wait;

use crate::common::{Invocation, Running, eventually, mvcc_log};

pub(crate) trait Driven: Sink {
    /// Options that `replicate` needs to take any source.
    const OPTIONS: &[&str] = &[];
    /// Options that give it old rows, if it takes them.
    const WITH_OLD_ROWS: &[&str] = &[];

    /// Adds what names the target besides its URL.
    fn naming(command: Invocation, _name: &str) -> Invocation {
        command
    }

    /// Starts a follower, and returns it at a random point of its work, or when it has caught up.
    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running;

    /// Checks, after a history without gaps, whatever else shows that nothing was lost or doubled.
    fn assert_exact(&self, name: &str, db: &Path) {
        Self::naming(mvcc_log!["diff", db, self.url(name)], name).ok();
    }

    fn replicate(&self, db: &Path, name: &str) -> Invocation {
        Self::naming(mvcc_log!["replicate", db, self.url(name)], name).args(Self::OPTIONS)
    }

    fn status(&self, db: &Path, name: &str) -> Invocation {
        Self::naming(mvcc_log!["status", "--json", "--source", db, self.url(name)], name)
    }

    fn has_caught_up(&self, db: &Path, name: &str) -> bool {
        let status = self.status(db, name).run();
        status.code == Some(0) && status.json()["lag"]["transactions"] == 0
    }
}

/// The follower is held up after a random number of bytes, from within its log-in to beyond a batch.
fn follow_until_held_up<S: Driven + Served>(
    sink: &S,
    db: &Path,
    name: &str,
    random: &mut fastrand::Rng,
) -> Running {
    let bytes = 2f64.powf(10.0 + 9.0 * random.f64()) as usize;
    let proxy = Proxy::start(sink.port(), "", bytes, Then::Silence);
    let command = mvcc_log!["replicate", db, S::url_via(proxy.port, name), "--follow"];
    let follower = S::naming(command, name).args(S::OPTIONS).spawn();
    eventually("the follower to write", || proxy.cuts() > 0 || sink.has_caught_up(db, name));
    follower
}

impl Driven for Sqlite {
    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running {
        let files = ["", "-wal", "-shm"].map(|suffix| self.files().join(format!("{name}{suffix}")));
        let follower = self.replicate(db, name).arg("--follow").spawn();
        // Asking for the status takes longer than a batch, so most looks go to the files alone.
        let mut looks = 0;
        wait::file_changes(&files, random.usize(1..8), || {
            looks += 1;
            looks % 2000 == 0 && self.has_caught_up(db, name)
        });
        follower
    }
}

impl Driven for Postgres {
    const OPTIONS: &[&str] = &["--on-bad-value", "park", "--types", "exact"];

    fn naming(command: Invocation, name: &str) -> Invocation {
        command.args(&["--schema", name])
    }

    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running {
        follow_until_held_up(self, db, name, random)
    }
}

impl Driven for Nats {
    const WITH_OLD_ROWS: &[&str] = &["--before-images"];

    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running {
        follow_until_held_up(self, db, name, random)
    }

    fn assert_exact(&self, name: &str, db: &Path) {
        self.assert_events(name, |part| printed(db, part, &[]));
    }
}

#[cfg(feature = "kafka")]
impl Driven for mvcc_log_servers::sinks::Kafka {
    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running {
        follow_until_held_up(self, db, name, random)
    }

    fn assert_exact(&self, name: &str, db: &Path) {
        let options = ["--format", "debezium", "--before-images"];
        self.assert_events(name, |part| printed(db, part, &options));
    }
}

/// What `changes` prints of a database or an archive. An archive's snapshot is that of a restore.
fn printed(source: &Path, part: Stretch<'_>, options: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut source = source.to_owned();
    if let (Stretch::SnapshotAt(position), true) = (part, source.is_dir()) {
        mvcc_log!["restore", source, folder.path().join("app.db"), "--until", position].ok();
        source = folder.path().join("app.db");
    }
    mvcc_log!["changes", source].args(options).args(&part.flags()).ok().text().into()
}
