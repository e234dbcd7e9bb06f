//! History across checkpoints, restarts and breaks, as consumers see it.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use mvcc_log_archive::{RestoreOptions, RestoreTo, restore};
use mvcc_log_cdc::{ChangeStream, ErrorKind, OnGap, Position, Source, Start, Step};
use mvcc_log_testkit::wait;
use mvcc_log_turso::{Cipher, Error};

use crate::support::*;

/// Ids 1 to 10: three sealed generations, and one commit in the live log.
fn filled(cipher: Option<Cipher>) -> Site {
    let site = Site::with_cipher(cipher);
    let connection = site.connect();
    connection.execute(CREATE).unwrap();
    insert_with_checkpoints(&connection, 1..=10);
    site
}

#[test]
fn a_consumer_resumes_from_every_position_with_no_snapshot() {
    let site = filled(None);
    let whole = site.history(Start::Log).unwrap();
    assert_eq!((whole.ids.clone(), whole.positions.len()), (ids(1..=10), 11));
    insert_with_checkpoints(&site.connect(), 11..=40);
    for &(position, had) in &whole.positions {
        let rest = site.history(Start::After(position)).unwrap();
        assert_eq!((rest.ids, rest.from_snapshot), (ids(had as i64 + 1..=40), 0));
    }
    assert_eq!((site.manifests().len(), site.breaks()), (14, 0));
}

/// What the stock engine finds in a restore.
fn stored_ids_at(site: &Site, position: Position) -> Vec<i64> {
    let (restored, mut options) = (Site::new(), RestoreOptions::new());
    options.to = RestoreTo::After(position);
    assert!(restore(&site.archive, &restored.database, &options).unwrap().time.is_some());
    stored_ids(&restored.stock())
}

#[test]
fn any_position_can_be_restored_to() {
    let site = Site::new();
    let connection = site.connect_rebasing(Some(10));
    connection.execute(CREATE).unwrap();
    insert_with_checkpoints(&connection, 1..=19);
    assert!(
        site.manifests().iter().filter(|manifest| manifest.base_checksum.is_some()).count() > 1
    );
    let alone = Source::open(&site.archive).unwrap();
    for (position, had) in site.history(Start::Log).unwrap().positions {
        if had < 19 {
            assert_eq!(stored_ids_at(&site, position), ids(1..=had as i64));
        }
        for start in [Start::Snapshot, Start::LatestSnapshot] {
            let mut options = site.starting(start);
            options.until = Some(position);
            let expected = ids(1..=had as i64);
            assert_eq!(History::read(&site.joined(), options.clone()).unwrap().ids, expected);
            match History::read(&alone, options) {
                Ok(restored) => assert_eq!(restored.ids, expected),
                Err(error) => assert_eq!(had, 19, "only the live log is out of reach: {error}"),
            }
        }
    }
}

#[test]
fn checkpoints_that_leave_the_wal_in_place_are_archived_too() {
    let site = filled(None);
    for (mode, id) in [("FULL", 11), ("RESTART", 13)] {
        let (connection, checkpoint) = (site.connect(), format!("PRAGMA wal_checkpoint({mode})"));
        connection
            .execute(format!("CREATE TABLE by_{mode}(v); {}; {checkpoint}", insert_sql(id)))
            .unwrap();
        connection
            .execute(format!(
                "INSERT INTO by_{mode} VALUES(1); {}; {checkpoint}",
                insert_sql(id + 1)
            ))
            .unwrap();
    }
    assert_eq!(stored_ids(&site.stock()), ids(1..=14));
    assert_eq!((site.history(Start::Log).unwrap().ids, site.manifests().len()), (ids(1..=14), 8));
}

#[test]
fn an_encrypted_database_has_an_encrypted_archive() {
    for &cipher in Cipher::ALL {
        let site = filled(Some(cipher));
        site.stock().execute(CHECKPOINT).unwrap();
        insert_with_checkpoints(&site.connect(), 11..=12);
        for entry in fs::read_dir(&site.archive).unwrap() {
            let text =
                String::from_utf8_lossy(&fs::read(entry.unwrap().path()).unwrap()).into_owned();
            assert!(!text.contains(NOTE) && !text.contains("CREATE TABLE"), "{cipher}");
        }
        let alone = Source::open(&site.archive).unwrap();
        assert_eq!(History::read(&alone, site.starting(Start::Snapshot)).unwrap().ids, ids(1..=12));
        let keyless = History::read(&alone, Site::new().starting(Start::Log));
        assert_eq!(keyless.unwrap_err().kind(), ErrorKind::Key);
    }
}

#[test]
fn a_database_with_contents_begins_with_a_base() {
    let site = Site::new();
    let stock = site.stock_mvcc();
    stock.execute(CREATE).unwrap();
    insert_with_checkpoints(&stock, 1..=5);
    drop(stock);
    insert_with_checkpoints(&site.connect(), 6..=9);
    let alone = Source::open(&site.archive).unwrap();
    let history = History::read(&alone, site.starting(Start::Snapshot)).unwrap();
    assert_eq!((history.ids, history.from_snapshot), (ids(1..=9), 3));
}

