use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use clap::{Args, ValueEnum};
use mvcc_log_cdc::reader::Frames;
use mvcc_log_cdc::{
    CdcError, ChangeStream, JsonEncoder, JsonFormat, JsonLines, JsonOptions, OnGap,
    ParsePositionError, Position, SourceKind, Start, Step, TaggedPosition, Transaction,
};
use mvcc_log_replicate::Origin;

use crate::args::{FollowArgs, SourceArgs, Until};
use crate::exit::{Exit, usage};
use crate::filter_args::FilterArgs;
use crate::output::{self, Stdout};
use crate::progress::Bar;
use crate::times::parse_time;
use crate::{signals, text};

const EXAMPLES: &str = "\
Examples:
  mvcc-log changes app.db --format text
  mvcc-log changes app.db --snapshot --follow --on-gap snapshot
  mvcc-log changes app.db --from \"$position\" --table 'order*'
  MVCC_LOG_KEY=$(cat key.hex) mvcc-log changes - < app.db-log";

/// Print the changes, one event a line.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Changes {
    /// A database file, a log, an archive (a folder or a URL), or - for a log on standard input.
    source: PathBuf,
    /// Start with a database's present rows as one transaction. An archive starts with those of its oldest base.
    #[arg(long, conflicts_with = "from")]
    snapshot: bool,
    /// Start after the commit that gave this position, or with `now` after the latest one.
    #[arg(long, value_name = "POSITION", value_parser = parse_start)]
    from: Option<After>,
    /// Start with the first commit that an archive saw at this time or later: RFC 3339, a local 2026-03-01 14:05,
    /// a date, yesterday, or 10m ago.
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with_all = ["from", "snapshot"])]
    since: Option<SystemTime>,
    /// End after the commit that gave this position, or after the last one that an archive saw by this time.
    #[arg(long, value_name = "POSITION|TIME")]
    until: Option<Until>,
    /// What to do when a checkpoint has removed changes that were not read.
    #[arg(long, value_enum, default_value_t = GapChoice::Fail)]
    on_gap: GapChoice,
    /// The shape of the events.
    #[arg(long, value_enum, default_value_t = Format::Json)]
    format: Format,
    /// Write rowids and integer values as strings, for JavaScript.
    #[arg(long)]
    int_strings: bool,
    /// Wrap each of Debezium's envelopes in Kafka Connect's schema and payload.
    #[arg(long)]
    schemas: bool,
    /// Give each update and delete its whole old row.
    #[arg(long)]
    before_images: bool,
    /// Give each commit the time at which a backup saw it, where the source is or has an archive.
    #[arg(long)]
    times: bool,
    /// Add the columns of the row that a transaction writes to this table to its commit's meta.
    #[arg(long, value_name = "TABLE")]
    meta_table: Option<String>,
    /// Print an event with a new position at each checkpoint that is crossed.
    #[arg(long)]
    checkpoints: bool,
    /// Start each transaction in JSON with an event that has its commit's fields, and says if it is a snapshot.
    #[arg(long)]
    begins: bool,
    /// End when standard input closes, as it does when the program that started this one dies.
    #[arg(long)]
    watch_stdin: bool,
    #[command(flatten)]
    follow: FollowArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    reading: SourceArgs,
}

/// What `--from` names.
#[derive(Clone)]
enum After {
    Now,
    Position(TaggedPosition),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// One JSON object a line.
    Json,
    /// For a person. Long values are cut.
    Text,
    /// Debezium's envelope, for rows only.
    Debezium,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum GapChoice {
    /// Exit with code 5.
    Fail,
    /// Print a gap event, then a fresh snapshot.
    Snapshot,
}

impl Changes {
    pub(crate) fn run(self) -> Result<Exit> {
        if self.watch_stdin && self.source == *"-" {
            return Err(usage("--watch-stdin cannot go with a log on standard input"));
        }
        if self.schemas && self.format != Format::Debezium {
            return Err(usage("--schemas goes with --format debezium"));
        }
        let (source, mut options) = self.reading.open(&self.source)?;
        self.filter.apply(&mut options)?;
        if (self.snapshot || self.on_gap == GapChoice::Snapshot) && !source.has_snapshot() {
            // A file that is no valid log either may be a damaged database, so that error comes first.
            for log in source.logs()?.filter(|_| source.kind() == SourceKind::Log) {
                let (path, input) = log?;
                Frames::new(input, options.reader.limits)
                    .header()
                    .map_err(|error| CdcError::from_read(&path, error))?;
            }
            let log = source.path().display();
            return Err(usage(format!(
                "{log}: a log by itself has no snapshot; give the database file"
            )));
        }
        options.start = match &self.from {
            Some(After::Now) => Start::Now,
            Some(After::Position(tagged)) => {
                options.columns = std::mem::take(&mut options.columns).resuming_at(tagged);
                Start::After(tagged.position)
            }
            None if self.snapshot => Start::Snapshot,
            None => self.since.map_or(Start::Log, Start::Since),
        };
        options.on_gap =
            if self.on_gap == GapChoice::Snapshot { OnGap::Snapshot } else { OnGap::Fail };
        options.until = self.until.map(|until| until.position_in(&source)).transpose()?;
        options.meta_table = self.meta_table.clone();
        options.before_images = self.before_images;
        options.resends_altered_tables = self.format == Format::Debezium;
        self.follow.apply(&source, &mut options)?;
        if self.watch_stdin {
            signals::stop_at_end_of_input(&options.stop)?;
        }
        if self.times && source.archive().is_none() {
            output::warn("a log has no times; only an archive records them");
        }

        let _bar = (!io::stdout().is_terminal()).then(|| Bar::of_stream(&options));
        let flush_each = source.kind() == SourceKind::Pipe && options.follow;
        let mut stream = ChangeStream::open(&source, options.clone())?;
        let (mut out, mut lines) = (output::stdout(), self.lines(&Origin::of(&source, None)));
        let printed = self.print(&mut stream, &mut lines, &mut out, flush_each);
        // What came before an error is sound, and is passed on.
        let flushed = lines.write_pending(&mut out).and_then(|()| out.flush());
        printed.and(flushed.map_err(Into::into))?;
        signals::require_finished(&options, "go on with --from and the last commit's position")
            .map(|()| Exit::Done)
    }

