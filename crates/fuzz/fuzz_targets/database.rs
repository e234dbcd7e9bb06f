//! Database pages, and a WAL if the input has its magic. The WAL's checksums are repaired.
#![no_main]

use mvcc_log_cdc::{Source, Start};
use mvcc_log_fuzz::{database_and_wal, drain, scratch};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (db, (pages, wal)) = (scratch().join("app.db"), database_and_wal(bytes));
    std::fs::write(&db, pages).unwrap();
    std::fs::write(db.with_extension("db-wal"), wal).unwrap();
    drain(Source::open(&db), Start::Snapshot);
});
