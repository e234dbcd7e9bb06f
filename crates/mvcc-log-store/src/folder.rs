use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvcc_log_reader::ReadAt;

use crate::{Listed, MAX_SHORT_LEN, Short, Store, copy_all, present};

/// A store whose objects are the files of a folder.
#[derive(Debug, Clone)]
pub struct Folder {
    path: PathBuf,
    mode: u32,
}

impl Folder {
    /// What the name of a file starts with until it is whole.
    pub const UNFINISHED: &str = ".mvcc-log-";

    /// The folder at `path`, whose new files are for their owner alone.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), mode: 0o600 }
    }

    /// Gives new files this Unix mode.
    pub fn with_mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    fn write_unfinished(&self, bytes: &dyn ReadAt) -> io::Result<tempfile::NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(self.mode));
        let mut file = builder.prefix(Self::UNFINISHED).tempfile_in(&self.path)?;
        copy_all(bytes, &mut file)?;
        file.as_file().sync_all().map(|()| file)
    }
}

impl Store for Folder {
    fn location(&self) -> &Path {
        &self.path
    }

    fn list_after(&self, after: &str) -> io::Result<Vec<Listed>> {
        let mut objects = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            // A file may be pruned between the listing and the look at it.
            if let Ok(name) = entry.file_name().into_string()
                && *name > *after
                && let Some(file) = present(entry.path().metadata())?
            {
                objects.extend(file.is_file().then_some(Listed { name, len: file.len() }));
            }
        }
        objects.sort_unstable();
        Ok(objects)
    }

    fn folders(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            names.extend(entry.file_name().into_string().ok().filter(|_| entry.path().is_dir()));
        }
        names.sort_unstable();
        Ok(names)
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.path.join(name).try_exists()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>> {
        Ok(Arc::new(File::open(self.path.join(name))?))
    }

    fn create(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        let file = self.write_unfinished(bytes)?;
        // If the name is taken by an earlier attempt, that may have failed before it was durable.
        let named = file.persist_noclobber(self.path.join(name));
        sync_folder(&self.path).and(named.map(drop).map_err(Into::into))
    }

    fn delete(&self, names: &[String]) -> io::Result<()> {
        for name in names {
            present(fs::remove_file(self.path.join(name)))?;
        }
        sync_folder(&self.path)
    }

    /// [`sync_folder`] makes it durable.
    fn replace(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        Ok(self.write_unfinished(bytes)?.persist(self.path.join(name)).map(drop)?)
    }

    fn read_short(&self, name: &str) -> io::Result<Option<Short>> {
        let Some(file) = present(File::open(self.path.join(name)))? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(MAX_SHORT_LEN).read_to_end(&mut bytes)?;
        Ok(Some(Short { bytes, age: Duration::ZERO }))
    }
}

/// Makes the names in a folder durable.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

/// Creates a folder and those above it, durably.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let missing = folder.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(&folder)?;
    folder.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

/// The Unix mode for a copy of the data in `original`, which lets nobody read it who cannot read that.
///
/// A copy may belong to another group, so its group gets only what everyone has. The file is not opened: closing it
/// would drop an engine's lock.
pub fn private_mode(original: &Path) -> u32 {
    #[cfg(unix)]
    if let Ok(file) = original.metadata() {
        let is_public = std::os::unix::fs::MetadataExt::mode(&file) & 0o044 == 0o044;
        return if is_public { 0o644 } else { 0o600 };
    }
    0o600
}
