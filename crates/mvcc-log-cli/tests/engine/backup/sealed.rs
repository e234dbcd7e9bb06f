//! Archives with a key of their own.

use std::fs;
use std::path::PathBuf;

use super::application::{CHECKPOINT, STOCK, Site};

const SCRIPT: &str = "CREATE TABLE patients(id INTEGER PRIMARY KEY, diagnosis)\nINSERT INTO patients VALUES(1, 'hiccups')\n";

pub(super) fn with_key(site: &mut Site, digit: &str) {
    site.variables = vec![("MVCC_LOG_ARCHIVE_KEY".into(), digit.repeat(64))];
}

fn sealed() -> Site {
    let mut site = Site::new(STOCK);
    with_key(&mut site, "1");
    site.run(&format!("{SCRIPT}{CHECKPOINT}INSERT INTO patients VALUES(2, 'hiccups')\n"));
    site.run("UPDATE patients SET diagnosis = 'cured' WHERE id = 1\n");
    site
}

pub(super) fn segments(site: &Site) -> Vec<PathBuf> {
    let is_segment = |path: &PathBuf| path.extension() == Some("segment".as_ref());
    let mut segments = Vec::from_iter(site.objects().into_keys().filter(is_segment));
    // The last is the guard, which has no history.
    segments.pop();
    segments
}

#[test]
#[ignore = "needs the engine"]
fn every_reader_needs_the_key_and_no_object_shows_anything() {
    let mut site = sealed();
    site.assert_whole();
    site.reading(&["query"]).arg("SELECT diagnosis FROM patients").ok().prints("cured");
    site.reading(&["history"]).args(&["patients", "1"]).ok().prints("hiccups");
    let before = site.objects();
    for (path, bytes) in &before {
        let count = |text: &[u8]| bytes.windows(text.len()).filter(|&it| it == text).count();
        assert_eq!(
            ["patients", "hiccups", "SQLite", "app.db"].map(|it| count(it.as_bytes())),
            [0; 4],
            "{path:?}"
        );
        // Only the clear ending, which tells the format, has a frame of zstd.
        assert!(count(b"\x28\xb5\x2f\xfd") <= 1, "{path:?}");
    }
    site.engine.run("DELETE FROM patients\n");
    for digit in ["", "2"] {
        with_key(&mut site, digit);
        for words in [&["verify"][..], &["changes"], &["archive", "list"], &["archive", "prune"]] {
            site.reading(words).fails(4, "--archive-key-file");
        }
        site.reading(&["restore"]).arg(site.folder.path().join("out.db")).run().exits(4);
        assert_eq!(site.backup().args(&["--", "echo", "started"]).run().exits(4).text(), "");
    }
    assert!(site.objects() == before, "a run without the key has changed the archive");
}

#[test]
#[ignore = "needs the engine"]
fn an_object_that_is_altered_swapped_or_foreign_is_damage() {
    let (site, other) = (sealed(), sealed());
    let (own, foreign) = (segments(&site), segments(&other));
    let [first, last] = [&own[0], &own[own.len() - 1]];
    let mut flipped = fs::read(first).unwrap();
    flipped[20] ^= 1;
    for (path, bytes) in [
        (first, flipped),
        (first, fs::read(last).unwrap()),
        (first, fs::read(&foreign[0]).unwrap()),
        (last, fs::read(first).unwrap()),
    ] {
        let sound = fs::read(path).unwrap();
        fs::write(path, bytes).unwrap();
        site.reading(&["verify"]).run().exits(3);
        fs::write(path, sound).unwrap();
    }
    site.reading(&["verify"]).ok();
}

#[test]
#[ignore = "needs the engine"]
fn a_key_is_changed_with_no_segment_rewritten() {
    let mut site = sealed();
    let stored =
        |site: &Site| Vec::from_iter(segments(site).iter().map(|path| fs::read(path).unwrap()));
    let (before, file) = (stored(&site), site.folder.path().join("new.hex"));
    fs::write(&file, "3".repeat(64) + "\n").unwrap();
    site.reading(&["archive", "rekey"]).arg("--new-key-file").arg(&file).ok().prints("1 key");
    assert!(stored(&site) == before);
    site.reading(&["verify"]).run().exits(4);
    with_key(&mut site, "3");
    site.run("DELETE FROM patients WHERE id = 2\n");
    site.assert_whole();
}

#[test]
#[ignore = "needs the engine"]
fn a_key_that_would_seal_nothing_is_refused() {
    let mut site = Site::new(STOCK);
    site.engine.run(SCRIPT);
    site.backup().key(Some(&"1".repeat(64))).fails(4, "--archive-key-file");
    assert!(!site.archive.exists() || segments(&site).is_empty());
    site.backup().ok();
    with_key(&mut site, "1");
    site.backup().fails(4, "--to-key-file");
    site.variables[0].1.truncate(32);
    site.backup().fails(4, "32 bytes");
}
