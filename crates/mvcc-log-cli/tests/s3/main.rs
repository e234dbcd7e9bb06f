//! Backups of the real engine in a real S3 server. `cargo xtask services` runs these.
#![cfg(target_os = "linux")]

#[path = "../engine/backup/application.rs"]
mod application;
#[path = "../common/mod.rs"]
mod common;
mod failover;
mod other_clouds;

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use mvcc_log_testkit::proxy::{Proxy, Then};
use mvcc_log_testkit::s3::{BUCKET, Server, environment};
use mvcc_log_testkit::{Contents, Model, Setup};
use rustix::process::Signal;

use crate::application::{Application, CHECKPOINT, HASTY, STOCK, Site, TABLE, count, inserts};
use crate::common::service::Service;
use crate::common::{eventually, query};

/// A server is slow to start, so tests that overlap share one. It ends with the last of them.
fn server() -> Arc<Server> {
    static SHARED: Mutex<Weak<Server>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let server = shared.upgrade().unwrap_or_else(|| Arc::new(Server::start()));
    *shared = Arc::downgrade(&server);
    server
}

fn site(setup: Setup, prefix: &str, port: u16) -> Site {
    let archive = format!("s3://{BUCKET}/{prefix}").into();
    Site { archive, variables: environment(port), ..Site::new(setup) }
}

