//! Seeded copies and rebuilds of a table with a secret, in many shapes, as the real engine logs them.

use fastrand::Rng;
use mvcc_log_testkit::{Engine, Model, Setup};
use serde_json::Value;

use crate::common::{Invocation, Outcome, mvcc_log, query};
use crate::differential::{for_each_seed, shown};

/// Every secret has this in it, however a migration spells it.
const SECRET: &str = "7391";
const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)";
const NAMES: [&str; 6] = ["ann", "Bo Chen", "carla", "Dmitri K.", "eve", "farouk"];

/// The table with the secret, as the migrations have left it.
#[derive(Clone)]
struct Holder {
    table: String,
    /// The columns of its id, its name and its secret.
    columns: [String; 3],
}

/// The statements of one migration, which changes `holder` unless it only copies.
fn migration(rng: &mut Rng, holder: &mut Holder, round: usize) -> Vec<String> {
    let (old, [id, name, secret]) = (holder.table.clone(), holder.columns.clone());
    let scratch = match rng.usize(..9) {
        0 => format!("_alembic_tmp_{old}"),
        1 => format!("__new_{old}"),
        2 => format!("new__{old}"),
        3 => format!("{old}_v2"),
        4 => "tmp".to_owned(),
        5 => format!("a{old}"),
        _ => format!("persons{round}"),
    };
    let mut renamed = |column: &str, to: &str, one_in| {
        if rng.usize(..one_in) == 0 { format!("{to}{round}") } else { column.to_owned() }
    };
    let new = [renamed(&id, "pk", 5), renamed(&name, "label", 4), renamed(&secret, "tax", 2)];
    let mut definitions = vec![
        format!("{} INTEGER PRIMARY KEY", new[0]),
        format!("{} TEXT", new[1]),
        format!("{} TEXT", new[2]),
    ];
    definitions.extend(rng.bool().then(|| format!("extra{round} INT DEFAULT 0")));
    rng.shuffle(&mut definitions);
    let create = |table: &str| format!("CREATE TABLE {table}({})", definitions.join(", "));
    let value = match rng.usize(..6) {
        0 => format!("upper(replace({secret}, '-', ''))"),
        1 => format!("'no. ' || {secret}"),
        _ => secret.clone(),
    };
    let (list, in_batches, in_two_steps) =
        (new.join(", "), rng.usize(..4) == 0, rng.usize(..5) == 0);
    let copy = |from: &str, to: &str| {
        let insert = |value: &str| {
            format!("INSERT INTO {to}({list}) SELECT {id}, {name}, {value} FROM {from}")
        };
        match (in_batches, in_two_steps) {
            (true, _) => vec![
                format!("{} WHERE {id} > 2", insert(&value)),
                format!("{} WHERE {id} <= 2", insert(&value)),
            ],
            (_, true) => vec![
                insert("NULL"),
                format!(
                    "UPDATE {to} SET {} = (SELECT {value} FROM {from} AS f WHERE f.{id} = {to}.{})",
                    new[2], new[0]
                ),
            ],
            _ => vec![insert(&value)],
        }
    };
    let (drop, rename) = (
        |table: &str| format!("DROP TABLE {table}"),
        |from: &str, to: &str| format!("ALTER TABLE {from} RENAME TO {to}"),
    );
    let (kept, aside) = (format!("kept{round}"), format!("aside{round}"));
    let (steps, table) = match rng.usize(..9) {
        0..=2 => (
            vec![
                vec![create(&scratch)],
                copy(&old, &scratch),
                vec![drop(&old), rename(&scratch, &old)],
            ],
            old.clone(),
        ),
        3 => (
            vec![vec![rename(&old, &aside), create(&old)], copy(&aside, &old), vec![drop(&aside)]],
            old.clone(),
        ),
        4 => {
            let away = vec![
                format!("CREATE TABLE {aside} AS SELECT * FROM {old}"),
                drop(&old),
                create(&old),
            ];
            (vec![away, copy(&aside, &old), vec![drop(&aside)]], old.clone())
        }
        5 => (vec![vec![create(&kept)], copy(&old, &kept), vec![drop(&old)]], kept.clone()),
        6 => return [vec![create(&kept)], copy(&old, &kept)].concat(),
        7 => {
            return vec![format!(
                "CREATE TABLE {kept} AS SELECT {secret} AS s, {name} AS n FROM {old} ORDER BY {id} DESC"
            )];
        }
        _ => {
            holder.columns[2] = format!("moved{round}");
            return vec![
                format!("ALTER TABLE {old} ADD moved{round} TEXT"),
                format!("UPDATE {old} SET moved{round} = {secret}"),
                format!("ALTER TABLE {old} DROP COLUMN {secret}"),
            ];
        }
    };
    *holder = Holder { table, columns: new };
    steps.concat()
}

/// Splits statements into transactions at random.
fn transactions(rng: &mut Rng, mut statements: &[String]) -> Vec<String> {
    let (mut scripts, longest) = (Vec::new(), [1, 3, 9][rng.usize(..3)]);
    while !statements.is_empty() {
        let some;
        (some, statements) = statements.split_at(rng.usize(1..=longest).min(statements.len()));
        scripts.push(format!("BEGIN\n{}\nCOMMIT\n", some.join("\n")));
    }
    scripts
}

#[test]
#[ignore = "needs the engine"]
fn differential_copies_and_rebuilds_let_no_hidden_value_out() {
    for_each_seed(run);
}

#[test]
#[ignore = "needs the engine"]
fn a_table_that_takes_the_name_of_a_copy_that_was_left_out_is_left_out_too() {
    run(2079).unwrap();
}

