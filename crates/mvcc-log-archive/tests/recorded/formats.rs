//! What was stored: each format as it was first written, and backups that go on from the older ones.

use std::fs;
use std::path::{Path, PathBuf};

use mvcc_log_archive::{
    BackupOptions, PruneOptions, RestoreOptions, RestoreTo, list, prune, restore,
};
use mvcc_log_cdc::{CdcError, ChangeStream, ErrorKind, Key, Source, Start, Step, StreamOptions};
use mvcc_log_history::archive::Archive;
use mvcc_log_testkit::KEY_256;

use crate::site::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn rows(source: &Path, start: Start) -> Vec<String> {
    let mut options = StreamOptions::new().starting(start);
    options.reader.key = Key::from_hex(KEY_256).ok();
    let (mut stream, mut rows) =
        (ChangeStream::open(&Source::open(source).unwrap(), options).unwrap(), Vec::new());
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else { continue };
        let note = |row: &mvcc_log_cdc::RowChange<'_>| {
            rows.push(format!("{} {} {}", row.action().as_str(), row.table().name(), row.rowid()));
            Ok::<_, CdcError>(())
        };
        transaction.for_each_row(note).unwrap();
    }
    rows
}

#[test]
fn format_2_is_read_and_restored() {
    for (name, like) in [("format-2-plain", "plain"), ("format-2-aegis256", "aegis256")] {
        assert_eq!(rows(&fixture(name), Start::Log), rows(&fixture(like), Start::Log));
        let (folder, mut options) = (tempfile::tempdir().unwrap(), RestoreOptions::new());
        let out = folder.path().join("app.db");
        let keyless = restore(&fixture(name), &folder.path().join("keyless.db"), &options);
        assert_eq!(
            keyless.err().as_ref().and_then(kind),
            (like != "plain").then_some(ErrorKind::Key)
        );
        options.reading.reader.key = Key::from_hex(KEY_256).ok();
        assert!(restore(&fixture(name), &out, &options).unwrap().time.is_some());
        assert_eq!(rows(&out, Start::Snapshot), ["read memos 2"]);
    }
}

#[test]
fn format_3_is_restored_on_both_sides_of_its_fork() {
    for (name, abandoned) in [
        ("format-3-plain", "3-x-x-x-12-12-x-719c6bee"),
        ("format-3-aegis256", "3-x-x-x-12-12-x-9e6d916b"),
    ] {
        let newest = ["read memos 2", "read memos 9"];
        for (to, last) in [
            (RestoreTo::Latest, newest[1]),
            (RestoreTo::After(abandoned.parse().unwrap()), newest[0]),
        ] {
            let (folder, mut options) = (tempfile::tempdir().unwrap(), RestoreOptions::new());
            (options.to, options.reading.reader.key) = (to, Key::from_hex(KEY_256).ok());
            restore(&fixture(name), &folder.path().join("app.db"), &options).unwrap();
            let rows = rows(&folder.path().join("app.db"), Start::Snapshot);
            assert_eq!(rows.last().unwrap(), last, "{rows:?}");
        }
        let spans = list(&fixture(name)).unwrap().spans;
        assert_eq!(spans[1].fork.map(|fork| (fork.parent, fork.commit)), Some((1, Some(16))));
    }
}

#[test]
fn format_4_is_format_3_under_a_key() {
    let restored = |name: &str, key: Option<Key>| {
        let (folder, mut options) = (tempfile::tempdir().unwrap(), RestoreOptions::new());
        options.archive_key = key;
        let position = restore(&fixture(name), &folder.path().join("app.db"), &options)?.position;
        Ok((position, rows(&folder.path().join("app.db"), Start::Snapshot)))
    };
    let sealed = restored("format-4-plain", Key::from_hex(KEY_256).ok());
    assert_eq!(sealed.unwrap(), restored("format-3-plain", None).unwrap());
    assert_eq!(
        restored("format-4-plain", None).map_err(|error| kind(&error)),
        Err(Some(ErrorKind::Key))
    );
}

#[test]
fn format_5_gives_the_rows_of_its_pages() {
    let changes =
        "insert notes 1,insert notes 2,insert notes 3,update notes 1,insert notes 4,delete memos 2";
    assert_eq!(rows(&fixture("format-5-plain"), Start::Log).join(","), changes);
    let (_folder, archive, database) = in_use("format-5-plain");
    assert_eq!(rows(&database, Start::Snapshot), rows(&fixture("wal/app.db"), Start::Snapshot));
    assert_eq!(backup(&database, &archive, &BackupOptions::new(), drop).unwrap().breaks, 0);
}

