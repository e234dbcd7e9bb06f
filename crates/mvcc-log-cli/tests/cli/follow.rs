//! Following a log that grows. Checkpoints need the engine, and are in its tests.

use std::fs;

use mvcc_log_testkit::{Model, case, logs};

use crate::common::{append, mvcc_log};
use crate::synthetic::Growing;

#[test]
fn a_follower_waits_for_a_torn_tail_and_ends_on_a_signal() {
    for (signal, options) in [("INT", &[][..]), ("TERM", &["--poll", "2"])] {
        let source = Growing::shop(0);
        let mut follower =
            mvcc_log!["changes", source.db, "--follow", "--snapshot"].args(options).spawn();
        follower.read_until(|_| true);
        for piece in source.bytes.chunks(150) {
            append(&source.log, piece);
            std::thread::sleep(std::time::Duration::from_millis(3));
        }
        follower.read_until(|event| event["user_version"] == 7);
        follower.signal(signal);
        assert_eq!(follower.wait().exits(0).stderr, "");
        Model::of(&follower.events)
            .contents()
            .assert_is(&case("shop", "portable").expected(), signal);
    }
}

#[test]
fn a_log_that_turns_from_version_2_to_3_is_followed() {
    use mvcc_log_format::{LogHeader, Version};
    let source = Growing::new(&case("shop", "plain"), 3);
    let mut follower = mvcc_log!["changes", source.log, "--follow"].spawn();
    follower.read_until(|event| event["type"] == "index");
    let file = fs::File::options().read(true).write(true).open(&source.log).unwrap();
    let mut writer = mvcc_log_writer::LogWriter::open(file, Default::default()).unwrap();
    let mut commit = mvcc_log_writer::Commit::portable(mvcc_log_format::CommitTs(99));
    commit.set_meta("after", "upgrade");
    writer.commit(&commit, &crate::synthetic::OnlyT).unwrap();
    follower.read_until(|event| event["meta"]["after"] == "upgrade");
    assert_eq!(
        LogHeader::parse(&fs::read(&source.log).unwrap()).unwrap().unwrap().version,
        Version::V3
    );
}

#[test]
fn a_frame_that_was_passed_on_and_then_overwritten_or_taken_back_is_exit_5() {
    for is_overwritten in [true, false] {
        let source = Growing::shop(7);
        let mut follower =
            mvcc_log!["changes", source.db, "--follow", "--on-gap", "snapshot"].spawn();
        follower.read_until(|event| event["op"] == "delete");
        let mut file = fs::File::options().write(true).open(&source.log).unwrap();
        if is_overwritten {
            std::io::Write::write_all(
                &mut file,
                &logs::patched(&source.bytes, 6, b"till-2", b"till-9"),
            )
            .unwrap();
        } else {
            file.set_len(source.frames[5].end as u64).unwrap();
        }
        follower.wait().exits(5).says("overwritten or taken back");
        let positions = Model::of(&follower.events).positions;
        assert_eq!(positions.len(), 7);
        mvcc_log!["changes", source.db, "--from", positions[6]]
            .fails(5, "overwritten or taken back");
        mvcc_log!["changes", source.db, "--from", positions[6], "--follow"].spawn().wait().exits(5);
    }
}

#[test]
fn a_cut_log_is_never_crossed_without_evidence() {
    for (by_log, message) in
        [(true, "only the database file can show"), (false, "the database lacks commit")]
    {
        let source = Growing::shop(4);
        let mut follower =
            mvcc_log!["changes", if by_log { &source.log } else { &source.db }, "--follow"].spawn();
        follower.read_until(|event| event["op"] == "insert");
        source.cut_to(0);
        follower.wait().exits(5).says(message);
    }
}

#[test]
fn corruption_under_a_follower_comes_after_the_sound_frames() {
    let source = Growing::shop(3);
    let mut follower = mvcc_log!["changes", source.db, "--follow"].spawn();
    follower.read_until(|event| event["type"] == "index");
    let mut damaged = source.bytes.clone();
    damaged[source.frames[5].start + 50] ^= 1;
    append(&source.log, &damaged[source.frames[3].start..]);
    follower.wait().exits(3).says("a sound frame follows");
    assert_eq!(Model::of(&follower.events).positions.len(), 5);
}
