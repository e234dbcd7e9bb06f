//! Followers beside a live engine.

use std::io::Write;

use mvcc_log_testkit::{Contents, Engine, Model, Setup};
use tempfile::TempDir;

use crate::common::{eventually, mvcc_log, query};

const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)\n";

fn engine_with(script: &str) -> (TempDir, Engine) {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
    engine.run(script);
    (folder, engine)
}

fn last_position(engine: &Engine) -> String {
    Model::of(&mvcc_log!["changes", engine.db, "--snapshot"].ok().events()).positions.pop().unwrap()
}

#[test]
#[ignore = "needs the engine"]
fn fifty_checkpoints_at_the_default_threshold_with_concurrent_writers() {
    let (folder, engine) =
        engine_with("CREATE TABLE load(id INTEGER PRIMARY KEY, padding)\nCREATE TABLE done(x)\n");
    let replica = folder.path().join("replica.db");
    let mut replicator = mvcc_log!["replicate", engine.db, replica, "--follow"].spawn();
    // The rows are left out here, since the test would spend its time parsing them.
    let mut follower = mvcc_log![
        "changes",
        engine.db,
        "--follow",
        "--on-gap",
        "snapshot",
        "--checkpoints",
        "--table",
        "done"
    ]
    .spawn();
    follower.read_until(|_| true);
    let count =
        |events: &[serde_json::Value], op| events.iter().filter(|event| event["op"] == op).count();
    let mut rounds = 0;
    // The engine puts a checkpoint off while any transaction is open, so how many a round has varies.
    while count(&follower.events, "checkpoint") + count(&follower.events, "gap") < 50 {
        rounds += 1;
        assert!(rounds <= 100, "the engine does not checkpoint");
        let load = engine
            .command("load")
            .args(["--threads", "4", "--commits", "100", "--padding", "40000"])
            .status();
        assert!(load.unwrap().success());
        engine.run(&format!("INSERT INTO done VALUES({rounds})\n"));
        follower.read_until(|event| event["row"]["x"] == rounds);
    }
    let [crossed, gaps, commits] =
        ["checkpoint", "gap", "commit"].map(|op| count(&follower.events, op));
    println!("{crossed} checkpoints crossed, {gaps} needed a snapshot");
    assert!(gaps * 10 <= crossed + gaps, "{crossed} crossed, {gaps} gaps");
    assert!(gaps > 0 || commits == 2 + rounds * 401, "{commits} commits in {rounds} rounds");
    eventually("the replica", || {
        query(&replica, "SELECT max(x) FROM done") == Some(rounds.to_string())
    });
    replicator.stop();
    Contents::of_sqlite(&replica).assert_is(&engine.contents(), "the replica");
}

#[test]
#[ignore = "needs the engine"]
fn with_checkpoints_too_quick_to_watch_a_follower_still_ends_right_and_snapshots_are_whole() {
    let (_folder, engine) = engine_with(
        "CREATE TABLE account(id INTEGER PRIMARY KEY, balance, padding)\nINSERT INTO account SELECT value, 0, zeroblob(900) FROM generate_series(0, 199)\n",
    );
    let mut follower =
        mvcc_log!["changes", engine.db, "--snapshot", "--follow", "--on-gap", "snapshot"].spawn();
    let transfers = (0..4000).map(|n| format!("UPDATE account SET balance = balance + iif(id = {}, {n}, -{n}) WHERE id IN ({0}, {})\n", n % 100, 100 + n * 7 % 100));
    let script = format!(
        "PRAGMA synchronous = OFF\nPRAGMA mvcc_checkpoint_threshold = 20000\n{}CREATE TABLE done(x)\n",
        transfers.collect::<String>()
    );
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| engine.run(&script));
        while !writer.is_finished() {
            let contents =
                Model::of(&mvcc_log!["changes", engine.db, "--snapshot"].ok().events()).contents();
            assert_eq!(
                contents.tables["account"]
                    .values()
                    .map(|row| row[1].as_i64().unwrap())
                    .sum::<i64>(),
                0,
                "a mixed picture"
            );
        }
    });
    follower.read_until(|event| event["name"] == "done");
    follower.stop();
    Model::of(&follower.events).contents().assert_is(&engine.contents(), "the follower");
}

