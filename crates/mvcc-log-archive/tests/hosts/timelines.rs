//! Going back, on purpose and by accident.

use std::fs;

use mvcc_log_archive::{RestoreTo, list};

use crate::application::read;
use crate::host::*;

const LATEST: RestoreTo = RestoreTo::Latest;

#[test]
fn a_host_that_returns_behind_its_archive_is_refused_until_it_is_restored() {
    for (checkpoints, writes_alone) in [(false, false), (true, false), (false, true), (true, true)]
    {
        let (mut world, _) = World::with_history(false);
        world.restore(B, LATEST).unwrap();
        world.start(B).unwrap();
        world.commit(B, 4);
        if checkpoints {
            world.checkpoint(B);
        }
        world.end(B).unwrap();
        if writes_alone {
            // Its commit timestamps overtake the archive's.
            (5..9).for_each(|rowid| _ = world.commit(A, rowid));
            world.checkpoint(A);
        }
        let before = world.segments();
        refusal(
            world.start(A),
            if writes_alone { "another database" } else { "is behind the archive" },
        );
        assert_eq!(world.segments(), before);

        let kept = world.restore(A, LATEST).unwrap().kept;
        assert_eq!(
            kept.map(|kept| read(&kept.join("app.db")).0),
            writes_alone.then(|| vec![1, 2, 3, 5, 6, 7, 8])
        );
        world.start(A).unwrap();
        assert_eq!((world.rows(LATEST), world.said(A)), (vec![1, 2, 3, 4], String::new()));
    }
}

#[test]
fn both_sides_of_a_fork_keep_their_positions_even_at_the_same_boundary() {
    let (mut world, [_, second, third]) = World::with_history(false);
    world.start(A).unwrap();
    world.checkpoint(A);
    world.end(A).unwrap();
    let abandoned = world.restored(LATEST).unwrap().1;
    assert_eq!(world.restore(A, RestoreTo::After(second)).unwrap().kept, None);
    world.start(A).unwrap();
    assert!(world.said(A).contains("timeline 2 begins"));
    let other_third = world.commit(A, 4);
    world.checkpoint(A);
    world.end(A).unwrap();
    let newest = world.restored(LATEST).unwrap().1;
    assert!(newest.commit_ts() == abandoned.commit_ts() && newest != abandoned);
    for (position, last) in [(third, 3), (abandoned, 3), (other_third, 4), (newest, 4)] {
        assert_eq!(world.rows(RestoreTo::After(position)), [1, 2, last]);
    }
    let spans = list(&world.archive).unwrap().spans;
    let forks: Vec<_> =
        spans.iter().map(|it| (it.timeline, it.fork.map(|it| (it.parent, it.commit)))).collect();
    assert_eq!(forks, [(1, None), (2, Some((1, Some(2))))]);
}

#[test]
fn the_host_of_the_abandoned_side_does_not_undo_a_restore() {
    let (mut world, [.., third]) = World::with_history(false);
    world.restore(B, RestoreTo::Before(third)).unwrap();
    world.start(B).unwrap();
    world.end(B).unwrap();
    refusal(world.start(A), "a timeline that a restore has left");
    assert_eq!(world.rows(LATEST), [1, 2]);
}

#[test]
fn a_restore_to_the_past_counts_once_and_only_while_the_archive_stands_still() {
    let (mut world, [first, ..]) = World::with_history(false);
    world.restore(B, RestoreTo::After(first)).unwrap();
    world.start(A).unwrap();
    world.commit(A, 4);
    world.end(A).unwrap();
    refusal(world.start(B), "behind");

    // The note goes with the file.
    world.restore(B, RestoreTo::After(first)).unwrap();
    for part in ["db", "db-log"] {
        fs::rename(world.hosts[B].db.with_extension(part), world.hosts[A].db.with_extension(part))
            .unwrap();
    }
    world.hosts[A].application = None;
    world.start(A).unwrap();
    world.end(A).unwrap();
    world.restore(B, LATEST).unwrap();
    world.start(B).unwrap();
    (5..8).for_each(|rowid| _ = world.commit(B, rowid));
    world.end(B).unwrap();
    refusal(world.start(A), "behind");
    world.hosts[A].options.adopt = true;
    world.start(A).unwrap();
    assert_eq!((world.rows(LATEST), list(&world.archive).unwrap().spans[2].timeline), (vec![1], 3));
}
