//! The two commands. The ledger's own crate tests what they do.

use crate::common::{execute, mvcc_log};

const WIDE: &str = r#"
    CREATE TABLE ledger(
        shard_json TEXT NOT NULL, incarnation INTEGER NOT NULL, authority_epoch INTEGER NOT NULL,
        idempotency_key TEXT NOT NULL, request_digest TEXT NOT NULL, original_receipt_json TEXT NOT NULL,
        transaction_scope_json TEXT NOT NULL, operation_id TEXT NOT NULL, durability_json TEXT NOT NULL,
        committed_at_micros INTEGER NOT NULL,
        PRIMARY KEY(shard_json, incarnation, authority_epoch, idempotency_key)) WITHOUT ROWID;
    INSERT INTO ledger SELECT '"s"', 1, 7, column1, 'd', json_object(
        'operation_id', 'o', 'idempotency', json_object('key', column1, 'command_digest', 'd'), 'shard_id', 's',
        'incarnation', 1, 'authority_epoch', 7, 'commit_sequence', column2, 'committed_at', 5), '{}', 'o', '"full"', 5
    FROM (VALUES ('first', 1), ('second', 2))"#;

#[test]
fn a_wide_ledger_is_checked_and_migrated() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().join("store.db");
    execute(&store, WIDE);
    mvcc_log!["ledger", "check", store].ok().prints("2 (2 wide, 0 narrow)").prints("to reclaim");
    mvcc_log!["ledger", "migrate", store, "--table", "ledger"].ok().prints("moved 2 rows");
    assert_eq!(mvcc_log!["ledger", "check", store, "--json"].ok().json()["narrow_rows"], 2);
    mvcc_log!["ledger", "migrate", store, "--table", "other"].fails(1, "other");
    mvcc_log!["ledger", "migrate", folder.path().join("absent.db")].fails(1, "absent.db");
    assert!(!folder.path().join("absent.db").exists());
}

#[test]
fn a_corrupt_row_is_named_every_time() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().join("store.db");
    execute(
        &store,
        &format!(
            r#"{WIDE}; UPDATE ledger SET original_receipt_json = '{{"commit_sequence":2}}' WHERE idempotency_key = 'second'"#
        ),
    );
    for command in ["check", "migrate", "migrate", "check"] {
        mvcc_log!["ledger", command, store].fails(3, "second").says("1 corrupt row");
        let mut unread = mvcc_log!["ledger", command, store];
        unread.0.stdout(std::io::pipe().unwrap().1);
        unread.fails(3, "1 corrupt row");
    }
    std::fs::write(&store, "no database ".repeat(100)).unwrap();
    mvcc_log!["ledger", "check", store].fails(3, "store.db");
}
