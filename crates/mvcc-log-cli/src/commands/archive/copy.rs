use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{Copier, CopyReport};

use super::repeat_until;
use crate::args::{ArchiveKeyArgs, read_archive_key};
use crate::exit::Exit;
use crate::progress::Bar;
use crate::text::count;
use crate::{output, signals};

#[derive(Args)]
pub(crate) struct Copy {
    /// The archive to read: a folder, or s3://BUCKET/PREFIX, gs://… or az://….
    archive: PathBuf,
    /// Where its copy is, or is to be.
    copy: PathBuf,
    /// Keep running, and copy what is new as it comes.
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    key: ArchiveKeyArgs,
    /// Seal the copy with the key in this file [default: the archive's own key, if it has one].
    #[arg(long, value_name = "FILE")]
    to_key_file: Option<PathBuf>,
}

impl Copy {
    pub(super) fn run(self) -> Result<Exit> {
        let key = self.key.key()?;
        let to_key = match &self.to_key_file {
            Some(file) => read_archive_key(Some(file))?,
            None => key.clone(),
        };
        let mut copier =
            Copier::open((&self.archive, key.as_ref()), (&self.copy, to_key.as_ref()))?;
        let (bar, mut total) = (Bar::of("objects", copier.progress()), CopyReport::default());
        let mut turn = |now| {
            let report = copier.turn(now)?;
            total.objects += report.objects;
            total.bytes += report.bytes;
            Ok(())
        };
        if self.follow {
            let stop = Arc::default();
            signals::stop_gently(&stop)?;
            repeat_until(&stop, turn)?;
        } else {
            turn(Instant::now())?;
        }
        drop(bar);
        copier.finish()?;
        let (objects, bytes) = (count(total.objects, "object"), count(total.bytes, "byte"));
        output::print_lines([format!("copied {objects} ({bytes}) to {}", self.copy.display())])?;
        Ok(Exit::Done)
    }
}
