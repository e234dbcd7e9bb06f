//! Commands over all the archives under a prefix.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use mvcc_log_archive::{Location, find_archives, in_parallel};
use mvcc_log_cdc::Progress;
use tracing::Level;

use crate::exit::{Exit, classify};
use crate::progress::Bar;
use crate::text::count;
use crate::{advice, logging};

/// `None` unless this place holds archives without being one.
pub(crate) fn archives_under(place: &Path) -> Result<Option<Vec<PathBuf>>> {
    if !Location::is_url(place) && !place.is_dir() {
        return Ok(None);
    }
    let found = find_archives(place)?;
    let itself = Location::parse(place).map(|it| it.to_path()).ok();
    Ok((!found.is_empty() && found.first() != itself.as_ref()).then_some(found))
}

/// Examines several archives at once, and shows the outcomes in order. One that fails keeps no other from its turn.
pub(crate) fn for_each<T: Send>(
    archives: &[PathBuf],
    examine: impl Fn(&Path) -> Result<T> + Sync,
    mut show: impl FnMut(&Path, T) -> Result<()>,
) -> Result<Exit> {
    let progress = Arc::new(Progress::default());
    progress.restart(archives.len() as u64);
    let bar = Bar::of("archives", &progress);
    let outcomes = in_parallel(archives, |archive| (examine(archive), progress.add_one()).0);
    drop(bar);
    let (mut exits, mut printed) = (Vec::new(), Ok(Exit::Done));
    for (archive, outcome) in archives.iter().zip(outcomes) {
        match outcome.and_then(|found| show(archive, found)) {
            Ok(()) => {}
            // A closed pipe counts as success, so it must not hide the archives that have failed.
            Err(error) if error.is::<std::io::Error>() => printed = Err(error),
            Err(error) => {
                logging::say(Level::ERROR, &advice::explain(&error));
                exits.push(classify(&error));
            }
        }
    }
    // Corruption outranks any other failure.
    let Some(&exit) = exits.iter().find(|&&exit| exit == Exit::Corrupt).or(exits.first()) else {
        return printed;
    };
    let all = count(archives.len() as u64, "archive");
    Err(exit.because(format!("{} of {all} failed", exits.len())))
}
