//! The first transaction of a new SQLite replica.

use std::path::Path;

use mvcc_log_cdc::{ChangeStream, Source, Start, Step, StreamOptions};
use mvcc_log_replicate::{Context, SqliteTarget, Target};
use mvcc_log_testkit::synthetic::{Growing, database_by_sqlite};

use crate::common::{assert_up_to_date, execute, query, run};

fn journal_mode(replica: &Path) -> Option<String> {
    query(replica, "SELECT * FROM pragma_journal_mode")
}

#[test]
fn a_first_load_has_each_page_on_the_disk_once_and_counts_as_empty_until_its_commit() {
    let (home, targets) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    // More than SQLite's cache holds.
    let db = database_by_sqlite(
        home.path(),
        "CREATE TABLE t(v); WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20)
         INSERT INTO t SELECT zeroblob(1000000) FROM n",
    );
    let replica = targets.path().join("replica.db");
    let options = StreamOptions::new().starting(Start::Snapshot);
    let mut stream = ChangeStream::open(&Source::open(&db).unwrap(), options).unwrap();
    let Some(Step::Transaction(snapshot)) = stream.next_step().unwrap() else { panic!() };
    let (mut target, context) = (SqliteTarget::new(&replica), Context::default());
    target.apply(&snapshot, &context).unwrap();
    assert!(SqliteTarget::new(&replica).state().unwrap().is_none());

    target.commit(&snapshot.position(), &context).unwrap();
    let files = targets.path().read_dir().unwrap();
    let on_disk: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!((20_000_000..21_000_000).contains(&on_disk), "{on_disk}");
    assert_eq!(journal_mode(&replica).unwrap(), "wal");
    assert_up_to_date(&db, &replica);
}

#[test]
fn a_crash_before_the_switch_to_wal_mode_is_made_up_for_and_a_users_choice_stands() {
    let source = Growing::shop(4);
    run(&source.db, &source.replica).unwrap();
    let crash = "CREATE VIEW _mvcc_log_first_load AS SELECT 1";
    for (frames, leftover, mode) in [(6, crash, "wal"), (8, "", "delete")] {
        execute(&source.replica, &format!("PRAGMA journal_mode = DELETE; {leftover}"));
        source.grow_to(frames);
        run(&source.db, &source.replica).unwrap();
        assert_eq!(journal_mode(&source.replica).unwrap(), mode);
    }
}
