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
fn a_copy_is_hidden_on_suspicion_unless_the_user_overrules_that() {
    let copy = "CREATE TABLE people(pk INTEGER PRIMARY KEY, tax TEXT, label TEXT)\nINSERT INTO people SELECT id, ssn, name FROM users\n";
    for checkpoint in ["", CHECKPOINT] {
        let site = Site::with(&format!("{USERS}{copy}{checkpoint}"));
        site.changes("users.ssn")
            .says("column \"tax\" of table \"people\" is hidden too")
            .says("--show-column \"people.tax\"");
        site.assert_private("users.ssn");
        assert_eq!(query(&site.replica, "SELECT label FROM people").as_deref(), Some("ann"));
        let showing = || {
            site.replicate("users.ssn").args(&[
                "--show-column",
                "people.tax",
                "--show-column",
                "users.ssn",
            ])
        };
        showing().fails(1, "--resync");
        showing().arg("--resync").ok();
        assert_eq!(query(&site.replica, "SELECT tax FROM people").as_deref(), Some("secret-1"));
        assert_eq!(
            query(&site.replica, "SELECT group_concat(name) FROM pragma_table_info('users')")
                .as_deref(),
            Some("id,name")
        );
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_copy_of_the_last_rows_of_a_large_table_is_found() {
    // With so many columns, the sample ends after some 2,600 rows.
    let filler: String = (0..98).map(|number| format!(", c{number}")).collect();
    let rows =
        Vec::from_iter((1..3000).map(|id| format!("({id}, 'ann', 'secret-{id}')"))).join(", ");
    let site = Site::with(&format!(
        "CREATE TABLE users(id INTEGER PRIMARY KEY, name, ssn{filler})\nINSERT INTO users(id, name, ssn) VALUES {rows}\n{CHECKPOINT}"
    ));
    site.assert_private("users.ssn");
    site.engine.run("CREATE TABLE x AS SELECT id AS a, ssn AS b FROM users WHERE id > 2990\n");
    site.assert_private("users.ssn");
    site.engine.run(CHECKPOINT);
    assert!(!site.changes("users.ssn").text().contains("secret"));
}

#[test]
#[ignore = "needs the engine"]
fn a_log_by_itself_hides_a_table_that_it_shows_in_passing() {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(folder.path(), Setup::default());
    // A rename logs every row of the schema again.
    engine.run(&format!("{USERS}CREATE TABLE a(x)\n{CHECKPOINT}ALTER TABLE a RENAME TO b\nUPDATE users SET name = 'anna'\n"));
    let outcome =
        mvcc_log!["changes", engine.log(), "--exclude-column", "users.ssn"].ok().prints("anna");
    assert!(!outcome.text().contains("secret") && !outcome.text().contains("ssn"));
}

#[test]
#[ignore = "needs the engine"]
fn a_column_that_a_rebuild_adds_can_be_shown_under_its_final_name() {
    let rebuild = "CREATE TABLE x(id INTEGER PRIMARY KEY, name TEXT, city TEXT)\nINSERT INTO x SELECT id, name, 'Oslo' FROM users\n";
    let site =
        Site::with(&format!("{USERS}{rebuild}DROP TABLE users\nALTER TABLE x RENAME TO users\n"));
    site.replicate("users.ssn").ok().says("column \"city\" of table \"users\" is hidden too");
    site.replicate("users.ssn").args(&["--show-column", "users.city", "--resync"]).ok();
    assert_eq!(query(&site.replica, "SELECT city FROM users").as_deref(), Some("Oslo"));
}

#[test]
#[ignore = "needs the engine"]
fn an_excluded_table_has_no_copies_and_its_scratch_names_hide_nothing() {
    let site = Site::with(&format!(
        "{USERS}CREATE TABLE notes(body)\nINSERT INTO notes VALUES('buy some milk')\nCREATE TABLE x AS SELECT * FROM users\n\
         CREATE TABLE notes_backup AS SELECT * FROM notes\nCREATE TABLE tmp(body)\nINSERT INTO tmp SELECT * FROM notes\n\
         DROP TABLE notes\nALTER TABLE tmp RENAME TO notes\nALTER TABLE users RENAME TO people\n"
    ));
    let replicate = || {
        mvcc_log![
            "replicate",
            site.engine.db,
            site.replica,
            "--exclude",
            "users",
            "--exclude",
            "tmp",
            "--exclude",
            "*_backup"
        ]
    };
    let tables = "SELECT group_concat(name) FROM (SELECT name FROM sqlite_schema WHERE name NOT LIKE '%mvcc%' ORDER BY 1)";
    replicate().ok().says("table \"x\" is left out too");
    assert_eq!(query(&site.replica, tables).as_deref(), Some("notes"));
    assert_eq!(query(&site.replica, "SELECT body FROM notes").as_deref(), Some("buy some milk"));
    replicate().args(&["--show-column", "x.*", "--resync"]).ok();
    assert_eq!(query(&site.replica, tables).as_deref(), Some("notes,x"));
}

#[test]
#[ignore = "needs the engine"]
fn hiding_outlasts_a_restart_of_changes_or_the_run_is_refused() {
    let site = Site::with(&format!("{USERS}CREATE TABLE staff(x, ssn)\n"));
    let from = |position: &str, pattern: &str| {
        mvcc_log![
            "changes",
            site.engine.db,
            "--from",
            position,
            "--single-writer",
            "--on-gap",
            "snapshot",
            "--exclude-column",
            pattern
        ]
    };
    let last = |outcome: Outcome| {
        outcome.events().last().unwrap()["position"].as_str().unwrap().to_owned()
    };
    let before = last(site.changes("*.ssn"));
    site.engine.run("ALTER TABLE users RENAME COLUMN ssn TO tax\n");
    let after = last(from(&before, "*.ssn").ok());
    site.engine.run(&format!("{CHECKPOINT}UPDATE users SET name = 'anna'\n"));
    assert!(!from(&after, "*.ssn").ok().prints("anna").text().contains("secret"));
    assert!(!from(&before, "*.ssn").fails(1, "is gone").text().contains("secret"));
    assert!(
        !from(&after, "staff.ssn")
            .fails(1, "column \"tax\" of table \"users\" was hidden")
            .text()
            .contains("secret")
    );
    from(&after, "staff.ssn").args(&["--show-column", "users.tax"]).ok().prints("secret");
    from(&after[..after.len() - 14], "*.ssn").fails(2, "not a position");
}

#[test]
#[ignore = "needs the engine"]
fn a_table_that_comes_back_after_a_restart_is_hidden_as_it_was() {
    for (column, before, after) in
        [("tax", "", ""), ("code", "", ""), ("code", CHECKPOINT, ""), ("tax", "", CHECKPOINT)]
    {
        let site = Site::with(&format!("{USERS}CREATE TABLE staff(x, ssn)\n"));
        let mut position: Option<String> = None;
        let mut after_script = |script: &str| {
            site.engine.run(script);
            site.replicate("*.ssn").ok();
            let mut changes = mvcc_log!["changes", site.engine.db, "--exclude-column", "*.ssn"];
            if let Some(from) = &position {
                changes =
                    changes.args(&["--from", from, "--single-writer", "--on-gap", "snapshot"]);
            }
            let outcome = changes.ok();
            let last = outcome.events().pop();
            position =
                last.map(|last| last["position"].as_str().unwrap().into()).or(position.take());
            assert!(!outcome.text().contains("secret") && !site.replica_has("secret"), "{script}");
            outcome
        };
        after_script("ALTER TABLE users RENAME COLUMN ssn TO tax\n");
        after_script(CHECKPOINT);
        after_script("DROP TABLE users\n");
        // The rows come from where the log does not show them, as from a temporary table or a dump.
        after_script(&format!(
            "{before}CREATE TABLE users(id INTEGER PRIMARY KEY, name TEXT, {column} TEXT)\n\
             INSERT INTO users VALUES(1, 'anna', 'secret-1')\n{after}"
        ))
        .prints("anna");
        assert!(site.replica_has("anna"));
        mvcc_log!["diff", site.engine.db, site.replica].ok();
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_text_column_that_is_hashed_late_is_hashed_in_the_older_rows_too() {
    let site = Site::with(&format!(
        "{USERS}CREATE TABLE notes(id INTEGER PRIMARY KEY, body TEXT)\nINSERT INTO notes VALUES(1, 'secret-2')\n"
    ));
    let ours = |command: &str| {
        let mut ours = mvcc_log![command, site.engine.db, site.replica, "--hash-column", "*.ssn"];
        ours.0.env("MVCC_LOG_HASH_KEY", "sixteen bytes or more");
        ours.ok();
    };
    ours("replicate");
    site.engine.run("INSERT INTO users VALUES(2, 'bo', 'secret-3')\nALTER TABLE notes RENAME COLUMN body TO ssn\n");
    ours("replicate");
    assert_eq!(query(&site.replica, "SELECT '' || length(ssn) FROM notes").as_deref(), Some("64"));
    ours("diff");
}

#[test]
#[ignore = "needs the engine"]
fn a_foreign_key_is_hidden_as_the_column_that_it_references() {
    let site = Site::with(
        "CREATE TABLE notes(claim TEXT, FOREIGN KEY(claim) REFERENCES claims(person))\n\
         CREATE TABLE claims(id INTEGER PRIMARY KEY, person TEXT UNIQUE REFERENCES people)\n\
         INSERT INTO claims VALUES(1, 'a')\nINSERT INTO notes VALUES('a')\n\
         CREATE TABLE people(ssn TEXT PRIMARY KEY)\nINSERT INTO people VALUES('a')\n",
    );
    let mut replicate =
        mvcc_log!["replicate", site.engine.db, site.replica, "--hash-column", "people.ssn"];
    replicate.0.env("MVCC_LOG_HASH_KEY", "sixteen bytes or more");
    replicate.ok();
    let joined = "SELECT '' || length(claim) FROM notes JOIN claims ON claim = person JOIN people ON person = ssn";
    assert_eq!(query(&site.replica, joined).as_deref(), Some("64"));
}

#[test]
#[ignore = "needs the engine"]
fn an_allow_list_hides_new_columns_and_follows_its_table() {
    let site = Site::with(&format!(
        "{USERS}ALTER TABLE users ADD c\nCREATE TABLE notes(body)\nINSERT INTO notes VALUES('milk')\n"
    ));
    let columns_after = |script: &str, table: &str| {
        site.engine.run(script);
        mvcc_log![
            "replicate",
            site.engine.db,
            site.replica,
            "--include-column",
            "users.name",
            "--include-column",
            "users.c*"
        ]
        .ok();
        assert!(site.replica_has("milk") && !site.replica_has("secret"));
        query(
            &site.replica,
            &format!("SELECT group_concat(name) FROM pragma_table_info('{table}')"),
        )
        .unwrap()
    };
    assert_eq!(columns_after("", "users"), "id,name,c");
    let add = "ALTER TABLE users ADD pin\nALTER TABLE users ADD city\nUPDATE users SET pin = 'secret-2'\n";
    assert_eq!(columns_after(add, "users"), "id,name,c,city");
    let rename = "ALTER TABLE users RENAME TO people\nALTER TABLE people ADD code\nALTER TABLE people ADD more DEFAULT 'secret-3'\n";
    assert_eq!(columns_after(rename, "people"), "id,name,c,city,code");
}

#[test]
#[ignore = "needs the engine"]
fn a_follower_waits_for_a_database_that_is_still_being_created() {
    let site = Site::with("CREATE TABLE staff(id INTEGER PRIMARY KEY, ssn TEXT)\n");
    site.replicate("users.ssn").fails(1, "although table \"staff\" has a column \"ssn\"");
    let mut follower =
        mvcc_log!["changes", site.engine.db, "--follow", "--exclude-column", "users.ssn"].spawn();
    follower.read_until(|_| true);
    site.engine.run(&format!("{USERS}INSERT INTO staff VALUES(1, 'public')\n"));
    follower.read_until(|event| event["row"]["ssn"] == "public");
    follower.stop().exits(0);
    assert!(!format!("{:?}", follower.events).contains("secret"));
    site.assert_private("users.ssn");
}

#[test]
#[ignore = "needs the engine"]
fn an_older_table_of_the_same_name_and_shape_is_not_hidden() {
    let site = Site::with(
        "CREATE TABLE t(k, b)\nINSERT INTO t VALUES(1, 'public')\nALTER TABLE t RENAME TO earlier\n\
         CREATE TABLE t(k, b)\nINSERT INTO t VALUES(1, 'secret-1')\nALTER TABLE t RENAME TO later\nALTER TABLE later RENAME COLUMN b TO a\n",
    );
    assert!(!site.changes("later.a").prints("public").text().contains("secret"));
}

#[test]
#[ignore = "needs the engine"]
fn a_rename_that_was_missed_stops_the_replica() {
    for pattern in ["users.ssn", "*.ssn"] {
        for renames in ["", "ALTER TABLE users RENAME TO people\n"] {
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

#[test]
#[ignore = "needs the engine"]
fn differential_workloads_with_hidden_columns_stay_consistent() {
    for_each_seed(|seed| stay_consistent(seed, false).and_then(|()| stay_consistent(seed, true)));
}

#[test]
#[ignore = "needs the engine"]
fn seeds_with_ambiguous_migrations_stay_consistent() {
    // A table has the name and the columns of an older one, and is rebuilt ambiguously.
    stay_consistent(1123, false).and_then(|()| stay_consistent(1123, true)).unwrap();
    // A hashed column and another are renamed beside an update, so the other's rows have to be hashed too.
    stay_consistent(285, true).unwrap();
    // A hidden column may have become one that is dropped before the comparison.
    stay_consistent(670, false).unwrap();
    // A renamed table's name is taken after a restart.
    [86, 580].into_iter().for_each(|seed| stay_consistent(seed, false).unwrap());
    // A table of which every column is suspected gains another.
    stay_consistent(798, true).unwrap();
}

/// Column `a` is dropped, renamed and indexed at random. Whatever is hidden, the events have to make sense, and a
/// replica that stops after each round has to end up as one that is made anew. Where values repeat, columns are
/// suspected by chance, and which of them depends on how far a run could read ahead.
fn stay_consistent(seed: u64, repeats_values: bool) -> Result<(), String> {
    let site = Site::with("CREATE TABLE fixed(k, a)\n");
    let (mut workload, option) =
        (Workload::new(seed), ["--exclude-column", "--hash-column"][seed as usize % 2]);
    (workload.checkpoints, workload.repeats_values) = (false, repeats_values);
    let ours = |mut invocation: Invocation| {
        invocation.0.env("MVCC_LOG_HASH_KEY", "sixteen bytes or more");
        invocation.args(&[option, "*.a"]).ok()
    };
    for _ in 0..3 {
        site.engine.try_run(&crate::differential::shown(workload.script(25)))?;
        let expected = site.engine.try_contents()?;
        refuse_stray_triggers(&site.engine)?;
        ours(mvcc_log!["replicate", site.engine.db, site.replica]);
        ours(mvcc_log!["diff", site.engine.db, site.replica]);
        let changes = ours(mvcc_log!["changes", site.engine.db, "--before-images"]);
        let shown = Model::of(&changes.events()).contents();
        if !repeats_values {
            Contents::of_sqlite(&site.replica)
                .without_virtual_columns()
                .assert_has_rows_of(&shown, "the replica");
        }
        for (table, rows) in &expected.tables {
            // A table of which nothing would be left is announced as left out.
            let is_left_out =
                !shown.tables.contains_key(table) && changes.stderr.contains("is left out too");
            assert!(is_left_out || shown.tables[table].keys().eq(rows.keys()), "{table}");
        }
        assert!(shown.tables.keys().all(|table| expected.tables.contains_key(table)));
    }
    Ok(())
}
