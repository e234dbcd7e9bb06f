//! `--before-images` and `undo` on stored files. The model checks each old row against the row that it holds.

use std::path::Path;

use mvcc_log_testkit::synthetic::{Author, database_by_sqlite, portable};
use mvcc_log_testkit::{KEY_256, Model, case, corpus};
use serde_json::{Value, json};

use crate::common::{mvcc_log, row_events};

const ARCHIVES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../mvcc-log-archive/tests/fixtures");

fn commits(events: &[Value]) -> Vec<(usize, &str)> {
    let all = events.iter().enumerate().filter(|(_, event)| event["op"] == "commit");
    all.map(|(at, event)| (at, event["position"].as_str().unwrap())).collect()
}

/// Each update and delete has its old row, and a stream from any position gives the same events.
fn assert_exact_from_anywhere(source: &Path, key: Option<&str>) -> usize {
    let changes = || mvcc_log!["changes", source, "--before-images"].key(key);
    let events = match source.is_dir() {
        true => changes().arg("--snapshot").ok().events(),
        false => crate::common::replayed(changes),
    };
    let model = Model::of(&events);
    let changed = events.iter().filter(|event| event["op"] == "update" || event["op"] == "delete");
    assert_eq!(model.old_rows, changed.count(), "{}", source.display());
    for (at, position) in commits(&events) {
        assert_eq!(changes().args(&["--from", position]).ok().events(), events[at + 1..]);
    }
    model.old_rows
}

#[test]
fn the_corpus_has_every_old_row() {
    let cases = corpus().into_iter().filter(|case| case.scenario != "chunks");
    let cases = cases.filter(|case| ["plain", "portable", "aegis256"].contains(&&*case.variant));
    let count: usize = cases.map(|case| assert_exact_from_anywhere(&case.db(), case.key())).sum();
    assert!(count > 50, "{count}");
}

#[test]
fn archives_of_both_formats_have_them_from_any_position() {
    for name in ["plain", "aegis256", "format-2-plain", "format-2-aegis256"] {
        let key = name.contains("256").then_some(KEY_256);
        assert_eq!(assert_exact_from_anywhere(&Path::new(ARCHIVES).join(name), key), 3);
    }
}

#[test]
fn text_and_debezium_have_them_too() {
    let changes =
        || mvcc_log!["changes", case("shop", "plain").db(), "--before-images", "--format"];
    changes()
        .arg("text")
        .ok()
        .prints("rowid 2: id=2 (was id=2, customer=2, total=7.0, status='new')");
    let envelopes = changes().arg("debezium").ok().events();
    let [.., update, delete] = &envelopes[..] else { panic!("{envelopes:?}") };
    assert_eq!(
        update["before"],
        json!({ "id": 3, "customer": 1, "total": 120.25, "status": "new" })
    );
    assert_eq!(delete["before"], json!({ "id": 2, "customer": 2, "total": 7.0, "status": "new" }));
}

#[test]
fn a_log_by_itself_gives_what_it_has_and_says_what_it_lacks() {
    let whole = case("shop", "portable");
    let events = mvcc_log!["changes", whole.log(), "--before-images"].ok().events();
    assert_eq!(Model::of(&events).old_rows, 4);
    let cut = case("checkpoint", "portable").log();
    let refusal = mvcc_log!["changes", cut, "--before-images"]
        .fails(1, "give the database file or its archive");
    assert!(refusal.events().last().is_none_or(|event| event["op"] == "commit"));
}

/// A database whose table `t` has 3,000 rows, some on overflow pages, and an author of its log.
fn on_pages(folder: &Path) -> Author {
    let author = Author::new(folder, false, portable());
    std::fs::remove_file(author.db()).unwrap();
    let log = std::fs::read(&author.log).unwrap();
    database_by_sqlite(
        folder,
        "CREATE TABLE first(x); CREATE TABLE t(note);
         WITH RECURSIVE n(i) AS (SELECT -999 UNION ALL SELECT i + 1 FROM n WHERE i < 2000)
         INSERT INTO t(rowid, note) SELECT 2 * i, printf('%.*c', iif(i % 100, 300, 9000), 'x') || (2 * i) FROM n",
    );
    std::fs::write(&author.log, log).unwrap();
    author
}

#[test]
fn rows_are_found_in_a_deep_tree_and_one_that_is_not_there_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = on_pages(folder.path());
    (-999..=2000).rev().for_each(|half| author.delete(2 * half));
    author.end_transaction();
    let events = mvcc_log!["changes", author.db(), "--before-images"].ok().events();
    assert_eq!(row_events(&events).len(), 3000);
    for event in row_events(&events) {
        let rowid = event["rowid"].as_i64().unwrap();
        let note = "x".repeat(if rowid % 200 == 0 { 9000 } else { 300 }) + &rowid.to_string();
        assert_eq!(event["old_row"], json!({ "note": note }));
    }
    author.delete(7);
    author.end_transaction();
    mvcc_log!["changes", author.db(), "--before-images"]
        .fails(3, "row 7 of table \"t\", which the database does not have");
}

#[test]
fn undo_prints_a_transaction_and_points_elsewhere_for_ddl() {
    let db = case("shop", "plain").db();
    let events = mvcc_log!["changes", db].ok().events();
    let undo = |commit: usize| mvcc_log!["undo", db, commits(&events)[commit].1];
    let undone = undo(6).ok();
    assert_eq!(
        (undone.text(), &*undone.stderr),
        (
            "BEGIN;\nINSERT INTO \"orders\"(\"id\", \"customer\", \"total\", \"status\") SELECT 2, 2, 7.0, 'new' WHERE NOT EXISTS (SELECT 1 FROM \"orders\" WHERE \"id\" = 2);\nCOMMIT;\n",
            ""
        )
    );
    undo(4)
        .ok()
        .prints("UPDATE \"customers\" SET \"name\" = 'Zoë' WHERE \"id\" = 1 AND ")
        .says("3 rows have changed since");
    undo(7).ok().says("user_version").says("changed no row");
    assert_eq!(undo(0).fails(1, "restore ARCHIVE OUT --before").text(), "");
    let elsewhere = mvcc_log!["changes", case("keys", "plain").db()].ok().events();
    assert_eq!(mvcc_log!["undo", db, commits(&elsewhere)[1].1].run().exits(5).text(), "");
}
