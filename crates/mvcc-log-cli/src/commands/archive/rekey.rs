use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::rekey;

use crate::args::{ArchiveKeyArgs, read_archive_key};
use crate::exit::{Exit, Failure};
use crate::output;
use crate::text::count;

#[derive(Args)]
pub(crate) struct Rekey {
    /// A folder, or s3://BUCKET/PREFIX, gs://… or az://….
    archive: PathBuf,
    #[command(flatten)]
    key: ArchiveKeyArgs,
    /// A file with a key that is to open it from now on. Give it once for each key.
    #[arg(long, value_name = "FILE", required = true)]
    new_key_file: Vec<PathBuf>,
}

impl Rekey {
    pub(super) fn run(self) -> Result<Exit> {
        let missing = || {
            Failure(
                Exit::Key,
                "give a key that opens it now, with --archive-key-file or MVCC_LOG_ARCHIVE_KEY"
                    .into(),
            )
        };
        let key = self.key.key()?.ok_or_else(missing)?;
        let new_keys =
            self.new_key_file.iter().filter_map(|file| read_archive_key(Some(file)).transpose());
        let new_keys = new_keys.collect::<Result<Vec<_>>>()?;
        rekey(&self.archive, &key, &new_keys)?;
        output::print_lines([format!(
            "{} now opens with {}, and no other",
            self.archive.display(),
            count(new_keys.len() as u64, "key")
        )])?;
        Ok(Exit::Done)
    }
}
