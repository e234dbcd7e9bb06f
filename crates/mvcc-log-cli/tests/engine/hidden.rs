//! Hidden columns through the real engine's migrations.

use std::path::PathBuf;

use mvcc_log_testkit::{Contents, Engine, Model, Setup, Workload};
use tempfile::TempDir;

use crate::common::{Invocation, Outcome, mvcc_log, query};
use crate::differential::{for_each_seed, refuse_stray_triggers};

const USERS: &str = "CREATE TABLE users(id INTEGER PRIMARY KEY, name TEXT, ssn TEXT)\nINSERT INTO users VALUES(1, 'ann', 'secret-1')\n";
const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)\n";
const REBUILD: &str = "CREATE TABLE tmp(id INTEGER PRIMARY KEY, ssn TEXT, name TEXT)\nINSERT INTO tmp SELECT id, ssn, name FROM users\n";
const SWITCH: &str = "DROP TABLE users\nALTER TABLE tmp RENAME TO users\n";

struct Site {
    engine: Engine,
    replica: PathBuf,
    _folder: TempDir,
}

impl Site {
    fn with(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
        engine.run(script);
        Self { engine, replica: folder.path().join("replica.db"), _folder: folder }
    }

    fn replicate(&self, pattern: &str) -> Invocation {
        mvcc_log!["replicate", self.engine.db, self.replica, "--exclude-column", pattern]
    }

    fn changes(&self, pattern: &str) -> Outcome {
        mvcc_log![
            "changes",
            self.engine.db,
            "--snapshot",
            "--before-images",
            "--exclude-column",
            pattern
        ]
        .ok()
    }

    fn replica_has(&self, text: &str) -> bool {
        String::from_utf8_lossy(&std::fs::read(&self.replica).unwrap()).contains(text)
    }

