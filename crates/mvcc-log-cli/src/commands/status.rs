use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use clap::Args;
use mvcc_log_replicate::{Lag, TargetState, check_source, lag};
use serde_json::json;

use crate::args::{SourceArgs, WriterArgs};
use crate::exit::Exit;
use crate::output;
use crate::target_args::TargetArgs;
use crate::text::count;

/// Show a target's position, its last error and, with a source, its lag.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  mvcc-log status replica.db\n  mvcc-log status replica.db --source app.db --json"
)]
pub(crate) struct Status {
    /// The source to measure the lag against.
    #[arg(long)]
    source: Option<PathBuf>,
    /// The name that `replicate` is given for that source.
    #[arg(long, value_name = "NAME", requires = "source")]
    source_name: Option<String>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    writers: WriterArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Status {
    pub(crate) fn run(self) -> Result<Exit> {
        let source = self.source.as_ref().map(|path| self.reading.open(path)).transpose()?;
        let address = self.target.address(source.as_ref().map(|(source, _)| source))?;
        let Some(state) = address.target().state()? else {
            bail!(
                "{address}: it is no replica yet; check the target, or run `mvcc-log replicate` first"
            );
        };
        let measured = source.map(|(source, mut options)| {
            options.single_writer = self.writers.single_writer;
            check_source(&source, self.source_name.as_deref(), &address, &state, &options)?;
            anyhow::Ok(lag(&source, state.position, &options)?)
        });
        let lag = measured.as_ref().and_then(|measured| measured.as_ref().ok());
        if self.json {
            output::print_json(&as_json(&state, lag))?
        } else {
            output::print_lines(as_text(&state, lag))?
        }
        measured.transpose()?;
        Ok(Exit::Done)
    }
}

fn as_json(state: &TargetState, lag: Option<&Lag>) -> serde_json::Value {
    // Only a program that uses the library can build a target with one filter within another.
    let within: Vec<_> =
        std::iter::successors(state.selection.outer.as_ref(), |inner| inner.outer.as_ref())
            .map(|outer| json!({ "table": outer.include, "exclude": outer.exclude }))
            .collect();
    json!({
        "position": state.position.to_string(),
        "commit_ts": state.position.commit_ts().0,
        "source": state.origin.as_ref().map(|origin| json!({ "name": origin.name, "database": origin.database, "archive": origin.archive })),
        "epoch": state.epoch,
        "updated_at": state.updated_at,
        "table": state.selection.include,
        "exclude": state.selection.exclude,
        "within": within,
        "exclude_column": state.selection.columns.exclude,
        "hash_column": state.selection.columns.hash,
        "last_error": state.last_error,
        "lag": lag.map(|lag| match lag {
            Lag::Transactions { count, bytes, .. } => json!({ "transactions": count, "bytes": bytes }),
            _ => json!({ "gap": describe_lag(lag) }),
        }),
    })
}

fn as_text(state: &TargetState, lag: Option<&Lag>) -> Vec<String> {
    let age = state.updated_at.and_then(|at| {
        SystemTime::UNIX_EPOCH.elapsed().ok().map(|now| now.saturating_sub(Duration::from_secs(at)))
    });
    let patterns = |patterns: &[String]| (!patterns.is_empty()).then(|| patterns.join(" "));
    let facts = [
        ("position", Some(state.position.to_string())),
        ("commit_ts", Some(state.position.commit_ts().to_string())),
        ("source", state.origin.as_ref().map(ToString::to_string).filter(|text| !text.is_empty())),
        ("updated", age.map(|age| format!("{} ago", indicatif::HumanDuration(age)))),
        ("table", patterns(&state.selection.include)),
        ("exclude", patterns(&state.selection.exclude)),
        ("without", patterns(&state.selection.columns.exclude)),
        ("hashed", patterns(&state.selection.columns.hash)),
        ("within", state.selection.outer.as_ref().map(|outer| format!("a filter {outer}"))),
        ("last error", Some(state.last_error.clone().unwrap_or("none".into()))),
        ("lag", lag.map(describe_lag)),
    ];
    facts.into_iter().filter_map(|(label, fact)| Some(format!("{label:<11} {}", fact?))).collect()
}

pub(super) fn describe_lag(lag: &Lag) -> String {
    match lag {
        Lag::Transactions { count: 0, .. } => "up to date".into(),
        Lag::Transactions { count: number, bytes, .. } => {
            format!("behind by {} ({})", count(*number, "transaction"), count(*bytes, "byte"))
        }
        Lag::Gap(reason) => {
            format!("behind a checkpoint, so the next run reconciles with a snapshot: {reason}")
        }
        _ => "behind".into(),
    }
}
