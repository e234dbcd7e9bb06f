//! The `mvcc-log` command: arguments and presentation. The logic is in the libraries.

mod advice;
mod args;
mod commands;
mod exit;
mod filter_args;
mod keeper;
mod logging;
mod memory;
mod monitor;
mod output;
mod place;
mod progress;
mod results;
mod signals;
mod target_args;
mod text;
mod times;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;

const AFTER_HELP: &str = "\
SOURCE is a database file, a -log file, an archive, or - for a log on standard input.
An archive is a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX.

Examples:
  mvcc-log changes app.db --snapshot --follow
  mvcc-log replicate app.db replica.db --follow
  mvcc-log backup app.db backups/app -- python app.py
  mvcc-log restore backups/app then.db --at '10m ago'

Exit codes:
  0  done
  1  any other failure, or diff found a difference
  2  usage
  3  corrupt input
  4  key missing or wrong
  5  the position is not in this source's history";

/// Back up every commit of a Turso or SQLite database, see its changes, and keep replicas of it.
#[derive(Parser)]
#[command(name = "mvcc-log", version, after_help = AFTER_HELP, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logs: logging::LogArgs,
}

fn main() -> ExitCode {
    let matches = place::read_in(Cli::command()).try_get_matches();
    let parsed = matches.and_then(|matches| Cli::from_arg_matches(&matches));
    let Cli { command, logs } = parsed.unwrap_or_else(|error| exit::usage_error(&error));
    logs.start();
    command.run().map_or_else(|error| exit::report(&error), ExitCode::from)
}
