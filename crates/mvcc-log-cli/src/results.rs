//! A query's results as a table, CSV or JSON.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use clap::ValueEnum;
use mvcc_log_cdc::{JsonEncoder, Value};
use mvcc_log_query::Results;

use crate::output::{self, Stdout};
use crate::text;

/// The first rows of a table decide how wide its columns are, and the rest streams.
const MEASURED_ROWS: usize = 200;
/// A longer value widens only its own line.
const MAX_WIDTH: usize = 60;
/// A spreadsheet runs a field that starts with one of these.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    /// For a person.
    Table,
    /// With a header. A text that a spreadsheet would run gets an apostrophe before it.
    Csv,
    /// One object a line, with values as in events.
    Json,
}

pub(crate) struct Printer {
    pub(crate) out: Stdout,
    format: Format,
    is_terminal: bool,
    encoder: JsonEncoder,
    columns: Vec<String>,
    /// A table's first lines, until its `widths` are known.
    held: Vec<Vec<String>>,
    widths: Option<Vec<usize>>,
}

impl Printer {
    pub(crate) fn new(format: Format) -> Self {
        let (out, is_terminal) = (output::stdout(), io::stdout().is_terminal());
        let (encoder, columns, held, widths) = Default::default();
        Self { out, format, is_terminal, encoder, columns, held, widths }
    }

    pub(crate) fn has_begun(&self) -> bool {
        !self.columns.is_empty()
    }

    fn write_csv<'v>(&mut self, values: impl Iterator<Item = Value<'v>>) -> io::Result<()> {
        let line = Vec::from_iter(values.map(csv_field)).join(",");
        writeln!(self.out, "{}", if self.is_terminal { text::escaped(&line) } else { line })
    }

    fn write_held(&mut self) -> io::Result<()> {
        let widths = self.widths.get_or_insert_with(|| {
            let width =
                |column: usize| self.held.iter().map(|line| line[column].chars().count()).max();
            let widths = (0..self.columns.len()).map(|it| width(it).unwrap_or(0).min(MAX_WIDTH));
            let widths = Vec::from_iter(widths);
            self.held.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
            widths
        });
        for line in self.held.drain(..) {
            let cells = line.iter().zip(&*widths).map(|(cell, width)| format!("{cell:width$}"));
            writeln!(self.out, "{}", Vec::from_iter(cells).join("  ").trim_end_matches(' '))?;
        }
        Ok(())
    }
}

impl Results for Printer {
    type Error = anyhow::Error;

    fn begin(&mut self, columns: &[String]) -> Result<()> {
        self.columns = columns.to_vec();
        match self.format {
            Format::Table => {
                if self.widths.take().is_some() {
                    writeln!(self.out)?;
                }
                self.held = vec![columns.iter().map(|name| text::escaped(name)).collect()];
            }
            Format::Csv => {
                self.write_csv(columns.iter().map(|name| Value::Text(name.as_bytes())))?
            }
            Format::Json => {}
        }
        Ok(())
    }

    fn row(&mut self, values: &[Value<'_>]) -> Result<()> {
        match self.format {
            Format::Table => {
                self.held.push(values.iter().map(|&value| cell(value)).collect());
                if self.widths.is_some() || self.held.len() > MEASURED_ROWS {
                    self.write_held()?;
                }
            }
            Format::Csv => self.write_csv(values.iter().copied())?,
            Format::Json => self.encoder.encode_object(&self.columns, values, |it| {
                Ok::<_, anyhow::Error>(it.write_to(&mut self.out)?)
            })?,
        }
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        Ok(if self.format == Format::Table { self.write_held() } else { Ok(()) }?)
    }
}

fn cell(value: Value<'_>) -> String {
    match value {
        Value::Text(bytes) => {
            str::from_utf8(bytes).map_or_else(|_| text::value(value), text::escaped)
        }
        other => text::value(other),
    }
}

/// NULL is an empty field, and the empty text a quoted one.
fn csv_field(value: Value<'_>) -> String {
    let text = match value {
        Value::Null => return String::new(),
        Value::Real(real) if real.is_infinite() => {
            return format!("{}9e999", if real < 0.0 { "-" } else { "" });
        }
        Value::Integer(_) | Value::Real(_) => return text::value(value),
        Value::Blob(bytes) => return format!("x'{}'", hex::encode(bytes)),
        Value::Text(bytes) => match str::from_utf8(bytes) {
            Ok(text) => text,
            Err(_) => return format!("CAST(x'{}' AS TEXT)", hex::encode(bytes)),
        },
    };
    let could_run =
        text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(FORMULA_STARTS);
    let guard = if could_run { "'" } else { "" };
    match could_run || text.is_empty() || text.contains(['"', ',', ';', '\t', '\r', '\n']) {
        true => format!("\"{guard}{}\"", text.replace('"', "\"\"")),
        false => text.to_owned(),
    }
}
