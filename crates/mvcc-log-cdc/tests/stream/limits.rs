//! Large and hostile input, under a cap on memory and time.

use std::fs;
use std::path::Path;
use std::sync::mpsc::channel;

use mvcc_log_cdc::reader::LogEnd;
use mvcc_log_cdc::{
    CdcError, ChangeStream, Depth, ErrorKind, Notice, Source, Start, Step, StreamOptions, Survey,
};
use mvcc_log_format::{
    CommitTs, FrameHeader, LogHeader, ObjectKind, Op, OpBody, Record, Salt, TableId, Value, Version,
};
use mvcc_log_testkit::case;
use mvcc_log_testkit::synthetic::{Author, database_by_sqlite, portable};
use mvcc_log_testkit::wait::PATIENCE;
use mvcc_log_writer::Commit;

use crate::reading::{Reading, assert_failure, from, keyed, pipe};

/// Far above what is needed, and far below what the input asks.
const MAX_BYTES: u64 = 256 << 20;

/// Fails if `work` does not end, or holds too much memory at any moment.
#[track_caller]
fn capped<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, ended) = channel();
    std::thread::spawn(move || {
        let mut result = None;
        let memory = allocation_counter::measure(|| result = Some(work()));
        let _ = sender.send((result.unwrap(), memory.bytes_max));
    });
    let (result, peak) = ended.recv_timeout(PATIENCE).expect("it panicked or does not end");
    assert!(peak < MAX_BYTES, "it held {peak} bytes");
    result
}

fn read(path: &Path, start: Start) -> Reading {
    let source = Source::open(path).unwrap();
    capped(move || Reading::of(&source, from(start)))
}

fn verify(source: Source, options: StreamOptions) -> Survey {
    capped(move || Survey::take(&source, options, Depth::Verify))
}

#[test]
fn keys_of_plain_deletes_are_found_in_several_passes_when_memory_is_short() {
    let (folder, index) = (tempfile::tempdir().unwrap(), TableId::new(-4).unwrap());
    let mut author = Author::new(folder.path(), false, Commit::plain(CommitTs(0)));
    author.define_table("k PRIMARY KEY");
    author.define(ObjectKind::Index, "sqlite_autoindex_t_1", index, None);
    author.end_transaction();
    (0..300).for_each(|rowid| author.delete(rowid));
    let key_of = |rowid: i64| vec![rowid as u8; rowid as usize];
    for rowid in (0..300).rev() {
        let (key, mut stored) = (key_of(rowid), Vec::new());
        author
            .commit
            .push(Op::new(
                index,
                OpBody::DeleteIndex(Record::encode(
                    [Value::Blob(&key), Value::Integer(rowid)],
                    &mut stored,
                )),
            ))
            .unwrap();
    }
    author.end_transaction();

    let mut options = StreamOptions::new();
    (options.limits.key_memory, options.reader.limits.buffered_frame) = (2000, 0);
    let (mut stream, mut found) =
        (ChangeStream::open(&Source::open(author.db()).unwrap(), options).unwrap(), 0);
    while let Some(Step::Transaction(transaction)) = stream.next_step().unwrap() {
        let visited = transaction.for_each_row(|row| {
            found += usize::from(row.key().unwrap().eq([Value::Blob(&key_of(row.rowid().0))]));
            Ok::<_, CdcError>(())
        });
        visited.unwrap();
    }
    assert_eq!(found, 300);
}

#[test]
fn a_length_that_nothing_backs_allocates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    for length in [400 << 20, 1 << 40, u64::MAX] {
        let mut log = LogHeader::new(Version::V3, Salt(1)).encode().to_vec();
        FrameHeader::plain(CommitTs(1), u32::MAX, length)
            .with_extension(length, u32::MAX)
            .encode(&mut log);
        fs::write(&path, &log).unwrap();
        for source in [Source::open(&path).unwrap(), pipe(&log)] {
            let survey = verify(source, StreamOptions::new());
            assert!(
                matches!(survey, Survey { end: Some(LogEnd::Torn { .. }), failure: None, .. }),
                "{survey:?}"
            );
        }
    }
}

#[test]
fn too_much_metadata_too_many_columns_and_too_deep_sql_are_refused_or_set_aside() {
    let written = |write: &dyn Fn(&mut Author)| {
        let folder = tempfile::tempdir().unwrap();
        let mut author = Author::new(folder.path(), false, portable());
        write(&mut author);
        author.insert(1, &[Value::Null]);
        author.end_transaction();
        read(&author.log, Start::Log)
    };
    written(&|author| author.commit.set_meta("k", &"v".repeat(9 << 20)))
        .fails(ErrorKind::Unsupported, "metadata at offset 56 is over the limit");
    let columns: Vec<_> = (0..40_000).map(|number| format!("c{number}")).collect();
    written(&|author| author.define_table(&columns.join(",")))
        .fails(ErrorKind::Unsupported, "more than 32767 columns");
    for opening in ["(", "(SELECT * FROM ", "NOT ", "-", "CASE WHEN ", "a[(SELECT * FROM ", "a["] {
        written(&|author| author.define_table(&format!("a CHECK ({}", opening.repeat(100_000))))
            .ok()
            .notes(|notice| matches!(notice, Notice::ColumnsUnknown { .. }));
    }
}

#[test]
fn a_damaged_database_is_named_by_its_page_and_never_loops() {
    let folder = tempfile::tempdir().unwrap();
    let rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 40) INSERT INTO t SELECT zeroblob(300) FROM n";
    let db = database_by_sqlite(
        folder.path(),
        &format!("PRAGMA page_size = 512; CREATE TABLE t(v); {rows}"),
    );
    let sound = fs::read(&db).unwrap();
    // The right-most child of the root, which is page 2: itself, page 1, a leaf that was read, and beyond the file.
    for child in [2u32, 1, 3, 0, u32::MAX] {
        let mut bytes = sound.clone();
        bytes[512 + 8..512 + 12].copy_from_slice(&child.to_be_bytes());
        fs::write(&db, bytes).unwrap();
        let failure = verify(Source::open(&db).unwrap(), StreamOptions::new()).failure.unwrap();
        assert_eq!((failure.kind(), failure.path()), (ErrorKind::Corrupt, &*db));
        read(&db, Start::Log).ok();
    }
    for length in [16, 100, 600, sound.len() - 1] {
        fs::write(&db, &sound[..length]).unwrap();
        read(&db, Start::Snapshot).fails(ErrorKind::Corrupt, "corrupt at page");
    }
    let encrypted = case("checkpoint", "aegis256");
    let db = encrypted.copy_to(folder.path());
    let mut bytes = fs::read(&db).unwrap();
    bytes[200] ^= 1;
    fs::write(&db, bytes).unwrap();
    let survey = verify(Source::open(&db).unwrap(), keyed(encrypted.key()));
    assert_failure(survey.failure.as_ref(), ErrorKind::Corrupt, "corrupt at page 1");
}
