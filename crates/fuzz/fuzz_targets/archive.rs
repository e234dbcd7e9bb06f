//! An archive with one file replaced, under repaired checksums. The first byte picks the file.
#![no_main]

use std::fs;

use mvcc_log_cdc::{Source, Start};
use mvcc_log_format::checksum;
use mvcc_log_fuzz::{drain, repair_frames, scratch, stored_archive};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let files = stored_archive("plain");
    let (path, original) = &files[usize::from(choice) % files.len()];
    let mut bytes = bytes.to_vec();
    if path.extension().is_some_and(|extension| extension == "manifest") {
        bytes.truncate(bytes.iter().position(|&byte| byte == b'\n').unwrap_or(bytes.len()));
        bytes.extend(format!("\n{:08x}\n", checksum(0, &bytes)).into_bytes());
    }
    repair_frames(&mut bytes);
    fs::write(path, bytes).unwrap();
    for start in [Start::Snapshot, Start::Log] {
        drain(Source::open(scratch()), start);
    }
    fs::write(path, original).unwrap();
});
