//! Old rows, `query` and `undo`, with the engine's own SELECT before each commit as the right answer.

use std::io::Write;
use std::path::{Path, PathBuf};

use mvcc_log_testkit::{Contents, Engine, Model, Setup, Workload, values_of_event};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{Invocation, mvcc_log, row_events};
use crate::differential::{for_each_seed, refuse_stray_triggers};

const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)\n";
const STEPS: usize = 60;
const UNDONE: usize = 3;
const QUERIED: usize = 3;

/// The engine under a backup, so that every commit is kept.
pub(crate) struct Recorded {
    pub(crate) engine: Engine,
    pub(crate) archive: PathBuf,
    /// What the engine held after each statement.
    states: Vec<Contents>,
    /// Those states with virtual columns too.
    selected: Vec<Contents>,
    _folder: TempDir,
}

impl Recorded {
    /// The error is the output of an engine that died.
    pub(crate) fn of(script: &str, setup: Setup) -> Result<Self, String> {
        let folder = tempfile::tempdir().unwrap();
        let (engine, archive) = (Engine::new(folder.path(), setup), folder.path().join("archive"));
        let mut selected = vec![Contents::default()];
        for part in script.split("-- restart\n") {
            let run = engine.command("run");
            let backup =
                mvcc_log!["backup", engine.db, archive, "--", run.get_program()].key(setup.key());
            let backup = run
                .get_args()
                .fold(backup, Invocation::arg)
                .arg("--keep-going")
                .args(setup.plain.then_some("--plain").as_slice());
            let script = String::from_iter(part.lines().map(|line| format!("{line}\n.dump\n")));
            let outcome =
                backup.with_input(format!("PRAGMA synchronous = OFF\n{script}").as_bytes());
            if outcome.code != Some(0) && !outcome.stderr.contains("mvcc-log: error") {
                return Err(outcome.stderr);
            }
            let outcome = outcome.exits(0);
            let mut dumps: Vec<_> =
                outcome.text().lines().filter(|line| line.starts_with('{')).collect();
            dumps.dedup();
            selected.extend(dumps.into_iter().map(|dump| Contents::parse(dump.as_bytes())));
        }
        refuse_stray_triggers(&engine)?;
        let states = selected.iter().cloned().map(Contents::without_virtual_columns).collect();
        Ok(Self { engine, archive, states, selected, _folder: folder })
    }

    pub(crate) fn ours(&self, invocation: Invocation) -> Invocation {
        invocation.key(self.engine.setup.key())
    }

    pub(crate) fn changes(&self, source: &Path) -> Invocation {
        self.ours(mvcc_log!["changes", source, "--before-images", "--on-gap", "snapshot"])
    }

    /// Restores the commit, has the engine run the undoing of `commits`, and returns the warnings and what it then holds.
    fn undo(&self, position: &str, commits: &[&str], setting: &str) -> (String, Contents) {
        let folder = tempfile::tempdir().unwrap();
        let copy = Engine::new(folder.path(), self.engine.setup);
        self.ours(mvcc_log!["restore", self.archive, copy.db, "--until", position]).ok();
        let undone = self.ours(mvcc_log!["undo", self.archive]).args(commits).ok();
        let errors = copy.try_run(&format!("{setting}\n{}", undone.text()));
        assert_eq!(errors, Ok(String::new()), "{}", undone.text());
        (undone.stderr, copy.contents().without_virtual_columns())
    }
}

fn position(transaction: &[Value]) -> &str {
    transaction.last().unwrap()["position"].as_str().unwrap()
}

