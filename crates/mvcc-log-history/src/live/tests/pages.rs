//! A [`Tail`]'s changed pages lead from one base to the next exactly, or it says that they are lost.

use std::path::Path;
use std::sync::Arc;

use mvcc_log_testkit::simulated::{Call, Checkpoint, PAGE_SIZE, Script};

use super::frames::Ledger;
use super::{SharedEngine, bursts, commit, interleaved, random_script, script};
use crate::{
    DatabaseImage, ErrorKind, HistoryError, HistoryOptions, Opening, PageNews, Tail, Tailed,
};

struct Backup<'a> {
    script: &'a Script,
    engine: SharedEngine,
    tail: Tail,
    ledger: Ledger,
    /// `None` from a loss until the pages could be read again.
    pages: Option<Vec<u8>>,
    losses: usize,
    failure: Option<HistoryError>,
}

fn bytes_of(image: &DatabaseImage) -> Result<Vec<u8>, HistoryError> {
    let mut bytes = Vec::new();
    image.copy_to(&mut bytes).map(|()| bytes).map_err(HistoryError::io(image.path()))
}

impl<'a> Backup<'a> {
    fn new(script: &'a Script) -> Self {
        Self::after(script, &[])
    }

    /// Starts once the engine has made these calls.
    fn after(script: &'a Script, calls: &[Call]) -> Self {
        let mut engine = script.start();
        calls.iter().for_each(|&call| engine.advance_through(call));
        let mut opening = Opening::take(&engine.db, &HistoryOptions::default()).unwrap();
        Self {
            script,
            engine: SharedEngine::new(engine.into()),
            ledger: Ledger::new(script, opening.base().clone()),
            pages: opening.read_pages(bytes_of).unwrap(),
            tail: opening.tail(),
            losses: 0,
            failure: None,
        }
    }

    fn drain(&mut self) {
        while self.failure.is_none() {
            match self.tail.take() {
                Ok(Some(next)) => self.take(next),
                Ok(None) => break,
                Err(error) => self.failure = Some(error),
            }
        }
    }

    fn take(&mut self, next: Tailed) {
        match next {
            Tailed::Frames(run) => self.ledger.take(&run),
            Tailed::PagedGeneration(..) | Tailed::WalPlace(_) | Tailed::Run(_) => {
                panic!("it is in MVCC mode")
            }
            Tailed::Pages(PageNews::Lost) => (self.pages, self.losses) = (None, self.losses + 1),
            Tailed::Pages(PageNews::Changed(changed)) => {
                let Some(pages) = &mut self.pages else { return };
                pages.resize(changed.page_count as usize * PAGE_SIZE, 0);
                for (index, &number) in (0..).zip(&changed.numbers) {
                    let page = &mut pages[(number as usize - 1) * PAGE_SIZE..][..PAGE_SIZE];
                    changed.bytes.read_fully_at(page, index * PAGE_SIZE as u64).unwrap();
                }
            }
            Tailed::Base(base) => {
                self.pages = self.pages.take().or_else(|| self.tail.read_pages(bytes_of).unwrap());
                if let Some(pages) = &self.pages {
                    assert!(self.is_an_image(base.boundary.0), "wrong pages at {}", base.boundary);
                    let (file, options) = (Arc::new(pages.clone()), HistoryOptions::default());
                    let image =
                        DatabaseImage::new(Path::new("copy"), file, None, &options).unwrap();
                    assert_eq!(image.base().unwrap().schema, base.schema);
                }
                self.ledger.rebase(base);
            }
            Tailed::Damage(error) | Tailed::DamageBehind(error) => panic!("{error}"),
        }
    }

    /// The file is not cut when VACUUM shrinks the database.
    fn is_an_image(&self, boundary: u64) -> bool {
        let pages = self.pages.as_deref().unwrap_or_default();
        self.script.images.iter().any(|(at, image)| *at == boundary && pages.starts_with(image))
    }

    /// Looks right before each call for which `is_held`, and at the end.
    fn run(&mut self, mut is_held: impl FnMut(Call, &mut Tail) -> bool) {
        while let Some(call) = { self.engine.borrow().next_call() } {
            if is_held(call, &mut self.tail) {
                self.drain();
            }
            self.engine.borrow_mut().advance(1);
        }
        self.drain();
    }

    #[track_caller]
    fn has_all(&self, case: impl std::fmt::Debug) {
        assert!(self.failure.is_none(), "{case:?}: {:?}", self.failure);
        assert_eq!(self.ledger.count, self.script.commits.len(), "{case:?}");
        let last = &self.script.images.last().unwrap().1;
        assert!(self.pages.as_ref().is_none_or(|pages| pages.starts_with(last)), "{case:?}");
    }

    #[track_caller]
    fn has_lost_nothing(&self, case: impl std::fmt::Debug) {
        self.has_all(&case);
        assert_eq!(self.losses, 0, "{case:?}");
    }
}

fn is_a_cut(call: Call) -> bool {
    matches!(call, Call::CutLog | Call::CutWal | Call::FailedCut)
}

