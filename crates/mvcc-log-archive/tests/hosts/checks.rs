//! Damage in the archive and in the source.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};

use mvcc_log_archive::{PruneOptions, RestoreTo, list, prune, report_damage};
use mvcc_log_cdc::{ChangeStream, Source, Start, Step, StreamOptions};
use mvcc_log_testkit::simulated::PAGE_SIZE;

use crate::host::*;

const LATEST: RestoreTo = RestoreTo::Latest;

/// Overwrites the root of the table.
fn zero_a_page(world: &World, keeps_time: bool) {
    let mut file = File::options().write(true).open(&world.hosts[A].db).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    file.seek(SeekFrom::Start(2 * PAGE_SIZE as u64))
        .and_then(|_| file.write_all(&[0; PAGE_SIZE]))
        .unwrap();
    if keeps_time {
        file.set_modified(time).unwrap();
    }
}

#[test]
fn lost_objects_are_noticed_within_a_minute_of_a_write_or_at_the_end_and_a_new_base_heals() {
    for (ends, lost) in [(false, 0..1), (true, 0..1), (false, 0..usize::MAX), (true, 3..usize::MAX)]
    {
        let (mut world, _) = World::with_history(true);
        world.start(A).unwrap();
        world.run_for(A, seconds(300)).unwrap();
        world
            .segments()
            .iter()
            .take(lost.end)
            .skip(lost.start)
            .for_each(|it| fs::remove_file(it).unwrap());
        world.commit(A, 4);
        if ends { world.end(A) } else { world.run_for(A, seconds(59)) }.unwrap();
        let said = world.said(A);
        assert!(
            said.contains("cannot be restored") && said.ends_with("can be restored again\n"),
            "{said}"
        );
        assert_eq!(world.rows(LATEST), [1, 2, 3, 4]);
    }
}

#[test]
fn a_changed_byte_is_found_by_reading_back_or_at_once_after_a_verification() {
    for was_verified in [false, true] {
        let (mut world, _) = World::with_history(true);
        world.start(A).unwrap();
        (4..20).for_each(|rowid| _ = world.commit(A, rowid));
        flip(&world.segments()[0], |len| len / 4);
        refusal(world.restored(LATEST), "damaged");
        assert!(!was_verified || report_damage(&world.archive));
        if was_verified { world.end(A) } else { world.run_for(A, seconds(900)) }.unwrap();
        assert_eq!(world.rows(LATEST), Vec::from_iter(1..20));
    }
}

#[test]
fn one_bad_object_does_not_stop_merging() {
    let (mut world, _) = World::with_history(false);
    world.start(A).unwrap();
    world.commit(A, 4);
    let bad = world.segments().pop().unwrap();
    flip(&bad, |_| 5);
    (5..80).for_each(|rowid| _ = world.commit(A, rowid));
    assert!(world.segments().len() < 30 && bad.exists(), "{:#?}", world.segments());
    assert_eq!(world.rows(LATEST), Vec::from_iter(1..80));
}

#[test]
fn a_log_that_has_lost_archived_commits_to_damage_is_refused_by_name() {
    let (mut world, _) = World::with_history(false);
    world.start(A).unwrap();
    (4..9).for_each(|rowid| _ = world.commit(A, rowid));
    world.end(A).unwrap();
    flip(&world.hosts[A].db.with_extension("db-log"), |len| len / 2);
    refusal(world.start(A), "lost to damage: ");
    assert!(world.restore(A, LATEST).unwrap().kept.is_some());
    world.start(A).unwrap();
    assert_eq!(world.application(A).rows, Vec::from_iter(1..9));
}

#[test]
fn commits_behind_a_bad_frame_fail_the_run() {
    let (mut world, _) = World::with_history(false);
    (4..9).for_each(|rowid| _ = world.commit(A, rowid));
    flip(&world.hosts[A].db.with_extension("db-log"), |len| len / 2);
    world.start(A).unwrap();
    world.turn(A).unwrap();
    assert!(world.hosts[A].backup.as_ref().unwrap().status().behind_since.is_some());
    assert!(world.said(A).contains("cannot be restored"));
    refusal(world.end(A), "app.db-log");
}

#[test]
fn a_damaged_page_is_named_and_the_last_sound_state_is_never_pruned() {
    // After a checkpoint that nothing saw, the archive has no sound copy of the page.
    for (keeps_time, is_after_break) in [(true, false), (false, false), (false, true)] {
        let (mut world, [.., third]) = World::with_history(false);
        if is_after_break {
            world.commit(A, 4);
            world.checkpoint(A);
        }
        zero_a_page(&world, keeps_time);
        world.hosts[A].options.retain = Some(seconds(10));
        world.start(A).unwrap();
        world.run_for(A, seconds(100)).unwrap();
        let (ended, said) = (world.end(A), world.said(A));
        assert!(said.contains("page 3") && ended.is_err() == is_after_break, "{ended:?} {said}");
        assert_eq!(world.restored(LATEST).is_err(), is_after_break);
        let _ = prune(&world.archive, &PruneOptions::new());
        assert_eq!(world.rows(RestoreTo::After(third)), [1, 2, 3]);
    }
}

#[test]
fn an_idle_database_is_pruned_and_its_readers_meet_no_gap() {
    let (mut world, [first, _, third]) = World::with_history(false);
    world.hosts[A].options.retain = Some(seconds(20));
    world.start(A).unwrap();
    let mut options = StreamOptions::new().starting(Start::After(first));
    options.follow = true;
    let mut stream = ChangeStream::open(&Source::open(&world.archive).unwrap(), options).unwrap();
    let mut read = |count| {
        let commits = std::iter::repeat_with(|| match stream.next_step().unwrap().unwrap() {
            Step::Transaction(transaction) => Some(transaction.commit_ts().0),
            _ => None,
        });
        Vec::from_iter(commits.flatten().take(count))
    };
    assert_eq!(read(2), [2, 3]);
    world.run_for(A, seconds(18)).unwrap();
    world.commit(A, 4);
    assert_eq!(read(1), [4]);
    world.run_for(A, seconds(40)).unwrap();
    refusal(world.restored(RestoreTo::After(first)), "pruned");
    assert_eq!(
        (world.rows(RestoreTo::After(third)), world.rows(LATEST)),
        (vec![1, 2, 3], vec![1, 2, 3, 4])
    );
    assert_eq!((list(&world.archive).unwrap().spans.len(), world.said(A)), (1, String::new()));

    // It takes no further base while nothing changes.
    let before = world.segments();
    world.run_for(A, seconds(100)).unwrap();
    assert_eq!(world.segments(), before);
}

#[test]
fn an_object_that_the_store_refuses_is_a_fault_until_it_is_given_again() {
    let (mut world, _) = World::with_history(true);
    world.start(A).unwrap();
    let newest = world.segments().pop().unwrap();
    world.bucket.state().cold = newest.file_name().unwrap().to_str().map(Into::into);
    world.commit(A, 4);
    world.run_for(A, seconds(600)).unwrap();
    let said = world.said(A);
    assert!(said.contains("cannot be restored"), "{said}");
    world.bucket.state().cold = None;
    world.run_for(A, seconds(60)).unwrap();
    assert!(world.said(A).ends_with("can be restored again\n"));
    world.end(A).unwrap();
}
