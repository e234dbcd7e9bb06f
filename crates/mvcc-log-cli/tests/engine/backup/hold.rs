//! The hold, for commands that are harder to see into.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::application::{Application, CHECKPOINT, HASTY, STOCK, Site, TABLE, inserts};
use crate::common::{Invocation, eventually};

/// Runs a hasty script under `serve`, with these words before `serve` and before the engine.
fn serve_through(site: &Site, outer: &[&str], inner: &[&str], db: &str) {
    let config = site.folder.path().join("serve.toml");
    fs::write(&config, "[[database]]\npath = 'app.db'\nbackup = 'archive'").unwrap();
    let engine = site.folder.path().join("engine");
    fs::copy(site.engine.command("run").get_program(), &engine).unwrap();
    let mut command = Command::new("env");
    command.args(outer).args([env!("CARGO_BIN_EXE_mvcc-log"), "serve"]).arg(config).arg("--");
    command.args(inner).arg(engine).args(["run", db, "--plain"]).current_dir(site.folder.path());
    let mut application = Application::start(&mut Invocation::of(command).0);
    application.run(&format!("{HASTY}{}", inserts(1..=300)));
    application.finish();
    assert_eq!(site.assert_whole().tables["t"].len(), 300);
}

#[test]
#[ignore = "needs the engine"]
fn a_command_that_becomes_another_user_is_held() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can become another user");
    }
    let site = Site::new(STOCK);
    site.run(TABLE);
    for file in [site.folder.path(), &site.engine.db, &site.engine.log(), &site.wal()] {
        fs::set_permissions(file, PermissionsExt::from_mode(0o777)).unwrap();
    }
    // Without that capability, as in a container, root cannot see such a child's descriptors.
    let nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    serve_through(&site, &["setpriv", "--bounding-set=-sys_ptrace"], &nobody, "app.db");
}

#[test]
#[ignore = "needs the engine"]
fn a_command_with_mounts_of_its_own_is_held() {
    let namespace = ["unshare", "--user", "--map-root-user", "--mount"];
    if !Command::new("env").args(namespace).arg("true").status().unwrap().success() {
        return eprintln!("skipped: this machine allows no namespaces");
    }
    let site = Site::new(STOCK);
    site.run(TABLE);
    fs::create_dir(site.folder.path().join("inside")).unwrap();
    let mount = ["sh", "-c", r#"mount --bind . inside && exec "$@""#, "sh"];
    serve_through(&site, &[], &[namespace, mount].concat(), "inside/app.db");
}

#[test]
#[ignore = "needs the engine"]
fn passive_checkpoints_are_held_beside_a_reader_and_beside_writers() {
    let site = Site::new(STOCK);
    site.run(&format!("{TABLE}CREATE TABLE load(id INTEGER PRIMARY KEY, v)\n{CHECKPOINT}"));
    let under_backup = |verb: &str, options: &str| {
        let engine = site.engine.command(verb);
        let mut backup = site.backup().arg("--").arg(engine.get_program()).0;
        Application::start(backup.args(engine.get_args()).arg("--passive").args(options.split(' ')))
    };
    // While a reader pins the WAL, checkpoints add to it, and only their cuts are held.
    let mut application = under_backup("run", "--plain");
    application.send("PRAGMA synchronous = OFF\n.conn reader\nBEGIN CONCURRENT\nSELECT count(*) FROM t\n.conn writer\n");
    (0..30).for_each(|round| {
        application.send(&(inserts(round * 3..round * 3 + 3) + "PRAGMA wal_checkpoint(PASSIVE)\n"))
    });
    assert_eq!(application.finish(), "");
    let errors = under_backup("load", "--threads 3 --commits 150 --padding 60000").finish();
    assert!(!errors.contains("break"), "{errors}");
    assert!(site.listing()["generations"].as_u64() > Some(32));
    let events = site.reading(&["changes"]).ok().events();
    assert_eq!(
        events.iter().filter(|event| event["table"] == "load" && event["rowid"].is_i64()).count(),
        450
    );
    site.reading(&["verify"]).ok();
}

#[test]
#[ignore = "needs the engine"]
fn a_checkpoint_from_outside_the_command_is_reported_at_once() {
    let site = Site::new(STOCK);
    site.run(TABLE);
    let mut application = Application::start(&mut site.backup().args(&["--", "cat"]).0);
    application.send("[\"done\"]\n");
    application.run("");
    // A checkpoint from before the backup's first look is a break instead.
    site.engine.run(&inserts([0]));
    site.await_archive();
    site.engine.run(&(inserts([1]) + CHECKPOINT));
    eventually("a warning", || application.errors().contains("a checkpoint was not held"));
}
