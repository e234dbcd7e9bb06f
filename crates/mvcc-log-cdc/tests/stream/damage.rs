//! Flipped bits in a database file, with SQLite's `quick_check` as the judge.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mvcc_log_cdc::{ErrorKind, Source, Start, StreamOptions};
use mvcc_log_testkit::synthetic::database_by_sqlite;
use mvcc_log_testkit::{corpus, crashed};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::reading::{Reading, assert_failure, from, keyed, read, verify};

const PAGE_SIZE: usize = 512;
/// Interior and overflow pages, an index, free blocks, free pages, and columns that rule values out.
const DATABASE: &str = "
    PRAGMA page_size = 512;
    CREATE TABLE notes(id INTEGER PRIMARY KEY, title TEXT NOT NULL, flag INT NOT NULL, tag VARCHAR(9), body BLOB);
    CREATE INDEX by_title ON notes(title);
    CREATE TABLE typed(n INTEGER, r REAL, t TEXT, b BLOB) STRICT;
    CREATE TABLE gone AS SELECT zeroblob(3000);
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 120)
    INSERT INTO notes SELECT i * 3, iif(i % 5, 'title ' || i, ''), i % 2, iif(i % 3, NULL, ''),
        zeroblob(iif(i % 30, i % 20, 1300)) FROM n;
    INSERT INTO typed SELECT id << 50, id + 0.5, title, x'00' FROM notes LIMIT 12;
    DELETE FROM notes WHERE id % 7 = 0;
    DROP TABLE gone";

fn write_at(path: &Path, offset: usize, byte: u8) {
    let mut file = File::options().write(true).open(path).unwrap();
    file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(&[byte])).unwrap();
}

/// What SQLite finds wrong, if anything.
fn quick_check(path: &Path) -> Option<String> {
    let db =
        rusqlite::Connection::open_with_flags(path, rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY)
            .unwrap();
    let verdict = db.query_row("PRAGMA quick_check", [], |row| row.get::<_, String>(0));
    Some(verdict.unwrap_or_else(|error| error.to_string())).filter(|verdict| verdict != "ok")
}

struct Warned(Arc<AtomicBool>);

impl<S: tracing::Subscriber> Layer<S> for Warned {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        self.0.fetch_or(*event.metadata().level() == tracing::Level::WARN, Ordering::Relaxed);
    }
}

/// A snapshot's events; `None` if it fails or warns.
fn quiet_snapshot(path: &Path) -> Option<String> {
    let warned = Arc::new(AtomicBool::new(false));
    let listener = tracing_subscriber::registry().with(Warned(warned.clone()));
    let reading = tracing::subscriber::with_default(listener, || read(path, from(Start::Snapshot)));
    let is_quiet =
        reading.failure.is_none() && reading.notices.is_empty() && !warned.load(Ordering::Relaxed);
    is_quiet.then(|| reading.text().to_owned())
}

