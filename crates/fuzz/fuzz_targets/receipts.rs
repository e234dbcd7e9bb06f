//! A wide ledger row's receipt and scope, split at the first line break. The row is corrupt before and after its
//! migration, or comes back byte for byte.
#![no_main]

use mvcc_log_ledger::{Binding, Epoch, Incarnation, Json, Ledger, Migration};

const WIDE: &str = "CREATE TABLE ledger(shard_json TEXT, incarnation INTEGER, authority_epoch INTEGER,
    idempotency_key TEXT, request_digest TEXT, original_receipt_json TEXT, transaction_scope_json TEXT,
    operation_id TEXT, durability_json TEXT, committed_at_micros INTEGER,
    PRIMARY KEY(shard_json, incarnation, authority_epoch, idempotency_key)) WITHOUT ROWID";
const ROW: &str = r#"INSERT INTO ledger VALUES('"s"', 1, 7, 'k', 'd', CAST(? AS TEXT), CAST(? AS TEXT), 'o', '"full"', 5)"#;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut lines = bytes.splitn(2, |&byte| byte == b'\n');
    let (receipt, scope) = (lines.next().unwrap_or_default(), lines.next().unwrap_or(b"{}"));
    let mut db = rusqlite::Connection::open_in_memory().unwrap();
    db.execute(WIDE, []).unwrap();
    db.execute(ROW, (receipt, scope)).unwrap();
    let (ledger, binding) = (
        Ledger::open(&db, "ledger").unwrap(),
        Binding::new(Json::string("s"), Incarnation(1), Epoch(7)),
    );
    let read = |db: &rusqlite::Connection| {
        let record = ledger
            .get(db, &binding, "k")
            .ok()
            .map(|record| record.expect("a record is never absent"));
        record.map(|record| (record.receipt_json().into_bytes(), record.scope_json().into_bytes()))
    };
    let before = read(&db);
    assert!(before.as_ref().is_none_or(|held| (&held.0[..], &held.1[..]) == (receipt, scope)));
    let mut migration = Migration::new(&ledger);
    for _ in 0..3 {
        migration.step(&mut db).unwrap();
    }
    assert_eq!(read(&db), before);
});
