//! The stock engine and Turso's own log consumers, unchanged, for tests and benchmarks to run as processes.

mod database;
mod peers;
mod script;

use anyhow::Result;
use clap::Parser;

use crate::database::Files;

#[derive(Parser)]
enum Command {
    /// Run standard input in MVCC mode, one statement a line.
    Run(script::Script),
    /// Insert rows into a table `load` from several threads, in overlapping transactions.
    Load(script::Load),
    /// Recover a database and print its user objects and rows.
    Dump(Files),
    /// Walk a log with the engine's frame reader.
    Scan(Files),
    /// Turn a portable log into named ops with the sync engine.
    Decode { log: String },
    /// Decode a portable log, and replay it into a new database with the sync engine.
    Replay { log: String, target: String },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Run(script) => script.run(),
        Command::Load(load) => load.run(),
        Command::Dump(files) => files.dump(),
        Command::Scan(files) => peers::scan(&files),
        Command::Decode { log } => peers::sync(&log, None),
        Command::Replay { log, target } => peers::sync(&log, Some(&target)),
    }
}
