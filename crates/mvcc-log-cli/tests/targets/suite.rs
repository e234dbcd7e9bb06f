//! The promises that every target keeps.

use std::process::Command;

use mvcc_log_testkit::{Contents, Workload, case, corpus, crashed, fixtures, synthetic};

use crate::common::{Invocation, eventually};
use crate::proxy::{Proxy, Then};
use crate::sinks::{Served, Sink};
use crate::sources::{Growing, Written, seeds};

pub(crate) fn every_scenario_arrives<S: Sink>() {
    let sink = S::start();
    for case in corpus().into_iter().chain(crashed()).step_by(S::stride()) {
        let (db, name) = (case.db(), case.to_string().replace(['/', '.'], "_"));
        sink.replicate(&db, &name).key(case.key()).ok();
        sink.replicate(&db, &name).key(case.key()).ok().says("applied 0 transactions");
        sink.assert_holds(&name, case.expected());
        sink.assert_exact(&name, &db, case.key());
        let status = sink.status(&db, &name).key(case.key()).ok().json();
        assert_eq!(
            (&status["lag"]["transactions"], &status["epoch"]),
            (&0.into(), &1.into()),
            "{case}"
        );
    }
}

pub(crate) fn a_log_that_grows_frame_by_frame_arrives<S: Sink>() {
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

pub(crate) fn another_history_is_refused_until_resync<S: Sink>() {
    let (sink, first, second) = (S::start(), case("keys", "portable"), case("shop", "portable"));
    sink.replicate(&first.db(), "r").ok();
    sink.replicate(&second.db(), "r").fails(5, "error");
    sink.replicate(&first.db(), "r").args(&["--table", "swap"]).fails(1, "--resync");
    sink.assert_exact("r", &first.db(), None);
    sink.replicate(&second.db(), "r").arg("--resync").ok();
    sink.assert_holds("r", second.expected());
}

pub(crate) fn a_follower_reports_and_a_missing_source_is_recorded<S: Sink>() {
    let (sink, source) = (S::start(), synthetic::Growing::shop(4));
    let status = || sink.status(&source.db, "r").ok().json();
    sink.replicate(&source.db, "r").ok();
    sink.replicate(&source.folder.path().join("gone.db"), "r").fails(1, "gone.db");
    sink.status(&source.db, "r").arg("--check").fails(1, "gone.db");
    let mut follower = sink.replicate(&source.db, "r").arg("--follow").spawn();
    eventually("a report", || status()["follower"]["interval"] == 5);
    source.grow_to(8);
    eventually("the commits", || status()["lag"]["transactions"] == 0);
    sink.status(&source.db, "r").arg("--check").ok();
    follower.stop();
    sink.replicate(&source.db, "r").ok();
    assert!(status()["follower"].is_null());
}

pub(crate) fn another_source_is_not_taken_for_a_gap<S: Sink>() {
    let (sink, other) = (S::start(), case("checkpoint", "portable"));
    let source = synthetic::Growing::shop(2);
    sink.replicate(&source.db, "r").ok();
    sink.replicate(&other.db(), "r").fails(5, "its source is");
    sink.assert_exact("r", &source.db, None);
    // A name is recorded even with nothing to apply, and then counts in place of the path.
    sink.replicate(&source.db, "r").args(&["--source-name", "acme"]).ok();
    sink.replicate(&other.db(), "r").args(&["--source-name", "globex"]).fails(5, "acme");
    sink.replicate(&other.db(), "r").args(&["--source-name", "acme"]).ok().says("gap: ");
    sink.assert_holds("r", other.expected());
}

pub(crate) fn custom_types_arrive_as_select_returns_them<S: Sink>() {
    let (sink, folder) = (S::start(), fixtures().join("types"));
    let mut expected = Contents::parse(&std::fs::read(folder.join("expected.json")).unwrap());
    sink.replicate(&folder.join("app.db"), "r")
        .arg("--as-stored")
        .ok()
        .says("\"weight\"")
        .says("as stored");
    expected.tables.insert("parcels".into(), [(1, vec![10.into()])].into());
    S::blur(&mut expected.tables);
    let held = sink.tables("r");
    for table in ["fees", "prefs", "docs", "lists", "parcels"] {
        assert_eq!(held[table], expected.tables[table], "{table}");
    }
}

pub(crate) fn other_data_is_refused<S: Sink>() {
    let sink = S::start();
    let is_untouched = sink.plant_other_data("r");
    for options in [&[][..], &["--resync"], &["--follow"]] {
        sink.replicate(&case("shop", "portable").db(), "r").args(options).fails(1, "other data");
    }
    assert!(is_untouched());
}

pub(crate) fn a_newer_replicator_fences_the_older<S: Sink>() {
    let (sink, case, folder) = (S::start(), case("keys", "portable"), tempfile::tempdir().unwrap());
    let mut source = Growing::of_case(&case, &folder);
    source.grow(3);
    let mut older = sink.replicate(&source.db, "r").arg("--follow").spawn();
    // The time is recorded last, so the older one is idle after it.
    sink.await_end(&source.db, "r");
    eventually("the commit", || sink.status(&source.db, "r").ok().json()["updated_at"].is_u64());
    older.signal("STOP");
    source.grow(3);
    sink.replicate(&source.db, "r").ok();
    let fenced_at = sink.tables("r");
    source.grow(usize::MAX);
    older.signal("CONT");
    older.wait().exits(1).says("fenced");
    assert_eq!(sink.tables("r"), fenced_at);
    sink.replicate(&source.db, "r").ok();
    sink.assert_holds("r", case.expected());
    sink.assert_exact("r", &source.db, None);
}

pub(crate) fn replicators_that_start_together_double_nothing<S: Sink>() {
    let (sink, case) = (S::start(), case("keys", "portable"));
    for name in ["a", "b", "c", "d", "e"] {
        for mut racer in [(); 3].map(|()| sink.replicate(&case.db(), name).spawn()) {
            let outcome = racer.wait();
            assert!(outcome.code == Some(0) || outcome.stderr.contains("fenced"), "{outcome:?}");
        }
        sink.replicate(&case.db(), name).ok();
        sink.assert_holds(name, case.expected());
        sink.assert_exact(name, &case.db(), None);
    }
}

pub(crate) fn random_workloads_with_gaps_arrive<S: Sink>() {
    workloads_arrive::<S>(Workload::new);
}

pub(crate) fn wide_workloads_with_gaps_arrive<S: Sink>() {
    workloads_arrive::<S>(Workload::wide);
}

fn workloads_arrive<S: Sink>(workload: fn(u64) -> Workload) {
    let (sink, mut gaps, mut compared) = (S::start(), 0, 0);
    for seed in seeds(4) {
        let (source, mut workload, name) = (Written::by(""), workload(seed), format!("seed{seed}"));
        for _ in 0..6 {
            // Now and then the engine cannot recover its own files, and so gives no right answer.
            let script = workload.script(15);
            let written = source.engine.try_run(&script);
            let Ok(expected) = written.and_then(|_| source.engine.try_contents()) else { break };
            gaps += catch_up(&script, || sink.replicate(&source.engine.db, &name))
                .matches("gap: ")
                .count();
            sink.assert_holds(&name, expected);
            compared += 1;
        }
    }
    println!("{compared} states compared, {gaps} gaps");
    assert!(gaps > 0 && compared >= seeds(4).count() * 5);
}

/// Replicates a script, and returns the notes. VACUUM reprints the SQL of an altered table without a commit, which to a
/// target at an empty log is another history.
#[track_caller]
pub(crate) fn catch_up(script: &str, replicate: impl Fn() -> Invocation) -> String {
    let outcome = replicate().run();
    if script.contains("VACUUM") && outcome.stderr.contains("changed without a commit") {
        println!("a resync after VACUUM");
        return replicate().arg("--resync").ok().stderr;
    }
    outcome.exits(0).stderr
}

pub(crate) fn kills_lose_and_double_nothing<S: Sink>() {
    let (sink, written, mut random) =
        (S::start(), Written::orders(40, 300), fastrand::Rng::with_seed(7));
    let (expected, mut source) =
        (written.engine.contents(), Growing::of(written.engine.db.clone()));
    while source.grow(2) {
        let follower = sink.follow_partway(&source.db, "r", &mut random);
        assert!(follower.kill(), "the follower ended by itself");
    }
    sink.replicate(&source.db, "r").ok();
    sink.assert_holds("r", expected);
    sink.assert_exact("r", &source.db, None);
}

pub(crate) fn server_restarts_lose_and_double_nothing<S: Served>() {
    let (mut sink, written) = (S::start_alone(), Written::orders(30, 300));
    let (expected, mut source) =
        (written.engine.contents(), Growing::of(written.engine.db.clone()));
    source.grow(1);
    let proxy = Proxy::counting(sink.port());
    let mut follower = S::replicate_at(proxy.port, &source.db, "r").arg("--follow").spawn();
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
    follower.stop().says(S::ON_RETRY);
    sink.assert_holds("r", expected);
    sink.assert_exact("r", &source.db, None);
}

pub(crate) fn lost_acknowledgements_lose_and_double_nothing<S: Served>() {
    let (sink, written) = (S::start(), Written::orders(4, 200));
    let (expected, mut source) =
        (written.engine.contents(), Growing::of(written.engine.db.clone()));
    let proxy = Proxy::start(sink.port(), S::WRITE, S::WRITES_TO_PROGRESS, Then::Again);
    source.grow(2);
    let mut follower = S::replicate_at(proxy.port, &source.db, "r").arg("--follow").spawn();
    while source.grow(1) {
        sink.await_end(&source.db, "r");
    }
    eventually("three lost answers", || proxy.cuts() >= 3);
    follower.stop().says(S::ON_RETRY);
    sink.assert_holds("r", expected);
    sink.assert_exact("r", &source.db, None);
}

pub(crate) fn a_silent_server_is_an_error<S: Served>() {
    let (sink, case) = (S::start(), case("shop", "portable"));
    let proxy = Proxy::start(sink.port(), S::WRITE, 1, Then::Silence);
    S::replicate_at(proxy.port, &case.db(), "r").spawn().wait().exits(1).says("answer");
    sink.replicate(&case.db(), "r").ok();
    sink.assert_exact("r", &case.db(), None);
}

pub(crate) fn the_log_tells_of_the_run_and_of_no_value<S: Sink>() {
    let (sink, case) = (S::start(), case("shop", "portable"));
    let log = sink.replicate(&case.db(), "detailed").arg("-vv").ok().stderr;
    let usual = sink.replicate(&case.db(), "usual").ok().stderr;
    for step in ["taking an epoch", "to a snapshot", "committed a batch"] {
        assert!(log.contains(step) && !usual.contains(step), "{step}: {log}{usual}");
    }
    let rows = case.expected().tables.into_values().flat_map(|rows| rows.into_values());
    let texts: Vec<_> =
        rows.flatten().filter_map(|value| value.as_str().map(String::from)).collect();
    assert!(!texts.is_empty() && !texts.iter().any(|text| log.contains(text)), "{texts:?}: {log}");
}

/// Each commit is a run of its own, and the checkpoint leaves only the target knowing the columns' first names.
pub(crate) fn no_file_has_a_hidden_value<S: Sink>() {
    let (sink, source) = (S::start(), Written::by(""));
    let steps = [
        "CREATE TABLE users(mail TEXT PRIMARY KEY, name TEXT, ssn INT UNIQUE DEFAULT 'secret-0')\nCREATE INDEX i ON users(ssn, name)",
        "INSERT INTO users VALUES('secret-1@x', 'in plain sight', 'secret-2'), ('secret-3@x', 'bob', NULL)",
        "UPDATE users SET mail = 'secret-4@x', ssn = 'secret-5' WHERE name = 'bob'",
        "ALTER TABLE users RENAME COLUMN ssn TO tax\nALTER TABLE users RENAME TO people",
        "BEGIN\nCREATE TABLE tmp(name TEXT, tax INT, mail TEXT PRIMARY KEY)\nINSERT INTO tmp SELECT name, tax, mail FROM people\n\
         DROP TABLE people\nALTER TABLE tmp RENAME TO people\nCOMMIT",
        // As Alembic renames a column, with a run after each of its two transactions.
        "CREATE TABLE _alembic_tmp_people(name TEXT, tax_id INT, mail TEXT PRIMARY KEY)",
        "BEGIN\nINSERT INTO _alembic_tmp_people SELECT * FROM people\nDROP TABLE people\n\
         ALTER TABLE _alembic_tmp_people RENAME TO people\nCOMMIT",
        "CREATE TABLE x(a TEXT, b INT)",
        "INSERT INTO x SELECT name, tax_id FROM people",
        "INSERT INTO people VALUES('cy', 'secret-6', 'secret-7@x')\nPRAGMA wal_checkpoint(TRUNCATE)",
        "DELETE FROM people WHERE name = 'bob'",
    ];
    for step in steps {
        source.engine.run(&format!("{step}\n"));
        let mut replicate = sink.replicate(&source.engine.db, "r").args(S::WITH_OLD_ROWS);
        replicate.0.env("MVCC_LOG_HASH_KEY", "sixteen bytes or more");
        let said = replicate
            .args(&["--exclude-column", "users.ssn", "--hash-column", "users.mail", "-vv"])
            .ok()
            .stderr;
        assert!(!said.contains("secret"), "{said}");
    }
    let people = Vec::from_iter(sink.tables("r").remove("people").unwrap().into_values());
    assert!(
        people.len() == 2
            && people.iter().all(|row| row.len() == 2 && row[1].as_str().unwrap().len() == 64),
        "{people:?}"
    );
    let has = |text: &str| {
        Command::new("grep").args(["-rqaF", text]).arg(sink.files()).status().unwrap().code()
    };
    assert_eq!((has("in plain sight"), has("secret-")), (Some(0), Some(1)));
}
