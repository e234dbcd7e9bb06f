//! What a user adds to a PostgreSQL replica stays, or is named with its SQL.

use mvcc_log_replicate::ErrorKind::Failed;
use mvcc_log_replicate::{ColumnTypes, Event, Remedy};
use mvcc_log_servers::Postgres;
use mvcc_log_servers::sinks::Sink;
use mvcc_log_testkit::Workload;
use mvcc_log_testkit::sources::{Written, seeds};

use crate::common::{Driven, Outcome, event};
use crate::postgres::{assert_equal, follow, parking};
use crate::suite::catch_up;

const NOTES: &str = "CREATE TABLE notes(id INTEGER PRIMARY KEY, body TEXT, spare INT)
CREATE TABLE replies(id INTEGER PRIMARY KEY, note INT)
INSERT INTO notes VALUES(1, 'a', 0), (2, 'b', 0)
INSERT INTO replies VALUES(1, 1), (2, 2)
";
const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)\n";

/// A replica of [`NOTES`], with these additions.
fn replica_with(additions: &str) -> (Postgres, Written) {
    let (server, source) = (Postgres::start(), Written::by(""));
    follow(&server, &source, NOTES);
    server.sql(additions);
    (server, source)
}

/// What the run could not keep of the user's, with the SQL, one a line.
fn not_kept(outcome: Outcome) -> String {
    let line = |event: Event| format!("{event}\n");
    outcome.events.into_iter().filter(event!(NotKept { .. })).map(line).collect()
}

/// Follows a script, and returns what was not kept. The rows are judged by `diff`, which passes over the user's columns.
#[track_caller]
fn run(server: &Postgres, source: &Written, script: &str) -> String {
    source.engine.run(script);
    let notes = not_kept(server.replicate(&source.engine.db, "public").ok());
    assert_equal(server, source);
    notes
}

#[test]
#[ignore = "needs a server"]
fn additions_outlive_resyncs_gaps_renames_and_rebuilds() {
    let (server, source) = replica_with(
        "CREATE INDEX mine ON notes(body); GRANT SELECT ON notes TO PUBLIC; CREATE VIEW report AS SELECT body FROM notes;
         ALTER TABLE notes ADD seen text; UPDATE notes SET seen = 'seen ' || id;
         ALTER TABLE replies ADD CONSTRAINT tie FOREIGN KEY (note) REFERENCES notes ON DELETE CASCADE;
         CREATE TABLE marks(note bigint REFERENCES notes ON DELETE CASCADE); INSERT INTO marks VALUES (1), (2)",
    );
    let assert_intact = |after: &str| {
        let all = "SELECT (SELECT indrelid::regclass FROM pg_index WHERE indexrelid = 'mine'::regclass),
                       has_table_privilege('public', 'notes', 'select'), (SELECT count(body) FROM report),
                       (SELECT string_agg(seen, ',' ORDER BY id) FROM notes), (SELECT count(*) FROM marks),
                       (SELECT count(*) FROM pg_constraint WHERE confrelid = 'notes'::regclass),
                       (SELECT count(*) FROM pg_tables WHERE tablename ~ '_mvcc_log_(kept|new)')";
        assert_eq!(server.sql(all), "notes|t|2|seen 1,seen 2|2|2|0", "after {after}");
    };
    // The snapshot is older than the tables.
    server
        .replicate(&source.engine.db, "public")
        .resync()
        .ok()
        .reports(event!(Reconciled { written: 0, .. }));
    assert_intact("a resync");

    let create = |name: &str, more: &str| {
        format!("CREATE TABLE {name}(id INTEGER PRIMARY KEY, {more}body TEXT NOT NULL)\n")
    };
    let copy = |from: &str, to: &str| {
        format!("INSERT INTO {to}(id, body) SELECT id, body || '+' FROM {from}\n")
    };
    let rebuild = |more| {
        create("new", more)
            + &copy("notes", "new")
            + "DROP TABLE notes\nALTER TABLE new RENAME TO notes\n"
    };
    let by_renaming_away = "ALTER TABLE notes RENAME TO old\n".to_owned()
        + &create("notes", "")
        + &copy("old", "notes")
        + "DROP TABLE old\n";
    for script in [
        "ALTER TABLE notes DROP COLUMN spare\n".to_owned(),
        "ALTER TABLE notes RENAME TO memos\nALTER TABLE memos RENAME TO notes\n".to_owned(),
        format!("UPDATE notes SET body = body || '!'\n{CHECKPOINT}"),
        format!("BEGIN\n{}COMMIT\n", rebuild("first INT, ")),
        rebuild("first TEXT, "),
        rebuild("") + CHECKPOINT,
        by_renaming_away.clone(),
    ] {
        assert_eq!(run(&server, &source, &script), "");
        assert_intact(&script);
    }
    for script in [rebuild("later INT, "), by_renaming_away] {
        script.split_inclusive('\n').for_each(|statement| drop(run(&server, &source, statement)));
        assert_intact(&script);
        // A gap hides the rest, wherever the replica has stopped.
        for (at, _) in script.match_indices('\n') {
            run(&server, &source, &script[..=at]);
            run(&server, &source, &format!("{}{CHECKPOINT}", &script[at + 1..]));
            assert_intact(&script[..at]);
        }
    }
}

