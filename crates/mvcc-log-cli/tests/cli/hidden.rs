//! `--exclude-column` and `--hash-column` on stored files.

use mvcc_log_format::Value;
use mvcc_log_testkit::synthetic::{Author, portable};
use mvcc_log_testkit::{Contents, Model, case};
use serde_json::json;

use crate::common::{Invocation, execute, mvcc_log, row_events};

const KEY: &str = "sixteen bytes or more";

fn keyed(mut invocation: Invocation, key: &str) -> Invocation {
    invocation.0.env("MVCC_LOG_HASH_KEY", key);
    invocation
}

#[test]
fn no_format_has_a_hidden_value() {
    let hiding = [
        "--exclude-column",
        "CUSTOMERS.email",
        "--hash-column",
        "c*.na?e",
        "--before-images",
        "--snapshot",
    ];
    for format in ["json", "text", "debezium"] {
        let changes =
            mvcc_log!["changes", case("shop", "portable").db(), "--format", format, "-vv"];
        let outcome = keyed(changes, KEY).args(&hiding).ok().prints("120.25");
        let all = format!("{}{}", outcome.text(), outcome.stderr);
        assert!(
            !["Zoë", "李雷", "example.com", "email"].iter().any(|value| all.contains(value)),
            "{all}"
        );
    }
}

#[test]
fn a_pattern_in_quotes_hides_what_it_names() {
    for (option, pattern) in [
        ("--exclude-column", r#""customers"."email""#),
        ("--exclude-column", "`customers`.`email`"),
        ("--exclude-column", "[customers].[email]"),
        ("--exclude-column", "'*.email'"),
        ("--exclude-column", " customers. email"),
        ("--exclude", r#""customers""#),
        ("--exclude", "'cust*'"),
    ] {
        let changes =
            mvcc_log!["changes", case("shop", "plain").db(), "--snapshot", option, pattern];
        assert!(!changes.ok().prints("120.25").text().contains("example.com"), "{pattern}");
    }
}

#[test]
fn a_hidden_key_leaves_consistent_events() {
    for variant in ["plain", "portable"] {
        let case = case("shifted", variant);
        for option in ["--exclude-column", "--hash-column"] {
            let changes =
                || keyed(mvcc_log!["changes", case.db(), option, "*.k", "--snapshot"], KEY);
            let [without, with] = [changes(), changes().arg("--before-images")]
                .map(|run| Model::of(&run.ok().events()));
            assert_eq!(without.contents(), with.contents());
            let counts = |contents: Contents| {
                Vec::from_iter(contents.tables.values().map(|rows| rows.len()))
            };
            assert_eq!(counts(with.contents()), counts(case.expected()));
        }
    }
}

#[test]
fn hashes_are_hmacs_that_join_as_the_values_do() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table("v");
    let text = Value::Text(b"Hi There");
    let values = [
        text,
        Value::Null,
        Value::Integer(1),
        Value::Real(1.0),
        Value::Text(b"1"),
        Value::Blob(b"1"),
        Value::Real(1.5),
    ];
    (1..).zip(values).for_each(|(rowid, value)| author.insert(rowid, &[value]));
    author.end_transaction();
    let changes = || mvcc_log!["changes", author.db(), "--hash-column", "t.v"];
    let hashes = |invocation: Invocation| {
        Vec::from_iter(
            row_events(&invocation.ok().events()).iter().map(|event| event["row"]["v"].clone()),
        )
    };
    let found = hashes(keyed(changes(), KEY));
    // What `openssl dgst -sha256 -hmac` gives.
    assert_eq!(
        found[..2],
        [json!("a9eaaa2ef3ee73652c4fa1763802ed0fc03bc206b5b2a5317270550d0609fb7e"), json!(null)]
    );
    assert_eq!(found[2], found[3]);
    assert_eq!(std::collections::HashSet::<_>::from_iter(&found).len(), 6);
    assert_ne!(hashes(keyed(changes(), &KEY.to_uppercase()))[0], found[0]);

    let file = folder.path().join("key");
    let utf16: Vec<u8> =
        format!("\u{feff}{KEY}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [format!("{KEY}\n").as_bytes(), format!("\u{feff}{KEY}\r\n").as_bytes(), &utf16] {
        std::fs::write(&file, saved).unwrap();
        assert_eq!(hashes(changes().arg("--hash-key-file").arg(&file)), found);
    }
    for unfit in [&b" \n"[..], b"\x80\x81", &[b'x'; 5000]] {
        std::fs::write(&file, unfit).unwrap();
        changes().arg("--hash-key-file").arg(&file).fails(4, "not a key");
    }
    changes().fails(4, "MVCC_LOG_HASH_KEY");
    for weak in ["fifteen bytes..", "${THE_SECRET_HASH_KEY}"] {
        assert_eq!(keyed(changes(), weak).fails(4, "at least 16 bytes").text(), "");
    }
}

#[test]
fn what_cannot_be_hidden_stops_the_run_before_any_row() {
    let excluding = |pattern: &str| {
        mvcc_log!["changes", case("shop", "portable").db(), "--exclude-column", pattern]
    };
    for (pattern, code, cause) in [
        ("customers.emial", 1, "matches no column"),
        ("*.emial", 1, "matches no column"),
        ("clients.email", 1, "although table \"customers\" has a column \"email\""),
        ("customers.id", 1, "is its rowid"),
        ("email", 2, "TABLE.COLUMN"),
        ("customers.[", 2, "backslash"),
    ] {
        assert!(
            row_events(&excluding(pattern).fails(code, cause).events()).is_empty(),
            "{pattern}"
        );
    }
    excluding("clients.phone").ok().says("matches no table yet");
    let unnamed = case("checkpoint", "portable").log();
    let refusal = mvcc_log!["changes", unnamed, "--exclude-column", "*.v"].run().exits(1);
    assert!(row_events(&refusal.events()).is_empty());
}

#[test]
fn a_replica_keeps_to_its_columns_and_its_key() {
    let (folder, db) = (tempfile::tempdir().unwrap(), case("shop", "portable").db());
    let replica = folder.path().join("replica.db");
    let hashing = ["--hash-column", "customers.email"];
    let replicate = |key: &str| keyed(mvcc_log!["replicate", db, replica], key);
    replicate(KEY).ok();
    replicate(KEY).args(&hashing).fails(1, "--resync");
    replicate(KEY).args(&hashing).arg("--resync").ok();
    assert!(!String::from_utf8_lossy(&std::fs::read(&replica).unwrap()).contains("example.com"));
    replicate(KEY).args(&hashing).ok().says("applied 0");
    replicate("another key of some length").args(&hashing).fails(1, "--resync");
    replicate(KEY).fails(1, "--resync");
    assert_eq!(
        mvcc_log!["status", replica, "--json"].ok().json()["hash_column"],
        json!(["customers.email"])
    );
    keyed(mvcc_log!["diff", db, replica], KEY).ok();
    keyed(mvcc_log!["diff", db, replica], KEY).args(&hashing).ok();
    mvcc_log!["diff", db, replica].fails(1, "MVCC_LOG_HASH_KEY");
    keyed(mvcc_log!["diff", db, replica, "--exclude-column", "orders.total"], KEY)
        .fails(1, "built with");
}

#[test]
fn damage_past_the_end_of_a_run_does_not_stop_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table("id, v");
    for rowid in 1..=3 {
        author.insert(rowid, &[Value::Integer(rowid), Value::Text(b"private")]);
        author.end_transaction();
    }
    let changes = || mvcc_log!["changes", author.db(), "--exclude-column", "t.v"];
    let sound = changes().ok();
    assert_eq!(sound.stderr, "");
    let events = sound.events();
    let first = events.iter().find_map(|event| event["position"].as_str()).unwrap();

    // The damage lies past the end of this run, so only the look ahead meets it.
    let log = folder.path().join("app.db-log");
    let mut bytes = std::fs::read(&log).unwrap();
    let second = mvcc_log_testkit::logs::frames(&bytes, 0).into_iter().nth_back(1).unwrap();
    bytes[second.end - 10] ^= 1;
    std::fs::write(&log, bytes).unwrap();
    assert!(!changes().args(&["--until", first]).ok().text().contains("private"));
}

