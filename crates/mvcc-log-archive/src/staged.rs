//! A file that gets its name only once it is whole and durable.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

pub(crate) struct StagedFile {
    file: File,
    /// Where the system has no nameless files, a hidden name that goes when this is dropped.
    hidden: Option<TempPath>,
    target: PathBuf,
}

impl StagedFile {
    pub(crate) fn new(target: &Path) -> io::Result<Self> {
        let folder = folder_of(target);
        let (file, hidden) = match nameless::create(folder) {
            Some(file) => (file, None),
            None => {
                let (file, path) = hidden_name().tempfile_in(folder)?.into_parts();
                (file, Some(path))
            }
        };
        Ok(Self { file, hidden, target: target.to_owned() })
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// Replaces whatever has the target's name.
    pub(crate) fn publish(self) -> io::Result<()> {
        self.file.sync_all()?;
        let folder = folder_of(&self.target);
        match self.hidden {
            Some(hidden) => hidden.persist(&self.target)?,
            None => match nameless::link(&self.file, &self.target) {
                // A link cannot replace a name, but a rename can.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    hidden_name()
                        .make_in(folder, |path| nameless::link(&self.file, path))?
                        .persist(&self.target)?;
                }
                linked => linked?,
            },
        }
        sync_folder(folder)
    }
}

/// Makes the names in a folder durable.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn hidden_name() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".mvcc-log-");
    builder
}

/// With no name, not even a kill leaves half a file behind.
#[cfg(target_os = "linux")]
mod nameless {
    use std::fs::File;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    const DESCRIPTORS: &str = "/proc/self/fd";

    pub(super) fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        Path::new(DESCRIPTORS)
            .is_dir()
            .then(|| open(folder, flags, Mode::from(0o666)).ok().map(File::from))?
    }

    pub(super) fn link(file: &File, name: &Path) -> std::io::Result<()> {
        Ok(linkat(
            CWD,
            format!("{DESCRIPTORS}/{}", file.as_raw_fd()),
            CWD,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
mod nameless {
    use std::fs::File;
    use std::path::Path;

    pub(super) fn create(_folder: &Path) -> Option<File> {
        None
    }

    pub(super) fn link(_file: &File, _name: &Path) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}
