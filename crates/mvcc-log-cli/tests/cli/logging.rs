//! What goes to standard error with `-v` and `--log-format`.

use mvcc_log_testkit::{case, parse_events};

use crate::common::mvcc_log;
use mvcc_log_testkit::synthetic::Growing;

#[test]
fn each_v_tells_more_and_none_tells_a_value_or_a_key() {
    let encrypted = case("checkpoint", "aegis256");
    let values =
        mvcc_log!["changes", encrypted.db(), "--snapshot"].key(encrypted.key()).ok().events();
    let values =
        values.iter().filter_map(|event| event["row"].as_object()).flat_map(|row| row.values());
    let secrets: Vec<_> = values
        .filter_map(|value| value.as_str())
        .filter(|text| text.len() > 4)
        .chain(encrypted.key())
        .collect();
    assert!(secrets.len() > 1);
    for (flags, tells) in
        [(&[][..], [false, false]), (&["-v"], [true, false]), (&["-vv"], [true, true])]
    {
        let folder = tempfile::tempdir().unwrap();
        let replicate = mvcc_log!["replicate", encrypted.db(), folder.path().join("replica.db")];
        let log = replicate.args(flags).key(encrypted.key()).ok().stderr;
        assert_eq!(
            ["starting from a snapshot", "committed a batch"].map(|step| log.contains(step)),
            tells
        );
        assert_eq!(secrets.iter().find(|secret| log.contains(**secret)), None);
    }
}

#[test]
fn as_json_every_line_is_an_object_be_it_a_log_a_warning_or_an_error() {
    let source = Growing::shop(7);
    source.grow_to_byte(source.frames[7].start + 9);
    let changes = || mvcc_log!["changes", source.db, "--snapshot"];
    let logged = changes().args(&["-v", "--log-format", "json"]).ok();
    assert_eq!(logged.stdout, changes().ok().stdout);
    let lines = parse_events(logged.stderr.as_bytes());
    assert_eq!([&lines[0]["level"], &lines[0]["message"]], ["INFO", "starting from a snapshot"]);
    assert!(lines[0]["bytes"].is_u64() && lines[0]["timestamp"].is_string());
    assert!(lines[1]["message"].as_str().unwrap().starts_with("torn tail"));

    let failed = mvcc_log!["--log-format", "json", "verify", source.replica].run().exits(1);
    let [line] = &parse_events(failed.stderr.as_bytes())[..] else { panic!("{failed:?}") };
    assert_eq!(line["level"], "ERROR");
    assert!(line["message"].as_str().unwrap().contains("replica.db"));
}
