use std::fs;

use mvcc_log_testkit::{KEY_128, KEY_256, Model, case, corpus, logs};
use serde_json::Value;

use crate::common::{Invocation, mvcc_log, row_events};
use crate::synthetic::Growing;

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
        mvcc_log!["convert", case.db(), out, "--force"].key(case.key()).ok();
        let (source, alone) = (
            mvcc_log!["changes", case.db()].key(case.key()).ok(),
            mvcc_log!["changes", out].key(case.key()).ok(),
        );
        assert_eq!(gist(&alone.events()), gist(&source.events()), "{case}");
        let summary = mvcc_log!["inspect", out, "--json"].key(case.key()).ok().json();
        assert_eq!(summary["portable_transactions"], summary["transactions"], "{case}");
        assert_eq!(summary["cipher"].as_str(), case.key().map(|_| case.variant.as_str()), "{case}");
    }
}

#[test]
fn a_log_can_be_encrypted_rekeyed_and_decrypted() {
    let folder = tempfile::tempdir().unwrap();
    let [long_key, short_key, sealed, rekeyed, open] =
        ["long", "short", "sealed", "rekeyed", "open"].map(|name| folder.path().join(name));
    fs::write(&long_key, KEY_256).unwrap();
    fs::write(&short_key, KEY_128).unwrap();
    let shop = case("shop", "pyturso-0.8.4");
    mvcc_log![
        "convert",
        shop.db(),
        sealed,
        "--new-key-file",
        long_key,
        "--new-cipher",
        "aegis256x2"
    ]
    .ok()
    .says("aegis256x2");
    mvcc_log!["convert", sealed, rekeyed, "--key-file", long_key, "--new-key-file", short_key]
        .ok()
        .says("aes128gcm");
    mvcc_log!["changes", rekeyed, "--key-file", long_key].fails(4, "wrong key");
    mvcc_log!["convert", rekeyed, open, "--key-file", short_key, "--decrypt"].ok();
    for (log, is_readable) in [(&sealed, false), (&rekeyed, false), (&open, true)] {
        assert_eq!(
            ["customers", "zoe@example.com"]
                .map(|text| logs::contains(&fs::read(log).unwrap(), text)),
            [is_readable; 2]
        );
    }
    Model::of(&mvcc_log!["changes", open].ok().events())
        .contents()
        .assert_is(&shop.expected(), "decrypted");
}

#[test]
fn the_source_is_never_overwritten_and_a_failure_leaves_nothing() {
    let source = Growing::shop(8);
    let [link, out] = ["link", "out"].map(|name| source.folder.path().join(name));
    fs::hard_link(&source.log, &link).unwrap();
    for own in [&source.db, &source.log, &link, &source.db.with_extension("db-wal")] {
        mvcc_log!["convert", source.db, own, "--force"].fails(1, "a file of the source");
    }
    assert_eq!(fs::read(&source.log).unwrap(), source.bytes);
    Invocation::limited("-f 1").arg("convert").arg(&source.db).arg(&out).fails(1, "free space");
    let mut damaged = source.bytes.clone();
    damaged[source.frames[5].start + 60] ^= 1;
    fs::write(&source.log, damaged).unwrap();
    mvcc_log!["convert", source.db, out].run().exits(3);
    assert_eq!(fs::read_dir(source.folder.path()).unwrap().count(), 3);

    fs::write(&out, "precious").unwrap();
    mvcc_log!["convert", source.db, out].fails(1, "--force");
    mvcc_log!["convert", source.db, out, "--force"].run().exits(3);
    assert_eq!(fs::read(&out).unwrap(), b"precious");
}
