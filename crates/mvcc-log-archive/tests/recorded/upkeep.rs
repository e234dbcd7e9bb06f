//! Merging and pruning.

use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use mvcc_log_archive::{PruneOptions, RestoreTo, list, prune};
use mvcc_log_cdc::{ChangeStream, ErrorKind, Source, Start, Step, StreamOptions};
use mvcc_log_testkit::simulated::{Call, Checkpoint, Script};

use crate::site::*;

fn with_a_base_at_each_checkpoint(checkpoints: &[Checkpoint]) -> Site {
    let mut site = Site::new(&script(checkpoints));
    site.options.archive.rebase_percent = Some(0);
    site
}

#[test]
fn a_follower_of_the_archive_gets_each_commit_once_while_its_segments_are_merged() {
    let mut site = Site::new(&script(&[Checkpoint::Whole; 20]));
    site.back_up();
    let mut options = StreamOptions::new();
    options.follow = true;
    let stop = options.stop.clone();
    let mut stream = ChangeStream::open(&Source::open(&site.archive).unwrap(), options).unwrap();
    let mut followed = Vec::new();
    // It reads in bursts, so that much of what it has listed is gone when it gets there.
    for wanted in [1, 2, 20, 21, 41] {
        while site.engine.next_call().is_some()
            && site.back_up().position.unwrap().commit_ts().0 < wanted + 8
        {
            site.engine.advance(1);
        }
        site.back_up();
        while followed.len() < wanted as usize {
            if let Step::Transaction(transaction) = stream.next_step().unwrap().unwrap() {
                followed.push(transaction.position());
            }
        }
    }
    stop.store(true, Ordering::Relaxed);
    assert_eq!(timestamps(&followed), Vec::from_iter(1..=41));
    assert_eq!(commits(&site.archive, Start::Log).unwrap(), followed);
    let names = objects(&site.archive);
    let last: u64 =
        names.last().unwrap().file_name().unwrap().to_str().unwrap()[..12].parse().unwrap();
    assert!(last > 128 && names.len() as u64 <= last / 32 + 33, "{names:?}");
    assert!(restored(&site.archive, RestoreTo::Latest).unwrap().0 == site.live_files());
}

#[test]
fn long_segments_are_first_merged_in_the_second_step() {
    let mut script = script(&[]);
    for _ in 0..270 {
        script.commit("UPDATE t SET v = randomblob(600)", |_| {}).checkpoint(Checkpoint::Whole);
    }
    let (mut site, mut most) = (Site::new(&script), 0);
    site.options.archive.rebase_percent = None;
    site.back_up();
    while objects(&site.archive).len() >= most {
        most = objects(&site.archive).len();
        assert!(site.engine.next_call().is_some(), "{most} objects were never merged");
        site.engine.advance_through(Call::Append);
        site.back_up();
    }
    assert!((250..=257).contains(&most) && objects(&site.archive).len() < 8, "{most}");
    assert!(restored(&site.archive, RestoreTo::Latest).is_ok());
}

#[test]
fn pruning_keeps_what_it_is_asked_to_also_within_a_merged_segment() {
    let site = with_a_base_at_each_checkpoint(&[Checkpoint::Whole; 8]).run_backed_up();
    let (positions, mut options) =
        (commits(&site.archive, Start::Log).unwrap(), PruneOptions::new());
    options.older_than = Some(Duration::from_secs(3600));
    assert_eq!(prune(&site.archive, &options).unwrap().generations, 0);
    options.older_than = None;
    for kept in [3, 7, 16] {
        let size = list(&site.archive).unwrap().bytes;
        options.before = Some(positions[kept]);
        assert!(prune(&site.archive, &options).unwrap().generations > 0);
        assert!(list(&site.archive).unwrap().bytes < size);
        assert_eq!(commits(&site.archive, Start::Log).unwrap(), positions[kept / 2 * 2..]);
        assert_eq!(
            restored(&site.archive, RestoreTo::After(positions[kept])).unwrap().1,
            positions[kept]
        );
        assert_eq!(
            commits(&site.archive, Start::After(positions[0])).unwrap_err().kind(),
            ErrorKind::Gap
        );
    }
    assert_eq!(site.back_up().breaks, 0);
    assert!(restored(&site.archive, RestoreTo::Latest).unwrap().0 == site.live_files());
}

#[test]
fn a_restore_turns_to_the_newer_base_when_a_prune_takes_its_own() {
    let mut script = Script::new("CREATE TABLE t(v); INSERT INTO t VALUES(randomblob(9000000))");
    for _ in 0..6 {
        add_row(&mut script).checkpoint(Checkpoint::Whole);
    }
    let mut site = Site::new(&script);
    site.options.archive.rebase_percent = Some(0);
    site.back_up();
    let archive = site.archive.clone();
    std::thread::scope(|scope| {
        let pruner = scope.spawn(|| {
            while site.engine.next_call().is_some() {
                site.engine.advance_through(Call::CutWal);
                site.back_up();
                assert!(prune(&site.archive, &PruneOptions::new()).unwrap().generations > 0);
            }
        });
        while !pruner.is_finished() {
            restored(&archive, RestoreTo::Latest).unwrap();
        }
    });
}

#[test]
fn pruning_by_age_keeps_every_time_within_it_restorable() {
    let (mut site, mut times) =
        (with_a_base_at_each_checkpoint(&[Checkpoint::Whole; 4]), Vec::new());
    site.follow(|call| times.extend((call == Call::Append).then(SystemTime::now)));
    let mut options = PruneOptions::new();
    let age = times[4].elapsed().unwrap();
    options.older_than = Some(age);
    assert!(prune(&site.archive, &options).unwrap().generations >= 2);
    let horizon = SystemTime::now() - age;
    for (before, &time) in (0..).zip(&times).filter(|&(_, &time)| time >= horizon) {
        assert_eq!(restored(&site.archive, RestoreTo::Time(time)).unwrap().1.commit_ts().0, before);
    }
    // After a slow prune the horizon is past the archive's end, where no time can be restored.
    restored(&site.archive, RestoreTo::Time(horizon.min(times[times.len() - 1]))).unwrap();
    assert!(restored(&site.archive, RestoreTo::Time(times[3])).is_err());
}

#[test]
fn a_generation_that_goes_on_in_an_uncut_log_is_not_parted_from_its_start() {
    let site = with_a_base_at_each_checkpoint(&[
        Checkpoint::Whole,
        Checkpoint::Crashed,
        Checkpoint::FailedLogCut,
    ])
    .run_backed_up();
    assert_eq!(prune(&site.archive, &PruneOptions::new()).unwrap().generations, 1);
    assert_eq!(timestamps(&commits(&site.archive, Start::Log).unwrap()), [3, 4, 5, 6, 7]);
    assert_eq!(restored(&site.archive, RestoreTo::Latest).unwrap().0[1], site.live_files()[1]);
}
