//! Every frame comes once, in order and under the right base, or there is a gap.

use std::path::Path;
use std::time::Duration;

use mvcc_log_format::{FrameHeader, Position as LogPosition};
use mvcc_log_testkit::simulated::Checkpoint::{Crashed, Passive, Whole};
use mvcc_log_testkit::simulated::{Call, Logged, Script};
use mvcc_log_testkit::wait::eventually;

use super::{SharedEngine, bursts, commit, interleaved, random_script, script};
use crate::capture::{Capture, Need};
use crate::database::LiveDatabase;
use crate::live::{Checkpoints, FrameRun, Message, Tailer};
use crate::{Base, ErrorKind, HistoryError, HistoryOptions};

/// Checks each frame against what the engine wrote.
pub(super) struct Ledger {
    expected: Vec<Logged>,
    pub(super) base: Base,
    pub(super) count: usize,
    /// How many came with a warning of an unseen checkpoint.
    unsure: usize,
}

impl Ledger {
    pub(super) fn new(script: &Script, base: Base) -> Self {
        Self { expected: script.commits.clone(), count: base.boundary.0 as usize, base, unsure: 0 }
    }

    pub(super) fn take(&mut self, run: &FrameRun) {
        let mut bytes = vec![0; (run.end.offset - run.start.offset) as usize];
        run.bytes.read_fully_at(&mut bytes, 0).unwrap();
        let mut rest = &bytes[..];
        while let Some(header) = FrameHeader::parse(rest).unwrap() {
            let (Logged { commit_ts, ids_of }, boundary) =
                (self.expected[self.count], self.base.boundary.0);
            assert_eq!(header.commit_ts.0, commit_ts, "a frame was lost or doubled");
            assert!(commit_ts > boundary, "a frame came after the base that has it");
            assert!(
                ids_of <= boundary || run.unseen_checkpoint.is_some(),
                "later ids, unannounced"
            );
            assert!(ids_of >= boundary || self.base.is_in_wal, "earlier ids, unannounced");
            self.count += 1;
            self.unsure += usize::from(run.unseen_checkpoint.is_some());
            rest = &rest[header.frame_len(0) as usize..];
        }
    }

    pub(super) fn rebase(&mut self, base: Base) {
        assert!(base.boundary.0 <= self.count as u64, "a base came before a frame that it has");
        self.base = base;
    }
}

/// A follower whose thread is the test's own.
pub(super) struct Watched {
    pub(super) engine: SharedEngine,
    tailer: Tailer,
    pub(super) ledger: Ledger,
    crossings: usize,
    has_position: bool,
    pub(super) failure: Option<HistoryError>,
}

impl Watched {
    pub(super) fn new(script: &Script) -> Self {
        Self::by_path(script, Path::to_owned, &HistoryOptions::default())
    }

    pub(super) fn by_path(
        script: &Script,
        path_to: impl FnOnce(&Path) -> std::path::PathBuf,
        options: &HistoryOptions,
    ) -> Self {
        let engine = script.start();
        let mut database = LiveDatabase::new(&path_to(&engine.db), options).unwrap();
        let Capture { look, base, log, .. } = Capture::take(&mut database, Need::Nothing).unwrap();
        let log_path = database.log_path.clone();
        let checkpoints = Checkpoints::new(database, look, Some(base.boundary), None);
        Self {
            engine: SharedEngine::new(engine.into()),
            tailer: Tailer::new(
                &log_path,
                log.salt.map(LogPosition::start),
                Some(checkpoints),
                options,
            ),
            ledger: Ledger::new(script, base),
            crossings: 0,
            has_position: false,
            failure: None,
        }
    }

