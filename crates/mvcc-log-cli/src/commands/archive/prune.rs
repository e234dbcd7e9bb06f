use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{PruneOptions, prune};
use mvcc_log_cdc::Position;

use crate::args::KeyArgs;
use crate::exit::Exit;
use crate::output;
use crate::text::count;
use crate::times::parse_age;

#[derive(Args)]
pub(crate) struct Prune {
    /// A folder, or s3://BUCKET/PREFIX, gs://… or az://….
    archive: PathBuf,
    /// Keep what it takes to restore to any time within this long, such as 7d or 12h.
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    older_than: Option<Duration>,
    /// Keep at least the newest N generations. Each checkpoint starts one.
    #[arg(long, value_name = "N")]
    keep: Option<u64>,
    /// Keep what it takes to restore to this position, and to resume from it.
    #[arg(long, value_name = "POSITION")]
    before: Option<Position>,
    /// Say what would go, and remove nothing.
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    key: KeyArgs,
}

impl Prune {
    pub(super) fn run(self) -> Result<Exit> {
        let Self { archive, older_than, keep, before, dry_run, json, key } = self;
        let mut options = PruneOptions::new();
        (options.older_than, options.reader) = (older_than, key.reader()?);
        (options.keep, options.before, options.dry_run) = (keep.unwrap_or(0), before, dry_run);
        options.archive_key = key.archive.key()?;
        let report = prune(&archive, &options)?;
        let fields = serde_json::json!({
            "removed": report.generations,
            "bytes": report.bytes,
            "kept": report.kept,
            "starts_from": report.starts_from.0,
            "dry_run": dry_run,
        });
        let line = format!(
            "{} {} ({}), leaving {} from commit {} on",
            if dry_run { "would remove" } else { "removed" },
            count(report.generations, "generation"),
            count(report.bytes, "byte"),
            report.kept,
            report.starts_from,
        );
        output::print_report(json, fields, [line])?;
        Ok(Exit::Done)
    }
}
