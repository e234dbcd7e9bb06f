//! Several replicators, threads and other hands on one replica.

use std::sync::Barrier;
use std::time::Duration;

use mvcc_log_cdc::Source;
use mvcc_log_replicate::{Address, ErrorKind, ReplicateOptions, SqliteTarget, replicate};
use mvcc_log_testkit::case;
use mvcc_log_testkit::synthetic::Growing;

use crate::common::{Call, Hooked, assert_up_to_date, run};

#[test]
fn replicators_that_create_a_replica_together_wait_for_each_other() {
    let (db, folder) = (case("shop", "portable").db(), tempfile::tempdir().unwrap());
    for round in 0..40 {
        let (replica, start) = (folder.path().join(format!("{round}.db")), Barrier::new(4));
        let race = || {
            start.wait();
            if let Err(error) = run(&db, &replica) {
                assert_eq!(error.kind(), ErrorKind::Fenced, "{error}");
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(race))));
        assert_up_to_date(&db, &replica);
    }
}

#[test]
fn a_replicator_that_was_overtaken_before_its_first_write_goes_on_from_the_new_position() {
    let source = Growing::shop(4);
    run(&source.db, &source.replica).unwrap();
    let mut reads = 0;
    let mut target = Hooked::new(&source.replica, |call| {
        reads += usize::from(call == Call::State);
        if (call, reads) == (Call::State, 1) {
            source.grow_to(6);
            run(&source.db, &source.replica).unwrap();
            source.grow_to(8);
        }
    });
    let summary =
        replicate(&Source::open(&source.db).unwrap(), &mut target, &ReplicateOptions::new(), drop);
    assert_eq!((summary.unwrap().transactions, reads), (2, 2));
    assert_up_to_date(&source.db, &source.replica);
}

#[test]
fn a_replica_that_is_deleted_between_two_batches_is_noticed() {
    let (source, mut options) = (Growing::shop(1), ReplicateOptions::new());
    crate::common::run(&source.db, &source.replica).unwrap();
    source.grow_to(8);
    options.batch_time = Duration::ZERO;
    let mut target = Hooked::new(&source.replica, |call| {
        if call == Call::Commit {
            std::fs::remove_file(&source.replica).unwrap();
        }
    });
    let error =
        replicate(&Source::open(&source.db).unwrap(), &mut target, &options, drop).unwrap_err();
    assert_eq!(error.cause(), "it was deleted while in use");
}

#[test]
fn a_target_goes_on_in_another_thread() {
    let source = Growing::shop(4);
    let (opened, options) = (Source::open(&source.db).unwrap(), ReplicateOptions::new());
    let targets = [
        Address::Sqlite(source.replica.clone()).target(),
        Box::new(SqliteTarget::new(&source.replica)),
    ];
    for (frames, mut target) in [6, 8].into_iter().zip(targets) {
        assert!(replicate(&opened, &mut *target, &options, drop).is_ok());
        // This leaves its connection open.
        target.state().unwrap();
        source.grow_to(frames);
        let go_on = || replicate(&opened, &mut *target, &options, drop).unwrap().transactions;
        assert_eq!(std::thread::scope(|scope| scope.spawn(go_on).join().unwrap()), 2);
    }
    assert_up_to_date(&source.db, &source.replica);
}