#[test]
#[ignore = "needs the engine"]
fn differential_old_rows_queries_and_undoing_give_the_engines_earlier_rows() {
    for_each_seed(|seed| {
        let cipher = [None, None, Some("aes256gcm"), None, Some("aegis128l")][seed as usize % 5];
        let script = crate::differential::shown(Workload::new(seed).script(STEPS));
        let history = Recorded::of(&script, Setup { plain: seed % 2 == 1, cipher })?;
        let events = history.changes(&history.archive).ok().events();
        let transactions: Vec<_> =
            events.split_inclusive(|event| event["op"] == "commit").collect();
        let (mut model, mut states, mut undoable) =
            (Model::default(), &history.states[..], Vec::new());
        let mut before_each = Vec::new();
        for (ordinal, &transaction) in transactions.iter().enumerate() {
            let held = model.contents().tables;
            let at = states.iter().position(|state| state.tables == held);
            states = &states[at.unwrap_or_else(|| {
                panic!("the engine never held the rows before {transaction:?}")
            })..];
            before_each.push(history.states.len() - states.len());
            let old_name = |table: &Value| {
                let is_it = |event: &&Value| {
                    event["action"] == "alter"
                        && event["type"] == "table"
                        && event["name"] == *table
                };
                transaction
                    .iter()
                    .find(is_it)
                    .map_or(table, |alter| &alter["old_name"])
                    .as_str()
                    .unwrap()
                    .to_owned()
            };
            for event in transaction
                .iter()
                .filter(|event| event["op"] == "update" || event["op"] == "delete")
            {
                let selected = &states[0].tables[&old_name(&event["table"])]
                    [&event["rowid"].as_i64().unwrap()];
                assert_eq!(values_of_event(&event["old_row"]), *selected, "{event}");
            }
            if transaction.iter().all(|event| {
                ["insert", "update", "delete", "commit"].contains(&event["op"].as_str().unwrap())
            }) {
                undoable.push(ordinal);
            }
            model.fold(transaction);
        }

        let mut random = fastrand::Rng::with_seed(seed);
        if model.gaps == 0 {
            let live = history.changes(&history.engine.db).ok().events();
            assert!(
                row_events(&events).ends_with(&row_events(&live)),
                "the database gives other rows"
            );
            let at = random.usize(..transactions.len());
            let resumed =
                history.changes(&history.engine.db).arg("--archive").arg(&history.archive);
            let resumed = resumed.args(&["--from", position(transactions[at])]).ok().events();
            assert_eq!(resumed, transactions[at + 1..].concat());
        }
        for last in random.choose_multiple(undoable.iter().copied(), UNDONE) {
            let earliest = (1..=last).rev().take_while(|it| undoable.contains(it)).last();
            let (first, end) =
                (random.usize(earliest.unwrap_or(last)..=last), position(transactions[last]));
            let commits = match first == last {
                true => vec![end],
                false => vec!["--from", position(transactions[first - 1]), "--until", end],
            };
            let before = &history.states[before_each[first]];
            history
                .undo(end, &commits, "")
                .1
                .assert_has_rows_of(before, format_args!("undoing {commits:?}"));
        }
        for next in random.choose_multiple(1..transactions.len(), QUERIED) {
            let held = &history.selected[before_each[next]];
            crate::past::assert_queries_give(&history, position(transactions[next - 1]), held);
        }
        Ok(())
    });
}

/// Undoes the last commit, and returns the warnings.
fn undo_last(script: &str, setting: &str) -> String {
    let history = Recorded::of(script, Setup { plain: true, cipher: None }).unwrap();
    let [.., before, after] = &history.states[..] else { panic!("too few states") };
    assert_ne!(before.tables, after.tables);
    let events = history.changes(&history.archive).ok().events();
    let (warnings, held) = history.undo(position(&events), &[position(&events)], setting);
    held.assert_has_rows_of(before, script);
    warnings
}

#[test]
#[ignore = "needs the engine"]
fn undoing_keeps_awkward_names_and_values_as_data() {
    let table = r#""a""; DROP TABLE other; --""#;
    let values = "('it''s'); --', -0.0), (char(10, 0, 27, 8238), 1e308), (x'', 5e-324), ('1', 1), (1.0, -9223372036854775808), \
                  (9e999, -9e999), (0.1 + 0.2, 123456789.123456789e-40), (NULL, 'COMMIT;')".replace("'); --'", "); --'");
    let script = format!(
        "CREATE TABLE other(x)\nCREATE TABLE {table}(rowid, \"_rowid \"\" ]\")\nINSERT INTO {table} VALUES {values}\n{CHECKPOINT}"
    );
    assert_eq!(undo_last(&format!("{script}DELETE FROM {table}\n"), ""), "");
    assert_eq!(
        undo_last(&format!("{script}UPDATE {table} SET rowid = 1, \"_rowid \"\" ]\" = 1.0\n"), ""),
        ""
    );
    let typed = "CREATE TABLE t(id uuid PRIMARY KEY, n numeric(9, 2), j jsonb, b boolean, list INTEGER[]) STRICT\n\
                 INSERT INTO t VALUES('01234567-89ab-cdef-0123-456789abcdef', '12.50', '{\"a\": [1]}', 1, ARRAY[1, 2])\n";
    let wide =
        Vec::from_iter((0..300).map(|column| format!("c{column} DEFAULT {column}"))).join(", ");
    let wide = format!("CREATE TABLE t(b, {wide})\nINSERT INTO t(b) VALUES(1)\n");
    for table in [typed, &wide] {
        for change in ["", "UPDATE t SET b = 0\n", "DELETE FROM t\n"] {
            assert_eq!(undo_last(&format!("{table}{change}"), ""), "");
        }
    }
}

