//! A target knows its source, and takes another only on proof.

use std::fs;
use std::path::{Path, PathBuf};

use mvcc_log_cdc::ErrorKind::Diverged;
use mvcc_log_replicate::{ErrorKind, Event, Remedy, ReplicateError, ReplicateOptions};
use mvcc_log_testkit::synthetic::{Growing, database_by_sqlite};
use mvcc_log_testkit::{Contents, case};

use crate::common::{assert_up_to_date, compare, resync, run, run_with, state};

/// A database that is checkpointed beyond the first frames of `shop`, as if a checkpoint had been missed.
fn another_tenant(folder: &Path) -> PathBuf {
    case("checkpoint", "portable").copy_to(folder)
}

fn named(name: &str) -> ReplicateOptions {
    let mut options = ReplicateOptions::new();
    options.source_name = Some(name.into());
    options
}

fn source_of(replica: &Path) -> PathBuf {
    state(replica).origin.unwrap().database.unwrap().into()
}

#[track_caller]
fn assert_is_another<T: std::fmt::Debug>(outcome: Result<T, ReplicateError>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Source(Diverged), "{error}");
    assert_eq!(error.remedy(), Some(&Remedy::SameSourceOrResync));
}

#[test]
fn another_source_is_not_taken_for_a_gap() {
    let (source, folder) = (Growing::shop(2), tempfile::tempdir().unwrap());
    let other = another_tenant(folder.path());
    run(&source.db, &source.replica).unwrap();
    let bytes = fs::read(&source.replica).unwrap();
    let mut single_writer = ReplicateOptions::new();
    single_writer.stream.single_writer = true;
    for options in [ReplicateOptions::new(), single_writer, named("new")] {
        assert_is_another(run_with(&other, &source.replica, &options));
    }
    assert_is_another(compare(&other, &source.replica));
    assert!(fs::read(&source.replica).unwrap() == bytes);
    resync(&other, &source.replica).unwrap();
    assert_eq!(source_of(&source.replica), other.canonicalize().unwrap());
}

#[test]
fn a_moved_database_is_adopted_with_nothing_to_apply_and_a_log_changes_nothing() {
    let (source, folder) = (Growing::shop(8), tempfile::tempdir().unwrap());
    run(&source.db, &source.replica).unwrap();
    let moved = case("shop", "portable").copy_to(folder.path()).canonicalize().unwrap();
    for source_path in [&moved, &source.log] {
        run(source_path, &source.replica).unwrap();
        assert_eq!(source_of(&source.replica), moved);
    }
}

#[test]
fn a_name_outranks_the_path() {
    let (source, folder) = (Growing::shop(2), tempfile::tempdir().unwrap());
    run_with(&source.db, &source.replica, &named("acme")).unwrap();
    another_tenant(source.folder.path());
    assert_is_another(run_with(&source.db, &source.replica, &named("globex")));
    assert_is_another(run(&source.db, &source.replica));
    let events = run_with(&another_tenant(folder.path()), &source.replica, &named("acme")).unwrap();
    assert!(matches!(events[0], Event::Gap { .. }), "{events:?}");
    Contents::of_sqlite(&source.replica)
        .assert_is(&case("checkpoint", "portable").expected(), "after the gap");
}

#[test]
fn equal_contents_prove_a_move_only_once_the_old_file_is_gone() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [db, twin] =
        [&first, &second].map(|folder| database_by_sqlite(folder.path(), "CREATE TABLE t(v)"));
    let replica = first.path().join("replica.db");
    run(&db, &replica).unwrap();
    assert_is_another(run(&twin, &replica));
    fs::remove_file(db).unwrap();
    run(&twin, &replica).unwrap();
    assert_up_to_date(&twin, &replica);
}

#[test]
fn another_file_at_the_path_is_taken_only_on_proof() {
    let (source, folder) = (Growing::shop(2), tempfile::tempdir().unwrap());
    run(&source.db, &source.replica).unwrap();
    let move_in = |db: PathBuf| {
        fs::rename(db.with_extension("db-log"), &source.log).unwrap();
        fs::rename(db, &source.db).unwrap();
    };
    move_in(case("shop", "portable").copy_to(folder.path()));
    run(&source.db, &source.replica).unwrap();
    assert_up_to_date(&source.db, &source.replica);

    move_in(another_tenant(folder.path()));
    let bytes = fs::read(&source.replica).unwrap();
    let error = run(&source.db, &source.replica).unwrap_err();
    assert!(error.cause().contains("another file"), "{error}");
    assert_is_another(Err::<(), _>(error));
    assert!(fs::read(&source.replica).unwrap() == bytes);
    resync(&source.db, &source.replica).unwrap();
    run(&source.db, &source.replica).unwrap();
    assert_up_to_date(&source.db, &source.replica);
}

#[test]
fn a_file_that_is_written_over_has_to_fit_the_schemas_history() {
    let first = "CREATE TABLE users(a); CREATE TABLE orders(b);";
    let after = |sql| format!("{first}{sql}");
    for (sql, is_same) in [
        (after(""), true),
        (after("DROP TABLE orders; CREATE TABLE notes(c); ALTER TABLE users ADD d"), true),
        (after("ALTER TABLE users RENAME TO u; ALTER TABLE orders RENAME TO o"), true),
        ("CREATE TABLE notes(c)".into(), false),
        ("CREATE TABLE users(a); CREATE TABLE notes(c)".into(), false),
        ("CREATE TABLE users(z); CREATE TABLE orders(b)".into(), false),
        ("CREATE TABLE notes(c); PRAGMA schema_version = 99".into(), false),
    ] {
        let [home, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let meta = |boundary| {
            format!(
                "CREATE TABLE __turso_internal_mvcc_meta(k TEXT, v INTEGER NOT NULL);
                 INSERT INTO __turso_internal_mvcc_meta VALUES('persistent_tx_ts_max', {boundary});"
            )
        };
        let db = database_by_sqlite(home.path(), &(meta(5) + first));
        let replica = home.path().join("replica.db");
        run(&db, &replica).unwrap();
        let bytes = fs::read(&replica).unwrap();
        fs::copy(database_by_sqlite(elsewhere.path(), &(meta(9) + &sql)), &db).unwrap();
        match run(&db, &replica) {
            Ok(events) if is_same => assert!(matches!(events[0], Event::Gap { .. }), "{events:?}"),
            outcome => {
                assert!(!is_same, "{sql}: {outcome:?}");
                assert_is_another(outcome);
                assert!(fs::read(&replica).unwrap() == bytes, "{sql}");
            }
        }
    }
}
