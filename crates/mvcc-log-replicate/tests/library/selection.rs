//! Which tables a replica holds, and tables that are renamed across its filter.

use std::fs;
use std::path::Path;
use std::time::Duration;

use mvcc_log_cdc::Source;
use mvcc_log_format::{ObjectKind, TableId, Value};
use mvcc_log_replicate::{ErrorKind, ReplicateError, Summary, replicate};
use mvcc_log_testkit::synthetic::{Author, Growing, TABLE, database_by_sqlite, portable};
use mvcc_log_testkit::{Contents, case};

use crate::common::{
    Call, Hooked, assert_up_to_date, filter, filtered, only, query, run_with, state,
};

#[test]
fn a_replica_remembers_the_outer_filter_too() {
    let source = Growing::shop(8);
    let within = |outer| filtered(filter(&["*s"], &[]).within(filter(&[outer], &[])));
    for _ in 0..2 {
        run_with(&source.db, &source.replica, &within("orders")).unwrap();
    }
    assert_up_to_date(&source.db, &source.replica);
    for other in [within("customers"), only("*s")] {
        let error = run_with(&source.db, &source.replica, &other).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused);
    }
}

/// Commit 1 creates `t`, commit 2 gives it a row, and commit 3 renames it into the filter. The source changes in the
/// moment between the run's meeting that rename and its going back for the row.
fn rename_while(folder: &Path, change: impl Fn()) -> Result<Summary, ReplicateError> {
    let mut author = Author::new(folder, false, portable());
    author.define_table("v");
    author.end_transaction();
    let mut first = Hooked::new(&folder.join("replica.db"), |_| {});
    replicate(&Source::open(author.db())?, &mut first, &only("kept"), drop)?;
    author.insert(1, &[Value::Integer(7)]);
    author.end_transaction();
    author.define(ObjectKind::Table, "kept", TABLE, Some("CREATE TABLE kept (v)"));
    author.end_transaction();
    let mut pending = Some(change);
    let mut target = Hooked::new(&folder.join("replica.db"), |call| {
        pending.take_if(|_| call == Call::Commit).inspect(|change| change());
    });
    replicate(&Source::open(author.db())?, &mut target, &only("kept"), drop)
}

#[test]
fn a_checkpoint_right_after_a_rename_into_the_filter_loses_no_row() {
    let folder = tempfile::tempdir().unwrap();
    let (db, replica) = (folder.path().join("app.db"), folder.path().join("replica.db"));
    let checkpoint = || {
        fs::remove_file(&db).unwrap();
        database_by_sqlite(
            folder.path(),
            "CREATE TABLE __turso_internal_mvcc_meta(k TEXT, v INTEGER NOT NULL);
             INSERT INTO __turso_internal_mvcc_meta VALUES('persistent_tx_ts_max', 3);
             CREATE TABLE kept (v); INSERT INTO kept VALUES(7)",
        );
    };
    let summary = rename_while(folder.path(), checkpoint).unwrap();
    assert_eq!(summary.position.unwrap().commit_ts().0, 3);
    assert_eq!(query(&replica, "SELECT v FROM kept").as_deref(), Some("7"));
    assert_up_to_date(&db, &replica);
}

#[test]
fn a_source_that_is_rewound_before_its_rename_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let rewind = || fs::write(folder.path().join("app.db-log"), []).unwrap();
    let error = rename_while(folder.path(), rewind).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Source(mvcc_log_cdc::ErrorKind::Diverged), "{error}");
    assert_eq!(state(&folder.path().join("replica.db")).position.commit_ts().0, 2);
}

#[test]
fn a_table_renamed_across_the_filter_comes_with_its_rows_or_goes() {
    let rename = case("rename", "plain");
    for (pattern, expected) in [("renamed", rename.expected()), ("t", Contents::default())] {
        let source = Growing::new(&rename, 3);
        run_with(&source.db, &source.replica, &only(pattern)).unwrap();
        source.grow_to(4);
        run_with(&source.db, &source.replica, &only(pattern)).unwrap();
        Contents::of_sqlite(&source.replica).assert_is(&expected, pattern);
        assert_up_to_date(&source.db, &source.replica);
    }
}

#[test]
fn a_second_rename_into_the_filter_is_one_commit() {
    let folder = tempfile::tempdir().unwrap();
    let (mut author, replica) =
        (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
    let (db, other, mut options) = (author.db(), TableId::new(-4).unwrap(), only("kept*"));
    options.batch_time = Duration::ZERO;
    author.define_table("v");
    author.define(ObjectKind::Table, "other", other, Some("CREATE TABLE other (v)"));
    author.insert(1, &[Value::Integer(7)]);
    author.end_transaction();
    author.define(ObjectKind::Table, "kept1", other, Some("CREATE TABLE kept1 (v)"));
    author.end_transaction();
    run_with(&db, &replica, &options).unwrap();
    author.define(ObjectKind::Table, "kept2", TABLE, Some("CREATE TABLE kept2 (v)"));
    author.end_transaction();
    let mut commits = Vec::new();
    let mut target = Hooked::new(&replica, |call| {
        commits.extend((call == Call::Commit).then(|| state(&replica).position.commit_ts().0));
    });
    replicate(&Source::open(&db).unwrap(), &mut target, &options, drop).unwrap();
    assert_eq!(commits, [3]);
    assert_up_to_date(&db, &replica);
}

#[test]
fn a_table_that_is_renamed_in_and_out_is_held_only_while_it_is_in() {
    for renames in 2..=4 {
        let folder = tempfile::tempdir().unwrap();
        let (mut author, replica) =
            (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
        for (rowid, name) in (0..=renames).zip(["t", "kept"].into_iter().cycle()) {
            author.define(
                ObjectKind::Table,
                name,
                TABLE,
                Some(&format!("CREATE TABLE {name} (v)")),
            );
            author.insert(rowid, &[Value::Null]);
            author.end_transaction();
        }
        run_with(&author.db(), &replica, &only("kept")).unwrap();
        let tables = Contents::of_sqlite(&replica).tables;
        let held: Vec<_> = tables.iter().map(|(name, rows)| (name.as_str(), rows.len())).collect();
        assert_eq!(held, if renames == 3 { vec![("kept", 4)] } else { vec![] });
    }
}
