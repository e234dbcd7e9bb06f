//! PostgreSQL for reports: native types, chosen types and the source's indexes.

use mvcc_log_cdc::ObjectKind::Index;
use mvcc_log_replicate::Assumption::{AsSqliteReads, FifteenDigits, Milliseconds};
use mvcc_log_replicate::ErrorKind::{Failed, Refused};
use mvcc_log_replicate::{ColumnTypes, Remedy};
use mvcc_log_servers::Postgres;
use mvcc_log_servers::sinks::Sink;
use mvcc_log_testkit::sources::{Written, seeds};
use mvcc_log_testkit::{Workload, corpus, crashed, fixtures};

use crate::common::{Driven, Run, event};
use crate::postgres::{assert_equal, follow, parking, replicate};
use crate::suite::catch_up;

const SALES: &str = r#"CREATE TABLE sales(id INTEGER PRIMARY KEY, at DATETIME, day DATE, hour TIME, meta JSON, total NUMERIC(6, 2), key UUID, paid TEXT)
INSERT INTO sales VALUES(1, '2025-01-02 03:04:05.123456', '2025-01-02', '03:04', '{"n": 1e2, "s": "a\tb"}', 0.1 + 0.2, '550E8400-E29B-41D4-A716-446655440000', '2025-01-02T03:04:05+01:00')
INSERT INTO sales VALUES(2, 1735787045, 2460677.5, NULL, 7, -12, x'550e8400e29b41d4a716446655440000', NULL)
"#;

