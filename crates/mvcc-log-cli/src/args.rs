//! Arguments that several commands share.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use mvcc_log_cdc::reader::ReaderOptions;
use mvcc_log_cdc::{Cipher, Key, Position, Source, SourceKind, StreamOptions};
use zeroize::Zeroizing;

use crate::exit::{Exit, usage};
use crate::signals;
use crate::times::parse_time;

const KEY_VARIABLE: &str = "MVCC_LOG_KEY";
const ARCHIVE_KEY_VARIABLE: &str = "MVCC_LOG_ARCHIVE_KEY";
pub(crate) const HASH_KEY_VARIABLE: &str = "MVCC_LOG_HASH_KEY";
/// Far more than a key in any encoding.
const MAX_KEY_FILE_LEN: usize = 4096;

#[derive(Args)]
#[command(next_help_heading = "Source")]
pub(crate) struct SourceArgs {
    /// Join the database with its archive, for history beyond the live log.
    #[arg(long, value_name = "ARCHIVE")]
    archive: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
}

#[derive(Args)]
pub(crate) struct KeyArgs {
    /// Read the key, in hex, from this file instead of MVCC_LOG_KEY.
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The cipher of an encrypted log; otherwise it comes from the database file, or by trial.
    #[arg(long)]
    cipher: Option<Cipher>,
    #[command(flatten)]
    pub(crate) archive: ArchiveKeyArgs,
}

#[derive(Args)]
pub(crate) struct ArchiveKeyArgs {
    /// Read the key of a sealed archive, 32 bytes in hex, from this file instead of MVCC_LOG_ARCHIVE_KEY.
    #[arg(long, value_name = "FILE")]
    archive_key_file: Option<PathBuf>,
}

impl ArchiveKeyArgs {
    pub(crate) fn key(&self) -> Result<Option<Key>> {
        read_archive_key(self.archive_key_file.as_deref())
    }

    /// The key for a backup. An empty variable is often a secret that was not set, and must not give a clear archive.
    pub(crate) fn key_for_writing(&self) -> Result<Option<Key>> {
        let key = self.key()?;
        if key.is_none() && std::env::var_os(ARCHIVE_KEY_VARIABLE).is_some() {
            let cause = format!(
                "{ARCHIVE_KEY_VARIABLE} is empty; give it the key, or unset it for an archive that is not sealed"
            );
            return Err(Exit::Key.because(cause));
        }
        Ok(key)
    }
}

/// The archive key in `file`, or else in the environment.
pub(crate) fn read_archive_key(file: Option<&Path>) -> Result<Option<Key>> {
    let key = read_key(file, ARCHIVE_KEY_VARIABLE)?;
    if key.as_ref().is_some_and(|key| key.expose().len() != 32) {
        let origin = file.map_or(ARCHIVE_KEY_VARIABLE.into(), |file| file.display().to_string());
        let cause =
            format!("{origin}: an archive key has 32 bytes; make one with `openssl rand -hex 32`");
        return Err(Exit::Key.because(cause));
    }
    Ok(key)
}

impl KeyArgs {
    pub(crate) fn reader(&self) -> Result<ReaderOptions> {
        let mut options = ReaderOptions::new();
        options.cipher = self.cipher;
        options.key = read_key(self.key_file.as_deref(), KEY_VARIABLE)?;
        Ok(options)
    }
}

impl SourceArgs {
    pub(crate) fn open(&self, path: &Path) -> Result<(Source, StreamOptions)> {
        let mut source = if path == "-" {
            Source::pipe(std::io::stdin(), "standard input")
        } else {
            Source::open_with_key(path, self.key.archive.key()?.as_ref())?
        };
        if let Some(archive) = &self.archive {
            if source.kind() != SourceKind::Database {
                return Err(usage(
                    "--archive goes with a database file; an archive alone is a SOURCE",
                ));
            }
            source = source.with_archive(archive)?;
        }
        let mut options = StreamOptions::new();
        options.reader = self.key.reader()?;
        Ok((source, options))
    }
}

/// The key in `file`, or else in the environment variable.
pub(crate) fn read_key(file: Option<&Path>, variable: &str) -> Result<Option<Key>> {
    let Some((text, origin)) = read_secret(file, variable)? else { return Ok(None) };
    let no_key = |cause| format!("{origin}: not a key: {cause}, with nothing else");
    Key::from_hex(&*text).map(Some).map_err(|cause| Exit::Key.because(no_key(cause)))
}

