use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use clap::Args;
use mvcc_log_replicate::{Heartbeat, Lag, TargetState, check_health, check_source, lag};
use serde_json::json;

use crate::args::{SourceArgs, WriterArgs};
use crate::exit::{self, Exit};
use crate::target_args::TargetArgs;
use crate::text::count;
use crate::times::parse_age;
use crate::{advice, output};

const DEFAULT_MAX_LAG: Duration = Duration::from_secs(30);

/// Show a target's position, its last error and, with a source, its lag.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  mvcc-log status replica.db\n  mvcc-log status replica.db --source app.db --json\n  mvcc-log status replica.db --source app.db --check --max-lag 30s"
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
    /// Exit 1 on a recorded error, a gap, too much lag, or a follower that has stopped reporting. Only --source shows
    /// a gap or the lag.
    #[arg(long)]
    check: bool,
    /// How late a commit or a follower's report may be [default: 30s].
    #[arg(long, value_name = "AGE", requires = "check", value_parser = parse_age)]
    max_lag: Option<Duration>,
    #[command(flatten)]
    writers: WriterArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Status {
    pub(crate) fn run(self) -> Result<Exit> {
        self.show().map_err(|error| match exit::classify(&error) {
            Exit::Usage => error,
            _ if self.check => Exit::Failed.because(advice::explain(&error)),
            _ => error,
        })
    }

    fn show(&self) -> Result<Exit> {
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
        let printed = output::print_report(self.json, as_json(&state, lag), as_text(&state, lag));
        if self.check {
            let max_lag = self.max_lag.unwrap_or(DEFAULT_MAX_LAG);
            let ailments = check_health(&state, lag, max_lag, SystemTime::now());
            let ailments: Vec<_> = ailments.iter().map(ToString::to_string).collect();
            ensure!(ailments.is_empty(), "{address}: {}", ailments.join("; and "));
            ensure!(
                self.max_lag.is_none() || measured.is_some() || state.heartbeat.is_some(),
                "{address}: no follower reports, so nothing shows its lag; give --source"
            );
        }
        measured.transpose()?;
        // Last, since a closed pipe counts as success.
        printed?;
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
        "include_column": state.selection.columns.include,
        "show_column": state.selection.columns.show,
        "exclude_column": state.selection.columns.exclude,
        "hash_column": state.selection.columns.hash,
        "last_error": state.last_error,
        "follower": state.heartbeat.map(|beat| json!({ "reported_at": beat.at, "interval": beat.interval })),
        "lag": lag.map(|lag| match lag {
            Lag::Transactions { count, bytes, .. } => json!({ "transactions": count, "bytes": bytes }),
            _ => json!({ "gap": describe_lag(lag) }),
        }),
    })
}

fn as_text(state: &TargetState, lag: Option<&Lag>) -> Vec<String> {
    let ago = |at| {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        format!("{} ago", indicatif::HumanDuration(now.saturating_sub(Duration::from_secs(at))))
    };
    let follower =
        |beat: Heartbeat| format!("reported {}, and does every {} s", ago(beat.at), beat.interval);
    let patterns = |patterns: &[String]| (!patterns.is_empty()).then(|| patterns.join(" "));
    let facts = [
        ("position", Some(state.position.to_string())),
        ("commit_ts", Some(state.position.commit_ts().to_string())),
        ("source", state.origin.as_ref().map(ToString::to_string).filter(|text| !text.is_empty())),
        ("updated", state.updated_at.map(ago)),
        ("follower", state.heartbeat.map(follower)),
        ("table", patterns(&state.selection.include)),
        ("exclude", patterns(&state.selection.exclude)),
        ("only", patterns(&state.selection.columns.include)),
        ("shown", patterns(&state.selection.columns.show)),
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
