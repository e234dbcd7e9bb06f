use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_replicate::diff;

use super::status::describe_lag;
use crate::args::{SourceArgs, WriterArgs};
use crate::exit::Exit;
use crate::filter_args::FilterArgs;
use crate::output;
use crate::progress::Bar;
use crate::target_args::TargetArgs;

/// Compare a replica with what its source held at the replica's position.
#[derive(Args)]
#[command(after_help = "Example:\n  mvcc-log diff app.db replica.db --table orders")]
pub(crate) struct Diff {
    /// A database file, a log, or an archive (a folder or a URL).
    source: PathBuf,
    #[command(flatten)]
    writers: WriterArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Diff {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, mut options) = self.reading.open(&self.source)?;
        self.filter.apply(&mut options)?;
        options.single_writer = self.writers.single_writer;
        let address = self.target.address(Some(&source))?;
        let bar = Bar::of_stream(&options);
        let report = diff(&source, &address, &options)?;
        drop(bar);
        report.notices.iter().for_each(output::notice);
        let is_equal = report.differences.is_empty();
        let verdict = if is_equal { "equal to the source" } else { "different from the source" };
        let (commit, lag) = (report.position.commit_ts(), describe_lag(&report.lag));
        let last = format!("{verdict} as of commit {commit}; {lag}");
        // A closed pipe must not turn a difference into success.
        let printed =
            output::print_lines(report.differences.iter().map(ToString::to_string).chain([last]));
        if is_equal { printed.map(|()| Exit::Done).map_err(Into::into) } else { Ok(Exit::Failed) }
    }
}
