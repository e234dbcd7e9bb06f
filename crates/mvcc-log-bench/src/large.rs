//! Gap rates and snapshot costs on large and busy databases. It reads `/proc`, so it needs Linux.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mvcc_log_bench::scratch;
use mvcc_log_testkit::{Engine, Setup};
use tempfile::TempDir;

use crate::backup::run_under_backup;
use crate::measure::{ours, process, report_bytes, verdict};

const MEGABYTES: [u64; 2] = [100, 1000];
const ROWS_PER_MEGABYTE: u64 = 1000;
const CHECKPOINTS: u64 = 100;
/// So many rows of 40 KB take the log past the default threshold.
const COMMITS_PER_CHECKPOINT: u64 = 103;
/// An update of 20 rows adds this to the log.
const UPDATE_LEN: f64 = 20_600.0;
const WRITE_RATE: f64 = 8e6;
const ROUNDS: usize = 3;

/// Stock Turso on a database with the tables `large`, `small` and `hot`, and so many more. SQLite loads it, for speed.
pub(crate) fn database(megabytes: u64, more_tables: usize) -> Result<(TempDir, Engine)> {
    let folder = scratch()?;
    let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
    let columns = Vec::from_iter((0..10).map(|n| format!("column_{n} TEXT DEFAULT ''"))).join(", ");
    let tables =
        String::from_iter((0..more_tables).map(|n| format!("CREATE TABLE t{n}({columns});")));
    let rows = megabytes * ROWS_PER_MEGABYTE;
    rusqlite::Connection::open(&engine.db)?.execute_batch(&format!(
        "PRAGMA journal_mode = OFF; BEGIN; {tables}
         CREATE TABLE large(id INTEGER PRIMARY KEY, body); CREATE TABLE small(id INTEGER PRIMARY KEY, body);
         CREATE TABLE hot(id INTEGER PRIMARY KEY, body);
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
         INSERT INTO large SELECT i, randomblob(1000) FROM n;
         INSERT INTO small SELECT * FROM large LIMIT 100; COMMIT; PRAGMA journal_mode = WAL"
    ))?;
    engine.run(&one_row_and_a_checkpoint(0));
    Ok((folder, engine))
}

/// For a [`database`].
pub(crate) fn one_row_and_a_checkpoint(id: usize) -> String {
    format!("INSERT INTO hot VALUES({id}, 1)\nPRAGMA wal_checkpoint(TRUNCATE)\n")
}

