//! A file that gets its name only once it is whole and durable.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use tempfile::NamedTempFile;

pub(crate) enum StagedFile {
    /// It has no name where the system allows that, so not even a kill leaves half of it behind.
    Unnamed(AtomicWriteFile),
    /// Linux names such a file through `/proc`, which a rescue system's chroot may lack.
    Beside(NamedTempFile, PathBuf),
}

/// A file that replaces whatever is at `target` when it is committed.
pub(crate) fn stage(target: &Path, mode: u32) -> io::Result<StagedFile> {
    if cfg!(target_os = "linux") && !Path::new("/proc/self/fd").exists() {
        return stage_beside(target, mode);
    }
    let mut options = AtomicWriteFile::options();
    #[cfg(unix)]
    {
        use std::os::unix::fs::OpenOptionsExt as _;

        use atomic_write_file::unix::OpenOptionsExt as _;
        options.mode(mode).preserve_mode(false);
    }
    options.read(true).open(target).map(StagedFile::Unnamed)
}

fn stage_beside(target: &Path, mode: u32) -> io::Result<StagedFile> {
    let (target, mut builder) = (std::path::absolute(target)?, tempfile::Builder::new());
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(mode));
    Ok(StagedFile::Beside(builder.tempfile_in(target.with_file_name(""))?, target))
}

impl StagedFile {
    pub(crate) fn as_file(&self) -> &File {
        match self {
            Self::Unnamed(file) => file.as_file(),
            Self::Beside(file, _) => file.as_file(),
        }
    }

    pub(crate) fn commit(self) -> io::Result<()> {
        match self {
            Self::Unnamed(file) => file.commit(),
            Self::Beside(file, target) => {
                file.as_file().sync_all()?;
                file.persist(&target)?;
                mvcc_log_store::sync_folder(&target.with_file_name(""))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn either_kind_replaces_its_target_only_when_committed_and_leaves_nothing_else() {
        for stage in [stage, stage_beside] {
            let folder = tempfile::tempdir().unwrap();
            let target = folder.path().join("out.db");
            std::fs::write(&target, "old").unwrap();
            for (is_committed, expected) in [(false, "old"), (true, "new")] {
                let staged = stage(&target, 0o600).unwrap();
                staged.as_file().write_all(b"new").unwrap();
                if is_committed {
                    staged.commit().unwrap()
                } else {
                    drop(staged)
                }
                assert_eq!(std::fs::read_to_string(&target).unwrap(), expected);
                assert_eq!(folder.path().read_dir().unwrap().count(), 1);
            }
        }
    }
}
