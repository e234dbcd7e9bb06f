//! `backup --follow` on stock Turso and on SQLite against Litestream on SQLite, with the `app` workload spread over some time.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mvcc_log_bench::{APP, scratch, script};
use mvcc_log_testkit::{Engine, Setup};

use crate::measure::{Goal, Usage, in_turns, ours, process, report, report_bytes};

/// How long the application takes, and how long the backups go on after it.
#[derive(Clone, Copy)]
struct Pace {
    spread: Duration,
    settle: Duration,
}

/// Both store what has come once a second.
const BRIEF: Pace = Pace { spread: Duration::from_secs(25), settle: Duration::from_secs(2) };
/// We merge after 256 saves. Litestream does so every five minutes, and keeps its first files for five more.
const UNTIL_MERGED: Pace =
    Pace { spread: Duration::from_secs(290), settle: Duration::from_secs(330) };
const ORDERS: &str = "SELECT count(*) FROM orders";

/// What a backup has used, and the bytes of all files that it ever had in its store.
type Cost = (Usage, u64);

/// The statements of `app`, unless there is no Litestream to compare with.
fn statements() -> Result<Option<String>> {
    if Command::new("litestream").arg("version").output().is_err() {
        println!("backup against Litestream: not run, since `litestream` is not on the PATH");
        return Ok(None);
    }
    let script = script(APP, 1.0)?;
    let lines = script.lines().filter(|line| !line.starts_with(['P', '.']));
    Ok(Some(lines.map(|line| format!("{line}\n")).collect()))
}

fn ours_on_turso(folder: &Path, transactions: &[&str], pace: Pace) -> Result<(Engine, Cost)> {
    let (engine, archive) =
        (Engine::new(folder, Setup { plain: true, cipher: None }), folder.join("archive"));
    engine.run("PRAGMA user_version = 1\n");
    let mut backup = ours("backup");
    let cost =
        beside(backup.arg(&engine.db).arg(&archive).arg("--follow"), &archive, pace, || {
            let mut application = engine.start();
            let fed = application.stdin.take().context("a pipe").and_then(|mut input| {
                input.write_all(b"PRAGMA synchronous = NORMAL\n")?;
                spread(transactions, pace, |statements| Ok(input.write_all(statements.as_bytes())?))
            });
            ensure!(application.wait_with_output()?.stderr.is_empty(), "a statement failed");
            fed
        })?;
    Ok((engine, cost))
}

fn replica_url(folder: &Path) -> String {
    format!("file://{}/litestream", folder.display())
}

fn litestream_on_sqlite(
    folder: &Path,
    transactions: &[&str],
    pace: Pace,
) -> Result<(rusqlite::Connection, Cost)> {
    let (db, mut backup) = (folder.join("sqlite.db"), Command::new("litestream"));
    backup.arg("replicate").arg(&db).arg(replica_url(folder));
    beside_sqlite(&mut backup, (&db, &folder.join("litestream")), transactions, pace)
}

/// Both side by side and with their defaults, for long enough to merge their objects.
pub(crate) fn merged() -> Result<()> {
    let (Some(statements), scratch) = (statements()?, scratch()?) else { return Ok(()) };
    let transactions = &Vec::from_iter(statements.split_inclusive("COMMIT\n"));
    let folder = &scratch.path().canonicalize()?;
    let (us, them) = std::thread::scope(|scope| {
        let us = scope.spawn(|| ours_on_turso(folder, transactions, UNTIL_MERGED).map(|it| it.1));
        let them = litestream_on_sqlite(folder, transactions, UNTIL_MERGED).map(|it| it.1);
        anyhow::Ok((us.join().ok().context("our run panicked")??.1, them?.1))
    })?;
    let [kept, they_keep] = ["archive", "litestream"].map(|store| {
        let mut sizes = HashMap::new();
        note_sizes(&folder.join(store), &mut sizes);
        sizes.values().sum()
    });
    ensure!(kept < us && they_keep < them, "one of the two has merged nothing");
    report_bytes("merged, bytes ever stored", us, "Litestream", them, 0.5);
    report_bytes("merged, bytes kept", kept, "Litestream", they_keep, 0.5);
    Ok(())
}