fn staged_segments(site: &Site) -> usize {
    let within =
        |folder: &std::path::Path| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let files = within(site.folder.path()).flat_map(|folder| within(&folder.path()));
    files.filter(|file| file.path().extension() == Some("segment".as_ref())).count()
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn every_command_takes_a_bucket() {
    let server = server();
    let site = site(Setup { cipher: Some("aegis256"), ..STOCK }, "every/command", server.port());
    let (mut application, _) = site.start();
    application.run(&format!("{HASTY}{TABLE}{}", inserts(1..=10)));
    let (early, early_contents) = (site.await_archive(), site.engine.contents());

    let replica = site.folder.path().join("replica.db");
    let mut follower = site.reading(&["changes", "--follow"]).spawn();
    let mut replicator = site.reading(&["replicate", "--follow"]).arg(&replica).spawn();
    follower.read_until(|event| event["rowid"] == 10);
    // Each round takes a segment, and these are enough for them to be merged under the followers.
    for last in (15..=200).step_by(5) {
        application.run(&inserts(last - 4..=last));
        follower.read_until(|event| event["rowid"] == last);
    }
    eventually("the replica", || {
        query(&replica, "SELECT max(id) FROM t").as_deref() == Some("200")
    });
    assert_eq!(application.finish(), "");
    follower.stop();
    replicator.stop();
    let expected = site.assert_whole();
    Model::of(&follower.events).contents().assert_is(&expected, "the follower");
    Contents::of_sqlite(&replica).assert_is(&expected, "the replica");
    site.restore(&["--until", &early]).engine.contents().assert_is(&early_contents, "early");

    let before = site.listing();
    let pruned = site.reading(&["archive", "prune", "--keep", "1", "--json"]).ok().json();
    let after = site.listing();
    assert!(pruned["removed"].as_u64() > Some(0), "{pruned}");
    assert!(after["bytes"].as_u64() < before["bytes"].as_u64(), "{before:#}{after:#}");
    let out = site.folder.path().join("out.db");
    site.reading(&["restore", "--until", &early]).arg(out).fails(5, "pruned");
    assert_eq!(site.run(&inserts([201])), "");
    site.reading(&["verify"]).ok();
    site.restore(&[]).engine.contents().assert_is(&site.engine.contents(), "after pruning");
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn checkpoints_go_on_while_the_server_is_away_and_nothing_is_lost() {
    let (server, away) = (server(), Duration::from_secs(count("MVCC_LOG_AWAY_SECONDS", 0)));
    let proxy = Proxy::counting(server.port());
    let site = site(STOCK, "away", proxy.port);
    let (mut application, _) = site.start();
    application.run(&format!("{HASTY}{TABLE}{}", inserts([0])));
    site.await_archive();
    let mut ids = 1..;
    let mut checkpoint = |application: &mut Application| {
        application.run(&(inserts(ids.next()) + CHECKPOINT));
        assert_eq!(site.engine.log().metadata().unwrap().len(), 0, "the cut failed");
    };
    let mut checkpoints = 0;
    for how in [Then::Silence, Then::Down] {
        proxy.set_away(Some(how));
        let since = Instant::now();
        (0..40).for_each(|_| checkpoint(&mut application));
        checkpoints += 40;
        while since.elapsed() < away / 2 {
            checkpoint(&mut application);
            application.run(".sleep 200\n");
            checkpoints += 1;
        }
    }
    eventually("a warning", || application.errors().contains("warning"));
    let staged = staged_segments(&site);
    assert!(
        0 < staged && staged < checkpoints / 2,
        "{staged} segments wait for {checkpoints} checkpoints"
    );
    proxy.set_away(None);
    application.run(&inserts([-1]));
    site.await_archive();

    // What is staged outlasts a kill.
    proxy.set_away(Some(Then::Down));
    (0..5).for_each(|_| checkpoint(&mut application));
    application.signal(Signal::KILL);
    application.end();
    proxy.set_away(None);
    assert_eq!(site.run(&inserts([-2])), "");
    println!("{} commits", site.assert_whole().tables["t"].len());
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn lost_answers_neither_lose_nor_double_a_commit() {
    let server = server();
    let proxy = Proxy::start(server.port(), "PUT /", 2, Then::Again);
    let mut site = site(STOCK, "lost", proxy.port);
    let (mut application, _) = site.start();
    application.run(&format!("{HASTY}{TABLE}"));
    for last in (5..=200).step_by(5) {
        application.run(&inserts(last - 4..=last));
        site.await_archive();
    }
    let errors = application.finish();
    assert!(proxy.cuts() > 10 && !errors.contains("another backup"), "{} {errors}", proxy.cuts());
    site.variables = server.environment();
    assert_eq!(site.assert_whole().tables["t"].len(), 200);
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn a_newcomer_is_refused_and_a_writer_that_was_cut_off_gives_way() {
    let server = server();
    let proxy = Proxy::counting(server.port());
    let first = site(STOCK, "rivals", proxy.port);
    first.run(&format!("{TABLE}{}", inserts([0])));
    // It runs on another machine, which was restored from the same archive.
    let second = Site {
        archive: first.archive.clone(),
        variables: server.environment(),
        ..first.restore(&[])
    };
    let engine = first.engine.command("run");
    let mut backup = first.backup().args(&["--lease", "3s", "--"]).arg(engine.get_program()).0;
    let mut application = Application::start(backup.args(engine.get_args()));
    application.run("");
    let holder = format!(
        "another backup writes to this archive: process {}",
        application.id().as_raw_nonzero()
    );
    assert_eq!(second.backup().args(&["--", "echo", "started"]).fails(1, &holder).text(), "");

    proxy.set_away(Some(Then::Down));
    application.run(&format!("{}{CHECKPOINT}", inserts([-1])));
    second.run(&inserts([1]));
    proxy.set_away(None);
    eventually("the first to give up", || application.has_ended());
    let (status, errors) = application.end();
    let is_named = errors.contains("taken this archive over") && errors.contains("-staging-");
    assert!(status.code() == Some(1) && is_named, "{status}: {errors}");
    first.backup().fails(5, "unsent-");
    assert_eq!(second.run(&inserts([2])), "");
    assert!(!second.assert_whole().tables["t"].contains_key(&-1));

    let (before, other) = (second.listing(), site(STOCK, "rivals", server.port()));
    other.engine.run(&format!("{TABLE}{}", inserts([5])));
    other.backup().fails(5, "another database");
    assert_eq!(second.listing(), before);
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn the_machine_that_wrote_last_starts_and_checkpoints_while_the_server_is_away() {
    let server = server();
    let proxy = Proxy::counting(server.port());
    let site = site(Setup { cipher: Some("aegis256"), ..STOCK }, "restart", proxy.port);
    site.run(&format!("{TABLE}{}{CHECKPOINT}{}", inserts([0]), inserts([1])));
    proxy.set_away(Some(Then::Down));
    let (mut application, _) = site.start();
    application.run(&format!("{}{CHECKPOINT}", inserts([2])));
    assert_eq!(site.engine.log().metadata().unwrap().len(), 0, "the checkpoint was refused");
    proxy.set_away(None);
    application.finish();
    assert_eq!(site.assert_whole().tables["t"].len(), 3);
}

/// How many requests wrote, listed, and read more than whether an object is there.
fn dear_requests(proxy: &Proxy) -> [usize; 3] {
    let mut requests = proxy.take_requests();
    println!("{requests:#?}");
    // The lease and the checks cost by time, and not by commit.
    requests
        .retain(|head| !["/pulse-", "/lease-", "/suspect"].iter().any(|name| head.contains(name)));
    let is_read = |head: &str| {
        head.starts_with("GET") && !head.contains("list-type") && !head.contains("bytes=0-0")
    };
    let kinds: [&dyn Fn(&str) -> bool; 3] =
        [&|head| head.starts_with("PUT"), &|head| head.contains("list-type"), &is_read];
    kinds.map(|is_it| requests.iter().filter(|head| is_it(head)).count())
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn a_served_commit_costs_one_write_and_its_target_costs_nothing() {
    let server = server();
    let proxy = Proxy::counting(server.port());
    let site = site(STOCK, "served", proxy.port);
    site.engine.run(&format!("{TABLE}{}", inserts([0])));
    let (folder, replica) = (site.folder.path(), site.folder.path().join("replica.db"));
    let config = format!(
        "[[database]]\npath = 'app.db'\nbackup = '{}'\n[[database.target]]\nurl = 'replica.db'",
        site.archive.display()
    );
    std::fs::write(folder.join("serve.toml"), config).unwrap();
    let service = Service::of(site.ours(&["serve"]).arg(folder.join("serve.toml")), folder);
    let awaits = |id: i64| {
        let has_it = || query(&replica, "SELECT max(id) FROM t") == Some(id.to_string());
        service.awaits("the row", has_it);
    };
    awaits(0);
    let commit = |id| {
        site.engine.run(&inserts([id]));
        awaits(id);
    };
    // What a backup notes as it starts may take a write of its own, at the latest with this commit.
    commit(1);
    proxy.take_requests();
    (2..=11).for_each(commit);
    assert_eq!(dear_requests(&proxy), [10, 0, 0]);
    service.stop();
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn a_long_interval_gathers_commits_and_checkpoints_into_one_write() {
    let server = server();
    let proxy = Proxy::counting(server.port());
    let mut site = site(STOCK, "interval", proxy.port);
    site.run(&format!("{TABLE}{}", inserts([0])));
    proxy.take_requests();
    let engine = site.engine.command("run");
    let mut backup = site.backup().args(&["--interval", "1h", "--"]).arg(engine.get_program()).0;
    let mut application = Application::start(backup.args(engine.get_args()));
    (1..=10).for_each(|id| application.send(&(inserts([id]) + CHECKPOINT)));
    assert_eq!(application.finish(), "");
    // The first save goes at once, and the last segment has only the time.
    let [writes, ..] = dear_requests(&proxy);
    assert!(writes <= 4, "{writes}");
    site.variables = server.environment();
    assert_eq!(site.assert_whole().tables["t"].len(), 11);
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn a_lookup_takes_few_requests_and_a_bad_catalog_changes_no_answer() {
    let server = server();
    let proxy = Proxy::counting(server.port());
    let (site, local) = (site(STOCK, "lookup", proxy.port), Site::new(STOCK));
    let rows = "INSERT INTO t SELECT value, randomblob(100000) FROM generate_series(1, 1200)\n";
    site.engine.run(&format!("{TABLE}{rows}{CHECKPOINT}"));
    site.backup().ok();
    let look_up = |site: &Site| {
        site.reading(&["query"]).arg("SELECT length(v) FROM t WHERE id = 700").ok().prints("100000")
    };
    proxy.take_requests();
    look_up(&site);
    let requests = proxy.take_requests();
    assert!(requests.len() < 20 && site.listing()["objects"].as_u64() > Some(25), "{requests:#?}");

    site.reading(&["archive", "copy"]).arg(&local.archive).ok();
    assert!(local.archive.join("catalog").exists());
    std::fs::write(local.archive.join("catalog"), "lost").unwrap();
    look_up(&local);
    local.reading(&["verify"]).ok();
}
