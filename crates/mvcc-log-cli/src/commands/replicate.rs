use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_cdc::Source;
use mvcc_log_replicate::{Address, Event, ReplicateOptions, record_failure, replicate};

use crate::args::{FollowArgs, SourceArgs, Until};
use crate::exit::{Exit, classify, usage};
use crate::filter_args::FilterArgs;
use crate::progress::Bar;
use crate::target_args::{TargetArgs, WritingArgs};
use crate::text::count;
use crate::{advice, output};

const EXAMPLES: &str = "\
Examples:
  mvcc-log replicate app.db replica.db --follow
  mvcc-log replicate app.db postgres://app@localhost/reports --schema shop --follow
  mvcc-log replicate app.db nats://localhost:4222/SHOP --format debezium --follow
  mvcc-log replicate app.db kafka://localhost:9092/shop --follow
  mvcc-log replicate archive/ restored.db --until \"$position\"";

/// Bring a target up to date, with each transaction applied exactly once.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Replicate {
    /// A database file, a log, an archive (a folder or a URL), or - for a log on standard input.
    source: PathBuf,
    /// Stop after the commit that gave this position, or after the last one that an archive saw by this time.
    #[arg(long, value_name = "POSITION|TIME")]
    until: Option<Until>,
    /// Disregard the target's position, and make it equal to the source as that is now.
    #[arg(long)]
    resync: bool,
    #[command(flatten)]
    replica: ReplicaArgs,
    #[command(flatten)]
    follow: FollowArgs,

    #[command(flatten)]
    reading: SourceArgs,
}

// The target and the options that `serve` takes too, as its keys.
#[derive(Args)]
pub(super) struct ReplicaArgs {
    /// What the target knows the source by, in place of its path. Another source is refused.
    #[arg(long, value_name = "NAME")]
    source_name: Option<String>,
    /// Give each update and delete its whole old row. Kafka has them by default.
    #[arg(long, help_heading = "NATS and Kafka")]
    before_images: bool,
    /// Add the columns of the row that a transaction writes to this table to its commit's meta, in native events.
    #[arg(long, value_name = "TABLE", help_heading = "NATS and Kafka")]
    meta_table: Option<String>,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    writing: WritingArgs,
    #[command(flatten)]
    filter: FilterArgs,
}

impl ReplicaArgs {
    pub(super) fn apply(
        &self,
        source: Option<&Source>,
        options: &mut ReplicateOptions,
    ) -> Result<Address> {
        self.filter.apply(&mut options.stream)?;
        options.stream.before_images = self.before_images;
        options.stream.meta_table = self.meta_table.clone();
        options.source_name = self.source_name.clone();
        let address = self.writing.applied_to(self.target.address(source)?)?;
        let profile = address.target().profile();
        if self.before_images && !profile.holds_events {
            return Err(usage("--before-images goes with a target that holds events, not tables"));
        }
        if self.meta_table.is_some() && (!profile.holds_events || profile.lacks_schema_changes) {
            return Err(usage(
                "--meta-table goes with NATS in the native format, which has commit events",
            ));
        }
        Ok(address)
    }
}

impl Replicate {
    pub(crate) fn run(self) -> Result<Exit> {
        let record = |error: &anyhow::Error| {
            if let (Ok(address), Exit::Failed | Exit::Corrupt | Exit::Key) =
                (self.replica.target.address(None), classify(error))
            {
                record_failure(&address, &advice::explain(error));
            }
        };
        let mut options = ReplicateOptions::new();
        let source;
        (source, options.stream) = self.reading.open(&self.source).inspect_err(record)?;
        // A target that is refused as a file of the source must not be opened.
        self.replica.target.address(Some(&source))?;
        let address = self.replica.apply(Some(&source), &mut options).inspect_err(record)?;
        options.resync = self.resync;
        options.stream.until = self.until.map(|until| until.position_in(&source)).transpose()?;
        self.follow.apply(&source, &mut options.stream)?;
        let bar = Bar::of_stream(&options.stream);
        let summary = replicate(&source, &mut *address.target(), &options, |event| match event {
            Event::Source(notice) => output::notice(&notice),
            Event::Reconciled { .. } | Event::PlaintextTarget => output::note(event),
            Event::NotNative { .. } => output::note(advice::event(&event)),
            _ => output::warn(advice::event(&event)),
        })?;
        drop(bar);
        let at = summary.position.map(|it| format!(", now at position {it}")).unwrap_or_default();
        let applied = count(summary.transactions, "transaction");
        output::note(format!("{address}: applied {applied}{at}"));
        crate::signals::require_finished(&options.stream, "run again to go on").map(|()| Exit::Done)
    }
}
