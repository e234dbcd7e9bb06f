//! Every write, sync and cut of a workload fails in turn.

use std::collections::BTreeSet;
use std::sync::Barrier;

use mvcc_log_cdc::Start;

use crate::faulty_io::FaultyIo;
use crate::support::*;

#[derive(Debug, Clone, Copy)]
struct Trial {
    /// How many operations in a row fail.
    length: usize,
    is_archived: bool,
    ends_in_power_cut: bool,
}

#[test]
fn one_failure_loses_nothing() {
    sweep(Trial { length: 1, is_archived: true, ends_in_power_cut: false });
}

#[test]
fn one_failure_and_a_power_cut_lose_nothing() {
    sweep(Trial { length: 1, is_archived: true, ends_in_power_cut: true });
}

#[test]
fn a_run_of_failures_loses_nothing() {
    sweep(Trial { length: 3, is_archived: true, ends_in_power_cut: false });
}

#[test]
fn a_dead_disk_and_a_power_cut_lose_nothing() {
    sweep(Trial { length: 1000, is_archived: true, ends_in_power_cut: true });
}

#[test]
fn failures_without_an_archive_lose_nothing() {
    sweep(Trial { length: 1, is_archived: false, ends_in_power_cut: true });
}

/// One thread writes and syncs the frames of a group, so its failure is the others' too.
#[test]
fn a_failure_in_a_group_commit_loses_nothing() {
    for first in 0..30 {
        let (site, io) = (Site::new(), FaultyIo::new());
        let database = site.archived().io(io.clone()).open(&site.database).unwrap();
        database.connect().unwrap().execute(CREATE).unwrap();
        io.fail(first..first + 1);
        let together = Barrier::new(4);
        let commit_some = |thread: i64| {
            let connection = database.connect().unwrap();
            let commit = |&id: &i64| {
                let began = connection.execute(format!("BEGIN CONCURRENT; {}", insert_sql(id)));
                together.wait();
                let result = began.and_then(|()| connection.execute("COMMIT"));
                result.inspect_err(|_| drop(connection.execute("ROLLBACK"))).is_ok()
            };
            (thread * 100..).take(8).filter(commit).collect::<Vec<_>>()
        };
        let acknowledged = std::thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || commit_some(thread)));
            threads.map(|thread| thread.join().unwrap()).concat()
        });
        drop(database);
        io.cut_power();
        assert_eq!(io.failed().len(), 1);
        let stored = stored_ids(&site.connect());
        assert!(acknowledged.iter().all(|id| stored.contains(id)), "operation {first}");
        let mut history = site.history(Start::Snapshot).unwrap().ids;
        history.sort_unstable();
        assert_eq!(history, stored, "operation {first}");
    }
}

fn sweep(trial: Trial) {
    let failed: Vec<String> = (0..).map_while(|first| run(trial, first)).collect();
    println!("{trial:?}: {} runs", failed.len());
    let kinds: BTreeSet<&str> = failed.iter().map(String::as_str).collect();
    for file in ["db", "db-log", "db-wal"] {
        assert!(
            kinds.contains(&*format!("write {file}")) && kinds.contains(&*format!("sync {file}"))
        );
    }
    assert!(kinds.contains("cut db-log"));
}

/// Returns the first operation that failed; `None` if the workload has no operation of that number.
fn run(trial: Trial, first: usize) -> Option<String> {
    let (site, io) = (Site::new(), FaultyIo::new());
    let options = if trial.is_archived { site.archived() } else { site.options() };
    let connection =
        options.clone().io(io.clone()).open(&site.database).unwrap().connect().unwrap();
    // The first checkpoint gives the table another id, and the second does not.
    connection.execute(format!("CREATE TABLE gone(v); DROP TABLE gone; {CREATE}")).unwrap();
    io.fail(first..first + trial.length);
    let mut acknowledged = Vec::new();
    for id in 1..=5 {
        let begin = if id % 2 == 0 { "BEGIN CONCURRENT" } else { "BEGIN" };
        match connection.execute(format!("{begin}; {}; COMMIT", insert_sql(id))) {
            Ok(()) => acknowledged.push(id),
            Err(_) => drop(connection.execute("ROLLBACK")),
        }
        if id % 2 == 0 {
            let _ = connection.execute(CHECKPOINT);
        }
    }
    drop(connection);
    if trial.ends_in_power_cut {
        io.cut_power();
    }

    let failed = io.failed().into_iter().next()?;
    let context = format!("{trial:?}, operation {first}: {failed}");
    let connection = options.open(&site.database).expect(&context).connect().unwrap();
    insert_with_checkpoints(&connection, 6..=7);
    let stored = stored_ids(&connection);
    assert!(acknowledged.iter().all(|id| stored.contains(id)), "{context}: {stored:?}");
    if (trial.length, &*failed) == (1, "write db-log") {
        assert!(acknowledged.len() >= 4, "{context}: one failed write costs one commit at most");
    }
    if trial.is_archived {
        let history = site.history(Start::Snapshot).expect(&context);
        assert_eq!((&history.ids, history.from_snapshot), (&stored, 0), "{context}");
    }
    drop(connection);
    assert_eq!(stored_ids(&site.stock()), stored, "{context}");
    Some(failed)
}