/// `MVCC_LOG_FLIPS` says how many to try besides those of the file's header.
#[test]
fn no_flipped_bit_that_quick_check_notices_passes_verify_or_changes_a_snapshot_in_silence() {
    let folder = tempfile::tempdir().unwrap();
    let (db, judged) =
        (database_by_sqlite(folder.path(), DATABASE), folder.path().join("judged.db"));
    let sound = fs::read(&db).unwrap();
    fs::write(&judged, [&sound[..18], &[1, 1], &sound[20..]].concat()).unwrap();
    assert_eq!(quick_check(&judged), None);
    assert!(verify(&db, StreamOptions::new()).failure.is_none());
    let right = quiet_snapshot(&db).unwrap();

    // Most of a page's structure is in its first bytes, so half of the flips go there.
    let mut rng = fastrand::Rng::with_seed(1);
    let flips = std::env::var("MVCC_LOG_FLIPS").map_or(2000, |count| count.parse().unwrap());
    let random = (0..flips).map(|flip| {
        let within = if flip % 2 == 0 { 24 } else { PAGE_SIZE };
        (rng.usize(..sound.len() / PAGE_SIZE) * PAGE_SIZE + rng.usize(..within)) * 8
            + rng.usize(..8)
    });
    let bits: Vec<usize> = random.chain(0..112 * 8).collect();
    let (mut noticed, mut missed) = (0, Vec::new());
    for (at, mask) in
        bits.iter().map(|bit| (bit / 8, 1 << (bit % 8))).filter(|(at, _)| !(18..20).contains(at))
    {
        let write = |byte| [&db, &judged].map(|path| write_at(path, at, byte));
        write(sound[at] ^ mask);
        // This also shows that no flip makes either panic.
        let (failure, snapshot) = (verify(&db, StreamOptions::new()).failure, quiet_snapshot(&db));
        // Turso has custom types, so to us no type is unknown.
        if let Some(verdict) =
            quick_check(&judged).filter(|verdict| !verdict.contains("unknown datatype"))
        {
            noticed += 1;
            let is_silent = snapshot.is_some_and(|events| events != right);
            if failure.is_none() || is_silent {
                missed.push(format!(
                    "byte {at} ^ {mask}, silent: {is_silent}, verify: {}: {verdict:.150?}",
                    failure.is_some()
                ));
            }
        }
        write(sound[at]);
    }
    assert!(missed.is_empty(), "{} missed:\n{}", missed.len(), missed.join("\n"));
    println!("quick_check noticed {noticed} of {} flips", bits.len());
    assert!(noticed > flips / 4);
}

#[test]
fn a_cell_count_that_hides_rows_fails_the_snapshot() {
    let folder = tempfile::tempdir().unwrap();
    let db = database_by_sqlite(folder.path(), DATABASE);
    let sound = fs::read(&db).unwrap();
    let interior = (PAGE_SIZE..).step_by(PAGE_SIZE).find(|&at| sound[at] == 5).unwrap();
    write_at(&db, interior + 4, sound[interior + 4] - 1);
    let reading = read(&db, from(Start::Snapshot)).fails(ErrorKind::Corrupt, "belong to no cell");
    assert_eq!(reading.positions, []);
}

#[test]
fn a_damaged_magic_is_corruption_under_any_name() {
    let folder = tempfile::tempdir().unwrap();
    let (db, other) = (database_by_sqlite(folder.path(), DATABASE), folder.path().join("data"));
    write_at(&db, 2, b'M');
    fs::copy(&db, &other).unwrap();
    for path in [db, other] {
        Reading::of(&Source::open(&path).unwrap(), from(Start::Snapshot))
            .fails(ErrorKind::Corrupt, "bad magic");
        assert_failure(
            verify(&path, StreamOptions::new()).failure.as_ref(),
            ErrorKind::Corrupt,
            "bad magic",
        );
    }
}

#[test]
fn every_sound_layout_verifies() {
    for case in corpus().into_iter().chain(crashed()) {
        let failure = verify(case.db(), keyed(case.key())).failure;
        assert!(failure.is_none(), "{case:?}: {failure:?}");
    }
    let without_rowid = "CREATE TABLE turso_sync_x(k PRIMARY KEY) WITHOUT ROWID; INSERT INTO turso_sync_x VALUES(zeroblob(9000))";
    for page_size in [512, 4096, 65_536] {
        for auto_vacuum in ["NONE", "FULL", "INCREMENTAL"] {
            let folder = tempfile::tempdir().unwrap();
            let sql = DATABASE.replace(
                "page_size = 512",
                &format!("page_size = {page_size}; PRAGMA auto_vacuum = {auto_vacuum}"),
            );
            let large =
                "CREATE TABLE large AS SELECT zeroblob(200000); CREATE TABLE empty(v); ANALYZE";
            let db = database_by_sqlite(folder.path(), &format!("{sql}; {without_rowid}; {large}"));
            let failure = verify(db, StreamOptions::new()).failure;
            assert!(failure.is_none(), "{page_size} {auto_vacuum}: {failure:?}");
        }
    }
}
