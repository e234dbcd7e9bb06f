mod copy;
mod list;
pub(super) mod prefix;
mod prune;
mod rekey;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Subcommand;
use mvcc_log_archive::ArchiveError;
use mvcc_log_cdc::ErrorKind;

use crate::exit::Exit;
use crate::{advice, output};

/// The pause between turns. Not every turn makes a request: the archive has its own pace for those.
const TICK: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Look after an archive.
#[derive(Subcommand)]
pub(crate) enum Archive {
    /// Show what can be restored: spans of time and positions, the breaks and forks between them, and sizes.
    #[command(
        after_help = "Examples:\n  mvcc-log archive list s3://bucket/app\n  mvcc-log archive list s3://bucket/tenants"
    )]
    List(list::List),
    /// Drop old history, and keep what remains restorable.
    ///
    /// Whole generations go, up to the newest base that the options allow. This is safe while the database is open.
    /// It needs the key of an encrypted one only if no backup has checked that base.
    #[command(after_help = "Example:\n  mvcc-log archive prune history --older-than 7d")]
    Prune(prune::Prune),
    /// Bring a second copy up to date, checking each object on the way.
    ///
    /// What the archive has lost or damaged stays sound in the copy. What was pruned from it is pruned from the copy.
    #[command(
        after_help = "Example:\n  mvcc-log archive copy s3://bucket/app gs://spare/app --follow"
    )]
    Copy(copy::Copy),
    /// Change the keys that open a sealed archive. Its data is not rewritten.
    #[command(
        after_help = "Example:\n  mvcc-log archive rekey s3://bucket/app --archive-key-file old.hex --new-key-file new.hex"
    )]
    Rekey(rekey::Rekey),
}

impl Archive {
    pub(crate) fn run(self) -> Result<Exit> {
        match self {
            Self::List(command) => command.run(),
            Self::Prune(command) => command.run(),
            Self::Copy(command) => command.run(),
            Self::Rekey(command) => command.run(),
        }
    }
}

/// Takes turns until `stop` is set, and one more. It waits out a file that is in use, and once a turn has worked, a store
/// that is away.
pub(super) fn repeat_until(
    stop: &AtomicBool,
    mut turn: impl FnMut(Instant) -> Result<(), ArchiveError>,
) -> Result<()> {
    let (mut has_worked, mut trouble) = (false, None);
    loop {
        let is_last = stop.load(Ordering::Relaxed);
        let error = match turn(Instant::now()) {
            Ok(()) if is_last => return Ok(()),
            Ok(()) => {
                has_worked = true;
                trouble.take().inspect(|_| output::note("it works again"));
                std::thread::sleep(TICK);
                continue;
            }
            Err(error) => error,
        };
        let kind = if let ArchiveError::Source(error) = &error { Some(error.kind()) } else { None };
        let may_pass = kind == Some(ErrorKind::Busy)
            || (has_worked && error.may_pass() && kind != Some(ErrorKind::Corrupt));
        if is_last || !may_pass {
            return Err(error.into());
        }
        let message = advice::cause(error);
        if trouble.as_ref() != Some(&message) {
            output::warn(format!("{}; trying again", trouble.insert(message)));
        }
        std::thread::sleep(RETRY_DELAY);
    }
}
