//! What a migration keeps, and what it costs.

use std::ops::ControlFlow;

use mvcc_log_ledger::{Epoch, MigrateOptions, Migration, Outcome, Shape, Submission, migrate};

use crate::store::{Row, Store, new_sequence, rows};

#[test]
fn every_receipt_and_scope_comes_back_from_a_tenth_of_the_space() {
    let rows = rows(1100);
    let store = Store::wide(&rows);
    let (before, checkpoints) = (store.check(), store.dump("checkpoint"));
    assert_eq!((before.shape, before.wide_rows), (Shape::Wide, 1100));
    assert_eq!(before.overflow_pages, 1100);

    let mut seen = Vec::new();
    let report = migrate(&store.path, None, &MigrateOptions::default(), |progress| {
        seen.push((progress.done, progress.total));
        ControlFlow::Continue(())
    })
    .unwrap();
    seen.dedup();
    assert_eq!(seen, [0, 256, 512, 768, 1024, 1100].map(|done| (done, 1100)));
    assert_eq!((report.finished, report.moved, report.corrupt), (true, 1100, vec![]));

    let after = store.check();
    assert_eq!((after.shape, after.narrow_rows, after.overflow_pages), (Shape::Narrow, 1100, 0));
    assert!(after.ledger_bytes * 10 < before.ledger_bytes, "{after:?}");
    assert_eq!((store.count("idempotency_shards"), store.count("idempotency_verbatim")), (3, 0));
    store.assert_replays(&rows);

    let migrated = store.bytes();
    assert_eq!(store.migrate().moved, 0);
    assert!(store.bytes() == migrated, "a second run writes nothing");
    assert_eq!(new_sequence(store.commit(&Row::new(1106).submission())), 1101);
    assert_eq!(store.dump("checkpoint"), checkpoints);
}

#[test]
fn an_empty_wide_table_becomes_narrow() {
    let store = Store::wide(&[]);
    assert!(store.migrate().finished);
    assert_eq!(store.check().shape, Shape::Narrow);
}

#[test]
fn any_spelling_comes_back_and_has_no_overflow_page() {
    let shards = ["\"s\"", "17", "null", "[1.50, 1e2]", " { \"b\" : 1, \"a\":\"\\u00e9\" }\n"];
    let keys = ["plain", "", "é\u{1F600}", "quote\"back\\slash", "nul\0line\n"];
    let scopes =
        ["null", "[]", r#"{"compatibility":1,"compatibility":2}"#, r#"{"opened_at":1e400}"#];
    let mut random = fastrand::Rng::with_seed(4);
    let rows: Vec<Row> = (1..=300)
        .map(|sequence| {
            let key = format!("{}{sequence}", random.choice(keys).unwrap());
            let mut row = Row::with(sequence, random.choice(shards).unwrap(), &key);
            for text in [&mut row.receipt, &mut row.scope] {
                *text = match random.u8(..6) {
                    0 => text.replace("\":", "\" :\t"),
                    1 => text.replace("op.", "op\\u002e").replace("tx.", "tx\\u002e"),
                    2 => format!("\n{text} "),
                    3 => {
                        let (first, rest) = text[1..text.len() - 1].split_once(',').unwrap();
                        format!("{{{rest},{first}}}")
                    }
                    _ => text.clone(),
                };
            }
            match random.u8(..8) {
                0 => row.scope = random.choice(scopes).unwrap().to_owned(),
                1 => row.scope = row.scope.replace("\"full\"", "\"normal\""),
                2 => row.scope = row.scope.replace("at\":1780000000", "at\":-9223372036"),
                _ => {}
            }
            row
        })
        .collect();
    let store = Store::wide(&rows);
    store.assert_replays(&rows);
    assert_eq!(store.migrate().moved, 300);
    store.assert_replays(&rows);
    let report = store.check();
    assert_eq!((report.overflow_pages, report.corrupt), (0, vec![]));
}

#[test]
fn oversized_legacy_fields_move_and_replay_and_shorten_the_step() {
    let huge = "x".repeat(200_000);
    let rows: Vec<Row> = (1..=3).map(|n| Row::with(n, &format!("\"{huge}{n}\""), &huge)).collect();
    let mut store = Store::wide(&rows);
    let mut migration = Migration::new(&store.ledger());
    migration.step(&mut store.db).unwrap();
    assert_eq!(migration.report().moved, 2);
    assert_eq!(store.migrate().moved, 1);
    store.assert_replays(&rows);
    assert_eq!(new_sequence(store.commit(&Submission::new(&rows[2].binding, "k", "d"))), 4);
}

#[test]
fn a_duplicate_before_during_and_after_the_move_is_a_replay() {
    let mut rows = rows(12);
    let mut store = Store::wide(&rows);
    let mut migration = Migration::new(&store.ledger()).rows_per_step(1);
    let (mut steps, mut sequence) = (0, 12);
    loop {
        for row in &rows {
            let Outcome::Replay(record) = store.commit(&row.submission()) else {
                panic!("{steps}")
            };
            assert_eq!(record.receipt_json(), row.receipt);
        }
        if migration.report().finished {
            break;
        }
        migration.step(&mut store.db).unwrap();
        (steps, sequence) = (steps + 1, sequence + 1);
        let fresh = Row::with(12, rows[11].binding.shard.as_str(), &format!("new.{steps}"));
        let Outcome::New(record) = store.commit(&fresh.submission()) else { panic!("{steps}") };
        assert_eq!(record.sequence(), sequence);
        rows.push(Row { receipt: record.receipt_json(), ..fresh });
    }
    assert_eq!((steps, store.count("idempotency")), (13, 25));
}

#[test]
fn the_legacy_checkpoint_fences_and_superseded_rows_move_before_they_are_pruned() {
    let store = Store::wide(&rows(12));
    store.sql("UPDATE checkpoint SET authority_epoch = 9, commit_sequence = 50");
    let mut row = Row::new(1);
    assert_eq!(store.commit(&row.submission()), Outcome::Fenced(Epoch(9)));
    assert_eq!(store.migrate().moved, 12);
    store.sql("DROP TABLE checkpoint");
    assert_eq!(store.commit(&row.submission()), Outcome::Fenced(Epoch(9)));
    row.binding.epoch = Epoch(9);
    assert_eq!(new_sequence(store.commit(&row.submission())), 51);
    assert_eq!(store.count("idempotency WHERE epoch = 7"), 10);
}

#[test]
fn opening_writes_nothing_and_the_first_commit_writes_the_same_at_any_size() {
    let written = [60, 1200].map(|count| {
        let store = Store::wide(&rows(count)).journal("wal");
        let wal = || std::fs::metadata(store.path.with_extension("db-wal")).unwrap().len();
        store.assert_replays(&rows(1));
        assert_eq!(wal(), 0);
        new_sequence(store.commit(&Row::new(count + 1).submission()));
        assert_eq!(store.count("idempotency_wide"), count);
        wal()
    });
    assert_eq!(written[0], written[1]);
}
