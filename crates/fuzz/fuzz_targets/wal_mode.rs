//! A database in WAL mode is backed up, and again with the commits of its WAL. Those are then read as rows.
#![no_main]

use std::fs::{self, File};
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_archive::{Backup, BackupOptions, Location};
use mvcc_log_cdc::{Source, Start};
use mvcc_log_fuzz::{database_and_wal, drain, scratch};
use mvcc_log_history::Next;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (db, archive, (pages, wal)) =
        (scratch().join("app.db"), scratch().join("archive"), database_and_wal(bytes));
    let _ = fs::remove_dir_all(&archive);
    fs::write(&db, pages).unwrap();
    // A backup waits for a file that has just been written.
    File::open(&db).unwrap().set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    for wal in [&[][..], &wal] {
        fs::write(db.with_extension("db-wal"), wal).unwrap();
        let mut backup =
            Backup::new(&db, &Location::Folder(archive.clone()), &BackupOptions::new(), drop)
                .unwrap();
        while backup.turn(Instant::now()).is_ok_and(|next| next != Next::Done) {}
    }
    drain(Source::open(&archive), Start::Log);
});
