//! Times `mvcc-log replicate` against `psql \copy` for the same rows, on one server, in turns.
//!
//! `cargo bench -p mvcc-log-cli --bench postgres [-- DATABASE]`. Without a database, the engine writes the bulk workload.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use mvcc_log_servers::{Postgres, succeed};
use mvcc_log_testkit::{Engine, Setup};
use wait4::Wait4;

const ROUNDS: usize = 7;
const COLUMNS: &str = "customer bigint, status text, total double precision, note text";

fn bulk_workload() -> String {
    let insert = |first: usize| {
        format!(
            "INSERT INTO orders SELECT value, value * 7919 % 50000, 'new', value % 9973 / 8.0, \
             printf('order %d, deliver to the side door between nine and five', value) FROM generate_series({first}, {})\n",
            first + 999
        )
    };
    let start = "PRAGMA synchronous=OFF\nPRAGMA mvcc_checkpoint_threshold=-1\n.meta client bench\n\
                 CREATE TABLE orders(id INTEGER PRIMARY KEY, customer INTEGER, status TEXT, total REAL, note TEXT)\n";
    start.to_owned() + &(1..1_000_000).step_by(1000).map(insert).collect::<String>()
}

fn replicate(db: &Path, server: &Postgres) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mvcc-log"));
    command.arg("replicate").arg(db).arg(Postgres::url_at(server.port));
    command
}

/// The peak memory for one value of 100 MB.
fn long_values(server: &Postgres) {
    let (blob, text) = ("randomblob(100000000)", "hex(randomblob(50000000))");
    for (kind, value) in [("BLOB", blob), ("TEXT", text), ("", blob), ("", text)] {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::new(folder.path(), Setup::default());
        engine.run(&format!("CREATE TABLE t(v {kind})\nINSERT INTO t VALUES({value})\n"));
        let ended =
            replicate(&engine.db, server).stderr(Stdio::null()).spawn().unwrap().wait4().unwrap();
        assert!(ended.status.success());
        println!(
            "{value} in a column of type {kind:?}: {} MB of memory",
            ended.rusage.maxrss / 1_000_000
        );
        server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public");
    }
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    let db = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).map_or_else(
        || {
            let engine = Engine::new(folder.path(), Setup::default());
            engine.run(&bulk_workload());
            engine.db
        },
        PathBuf::from,
    );
    let server = Postgres::start_with(|_| "");
    let rows = folder.path().join("rows.txt").display().to_string();
    long_values(&server);
    let replicate = || drop(succeed(&mut replicate(&db, &server)));
    let copy = || drop(server.sql(&format!(r"\copy orders FROM '{rows}'")));
    let digest = || server.sql("SELECT count(*), sum(hashtext(orders::text)) FROM orders");
    replicate();
    server.sql(&format!(r"\copy orders TO '{rows}'"));
    let expected = digest();

    let jobs: [(&str, String, &dyn Fn()); 3] = [
        ("mvcc-log replicate", String::new(), &replicate),
        (
            r"psql \copy, same table",
            format!("CREATE TABLE orders(id bigint PRIMARY KEY, {COLUMNS})"),
            &copy,
        ),
        (
            r"psql \copy, no primary key",
            format!("CREATE TABLE orders(id bigint, {COLUMNS})"),
            &copy,
        ),
    ];
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for ((name, setup, job), times) in jobs.iter().zip(&mut times) {
            server.sql(&format!("DROP SCHEMA public CASCADE; CREATE SCHEMA public; {setup}"));
            server.sql("CHECKPOINT");
            let start = Instant::now();
            job();
            times.push(start.elapsed().as_secs_f64());
            assert_eq!(digest(), expected, "{name}");
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    println!("{} rows, medians of {ROUNDS} rounds", expected.split('|').next().unwrap_or_default());
    for ((name, ..), own) in jobs.iter().zip(&times) {
        let (median, ours) = (own[ROUNDS / 2], times[0][ROUNDS / 2]);
        println!(
            "{name:<28}{median:6.2} s ({:.2} to {:.2})   ours / this = {:.2}",
            own[0],
            own[ROUNDS - 1],
            ours / median
        );
    }
}
