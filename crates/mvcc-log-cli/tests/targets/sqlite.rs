//! The suite on a SQLite file, and the flags that every target takes.

use mvcc_log_servers::sinks::{Sink, Sqlite};
use mvcc_log_testkit::{case, fixtures};

use crate::common::mvcc_log;
use crate::driven::Driven;
use crate::suite;

#[test]
fn flags_name_the_source_and_advice_names_the_flags() {
    let (sink, shop, other) =
        (Sqlite::start(), case("shop", "portable").db(), case("checkpoint", "portable").db());
    sink.replicate(&shop, "r").ok();
    assert_eq!(sink.status(&shop, "r").ok().json()["epoch"], 1);
    sink.replicate(&shop, "r").args(&["--source-name", "acme"]).ok().says("applied 0 transactions");
    sink.replicate(&shop, "r").args(&["--table", "orders"]).fails(1, "--resync");
    sink.replicate(&other, "r").args(&["--source-name", "globex"]).fails(5, "acme");
    sink.replicate(&other, "r").args(&["--source-name", "acme"]).ok().says("gap: ");

    let typed = fixtures().join("types/app.db");
    sink.replicate(&typed, "typed").arg("--as-stored").ok().says("as stored");
    mvcc_log!["diff", typed, sink.url("typed"), "--as-stored"].ok();
}

#[test]
fn the_log_tells_of_the_run_and_of_no_value() {
    suite::the_log_tells_of_the_run_and_of_no_value::<Sqlite>();
}

#[test]
#[ignore = "needs the engine"]
fn kills_lose_and_double_nothing() {
    suite::kills_lose_and_double_nothing::<Sqlite>();
}

#[test]
#[ignore = "needs the engine"]
fn no_file_has_a_hidden_value() {
    suite::no_file_has_a_hidden_value::<Sqlite>();
}