#[test]
#[ignore = "needs the engine"]
fn undoing_gets_unique_values_back_in_any_order() {
    let swap = |column: &str, first: &str, second: &str| {
        format!(
            "BEGIN\nUPDATE t SET {column} = NULL WHERE id = 1\nUPDATE t SET {column} = {first} WHERE id = 2\nUPDATE t SET {column} = {second} WHERE id = 1\nCOMMIT\n"
        )
    };
    for (columns, index, change) in [
        ("v UNIQUE, w", "", swap("v", "'a'", "'b'")),
        ("v TEXT COLLATE NOCASE, w, UNIQUE(v)", "", swap("v", "'A'", "'B'")),
        ("v, w", "CREATE UNIQUE INDEX i ON t(lower(v))", swap("v", "'A'", "'B'")),
        ("v, w", "CREATE UNIQUE INDEX i ON t(length(v)) WHERE w = 1", swap("w", "1", "0")),
        ("v UNIQUE, w", "", "REPLACE INTO t VALUES(2, 'a', 5), (3, 'b', 5)\n".into()),
    ] {
        undo_last(
            &format!(
                "CREATE TABLE t(id INTEGER PRIMARY KEY, {columns})\n{index}\nINSERT INTO t VALUES(1, 'a', 1), (2, 'b', 0)\n{change}"
            ),
            "",
        );
    }
}

#[test]
#[ignore = "needs the engine"]
fn undoing_puts_parents_first_and_keeps_triggers_and_cascades_from_acting_again() {
    let on = "PRAGMA foreign_keys = ON";
    let family = format!(
        "{on}\nCREATE TABLE child(parent REFERENCES parent ON DELETE CASCADE)\nCREATE TABLE parent(id INTEGER PRIMARY KEY, code UNIQUE)\n\
         CREATE TABLE toy(parent REFERENCES parent)\nINSERT INTO parent VALUES(1, 'a'), (2, 'b')\nINSERT INTO child VALUES(1), (2)\n"
    );
    assert_eq!(undo_last(&format!("{family}DELETE FROM parent\n"), on), "");
    assert_eq!(undo_last(&format!("{family}UPDATE parent SET code = code || code\n"), on), "");
    let born = format!(
        "{family}BEGIN\nINSERT INTO parent VALUES(3, 'c')\nINSERT INTO toy VALUES(3)\nCOMMIT\n"
    );
    assert!(undo_last(&born, on).contains("a row of table \"child\" stays"));
    let logged = "CREATE TRIGGER born AFTER INSERT ON child BEGIN INSERT INTO toy VALUES(1); END\nDELETE FROM child\n";
    assert_eq!(undo_last(&format!("{family}{logged}"), ""), "");
}

/// The follower's output is a pipe that nobody reads until the engine is done.
#[test]
#[ignore = "needs the engine"]
fn a_consumer_that_is_many_checkpoints_behind_gets_exact_old_rows() {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(folder.path(), Setup { plain: true, cipher: Some("aegis256") });
    engine.run(&format!(
        "CREATE TABLE t(id INTEGER PRIMARY KEY, round, padding)\nINSERT INTO t SELECT value, 0, hex(zeroblob(500)) FROM generate_series(1, 10000)\n\
         {CHECKPOINT}CREATE TABLE done(x)\n"
    ));
    let mut follower =
        mvcc_log!["changes", engine.db, "--follow", "--before-images", "--on-gap", "snapshot"]
            .key(engine.setup.key());
    let mut follower = follower.0.spawn().unwrap();
    let mut lines =
        std::io::BufRead::lines(std::io::BufReader::new(follower.stdout.take().unwrap()));
    let mut events = std::iter::from_fn(|| {
        Some(serde_json::from_str::<Value>(&lines.next()?.unwrap()).unwrap())
    });
    events.find(|event| event["op"] == "commit").unwrap();
    let mut application = engine.start();
    let mut input = application.stdin.take().unwrap();
    let name = |round: i64| if round > 4 { "renamed" } else { "t" };
    for round in 1..=8 {
        let rename = if round == 5 { "ALTER TABLE t RENAME TO renamed\n" } else { "" };
        // Half of these were written in the round before, and half are still on the first pages.
        let rows = format!("id > {} AND id <= {}", (round - 1) * 1000, (round + 1) * 1000);
        write!(
            input,
            "{rename}UPDATE {} SET round = {round} WHERE {rows}\n{CHECKPOINT}",
            name(round)
        )
        .unwrap();
    }
    writeln!(input, "INSERT INTO done VALUES(1)").unwrap();
    drop(input);
    assert!(application.wait().unwrap().success());
    let mut count = 0;
    for event in
        events.take_while(|event| event["table"] != "done").filter(|event| event["op"] == "update")
    {
        let (id, round) =
            (event["rowid"].as_i64().unwrap(), event["row"]["round"].as_i64().unwrap());
        assert_eq!(
            event["old_row"]["round"],
            if id <= round * 1000 { round - 1 } else { 0 },
            "{id} in round {round}"
        );
        count += 1;
    }
    follower.kill().and_then(|()| follower.wait()).unwrap();
    // On a starved machine a checkpoint can be missed, which is a gap and no wrong row.
    let mut said = String::new();
    std::io::Read::read_to_string(&mut follower.stderr.unwrap(), &mut said).unwrap();
    assert!(count == 16_000 || said.contains("gap"), "{count}: {said}");
}
