//! The latency of foreground commits during a migration, at 10,000 and at 100,000 rows.
//!
//! The slowest of ten times as many samples is slower by chance alone, so each large migration is
//! set against ten small ones.

use std::ops::ControlFlow;
use std::thread;
use std::time::{Duration, Instant};

use mvcc_log_ledger::{Submission, migrate};

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/ledger/store.rs"]
mod store;

use store::{Row, Store};

/// Commits every 2 ms, with SQLite's default durability and busy handler, from open to last step.
fn commit_latencies(rows: i64, journal: &str) -> Vec<Duration> {
    let store = Store::wide(&store::rows(rows)).journal(journal);
    // Or else the first commit would pay for flushing the freshly written file.
    std::fs::File::open(&store.path).and_then(|file| file.sync_all()).unwrap();
    store.sql("PRAGMA synchronous = FULL");
    let (path, binding) = (store.path.clone(), Row::new(1).binding);
    let migrator = thread::spawn(move || {
        migrate(path, None, &Default::default(), |_| ControlFlow::Continue(()))
    });

    let (mut latencies, mut ledger) = (Vec::new(), None);
    while !migrator.is_finished() {
        let submission = Submission::new(&binding, &format!("new.{}", latencies.len()), "digest");
        let start = Instant::now();
        let ledger = ledger.get_or_insert_with(|| store.ledger());
        store::new_sequence(store::commit(&store.db, ledger, &submission).unwrap());
        latencies.push(start.elapsed());
        thread::sleep(Duration::from_millis(2));
    }
    assert_eq!(migrator.join().unwrap().unwrap().moved, rows.unsigned_abs());
    latencies
}

fn main() {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    for journal in ["wal", "delete"] {
        let [small, large] = [(10_000, 10), (100_000, 1)].map(|(rows, runs)| {
            let mut all: Vec<_> = (0..runs).flat_map(|_| commit_latencies(rows, journal)).collect();
            all.sort_unstable();
            let [median, p99, slowest] = [50, 99, 100].map(|p| all[(all.len() - 1) * p / 100]);
            println!(
                "{journal:6} {runs:2} x {rows:6} rows: {} commits, median {median:.1?}, \
                 p99 {p99:.1?}, slowest {slowest:.1?}",
                all.len()
            );
            slowest
        });
        println!("{journal:6} slowest, large / small: {:.2}", large.div_duration_f64(small));
    }
}