/// The shared suite asks for exact types, since it reads the values back.
#[test]
#[ignore = "needs a server"]
fn the_default_types_take_every_scenario_and_random_workloads() {
    let server = Postgres::start();
    let is_native = |schema: &str| {
        server.sql(&format!(r#"SELECT mapping::jsonb->'native' FROM "{schema}"._mvcc_log_state"#))
            == "true"
    };
    for case in corpus().into_iter().chain(crashed()) {
        let (db, name) = (case.db(), case.to_string().replace(['/', '.'], "_"));
        parking(&server, &db, &name).key(case.key()).ok();
        server.assert_exact(&name, &db, case.key());
        assert!(is_native(&name), "{case}");
    }
    let mut compared = 0;
    for seed in seeds(4) {
        let (source, mut workload) = (Written::by(""), Workload::wide(seed));
        let (db, name) = (&source.engine.db, format!("seed{seed}"));
        for _ in 0..6 {
            // Now and then the engine cannot recover its own files.
            let script = workload.script(15);
            if source.engine.try_run(&script).is_err() {
                break;
            }
            catch_up(&script, parking(&server, db, &name));
            server.assert_exact(&name, db, None);
            compared += 1;
        }
    }
    assert!(compared >= seeds(4).count() * 5);
}

#[test]
#[ignore = "needs a server"]
fn native_types_hold_what_values_mean_and_diff_compares_that() {
    let (server, source) = (Postgres::start(), Written::by(SALES));
    server.sql("ALTER DATABASE postgres SET DateStyle = German; ALTER DATABASE postgres SET TimeZone = 'Asia/Kolkata'");
    replicate(&server, &source)
        .types(ColumnTypes::native())
        .column_type("Sales.PAID", "timestamptz")
        .column_type("sales.none", "text")
        .ok()
        .reports(event!(TypeForNoColumn { pattern, .. } if pattern == "sales.none"));
    assert_eq!(
        server.sql("SET DateStyle = ISO; SET TimeZone = UTC; SELECT at, day, hour, meta->>'n', total, key, paid FROM sales ORDER BY id"),
        "2025-01-02 03:04:05.123456|2025-01-02|03:04:00|100|0.30000000000000004|550e8400-e29b-41d4-a716-446655440000|2025-01-02 02:04:05+00\n\
         2025-01-02 03:04:05|2025-01-02|||-12.00|550e8400-e29b-41d4-a716-446655440000|"
    );
    assert_equal(&server, &source);
    for (column, wrong) in [
        ("at", "at + '1 microsecond'"),
        ("meta", "'[]'"),
        ("total", "total + 0.01"),
        ("paid", "now()"),
    ] {
        server.sql(&format!("UPDATE sales SET {column} = {wrong}"));
        assert_eq!(
            replicate(&server, &source).diff(),
            [r#"table "sales": 2 with other values (rowid 1, 2)"#]
        );
        replicate(&server, &source).resync().ok().reports(event!(Reconciled { written: 2, .. }));
    }

    let unfit = [
        ("at", "'soon'"),
        ("day", "'2025-01-02 03:04'"),
        ("hour", "'2025-01-02 03:04'"),
        ("meta", "'{n'"),
        ("meta", r#"'"\u0000"'"#),
        ("meta", "'[1e-20000]'"),
        ("meta", "x'ff'"),
        ("meta", r#"'{"n": 1, "n": 2}'"#),
        ("total", "'much'"),
        ("key", "'abc'"),
    ];
    source.engine.run(
        &unfit
            .map(|(column, value)| format!("INSERT INTO sales({column}) VALUES({value})\n"))
            .concat(),
    );
    replicate(&server, &source).fails_at(
        "sales",
        3,
        r#"column "at", rowid 3: text does not fit timestamp"#,
    );
    parking(&server, &source.engine.db, "public").ok().reports(event!(Parked { values: 10, .. }));
    assert_equal(&server, &source);
    source.engine.run("UPDATE sales SET meta = jsonb('{\"n\": [true, 5]}') WHERE id = 1\n");
    replicate(&server, &source).ok();
    assert_eq!(server.sql("SELECT meta->'n'->>1 FROM sales WHERE id = 1"), "5");
    assert_equal(&server, &source);
}

#[test]
#[ignore = "needs a server"]
fn another_mapping_converts_the_whole_replica_and_is_kept() {
    let (server, source) = (Postgres::start(), Written::by(SALES));
    replicate(&server, &source).types(ColumnTypes::exact()).ok();
    source.engine.run("UPDATE sales SET paid = NULL, total = 1\nPRAGMA wal_checkpoint(TRUNCATE)\n");
    replicate(&server, &source).ok().reports(event!(Gap { .. })).lacks(event!(NotNative { .. }));
    let exact = server.types("sales");
    server.sql("CREATE INDEX mine ON sales(at); CREATE VIEW report AS SELECT id, day FROM sales");

    source.engine.run("INSERT INTO sales(id, at) VALUES(3, '2023-01-01')\n");
    replicate(&server, &source).types(ColumnTypes::native()).ok();
    source.engine.run("INSERT INTO sales(id, at) VALUES(4, '2026-01-01')\n");
    replicate(&server, &source).ok().took_no_snapshot();
    assert_eq!(
        server.sql("SELECT count(*), max(meta->>'n'), to_regclass('mine'), (SELECT max(day) + 1 FROM report) FROM sales WHERE at >= '2024-01-01'"),
        "3|100|mine|2025-01-03"
    );
    assert_equal(&server, &source);

    // One more type leaves the others as they are. One that fails leaves the replica as it is.
    replicate(&server, &source).column_type("sales.paid", "date").ok();
    let native = server.types("sales");
    assert!(native.starts_with("timestamp") && native.matches("date").count() == 2, "{native}");
    source.engine.run("INSERT INTO sales(id, meta) VALUES(5, '\"text\"')\nINSERT INTO sales(id) VALUES(6)\nUPDATE sales SET total = 0.5\n");
    replicate(&server, &source).ok();
    replicate(&server, &source).column_type("sales.total", "bigint").fails(Failed, "does not fit");
    assert_eq!(server.types("sales"), native);
    assert_equal(&server, &source);

    replicate(&server, &source).types(ColumnTypes::exact()).ok();
    assert_eq!(server.types("sales"), exact);
    assert_equal(&server, &source);
}

#[test]
#[ignore = "needs a server"]
fn a_retyped_column_is_converted_though_no_row_is_logged() {
    let (server, source) = (Postgres::start(), Written::by(""));
    follow(
        &server,
        &source,
        "CREATE TABLE t(id INTEGER PRIMARY KEY, e DECIMAL)\nINSERT INTO t(e) VALUES(1), (0), (2.5), ('2025-01-02'), (NULL)\n",
    );
    follow(&server, &source, "ALTER TABLE t ALTER COLUMN e TO f BOOLEAN\n");
    assert_eq!(
        server.sql("SELECT id, (SELECT count(*) FROM _mvcc_log_parked) FROM t WHERE f"),
        "1|2"
    );
    follow(&server, &source, "ALTER TABLE t ALTER COLUMN f TO g DATE\n");
    assert_eq!(
        server.sql("SELECT count(g), (SELECT count(*) FROM _mvcc_log_parked) FROM t"),
        "4|0"
    );

    let source = Written::by(
        "CREATE TABLE t(id INTEGER PRIMARY KEY, e DECIMAL(5, 2))\nINSERT INTO t(e) VALUES(1), (0)\n",
    );
    replicate(&server, &source).types(ColumnTypes::native()).resync().ok();
    source.engine.run("ALTER TABLE t ALTER COLUMN e TO f BOOLEAN\n");
    replicate(&server, &source).ok();
    assert_eq!(server.sql("SELECT id FROM t WHERE f"), "1");
}

#[test]
#[ignore = "needs a server"]
fn custom_types_and_arrays_arrive_under_both_mappings() {
    let (server, folder) = (Postgres::start(), tempfile::tempdir().unwrap());
    for name in ["app.db", "app.db-log"] {
        std::fs::copy(fixtures().join("types").join(name), folder.path().join(name)).unwrap();
    }
    let run = parking(&server, &folder.path().join("app.db"), "public").keeping_stored_forms();
    for mapping in [ColumnTypes::exact(), ColumnTypes::native()] {
        run.clone().types(mapping.clone()).ok();
        run.assert_equal();
        let fee = "SELECT fee, i, (SELECT count(*) FROM _mvcc_log_parked WHERE table_name ~ 'fees|lists') FROM fees, lists WHERE n = 5 AND r IS NOT NULL";
        assert_eq!(server.sql(fee), "12.50|{1,NULL,-3}|0", "{mapping:?}");
    }
    let elements = r"SELECT i[3], r[3], t[3], t[6] = E'\x01\n\x22\\\u0085', b[1], flags.v[1], ids.v[1], fees.v[2], docs.v[1]->'a'
                     FROM lists, flag_lists flags, id_lists ids, fee_lists fees, doc_lists docs WHERE r IS NOT NULL";
    assert_eq!(
        server.sql(elements),
        r"-3|0.1|null|t|\x00ff|t|a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|2.2|1"
    );
    assert_eq!(server.types("fees"), "bigint; numeric(40,2); uuid; bigint; boolean; numeric(5,0)");
}

#[test]
#[ignore = "needs a server"]
fn a_user_defined_type_goes_by_its_base_and_not_by_its_name() {
    let server = Postgres::start();
    let source = Written::by(
        "CREATE TYPE point AS STRUCT(x INT, y INT)\nCREATE DOMAIN hint AS text\nCREATE DOMAIN label AS hint\n\
         CREATE DOMAIN amount AS numeric\nCREATE DOMAIN doc AS jsonb\nCREATE DOMAIN moment AS timestamp\n",
    );
    source.checkpoint();
    source.engine.run(
        "CREATE TABLE t(a point, b hint, c label, d amount(9, 2), e doc, f moment) STRICT\n\
         INSERT INTO t VALUES(struct_pack(1, 2), 'b', 'c', 2.5, '{\"n\": 1}', '2025-01-02 03:04:05')\n",
    );
    replicate(&server, &source).ok();
    assert_eq!(
        server.types("t"),
        "bigint; bytea; text; text; numeric(9,2); jsonb; timestamp without time zone"
    );
    assert_eq!(server.sql("SELECT b, c, d, e->>'n', f FROM t"), "b|c|2.50|1|2025-01-02 03:04:05");
    assert_equal(&server, &source);

    // This log began after the definitions.
    source.engine.run("INSERT INTO t(c) VALUES('later')\n");
    Run::new(&source.engine.log(), &server.url(""))
        .keeping_stored_forms()
        .advises(Refused, Remedy::GiveDatabase);
    assert_eq!(server.sql("SELECT count(*) FROM t"), "1");

    replicate(&server, &source).types(ColumnTypes::exact()).ok();
    assert_eq!(server.types("t"), "bigint; bytea; text; jsonb; jsonb; jsonb; jsonb");
    assert_equal(&server, &source);
}

#[test]
#[ignore = "needs a server"]
fn stored_forms_that_the_first_release_wrote_are_mended_once() {
    let server = Postgres::start();
    let source = Written::by(
        "CREATE TABLE t(id INTEGER PRIMARY KEY, fee numeric(5, 2), list INTEGER[]) STRICT\nINSERT INTO t VALUES(1, 12.5, '{1}')\n",
    );
    replicate(&server, &source).types(ColumnTypes::exact()).ok();
    // As that release left it: an array has its elements' type, and both blobs are parked.
    server.sql(
        r#"ALTER TABLE _mvcc_log_state DROP origin, DROP mapping; ALTER TABLE _mvcc_log_tables DROP former_name;
           ALTER TABLE t ALTER list TYPE bigint USING NULL; UPDATE t SET fee = NULL;
           INSERT INTO _mvcc_log_parked VALUES ('t', 1, 'fee', '{"base64":"AQ=="}'), ('t', 1, 'list', '{"base64":"Agk="}')"#,
    );
    replicate(&server, &source)
        .ok()
        .reports(event!(Mending))
        .reports(event!(NotNative { columns, .. } if columns.contains(&"t.list".into())));
    assert_eq!(
        server.sql("SELECT *, (SELECT count(*) FROM _mvcc_log_parked) FROM t"),
        "1|12.50|{1}|0"
    );
    replicate(&server, &source).ok().took_no_snapshot();
}

#[test]
#[ignore = "needs a server"]
fn the_sources_indexes_are_copied_and_followed() {
    let server = Postgres::start();
    let source = Written::by(
        "CREATE TABLE t(code TEXT PRIMARY KEY, a INT, b INT, UNIQUE(a, b))\nCREATE INDEX by_b ON t(B DESC)\nCREATE INDEX by_sum ON t(a + b)\n",
    );
    let copies = || {
        server.sql(r"SELECT string_agg(substring(indexdef FROM '\((.*)\)'), '; ' ORDER BY substring(indexdef FROM '\((.*)\)'))
                     FROM pg_indexes WHERE indexname ~ '^_mvcc_log_index_'")
    };
    replicate(&server, &source).types(ColumnTypes::exact()).ok();
    assert_eq!(copies(), "");
    replicate(&server, &source)
        .indexes(true)
        .ok()
        .reports(event!(LeftOut { kind: Index, name, part: None, .. } if name == "by_sum"));
    assert_eq!(copies(), "a, b; b; code");
    follow(
        &server,
        &source,
        "DROP INDEX by_b\nDROP INDEX by_sum\nALTER TABLE t RENAME COLUMN a TO c\nCREATE INDEX by_c ON t(c)\n",
    );
    assert_eq!(copies(), "c; c, b; code");
    source.engine.run("INSERT INTO t(code) VALUES(hex(randomblob(20000)))\n");
    replicate(&server, &source).fails(Failed, "drop the one on that column");
    replicate(&server, &source).indexes(false).ok();
    assert_eq!(copies(), "");
}

#[test]
#[ignore = "needs a server"]
fn what_orms_store_fits_by_default_and_the_rest_has_a_way_out() {
    let (server, source) = (
        Postgres::start(),
        Written::by(
            r#"CREATE TABLE t(id INTEGER PRIMARY KEY, at DATETIME, total NUMERIC(4, 2), raw BINARY(2), doc text CHECK ((JSON_VALID("doc") OR "doc" IS NULL)))
INSERT INTO t VALUES(1, 1735787045123, 123.456, x'00ff', '{"plan": "pro"}'), (2, '2025-01-02T03:04:05.678+00:00', 12.5, NULL, NULL)
"#,
        ),
    );
    replicate(&server, &source).ok().lacks(event!(Assumed { .. }));
    assert_eq!(
        server.sql("SELECT at, total, raw, doc->>'plan' FROM t ORDER BY id"),
        "2025-01-02 03:04:05.123|123.456|\\x00ff|pro\n2025-01-02 03:04:05.678|12.50||"
    );
    source.engine.run("INSERT INTO t(id, at) VALUES(3, 44582400000), (4, 864000000)\n");
    replicate(&server, &source).fails(Failed, "timestamp:s, :ms");
    parking(&server, &source.engine.db, "public")
        .ok()
        .reports(event!(Assumed { assumption: Milliseconds, .. }));
    replicate(&server, &source).column_type("t.at", "timestamp:ms").ok();
    source.engine.run("CREATE TABLE new_t(at DATETIME)\nINSERT INTO new_t SELECT at FROM t\n");
    replicate(&server, &source).ok();
    assert_eq!(server.sql("SELECT min(at)::date FROM new_t"), "1970-01-11");
    assert_equal(&server, &source);

    source.engine.run("CREATE TABLE u(at DATETIME)\nINSERT INTO u VALUES('2025-01-02T03:04Z')\nALTER TABLE u ALTER COLUMN at TO said STRING\n");
    replicate(&server, &source).advises(Failed, Remedy::CheckpointAndResync);
    source.checkpoint();
    replicate(&server, &source).resync().ok();
    assert_equal(&server, &source);
}

#[test]
#[ignore = "needs a server"]
fn a_native_replica_of_format_2_keeps_its_types_and_readings() {
    let (server, source) = (Postgres::start(), Written::by(""));
    source.engine.run("CREATE TABLE other(x INT)\n");
    replicate(&server, &source).ok();
    server.sql(r#"UPDATE _mvcc_log_state SET format = 2, mapping = '{"native":true,"types":[],"indexes":false}'"#);
    source.engine.run("CREATE TABLE t(at DATETIME, total DECIMAL(6, 2))\nINSERT INTO t VALUES('2025-01-02 03:04:05.1234567', 0.1 + 0.2)\n");
    replicate(&server, &source)
        .types(ColumnTypes::native())
        .ok()
        .reports(event!(Assumed { assumption: FifteenDigits, .. }))
        .reports(event!(Assumed { assumption: AsSqliteReads, .. }))
        .took_no_snapshot();
    assert_eq!(
        server.sql("SELECT at, total, format FROM t, _mvcc_log_state"),
        "2025-01-02 03:04:05.123456|0.30|2"
    );
    source.engine.run("UPDATE t SET total = 1.005\n");
    replicate(&server, &source).fails(Failed, "the type numeric holds");
    replicate(&server, &source).column_type("t.total", "numeric").ok();
    assert_equal(&server, &source);
}