pub(crate) fn run() -> Result<()> {
    let (Some(statements), folder) = (statements()?, scratch()?) else { return Ok(()) };
    let transactions = Vec::from_iter(statements.split_inclusive("COMMIT\n"));
    let folder = folder.path().canonicalize()?;
    let (archive, url) = (folder.join("archive"), replica_url(&folder));
    let (engine, (us, our_bytes)) = ours_on_turso(&folder, &transactions, BRIEF)?;
    let (db, (them, their_bytes)) = litestream_on_sqlite(&folder, &transactions, BRIEF)?;
    report(
        "backup, processor time",
        us.on_processor(),
        "Litestream",
        them.on_processor(),
        Goal::Faster(3.0),
    );
    report_bytes("backup, bytes stored", our_bytes, "Litestream", their_bytes, 0.5);

    let count = |db: &rusqlite::Connection| db.query_row(ORDERS, [], |row| row.get::<_, usize>(0));
    let orders = count(&db)?;
    let our_restore = || {
        let folder = scratch()?;
        let restored = Engine::new(folder.path(), engine.setup);
        let usage = process(ours("restore").arg(&archive).arg(&restored.db))?;
        ensure!(restored.contents().tables["orders"].len() == orders, "our restore lacks orders");
        Ok(usage)
    };
    let their_restore = || {
        let folder = scratch()?;
        let restored = folder.path().join("out.db");
        let usage =
            process(Command::new("litestream").args(["restore", "-o"]).arg(&restored).arg(&url))?;
        ensure!(
            count(&rusqlite::Connection::open(restored)?)? == orders,
            "its restore lacks orders"
        );
        Ok(usage)
    };
    let [us, their_time] = in_turns(9, [&our_restore, &their_restore])?;
    report("restore, app", us, "Litestream", their_time, Goal::Faster(2.0));
    in_wal_mode(&folder, &transactions, (them, their_bytes))
}

fn open_sqlite(path: &Path) -> Result<rusqlite::Connection> {
    let db = rusqlite::Connection::open(path)?;
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA user_version = 1; PRAGMA busy_timeout = 5000")?;
    Ok(db)
}

fn run_in_sqlite(db: &rusqlite::Connection, statements: &str) -> Result<()> {
    // This SQLite has no `generate_series`.
    let series = "(WITH RECURSIVE n(value) AS (SELECT 0 UNION ALL SELECT value + 1 FROM n WHERE value < 4999) SELECT * FROM n)";
    let statements = statements
        .replace("generate_series(0, 4999)", series)
        .replace("BEGIN\n", "BEGIN IMMEDIATE\n");
    Ok(db.execute_batch(&statements.replace('\n', ";"))?)
}

fn beside_sqlite(
    backup: &mut Command,
    (path, store): (&Path, &Path),
    transactions: &[&str],
    pace: Pace,
) -> Result<(rusqlite::Connection, Cost)> {
    let db = open_sqlite(path)?;
    let run = || spread(transactions, pace, |statements| run_in_sqlite(&db, statements));
    let cost = beside(backup, store, pace, run)?;
    Ok((db, cost))
}

/// How many of the transactions write anything, as a second connection sees it.
fn commits_among(transactions: &[&str]) -> Result<usize> {
    let folder = scratch()?;
    let path = folder.path().join("count.db");
    let (writer, observer) = (open_sqlite(&path)?, open_sqlite(&path)?);
    let mut versions: Vec<i64> = Vec::new();
    for statements in transactions {
        run_in_sqlite(&writer, statements)?;
        versions.push(observer.query_row("PRAGMA data_version", [], |row| row.get(0))?);
    }
    versions.dedup();
    Ok(versions.len())
}

