//! One writer at a time.

use std::fs;
use std::path::PathBuf;

use mvcc_log_archive::{ArchiveError, Backup, RestoreTo, list};

use crate::application::Application;
use crate::host::*;

const LATEST: RestoreTo = RestoreTo::Latest;

/// Host A runs, and host B has the same rows.
fn pair() -> World {
    let (mut world, _) = World::with_history(true);
    world.restore(B, LATEST).unwrap();
    world.start(A).unwrap();
    world
}

fn staging(world: &World, host: usize) -> PathBuf {
    let files = fs::read_dir(world.hosts[host].db.parent().unwrap()).unwrap().flatten();
    files.map(|file| file.path()).find(|path| path.to_string_lossy().contains("-staging-")).unwrap()
}

/// Host B waits for the lease of a host that is silent.
fn take_over(world: &mut World) {
    assert!(matches!(world.start(B), Err(ArchiveError::Leased { .. })));
    world.skip(LEASE - seconds(1));
    assert!(matches!(world.start_in_same_process(B), Err(ArchiveError::Leased { .. })));
    world.skip(seconds(1));
    world.start_in_same_process(B).unwrap();
}

#[test]
fn a_newcomer_is_refused_by_the_holders_name_and_changes_nothing() {
    for leaves in [false, true] {
        let mut world = pair();
        refusal(world.start(B), "waiting");
        if leaves { world.end(A) } else { world.run_for(A, LEASE / 2 + seconds(1)) }.unwrap();
        let before = fs::read_dir(&world.archive).unwrap().count();
        refusal(
            world.start_in_same_process(B),
            &format!("writes to this archive: process {}", std::process::id()),
        );
        assert_eq!(fs::read_dir(&world.archive).unwrap().count(), before);
    }
}

#[test]
fn nobody_waits_after_an_exit_in_order_nor_the_same_machine_after_a_kill() {
    let mut world = pair();
    world.kill(A);
    world.start(A).unwrap();
    world.end(A).unwrap();
    world.start(B).unwrap();
    world.commit(B, 4);
    assert_eq!(
        (world.rows(LATEST), list(&world.archive).unwrap().spans.len()),
        (vec![1, 2, 3, 4], 1)
    );
}

#[test]
fn the_stores_own_clock_spares_the_wait_for_a_host_that_is_long_dead() {
    let mut world = pair();
    world.kill(A);
    world.bucket.state().tells_ages = true;
    world.skip(LEASE + seconds(1));
    world.start(B).unwrap();
}

#[test]
fn a_writer_that_wakes_after_a_takeover_stores_nothing_and_keeps_what_it_had_not_sent() {
    // After so many commits, the name of its next segment is free again.
    for commits in [0, 40] {
        let mut world = pair();
        take_over(&mut world);
        (0..commits).for_each(|count| _ = world.commit(B, 10 + count));
        let (rows, segments) = (world.rows(LATEST), world.segments());
        world.application(A).commit(4);
        refusal(world.turn(A), &staging(&world, A).display().to_string());
        assert_eq!((world.rows(LATEST), world.segments()), (rows, segments));

        world.commit(B, 99);
        world.end(B).unwrap();
        refusal(world.start(A), "behind");
        let said = world.said(A);
        let kept = said
            .split_whitespace()
            .find(|word| word.contains("unsent-"))
            .unwrap()
            .trim_end_matches(';');
        assert!(
            !segments_in(kept.as_ref()).is_empty() && segments_in(&staging(&world, A)).is_empty()
        );
    }
}

#[test]
fn a_writer_goes_on_after_an_outage_that_nobody_used() {
    let mut world = pair();
    world.bucket.state().away[A] = true;
    world.commit(A, 4);
    world.skip(4 * LEASE);
    assert!(world.turn(A).is_err());
    world.bucket.state().away[A] = false;
    world.run_for(A, seconds(2)).unwrap();
    assert_eq!(world.rows(LATEST), [1, 2, 3, 4]);
    refusal(world.start(B), "has its lease");
}