fn run(seed: u64) -> Result<(), String> {
    let (folder, rng) = (tempfile::tempdir().unwrap(), &mut Rng::with_seed(seed));
    let engine = Engine::new(folder.path(), Setup { plain: seed % 2 == 1, cipher: None });
    let replica = folder.path().join("replica.db");
    let hiding: &[&str] = [
        &["--exclude-column", "users.ssn"][..],
        &["--exclude-column", "*.ssn"],
        &["--hash-column", "users.ssn"],
        &["--include-column", "users.name"],
        &["--exclude", "users"],
    ][seed as usize / 2 % 5];
    let private = |outcome: Outcome| {
        let is_in = |text: &str| {
            text.lines()
                .any(|line| line.to_lowercase().replace('-', "").contains(&format!("ssn{SECRET}")))
        };
        assert!(
            !is_in(outcome.text()) && !is_in(&outcome.stderr),
            "{hiding:?}:\n{}{}",
            outcome.text(),
            outcome.stderr
        );
        outcome
    };
    let hide = |mut invocation: Invocation| {
        invocation.0.env("MVCC_LOG_HASH_KEY", "sixteen bytes or more");
        invocation.args(hiding)
    };
    let mut holder =
        Holder { table: "users".into(), columns: ["id", "name", "ssn"].map(Into::into) };
    let insert = |holder: &Holder, id: usize| {
        let (table, columns) = (&holder.table, holder.columns.join(", "));
        format!(
            "INSERT INTO {table}({columns}) VALUES({id}, '{}', 'ssn-{SECRET}-{id}')\n",
            NAMES[id % NAMES.len()]
        )
    };
    let mut scripts = vec![(1..=rng.usize(1..6)).fold(
        "CREATE TABLE users(id INTEGER PRIMARY KEY, name TEXT, ssn TEXT)\nCREATE TABLE log(id INTEGER PRIMARY KEY, line TEXT)\n".to_owned(),
        |script, id| script + &insert(&holder, id),
    )];
    let rounds = rng.usize(1..4);
    for round in 0..rounds {
        let mut statements = migration(rng, &mut holder, round);
        // A table of the same shape that has nothing to do with it.
        let at = rng.usize(..=statements.len());
        statements.insert(
            at,
            format!("CREATE TABLE tags{round}(id INTEGER PRIMARY KEY, name TEXT, color TEXT)"),
        );
        statements.push(format!("INSERT INTO tags{round} VALUES(1, 'urgent', 'crimson {round}')"));
        scripts.extend(transactions(rng, &statements));
        scripts.push(insert(&holder, 10 + round));
    }

    // One consumer keeps a replica, and another stops after each transaction and keeps only its position.
    let (mut events, has_checkpoints) = (Vec::<Value>::new(), seed.is_multiple_of(3));
    let consume = |events: &mut Vec<Value>| {
        let position = events.iter().rev().find_map(|event| event["position"].as_str());
        let start = position.map_or(vec!["--snapshot"], |position| vec!["--from", position]);
        let changes =
            mvcc_log!["changes", engine.db, "--before-images", "--checkpoints", "--single-writer"];
        let outcome = private(hide(changes).args(&start).run());
        events.extend(outcome.events());
        // Where the rows that it has would be wrong, it is told to start again.
        if outcome.code != Some(0) {
            outcome.exits(1).says("has to be hidden from here on");
            return false;
        }
        private(hide(mvcc_log!["replicate", engine.db, replica, "--single-writer"]).ok());
        let stored = String::from_utf8_lossy(&std::fs::read(&replica).unwrap())
            .to_lowercase()
            .replace('-', "");
        assert!(!stored.contains(&format!("ssn{SECRET}")), "{hiding:?}: the replica has a secret");
        true
    };
    for (step, script) in scripts.iter().enumerate() {
        engine.try_run(&shown(script.clone()))?;
        let is_checkpoint_due = has_checkpoints && rng.usize(..3) == 0;
        if (step == 0 || step + 1 == scripts.len() || is_checkpoint_due || rng.bool())
            && !consume(&mut events)
        {
            println!("seed {seed}: the consumer of events was told to start again");
            return Ok(());
        }
        if is_checkpoint_due {
            engine.try_run(&shown(format!("{CHECKPOINT}\n")))?;
        }
    }
    assert!(consume(&mut events));
    hide(mvcc_log!["diff", engine.db, replica, "--single-writer"]).ok();
    let mut outputs = vec![events];
    if !has_checkpoints {
        outputs.push(
            private(hide(mvcc_log!["changes", engine.db, "--snapshot", "--before-images"]).ok())
                .events(),
        );
        // A pipe cannot be read ahead.
        let piped = private(
            hide(mvcc_log!["changes", "-"]).with_input(&std::fs::read(engine.log()).unwrap()),
        );
        outputs.push(piped.exits(0).events());
    }
    for round in 0..rounds {
        let color = format!("crimson {round}");
        assert_eq!(
            query(&replica, &format!("SELECT color FROM tags{round} WHERE name = 'urgent'")),
            Some(color.clone())
        );
        for events in &outputs {
            assert!(
                events.iter().any(
                    |event| event["row"]["color"] == *color && event["row"]["name"] == "urgent"
                )
            );
        }
    }
    let held = mvcc_log_testkit::Contents::of_sqlite(&replica);
    let mut model = Model::default();
    model.takes_late_hiding = true;
    model.fold(&outputs[0]);
    let mut contents = model.contents();
    // Events show an empty table that is renamed out of the filter under its new name.
    contents.tables.retain(|name, rows| {
        hiding != ["--exclude", "users"] || name != "users" || !rows.is_empty()
    });
    held.assert_has_rows_of(&contents, "the replica");
    Ok(())
}
