//! `serve -- COMMAND` over several engines that create their databases, and checkpoint all the time.

use std::fs;
use std::io::{Seek, SeekFrom, Write};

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
    let config = "[[database]]\npath = 'app.db'\nbackup = 'backups'\n[[database.target]]\nurl = 'replica.db'";
    let service = Service::start(folder.path(), config, &[]);
    let has = |value| query(&replica, &format!("SELECT 'it' FROM t WHERE v = {value}")).is_some();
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
