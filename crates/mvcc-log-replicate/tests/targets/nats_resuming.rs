//! Streams that are hard to go on with: large messages, an older envelope, and what newer servers add.

use mvcc_log_replicate::ErrorKind::Refused;
use mvcc_log_replicate::Remedy;
use mvcc_log_servers::Nats;
use mvcc_log_servers::sinks::Sink;
use mvcc_log_testkit::sources::Written;
use mvcc_log_testkit::{case, fixtures, parse_events};
use serde_json::json;

use crate::common::{Driven, debezium};
use crate::nats::{gaps, publish, stop_midway};

#[test]
#[ignore = "needs a server"]
fn messages_that_together_exceed_max_pending_are_read_back() {
    let server = Nats::start_with(|_| "max_payload: 300000\nmax_pending: 500000".into());
    let source = Written::by(
        "CREATE TABLE t(x)\nINSERT INTO t SELECT zeroblob(200000) FROM generate_series(1, 40)\n",
    );
    server.replicate(&source.engine.db, "S").ok();
    // Without the bookmark, the end of the stream has to tell.
    assert_eq!(server.api("STREAM.DELETE.S_mvcc_log", json!({}))["success"], true);
    server.replicate(&source.engine.db, "S").ok().applied(0);
}

#[test]
#[ignore = "needs a server"]
fn a_transaction_that_version_0_1_0_began_is_finished_in_its_envelope() {
    let (server, db) = (Nats::start(), case("shop", "portable").db());
    server.create("S", json!({}));
    let stored =
        parse_events(&std::fs::read(fixtures().join("targets/nats-debezium-1.jsonl")).unwrap());
    let text = |at: usize, name: &str| stored[at][name].as_str().unwrap().to_owned();
    let begun =
        (0..stored.len()).find(|&at| text(at, "mark").contains(r#""part":"more""#)).unwrap();
    let ended =
        (begun..stored.len()).find(|&at| text(at, "mark").contains(r#""part":"last""#)).unwrap();
    for at in 0..=begun {
        publish(&server, &text(at, "subject"), Some(text(at, "mark")), text(at, "payload"));
    }
    server.replicate(&db, "S").events(debezium(false)).ok();

    let today = server
        .replicate(&db, "S")
        .changes_in(debezium(false), mvcc_log_servers::sinks::Stretch::Log);
    let old = (0..=ended).map(|at| text(at, "payload"));
    let expected: Vec<_> = old.chain(today.lines().skip(ended + 1).map(String::from)).collect();
    assert!(expected.len() > ended + 1);
    assert_eq!(server.lines("S").lines().collect::<Vec<_>>(), expected);
}

#[test]
#[ignore = "needs a server"]
fn a_source_that_is_named_in_the_middle_of_a_transaction_gives_no_gap() {
    let (server, source) = (Nats::start(), Written::orders(2, 200));
    let run = |schemas| server.replicate(&source.engine.db, "S").events(debezium(schemas));
    stop_midway(&server, &source, |run| run.events(debezium(true)));
    run(false).advises(Refused, Remedy::SameEvents(debezium(true)));
    source.engine.run("DELETE FROM orders WHERE id = 1\n");
    run(true).named("shop").ok();
    let events = parse_events(server.lines("S").as_bytes());
    let mut names: Vec<_> = events.iter().map(|event| &event["payload"]["source"]["db"]).collect();
    let ops = events.iter().map(|event| event["payload"]["op"].as_str().unwrap());
    assert_eq!(String::from_iter(ops), "r".repeat(399) + "d");
    names.dedup();
    assert_eq!((names, gaps(&server)), (vec![&json!("app"), &json!("shop")], 0));
}

/// These need nats-server 2.11 or later, which MVCC_LOG_NATS can name.
mod newer_nats {
    use mvcc_log_servers::make_certificates;
    use mvcc_log_testkit::wait::eventually;

    use super::*;
    use crate::common::{Run, event, native};

    #[test]
    #[ignore = "needs a server"]
    fn delete_markers_give_no_gap_whether_they_are_there_or_gone() {
        let (server, source) = (Nats::start(), Written::orders(1, 5));
        let second = 1_000_000_000_u64;
        let settings = json!({ "max_age": second, "allow_msg_ttl": true, "subject_delete_marker_ttl": 4 * second });
        server.create("S", settings);
        let count = || server.api("STREAM.INFO.S", json!({}))["state"]["messages"].clone();
        server.replicate(&source.engine.db, "S").ok();
        for (id, are_gone) in [(2, false), (3, true), (4, false)] {
            let ours = server.last_sequence("S");
            source.engine.run(&format!("DELETE FROM orders WHERE id = {id}\n"));
            eventually("a marker", || server.last_sequence("S") > ours || count() == 0);
            eventually("the markers to expire", || !are_gone || count() == 0);
            server.replicate(&source.engine.db, "S").ok().applied(1).lacks(event!(Gap { .. }));
        }
        let events = server.replicate(&source.engine.db, "S").changes(native()).lines().count();
        assert!(server.last_sequence("S") > events as u64, "the server has added no marker");
    }

    #[test]
    #[ignore = "needs a server"]
    fn a_server_that_wants_the_handshake_first_is_reached() {
        let server = Nats::start_with(|folder| {
            make_certificates(folder);
            "tls { cert_file: server.pem, key_file: server.key, handshake_first: true }".into()
        });
        let run = |query: &str| {
            let (port, folder) = (server.port, server.folder().display());
            Run::new(
                &case("shop", "portable").db(),
                &format!("tls://127.0.0.1:{port}/S?tlsca={folder}/{query}"),
            )
        };
        run("ca.pem").ok();
        run("ca.pem&tlsfirst=true").ok().applied(0);
        run("other-ca.pem&tlsfirst=true").fails(Refused, "TLS settings");
    }
}
