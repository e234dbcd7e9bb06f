//! The engine and Turso's sync engine read what our writer wrote.

use mvcc_log_cdc::Cipher;
use mvcc_log_testkit::{Engine, Setup, corpus};

use crate::common::mvcc_log;

#[test]
#[ignore = "needs the engine"]
fn the_engine_recovers_every_converted_fixture_in_every_cipher() {
    for case in corpus() {
        let folder = tempfile::tempdir().unwrap();
        let cipher = case.variant.parse().ok().map(Cipher::name);
        let engine = Engine::new(folder.path(), Setup { plain: false, cipher });
        case.copy_to(folder.path());
        mvcc_log!["convert", case.db(), engine.log(), "--force"].key(case.key()).ok();
        engine.contents().assert_is(&case.expected(), &case);
        if cipher.is_none() {
            let decoded = Engine::driver().arg("decode").arg(engine.log()).output().unwrap();
            assert!(
                decoded.status.success(),
                "{case}: {}",
                String::from_utf8_lossy(&decoded.stderr)
            );
        }
    }
}

#[test]
#[ignore = "needs the engine"]
fn checkpointed_databases_are_read_at_both_ends_of_the_page_sizes_and_encrypted() {
    for (page_size, cipher) in
        [(512, None), (65536, None), (4096, Some("aegis256")), (4096, Some("aes128gcm"))]
    {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::new(folder.path(), Setup { plain: true, cipher });
        if cipher.is_none() {
            crate::common::execute(
                &engine.db,
                &format!(
                    "PRAGMA page_size = {page_size}; CREATE TABLE older(x); INSERT INTO older VALUES(1)"
                ),
            );
        }
        engine.run("CREATE TABLE t(k TEXT PRIMARY KEY, v)\nINSERT INTO t SELECT value, zeroblob(value * 9) FROM generate_series(1, 400)\nPRAGMA wal_checkpoint(TRUNCATE)\nDELETE FROM t WHERE k > '8'\n");
        let events =
            mvcc_log!["changes", engine.db, "--snapshot"].key(engine.setup.key()).ok().events();
        mvcc_log_testkit::Model::of(&events).contents().assert_is(&engine.contents(), page_size);
    }
}

#[test]
#[ignore = "needs the engine"]
fn the_sync_engine_takes_a_table_in_a_dropped_views_schema_row() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, out) = (Engine::new(folder.path(), Setup::default()), folder.path().join("out"));
    engine.run("CREATE VIEW v AS SELECT 1\nPRAGMA wal_checkpoint(TRUNCATE)\n-- restart\nBEGIN\nDROP VIEW v\nCREATE TABLE t(a)\nCOMMIT\nCREATE TABLE u(a)\nDROP TABLE t\n");
    mvcc_log!["convert", engine.db, out].ok();
    let decodes = |log| Engine::driver().arg("decode").arg(log).output().unwrap().status.success();
    assert!(decodes(out.clone()) && !decodes(engine.log()), "it refuses the engine's own log");
    let expected = engine.contents();
    std::fs::rename(out, engine.log()).unwrap();
    engine.contents().assert_is(&expected, "converted");
}
