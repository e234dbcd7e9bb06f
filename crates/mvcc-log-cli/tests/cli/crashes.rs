//! Kills, a full disk and a locked target: the replica is always in a state that the source had.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mvcc_log_cdc::{Source, StreamOptions};
use mvcc_log_format::{ObjectKind, TableId, Value};
use mvcc_log_replicate::{ReplicateOptions, SqliteTarget, replicate};
use mvcc_log_testkit::{Contents, Model, wait};

use crate::common::{Invocation, eventually, mvcc_log, query};
use mvcc_log_testkit::synthetic::{Author, Growing, database_by_sqlite, portable};

/// A snapshot of some size, then transactions that move rows, among them some that add columns and indexes.
fn busy_source(folder: &Path) -> PathBuf {
    let mut author = Author::new(folder, false, portable());
    std::fs::remove_file(author.db()).unwrap();
    let rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1500) INSERT INTO t SELECT i, hex(zeroblob(40)) FROM n";
    database_by_sqlite(
        folder,
        &format!("CREATE TABLE first(x); CREATE TABLE t (v, padding); {rows}"),
    );
    let mut columns = "v, padding".to_owned();
    for step in 0..60 {
        if step % 5 == 0 {
            columns += &format!(", c{step} DEFAULT {step}");
            author.define_table(&columns);
            author.define(
                ObjectKind::Index,
                &format!("i{step}"),
                TableId::new(-10 - step).unwrap(),
                Some(&format!("CREATE INDEX i{step} ON t (v)")),
            );
        }
        for rowid in i64::from(step) * 10 + 1..=i64::from(step) * 10 + 10 {
            author.delete(rowid);
            author.insert(rowid + 10_000, &[Value::Integer(rowid), Value::Null]);
        }
        author.end_transaction();
    }
    author.db()
}

/// The source's contents at each of its positions.
fn states(db: &Path) -> HashMap<String, Contents> {
    let (events, mut model) =
        (crate::common::replayed(|| mvcc_log!["changes", db]), Model::default());
    let after = |transaction| {
        model.fold(transaction);
        (model.positions.last().unwrap().clone(), model.contents())
    };
    events.split_inclusive(|event| event["op"] == "commit").map(after).collect()
}

/// Returns the replica's position.
fn check(replica: &Path, states: &HashMap<String, Contents>) -> Option<String> {
    let position = query(replica, "SELECT position FROM _mvcc_log_state");
    if replica.exists() {
        let held = Contents::of_sqlite(replica);
        assert!(
            &held == position.as_ref().map_or(&Contents::default(), |position| &states[position]),
            "at {position:?}"
        );
    }
    position
}

/// The process that the next test kills. It commits after every transaction, so that kills meet commits too.
#[test]
#[ignore = "run by the test that kills it"]
fn replicator_to_kill() {
    let Some(db) = std::env::var_os("REPLICATE_FROM").map(PathBuf::from) else { return };
    let mut options = ReplicateOptions::new();
    (options.batch_time, options.stream) = (Duration::ZERO, StreamOptions::new());
    let (source, mut target) =
        (Source::open(&db).unwrap(), SqliteTarget::new(db.with_file_name("replica.db")));
    // A first load is one transaction, so it ends early and leaves the others for the kills.
    if mvcc_log_replicate::Target::state(&mut target).unwrap().is_none() {
        let mut first = options.clone();
        first.stream.until = Some(std::env::var("FIRST_COMMIT").unwrap().parse().unwrap());
        replicate(&source, &mut target, &first, drop).unwrap();
    }
    assert!(replicate(&source, &mut target, &options, drop).unwrap().position.is_some());
}

#[test]
fn two_hundred_kills_lose_and_double_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (db, replica) = (busy_source(folder.path()), folder.path().join("replica.db"));
    let states = states(&db);
    let events = mvcc_log!["changes", db].ok().events();
    let first = events.iter().find_map(|event| event["position"].as_str()).unwrap();
    let start = || {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child
            .args(["--ignored", "replicator_to_kill"])
            .env("REPLICATE_FROM", &db)
            .env("FIRST_COMMIT", first)
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };

    assert!(start().wait().unwrap().success());
    let end = check(&replica, &states);
    let files =
        ["db", "db-journal", "db-wal", "db-shm"].map(|extension| replica.with_extension(extension));

    let (mut rng, mut kills, mut stops) =
        (fastrand::Rng::with_seed(5), 0, std::collections::HashSet::new());
    let mut position = end.clone();
    while kills < 200 {
        if position == end {
            files.iter().for_each(|file| drop(std::fs::remove_file(file)));
        }
        // A first load is over after a few changes.
        let changes = if position == end { rng.usize(1..8) } else { rng.usize(1..30) };
        let mut child = start();
        wait::file_changes(&files, changes, || child.try_wait().unwrap().is_some());
        child.kill().unwrap();
        match child.wait().unwrap().code() {
            None => kills += 1,
            Some(code) => assert_eq!(code, 0),
        }
        position = check(&replica, &states);
        stops.insert(position.clone());
    }
    assert!(
        stops.contains(&None) && stops.len() > 10,
        "the kills met too few moments: {}",
        stops.len()
    );
    mvcc_log!["replicate", db, replica].ok();
    assert_eq!(check(&replica, &states), end);
}

#[test]
fn a_full_disk_stops_cleanly_and_the_next_run_finishes() {
    let folder = tempfile::tempdir().unwrap();
    let (db, replica) = (busy_source(folder.path()), folder.path().join("replica.db"));
    let states = states(&db);
    let events = mvcc_log!["changes", db].ok().events();
    let middle = events.iter().filter_map(|event| event["position"].as_str()).nth(20).unwrap();
    for expected in [None, Some(middle)] {
        for kibibytes in [1, 40, 100] {
            Invocation::limited(&format!("-f {kibibytes}"))
                .arg("replicate")
                .arg(&db)
                .arg(&replica)
                .fails(1, "free space");
            assert_eq!(check(&replica, &states).as_deref(), expected);
        }
        mvcc_log!["replicate", db, replica, "--until", middle].ok();
    }
    mvcc_log!["replicate", db, replica].ok();
    assert_eq!(check(&replica, &states).as_deref(), events.last().unwrap()["position"].as_str());
}

#[test]
fn a_locked_target_is_an_error_for_one_run_and_a_wait_for_a_follower() {
    let source = Growing::shop(4);
    mvcc_log!["replicate", source.db, source.replica].ok();
    let holder = rusqlite::Connection::open(&source.replica).unwrap();
    holder.execute_batch("BEGIN EXCLUSIVE").unwrap();
    source.grow_to(8);
    let mut follower = mvcc_log!["replicate", source.db, source.replica, "--follow"].spawn();
    mvcc_log!["replicate", source.db, source.replica].fails(1, "write lock");
    drop(holder);
    eventually("the follower", || {
        query(&source.replica, "SELECT * FROM pragma_user_version").as_deref() == Some("7")
    });
    follower.stop();
    mvcc_log!["diff", source.db, source.replica].ok().prints("up to date");
}
