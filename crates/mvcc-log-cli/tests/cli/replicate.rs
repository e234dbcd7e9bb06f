//! What `replicate`, `status` and `diff` take, print and exit with.

use std::fs;

use mvcc_log_testkit::{Contents, case};
use serde_json::json;

use crate::common::{Running, eventually, execute, mvcc_log, query};
use mvcc_log_testkit::synthetic::Growing;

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
    mvcc_log!["ledger", "check", source.replica].ok();
    mvcc_log!["diff", source.db, source.replica].ok().prints("up to date");
}

#[test]
fn a_pattern_that_matches_nothing_or_a_rename_into_the_filter_is_not_passed_over() {
    let source = Growing::shop(8);
    mvcc_log!["changes", source.db, "--table", "ordrs"].ok().says("no table matches");
    mvcc_log!["replicate", source.db, source.replica, "--table", "orders"].ok();
    mvcc_log!["diff", source.db, source.replica, "--table", "customers"]
        .fails(1, "nothing was compared");
    let renamed = case("rename", "plain");
    mvcc_log!["changes", renamed.log(), "--table", "renamed"]
        .ok()
        .says("its earlier rows are not in this output");
    let mut rows = std::collections::BTreeMap::new();
    for event in mvcc_log!["changes", renamed.db(), "--table", "renamed"].ok().events() {
        match (event["rowid"].as_i64(), event.get("row")) {
            (Some(rowid), Some(row)) => {
                drop(rows.insert(rowid, mvcc_log_testkit::values_of_event(row)))
            }
            (Some(rowid), None) => drop(rows.remove(&rowid).unwrap()),
            _ => {}
        }
    }
    assert_eq!(rows, renamed.expected().tables["renamed"]);
}

#[test]
fn a_damaged_source_keeps_its_exit_code_and_its_advice() {
    let source = Growing::shop(8);
    let mut damaged = source.bytes.clone();
    damaged[source.frames[5].end - 12] ^= 1;
    fs::write(&source.log, damaged).unwrap();
    mvcc_log!["replicate", source.db, source.replica].fails(3, "inspect --frames");
    assert_eq!(query(&source.replica, "SELECT count(*) FROM orders").as_deref(), Some("3"));
}
