use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use mvcc_log_archive::{Listing, PruneOptions, Span, list, prune};
use mvcc_log_cdc::Position;

use crate::args::KeyArgs;
use crate::exit::Exit;
use crate::output;
use crate::text::count;
use crate::times::{format_time, parse_age};

/// Look after an archive.
#[derive(Subcommand)]
pub(crate) enum Archive {
    /// Show what can be restored: spans of time and positions, the breaks and forks between them, and sizes.
    #[command(after_help = "Example:\n  mvcc-log archive list s3://bucket/app")]
    List(List),
    /// Drop old history, and keep what remains restorable.
    ///
    /// Whole generations go, up to the newest base that the options allow. This is safe while the database is open.
    /// It needs the key of an encrypted one only if no backup has checked that base.
    #[command(after_help = "Example:\n  mvcc-log archive prune history --older-than 7d")]
    Prune(Prune),
}

#[derive(Args)]
pub(crate) struct List {
    /// A folder, or s3://BUCKET/PREFIX.
    archive: PathBuf,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub(crate) struct Prune {
    /// A folder, or s3://BUCKET/PREFIX.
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

impl Archive {
    pub(crate) fn run(self) -> Result<Exit> {
        match self {
            Self::List(command) => command.run(),
            Self::Prune(command) => command.run(),
        }
    }
}

impl List {
    fn run(self) -> Result<Exit> {
        let listing = list(&self.archive)?;
        output::print_report(self.json, as_json(&listing), as_text(&listing))?;
        listing.damage.into_iter().next().map_or(Ok(Exit::Done), |damage| Err(damage.into()))
    }
}

fn as_json(listing: &Listing) -> serde_json::Value {
    let spans = listing.spans.iter().map(|span| {
        serde_json::json!({
            "timeline": span.timeline,
            "fork": span.fork.map(|fork| serde_json::json!({ "timeline": fork.parent, "commit_ts": fork.commit })),
            "from": span.times.map(|(from, _)| format_time(from)),
            "to": span.times.map(|(_, to)| format_time(to)),
            "first_position": span.first.to_string(),
            "last_position": span.last.to_string(),
            "first_commit_ts": span.first.commit_ts().0,
            "last_commit_ts": span.last.commit_ts().0,
            "restorable_from": span.restorable_from.map(|(position, time)| serde_json::json!({ "position": position.to_string(), "time": time.map(format_time) })),
            "generations": span.generations,
            "redefinitions": span.redefinitions,
            "bases": span.bases,
            "bytes": span.bytes,
        })
    });
    serde_json::json!({
        "spans": spans.collect::<Vec<_>>(),
        "breaks": listing.spans.len().saturating_sub(1),
        "forks": forks(listing),
        "generations": listing.spans.iter().map(|span| span.generations).sum::<u64>(),
        "objects": listing.objects,
        "bytes": listing.bytes,
    })
}

fn forks(listing: &Listing) -> usize {
    listing.spans.iter().skip(1).filter(|span| span.fork.is_some()).count()
}

fn as_text(listing: &Listing) -> Vec<String> {
    let mut lines = Vec::new();
    for span in &listing.spans {
        lines.extend(match span.fork {
            Some(fork) => {
                let place =
                    fork.commit.map(|commit| format!(" after commit {commit}")).unwrap_or_default();
                Some(format!(
                    "fork: timeline {} leaves timeline {}{place}",
                    span.timeline, fork.parent
                ))
            }
            None => (!lines.is_empty()).then(|| "break: commits were missed here".into()),
        });
        lines.extend(describe(span));
    }
    let forks = forks(listing) as u64;
    let mut breaks = count(listing.spans.len().saturating_sub(1) as u64 - forks, "break");
    breaks.extend((forks > 0).then(|| format!(", {}", count(forks, "fork"))));
    lines.push(format!(
        "{breaks}; {} in {}",
        count(listing.bytes, "byte"),
        count(listing.objects, "object")
    ));
    lines
}

fn describe(span: &Span) -> Vec<String> {
    let state = |position: Position, time: Option<std::time::SystemTime>| {
        format!(
            "{}commit {}, position {position}",
            time.map(|time| format_time(time) + ", ").unwrap_or_default(),
            position.commit_ts()
        )
    };
    let mut lines = vec![
        format!("from {}", state(span.first, span.times.map(|(from, _)| from))),
        format!("  to {}", state(span.last, span.times.map(|(_, to)| to))),
        format!(
            "     {}, {}, {}",
            count(span.generations, "generation"),
            count(span.bases, "base"),
            count(span.bytes, "byte")
        ),
    ];
    lines.extend(match span.restorable_from {
        Some((position, _)) if position == span.first => None,
        Some((position, time)) => Some(format!("     restorable from {}", state(position, time))),
        None => Some("     not restorable: its pages are not all stored".into()),
    });
    lines.extend((span.redefinitions > 0).then(|| {
        let changes = count(span.redefinitions, "schema change");
        format!("     {changes} with no commit, where consumers of changes need a snapshot")
    }));
    lines
}

impl Prune {
    fn run(self) -> Result<Exit> {
        let Self { archive, older_than, keep, before, dry_run, json, key } = self;
        let mut options = PruneOptions::new();
        (options.older_than, options.reader) = (older_than, key.reader()?);
        (options.keep, options.before, options.dry_run) = (keep.unwrap_or(0), before, dry_run);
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