#[test]
fn only_the_machine_that_wrote_last_starts_while_the_store_is_away() {
    let (mut world, _) = World::with_history(true);
    world.restore(B, LATEST).unwrap();
    world.bucket.state().away = [true; 2];
    refusal(world.start(B), "timed out");
    for rowid in [4, 5] {
        world.start(A).unwrap();
        world.commit(A, rowid);
        world.checkpoint(A);
        let _ = world.run_for(A, seconds(1));
        world.kill(A);
    }
    world.start(A).unwrap();
    world.bucket.state().away = [false; 2];
    world.end(A).unwrap();
    assert_eq!(
        (world.rows(LATEST), list(&world.archive).unwrap().spans.len()),
        (vec![1, 2, 3, 4, 5], 1)
    );
}

#[test]
fn a_new_tenant_is_created_while_the_store_is_away_and_never_takes_an_archive_that_is_there() {
    for is_new in [true, false] {
        let mut world = if is_new { World::new(true) } else { World::with_history(true).0 };
        world.application(B);
        world.bucket.state().away[B] = true;
        let host = &mut world.hosts[B];
        host.backup = Some(Backup::in_store(
            &host.db,
            world.bucket.connect(B, "archive"),
            &host.options,
            drop,
        ));
        world.commit(B, 7);
        world.checkpoint(B);
        world.bucket.state().away[B] = false;
        assert_eq!(world.end(B).is_ok(), is_new);
        assert_eq!(world.rows(LATEST), if is_new { vec![7] } else { vec![1, 2, 3] });
    }
}

#[test]
fn a_store_that_ignores_conditions_is_refused_and_left_empty() {
    let mut world = World::new(true);
    world.bucket.state().ignores_conditions = true;
    refusal(world.start(A), "ignores the condition");
    assert_eq!(fs::read_dir(&world.archive).unwrap().count(), 0);
}

#[test]
fn a_lease_that_a_lifecycle_rule_has_removed_is_taken_again() {
    let mut world = pair();
    let files = fs::read_dir(&world.archive).unwrap().flatten().map(|file| file.path());
    files
        .filter(|file| file.to_string_lossy().contains("lease-"))
        .for_each(|file| fs::remove_file(file).unwrap());
    world.commit(A, 4);
    world.run_for(A, seconds(60)).unwrap();
    refusal(world.start(B), "has its lease");
}

#[test]
fn an_idle_database_in_a_fleet_of_twenty_costs_under_a_quarter_a_month() {
    let world = World::new(true);
    let options = &world.hosts[A].options;
    let start = |number: u64| {
        let db = world.hosts[A].db.with_file_name(format!("{number}.db"));
        Application::open(&db, number).commit(1);
        let mut backup = Backup::in_store(
            &db,
            world.bucket.connect(A, &format!("tenant-{number}")),
            options,
            drop,
        );
        backup.start(options.clock.instant()).map(|()| backup).unwrap()
    };
    let mut fleet: Vec<_> = (0..20).map(start).collect();
    world.bucket.state().requests.clear();
    for tick in 0..7200 * 2 {
        world.skip(seconds(1) / 2);
        options.pulses.turn();
        for backup in fleet.iter_mut().filter(|_| tick % 20 == 0) {
            let (now, chores) = (options.clock.instant(), backup.chores().unwrap().clone());
            backup.turn(now).and_then(|_| chores.upload(now)).unwrap();
            chores.keep_up(now);
        }
    }
    let count = |kind| world.bucket.state().requests.matches(kind).count() as f64;
    let dollars = (count('w') * 5.0 + count('r') * 0.4) / 1e6 * 12.0 * 30.0 / 20.0;
    println!("${dollars:.3}");
    assert!(dollars < 0.25, "${dollars}");

    // Each is held through the one pulse.
    let other = &world.hosts[B];
    Application::open(&other.db, 99);
    let mut newcomer =
        Backup::in_store(&other.db, world.bucket.connect(B, "tenant-7"), &other.options, drop);
    refusal(newcomer.start(other.options.clock.instant()), "waiting");
    world.skip(LEASE / 2);
    options.pulses.turn();
    refusal(newcomer.start(other.options.clock.instant()), "another backup writes");
}
