//! What a SQLite replica holds.

use std::fs;
use std::path::Path;
use std::time::Duration;

use mvcc_log_cdc::{CdcError, ChangeStream, JsonEncoder, Key, Source, Start, Step, StreamOptions};
use mvcc_log_format::{ObjectKind, TableId, Value};
use mvcc_log_replicate::{Address, Event, Lag, ReplicateOptions, SqliteTarget, diff, replicate};
use mvcc_log_testkit::synthetic::{Author, Growing, TABLE, database_by_sqlite, portable};
use mvcc_log_testkit::{Contents, Model, case, corpus, crashed, fixtures, parse_events};
use serde_json::json;

use crate::common::{
    assert_up_to_date, compare, execute, filter, filtered, query, resync, run, run_with,
};

/// What the source's events add up to.
fn model_of(db: &Path) -> Model {
    let options = StreamOptions::new().starting(Start::Snapshot);
    let mut stream = ChangeStream::open(&Source::open(db).unwrap(), options).unwrap();
    let mut lines = Vec::new();
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else { continue };
        let encoded = JsonEncoder::default().encode(&transaction, |piece| {
            lines.extend(piece.bytes.iter().chain(piece.ends.map(|_| &b'\n')));
            Ok::<_, CdcError>(())
        });
        encoded.unwrap();
    }
    Model::of(&parse_events(&lines))
}

fn written_and_deleted(events: &[Event]) -> Option<(u64, u64)> {
    events.iter().find_map(|event| match event {
        Event::Reconciled { written, deleted, .. } => Some((*written, *deleted)),
        _ => None,
    })
}

#[test]
fn every_fixture_replicates_exactly_and_a_second_run_changes_nothing() {
    for case in corpus().into_iter().chain(crashed()) {
        let folder = tempfile::tempdir().unwrap();
        let (replica, mut options) = (folder.path().join("replica.db"), ReplicateOptions::new());
        options.stream.reader.key = case.key().map(|key| Key::from_hex(key).unwrap());
        let events = run_with(&case.db(), &replica, &options).unwrap();
        assert_eq!(events.contains(&Event::PlaintextTarget), case.key().is_some(), "{case}");
        Contents::of_sqlite(&replica).assert_is(&case.expected(), &case);
        let (source, bytes) = (Source::open(case.db()).unwrap(), fs::read(&replica).unwrap());
        let again = replicate(&source, &mut SqliteTarget::new(&replica), &options, drop).unwrap();
        let report = diff(&source, &Address::Sqlite(replica.clone()), &options.stream).unwrap();
        assert_eq!((again.transactions, report.differences), (0, vec![]), "{case}");
        assert!(fs::read(&replica).unwrap() == bytes, "{case}");
    }
}

#[test]
fn after_each_frame_the_replica_is_in_the_state_that_the_source_had() {
    for case in corpus().into_iter().filter(|case| case.variant == "plain") {
        let source = Growing::new(&case, 0);
        for frames in 1..=source.frames.len() {
            source.grow_to(frames);
            run(&source.db, &source.replica).unwrap();
            let model = model_of(&source.db);
            Contents::of_sqlite(&source.replica)
                .without_virtual_columns()
                .assert_is(&model.contents(), format!("{case} at {frames}"));
            assert_eq!(
                query(&source.replica, "SELECT * FROM pragma_user_version"),
                Some(model.header.0.to_string())
            );
        }
    }
}

