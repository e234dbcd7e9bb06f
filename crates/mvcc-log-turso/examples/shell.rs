//! Runs standard input on a database, one statement a line: `shell DB [--archive DIR]`.

use std::io::{BufRead, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use mvcc_log_turso::turso_core::DatabaseOpts;
use mvcc_log_turso::{Cipher, Database, Key, OpenOptions};

#[path = "support/dump.rs"]
mod dump;
#[path = "support/script.rs"]
mod script;

/// Runs standard input in MVCC mode, one statement a line, and exits without a checkpoint.
///
/// A line may also be `.conn NAME`, `.meta KEY [VALUE]`, `.portable on|off` (whether metadata is kept),
/// `.sleep MILLISECONDS`, `.dump FILE`, or a comment that starts with `--`.
#[derive(Parser)]
struct Arguments {
    /// The database, which is created if need be.
    database: PathBuf,
    /// Keep history in this folder.
    #[arg(long, value_name = "DIR")]
    archive: Option<PathBuf>,
    /// A file with the key in hex, instead of MVCC_LOG_KEY.
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The cipher of a new encrypted database.
    #[arg(long)]
    cipher: Option<Cipher>,
}

fn main() -> Result<()> {
    let database = open(Arguments::parse())?;
    if let Some(copy) = database.damaged_log() {
        eprintln!("the log has frames after a bad one; it is kept as {}", copy.display());
    }
    let mut runner = script::Runner::new(|| Ok(database.connect()?))?;
    for (number, line) in (1..).zip(std::io::stdin().lock().split(b'\n')) {
        let line = String::from_utf8(line?).context("it is not UTF-8");
        match line.and_then(|line| runner.run(&line)) {
            // Whoever closed the pipe still wants the statements run.
            Ok(rows) => drop(rows.iter().try_for_each(|row| writeln!(std::io::stdout(), "{row}"))),
            Err(error) => eprintln!("line {number}: {error:#}"),
        }
    }
    if let Some(failure) = database.archive_failure() {
        eprintln!("archiving failed, so the log was kept: {failure}");
    }
    Ok(())
}

fn open(arguments: Arguments) -> Result<Database> {
    let hex = match &arguments.key_file {
        Some(path) => Some(std::fs::read(path).with_context(|| path.display().to_string())?),
        None => std::env::var_os("MVCC_LOG_KEY")
            .filter(|key| !key.is_empty())
            .map(|key| key.into_encoded_bytes()),
    };
    let features =
        DatabaseOpts::new().with_views(true).with_vacuum(true).with_generated_columns(true);
    let mut options = OpenOptions::new()
        .features(features)
        .key(hex.map(Key::from_hex).transpose()?)
        .cipher(arguments.cipher);
    if let Some(folder) = arguments.archive {
        options = options.archive(folder);
    }
    Ok(options.open(arguments.database)?)
}
