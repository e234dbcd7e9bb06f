//! What a user adds to a SQLite replica stays, or is named with its SQL.

use std::path::PathBuf;

use mvcc_log_testkit::{Engine, Setup};
use tempfile::TempDir;

use crate::common::{Invocation, Outcome, execute, mvcc_log, query};

const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)";
/// The rebuilt table numbers its rows otherwise.
const REBUILD: [&str; 4] = [
    "CREATE TABLE new_notes(code TEXT PRIMARY KEY, body TEXT NOT NULL)",
    "INSERT INTO new_notes SELECT code, body FROM notes ORDER BY code DESC",
    "DROP TABLE notes",
    "ALTER TABLE new_notes RENAME TO notes",
];
const REBUILD_AFTER_RENAMING: [&str; 4] = [
    "ALTER TABLE notes RENAME TO old_notes",
    "CREATE TABLE notes(code TEXT PRIMARY KEY, body TEXT NOT NULL)",
    "INSERT INTO notes SELECT code, body FROM old_notes ORDER BY code DESC",
    "DROP TABLE old_notes",
];

struct Pair {
    engine: Engine,
    replica: PathBuf,
    _folder: TempDir,
}

impl Pair {
    fn new(statements: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
        let pair = Self { engine, replica: folder.path().join("replica.db"), _folder: folder };
        pair.after(statements);
        pair
    }

    /// A replica of `notes` with a column, an index, a trigger, a view and a table of the user's.
    fn extended() -> Self {
        let pair = Self::new(&[
            "CREATE TABLE notes(code TEXT PRIMARY KEY, body TEXT, spare)",
            "INSERT INTO notes VALUES('a', 'one', 0), ('b', 'two', 0)",
        ]);
        execute(
            &pair.replica,
            "ALTER TABLE notes ADD stars INT; UPDATE notes SET stars = unicode(code); CREATE INDEX mine ON notes(body, stars);
             CREATE TABLE remarks(note REFERENCES notes); INSERT INTO remarks VALUES('a');
             CREATE TRIGGER guard BEFORE DELETE ON notes BEGIN SELECT RAISE(ABORT, 'read only'); END;
             CREATE VIEW report AS SELECT code || ':' || body || ':' || stars AS line FROM notes ORDER BY code",
        );
        pair
    }

    fn write(&self, statements: &[&str]) {
        self.engine.run(&(statements.join("\n") + "\n"));
    }

    fn replicate(&self) -> Invocation {
        mvcc_log!["replicate", self.engine.db, self.replica]
    }

    #[track_caller]
    fn after(&self, statements: &[&str]) -> Outcome {
        self.write(statements);
        let outcome = self.replicate().ok();
        mvcc_log!["diff", self.engine.db, self.replica, "--exclude", "remarks"].ok();
        outcome
    }

    fn query(&self, sql: &str) -> String {
        query(&self.replica, sql).unwrap_or_default()
    }

    #[track_caller]
    fn assert_intact_on(&self, table: &str, report: &str) {
        assert_eq!(self.query("SELECT group_concat(line, ' ') FROM report"), report);
        let hosts =
            "SELECT group_concat(tbl_name) FROM sqlite_schema WHERE name IN ('mine', 'guard')";
        assert_eq!(self.query(hosts), format!("{table},{table}"));
        assert_eq!(
            self.query("SELECT \"table\" FROM remarks, pragma_foreign_key_list('remarks')"),
            table
        );
    }
}

#[test]
#[ignore = "needs the engine"]
fn additions_follow_each_alter_and_outlast_a_resync_and_a_gap() {
    for is_resynced in [false, true] {
        let pair = Pair::extended();
        for (statements, table, report) in [
            (&["UPDATE notes SET body = 'uno' WHERE code = 'a'"][..], "notes", "a:uno:97 b:two:98"),
            (&["ALTER TABLE notes DROP COLUMN spare"], "notes", "a:uno:97 b:two:98"),
            (&["ALTER TABLE notes ADD COLUMN later DEFAULT 1"], "notes", "a:uno:97 b:two:98"),
            (&["ALTER TABLE notes RENAME COLUMN body TO words"], "notes", "a:uno:97 b:two:98"),
            (&["ALTER TABLE notes RENAME TO memos"], "memos", "a:uno:97 b:two:98"),
            (&["ALTER TABLE memos ALTER COLUMN words TO text BLOB"], "memos", "a:uno:97 b:two:98"),
            (
                &["UPDATE memos SET text = 'dos' WHERE code = 'b'", CHECKPOINT],
                "memos",
                "a:uno:97 b:dos:98",
            ),
            (&["ALTER TABLE memos DROP COLUMN later", CHECKPOINT], "memos", "a:uno:97 b:dos:98"),
            (
                &["DELETE FROM memos WHERE code = 'b'", "INSERT INTO memos VALUES('c', 'new')"],
                "memos",
                "a:uno:97",
            ),
        ] {
            let mut said = pair.after(statements).stderr;
            if is_resynced {
                said += &pair.replicate().arg("--resync").ok().stderr;
            }
            assert!(!said.contains("your "), "{statements:?}: {said}");
            pair.assert_intact_on(table, report);
        }
    }
}

#[test]
#[ignore = "needs the engine"]
fn additions_outlast_a_rebuild_however_it_is_split() {
    for rebuild in [REBUILD, REBUILD_AFTER_RENAMING] {
        let splits = [
            vec![[&["BEGIN"], &rebuild[..], &["COMMIT"]].concat()],
            vec![rebuild.to_vec()],
            vec![[&rebuild[..], &[CHECKPOINT]].concat()],
            rebuild.map(|statement| vec![statement]).to_vec(),
        ];
        for runs in splits {
            let pair = Pair::extended();
            runs.iter().for_each(|statements| drop(pair.after(statements)));
            println!("{runs:?}");
            pair.assert_intact_on("notes", "a:one:97 b:two:98");
        }
    }
}

