//! Checkpoints that give new tables root pages and leave the log uncut.

use std::fs;
use std::io::Write;

use mvcc_log_cdc::{ErrorKind, OnGap, Start, Step, StreamOptions};
use mvcc_log_format::{ObjectKind, Record, Rowid, SchemaRow, TableId, Value};
use mvcc_log_testkit::simulated::Checkpoint::{Crashed, Passive, Whole};
use mvcc_log_testkit::simulated::{Call, Script, wal_of_commits};
use mvcc_log_writer::Commit;

use crate::following::Follower;
use crate::reading::{Reading, from, read, rows};

/// The id of the table `old`, which is in the database file from the start.
const OLD: i32 = -3;
const AMBIGUOUS: &str = "its tables cannot be told";

fn define(commit: &mut Commit, rowid: i64, name: &str, root_page: i32, columns: &str) {
    let sql = format!("CREATE TABLE {name}({columns})");
    let row = SchemaRow::new(ObjectKind::Table, name, name, root_page.into(), Some(&sql));
    commit.upsert_row(TableId::SCHEMA, Rowid(rowid), row.encode(&mut Vec::new())).unwrap();
}

/// A log that creates `a` and `b` with these provisional ids. A checkpoint gives them root pages 4 and 5.
fn creating([a, b]: [i32; 2]) -> Script {
    let mut script = Script::new("CREATE TABLE old(v)");
    script.commit("CREATE TABLE a(v); CREATE TABLE b(v)", |commit| {
        define(commit, 3, "a", a, "v");
        define(commit, 4, "b", b, "v");
    });
    script
}

/// A row whose value is the name of the table that it is meant for.
fn insert<'a>(script: &'a mut Script, table: &str, id: i32) -> &'a mut Script {
    let rowid = script.commits.len() as i64;
    script.commit(&format!("INSERT INTO {table}(rowid, v) VALUES({rowid}, '{table}')"), |commit| {
        let mut stored = Vec::new();
        let record = Record::encode([Value::Text(table.as_bytes())], &mut stored);
        commit.upsert_row(TableId::new(id).unwrap(), Rowid(rowid), record).unwrap();
    })
}

#[track_caller]
fn count_rightly_named(reading: &Reading) -> usize {
    let rows = rows(&reading.events());
    rows.iter().for_each(|event| assert_eq!(event["table"], event["row"]["v"]));
    rows.len()
}

#[test]
fn beside_a_passive_checkpoint_a_frame_is_named_if_its_id_has_one_meaning_and_is_a_gap_if_not() {
    for (ids, (table, id), is_clear) in [
        ([-4, -5], ("a", -4), true),
        ([-5, -6], ("old", OLD), true),
        ([-5, -6], ("a", -4), true),
        // This is `b` now.
        ([-5, -6], ("a", -5), false),
        // No table has this now.
        ([-5, -6], ("b", -6), false),
    ] {
        // The files are the same once the next checkpoint has begun its WAL.
        for last_call in [Call::Copy, Call::TrimWal] {
            let mut script = creating(ids);
            script.checkpoint_beside(Passive(1), |script| _ = insert(script, table, id));
            let mut engine = script.checkpoint(Whole).start();
            engine.advance_through(last_call);
            let reading = read(&engine.db, from(Start::Snapshot));
            assert_eq!(count_rightly_named(&reading), usize::from(is_clear), "{ids:?} {id}");
            if is_clear {
                reading.ok()
            } else {
                reading.fails(ErrorKind::Gap, AMBIGUOUS)
            };
        }
    }
}

#[test]
fn a_follower_waits_at_an_ambiguous_frame_for_the_checkpoint_that_covers_it() {
    let mut script = creating([-5, -6]);
    script.checkpoint_beside(Passive(1), |script| _ = insert(script, "a", -5));
    let mut engine = script.checkpoint(Whole).start();
    engine.advance_through(Call::Copy);
    let mut options = from(Start::Snapshot);
    options.on_gap = OnGap::Snapshot;
    let mut follower = Follower::start(&engine.db, options);
    assert!(matches!(follower.stream.next_step(), Ok(Some(Step::Idle))));
    engine.finish();
    assert!(matches!(follower.stream.next_step(), Ok(Some(Step::Gap(_)))));
    follower.read_to(1);
    assert_eq!(count_rightly_named(&follower.reading), 1);
}

/// A follower that has the first frame, sleeps through a crashed checkpoint and a frame, and wakes in the next one.
fn waking_late(ids: [i32; 2], next_frame: impl FnOnce(&mut Script)) -> Reading {
    let mut script = creating(ids);
    next_frame(script.checkpoint(Crashed));
    let (mut seen, mut later) = (script.checkpoint(Whole).start(), script.start());
    seen.advance_through(Call::Append);
    let mut follower = Follower::start(&seen.db, StreamOptions::new());
    follower.read_to(1);
    [Call::WalCommit; 2].into_iter().for_each(|call| later.advance_through(call));
    // Both checkpoints come at once in one WAL, so the follower cannot have the first one's base, whenever it looks.
    let write = |part, bytes: &[u8]| {
        let file = fs::File::options().write(true).open(seen.db.with_extension(part));
        file.unwrap().write_all(bytes).unwrap();
    };
    write("db-wal", &wal_of_commits(&[&script.images[1].1, &script.images[2].1]));
    write("db-log", &fs::read(later.db.with_extension("db-log")).unwrap());
    while follower.reading.positions.len() < 2 && follower.reading.step(&mut follower.stream) {}
    follower.reading
}

#[test]
fn frames_after_a_checkpoint_that_nobody_saw_are_never_misnamed_or_called_corrupt() {
    for (ids, (table, id), is_clear) in [
        ([-4, -5], ("b", -5), true),
        ([-5, -6], ("old", OLD), true),
        // This was `a`.
        ([-5, -6], ("b", -5), false),
        // No table had this.
        ([-5, -6], ("a", -4), false),
    ] {
        let reading = waking_late(ids, |script| _ = insert(script, table, id));
        assert_eq!(count_rightly_named(&reading), usize::from(is_clear), "{ids:?} {id}");
        if is_clear {
            reading.ok()
        } else {
            reading.fails(ErrorKind::Gap, AMBIGUOUS)
        };
    }
    let alter = |commit: &mut Commit| define(commit, 3, "a", 4, "v, w");
    waking_late([-5, -6], |script| _ = script.commit("ALTER TABLE a ADD w", alter))
        .fails(ErrorKind::Gap, AMBIGUOUS);
}