#[test]
fn a_target_keeps_a_key_that_is_too_short_for_a_new_one() {
    let (folder, db) = (tempfile::tempdir().unwrap(), case("shop", "portable").db());
    let replica = folder.path().join("replica.db");
    let replicate = |key: &str| {
        keyed(mvcc_log!["replicate", db, replica, "--hash-column", "customers.email"], key)
    };
    replicate("short").fails(4, "at least 16 bytes");
    replicate(KEY).ok();
    // The state as it was stored while any key was taken.
    let key = mvcc_log_cdc::HashKey::from_text(b"short").unwrap();
    let fingerprint =
        mvcc_log_cdc::ColumnFilter::new().hashing("t.c", &key).unwrap().to_hidden_columns().key;
    let name = json!({ "pattern": "customers.email", "table": "customers", "column": "email", "is_present": true });
    let columns =
        json!({ "exclude": [], "hash": ["customers.email"], "key": fingerprint, "names": [name] });
    let selection = json!({ "tables": [[], []], "columns": columns });
    execute(&replica, &format!("UPDATE _mvcc_log_state SET selection = '{selection}'"));
    replicate("short").ok();
    replicate("short").args(&["--exclude-column", "orders.total", "--resync"]).ok();
    keyed(mvcc_log!["diff", db, replica], "short").ok();
    replicate("other").arg("--resync").fails(4, "at least 16 bytes");
}
