//! File events, for any number of files.

mod prompt;
#[cfg_attr(target_os = "linux", path = "inotify.rs")]
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
mod system;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::prompt::wake_promptly;
pub use self::system::FileEvents;

/// How often files without events are looked at. At the default threshold, the last frame before a checkpoint stays
/// readable for several times this.
pub const POLL_WITHOUT_EVENTS: Duration = Duration::from_millis(5);

/// How many of a file's writes are to be reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    /// Each one.
    All,
    /// At least the next one. Later ones then cost neither the writer nor the watcher anything.
    Next,
}

/// Is called with a file that may have changed, or with `None` if any may have.
type Listener<'a> = &'a mut dyn FnMut(Option<&Path>);

/// The path with its folder canonical, as far as that exists. Events and paused calls name files that way.
pub fn in_canonical_folder(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolved =
        |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().skip(1).find_map(resolved).unwrap_or_else(|| path.clone())
}
