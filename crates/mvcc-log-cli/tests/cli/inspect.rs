use std::fs;

use mvcc_log_testkit::case;
use serde_json::json;

use crate::common::mvcc_log;
use mvcc_log_testkit::synthetic::Growing;

#[test]
fn verify_says_that_a_log_ends_cleanly_and_names_a_damaged_database() {
    let source = Growing::shop(8);
    mvcc_log!["verify", source.db].ok().prints("clean end");
    fs::write(&source.db, &fs::read(&source.db).unwrap()[..600]).unwrap();
    mvcc_log!["verify", source.db].fails(3, "app.db").says("corrupt at page");
}

#[test]
fn a_summary_counts_transactions_rows_and_what_portability_costs() {
    let (portable, plain) = (case("shop", "portable"), case("shop", "plain"));
    let summary = mvcc_log!["inspect", portable.log(), "--json"].ok().json();
    assert_eq!(
        [&summary["version"], &summary["transactions"], &summary["end"]],
        [&json!(3), &json!(8), &json!("clean")]
    );
    assert_eq!(summary["metadata_bytes"], portable.log_bytes().len() - plain.log_bytes().len());
    let orders = summary["tables"]
        .as_array()
        .unwrap()
        .iter()
        .find(|table| table["name"] == "orders")
        .unwrap();
    assert_eq!([&orders["upserts"], &orders["deletes"]], [5, 3]);
    mvcc_log!["inspect", plain.db()].ok().prints("8 (0 portable)").prints("customers");
}

#[test]
fn frames_are_listed_on_both_sides_of_damage() {
    let source = Growing::shop(8);
    let mut damaged = source.bytes[..source.bytes.len() - 3].to_vec();
    damaged[source.frames[3].start + 5] ^= 0x40;
    fs::write(&source.log, damaged).unwrap();
    let damage = format!("offset {}", source.frames[3].start);
    mvcc_log!["verify", source.log].fails(3, &damage).says("3 transactions");
    mvcc_log!["inspect", source.log].fails(3, &damage).prints("3 (3 portable)");
    let listing = mvcc_log!["inspect", source.db, "--frames"]
        .fails(3, &damage)
        .prints("delete -5 orders rowid 2")
        .prints("torn tail");
    assert_eq!(listing.text().matches("frame at offset").count(), 6);
    let entries = mvcc_log!["inspect", source.log, "--frames", "--json"].fails(3, &damage).json();
    let offsets: Vec<_> = entries["frames"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["offset"].as_u64().unwrap() as usize)
        .collect();
    assert_eq!(offsets, source.frames.iter().map(|frame| frame.start).collect::<Vec<_>>());
}

#[test]
fn a_torn_tail_is_only_a_note() {
    let source = Growing::shop(8);
    fs::write(&source.log, &source.bytes[..source.frames[7].start + 9]).unwrap();
    mvcc_log!["verify", source.db]
        .ok()
        .prints("7 transactions")
        .prints("torn tail of 9 bytes")
        .says("torn tail");
    mvcc_log!["changes", source.db].ok().says("torn tail");
}

#[test]
fn an_archive_shows_the_header_of_its_latest_log() {
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/../mvcc-log-archive/tests/fixtures/plain");
    let latest = mvcc_log!["inspect", format!("{archive}/0000000003.log"), "--json"].ok().json();
    let summary = mvcc_log!["inspect", archive, "--json"].ok().json();
    assert_eq!([&summary["version"], &summary["salt"]], [&json!(3), &latest["salt"]]);
    mvcc_log!["inspect", archive].ok().prints("version 3, salt");
}
