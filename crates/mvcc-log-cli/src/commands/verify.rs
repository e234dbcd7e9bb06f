use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{complete_at, report_damage};
use mvcc_log_cdc::reader::LogEnd;
use mvcc_log_cdc::{Depth, ErrorKind, Source, SourceKind, Survey};

use super::archive::prefix::{archives_under, for_each};
use crate::args::SourceArgs;
use crate::exit::{Exit, usage};
use crate::output;
use crate::progress::Bar;
use crate::text::count;
use crate::times::{format_time, parse_age};

/// Another machine's clock may be ahead by this much without being wrong.
const LONGEST_CLOCK_LEAD: Duration = Duration::from_secs(300);

/// Check every checksum, tag, op and reference, and say how the log ends.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  mvcc-log verify app.db\n  mvcc-log verify app.db-log --key-file key.hex\n  mvcc-log verify s3://bucket/app --max-age 10m"
)]
pub(crate) struct Verify {
    /// A database file, a log, an archive (a folder or a URL), a prefix that holds archives, or - for a log on standard input.
    source: PathBuf,
    /// Also fail unless the archive was known to have every commit this recently, such as 10m.
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    max_age: Option<Duration>,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Verify {
    pub(crate) fn run(self) -> Result<Exit> {
        if let Some(archives) = archives_under(&self.source)? {
            let show = |archive: &Path, line| {
                Ok(output::print_lines([format!("{}: {line}", archive.display())])?)
            };
            return for_each(&archives, |archive| self.verify(archive), show);
        }
        output::print_lines([self.verify(&self.source)?])?;
        Ok(Exit::Done)
    }

    /// The line to print for a sound source.
    fn verify(&self, path: &Path) -> Result<String> {
        let (mut source, mut options) = self.reading.open(path)?;
        let is_alone = path == self.source;
        let is_archive = source.kind() == SourceKind::Archive;
        if self.max_age.is_some() && !is_archive {
            return Err(usage("--max-age goes with an archive as the SOURCE"));
        }
        // This may wait for the backup's next segment, which has to be verified too.
        let recency = self.max_age.map(|age| require_recent(&source, age));
        if recency.is_some() {
            (source, options) = self.reading.open(path)?;
        }
        let bar = is_alone.then(|| Bar::of_stream(&options));
        let mut survey = Survey::take(&source, options, Depth::Verify);
        drop(bar);
        survey.notices.iter().for_each(output::notice);
        if let Some(failure) = survey.failure.take() {
            if survey.transactions > 0 && is_alone {
                let sound = count(survey.transactions, "transaction");
                output::note(format!("{sound} before the failure checked out"));
            }
            if is_archive && failure.kind() == ErrorKind::Corrupt && report_damage(path) {
                output::note(
                    "its backup is told, and takes a new base if the newest commit needs one",
                );
            }
            return Err(failure.into());
        }
        recency.transpose()?;
        let in_file = |rows| format!("{} in the database file, ", count(rows, "row"));
        let rows = survey.snapshot_rows.map(in_file).unwrap_or_default();
        let transactions = count(survey.transactions, "transaction");
        let ops = count(survey.ops, "op");
        Ok(format!("ok: {rows}{transactions}, {ops}; {}", describe_end(&survey)))
    }
}

fn require_recent(source: &Source, max_age: Duration) -> Result<()> {
    let (archive, asked_at) = (source.path().display(), SystemTime::now());
    let Some(time) = source.archive().map_or(Ok(None), |it| complete_at(it, max_age))? else {
        anyhow::bail!(
            "{archive}: it does not tell when it could last restore every commit; run its backup"
        );
    };
    let (shown, is_wrong) = (format_time(time), time > SystemTime::now() + LONGEST_CLOCK_LEAD);
    anyhow::ensure!(
        !is_wrong,
        "{archive}: its last time is {shown}, which is in the future; check the clocks"
    );
    anyhow::ensure!(
        asked_at.duration_since(time).unwrap_or_default() <= max_age,
        "{archive}: it was last known to have every commit at {shown}, which is too long ago; check that its backup runs"
    );
    Ok(())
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