pub(crate) fn gaps() -> Result<()> {
    for (megabytes, more_tables) in MEGABYTES.into_iter().flat_map(|size| [(size, 0), (size, 2000)])
    {
        let (_folder, engine) = database(megabytes, more_tables)?;
        engine.run("INSERT INTO small VALUES(0, 'first')\n");
        let mut follower = ours("changes")
            .arg(&engine.db)
            .args(["--follow", "--on-gap", "snapshot", "--table", "small"])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut events =
            BufReader::new(follower.stdout.take().context("a pipe")?).lines().map_while(Result::ok);
        events.next().context("the follower does not start")?;
        let commit = |n| {
            format!("INSERT OR REPLACE INTO hot VALUES({}, randomblob(40000))\n.sleep 1\n", n % 2)
        };
        let script = String::from_iter((0..CHECKPOINTS * COMMITS_PER_CHECKPOINT).map(commit));
        let gaps = std::thread::scope(|scope| {
            scope.spawn(|| {
                engine.run(&format!("{script}INSERT INTO small VALUES(-1, 'the last row')\n"))
            });
            let before_last = events.by_ref().take_while(|event| !event.contains("the last row"));
            before_last.filter(|event| event.starts_with(r#"{"op":"gap""#)).count() as u64
        });
        ensure!(
            follower.try_wait()?.is_none() && events.next().is_some(),
            "the follower has ended"
        );
        follower.kill()?;
        follower.wait()?;
        println!(
            "gaps, {megabytes} MB, {} tables: {gaps} at {CHECKPOINTS} default checkpoints (goal 1 in 100): {}",
            3 + more_tables,
            verdict(gaps * 100 <= CHECKPOINTS)
        );
    }
    Ok(())
}

pub(crate) fn snapshots() -> Result<()> {
    for megabytes in MEGABYTES {
        let (folder, engine) = database(megabytes, 0)?;
        let measure = |state: &str| {
            for table in ["*", "small"] {
                let mut costs = (0..ROUNDS)
                    .map(|_| first_load(&engine, folder.path(), table))
                    .collect::<Result<Vec<_>>>()?;
                let Cost { time, read, written, disk } = *costs.select_nth_unstable(ROUNDS / 2).1;
                let [read, written, disk] = [read, written, disk].map(|bytes| bytes as f64 / 1e6);
                println!(
                    "snapshot, {megabytes} MB {state}, table {table}: {:.2} s, {read:.1} MB read, {written:.1} MB written, \
                     {disk:.1} MB of extra disk at most",
                    time.as_secs_f64()
                );
            }
            anyhow::Ok(())
        };
        measure("at rest")?;
        let (is_done, (warm, is_warm)) = (AtomicBool::new(false), std::sync::mpsc::channel());
        let rate = std::thread::scope(|scope| {
            let writer = scope.spawn(|| update(engine.start(), megabytes, warm, &is_done));
            let measured = is_warm
                .recv()
                .context("the engine does not write")
                .and_then(|()| measure("under writes"));
            is_done.store(true, Ordering::Relaxed);
            measured.and(writer.join().ok().context("the writer panicked")?)
        })?;
        println!("snapshot, {megabytes} MB: the engine took {:.1} MB a second", rate / 1e6);
    }
    Ok(())
}

/// Updates rows all over `large` until `is_done`, and returns the bytes a second that the engine took.
fn update(
    mut engine: Child,
    megabytes: u64,
    warm: std::sync::mpsc::Sender<()>,
    is_done: &AtomicBool,
) -> Result<f64> {
    let (mut statements, start, mut sent) =
        (engine.stdin.take().context("a pipe")?, Instant::now(), 0);
    while !is_done.load(Ordering::Relaxed) {
        let first = sent * 7919 * 20 % (megabytes * ROWS_PER_MEGABYTE - 19) + 1;
        writeln!(
            statements,
            "UPDATE large SET body = randomblob(1000) WHERE id BETWEEN {first} AND {}",
            first + 19
        )?;
        sent += 1;
        let due = Duration::from_secs_f64(sent as f64 * UPDATE_LEN / WRITE_RATE);
        std::thread::sleep(due.saturating_sub(start.elapsed()));
        if sent == 500 {
            warm.send(())?;
        }
    }
    drop(statements);
    engine.wait()?;
    Ok(sent as f64 * UPDATE_LEN / start.elapsed().as_secs_f64())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    time: Duration,
    read: u64,
    written: u64,
    disk: u64,
}

/// What replicas, backups and `status` read when little or nothing has changed.
pub(crate) fn restarts() -> Result<()> {
    let (folder, engine) = database(1000, 0)?;
    let folder = folder.path().canonicalize()?;
    let (replica, archive) = (folder.join("replica.db"), folder.join("archive"));
    let size = fs::metadata(&engine.db)?.len();
    let (to_replica, to_archive) = ([&engine.db, &replica], [&engine.db, &archive]);

    let watch_alone = |command: &mut Command| watch(command, tempfile::tempdir_in(&folder)?.path());
    let report_idle = |job: &str, command: &mut Command| {
        let read = watch_alone(command)?.read;
        report_bytes(&format!("nothing to do, {job}"), read, "the limit", 10_000_000, 1.0);
        anyhow::Ok(())
    };
    process(ours("replicate").args(to_replica))?;
    report_idle("replicate", ours("replicate").args(to_replica))?;
    report_idle("status", ours("status").arg(&replica).arg("--source").arg(&engine.db))?;

    engine.run(&one_row_and_a_checkpoint(1));
    let Cost { read, disk, time, .. } = watch_alone(ours("replicate").args(to_replica))?;
    report_bytes("missed checkpoint, read", read, "the database", size, 2.3);
    println!("missed checkpoint: {time:.2?}, {disk} bytes of temporary files at most");

    process(ours("backup").args(to_archive))?;
    report_idle("backup", ours("backup").args(to_archive))?;
    // A position from before the backup began is first compared with the archive's contents.
    for (id, state) in [(2, "that began after its position"), (3, "that has its position")] {
        run_under_backup(&engine, &archive, &one_row_and_a_checkpoint(id))?;
        let Cost { read, time, .. } =
            watch_alone(ours("replicate").args(to_replica).arg("--archive").arg(&archive))?;
        println!(
            "missed checkpoint, with a backup {state}: {time:.2?}, {:.1} MB read",
            read as f64 / 1e6
        );
    }
    Ok(())
}

/// Replicates into a new SQLite file.
fn first_load(engine: &Engine, folder: &Path, table: &str) -> Result<Cost> {
    let scratch = tempfile::tempdir_in(folder.canonicalize()?)?;
    let mut command = ours("replicate");
    command.arg(&engine.db).arg(scratch.path().join("replica.db"));
    watch(
        command.args((table != "*").then_some(["--table", table]).iter().flatten()),
        scratch.path(),
    )
}

/// Runs a process with its temporary files in `scratch`, and watches it until it has ended.
fn watch(command: &mut Command, scratch: &Path) -> Result<Cost> {
    let start = Instant::now();
    let mut child =
        command.env("TMPDIR", scratch).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let (process, mut disk) = (Path::new("/proc").join(child.id().to_string()), 0);
    // Its counters can be read until it is waited for.
    while !fs::read_to_string(process.join("stat"))?.contains(") Z ") {
        disk = disk.max(disk_in_use(&process, scratch));
        std::thread::sleep(Duration::from_millis(2));
    }
    let (time, counters) = (start.elapsed(), fs::read_to_string(process.join("io"))?);
    ensure!(child.wait()?.success(), "{command:?} failed");
    let counter = |word| {
        counters
            .split_whitespace()
            .nth(word)
            .and_then(|count| count.parse().ok())
            .context("a counter")
    };
    Ok(Cost { time, read: counter(1)?, written: counter(3)?, disk })
}

/// The blocks of the files in `folder` that the process has open, those with no name included.
fn disk_in_use(process: &Path, folder: &Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let open =
        fs::read_dir(process.join("fd")).into_iter().flatten().flatten().map(|entry| entry.path());
    let own = open.filter(|link| link.read_link().is_ok_and(|path| path.starts_with(folder)));
    own.filter_map(|link| link.metadata().ok()).map(|file| file.blocks() * 512).sum()
}
