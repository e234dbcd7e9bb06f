//! Archives that an earlier release stored, read with no engine.

use std::fs;
use std::path::{Path, PathBuf};

use mvcc_log_archive::{PruneOptions, prune};
use mvcc_log_cdc::{CdcError, ChangeStream, ErrorKind, Key, Source, Start, Step, StreamOptions};
use mvcc_log_history::archive::Part;
use mvcc_log_testkit::KEY_256;

const VARIANTS: [&str; 2] = ["plain", "aegis256"];
const CHANGES: [&str; 6] = [
    "insert notes 1",
    "insert notes 2",
    "insert notes 3",
    "delete notes 1",
    "delete notes 3",
    "update memos 2",
];
const FROM_SECOND_BASE: [&str; 2] = ["read notes 2", "update memos 2"];

fn fixture(variant: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(variant)
}

fn copy_of(variant: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture(variant)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

fn rows(folder: &Path, start: Start) -> Result<Vec<String>, CdcError> {
    let mut options = StreamOptions::new().starting(start);
    options.reader.key = Key::from_hex(KEY_256).ok();
    let (mut stream, mut rows) = (ChangeStream::open(&Source::open(folder)?, options)?, Vec::new());
    while let Some(step) = stream.next_step()? {
        let Step::Transaction(transaction) = step else { continue };
        transaction.for_each_row(|row| {
            rows.push(
                [row.action().as_str(), row.table().name(), &row.rowid().to_string()].join(" "),
            );
            Ok::<_, CdcError>(())
        })?;
    }
    Ok(rows)
}

#[test]
fn format_1_gives_its_history_or_its_present() {
    for variant in VARIANTS {
        assert_eq!(rows(&fixture(variant), Start::Snapshot).unwrap(), CHANGES);
        assert_eq!(rows(&fixture(variant), Start::LatestSnapshot).unwrap(), ["read memos 2"]);
    }
}

#[test]
fn format_1_is_pruned_with_no_key() {
    for variant in VARIANTS {
        let copy = copy_of(variant);
        let report = prune(copy.path(), &PruneOptions::new()).unwrap();
        assert_eq!((report.generations, report.kept), (2, 2));
        assert_eq!(rows(copy.path(), Start::Snapshot).unwrap(), FROM_SECOND_BASE);
    }
}

#[test]
fn a_file_that_is_missing_cut_or_changed_is_an_error() {
    type Damage = fn(&Path, Vec<u8>);
    let damages: [Damage; 4] = [
        |path, _| fs::remove_file(path).unwrap(),
        |path, _| fs::write(path, []).unwrap(),
        |path, bytes| fs::write(path, &bytes[..bytes.len() - 3]).unwrap(),
        |path, mut bytes| {
            bytes[100] ^= 4;
            fs::write(path, bytes).unwrap();
        },
    ];
    let parts =
        [(1, Part::Base), (2, Part::Manifest), (2, Part::Schema), (2, Part::Log), (3, Part::Log)];
    for (variant, (sequence, part)) in
        VARIANTS.into_iter().flat_map(|variant| parts.map(|part| (variant, part)))
    {
        for (number, damage) in damages.iter().enumerate() {
            let copy = copy_of(variant);
            let path = copy.path().join(part.name(sequence));
            damage(&path, fs::read(&path).unwrap());
            let start = if part == Part::Base { Start::Snapshot } else { Start::Log };
            let is_lost = (part, number) == (Part::Manifest, 0);
            let expected = if is_lost { ErrorKind::Gap } else { ErrorKind::Corrupt };
            let kind = rows(copy.path(), start).map_err(|error| error.kind());
            assert_eq!(kind, Err(expected), "{variant} {sequence} {part:?}, damage {number}");
        }
    }
}
