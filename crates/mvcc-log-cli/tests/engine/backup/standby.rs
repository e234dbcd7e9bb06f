//! A database that follows its archive, and takes that over.

use std::collections::BTreeSet;

use mvcc_log_testkit::{Engine, Setup};
use rustix::process::Signal;

use super::application::{Application, CHECKPOINT, STOCK, Site, TABLE, count, inserts};
use crate::common::{eventually, mvcc_log};

fn follow(spare: &Site) -> Application {
    Application::start(&mut spare.reading(&["restore", "--follow"]).arg(&spare.engine.db).0)
}

fn await_row(spare: &Site, id: i64) {
    let has_it = |rows: mvcc_log_testkit::Contents| {
        rows.tables.get("t").is_some_and(|t| t.contains_key(&id))
    };
    eventually("the row to be followed", || spare.rows().is_some_and(has_it));
}

#[test]
#[ignore = "needs the engine"]
fn a_standby_follows_and_takes_over_after_a_stop_or_a_kill() {
    for (setup, signal) in
        [(STOCK, Signal::TERM), (Setup { cipher: Some("aegis256"), ..STOCK }, Signal::KILL)]
    {
        let first = Site::new(setup);
        let (mut primary, second) = (first.start_with(&["--standby", "--durable"]), first.twin());
        primary.run(&format!("{TABLE}{}", inserts([1])));
        let mut standby = second.start_with(&["--standby", "--durable"]);
        standby.awaits("standing by");
        await_row(&second, 1);
        primary.run(&format!("{}{CHECKPOINT}{}", inserts(2..=50), inserts([51])));
        await_row(&second, 51);
        assert_eq!(standby.take_lines(), [""; 0], "the command has started too early");

        primary.run(&inserts([52]));
        primary.signal(signal);
        primary.end();
        standby.run(&format!("{}{CHECKPOINT}", inserts([53])));
        let mut former = first.start_with(&["--standby"]);
        former.awaits("standing by");
        standby.finish();
        former.run(&inserts([54]));
        let errors = former.finish();
        assert!(!errors.contains("warning"), "{errors}");
        assert_eq!(first.assert_whole().tables["t"].len(), 54);
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_former_primary_keeps_and_names_what_the_archive_never_had() {
    let first = Site::new(STOCK);
    first.run(&format!("{TABLE}{}", inserts([1])));
    first.engine.run(&inserts([-1, -2]));
    let mut primary = first.twin();
    let mut application = primary.start_with(&["--standby"]);
    application.run(&inserts([2]));
    let former = first.start_with(&["--standby"]);
    former.awaits("2 commits that the archive never got");
    await_row(&first, 2);

    let said = former.errors();
    let advice = Vec::from_iter(said.split('`').nth(1).unwrap().split(' ').skip(1));
    let events = mvcc_log![].args(&advice).ok().events();
    assert_eq!(Vec::from_iter(events.iter().filter_map(|event| event["rowid"].as_i64())), [-1, -2]);
    drop(former);
    application.finish();
    assert_eq!(primary.assert_whole().tables["t"].len(), 2);
    primary.engine.db = advice[1].into();
    assert_eq!(primary.engine.contents().tables["t"].len(), 3);
}

#[test]
#[ignore = "needs the engine"]
fn a_missing_database_is_restored_or_keeps_the_command_from_starting() {
    let site = Site::new(STOCK);
    let mut first = site.start_with(&["--restore"]);
    first.run(&format!("{TABLE}{}", inserts([1])));
    assert!(first.finish().contains("has no archive yet, so nothing was restored"));
    let new = site.twin();
    assert_eq!(new.backup().args(&["--", "echo", "started"]).fails(5, "--restore").text(), "");
    let mut application = new.start_with(&["--restore"]);
    application.run(&inserts([2]));
    assert!(application.finish().contains("is restored"));
    assert_eq!(new.assert_whole().tables["t"].len(), 2);
}

#[test]
#[ignore = "needs the engine"]
fn a_follower_is_whole_after_any_kill() {
    let site = Site::new(STOCK);
    let (mut application, spare) = (site.start_with(&["--interval", "10ms"]), site.twin());
    application.run(&format!(
        "PRAGMA synchronous = OFF\nPRAGMA mvcc_checkpoint_threshold = 20000\n{TABLE}{}",
        inserts([1])
    ));
    site.await_archive();
    let (mut random, mut last, mut states) = (fastrand::Rng::with_seed(1), 1, BTreeSet::new());
    for _ in 0..count("MVCC_LOG_KILLS", 12) {
        let mut follower = follow(&spare);
        follower.awaits("following");
        let stamp = || {
            ["db", "db-wal", "db-log"].map(|it| {
                spare.engine.db.with_extension(it).metadata().and_then(|it| it.modified()).ok()
            })
        };
        let mut seen = stamp();
        application.send(&inserts(last + 1..=last + 200));
        last += 200;
        // It dies at one of its next few writes.
        for _ in 0..random.u32(1..4) {
            let deadline = std::time::Instant::now() + std::time::Duration::from_millis(300);
            while stamp() == seen && std::time::Instant::now() < deadline {}
            seen = stamp();
        }
        follower.signal(Signal::KILL);
        follower.end();

        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::new(folder.path(), STOCK);
        for extension in ["db", "db-wal", "db-log"] {
            let _ = std::fs::copy(
                spare.engine.db.with_extension(extension),
                engine.db.with_extension(extension),
            );
        }
        let rows = Vec::from_iter(engine.contents().tables["t"].keys().copied());
        assert!(rows.iter().copied().eq(1..=rows.len() as i64), "{rows:?}");
        states.insert(rows.len());
    }
    application.finish();
    let follower = follow(&spare);
    await_row(&spare, last);
    follower.signal(Signal::TERM);
    assert!(!follower.finish().contains("warning") && states.len() > 2);
    spare.engine.contents().assert_is(&site.engine.contents(), "the follower");
}

#[test]
#[ignore = "needs the engine"]
fn a_follower_waits_for_a_reader_and_replaces_no_stranger() {
    let site = Site::new(STOCK);
    site.run(&format!("{TABLE}{}", inserts([1])));
    let spare = site.twin();
    let follower = follow(&spare);
    await_row(&spare, 1);
    let mut reader = spare.start_restarting(false);
    reader.run("");
    site.run(&inserts([2]));
    follower.awaits("it is open");
    reader.finish();
    await_row(&spare, 2);

    let other = site.twin();
    other.engine.run("CREATE TABLE mine(v)\n");
    other.reading(&["restore", "--follow"]).arg(&other.engine.db).fails(1, "--force");
}
