//! Data goes to standard output; notes and errors go to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use tracing::Level;

use crate::{advice, logging, text};

const BUFFER_LEN: usize = 64 * 1024;

pub(crate) type Stdout = BufWriter<RawStdout>;

/// Standard output without the standard library's line buffering. Its errors say what failed.
pub(crate) struct RawStdout(Box<dyn Write>);

pub(crate) fn stdout() -> Stdout {
    let buffered = |out| BufWriter::with_capacity(BUFFER_LEN, RawStdout(out));
    #[cfg(unix)]
    if let Ok(descriptor) = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned() {
        return buffered(Box::new(std::fs::File::from(descriptor)));
    }
    buffered(Box::new(io::stdout()))
}

impl Write for RawStdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write to standard output: {error}"))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Prints lines for a person, with control characters escaped.
pub(crate) fn print_lines<T: Display>(lines: impl IntoIterator<Item = T>) -> io::Result<()> {
    let mut out = stdout();
    lines.into_iter().try_for_each(|line| writeln!(out, "{}", text::escaped(&line.to_string())))?;
    out.flush()
}

/// Prints what a command found: as one JSON value, or as lines for a person.
pub(crate) fn print_report<T: Display>(
    is_json: bool,
    json: serde_json::Value,
    lines: impl IntoIterator<Item = T>,
) -> io::Result<()> {
    if !is_json {
        return print_lines(lines);
    }
    let mut out = stdout();
    write_json(&mut out, &json)?;
    out.flush()
}

pub(crate) fn write_json(out: &mut impl Write, value: &serde_json::Value) -> io::Result<()> {
    writeln!(out, "{}", text::escaped_json(&value.to_string()))
}

pub(crate) fn note(message: impl Display) {
    logging::say(Level::INFO, &message.to_string());
}

pub(crate) fn warn(message: impl Display) {
    logging::say(Level::WARN, &message.to_string());
}

/// A notice that may mean missing or misnamed rows is a warning.
pub(crate) fn notice(notice: &mvcc_log_cdc::Notice) {
    use mvcc_log_cdc::Notice::{AlreadyCheckpointed, KeyUnused, Source, TornTail, VirtualTable};
    use mvcc_log_cdc::Warning::Break;
    if let TornTail { .. }
    | AlreadyCheckpointed { .. }
    | Source(Break { .. })
    | KeyUnused
    | VirtualTable { .. } = notice
    {
        note(advice::notice(notice))
    } else {
        warn(advice::notice(notice))
    }
}
