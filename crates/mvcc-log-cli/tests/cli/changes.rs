//! The arguments, exit codes and output of `changes`. What the events say is tested in `mvcc-log-cdc`.

use mvcc_log_testkit::{Model, case};

use crate::common::mvcc_log;
use mvcc_log_testkit::synthetic::{Author, Growing, database_by_sqlite, portable};

#[test]
fn a_database_a_log_and_standard_input_print_one_event_a_line() {
    for variant in ["portable", "aegis256"] {
        let case = case("chunks", variant);
        let log = mvcc_log!["changes", case.log()].key(case.key()).ok();
        let piped = mvcc_log!["changes", "-"].key(case.key()).with_input(&case.log_bytes());
        let snapshot = mvcc_log!["changes", "--snapshot", case.db()].key(case.key()).ok();
        assert!(piped.exits(0).stdout == log.stdout, "{case}");
        for outcome in [log, snapshot] {
            assert_eq!(outcome.stderr, "", "{case}");
            Model::of(&outcome.events()).contents().assert_is(&case.expected(), &case);
        }
    }
}

#[test]
fn notices_go_to_standard_error() {
    let (unmapped, misnamed) = (case("unmapped", "portable"), Growing::with_misnamed_table());
    mvcc_log!["changes", unmapped.log()].ok().says("3 unnamed row ops");
    for command in ["changes", "verify"] {
        mvcc_log![command, unmapped.db()].ok().says(r#"omits table "b""#);
        mvcc_log![command, misnamed.db].ok().says(r#"misnames table "orders""#);
    }

    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table("a CHECK (");
    author.end_transaction();
    mvcc_log!["changes", author.log].ok().says("come as arrays");
}

#[test]
fn a_log_that_needs_its_database_is_exit_1() {
    mvcc_log!["changes", case("checkpoint", "plain").log()].fails(1, "the database file is needed");
}

#[test]
fn corruption_is_exit_3_after_the_sound_transactions() {
    let source = Growing::with_unknown_table();
    let refused = mvcc_log!["changes", source.db].fails(3, "table id -99");
    assert_eq!(Model::of(&refused.events()).positions.len(), 6);
    mvcc_log!["verify", source.db].fails(3, "table id -99");
}

#[test]
fn from_and_until_take_a_printed_position_and_a_foreign_one_is_exit_5() {
    let (ours, other) = (case("rename", "portable"), case("shop", "portable"));
    let whole = mvcc_log!["changes", ours.db()].ok().events();
    let position = Model::of(&whole).positions.remove(1);
    let parts = ["--until", "--from"].map(|flag| {
        assert!(mvcc_log!["changes", other.db(), flag, position].run().exits(5).stdout.is_empty());
        mvcc_log!["changes", ours.db(), flag, position].ok().events()
    });
    assert_eq!(parts[0].last().unwrap()["position"], position);
    assert_eq!(parts.concat(), whole);
    mvcc_log!["changes", ours.db(), "--from", "1-2-3"].fails(2, "not a position");
}

#[test]
fn table_and_exclude_take_globs() {
    let db = case("shop", "plain").db();
    let filtered = mvcc_log!["changes", db, "--table", "*S", "--exclude", "orders"].ok().events();
    assert!(Model::of(&filtered).contents().tables.keys().eq(["customers"]));
    let filtered = mvcc_log!["changes", db, "--table", "ORD*"].ok().events();
    assert!(Model::of(&filtered).contents().tables.keys().eq(["orders"]));
    mvcc_log!["changes", db, "--table", "[a"].fails(2, "glob");
}

#[test]
fn integers_can_be_strings_and_no_control_character_reaches_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.write_awkward_row();
    mvcc_log!["changes", author.log, "--int-strings"]
        .ok()
        .prints(r#""rowid":"9223372036854775807""#);
    for arguments in [
        &["changes"][..],
        &["changes", "--format", "text"],
        &["inspect", "--frames"],
        &["inspect", "--frames", "--json"],
    ] {
        let outcome = mvcc_log![].args(arguments).arg(&author.log).ok();
        assert!(
            !outcome.text().contains(|character: char| character.is_control() && character != '\n'),
            "{arguments:?}"
        );
    }
}

/// Flink reads the number 1 as false.
#[test]
fn debezium_has_true_and_false_where_a_column_is_declared_boolean() {
    let folder = tempfile::tempdir().unwrap();
    let sql = "CREATE TABLE t(yes BOOLEAN, no bool, odd BOOLEAN, n INT); INSERT INTO t VALUES(1, 0, 2, 1)";
    let db = database_by_sqlite(folder.path(), sql);
    let events = mvcc_log!["changes", db, "--snapshot", "--format", "debezium"].ok().events();
    assert_eq!(
        events[0]["after"],
        serde_json::json!({ "yes": true, "no": false, "odd": 2, "n": 1 })
    );
}

#[test]
fn a_begin_event_has_the_fields_of_its_commit() {
    let db = case("shop", "portable").db();
    for (flags, commits) in [(&["--snapshot"][..], 1), (&[], 8)] {
        let (plain, mut expected) =
            (mvcc_log!["changes", db].args(flags).ok().events(), Vec::new());
        for transaction in plain.split_inclusive(|event| event["op"] == "commit") {
            let mut begin = transaction[transaction.len() - 1].clone();
            (begin["op"], begin["snapshot"]) = ("begin".into(), (commits == 1).into());
            expected.push(begin);
            expected.extend_from_slice(transaction);
        }
        assert_eq!(expected.len(), plain.len() + commits);
        assert_eq!(mvcc_log!["changes", db, "--begins"].args(flags).ok().events(), expected);
    }
}
