//! Tables that are renamed into a filter, and fetched with [`ChangeStream::restart_carrying`].

use std::fs;
use std::path::Path;

use mvcc_log_cdc::{
    CdcError, ChangeStream, SchemaChange, Source, Step, StreamOptions, TableFilter,
};
use mvcc_log_format::{ObjectKind, Value};
use mvcc_log_testkit::synthetic::{Author, TABLE, portable};

/// The rows that come once the stream has gone back for the first table that is renamed to `name`.
fn rows_after_going_back(source: &Path, name: &str) -> Vec<String> {
    let mut options = StreamOptions::new();
    options.filter = TableFilter::new(&[name], &[]).unwrap();
    let mut stream = ChangeStream::open(&Source::open(source).unwrap(), options).unwrap();
    let renamed = loop {
        if let Step::Transaction(transaction) = stream.next_step().unwrap().expect("a rename")
            && let [SchemaChange::Alter { new, .. }, ..] = transaction.schema_changes()
        {
            break new.table().unwrap().id();
        }
    };
    stream.restart_carrying(&[renamed]).unwrap();
    let mut rows = Vec::new();
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else { continue };
        let visited = transaction.for_each_row(|row| {
            rows.push(format!("{} {} {}", row.action().as_str(), row.table().name(), row.rowid()));
            Ok::<_, CdcError>(())
        });
        visited.unwrap();
    }
    rows
}

#[test]
fn a_table_that_is_renamed_out_again_is_carried_no_further() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    for (rowid, name) in (1..).zip(["staging", "shown", "secret"]) {
        author.define(ObjectKind::Table, name, TABLE, Some(&format!("CREATE TABLE {name} (v)")));
        author.end_transaction();
        author.insert(rowid, &[Value::Null]);
        author.end_transaction();
    }
    assert_eq!(
        rows_after_going_back(&author.db(), "shown"),
        ["insert staging 1", "insert shown 2"]
    );
}

/// The stored archive of format 1 renames `notes` in its third generation. Here only the first has a base.
#[test]
fn a_table_that_is_renamed_in_a_later_generation_than_the_base_comes_with_its_rows() {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/../mvcc-log-archive/tests/fixtures/plain");
    let archive = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(stored).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), archive.path().join(entry.file_name())).unwrap();
    }
    let manifest = archive.path().join("0000000003.manifest");
    let line = fs::read_to_string(&manifest)
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .replace("3552295867", "null");
    let checksum = mvcc_log_format::checksum(0, line.as_bytes());
    fs::write(&manifest, format!("{line}\n{checksum:08x}\n")).unwrap();
    fs::remove_file(manifest.with_extension("base")).unwrap();

    let before =
        ["insert notes 1", "insert notes 2", "insert notes 3", "delete notes 1", "delete notes 3"];
    assert_eq!(
        rows_after_going_back(archive.path(), "memos"),
        [&before[..], &["update memos 2"]].concat()
    );
}
