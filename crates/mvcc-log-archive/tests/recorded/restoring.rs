use std::fs;
use std::time::{Duration, Instant, SystemTime};

use mvcc_log_archive::{
    ArchiveError, Backup, BackupMode, Location, Pause, RestoreOptions, RestoreTo, list, restore,
};
use mvcc_log_cdc::{ChangeStream, ErrorKind, Remedy, Source, Start, Step, StreamOptions};
use mvcc_log_history::Next;
use mvcc_log_history::archive::Archive;
use mvcc_log_testkit::simulated::{Call, Checkpoint, Script};

use crate::site::*;

const EACH_KIND: [Checkpoint; 6] = [
    Checkpoint::Whole,
    Checkpoint::Crashed,
    Checkpoint::Whole,
    Checkpoint::FailedLogCut,
    Checkpoint::FailedWalCut,
    Checkpoint::Whole,
];

#[test]
fn a_backup_that_is_restarted_at_every_call_restores_each_commit_byte_for_byte() {
    let script = script(&EACH_KIND);
    let (mut site, mut logs) = (Site::new(&script), Vec::new());
    site.back_up();
    while let Some(call) = site.engine.next_call() {
        site.engine.advance(1);
        assert_eq!(site.back_up().breaks, 0, "after {call:?}");
        logs.extend((call == Call::Append).then(|| site.live_files()[1].clone()));
    }
    let positions = commits(&site.archive, Start::Log).unwrap();
    assert_eq!(timestamps(&positions), Vec::from_iter(1..=13));
    for (index, &position) in positions.iter().enumerate() {
        let (files, reached) = restored(&site.archive, RestoreTo::After(position)).unwrap();
        assert!(
            files == [script.images[index / 2].1.clone(), logs[index].clone()],
            "commit {}",
            index + 1
        );
        assert_eq!(reached, position);
        assert_eq!(
            restored(&site.archive, RestoreTo::Before(position)).unwrap().1.commit_ts().0,
            index as u64
        );
        assert_eq!(commits(&site.archive, Start::After(position)).unwrap(), positions[index + 1..]);
    }
    assert!(restored(&site.archive, RestoreTo::Latest).unwrap().0 == site.live_files());
}

#[test]
fn a_time_has_the_commits_that_were_seen_by_then_and_no_later_one() {
    let (mut site, mut times) = (Site::new(&script(&[Checkpoint::Whole; 8])), Vec::new());
    let too_early = SystemTime::now() - Duration::from_secs(1);
    site.follow(|call| times.extend((call == Call::Append).then(SystemTime::now)));
    for (before, &time) in (0..).zip(&times) {
        assert_eq!(restored(&site.archive, RestoreTo::Time(time)).unwrap().1.commit_ts().0, before);
        assert_eq!(
            timestamps(&commits(&site.archive, Start::Since(time)).unwrap()),
            Vec::from_iter(before + 1..=17)
        );
    }
    let mut stream =
        ChangeStream::open(&Source::open(&site.archive).unwrap(), StreamOptions::new()).unwrap();
    times.push(SystemTime::now());
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else { continue };
        let (number, seen) =
            (transaction.commit_ts().0 as usize, transaction.time().unwrap().unwrap());
        assert!((times[number - 1]..=times[number]).contains(&seen), "commit {number}");
        assert_eq!(
            restored(&site.archive, RestoreTo::Time(seen)).unwrap().1,
            transaction.position()
        );
    }
    let refusal = restored(&site.archive, RestoreTo::Time(too_early)).unwrap_err();
    assert!(
        kind(&refusal) == Some(ErrorKind::Gap) && refusal.to_string().contains("nearest"),
        "{refusal}"
    );
}

