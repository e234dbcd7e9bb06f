use std::fs;

use mvcc_log_archive::{PruneOptions, prune};
use mvcc_log_cdc::archive::{ArchiveFolder, Part};
use mvcc_log_cdc::{ErrorKind, Start};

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
    let folder = ArchiveFolder::at(&site.archive);
    let len = |sequence, part| folder.file(sequence, part).metadata().unwrap().len();
    let bases = bases(&site);
    assert!(bases.len() > 2);
    for pair in bases.windows(2) {
        let logged: u64 = (pair[0]..pair[1]).map(|sequence| len(sequence, Part::Log)).sum();
        let before_last = logged - len(pair[1] - 1, Part::Log);
        assert!((before_last + 1..=logged).contains(&len(pair[0], Part::Base)));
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
    assert_eq!(folder_len(&site), size - planned.bytes);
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
    let (folder, newest) = (ArchiveFolder::at(&site.archive), *bases(&site).last().unwrap());
    for sequence in 1..newest {
        fs::remove_file(folder.file(sequence, Part::Manifest)).unwrap();
        assert_eq!(site.history(Start::Snapshot).unwrap().ids, ids(1..=31));
    }
    assert!(prune(&site.archive, &PruneOptions::new()).unwrap().bytes > 0);
    for &part in Part::ALL {
        assert!(folder.sequences_with(part).unwrap().iter().all(|&sequence| sequence >= newest));
    }
}

#[test]
fn nothing_is_pruned_in_favour_of_a_damaged_base() {
    for part in [Part::Base, Part::Schema] {
        let site = filled();
        let path = ArchiveFolder::at(&site.archive).file(*bases(&site).last().unwrap(), part);
        let mut bytes = fs::read(&path).unwrap();
        bytes[200] ^= 1;
        fs::write(&path, bytes).unwrap();
        let size = folder_len(&site);
        assert!(prune(&site.archive, &PruneOptions::new()).is_err());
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