#[test]
fn stock_commits_and_empty_checkpoints_are_no_break() {
    let site = filled(None);
    site.connect().execute(CHECKPOINT).unwrap();
    insert(&site.stock(), 11..=11);
    let connection = site.connect();
    (0..3).for_each(|_| connection.execute(CHECKPOINT).unwrap());
    insert(&connection, 12..=12);
    assert_eq!((site.manifests().len(), site.breaks()), (6, 0));
    assert_eq!(site.history(Start::Log).unwrap().ids, ids(1..=12));
}

/// Each way adds id 11 where the archive cannot see it.
#[test]
fn changes_made_without_us_are_a_break() {
    let ways: [fn(&Site); 5] = [
        |site| site.stock().execute(format!("{}; {CHECKPOINT}", insert_sql(11))).unwrap(),
        |site| {
            let connection = site.options().open(&site.database).unwrap().connect().unwrap();
            connection.execute(format!("{}; {CHECKPOINT}", insert_sql(11))).unwrap();
        },
        |site| through_wal_mode(&site.stock(), true),
        |site| through_wal_mode(&site.connect(), true),
        |site| {
            site.connect().execute("PRAGMA journal_mode = 'wal'").unwrap();
            through_wal_mode(&site.stock(), false);
        },
    ];
    for (number, way) in ways.into_iter().enumerate() {
        let site = filled(None);
        let before = site.history(Start::Log).unwrap().end();
        site.connect().execute(CHECKPOINT).unwrap();
        way(&site);
        insert_with_checkpoints(&site.connect(), 12..=13);
        assert_eq!(site.breaks(), 1, "way {number}");
        assert_eq!(site.history(Start::After(before)).unwrap_err().kind(), ErrorKind::Gap);
        let fresh = site.history(Start::Snapshot).unwrap();
        assert_eq!((fresh.ids, fresh.from_snapshot), (ids(1..=13), 11), "way {number}");

        let mut options = site.starting(Start::After(before));
        options.on_gap = OnGap::Snapshot;
        assert_eq!(History::read(&site.joined(), options).unwrap().ids, ids(1..=13));
    }
}

fn through_wal_mode(
    connection: &std::sync::Arc<mvcc_log_turso::turso_core::Connection>,
    back: bool,
) {
    connection.execute("PRAGMA journal_mode = 'wal'").unwrap();
    insert(connection, 11..=11);
    if back {
        connection.execute("PRAGMA journal_mode = 'mvcc'").unwrap();
    }
}

#[test]
fn a_database_restored_from_a_backup_is_a_break() {
    let site = filled(None);
    let backup = [site.database.clone(), site.log()].map(|path| (fs::read(&path).unwrap(), path));
    insert_with_checkpoints(&site.connect(), 11..=16);
    let lost = site.history(Start::Log).unwrap().end();
    backup.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    insert_with_checkpoints(&site.connect(), 21..=27);
    assert_eq!(site.breaks(), 1);
    assert_eq!(site.history(Start::Snapshot).unwrap().ids, [ids(1..=10), ids(21..=27)].concat());
    assert!(site.history(Start::After(lost)).is_err());
}

#[test]
fn vacuum_moves_tables_and_breaks_nothing() {
    for next in ["", CHECKPOINT, "reopen"] {
        let site = Site::new();
        let mut connection = site.connect_rebasing(Some(0));
        // No column keeps the rowids, and the dropped table leaves its page to another.
        let tables = "CREATE TABLE gone(v); CREATE TABLE t(id, note); CREATE TABLE other(v)";
        connection.execute(format!("{tables}; {CHECKPOINT}; DROP TABLE gone")).unwrap();
        insert_with_checkpoints(&connection, 1..=3);
        connection.execute(format!("DELETE FROM t WHERE id = 1; {CHECKPOINT}; VACUUM")).unwrap();
        assert_eq!(site.history(Start::Snapshot).unwrap().ids, ids(1..=3));
        let mut at_vacuum = site.starting(Start::LatestSnapshot);
        at_vacuum.until = Some(site.history(Start::LatestSnapshot).unwrap().end());
        assert_eq!(History::read(&site.joined(), at_vacuum).unwrap().ids, ids(2..=3));
        if next == "reopen" {
            drop(connection);
            connection = site.connect();
        } else {
            connection.execute(next).unwrap();
        }
        insert_with_checkpoints(&connection, 4..=7);
        assert_eq!(site.breaks(), 0, "{next}");
        assert_eq!(site.history(Start::Log).unwrap().ids, ids(1..=7), "{next}");
        drop(connection);
        let rowids = crate::dump::rows(&site.stock(), "SELECT count(*) FROM t WHERE rowid = id");
        assert_eq!(rowids.unwrap()[0][0], 6);
    }
}

