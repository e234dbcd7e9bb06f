//! New, replay, conflict, fenced; pruning; limits.

use mvcc_log_ledger::{
    Binding, Epoch, Error, Incarnation, Json, Ledger, Outcome, Shape, Submission,
};

use crate::store::{Row, Store, new_sequence, rows};

fn binding(epoch: i64) -> Binding {
    Binding::new(Json::string("shard"), Incarnation(1), Epoch(epoch))
}

fn request(epoch: i64, key: impl ToString) -> Submission {
    Submission::new(&binding(epoch), &key.to_string(), "digest")
}

#[test]
fn a_known_identity_is_a_replay_or_is_refused_in_either_shape() {
    let row = Row::new(1);
    let narrow = Store::empty();
    let Outcome::New(original) = narrow.commit(&row.submission()) else { panic!("not new") };
    assert_eq!(original.receipt_json(), row.receipt);
    assert_eq!(narrow.count("idempotency_verbatim"), 0);

    let scope =
        |from, to| row.submission().scope(Json::parse(&row.scope.replace(from, to)).unwrap());
    for store in [narrow, Store::wide(&rows(1))] {
        let before = store.bytes();
        let retry = scope("tx.", "later.").operation_id("retry").committed_at(5);
        assert_eq!(store.commit(&retry), Outcome::Replay(original.clone()));
        let other_request = Submission::new(&row.binding, &row.key, "other");
        assert_eq!(store.commit(&other_request), Outcome::Conflict(original.clone()));
        for weaker in [
            row.submission().durability(Json::string("normal")),
            scope("foreground", "background"),
            scope("\"full\"", "\"normal\""),
            scope("compatibility", "other"),
        ] {
            assert_eq!(store.commit(&weaker), Outcome::Incompatible(original.clone()));
        }
        assert!(store.bytes() == before, "only a new record writes");
    }
}

#[test]
fn sequences_run_per_shard_and_incarnation_across_epochs() {
    let store = Store::empty();
    assert_eq!(new_sequence(store.commit(&request(1, "a"))), 1);
    assert_eq!(new_sequence(store.commit(&request(1, "b"))), 2);
    assert_eq!(new_sequence(store.commit(&request(5, "a"))), 3);
    assert_eq!(store.commit(&request(1, "a")), Outcome::Fenced(Epoch(5)));
    assert_eq!(store.commit(&request(4, "c")), Outcome::Fenced(Epoch(5)));
    for (shard, incarnation) in [("shard", 2), ("other", 1)] {
        let other = Binding::new(Json::string(shard), Incarnation(incarnation), Epoch(1));
        assert_eq!(new_sequence(store.commit(&Submission::new(&other, "a", "digest"))), 1);
    }
    assert_eq!(store.count("idempotency_shards"), 2);
}

#[test]
fn taking_an_epoch_fences_without_using_a_sequence() {
    let store = Store::empty();
    let (ledger, shard) = (store.ledger(), Json::string("shard"));
    assert_eq!(ledger.checkpoint(&store.db, &shard, Incarnation(1)).unwrap(), None);
    store.sql("BEGIN");
    for epoch in [1, 2] {
        assert_eq!(ledger.take_epoch(&store.db, &shard, Incarnation(1)).unwrap(), binding(epoch));
    }
    store.sql("COMMIT");
    assert_eq!(store.commit(&request(1, "a")), Outcome::Fenced(Epoch(2)));
    assert_eq!(new_sequence(store.commit(&request(2, "a"))), 1);
    let reached = ledger.checkpoint(&store.db, &shard, Incarnation(1)).unwrap().unwrap();
    assert_eq!((reached.epoch(), reached.sequence()), (Epoch(2), 1));
}

#[test]
fn only_superseded_epochs_are_pruned_and_a_bounded_number_at_a_time() {
    let store = Store::empty();
    let neighbour = Row::new(1);
    new_sequence(store.commit(&neighbour.submission()));
    for key in 0..150 {
        new_sequence(store.commit(&request(8, key).scope(Json::string("kept as it is"))));
    }
    for (key, left) in [150 - 64, 150 - 128, 0].into_iter().enumerate() {
        new_sequence(store.commit(&request(9, key)));
        assert_eq!(store.count("idempotency WHERE epoch = 8"), left);
        assert_eq!(store.count("idempotency_verbatim"), left);
    }
    assert_eq!(store.count("idempotency WHERE epoch = 9"), 3);
    store.assert_replays(&[neighbour]);
}

#[test]
fn the_ledger_rolls_back_with_the_caller_and_needs_a_transaction() {
    let store = Store::wide(&rows(3));
    let ledger = store.ledger();
    assert!(matches!(ledger.commit(&store.db, &request(1, "a")), Err(Error::NoTransaction)));
    store.sql("BEGIN");
    new_sequence(ledger.commit(&store.db, &request(1, "a")).unwrap());
    store.sql("ROLLBACK");
    assert_eq!(store.check().shape, Shape::Wide);
    assert_eq!(new_sequence(ledger.lookup(&store.db, &request(1, "a")).unwrap()), 1);
}

