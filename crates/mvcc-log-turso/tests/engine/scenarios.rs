//! Scripts run through us and through the stock engine, which then recovers both.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use mvcc_log_cdc::reader::{Input, Reader};
use mvcc_log_cdc::{CdcError, ChangeStream, ErrorKind, JsonEncoder, Source, Start, Step};
use mvcc_log_format::{Op, OpBody, TableId, is_reserved_name};
use mvcc_log_history::DatabaseImage;
use mvcc_log_testkit::{Contents, Model, Workload, case, corpus, crashed, fixtures, parse_events};
use mvcc_log_turso::Cipher;
use serde_json::{Value as Json, json};

use crate::dump;
use crate::script::Runner;
use crate::support::*;

const WORKLOAD: &str = "-- A random workload.\n";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Through {
    Stock,
    Us,
    /// Our storage, with the engine's own connections.
    EngineHandle,
}

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    /// The statements that failed, with their errors.
    failures: Vec<String>,
    /// A checkpoint or VACUUM left other definitions in the database file than the engine had shown just before.
    has_unlogged_change: bool,
}

fn run(site: &Site, through: Through, script: &str) -> Outcome {
    let mut outcome = Outcome::default();
    for part in script.split("-- restart\n") {
        let ours =
            (through != Through::Stock).then(|| site.archived().open(&site.database).unwrap());
        let connect = || {
            Ok(match &ours {
                Some(ours) if through == Through::Us => ours.connect()?,
                Some(ours) => site.connect_to(ours.engine()),
                None => site.stock_mvcc(),
            })
        };
        let mut runner = Runner::new(connect).unwrap();
        for line in part.lines() {
            let schema = "SELECT name, sql FROM sqlite_schema ORDER BY 1, 2";
            // The query takes a timestamp, so a scenario, whose frames are known, goes without it.
            let is_probed = [CHECKPOINT, "VACUUM"].contains(&line) && script.starts_with(WORKLOAD);
            let before = is_probed.then(|| runner.run(schema).unwrap());
            match (runner.run(line), before) {
                (Err(error), _) => outcome.failures.push(format!("{line}: {error}")),
                (_, Some(before)) => outcome.has_unlogged_change |= before != schema_in_file(site),
                _ => {}
            }
        }
    }
    outcome
}

fn schema_in_file(site: &Site) -> Vec<Json> {
    let file = Arc::new(fs::read(&site.database).unwrap());
    let image =
        DatabaseImage::new(&site.database, file, None, &site.starting(Start::Log).for_history());
    let base = image.unwrap().base().unwrap();
    let mut rows: Vec<_> = base.schema.iter().map(|row| (&row.name, &row.sql)).collect();
    rows.sort_unstable();
    rows.into_iter().map(|(name, sql)| json!([name, sql])).collect()
}

fn recovered(site: &Site) -> Contents {
    Contents::parse(dump::contents(&site.stock()).unwrap().to_string().as_bytes())
}

fn events(site: &Site, source: &Source, start: Start) -> Vec<Json> {
    let mut stream = ChangeStream::open(source, site.starting(start)).unwrap();
    let (mut encoder, mut out) = (JsonEncoder::default(), Vec::new());
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else { continue };
        let written = encoder.encode(&transaction, |piece| {
            out.extend(piece.bytes);
            out.extend(piece.ends.map(|_| b'\n'));
            Ok::<_, CdcError>(())
        });
        written.unwrap();
    }
    parse_events(&out)
}

