use std::fs;
use std::path::Path;

use mvcc_log_archive::{BackupEvent, RestoreTo};
use mvcc_log_cdc::{Depth, ErrorKind, Source, Start, StreamOptions, Survey};
use mvcc_log_testkit::simulated::Checkpoint;

use crate::site::*;

fn failure_of_verifying(archive: &Path) -> Option<mvcc_log_cdc::CdcError> {
    Survey::take(&Source::open(archive).unwrap(), StreamOptions::new(), Depth::Verify).failure
}

#[test]
fn an_object_that_is_missing_cut_or_changed_is_named_and_never_restored_around() {
    let site = Site::new(&script(&[Checkpoint::Whole; 2])).run_backed_up();
    let (right, all) = (site.live_files(), objects(&site.archive));
    assert!(failure_of_verifying(&site.archive).is_none());
    let mut refusals = 0;
    for path in &all {
        let (sound, name) = (fs::read(path).unwrap(), path.file_name().unwrap().to_str().unwrap());
        let flipped = |at: usize| Some([&sound[..at], &[sound[at] ^ 4], &sound[at + 1..]].concat());
        let cut = [0, sound.len() - 1].map(|len| Some(sound[..len].to_vec()));
        // Nothing shows that the very last one is missing, and it has only a time.
        let missing = (Some(path) != all.last()).then_some(None);
        for damaged in
            (0..sound.len()).step_by(sound.len() / 5).map(flipped).chain(cut).chain(missing)
        {
            damaged.map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes)).unwrap();
            let failure =
                failure_of_verifying(&site.archive).unwrap_or_else(|| panic!("{name} passes"));
            assert!(
                failure.kind() == ErrorKind::Corrupt && failure.path() == path,
                "{name}: {failure}"
            );
            match restored(&site.archive, RestoreTo::Latest) {
                Ok((files, _)) => assert!(files == right, "{name}"),
                Err(error) => {
                    assert!(
                        kind(&error) == Some(ErrorKind::Corrupt)
                            && error.to_string().contains(name),
                        "{name}: {error}"
                    );
                    refusals += 1;
                }
            }
            match commits(&site.archive, Start::Log) {
                Ok(positions) => assert_eq!(timestamps(&positions), [1, 2, 3, 4, 5], "{name}"),
                Err(error) => assert_eq!(
                    (error.kind(), error.path()),
                    (ErrorKind::Corrupt, &**path),
                    "{error}"
                ),
            }
        }
        fs::write(path, sound).unwrap();
    }
    assert!(refusals > all.len());
}

#[test]
fn a_backup_goes_on_after_a_lost_object_with_a_warning_and_a_new_base() {
    let site = Site::new(&script(&[Checkpoint::Whole; 2])).run_backed_up();
    let first = commits(&site.archive, Start::Log).unwrap()[0];
    fs::remove_file(objects(&site.archive).into_iter().nth_back(3).unwrap()).unwrap();
    let mut events = Vec::new();
    backup(&site.engine.db, &site.archive, &site.options, |event| events.push(event)).unwrap();
    assert!(
        matches!(
            events[..],
            [BackupEvent::Unrestorable(_), BackupEvent::Break { .. }, BackupEvent::Restorable]
        ),
        "{events:?}"
    );
    assert!(restored(&site.archive, RestoreTo::Latest).unwrap().0 == site.live_files());
    assert_eq!(restored(&site.archive, RestoreTo::After(first)).unwrap().1, first);
    assert_eq!(failure_of_verifying(&site.archive).unwrap().kind(), ErrorKind::Corrupt);
}

#[test]
fn a_segment_of_another_archive_is_damage() {
    let [site, other] = [(); 2].map(|()| Site::new(&script(&[])).run_backed_up());
    fs::copy(&objects(&other.archive)[2], &objects(&site.archive)[2]).unwrap();
    let refusal = restored(&site.archive, RestoreTo::Latest).unwrap_err().to_string();
    assert!(refusal.contains("another archive"), "{refusal}");
}
