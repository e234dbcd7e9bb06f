//! Going back, as a user sees it.

use mvcc_log_testkit::Contents;

use super::application::{CHECKPOINT, STOCK, Site, TABLE, inserts};

#[test]
#[ignore = "needs the engine"]
fn a_replica_of_the_abandoned_side_is_never_called_equal_and_is_brought_over() {
    // With a checkpoint after each, both sides end at one boundary with an empty log.
    for after in ["", CHECKPOINT] {
        let site = Site::new(STOCK);
        let replica = site.folder.path().join("replica.db");
        site.run(&format!("{TABLE}{}", inserts(1..=2)));
        site.run(&format!("DELETE FROM t\n{after}"));
        site.reading(&["replicate"]).arg(&replica).ok();
        let events = site.reading(&["changes"]).ok().events();
        let mistake = events.iter().rfind(|event| event["op"] == "commit").unwrap()["position"]
            .as_str()
            .unwrap();
        site.reading(&["restore", "--force", "--before", mistake]).arg(&site.engine.db).ok();
        assert!(site.run(&format!("DELETE FROM t WHERE id = 1\n{after}")).contains("fork"));

        for source in [&site.archive, &site.engine.db] {
            let status =
                site.ours(&["status", "--json"]).arg(&replica).arg("--source").arg(source).run();
            assert!(
                status.code != Some(0) || status.json()["lag"]["transactions"] != 0,
                "{}",
                status.text()
            );
            assert_ne!(
                site.ours(&["diff"]).arg(source).arg(&replica).run().code,
                Some(0),
                "{source:?}"
            );
        }
        site.reading(&["replicate"]).arg(&replica).ok();
        Contents::of_sqlite(&replica).assert_is(&site.engine.contents(), "the replica");
        assert!(site.restore(&["--until", mistake]).engine.contents().tables["t"].is_empty());
        site.reading(&["archive", "list"])
            .ok()
            .prints("fork: timeline 2 leaves timeline 1")
            .prints("0 breaks, 1 fork");
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_stale_host_does_not_start_its_command_and_force_keeps_what_only_it_has() {
    let stale = Site::new(STOCK);
    stale.run(&format!("{TABLE}{}", inserts([1])));
    let current = Site { archive: stale.archive.clone(), ..stale.restore(&[]) };
    current.run(&inserts([2]));
    stale.engine.run(&inserts([3]));
    let config = stale.folder.path().join("serve.toml");
    std::fs::write(&config, "[[database]]\npath = 'app.db'\nbackup = 'archive'").unwrap();
    for (command, code) in [(stale.backup(), 5), (stale.ours(&["serve"]).arg(&config), 1)] {
        assert_eq!(
            command.args(&["--", "echo", "started"]).fails(code, "is behind the archive").text(),
            ""
        );
    }
    let report = stale
        .reading(&["restore", "--force", "--json"])
        .arg(&stale.engine.db)
        .ok()
        .says("are kept in")
        .json();
    let kept = mvcc_log_testkit::Engine::new(report["kept"].as_str().unwrap().as_ref(), STOCK);
    assert!(kept.contents().tables["t"].contains_key(&3));
    assert_eq!(stale.run(&inserts([4])), "");
    assert_eq!(Vec::from_iter(stale.assert_whole().tables["t"].keys().copied()), [1, 2, 4]);
}

#[test]
#[ignore = "needs the engine"]
fn a_single_writer_does_not_lead_across_a_fork_at_the_same_boundary() {
    let site = Site::new(STOCK);
    site.run(&format!("{TABLE}{}", inserts(1..=2)));
    site.run(&format!("DELETE FROM t\n{CHECKPOINT}"));
    let events = site.reading(&["changes"]).ok().events();
    let mistake = events.last().unwrap()["position"].as_str().unwrap();
    site.reading(&["restore", "--force", "--before", mistake]).arg(&site.engine.db).ok();
    site.run(&format!("DELETE FROM t WHERE id = 1\n{CHECKPOINT}{}", inserts([3])));
    let resumed =
        site.ours(&["changes", "--single-writer", "--from", mistake]).arg(&site.engine.db);
    assert_eq!(resumed.fails(5, "a restore has set the database back").text(), "");
}

#[test]
#[ignore = "needs the engine"]
fn a_run_in_which_the_database_goes_to_wal_mode_has_all_its_rows() {
    let site = Site::new(STOCK);
    site.run(&format!("{TABLE}{}", inserts([1])));
    let run = site.engine.command("run");
    let backup = site.backup().arg("--").arg(run.get_program());
    let backup = run.get_args().fold(backup, crate::common::Invocation::arg).arg("--plain");
    let script = format!("{}PRAGMA journal_mode = wal\n{}", inserts([2]), inserts([3]));
    let errors = backup.with_input(script.as_bytes()).exits(0).stderr;
    assert!(errors.lines().count() == 1 && errors.contains("was switched"), "{errors}");
    assert!(site.restore(&[]).rows().unwrap().tables["t"].keys().copied().eq(1..=3));
}
