//! How `changes --follow` ends. Following itself is tested in `mvcc-log-cdc`, and across checkpoints with the engine.

use mvcc_log_testkit::{Model, case};

use crate::common::mvcc_log;
use crate::synthetic::Growing;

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
fn a_follower_that_loses_its_history_is_exit_5() {
    let source = Growing::shop(4);
    let mut follower = mvcc_log!["changes", source.db, "--follow"].spawn();
    follower.read_until(|event| event["op"] == "insert");
    source.cut_to(0);
    follower.wait().exits(5).says("the database lacks commit");
}
