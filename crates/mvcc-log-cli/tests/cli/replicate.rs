use std::fs;

use mvcc_log_format::Value;
use mvcc_log_testkit::{Contents, Model, case, corpus, crashed};
use serde_json::json;

use crate::common::{Running, eventually, execute, mvcc_log, query};
use crate::synthetic::{Author, Growing, portable};

fn shop_contents() -> Contents {
    case("shop", "portable").expected()
}

fn follow(source: &Growing) -> Running {
    mvcc_log!["replicate", source.db, source.replica, "--follow"].spawn()
}

fn wait_for(source: &Growing, sql: &str, value: &str) {
    eventually(sql, || query(&source.replica, sql).as_deref() == Some(value));
}

#[test]
fn every_fixture_replicates_exactly_and_a_second_run_changes_nothing() {
    for case in corpus().into_iter().chain(crashed()) {
        let folder = tempfile::tempdir().unwrap();
        let replica = folder.path().join("replica.db");
        let first = mvcc_log!["replicate", case.db(), replica].key(case.key()).ok();
        assert_eq!(first.stderr.contains("plaintext"), case.key().is_some(), "{case}");
        Contents::of_sqlite(&replica).assert_is(&case.expected(), &case);
        let bytes = fs::read(&replica).unwrap();
        mvcc_log!["replicate", case.db(), replica]
            .key(case.key())
            .ok()
            .says("applied 0 transactions");
        mvcc_log!["diff", case.db(), replica].key(case.key()).ok().prints("up to date");
        assert!(fs::read(&replica).unwrap() == bytes, "{case}");
    }
}

