//! Exit codes, and which error gives which.

use std::io::{self, Write};
use std::process::ExitCode;

use mvcc_log_archive::ArchiveError;
use mvcc_log_cdc::{CdcError, ErrorKind};
use mvcc_log_replicate::ReplicateError;

use crate::{advice, logging};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Corrupt = 3,
    Key = 4,
    History = 5,
}

impl Exit {
    /// An error that ends the command with this code.
    pub(crate) fn because(self, message: impl Into<String>) -> anyhow::Error {
        Failure(self, message.into()).into()
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// An error of the command line's own, with its exit code.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failure(Exit, String);

pub(crate) fn usage(message: impl Into<String>) -> anyhow::Error {
    Exit::Usage.because(message)
}

/// clap quotes the arguments that it refuses, and a URL among them may hold a password.
pub(crate) fn usage_error(error: &clap::Error) -> ! {
    let has_secret = |argument: &str| {
        argument.contains("://") && (argument.contains('@') || argument.contains("password"))
    };
    let secrets: Vec<String> = std::env::args_os()
        .map(|argument| argument.to_string_lossy().into_owned())
        .filter(|argument| has_secret(argument))
        .collect();
    if secrets.is_empty() || !error.use_stderr() {
        error.exit();
    }
    let mut message = error.to_string();
    for secret in &secrets {
        let option = secret.split_once('=').filter(|(flag, _)| flag.starts_with("--"));
        message = message.replace(option.map_or(secret.as_str(), |(_, value)| value), "<URL>");
    }
    let _ = io::stderr().write_all(message.as_bytes());
    std::process::exit(Exit::Usage as i32)
}

pub(crate) fn report(error: &anyhow::Error) -> ExitCode {
    // Whoever closed the pipe has seen enough.
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return Exit::Done.into();
    }
    logging::say(tracing::Level::ERROR, &advice::explain(error));
    classify(error).into()
}

pub(crate) fn classify(error: &anyhow::Error) -> Exit {
    if let Some(Failure(exit, _)) = error.downcast_ref() {
        return *exit;
    }
    if let Some(error) = error.downcast_ref::<mvcc_log_ledger::Error>() {
        return if error.is_corrupt() { Exit::Corrupt } else { Exit::Failed };
    }
    let kind = match (error.downcast_ref(), error.downcast_ref().map(ReplicateError::kind)) {
        (Some(ArchiveError::Source(error)), _) => Some(error.kind()),
        (_, Some(mvcc_log_replicate::ErrorKind::Source(kind))) => Some(kind),
        (_, Some(mvcc_log_replicate::ErrorKind::Corrupt)) => Some(ErrorKind::Corrupt),
        _ => error.downcast_ref().map(CdcError::kind),
    };
    match kind {
        Some(ErrorKind::Corrupt) => Exit::Corrupt,
        Some(ErrorKind::Key) => Exit::Key,
        Some(ErrorKind::Gap | ErrorKind::Diverged) => Exit::History,
        _ => Exit::Failed,
    }
}
