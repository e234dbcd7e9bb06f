//! Following a log that grows.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use mvcc_log_cdc::{ChangeStream, ErrorKind, OnGap, Source, Start, StreamOptions};
use mvcc_log_format::{CommitTs, LogHeader, Version};
use mvcc_log_testkit::synthetic::{Growing, OnlyT};
use mvcc_log_testkit::wait::PATIENCE;
use mvcc_log_testkit::{case, logs};
use mvcc_log_writer::{Commit, LogWriter};

use crate::reading::{Reading, from, read};

pub(crate) struct Follower {
    pub(crate) stream: ChangeStream,
    pub(crate) reading: Reading,
    _watchdog: Sender<()>,
}

impl Follower {
    pub(crate) fn start(path: &Path, options: StreamOptions) -> Self {
        let (options, _watchdog) = following(options);
        let stream = ChangeStream::open(&Source::open(path).unwrap(), options).unwrap();
        Self { stream, reading: Reading::default(), _watchdog }
    }

    /// Reads until it has this many transactions in all.
    #[track_caller]
    pub(crate) fn read_to(&mut self, transactions: usize) {
        while self.reading.positions.len() < transactions {
            let goes_on = self.reading.step(&mut self.stream);
            assert!(goes_on, "the follower stopped or stalled: {:?}", self.reading.failure);
        }
    }

    fn read_to_end(mut self) -> Reading {
        while self.reading.step(&mut self.stream) {}
        self.reading
    }
}

/// While the sender lives, a follower that waits in vain is stopped, so that its test fails and does not hang.
fn following(mut options: StreamOptions) -> (StreamOptions, Sender<()>) {
    options.follow = true;
    let (stop, (watchdog, test_ended)) = (options.stop.clone(), channel());
    std::thread::spawn(move || {
        if test_ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            stop.store(true, Ordering::Relaxed);
        }
    });
    (options, watchdog)
}

#[test]
fn a_follower_waits_for_a_torn_tail() {
    for poll in [None, Some(Duration::from_millis(2))] {
        // Inside a frame's header, its body and its trailer.
        for bytes_of_next in [|_| 3, |length| length / 2, |length: usize| length - 1] {
            let source = Growing::shop(0);
            let mut options = from(Start::Snapshot);
            options.poll = poll;
            let mut follower = Follower::start(&source.db, options);
            follower.read_to(1);
            // One write ends a frame and tears the next, so a follower that gives the first has met the second.
            for (whole_frames, next) in source.frames.iter().enumerate() {
                source.grow_to_byte(next.start + bytes_of_next(next.len()));
                follower.read_to(1 + whole_frames);
            }
            source.grow_to(8);
            follower.read_to(1 + 8);
            assert_eq!(follower.reading.notices, []);
            let expected = case("shop", "portable").expected();
            follower.reading.model().contents().assert_is(&expected, format!("{poll:?}"));
        }
    }
}

#[test]
fn a_log_that_turns_from_version_2_to_3_is_followed() {
    let source = Growing::new(&case("shop", "plain"), 3);
    let mut follower = Follower::start(&source.log, StreamOptions::new());
    follower.read_to(3);
    let file = File::options().read(true).write(true).open(&source.log).unwrap();
    let mut writer = LogWriter::open(file, Default::default()).unwrap();
    let mut commit = Commit::portable(CommitTs(99));
    commit.set_meta("after", "upgrade");
    writer.commit(&commit, &OnlyT).unwrap();
    follower.read_to(4);
    assert_eq!(follower.reading.events().last().unwrap()["meta"]["after"], "upgrade");
    let header = LogHeader::parse(&std::fs::read(&source.log).unwrap()).unwrap().unwrap();
    assert_eq!(header.version, Version::V3);
}

#[test]
fn a_frame_that_was_passed_on_and_then_overwritten_or_taken_back_is_another_history() {
    const CAUSE: &str = "overwritten or taken back";
    for is_overwritten in [true, false] {
        let source = Growing::shop(7);
        let mut options = StreamOptions::new();
        options.on_gap = OnGap::Snapshot;
        let mut follower = Follower::start(&source.db, options);
        follower.read_to(7);
        let mut file = File::options().write(true).open(&source.log).unwrap();
        if is_overwritten {
            file.write_all(&logs::patched(&source.bytes, 6, b"till-2", b"till-9")).unwrap();
        } else {
            file.set_len(source.frames[5].end as u64).unwrap();
        }
        let positions = follower.read_to_end().fails(ErrorKind::Diverged, CAUSE).positions;
        assert_eq!(positions.len(), 7);

        let after = Start::After(positions[6]);
        read(&source.db, from(after)).fails(ErrorKind::Diverged, CAUSE);
        let (options, _watchdog) = following(from(after));
        read(&source.db, options).fails(ErrorKind::Diverged, CAUSE);
    }
}

#[test]
fn a_cut_log_is_never_crossed_without_evidence() {
    for (by_log, kind, cause) in [
        (true, ErrorKind::Gap, "only the database file can show"),
        (false, ErrorKind::Diverged, "the database lacks commit"),
    ] {
        let source = Growing::shop(4);
        let path = if by_log { &source.log } else { &source.db };
        let mut follower = Follower::start(path, StreamOptions::new());
        follower.read_to(4);
        source.cut_to(0);
        follower.read_to_end().fails(kind, cause);
    }
}

#[test]
fn corruption_under_a_follower_comes_after_the_sound_frames() {
    let source = Growing::shop(3);
    let mut follower = Follower::start(&source.db, StreamOptions::new());
    follower.read_to(3);
    let mut damaged = source.bytes.clone();
    damaged[source.frames[5].start + 50] ^= 1;
    source.append(&damaged[source.frames[3].start..]);
    let reading = follower.read_to_end().fails(ErrorKind::Corrupt, "a sound frame follows");
    assert_eq!(reading.model().positions.len(), 5);
}

#[test]
fn a_follower_from_now_gives_only_what_comes_later() {
    let source = Growing::shop(5);
    let mut follower = Follower::start(&source.db, from(Start::Now));
    source.grow_to(8);
    follower.read_to(3);
    assert_eq!(follower.reading.positions, read(&source.db, StreamOptions::new()).positions[5..]);
}
