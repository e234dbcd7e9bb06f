//! What `verify`, `restore` and `serve` say of a backup's state.

use std::fs;

use mvcc_log_testkit::synthetic::{Growing, database_by_sqlite};

use crate::common::service::{LISTEN, Service};
use crate::common::{eventually, mvcc_log};

#[test]
fn an_empty_key_variable_gives_no_clear_archive() {
    let shop = Growing::shop(8);
    let archive = shop.folder.path().join("archive");
    let mut backup = mvcc_log!["backup", shop.db, archive];
    backup.0.env("MVCC_LOG_ARCHIVE_KEY", "");
    backup.fails(4, "is empty");
    assert!(!archive.exists());
}

#[test]
fn an_idle_database_is_known_up_to_the_present_only_while_its_backup_runs() {
    let shop = Growing::shop(8);
    let (archive, out) = (shop.folder.path().join("archive"), shop.folder.path().join("out.db"));
    let mut backup = mvcc_log!["backup", shop.db, archive, "--follow", "--lease", "2s"].spawn();
    eventually("the archive", || mvcc_log!["verify", archive].run().code == Some(0));
    let (verify, restore) = (
        |age: &str| mvcc_log!["verify", archive, "--max-age", age],
        |time: &str| mvcc_log!["restore", archive, out, "--dry-run", "--at", time],
    );
    verify("1ms").ok();
    restore("1ms ago").ok();
    restore("2099-01-01 00:00").fails(5, "the nearest time that it has");
    backup.stop();
    verify("1h").ok();
    verify("1ms").fails(1, "too long ago");
    restore("1ms ago").fails(5, "later than the archive is known");
    mvcc_log!["changes", archive, "--times", "--format", "text"].ok().prints(" before 20");
}

#[test]
fn health_and_the_exit_status_say_that_the_newest_commit_cannot_be_restored() {
    let folder = tempfile::tempdir().unwrap();
    let db = database_by_sqlite(folder.path(), "CREATE TABLE t(v); INSERT INTO t VALUES(1)");
    let mut bytes = fs::read(&db).unwrap();
    bytes[4096] = 0;
    fs::write(&db, bytes).unwrap();
    mvcc_log!["backup", db, folder.path().join("once")].fails(3, "page 2");

    let shop = Growing::shop(8);
    let mut log = shop.bytes.clone();
    log[shop.frames[3].start + 30] ^= 1;
    fs::write(&shop.log, log).unwrap();
    let config = format!("{LISTEN}[[database]]\npath = 'app.db'\nbackup = 'archive'");
    let service = Service::start(shop.folder.path(), &config, &[]);
    service.awaits_failure("app.db-log");
    assert_eq!(service.metric("up", &[]), Some(0.0));
    service.signal("TERM");
    service.exits(1);
}

#[test]
fn a_killed_restore_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let db = database_by_sqlite(
        folder.path(),
        "CREATE TABLE t(v); INSERT INTO t VALUES(randomblob(40000000))",
    );
    let (archive, out) = (folder.path().join("archive"), folder.path().join("out"));
    mvcc_log!["backup", db, archive].ok();
    let mut restore = mvcc_log!["restore", archive, out.join("app.db")].0.spawn().unwrap();
    let written = || {
        let counters = fs::read_to_string(format!("/proc/{}/io", restore.id())).unwrap();
        counters.split_whitespace().nth(3).unwrap().parse::<u64>().unwrap()
    };
    eventually("it to write", || written() > 1 << 20);
    restore.kill().and_then(|()| restore.wait()).unwrap();
    let names = Vec::from_iter(fs::read_dir(out).unwrap().map(|file| file.unwrap().file_name()));
    assert!(names.iter().all(|name| name == "app.db" || name == "app.db-log"), "{names:?}");
}

#[test]
fn a_closed_pipe_does_not_hide_a_damaged_archive() {
    let shop = Growing::shop(8);
    let prefix = shop.folder.path().join("backups");
    let (sound, damaged) = (prefix.join("a"), prefix.join("b"));
    mvcc_log!["backup", shop.db, sound].ok();
    mvcc_log!["backup", shop.db, damaged].ok();
    let unread = |command: &[&str]| {
        let mut invocation = mvcc_log![].args(command).arg(&prefix);
        invocation.0.stdout(std::io::pipe().unwrap().1);
        invocation
    };
    unread(&["verify"]).ok();
    for file in fs::read_dir(&damaged).unwrap().map(|file| file.unwrap().path()) {
        if file.extension() == Some("segment".as_ref()) {
            fs::write(file, "lost").unwrap();
        }
    }
    unread(&["verify"]).fails(3, "1 of 2 archives failed");
    unread(&["archive", "list"]).fails(3, "1 of 2 archives failed");
}
