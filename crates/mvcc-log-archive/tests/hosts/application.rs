//! An application whose every commit adds one row with a rowid of its own, so that its rowids tell its state.

use std::fs;
use std::path::Path;

use mvcc_log_cdc::{CdcError, ChangeStream, Position, Source, Start, Step, StreamOptions};
use mvcc_log_format::{CommitTs, Record, Rowid, Value};
use mvcc_log_history::{HistoryOptions, Opening};
use mvcc_log_testkit::simulated::{Checkpoint, Script, Simulation};
use mvcc_log_testkit::synthetic::TABLE;

pub(crate) type Rows = Vec<i64>;

pub(crate) struct Application {
    script: Script,
    pub(crate) engine: Simulation,
    pub(crate) rows: Rows,
}

fn insert(rowid: i64) -> String {
    format!("INSERT OR IGNORE INTO t(rowid, v) VALUES({rowid}, zeroblob(200));")
}

impl Application {
    /// Opens a database, which is created if need be. `unique` is a number that no other opening has.
    pub(crate) fn open(db: &Path, unique: u64) -> Self {
        if !db.exists() {
            fs::write(db, &Script::new("CREATE TABLE t(v)").images[0].1).unwrap();
        }
        let engine = Simulation::on(db, unique << 16);
        let opening = Opening::take(db, &HistoryOptions::default()).unwrap();
        let ((rows, highest), boundary) = (read(db), opening.base().boundary.0);
        let logged: String = rows.iter().copied().map(insert).collect();
        let script = Script::recovering(db, boundary, &logged, unique << 16);
        Self { script: script.after(opening.sound_end().unwrap().0, highest), engine, rows }
    }

    /// Makes a commit, and returns its position.
    pub(crate) fn commit(&mut self, rowid: i64) -> Position {
        assert_eq!(self.engine.next_call(), None, "a checkpoint is under way");
        self.script.commit(&insert(rowid), |commit| {
            let mut bytes = Vec::new();
            let record = Record::encode([Value::Blob(&[0; 200])], &mut bytes);
            commit.upsert_row(TABLE, Rowid(rowid), record).unwrap();
        });
        self.engine.take_calls(&mut self.script);
        self.engine.finish();
        self.rows.push(rowid);
        let mut position = Position::at_base(CommitTs(self.script.boundary()), None);
        position.advance(self.script.log_end.unwrap(), CommitTs(self.script.highest()));
        position
    }

    /// Its calls are made one at a time, by the engine.
    pub(crate) fn begin_checkpoint(&mut self, how: Checkpoint) {
        self.engine.take_calls(self.script.checkpoint(how));
    }
}

/// A database's rows, and its highest commit timestamp.
pub(crate) fn read(db: &Path) -> (Rows, u64) {
    let options = StreamOptions::new().starting(Start::Snapshot);
    let mut stream = ChangeStream::open(&Source::open(db).unwrap(), options).unwrap();
    let (mut rows, mut highest) = (Vec::new(), 0);
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else { continue };
        highest = transaction.commit_ts().0;
        let note = |row: &mvcc_log_cdc::RowChange<'_>| {
            rows.push(row.rowid().0);
            Ok::<_, CdcError>(())
        };
        transaction.for_each_row(note).unwrap();
    }
    (rows, highest)
}