/// A copy of a fixture, and a database that was restored from it.
fn in_use(name: &str) -> (tempfile::TempDir, PathBuf, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let (archive, database) = (folder.path().join("archive"), folder.path().join("app.db"));
    fs::create_dir(&archive).unwrap();
    for file in objects(&fixture(name)) {
        fs::copy(&file, archive.join(file.file_name().unwrap())).unwrap();
    }
    restore(&archive, &database, &RestoreOptions::new()).unwrap();
    (folder, archive, database)
}

#[test]
fn format_2_is_continued_with_no_break_behind_a_guard() {
    let (_folder, archive, database) = in_use("format-2-plain");
    assert_eq!(backup(&database, &archive, &BackupOptions::new(), drop).unwrap().breaks, 0);
    assert_eq!(list(&archive).unwrap().spans.len(), 1);
    assert_eq!(rows(&archive, Start::Log), rows(&fixture("plain"), Start::Log));
    assert!(Archive::open(&archive, None).unwrap().index().unwrap().has_guard());
}

#[test]
fn a_newer_format_is_refused_as_such_and_nothing_is_changed() {
    let (_folder, archive, database) = in_use("format-3-plain");
    let contents = zstd::bulk::compress(br#"{"format":99}"#, 1).unwrap();
    let footer =
        [contents.len() as u32, 13, mvcc_log_format::checksum(0, &contents)].map(u32::to_le_bytes);
    let segment = [&contents, footer.as_flattened(), b"MVCCSEG\n"].concat();
    fs::write(archive.join("000000000013-000000000013.segment"), segment).unwrap();
    let before = objects(&archive);
    for error in [
        backup(&database, &archive, &BackupOptions::new(), drop).unwrap_err(),
        prune(&archive, &PruneOptions::new()).unwrap_err(),
        restored(&archive, RestoreTo::Latest).unwrap_err(),
    ] {
        let is_named = error.to_string().contains("format 99, which needs a newer");
        assert!(is_named && kind(&error) == Some(ErrorKind::Unsupported), "{error}");
    }
    assert_eq!(objects(&archive), before);
}

#[test]
fn format_1_is_restored_where_it_has_a_base() {
    let positions = commits(&fixture("plain"), Start::Log).unwrap();
    let outcomes = positions.iter().map(|&position| {
        restored(&fixture("plain"), RestoreTo::After(position)).map(|(_, at)| at.commit_ts())
    });
    let outcomes: Vec<_> = outcomes.map(|outcome| outcome.map_err(|error| kind(&error))).collect();
    let mut expected: Vec<_> = positions.iter().map(|position| Ok(position.commit_ts())).collect();
    // The second generation has no base, and only its end is the start of one that has.
    expected[2] = Err(Some(ErrorKind::Unsupported));
    assert_eq!(outcomes, expected);
    assert_eq!(restored(&fixture("plain"), RestoreTo::Latest).unwrap().1, positions[5]);
}

/// The fixture's third generation is taken for the open one, and a restore of it for the live database.
#[test]
fn format_1_is_continued_with_no_break_and_pruned_away() {
    let folder = tempfile::tempdir().unwrap();
    let (archive, database) = (folder.path().join("archive"), folder.path().join("app.db"));
    restore(&fixture("plain"), &database, &RestoreOptions::new()).unwrap();
    fs::create_dir(&archive).unwrap();
    for file in objects(&fixture("plain"))
        .iter()
        .filter(|file| !file.to_string_lossy().contains("0000000004"))
    {
        fs::copy(file, archive.join(file.file_name().unwrap())).unwrap();
    }
    let path = archive.join("0000000003.manifest");
    let sealed = fs::read_to_string(&path).unwrap();
    let mut open: serde_json::Value = sealed.lines().next().unwrap().parse().unwrap();
    open["seal"].take();
    let checksum = mvcc_log_format::checksum(0, open.to_string().as_bytes());
    fs::write(path, format!("{open}\n{checksum:08x}\n")).unwrap();
    fs::remove_file(archive.join("0000000003.log")).unwrap();

    assert_eq!(backup(&database, &archive, &BackupOptions::new(), drop).unwrap().breaks, 0);
    assert_eq!(list(&archive).unwrap().spans.len(), 1);
    assert_eq!(
        commits(&archive, Start::Log).unwrap(),
        commits(&fixture("plain"), Start::Log).unwrap()
    );
    assert_eq!(rows(&archive, Start::Snapshot), rows(&fixture("plain"), Start::Snapshot));
    assert_eq!(prune(&archive, &PruneOptions::new()).unwrap().generations, 2);
    assert!(
        objects(&archive)
            .iter()
            .all(|file| file.extension().is_some_and(|kind| kind == "segment" || kind == "start"))
    );
    assert_eq!(restored(&archive, RestoreTo::Latest).unwrap().0[0], fs::read(database).unwrap());
}