#[test]
#[ignore = "needs the engine"]
fn a_checkpoint_that_nobody_watched_is_a_gap_unless_there_is_one_writer_and_nothing_was_missed() {
    let (folder, engine) = engine_with(
        "CREATE TABLE t(k TEXT PRIMARY KEY, v)\nINSERT INTO t VALUES('a', 1), ('b', 2), ('c', 3)\n",
    );
    let (replica, position) = (folder.path().join("replica.db"), last_position(&engine));
    mvcc_log!["replicate", engine.db, replica].ok();
    engine.run(&format!("{CHECKPOINT}UPDATE t SET v = 9 WHERE k = 'a'\n"));
    mvcc_log!["changes", engine.db, "--from", position].fails(5, "--single-writer");
    assert_eq!(
        mvcc_log!["changes", engine.db, "--from", position, "--single-writer"].ok().events().len(),
        2
    );
    mvcc_log!["diff", engine.db, replica, "--single-writer"].ok().prints("behind by 1 transaction");

    engine.run(&format!("DELETE FROM t WHERE k = 'b'\n{CHECKPOINT}"));
    assert!(
        mvcc_log!["changes", engine.db, "--from", position, "--single-writer"]
            .fails(5, "--on-gap snapshot")
            .stdout
            .is_empty()
    );
    let model = Model::of(
        &mvcc_log!["changes", engine.db, "--from", position, "--on-gap", "snapshot"]
            .ok()
            .says("gap")
            .events(),
    );
    assert_eq!((model.gaps, model.contents()), (1, engine.contents()));
    mvcc_log!["status", replica, "--source", engine.db].ok().prints("behind a checkpoint");
    mvcc_log!["diff", engine.db, replica].fails(5, "behind");
    mvcc_log!["replicate", engine.db, replica].ok().says("1 rows written, 1 deleted");

    // A checkpoint with nothing to do, and VACUUM, leave a position at an empty log good.
    engine.run(&format!("{CHECKPOINT}VACUUM\nINSERT INTO t VALUES('d', 4)\n"));
    assert!(!mvcc_log!["replicate", engine.db, replica].ok().stderr.contains("gap"));
    Contents::of_sqlite(&replica).assert_is(&engine.contents(), "the replica");
}

#[test]
#[ignore = "needs the engine"]
fn a_stalled_follower_reports_the_generation_that_it_missed() {
    let (_folder, engine) = engine_with("CREATE TABLE t(v)\n");
    let mut follower = mvcc_log!["changes", engine.db, "--follow"].spawn();
    follower.read_until(|_| true);
    follower.signal("STOP");
    engine.run(&format!(
        "INSERT INTO t VALUES('missed')\n{CHECKPOINT}INSERT INTO t VALUES('later')\n"
    ));
    follower.signal("CONT");
    follower.wait().exits(5).says("gap");
    assert!(Model::of(&follower.events).contents().tables["t"].is_empty());
}

#[test]
#[ignore = "needs the engine"]
fn an_idle_follower_gets_a_position_after_a_checkpoint_and_notices_writes_outside_mvcc_mode() {
    let (_folder, engine) = engine_with("CREATE TABLE t(v)\nINSERT INTO t VALUES(1)\n");
    let mut follower =
        mvcc_log!["changes", engine.db, "--follow", "--single-writer", "--checkpoints"].spawn();
    follower.read_until(|event| event["op"] == "insert");
    engine.run(CHECKPOINT);
    follower.read_until(|event| event["op"] == "checkpoint");
    let position = follower.events.last().unwrap()["position"].as_str().unwrap().to_owned();
    mvcc_log!["changes", engine.db, "--from", position].ok();
    follower.signal("STOP");
    engine
        .run("PRAGMA journal_mode = wal\nINSERT INTO t VALUES(2)\nPRAGMA journal_mode = 'mvcc'\n");
    follower.signal("CONT");
    follower.wait().exits(5);
    mvcc_log!["changes", engine.db, "--from", position].run().exits(5);
}

#[test]
#[ignore = "needs the engine"]
fn a_log_that_outlives_its_checkpoint_goes_on_under_the_new_ids() {
    // With a table dropped before the checkpoint, the later ones get root pages other than their ids.
    let (folder, engine) = engine_with(
        "CREATE TABLE a(v)\nCREATE TABLE gone(v)\nCREATE TABLE b(v)\nCREATE TABLE c(v)\nDROP TABLE gone\nINSERT INTO b VALUES('b')\n",
    );
    let later = Engine::new(&folder.path().join("later"), engine.setup);
    std::fs::create_dir(later.db.parent().unwrap()).unwrap();
    std::fs::copy(&engine.db, &later.db).unwrap();
    std::fs::copy(engine.log(), later.log()).unwrap();
    later.run(CHECKPOINT);

    let mut follower = mvcc_log!["changes", engine.db, "--follow"].spawn();
    follower.read_until(|event| event["op"] == "insert");
    // What a crash between the checkpoint's commit and its cut leaves.
    std::fs::rename(&later.db, &engine.db).unwrap();
    let mut writer = engine.start();
    writer
        .stdin
        .take()
        .unwrap()
        .write_all(b"INSERT INTO b VALUES('b again')\nINSERT INTO c VALUES('c')\n")
        .unwrap();
    assert!(writer.wait().unwrap().success());
    follower.read_until(|event| event["row"]["v"] == "c");
    let model = Model::of(&follower.events);
    model.contents().assert_is(&engine.contents(), "the follower");
    assert_eq!(
        mvcc_log!["changes", engine.db, "--from", model.positions[5]].ok().events().len(),
        4
    );
    mvcc_log!["changes", engine.db, "--from", model.positions[4]].fails(5, "gap");
}
