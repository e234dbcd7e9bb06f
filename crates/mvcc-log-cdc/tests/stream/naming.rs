//! Where the names of tables, columns and keys come from.

use mvcc_log_cdc::{ErrorKind, Notice, StreamOptions};
use mvcc_log_testkit::synthetic::Growing;
use mvcc_log_testkit::{case, corpus, row_events};
use serde_json::json;

use crate::reading::{assert_failure, changes, keyed, read, rows, verify};

#[test]
fn after_a_checkpoint_a_log_by_itself_gives_arrays_in_every_cipher() {
    for case in
        corpus().into_iter().filter(|case| case.scenario == "checkpoint" && case.is_portable())
    {
        let expected = [
            json!({"op": "update", "table": "b", "rowid": 2, "old_key_values": ["changed"], "values": ["changed", 2]}),
            json!({"op": "delete", "table": "b", "rowid": 3, "key_values": ["deleted"]}),
            json!({"op": "insert", "table": "c", "rowid": 2, "values": [null, "tail"]}),
            json!({"op": "insert", "table": "d", "rowid": 1, "key": {"id": 1}, "row": {"id": 1, "v": "tail"}}),
        ];
        assert_eq!(rows(&read(case.log(), keyed(case.key())).ok().events()), expected, "{case}");
    }
}

#[test]
fn a_table_that_takes_a_dropped_ones_schema_row_is_no_rename() {
    let events = changes(case("reused", "portable").log()).ok().events();
    let schema: Vec<_> = events
        .iter()
        .filter(|event| event["op"] == "schema")
        .map(|event| json!([event["action"], event["name"]]))
        .collect();
    assert_eq!(schema, [json!(["drop", "t"]), json!(["create", "u"])]);
}

#[test]
fn a_table_that_the_map_omits_is_named_by_the_schema_or_reported() {
    let unmapped = case("unmapped", "portable");
    let alone = changes(unmapped.log())
        .ok()
        .notes(|notice| matches!(notice, Notice::UnnamedOps { count: 3, .. }));
    assert!(row_events(&alone.events()).is_empty());

    let omits_b =
        |notice: &Notice| matches!(notice, Notice::MapOmits { table, .. } if table == "b");
    assert_eq!(row_events(&changes(unmapped.db()).ok().notes(omits_b).events()).len(), 3);
    let survey = verify(unmapped.db(), StreamOptions::new());
    assert!(survey.failure.is_none() && survey.notices.iter().any(omits_b), "{survey:?}");
}

#[test]
fn a_plain_log_after_a_checkpoint_verifies_but_needs_its_database_for_names() {
    for scenario in ["checkpoint", "reused"] {
        let log = case(scenario, "plain").log();
        changes(&log).fails(ErrorKind::NeedsDatabase, "");
        assert!(verify(&log, StreamOptions::new()).failure.is_none(), "{scenario}");
    }
}

#[test]
fn an_id_that_the_schema_lacks_is_refused() {
    let source = Growing::with_unknown_table();
    let refused = changes(&source.db).fails(ErrorKind::Corrupt, "table id -99");
    assert_eq!(refused.model().positions.len(), 6);
    let survey = verify(&source.db, StreamOptions::new());
    assert_failure(survey.failure.as_ref(), ErrorKind::Corrupt, "table id -99");
}

#[test]
fn the_schema_outranks_a_map_that_misnames_a_table() {
    let source = Growing::with_misnamed_table();
    let misnames =
        |notice: &Notice| matches!(notice, Notice::MapMisnames { table, .. } if table == "orders");
    let model = changes(&source.db).ok().notes(misnames).model();
    model.contents().assert_is(&case("shop", "portable").expected(), "misnamed");
    let survey = verify(&source.db, StreamOptions::new());
    assert!(survey.failure.is_none() && survey.notices.iter().any(misnames), "{survey:?}");
}

#[test]
fn a_key_that_the_engine_got_wrong_is_taken_from_the_index() {
    let events = changes(case("shifted", "portable").log()).ok().events();
    assert!(
        rows(&events)
            .contains(&json!({"op": "delete", "table": "t", "rowid": 1, "key": {"k": "K1"}}))
    );
    assert!(events.iter().all(|event| event.get("old_key").is_none()));
}
