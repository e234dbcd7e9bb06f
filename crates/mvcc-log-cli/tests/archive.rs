//! `mvcc-log archive prune`, on the stored archive of `mvcc-log-archive`: four generations, with bases at 1 and 3.

use std::fs;
use std::process::Command;

use mvcc_log_testkit::parse_events;

const FIXTURE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../mvcc-log-archive/tests/fixtures/plain");

#[test]
fn prune_removes_only_what_its_options_allow() {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(FIXTURE).unwrap() {
        let name = entry.as_ref().unwrap().file_name();
        fs::copy(entry.unwrap().path(), folder.path().join(name)).unwrap();
    }
    let run = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mvcc-log"));
        command.args(arguments).arg(folder.path()).output().unwrap()
    };
    let removed = |options: &[&str]| {
        let output = run(&[&["archive", "prune", "--json"], options].concat());
        parse_events(&output.stdout)[0]["removed"].as_u64().unwrap()
    };
    let events = parse_events(&run(&["changes"]).stdout);
    let first = events.iter().find_map(|event| event["position"].as_str()).unwrap();

    assert_eq!(removed(&["--keep", "3"]), 0);
    assert_eq!(removed(&["--before", first]), 0);
    assert_eq!(removed(&["--dry-run"]), 2);
    assert_eq!(removed(&["--keep", "2"]), 2);
    assert_eq!(removed(&[]), 0);
    assert_eq!(run(&["verify"]).status.code(), Some(0));
    assert_eq!(run(&["archive", "prune", "--before", first]).status.code(), Some(5));
}
