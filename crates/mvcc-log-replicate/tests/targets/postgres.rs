//! What is particular to PostgreSQL.

use mvcc_log_replicate::ErrorKind::{Failed, Refused};
use mvcc_log_replicate::{ColumnTypes, Remedy};
use mvcc_log_servers::Postgres;
use mvcc_log_servers::sinks::Sink;
use mvcc_log_testkit::sources::Written;
use mvcc_log_testkit::{case, fixtures};

use crate::common::{DIVERGED, Driven, Outcome, Run, event};

/// With the default types, and without parking.
pub(crate) fn replicate(server: &Postgres, source: &Written) -> Run {
    Run::new(&source.engine.db, &server.url(""))
}

#[track_caller]
pub(crate) fn assert_equal(server: &Postgres, source: &Written) {
    replicate(server, source).assert_equal();
}

/// Unlike the suite's runs, it leaves the types to the replica.
pub(crate) fn parking(server: &Postgres, db: &std::path::Path, schema: &str) -> Run {
    Run::new(db, &server.url(schema)).schema(schema).parking()
}

/// Runs the script, and checks that the replica follows.
#[track_caller]
pub(crate) fn follow(server: &Postgres, source: &Written, script: &str) -> Outcome {
    source.engine.run(script);
    let outcome = server.replicate(&source.engine.db, "public").ok();
    server.assert_holds("public", source.engine.contents());
    assert_equal(server, source);
    outcome
}