/// The bytes in `file`, or else in the environment variable, and which of the two that was.
pub(crate) fn read_secret(
    file: Option<&Path>,
    variable: &str,
) -> Result<Option<(Zeroizing<Vec<u8>>, String)>> {
    let mut text = Zeroizing::new(Vec::with_capacity(2 * MAX_KEY_FILE_LEN));
    let origin = file.map_or(variable.to_owned(), |file| file.display().to_string());
    match (file, std::env::var_os(variable)) {
        (Some(file), _) => {
            let read = File::open(file)
                .and_then(|file| file.take(MAX_KEY_FILE_LEN as u64 + 1).read_to_end(&mut text));
            // A key typed in place of the file's name must not be echoed.
            let is_key = Key::from_hex(&origin).is_ok() || variable == HASH_KEY_VARIABLE;
            let shown = if is_key { "the key file" } else { &origin };
            let step = "give the path of a file that holds the key";
            read.map_err(|cause| {
                Exit::Key.because(format!("{shown}: cannot read it: {cause}; {step}"))
            })?;
        }
        (None, Some(value)) if !value.is_empty() => *text = value.into_encoded_bytes(),
        (None, _) => return Ok(None),
    }
    if text.len() > MAX_KEY_FILE_LEN {
        let cause =
            format!("{origin}: not a key: it is over the limit of {MAX_KEY_FILE_LEN} bytes");
        return Err(Exit::Key.because(cause));
    }
    Ok(Some((text, origin)))
}

/// What `--until` names.
#[derive(Clone, Copy)]
pub(crate) enum Until {
    Position(Position),
    Time(SystemTime),
}

impl FromStr for Until {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self::Position).or_else(|no_position| {
            let neither = |no_time| format!("{no_position}. As a time: {no_time}");
            parse_time(text).map(Self::Time).map_err(neither)
        })
    }
}

impl Until {
    /// For a time, the position of the last commit by then.
    pub(crate) fn position_in(self, source: &Source) -> Result<Position> {
        match (self, source.archive()) {
            (Self::Position(position), _) => Ok(position),
            (Self::Time(time), Some(archive)) => Ok(mvcc_log_archive::position_at(archive, time)?),
            (Self::Time(_), None) => Err(usage(format!(
                "{}: only an archive has times; give one as SOURCE, or with --archive",
                source.path().display()
            ))),
        }
    }
}

#[derive(Args)]
#[group(id = "point", multiple = false)]
pub(crate) struct PointArgs {
    /// Have no commit later than this: 2026-03-01 14:05, with a zone or local; 9:05, yesterday or 10m ago. A day alone
    /// is its start.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<SystemTime>,
    /// End with the commit that gave this position. A time is taken as by --at.
    #[arg(long, value_name = "POSITION|TIME")]
    until: Option<Until>,
    /// End just before the commit that gave this position.
    #[arg(long, value_name = "POSITION")]
    pub(crate) before: Option<Position>,
}

impl PointArgs {
    pub(crate) fn until(&self) -> Option<Until> {
        self.until.or(self.at.map(Until::Time))
    }
}

#[derive(Args)]
pub(crate) struct WriterArgs {
    /// Declare that write transactions never overlap, and that the database is never written outside MVCC mode. A
    /// checkpoint which was not watched is then crossed when its boundary is the last commit read.
    #[arg(long)]
    pub(crate) single_writer: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Following")]
pub(crate) struct FollowArgs {
    /// Keep running, and pass on new commits as they are made.
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    writers: WriterArgs,
    /// Look at the files every so many milliseconds, where there are no file events.
    #[arg(long, value_name = "MS", requires = "follow", value_parser = clap::value_parser!(u64).range(1..))]
    poll: Option<u64>,
}

impl FollowArgs {
    /// Also has Ctrl-C end the stream on a transaction boundary.
    pub(crate) fn apply(&self, source: &Source, options: &mut StreamOptions) -> Result<()> {
        options.follow = self.follow;
        options.single_writer = self.writers.single_writer;
        options.poll = self.poll.map(Duration::from_millis);
        // A read from a pipe may block for ever, and would not see the flag.
        if source.kind() != SourceKind::Pipe {
            signals::stop_gently(&options.stop)?;
        }
        Ok(())
    }
}
