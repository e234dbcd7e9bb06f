//! A database that something other than its engine changes under a follower, and one behind a symbolic link.

use std::fs;
use std::path::{Path, PathBuf};

use mvcc_log_testkit::simulated::{Call, Script};

use super::frames::{Watched, two_checkpoints};
use crate::ErrorKind::{Diverged, Gap};

/// A follower at boundary 2, with an empty log or after one more frame.
fn follower(script: &Script, has_frame: bool) -> (Watched, PathBuf) {
    let mut follower = Watched::new(script);
    follower.look_after(&[Call::Append, Call::WalCommit, Call::CutWal]);
    follower.look_after(has_frame.then_some(Call::Append).as_slice());
    let db = follower.engine.borrow().db.clone();
    (follower, db)
}

fn rename_over(db: &Path, bytes: &[u8]) {
    fs::write(db.with_extension("new"), bytes).unwrap();
    fs::rename(db.with_extension("new"), db).unwrap();
}

#[test]
fn a_file_that_takes_the_databases_name_is_named_whatever_it_holds() {
    let script = two_checkpoints();
    for has_frame in [false, true] {
        for bytes in script.images.iter().map(|(_, bytes)| &bytes[..]).chain([&b"no database"[..]])
        {
            let (mut follower, db) = follower(&script, has_frame);
            rename_over(&db, bytes);
            follower.look().fails(Diverged, "replaced by another file");
        }
    }
}

#[test]
fn a_copy_with_just_the_commits_that_were_read_can_go_on_with_the_log_but_not_past_a_cut() {
    let script = two_checkpoints();
    let (mut follower, db) = follower(&script, true);
    follower.look_after(&[Call::Append]);
    rename_over(&db, &script.images[2].1);
    assert!(follower.look().failure.is_none());
    fs::write(db.with_extension("db-log"), []).unwrap();
    follower.look().fails(Diverged, "replaced by another file");
}

#[test]
fn a_backup_that_is_copied_over_the_database_is_named_at_any_moment_of_the_copy() {
    let script = two_checkpoints();
    let (older, newer) = (&script.images[0].1, &script.images[2].1);
    for (has_frame, keeps_wal) in [(false, false), (false, true), (true, false), (true, true)] {
        for bytes in [&older[..], &newer[..], &newer[..700], &[], &vec![7; newer.len()]] {
            let (mut follower, db) = follower(&script, has_frame);
            if !keeps_wal {
                fs::remove_file(db.with_extension("db-wal")).unwrap();
            }
            fs::write(&db, bytes).unwrap();
            follower.look();
            fs::write(db.with_extension("db-log"), []).unwrap();
            let kind = if bytes == newer && !keeps_wal { Gap } else { Diverged };
            follower.look().fails(kind, "overwritten");
        }
    }
}

#[test]
fn a_file_with_the_same_boundary_that_is_copied_under_a_log_with_frames_is_named() {
    let (mut script, mut other) = (two_checkpoints(), super::script());
    other.commit("DELETE FROM large", |_| {}).commit("", |_| {}).vacuum();
    let (mut follower, db) = follower(super::commit(&mut script), true);
    fs::write(db, &other.images[1].1).unwrap();
    follower.look().fails(Diverged, "overwritten");
}

#[test]
fn a_newer_backup_is_not_crossed_when_the_engine_then_goes_on_in_the_old_log() {
    let mut script = super::script();
    super::commit(super::commit(super::commit(&mut script)));
    let mut newer = super::script();
    newer.commit("", |_| {}).commit("", |_| {}).vacuum();
    let mut follower = Watched::new(&script);
    follower.look_after(&[Call::Append]);
    let db = follower.engine.borrow().db.clone();
    fs::write(&db, &newer.images[1].1).unwrap();
    // Opening the database touches its WAL.
    fs::write(db.with_extension("db-wal"), []).unwrap();
    follower.look();
    let frames = script.start();
    append_third_frame_as_second(frames, &db);
    follower.look().fails(Gap, "never seen in the log");
}

/// The engine's next commit is above the new file's boundary, and the one between is in no log.
fn append_third_frame_as_second(mut whole: mvcc_log_testkit::simulated::Simulation, db: &Path) {
    use mvcc_log_testkit::logs::{frames, repair};
    whole.finish();
    let mut log = fs::read(whole.db.with_extension("db-log")).unwrap();
    log.drain(frames(&log, 0).remove(1));
    let left = frames(&log, 0);
    repair(&mut log, &left);
    fs::write(db.with_extension("db-log"), log).unwrap();
}

#[test]
fn a_removed_database_is_named() {
    for has_frame in [false, true] {
        let (mut follower, db) = follower(&two_checkpoints(), has_frame);
        fs::remove_file(db).unwrap();
        follower.look().fails(Diverged, "removed");
    }
}

#[cfg(unix)]
#[test]
fn a_wal_beside_a_symbolic_link_is_found_through_the_link_and_named_without_it() {
    for is_link_given in [true, false] {
        let open = |db: &Path| {
            let link = db.with_file_name("link.db");
            std::os::unix::fs::symlink(db, &link).unwrap();
            fs::rename(db.with_extension("db-wal"), link.with_extension("db-wal")).unwrap();
            if is_link_given { link } else { db.to_owned() }
        };
        let mut follower = Watched::by_path(&two_checkpoints(), open, &Default::default());
        follower.look_after(&[Call::Append, Call::WalCommit, Call::CutWal]).keep_up();
        if is_link_given { follower.has_all() } else { follower.fails(Gap, "symbolic link") }
    }
}
