use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{ConvertOptions, Encryption, convert};
use mvcc_log_cdc::Cipher;

use crate::args::{SourceArgs, read_key};
use crate::exit::Exit;
use crate::output;
use crate::progress::Bar;
use crate::text::count;

const EXAMPLES: &str = "\
Examples:
  mvcc-log convert app.db portable.db-log
  mvcc-log convert app.db sealed.db-log --new-key-file new.hex --new-cipher aegis256
  mvcc-log convert app.db open.db-log --key-file key.hex --decrypt";

/// Write a portable log that needs no database to name its tables.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Convert {
    /// A database file, a log, an archive (a folder or a URL), or - for a log on standard input.
    source: PathBuf,
    /// The log to write. It appears whole or not at all.
    out: PathBuf,
    /// Replace OUT if it exists.
    #[arg(long)]
    force: bool,
    /// Encrypt the output with the key in this file, or in MVCC_LOG_NEW_KEY.
    #[arg(long, value_name = "FILE")]
    new_key_file: Option<PathBuf>,
    /// Encrypt the output with this cipher.
    #[arg(long, value_name = "CIPHER")]
    new_cipher: Option<Cipher>,
    /// Write an encrypted source's log in plaintext.
    #[arg(long, conflicts_with_all = ["new_key_file", "new_cipher"])]
    decrypt: bool,
    #[command(flatten)]
    reading: SourceArgs,
}

impl Convert {
    pub(crate) fn run(self) -> Result<Exit> {
        let (source, reading) = self.reading.open(&self.source)?;
        let mut options = ConvertOptions::new();
        options.overwrite = self.force;
        let new_key = read_key(self.new_key_file.as_deref(), "MVCC_LOG_NEW_KEY")?;
        options.encryption = match (new_key, self.new_cipher) {
            _ if self.decrypt => Encryption::Remove,
            (None, None) => Encryption::Keep,
            (key, cipher) => Encryption::Change { key, cipher },
        };
        let bar = Bar::of_stream(&reading);
        let report = convert(&source, reading, &self.out, &options)?;
        drop(bar);
        report.notices.iter().for_each(output::notice);
        let cipher =
            report.cipher.map_or("not encrypted".into(), |it| format!("encrypted with {it}"));
        let transactions = count(report.transactions, "transaction");
        let (out, bytes) = (self.out.display(), count(report.bytes, "byte"));
        output::note(format!("wrote {transactions} to {out}: {bytes}, {cipher}"));
        Ok(Exit::Done)
    }
}
