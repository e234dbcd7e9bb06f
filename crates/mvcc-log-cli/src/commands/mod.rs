//! One file for each command.

mod archive;
mod backup;
mod changes;
mod convert;
mod diff;
mod frames;
mod history;
mod inspect;
mod ledger;
mod query;
mod replicate;
mod restore;
mod serve;
mod status;
mod undo;
mod verify;

use std::io::Write;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

use crate::exit::Exit;
use crate::{Cli, output, signals};

#[derive(Subcommand)]
pub(crate) enum Command {
    Changes(changes::Changes),
    Inspect(inspect::Inspect),
    Verify(verify::Verify),
    Convert(convert::Convert),
    Replicate(replicate::Replicate),
    Status(status::Status),
    Diff(diff::Diff),
    Backup(backup::Backup),
    Restore(restore::Restore),
    Serve(serve::Serve),
    Query(query::Query),
    History(history::History),
    Undo(undo::Undo),
    #[command(subcommand)]
    Archive(archive::Archive),
    #[command(subcommand)]
    Ledger(ledger::Ledger),
    #[cfg(unix)]
    #[command(hide = true)]
    Keeper(crate::keeper::Keeper),
    /// Print a shell's completion script.
    #[command(
        after_help = "Example:\n  mvcc-log completions bash > ~/.local/share/bash-completion/completions/mvcc-log"
    )]
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
}

impl Command {
    pub(crate) fn run(self) -> Result<Exit> {
        signals::survive_size_limit()?;
        match self {
            Self::Changes(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Verify(command) => command.run(),
            Self::Convert(command) => command.run(),
            Self::Replicate(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Diff(command) => command.run(),
            Self::Backup(command) => command.run(),
            Self::Restore(command) => command.run(),
            Self::Serve(command) => command.run(),
            Self::Query(command) => command.run(),
            Self::History(command) => command.run(),
            Self::Undo(command) => command.run(),
            Self::Archive(command) => command.run(),
            Self::Ledger(command) => command.run(),
            #[cfg(unix)]
            Self::Keeper(command) => command.run(),
            Self::Completions { shell } => {
                // The generator panics on a closed pipe, so it writes to memory.
                let (mut script, mut out) = (Vec::new(), output::stdout());
                clap_complete::generate(shell, &mut Cli::command(), "mvcc-log", &mut script);
                out.write_all(&script)?;
                out.flush()?;
                Ok(Exit::Done)
            }
        }
    }
}
