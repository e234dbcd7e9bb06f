//! Any source's log as a portable one.

#[allow(dead_code, reason = "these tests use a part")]
#[path = "../../mvcc-log-cdc/tests/stream/reading.rs"]
mod reading;

use std::fs;
use std::path::Path;

use mvcc_log_archive::{ArchiveError, ConvertOptions, ConvertReport, Encryption, convert};
use mvcc_log_cdc::{Cipher, ErrorKind, Key, Source};
use mvcc_log_testkit::synthetic::Growing;
use mvcc_log_testkit::{KEY_128, KEY_256, case, corpus, logs, row_events};
use serde_json::Value;

use crate::reading::{changes, keyed, read, verify};

fn convert_file(
    source: &Path,
    key: Option<&str>,
    out: &Path,
    options: &ConvertOptions,
) -> Result<ConvertReport, ArchiveError> {
    convert(&Source::open(source).unwrap(), keyed(key), out, options)
}

fn overwriting() -> ConvertOptions {
    let mut options = ConvertOptions::new();
    options.overwrite = true;
    options
}

fn encrypting(encryption: Encryption) -> ConvertOptions {
    let mut options = ConvertOptions::new();
    options.encryption = encryption;
    options
}

/// What a row event says, whether or not it has column names.
fn gist(events: &[Value]) -> Vec<Vec<Value>> {
    let listed = |event: &Value, named: &str, bare: &str| {
        event[named]
            .as_object()
            .map_or(event[bare].clone(), |object| object.values().cloned().collect())
    };
    let of = |event: &Value| {
        let key =
            if event["op"] == "delete" { listed(event, "key", "key_values") } else { Value::Null };
        vec![
            event["op"].clone(),
            event["table"].clone(),
            event["rowid"].clone(),
            listed(event, "row", "values"),
            key,
        ]
    };
    row_events(events).into_iter().map(of).collect()
}

#[test]
fn a_converted_log_alone_says_what_its_source_does() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.db-log");
    for case in corpus() {
        convert_file(&case.db(), case.key(), &out, &overwriting()).unwrap();
        let [source, alone] = [&case.db(), &out].map(|path| read(path, keyed(case.key())).ok());
        assert_eq!(gist(&alone.events()), gist(&source.events()), "{case}");
        let survey = verify(&out, keyed(case.key()));
        assert!(survey.failure.is_none(), "{case}: {survey:?}");
        assert_eq!(survey.portable_transactions, survey.transactions, "{case}");
        let cipher = case.key().map(|_| case.variant.as_str());
        assert_eq!(survey.cipher.map(|cipher| cipher.name()), cipher, "{case}");
    }
}

#[test]
fn a_log_can_be_encrypted_rekeyed_and_decrypted() {
    let folder = tempfile::tempdir().unwrap();
    let [sealed, rekeyed, open] =
        ["sealed", "rekeyed", "open"].map(|name| folder.path().join(name));
    let to_key =
        |hex, cipher| encrypting(Encryption::Change { key: Key::from_hex(hex).ok(), cipher });
    let shop = case("shop", "pyturso-0.8.4");

    let chosen = Some(Cipher::Aegis256X2);
    let report = convert_file(&shop.db(), None, &sealed, &to_key(KEY_256, chosen)).unwrap();
    assert_eq!(report.cipher, chosen);
    let report = convert_file(&sealed, Some(KEY_256), &rekeyed, &to_key(KEY_128, None)).unwrap();
    assert_eq!(report.cipher, Some(Cipher::Aes128Gcm));
    read(&rekeyed, keyed(Some(KEY_256))).fails(ErrorKind::Key, "wrong key");
    convert_file(&rekeyed, Some(KEY_128), &open, &encrypting(Encryption::Remove)).unwrap();

    for (log, is_readable) in [(&sealed, false), (&rekeyed, false), (&open, true)] {
        assert_eq!(
            ["customers", "zoe@example.com"]
                .map(|text| logs::contains(&fs::read(log).unwrap(), text)),
            [is_readable; 2]
        );
    }
    changes(&open).ok().model().contents().assert_is(&shop.expected(), "decrypted");
}

#[test]
fn the_source_is_never_overwritten() {
    let source = Growing::shop(8);
    let link = source.folder.path().join("link");
    fs::hard_link(&source.log, &link).unwrap();
    for own in [&source.db, &source.log, &link, &source.db.with_extension("db-wal")] {
        let refused = convert_file(&source.db, None, own, &overwriting());
        assert!(
            matches!(&refused, Err(ArchiveError::Refused { path, reason, .. })
                if path == own && reason.contains("a file of the source")),
            "{refused:?}"
        );
    }
    assert_eq!(fs::read(&source.log).unwrap(), source.bytes);
}

#[test]
fn a_failure_leaves_nothing_and_keeps_what_was_there() {
    let source = Growing::shop(8);
    let out = source.folder.path().join("out");
    let mut damaged = source.bytes.clone();
    damaged[source.frames[5].start + 60] ^= 1;
    fs::write(&source.log, damaged).unwrap();
    let assert_corrupt = |options| match convert_file(&source.db, None, &out, &options) {
        Err(ArchiveError::Source(error)) => assert_eq!(error.kind(), ErrorKind::Corrupt),
        other => panic!("{other:?}"),
    };
    assert_corrupt(ConvertOptions::new());
    assert_eq!(fs::read_dir(source.folder.path()).unwrap().count(), 2);

    fs::write(&out, "precious").unwrap();
    let refused = convert_file(&source.db, None, &out, &ConvertOptions::new());
    assert!(matches!(refused, Err(ArchiveError::Refused { .. })), "{refused:?}");
    assert_corrupt(overwriting());
    assert_eq!(fs::read(&out).unwrap(), b"precious");
}
