//! Kills and a full disk lose no commit that the engine kept.

use std::io::Write;
use std::path::Path;

use mvcc_log_testkit::Setup;
use mvcc_log_testkit::wait::file_changes;
use rustix::process::{Pid, Signal, kill_process};

use super::application::{Application, CHECKPOINT, HASTY, STOCK, Site, TABLE, count, inserts};
use crate::common::eventually;

const REFUSAL: &str = "WAL has committed frames but logical log header is missing";

fn len(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

/// Starts the application, which inserts from this id on until it is killed.
fn start_writing(site: &Site, first: i64) -> (Application, Pid) {
    let (mut application, id) = site.start();
    application.run(&format!("{HASTY}{TABLE}"));
    let mut input = application.input.take().unwrap();
    std::thread::spawn(move || {
        (first..).try_for_each(|id| input.write_all(inserts([id]).as_bytes()))
    });
    (application, id)
}

/// Does what the notice says, if `verify` gives it. Stock Turso has to refuse the files just then.
fn mend_if_refused(site: &Site) -> bool {
    let is_named = site.ours(&["verify"]).arg(&site.engine.db).ok().stderr.contains(REFUSAL);
    let refusal = site.engine.try_contents().err();
    assert_eq!(is_named, refusal.is_some(), "{refusal:?}");
    if let Some(refusal) = refusal {
        assert!(refusal.contains(REFUSAL), "{refusal}");
        site.backup().ok();
        site.reading(&["restore", "--force"]).arg(&site.engine.db).ok();
    }
    is_named
}

#[test]
#[ignore = "needs the engine"]
fn kills_of_either_side_lose_no_commit() {
    let (kills, mut refusals) = (count("MVCC_LOG_KILLS", 18), 0);
    let mut rng = fastrand::Rng::with_seed(7);
    // A new database now and then keeps the checks short.
    for (first, cipher) in (0..kills).step_by(9).zip([None, Some("aegis256")].into_iter().cycle()) {
        let site = Site::new(Setup { cipher, ..STOCK });
        let files = [site.engine.log(), site.engine.db.clone(), site.wal(), site.archive.clone()];
        for kill in first..kills.min(first + 9) {
            let (mut application, id) = start_writing(&site, kill as i64 * 1_000_000);
            // Watching one file aims at the moments around the writes to it.
            let watched =
                rng.choice([&files[..], &files[1..2], &files[2..3], &files[3..]]).unwrap();
            file_changes(watched, rng.usize(1..20), || application.has_ended());
            let (us, it) = (application.id(), id);
            // The application goes first: once we are dead, its id may be free.
            for victim in [&[us][..], &[it], &[it, us]][kill as usize % 3] {
                kill_process(*victim, Signal::KILL).unwrap();
            }
            let errors = application.end().1;
            assert!(!errors.contains("break"), "kill {kill}: {errors}");
            refusals += u64::from(mend_if_refused(&site));
        }
        let errors = site.run(&format!("{}{CHECKPOINT}", inserts([-1])));
        assert!(!errors.contains("break"), "{errors}");
        site.assert_whole();
    }
    println!("{kills} kills, of which {refusals} left files that stock Turso refuses");
}

#[test]
#[ignore = "needs the engine"]
fn files_that_stock_turso_refuses_are_named_and_the_remedy_works() {
    for is_backed_up_first in [false, true] {
        let site = Site::new(STOCK);
        let is_between_cuts = || len(&site.engine.log()) == 0 && len(&site.wal()) > 32;
        let mut firsts = (0..).step_by(1_000_000);
        eventually("a kill between the two cuts of a checkpoint", || {
            let (mut application, id) = start_writing(&site, firsts.next().unwrap());
            file_changes(&[site.wal()], 100, is_between_cuts);
            kill_process(id, Signal::KILL).unwrap();
            application.signal(Signal::KILL);
            application.end();
            is_between_cuts()
        });

        if is_backed_up_first {
            site.backup().ok().says(REFUSAL).says("restore that backup over it");
            let errors = site.start_restarting(true).end().1;
            assert!(errors.contains("restore that backup over it"), "{errors}");
        }
        assert!(mend_if_refused(&site));
        assert_eq!(site.run(&format!("{HASTY}{}", inserts(-30..0))), "");
        assert!(site.assert_whole().tables["t"].len() > 30);
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_full_disk_fails_checkpoints_and_all_is_made_up_for_later() {
    for ending in ["room", "kill", "exit"] {
        let site = Site::new(STOCK);
        let (mut application, _) = site.start();
        application.run(&format!("{HASTY}{TABLE}{}", inserts(0..20)));
        site.await_archive();
        application.set_full(true);
        application.run(&inserts(20..60));
        assert!(len(&site.engine.log()) > 40 * 200, "the log was cut");
        eventually("a warning", || application.errors().contains("free space"));
        match ending {
            "room" => {
                application.set_full(false);
                application.run(&format!("{}{CHECKPOINT}", inserts(60..70)));
                assert_eq!(len(&site.engine.log()), 0);
                application.finish();
            }
            _ => {
                if ending == "kill" {
                    application.signal(Signal::KILL);
                }
                assert!(!application.end().0.success(), "commits are not stored");
                assert_eq!(site.run(&format!("{}{CHECKPOINT}", inserts(60..70))), "", "{ending}");
            }
        }
        assert_eq!(site.assert_whole().tables["t"].len(), 70, "{ending}");
        let events = site.reading(&["changes"]).ok().events();
        let at = events.iter().position(|event| event["rowid"] == 40).unwrap();
        let restored = site.restore(&["--until", events[at + 1]["position"].as_str().unwrap()]);
        assert_eq!(restored.engine.contents().tables["t"].len(), 41, "{ending}");
    }
}

/// Turso would take a failed cut of its log for done, and could not recover what it appended afterwards.
#[test]
#[ignore = "needs the engine"]
fn commits_after_a_refused_checkpoint_outlast_a_kill() {
    let site = Site::new(STOCK);
    let (mut application, _) = site.start();
    application.run(&format!("{TABLE}{}", inserts(0..5)));
    site.await_archive();
    application.set_full(true);
    application.run(&format!("{CHECKPOINT}{}", inserts(5..10)));
    application.signal(Signal::KILL);
    application.end();
    assert_eq!(site.run(""), "");
    assert_eq!(site.assert_whole().tables["t"].len(), 10);
}

#[test]
#[ignore = "needs the engine"]
fn a_kill_right_after_pages_changed_with_no_frame_is_no_break() {
    let site = Site::new(STOCK);
    for script in [TABLE.to_owned(), CHECKPOINT.to_owned(), "VACUUM\n".to_owned()] {
        let (mut application, _) = site.start();
        application.run(&script);
        application.signal(Signal::KILL);
        assert_eq!(application.end().1 + &site.run(""), "", "{script}");
    }
    site.assert_whole();
}
