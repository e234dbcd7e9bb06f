//! The read-only report, and files that are no sound database.

use std::error::Error as _;
use std::{fs, io};

use mvcc_log_ledger::{Error, check};

use crate::store::{Row, Store, new_sequence, rows};

#[test]
fn the_report_accounts_for_the_file_and_says_how_to_shrink_it() {
    let store = Store::wide(&rows(40));
    let before = store.bytes();
    let wide = store.check();
    assert!(store.bytes() == before);
    assert_eq!((wide.file_bytes, wide.free_bytes), (before.len() as u64, 0));
    assert_eq!(wide.file_bytes - wide.ledger_bytes, 2 * 4096, "the schema and the checkpoints");
    assert_eq!(wide.reclaim[0], "Migrate the ledger to narrow 40 wide rows.");
    assert_eq!(serde_json::to_value(&wide).unwrap()["shape"], "wide");

    store.migrate();
    let narrow = store.check();
    assert_eq!(narrow.file_bytes - narrow.free_bytes - narrow.ledger_bytes, 2 * 4096);
    assert!(matches!(&narrow.reclaim[..], [advice] if advice.starts_with("Run VACUUM")));
    store.sql("VACUUM");
    assert_eq!(store.check().reclaim, [""; 0]);
    store.assert_replays(&rows(40));
}

#[test]
fn a_journal_left_by_a_kill_is_read_through_and_left_alone() {
    let (store, killed) = (Store::wide(&rows(100)), Store::empty());
    store.sql("BEGIN; UPDATE idempotency SET request_digest = 'torn'");
    store.db.cache_flush().unwrap();
    let journal = |store: &Store| store.path.with_extension("db-journal");
    fs::copy(&store.path, &killed.path).unwrap();
    fs::copy(journal(&store), journal(&killed)).unwrap();
    let before = killed.bytes();
    assert!(before.windows(4).any(|bytes| bytes == b"torn"));

    let report = killed.check();
    assert_eq!((report.wide_rows, report.corrupt), (100, vec![]));
    assert!(killed.bytes() == before && journal(&killed).exists());
}

#[test]
fn a_damaged_file_is_corrupt_input_and_a_missing_one_is_not() {
    let sound = Store::wide(&rows(100)).bytes();
    let mut zeroed = sound.clone();
    zeroed[4096..8192].fill(0);
    for bytes in [&b"plain text, and no database".repeat(40), &sound[..sound.len() / 2], &zeroed] {
        let store = Store::empty();
        fs::write(&store.path, bytes).unwrap();
        assert!(check(&store.path, None).unwrap_err().is_corrupt());
        assert!(store.try_migrate(None).unwrap_err().is_corrupt());
        assert!(store.bytes() == bytes);
    }

    let store = Store::empty();
    fs::remove_file(&store.path).unwrap();
    assert!(matches!(store.try_migrate(None), Err(Error::Io(_))));
    assert!(!store.path.exists());
    assert!(!check(store.path.parent().unwrap(), None).unwrap_err().is_corrupt());
}

#[test]
fn an_underlying_error_is_the_source_and_is_told_once() {
    let store = Store::wide(&rows(1));
    let absent = check(store.path.with_extension("absent"), None).unwrap_err();
    let source = absent.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.kind(), io::ErrorKind::NotFound);
    assert!(!absent.to_string().contains(&source.to_string()));

    let submission = Row::new(2).submission();
    new_sequence(store.commit(&Row::new(3).submission()));
    store.sql(
        "CREATE TRIGGER no BEFORE INSERT ON idempotency BEGIN SELECT RAISE(FAIL, 'closed'); END",
    );
    let refused = store.try_commit(&submission).unwrap_err();
    store.sql("PRAGMA query_only = ON");
    let read_only = store.try_commit(&submission).unwrap_err();
    for (error, cause) in [(refused, "closed"), (read_only, "readonly database")] {
        let code = error.source().unwrap().downcast_ref::<rusqlite::ffi::Error>().unwrap();
        assert_eq!(format!("{error}: {code}").matches(cause).count(), 1, "{error}: {code}");
    }
}

#[test]
fn random_damage_is_an_answer_and_never_a_panic() {
    let sound = Store::wide(&rows(12)).bytes();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let (store, mut bytes) = (Store::empty(), sound.clone());
        // The start of a page holds its structure, and the end its cells.
        let offset = if random.bool() { random.usize(..24) } else { random.usize(3000..4096) };
        bytes[random.usize(1..sound.len() / 4096) * 4096 + offset] ^= random.u8(1..);
        fs::write(&store.path, bytes).unwrap();
        match check(&store.path, None) {
            Ok(report) => assert_eq!(store.migrate().corrupt.len(), report.corrupt.len()),
            Err(error) => {
                assert!(error.is_corrupt(), "{error}");
                assert!(store.try_migrate(None).err().is_none_or(|error| error.is_corrupt()));
            }
        }
    }
}
