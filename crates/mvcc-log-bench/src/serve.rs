//! What `serve` takes for many idle databases, and whether many busy ones get through it with no gap.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mvcc_log_testkit::{Engine, case};

use crate::measure::{ours, process, verdict};

const IDLE_DATABASES: usize = 1000;
const SETTLING: Duration = Duration::from_secs(6);
const IDLE: Duration = Duration::from_secs(30);
const BUSY_DATABASES: usize = 50;
const COMMITS: usize = 2000;
/// About every 200 commits.
const CHECKPOINT_BYTES: usize = 50_000;

const CONFIG: &str = "listen = '127.0.0.1:0'
[[database]]
path = 'tenants/*.db'
backup = 'backups/{name}'
retain = '7d'
[[database.target]]
url = 'replicas/{name}.db'";

struct Service(Child);

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn site() -> Result<(tempfile::TempDir, Command)> {
    let folder = mvcc_log_bench::scratch()?;
    fs::create_dir(folder.path().join("tenants"))?;
    fs::write(folder.path().join("serve.toml"), CONFIG)?;
    let mut serve = ours("serve");
    serve.arg("serve.toml").current_dir(&folder).stderr(File::create(folder.path().join("said"))?);
    Ok((folder, serve))
}

/// The sum of a metric's samples.
fn metric(folder: &Path, name: &str) -> Result<f64> {
    let said = fs::read_to_string(folder.join("said"))?;
    let address = said.split("http://").nth(1).and_then(|rest| rest.lines().next());
    let (mut stream, mut text) =
        (TcpStream::connect(address.context("no address")?)?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut text)?;
    let samples = text.lines().filter(|line| line.starts_with(name));
    Ok(samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}

pub(crate) fn idle() -> Result<()> {
    let ((folder, mut serve), shop) = (site()?, case("shop", "portable"));
    for name in 0..IDLE_DATABASES {
        fs::copy(shop.db(), folder.path().join(format!("tenants/{name}.db")))?;
        fs::copy(shop.log(), folder.path().join(format!("tenants/{name}.db-log")))?;
    }
    let (mut service, began) = (Service(serve.spawn()?), Instant::now());
    let has = |name, value| metric(folder.path(), name).is_ok_and(|sum| sum == value);
    while !(has("mvcc_log_up", 2.0 * IDLE_DATABASES as f64) && has("mvcc_log_lag_seconds", 0.0)) {
        ensure!(
            service.0.try_wait()?.is_none() && began.elapsed() < 20 * IDLE,
            "it did not catch up"
        );
        std::thread::sleep(Duration::from_secs(2));
    }
    let start = began.elapsed();
    std::thread::sleep(SETTLING);
    let process = Path::new("/proc").join(service.0.id().to_string());
    // Fields 14 and 15 are the user's and the system's time, in hundredths of a second.
    let used = || -> Result<f64> {
        let stat = fs::read_to_string(process.join("stat"))?;
        stat.split(' ').skip(13).take(2).map(|ticks| Ok(ticks.parse::<f64>()?)).sum()
    };
    let before = used()?;
    std::thread::sleep(IDLE);
    let share = (used()? - before) / IDLE.as_secs_f64();
    let status = fs::read_to_string(process.join("status"))?;
    let field = |name| -> Result<u64> {
        let rest =
            status.lines().find_map(|line| line.strip_prefix(name)).context("no such field")?;
        Ok(rest.trim().trim_end_matches(" kB").parse()?)
    };
    let (peak, threads) = (field("VmHWM:")? >> 10, field("Threads:")?);
    println!(
        "serve, {IDLE_DATABASES} idle: {peak} MiB at the peak (goal 100): {}; {share:.2}% of a core (goal 2): {}; \
         {threads} threads, {} open files; first backups and replicas in {start:.0?}",
        verdict(peak < 100),
        verdict(share < 2.0),
        process.join("fd").read_dir()?.count(),
    );
    Ok(())
}

pub(crate) fn busy() -> Result<()> {
    let (folder, mut serve) = site()?;
    let mut script = format!(
        "PRAGMA synchronous = OFF\nPRAGMA mvcc_checkpoint_threshold = {CHECKPOINT_BYTES}\n\
         CREATE TABLE t(id INTEGER PRIMARY KEY, note TEXT)\n"
    );
    script.extend(
        (0..COMMITS).map(|id| format!("INSERT INTO t VALUES({id}, hex(randomblob(80)))\n")),
    );
    fs::write(folder.path().join("script"), script)?;
    let application = format!(
        r#"for n in $(seq {BUSY_DATABASES}); do "$0" run tenants/$n.db --plain < script > /dev/null & done; wait"#
    );
    serve
        .args(["--", "sh", "-c", &application])
        .arg(std::path::absolute(Engine::driver().get_program())?);
    let began = Instant::now();
    ensure!(serve.status()?.success(), "serve failed");
    let (time, mut whole) = (began.elapsed(), 0);
    for name in 1..=BUSY_DATABASES {
        let at = |path: &str| folder.path().join(path.replace("NAME", &name.to_string()));
        // Reading an archive from its start fails at a break.
        let changes = ours("changes").arg(at("backups/NAME")).output()?;
        let inserts = String::from_utf8(changes.stdout)?.matches(r#"{"op":"insert""#).count();
        let replica = rusqlite::Connection::open(at("replicas/NAME.db"))?;
        let rows: usize = replica.query_row("SELECT count(*) FROM t", [], |row| row.get(0))?;
        let is_equal =
            process(ours("diff").arg(at("backups/NAME")).arg(at("replicas/NAME.db"))).is_ok();
        whole += usize::from(
            changes.status.success() && (inserts, rows) == (COMMITS, COMMITS) && is_equal,
        );
    }
    let said = fs::read_to_string(folder.path().join("said"))?;
    let warnings = said
        .lines()
        .filter(|line| line.contains("warning"))
        .inspect(|line| eprintln!("{line}"))
        .count();
    println!(
        "serve, {BUSY_DATABASES} busy: {} commits in {time:.1?}; {whole} have every commit in backup and replica, \
         with {warnings} warnings of a gap or anything else (goal 0): {}",
        BUSY_DATABASES * COMMITS,
        verdict(whole == BUSY_DATABASES && warnings == 0),
    );
    Ok(())
}