#[test]
fn after_each_frame_the_replica_is_in_the_state_that_the_source_had() {
    for case in corpus().into_iter().filter(|case| case.variant == "plain") {
        let source = Growing::new(&case, 0);
        for frames in 1..=source.frames.len() {
            source.grow_to(frames);
            mvcc_log!["replicate", source.db, source.replica].ok();
            let model = Model::of(&mvcc_log!["changes", source.db, "--snapshot"].ok().events());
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
    mvcc_log!["replicate", source.db, source.replica].ok();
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
    mvcc_log!["replicate", source.db, source.replica].ok();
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
    let source = Growing::new(&case("internal", "portable"), 6);
    mvcc_log!["replicate", source.db, source.replica].ok();
    assert_eq!(
        query(&source.replica, "SELECT seq FROM sqlite_sequence WHERE name = 'tickets'").as_deref(),
        Some("3")
    );
}

#[test]
fn a_change_that_finds_no_row_stops_at_the_transaction_before_until_a_resync() {
    let source = Growing::shop(5);
    mvcc_log!["replicate", source.db, source.replica].ok();
    execute(&source.replica, "DELETE FROM orders WHERE id = 2");
    source.grow_to(8);
    mvcc_log!["replicate", source.db, source.replica]
        .fails(1, r#"rowid 2 of table "orders""#)
        .says("--resync");
    let status = mvcc_log!["status", source.replica, "--source", source.db, "--json"].ok().json();
    assert_eq!((&status["commit_ts"], &status["lag"]["transactions"]), (&json!(12), &json!(2)));
    assert!(status["last_error"].as_str().unwrap().contains("no such row"));
    mvcc_log!["replicate", source.db, source.replica, "--resync"].ok();
    Contents::of_sqlite(&source.replica).assert_is(&shop_contents(), "resynced");
    mvcc_log!["status", source.replica].ok().prints("last error  none");
}

#[test]
fn diff_names_what_differs_and_a_replica_that_is_only_behind_is_equal() {
    let source = Growing::shop(5);
    mvcc_log!["replicate", source.db, source.replica].ok();
    source.grow_to(8);
    mvcc_log!["diff", source.db, source.replica].ok().prints("behind by 3 transactions");
    execute(
        &source.replica,
        "DELETE FROM orders WHERE id = 1; UPDATE orders SET status = CAST(status AS BLOB) WHERE id = 3; INSERT INTO orders(id) VALUES(-4);
         DROP INDEX orders_by_customer; CREATE TABLE stray(x); CREATE INDEX mine ON customers(name); PRAGMA user_version = 1",
    );
    let outcome = mvcc_log!["diff", source.db, source.replica].run().exits(1);
    assert_eq!(
        outcome.text().lines().take(4).collect::<Vec<_>>(),
        [
            r#"table "orders": 1 missing in the replica (rowid 1); 1 only in the replica (rowid -4); 1 with other values (rowid 3)"#,
            r#"index "orders_by_customer": missing in the replica"#,
            r#"table "stray": only in the replica"#,
            "user_version: 0 in the source, 1 in the replica",
        ]
    );
    execute(&source.replica, "PRAGMA user_version = 0");
    mvcc_log!["diff", source.db, source.replica, "--table", "customers"].ok();
}

#[test]
fn a_rewound_or_replaced_source_leaves_the_replica_untouched_until_a_resync() {
    let source = Growing::shop(8);
    mvcc_log!["replicate", source.db, source.replica].ok();
    let bytes = fs::read(&source.replica).unwrap();
    let other = case("keys", "plain");
    for frames in [6, 0] {
        source.cut_to(frames);
        for db in [&source.db, &other.db()] {
            mvcc_log!["replicate", db, source.replica].fails(5, "--resync");
            mvcc_log!["status", source.replica, "--source", db].run().exits(5).prints("position");
            mvcc_log!["diff", db, source.replica].run().exits(5);
        }
    }
    assert!(fs::read(&source.replica).unwrap() == bytes);
    mvcc_log!["replicate", other.db(), source.replica, "--resync"].ok();
    Contents::of_sqlite(&source.replica).assert_is(&other.expected(), "resynced");
    assert_eq!(query(&source.replica, "SELECT * FROM pragma_user_version").as_deref(), Some("0"));
}

#[test]
fn a_resync_writes_only_what_differs() {
    let (folder, case) = (tempfile::tempdir().unwrap(), &crashed()[2]);
    let replica = folder.path().join("replica.db");
    mvcc_log!["replicate", case.db(), replica].ok();
    // Two unique values are swapped, one row is gone and two are extra.
    execute(
        &replica,
        "UPDATE t SET k = 'x' WHERE id = 1; UPDATE t SET k = 'k1' WHERE id = 2; UPDATE t SET k = 'k2' WHERE id = 1;
         DELETE FROM t WHERE id = 5; INSERT INTO t(id) VALUES(-1), (9223372036854775807); CREATE INDEX mine ON t(v)",
    );
    mvcc_log!["replicate", case.db(), replica, "--resync"].ok().says("3 rows written, 2 deleted");
    execute(&replica, "DROP INDEX mine");
    Contents::of_sqlite(&replica).assert_is(&case.expected(), "resynced");
}

#[test]
fn a_target_with_other_data_is_refused_untouched() {
    let source = Growing::shop(8);
    let [text, turso] = ["notes.txt", "other.db"].map(|name| source.folder.path().join(name));
    execute(&source.replica, "CREATE TABLE mine(x)");
    fs::write(&text, "not a database, though long enough to have a header. ".repeat(9)).unwrap();
    fs::copy(&source.db, &turso).unwrap();
    for target in [&source.replica, &text, &turso] {
        let bytes = fs::read(target).unwrap();
        mvcc_log!["replicate", source.db, target, "--resync"].fails(1, "holds other data");
        assert!(fs::read(target).unwrap() == bytes);
    }
}

#[test]
fn a_filter_is_remembered_and_changes_only_with_a_resync() {
    let source = Growing::shop(5);
    let tables = || Contents::of_sqlite(&source.replica).tables.into_keys().collect::<Vec<_>>();
    mvcc_log!["replicate", source.db, source.replica, "--table", "customers"].ok();
    source.grow_to(7);
    mvcc_log!["replicate", source.db, source.replica].fails(1, "--resync");
    mvcc_log!["replicate", source.db, source.replica, "--table", "customers"].ok();
    mvcc_log!["diff", source.db, source.replica].ok().prints("up to date");
    assert_eq!(tables(), ["customers"]);
    mvcc_log!["replicate", source.db, source.replica, "--exclude", "customers", "--resync"].ok();
    assert_eq!(tables(), ["orders"]);
}

#[test]
fn a_table_renamed_across_the_filter_comes_with_its_rows_or_goes() {
    let rename = case("rename", "plain");
    for (pattern, expected) in [("renamed", rename.expected()), ("t", Contents::default())] {
        let source = Growing::new(&rename, 3);
        mvcc_log!["replicate", source.db, source.replica, "--table", pattern].ok();
        source.grow_to(4);
        mvcc_log!["replicate", source.db, source.replica, "--table", pattern].ok();
        Contents::of_sqlite(&source.replica).assert_is(&expected, pattern);
        mvcc_log!["diff", source.db, source.replica].ok();
    }
}

#[test]
fn a_whole_log_by_itself_can_be_replicated_and_a_partial_one_cannot() {
    let source = Growing::shop(8);
    mvcc_log!["replicate", "-", source.replica]
        .with_input(&source.bytes)
        .exits(0)
        .says("no snapshot");
    Contents::of_sqlite(&source.replica).assert_is(&shop_contents(), "from a pipe");
    mvcc_log![
        "replicate",
        case("checkpoint", "portable").log(),
        source.folder.path().join("partial.db")
    ]
    .fails(1, "give the database file");
}

#[test]
fn a_newer_replicator_fences_an_older_one() {
    let source = Growing::shop(4);
    let mut older = follow(&source);
    wait_for(&source, "SELECT count(*) FROM customers", "2");
    // With nothing to write, a run takes no epoch.
    mvcc_log!["replicate", source.db, source.replica].ok();
    source.grow_to(5);
    wait_for(&source, "SELECT count(*) FROM orders", "3");
    older.signal("STOP");
    source.grow_to(6);
    mvcc_log!["replicate", source.db, source.replica].ok();
    older.signal("CONT");
    older.wait().exits(1).says("fenced");
    mvcc_log!["diff", source.db, source.replica].ok().prints("up to date");
}

#[test]
fn a_replicator_that_was_overtaken_before_its_first_write_goes_on_from_the_new_position() {
    let source = Growing::shop(4);
    mvcc_log!["replicate", source.db, source.replica].ok();
    let mut waiting = follow(&source);
    eventually("it to open the replica", || source.replica.with_extension("db-shm").exists());
    std::thread::sleep(std::time::Duration::from_millis(200));
    waiting.signal("STOP");
    source.grow_to(6);
    mvcc_log!["replicate", source.db, source.replica].ok();
    source.grow_to(8);
    waiting.signal("CONT");
    wait_for(&source, "SELECT * FROM pragma_user_version", "7");
    waiting.stop();
    Contents::of_sqlite(&source.replica).assert_is(&shop_contents(), "overtaken");
}

#[test]
fn the_replicas_own_tables_do_not_grow_with_history() {
    let folder = tempfile::tempdir().unwrap();
    let (mut author, replica) =
        (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
    author.define_table("v");
    let _follower = mvcc_log!["replicate", author.db(), replica, "--follow"].spawn();
    for rowid in 1..=100 {
        author.insert(rowid, &[Value::Null]);
        author.end_transaction();
        eventually("the row", || {
            query(&replica, "SELECT max(rowid) FROM t") == Some(rowid.to_string())
        });
    }
    let records: u32 =
        query(&replica, "SELECT count(*) FROM _mvcc_log_ledger").unwrap().parse().unwrap();
    assert!((1..=16).contains(&records), "{records}");
    mvcc_log!["ledger", "check", replica].ok();
}

#[test]
fn every_way_of_quoting_a_name_replicates() {
    use mvcc_log_format::{ObjectKind, TableId};
    for name in ["[T]", "[t]", "`T`", "'t'", "\"T\"", "main.[t]", "IF NOT EXISTS /* c */ [main].T"]
    {
        let folder = tempfile::tempdir().unwrap();
        let (mut author, replica) =
            (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
        let table = format!(
            "CREATE TABLE {name}([Id] integer PRIMARY KEY, n_1 DEFAULT 1_000, [it's (#1)] DEFAULT '1_0')"
        );
        author.define(ObjectKind::Table, "t", crate::synthetic::TABLE, Some(&table));
        author.define(
            ObjectKind::Index,
            "i x",
            TableId::new(-4).unwrap(),
            Some("CREATE INDEX [I x] ON [t]([n_1])"),
        );
        author.insert(4, &[Value::Null]);
        author.end_transaction();
        mvcc_log!["replicate", author.db(), replica].ok();
        mvcc_log!["diff", author.db(), replica].ok();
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
    mvcc_log!["replicate", author.db(), replica].ok();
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
fn a_pattern_that_matches_nothing_or_a_rename_into_the_filter_is_not_passed_over() {
    let source = Growing::shop(8);
    mvcc_log!["changes", source.db, "--table", "ordrs"].ok().says("no table matches");
    mvcc_log!["replicate", source.db, source.replica, "--table", "orders"].ok();
    mvcc_log!["diff", source.db, source.replica, "--table", "customers"]
        .fails(1, "nothing was compared");
    mvcc_log!["changes", case("rename", "plain").db(), "--table", "renamed"]
        .ok()
        .says("its earlier rows are not in this output");
}

#[test]
fn a_follower_notices_that_its_replica_was_deleted() {
    let source = Growing::shop(4);
    let mut follower = follow(&source);
    wait_for(&source, "SELECT count(*) FROM customers", "2");
    fs::remove_file(&source.replica).unwrap();
    source.grow_to(5);
    follower.wait().exits(1).says("deleted while in use");
}
