//! A second copy of an archive.

use std::fs;

use super::application::{Application, CHECKPOINT, STOCK, Site, TABLE, inserts};
use super::sealed::{segments, with_key};
use crate::common::{Invocation, eventually};

/// An archive, and the same database with the place for a copy.
fn sites() -> (Site, Site) {
    let (site, mut copy) = (Site::new(STOCK), Site::new(STOCK));
    site.run(&format!("{TABLE}{}{CHECKPOINT}", inserts(1..=3)));
    site.run(&inserts([4]));
    copy.engine.db = site.engine.db.clone();
    (site, copy)
}

fn copying(site: &Site, copy: &Site) -> Invocation {
    site.reading(&["archive", "copy"]).arg(&copy.archive)
}

#[test]
#[ignore = "needs the engine"]
fn a_copy_follows_commits_and_prunes() {
    let (site, copy) = sites();
    let follower = Application::start(&mut copying(&site, &copy).arg("--follow").0);
    site.run(&format!("{}{CHECKPOINT}{}", inserts(5..=9), inserts([10])));
    copy.await_archive();
    follower.signal(rustix::process::Signal::TERM);
    follower.finish();
    copy.assert_whole();
    copying(&site, &copy).ok().prints("copied 0 objects");

    site.run(&format!("{}{CHECKPOINT}", inserts(11..=400)));
    site.reading(&["archive", "prune"]).ok();
    copying(&site, &copy).ok();
    eventually("the same spans", || copy.listing()["spans"] == site.listing()["spans"]);
    copy.restore(&[]).engine.contents().assert_is(&site.engine.contents(), "the copy");
}

#[test]
#[ignore = "needs the engine"]
fn neither_damage_nor_loss_is_passed_on() {
    let (site, copy) = sites();
    copying(&site, &copy).ok();
    let (before, expected, known) = (copy.objects(), site.engine.contents(), segments(&site));
    site.run(&inserts([5]));
    let new = segments(&site).into_iter().find(|path| !known.contains(path)).unwrap();
    let mut bytes = fs::read(&new).unwrap();
    bytes[30] ^= 1;
    fs::write(&new, bytes).unwrap();
    copying(&site, &copy).run().exits(3);
    fs::remove_file(&known[0]).unwrap();
    assert_ne!(copying(&site, &copy).run().code, Some(0));
    assert!(copy.objects() == before);
    copy.restore(&[]).engine.contents().assert_is(&expected, "the copy");
    copying(&sites().0, &copy).fails(5, "another archive");
    copying(&site, &site).fails(1, "itself");
}

#[test]
#[ignore = "needs the engine"]
fn a_clear_archive_is_sealed_by_a_copy_which_a_backup_goes_on_in() {
    let (site, mut copy) = sites();
    let file = site.folder.path().join("key.hex");
    fs::write(&file, "1".repeat(64)).unwrap();
    copying(&site, &copy).arg("--to-key-file").arg(&file).ok();
    copy.reading(&["verify"]).run().exits(4);
    with_key(&mut copy, "1");
    assert_eq!(copy.run(&inserts([5])), "");
    copy.assert_whole();
}
