//! Any source's log as a portable one.

mod identity;
mod rewrite;

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::atomic::Ordering;

use mvcc_log_cdc::{
    ChangeStream, Cipher, Key, Notice, OnGap, Remedy, Source, SourceKind, Start, Step,
    StreamOptions, TableFilter,
};
use mvcc_log_format::{CommitTs, LogHeader, Position, Salt, Version};
use mvcc_log_store::private_mode;
use mvcc_log_writer::{Commit, FrameEncoder, Sealer, WriteError};

use self::rewrite::{Names, Rewriter};
use crate::ArchiveError;
use crate::staged::stage;

/// How the output is encrypted.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Encryption {
    /// As the source is.
    #[default]
    Keep,
    /// Not at all.
    Remove,
    /// With this key, or else the source's, and this cipher. The cipher defaults to the source's if the key fits
    /// it, and else to AES-GCM.
    Change {
        /// The new key.
        key: Option<Key>,
        /// The new cipher.
        cipher: Option<Cipher>,
    },
}

/// How to convert.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// How the output is encrypted.
    pub encryption: Encryption,
    /// Replace an existing output that is not empty. A file of the source is never replaced.
    pub overwrite: bool,
}

impl ConvertOptions {
    /// Keep the encryption, and replace nothing.
    pub fn new() -> Self {
        Self::default()
    }
}

/// What [`convert`] wrote.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ConvertReport {
    /// Frames.
    pub transactions: u64,
    /// The length of the file.
    pub bytes: u64,
    /// Its cipher.
    pub cipher: Option<Cipher>,
    /// What the source's stream had to say.
    pub notices: Vec<Notice>,
}

/// Writes the source's log to `out` with every user table named and every delete's key that the source tells.
///
/// All ops are kept, so the engine can recover the output. It has a salt of its own, so the source's positions do not
/// apply to it. Of `reading`, the key, the limits, `until`, the stop flag and progress are used. One transaction is
/// in memory at a time.
pub fn convert(
    source: &Source,
    reading: StreamOptions,
    out: &Path,
    options: &ConvertOptions,
) -> Result<ConvertReport, ArchiveError> {
    let refuse = |reason| Err(ArchiveError::refused(out, reason, "choose another output"));
    if source.owns(out) {
        return refuse("this is a file of the source");
    }
    match out.metadata() {
        Ok(existing) if !existing.is_file() => return refuse("this is not a file"),
        Ok(existing) if existing.len() > 0 && is_database(out) => {
            return refuse("this is a database, and a log would destroy it");
        }
        Ok(existing) if existing.len() > 0 && !options.overwrite => {
            return Err(ArchiveError::refused(out, "it exists", Remedy::Overwrite));
        }
        _ => {}
    }
    let mut reading = reading.starting(Start::Log);
    (reading.follow, reading.on_gap, reading.filter) = (false, OnGap::Fail, TableFilter::default());
    reading.only_logged_rows = true;
    let (source_key, stop) = (reading.reader.key.clone(), reading.stop.clone());
    let mut stream = ChangeStream::open(source, reading)?;

    let staged = stage(out, private_mode(source.path())).map_err(ArchiveError::io(out))?;
    let mut output = Output::start(BufWriter::with_capacity(256 * 1024, staged.as_file()), out)?;
    let mut report = ConvertReport::default();
    let mut rewriter = Rewriter::new();
    let known_cipher = stream.cipher();
    let sealer_for = |cipher| choose_sealer(&options.encryption, cipher, source_key.as_ref(), out);
    while let Some(step) = stream.next_step()? {
        match step {
            Step::Transaction(transaction) => {
                report.transactions += 1;
                let frame = transaction.frame();
                // Only a frame with a body shows whether a log by itself is encrypted.
                if output.encoder.is_none()
                    && frame.is_some_and(|frame| frame.frame().header.body_len() == 0)
                {
                    output.held.push(transaction.commit_ts());
                    continue;
                }
                let cipher = known_cipher.or(frame.and_then(|frame| frame.cipher()));
                output.open(|| sealer_for(cipher))?;
                rewriter.rewrite(&transaction, out)?;
                output.write(&rewriter.commit, &rewriter.names)?;
            }
            Step::Notice(notice) => report.notices.push(notice),
            _ => {}
        }
    }
    if stop.load(Ordering::Relaxed) {
        return Err(ArchiveError::interrupted(out));
    }
    output.open(|| sealer_for(known_cipher))?;
    output.file.flush().map_err(ArchiveError::io(out))?;
    (report.bytes, report.cipher) = (output.end.offset, output.cipher);
    drop(output);
    staged.commit().map_err(ArchiveError::io(out))?;
    Ok(report)
}

fn is_database(path: &Path) -> bool {
    Source::open(path).is_ok_and(|source| source.kind() == SourceKind::Database)
}

struct Output<'a, W> {
    file: W,
    path: &'a Path,
    end: Position,
    encoder: Option<FrameEncoder>,
    cipher: Option<Cipher>,
    /// Empty commits that wait for the encoder.
    held: Vec<CommitTs>,
}

impl<'a, W: Write> Output<'a, W> {
    fn start(mut file: W, path: &'a Path) -> Result<Self, ArchiveError> {
        let salt = mvcc_log_crypto::random_u64().map_err(WriteError::from);
        let end = Position::start(Salt(salt.map_err(ArchiveError::write(path))?));
        let header = LogHeader::new(Version::V3, end.salt).encode();
        file.write_all(&header).map_err(ArchiveError::io(path))?;
        Ok(Self { file, path, end, encoder: None, cipher: None, held: Vec::new() })
    }

    fn open(
        &mut self,
        sealer: impl FnOnce() -> Result<Option<Sealer>, ArchiveError>,
    ) -> Result<(), ArchiveError> {
        if self.encoder.is_none() {
            let sealer = sealer()?;
            self.cipher = sealer.as_ref().map(Sealer::cipher);
            self.encoder = Some(FrameEncoder::new(sealer));
        }
        std::mem::take(&mut self.held)
            .into_iter()
            .try_for_each(|commit_ts| self.write(&Commit::portable(commit_ts), &Names::default()))
    }

    fn write(&mut self, commit: &Commit, names: &Names) -> Result<(), ArchiveError> {
        let encoder = self.encoder.as_mut().ok_or(WriteError::IncompleteCommit);
        let frame = encoder
            .and_then(|encoder| encoder.encode(commit, names, self.end))
            .map_err(ArchiveError::write(self.path))?;
        self.end = frame.end;
        self.file.write_all(frame.bytes).map_err(ArchiveError::io(self.path))
    }
}

fn choose_sealer(
    wanted: &Encryption,
    source: Option<Cipher>,
    source_key: Option<&Key>,
    out: &Path,
) -> Result<Option<Sealer>, ArchiveError> {
    let (key, cipher) = match wanted {
        Encryption::Remove => return Ok(None),
        Encryption::Keep if source.is_none() => return Ok(None),
        Encryption::Keep => (source_key, source),
        Encryption::Change { key, cipher } => (key.as_ref().or(source_key), *cipher),
    };
    let key = key.ok_or_else(|| {
        ArchiveError::refused(out, "encrypting it needs a key", Remedy::GiveNewKey)
    })?;
    let fits = |cipher: &Cipher| cipher.key_len() == key.expose().len();
    let cipher = cipher
        .or(source.filter(fits))
        .or(Some(Cipher::Aes128Gcm).filter(fits))
        .unwrap_or(Cipher::Aes256Gcm);
    Sealer::new(cipher, key).map(Some).map_err(|cause| ArchiveError::write(out)(cause.into()))
}
