use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_cdc::reader::LogEnd;
use mvcc_log_cdc::{Depth, Survey};
use serde_json::json;

use super::{frames, verify};
use crate::args::SourceArgs;
use crate::exit::Exit;
use crate::output;
use crate::progress::Bar;

/// Describe a log: header, transactions, rows and bytes per table, and the cost of the metadata.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  mvcc-log inspect app.db\n  mvcc-log inspect app.db-log --frames"
)]
pub(crate) struct Inspect {
    /// A database file, a log, an archive (a folder or a URL), or - for a log on standard input.
    source: PathBuf,
    /// List every frame and op instead, on both sides of any damage.
    #[arg(long)]
    frames: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Inspect {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, options) = self.reading.open(&self.source)?;
        if self.frames {
            return frames::list(&source, &options, self.json);
        }
        let bar = Bar::of_stream(&options);
        let mut survey = Survey::take(&source, options, Depth::Describe);
        drop(bar);
        survey.notices.iter().for_each(output::notice);
        let printed = (survey.failure.is_none() || survey.transactions > 0)
            .then(|| output::print_report(self.json, as_json(&survey), as_text(&survey)));
        survey.failure.take().map_or(Ok(()), Err)?;
        // Last, since a closed pipe counts as success.
        printed.transpose()?;
        Ok(Exit::Done)
    }
}

fn as_json(survey: &Survey) -> serde_json::Value {
    let tables = survey.tables.iter().map(|(name, totals)| {
        json!({ "name": name, "upserts": totals.upserts, "deletes": totals.deletes, "bytes": totals.bytes })
    });
    json!({
        "version": survey.header.map(|header| header.version as u8),
        "salt": survey.header.map(|header| header.salt.to_string()),
        "cipher": survey.cipher.map(|cipher| cipher.name()),
        "boundary": survey.boundary.map(|boundary| boundary.0),
        "transactions": survey.transactions,
        "portable_transactions": survey.portable_transactions,
        "first_commit_ts": survey.commit_range.map(|(low, _)| low.0),
        "last_commit_ts": survey.commit_range.map(|(_, high)| high.0),
        "ops": survey.ops,
        "frame_bytes": survey.frame_bytes,
        "metadata_bytes": survey.metadata_bytes,
        "tables": tables.collect::<Vec<_>>(),
        "end": survey.end.map(|end| if end == LogEnd::Clean { "clean" } else { "torn" }),
        "position": survey.position.map(|position| position.to_string()),
    })
}

fn as_text(survey: &Survey) -> Vec<String> {
    let header = survey.header.map_or("none".into(), frames::describe_header);
    let Survey { transactions, portable_transactions: portable, ops, .. } = survey;
    let share = 100.0 * survey.metadata_bytes as f64 / survey.frame_bytes.max(1) as f64;
    let facts = [
        ("header", Some(header)),
        ("cipher", survey.cipher.map(|cipher| cipher.to_string())),
        ("boundary", survey.boundary.map(|boundary| boundary.to_string())),
        ("transactions", Some(format!("{transactions} ({portable} portable), {ops} ops"))),
        ("commit_ts", survey.commit_range.map(|(low, high)| format!("{low} to {high}"))),
        ("frames", Some(format!("{} bytes", survey.frame_bytes))),
        ("metadata", Some(format!("{} bytes ({share:.1}%)", survey.metadata_bytes))),
        ("end", Some(verify::describe_end(survey))),
        ("position", survey.position.map(|position| position.to_string())),
    ];
    let line = |(label, fact): (_, Option<String>)| Some(format!("{label:<13} {}", fact?));
    let mut lines = Vec::from_iter(facts.into_iter().filter_map(line));
    if !survey.tables.is_empty() {
        lines.push(String::new());
        lines.push(format!("{:>10} {:>10} {:>12}  table", "upserts", "deletes", "bytes"));
        lines.extend(survey.tables.iter().map(|(name, totals)| {
            format!("{:>10} {:>10} {:>12}  {name}", totals.upserts, totals.deletes, totals.bytes)
        }));
    }
    lines
}
