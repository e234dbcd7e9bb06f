//! Kafka under many kills. This takes minutes, so only `cargo xtask kafka` runs it.

use mvcc_log_servers::sinks::{Kafka, Served, Sink};
use mvcc_log_testkit::sources::{Growing, Written};

use crate::common::eventually;
use crate::driven::Driven;

#[test]
#[ignore = "needs a server"]
fn each_change_is_there_once_after_100_kills_a_restart_and_a_rival() {
    let (mut kafka, written) = (Kafka::start_alone(), Written::orders(110, 100));
    let (expected, mut source) =
        (written.engine.contents(), Growing::of(written.engine.db.clone()));
    let mut random = fastrand::Rng::with_seed(18);
    for kill in 0..100 {
        assert!(source.grow(1));
        let follower = kafka.follow_partway(&source.db, "r", &mut random);
        match kill {
            40 => kafka.crash_and_restart(),
            70 => drop(kafka.replicate(&source.db, "r").ok()),
            _ => {}
        }
        assert!(follower.kill() || kill == 70, "the follower ended by itself");
    }
    let mut older = kafka.replicate(&source.db, "r").arg("--follow").spawn();
    source.grow(1);
    eventually("the target to catch up", || kafka.has_caught_up(&source.db, "r"));
    older.signal("STOP");
    source.grow(2);
    kafka.replicate(&source.db, "r").ok();
    source.grow(usize::MAX);
    older.signal("CONT");
    older.wait().exits(1).says("fenced");
    kafka.replicate(&source.db, "r").ok();
    kafka.assert_holds("r", expected);
    kafka.assert_exact("r", &source.db);
    println!("{} runs took an epoch", kafka.status(&source.db, "r").ok().json()["epoch"]);
}