/// The application of `--sqlite`: runs the statements in a file as fast as it can.
pub(crate) fn sqlite_application(statements: &str, path: &str) -> Result<()> {
    let db = open_sqlite(Path::new(path))?;
    std::fs::read_to_string(statements)?
        .split_inclusive("COMMIT\n")
        .try_for_each(|it| run_in_sqlite(&db, it))
}

/// Our backup of the very workload that Litestream had, what it costs the application, and how fast it is read.
fn in_wal_mode(folder: &Path, transactions: &[&str], (them, their_bytes): Cost) -> Result<()> {
    let (path, archive, statements) =
        (folder.join("wal.db"), folder.join("wal-archive"), folder.join("statements"));
    let (_db, (us, bytes)) = beside_sqlite(
        ours("backup").arg(&path).arg(&archive).arg("--follow"),
        (&path, &archive),
        transactions,
        BRIEF,
    )?;
    let events = String::from_utf8(ours("changes").arg(&archive).output()?.stdout)?;
    let commits = events.matches(r#"{"op":"commit""#).count();
    ensure!(commits >= commits_among(transactions)?, "the archive has only {commits} commits");
    report(
        "WAL mode, processor time",
        us.on_processor(),
        "Litestream",
        them.on_processor(),
        Goal::Faster(2.0),
    );
    report_bytes("WAL mode, bytes stored", bytes, "Litestream", their_bytes, 0.8);

    std::fs::write(&statements, transactions.concat())?;
    let write = |is_backed_up: bool| {
        let (folder, myself) = (scratch()?, std::env::current_exe()?);
        let mut command = if is_backed_up { ours("backup") } else { Command::new("env") };
        command
            .args(["app.db", "archive", "--"].iter().filter(|_| is_backed_up))
            .arg(myself)
            .arg("--sqlite")
            .arg(&statements);
        process(command.arg("app.db").current_dir(&folder))
    };
    let [backed_up, alone, changes] = in_turns(
        5,
        [&|| write(true), &|| write(false), &|| process(ours("changes").arg(&archive))],
    )?;
    report(
        "WAL mode, the application",
        backed_up,
        "the application alone",
        alone,
        Goal::Within(1.11),
    );
    report("WAL mode, changes", changes, "SQLite writing it", alone, Goal::Faster(5.0));
    Ok(())
}

fn spread(
    transactions: &[&str],
    pace: Pace,
    mut run: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let start = Instant::now();
    for (index, statements) in transactions.iter().enumerate() {
        let due = pace.spread.mul_f64(index as f64 / transactions.len() as f64);
        std::thread::sleep(due.saturating_sub(start.elapsed()));
        run(statements)?;
    }
    Ok(())
}

/// Runs a backup for as long as the application.
fn beside(
    backup: &mut Command,
    store: &Path,
    pace: Pace,
    application: impl FnOnce() -> Result<()>,
) -> Result<Cost> {
    let (start, is_done, mut sizes) = (Instant::now(), AtomicBool::new(false), HashMap::new());
    let child = backup.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let ran = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                note_sizes(store, &mut sizes);
                std::thread::sleep(Duration::from_millis(250));
            }
        });
        std::thread::sleep(BRIEF.settle);
        let ran = application();
        std::thread::sleep(pace.settle);
        is_done.store(true, Ordering::Relaxed);
        ran
    });
    process(Command::new("sh").args(["-c", "kill $0", &child.id().to_string()]))?;
    let (usage, status) = Usage::of(child, start)?;
    ensure!(status.success(), "{backup:?} failed: {status}");
    note_sizes(store, &mut sizes);
    ran.map(|()| (usage, sizes.values().sum()))
}

/// A file is known by its inode and birth, so that one which is renamed counts once.
fn note_sizes(folder: &Path, sizes: &mut HashMap<(u64, Option<std::time::SystemTime>), u64>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(file) if file.is_file() => {
                sizes.insert((file.ino(), file.created().ok()), file.len());
            }
            _ => note_sizes(&entry.path(), sizes),
        }
    }
}
