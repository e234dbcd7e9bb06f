//! The libraries' logs, on standard error.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{ArgAction, Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::{progress, text};

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Args)]
#[command(next_help_heading = "Logs")]
pub(crate) struct LogArgs {
    /// Log snapshots, checkpoints, retries and gaps. Twice, each batch too. Values and keys are never logged.
    #[arg(short, long, action = ArgAction::Count, global = true)]
    verbose: u8,
    /// The shape of all that goes to standard error.
    #[arg(long, value_enum, default_value_t = LogFormat::Text, global = true)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum LogFormat {
    /// For a person.
    Text,
    /// One JSON object a line.
    Json,
}

impl LogArgs {
    pub(crate) fn start(&self) {
        let level = [Level::WARN, Level::INFO, Level::DEBUG][usize::from(self.verbose.min(2))];
        // The drivers of other projects log statements and values, so only our own crates are heard.
        let filter = Targets::new().with_target("mvcc_log", level).with_target(NOTES, Level::INFO);
        let registry = tracing_subscriber::registry();
        let lines = fmt::layer().with_writer(|| Stderr(""));
        match self.log_format {
            // Only warnings get through, and they read like the command's own.
            LogFormat::Text if self.verbose == 0 => {
                let bare = lines.without_time().with_level(false).with_target(false);
                let warnings = bare.with_writer(|| Stderr("mvcc-log: warning: "));
                registry.with(warnings).with(filter).init()
            }
            LogFormat::Text => registry.with(lines).with(filter).init(),
            LogFormat::Json => {
                IS_JSON.store(true, Ordering::Relaxed);
                registry.with(lines.json().flatten_event(true)).with(filter).init();
            }
        }
    }
}

/// The target of the command's own notes, warnings and errors.
const NOTES: &str = "mvcc-log";

/// Says something whatever the level of logging is.
pub(crate) fn say(level: Level, message: &str) {
    let message = text::escaped(message);
    match (IS_JSON.load(Ordering::Relaxed), level) {
        (true, Level::ERROR) => tracing::error!(target: NOTES, "{message}"),
        (true, Level::WARN) => tracing::warn!(target: NOTES, "{message}"),
        (true, _) => tracing::info!(target: NOTES, "{message}"),
        (false, Level::ERROR) => write_line(&format!("mvcc-log: error: {message}")),
        (false, Level::WARN) => write_line(&format!("mvcc-log: warning: {message}")),
        (false, _) => write_line(&format!("mvcc-log: note: {message}")),
    }
}

fn write_line(line: &str) {
    let line = format!("{line}\n");
    // With standard error gone there is nowhere left to complain.
    progress::suspend(|| drop(io::stderr().write_all(line.as_bytes())));
}

/// Writes each log event as one line after this prefix, and escapes the control characters that a name may hold.
struct Stderr(&'static str);

impl Write for Stderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(event.trim_ascii_end());
        let escape =
            if IS_JSON.load(Ordering::Relaxed) { text::escaped_json } else { text::escaped };
        write_line(&format!("{}{}", self.0, escape(line.trim_start())));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
