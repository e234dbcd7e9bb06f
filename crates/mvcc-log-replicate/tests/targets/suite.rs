//! The promises that every target keeps.

use mvcc_log_cdc::Notice;
use mvcc_log_replicate::ErrorKind::{Fenced, Refused, Unavailable};
use mvcc_log_replicate::Remedy;
use mvcc_log_servers::sinks::Served;
use mvcc_log_testkit::proxy::{Proxy, Then};
use mvcc_log_testkit::sources::{Growing, Written, seeds};
use mvcc_log_testkit::wait::eventually;
use mvcc_log_testkit::{Contents, Workload, case, corpus, crashed, fixtures, synthetic};

use crate::common::{DIVERGED, Driven, Outcome, Run, event};

pub(crate) fn every_scenario_arrives<S: Driven>() {
    let sink = S::start();
    for case in corpus().into_iter().chain(crashed()).step_by(S::stride()) {
        let (db, name) = (case.db(), case.to_string().replace(['/', '.'], "_"));
        sink.replicate(&db, &name).key(case.key()).ok();
        sink.replicate(&db, &name).key(case.key()).ok().applied(0);
        sink.assert_holds(&name, case.expected());
        sink.assert_exact(&name, &db, case.key());
        let run = sink.replicate(&db, &name).key(case.key());
        assert_eq!((run.has_caught_up(), run.state().epoch), (true, 1), "{case}");
    }
}

pub(crate) fn a_log_that_grows_frame_by_frame_arrives<S: Driven>() {
    let sink = S::start();
    let scenarios = ["checkpoint", "columns", "keys", "recreate", "rename", "reused", "shifted"];
    for scenario in scenarios.into_iter().step_by(S::stride()) {
        let (case, folder) = (case(scenario, "plain"), tempfile::tempdir().unwrap());
        let mut source = Growing::of_case(&case, &folder);
        while source.grow(1) {
            sink.replicate(&source.db, scenario).ok();
        }
        sink.assert_holds(scenario, case.expected());
        sink.assert_exact(scenario, &source.db, None);
    }
}

pub(crate) fn another_history_is_refused_until_resync<S: Driven>() {
    let (sink, first, second) = (S::start(), case("keys", "portable"), case("shop", "portable"));
    sink.replicate(&first.db(), "r").ok();
    sink.replicate(&second.db(), "r").fails(DIVERGED, "");
    sink.replicate(&first.db(), "r").only("swap").advises(Refused, Remedy::SameFilterOrResync);
    sink.assert_exact("r", &first.db(), None);
    sink.replicate(&second.db(), "r").resync().ok();
    sink.assert_holds("r", second.expected());
}

pub(crate) fn another_source_is_not_taken_for_a_gap<S: Driven>() {
    let (sink, other) = (S::start(), case("checkpoint", "portable"));
    let source = synthetic::Growing::shop(2);
    sink.replicate(&source.db, "r").ok();
    sink.replicate(&other.db(), "r").fails(DIVERGED, "its source is");
    sink.assert_exact("r", &source.db, None);
    // A name is recorded even with nothing to apply, and then counts in place of the path.
    sink.replicate(&source.db, "r").named("acme").ok();
    sink.replicate(&other.db(), "r").named("globex").fails(DIVERGED, "acme");
    sink.replicate(&other.db(), "r").named("acme").ok().reports(event!(Gap { .. }));
    sink.assert_holds("r", other.expected());
}

pub(crate) fn custom_types_arrive_as_select_returns_them<S: Driven>() {
    let (sink, folder) = (S::start(), fixtures().join("types"));
    let mut expected = Contents::parse(&std::fs::read(folder.join("expected.json")).unwrap());
    sink.replicate(&folder.join("app.db"), "r")
        .keeping_stored_forms()
        .ok()
        .reports(event!(Source(Notice::TypeAsStored { column, .. }) if column == "weight"));
    expected.tables.insert("parcels".into(), [(1, vec![10.into()])].into());
    S::blur(&mut expected.tables);
    let held = sink.tables("r");
    for table in ["fees", "prefs", "docs", "lists", "parcels"] {
        assert_eq!(held[table], expected.tables[table], "{table}");
    }
}

