use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::rekey;

use crate::args::{ArchiveKeyArgs, read_archive_key};
use crate::exit::Exit;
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
        let missing =
            "give a key that opens it now, with --archive-key-file or MVCC_LOG_ARCHIVE_KEY";
        let key = self.key.key()?.ok_or_else(|| Exit::Key.because(missing))?;
        let new_keys =
            self.new_key_file.iter().filter_map(|file| read_archive_key(Some(file)).transpose());
        let new_keys = new_keys.collect::<Result<Vec<_>>>()?;
        rekey(&self.archive, &key, &new_keys)?;
        let (archive, keys) = (self.archive.display(), count(new_keys.len() as u64, "key"));
        output::print_lines([format!("{archive} now opens with {keys}, and no other")])?;
        Ok(Exit::Done)
    }
}