    fn lines(&self, origin: &Origin) -> JsonLines {
        let mut json = JsonOptions::default();
        (json.int_strings, json.times, json.begins) = (self.int_strings, self.times, self.begins);
        (json.schemas, json.position_tags, json.truncates) = (self.schemas, true, true);
        json.format =
            if self.format == Format::Debezium { JsonFormat::Debezium } else { JsonFormat::Native };
        JsonLines::new(JsonEncoder::new(json).of_database(origin.database_name()))
    }

    fn print(
        &self,
        stream: &mut ChangeStream,
        lines: &mut JsonLines,
        out: &mut Stdout,
        flush_each: bool,
    ) -> Result<()> {
        // In Debezium's format a transaction without rows gives no event, so nothing has told its position.
        let mut untold = None;
        let is_text = self.format == Format::Text;
        while let Some(step) = stream.next_step()? {
            match &step {
                Step::Transaction(transaction) => warn_of_tables_renamed_in(transaction),
                _ => lines.write_pending(out)?,
            }
            match step {
                Step::Transaction(transaction) if is_text => {
                    text::write_transaction(out, &transaction, self.times)?
                }
                Step::Transaction(transaction) => {
                    let has_events = lines.write::<anyhow::Error>(&transaction, out)?;
                    untold = (self.checkpoints && !has_events).then(|| transaction.position());
                }
                Step::Gap(reason) => {
                    output::warn(format!(
                        "gap: {}; going on with a fresh snapshot",
                        reason.cause()
                    ));
                    if is_text {
                        writeln!(out, "gap")?
                    } else {
                        write_line(out, lines.encoder().gap(&reason))?
                    }
                }
                Step::Checkpoint(_) if !self.checkpoints => {}
                Step::Checkpoint(position) if is_text => {
                    writeln!(out, "checkpoint position {position}{}", stream.position_tag())?
                }
                Step::Checkpoint(position) => {
                    untold = None;
                    write_checkpoint(out, lines, Some(position), stream)?
                }
                Step::Notice(notice) => {
                    out.flush()?;
                    output::notice(&notice);
                }
                _ => {
                    write_checkpoint(out, lines, untold.take(), stream)?;
                    out.flush()?
                }
            }
            if flush_each {
                lines.write_pending(out)?;
                out.flush()?;
            }
        }
        Ok(write_checkpoint(out, lines, untold, stream)?)
    }
}

fn parse_start(text: &str) -> Result<After, ParsePositionError> {
    if text.trim().eq_ignore_ascii_case("now") {
        Ok(After::Now)
    } else {
        text.parse().map(After::Position)
    }
}

#[inline]
fn warn_of_tables_renamed_in(transaction: &Transaction<'_>) {
    for change in transaction.schema_changes() {
        if let Some(old) =
            change.before().filter(|old| old.table().is_some() && !transaction.keeps(old))
            && !transaction.resends(change.object().name())
        {
            let (old, new) = (old.name(), change.object().name());
            output::warn(format!(
                "table {old:?} was renamed to {new:?}, into the filter; its earlier rows are not in this output"
            ));
        }
    }
}

fn write_checkpoint(
    out: &mut Stdout,
    lines: &mut JsonLines,
    position: Option<Position>,
    stream: &ChangeStream,
) -> io::Result<()> {
    write_line(out, position.and_then(|it| lines.encoder().checkpoint(&it, stream.position_tag())))
}

fn write_line(out: &mut Stdout, event: Option<&[u8]>) -> io::Result<()> {
    event.map_or(Ok(()), |event| out.write_all(event).and_then(|()| out.write_all(b"\n")))
}
