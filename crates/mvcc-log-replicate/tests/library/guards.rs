//! What is refused, with source and target untouched.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use mvcc_log_replicate::ErrorKind;
use mvcc_log_testkit::synthetic::Growing;

use crate::common::{compare, execute, resync, run};

fn files_in(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
}

#[track_caller]
fn assert_refused_as_the_sources(source: &Path, target: &Path) {
    let folder = source.parent().unwrap();
    let before = files_in(folder);
    for outcome in [run(source, target).map(drop), compare(source, target).map(drop)] {
        let error = outcome.expect_err(target.to_str().unwrap());
        assert_eq!(error.kind(), ErrorKind::Refused);
        assert!(error.to_string().contains("a file of the source"), "{error}");
    }
    assert!(files_in(folder) == before, "{target:?}");
}

#[test]
fn no_file_of_the_source_is_a_target_under_any_name() {
    let source = Growing::shop(8);
    let wal = source.db.with_extension("db-wal");
    let [soft, hard, dangling] =
        ["soft", "hard", "dangling"].map(|name| source.folder.path().join(name));
    symlink(&source.db, &soft).unwrap();
    fs::hard_link(&source.log, &hard).unwrap();
    symlink("app.db-wal", &dangling).unwrap();
    for target in [&wal, &dangling, &source.db, &source.log, &soft, &hard] {
        assert_refused_as_the_sources(&source.db, target);
    }
}

#[test]
fn nor_is_a_file_that_sqlite_keeps_beside_the_target() {
    for suffix in ["wal", "journal", "shm"] {
        let source = Growing::shop(8);
        let (log, link) = (
            source.replica.with_extension(format!("db-{suffix}")),
            source.db.with_file_name("link"),
        );
        fs::rename(&source.log, &log).unwrap();
        symlink(&source.replica, &link).unwrap();
        assert_refused_as_the_sources(&log, &source.replica);
        assert_refused_as_the_sources(&log, &link);
    }
}

#[test]
fn a_target_with_other_data_is_refused_untouched() {
    let source = Growing::shop(8);
    let [text, turso] = ["notes.txt", "other.db"].map(|name| source.folder.path().join(name));
    execute(&source.replica, "CREATE TABLE mine(x)");
    fs::write(&text, "not a database, though long enough to have a header. ".repeat(9)).unwrap();
    fs::copy(&source.db, &turso).unwrap();
    for target in [&source.replica, &text, &turso] {
        let bytes = fs::read(target).unwrap();
        let error = resync(&source.db, target).unwrap_err();
        assert_eq!((error.kind(), error.target()), (ErrorKind::Refused, target.to_str()));
        assert!(error.to_string().contains("holds other data"), "{error}");
        assert!(fs::read(target).unwrap() == bytes);
    }
}
