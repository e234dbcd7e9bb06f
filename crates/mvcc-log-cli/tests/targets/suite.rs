//! The promises that the command keeps with every target.

use std::io::Write;
use std::process::Command;

use mvcc_log_testkit::sources::{Growing, Written};
use mvcc_log_testkit::{case, synthetic};

use crate::common::service::{LISTEN, Service};
use crate::common::{eventually, mvcc_log};
use crate::driven::Driven;

pub(crate) fn kills_lose_and_double_nothing<S: Driven>() {
    let (sink, written, mut random) =
        (S::start(), Written::orders(40, 300), fastrand::Rng::with_seed(7));
    let (expected, mut source) =
        (written.engine.contents(), Growing::of(written.engine.db.clone()));
    while source.grow(2) {
        let follower = sink.follow_partway(&source.db, "r", &mut random);
        assert!(follower.kill(), "the follower ended by itself");
    }
    sink.replicate(&source.db, "r").ok();
    sink.assert_holds("r", expected);
    sink.assert_exact("r", &source.db);
}

pub(crate) fn a_follower_reports_and_a_missing_source_is_recorded<S: Driven>() {
    let (sink, source) = (S::start(), synthetic::Growing::shop(4));
    let status = || sink.status(&source.db, "r").ok().json();
    sink.replicate(&source.db, "r").ok();
    sink.replicate(&source.folder.path().join("gone.db"), "r").fails(1, "gone.db");
    sink.status(&source.db, "r").arg("--check").fails(1, "gone.db");
    let mut follower = sink.replicate(&source.db, "r").arg("--follow").spawn();
    eventually("a report", || status()["follower"]["interval"] == 5);
    source.grow_to(8);
    eventually("the commits", || status()["lag"]["transactions"] == 0);
    sink.status(&source.db, "r").arg("--check").ok();
    follower.stop();
    sink.replicate(&source.db, "r").ok();
    assert!(status()["follower"].is_null());
}

pub(crate) fn the_log_tells_of_the_run_and_of_no_value<S: Driven>() {
    let (sink, case) = (S::start(), case("shop", "portable"));
    let log = sink.replicate(&case.db(), "detailed").arg("-vv").ok().stderr;
    let usual = sink.replicate(&case.db(), "usual").ok().stderr;
    for step in ["taking an epoch", "to a snapshot", "committed a batch"] {
        assert!(log.contains(step) && !usual.contains(step), "{step}: {log}{usual}");
    }
    let rows = case.expected().tables.into_values().flat_map(|rows| rows.into_values());
    let texts: Vec<_> =
        rows.flatten().filter_map(|value| value.as_str().map(String::from)).collect();
    assert!(!texts.is_empty() && !texts.iter().any(|text| log.contains(text)), "{texts:?}: {log}");
}

/// Each commit is a run of its own, and the checkpoint leaves only the target knowing the columns' first names.
pub(crate) fn no_file_has_a_hidden_value<S: Driven>() {
    let (sink, source) = (S::start(), Written::by(""));
    let steps = [
        "CREATE TABLE users(mail TEXT PRIMARY KEY, name TEXT, ssn INT UNIQUE DEFAULT 'secret-0')\nCREATE INDEX i ON users(ssn, name)",
        "INSERT INTO users VALUES('secret-1@x', 'in plain sight', 'secret-2'), ('secret-3@x', 'bob', NULL)",
        "UPDATE users SET mail = 'secret-4@x', ssn = 'secret-5' WHERE name = 'bob'",
        "ALTER TABLE users RENAME COLUMN ssn TO tax\nALTER TABLE users RENAME TO people",
        "BEGIN\nCREATE TABLE tmp(name TEXT, tax INT, mail TEXT PRIMARY KEY)\nINSERT INTO tmp SELECT name, tax, mail FROM people\n\
         DROP TABLE people\nALTER TABLE tmp RENAME TO people\nCOMMIT",
        // As Alembic renames a column, with a run after each of its two transactions.
        "CREATE TABLE _alembic_tmp_people(name TEXT, tax_id INT, mail TEXT PRIMARY KEY)",
        "BEGIN\nINSERT INTO _alembic_tmp_people SELECT * FROM people\nDROP TABLE people\n\
         ALTER TABLE _alembic_tmp_people RENAME TO people\nCOMMIT",
        "CREATE TABLE x(a TEXT, b INT)",
        "INSERT INTO x SELECT name, tax_id FROM people",
        "INSERT INTO people VALUES('cy', 'secret-6', 'secret-7@x')\nPRAGMA wal_checkpoint(TRUNCATE)",
        "DELETE FROM people WHERE name = 'bob'",
    ];
    for step in steps {
        source.engine.run(&format!("{step}\n"));
        let mut replicate = sink.replicate(&source.engine.db, "r").args(S::WITH_OLD_ROWS);
        replicate.0.env("MVCC_LOG_HASH_KEY", "sixteen bytes or more");
        let said = replicate
            .args(&["--exclude-column", "users.ssn", "--hash-column", "users.mail", "-vv"])
            .ok()
            .stderr;
        assert!(!said.contains("secret"), "{said}");
    }
    let people = Vec::from_iter(sink.tables("r").remove("people").unwrap().into_values());
    assert!(
        people.len() == 2
            && people.iter().all(|row| row.len() == 2 && row[1].as_str().unwrap().len() == 64),
        "{people:?}"
    );
    let has = |text: &str| {
        Command::new("grep").args(["-rqaF", text]).arg(sink.files()).status().unwrap().code()
    };
    assert_eq!((has("in plain sight"), has("secret-")), (Some(0), Some(1)));
}