#[test]
#[ignore = "needs a server"]
fn what_cannot_stay_is_named_with_its_sql_and_comes_back() {
    let (server, source) = replica_with(
        "CREATE ROLE analyst; CREATE INDEX mine ON notes(spare); CREATE VIEW report AS SELECT id, spare FROM notes WHERE id::text <> '  ';
         CREATE MATERIALIZED VIEW summary AS SELECT count(spare) FROM report; CREATE INDEX ON summary(count);
         GRANT SELECT ON report TO PUBLIC; GRANT SELECT ON notes TO analyst; ALTER VIEW report OWNER TO analyst;
         ALTER TABLE notes ADD doubled numeric GENERATED ALWAYS AS (spare * 2) STORED; COMMENT ON COLUMN notes.spare IS 'kept'",
    );
    let all = "SELECT to_regclass('mine'), has_table_privilege('public', 'report', 'select'), (TABLE summary),
                   (SELECT viewowner FROM pg_views WHERE viewname = 'report'), to_regclass('summary_count_idx'),
                   (SELECT sum(doubled)::int FROM notes), (SELECT count(*) FROM pg_description WHERE objoid = 'notes'::regclass)";
    let notes = run(&server, &source, "ALTER TABLE notes DROP COLUMN spare\n");
    for sql in [
        "CREATE INDEX mine ON public.notes",
        "CREATE VIEW public.report AS SELECT",
        "spare FROM public.notes WHERE",
        "<> '  '::text",
        "VIEW public.summary AS",
        "ALWAYS AS",
    ] {
        assert!(notes.contains(sql), "{sql}: {notes}");
    }
    assert_eq!(run(&server, &source, "CREATE TABLE other(x)\n"), "");
    run(&server, &source, "ALTER TABLE notes ADD spare INT DEFAULT 3\n");
    assert_eq!(server.sql(all), "mine|t|2|analyst|summary_count_idx|12|1");
    // PostgreSQL retypes no column that a view uses.
    assert_eq!(
        run(
            &server,
            &source,
            "UPDATE notes SET spare = 4\nALTER TABLE notes ALTER COLUMN spare TO n NUMERIC\nALTER TABLE notes RENAME COLUMN n TO spare\n"
        ),
        ""
    );
    assert_eq!(server.sql(all), "mine|t|2|analyst|summary_count_idx|16|1");

    server.sql("CREATE POLICY guard ON notes USING (body <> '')");
    source.engine.run("ALTER TABLE notes DROP COLUMN body\n");
    server.replicate(&source.engine.db, "public").fails(Failed, "your policy guard");
    server.sql(
        "DROP POLICY guard ON notes; ALTER TABLE replies ADD FOREIGN KEY (note) REFERENCES notes",
    );
    let notes = run(
        &server,
        &source,
        "DROP TABLE notes\nDROP TABLE other\nINSERT INTO replies VALUES(3, 9)\n",
    );
    for sql in [
        r#"INDEX mine ON public."notes""#,
        r#"GRANT SELECT ON public."notes" TO analyst"#,
        "FOREIGN KEY (note)",
    ] {
        assert!(notes.contains(sql), "{sql}: {notes}");
    }
    let left = "SELECT to_regclass('notes'), (SELECT count(*) FROM report), count(*) FROM pg_tables WHERE tablename ~ '_kept_'";
    assert_eq!(server.sql(left), "|0|1");
}

