//! `serve -- COMMAND` over several engines that create their databases, and checkpoint all the time.

use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use mvcc_log_testkit::{Contents, Engine, Setup};

use crate::common::service::Service;
use crate::common::{mvcc_log, query, row_events};

const TENANTS: usize = 4;
const COMMITS: usize = 150;

#[test]
#[ignore = "needs the engine"]
fn held_tenants_have_every_commit_in_their_backups_and_replicas() {
    let folder = tempfile::tempdir().unwrap();
    let at = |path: &str| folder.path().join(path);
    let inserts: String = (0..COMMITS)
        .map(|id| format!("INSERT INTO t VALUES({id}, hex(randomblob(100)))\n"))
        .collect();
    let setup = "PRAGMA synchronous = OFF\nPRAGMA mvcc_checkpoint_threshold = 4000\nCREATE TABLE t(id INTEGER PRIMARY KEY, v)\n";
    fs::write(at("script"), format!("{setup}{inserts}")).unwrap();
    let config = "[[database]]\npath = 'tenants/*.db'\nbackup = 'backups/{name}'\n[[database.target]]\nurl = 'replicas/{name}.db'";
    let application = format!(
        r#"cd "$1"; mkdir tenants; for n in $(seq {TENANTS}); do "$0" run tenants/$n.db --plain < script & done; wait"#
    );
    let driver = Engine::driver();
    let command = [
        "sh",
        "-c",
        &application,
        driver.get_program().to_str().unwrap(),
        folder.path().to_str().unwrap(),
    ];
    let said = Service::start(folder.path(), config, &command).exits(0);
    assert!(!said.contains("break") && !said.contains("gap"), "{said}");
    for name in 1..=TENANTS {
        let archive = at(&format!("backups/{name}"));
        let listing = mvcc_log!["archive", "list", archive, "--json"].ok().json();
        assert!(
            listing["breaks"] == 0 && listing["spans"][0]["generations"].as_u64() > Some(5),
            "{listing}"
        );
        assert_eq!(row_events(&mvcc_log!["changes", archive].ok().events()).len(), COMMITS);
        let engine = Engine { db: at(&format!("tenants/{name}.db")), setup: Setup::default() };
        Contents::of_sqlite(&at(&format!("replicas/{name}.db")))
            .assert_is(&engine.contents(), "the replica");
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_log_is_kept_while_its_archive_cannot_be_opened() {
    let folder = tempfile::tempdir().unwrap();
    let (at, engine) =
        (|path: &str| folder.path().join(path), Engine::new(folder.path(), Setup::default()));
    engine.run("CREATE TABLE t(v)\n");
    fs::write(at("script"), "INSERT INTO t VALUES(1)\nPRAGMA wal_checkpoint(TRUNCATE)\n".repeat(3))
        .unwrap();
    fs::write(at("backups"), "a file in the folder's place").unwrap();
    let config = "[[database]]\npath = 'app.db'\nbackup = 'backups/app'";
    let (driver, application) =
        (Engine::driver(), r#"cd "$1"; "$0" run app.db --keep-going < script; true"#);
    let command = [
        "sh",
        "-c",
        application,
        driver.get_program().to_str().unwrap(),
        folder.path().to_str().unwrap(),
    ];
    let said = Service::start(folder.path(), config, &command).exits(1);
    assert!(said.contains("app: backup: "), "{said}");

    fs::remove_file(at("backups")).unwrap();
    Service::start(folder.path(), config, &["true"]).exits(0);
    assert_eq!(row_events(&mvcc_log!["changes", at("backups/app")].ok().events()).len(), 3);
}

#[test]
#[ignore = "needs the engine"]
fn a_replica_drops_the_commits_that_the_engine_has_lost_to_damage() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, replica) =
        (Engine::new(folder.path(), Setup::default()), folder.path().join("replica.db"));
    let inserts: String = (0..10).map(|n| format!("INSERT INTO t VALUES({n})\n")).collect();
    engine.run(&format!("CREATE TABLE t(v)\n{inserts}"));
    let service = Service::start(folder.path(), WITH_REPLICA, &[]);
    let has = |value| has_row(folder.path(), value);
    service.awaits("the replica", || has(9));

    let log = fs::read(engine.log()).unwrap();
    let at = log.len() * 2 / 3;
    let mut file = fs::File::options().write(true).open(engine.log()).unwrap();
    file.seek(SeekFrom::Start(at as u64)).and_then(|_| file.write_all(&[log[at] ^ 1])).unwrap();
    // This frame takes the bad one's place, and the stale ones after it still look like damage.
    engine.run("INSERT INTO t VALUES(77)\n");
    service.awaits("the new timeline", || has(77));
    assert!(!has(9));
    Contents::of_sqlite(&replica).assert_is(&engine.contents(), "the replica");
}

const WITH_REPLICA: &str =
    "[[database]]\npath = 'app.db'\nbackup = 'backups'\n[[database.target]]\nurl = 'replica.db'";

/// A service over an engine whose one row is only in its log, once the replica has that row.
fn serving_one_row(folder: &Path, config: &str) -> (Engine, Service) {
    let engine = Engine::new(folder, Setup::default());
    engine.run("CREATE TABLE t(v, ssn)\nPRAGMA wal_checkpoint(TRUNCATE)\nINSERT INTO t VALUES(1, 'hush')\n");
    let service = Service::start(folder, config, &[]);
    service.awaits("the replica", || has_row(folder, 1));
    (engine, service)
}

fn has_row(folder: &Path, value: u32) -> bool {
    query(&folder.join("replica.db"), &format!("SELECT 'it' FROM t WHERE v = {value}")).is_some()
}

#[test]
#[ignore = "needs the engine"]
fn a_log_that_is_removed_or_replaced_does_not_become_the_newest_state() {
    for cause in ["it was removed", "another log was put in its place"] {
        let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (engine, service) = serving_one_row(folder.path(), WITH_REPLICA);
        if cause == "it was removed" {
            fs::remove_file(engine.log()).unwrap();
        } else {
            let other = Engine::new(elsewhere.path(), Setup::default());
            other.run("CREATE TABLE t(v, ssn)\nPRAGMA wal_checkpoint(TRUNCATE)\nINSERT INTO t VALUES(2, 0)\n");
            let log = fs::File::options().write(true).open(other.log()).unwrap();
            log.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
            fs::rename(other.log(), engine.log()).unwrap();
        }
        service.awaits("the refusal", || service.said().contains(cause));
        let newest = mvcc_log!["query", folder.path().join("backups"), "SELECT ssn FROM t"];
        newest.ok().prints("hush");
        assert!(has_row(folder.path(), 1) && !has_row(folder.path(), 2));
    }
}

#[test]
#[ignore = "needs the engine"]
fn an_emptied_archive_is_stored_anew_and_one_that_is_gone_is_reported() {
    let folder = tempfile::tempdir().unwrap();
    let (_engine, service) = serving_one_row(folder.path(), WITH_REPLICA);
    let (archive, restored) = (folder.path().join("backups"), folder.path().join("restored.db"));
    // The lock goes last, since the backup looks at the archive when it misses that.
    let mut files = Vec::from_iter(fs::read_dir(&archive).unwrap().map(|it| it.unwrap().path()));
    files.sort_by_key(|path| path.to_string_lossy().ends_with("lock"));
    files.iter().for_each(|path| fs::remove_file(path).unwrap());
    service.awaits("a new base", || {
        mvcc_log!["restore", archive, restored].run();
        restored.exists()
    });
    fs::rename(&archive, folder.path().join("moved")).unwrap();
    service.awaits("the report", || service.said().contains("the archive's folder is gone"));
    assert!(!archive.exists());
}

#[test]
#[ignore = "needs the engine"]
fn a_deleted_replica_is_rebuilt_without_a_hidden_column_that_was_renamed() {
    let folder = tempfile::tempdir().unwrap();
    let config = format!("{WITH_REPLICA}\nexclude-column = ['t.ssn']");
    let (engine, service) = serving_one_row(folder.path(), &config);
    let replica = folder.path().join("replica.db");
    engine.run("ALTER TABLE t RENAME COLUMN ssn TO former\nINSERT INTO t VALUES(2, 'hush')\n");
    service.awaits("the rename", || has_row(folder.path(), 2));
    engine.run("PRAGMA wal_checkpoint(TRUNCATE)\nINSERT INTO t VALUES(3, 'hush')\n");
    service.awaits("the checkpoint", || has_row(folder.path(), 3));
    for suffix in ["-wal", "-shm", ""] {
        let _ = fs::remove_file(folder.path().join(format!("replica.db{suffix}")));
    }
    engine.run("INSERT INTO t VALUES(4, 'hush')\n");
    service.awaits("the new replica", || has_row(folder.path(), 4));
    assert_eq!(
        query(&replica, "SELECT group_concat(name) FROM pragma_table_info('t')").unwrap(),
        "v"
    );
}
