use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_cdc::reader::LogEnd;
use mvcc_log_cdc::{Depth, Survey};

use crate::args::SourceArgs;
use crate::exit::Exit;
use crate::output;
use crate::progress::Bar;
use crate::text::count;

/// Check every checksum, tag, op and reference, and say how the log ends.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  mvcc-log verify app.db\n  mvcc-log verify app.db-log --key-file key.hex"
)]
pub(crate) struct Verify {
    /// A database file, a log, an archive (a folder or s3://…), or - for a log on standard input.
    source: PathBuf,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Verify {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, options) = self.reading.open(&self.source)?;
        let bar = Bar::of_stream(&options);
        let mut survey = Survey::take(&source, options, Depth::Verify);
        drop(bar);
        survey.notices.iter().for_each(output::notice);
        if let Some(failure) = survey.failure.take() {
            if survey.transactions > 0 {
                output::note(format_args!(
                    "{} before the failure checked out",
                    count(survey.transactions, "transaction")
                ));
            }
            return Err(failure.into());
        }
        let rows = survey
            .snapshot_rows
            .map(|rows| format!("{} in the database file, ", count(rows, "row")))
            .unwrap_or_default();
        let (transactions, ops) =
            (count(survey.transactions, "transaction"), count(survey.ops, "op"));
        output::print_lines([format!(
            "ok: {rows}{transactions}, {ops}; {}",
            describe_end(&survey)
        )])?;
        Ok(Exit::Done)
    }
}

pub(super) fn describe_end(survey: &Survey) -> String {
    match (survey.end, survey.header) {
        (Some(LogEnd::Torn { offset, len, .. }), _) => {
            format!("torn tail of {} at offset {offset}", count(len, "byte"))
        }
        (Some(_), None) if survey.transactions == 0 => "clean end, the log is empty".into(),
        (Some(_), _) => "clean end".into(),
        (None, _) => "not read to its end".into(),
    }
}
