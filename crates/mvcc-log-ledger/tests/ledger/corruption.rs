//! A row that cannot be trusted stays, is named, and never counts as absent.

use mvcc_log_ledger::{Epoch, Error, Outcome, Shape, Submission};

use crate::store::{Row, Store, WIDE_TABLE, new_sequence, rows, wide_table_without_key};

/// Damages the second of three rows with an SQL assignment.
#[track_caller]
fn assert_stays_corrupt(assignment: &str, cause: &str) {
    let rows = rows(3);
    let victim = &rows[1];
    let store = Store::wide(&rows);
    let its_row = format!("WHERE operation_id = '{}'", victim.operation);
    let damage = format!("UPDATE idempotency SET {assignment} {its_row} RETURNING 1");
    assert_eq!(store.db.query_row(&damage, [], |row| row.get(0)), Ok(1));
    let damaged = store.dump(&format!("idempotency {its_row}"));

    let answers_corrupt = || match store.commit(&victim.submission()) {
        Outcome::Corrupt(row) => assert!(row.cause.contains(cause), "{assignment}: {row}"),
        other => panic!("{assignment}: {other:?}"),
    };
    answers_corrupt();
    assert_eq!(store.check().corrupt.len(), 1, "{assignment}");
    for moved in [2, 0] {
        let report = store.migrate();
        let named: Vec<_> = report.corrupt.iter().map(|row| row.key.as_deref()).collect();
        assert_eq!((report.moved, named), (moved, vec![Some(&*victim.key)]), "{assignment}");
        assert_eq!(store.check().corrupt, report.corrupt);
        assert_eq!(store.dump("idempotency_wide"), damaged);
        answers_corrupt();
    }
    store.assert_replays(&[rows[0].clone(), rows[2].clone()]);
}

fn receipt(function: &str, arguments: &str) -> String {
    format!("original_receipt_json = {function}(original_receipt_json, {arguments})")
}

const FIELDS: [&str; 8] = [
    "operation_id",
    "idempotency.key",
    "idempotency.command_digest",
    "shard_id",
    "incarnation",
    "authority_epoch",
    "commit_sequence",
    "committed_at",
];

#[test]
fn a_mismatch_in_each_receipt_field() {
    for (field, value) in [
        ("operation_id", "'other'"),
        ("idempotency.key", "'other'"),
        ("idempotency.command_digest", "'other'"),
        ("shard_id", "json('{}')"),
        ("incarnation", "2"),
        ("authority_epoch", "8"),
        ("committed_at", "1"),
    ] {
        assert_stays_corrupt(&receipt("json_set", &format!("'$.{field}', {value}")), field);
    }
    assert_stays_corrupt(&receipt("json_set", "'$.shard_id.scope.project', 2.0"), "shard_id");
}

#[test]
fn a_receipt_field_of_the_wrong_type() {
    for field in FIELDS {
        assert_stays_corrupt(&receipt("json_set", &format!("'$.{field}', NULL")), field);
    }
    for value in ["7.0", "'7'"] {
        let assignment = receipt("json_set", &format!("'$.authority_epoch', {value}"));
        assert_stays_corrupt(&assignment, "authority_epoch");
    }
    assert_stays_corrupt(&receipt("json_set", "'$.incarnation', json('true')"), "incarnation");
}

