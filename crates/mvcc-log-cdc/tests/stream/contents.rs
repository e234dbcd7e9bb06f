//! Events add up to what the engine holds, or the stream stops at the damage.

use mvcc_log_cdc::reader::LogEnd;
use mvcc_log_cdc::{ErrorKind, Start, StreamOptions, Survey, TableFilter};
use mvcc_log_testkit::synthetic::{Growing, database_by_sqlite};
use mvcc_log_testkit::{Contents, Model, case, corpus, crashed};

use crate::reading::{Reading, changes, from, keyed, pipe, read, verify};

#[test]
fn a_snapshot_and_the_log_give_the_engines_contents_for_every_fixture() {
    for case in corpus().into_iter().chain(crashed()) {
        let model = read(case.db(), keyed(case.key()).starting(Start::Snapshot)).ok().model();
        model.contents().assert_is(&case.expected().without_virtual_columns(), &case);
        assert_eq!(model.keyless_deletes, 0, "{case}");
    }
}

#[test]
fn a_log_with_no_checkpoint_needs_no_database() {
    for case in corpus().into_iter().filter(|case| !case.has_checkpoint()) {
        let reading = read(case.log(), keyed(case.key())).ok();
        reading.model().contents().assert_is(&case.expected().without_virtual_columns(), &case);
        assert_eq!(reading.notices, [], "{case}");
        let piped = Reading::of(&pipe(&case.log_bytes()), keyed(case.key())).ok();
        assert_eq!(piped.text(), reading.text(), "{case}");
    }
}

#[test]
fn every_fixture_verifies() {
    for case in corpus().into_iter().chain(crashed()) {
        for source in [case.db(), case.log()] {
            let survey = verify(source, keyed(case.key()));
            assert!(
                matches!(survey, Survey { end: Some(LogEnd::Clean), failure: None, .. }),
                "{case}: {survey:?}"
            );
        }
    }
}

#[test]
fn snapshots_read_every_page_size_with_deep_trees_and_overflow() {
    for page_size in [512, 1024, 4096, 65536] {
        let folder = tempfile::tempdir().unwrap();
        let sql = format!(
            "PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = 1; PRAGMA user_version = 3; CREATE TABLE t(id INTEGER PRIMARY KEY, r REAL, b);
             WITH RECURSIVE n(i) AS (SELECT -20 UNION ALL SELECT i + 1 FROM n WHERE i < 3000)
             INSERT INTO t SELECT i, i, randomblob(iif(i % 500 = 0, 70000 + i, iif(i < 0, {page_size} - 30 + i, 20))) FROM n;
             ALTER TABLE t ADD late TEXT DEFAULT 'older'"
        );
        let twin = folder.path().join("twin.db");
        let db =
            database_by_sqlite(folder.path(), &format!("{sql}; VACUUM INTO '{}'", twin.display()));
        let model = Model::of(&read(&db, from(Start::Snapshot)).ok().events());
        model.contents().assert_is(&Contents::of_sqlite(&twin), page_size);
        assert_eq!(model.header, (3, 0));
    }
}

#[test]
fn filters_keep_commits_and_take_indexes_along() {
    let names = |tables: &[&str], excluded: &[&str]| {
        let mut options = from(Start::Snapshot);
        (options.filter, options.replays_log) = (TableFilter::new(tables, excluded).unwrap(), true);
        let model = read(case("shop", "plain").db(), options).ok().model();
        assert_eq!(model.positions.len(), 9);
        model.contents().schema.into_keys().map(|(_, name)| name).collect::<Vec<_>>()
    };
    assert_eq!(names(&["ORD*"], &[]), ["orders_by_customer", "orders"]);
    assert_eq!(names(&["*"], &["orders"]), ["customers"]);
}

#[test]
fn no_flipped_byte_or_cut_gives_a_wrong_event() {
    let source = Growing::new(&case("concurrent", "portable"), 3);
    let whole = changes(&source.log).ok().events();
    let transactions: Vec<_> = whole.split_inclusive(|event| event["op"] == "commit").collect();
    let piped = |bytes: &[u8]| Reading::of(&pipe(bytes), StreamOptions::new());
    let second = &source.frames[1];
    for at in second.clone() {
        let mut damaged = source.bytes.clone();
        damaged[at] ^= 0x55;
        let flipped =
            piped(&damaged).fails(ErrorKind::Corrupt, &format!("offset {}", second.start));
        assert_eq!(flipped.events(), transactions[0]);
        let whole_frames = 1 + usize::from(at + 1 == second.end);
        assert_eq!(
            piped(&source.bytes[..=at]).ok().events(),
            transactions[..whole_frames].concat()
        );
    }
}

#[test]
fn a_snapshot_is_the_present_in_one_transaction() {
    for case in mvcc_log_testkit::corpus().into_iter().filter(|case| case.key().is_none()) {
        let model = read(case.db(), from(Start::Snapshot)).ok().model();
        assert_eq!(model.positions.len(), 1, "{case}");
        let mut replaying = from(Start::Snapshot);
        replaying.replays_log = true;
        let replayed = read(case.db(), replaying).ok().model();
        model.contents().assert_is(&replayed.contents(), &case);
        assert_eq!(
            (model.positions.last(), model.header),
            (replayed.positions.last(), replayed.header)
        );
    }
}

#[test]
fn a_snapshot_has_a_table_that_the_log_has_renamed_into_the_filter() {
    let (case, mut options) = (case("rename", "plain"), from(Start::Snapshot));
    options.filter = TableFilter::new(&["renamed"], &[]).unwrap();
    read(case.db(), options).ok().model().contents().assert_is(&case.expected(), &case);
}
