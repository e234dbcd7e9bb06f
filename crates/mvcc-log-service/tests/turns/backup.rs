use std::fs;
use std::time::Duration;

use mvcc_log_archive::{Outlook, Pause, list};
use mvcc_log_history::Next;
use mvcc_log_testkit::simulated::{Call, Checkpoint};

use crate::{Site, add_row, ms, rows, script};

fn segments(site: &Site) -> usize {
    fs::read_dir(&site.archive).unwrap().count() - 2
}

#[test]
fn commits_are_saved_once_in_each_interval_and_at_once_after_a_pause() {
    for interval in [400, 10_000] {
        let mut site = Site::new(&rows(3), |options| options.interval = ms(interval));
        for left in [interval - 100, interval - 200] {
            site.engine.advance(1);
            assert_eq!(site.turn_after(ms(100)), (Next::In(ms(left)), vec![]));
        }
        assert!(site.backup.status().behind_bytes > 0 && !site.backup.is_saved());
        assert_eq!(site.turn_after(ms(interval - 200)).1.len(), 1);
        assert_eq!((segments(&site), site.backup.status().behind_since), (2, None));

        assert_eq!(site.turn_after(ms(999)).0, Next::In(ms(1)));
        assert_eq!(site.turn_after(ms(1)).0, Next::In(ms(30_000)));
        site.engine.advance(1);
        assert_eq!((site.turn_after(ms(interval)).1.len(), segments(&site)), (1, 3));
    }
}

#[test]
fn a_checkpoint_does_not_wait_for_a_long_interval() {
    let mut script = script();
    add_row(add_row(&mut script, 1, 1).checkpoint(Checkpoint::Whole), 2, 1)
        .checkpoint(Checkpoint::Whole);
    let mut site = Site::new(&script, |options| options.interval = Duration::MAX);

    // One that is held has its frames saved before it begins.
    site.engine.advance(1);
    assert!(matches!(site.backup.hold(Pause::BeforeWal, site.now), (true, Ok(()))));
    assert!(site.backup.is_saved() && segments(&site) == 2);

    // After any other, the log no longer has them.
    while site.engine.next_call() != Some(Call::Append) {
        site.engine.advance(1);
        assert!(matches!(site.turn_after(ms(0)).0, Next::In(wait) if wait <= ms(1000)));
    }
    site.turn_after(ms(400));
    assert!(site.backup.is_saved());
    assert_eq!(list(&site.archive).unwrap().spans.len(), 1);
}

#[test]
fn while_nothing_can_be_saved_a_checkpoint_is_refused_and_nothing_is_lost() {
    let mut site = Site::new(&rows(1), |_| {});
    let away = site.folder.path().join("away");
    fs::rename(&site.archive, &away).unwrap();
    site.engine.advance(1);
    let (may_go_on, outcome) = site.backup.hold(Pause::BeforeWal, site.now);
    assert_eq!((may_go_on, site.backup.outlook(&outcome.unwrap_err())), (false, Outlook::Passing));
    assert!(site.backup.hold(Pause::BeforeLogCut, site.now).0);
    assert!(site.backup.status().behind_since.is_some());

    fs::rename(&away, &site.archive).unwrap();
    site.backup.end();
    assert_eq!(site.turn_after(ms(0)).0, Next::Done);
    let report = site.backup.report();
    assert_eq!((report.position.unwrap().commit_ts().0, report.breaks), (1, 0));
}

#[test]
fn an_idle_backup_prunes_each_tenth_of_what_it_retains() {
    let mut site = Site::new(&rows(0), |options| options.retain = Some(ms(100_000)));
    let chores = site.backup.chores().unwrap().clone();
    // Its first turn checks the pages' structure.
    chores.keep_up(site.now);
    site.turn_after(ms(0));
    assert_eq!(chores.keep_up(site.now + ms(4000)), Next::In(ms(6000)));
    assert_eq!(chores.keep_up(site.now + ms(11_000)), Next::In(ms(10_000)));
}
