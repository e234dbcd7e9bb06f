use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{Listing, Span, list_sealed};
use mvcc_log_cdc::Position;

use super::prefix::{archives_under, for_each};
use crate::args::ArchiveKeyArgs;
use crate::exit::Exit;
use crate::output;
use crate::text::count;
use crate::times::format_time;

#[derive(Args)]
pub(crate) struct List {
    /// A folder or a URL: an archive, or a prefix that holds archives.
    archive: PathBuf,
    /// Print one JSON object, or for a prefix one on each line.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    key: ArchiveKeyArgs,
}

impl List {
    pub(super) fn run(self) -> Result<Exit> {
        let key = self.key.key()?;
        if let Some(archives) = archives_under(&self.archive)? {
            let list = |archive: &Path| Ok(list_sealed(archive, key.as_ref())?);
            return for_each(&archives, list, |archive, listing| {
                let mut json = as_json(&listing);
                json["archive"] = archive.display().to_string().into();
                let printed = output::print_report(self.json, json, [as_line(archive, &listing)]);
                require_sound(listing)?;
                Ok(printed?)
            });
        }
        let listing = list_sealed(&self.archive, key.as_ref())?;
        let printed = output::print_report(self.json, as_json(&listing), as_text(&listing));
        require_sound(listing)?;
        // Last, since a closed pipe counts as success.
        printed?;
        Ok(Exit::Done)
    }
}

fn require_sound(listing: Listing) -> Result<()> {
    listing.damage.into_iter().next().map_or(Ok(()), |damage| Err(damage.into()))
}

fn as_line(archive: &Path, listing: &Listing) -> String {
    let reach = match listing.spans.last() {
        Some(span) if span.restorable_from.is_some() => {
            let time =
                span.times.map(|(_, to)| format!(" of {}", format_time(to))).unwrap_or_default();
            format!("up to commit {}{time}", span.last.commit_ts())
        }
        _ => "its newest commit is not restorable".into(),
    };
    format!("{}: {reach}; {}", archive.display(), as_text(listing).pop().unwrap_or_default())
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
        if let Some(fork) = span.fork {
            let (timeline, parent) = (span.timeline, fork.parent);
            let place = fork.commit.map(|it| format!(" after commit {it}")).unwrap_or_default();
            lines.push(format!("fork: timeline {timeline} leaves timeline {parent}{place}"));
        } else if !lines.is_empty() {
            lines.push("break: commits were missed here".into());
        }
        lines.extend(describe(span));
    }
    let forks = forks(listing) as u64;
    let mut breaks = count(listing.spans.len().saturating_sub(1) as u64 - forks, "break");
    breaks.extend((forks > 0).then(|| format!(", {}", count(forks, "fork"))));
    let (bytes, objects) = (count(listing.bytes, "byte"), count(listing.objects, "object"));
    lines.push(format!("{breaks}; {bytes} in {objects}"));
    lines
}

fn describe(span: &Span) -> Vec<String> {
    let state = |position: Position, time: Option<std::time::SystemTime>| {
        let time = time.map(|time| format_time(time) + ", ").unwrap_or_default();
        format!("{time}commit {}, position {position}", position.commit_ts())
    };
    let (generations, bases) = (count(span.generations, "generation"), count(span.bases, "base"));
    let mut lines = vec![
        format!("from {}", state(span.first, span.times.map(|(from, _)| from))),
        format!("  to {}", state(span.last, span.times.map(|(_, to)| to))),
        format!("     {generations}, {bases}, {}", count(span.bytes, "byte")),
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
