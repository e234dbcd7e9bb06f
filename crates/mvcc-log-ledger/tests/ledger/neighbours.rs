//! The other tables, views, triggers and programs that share the file.

use mvcc_log_ledger::{Error, Ledger, Migration, Obstacle, Outcome, check};

use crate::store::{Row, Store, WIDE_TABLE, new_sequence, rows};

#[test]
fn a_program_that_expects_the_wide_shape_gets_an_error_from_the_first_step() {
    let mut store = Store::wide(&rows(4));
    store.sql("CREATE VIEW receipts AS SELECT original_receipt_json FROM idempotency");
    let old_program = rusqlite::Connection::open(&store.path).unwrap();
    let mut prepared = [
        "SELECT original_receipt_json FROM idempotency WHERE idempotency_key = 'k'",
        "SELECT 1 FROM idempotency WHERE shard_json = 's'",
        "SELECT * FROM receipts",
        "DELETE FROM idempotency WHERE incarnation = 1 AND authority_epoch < 3",
        "INSERT INTO idempotency VALUES (1, 2, 3, 4, 5, 6, 7, 8, 9, 10)",
    ]
    .map(|sql| old_program.prepare(sql).unwrap());

    let mut migration = Migration::new(&store.ledger()).rows_per_step(1);
    while migration.step(&mut store.db).unwrap().is_some() {
        old_program.execute_batch(&WIDE_TABLE.replace("TABLE", "TABLE IF NOT EXISTS")).unwrap();
        for statement in &mut prepared {
            assert!(statement.exists([]).unwrap_err().to_string().contains("column"));
        }
    }
    assert_eq!(migration.report().moved, 4);
}

#[test]
fn no_trigger_fires_and_unrelated_objects_stay() {
    let store = Store::wide(&rows(4));
    store.sql(
        "PRAGMA user_version = 12; CREATE TABLE notes(note); INSERT INTO notes VALUES ('mine');
         CREATE INDEX notes_by_note ON notes(note); CREATE VIEW notes_broken AS SELECT * FROM gone;
         CREATE TRIGGER notes_added AFTER INSERT ON notes BEGIN SELECT 1 FROM idempotency; END;
         CREATE VIRTUAL TABLE notes_search USING fts5(note)",
    );
    let theirs = || (store.dump("sqlite_schema WHERE name LIKE 'notes%'"), store.dump("notes"));
    let attached = [
        "CREATE TRIGGER cascade AFTER DELETE ON Idempotency BEGIN DELETE FROM notes; END",
        "CREATE UNIQUE INDEX by_operation ON idempotency(operation_id)",
    ];
    store.sql(&attached.join(";"));
    let before = theirs();
    let report = store.migrate();
    assert_eq!(report.moved, 4);
    assert_eq!(report.retired, attached);
    assert_eq!(theirs(), before);
    assert_eq!(store.count("pragma_user_version WHERE user_version = 12"), 1);
}

#[test]
fn a_move_that_would_lose_or_take_something_is_refused() {
    for (sql, named, expected) in [
        (
            "ALTER TABLE idempotency ADD COLUMN remark",
            "remark",
            Obstacle::ExtraColumn as fn(_) -> _,
        ),
        (
            "CREATE TABLE child(key REFERENCES idempotency ON DELETE CASCADE)",
            "child",
            Obstacle::ReferencedBy,
        ),
        ("CREATE TABLE idempotency_wide(x)", "idempotency_wide", Obstacle::NameTaken),
        ("CREATE VIEW Idempotency_Shards AS SELECT 1", "idempotency_shards", Obstacle::NameTaken),
    ] {
        let store = Store::wide(&rows(2));
        store.sql(sql);
        let before = store.bytes();
        let error = store.try_migrate(None).unwrap_err();
        assert!(
            matches!(&error, Error::Unusable { cause, obstacle, .. }
                if cause.contains(named) && *obstacle == expected(named.into())),
            "{error}"
        );
        assert!(store.bytes() == before);
        store.assert_replays(&rows(2));
    }
}

#[test]
fn the_ledger_is_found_by_shape() {
    let store = Store::wide(&rows(6));
    store.sql(
        r#"ALTER TABLE idempotency RENAME TO "My ""Keys"""; ALTER TABLE checkpoint RENAME TO heads;
           CREATE TABLE outbox(shard_json, incarnation, authority_epoch, commit_sequence);
           INSERT INTO outbox SELECT shard_json, incarnation, 99, 99 FROM heads"#,
    );
    let ledger = Ledger::find(&store.db, None).unwrap();
    assert_eq!(ledger.name(), r#"My "Keys""#);
    let next = crate::store::commit(&store.db, &ledger, &Row::new(12).submission());
    assert_eq!(new_sequence(next.unwrap()), 7);
    assert_eq!(store.check().table, ledger.name());

    store.sql(WIDE_TABLE);
    assert!(matches!(store.try_migrate(None), Err(Error::SeveralLedgers(all)) if all.len() == 2));
    for (other, expected) in [
        ("heads", Obstacle::UnknownShape),
        ("absent", Obstacle::NoSuchTable),
        (r#"My "Keys"_wide"#, Obstacle::PartOfAnotherLedger),
    ] {
        let error = store.try_migrate(Some(other)).unwrap_err();
        assert!(
            matches!(&error, Error::Unusable { obstacle, .. } if *obstacle == expected),
            "{error}"
        );
    }
    assert!(matches!(Ledger::open(&store.db, "heads"), Err(Error::Unusable { .. })));
    assert_eq!(store.try_migrate(Some(r#"my "keys""#)).unwrap().moved, 6);
    assert!(matches!(check(&Store::empty().path, None), Err(Error::NoLedger)));
}

#[test]
fn checkpoint_tables_that_disagree_are_not_guessed_between() {
    let store = Store::wide(&rows(1));
    store.sql(
        "CREATE TABLE other_checkpoint AS SELECT * FROM checkpoint;
         UPDATE other_checkpoint SET authority_epoch = 99",
    );
    let next = Row::new(7).submission();
    assert_eq!(new_sequence(store.ledger().lookup(&store.db, &next).unwrap()), 2);

    store.sql("ALTER TABLE checkpoint RENAME TO some_checkpoint");
    assert_eq!(store.migrate().moved, 1);
    assert!(matches!(store.commit(&next), Outcome::Corrupt(_)));
    store.sql("ALTER TABLE other_checkpoint RENAME TO theirs");
    assert_eq!(new_sequence(store.commit(&next)), 2);
}
