//! The evidence at checkpoints, against a simulated engine that can act between any two observations.

mod frames;
mod pages;
mod replaced;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use mvcc_log_testkit::simulated::{Checkpoint, Script, Simulation};
use mvcc_log_testkit::wait::PATIENCE;

use super::{Backlog, Message, spawn_reporting};

thread_local! {
    static BETWEEN: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) };
}

pub(super) fn let_the_engine_run() {
    // The hook is taken out while it runs, since it may observe the files itself.
    if let Some(mut act) = BETWEEN.take() {
        act();
        BETWEEN.set(Some(act));
    }
}

pub(crate) type SharedEngine = Rc<RefCell<Simulation>>;

/// Runs `work`, and `act` wherever that is about to observe a file.
pub(crate) fn interleaved<T>(act: impl FnMut() + 'static, work: impl FnOnce() -> T) -> T {
    BETWEEN.set(Some(Box::new(act)));
    let outcome = work();
    BETWEEN.set(None);
    outcome
}

/// Has the engine make up to `longest` calls before one observation in `rarity`.
fn bursts(engine: &SharedEngine, seed: u64) -> impl FnMut() + use<> {
    let (engine, mut rng) = (engine.clone(), fastrand::Rng::with_seed(seed));
    let (rarity, longest) = (rng.usize(2..40), rng.usize(1..12));
    move || {
        if rng.usize(..rarity) == 0 {
            engine.borrow_mut().advance(rng.usize(1..=longest));
        }
    }
}

/// A large table and a small one. The dropped one leaves a hole, so that VACUUM moves their root pages.
pub(crate) fn script() -> Script {
    Script::new(
        "CREATE TABLE gone(v); CREATE TABLE large(id INTEGER PRIMARY KEY, v);
         CREATE TABLE small(id INTEGER PRIMARY KEY, v); DROP TABLE gone;
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 60)
         INSERT INTO large(v) SELECT printf('%0200d', i) FROM n; INSERT INTO small(v) VALUES(0)",
    )
}

/// A commit that rewrites, adds and frees pages.
pub(crate) fn commit(script: &mut Script) -> &mut Script {
    let n = script.commits.len();
    let sql = format!(
        "UPDATE large SET v = printf('%0200d', -{n}) WHERE rowid % 9 = {n} % 9;
         INSERT INTO small(v) VALUES(printf('%0700d', {n})); DELETE FROM small WHERE rowid = {n} - 2"
    );
    script.commit(&sql, |_| {})
}

/// Commits, and every kind of checkpoint and restart.
pub(crate) fn random_script(seed: u64, with_vacuum: bool) -> Script {
    use Checkpoint::{Crashed, FailedLogCut, FailedWalCut, Passive, Whole};
    let (mut script, mut rng) = (script(), fastrand::Rng::with_seed(seed));
    for _ in 0..6 {
        (0..rng.usize(..3)).for_each(|_| _ = commit(&mut script));
        let kinds =
            [Whole, Whole, Whole, Crashed, FailedLogCut, FailedWalCut, Passive(0), Passive(2)];
        let how = rng.choice(kinds).unwrap();
        script.checkpoint_beside(how, |script| _ = commit(script));
        match rng.usize(..6) {
            0 if how != Passive(2) => script.restart(),
            1 if with_vacuum => script.vacuum(),
            _ => &mut script,
        };
    }
    script
}

#[test]
fn a_panic_of_the_tailer_reaches_its_consumer() {
    let backlog = Arc::new(Backlog::default());
    spawn_reporting(Path::new("app.db-log"), backlog.clone(), || panic!("on purpose")).unwrap();
    let Some(Message::Failed(error)) = backlog.pop(PATIENCE) else {
        panic!("the consumer was left waiting");
    };
    assert!(error.cause().contains("panicked"), "{error}");
}
