//! Starting after a position, and ending at one.

use mvcc_log_cdc::{ErrorKind, Position, Start, StreamOptions};
use mvcc_log_testkit::case;
use mvcc_log_testkit::synthetic::database_by_sqlite;

use crate::reading::{changes, from, read, rows};

fn until(position: Position) -> StreamOptions {
    let mut options = StreamOptions::new();
    options.until = Some(position);
    options
}

#[test]
fn every_position_resumes_exactly_and_a_foreign_one_is_refused() {
    let (ours, other) = (case("rename", "portable"), case("shop", "portable"));
    for (start, resume) in
        [(ours.db(), ours.db()), (ours.log(), ours.db()), (ours.db(), ours.log())]
    {
        let events = changes(start).ok().events();
        for (index, commit) in
            events.iter().enumerate().filter(|(_, event)| event["op"] == "commit")
        {
            let position: Position = commit["position"].as_str().unwrap().parse().unwrap();
            let rest = read(&resume, from(Start::After(position))).ok().events();
            assert_eq!(
                (rest.len(), rows(&rest)),
                (events.len() - index - 1, rows(&events[index + 1..]))
            );
            assert_eq!(read(&resume, until(position)).ok().events().len(), index + 1);
            for foreign in [other.db(), other.log()] {
                for options in [from(Start::After(position)), until(position)] {
                    let refused = read(&foreign, options);
                    let kind = refused.failure.as_ref().map(|failure| failure.kind());
                    assert!(matches!(kind, Some(ErrorKind::Gap | ErrorKind::Diverged)), "{kind:?}");
                    assert_eq!(refused.text(), "");
                }
            }
        }
    }
}

#[test]
fn a_position_at_an_empty_log_holds_only_for_the_same_contents() {
    let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let db = database_by_sqlite(first.path(), "CREATE TABLE t(v); INSERT INTO t VALUES('a')");
    let after = Start::After(read(&db, from(Start::Snapshot)).ok().positions[0]);
    assert_eq!(read(&db, from(after)).ok().text(), "");
    let changed = database_by_sqlite(second.path(), "CREATE TABLE t(v); INSERT INTO t VALUES('b')");
    read(changed, from(after)).fails(ErrorKind::Diverged, "outside MVCC mode");
}
