//! Seeded random workloads, with the engine's own recovery as the right answer.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};

use mvcc_log_testkit::{Contents, Engine, Model, SchemaEntry, Setup, Workload};
use serde_json::Value;

use crate::common::{Invocation, execute, mvcc_log, query, replayed, row_events};

const ROUNDS: usize = 4;
const STEPS: usize = 25;

/// `MVCC_LOG_SEEDS` is a count or a range, such as `1000` or `17..18`.
fn seeds() -> std::ops::Range<u64> {
    let wanted = std::env::var("MVCC_LOG_SEEDS").unwrap_or("24".into());
    let (start, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
#[ignore = "needs the engine"]
fn random_workloads_give_the_engines_contents() {
    for_each_seed(run);
}

#[test]
#[ignore = "needs the engine"]
fn wide_workloads_give_the_engines_rows_and_keep_what_the_user_added() {
    for_each_seed(run_wide);
}

pub(crate) fn for_each_seed(run: fn(u64) -> Result<(), String>) {
    let (seeds, next, cut_short) = (seeds(), AtomicU64::new(seeds().start), AtomicU64::new(0));
    let failed = std::sync::Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let seed = next.fetch_add(1, Ordering::Relaxed)
                    && seeds.contains(&seed)
                {
                    let named = std::thread::Builder::new().name(format!("seed {seed}"));
                    match named.spawn(move || run(seed)).unwrap().join() {
                        Ok(Ok(())) => {}
                        Ok(Err(fault)) => {
                            println!("seed {seed} was cut short by the engine: {fault}");
                            cut_short.fetch_add(1, Ordering::Relaxed);
                        }
                        Err(_) => failed.lock().unwrap().push(seed),
                    }
                }
            });
        }
    });
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "these seeds differ");
    let (cut_short, count) = (cut_short.into_inner(), seeds.end - seeds.start);
    println!("{count} seeds, no difference; {cut_short} cut short by the engine");
    assert!(cut_short * 4 <= count, "too few seeds ran to their end");
}

/// The error is the engine's own evidence that it leaves no right answer: it died, cannot recover its files, or lists
/// an impossible schema. Nothing that we print can excuse a seed.
fn run(seed: u64) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    let cipher = [None, None, None, Some("aes256gcm"), Some("aegis128l")][seed as usize % 5];
    let engine = Engine::new(folder.path(), Setup { plain: seed % 2 == 1, cipher });
    let (mut workload, mut rng) = (Workload::new(seed), fastrand::Rng::with_seed(seed));
    workload.checkpoints = !seed.is_multiple_of(3);
    let replica = folder.path().join("replica.db");
    let mut consumer: Option<Model> = None;
    let ours = |invocation: Invocation| invocation.key(engine.setup.key()).ok();

    for _ in 0..ROUNDS {
        let expected = write(&engine, &mut workload)?;
        let stored = expected.clone().without_virtual_columns();

        ours(mvcc_log!["verify", engine.db]);
        let present = ours(mvcc_log!["changes", "--snapshot", engine.db]).events();
        Model::of(&present).contents().assert_is(&stored, "a snapshot");
        let events = replayed(|| mvcc_log!["changes", engine.db].key(engine.setup.key()));
        let model = Model::of(&events);
        model.contents().assert_is(&stored, "a snapshot and the log");
        assert_eq!(model.keyless_deletes, 0, "with the database file, every delete has its key");
        if !workload.checkpoints {
            Model::of(&ours(mvcc_log!["changes", engine.log()]).events())
                .contents()
                .assert_is(&stored, "the log alone");
        }
        let resumed = match &mut consumer {
            Some(consumer) => {
                let from = consumer.positions.last().unwrap().clone();
                consumer.fold(
                    &ours(mvcc_log!["changes", engine.db, "--from", from, "--on-gap", "snapshot"])
                        .events(),
                );
                consumer
            }
            None => consumer.insert(Model::of(&events)),
        };
        resumed.contents().assert_is(&stored, "a resumed consumer");

        replicate_in_stages(&engine, &replica, &events, &mut rng);
        Contents::of_sqlite(&replica).assert_is(&expected, "the replica");
        assert_eq!(
            query(&replica, "SELECT * FROM pragma_user_version"),
            Some(model.header.0.to_string())
        );
        ours(mvcc_log!["diff", engine.db, replica]);
        check_conversion(&engine, &expected);
    }
    Ok(())
}

