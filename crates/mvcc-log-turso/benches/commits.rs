//! Commits per second through our writer, as a ratio to the stock engine with portable logging.
//!
//! Both engines are open at once and take turns at short stretches of one workload, so that the machine's noise falls
//! on both. `cargo bench -p mvcc-log-turso -- ROUNDS` repeats that, and reports the median round.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mvcc_log_turso::OpenOptions;
use mvcc_log_turso::turso_core::{self, Connection, PlatformIO, SqliteDialect};

const TURNS: usize = 500;
const NOTE: &str = "deliver to the side door between nine and five";

/// 200,000 one-row transactions: 60% inserts, 30% updates, 10% deletes.
fn small() -> Vec<String> {
    let (mut random, mut last) = (fastrand::Rng::with_seed(1), 0);
    let statement = |_| match random.u8(..10) {
        6..9 if last > 0 => {
            format!("UPDATE orders SET status='paid' WHERE id={}", random.u32(1..=last))
        }
        9 if last > 0 => format!("DELETE FROM orders WHERE id={}", random.u32(1..=last)),
        _ => {
            last += 1;
            let (customer, total) = (random.u32(..50_000), f64::from(random.u32(..9973)) / 8.0);
            format!(
                "INSERT INTO orders VALUES({last}, {customer}, 'new', {total:?}, 'order {last}, {NOTE}')"
            )
        }
    };
    (0..200_000).map(statement).collect()
}

/// 1,000,000 inserts in transactions of 1,000 rows.
fn bulk() -> Vec<String> {
    let statement = |first| {
        format!(
            "INSERT INTO orders SELECT value, value * 7919 % 50000, 'new', value % 9973 / 8.0, \
             printf('order %d, {NOTE}', value) FROM generate_series({first}, {first} + 999)"
        )
    };
    (1..1_000_000).step_by(1000).map(statement).collect()
}

fn stock(path: &Path) -> Result<Arc<Connection>> {
    let options = turso_core::OpenOptions::new(Arc::new(SqliteDialect));
    let path = path.to_str().context("the temporary folder's path is not UTF-8")?;
    let connection =
        turso_core::Database::open(Arc::new(PlatformIO::new()?), path, options)?.connect()?;
    connection.set_portable_logical_changes_enabled(true);
    connection.execute("PRAGMA journal_mode = 'mvcc'")?;
    Ok(connection)
}

/// The seconds that the stock engine and ours took.
fn round(statements: &[String]) -> Result<[f64; 2]> {
    let folder = tempfile::tempdir()?;
    let path = |name: &str| folder.path().join(name);
    let ours = OpenOptions::new().archive(path("history")).open(path("ours.db"))?.connect()?;
    let sides = [stock(&path("stock.db"))?, ours];
    for side in &sides {
        side.set_mvcc_log_meta("client".into(), Some("bench".into()));
        side.execute("PRAGMA synchronous = OFF; PRAGMA mvcc_checkpoint_threshold = -1")?;
        side.execute("CREATE TABLE orders(id INTEGER PRIMARY KEY, customer INTEGER, status TEXT, total REAL, note TEXT)")?;
    }
    let mut spent = [Duration::ZERO; 2];
    for (turn, stretch) in statements.chunks(statements.len() / TURNS).enumerate() {
        for side in [turn % 2, 1 - turn % 2] {
            let start = Instant::now();
            stretch.iter().try_for_each(|statement| sides[side].execute(statement))?;
            spent[side] += start.elapsed();
        }
    }
    let logged = |name| path(name).metadata().map(|log| log.len());
    ensure!(logged("stock.db-log")? == logged("ours.db-log")?, "the two logs differ in length");
    Ok(spent.map(|spent| spent.as_secs_f64()))
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, unoptimized.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let rounds = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(5).max(1);
    for (name, statements) in [("small", small()), ("bulk", bulk())] {
        let mut results = (0..rounds).map(|_| round(&statements)).collect::<Result<Vec<_>>>()?;
        let ratio = |&[stock, ours]: &[f64; 2]| stock / ours;
        results.sort_by(|first, second| ratio(first).total_cmp(&ratio(second)));
        let median = results[rounds / 2];
        let [stock, ours] = median.map(|seconds| statements.len() as f64 / seconds);
        let (low, high) = (ratio(&results[0]), ratio(&results[rounds - 1]));
        println!(
            "{name}: stock {stock:.0}/s, ours {ours:.0}/s, ratio {:.3} ({low:.3} to {high:.3} in {rounds} rounds)",
            ratio(&median)
        );
    }
    Ok(())
}
