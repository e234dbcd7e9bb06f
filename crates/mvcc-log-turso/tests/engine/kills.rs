//! A process with four committing threads, killed at random moments.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::{Arc, RwLock};

use mvcc_log_cdc::Start;
use mvcc_log_testkit::wait;
use mvcc_log_turso::Database;
use mvcc_log_turso::turso_core::LimboError;

use crate::support::*;

/// One in six is aimed at a checkpoint, which leaves 100 at random moments.
const KILLS: i64 = 120;
const THREADS: i64 = 4;
const ROUND: &str = "MVCC_LOG_TEST_ROUND";

#[test]
fn each_acknowledged_commit_is_in_the_database_and_once_in_history() {
    if let Some(site) = Site::of_parent() {
        return commit_until_killed(&site, std::env::var(ROUND).unwrap().parse().unwrap());
    }
    let site = Site::new();
    site.connect().execute(CREATE).unwrap();
    let mut random = fastrand::Rng::with_seed(6);
    let (mut acknowledged, mut followed, mut in_checkpoint) = (BTreeSet::new(), Vec::new(), 0);
    let mut position = site.history(Start::Log).unwrap().end();
    for round in 0..KILLS {
        acknowledged.extend(run_and_kill(&site, round, &mut random));
        in_checkpoint += i64::from(site.wal().metadata().unwrap().len() > 0);
        // A consumer reads the files just as the kill left them.
        let news = site.history(Start::After(position)).unwrap();
        position = news.positions.last().map_or(position, |&(end, _)| end);
        followed.extend(news.ids);
    }
    let stored = stored_ids(&site.connect());
    assert_eq!(stored_ids(&site.stock()), stored);
    assert!(acknowledged.iter().all(|id| stored.binary_search(id).is_ok()));
    let mut history = site.history(Start::Snapshot).unwrap();
    assert_eq!((history.from_snapshot, site.breaks()), (0, 0));
    assert_eq!(history.ids, followed);
    history.ids.sort_unstable();
    assert_eq!(history.ids, stored);

    let (commits, generations) = (acknowledged.len(), site.manifests().len());
    println!(
        "{commits} acknowledged, {generations} generations, {in_checkpoint} kills in a checkpoint"
    );
    assert!(commits > 500 && generations > 20 && in_checkpoint > 0, "the kills proved too little");
}

/// Returns the ids that were acknowledged.
fn run_and_kill(site: &Site, round: i64, random: &mut fastrand::Rng) -> Vec<i64> {
    let mut command = site.child();
    command.env(ROUND, round.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut acknowledged = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .filter_map(|line| line.unwrap().strip_prefix("committed ")?.parse().ok());
    // With no commit to wait for, the kill comes during recovery or soon after.
    let awaited = if round % 6 == 4 { 0 } else { random.usize(1..40) };
    let mut ids: Vec<i64> = acknowledged.by_ref().take(awaited).collect();
    let files = [site.database.clone(), site.log(), site.wal(), site.archive.clone()];
    let mut has_ended = || child.try_wait().unwrap().is_some();
    if round % 6 == 5 {
        // Only a checkpoint fills the WAL.
        let is_in_checkpoint = || site.wal().metadata().unwrap().len() > 0;
        wait::file_changes(&files, 200, || is_in_checkpoint() || has_ended());
        wait::file_changes(&files, random.usize(..3), has_ended);
    } else {
        wait::file_changes(&files, random.usize(..12), has_ended);
    }
    assert_eq!(child.try_wait().unwrap(), None, "it ended by itself");
    child.kill().unwrap();
    child.wait().unwrap();
    ids.extend(acknowledged);
    ids
}

fn commit_until_killed(site: &Site, round: i64) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    let database = site.archived().open(&site.database).unwrap();
    let connection = database.connect().unwrap();
    connection.execute("PRAGMA mvcc_checkpoint_threshold = 1000").unwrap();
    // New tables make each checkpoint change what the ids mean.
    connection.execute(format!("DROP TABLE IF EXISTS side{}", round % 3)).unwrap();
    connection.execute(format!("CREATE TABLE side{}(id INTEGER PRIMARY KEY)", round % 3)).unwrap();
    let turns = Arc::new(RwLock::new(()));
    for thread in 0..THREADS {
        let (database, turns) = (database.clone(), turns.clone());
        std::thread::spawn(move || commit_forever(&database, &turns, round, thread));
    }
    // Standard input ends if the test does, so nothing is left running.
    std::io::stdin().lines().for_each(drop);
    std::process::exit(1);
}

fn commit_forever(database: &Database, turns: &RwLock<()>, round: i64, thread: i64) {
    let connection = database.connect().unwrap();
    connection.execute("PRAGMA synchronous = FULL").unwrap();
    let mut random = fastrand::Rng::with_seed((round * THREADS + thread) as u64);
    for id in (round * THREADS + thread) * 1_000_000.. {
        // The engine checkpoints only while no other transaction is open, so some commits run alone.
        let is_alone = random.u8(..8) == 0;
        let _alone = is_alone.then(|| turns.write().unwrap());
        let _beside_others = (!is_alone).then(|| turns.read().unwrap());
        let side = format!("INSERT INTO side{} VALUES({id})", round % 3);
        match connection.execute(format!("BEGIN CONCURRENT; {}; {side}; COMMIT", insert_sql(id))) {
            Ok(()) => std::io::stdout().write_all(format!("committed {id}\n").as_bytes()).unwrap(),
            Err(LimboError::Busy | LimboError::SchemaConflict | LimboError::SchemaUpdated) => {
                let _ = connection.execute("ROLLBACK");
            }
            Err(error) => panic!("{error}"),
        }
    }
}