#[test]
fn a_failed_commit_leaves_nothing_in_the_callers_transaction() {
    let store = Store::empty();
    let ledger = store.ledger();
    store.sql(
        "CREATE TRIGGER fail BEFORE INSERT ON idempotency BEGIN SELECT RAISE(ABORT, 'no'); END;
         BEGIN; CREATE TABLE mine(x)",
    );
    assert!(matches!(ledger.commit(&store.db, &request(1, "a")), Err(Error::Sqlite(_))));
    store.sql("COMMIT");
    assert_eq!((store.count("idempotency_checkpoints"), store.count("mine")), (0, 0));
}

#[test]
fn the_largest_new_record_has_no_overflow_page_and_a_byte_more_is_refused() {
    let limits = [
        ("shard", 960),
        ("key", 256),
        ("digest", 160),
        ("operation id", 160),
        ("durability", 64),
        ("transaction id", 160),
        ("priority", 64),
    ];
    let submission = |too_long: &str| {
        let [shard, key, digest, operation, durability, transaction, priority] =
            limits.map(|(field, limit)| "x".repeat(limit + usize::from(field == too_long)));
        let (shard, durability) = (Json::string(&shard[2..]), Json::string(&durability[2..]));
        let max = i64::MAX;
        let scope = format!(
            r#"{{"transaction_id":"{transaction}","compatibility":{{"binding":{{"shard_id":{shard},"incarnation":{max},"authority_epoch":{max}}},"durability":{durability},"priority":"{priority}"}},"opened_at":0}}"#
        );
        Submission::new(&Binding::new(shard, Incarnation(max), Epoch(max)), &key, &digest)
            .operation_id(&operation)
            .durability(durability)
            .committed_at(max)
            .scope(Json::parse(&scope).unwrap())
    };
    let opaque = |bytes: usize| request(1, "a").scope(Json::string(&"x".repeat(bytes - 2)));

    let store = Store::empty();
    let too_long = limits.map(|(field, _)| (field, submission(field)));
    for (name, submission) in too_long.into_iter().chain([("scope", opaque(4001))]) {
        let refused = store.try_commit(&submission);
        assert!(
            matches!(refused, Err(Error::FieldTooLong { field, .. }) if field == name),
            "{name}"
        );
    }
    new_sequence(store.commit(&submission("none")));
    new_sequence(store.commit(&opaque(4000)));
    assert_eq!(store.check().overflow_pages, 0);
}

#[test]
fn counters_do_not_wrap() {
    let store = Store::empty();
    new_sequence(store.commit(&request(i64::MAX, "a")));
    store.sql("UPDATE idempotency_checkpoints SET sequence = 9223372036854775807");
    assert!(matches!(store.try_commit(&request(i64::MAX, "b")), Err(Error::Exhausted(_))));
    store.sql("BEGIN");
    let taken = store.ledger().take_epoch(&store.db, &Json::string("shard"), Incarnation(1));
    assert!(matches!(taken, Err(Error::Exhausted(_))));
}

#[test]
fn every_object_starts_with_the_callers_name() {
    for name in ["_mvcc_log_ledger", "9 \"odd'; name.é"] {
        let store = Store::empty();
        assert_eq!(Ledger::open(&store.db, name).unwrap().name(), name);
        let elsewhere = "SELECT count(*), sum(instr(name, ?1) != 1) FROM sqlite_schema";
        assert_eq!(store.db.query_row(elsewhere, [name], |row| row.try_into()), Ok((6, 0)));
        assert_eq!(store.check().table, name);
    }
}

#[test]
fn the_stored_format_still_opens() {
    let store = Store::empty();
    store.sql(include_str!("../fixtures/narrow.sql"));
    let (report, ledger) = (store.check(), store.ledger());
    assert_eq!((report.shape, report.narrow_rows, report.corrupt), (Shape::Narrow, 2, vec![]));

    let till = Binding::new(Json::parse(r#"{"till":1}"#).unwrap(), Incarnation(2), Epoch(7));
    let rebuilt = ledger.get(&store.db, &till, "a").unwrap().unwrap();
    assert_eq!(
        rebuilt.receipt_json(),
        r#"{"operation_id":"op.a","idempotency":{"key":"a","command_digest":"d.a"},"shard_id":{"till":1},"incarnation":2,"authority_epoch":7,"commit_sequence":1,"committed_at":1000}"#
    );
    assert_eq!(
        rebuilt.scope_json(),
        r#"{"transaction_id":"tx.a","compatibility":{"binding":{"shard_id":{"till":1},"incarnation":2,"authority_epoch":7},"durability":"full","priority":"foreground"},"opened_at":750}"#
    );
    let kept = ledger.get(&store.db, &till, "b").unwrap().unwrap();
    assert!(kept.receipt_json().starts_with(r#"{"committed_at": 2000, "#));
    assert_eq!(kept.scope_json(), r#"{"batch": 4}"#);
    assert_eq!(new_sequence(store.commit(&Submission::new(&till, "c", "d.c"))), 10);
}