/// Here a replica's SQL may differ from the source's, so only rows are compared. Between rounds a user adds to every
/// other replica, vacuums it, and may resync it.
fn run_wide(seed: u64) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(folder.path(), Setup { plain: seed % 2 == 1, cipher: None });
    let (mut workload, mut rng) = (Workload::wide(seed), fastrand::Rng::with_seed(seed));
    workload.checkpoints = !seed.is_multiple_of(3);
    let (replica, mut indexes, mut said) =
        (folder.path().join("replica.db"), Vec::new(), String::new());
    let mut tables = BTreeSet::new();

    for _ in 0..ROUNDS {
        let stored = write(&engine, &mut workload)?.without_virtual_columns();
        let events = mvcc_log!["changes", "--snapshot", engine.db].ok().events();
        let mut model = Model::default();
        model.takes_any_old_key = workload.mixes_indexes;
        model.fold(&events);
        model.contents().assert_is(&stored, "a snapshot and the log");

        // After a missed checkpoint, a database with none of the replica's tables counts as another.
        let earlier = std::mem::replace(&mut tables, stored.tables.keys().cloned().collect());
        let is_stranger = !earlier.is_empty() && earlier.is_disjoint(&tables);
        let resync = (rng.u8(..5) == 0 || is_stranger).then_some("--resync");
        said += &mvcc_log!["replicate", engine.db, replica].args(resync.as_slice()).ok().stderr;
        let mut held = Contents::of_sqlite(&replica).without_virtual_columns();
        for (name, rows) in &mut held.tables {
            if held.schema[&("table".into(), name.clone())].contains("mine") {
                rows.values_mut().for_each(|row| drop(row.pop()));
            }
        }
        held.assert_has_rows_of(&stored, "the replica");
        mvcc_log!["diff", engine.db, replica].ok();
        assert_opens_in_old_sqlite(&replica);
        for index in &indexes {
            let is_named = said.contains(&format!("CREATE INDEX {index} "));
            assert!(
                is_named || held.schema.contains_key(&("index".into(), String::clone(index))),
                "{index} is gone: {said}"
            );
        }
        for table in held.tables.keys().filter(|&table| seed % 4 < 2 && table != "audit") {
            indexes.push(format!("own{}", indexes.len()));
            execute(
                &replica,
                &format!("CREATE INDEX {} ON \"{table}\"(k)", indexes[indexes.len() - 1]),
            );
            if rng.bool() && !held.schema[&("table".into(), table.clone())].contains("mine") {
                execute(
                    &replica,
                    &format!(
                        "PRAGMA ignore_check_constraints = ON; ALTER TABLE \"{table}\" ADD mine INT"
                    ),
                );
            }
        }
        execute(&replica, "VACUUM");
    }
    Ok(())
}

/// `MVCC_LOG_SQLITE` may name the shell of the oldest SQLite that replicas are for.
fn assert_opens_in_old_sqlite(replica: &Path) {
    let Some(shell) = std::env::var_os("MVCC_LOG_SQLITE") else { return };
    let check = "PRAGMA ignore_check_constraints = ON; PRAGMA integrity_check";
    assert_eq!(Invocation::of(Command::new(shell)).arg(replica).arg(check).ok().text(), "ok\n");
}

/// Prints the script if that is asked for.
pub(crate) fn shown(script: String) -> String {
    if std::env::var_os("MVCC_LOG_SHOW_SCRIPT").is_some() {
        println!("{script}-- restart");
    }
    script
}

