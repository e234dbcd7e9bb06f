//! A file that gets its name only once it is whole and durable.

use std::io;
use std::path::Path;

pub(crate) use atomic_write_file::AtomicWriteFile as StagedFile;

/// A file that replaces whatever is at `target` when it is committed. Until then it has no name where the system
/// allows that, so not even a kill leaves half of it behind.
pub(crate) fn stage(target: &Path, mode: u32) -> io::Result<StagedFile> {
    let mut options = StagedFile::options();
    #[cfg(unix)]
    {
        use std::os::unix::fs::OpenOptionsExt as _;

        use atomic_write_file::unix::OpenOptionsExt as _;
        options.mode(mode).preserve_mode(false);
    }
    options.read(true).open(target)
}
