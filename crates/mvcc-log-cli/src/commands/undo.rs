use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_cdc::{Position, undo};

use crate::args::SourceArgs;
use crate::exit::Exit;
use crate::{output, text};

const EXAMPLES: &str = "\
Examples:
  mvcc-log undo app.db \"$position\" > undo.sql
  mvcc-log undo app.db \"$position\" --archive s3://bucket/app";

/// Print the SQL transaction that reverses one commit. Nothing is changed.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Undo {
    /// A database file, a log, or an archive (a folder or s3://…).
    source: PathBuf,
    /// The position of the commit's event.
    position: Position,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Undo {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, options) = self.reading.open(&self.source)?;
        let (mut out, is_terminal) = (output::stdout(), io::stdout().is_terminal());
        let warnings = undo(&source, self.position, &options, |statement| {
            // SQL has no escapes in names, and a terminal must not obey them.
            match is_terminal {
                true => writeln!(out, "{}", text::escaped(statement)),
                false => writeln!(out, "{statement}"),
            }
            .map_err(anyhow::Error::from)
        })?;
        out.flush()?;
        warnings.into_iter().for_each(output::warn);
        Ok(Exit::Done)
    }
}