    /// Takes steps until the files show nothing more.
    pub(super) fn look(&mut self) -> &mut Self {
        let mut has_more = self.failure.is_none();
        while has_more {
            let stepped = self.tailer.step();
            has_more = matches!(stepped, Ok(true));
            while self.failure.is_none()
                && let Some(message) = self.tailer.backlog.pop(Duration::ZERO)
            {
                self.take(message);
            }
            self.failure = self.failure.take().or(stepped.err());
        }
        self
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Frames(run) => self.ledger.take(&run),
            Message::Rebase(base) => self.ledger.rebase(base),
            Message::NewGeneration(base) => {
                assert_eq!(base.boundary.0, self.ledger.count as u64);
                self.ledger.rebase(base);
                self.crossings += 1;
            }
            Message::Anchor(position) => self.has_position = position.fingerprint.is_some(),
            Message::Unless(verdict, error) => {
                self.failure = verdict.wait().is_none().then_some(error)
            }
            _ => panic!("a message for a backup"),
        }
    }

    /// Lets the engine make each of these calls, with all before it, and looks after each.
    pub(super) fn look_after(&mut self, calls: &[Call]) -> &mut Self {
        for &call in calls {
            self.engine.borrow_mut().advance_through(call);
            self.look();
        }
        self
    }

    pub(super) fn look_at_end(&mut self) -> &mut Self {
        self.engine.borrow_mut().finish();
        self.look()
    }

    /// Looks after each call that the engine has left.
    pub(super) fn keep_up(&mut self) -> &mut Self {
        while self.failure.is_none() && self.engine.borrow().next_call().is_some() {
            self.engine.borrow_mut().advance(1);
            self.look();
        }
        self.look()
    }

    fn wait_for_position(&mut self) -> &mut Self {
        eventually("a position by digest", || self.look().has_position);
        self
    }

    #[track_caller]
    pub(super) fn has_all(&self) {
        assert!(self.failure.is_none(), "{:?}", self.failure);
        assert_eq!(self.ledger.count, self.ledger.expected.len());
    }

    #[track_caller]
    pub(super) fn fails(&self, kind: ErrorKind, cause: &str) {
        let failure = self.failure.as_ref().expect("an error");
        assert!(failure.kind() == kind && failure.cause().contains(cause), "{failure:?}");
    }

    /// Whether it ended in a gap. Otherwise it must have every frame.
    #[track_caller]
    fn met_gap(&self) -> bool {
        if self.failure.is_some() {
            self.fails(ErrorKind::Gap, "")
        } else {
            self.has_all()
        }
        self.failure.is_some()
    }
}

/// Two commits and a checkpoint, twice, and one more commit.
pub(super) fn two_checkpoints() -> Script {
    let mut script = script();
    for _ in 0..2 {
        commit(commit(&mut script)).checkpoint(Whole);
    }
    commit(&mut script);
    script
}

#[test]
fn one_look_at_each_new_log_and_one_between_each_boundary_and_its_cut_are_enough() {
    for moment in [Call::WalCommit, Call::Copy] {
        let mut follower = Watched::new(&two_checkpoints());
        follower.look_after(&[Call::Append, moment, Call::Append, moment]).look_at_end().has_all();
        assert_eq!(follower.crossings, 2);
    }
}

#[test]
fn a_cut_that_comes_before_the_boundary_was_seen_is_a_gap_unless_a_single_writer_has_missed_nothing()
 {
    let (all, one) = ([Call::WalHeader, Call::CutLog], [Call::Append, Call::CutLog]);
    let mut options = HistoryOptions::default();
    let follower =
        |options: &HistoryOptions| Watched::by_path(&two_checkpoints(), Path::to_owned, options);
    follower(&options).look_after(&all).fails(ErrorKind::Gap, "before its end was seen");
    options.single_writer = true;
    follower(&options).look_after(&all).keep_up().has_all();
    follower(&options).look_after(&one).fails(ErrorKind::Gap, "before its end was seen");
}

