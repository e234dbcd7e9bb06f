//! Sources for the tests of targets.

use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Case, Engine, Setup, logs};

/// The seeds of random workloads: so many, or as `MVCC_LOG_TARGET_SEEDS` says, such as `200` or `17..18`.
pub fn seeds(usual: u64) -> Range<u64> {
    let Ok(given) = std::env::var("MVCC_LOG_TARGET_SEEDS") else { return 0..usual };
    let (first, end) = given.split_once("..").unwrap_or(("0", &given));
    first.parse().unwrap()..end.parse().unwrap()
}

/// A database that the engine writes, in a folder of its own.
pub struct Written {
    pub engine: Engine,
    _folder: TempDir,
}

impl Written {
    pub fn by(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::new(folder.path(), Setup::default());
        engine.run(script);
        Self { engine, _folder: folder }
    }

    /// So many transactions, each of which inserts `rows` rows and changes and deletes some older ones.
    pub fn orders(transactions: usize, rows: usize) -> Self {
        let transaction = |number: usize| {
            let (first, last) = (number * rows + 1, (number + 1) * rows);
            format!(
                "BEGIN\nINSERT INTO orders SELECT value, 'new', 0 FROM generate_series({first}, {last})\n\
                 UPDATE orders SET n = n + 1 WHERE id IN (1, {}, {first} - 2)\nDELETE FROM orders WHERE id = {first} - 1\nCOMMIT\n",
                first / 2
            )
        };
        let create = "PRAGMA synchronous = OFF\nCREATE TABLE orders(id INTEGER PRIMARY KEY, status TEXT, n INT)\n";
        Self::by(&(create.to_owned() + &(0..transactions).map(transaction).collect::<String>()))
    }

    pub fn checkpoint(&self) {
        self.engine.run("PRAGMA wal_checkpoint(TRUNCATE)\n");
    }
}

/// An unencrypted database whose log gets its frames back a few at a time.
pub struct Growing {
    pub db: PathBuf,
    log: Vec<u8>,
    frames: std::vec::IntoIter<Range<usize>>,
}

impl Growing {
    pub fn of_case(case: &Case, folder: &TempDir) -> Self {
        Self::of(case.copy_to(folder.path()))
    }

    pub fn of(db: PathBuf) -> Self {
        let log = std::fs::read(db.with_extension("db-log")).unwrap();
        let frames = logs::frames(&log, 0);
        std::fs::write(db.with_extension("db-log"), &log[..frames[0].start]).unwrap();
        Self { db, log, frames: frames.into_iter() }
    }

    /// `false` if no frame was left.
    pub fn grow(&mut self, count: usize) -> bool {
        let bytes: Vec<u8> =
            self.frames.by_ref().take(count).flat_map(|frame| &self.log[frame]).copied().collect();
        let log = std::fs::File::options().append(true).open(self.db.with_extension("db-log"));
        log.unwrap().write_all(&bytes).unwrap();
        !bytes.is_empty()
    }
}