#[test]
fn a_missed_checkpoint_is_one_break_that_costs_the_changed_pages() {
    let script = script(&[Checkpoint::Whole; 3]);
    let mut site = Site::new(&script);
    site.engine.advance(1);
    let (before, files_before) = (site.back_up().position.unwrap(), site.live_files());
    let inside = SystemTime::now();
    site.engine.finish();
    assert_eq!(site.back_up().breaks, 1);

    let spans = list(&site.archive).unwrap().spans;
    assert_eq!((spans.len(), spans[1].bases), (2, 0));
    assert!(spans[1].bytes < spans[0].bytes, "{spans:?}");
    assert!(restored(&site.archive, RestoreTo::Latest).unwrap().0 == site.live_files());
    assert!(restored(&site.archive, RestoreTo::After(before)).unwrap().0 == files_before);
    let refusal = restored(&site.archive, RestoreTo::Time(inside)).unwrap_err().to_string();
    assert!(refusal.contains("inside a break") && refusal.contains("nearest times"), "{refusal}");
    assert_eq!(commits(&site.archive, Start::After(before)).unwrap_err().kind(), ErrorKind::Gap);
    assert_eq!(timestamps(&commits(&site.archive, Start::Snapshot).unwrap()), [6, 7]);
}

#[test]
fn a_write_outside_mvcc_mode_is_a_break_and_is_restored() {
    let mut script = script(&[]);
    add_row(script.write_unlogged("DELETE FROM t WHERE rowid < 50"));
    let mut site = Site::new(&script);
    for call in [Call::WalCommit, Call::CutWal] {
        site.engine.advance_through(call);
        site.back_up();
    }
    site.engine.finish();
    assert_eq!((site.back_up().breaks, site.breaks()), (1, 1));
    assert!(restored(&site.archive, RestoreTo::Latest).unwrap().0 == site.live_files());
}

#[test]
fn another_database_is_refused_untouched_unless_it_is_adopted() {
    let site = Site::new(&script(&[Checkpoint::Whole])).run_backed_up();
    let mut other = Site::new(&script(&[Checkpoint::Whole; 4]));
    other.engine.finish();
    other.archive = site.archive.clone();
    let before = objects(&site.archive);
    let Err(ArchiveError::Source(refusal)) = other.try_back_up() else { panic!("it was taken") };
    assert_eq!(
        (refusal.kind(), refusal.remedy(), objects(&site.archive)),
        (ErrorKind::Diverged, Remedy::Adopt, before)
    );
    other.options.adopt = true;
    assert_eq!(other.back_up().breaks, 1);
    assert!(restored(&site.archive, RestoreTo::Latest).unwrap().0 == other.live_files());
}

#[test]
fn nothing_is_replaced_unless_that_is_allowed_and_then_no_old_file_stays() {
    let site = Site::new(&script(&[Checkpoint::Whole])).run_backed_up();
    for existing in ["db", "db-log", "db-wal"] {
        let (folder, mut options) = (tempfile::tempdir().unwrap(), RestoreOptions::new());
        let out = folder.path().join("app.db");
        fs::write(out.with_extension(existing), "precious").unwrap();
        let refusal = restore(&site.archive, &out, &options).unwrap_err();
        assert!(
            matches!(refusal, ArchiveError::Refused { remedy: Remedy::Overwrite, .. }),
            "{refusal}"
        );
        (options.overwrite, options.dry_run) = (true, true);
        restore(&site.archive, &out, &options).unwrap();
        assert_eq!(fs::read(out.with_extension(existing)).unwrap(), b"precious");
        options.dry_run = false;
        restore(&site.archive, &out, &options).unwrap();
        assert!(
            fs::read(&out).unwrap() == site.live_files()[0]
                && !out.with_extension("db-wal").exists()
        );

        // A kill between the two renames leaves only the log.
        fs::remove_file(&out).unwrap();
        restore(&site.archive, &out, &RestoreOptions::new()).unwrap();
    }
}

