//! Waiting for what can be observed, and never for a time.

use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Only a broken build waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `holds`, and panics if it never does.
#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(comes_true(holds), "gave up waiting for {what}");
}

/// Waits until `holds`, and tells whether it did. For a test that has to clean up before it fails.
pub fn comes_true(holds: impl FnMut() -> bool) -> bool {
    poll(Duration::from_millis(5), holds)
}

/// Waits until these files were seen to change `count` times, or until `is_enough`. With a random count, this picks
/// a moment in the work of the process that writes them, however fast that runs.
#[track_caller]
pub fn file_changes(files: &[PathBuf], count: usize, mut is_enough: impl FnMut() -> bool) {
    let look = || -> Vec<_> {
        let stamp = |file: &PathBuf| file.metadata().map(|file| (file.len(), file.modified().ok()));
        files.iter().map(|file| stamp(file).ok()).collect()
    };
    let (mut last, mut seen) = (look(), 0);
    let has_ended = poll(Duration::from_micros(20), || {
        let now = look();
        seen += usize::from(now != last);
        last = now;
        seen >= count || is_enough()
    });
    assert!(has_ended, "gave up after {seen} of {count} changes to {files:?}");
}

fn poll(pause: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(pause);
    }
    true
}
