//! What is typed as a place is that place, or is refused with nothing made.

use std::fs;

use mvcc_log_testkit::synthetic::Growing;

use crate::common::{Invocation, query};

fn beside(source: &Growing, arguments: &[&str]) -> Invocation {
    let mut invocation = Invocation::new().args(arguments);
    invocation.0.current_dir(source.folder.path());
    invocation
}

#[test]
fn what_only_passes_for_a_path_is_refused_everywhere() {
    let source = Growing::shop(8);
    beside(&source, &["backup", "app.db", "kept"]).ok();
    let count_files = || fs::read_dir(source.folder.path()).unwrap().count();
    let before = count_files();
    let writing: [&[&str]; 4] = [
        &["backup", "app.db"],
        &["replicate", "app.db"],
        &["restore", "kept"],
        &["convert", "app.db"],
    ];
    let reading: [&[&str]; 4] = [
        &["changes"],
        &["archive", "list"],
        &["verify", "app.db", "--archive"],
        &["changes", "app.db", "--key-file"],
    ];
    for (place, cause) in [
        ("s3:/bucket/app", "without its ://"),
        ("s3//bucket", "without its ://"),
        ("postgres:/me:hunter2@127.0.0.1/db", "without its ://"),
        ("localhost:5432/db", "address"),
        ("host=127.0.0.1 password=hunter2", "address"),
        ("~/backups", "expanded its ~"),
        ("$PG_URL", "variable"),
        ("data/${TENANT}", "variable"),
        ("%DATA%", "variable"),
        ("data/s3://bucket", "middle of a path"),
        ("\"s3://bucket\"", "quote"),
        ("file:app2.db", "no prefix"),
        ("file://data/app2.db", "three slashes"),
    ] {
        for command in writing.iter().chain(&reading) {
            let refused = beside(&source, command).arg(place).fails(2, cause);
            assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
        }
    }
    for command in writing {
        beside(&source, command).arg("out.parquet").fails(2, "not a .parquet file");
        beside(&source, command).arg("./OUT.CSV").fails(2, "not a .csv file");
        beside(&source, command).arg("-").fails(2, "standard input");
    }
    assert_eq!(count_files(), before);
}

#[test]
fn a_file_url_an_odd_name_that_is_meant_and_what_exists_are_taken() {
    let source = Growing::shop(8);
    let folder = source.folder.path();
    let url = |name| format!("file://{}/{name}", folder.display());
    beside(&source, &["replicate", &url("app.db"), &url("my%20copy.db")]).ok();
    fs::rename(folder.join("my copy.db"), folder.join("old.parquet")).unwrap();
    for name in ["old.parquet", "at-14:05:30.db", "./a:b.db", "100%.db"] {
        beside(&source, &["replicate", "app.db", name]).ok();
        assert_eq!(query(&folder.join(name), "SELECT count(*) FROM orders").unwrap(), "2");
    }
    beside(&source, &["backup", "app.db", &url("s3:/bucket")]).ok();
    beside(&source, &["backup", "app.db", "s3:/bucket"]).ok();
    beside(&source, &["backup", "app.db", "s3:/another"]).fails(2, "without its ://");
}
