//! An archive of format 2 with one segment changed: its stored bytes, or its contents under a repaired checksum.
//!
//! The first byte picks the segment and which of the two. The rest are changes of three bytes: where, and to what.
#![no_main]

use std::fs;

use mvcc_log_archive::{RestoreOptions, list, restore};
use mvcc_log_cdc::{Depth, Source, Start, StreamOptions, Survey};
use mvcc_log_format::checksum;
use mvcc_log_fuzz::{drain, scratch, stored_archive};

const FOOTER_LEN: usize = 20;
/// What keeps JSON readable most often, and makes its numbers extreme.
const PIECES: [&str; 8] =
    ["0", "1", "9", "", "99999", "4294967295", "18446744073709551615", "null"];

fn with_changed_contents(segment: &[u8], changes: &[[u8; 3]]) -> Vec<u8> {
    let (body, footer) = segment.split_at(segment.len() - FOOTER_LEN);
    let stored_len = u32::from_le_bytes(footer.as_chunks().0[0]) as usize;
    let (blobs, contents) = body.split_at(body.len() - stored_len);
    let mut json = String::from_utf8(zstd::decode_all(contents).unwrap()).unwrap();
    for &[low, high, how] in changes {
        let from = usize::from(u16::from_le_bytes([low, high])) % json.len();
        let Some(start) = json[from..].find(|next: char| next.is_ascii_digit()).map(|at| from + at)
        else {
            continue;
        };
        let digits = if how & 8 == 0 {
            1
        } else {
            json[start..].find(|next: char| !next.is_ascii_digit()).unwrap_or(1)
        };
        json.replace_range(start..start + digits, PIECES[usize::from(how & 7)]);
    }
    let contents = zstd::bulk::compress(json.as_bytes(), 1).unwrap();
    let lengths =
        [contents.len() as u32, json.len() as u32, checksum(0, &contents)].map(u32::to_le_bytes);
    [blobs, &contents, lengths.as_flattened(), &footer[12..]].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, changes)) = bytes.split_first() else { return };
    let (segments, changes) = (stored_archive("format-2-plain"), changes.as_chunks::<3>().0);
    let (path, original) = &segments[usize::from(choice >> 1) % segments.len()];
    let mut changed = original.clone();
    if choice & 1 == 0 {
        changed = with_changed_contents(original, changes);
    } else {
        for &[low, high, value] in changes {
            changed[usize::from(u16::from_le_bytes([low, high])) % original.len()] = value;
        }
    }
    fs::write(path, changed).unwrap();
    for start in [Start::Snapshot, Start::Log, Start::Since(std::time::SystemTime::now())] {
        drain(Source::open(scratch()), start);
    }
    if let Ok(source) = Source::open(scratch()) {
        Survey::take(&source, StreamOptions::new(), Depth::Verify);
    }
    let _ = list(scratch());
    let _ = restore(
        scratch(),
        &tempfile::tempdir().unwrap().path().join("app.db"),
        &RestoreOptions::new(),
    );
    fs::write(path, original).unwrap();
});
