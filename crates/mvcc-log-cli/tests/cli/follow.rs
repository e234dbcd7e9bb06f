//! How `changes --follow` ends. Following itself is tested in `mvcc-log-cdc`, and across checkpoints with the engine.

use mvcc_log_testkit::{Model, case};

use crate::common::{Invocation, mvcc_log};
use mvcc_log_testkit::synthetic::Growing;

#[test]
fn a_follower_prints_each_commit_at_once_and_ends_on_a_signal() {
    for (signal, options) in [("INT", &[][..]), ("TERM", &["--poll", "2"])] {
        let source = Growing::shop(0);
        let mut follower =
            mvcc_log!["changes", source.db, "--follow", "--snapshot"].args(options).spawn();
        follower.read_until(|_| true);
        for frame in &source.frames {
            // All but the last write leave a torn tail, which a follower does not mention.
            source.grow_to_byte(source.bytes.len().min(frame.end + 9));
            follower.read_until(|_| true);
        }
        follower.signal(signal);
        assert_eq!(follower.wait().exits(0).stderr, "");
        Model::of(&follower.events)
            .contents()
            .assert_is(&case("shop", "portable").expected(), signal);
    }
}

#[test]
fn a_follower_that_watches_its_input_ends_with_it() {
    let source = Growing::shop(4);
    mvcc_log!["changes", source.db, "--follow", "--watch-stdin"].with_input(b"ignored").exits(0);
    mvcc_log!["changes", "-", "--watch-stdin"].fails(2, "cannot go with a log on standard input");
}

#[test]
fn a_follower_that_loses_its_history_is_exit_5() {
    let source = Growing::shop(4);
    let mut follower = mvcc_log!["changes", source.db, "--follow"].spawn();
    follower.read_until(|event| event["op"] == "insert");
    source.cut_to(0);
    follower.wait().exits(5).says("the database lacks commit");
}

#[test]
fn a_follower_from_now_prints_only_later_commits() {
    let source = Growing::shop(5);
    let mut follower =
        mvcc_log!["changes", source.db, "--follow", "--from", "now", "--checkpoints"].spawn();
    follower.read_until(|event| event["op"] == "checkpoint");
    source.grow_to(8);
    (0..3).for_each(|_| follower.read_until(|_| true));
    follower.stop();
    let now = follower.events[0]["position"].as_str().unwrap();
    assert_eq!(follower.events[1..], mvcc_log!["changes", source.db, "--from", now].ok().events());
}

#[test]
fn a_database_that_is_removed_under_a_follower_is_exit_5_and_not_corrupt() {
    let source = Growing::shop(4);
    let mut follower = mvcc_log!["changes", source.db, "--follow"].spawn();
    follower.read_until(|event| event["op"] == "insert");
    std::fs::remove_file(&source.db).unwrap();
    follower.wait().exits(5).says("the database was removed while it was followed");
}

/// A user namespace has an inotify limit of its own, so no other process is affected. Where the system allows no such
/// namespace, only the second cause is tried: a folder whose path is too long to be watched.
#[cfg(target_os = "linux")]
#[test]
fn a_follower_that_has_to_poll_says_why_and_what_polling_costs() {
    let no_inotify = r#"unshare --map-root-user sh -c 'echo 0 >/proc/sys/user/max_inotify_instances && exec "$@"' sh"#;
    let long_path = r#"for _ in {1..21}; do mkdir "$2" && cd "$2"; done; ln "$1" log && exec"#;
    let bash = |script: String| {
        let mut shell = std::process::Command::new("bash");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_mvcc-log")]);
        shell
    };
    let has_namespaces = bash(format!("{no_inotify} true")).status().unwrap().success();
    let limited = (format!(r#"ln "$1" log && exec {no_inotify}"#), "fs.inotify.max_user_instances");
    for (setup, cause) in
        has_namespaces.then_some(limited).into_iter().chain([(long_path.into(), "too long")])
    {
        let source = Growing::shop(4);
        let mut shell = bash(format!(r#"{setup} "$0" changes log --follow"#));
        shell.arg(&source.log).arg("d".repeat(200)).current_dir(source.log.parent().unwrap());
        let mut follower = Invocation::of(shell).spawn();
        source.grow_to(8);
        (0..8).for_each(|_| follower.read_until(|_| true));
        follower.stop().says(cause).says("misses checkpoints");
    }
}

#[test]
fn both_conditions_of_a_single_writer_are_in_its_help() {
    mvcc_log!["changes", "--help"].ok().prints("never overlap").prints("outside MVCC mode");
}