    #[track_caller]
    fn assert_private(&self, pattern: &str) {
        self.replicate(pattern).ok();
        assert!(self.replica_has("ann") && !self.replica_has("secret"));
        mvcc_log!["diff", self.engine.db, self.replica].ok();
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_column_stays_hidden_through_each_kind_of_migration() {
    for migration in [
        "ALTER TABLE users RENAME COLUMN ssn TO tax\nALTER TABLE users RENAME TO people\nUPDATE people SET tax = 'secret-2'\n".to_owned(),
        "BEGIN\nALTER TABLE users ADD note\nALTER TABLE users DROP COLUMN note\nALTER TABLE users RENAME COLUMN ssn TO tax\nCOMMIT\n".into(),
        "ALTER TABLE users ADD first\nALTER TABLE users ADD last TEXT DEFAULT 'x'\nBEGIN\nALTER TABLE users DROP COLUMN first\nALTER TABLE users RENAME COLUMN ssn TO tax\nCOMMIT\n".into(),
        format!("BEGIN\n{REBUILD}{SWITCH}COMMIT\n"),
        format!("BEGIN\n{}{SWITCH}COMMIT\n", REBUILD.replace("ssn TEXT", "tax TEXT")),
        format!("BEGIN\n{REBUILD}DROP TABLE users\nCOMMIT\n"),
        format!("{REBUILD}{SWITCH}"),
        "CREATE INDEX i ON users(name) WHERE ssn <> 'secret-3'\nALTER TABLE users ADD tail AS (substr(ssn, 2))\n".into(),
        "ALTER TABLE users DROP COLUMN ssn\n".into(),
    ] {
        println!("{migration}");
        let site = Site::with(&format!("{USERS}{CHECKPOINT}"));
        site.assert_private("users.ssn");
        site.engine.run(&migration);
        assert!(!site.changes("users.ssn").prints("ann").text().contains("secret"));
        site.assert_private("users.ssn");
        // After the checkpoint, only the replica remembers what the column was called.
        site.engine.run(CHECKPOINT);
        site.assert_private("users.ssn");
        site.replicate("users.ssn").arg("--resync").ok();
        site.assert_private("users.ssn");
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_column_is_hidden_under_its_earlier_names_too() {
    let site = Site::with(&format!(
        "{USERS}{CHECKPOINT}ALTER TABLE users RENAME COLUMN ssn TO tax\nALTER TABLE users RENAME TO people\n"
    ));
    assert!(!site.changes("people.tax").prints("ann").text().contains("secret"));
    site.assert_private("people.tax");
}

#[test]
#[ignore = "needs the engine"]
fn a_rebuild_in_autocommit_is_warned_of_and_its_values_are_taken_out_again() {
    let site = Site::with(&format!("{USERS}{REBUILD}"));
    assert!(!site.changes("*.ssn").text().contains("secret"));
    site.replicate("users.ssn")
        .ok()
        .says("column \"ssn\" of table \"tmp\" is named like a hidden one");
    assert!(site.replica_has("secret"));
    site.engine.run(SWITCH);
    site.assert_private("users.ssn");
    assert_eq!(query(&site.replica, "SELECT name FROM users").as_deref(), Some("ann"));
}

#[test]
#[ignore = "needs the engine"]
fn a_rename_that_was_missed_stops_the_replica() {
    for pattern in ["users.ssn", "*.ssn"] {
        for renames in ["", "ALTER TABLE users RENAME TO people\n"]
            .into_iter()
            .take(if pattern == "*.ssn" { 1 } else { 2 })
        {
            let site = Site::with(&format!("{USERS}CREATE TABLE other(x, ssn)\n"));
            site.assert_private(pattern);
            site.engine
                .run(&format!("ALTER TABLE users RENAME COLUMN ssn TO tax\n{renames}{CHECKPOINT}"));
            site.replicate(pattern).fails(1, "is gone");
            site.replicate(pattern).arg("--resync").fails(1, "is gone");
            assert!(!site.replica_has("secret"));
        }
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_follower_stops_at_a_table_that_its_pattern_misses() {
    let site = Site::with("CREATE TABLE first(x)\n");
    let mut follower =
        mvcc_log!["changes", site.engine.db, "--follow", "--exclude-column", "users.snn"].spawn();
    follower.read_until(|_| true);
    site.engine.run(USERS);
    follower.wait().exits(1).says("matches no column");
    assert!(!format!("{:?}", follower.events).contains("secret"));
}

/// Column `a` is dropped, renamed and indexed at random. Whatever is hidden, the events have to make sense, and a
/// replica that stops after each round has to end up as one that is made anew.
#[test]
#[ignore = "needs the engine"]
fn differential_workloads_with_hidden_columns_stay_consistent() {
    for_each_seed(|seed| {
        let site = Site::with("CREATE TABLE fixed(k, a)\n");
        let (mut workload, option) =
            (Workload::new(seed), ["--exclude-column", "--hash-column"][seed as usize % 2]);
        workload.checkpoints = false;
        let ours = |mut invocation: Invocation| {
            invocation.0.env("MVCC_LOG_HASH_KEY", "key");
            invocation.args(&[option, "*.a"]).ok()
        };
        for _ in 0..3 {
            site.engine.try_run(&crate::differential::shown(workload.script(25)))?;
            let expected = site.engine.try_contents()?;
            refuse_stray_triggers(&site.engine)?;
            ours(mvcc_log!["replicate", site.engine.db, site.replica]);
            ours(mvcc_log!["diff", site.engine.db, site.replica]);
            let shown =
                Model::of(&ours(mvcc_log!["changes", site.engine.db, "--before-images"]).events())
                    .contents();
            Contents::of_sqlite(&site.replica)
                .without_virtual_columns()
                .assert_has_rows_of(&shown, "the replica");
            let rowids = |contents: &Contents| {
                Vec::from_iter(
                    contents.tables.values().map(|rows| Vec::from_iter(rows.keys().copied())),
                )
            };
            assert_eq!(rowids(&shown), rowids(&expected));
        }
        Ok(())
    });
}