#[test]
#[ignore = "needs a server"]
fn keys_that_hold_at_the_sources_commit_stop_nothing_and_no_cascade_fires() {
    let (server, source) = replica_with(
        "ALTER TABLE replies ADD CONSTRAINT tie FOREIGN KEY (note) REFERENCES notes ON DELETE RESTRICT;
         ALTER TABLE notes ADD UNIQUE (body);
         CREATE TABLE marks(note bigint REFERENCES notes ON DELETE CASCADE); INSERT INTO marks VALUES (1), (2)",
    );
    for script in [
        "BEGIN\nINSERT INTO replies VALUES(3, 3)\nINSERT INTO notes VALUES(3, 'c', 0)\nCOMMIT\n",
        "UPDATE notes SET body = CASE body WHEN 'a' THEN 'b' WHEN 'b' THEN 'a' ELSE body END\n",
        "BEGIN\nALTER TABLE notes ADD more INT\nUPDATE notes SET more = 1\nDELETE FROM notes WHERE id = 3\nUPDATE replies SET note = 1\nCOMMIT\n",
        // More than is sent at once.
        "BEGIN\nINSERT INTO replies SELECT value, value FROM generate_series(10, 30000)\n\
         INSERT INTO notes(id) SELECT value FROM generate_series(10, 30000)\nCOMMIT\n\
         BEGIN\nDELETE FROM notes WHERE id > 10\nDELETE FROM replies WHERE id > 10\nCOMMIT\n",
    ] {
        run(&server, &source, script);
        assert_eq!(server.sql("SELECT count(*) FROM marks"), "2", "{script}");
    }
    assert_eq!(server.sql("SELECT to_regclass('notes_body_key')"), "notes_body_key");
    // A new row with a deleted one's rowid is no update.
    run(&server, &source, "DELETE FROM notes WHERE id = 2\nINSERT INTO notes(id) VALUES(2)\n");
    assert_eq!(server.sql("TABLE marks"), "1");

    source.engine.run("DELETE FROM notes WHERE id = 1\n");
    let stopped = server.replicate(&source.engine.db, "public").fails(Failed, r#""tie""#);
    assert!(matches!(stopped.remedy(), Some(Remedy::Other(_))), "{stopped}");
    server.sql("ALTER TABLE replies DROP CONSTRAINT tie, ADD CONSTRAINT sweep FOREIGN KEY (note) REFERENCES notes ON DELETE CASCADE");
    server.replicate(&source.engine.db, "public").fails(Failed, r#""sweep""#);
    assert_eq!(server.sql("SELECT count(*) FROM replies WHERE note = 1"), "3");
    server.sql("ALTER TABLE replies DROP CONSTRAINT sweep");
    run(&server, &source, "");
}

#[test]
#[ignore = "needs a server"]
fn the_users_values_follow_their_rows_when_a_rebuild_renumbers_them() {
    let (server, source) = (Postgres::start(), Written::by(""));
    follow(
        &server,
        &source,
        "CREATE TABLE t(code TEXT PRIMARY KEY, n INT)\nINSERT INTO t VALUES('a', 7), ('b', 8), ('c', 9)\nDELETE FROM t WHERE n = 7\n",
    );
    server.sql("ALTER TABLE t ADD mine text; UPDATE t SET mine = upper(code)");
    for columns in
        ["code TEXT PRIMARY KEY, n INT", "code TEXT, n INTEGER PRIMARY KEY", "code TEXT, n INT"]
    {
        run(
            &server,
            &source,
            &format!(
                "CREATE TABLE new({columns})\nINSERT INTO new SELECT * FROM t\nDROP TABLE t\nALTER TABLE new RENAME TO t\n"
            ),
        );
        assert_eq!(server.sql("SELECT code, mine FROM t ORDER BY 1"), "b|B\nc|C", "{columns}");
    }
    source.engine.run("ALTER TABLE t ADD mine INT\n");
    server.replicate(&source.engine.db, "public").fails(Failed, "rename your own column");
}

#[test]
#[ignore = "needs a server"]
fn a_key_that_passes_to_another_row_takes_no_children_with_it() {
    let (server, source) = (Postgres::start(), Written::by(""));
    let users = "(code TEXT PRIMARY KEY, n INT)";
    follow(
        &server,
        &source,
        &format!(
            "CREATE TABLE users{users}\nCREATE TABLE posts(id INTEGER PRIMARY KEY, owner TEXT)\n\
             INSERT INTO users(code) VALUES('x'), ('a'), ('b'), ('c')\nINSERT INTO posts(owner) VALUES('a'), ('b'), ('c')\n"
        ),
    );
    server.sql(
        "ALTER TABLE users ADD UNIQUE (code); ALTER TABLE posts ADD FOREIGN KEY (owner) REFERENCES users(code) ON DELETE CASCADE",
    );
    let replace = "INSERT OR REPLACE INTO users VALUES('a', 1)\n";
    for counts in ["off", "on"] {
        server.sql(&format!("ALTER DATABASE postgres SET track_counts = {counts}"));
        run(&server, &source, replace);
    }
    server.sql(
        "CREATE TABLE marks(code text REFERENCES users(code) ON DELETE CASCADE); INSERT INTO marks VALUES ('a'), ('b');
         ALTER TABLE posts ADD FOREIGN KEY (owner) REFERENCES users(code)",
    );
    for script in [
        format!(
            "BEGIN\nCREATE TABLE new{users}\nINSERT INTO new SELECT * FROM users WHERE code <> 'x'\n\
             DROP TABLE users\nALTER TABLE new RENAME TO users\nCOMMIT\n"
        ),
        format!(
            "DELETE FROM posts WHERE owner = 'c'\nUPDATE users SET code = 'd' WHERE code = 'c'\n{CHECKPOINT}"
        ),
    ] {
        run(&server, &source, &script);
        let left =
            "SELECT (SELECT count(*) FROM marks), count(*) FROM pg_constraint WHERE contype = 'f'";
        assert_eq!(server.sql(left), "2|3", "{script}");
    }
}

#[test]
#[ignore = "needs a server"]
fn a_trigger_sees_updates_and_finds_its_tables() {
    let (server, source) = replica_with(
        "CREATE TABLE audit(what text); CREATE PUBLICATION everything; ALTER TABLE notes ADD seen int; UPDATE notes SET seen = id;
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit VALUES (TG_OP); RETURN NULL; END';
         CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON notes FOR EACH ROW EXECUTE FUNCTION note()",
    );
    let columns = "id INTEGER PRIMARY KEY, body TEXT, spare INT";
    for script in [
        "UPDATE notes SET body = 'c' WHERE id = 1\n".to_owned(),
        format!("UPDATE notes SET body = 'd' WHERE id = 1\n{CHECKPOINT}"),
        format!(
            "BEGIN\nCREATE TABLE new({columns})\nINSERT INTO new SELECT id, body, id - 1 FROM notes\n\
             DROP TABLE notes\nALTER TABLE new RENAME TO notes\nCOMMIT\n"
        ),
    ] {
        run(&server, &source, &script);
        assert_eq!(server.sql("DELETE FROM audit RETURNING what"), "UPDATE", "{script}");
    }
    assert_eq!(server.sql("SELECT sum(seen) FROM notes"), "3");
}

#[test]
#[ignore = "needs a server"]
fn a_table_that_comes_back_before_its_rows_loses_nothing_of_the_users() {
    let (server, source) = replica_with(
        "ALTER TABLE notes ADD seen int; UPDATE notes SET seen = id; CREATE ROLE analyst;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO analyst;
         ALTER TABLE replies ADD CONSTRAINT tie FOREIGN KEY (note) REFERENCES notes",
    );
    let notes =
        run(&server, &source, "DROP TABLE notes\nCREATE TABLE notes(id INTEGER PRIMARY KEY)\n");
    let writes = "SET ROLE analyst; UPDATE _mvcc_log_set_aside SET sql = '' RETURNING 1";
    assert_eq!(server.sql(writes), "");
    run(&server, &source, "INSERT INTO notes VALUES(1), (2)\n");
    let saved = notes.lines().find(|line| line.contains(r#"your values in "seen""#)).expect(&notes);
    server.sql(saved.split_once("Its SQL: ").unwrap().1);
    let all =
        "SELECT sum(seen), (SELECT conname FROM pg_constraint WHERE contype = 'f') FROM notes";
    assert_eq!(server.sql(all), "3|tie");
    let emptied =
        run(&server, &source, &format!("DELETE FROM replies\nDELETE FROM notes\n{CHECKPOINT}"));
    assert!(emptied.contains(r#"your values in "seen""#), "{emptied}");
    assert_eq!(server.sql("SELECT sum(seen) FROM _mvcc_log_values_1"), "3");
}

#[test]
#[ignore = "needs a server"]
fn no_workload_loses_an_addition_unsaid_or_is_stopped_by_one() {
    let server = Postgres::start();
    for seed in seeds(3) {
        let (source, mut workload) = (Written::by(""), Workload::wide(seed));
        let (db, schema, mut notes) = (&source.engine.db, format!("seed{seed}"), String::new());
        let objects = format!(
            "SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('{schema}') AND relname ~ '^mine_'"
        );
        for round in 0..6 {
            let script = workload.script(15);
            let written = source.engine.try_run(&script);
            let Ok(_) = written.and_then(|_| source.engine.try_contents()) else { break };
            let before = server.sql(&objects);
            let run = parking(&server, db, &schema);
            let first = run.clone().indexes(true).run();
            let is_respelled = first
                .result
                .as_ref()
                .is_err_and(|error| error.remedy() == Some(&Remedy::CheckpointAndResync));
            notes += &not_kept(first);
            if is_respelled {
                source.checkpoint();
                notes += &not_kept(run.clone().resync().ok());
            }
            notes += &not_kept(catch_up(&script, run.types(ColumnTypes::native()).indexes(true)));
            server.assert_exact(&schema, db, None);
            let after = server.sql(&objects);
            for name in before.lines() {
                assert!(after.contains(name) || notes.contains(name), "{schema}: {name}: {notes}");
            }
            server.sql(&format!(
                "SET search_path = {schema}; DO $$ DECLARE t record; BEGIN
                     FOR t IN SELECT name, 'mine_{round}_' || id || '_' mine FROM _mvcc_log_tables
                              WHERE name !~ '^_mvcc_log_kept' AND (id + {round}) % 3 > 0 LOOP
                         EXECUTE format('CREATE VIEW %2$sview AS TABLE %1$I; ALTER TABLE %1$I ADD %2$scolumn int;
                                         CREATE INDEX %2$sindex ON %1$I(%2$scolumn)', t.name, t.mine);
                     END LOOP;
                 END $$"
            ));
        }
    }
}
