//! Stops, failures, kills and races.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::process::{Command, Stdio};
use std::time::Duration;

use mvcc_log_ledger::{
    Error, MigrateOptions, Migration, Outcome, Progress, Shape, Submission, migrate,
};
use mvcc_log_testkit::wait;
use rusqlite::Connection;

use crate::store::{Row, Store, commit, new_sequence, rows, wide_table_without_key};

fn in_steps_of(rows: usize) -> MigrateOptions {
    let mut options = MigrateOptions::default();
    options.rows_per_step = rows;
    options
}

fn assert_resumes(store: &Store, rows: &[Row]) {
    let left = store.check();
    assert_eq!((left.wide_rows + left.narrow_rows, left.corrupt), (rows.len() as u64, vec![]));
    store.assert_replays(rows);
    assert_eq!(store.migrate().moved, left.wide_rows);
    assert_eq!(store.check().shape, Shape::Narrow);
    store.assert_replays(rows);
}

#[test]
fn a_stop_after_each_step() {
    let rows = rows(10);
    for moved in [0, 3, 6, 9, 10] {
        let store = Store::wide(&rows);
        let report = migrate(&store.path, None, &in_steps_of(3), |progress| {
            if progress.done < moved { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
        .unwrap();
        assert_eq!((report.finished, report.moved), (false, moved));
        assert_resumes(&store, &rows);
    }
}

#[test]
fn a_failure_at_each_row_inside_a_step() {
    let rows = rows(9);
    for failing in 0..9 {
        let mut store = Store::wide(&rows);
        let other = Row::with(1, "0", "switches");
        new_sequence(store.commit(&other.submission()));
        store.sql(&format!(
            "CREATE TEMP TRIGGER fail AFTER DELETE ON idempotency_wide
             WHEN (SELECT count(*) FROM idempotency_wide) = 8 - {failing}
             BEGIN SELECT RAISE(FAIL, 'interrupted'); END"
        ));
        let mut migration = Migration::new(&store.ledger()).rows_per_step(3);
        while let Ok(pause) = migration.step(&mut store.db) {
            assert!(pause.is_some(), "the trigger must fire");
        }
        assert_eq!(migration.report().moved, failing / 3 * 3);
        store.assert_replays(&rows);

        store.sql("DROP TRIGGER fail");
        while migration.step(&mut store.db).unwrap().is_some() {}
        assert_eq!(migration.report().moved, 9);
        assert_resumes(&store, &[&rows[..], &[other]].concat());
    }
}

/// Runs itself as the process to be killed.
#[test]
fn a_kill_at_any_moment() {
    const VICTIM: &str = "LEDGER_TEST_VICTIM";
    if let Some(path) = std::env::var_os(VICTIM) {
        // Two steps at most, so that rows are left for every kill, however late it comes.
        let tell = |progress: Progress| {
            eprintln!("step");
            if progress.done < 30 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        migrate(path, None, &in_steps_of(15), tell).unwrap();
        return;
    }
    let rows = rows(300);
    let mut random = fastrand::Rng::with_seed(9);
    for mode in ["delete", "wal"] {
        let store = Store::wide(&rows).journal(mode);
        let files =
            ["db", "db-journal", "db-wal"].map(|extension| store.path.with_extension(extension));
        for _ in 0..8 {
            let mut victim = Command::new(std::env::current_exe().unwrap())
                .args(["interruption::a_kill_at_any_moment", "--exact", "--nocapture"])
                .env(VICTIM, &store.path)
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap();
            let mut said = BufReader::new(victim.stderr.take().unwrap()).lines();
            assert_eq!(said.next().unwrap().unwrap(), "step");
            wait::file_changes(&files, random.usize(..8), || victim.try_wait().unwrap().is_some());
            victim.kill().unwrap();
            victim.wait().unwrap();
            let left = store.check();
            assert_eq!((left.wide_rows + left.narrow_rows, left.corrupt), (300, vec![]));
        }
        assert_resumes(&store, &rows);
    }
}

#[test]
fn two_migrators_and_two_racing_writers() {
    let rows = rows(240);
    for mode in ["delete", "wal"] {
        let store = Store::wide(&rows).journal(mode);
        let (path, ledger) = (&store.path, store.ledger());
        let migrator = || migrate(path, None, &in_steps_of(8), |_| ControlFlow::Continue(()));
        let writer = || {
            let db = Connection::open(path).unwrap();
            db.busy_timeout(Duration::from_secs(60)).unwrap();
            let mut won = Vec::new();
            for old in rows.iter().step_by(6) {
                let answer = ledger.lookup(&db, &old.submission()).unwrap();
                assert!(matches!(answer, Outcome::Replay(_)), "{answer:?}");
                let contested = Submission::new(&rows[239].binding, &old.operation, "digest");
                match commit(&db, &ledger, &contested).unwrap() {
                    Outcome::New(record) => won.push(record.sequence()),
                    other => assert!(matches!(other, Outcome::Replay(_)), "{other:?}"),
                }
            }
            won
        };
        std::thread::scope(|threads| {
            let migrators = [threads.spawn(migrator), threads.spawn(migrator)];
            let writers = [threads.spawn(writer), threads.spawn(writer)];
            let mut won = writers.map(|writer| writer.join().unwrap()).concat();
            won.sort_unstable();
            assert_eq!(won, Vec::from_iter(241..=280));
            let [first, second] = migrators.map(|migrator| migrator.join().unwrap().unwrap());
            assert_eq!(first.moved + second.moved, 240);
        });
        assert_eq!(store.check().narrow_rows, 280);
        store.assert_replays(&rows);
    }
}

#[test]
fn a_writer_on_an_old_snapshot_is_refused() {
    let store = Store::wide(&rows(3)).journal("wal");
    let ledger = store.ledger();
    store.sql("BEGIN");
    store.assert_replays(&rows(3));
    store.migrate();
    store.assert_replays(&rows(3));
    assert!(matches!(ledger.commit(&store.db, &Row::new(4).submission()), Err(Error::Busy)));
    store.sql("ROLLBACK");
    new_sequence(store.commit(&Row::new(4).submission()));
}

#[test]
fn a_lock_that_is_never_released_ends_in_busy() {
    for holder in ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN; SELECT 1 FROM checkpoint LIMIT 0"]
    {
        let store = Store::wide(&rows(3));
        store.sql(holder);
        let mut options = MigrateOptions::default();
        options.busy_timeout = Duration::from_millis(30);
        let result = migrate(&store.path, None, &options, |_| ControlFlow::Continue(()));
        assert!(matches!(result, Err(Error::Busy)), "{holder}: {result:?}");
        store.sql("ROLLBACK");
        assert_resumes(&store, &rows(3));
    }
}

#[test]
fn a_vacuum_between_steps_hides_no_row() {
    let mut store = Store::declared_as(&wide_table_without_key(), &rows(20));
    let mut migration = Migration::new(&store.ledger()).rows_per_step(3);
    while migration.step(&mut store.db).unwrap().is_some() {
        store.sql("VACUUM");
    }
    assert_eq!(migration.report().moved, 20);
    assert_resumes(&store, &rows(20));
}
