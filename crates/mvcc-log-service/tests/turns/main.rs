//! The two jobs over a simulated engine. The tests give each turn and its time, so nothing waits.

mod backup;
mod replica;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use mvcc_log_archive::{Backup, BackupEvent, BackupMode, BackupOptions, Location};
use mvcc_log_format::{Record, Rowid, Value};
use mvcc_log_history::Next;
use mvcc_log_testkit::simulated::{Script, Simulation};
use mvcc_log_testkit::synthetic::TABLE;
use tempfile::TempDir;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn script() -> Script {
    Script::new("CREATE TABLE t(v)")
}

/// Adds a commit of one row, whose value has so many bytes.
fn add_row(script: &mut Script, rowid: i64, len: usize) -> &mut Script {
    script.commit(&format!("INSERT INTO t(rowid, v) VALUES({rowid}, zeroblob({len}))"), |commit| {
        let mut bytes = Vec::new();
        let record = Record::encode([Value::Blob(&vec![0; len])], &mut bytes);
        commit.upsert_row(TABLE, Rowid(rowid), record).unwrap();
    })
}

fn rows(count: i64) -> Script {
    let mut script = script();
    (1..=count).for_each(|rowid| _ = add_row(&mut script, rowid, 1));
    script
}

/// A database at work, its backup, and the time.
struct Site {
    engine: Simulation,
    backup: Backup,
    now: Instant,
    archive: PathBuf,
    folder: TempDir,
}

impl Site {
    /// The backup has had its first turn.
    fn new(script: &Script, change: impl FnOnce(&mut BackupOptions)) -> Self {
        let (engine, folder, mut options) =
            (script.start(), tempfile::tempdir().unwrap(), BackupOptions::new());
        options.mode = BackupMode::Follow;
        change(&mut options);
        let archive = folder.path().join("archive");
        let backup = Backup::new(&engine.db, &Location::Folder(archive.clone()), &options, drop);
        let mut site =
            Self { engine, backup: backup.unwrap(), now: Instant::now(), archive, folder };
        assert_eq!(site.turn_after(ms(0)).1, [0]);
        site
    }

    /// When the backup wants its next turn, and the bytes of log that it says it has stored.
    fn turn_after(&mut self, pause: Duration) -> (Next, Vec<u64>) {
        self.now += pause;
        let next = self.backup.turn(self.now).unwrap();
        let stored = self.backup.take_events().into_iter().map(|event| match event {
            BackupEvent::Stored { bytes, .. } => bytes,
            other => panic!("{other}"),
        });
        (next, stored.collect())
    }

    /// Makes the next commit, and has it stored.
    fn commit(&mut self) {
        self.engine.advance(1);
        assert_eq!(self.turn_after(ms(400)).1.len(), 1);
    }
}
