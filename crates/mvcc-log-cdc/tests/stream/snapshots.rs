//! Snapshots of some tables, and streams that start at the present.

use std::path::{Path, PathBuf};

use mvcc_log_cdc::{
    CdcError, ChangeStream, ErrorKind, Position, Source, Start, Step, StreamOptions, TableFilter,
};
use mvcc_log_testkit::synthetic::{Growing, database_by_sqlite};

use crate::reading::{assert_failure, from, read};

/// Where a snapshot of `small` in [`large_database`] stands. It pins version 2 of the text form.
const SCOPED_POSITION: &str = "2-x-x-x-0-0-5a8f74458c724688-2";

/// Too large to be copied in one look.
fn large_database(folder: &Path, more: &str) -> PathBuf {
    let _ = std::fs::remove_file(folder.join("app.db"));
    let tables = "CREATE TABLE large AS SELECT zeroblob(9000000) AS v; CREATE TABLE small(v); INSERT INTO small VALUES(1), (2)";
    database_by_sqlite(folder, &format!("{tables}; {more}"))
}

fn only_small(start: Start) -> StreamOptions {
    let mut options = from(start);
    options.filter = TableFilter::new(&["small"], &[]).unwrap();
    options
}

#[cfg(target_os = "linux")]
#[test]
fn a_snapshot_reads_the_database_once_and_of_one_table_only_its_pages() {
    use mvcc_log_testkit::simulated::bytes_read;
    let folder = tempfile::tempdir().unwrap();
    let (db, before) = (large_database(folder.path(), ""), bytes_read());
    let reading = read(&db, only_small(Start::Snapshot)).ok();
    assert_eq!(reading.model().contents().tables["small"].len(), 2);
    read(&db, only_small(Start::After(reading.positions[0]))).ok();
    assert!(bytes_read() - before < 300_000, "{} bytes", bytes_read() - before);

    // Once to copy it, and the copy once more for the digest that an empty log needs.
    let before = bytes_read();
    ChangeStream::open(&Source::open(&db).unwrap(), from(Start::Snapshot)).unwrap();
    assert!(
        (18_000_000..19_000_000).contains(&(bytes_read() - before)),
        "{} bytes",
        bytes_read() - before
    );
}

#[test]
fn the_position_of_a_snapshot_of_one_table_vouches_for_that_table_and_the_schema() {
    let folder = tempfile::tempdir().unwrap();
    let reading = read(large_database(folder.path(), ""), only_small(Start::Snapshot)).ok();
    // A ninth field is the file's stamp, which differs on every run.
    let position = reading.positions[0].to_string();
    let mut fields = Vec::from_iter(position.split('-'));
    if fields.len() == 9 {
        fields.pop();
    }
    assert_eq!(fields.join("-"), SCOPED_POSITION);
    let after = || only_small(Start::After(SCOPED_POSITION.parse().unwrap()));
    for harmless in ["", "INSERT INTO large VALUES(1)"] {
        assert_eq!(read(large_database(folder.path(), harmless), after()).ok().positions, []);
    }
    for unlogged in ["UPDATE small SET v = 3", "CREATE TABLE other(v)"] {
        read(large_database(folder.path(), unlogged), after())
            .fails(ErrorKind::Diverged, "without a commit");
    }
    for damaged in ["2-x-x-x-0-0-7", "2-x-x-x-0-0-x-2", "1-x-x-x-0-0-7-2", "4-x-x-x-0-0-7-2"] {
        assert!(damaged.parse::<Position>().is_err(), "{damaged}");
    }
}

/// The position of the last step that had one.
#[cfg(target_os = "linux")]
fn last_position(db: &Path, options: StreamOptions) -> Option<Position> {
    let mut stream = ChangeStream::open(&Source::open(db).unwrap(), options).unwrap();
    let mut last = None;
    while let Some(step) = stream.next_step().unwrap() {
        match step {
            Step::Transaction(transaction) => {
                transaction.for_each_row(|_| Ok::<_, CdcError>(())).unwrap();
                last = Some(transaction.position());
            }
            Step::Checkpoint(position) => last = Some(position),
            _ => {}
        }
    }
    last
}

