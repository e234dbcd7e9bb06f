use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgGroup, Args, ValueEnum};
use mvcc_log_cdc::{JsonEncoder, JsonOptions, RowChoice, Rowid, row_history};

use crate::args::{SourceArgs, Until};
use crate::exit::Exit;
use crate::{output, text};

const EXAMPLES: &str = "\
Examples:
  mvcc-log history s3://bucket/app accounts 42
  mvcc-log history app.db notes --rowid 7 --meta-table who --format json";

/// Print each version of one row, oldest first.
#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("row").args(["key", "rowid"]).required(true))]
pub(crate) struct History {
    /// A database file, which reaches back to its last checkpoint, or an archive (a folder or a URL).
    source: PathBuf,
    /// The table, by any name that it has had.
    table: String,
    /// The values of the row's primary key. A blob is given in hex.
    #[arg(allow_negative_numbers = true)]
    key: Vec<String>,
    /// The row's rowid, in place of its key.
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    rowid: Option<i64>,
    /// End after the commit that gave this position, or after the last one that an archive saw by this time.
    #[arg(long, value_name = "POSITION|TIME")]
    until: Option<Until>,
    /// Add the columns of the row that a transaction writes to this table to its meta.
    #[arg(long, value_name = "TABLE")]
    meta_table: Option<String>,
    /// The shape of the versions.
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Pass on the stored form of a user-defined type that cannot be decoded, instead of refusing it.
    #[arg(long)]
    as_stored: bool,
    #[command(flatten)]
    reading: SourceArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// For a person. Long values are cut.
    #[value(alias = "table")]
    Text,
    /// One row event a line, with its commit's position, time and meta.
    Json,
}

impl History {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, mut options) = self.reading.open(&self.source)?;
        options.until = self.until.map(|until| until.position_in(&source)).transpose()?;
        (options.meta_table, options.as_stored) = (self.meta_table, self.as_stored);
        let choice = self.rowid.map_or(RowChoice::Key(self.key), |it| RowChoice::Rowid(Rowid(it)));
        let mut json = JsonOptions::default();
        json.times = true;
        let (mut encoder, mut out) = (JsonEncoder::new(json), output::stdout());
        let mut is_found = false;
        let read = row_history(&source, &self.table, &choice, &options, |transaction, row| {
            is_found = true;
            if self.format == Format::Json {
                return encoder.encode_version(transaction, row, |it| Ok(it.write_to(&mut out)?));
            }
            text::write_row(&mut out, row)?;
            write!(out, "  ")?;
            text::write_commit(&mut out, transaction, true)
        });
        out.flush()?;
        read?.iter().for_each(output::notice);
        if let Some(archive) = source.archive()
            && archive.index()?.spans().count() > 1
        {
            output::note(
                "the archive has a break or a fork, and versions are given only from the last one on; --until reaches those before it",
            );
        }
        if !is_found {
            let source = self.source.display();
            output::note(format!("as far back as {source} goes, there was no such row"));
        }
        Ok(Exit::Done)
    }
}