#[test]
fn an_incomplete_receipt() {
    assert_stays_corrupt(r#"original_receipt_json = '{"commit_sequence":7}'"#, "lacks");
    for field in FIELDS {
        assert_stays_corrupt(&receipt("json_remove", &format!("'$.{field}'")), "lacks");
    }
}

#[test]
fn an_unknown_or_repeated_field() {
    assert_stays_corrupt(&receipt("json_set", "'$.extra', 1"), "unknown field extra");
    assert_stays_corrupt(&receipt("json_set", "'$.idempotency.extra', 1"), "unknown field extra");
    for (from, to, cause) in [
        (r#""commit_sequence""#, r#""commit_sequence":2,"commit_sequence""#, "duplicate"),
        (r#""key""#, r#""k\u0065y":"x","key""#, "duplicate"),
        (r#""project""#, r#""project":9,"project""#, "shard_id"),
    ] {
        assert_stays_corrupt(&receipt("replace", &format!("'{from}', '{to}'")), cause);
    }
}

#[test]
fn a_sequence_that_is_not_a_positive_integer() {
    for value in [r#""2""#, r#""two""#, "0", "-0", "-2", "2.0", "2e0", "9223372036854775808"] {
        let change = format!(r#"'"commit_sequence":2', '"commit_sequence":{value}'"#);
        assert_stays_corrupt(&receipt("replace", &change), "not a positive");
    }
}

#[test]
fn a_column_that_cannot_be_read() {
    for (assignment, cause) in [
        ("original_receipt_json = ''", "unreadable"),
        ("original_receipt_json = '[1,2,3,4,5,6,7]'", "unreadable"),
        ("original_receipt_json = original_receipt_json || '{}'", "unreadable"),
        ("original_receipt_json = printf('%.100000c', '[')", "unreadable"),
        ("request_digest = CAST(x'ff' AS TEXT)", "request_digest is not UTF-8"),
        ("idempotency_key = CAST(idempotency_key AS BLOB)", "idempotency_key is not"),
        ("shard_json = CAST(shard_json AS BLOB)", "shard_json is not"),
        ("incarnation = 'one'", "incarnation is not an integer"),
        ("authority_epoch = x'07'", "authority_epoch is not an integer"),
        ("committed_at_micros = 'noon'", "committed_at_micros is not an integer"),
        ("transaction_scope_json = '{'", "transaction_scope_json is not JSON"),
        ("durability_json = 'full'", "durability_json is not JSON"),
    ] {
        assert_stays_corrupt(assignment, cause);
    }
}

#[test]
fn more_corrupt_rows_than_a_step_holds_under_keys_of_any_type() {
    let with_rowid = WIDE_TABLE.replace("WITHOUT ROWID", "").replace("NOT NULL", "");
    for (declaration, odd) in [(WIDE_TABLE, "'text'"), (&with_rowid, "NULL")] {
        let store = Store::declared_as(declaration, &rows(600));
        store.sql(&format!(
            "UPDATE idempotency SET authority_epoch = {odd},
                idempotency_key = CAST(x'1b00ff' AS TEXT) || idempotency_key WHERE incarnation = 1"
        ));
        let report = store.migrate();
        assert_eq!((report.moved, report.corrupt.len()), (300, 300));
        assert!(report.corrupt[0].to_string().starts_with(r"corrupt record \u{1b}\u{0}"));
    }
}

#[test]
fn a_repaired_row_moves_in_the_next_run() {
    let store = Store::wide(&rows(2));
    store.sql("UPDATE idempotency SET committed_at_micros = -committed_at_micros");
    assert_eq!(store.migrate().corrupt.len(), 2);
    store.sql("UPDATE idempotency_wide SET committed_at_micros = -committed_at_micros");
    assert_eq!(store.migrate().moved, 2);
    assert_eq!(store.check().shape, Shape::Narrow);
    store.assert_replays(&rows(2));
}

#[test]
fn two_records_with_one_identity() {
    let store = Store::declared_as(&wide_table_without_key(), &[Row::new(1), Row::new(1)]);
    assert!(matches!(store.commit(&Row::new(1).submission()), Outcome::Corrupt(_)));
    let report = store.migrate();
    assert_eq!((report.moved, report.corrupt.len()), (1, 1));
    assert_eq!(store.check().corrupt, report.corrupt);
    assert!(matches!(store.commit(&Row::new(1).submission()), Outcome::Corrupt(_)));
}

#[test]
fn a_corrupt_checkpoint_admits_no_write() {
    for value in ["'nine'", "0", "-1", "1.5"] {
        let store = Store::wide(&rows(1));
        store.sql(&format!("UPDATE checkpoint SET commit_sequence = {value}"));
        for _before_and_after in 0..2 {
            assert!(matches!(store.commit(&Row::new(7).submission()), Outcome::Corrupt(_)));
            store.assert_replays(&rows(1));
            assert_eq!(store.check().corrupt[0].table, "checkpoint");
            assert_eq!(store.migrate().corrupt[0].table, "checkpoint");
        }
    }
}

#[test]
fn a_missing_checkpoint_is_derived_only_from_all_the_rows() {
    let store = Store::wide(&rows(12));
    store.sql("DROP TABLE checkpoint");
    let mut next = Row::new(18);
    assert!(matches!(store.commit(&next.submission()), Outcome::Corrupt(_)));
    assert_eq!(store.migrate().corrupt, []);
    assert_eq!(new_sequence(store.commit(&next.submission())), 13);
    next.binding.epoch = Epoch(6);
    assert_eq!(store.commit(&next.submission()), Outcome::Fenced(Epoch(7)));
}

#[test]
fn damage_to_the_narrow_shape() {
    let mut row = Row::new(1);
    row.receipt.push(' ');
    let another = Submission::new(&row.binding, "another", "digest");
    for (damage, submission) in [
        ("UPDATE idempotency SET sequence = 'one'", &row.submission()),
        ("UPDATE idempotency SET sequence = 0", &row.submission()),
        ("UPDATE idempotency SET sequence = -1", &row.submission()),
        ("UPDATE idempotency SET sequence = 2", &row.submission()),
        ("UPDATE idempotency SET priority = NULL", &row.submission()),
        ("DELETE FROM idempotency_verbatim", &row.submission()),
        ("UPDATE idempotency_checkpoints SET sequence = 'one'", &another),
        ("UPDATE idempotency_checkpoints SET epoch = 'seven'", &another),
        ("DELETE FROM idempotency_checkpoints", &another),
    ] {
        let store = Store::wide(std::slice::from_ref(&row));
        store.migrate();
        store.sql(&format!("PRAGMA ignore_check_constraints = ON; {damage}"));
        assert!(matches!(store.commit(submission), Outcome::Corrupt(_)), "{damage}");
        assert_eq!(store.check().corrupt.len(), 1, "{damage}");
    }
}

#[test]
fn a_wide_row_with_a_changed_identity_column_is_named_and_not_moved() {
    for (assignment, field) in [
        (r#"shard_json = '"other"'"#, "shard_id"),
        ("shard_json = json_set(shard_json, '$.scope.project', 0)", "shard_id"),
        ("incarnation = 2", "incarnation"),
        ("authority_epoch = 6", "authority_epoch"),
        ("authority_epoch = 8", "authority_epoch"),
        ("idempotency_key = upper(idempotency_key)", "idempotency.key"),
    ] {
        let rows = rows(3);
        let store = Store::wide(&rows);
        let operation = &rows[1].operation;
        store.sql(&format!(
            "UPDATE idempotency SET {assignment} WHERE operation_id = '{operation}'"
        ));
        for (table, moved) in [("idempotency", 2), ("idempotency_wide", 0)] {
            let corrupt = store.check().corrupt;
            assert!(
                matches!(&corrupt[..], [row] if row.table == table && row.cause.contains(field)),
                "{assignment}: {corrupt:?}"
            );
            assert_eq!(store.migrate().moved, moved, "{assignment}");
        }
    }
}

/// Three shards with two records and two checkpoints each. Returns a record of the shard whose row is deleted.
fn without_shard_row(id: i64) -> (Store, Row) {
    let store = Store::wide(&rows(6));
    store.migrate();
    let delete = "DELETE FROM idempotency_shards WHERE id = ?1 RETURNING json";
    let lost: String = store.db.query_row(delete, [id], |row| row.get(0)).unwrap();
    (store, rows(6).into_iter().find(|row| row.binding.shard.as_str() == lost).unwrap())
}

#[test]
fn a_deleted_shard_row_is_named_by_its_records_and_checkpoints() {
    for id in 1..=3 {
        let corrupt = without_shard_row(id).0.check().corrupt;
        let tables: Vec<_> = corrupt.iter().map(|row| row.table.as_str()).collect();
        assert_eq!(tables, [["idempotency_checkpoints"; 2], ["idempotency"; 2]].concat());
        for row in corrupt {
            assert!(
                row.shard == id.to_string() && row.cause.contains("shard's row is gone"),
                "{row}"
            );
        }
    }
}

#[test]
fn the_records_of_a_deleted_shard_row_are_neither_absent_nor_given_to_a_new_shard() {
    for id in 1..=3 {
        let (store, lost) = without_shard_row(id);
        for submission in [lost.submission(), Row::with(1, "0", "of a new shard").submission()] {
            let outcome = store.commit(&submission);
            assert!(matches!(outcome, Outcome::Corrupt(_)), "shard {id}: {outcome:?}");
        }
        let found = store.ledger().get(&store.db, &lost.binding, &lost.key);
        assert!(matches!(found, Err(Error::CorruptRow(_))), "{found:?}");

        let others: Vec<_> =
            rows(6).into_iter().filter(|row| row.binding.shard != lost.binding.shard).collect();
        store.assert_replays(&others);
        new_sequence(store.commit(&Submission::new(&others[0].binding, "new", "digest")));

        store
            .db
            .execute(
                "INSERT INTO idempotency_shards VALUES (?1, ?2)",
                (id, lost.binding.shard.as_str()),
            )
            .unwrap();
        store.assert_replays(&rows(6));
    }
}

#[test]
fn a_migration_stops_at_a_deleted_shard_row() {
    let store = Store::wide(&rows(3));
    new_sequence(store.commit(&Row::with(1, "0", "switches").submission()));
    store.sql("DELETE FROM idempotency_shards");
    assert!(matches!(store.try_migrate(None), Err(Error::CorruptRow(_))));
    assert_eq!(store.check().wide_rows, 3);
}

#[test]
fn a_shard_that_was_deleted_with_all_its_rows_is_no_damage() {
    let (store, lost) = without_shard_row(2);
    store.sql("DELETE FROM idempotency WHERE shard = 2; DELETE FROM idempotency_checkpoints WHERE shard = 2");
    assert_eq!(store.check().corrupt, []);
    new_sequence(store.commit(&lost.submission()));
}

#[test]
fn a_dropped_table_is_damage_and_not_absence() {
    for table in ["idempotency_wide", "idempotency_shards"] {
        let store = Store::wide(&rows(1));
        new_sequence(store.commit(&Row::new(2).submission()));
        store.sql(&format!("DROP TABLE {table}"));
        assert!(matches!(store.try_commit(&Row::new(1).submission()), Err(Error::Damaged(_))));
    }
}
