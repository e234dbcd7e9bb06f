//! Large and hostile input, under a cap on memory and time.

use std::process::Stdio;

use mvcc_log_format::{
    CommitTs, FrameHeader, LogHeader, ObjectKind, Op, OpBody, Record, Salt, TableId, Value, Version,
};
use mvcc_log_testkit::{KEY_256, case};
use mvcc_log_writer::Commit;
use wait4::Wait4;

use crate::common::{Invocation, query};
use crate::synthetic::{Author, database_by_sqlite, portable};

/// 1 GiB of address space and 200 seconds of processor time: far above what is needed, far below what the input asks.
fn capped() -> Invocation {
    Invocation::limited("-v 1048576 -t 200")
}

/// A child starts with its parent's peak, so the input is made by another process, and this one stays small.
#[test]
#[ignore = "run by the test that measures"]
fn author_of_a_million_rows() {
    let Some(folder) = std::env::var_os("AUTHOR_IN") else { return };
    let mut author =
        Author::new(folder.as_ref(), std::env::var_os("MVCC_LOG_KEY").is_some(), portable());
    author.define_table("id INTEGER PRIMARY KEY, note TEXT");
    (1..=1_000_000)
        .for_each(|rowid| author.insert(rowid, &[Value::Null, Value::Text(&[b'x'; 80])]));
    author.end_transaction();
    assert!(std::fs::metadata(author.log).unwrap().len() > 90_000_000);
}

/// Runs alone in a process of its own, for the same reason.
#[test]
#[ignore = "run by the test that measures"]
fn meter_of_a_million_rows() {
    let Some(folder) = std::env::var_os("AUTHOR_IN").map(std::path::PathBuf::from) else { return };
    let key = std::env::var("MVCC_LOG_KEY").ok();
    for arguments in
        [&["verify", "app.db"][..], &["changes", "app.db"], &["replicate", "app.db", "replica.db"]]
    {
        let ended = capped()
            .args(arguments)
            .key(key.as_deref())
            .0
            .current_dir(&folder)
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
            .wait4()
            .unwrap();
        assert!(
            ended.status.success() && ended.rusage.maxrss < 64 << 20,
            "{arguments:?}: {ended:?}"
        );
    }
    assert_eq!(
        query(&folder.join("replica.db"), "SELECT count(*) FROM t").as_deref(),
        Some("1000000")
    );
}

fn a_million_rows(key: Option<&str>) {
    let folder = tempfile::tempdir().unwrap();
    for role in ["author_of_a_million_rows", "meter_of_a_million_rows"] {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child
            .args(["--ignored", role])
            .env("AUTHOR_IN", folder.path())
            .env_remove("MVCC_LOG_KEY")
            .envs(key.map(|key| ("MVCC_LOG_KEY", key)));
        let report = String::from_utf8(child.output().unwrap().stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}

#[test]
fn one_transaction_of_a_million_rows_needs_under_64_mib() {
    a_million_rows(None);
}

#[test]
fn one_encrypted_transaction_of_a_million_rows_needs_under_64_mib() {
    a_million_rows(Some(KEY_256));
}

#[test]
fn keys_of_plain_deletes_are_found_in_several_passes_when_memory_is_short() {
    use mvcc_log_cdc::{CdcError, ChangeStream, Source, Step, StreamOptions};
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
    for length in [400 << 20, 1 << 40, u64::MAX] {
        let mut log = LogHeader::new(Version::V3, Salt(1)).encode().to_vec();
        FrameHeader::plain(CommitTs(1), u32::MAX, length)
            .with_extension(length, u32::MAX)
            .encode(&mut log);
        std::fs::write(folder.path().join("log"), &log).unwrap();
        capped().arg("verify").arg(folder.path().join("log")).ok().prints("torn tail");
        capped().args(&["verify", "-"]).with_input(&log).exits(0).prints("torn tail");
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
        capped().arg("changes").arg(&author.log).run()
    };
    written(&|author| author.commit.set_meta("k", &"v".repeat(9 << 20)))
        .exits(1)
        .says("metadata at offset 56 is over the limit");
    written(&|author| {
        author.define_table(
            &(0..40_000).map(|number| format!("c{number}")).collect::<Vec<_>>().join(","),
        )
    })
    .says("columns");
    for opening in ["(", "(SELECT * FROM ", "NOT ", "-", "CASE WHEN ", "a[(SELECT * FROM ", "a["] {
        written(&|author| author.define_table(&format!("a CHECK ({}", opening.repeat(100_000))))
            .exits(0)
            .says("come as arrays");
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
    let sound = std::fs::read(&db).unwrap();
    // The right-most child of the root, which is page 2: itself, page 1, a leaf that was read, and beyond the file.
    for child in [2u32, 1, 3, 0, u32::MAX] {
        let mut bytes = sound.clone();
        bytes[512 + 8..512 + 12].copy_from_slice(&child.to_be_bytes());
        std::fs::write(&db, bytes).unwrap();
        capped().arg("verify").arg(&db).fails(3, "app.db");
        capped().arg("changes").arg(&db).ok();
    }
    for length in [16, 100, 600, sound.len() - 1] {
        std::fs::write(&db, &sound[..length]).unwrap();
        capped().args(&["changes", "--snapshot"]).arg(&db).fails(3, "corrupt at page");
    }
    let encrypted = case("checkpoint", "aegis256");
    let db = encrypted.copy_to(folder.path());
    let mut bytes = std::fs::read(&db).unwrap();
    bytes[200] ^= 1;
    std::fs::write(&db, bytes).unwrap();
    capped().arg("verify").arg(&db).key(encrypted.key()).fails(3, "corrupt at page 1");
}
