//! `backup -- COMMAND` misses nothing.

use std::os::unix::process::ExitStatusExt;

use mvcc_log_testkit::{Model, Setup};
use rustix::process::Signal;

use super::application::{Application, CHECKPOINT, HASTY, STOCK, Site, TABLE, count, inserts};
use crate::common::{eventually, execute};

fn generations(site: &Site) -> u64 {
    site.listing()["generations"].as_u64().unwrap()
}

#[test]
#[ignore = "needs the engine"]
fn hasty_checkpoints_among_four_writers_leave_no_break() {
    let (site, wanted) = (Site::new(STOCK), count("MVCC_LOG_CHECKPOINTS", 60));
    let (mut application, _) = site.start();
    application.run(TABLE);
    (0..4).for_each(|writer| application.run(&format!(".conn {writer}\n{HASTY}")));
    let (mut rng, mut last) = (fastrand::Rng::with_seed(1), 0);
    // Four open transactions pass the threshold together, and the last to commit is free to checkpoint.
    for _ in 0..wanted {
        let (mut script, mut writers) = (String::new(), [0, 1, 2, 3]);
        for writer in writers {
            script +=
                &format!(".conn {writer}\nBEGIN CONCURRENT\n{}", inserts([last + 1, last + 2]));
            last += 2;
        }
        rng.shuffle(&mut writers);
        script.extend(writers.map(|writer| format!(".conn {writer}\nCOMMIT\n")));
        application.run(&script);
    }
    assert_eq!(application.finish(), "");
    assert_eq!(site.assert_whole().tables["t"].len() as i64, last);
    let generations = generations(&site);
    println!("{generations} generations, {} commits", last / 2);
    assert!(generations > wanted, "only {generations} generations");
}

#[test]
#[ignore = "needs the engine"]
fn each_commit_of_four_threads_is_there_once() {
    let site = Site::new(STOCK);
    site.run("CREATE TABLE load(id INTEGER PRIMARY KEY, padding)\n");
    let mut load = site.engine.command("load");
    load.args(["--threads", "4", "--commits", "15", "--padding", "300000"]);
    let backup = site.backup().arg("--").arg(load.get_program());
    assert_eq!(load.get_args().fold(backup, |backup, word| backup.arg(word)).ok().stderr, "");
    assert_eq!(site.assert_whole().tables["load"].len(), 60);
}

