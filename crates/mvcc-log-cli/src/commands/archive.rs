use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use mvcc_log_archive::{PruneOptions, prune};
use mvcc_log_cdc::Position;

use crate::exit::Exit;
use crate::output;
use crate::text::count;

/// Look after an archive folder.
#[derive(Subcommand)]
pub(crate) enum Archive {
    /// Drop old history, and keep what remains restorable.
    ///
    /// Whole generations go, up to the newest base that the options allow. This needs no key, and is safe while the
    /// database is open.
    #[command(after_help = "Example:\n  mvcc-log archive prune history --keep 100")]
    Prune(Prune),
}

#[derive(Args)]
pub(crate) struct Prune {
    /// The archive folder.
    dir: PathBuf,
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
}

impl Archive {
    pub(crate) fn run(self) -> Result<Exit> {
        let Self::Prune(Prune { dir, keep, before, dry_run, json }) = self;
        let mut options = PruneOptions::new();
        (options.keep, options.before, options.dry_run) = (keep.unwrap_or(0), before, dry_run);
        let report = prune(&dir, &options)?;
        if json {
            output::print_json(&serde_json::json!({
                "removed": report.generations,
                "bytes": report.bytes,
                "kept": report.kept,
                "starts_from": report.starts_from.0,
                "dry_run": dry_run,
            }))?;
        } else {
            output::print_lines([format!(
                "{} {} ({}), leaving {} from commit {} on",
                if dry_run { "would remove" } else { "removed" },
                count(report.generations, "generation"),
                count(report.bytes, "byte"),
                report.kept,
                report.starts_from,
            )])?;
        }
        Ok(Exit::Done)
    }
}