pub(crate) fn rows_that_change_with_no_frame_are_sent_anew<S: Driven>() {
    let (sink, source) = (S::start(), Written::by(""));
    for script in [
        "CREATE TABLE notes(id INTEGER PRIMARY KEY, body TEXT)\nINSERT INTO notes VALUES(1, 'erased'), (2, 'b'), (3, 'c')\n\
         ALTER TABLE notes ADD COLUMN state TEXT DEFAULT 'old'\nPRAGMA wal_checkpoint(TRUNCATE)\nDELETE FROM notes WHERE id = 1\n",
        "ALTER TABLE notes ALTER COLUMN state TO stage TEXT DEFAULT 'new'\n",
        "ALTER TABLE notes ADD COLUMN cents INT DEFAULT 5\nUPDATE notes SET body = 'd' WHERE id = 3\n",
        "CREATE TABLE copy(id INTEGER PRIMARY KEY, body TEXT)\nINSERT INTO copy SELECT id, stage FROM notes\nDROP TABLE notes\n\
         ALTER TABLE copy RENAME TO notes\n",
        "DELETE FROM notes WHERE id = 2\nPRAGMA wal_checkpoint(TRUNCATE)\n",
    ] {
        source.engine.run(script);
        sink.replicate(&source.engine.db, "r").only("notes").ok();
        sink.assert_holds("r", source.engine.contents());
    }
}

pub(crate) fn other_data_is_refused<S: Driven>() {
    let sink = S::start();
    let is_untouched = sink.plant_other_data("r");
    let run = || sink.replicate(&case("shop", "portable").db(), "r");
    for outcome in [run().run(), run().resync().run(), run().follow().wait()] {
        outcome.fails(Refused, "other data");
    }
    assert!(is_untouched());
}

pub(crate) fn a_newer_replicator_fences_the_older<S: Driven>() {
    let (sink, case) = (S::start(), case("keys", "portable"));
    // The older one follows a copy of its own, so it sees nothing to do while the newer one runs.
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [mut source, mut copy] = folders.each_ref().map(|folder| Growing::of_case(&case, folder));
    copy.grow(3);
    let older = sink.replicate(&copy.db, "r").follow();
    // The time is recorded last, so the older one is idle after it.
    sink.await_end(&copy.db, "r");
    eventually("the commit", || sink.replicate(&copy.db, "r").state().updated_at.is_some());
    source.grow(6);
    sink.replicate(&source.db, "r").ok();
    let fenced_at = sink.tables("r");
    source.grow(usize::MAX);
    copy.grow(usize::MAX);
    older.wait().fails(Fenced, "fenced");
    assert_eq!(sink.tables("r"), fenced_at);
    sink.replicate(&source.db, "r").ok();
    sink.assert_holds("r", case.expected());
    sink.assert_exact("r", &source.db, None);
}

pub(crate) fn replicators_that_start_together_double_nothing<S: Driven>() {
    let (sink, case) = (S::start(), case("keys", "portable"));
    for name in ["a", "b", "c", "d", "e"] {
        for racer in [(); 3].map(|()| sink.replicate(&case.db(), name).spawn()) {
            let outcome = racer.wait();
            assert!(
                outcome.result.as_ref().err().is_none_or(|error| error.kind() == Fenced),
                "{outcome:?}"
            );
        }
        sink.replicate(&case.db(), name).ok();
        sink.assert_holds(name, case.expected());
        sink.assert_exact(name, &case.db(), None);
    }
}

pub(crate) fn random_workloads_with_gaps_arrive<S: Driven>() {
    workloads_arrive::<S>(Workload::new);
}

pub(crate) fn wide_workloads_with_gaps_arrive<S: Driven>() {
    workloads_arrive::<S>(Workload::wide);
}

