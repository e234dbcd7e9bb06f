//! Values are what the engine's SELECT returned, and what cannot be is said.

use std::fs;
use std::path::{Path, PathBuf};

use mvcc_log_cdc::{Notice, ObjectKind, Source, Value};
use mvcc_log_replicate::{Address, DiffReport, Event, ReplicateError, ReplicateOptions, diff};
use mvcc_log_testkit::synthetic::{Author, TABLE, database_by_sqlite, portable};
use mvcc_log_testkit::{Contents, fixtures};
use serde_json::json;

use crate::common::{assert_up_to_date, execute, filter, filtered, query, run, run_with};

fn source() -> PathBuf {
    fixtures().join("types/app.db")
}

/// The fixture has a type with a DECODE expression.
fn as_stored() -> ReplicateOptions {
    let mut options = ReplicateOptions::new();
    options.stream.as_stored = true;
    options
}

fn run_as_stored(source: &Path, replica: &Path) -> Result<Vec<Event>, ReplicateError> {
    run_with(source, replica, &as_stored())
}

fn compare_as_stored(replica: &Path) -> DiffReport {
    let source = Source::open(source()).unwrap();
    diff(&source, &Address::Sqlite(replica.into()), &as_stored().stream).unwrap()
}

#[track_caller]
fn assert_holds_what_select_returns(replica: &Path) {
    let mut expected = Contents::parse(&fs::read(fixtures().join("types/expected.json")).unwrap());
    // Its type cannot be decoded, so it comes as stored.
    expected.tables.insert("parcels".into(), [(1, vec![json!(10)])].into());
    let held = Contents::of_sqlite(replica).tables;
    expected.tables.iter().for_each(|(name, rows)| assert_eq!(&held[name], rows, "{name}"));
    assert_eq!(compare_as_stored(replica).differences, []);
}

fn notices(events: Vec<Event>) -> Vec<String> {
    let notices = events.into_iter().filter(|event| matches!(event, Event::Source(_)));
    notices.map(|event| event.to_string()).collect()
}

#[test]
fn built_in_types_and_arrays_are_decoded_and_the_rest_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let replica = folder.path().join("replica.db");
    let refusal = run(&source(), &replica).unwrap_err().to_string();
    assert!(refusal.contains(r#"column "weight" of table "parcels""#), "{refusal}");
    let said = notices(run_as_stored(&source(), &replica).unwrap());
    assert_holds_what_select_returns(&replica);
    let [stored, sequence, reserved] = &said[..] else { panic!("{said:?}") };
    assert!(stored.contains(r#""weight""#) && stored.contains("as stored"), "{stored}");
    assert!(sequence.contains(r#"sequence "tickets""#) && reserved.contains(r#""turso_sync_log""#));
    let repeated = compare_as_stored(&replica).notices;
    assert!(matches!(&repeated[..], [Notice::TypeAsStored { column, .. }] if column == "weight"));
}

#[test]
fn what_is_excluded_goes_unsaid_and_a_pattern_that_matches_nothing_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let patterns = filter(&["*s", "feez"], &["parcels", "tickets", "fees.fee"]);
    let events = run_with(&source(), &folder.path().join("replica.db"), &filtered(patterns));
    let said = notices(events.unwrap());
    assert!(
        matches!(&said[..], [one, other] if one.contains("feez") && other.contains("fees.fee")),
        "{said:?}"
    );
}

/// The fixture is a replica of the same source that holds stored forms, and is never regenerated.
#[test]
fn a_replica_with_stored_forms_is_mended_once() {
    let folder = tempfile::tempdir().unwrap();
    let replica = folder.path().join("replica.db");
    execute(&replica, &fs::read_to_string(fixtures().join("stored/replica-1-types.sql")).unwrap());
    assert_ne!(compare_as_stored(&replica).differences, []);
    let error = run_as_stored(&source().with_extension("db-log"), &replica).unwrap_err();
    assert!(error.to_string().contains("database file"), "{error}");
    assert!(run_as_stored(&source(), &replica).unwrap().contains(&Event::Mending));
    assert_holds_what_select_returns(&replica);
    assert!(!run_as_stored(&source(), &replica).unwrap().contains(&Event::Mending));
}

#[test]
fn a_table_without_rowid_stops_a_replica_only_if_it_has_rows() {
    for (rows, arrives) in [("", true), ("INSERT INTO odd VALUES(1)", false)] {
        let folder = tempfile::tempdir().unwrap();
        let (sql, replica) = (
            format!("CREATE TABLE odd(k PRIMARY KEY) WITHOUT ROWID; {rows}"),
            folder.path().join("replica.db"),
        );
        let db = database_by_sqlite(folder.path(), &sql);
        assert_eq!(run(&db, &replica).is_ok(), arrives);
        if arrives {
            assert_up_to_date(&db, &replica);
            assert_eq!(query(&replica, "SELECT count(*) FROM odd").as_deref(), Some("0"));
        }
    }
}

/// This is what the engine makes of `ADD COLUMN u uuid`.
#[test]
fn a_default_that_is_reprinted_without_its_parentheses_stops_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (mut author, replica) =
        (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
    let sql = "CREATE TABLE t (k INT DEFAULT (abs (1)), u uuid DEFAULT uuid4_str ()) STRICT";
    author.define(ObjectKind::Table, "t", TABLE, Some(sql));
    author.insert(1, &[Value::Integer(1), Value::Blob(&[0xab; 16])]);
    author.end_transaction();
    run(&author.db(), &replica).unwrap();
    assert_up_to_date(&author.db(), &replica);
    assert_eq!(
        query(&replica, "SELECT u FROM t").as_deref(),
        Some("abababab-abab-abab-abab-abababababab")
    );
}