#[cfg(unix)]
#[test]
fn an_archive_and_a_restore_are_no_more_open_than_the_database() {
    use std::os::unix::fs::PermissionsExt;
    for mode in [0o600, 0o640, 0o644] {
        let site = Site::new(&script(&[]));
        fs::set_permissions(&site.engine.db, PermissionsExt::from_mode(mode)).unwrap();
        let (site, folder) = (site.run_backed_up(), tempfile::tempdir().unwrap());
        restore(&site.archive, &folder.path().join("app.db"), &RestoreOptions::new()).unwrap();
        for file in [objects(&site.archive), objects(folder.path())].concat() {
            assert_eq!(
                file.metadata().unwrap().permissions().mode() & 0o777 & !mode,
                0,
                "{file:?}"
            );
        }
    }
}

#[cfg(unix)]
#[test]
fn a_restore_makes_folders_and_keeps_the_owner_and_mode_of_what_it_replaces() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
    let site = Site::new(&script(&[Checkpoint::Whole])).run_backed_up();
    let (folder, mut options) = (tempfile::tempdir().unwrap(), RestoreOptions::new());
    let out = folder.path().join("new/data/app.db");
    restore(&site.archive, &out, &options).unwrap();
    let files = [out.clone(), out.with_extension("db-log")];
    for file in &files {
        // Only root can give a file away.
        let _ = chown(file, Some(1000), Some(1000));
        fs::set_permissions(file, PermissionsExt::from_mode(0o660)).unwrap();
    }
    let rights = || {
        files
            .each_ref()
            .map(|file| file.metadata().map(|it| (it.uid(), it.gid(), it.mode())).unwrap())
    };
    let before = rights();
    options.overwrite = true;
    assert_eq!((restore(&site.archive, &out, &options).unwrap().kept, rights()), (None, before));
}

#[test]
fn a_held_checkpoint_waits_for_the_first_pages_however_many_they_are() {
    let mut script = Script::new("CREATE TABLE t(v); INSERT INTO t VALUES(zeroblob(5000000))");
    add_row(script.commit("DELETE FROM t", |_| {})).checkpoint(Checkpoint::Whole);
    let mut site = Site::new(&script);
    site.options.mode = BackupMode::AwaitAndFollow;
    let location = Location::Folder(site.archive.clone());
    let mut backup = Backup::new(&site.engine.db, &location, &site.options, drop).unwrap();
    site.engine.advance(2);
    backup.hold(Pause::BeforeWal, Instant::now()).1.unwrap();
    site.engine.finish();
    drop(backup);
    let first = commits(&site.archive, Start::Log).unwrap()[0];
    assert!(restored(&site.archive, RestoreTo::Before(first)).unwrap().0[0] == script.images[0].1);
}

#[test]
fn old_rows_need_no_pages_of_a_first_generation_without_commits() {
    let mut script = Script::new("CREATE TABLE t(v); INSERT INTO t VALUES(1)");
    add_row(script.vacuum());
    let mut site = Site::new(&script);
    site.options.mode = BackupMode::Follow;
    let location = Location::Folder(site.archive.clone());
    let mut backup = Backup::new(&site.engine.db, &location, &site.options, drop).unwrap();
    // Such a pause has it look at the files, and store no pages until some have changed.
    while site.engine.next_call().is_some() {
        backup.hold(Pause::Other, Instant::now()).1.unwrap();
        site.engine.advance(1);
    }
    backup.end();
    while backup.turn(Instant::now()).unwrap() != Next::Done {}
    let index = Archive::open(&site.archive, None).unwrap().index().unwrap();
    assert!(!index.has_image(&index.generations[0]));

    let mut options = StreamOptions::new();
    options.before_images = true;
    let mut stream = ChangeStream::open(&Source::open(&site.archive).unwrap(), options).unwrap();
    let mut positions = Vec::new();
    while let Some(step) = stream.next_step().unwrap() {
        if let Step::Transaction(transaction) = step {
            positions.push(transaction.position());
        }
    }
    assert_eq!((positions.len(), positions), (1, commits(&site.archive, Start::Log).unwrap()));
}