/// History has to lead to these contents, and each log by itself has to name every user row as the schema does.
fn check_history(site: &Site, expected: Contents, context: &str) {
    let model = Model::of(&events(site, &site.joined(), Start::Snapshot));
    model.contents().assert_is(&expected.without_virtual_columns(), context);
    assert_eq!(site.breaks(), 0, "{context}");

    let rows = |events: Vec<Json>| -> Vec<Json> {
        let rows = events.into_iter().filter(|event| event.get("rowid").is_some());
        rows.map(|row| json!([row["op"], row["table"], row["rowid"], deleted_key(&row)])).collect()
    };
    let mut alone = Vec::new();
    for log in site.joined().logs().unwrap() {
        let (_, input) = log.unwrap();
        let mut reader = Reader::new(input, site.starting(Start::Log).reader);
        while let Some(frame) = reader.next_transaction().unwrap() {
            assert!(frame.is_portable(), "{context}");
            assert!(frame.objects().all(|(_, name)| !is_reserved_name(name)), "{context}");
        }
    }
    let (joined, copy) = (site.joined(), site.log().with_extension("copy"));
    let archive = joined.archive().unwrap();
    for generation in
        archive.index().unwrap().generations.iter().filter(|generation| generation.end.is_some())
    {
        let (_, log) = archive.open_log(generation.sequence()).unwrap();
        let mut bytes = vec![0; log.size().unwrap() as usize];
        log.read_fully_at(&mut bytes, 0).unwrap();
        fs::write(&copy, bytes).unwrap();
        alone.extend(rows(events(site, &Source::open(&copy).unwrap(), Start::Log)));
    }
    alone.extend(rows(events(site, &Source::open(site.log()).unwrap(), Start::Log)));
    let with_schema = rows(events(site, &site.joined(), Start::Log));
    for (index, row) in with_schema.iter().enumerate() {
        assert_eq!(alone.get(index), Some(row), "{context}");
    }
    assert_eq!((alone.len(), model.keyless_deletes), (with_schema.len(), 0), "{context}");
}

/// A delete's key values, whether or not their columns are known.
fn deleted_key(row: &Json) -> Json {
    match &row["key"] {
        _ if row["op"] != "delete" => Json::Null,
        Json::Object(named) => named.values().cloned().collect(),
        _ => row["key_values"].clone(),
    }
}

fn script_of(scenario: &str) -> String {
    fs::read_to_string(fixtures().join("scenarios").join(scenario).with_extension("sql")).unwrap()
}

#[test]
fn every_scenario_comes_out_as_in_the_stock_engine() {
    let scenarios = corpus().into_iter().filter(|case| case.variant == "plain");
    let mut count = 0;
    for (case, &cipher) in scenarios.zip(Cipher::ALL.iter().cycle()) {
        for (through, cipher) in
            [(Through::Us, None), (Through::Us, Some(cipher)), (Through::EngineHandle, None)]
        {
            let (site, context) =
                (Site::with_cipher(cipher), format!("{case} {through:?} {cipher:?}"));
            assert_eq!(
                run(&site, through, &script_of(&case.scenario)),
                Outcome::default(),
                "{context}"
            );
            recovered(&site).assert_is(&case.expected(), &context);
            check_history(&site, case.expected(), &context);
        }
        count += 1;
    }
    assert_eq!(count, fs::read_dir(fixtures().join("scenarios")).unwrap().count());
}