#[test]
fn with_each_wal_header_and_each_cut_held_nothing_is_ever_lost() {
    for seed in 0..150 {
        let script = random_script(seed, true);
        let mut backup = Backup::new(&script);
        backup.engine.borrow_mut().calls_per_tick = [1, 1000][seed as usize % 2];
        backup.run(|call, tail| {
            if call == Call::WalHeader {
                tail.look_before_new_wal();
            }
            is_a_cut(call)
        });
        backup.has_lost_nothing(seed);
    }
}

#[test]
fn a_tail_that_looks_after_each_call_needs_no_hold() {
    for seed in 0..50 {
        let script = random_script(seed, true);
        let mut backup = Backup::new(&script);
        backup.run(|_, _| true);
        backup.has_lost_nothing(seed);
    }
}

#[test]
fn a_wal_that_is_first_seen_after_its_pages_reached_the_file_must_be_the_next_by_its_counter() {
    for restarts in [false, true] {
        let mut script = script();
        commit(&mut script).checkpoint(Checkpoint::Whole);
        restarts.then(|| script.restart());
        commit(&mut script).checkpoint(Checkpoint::Whole);
        let mut backup = Backup::new(&script);
        backup.run(|call, _| call == Call::WalHeader || is_a_cut(call));
        backup.has_all(restarts);
        // The first WAL has no predecessor to count from.
        assert_eq!(backup.losses, 1 + usize::from(restarts));
    }
}

#[test]
fn a_tail_that_starts_in_the_middle_of_a_checkpoint_goes_on() {
    let mut script = script();
    commit(script.vacuum()).checkpoint(Checkpoint::Whole);
    let mut backup = Backup::after(&script, &[Call::WalCommit]);
    backup.engine.borrow_mut().advance_through(Call::CutWal);
    backup.run(|_, _| true);
    backup.has_lost_nothing(());
}

#[test]
fn a_cut_before_the_pages_are_copied_costs_only_those() {
    let mut script = script();
    commit(commit(&mut script)).checkpoint(Checkpoint::Whole);
    // Both cuts come before one observation, each time a later one.
    let outcomes = (0..30).map(|cut_at| {
        let mut backup = Backup::after(&script, &[Call::Append]);
        backup.drain();
        backup.engine.borrow_mut().advance_through(Call::WalCommit);
        let (engine, mut observations) = (backup.engine.clone(), 0..);
        let cut = move || {
            if observations.next() == Some(cut_at) {
                engine.borrow_mut().advance_through(Call::CutWal);
            }
        };
        interleaved(cut, || backup.drain());
        if backup.failure.is_none() {
            backup.has_all(cut_at);
        }
        (backup.failure.is_some(), backup.losses > 0)
    });
    let mut outcomes = Vec::from_iter(outcomes.skip_while(|&(has_gap, _)| has_gap));
    outcomes.dedup();
    assert_eq!(outcomes, [(false, true), (false, false)]);
}

#[test]
fn a_write_with_no_frame_and_no_wal_in_sight_ends_a_tail_for_good() {
    let mut script = script();
    commit(script.write_unlogged("DELETE FROM large WHERE rowid = 7"));
    let mut backup = Backup::new(&script);
    backup.run(|_, _| false);
    assert_eq!(backup.failure.unwrap().kind(), ErrorKind::Gap);
    assert!(backup.tail.take().unwrap().is_none());
}

#[test]
fn a_checkpoint_over_a_frame_that_cannot_be_verified_is_a_gap() {
    let mut script = script();
    commit(commit(&mut script)).checkpoint(Checkpoint::Whole);
    let mut backup = Backup::after(&script, &[Call::Append, Call::Append]);
    let log = backup.engine.borrow().db.with_extension("db-log");
    let mut bytes = std::fs::read(&log).unwrap();
    let checksum_at = bytes.len() - 8;
    bytes[checksum_at] ^= 1;
    std::fs::write(log, bytes).unwrap();
    backup.run(|_, _| true);
    let failure = backup.failure.expect("a commit was lost without a word");
    assert!(failure.kind() == ErrorKind::Gap && failure.cause().contains("bad frame"), "{failure}");
}

#[test]
fn under_random_schedules_pages_are_exact_or_said_to_be_lost() {
    let (mut whole, mut lossy, mut gaps) = (0, 0, 0);
    for seed in 0..40 {
        let script = random_script(seed, true);
        for schedule in seed * 20..(seed + 1) * 20 {
            let mut backup = Backup::new(&script);
            interleaved(bursts(&backup.engine, schedule), || backup.run(|_, _| true));
            backup.drain();
            if let Some(failure) = &backup.failure {
                assert_eq!(failure.kind(), ErrorKind::Gap, "{schedule}: {failure}");
                gaps += 1;
            } else {
                backup.has_all(schedule);
                *(if backup.losses == 0 { &mut whole } else { &mut lossy }) += 1;
            }
        }
    }
    assert!(whole.min(lossy).min(gaps) > 10, "{whole} whole, {lossy} with losses, {gaps} gaps");
}