/// The engine runs as `serve`'s command, so each checkpoint is held and none is a gap.
pub(crate) fn serve_sends_each_event_once<S: Driven>() {
    let (sink, source) =
        (S::start(), Written::by("CREATE TABLE t(id INTEGER PRIMARY KEY, n INT)\n"));
    let (folder, engine) = (source.engine.db.parent().unwrap(), source.engine.command("run"));
    let (file, url) = (folder.join("serve.toml"), sink.url("r"));
    let config = format!(
        "{LISTEN}[[database]]\npath = 'app.db'\nbackup = 'backups/app'\n[[database.target]]\nurl = '{url}'"
    );
    std::fs::write(&file, config).unwrap();
    for id in [10, 20] {
        let (input, mut statements) = std::io::pipe().unwrap();
        let mut serve = mvcc_log!["serve", file, "--", engine.get_program()];
        serve.0.args(engine.get_args()).stdin(input);
        let service = Service::of(serve, folder);
        let steps = [
            (format!("INSERT INTO t VALUES({id}, 0), ({id} + 1, 0), ({id} + 2, 0)"), 3.0),
            (format!("UPDATE t SET n = 1 WHERE id = {id}\nPRAGMA wal_checkpoint(TRUNCATE)"), 4.0),
            (format!("DELETE FROM t WHERE id = {id} + 1"), 5.0),
        ];
        for (sql, rows) in steps {
            writeln!(statements, "{sql}").unwrap();
            service.awaits(&sql, || service.metric("rows_total", &[]) == Some(rows));
        }
        // `serve` has to deliver this commit as it ends.
        writeln!(statements, "UPDATE t SET n = n + 1").unwrap();
        drop(statements);
        let said = service.exits(0);
        assert!(!said.contains("break") && !said.contains("gap"), "{said}");
    }
    sink.assert_holds("r", source.engine.contents());
    sink.assert_exact("r", &folder.join("backups/app"));
}

pub(crate) fn a_backup_of_sqlite_feeds_it<S: Driven>() {
    let (sink, folder) = (S::start(), tempfile::tempdir().unwrap());
    let (path, archive) = (folder.path().join("app.db"), folder.path().join("archive"));
    let db = rusqlite::Connection::open(&path).unwrap();
    let steps = [
        "PRAGMA journal_mode = WAL; CREATE TABLE t(id INTEGER PRIMARY KEY, v TEXT); INSERT INTO t VALUES(1, 'a'), (2, 'b')",
        "INSERT INTO t VALUES(3, 'c'); UPDATE t SET v = 'z' WHERE id = 1; VACUUM",
        "ALTER TABLE t ADD COLUMN n INT; DELETE FROM t WHERE id = 2; UPDATE t SET n = id * 10",
    ];
    for step in steps {
        db.execute_batch(step).unwrap();
        mvcc_log!["backup", path, archive].ok();
        sink.replicate(&archive, "r").ok();
    }
    let rows = Vec::from_iter(sink.tables("r").remove("t").unwrap().into_values());
    assert_eq!(serde_json::json!(rows), serde_json::json!([[1, "z", 10], [3, "c", 30]]));
}
