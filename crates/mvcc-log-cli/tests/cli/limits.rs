//! The memory that a whole process needs for a large input, and the exit code at a limit.

use std::process::{Child, Stdio};
use std::time::Duration;

use mvcc_log_format::Value;
use mvcc_log_testkit::KEY_256;
use wait4::Wait4;

use crate::common::{Invocation, query};
use mvcc_log_testkit::synthetic::{Author, portable};

/// What 64 MiB leave beside the code of a debug build.
const MAX_DATA: u64 = 40 << 20;

/// 1 GiB of address space and 200 seconds of processor time: far above what is needed, far below what the input asks.
fn capped() -> Invocation {
    Invocation::limited("-v 1048576 -t 200")
}

/// A child starts with its parent's peak, so the input is made by another process, and this one stays small.
#[test]
#[ignore = "run by the test that measures"]
fn author_of_a_million_rows() {
    let Some(folder) = std::env::var_os("AUTHOR_IN") else { return };
    let mut author =
        Author::new(folder.as_ref(), std::env::var_os("MVCC_LOG_KEY").is_some(), portable());
    author.define_table("id INTEGER PRIMARY KEY, note TEXT");
    (1..=1_000_000)
        .for_each(|rowid| author.insert(rowid, &[Value::Null, Value::Text(&[b'x'; 80])]));
    author.end_transaction();
    (1..=1_000_000).step_by(9).for_each(|rowid| author.delete(rowid));
    author.end_transaction();
    assert!(std::fs::metadata(author.log).unwrap().len() > 90_000_000);
}

/// Watches a process to its end, and gives the most bytes of program code that it had mapped. For a debug build that is
/// 24 MiB or much more, by how the page cache happens to hold the file.
fn resident_code(child: &Child) -> u64 {
    let sample = || {
        std::thread::sleep(Duration::from_millis(5));
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssFile:"))?;
        line.split_whitespace().next()?.parse::<u64>().ok()
    };
    std::iter::from_fn(sample).max().unwrap_or(0) << 10
}

/// Runs alone in a process of its own, for the same reason.
#[test]
#[ignore = "run by the test that measures"]
fn meter_of_a_million_rows() {
    let Some(folder) = std::env::var_os("AUTHOR_IN").map(std::path::PathBuf::from) else { return };
    let key = std::env::var("MVCC_LOG_KEY").ok();
    for arguments in [
        &["verify", "app.db"][..],
        &["changes", "app.db"],
        &["changes", "app.db", "--before-images"],
        &["replicate", "app.db", "replica.db"],
    ] {
        let mut child = capped()
            .args(arguments)
            .key(key.as_deref())
            .0
            .current_dir(&folder)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let code = resident_code(&child);
        let ended = child.wait4().unwrap();
        assert!(
            ended.status.success() && ended.rusage.maxrss - code < MAX_DATA,
            "{arguments:?}: {ended:?}, of which {code} bytes are code"
        );
    }
    assert_eq!(
        query(&folder.join("replica.db"), "SELECT count(*) FROM t").as_deref(),
        Some("888888")
    );
}

fn a_million_rows(key: Option<&str>) {
    let folder = tempfile::tempdir().unwrap();
    for role in ["author_of_a_million_rows", "meter_of_a_million_rows"] {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child
            .args(["--ignored", role])
            .env("AUTHOR_IN", folder.path())
            .env_remove("MVCC_LOG_KEY")
            .envs(key.map(|key| ("MVCC_LOG_KEY", key)));
        let report = String::from_utf8(child.output().unwrap().stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}

#[test]
fn one_transaction_of_a_million_rows_needs_under_64_mib() {
    a_million_rows(None);
}

#[test]
fn one_encrypted_transaction_of_a_million_rows_needs_under_64_mib() {
    a_million_rows(Some(KEY_256));
}

#[test]
fn input_over_a_limit_is_exit_1() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.commit.set_meta("k", &"v".repeat(9 << 20));
    author.insert(1, &[Value::Null]);
    author.end_transaction();
    capped().arg("changes").arg(&author.log).fails(1, "metadata at offset 56 is over the limit");
}
