//! Jobs on a real S3 server: durable commits, the return of a fleet, and a lookup in place.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mvcc_log_bench::scratch;
use mvcc_log_store::{Bucket, Cloud, Store};
use mvcc_log_testkit::proxy::Proxy;
use mvcc_log_testkit::s3::{BUCKET, Server, environment};
use mvcc_log_testkit::{Engine, Setup};

use crate::large::database;
use crate::measure::{Goal, in_turns, ours, process, report, report_bytes, timed};

const STOCK: Setup = Setup { plain: true, cipher: None };
const DELAY: Duration = Duration::from_millis(30);
const COMMITS: usize = 40;
const TENANTS: usize = 1000;
/// Names Litestream's extension for SQLite.
const VFS_VARIABLE: &str = "MVCC_LOG_LITESTREAM_VFS";
/// Litestream fails if this is set, and the server here has no TLS.
const CA_VARIABLE: &str = "AWS_CA_BUNDLE";

fn distant(server: &Server) -> Proxy {
    let proxy = Proxy::counting(server.port());
    proxy.set_delay(DELAY);
    proxy
}

/// Commits one after another under `--durable`, against as many bare PUTs.
pub(crate) fn durable() -> Result<()> {
    let (server, folder) = (Server::start(), scratch()?);
    let (proxy, engine) = (distant(&server), Engine::new(folder.path(), STOCK));
    let (application, mut backup) = (engine.command("run"), ours("backup"));
    backup
        .arg(&engine.db)
        .args([&format!("s3://{BUCKET}/app"), "--durable", "--"])
        .envs(environment(proxy.port));
    backup.arg(application.get_program()).args(application.get_args()).arg("--plain");
    let mut child = backup.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let pipes = child.stdin.take().zip(child.stdout.take().map(BufReader::new));
    let pipes = RefCell::new(pipes.context("the pipes")?);
    let run = |script: &str| {
        let (input, output) = &mut *pipes.borrow_mut();
        writeln!(input, "{script}SELECT 1")?;
        ensure!(output.read_line(&mut String::new())? > 0, "the application has ended");
        Ok(())
    };
    run("CREATE TABLE t(v)\n")?;
    let (store, count) =
        (Bucket::new(Cloud::S3, BUCKET, "bare", environment(proxy.port))?, Cell::new(0));
    let put = |_| Ok(store.create(&count.replace(count.get() + 1).to_string(), &vec![0; 500])?);
    let commits = "INSERT INTO t VALUES(randomblob(100))\n".repeat(COMMITS);
    let [us, bare] =
        in_turns(9, [&|| timed(|| run(&commits)), &|| timed(|| (0..COMMITS).try_for_each(put))])?;
    drop(pipes);
    ensure!(child.wait()?.success(), "the backup has failed");
    report(&format!("{COMMITS} durable commits"), us, "as many PUTs", bare, Goal::Within(1.3));
    Ok(())
}

/// `serve` on an empty disk, up to the end of a command that does nothing.
pub(crate) fn fleet() -> Result<()> {
    let (server, old, new) = (Server::start(), scratch()?, scratch()?);
    let engine = Engine::new(old.path(), STOCK);
    engine.run("CREATE TABLE t(v)\nINSERT INTO t VALUES(1)\nPRAGMA wal_checkpoint(TRUNCATE)\nINSERT INTO t VALUES(2)\n");
    fs::create_dir(old.path().join("tenants"))?;
    for (number, extension) in (0..TENANTS).flat_map(|number| [(number, "db"), (number, "db-log")])
    {
        fs::copy(
            engine.db.with_extension(extension),
            old.path().join(format!("tenants/{number}.{extension}")),
        )?;
    }
    let config = format!(
        "[[database]]\npath = 'tenants/*.db'\nbackup = 's3://{BUCKET}/fleet/{{name}}'\nrestore = true"
    );
    let serve = |folder: &std::path::Path, port| {
        fs::write(folder.join("serve.toml"), &config)?;
        let mut serve = ours("serve");
        serve.args(["serve.toml", "--", "echo"]).current_dir(folder).envs(environment(port));
        Ok::<_, anyhow::Error>(serve)
    };
    process(&mut serve(old.path(), server.port())?)?;
    let (start, mut serving) = (std::time::Instant::now(), serve(new.path(), server.port())?);
    let mut child = serving.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    BufReader::new(child.stdout.take().context("a pipe")?).read_line(&mut String::new())?;
    let time = start.elapsed();
    ensure!(child.wait()?.success(), "the service has failed");
    for number in 0..TENANTS {
        let restored = fs::read(new.path().join(format!("tenants/{number}.db-log")))?;
        ensure!(restored == fs::read(engine.log())?, "tenant {number} differs");
    }
    let verdict = crate::measure::verdict(time < Duration::from_secs(60));
    println!(
        "{TENANTS} tenants from a bucket: the command starts after {time:.1?} (goal 60 s): {verdict}"
    );
    Ok(())
}

/// One row by its key in 1 GB, by a new process.
pub(crate) fn lookup() -> Result<()> {
    const SELECT: &str = "SELECT length(body) FROM large WHERE id = 500000";
    let Some(extension) = std::env::var_os(VFS_VARIABLE) else {
        println!("lookup against litestream-vfs: not run, since {VFS_VARIABLE} is not set");
        return Ok(());
    };
    let (server, (folder, engine)) = (Server::start(), database(1000, 0)?);
    let archive = format!("s3://{BUCKET}/ours");
    process(ours("backup").arg(&engine.db).arg(&archive).envs(server.environment()))?;
    let their_db = folder.path().join("sqlite.db");
    rusqlite::Connection::open(&their_db)?.execute_batch(
        "CREATE TABLE large(id INTEGER PRIMARY KEY, body);
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000000)
         INSERT INTO large SELECT i, randomblob(1000) FROM n; PRAGMA journal_mode = WAL",
    )?;
    let url = format!(
        "s3://{BUCKET}/theirs?endpoint=http://127.0.0.1:{}&force-path-style=true&region=us-east-1",
        server.port()
    );
    process(
        Command::new("litestream")
            .args(["replicate", "-once"])
            .arg(&their_db)
            .arg(&url)
            .env_remove(CA_VARIABLE)
            .envs(server.environment()),
    )?;

    let ask = |mut command: Command| {
        command.env_remove(CA_VARIABLE);
        let printed = command.current_dir(folder.path()).envs(server.environment()).output()?;
        ensure!(String::from_utf8_lossy(&printed.stdout).contains("1000"), "{printed:?}");
        process(&mut command)
    };
    let our_query = || {
        let mut query = ours("query");
        query.args([&archive, SELECT]);
        ask(query)
    };
    let their_query = || {
        let (mut shell, load) = (
            Command::new("sqlite3"),
            format!(".load {} sqlite3_litestreamvfs_init", extension.display()),
        );
        shell
            .args([":memory:", &load, ".open file:x.db?vfs=litestream", SELECT])
            .env("LITESTREAM_REPLICA_URL", &url);
        ask(shell)
    };
    let [us, them] = in_turns(9, [&our_query, &their_query])?;
    report("lookup, 1 GB", us, "litestream-vfs", them, Goal::Faster(4.0));
    report_bytes("lookup, peak memory", us.memory(), "litestream-vfs", them.memory(), 0.25);
    Ok(())
}