#[test]
#[ignore = "needs the engine"]
fn values_stay_with_their_keys_when_a_gap_hides_that_rows_were_numbered_anew() {
    let pair = Pair::extended();
    pair.after(&[
        "CREATE TABLE copy AS SELECT * FROM notes",
        "DELETE FROM notes",
        "INSERT INTO notes SELECT * FROM copy ORDER BY code DESC",
        CHECKPOINT,
    ]);
    pair.assert_intact_on("notes", "a:one:97 b:two:98");
}

#[test]
#[ignore = "needs the engine"]
fn values_that_no_key_leads_to_any_more_are_named() {
    for key in ["id INTEGER PRIMARY KEY", "id"] {
        let create = format!("CREATE TABLE new_notes({key}, code, body)");
        let copy = "INSERT INTO new_notes SELECT rowid, code, body FROM notes";
        Pair::extended()
            .after(&[&create, copy, REBUILD[2], REBUILD[3]])
            .says("2 of its values are gone")
            .says("stars INT");
    }
}

#[test]
#[ignore = "needs the engine"]
fn what_cannot_stay_is_named_once_with_its_sql_and_comes_back_when_it_fits() {
    let pair = Pair::extended();
    pair.after(&["ALTER TABLE notes DROP COLUMN body"])
        .says("CREATE INDEX mine ON notes(body, stars)")
        .says("CREATE VIEW report");
    assert!(!pair.after(&["CREATE TABLE other(v)"]).stderr.contains("your "));
    pair.after(&["ALTER TABLE notes ADD COLUMN body DEFAULT 'back'"]);
    pair.assert_intact_on("notes", "a:back:97 b:back:98");
    pair.after(&["DROP TABLE notes"])
        .says("stars INT")
        .says("CREATE TRIGGER guard")
        .says("CREATE INDEX mine");
}

#[test]
#[ignore = "needs the engine"]
fn the_users_own_obstacles_are_named_without_advice_to_resync() {
    let pair = Pair::extended();
    execute(
        &pair.replica,
        "CREATE INDEX harmless ON notes(body); CREATE UNIQUE INDEX one_each ON notes(body)",
    );
    pair.write(&["INSERT INTO notes VALUES('c', 'one', 0)"]);
    assert!(!pair.replicate().fails(1, "\"one_each\"").stderr.contains("--resync"));
    execute(&pair.replica, "DROP INDEX one_each; CREATE INDEX parsed ON notes(spare ->> 'a')");
    pair.write(&["INSERT INTO notes VALUES('d', 'four', '{')"]);
    assert!(!pair.replicate().fails(1, "\"parsed\"").stderr.contains("--"));
    execute(&pair.replica, "DROP INDEX parsed");
    pair.write(&["CREATE TABLE remarks(v)"]);
    for options in [&[][..], &["--resync"]] {
        pair.replicate().args(options).fails(1, "rename that object");
    }
    assert_eq!(pair.query("SELECT note FROM remarks"), "a");
}

#[test]
#[ignore = "needs the engine"]
fn a_vacuum_of_the_replica_moves_no_row() {
    let pair = Pair::new(&[
        "CREATE TABLE tags(k)",
        "CREATE INDEX for_now ON tags(k)",
        "INSERT INTO tags VALUES('a'), ('b'), ('c'), ('d'), ('e')",
        "DELETE FROM tags WHERE k = 'a'",
    ]);
    for (change, delete) in [
        ("DROP INDEX for_now", "DELETE FROM tags WHERE k = 'b'"),
        ("ALTER TABLE tags RENAME TO labels", "DELETE FROM labels WHERE k = 'c'"),
    ] {
        pair.after(&[change]);
        execute(&pair.replica, "VACUUM");
        pair.after(&[delete]);
    }
    assert_eq!(pair.query("SELECT group_concat(rowid || k) FROM labels"), "4d,5e");
}

#[test]
#[ignore = "needs the engine"]
fn a_foreign_key_of_the_users_follows_both_its_tables_and_never_cascades() {
    let pair = Pair::new(&[
        "CREATE TABLE notes(id INTEGER PRIMARY KEY, body TEXT UNIQUE)",
        "CREATE TABLE replies(id INTEGER PRIMARY KEY, note INT, spare)",
        "INSERT INTO notes VALUES(1, 'a')",
        "INSERT INTO replies VALUES(1, 1, 0)",
    ]);
    execute(
        &pair.replica,
        "CREATE TABLE new(id INTEGER PRIMARY KEY, note INT, spare, FOREIGN KEY(note) REFERENCES notes(id) ON DELETE CASCADE);
         INSERT INTO new SELECT * FROM replies; DROP TABLE replies; ALTER TABLE new RENAME TO replies",
    );
    for (statement, key) in [
        ("UPDATE notes SET body = 'b'", "note notes"),
        ("ALTER TABLE notes RENAME TO memos", "note memos"),
        ("ALTER TABLE replies DROP COLUMN spare", "note memos"),
        ("ALTER TABLE replies RENAME COLUMN note TO memo", "memo memos"),
    ] {
        pair.after(&[statement]);
        let held =
            r#"SELECT "from" || ' ' || "table" FROM replies, pragma_foreign_key_list('replies')"#;
        assert_eq!(pair.query(held), key, "{statement}");
    }
}
