//! A replica writes a batch's rows late, netted and in its own order. None of that may show.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;

use mvcc_log_format::{ObjectKind, Rowid, TableId, Value};
use mvcc_log_replicate::ErrorKind;
use mvcc_log_testkit::synthetic::{Author, portable};
use tempfile::TempDir;

use crate::common::{execute, only, query, run, run_with, state};

/// A source with the table `t`, and a replica that has the table and no rows yet.
fn start(columns: &str, index: Option<&str>) -> (TempDir, Author, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table(columns);
    if index.is_some() {
        author.define(ObjectKind::Index, "i", TableId::new(-4).unwrap(), index);
    }
    author.end_transaction();
    let replica = folder.path().join("replica.db");
    run(&author.db(), &replica).unwrap();
    (folder, author, replica)
}

#[test]
fn rows_that_come_change_swap_values_and_go_end_as_in_the_source() {
    let unique = Some("CREATE UNIQUE INDEX i ON t(k)");
    for (seed, index) in (0..).zip([None, unique, None, unique]) {
        let (_folder, mut author, replica) = start("k INT, pad", index);
        let (mut rng, mut rows) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
        for _ in 0..3 {
            for _ in 0..500 {
                // Each transaction deals the values of its rows out anew, and few values mean that they are used again.
                let mut touched: Vec<i64> =
                    (0..rng.usize(1..6)).map(|_| rng.i64(-150..150)).collect();
                touched.sort_unstable();
                touched.dedup();
                rng.shuffle(&mut touched);
                let existed: Vec<bool> =
                    touched.iter().map(|rowid| rows.remove(rowid).is_some()).collect();
                for (rowid, existed) in touched.into_iter().zip(existed) {
                    if existed {
                        author.delete(rowid);
                    }
                    if !existed || rng.bool() {
                        let k =
                            (0..).find(|k| !rows.values().any(|&(taken, _)| taken == *k)).unwrap();
                        // The last two seeds have rows too long for a group or to wait, and fill the backlog.
                        let len = match rng.u32(..1000) {
                            0 if seed >= 2 => 70_000,
                            1..150 if seed >= 2 => 60_000,
                            150..170 if seed >= 2 => 2000,
                            other => other as usize % 20,
                        };
                        author.insert(rowid, &[Value::Integer(k), Value::Blob(&vec![1; len])]);
                        rows.insert(rowid, (k, len));
                    }
                }
                author.end_transaction();
            }
            run(&author.db(), &replica).unwrap();
            let expected = rows.iter().map(|(rowid, (k, len))| format!("{rowid}:{k}:{len}"));
            let all = "SELECT group_concat(rowid || ':' || k || ':' || length(pad), ' ' ORDER BY rowid) FROM t";
            assert_eq!(
                query(&replica, all),
                Some(Vec::from_iter(expected).join(" ")),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_row_that_came_and_went_in_one_batch_still_advances_the_sequence() {
    let (_folder, mut author, replica) = start("id INTEGER PRIMARY KEY AUTOINCREMENT", None);
    (1..=50).for_each(|rowid| author.insert(rowid, &[Value::Null]));
    author.end_transaction();
    author.delete(50);
    author.end_transaction();
    run(&author.db(), &replica).unwrap();
    let counters = "SELECT seq || ' ' || (SELECT max(id) FROM t) FROM sqlite_sequence";
    assert_eq!(query(&replica, counters).as_deref(), Some("50 49"));
}

#[test]
fn runs_of_rows_keep_their_rowids_wherever_they_lie() {
    let runs = [
        -200..=-101,
        -40..=40,
        5000..=5099,
        1000..=1099,
        5100..=5199,
        5300..=5399,
        i64::MAX - 63..=i64::MAX,
    ];
    let tables = ["id, k", "id INTEGER PRIMARY KEY, k", "id INTEGER PRIMARY KEY AUTOINCREMENT, k"];
    let indexes =
        [None, Some("CREATE UNIQUE INDEX i ON t (k)"), Some("CREATE INDEX i ON t (abs (k))")];
    for (columns, index) in
        tables.into_iter().flat_map(|columns| indexes.map(|index| (columns, index)))
    {
        let (_folder, mut author, replica) = start(columns, index);
        // The highest row goes again, which leaves an AUTOINCREMENT counter above all rows.
        author.insert(5250, &[Value::Null, Value::Null]);
        author.end_transaction();
        author.delete(5250);
        author.end_transaction();
        let mut count = 0;
        for rowids in runs.clone() {
            for rowid in rowids.filter(|&rowid| rowid != 5340) {
                author.insert(rowid, &[Value::Null, Value::Integer(rowid)]);
                count += 1;
            }
            author.end_transaction();
            run(&author.db(), &replica).unwrap();
            let counts = query(&replica, "SELECT count(*) || ' ' || sum(k = rowid) FROM t");
            assert_eq!(counts, Some(format!("{count} {count}")), "{columns} {index:?}");
        }
    }
}

#[test]
fn a_long_log_of_appends_is_committed_in_whole_transactions_and_counted_right() {
    let (_folder, mut author, replica) = start("pad", None);
    for rowid in 1..=21_000 {
        author.insert(rowid, &[Value::Blob(&[7; 500])]);
        if rowid % 7 == 0 {
            author.end_transaction();
        }
    }
    // A row that the table has no room for, far enough in to be verified ahead.
    author.insert(21_001, &[Value::Null, Value::Null]);
    author.end_transaction();
    let error = run(&author.db(), &replica).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Source(mvcc_log_cdc::ErrorKind::Corrupt));
    assert_eq!((error.target(), error.source_error().unwrap().path()), (None, &*author.log));
    assert!(error.cause().contains("a row of 2 values"), "{error}");
    let counts = query(&replica, "SELECT count(*) || ' ' || max(rowid) FROM t");
    assert_eq!(counts.as_deref(), Some("21000 21000"));
}

#[test]
fn a_refused_row_is_named_and_every_transaction_before_it_is_kept() {
    // The table, what was done to the replica, and the bad row's value. A wrong type takes the whole statement back.
    let obstacles = [
        ("k INT", "INSERT INTO t(rowid, k) VALUES({bad}, 0)", Value::Integer(0)),
        (
            "k INT",
            "CREATE UNIQUE INDEX mine ON t(k); INSERT INTO t(rowid, k) VALUES(-1, 0)",
            Value::Integer(0),
        ),
        ("k INT NOT NULL", "", Value::Null),
        ("k INT) STRICT --(", "", Value::Text(b"x")),
    ];
    for ((columns, obstacle, value), bad) in
        obstacles.into_iter().flat_map(|sql| [1, 33, 77, 200].map(|bad| (sql, bad)))
    {
        let (_folder, mut author, replica) = start(columns, None);
        execute(&replica, &obstacle.replace("{bad}", &bad.to_string()));
        for rowid in 1..=200 {
            author.insert(rowid, &[if rowid == bad { value } else { Value::Integer(rowid) }]);
            if rowid % 4 == 0 {
                author.end_transaction();
            }
        }
        let error = run(&author.db(), &replica).unwrap_err();
        assert_eq!((error.table(), error.rowid()), (Some("t"), Some(Rowid(bad))));
        assert!(error.cause().starts_with(&format!(r#"cannot insert rowid {bad} of table "t""#)));
        assert!(error.source().unwrap().is::<rusqlite::Error>());
        assert_eq!(state(&replica).last_error, Some(error.to_string()));
        let arrived = query(&replica, "SELECT count(*) FROM t WHERE k = rowid");
        assert_eq!(
            arrived,
            Some(((bad - 1) / 4 * 4).to_string()),
            "{columns}, {obstacle} at {bad}"
        );
    }
}

#[test]
fn of_two_rows_that_clash_the_later_is_named_whatever_their_rowids() {
    for [earlier, later] in [[10, 5], [5, 10]] {
        let (_folder, mut author, replica) = start("k", None);
        execute(&replica, "CREATE UNIQUE INDEX mine ON t(k)");
        for rowid in [earlier, later] {
            author.insert(rowid, &[Value::Integer(1)]);
            author.end_transaction();
        }
        assert_eq!(run(&author.db(), &replica).unwrap_err().rowid(), Some(Rowid(later)));
        assert_eq!(query(&replica, "SELECT rowid FROM t"), Some(earlier.to_string()));
    }
}

#[test]
fn a_late_failure_keeps_a_table_that_was_renamed_into_the_filter_in_the_same_batch() {
    let folder = tempfile::tempdir().unwrap();
    let (mut author, replica) =
        (Author::new(folder.path(), false, portable()), folder.path().join("replica.db"));
    let (other, db) = (TableId::new(-4).unwrap(), author.db());
    let replicate = || run_with(&db, &replica, &only("t*"));
    author.define_table("k NOT NULL");
    author.define(ObjectKind::Table, "other", other, Some("CREATE TABLE other (k)"));
    author.end_transaction();
    replicate().unwrap();
    for rowid in 1..=26 {
        author.insert(rowid, &[if rowid == 26 { Value::Null } else { Value::Integer(rowid) }]);
        author.end_transaction();
        if rowid == 20 {
            author.define(ObjectKind::Table, "taken", other, Some("CREATE TABLE taken (k)"));
            author.end_transaction();
        }
    }
    assert_eq!(replicate().unwrap_err().rowid(), Some(Rowid(26)));
    let counts = query(&replica, "SELECT count(*) || ' ' || (SELECT count(*) FROM taken) FROM t");
    assert_eq!(counts.as_deref(), Some("25 0"));
}

#[test]
fn changes_that_contradict_each_other_are_not_netted_away() {
    for (deletes, cause) in [(0, "cannot insert rowid 1"), (2, "no such row")] {
        let (_folder, mut author, replica) = start("k INT", None);
        author.insert(1, &[Value::Integer(1)]);
        author.end_transaction();
        for _ in 0..deletes {
            author.delete(1);
            author.end_transaction();
        }
        author.insert(1, &[Value::Integer(2)]);
        author.end_transaction();
        let error = run(&author.db(), &replica).unwrap_err();
        assert!(error.cause().contains(cause), "{error}");
        let left = if deletes == 0 { Some("1") } else { None };
        assert_eq!(query(&replica, "SELECT k FROM t").as_deref(), left);
    }
}
