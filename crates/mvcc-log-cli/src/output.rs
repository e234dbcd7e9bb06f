//! Data goes to standard output; notes and errors go to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use crate::{progress, text};

const BUFFER_LEN: usize = 64 * 1024;

pub(crate) type Stdout = BufWriter<RawStdout>;

/// Standard output without the standard library's line buffering. Its errors say what failed.
pub(crate) struct RawStdout(Box<dyn Write>);

pub(crate) fn stdout() -> Stdout {
    #[cfg(unix)]
    if let Ok(descriptor) = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned() {
        return BufWriter::with_capacity(
            BUFFER_LEN,
            RawStdout(Box::new(std::fs::File::from(descriptor))),
        );
    }
    BufWriter::with_capacity(BUFFER_LEN, RawStdout(Box::new(io::stdout())))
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

/// Prints one JSON value. JSON lets some control characters through, which a terminal would obey.
pub(crate) fn print_json(value: &serde_json::Value) -> io::Result<()> {
    let mut out = stdout();
    write_json(&mut out, value)?;
    out.flush()
}

pub(crate) fn write_json(out: &mut impl Write, value: &serde_json::Value) -> io::Result<()> {
    for character in value.to_string().chars() {
        if character.is_control() {
            write!(out, "\\u{:04x}", character as u32)?
        } else {
            write!(out, "{character}")?
        }
    }
    writeln!(out)
}

pub(crate) fn note(message: impl Display) {
    say("note", message);
}

pub(crate) fn warn(message: impl Display) {
    say("warning", message);
}

/// A notice that may mean missing or misnamed rows is a warning.
pub(crate) fn notice(notice: &mvcc_log_cdc::Notice) {
    use mvcc_log_cdc::Notice::{AlreadyCheckpointed, KeyUnused, TornTail};
    if matches!(notice, TornTail { .. } | AlreadyCheckpointed { .. } | KeyUnused) {
        note(notice)
    } else {
        warn(notice)
    }
}

pub(crate) fn say(level: &str, message: impl Display) {
    let line = format!("mvcc-log: {level}: {}\n", text::escaped(&message.to_string()));
    // With standard error gone there is nowhere left to complain.
    progress::suspend(|| drop(io::stderr().write_all(line.as_bytes())));
}