/// Runs one round of the workload, and returns what the engine then holds.
fn write(engine: &Engine, workload: &mut Workload) -> Result<Contents, String> {
    engine.try_run(&shown(workload.script(STEPS)))?;
    let expected = engine.try_contents()?;
    refuse_stray_triggers(engine)?;
    Ok(expected)
}

/// A checkpoint after a restart can bring back a dropped trigger without its table, and the engine then lets a
/// namesake be created. No SQL database can hold either. The log may drop the trigger again, so the engine is also
/// asked about the database file alone.
pub(crate) fn refuse_stray_triggers(engine: &Engine) -> Result<(), String> {
    // It was we who took the log away, so a refusal of the file alone excuses nothing.
    let checkpointed = engine.try_checkpointed_schema().unwrap_or_default();
    for objects in [engine.try_schema()?, checkpointed] {
        let count = |kind: &str, name: &str| {
            let is_it = |object: &&SchemaEntry| {
                object.kind == kind && object.name.eq_ignore_ascii_case(name)
            };
            objects.iter().filter(is_it).count()
        };
        for trigger in objects.iter().filter(|object| object.kind == "trigger") {
            if count("trigger", &trigger.name) > 1 || count("table", &trigger.table) == 0 {
                return Err(format!("its schema has a stray trigger: {trigger:?}"));
            }
        }
    }
    Ok(())
}

/// Stops at random positions, where the replica has to be in the state that the source had.
fn replicate_in_stages(engine: &Engine, replica: &Path, events: &[Value], rng: &mut fastrand::Rng) {
    let reached = query(replica, "SELECT position FROM _mvcc_log_state").map_or(0, |position| {
        events.iter().position(|event| event["position"] == *position).unwrap_or(0)
    });
    for (index, commit) in events
        .iter()
        .enumerate()
        .skip(reached)
        .filter(|(_, event)| event["op"] == "commit" && rng.u8(..8) == 0)
    {
        mvcc_log!["replicate", engine.db, replica, "--until", commit["position"].as_str().unwrap()]
            .key(engine.setup.key())
            .ok();
        Contents::of_sqlite(replica)
            .without_virtual_columns()
            .assert_is(&Model::of(&events[..=index]).contents(), "a stopped replica");
    }
    mvcc_log!["replicate", engine.db, replica].key(engine.setup.key()).ok();
}

/// The converted log gives the same rows by itself, and the engine recovers it in place of its own.
fn check_conversion(engine: &Engine, expected: &Contents) {
    let folder = tempfile::tempdir().unwrap();
    let converted = Engine::new(folder.path(), engine.setup);
    fs::copy(&engine.db, &converted.db).unwrap();
    mvcc_log!["convert", engine.db, converted.log()].key(engine.setup.key()).ok();
    converted.contents().assert_is(expected, "the engine's recovery of the converted log");

    let alone = mvcc_log!["changes", converted.log()].key(engine.setup.key()).ok().events();
    let gist = |event: &Value| {
        let values = event["row"]
            .as_object()
            .map_or(event["values"].clone(), |row| row.values().cloned().collect());
        [event["op"].clone(), event["table"].clone(), event["rowid"].clone(), values]
    };
    let with_file = mvcc_log!["changes", engine.db].key(engine.setup.key()).ok().events();
    let logged = row_events(&with_file).into_iter();
    assert_eq!(
        row_events(&alone).into_iter().map(gist).collect::<Vec<_>>(),
        logged.map(gist).collect::<Vec<_>>()
    );
    if engine.setup.cipher.is_none() {
        let decoded = Engine::driver().arg("decode").arg(converted.log()).output().unwrap();
        assert!(
            decoded.status.success(),
            "the sync engine refuses it: {}",
            String::from_utf8_lossy(&decoded.stderr)
        );
    }
}