#[test]
fn a_boundary_that_is_seen_only_after_the_end_of_the_log_is_no_evidence() {
    let mut follower = Watched::new(&two_checkpoints());
    follower.look_after(&[Call::Append]);
    // A change to the WAL has the next step read the boundary.
    std::fs::write(follower.engine.borrow().db.with_extension("db-wal"), []).unwrap();
    // The log is read to its end; then come a frame and the boundary; and the cut is there before the next read.
    let (engine, mut observations) = (follower.engine.clone(), 0);
    let race = move || {
        observations += 1;
        match observations {
            3 => engine.borrow_mut().advance_through(Call::WalCommit),
            6 => engine.borrow_mut().advance_through(Call::CutLog),
            _ => {}
        }
    };

    interleaved(race, || follower.look().fails(ErrorKind::Gap, "before its end was seen"));
    assert_eq!(follower.ledger.count, 1);
}

#[test]
fn a_whole_generation_between_two_looks_is_a_gap() {
    // It passes while the old log is still expected, or while the new one is awaited.
    for (seen, cause) in
        [(None, "before its end was seen"), (Some(Call::CutWal), "never seen in the log")]
    {
        let mut follower = Watched::new(&two_checkpoints());
        follower.look_after(&[Call::Append, Call::WalCommit]).look_after(seen.as_slice());
        follower.look_at_end().fails(ErrorKind::Gap, cause);
        assert_eq!(follower.ledger.count, 2);
    }
}

#[test]
fn a_log_that_is_first_seen_under_a_later_boundary_is_a_gap() {
    let mut follower = Watched::new(&two_checkpoints());
    follower.look_after(&[Call::WalCommit]).fails(ErrorKind::Gap, "never seen in the log");
}

#[test]
fn checkpoints_with_nothing_to_do_need_no_watching() {
    let mut script = script();
    commit(commit(&mut script).checkpoint(Whole).checkpoint(Whole).restart().checkpoint(Whole));
    Watched::new(&script).look_after(&[Call::Append, Call::WalCommit]).look_at_end().has_all();
}

#[test]
fn after_a_crash_that_leaves_the_log_uncut_the_frames_come_under_the_new_base() {
    let mut script = script();
    commit(commit(commit(&mut script)).checkpoint(Crashed));
    let mut follower = Watched::new(&script);
    follower.look_after(&[Call::Append, Call::WalCommit]).look_at_end().has_all();
    assert_eq!((follower.ledger.base.boundary.0, follower.crossings), (2, 0));
}

#[test]
fn frames_that_may_follow_an_unseen_checkpoint_say_so_and_those_that_cannot_do_not() {
    for (unseen, unsure) in [(None, 0), (Some(Crashed), 2), (Some(Passive(1)), 3)] {
        let mut script = script();
        commit(commit(&mut script).checkpoint(Whole));
        commit(&mut script);
        if let Some(how) = unseen {
            commit(script.checkpoint(how));
        }
        script.checkpoint(Whole);
        let mut follower = Watched::new(&script);
        follower.look_after(&[Call::Append, Call::WalCommit, Call::Append]);
        unseen.inspect(|_| follower.engine.borrow_mut().advance_through(Call::WalCommit));
        follower.look_after(&[Call::WalCommit]).keep_up().has_all();
        assert_eq!(follower.ledger.unsure, unsure, "{unseen:?}");
    }
}

#[test]
fn passive_checkpoints_are_crossed_with_the_same_evidence() {
    let mut script = script();
    commit(commit(&mut script).checkpoint(Passive(2))).checkpoint(Passive(0));
    commit(&mut script);
    let mut follower = Watched::new(&script);
    follower.keep_up().has_all();
    assert_eq!(follower.crossings, 1);
    let mut late = Watched::new(&script);
    late.look_after(&[Call::Append, Call::WalCommit, Call::CutLog])
        .fails(ErrorKind::Gap, "before its end");
}