/// `MVCC_LOG_SEEDS=FIRST..END` runs other workloads.
#[test]
fn random_workloads_come_out_as_in_the_stock_engine() {
    let seeds = std::env::var("MVCC_LOG_SEEDS").unwrap_or("0..12".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let (mut judged, mut broken) = (0, 0);
    for seed in seeds.clone() {
        let cipher = (seed % 2 == 1).then(|| Cipher::ALL[seed as usize / 2 % Cipher::ALL.len()]);
        let through = if seed % 3 == 2 { Through::EngineHandle } else { Through::Us };
        let (script, context) =
            (WORKLOAD.to_owned() + &Workload::new(seed).script(100), format!("seed {seed}"));
        println!("{context}");
        let (ours, stock) = (Site::with_cipher(cipher), Site::with_cipher(cipher));
        // The stock engine dies on some workloads, mostly in VACUUM, and then there is no right answer.
        let answer = AssertUnwindSafe(|| (run(&stock, Through::Stock, &script), recovered(&stock)));
        let Ok((outcome, expected)) = catch_unwind(answer) else { continue };
        assert_eq!(run(&ours, through, &script), outcome, "{context}");
        recovered(&ours).assert_is(&expected, &context);
        if outcome.has_unlogged_change {
            assert_eq!(ours.history(Start::Log).unwrap_err().kind(), ErrorKind::Gap, "{context}");
            assert!(ours.history(Start::Snapshot).is_ok(), "{context}");
            broken += 1;
        } else {
            check_history(&ours, expected, &context);
        }
        judged += 1;
    }
    println!("{judged} workloads judged, {broken} of them with a break");
    assert!((judged - broken) * 2 >= seeds.count());
}

/// Each frame's timestamp, metadata, object map and ops.
fn frames(log: &[u8]) -> Vec<String> {
    let (mut reader, mut lines) = (Reader::new(Input::slice(log), Default::default()), Vec::new());
    while let Some(frame) = reader.next_transaction().unwrap() {
        let (meta, mut objects): (Vec<_>, Vec<_>) =
            (frame.meta().collect(), frame.objects().collect());
        objects.sort_unstable();
        lines.push(format!("{} {meta:?} {objects:?}", frame.commit_ts()));
        let mut ops = frame.ops();
        while let Some(op) = ops.next_op().unwrap() {
            lines.push(format!("{op:?}"));
        }
    }
    lines
}

#[test]
fn frames_say_what_the_stock_engines_say_wherever_that_is_right() {
    let differing: Vec<String> = corpus()
        .into_iter()
        .filter(|case| case.variant == "portable")
        .filter(|case| {
            let site = Site::new();
            run(&site, Through::Us, &script_of(&case.scenario));
            frames(&fs::read(site.log()).unwrap()) != frames(&case.log_bytes())
        })
        .map(|case| case.scenario)
        .collect();
    // `internal` logs the time of day. The stock engine writes plain frames in `mixed`, and in `recreate` it gives
    // no key for a delete from a table that is then dropped.
    assert_eq!(differing, ["internal", "mixed", "recreate", "shifted", "unmapped"]);
}

#[test]
fn deletes_carry_the_right_table_and_key_where_the_stock_engines_do_not() {
    let deletes = |log: &[u8]| {
        let (mut reader, mut found) =
            (Reader::new(Input::slice(log), Default::default()), Vec::new());
        while let Some(frame) = reader.next_transaction().unwrap() {
            let mut ops = frame.ops();
            while let Some(op @ Op { table, body, .. }) = ops.next_op().unwrap() {
                if table != TableId::SCHEMA && matches!(body, OpBody::DeleteRow { .. }) {
                    let key = op.delete_identity().unwrap().key.and_then(|key| key.get(0));
                    found.push(format!("{:?} {key:?}", frame.name(table)));
                }
            }
        }
        found
    };
    for (scenario, table, keys) in
        [("shifted", "t", &["K1", "K2"][..]), ("unmapped", "b", &["deleted"])]
    {
        let site = Site::new();
        run(&site, Through::Us, &script_of(scenario));
        let text = |key: &&'static str| Some(mvcc_log_format::Value::Text(key.as_bytes()));
        let expected: Vec<_> =
            keys.iter().map(|key| format!("{:?} {:?}", Some(table), text(key))).collect();
        assert_eq!(deletes(&fs::read(site.log()).unwrap()), expected);
        assert_ne!(deletes(&case(scenario, "portable").log_bytes()), expected);
    }
}

#[test]
fn a_commit_of_only_the_header_has_its_timestamp_and_metadata() {
    let script =
        ".meta who me\nCREATE TABLE t(v)\nPRAGMA user_version = 7\nINSERT INTO t VALUES(1)\n";
    let (ours, stock) = (Site::new(), Site::new());
    run(&ours, Through::Us, script);
    run(&stock, Through::Stock, &format!(".portable on\n{script}"));
    assert_eq!(frames(&fs::read(ours.log()).unwrap()), frames(&fs::read(stock.log()).unwrap()));
    assert_eq!(dump::rows(&ours.stock(), "PRAGMA user_version").unwrap(), [json!([7])]);
}

#[test]
fn stock_files_open_whole_even_after_a_kill_in_a_checkpoint() {
    for case in corpus().into_iter().chain(crashed()) {
        let site = Site::with_cipher(case.variant.parse().ok());
        case.copy_to(site.database.parent().unwrap());
        if case.variant == "wal-committed-log-empty" {
            assert!(site.try_stock().is_err());
        }
        let connection = site.connect();
        let found = dump::contents(&connection).unwrap().to_string();
        Contents::parse(found.as_bytes()).assert_is(&case.expected(), &case);
        connection
            .execute(format!("CREATE TABLE later(v); INSERT INTO later VALUES(1); {CHECKPOINT}"))
            .unwrap();
        connection.execute("DROP TABLE later").unwrap();
        drop(connection);
        recovered(&site).assert_is(&case.expected(), &case);
        let model = Model::of(&events(&site, &site.joined(), Start::Snapshot));
        model.contents().assert_is(&case.expected().without_virtual_columns(), &case);
    }
}
