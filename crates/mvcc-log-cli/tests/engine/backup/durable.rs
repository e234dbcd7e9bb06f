//! Commits that return only once the archive has them.

use rustix::process::Signal;

use super::application::{CHECKPOINT, STOCK, Site, TABLE, inserts};
use crate::common::eventually;

#[test]
#[ignore = "needs the engine"]
fn a_commit_that_returned_is_in_the_archive_whatever_the_interval() {
    let site = Site::new(STOCK);
    for id in 1..=3 {
        let mut application = site.start_with(&["--durable", "--interval", "1h"]);
        application.run(&format!("{TABLE}{}{CHECKPOINT}{}", inserts([-id]), inserts([id])));
        application.signal(Signal::KILL);
        application.end();
        assert_eq!(site.restore(&[]).engine.contents().tables["t"].len() as i64, 2 * id);
    }
    site.assert_whole();
}

#[test]
#[ignore = "needs the engine"]
fn an_application_that_does_not_sync_is_ended_with_the_cause() {
    for (level, waits) in [("OFF", false), ("NORMAL", true)] {
        let site = Site::new(STOCK);
        let mut application = site.start_with(&["--durable"]);
        application.run(TABLE);
        application.try_run(&format!("PRAGMA synchronous = {level}\n{}", inserts([1])));
        eventually("the end", || !waits || application.has_ended());
        let (status, errors) = application.end();
        assert!(
            status.code() == Some(1) && errors.contains("PRAGMA synchronous"),
            "{level}: {status}: {errors}"
        );
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_command_that_cannot_be_held_is_not_started() {
    let (outer, site) = (Site::new(STOCK), Site::new(STOCK));
    site.backup().arg("--durable").fails(2, "COMMAND");
    let inner = site.backup().args(&["--durable", "--", "echo", "started"]).0;
    let words = [inner.get_program()].into_iter().chain(inner.get_args());
    let refused = words.fold(outer.backup().arg("--"), |all, word| all.arg(word));
    assert_eq!(refused.fails(1, "pauses system calls already").text(), "");
}
