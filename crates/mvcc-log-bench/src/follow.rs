//! A follower's latency beside a live engine, and what it costs while nothing happens.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mvcc_log_testkit::{Engine, Setup};

use crate::measure::{Usage, ours, verdict};

const COMMITS: u32 = 10_000;
const INTERVAL: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_secs(10);

pub(crate) fn run() -> Result<()> {
    let folder = mvcc_log_bench::scratch()?;
    let engine = Engine::new(folder.path(), Setup::default());
    engine.run("CREATE TABLE t(id INTEGER PRIMARY KEY, note TEXT)\n");
    let follow = || ours("changes").arg(&engine.db).arg("--follow").stdout(Stdio::piped()).spawn();

    let (start, mut follower) = (Instant::now(), follow()?);
    std::thread::sleep(IDLE);
    follower.kill()?;
    let share = 100.0 * Usage::of(follower, start)?.0.share_of_a_core();
    println!(
        "follow, idle: {share:.2}% of a core, with its start (goal 0.5): {}",
        verdict(share < 0.5)
    );

    let (mut follower, mut writer) = (follow()?, engine.start());
    let (events, mut statements) = (
        BufReader::new(follower.stdout.take().context("a pipe")?),
        writer.stdin.take().context("a pipe")?,
    );
    let arrivals = std::thread::spawn(move || {
        let inserts = events
            .lines()
            .map_while(Result::ok)
            .filter(|line| line.starts_with(r#"{"op":"insert""#));
        inserts.take(COMMITS as usize).map(|_| Instant::now()).collect::<Vec<_>>()
    });
    statements.write_all(b"PRAGMA synchronous = OFF\n")?;
    let start = Instant::now() + Duration::from_millis(500);
    let mut sent = Vec::new();
    for commit in 0..COMMITS {
        std::thread::sleep((start + INTERVAL * commit).saturating_duration_since(Instant::now()));
        sent.push(Instant::now());
        statements.write_all(
            format!("INSERT INTO t VALUES({commit}, 'deliver to the side door')\n").as_bytes(),
        )?;
    }
    drop(statements);
    writer.wait()?;
    std::thread::sleep(Duration::from_secs(1));
    follower.kill()?;
    follower.wait()?;
    let arrivals = arrivals.join().unwrap_or_default();
    ensure!(arrivals.len() == sent.len(), "{} of {} events arrived", arrivals.len(), sent.len());
    let mut delays: Vec<f64> = arrivals
        .iter()
        .zip(&sent)
        .map(|(arrived, sent)| (*arrived - *sent).as_secs_f64() * 1e3)
        .collect();
    delays.sort_by(f64::total_cmp);
    let (median, high) = (delays[delays.len() / 2], delays[delays.len() * 99 / 100]);
    println!(
        "follow, statement to event: {median:.2} ms median, {high:.2} ms at the 99th percentile (goal 1): {}",
        verdict(high < 1.0)
    );
    Ok(())
}
