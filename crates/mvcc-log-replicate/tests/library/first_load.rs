//! Snapshots into a SQLite replica: its first transaction, and later ones that are too large for memory.

use std::path::{Path, PathBuf};

use mvcc_log_cdc::{ChangeStream, Source, Start, Step, StreamOptions};
use mvcc_log_replicate::{Context, Event, ReplicateOptions, SqliteTarget, Target, replicate};
use mvcc_log_testkit::synthetic::{Growing, database_by_sqlite};
use rusqlite::config::DbConfig;

use crate::common::{Call, Hooked, assert_up_to_date, execute, query, resync, run};

fn journal_mode(replica: &Path) -> Option<String> {
    query(replica, "SELECT * FROM pragma_journal_mode")
}

/// More than SQLite's cache holds.
fn large_database(folder: &Path) -> PathBuf {
    database_by_sqlite(
        folder,
        "CREATE TABLE t(v); WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20)
         INSERT INTO t SELECT zeroblob(1000000) FROM n",
    )
}

#[test]
fn a_first_load_has_each_page_on_the_disk_once_and_counts_as_empty_until_its_commit() {
    let (home, targets) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let db = large_database(home.path());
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

#[cfg(target_os = "linux")]
#[test]
fn a_source_that_is_written_under_its_snapshot_is_read_again_from_a_copy() {
    use std::os::unix::fs::FileExt;
    let folder = tempfile::tempdir().unwrap();
    let (db, replica) = (large_database(folder.path()), folder.path().join("replica.db"));
    let (file, mut attempts) = (std::fs::File::options().write(true).open(&db).unwrap(), 0);
    let mut target = Hooked::new(&replica, |call| {
        if call == Call::Apply {
            attempts += 1;
            file.write_all_at(b"S", 0).unwrap();
        }
    });
    replicate(&Source::open(&db).unwrap(), &mut target, &ReplicateOptions::new(), drop).unwrap();
    drop(target);
    assert_eq!(attempts, 2);
    assert_up_to_date(&db, &replica);
}

#[test]
fn a_reconciliation_writes_just_the_rows_that_differ_whether_they_fit_in_memory_or_not() {
    let folder = tempfile::tempdir().unwrap();
    let (db, replica) = (large_database(folder.path()), folder.path().join("replica.db"));
    run(&db, &replica).unwrap();
    for spoiled in [2, 15] {
        let mut outsider = rusqlite::Connection::open(&replica).unwrap();
        outsider.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false).unwrap();
        let spoil = outsider.transaction().unwrap();
        spoil.execute("UPDATE t SET v = 0 WHERE rowid <= ?", [spoiled]).unwrap();
        spoil.commit().unwrap();
        let events = resync(&db, &replica).unwrap();
        let counts = events.iter().find_map(|event| match event {
            Event::Reconciled { written, deleted, .. } => Some((*written, *deleted)),
            _ => None,
        });
        assert_eq!(counts, Some((spoiled as u64, 0)));
        assert_up_to_date(&db, &replica);
    }
}
