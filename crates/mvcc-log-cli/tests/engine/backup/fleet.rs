//! A fleet that comes back from its archives.

use std::fs;
use std::path::Path;

use mvcc_log_testkit::Engine;
use rustix::process::Signal;

use super::application::{Application, STOCK, TABLE, inserts};
use crate::common::{Invocation, eventually, mvcc_log};

const NAMES: [&str; 3] = ["acme", "b.v", "zoë"];

fn tenant(host: &Path, name: &str) -> Engine {
    Engine::new(&host.join("tenants").join(name), STOCK)
}

fn serve(host: &Path, keys: &str) -> Invocation {
    fs::create_dir_all(host).unwrap();
    let file = host.join("serve.toml");
    fs::write(&file, format!("[[database]]\npath = 'tenants/{{name}}/app.db'\nbackup = '../backups/t-{{name}}'\n{keys}")).unwrap();
    mvcc_log!["serve", file, "--"]
}

fn on_tenant(host: &Path, name: &str, keys: &str) -> Application {
    let engine = tenant(host, name).command("run");
    Application::start(serve(host, keys).arg(engine.get_program()).0.args(engine.get_args()))
}

/// A folder with the host `old`, and its `backups`.
fn fleet() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("old");
    for (id, name) in (1..).zip(NAMES) {
        fs::create_dir_all(old.join("tenants").join(name)).unwrap();
        tenant(&old, name).run(&format!("{TABLE}{}", inserts([id])));
    }
    serve(&old, "").arg("true").ok();
    folder
}

#[test]
#[ignore = "needs the engine"]
fn missing_tenants_are_restored_or_keep_the_command_from_starting() {
    let folder = fleet();
    let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
    let refused = serve(&new, "").args(&["echo", "started"]).fails(5, "restore = true");
    assert_eq!(refused.says("2 other databases").text(), "");
    serve(&new, "restore = true").arg("true").ok().says("restored 3 databases").says("serving 3");
    for name in NAMES {
        tenant(&new, name).contents().assert_is(&tenant(&old, name).contents(), name);
    }
    fs::write(
        new.join("serve.toml"),
        "[[database]]\npath = '*/*.db'\nbackup = 'b/{name}'\nrestore = true",
    )
    .unwrap();
    mvcc_log!["serve", new.join("serve.toml")].fails(2, "where its database belongs");
}

#[test]
#[ignore = "needs the engine"]
fn a_prefix_is_listed_and_verified_with_a_line_for_each() {
    let folder = fleet();
    let backups = folder.path().join("backups");
    let lines = mvcc_log!["archive", "list", backups, "--json"].ok().events();
    let expected = NAMES.map(|name| backups.join(format!("t-{name}")).display().to_string());
    assert_eq!(
        Vec::from_iter(lines.iter().map(|line| line["archive"].as_str().unwrap())),
        expected
    );
    assert_eq!(mvcc_log!["verify", backups].ok().text().matches(": ok: ").count(), 3);

    let files = fs::read_dir(&expected[0]).unwrap().map(|file| file.unwrap().path());
    files
        .filter(|path| path.extension() == Some("segment".as_ref()))
        .for_each(|path| fs::write(path, "lost").unwrap());
    let failed = mvcc_log!["verify", backups].fails(3, "1 of 3 archives failed").says("t-acme");
    assert_eq!(failed.text().matches(": ok: ").count(), 2);
}

#[test]
#[ignore = "needs the engine"]
fn a_standby_takes_a_whole_fleet_over_with_a_tenant_that_came_late() {
    const KEYS: &str = "standby = true\ndurable = true\ninterval = '1h'";
    let folder = fleet();
    let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
    fs::create_dir(old.join("tenants/late")).unwrap();
    let mut primary = on_tenant(&old, "late", KEYS);
    primary.run("");
    let mut standby = on_tenant(&new, "late", KEYS);
    standby.awaits("standing by");
    eventually("the tenants", || NAMES.iter().all(|name| tenant(&new, name).db.exists()));
    primary.run(&format!("{TABLE}{}", inserts([7])));
    primary.signal(Signal::KILL);
    primary.end();
    standby.run(&inserts([8]));
    assert!(standby.finish().contains("serving 4"));
    assert_eq!(tenant(&new, "late").contents().tables["t"].len(), 2);
}