fn workloads_arrive<S: Driven>(workload: fn(u64) -> Workload) {
    let (sink, mut gaps, mut compared) = (S::start(), 0, 0);
    for seed in seeds(4) {
        let (source, mut workload, name) = (Written::by(""), workload(seed), format!("seed{seed}"));
        for _ in 0..6 {
            // Now and then the engine cannot recover its own files, and so gives no right answer.
            let script = workload.script(15);
            let written = source.engine.try_run(&script);
            let Ok(expected) = written.and_then(|_| source.engine.try_contents()) else { break };
            let outcome = catch_up(&script, sink.replicate(&source.engine.db, &name));
            gaps += outcome.events.into_iter().filter(event!(Gap { .. })).count();
            sink.assert_holds(&name, expected);
            compared += 1;
        }
    }
    println!("{compared} states compared, {gaps} gaps");
    assert!(gaps > 0 && compared >= seeds(4).count() * 5);
}

/// Replicates a script. VACUUM reprints the SQL of an altered table without a commit, which to a
/// target at an empty log is another history.
#[track_caller]
pub(crate) fn catch_up(script: &str, run: Run) -> Outcome {
    let outcome = run.clone().run();
    if script.contains("VACUUM")
        && outcome
            .result
            .as_ref()
            .is_err_and(|error| error.cause().contains("changed without a commit"))
    {
        println!("a resync after VACUUM");
        return run.resync().ok();
    }
    outcome.ok()
}

pub(crate) fn server_restarts_lose_and_double_nothing<S: Driven + Served>() {
    let (mut sink, written) = (S::start_alone(), Written::orders(30, 300));
    let (expected, mut source) =
        (written.engine.contents(), Growing::of(written.engine.db.clone()));
    source.grow(1);
    let proxy = Proxy::counting(sink.port());
    let follower = S::replicate_at(proxy.port, &source.db, "r").follow();
    // Before a batch, at its first request, and among its rows.
    for bytes in [0, 1, 20_000] {
        sink.await_end(&source.db, "r");
        let goal = proxy.sent_bytes() + bytes;
        source.grow(9);
        eventually("the follower to write", || proxy.sent_bytes() >= goal);
        sink.crash_and_restart();
    }
    source.grow(usize::MAX);
    sink.await_end(&source.db, "r");
    follower.stop();
    // A crash between two requests is no failure to report, but each one takes a new connection.
    assert!(proxy.connections() > 3, "{}", proxy.connections());
    sink.assert_holds("r", expected);
    sink.assert_exact("r", &source.db, None);
}

pub(crate) fn lost_acknowledgements_lose_and_double_nothing<S: Driven + Served>() {
    let (sink, written) = (S::start(), Written::orders(4, 200));
    let (expected, mut source) =
        (written.engine.contents(), Growing::of(written.engine.db.clone()));
    let proxy = Proxy::start(sink.port(), S::WRITE, S::WRITES_TO_PROGRESS, Then::Again);
    source.grow(2);
    let follower = S::replicate_at(proxy.port, &source.db, "r").follow();
    while source.grow(1) {
        sink.await_end(&source.db, "r");
    }
    eventually("three lost answers", || proxy.cuts() >= 3);
    let events = follower.stop().events;
    assert!(!S::REPORTS_RETRIES || events.iter().any(event!(Retrying { .. })), "{events:?}");
    sink.assert_holds("r", expected);
    sink.assert_exact("r", &source.db, None);
}

pub(crate) fn a_silent_server_is_an_error<S: Driven + Served>() {
    let (sink, case) = (S::start(), case("shop", "portable"));
    let proxy = Proxy::start(sink.port(), S::WRITE, 1, Then::Silence);
    S::replicate_at(proxy.port, &case.db(), "r").spawn().wait().fails(Unavailable, "answer");
    sink.replicate(&case.db(), "r").ok();
    sink.assert_exact("r", &case.db(), None);
}