#[test]
fn the_log_is_kept_while_archiving_fails() {
    let site = Site::new();
    let database = site.archived().open(&site.database).unwrap();
    let connection = database.connect().unwrap();
    connection.execute(format!("{CREATE}; {CHECKPOINT}")).unwrap();
    let away = site.archive.with_extension("away");
    fs::rename(&site.archive, &away).unwrap();

    connection.execute("PRAGMA mvcc_checkpoint_threshold = 0").unwrap();
    insert(&connection, 1..=5);
    let refusal = connection.execute(CHECKPOINT).unwrap_err().to_string();
    assert!(refusal.contains("history"), "{refusal}");
    assert!(matches!(database.archive_failure().as_deref(), Some(Error::Archive(_))));
    let log = History::read(&Source::open(site.log()).unwrap(), site.starting(Start::Log));
    assert_eq!(log.unwrap().ids, ids(1..=5));

    fs::rename(&away, &site.archive).unwrap();
    insert(&connection, 6..=6);
    assert!(database.archive_failure().is_none());
    assert_eq!(site.log().metadata().unwrap().len(), 56);
    assert_eq!((site.history(Start::Log).unwrap().ids, site.breaks()), (ids(1..=6), 0));
}

/// A checkpoint stores three segments: its frames, its pages, and the new salt. A folder under the name of one makes
/// just that step fail, the later two after the checkpoint has committed.
#[test]
fn each_step_of_archiving_can_fail_and_be_made_up_for() {
    for part in 1..=3 {
        for reopen in [false, true] {
            let site = Site::new();
            let mut connection = site.connect_rebasing(Some(0));
            let obstacle =
                site.archive.join(format!("{0:012}-{0:012}.segment", site.segments().len() + part));
            fs::create_dir(&obstacle).unwrap();
            connection.execute(CREATE).unwrap();
            insert(&connection, 1..=1);
            assert_eq!(connection.execute(CHECKPOINT).is_err(), part < 3);
            insert(&connection, 2..=2);
            assert!(connection.execute(CHECKPOINT).is_err(), "{part:?}");
            insert(&connection, 3..=3);
            fs::remove_dir(&obstacle).unwrap();
            assert_eq!(site.history(Start::Snapshot).unwrap().ids, ids(1..=3), "{part:?}");
            if reopen {
                drop(connection);
                connection = site.connect();
            }
            insert_with_checkpoints(&connection, 4..=7);
            let whole = site.history(Start::Snapshot).unwrap();
            assert_eq!((whole.ids, site.breaks()), (ids(1..=7), 0), "{part:?}");
            for (position, had) in whole.positions {
                assert_eq!(
                    site.history(Start::After(position)).unwrap().ids,
                    ids(had as i64 + 1..=7)
                );
            }
        }
    }
}

#[test]
fn followers_miss_nothing_however_fast_checkpoints_come() {
    let site = Site::new();
    let connection = site.connect();
    connection.execute(format!("CREATE TABLE gone(v); {CREATE}")).unwrap();
    let idle_after_drop = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let followers = [site.joined(), Source::open(&site.archive).unwrap()].map(|source| {
            let mut options = site.starting(Start::Snapshot);
            options.follow = true;
            let stop = options.stop.clone();
            let follower = scope.spawn(move || {
                let mut stream = ChangeStream::open(&source, options).unwrap();
                let (mut history, mut is_after_drop) = (History::default(), false);
                while history.ids.last() != Some(&120)
                    && let Some(step) = stream.next_step().unwrap()
                {
                    assert!(!matches!(step, Step::Gap(_)));
                    if let Step::Transaction(transaction) = &step {
                        let changes = transaction.schema_changes();
                        is_after_drop |= changes.iter().any(|change| change.after().is_none());
                    }
                    if matches!(step, Step::Idle) && std::mem::take(&mut is_after_drop) {
                        idle_after_drop.fetch_add(1, Ordering::Relaxed);
                    }
                    history.add(step).unwrap();
                }
                history.ids
            });
            (follower, stop)
        });
        insert_with_checkpoints(&connection, 1..=60);
        connection.execute(format!("DROP TABLE gone; {CHECKPOINT}")).unwrap();
        // VACUUM is to meet followers that wait at an empty log.
        let were_idle = wait::comes_true(|| idle_after_drop.load(Ordering::Relaxed) >= 2);
        connection.execute("VACUUM").unwrap();
        connection.execute("PRAGMA mvcc_checkpoint_threshold = 0").unwrap();
        insert(&connection, 61..=120);
        wait::comes_true(|| followers.iter().all(|(follower, _)| follower.is_finished()));
        followers.iter().for_each(|(_, stop)| stop.store(true, Ordering::Relaxed));
        for (follower, _) in followers {
            assert_eq!(follower.join().unwrap(), ids(1..=120));
        }
        assert!(were_idle, "a follower did not catch up before the VACUUM");
    });
}