#[cfg(target_os = "linux")]
fn in_place() -> StreamOptions {
    let mut options = from(Start::Snapshot);
    options.snapshot_in_place = true;
    options
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_that_was_not_written_is_not_read_again_and_any_write_is_noticed() {
    use std::os::unix::fs::FileExt;

    use mvcc_log_testkit::simulated::bytes_read;
    let folder = tempfile::tempdir().unwrap();
    let db = large_database(folder.path(), "");
    let first = last_position(&db, from(Start::Snapshot)).unwrap();
    let is_confirmed_unread = |position| {
        let before = bytes_read();
        last_position(&db, from(Start::After(position))).is_none()
            && bytes_read() - before < 100_000
    };
    assert!(is_confirmed_unread(first));

    // The same byte again: the contents are read once, and the position is renewed.
    let file = std::fs::File::options().write(true).open(&db).unwrap();
    file.write_all_at(b"S", 0).unwrap();
    let renewed = last_position(&db, from(Start::After(first))).unwrap();
    assert!(is_confirmed_unread(renewed));

    // Another byte, by a program that sets the modification time back.
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"x", 4096 * 100 + 100).unwrap();
    file.set_modified(modified).unwrap();
    read(&db, from(Start::After(renewed))).fails(ErrorKind::Diverged, "without a commit");
}

#[cfg(target_os = "linux")]
#[test]
fn a_snapshot_in_place_reads_once_and_ends_at_the_position_of_a_copied_one() {
    use mvcc_log_testkit::simulated::bytes_read;
    let folder = tempfile::tempdir().unwrap();
    let more = "CREATE TABLE a(v UNIQUE); INSERT INTO a VALUES(7); CREATE VIEW m AS SELECT 1";
    let (db, before) = (large_database(folder.path(), more), bytes_read());
    let position = last_position(&db, in_place());
    assert!(bytes_read() - before < 9_500_000, "{} bytes", bytes_read() - before);
    assert_eq!(position, last_position(&db, from(Start::Snapshot)));

    let mut filtered = only_small(Start::Snapshot);
    let copied = last_position(&db, filtered.clone());
    filtered.snapshot_in_place = true;
    assert_eq!(last_position(&db, filtered), copied);
}

#[cfg(target_os = "linux")]
#[test]
fn a_snapshot_in_place_ends_in_a_gap_if_the_file_is_written() {
    use std::os::unix::fs::FileExt;
    let folder = tempfile::tempdir().unwrap();
    let db = large_database(folder.path(), "");
    let mut stream = ChangeStream::open(&Source::open(&db).unwrap(), in_place()).unwrap();
    let Some(Step::Transaction(snapshot)) = stream.next_step().unwrap() else { panic!() };
    std::fs::File::options().write(true).open(&db).unwrap().write_all_at(b"S", 0).unwrap();
    let failure = snapshot.for_each_row(|_| Ok::<_, CdcError>(())).err();
    assert_failure(failure.as_ref(), ErrorKind::Gap, "written while a snapshot was read");
}

#[test]
fn a_stream_from_now_gives_its_position_and_then_only_what_comes_later() {
    for (frames, by_log) in [(0, false), (5, false), (5, true)] {
        let source = Growing::shop(frames);
        let path = if by_log { &source.log } else { &source.db };
        let mut stream =
            ChangeStream::open(&Source::open(path).unwrap(), from(Start::Now)).unwrap();
        let Some(Step::Checkpoint(now)) = stream.next_step().unwrap() else {
            panic!("no position")
        };
        assert!(stream.next_step().unwrap().is_none());
        source.grow_to(8);
        let all = read(path, StreamOptions::new()).ok().positions;
        assert_eq!(read(path, from(Start::After(now))).ok().positions, all[frames..]);
    }
}