#[test]
fn renaming_and_extending_keep_a_table_where_it_is_and_fit_for_sqlites_own_ddl() {
    let source = Growing::new(&case("rename", "portable"), 3);
    run(&source.db, &source.replica).unwrap();
    let pages = || {
        query(
            &source.replica,
            "SELECT group_concat(rootpage) FROM sqlite_schema WHERE name IN ('t', 'renamed', 't_v')",
        )
    };
    // A row that the source does not have shows that the rows were not written anew.
    execute(&source.replica, "INSERT INTO t VALUES(99, 'witness')");
    let before = pages();
    source.grow_to(4);
    run(&source.db, &source.replica).unwrap();
    assert_eq!(
        (pages(), query(&source.replica, "SELECT v FROM renamed WHERE id = 99").as_deref()),
        (before, Some("witness"))
    );
    execute(
        &source.replica,
        "ALTER TABLE renamed ADD y; INSERT INTO renamed(y) VALUES(1); DROP TABLE renamed",
    );
    assert_eq!(Contents::of_sqlite(&source.replica), Contents::default());
}

#[test]
fn the_replicas_own_inserts_advance_its_sequence() {
    let source = Growing::new(&case("internal", "portable"), 0);
    run(&source.db, &source.replica).unwrap();
    source.grow_to(6);
    run(&source.db, &source.replica).unwrap();
    assert_eq!(
        query(&source.replica, "SELECT seq FROM sqlite_sequence WHERE name = 'tickets'").as_deref(),
        Some("3")
    );
}

#[test]
fn a_resync_writes_only_what_differs() {
    let (folder, case) = (tempfile::tempdir().unwrap(), &crashed()[2]);
    let replica = folder.path().join("replica.db");
    run(&case.db(), &replica).unwrap();
    // Two unique values are swapped, one row is gone and two are extra.
    execute(
        &replica,
        "UPDATE t SET k = 'x' WHERE id = 1; UPDATE t SET k = 'k1' WHERE id = 2; UPDATE t SET k = 'k2' WHERE id = 1;
         DELETE FROM t WHERE id = 5; INSERT INTO t(id) VALUES(-1), (9223372036854775807); CREATE INDEX mine ON t(v)",
    );
    assert_eq!(written_and_deleted(&resync(&case.db(), &replica).unwrap()), Some((3, 2)));
    execute(&replica, "DROP INDEX mine");
    Contents::of_sqlite(&replica).assert_is(&case.expected(), "resynced");
}