#[test]
#[ignore = "needs a server"]
fn types_and_names_are_mapped_without_loss() {
    let (server, source, long) = (Postgres::start(), Written::by(""), "é".repeat(32));
    follow(
        &server,
        &source,
        &format!(
            r#"CREATE TABLE t(i INT, r REAL, s VARCHAR(3), b BLOB, n DECIMAL(9,2), f BOOLEAN, d DATETIME, u)
INSERT INTO t VALUES(-9223372036854775808, 9e999, 'a\N'||char(9,13,10)||'\.', x'5c00', 0.1, 1, '2026-01-02', -0.0)
INSERT INTO t VALUES(1, 5e-324, '', x'', 1e300, 0, 17, 'a'||char(0)), (1, -0.0, '\N', NULL, -9e999, NULL, 1.0, '"\')
CREATE TABLE t_pkey(xmin REAL, ctid TEXT, _rowid INT, "{long}a" INT, "{long}b" INT)
INSERT INTO t_pkey VALUES(1, 'c', 3, 4, 5)
CREATE TABLE _t(x INT)
CREATE TABLE pg_class(x INT)
CREATE TABLE _mvcc_log_state(x INT)
CREATE TABLE "{long}a"(x INT)
CREATE TABLE "{long}b"(x INT)
INSERT INTO "{long}b" VALUES(2)
ALTER TABLE t ADD q TEXT DEFAULT 'it''s \ $1'
"#
        ),
    );
    let types = "SELECT string_agg(format_type(atttypid, NULL), ',' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum > 0";
    assert_eq!(
        server.sql(types),
        "bigint,bigint,double precision,text,bytea,numeric,boolean,jsonb,jsonb,text"
    );
    assert_eq!(server.sql("SELECT count(*) FROM _mvcc_log_parked"), "0");
}

#[test]
#[ignore = "needs a server"]
fn a_bad_value_stops_or_is_parked_until_its_row_changes() {
    let server = Postgres::start();
    let source = Written::by(
        "CREATE TABLE t(id INTEGER PRIMARY KEY, n INT, s TEXT)\nINSERT INTO t VALUES(1, 1, 'a')\n",
    );
    let db = &source.engine.db;
    replicate(&server, &source).types(ColumnTypes::exact()).ok();
    source.engine.run("INSERT INTO t VALUES(2, 2, 'b'), (7, 'secret', char(0))\n");
    let stopped = replicate(&server, &source).types(ColumnTypes::exact()).fails_at(
        "t",
        7,
        r#"table "t", column "n", rowid 7"#,
    );
    assert!(!format!("{stopped} {stopped:?}").contains("secret"));
    assert_eq!(server.sql("TABLE t"), "1|1|a");
    assert!(server.replicate(db, "public").state().last_error.unwrap().contains("rowid 7"));

    follow(&server, &source, "").reports(event!(Parked { values: 2, .. }));
    assert_eq!(server.replicate(db, "public").state().last_error, None);
    follow(
        &server,
        &source,
        "ALTER TABLE t RENAME TO u\nALTER TABLE u RENAME COLUMN n TO m\nALTER TABLE u ADD x INT DEFAULT 'none'\n",
    );
    assert_eq!(
        server.sql("SELECT table_name, value FROM _mvcc_log_parked WHERE column_name = 'm'"),
        r#"u|"secret""#
    );
    server.sql(r#"UPDATE _mvcc_log_parked SET value = '"other"' WHERE column_name = 'm'"#);
    assert_eq!(replicate(&server, &source).diff(), [r#"table "u": 1 with other values (rowid 7)"#]);
    follow(
        &server,
        &source,
        "UPDATE u SET m = 7, s = 'c', x = 0 WHERE id = 7\nDELETE FROM u WHERE id = 1\n",
    );
    assert_eq!(server.sql("SELECT rowid, column_name FROM _mvcc_log_parked"), "2|x");
    follow(&server, &source, "DROP TABLE u\n");
    assert_eq!(server.sql("SELECT count(*) FROM _mvcc_log_parked"), "0");
}

#[test]
#[ignore = "needs a server"]
fn a_row_that_the_server_refuses_late_still_stops_after_the_transactions_before_it() {
    let (server, source) = (Postgres::start(), Written::by(""));
    follow(&server, &source, "CREATE TABLE t(id INTEGER PRIMARY KEY, n INT)\n");
    server.sql("ALTER TABLE t ADD CHECK (n <> 14)");
    source
        .engine
        .run(&(1..=20).map(|n| format!("INSERT INTO t VALUES({n}, {n})\n")).collect::<String>());
    server.replicate(&source.engine.db, "public").fails(Failed, "t_n_check");
    assert_eq!(server.sql("SELECT count(*) FROM t"), "13");
}

#[test]
#[ignore = "needs a server"]
fn swapped_names_follow_identity_and_keep_the_users_index() {
    let (server, source) = (Postgres::start(), Written::by(""));
    follow(
        &server,
        &source,
        "CREATE TABLE a(l TEXT, r INT, z INT)\nCREATE TABLE b(x TEXT)\nINSERT INTO a VALUES('l', 'parked', 0), ('m', 2, 0)\nINSERT INTO b VALUES('b')\n",
    );
    server.sql("CREATE INDEX mine ON a(l)");
    follow(
        &server,
        &source,
        "BEGIN\nALTER TABLE a RENAME TO c\nALTER TABLE b RENAME TO a\nALTER TABLE c RENAME TO b\nALTER TABLE b RENAME COLUMN l TO t\n\
         ALTER TABLE b RENAME COLUMN r TO l\nALTER TABLE b RENAME COLUMN t TO r\nUPDATE b SET z = 1 WHERE l = 2\nCOMMIT\nALTER TABLE b DROP COLUMN l\n",
    );
    assert!(
        server
            .sql("SELECT pg_get_indexdef('mine'::regclass)")
            .ends_with("public.b USING btree (r)")
    );
}

#[test]
#[ignore = "needs a server"]
fn a_snapshot_writes_only_what_differs_and_repairs_what_diff_finds() {
    let (server, source) = (Postgres::start(), Written::by(""));
    follow(
        &server,
        &source,
        "CREATE TABLE t(id INTEGER PRIMARY KEY, v)\nINSERT INTO t SELECT value, 1 FROM generate_series(1, 100)\nCREATE TABLE u(x INT)\n",
    );
    let loaded_by = server.sql("SELECT xmin FROM t LIMIT 1");
    let script = "UPDATE t SET v = 1.0 WHERE id = 1\nDELETE FROM t WHERE id = 2\nINSERT INTO t VALUES(200, 0)\nPRAGMA wal_checkpoint(TRUNCATE)\n";
    follow(&server, &source, script).reports(event!(Reconciled { written: 2, deleted: 1, .. }));
    assert_eq!(
        server.sql(&format!("SELECT count(*) FROM t WHERE xmin::text = '{loaded_by}'")),
        "98"
    );

    server.sql("DELETE FROM t WHERE id = 3; UPDATE t SET v = '1.0' WHERE id = 4; INSERT INTO t VALUES(300, NULL); DROP TABLE u");
    let found = "1 missing in the replica (rowid 3); 1 only in the replica (rowid 300); 1 with other values (rowid 4)";
    let differences = replicate(&server, &source).diff().join("\n");
    assert!(
        differences.contains(found) && differences.contains(r#"table "u": missing"#),
        "{differences}"
    );
    source.engine.run("DELETE FROM t WHERE id = 3\n");
    server.replicate(&source.engine.db, "public").advises(Failed, Remedy::Resync);
    server.replicate(&source.engine.db, "public").resync().ok();
    follow(&server, &source, "");
}

#[test]
#[ignore = "needs a server"]
fn a_table_is_renamed_into_and_out_of_the_filter() {
    let (server, source) = (
        Postgres::start(),
        Written::by(
            "CREATE TABLE kept(x INT)\nCREATE TABLE other(x INT)\nINSERT INTO other VALUES(5)\n",
        ),
    );
    let replicate = || server.replicate(&source.engine.db, "public").only("k*").ok();
    replicate();
    source.engine.run("ALTER TABLE other RENAME TO k2\nALTER TABLE kept RENAME TO gone\n");
    replicate();
    assert_eq!(
        server.tables("public").into_iter().collect::<Vec<_>>(),
        [("k2".into(), [(1, vec![5.into()])].into())]
    );
    assert_equal(&server, &source);
}

#[test]
#[ignore = "needs a server"]
fn a_stored_replica_of_format_1_goes_on_and_a_newer_one_is_refused() {
    let (server, case) = (Postgres::start(), case("shop", "portable"));
    server.sql(&std::fs::read_to_string(fixtures().join("targets/postgres-1.sql")).unwrap());
    let outcome = parking(&server, &case.db(), "public").ok().took_no_snapshot();
    assert_ne!(outcome.result.unwrap().transactions, 0);
    server.assert_holds("public", case.expected());
    // It has adopted its source.
    let other = Written::by("CREATE TABLE t(x)\nINSERT INTO t VALUES(1)\n");
    other.checkpoint();
    server.replicate(&other.engine.db, "public").fails(DIVERGED, "its source is");
    server.assert_holds("public", case.expected());
    server.sql("UPDATE _mvcc_log_state SET format = 2");
    server.replicate(&case.db(), "public").fails(Refused, "newer");
}

#[test]
#[ignore = "needs a server"]
fn a_stored_replica_of_format_2_goes_on_with_its_mapping_and_what_waits() {
    let (server, case) = (Postgres::start(), case("recreate", "portable"));
    server.sql(&std::fs::read_to_string(fixtures().join("targets/postgres-2.sql")).unwrap());
    parking(&server, &case.db(), "public").ok().applied(1).took_no_snapshot();
    server.assert_exact("public", &case.db(), None);
    let all = "SELECT added, report.v, (SELECT count(*) FROM _mvcc_log_set_aside) FROM t, report";
    assert_eq!(server.sql(all), "3.0|new|1");

    let next = Written::by("CREATE TABLE gone(k TEXT PRIMARY KEY)\n");
    next.checkpoint();
    parking(&server, &next.engine.db, "public").resync().ok();
    let keys = "SELECT confrelid::regclass FROM pg_constraint WHERE contype = 'f'";
    assert_eq!(server.sql(keys), "gone");
}

#[test]
#[ignore = "needs a server"]
fn a_stored_replica_of_format_3_goes_on_with_its_units_and_rules() {
    let (server, case) = (Postgres::start(), case("recreate", "portable"));
    server.sql(&std::fs::read_to_string(fixtures().join("targets/postgres-3.sql")).unwrap());
    parking(&server, &case.db(), "public").ok().applied(1).took_no_snapshot();
    server.assert_exact("public", &case.db(), None);
    assert_eq!(server.sql("SELECT v, added FROM t"), "new|1970-01-01 00:00:03");

    // Format 2 would give this column its declared scale.
    let next = Written::by("CREATE TABLE t(total DECIMAL(4, 2))\nINSERT INTO t VALUES(123.456)\n");
    next.checkpoint();
    parking(&server, &next.engine.db, "public").resync().ok();
    assert_eq!(server.sql("SELECT total, format FROM t, _mvcc_log_state"), "123.456|3");
    server.sql("UPDATE _mvcc_log_state SET format = 4");
    parking(&server, &next.engine.db, "public").fails(Refused, "newer");
}
