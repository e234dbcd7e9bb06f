//! What an archive knows of time.

use std::time::{Duration, SystemTime};

use mvcc_log_archive::{RestoreTo, complete_at};
use mvcc_log_history::archive::Archive;

use crate::host::*;

const YEAR: i64 = 365 * 86_400;

/// A time that is clear of the commits on both sides.
fn moment(world: &mut World) -> SystemTime {
    world.run_for(A, seconds(1)).unwrap();
    let time = world.hosts[A].options.clock.now().into();
    world.run_for(A, seconds(1)).unwrap();
    time
}

#[test]
fn a_time_while_no_backup_ran_is_refused_only_if_there_were_commits() {
    let (mut world, _) = World::with_history(false);
    let idle = moment(&mut world);
    refusal(world.restored(RestoreTo::Time(idle)), "later than the archive is known");
    world.start(A).unwrap();
    world.end(A).unwrap();
    world.commit(A, 4);
    let unwatched = moment(&mut world);
    world.start(A).unwrap();
    let watched = moment(&mut world);
    world.end(A).unwrap();
    assert_eq!([idle, watched].map(|time| world.rows(RestoreTo::Time(time)).len()), [3, 4]);
    refusal(world.restored(RestoreTo::Time(unwatched)), "while no backup ran; the nearest times");
}

#[test]
fn an_idle_database_is_known_up_to_its_backups_last_beat_and_no_further() {
    for is_remote in [false, true] {
        let (mut world, _) = World::with_history(is_remote);
        world.start(A).unwrap();
        world.run_for(A, seconds(100)).unwrap();
        let (idle, segments) = (moment(&mut world), world.segments());
        world.run_for(A, LEASE).unwrap();
        assert_eq!(
            (world.rows(RestoreTo::Time(idle)), world.segments()),
            (vec![1, 2, 3], segments)
        );
        assert!(
            complete_at(&Archive::open(&world.archive, None).unwrap(), Duration::ZERO).unwrap()
                > Some(idle)
        );

        // Its recorder is stuck, and only its pulse beats.
        world.application(A).commit(4);
        world.skip(seconds(1));
        let unsaved = world.hosts[A].options.clock.now().into();
        world.skip(LEASE / 2);
        world.hosts[A].options.pulses.turn();
        refusal(world.restored(RestoreTo::Time(unsaved)), "later than the archive is known");
    }
}

#[test]
fn a_wrong_clock_spoils_neither_later_times_nor_what_is_retained() {
    for (error, is_mended_while_running) in
        [(YEAR, false), (-YEAR, false), (YEAR, true), (-YEAR, true)]
    {
        let (mut world, [first, ..]) = World::with_history(false);
        let options = &mut world.hosts[A].options;
        (options.retain, options.archive.rebase_percent) = (Some(seconds(86_400)), Some(0));
        options.clock.set_wrong_by(LAG + error);
        world.start(A).unwrap();
        world.commit(A, 4);
        world.checkpoint(A);
        world.run_for(A, seconds(5)).unwrap();
        if !is_mended_while_running {
            world.end(A).unwrap();
        }
        world.hosts[A].options.clock.set_wrong_by(LAG);
        if !is_mended_while_running {
            world.start(A).unwrap();
        }
        world.commit(A, 5);
        let time = moment(&mut world);
        world.commit(A, 6);
        world.end(A).unwrap();
        assert_eq!(
            (world.rows(RestoreTo::Time(time)).len(), world.rows(RestoreTo::After(first)).len()),
            (5, 1)
        );
    }
}

#[test]
fn the_time_before_a_run_whose_clock_was_ahead_is_refused() {
    let (mut world, _) = World::with_history(false);
    world.hosts[A].options.clock.set_wrong_by(3600);
    world.start(A).unwrap();
    world.commit(A, 4);
    world.end(A).unwrap();
    refusal(world.restored(RestoreTo::Time(SystemTime::now())), "clocks do not agree");
}
