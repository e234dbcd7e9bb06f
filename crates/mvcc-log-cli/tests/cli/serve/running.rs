use std::fs;

use mvcc_log_testkit::simulated::{Call, Checkpoint, Script};
use mvcc_log_testkit::{Contents, case};

use super::{Site, TENANTS};
use crate::common::service::{LISTEN, Service};
use crate::common::{execute, mvcc_log, query};

#[test]
fn databases_come_and_go_and_each_is_backed_up_and_replicated() {
    let site = Site::new();
    site.add("acme", 4);
    let service = Service::start(site.path(), &format!("{LISTEN}{TENANTS}"), &[]);
    service.awaits("the first", || site.is_current("acme", "replicas/acme.db"));
    let odd = "o\"dd \\";
    site.add(odd, 8);
    site.complete("acme");
    for name in ["acme", odd] {
        let replica = format!("replicas/{name}.db");
        service.awaits(name, || site.is_current(name, &replica));
        site.assert_complete(&replica);
    }
    service.awaits("no lag", || service.metric("lag_seconds", &[]) == Some(0.0));
    let rows_of = |flags: &[&str]| {
        let events = mvcc_log!["changes", site.at("tenants/acme.db")].args(flags).ok().events();
        Some(crate::common::row_events(&events).len() as f64)
    };
    let of_odd = service.metric("rows_total", &[r#"database="o\"dd \\""#]);
    assert_eq!(of_odd, rows_of(&["--snapshot"]));
    assert!(service.metric("rows_total", &[r#"database="acme""#]) > of_odd);
    for name in ["lag_bytes", "gaps_total", "errors_total", "checkpoint_hold_seconds_total"] {
        assert_eq!(service.metric(name, &[]), Some(0.0), "{name}");
    }
    assert!(service.metric("last_commit_timestamp_seconds", &["acme", "\"backup\""]) > Some(1e9));
    assert!(service.is_healthy());
    let answers = ["POST /health", "GET /", "HEAD /metrics?x", "no good request"]
        .map(|request| service.ask(request).0);
    assert_eq!(answers, [405, 404, 200, 400]);
    let status = || mvcc_log!["status", site.at("replicas/acme.db"), "--check", "--max-lag", "1m"];
    service.awaits("a report", || status().run().code == Some(0));

    fs::remove_file(site.at("tenants/acme.db")).unwrap();
    service.awaits("it to go", || service.metric("databases", &[]) == Some(1.0));
    assert!(service.is_healthy());
    service.stop();
    mvcc_log!["restore", site.at("backups/acme"), site.at("back.db")].ok();
    mvcc_log!["replicate", site.at("back.db"), site.at("again.db")].ok();
    site.assert_complete("again.db");
}

#[test]
fn a_failure_stays_with_its_part_and_is_retried() {
    let site = Site::new();
    for name in ["foreign", "sound", "blocked"] {
        site.add(name, 8);
    }
    fs::create_dir_all(site.at("replicas")).unwrap();
    fs::create_dir_all(site.at("backups")).unwrap();
    execute(&site.at("replicas/foreign.db"), "CREATE TABLE mine(x)");
    fs::write(site.at("backups/blocked"), "a file").unwrap();
    let service = Service::start(site.path(), &format!("{LISTEN}{TENANTS}"), &[]);
    service.awaits_failure("holds other data");
    service.awaits_failure("blocked: backup: ");
    service.awaits("the sound one", || site.is_current("sound", "replicas/sound.db"));
    assert_eq!(service.metric("up", &["\"sound\""]), Some(2.0));
    assert_eq!(service.metric("up", &["\"foreign\""]), Some(1.0));
    assert!(service.metric("lag_seconds", &["blocked.db"]) > Some(0.0));
    assert!(service.metric("lag_bytes", &["foreign.db"]) > Some(0.0));
    service.awaits("a retry", || service.metric("errors_total", &["foreign.db"]) > Some(1.0));

    fs::remove_file(site.at("replicas/foreign.db")).unwrap();
    fs::remove_file(site.at("backups/blocked")).unwrap();
    for name in ["foreign", "blocked"] {
        service.awaits(name, || site.is_current(name, &format!("replicas/{name}.db")));
    }
    service.awaits("health", || service.is_healthy());
    assert_eq!(service.stop().matches("holds other data").count(), 1);
}

#[test]
fn a_missing_database_is_recorded_in_its_target() {
    let site = Site::new();
    site.add("acme", 8);
    let service =
        Service::start(site.path(), &format!("{LISTEN}{}", TENANTS.replace('*', "acme")), &[]);
    let check = || mvcc_log!["status", site.at("replicas/acme.db"), "--check"].run();
    service.awaits("the replica", || site.is_current("acme", "replicas/acme.db"));
    fs::rename(site.at("tenants/acme.db"), site.at("away")).unwrap();
    service.awaits_failure("acme.db");
    service.awaits("the record", || check().stderr.contains("its last run failed"));
    fs::rename(site.at("away"), site.at("tenants/acme.db")).unwrap();
    service.awaits("health", || service.is_healthy() && check().code == Some(0));
}

#[test]
fn a_target_that_was_away_catches_up_across_a_checkpoint_with_no_snapshot() {
    let site = Site::new();
    let mut script = Script::new("CREATE TABLE t(v)");
    for rowid in 1..=2 {
        let table = mvcc_log_testkit::synthetic::TABLE;
        script.commit(&format!("INSERT INTO t VALUES({rowid})"), |commit| {
            let mut bytes = Vec::new();
            let record = mvcc_log_format::Record::encode(
                [mvcc_log_format::Value::Integer(rowid)],
                &mut bytes,
            );
            commit.upsert_row(table, mvcc_log_format::Rowid(rowid), record).unwrap();
        });
    }
    let mut engine = script.checkpoint(Checkpoint::Whole).start();
    let entry =
        format!("{LISTEN}[[database]]\npath = '{}'\nbackup = 'backup'\n", engine.db.display());
    let with = |names: &[&str]| {
        names.iter().fold(entry.clone(), |text, name| {
            format!("{text}[[database.target]]\nurl = '{name}'\n")
        })
    };
    let count = |name| query(&site.at(name), "SELECT count(*) FROM t").unwrap_or_default();
    engine.advance(1);
    let service = Service::start(site.path(), &with(&["here.db", "away.db"]), &[]);
    service.awaits("both", || count("here.db") == "1" && count("away.db") == "1");
    service.reload(&with(&["here.db"]));
    engine.advance(1);
    service.awaits("the one", || count("here.db") == "2");
    // The engine waits before its cut until the checkpoint has been seen, as it would under a command.
    engine.advance_through(Call::WalCommit);
    let list = || mvcc_log!["archive", "list", site.at("backup"), "--json"].ok().json();
    service.awaits("the checkpoint", || list()["spans"][0]["generations"] == 2);
    engine.finish();
    assert_eq!(count("away.db"), "1");

    service.reload(&with(&["here.db", "away.db"]));
    service.awaits("the other", || service.metric("rows_total", &["away.db"]) > Some(0.0));
    assert_eq!((service.metric("rows_total", &["away.db"]), &*count("away.db")), (Some(1.0), "2"));
    assert_eq!(service.metric("gaps_total", &[]), Some(0.0));
    assert_eq!(service.metric("rows_total", &["here.db"]), Some(2.0), "it was started anew");
}

#[test]
fn a_reload_with_a_mistake_changes_nothing_and_a_clash_is_refused() {
    let site = Site::new();
    site.add("acme", 4);
    let config = format!(
        "{LISTEN}{TENANTS}[[database]]\npath = 'more/*.db'\nbackup = 'backups/a{{name}}'\n"
    );
    let service = Service::start(site.path(), &config, &[]);
    service.reload("listen = 3");
    assert_eq!(service.metric("reload_failed", &[]), Some(1.0));
    site.complete("acme");
    service.awaits("the rest", || site.is_current("acme", "replicas/acme.db"));

    service.reload(&config.replace("'backups/{name}'", "'backups/{name}'\nretain = '7d'"));
    assert_eq!(service.metric("reload_failed", &[]), Some(0.0));
    fs::create_dir(site.at("more")).unwrap();
    fs::copy(&site.shop.db, site.at("more/cme.db")).unwrap();
    service.awaits_failure("used twice");
    assert_eq!(service.metric("databases", &[]), Some(1.0));
    fs::remove_file(site.at("more/cme.db")).unwrap();
    service.awaits("health", || service.is_healthy());
    service.stop();
    assert_eq!(
        mvcc_log!["archive", "list", site.at("backups/acme"), "--json"].ok().json()["breaks"],
        0
    );
}

#[test]
fn keys_and_filters_are_read_relative_to_the_file() {
    let (site, case) = (Site::new(), case("chunks", "aes256gcm"));
    case.copy_to(&site.at("tenants"));
    fs::write(site.at("app.key"), case.key().unwrap()).unwrap();
    site.add("keyless", 8);
    let config = TENANTS.replace("\n\n", "\nkey-file = '{name}.key'\n")
        + "[[database.target]]\nurl = 'none/{name}.db'\nexclude = ['*']";
    let said = Service::start(site.path(), &config, &["true"]).exits(1);
    assert!(said.contains("keyless.db is not served") && !said.contains("listening"), "{said}");
    Contents::of_sqlite(&site.at("replicas/app.db")).assert_is(&case.expected(), "decrypted");
    assert!(Contents::of_sqlite(&site.at("none/app.db")).tables.is_empty());
}

#[test]
fn a_command_keeps_its_exit_code_and_limits_and_its_last_commits_arrive() {
    let site = Site::new();
    let script = r#"test "$(ulimit -Sn)" = 200 && cp "$1" "$2" "$0/tenants" && exit 7"#;
    fs::write(site.at("serve.toml"), TENANTS).unwrap();
    let serve =
        crate::common::Invocation::limited("-Sn 200").arg("serve").arg(site.at("serve.toml"));
    serve
        .args(&["--", "bash", "-c", script])
        .arg(site.path())
        .arg(&site.shop.log)
        .arg(&site.shop.db)
        .run()
        .exits(7);
    site.assert_complete("replicas/app.db");
}

#[test]
fn threads_and_watchers_do_not_grow_with_the_databases() {
    let site = Site::new();
    (0..80).for_each(|number| site.add(&number.to_string(), 1));
    let service = Service::start(site.path(), &format!("{LISTEN}{TENANTS}"), &[]);
    service.awaits("all of them", || service.metric("lag_seconds", &[]) == Some(0.0));
    assert_eq!(service.metric("up", &[]), Some(160.0));
    let list = |what| fs::read_dir(format!("/proc/{}/{what}", service.id())).unwrap().flatten();
    let links: Vec<_> = list("fd").filter_map(|entry| entry.path().read_link().ok()).collect();
    assert_eq!(links.iter().filter(|link| link.to_string_lossy().contains("inotify")).count(), 1);
    assert!(list("task").count() < 45);
}

#[cfg(feature = "postgres")]
#[test]
fn a_server_that_hangs_holds_up_no_other_target_and_no_password_shows() {
    let (site, server) = (Site::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    (0..12).for_each(|number| site.add(&number.to_string(), 8));
    let url = format!(
        "postgres://me:hunter2@{}/db?sslmode=disable&connect_timeout=600",
        server.local_addr().unwrap()
    );
    let config =
        format!("{LISTEN}{TENANTS}[[database.target]]\nurl = '{url}'\nschema = 't{{name}}'\n");
    let service = Service::start(site.path(), &config, &[]);
    let mut hanging = Vec::new();
    server.set_nonblocking(true).unwrap();
    service.awaits("eight connections", || {
        hanging.extend(server.accept());
        hanging.len() == 8
    });
    service.awaits("the files", || service.metric("lag_seconds", &["replicas/"]) == Some(0.0));
    assert!(server.accept().is_err(), "a ninth connection");

    // The server stays bound, so that its port is nobody else's, and hangs up on everyone.
    drop(hanging);
    service.awaits("the failure", || {
        drop(server.accept());
        service.ask("GET /health").1.contains("postgres://me@")
    });
    let shown = [service.ask("GET /health").1, service.ask("GET /metrics").1, service.said()];
    assert!(!shown.concat().contains("hunter2"));
}
