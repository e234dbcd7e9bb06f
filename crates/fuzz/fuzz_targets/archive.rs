//! An archive with one file replaced, under repaired checksums. The first byte picks the file.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;

use mvcc_log_cdc::{Source, Start};
use mvcc_log_format::checksum;
use mvcc_log_fuzz::{drain, repair_frames, scratch};

/// The files of a stored archive, in order of name, each already in the scratch folder.
fn originals() -> &'static [(PathBuf, Vec<u8>)] {
    static FILES: OnceLock<Vec<(PathBuf, Vec<u8>)>> = OnceLock::new();
    FILES.get_or_init(|| {
        let stored = fs::read_dir(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../mvcc-log-archive/tests/fixtures/plain"
        ))
        .unwrap()
        .map(Result::unwrap);
        let mut files: Vec<_> = stored
            .map(|entry| (scratch().join(entry.file_name()), fs::read(entry.path()).unwrap()))
            .collect();
        files.sort();
        files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        files
    })
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let (path, original) = &originals()[usize::from(choice) % originals().len()];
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
