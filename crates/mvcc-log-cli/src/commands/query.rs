use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use mvcc_log_cdc::{CdcError, ErrorKind, Moment, SourceKind, State};
use mvcc_log_query::Database;

use crate::args::{PointArgs, SourceArgs};
use crate::exit::{Exit, usage};
use crate::output;
use crate::results::{Format, Printer};

const MAX_INPUT_LEN: u64 = 16 << 20;
const EXAMPLES: &str = "\
Examples:
  mvcc-log query app.db 'SELECT count(*) FROM orders'
  mvcc-log query s3://bucket/app 'SELECT * FROM prices WHERE id = 7' --at '2h ago'
  mvcc-log query backups --before \"$position\" --format csv < report.sql";

/// Run read-only SQL on a database that is in use, or on an archive at any commit.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Query {
    /// A database file, or an archive (a folder or a URL).
    source: PathBuf,
    /// The statements. Without this, they are read from standard input.
    sql: Option<String>,
    #[command(flatten)]
    point: PointArgs,
    /// The shape of the results.
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// Give the stored form of a user-defined type that cannot be decoded, instead of refusing it.
    #[arg(long)]
    as_stored: bool,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Query {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, mut options) = self.reading.open(&self.source)?;
        options.as_stored = self.as_stored;
        let moment = match self.point.until() {
            Some(until) => Moment::After(until.position_in(&source)?),
            None => self.point.before.map_or(Moment::Latest, Moment::Before),
        };
        let sql = self.sql.map_or_else(read_input, Ok)?;
        if sql.trim().is_empty() || sql.contains('\0') {
            return Err(usage("give a statement, as an argument or as text on standard input"));
        }
        let mut printer = Printer::new(self.format);
        let mut told = Vec::new();
        let mut ask = |in_place: bool, printer: &mut Printer| {
            options.snapshot_in_place = in_place;
            let state = State::open(&source, moment, &options)?;
            state.notices().iter().filter(|it| !told.contains(*it)).for_each(output::notice);
            told = state.notices().to_vec();
            Database::new(state)?.run(&sql, printer)
        };
        // A database at rest is read where it is. If it is written before there is a result, a copy is asked instead.
        let ran = ask(true, &mut printer).or_else(|error| {
            let is_gap =
                error.downcast_ref().is_some_and(|it: &CdcError| it.kind() == ErrorKind::Gap);
            match is_gap && source.kind() == SourceKind::Database && !printer.has_begun() {
                true => ask(false, &mut printer),
                false => Err(error),
            }
        });
        let flushed = printer.out.flush();
        ran.and(flushed.map_err(Into::into)).map(|()| Exit::Done)
    }
}

fn read_input() -> Result<String> {
    let mut bytes = Vec::new();
    let read = io::stdin().take(MAX_INPUT_LEN + 1).read_to_end(&mut bytes);
    read.context("cannot read standard input")?;
    if bytes.len() as u64 > MAX_INPUT_LEN {
        return Err(usage(format!("standard input is over the limit of {MAX_INPUT_LEN} bytes")));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(usage("standard input is not UTF-8; save the statements in that encoding")),
    }
}