#[test]
fn every_way_of_quoting_a_name_replicates() {
    for name in ["[T]", "[t]", "`T`", "'t'", "\"T\"", "main.[t]", "IF NOT EXISTS /* c */ [main].T"]
    {
        let folder = tempfile::tempdir().unwrap();
        let (mut author, replica) =
            (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
        let table = format!(
            "CREATE TABLE {name}([Id] integer PRIMARY KEY, n_1 DEFAULT 1_000, [it's (#1)] DEFAULT '1_0')"
        );
        author.define(ObjectKind::Table, "t", TABLE, Some(&table));
        author.define(
            ObjectKind::Index,
            "i x",
            TableId::new(-4).unwrap(),
            Some("CREATE INDEX [I x] ON [t]([n_1])"),
        );
        author.insert(4, &[Value::Null]);
        author.end_transaction();
        run(&author.db(), &replica).unwrap();
        assert_up_to_date(&author.db(), &replica);
        let contents = Contents::of_sqlite(&replica);
        assert_eq!(
            (contents.schema.len(), &contents.tables["t"][&4]),
            (2, &vec![json!(4), json!(1000), json!("1_0")]),
            "{name}"
        );
        assert!(
            contents.schema.values().all(|sql| !sql.contains("1_000")),
            "older SQLite could not open it"
        );
    }
}

#[test]
fn a_default_that_sqlite_versions_read_differently_is_written_out() {
    let folder = tempfile::tempdir().unwrap();
    let (mut author, replica) =
        (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
    author.define_table("a");
    author.insert(1, &[Value::Null]);
    author.end_transaction();
    author.define_table("a, b TEXT DEFAULT 0.00, c TEXT DEFAULT false");
    author.end_transaction();
    run(&author.db(), &replica).unwrap();
    execute(
        &replica,
        "PRAGMA writable_schema = ON; UPDATE sqlite_schema SET sql = 'CREATE TABLE t(a, b, c)' WHERE name = 't'",
    );
    assert_eq!(
        Contents::of_sqlite(&replica).tables["t"][&1],
        [json!(null), json!("0.0"), json!("0")]
    );
}

#[test]
fn a_resync_mends_any_mix_of_missing_extra_and_changed_rows() {
    let folder = tempfile::tempdir().unwrap();
    let db = database_by_sqlite(
        folder.path(),
        "CREATE TABLE a(v UNIQUE); CREATE TABLE empty(v); CREATE TABLE b(v); CREATE TABLE c(v);
         WITH RECURSIVE n(i) AS (SELECT -600 UNION ALL SELECT i + 2 FROM n WHERE i < 600)
         INSERT INTO a(rowid, v) SELECT i, printf('%0100d', i) FROM n;
         INSERT INTO b(rowid, v) SELECT rowid, v FROM a; INSERT INTO c(rowid, v) SELECT rowid, v FROM a",
    );
    let (replica, mut rng) = (folder.path().join("replica.db"), fastrand::Rng::with_seed(3));
    run(&db, &replica).unwrap();
    for _ in 0..20 {
        let (mut damage, mut expected) = ("BEGIN;".to_owned(), (0, 0));
        for table in ["a", "empty", "b", "c"] {
            // From a few scattered rows to one long run, or none.
            let share = rng.f64().powi(2) * 1.5 - 0.2;
            for rowid in (-600..=600).filter(|_| rng.f64() < share).collect::<Vec<i64>>() {
                let is_the_sources = rowid % 2 == 0 && table != "empty";
                *if is_the_sources { &mut expected.0 } else { &mut expected.1 } += 1;
                damage += &if is_the_sources && rng.bool() {
                    format!("DELETE FROM {table} WHERE rowid = {rowid};")
                } else {
                    format!("REPLACE INTO {table}(rowid, v) VALUES({rowid}, {rowid});")
                };
            }
        }
        execute(&replica, &(damage + "COMMIT"));
        assert_eq!(written_and_deleted(&resync(&db, &replica).unwrap()), Some(expected));
        assert_up_to_date(&db, &replica);
    }
}

#[test]
fn the_replicas_own_tables_do_not_grow_with_history() {
    let folder = tempfile::tempdir().unwrap();
    let (mut author, replica) =
        (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
    author.define_table("v");
    author.end_transaction();
    run(&author.db(), &replica).unwrap();
    for rowid in 1..=100 {
        author.insert(rowid, &[Value::Null]);
        author.end_transaction();
    }
    let mut commit_each = ReplicateOptions::new();
    commit_each.batch_time = Duration::ZERO;
    run_with(&author.db(), &replica, &commit_each).unwrap();
    let number = |sql| query(&replica, sql).unwrap().parse::<u32>().unwrap();
    assert!(number("SELECT epoch FROM _mvcc_log_state") > 100 / 16);
    assert!((1..=16).contains(&number("SELECT count(*) FROM _mvcc_log_ledger")));
}

/// The fixture is never regenerated; a new format adds one.
#[test]
fn a_replica_of_format_1_goes_on() {
    let (folder, shop) = (tempfile::tempdir().unwrap(), case("shop", "portable"));
    let replica = folder.path().join("replica.db");
    execute(&replica, &std::fs::read_to_string(fixtures().join("stored/replica-1.sql")).unwrap());
    let report = compare(&shop.db(), &replica).unwrap();
    assert!(
        report.differences.is_empty() && matches!(report.lag, Lag::Transactions { count: 2, .. })
    );
    let events = run_with(&shop.db(), &replica, &filtered(filter(&[], &["scratch_*"]))).unwrap();
    assert_eq!(written_and_deleted(&events), None);
    Contents::of_sqlite(&replica).assert_is(&shop.expected(), "format 1");
    let adopted = crate::common::state(&replica).origin.unwrap().database.unwrap();
    assert_eq!(shop.db().canonicalize().unwrap(), std::path::Path::new(&adopted));
}
