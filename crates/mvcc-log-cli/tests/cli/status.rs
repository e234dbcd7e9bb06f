//! `status --check`, the errors that it shows, and replicas that can only be read.

use std::fs;

use mvcc_log_testkit::case;
use mvcc_log_testkit::synthetic::Growing;

use crate::common::{Invocation, eventually, execute, mvcc_log};

#[test]
fn a_missing_source_and_a_missing_key_are_recorded_until_a_run_succeeds() {
    let (folder, case) = (tempfile::tempdir().unwrap(), case("chunks", "aes256gcm"));
    let (db, replica) = (case.copy_to(folder.path()), folder.path().join("replica.db"));
    let mend = || {
        mvcc_log!["replicate", db, replica].key(case.key()).ok();
        mvcc_log!["status", replica, "--check"].ok();
    };
    mvcc_log!["status", replica, "--check"].fails(1, "no replica yet");
    mend();
    for (source, key, code, words) in [
        (folder.path().join("gone.db"), case.key(), 1, "gone.db"),
        (db.clone(), None, 4, "key"),
        (db.clone(), Some("no hex"), 4, "not a key"),
    ] {
        mvcc_log!["replicate", source, replica].key(key).fails(code, words);
        mvcc_log!["status", replica].ok().prints(words);
        mvcc_log!["status", replica, "--check"].fails(1, "its last run failed").says(words);
        mend();
    }
}

#[test]
fn a_database_in_the_place_of_the_target_is_not_opened_to_record_an_error() {
    let source = Growing::shop(8);
    let wal = source.db.with_extension("db-wal");
    fs::write(&wal, [7; 100]).unwrap();
    mvcc_log!["replicate", source.replica, source.db].fails(1, "replica.db");
    assert_eq!(fs::read(wal).unwrap(), [7; 100]);
    assert!(!source.db.with_extension("db-shm").exists());
}

#[test]
fn lag_and_a_gap_fail_the_check() {
    let source = Growing::shop(4);
    let check = |lag| {
        mvcc_log!["status", source.replica, "--source", source.db, "--check", "--max-lag", lag]
    };
    mvcc_log!["replicate", source.db, source.replica].ok();
    execute(&source.replica, "UPDATE _mvcc_log_state SET updated_at = updated_at - 3600");
    check("1s").ok();
    source.grow_to(8);
    check("2h").ok();
    check("30m").fails(1, "its lag is 3").prints("behind by 4 transactions");
    mvcc_log!["status", source.replica, "--check", "--max-lag", "2h"].fails(1, "give --source");

    case("checkpoint", "portable").copy_to(source.folder.path());
    check("2h").fails(1, "gap");
}

#[test]
fn a_follower_reports_while_idle_and_is_missed_once_it_is_dead() {
    let source = Growing::shop(8);
    let reported_at = || {
        let status = mvcc_log!["status", source.replica, "--json"].run();
        (status.code == Some(0)).then(|| status.json()["follower"]["reported_at"].as_u64())?
    };
    let follower = mvcc_log!["replicate", source.db, source.replica, "--follow"].spawn();
    eventually("a report", || reported_at().is_some());
    let first = reported_at();
    eventually("another report", || reported_at() > first);
    mvcc_log!["status", source.replica, "--check", "--max-lag", "1m"].ok().prints("follower");
    assert!(follower.kill());

    let an_hour_ago = reported_at().unwrap() - 3600;
    execute(&source.replica, &format!("UPDATE _mvcc_log_heartbeat SET latest = '{an_hour_ago}+5'"));
    mvcc_log!["status", source.replica, "--check"].fails(1, "stopped reporting");
    mvcc_log!["replicate", source.db, source.replica].ok();
    assert_eq!(reported_at(), None);
    mvcc_log!["status", source.replica, "--check"].ok();
}

#[test]
fn a_follower_records_that_its_source_was_rewound() {
    let source = Growing::shop(8);
    mvcc_log!["replicate", source.db, source.replica].ok();
    source.cut_to(6);
    mvcc_log!["replicate", source.db, source.replica, "--follow"].run().exits(5);
    mvcc_log!["status", source.replica, "--check"].fails(1, "its last run failed");
}

#[cfg(target_os = "linux")]
#[test]
fn status_and_diff_read_a_replica_where_nothing_can_be_written() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    let source = Growing::shop(8);
    mvcc_log!["replicate", source.db, source.replica].ok();
    let reader = || match source.db.metadata().unwrap().uid() {
        // Modes bind root only once it has given up this capability.
        0 => Invocation::of(std::process::Command::new("setpriv"))
            .args(&["--bounding-set=-dac_override", "--inh-caps=-dac_override"])
            .arg(env!("CARGO_BIN_EXE_mvcc-log")),
        _ => Invocation::new(),
    };
    let writer = rusqlite::Connection::open(&source.replica).unwrap();
    for (parts, code) in [(&["db"][..], 0), (&["db", "db-wal"], 1)] {
        let folder = source.folder.path().join(format!("50% read only? #{code}"));
        let set_mode =
            |path: &_, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
        fs::create_dir(&folder).unwrap();
        if code == 1 {
            writer.execute_batch("DELETE FROM orders").unwrap();
        }
        let replica = folder.join("replica.db");
        for part in parts {
            fs::copy(source.replica.with_extension(part), replica.with_extension(part)).unwrap();
            set_mode(&replica.with_extension(part), 0o444);
        }
        set_mode(&folder, 0o555);
        reader().arg("status").arg(&replica).arg("--check").ok().prints("position");
        reader()
            .arg("diff")
            .arg(&source.db)
            .arg(&replica)
            .run()
            .exits(code)
            .prints("the source as of");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), parts.len());
        set_mode(&folder, 0o755);
    }
}
