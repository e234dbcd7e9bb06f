use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use clap::{ArgGroup, Args};
use mvcc_log_cdc::{Commits, Position, Start, TableFilter, UndoOptions, UndoWarning, undo};

use crate::args::{SourceArgs, Until};
use crate::exit::{Exit, usage};
use crate::times::parse_time;
use crate::{output, text};

const EXAMPLES: &str = "\
Examples:
  mvcc-log undo app.db \"$position\" > undo.sql
  mvcc-log undo s3://bucket/app --since '2h ago' --until '90m ago' --table prices";

/// Print the SQL transaction that reverses one commit, or several. Nothing is changed.
#[derive(Args)]
#[command(
    after_help = EXAMPLES,
    group = ArgGroup::new("start").args(["position", "from", "since"]).required(true)
)]
pub(crate) struct Undo {
    /// A database file, a log, or an archive (a folder or a URL).
    source: PathBuf,
    /// The position of the one commit to reverse.
    position: Option<Position>,
    /// Reverse the commits after the one that gave this position.
    #[arg(long, value_name = "POSITION")]
    from: Option<Position>,
    /// Reverse the commits that an archive saw at this time or later.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Reverse none after the commit that gave this position, or after this time.
    #[arg(long, value_name = "POSITION|TIME", conflicts_with = "position")]
    until: Option<Until>,
    /// Put back only tables that match this glob. Can be repeated.
    #[arg(long, value_name = "GLOB")]
    table: Vec<String>,
    /// Put back no tables that match this glob. Can be repeated.
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Change a row even if it has changed since.
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Undo {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, reading) = self.reading.open(&self.source)?;
        let mut options = UndoOptions::default();
        options.filter =
            TableFilter::new(&self.table, &self.exclude).map_err(|it| usage(it.to_string()))?;
        (options.reading, options.overwrite) = (reading, self.overwrite);
        let until = self.until.map(|until| until.position_in(&source)).transpose()?;
        let start = self.from.map(Start::After).or(self.since.map(Start::Since));
        let commits = match (self.position, start) {
            (Some(position), _) => Commits::One(position),
            (None, Some(start)) => Commits::Range(start, until),
            (None, None) => return Err(usage("give a POSITION, --from or --since")),
        };
        let (mut out, is_terminal) = (output::stdout(), io::stdout().is_terminal());
        let warnings = undo(&source, commits, &options, |statement| {
            // SQL has no escapes in names, and a terminal must not obey them.
            match is_terminal {
                true => writeln!(out, "{}", text::escaped(statement)),
                false => writeln!(out, "{statement}"),
            }
            .map_err(anyhow::Error::from)
        })?;
        out.flush()?;
        for warning in warnings {
            let fate = match (&warning, self.overwrite) {
                (UndoWarning::RowsChanged { .. }, true) => "; the statements overwrite that",
                (UndoWarning::RowsChanged { .. }, false) => {
                    "; the statements pass over such a row, unless you give --overwrite"
                }
                _ => "",
            };
            output::warn(format!("{warning}{fate}"));
        }
        Ok(Exit::Done)
    }
}
