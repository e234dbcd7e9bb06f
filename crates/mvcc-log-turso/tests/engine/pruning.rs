use std::fs;

use mvcc_log_archive::{PruneOptions, prune};
use mvcc_log_cdc::{ErrorKind, Start};
use mvcc_log_history::archive::Archive;

use crate::support::*;

/// Ids 1 to 31 in eleven generations, with a base every few.
fn filled() -> Site {
    let site = Site::new();
    let connection = site.connect_rebasing(Some(7));
    connection.execute(CREATE).unwrap();
    insert_with_checkpoints(&connection, 1..=31);
    assert!((4..=6).contains(&bases(&site).len()), "{:?}", bases(&site));
    site
}

fn bases(site: &Site) -> Vec<u64> {
    let manifests = site.manifests().into_iter();
    manifests
        .filter(|manifest| manifest.base_checksum.is_some())
        .map(|with| with.sequence)
        .collect()
}

fn folder_len(site: &Site) -> u64 {
    fs::read_dir(&site.archive).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn a_base_is_taken_once_the_logs_reach_its_size_even_across_restarts() {
    let site = Site::new();
    site.connect().execute(CREATE).unwrap();
    for id in 1..=12 {
        let row = format!("INSERT INTO t VALUES({id}, zeroblob(3000)); {CHECKPOINT}");
        site.connect().execute(row).unwrap();
    }
    let archive = Archive::open(&site.archive, None).unwrap();
    let manifests = site.manifests();
    let manifest = |sequence: u64| &manifests[sequence as usize - 1];
    let logged_in = |sequence| manifest(sequence).seal.unwrap().offset - 56;
    let bases = bases(&site);
    assert!(bases.len() > 2);
    for pair in bases.windows(2) {
        let logged: u64 = (pair[0]..pair[1]).map(logged_in).sum();
        let before_last = logged - logged_in(pair[1] - 1);
        assert!(
            (before_last + 1..=logged)
                .contains(&archive.copy_image(pair[0]).unwrap().size().unwrap())
        );
    }
}

#[test]
fn pruning_keeps_what_it_is_asked_to_and_the_rest_is_restorable() {
    let site = filled();
    let (positions, bases) = (site.history(Start::Log).unwrap().positions, bases(&site));
    let mut options = PruneOptions::new();

    (options.dry_run, options.keep) = (true, 11);
    assert_eq!(prune(&site.archive, &options).unwrap().generations, 0);
    options.keep = 12 - bases[1];
    let (planned, size) = (prune(&site.archive, &options).unwrap(), folder_len(&site));
    assert_eq!((planned.generations, planned.kept), (bases[1] - 1, options.keep));
    assert_eq!(site.manifests().len(), 11);
    options.dry_run = false;
    assert_eq!(prune(&site.archive, &options).unwrap(), planned);
    // What a merged segment spends on its contents is not counted.
    assert!((size - 2 * planned.bytes..=size - planned.bytes).contains(&folder_len(&site)));
    assert_eq!(site.history(Start::After(positions[1].0)).unwrap_err().kind(), ErrorKind::Gap);

    (options.keep, options.before) = (0, Some(positions[1].0));
    assert!(prune(&site.archive, &options).is_err());
    let (kept, had) = positions[22];
    options.before = Some(kept);
    assert!(prune(&site.archive, &options).unwrap().generations > 0);
    assert_eq!(site.history(Start::After(kept)).unwrap().ids, ids(had as i64 + 1..=31));
    let mut restore = site.starting(Start::Snapshot);
    restore.until = Some(kept);
    assert_eq!(History::read(&site.joined(), restore).unwrap().ids, ids(1..=had as i64));

    prune(&site.archive, &PruneOptions::new()).unwrap();
    assert_eq!(site.manifests()[0].sequence, *bases.last().unwrap());
    assert_eq!(site.history(Start::Snapshot).unwrap().ids, ids(1..=31));
}

#[test]
fn what_a_killed_prune_leaves_is_restorable_and_is_cleared_by_the_next() {
    let site = filled();
    let before: Vec<_> =
        site.segments().into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
    prune(&site.archive, &PruneOptions::new()).unwrap();
    let (manifests, size) = (site.manifests(), folder_len(&site));
    for (bytes, path) in before.iter().rev() {
        fs::write(path, bytes).unwrap();
        assert_eq!(site.manifests(), manifests);
        assert_eq!(site.history(Start::Snapshot).unwrap().ids, ids(1..=31));
    }
    assert!(folder_len(&site) > size);
    assert!(prune(&site.archive, &PruneOptions::new()).unwrap().bytes > 0);
    assert_eq!(folder_len(&site), size);
}

#[test]
fn nothing_is_pruned_in_favour_of_a_damaged_base() {
    let site = Site::new();
    let connection = site.connect_rebasing(Some(0));
    connection.execute(CREATE).unwrap();
    insert_with_checkpoints(&connection, 1..=6);
    // The last segment has only the new salt.
    let path = site.segments().into_iter().nth_back(1).unwrap();
    let sound = fs::read(&path).unwrap();
    for at in (0..sound.len()).step_by(97) {
        let mut bytes = sound.clone();
        bytes[at] ^= 1;
        fs::write(&path, bytes).unwrap();
        let size = folder_len(&site);
        assert!(prune(&site.archive, &PruneOptions::new()).is_err(), "byte {at}");
        assert_eq!(folder_len(&site), size);
    }
}

#[test]
fn pruning_is_safe_beside_the_engine() {
    let site = Site::new();
    let connection = site.connect_rebasing(Some(7));
    connection.execute(CREATE).unwrap();
    let pruned = std::thread::scope(|scope| {
        let engine = scope.spawn(|| insert_with_checkpoints(&connection, 1..=150));
        let mut pruned = 0;
        while !engine.is_finished() {
            pruned += prune(&site.archive, &PruneOptions::new()).unwrap().generations;
        }
        pruned
    });
    assert!(pruned > 0);
    assert_eq!((site.manifests().last().unwrap().sequence, site.breaks()), (51, 0));
    assert_eq!(site.history(Start::Snapshot).unwrap().ids, ids(1..=150));
}