#[test]
fn vacuum_brings_a_new_base_and_any_other_write_with_no_frame_is_a_gap() {
    for sql in ["VACUUM", "DELETE FROM large WHERE rowid = 7"] {
        let mut script = script();
        commit(script.write_unlogged(sql));
        Watched::new(&script).look_at_end().fails(ErrorKind::Gap, "without a frame");

        let mut follower = Watched::new(&script);
        let before = follower.wait_for_position().ledger.base.schema.clone();
        follower.look_at_end();
        if sql == "VACUUM" {
            follower.has_all();
            assert_ne!(follower.ledger.base.schema, before);
        } else {
            follower.fails(ErrorKind::Gap, "without a frame");
        }
    }
}

#[test]
fn a_stall_of_any_length_at_any_observation_loses_nothing_in_silence() {
    let script = two_checkpoints();
    let (mut runs, mut gaps) = (0, 0);
    for stall_at in 0.. {
        let has_stalled = std::rc::Rc::new(std::cell::Cell::new(false));
        for calls in 1..=10 {
            let mut follower = Watched::new(&script);
            let (engine, has_stalled, mut observations) =
                (follower.engine.clone(), has_stalled.clone(), 0..);
            let stall = move || {
                if observations.next() == Some(stall_at) {
                    engine.borrow_mut().advance(calls);
                    has_stalled.set(true);
                }
            };
            gaps += usize::from(interleaved(stall, || follower.keep_up().look().met_gap()));
            runs += 1;
        }
        if !has_stalled.get() {
            break;
        }
    }
    assert!(gaps > runs / 10 && gaps < runs * 9 / 10, "{gaps} gaps in {runs} runs");
}

#[test]
fn random_histories_have_no_gap_when_watched_in_time_and_lose_nothing_in_silence_otherwise() {
    let mut gaps = 0;
    for seed in 0..40 {
        let script = random_script(seed, false);
        Watched::new(&script).keep_up().has_all();
        for schedule in seed * 20..(seed + 1) * 20 {
            let mut follower = Watched::new(&script);
            follower.engine.borrow_mut().calls_per_tick = [1, 1, 3, 10][schedule as usize % 4];
            interleaved(bursts(&follower.engine, schedule), || _ = follower.keep_up());
            gaps += usize::from(follower.look().met_gap());
        }
    }
    assert!((100..700).contains(&gaps), "{gaps} gaps in 800 runs");
}

#[cfg(target_os = "linux")]
mod reads {
    use mvcc_log_testkit::simulated::bytes_read;

    use super::*;

    fn with_tables_and_rows(tables: usize, megabytes: usize) -> Script {
        let tables = (0..tables).map(|n| format!("CREATE TABLE t{n}(a_column TEXT DEFAULT '');"));
        let mut script = Script::new(&format!(
            "BEGIN; CREATE TABLE hot(v); CREATE TABLE large AS SELECT zeroblob({megabytes} << 20); {} COMMIT",
            tables.collect::<String>()
        ));
        script.commit("INSERT INTO hot VALUES(1)", |_| {}).checkpoint(Whole);
        script
    }

    fn read_by(work: impl FnOnce()) -> u64 {
        let before = bytes_read();
        work();
        bytes_read() - before
    }

    #[test]
    fn what_is_read_between_a_boundary_and_its_cut_does_not_grow_with_the_schema_or_the_database() {
        let [small, large] = [(0, 0), (500, 2)].map(|(tables, megabytes)| {
            let mut follower = Watched::new(&with_tables_and_rows(tables, megabytes));
            follower.look_after(&[Call::Append]);
            let in_race = read_by(|| _ = follower.look_after(&[Call::WalCommit]));
            follower.look_at_end().has_all();
            in_race
        });
        // Reading the counter adds to it, by a length that varies a little.
        assert!(small > 1000 && large.abs_diff(small) < 100, "{small} and {large} bytes");
    }

    #[test]
    fn the_tailers_thread_reads_none_of_a_digest() {
        let mut follower = Watched::new(&with_tables_and_rows(0, 2));
        follower.look_after(&[Call::Append, Call::WalCommit]);
        assert!(!follower.has_position);
        let read = read_by(|| _ = follower.look_at_end().wait_for_position());
        assert!(read < 1 << 20, "{read} bytes");
    }
}