#[test]
#[ignore = "needs the engine"]
fn a_database_that_does_not_exist_yet_has_its_very_first_commit() {
    for cipher in [None, Some("aegis256")] {
        let site = Site::new(Setup { cipher, ..STOCK });
        assert_eq!(site.run(&format!("{HASTY}{TABLE}{}", inserts(1..=30))), "");
        site.assert_whole();
        let first = &Model::of(&site.reading(&["changes"]).ok().events()).positions[0];
        assert!(site.restore(&["--until", first]).engine.contents().tables["t"].is_empty());
        assert!(site.restore(&["--before", first]).engine.contents().tables.is_empty());
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_database_that_is_switched_to_mvcc_mode_has_every_commit_after_that() {
    for mode in ["DELETE", "WAL"] {
        let site = Site::new(STOCK);
        let first_rows = format!("PRAGMA journal_mode = {mode};{TABLE};INSERT INTO t VALUES(0, 0)");
        execute(&site.engine.db, &first_rows);
        let errors = site.run(&format!("{HASTY}{}", inserts(1..=30)));
        // The engine takes a rollback journal through WAL mode, which the backup may or may not see.
        assert!(errors.lines().all(|line| line.contains("was switched")), "{mode}: {errors}");
        assert_eq!(site.listing()["breaks"], errors.lines().count());
        assert!(errors.lines().count() <= 1, "{mode}: {errors}");
        let events = site.reading(&["changes", "--on-gap", "snapshot"]).ok().events();
        Model::of(&events).contents().assert_is(&site.engine.contents(), mode);
        site.restore(&[]).engine.contents().assert_is(&site.engine.contents(), mode);
    }
}

#[test]
#[ignore = "needs the engine"]
fn restarts_vacuum_and_empty_checkpoints_are_no_break() {
    let steps = [
        "-- restart\n",
        CHECKPOINT,
        &CHECKPOINT.repeat(3),
        &format!("{CHECKPOINT}-- restart\n{CHECKPOINT}"),
        &format!("{CHECKPOINT}-- restart\nVACUUM\n"),
        &format!(
            "DELETE FROM t WHERE id % 2\n{CHECKPOINT}-- restart\nVACUUM\nVACUUM\n{CHECKPOINT}"
        ),
        &format!("-- restart\n{HASTY}"),
    ];
    for cipher in [None, Some("aes256gcm")] {
        let script = |from: i64| -> String {
            let ids = (from..).step_by(40);
            steps.iter().zip(ids).map(|(step, id)| inserts(id..id + 40) + step).collect()
        };
        let site = Site::new(Setup { cipher, ..STOCK });
        assert_eq!(site.run(&format!("{TABLE}{}", script(0))), "");
        site.assert_whole();
        // Each step is also the last and the first thing in a run of the backup.
        for (step, id) in steps.iter().zip(1000..) {
            assert_eq!(site.run(&(inserts([id]) + step)) + &site.run(step), "", "{step}");
        }
        site.assert_whole();
    }
}

#[test]
#[ignore = "needs the engine"]
fn however_the_command_ends_its_commits_are_stored_and_we_end_alike() {
    let site = Site::new(STOCK);
    let (mut application, _) = site.start();
    application.run(&format!("{HASTY}{TABLE}{}", inserts(1..=20)));
    application.send(".sleep never\n");
    assert_eq!(application.end().0.code(), Some(1));
    assert_eq!(site.assert_whole().tables["t"].len(), 20);

    let (mut application, _) = site.start();
    application.run(&inserts(21..=22));
    let _input_stays_open = application.input.take();
    application.signal(Signal::TERM);
    assert_eq!(application.end().0.signal(), Some(Signal::TERM.as_raw()));
    assert_eq!(site.assert_whole().tables["t"].len(), 22);
}

#[test]
#[ignore = "needs the engine"]
fn a_second_backup_and_another_database_are_refused_with_the_archive_untouched() {
    let site = Site::new(STOCK);
    let (mut application, _) = site.start();
    application.run(&format!("{TABLE}{}{CHECKPOINT}{}", inserts(1..=3), inserts([4])));
    site.await_archive();
    let before = site.objects();
    site.backup().fails(1, "another backup");
    let second = site.backup().args(&["--", "echo", "started"]).fails(1, "another backup");
    assert_eq!((second.text(), site.objects() == before), ("", true));
    application.finish();

    let before = site.objects();
    let other = Site { archive: site.archive.clone(), ..Site::new(STOCK) };
    let refused = other.backup().args(&["--", "echo", "started"]).fails(5, "has an archive");
    assert_eq!((refused.text(), site.objects() == before), ("", true));

    other.engine.run(&format!("{TABLE}{}{CHECKPOINT}", inserts(100..130)));
    other.backup().fails(5, "another database");
    let refused = other.backup().args(&["--", "echo", "started"]).fails(5, "another database");
    assert_eq!((refused.text(), site.objects() == before), ("", true));
    site.assert_whole();
}

#[test]
fn a_database_that_never_appears_is_reported_while_the_command_runs() {
    let site = Site::new(STOCK);
    let mut application = Application::start(&mut site.backup().args(&["--", "cat"]).0);
    eventually("a warning", || application.errors().contains("nothing has been backed up"));
    let (status, errors) = application.end();
    assert!(status.code() == Some(1) && errors.contains("app.db"), "{status}: {errors}");
}

#[test]
#[ignore = "needs the engine"]
fn one_line_starts_an_application_for_the_first_time_again_and_on_a_new_machine() {
    let start = |site: &Site, id| {
        let restore = site.reading(&["restore", "--if-missing", "--if-archived"]);
        let said = restore.arg(&site.engine.db).ok().stderr;
        assert_eq!(site.run(&format!("{TABLE}{}", inserts([id]))), "");
        said
    };
    let site = Site::new(STOCK);
    site.reading(&["restore", "--if-missing"]).arg(&site.engine.db).fails(1, "cannot read it");
    assert!(start(&site, 1).contains("no archive yet"));
    assert!(start(&site, 2).contains("exists"));
    let moved = Site { archive: site.archive.clone(), ..Site::new(STOCK) };
    assert_eq!(start(&moved, 3), "");
    assert_eq!(moved.assert_whole().tables["t"].len(), 3);
}

#[test]
#[ignore = "needs the engine"]
fn sql_that_vacuum_respells_is_no_break_but_a_gap_for_consumers() {
    let site = Site::new(STOCK);
    let altered = "CREATE TABLE u(a CHECK (a > 0))\nALTER TABLE u ADD COLUMN b\n";
    let errors =
        site.run(&format!("{TABLE}{altered}{CHECKPOINT}-- restart\nVACUUM\n{}", inserts([1])));
    assert!(errors.contains("restores lose nothing") && !errors.contains("break"), "{errors}");
    let listing = site.listing();
    assert_eq!((&listing["breaks"], &listing["spans"][0]["redefinitions"]), (&0.into(), &1.into()));
    site.reading(&["changes"]).fails(5, "gap");
    let events = site.reading(&["changes", "--on-gap", "snapshot"]).ok().events();
    Model::of(&events).contents().assert_is(&site.engine.contents(), "the events");
    site.restore(&[]).engine.contents().assert_is(&site.engine.contents(), "the restored database");
}
