//! Where an archive's objects are kept.

mod folder;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use mvcc_log_reader::ReadAt;

pub use self::folder::{Folder, private_mode, sync_folder};

/// An object as a listing shows it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listed {
    /// Its name within the store.
    pub name: String,
    /// Its size in bytes.
    pub len: u64,
}

/// Named objects that appear whole or not at all.
pub trait Store: fmt::Debug + Send + Sync {
    /// Where it is, for messages.
    fn location(&self) -> &Path;

    /// Every object, in order of name.
    fn list(&self) -> io::Result<Vec<Listed>>;

    /// Opens an object for reading ranges of it; [`io::ErrorKind::NotFound`] if there is none.
    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>>;

    /// Stores an object durably; [`io::ErrorKind::AlreadyExists`] if its name is taken.
    fn create(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()>;

    /// Removes objects durably, in this order. They may be gone already.
    fn delete(&self, names: &[String]) -> io::Result<()>;
}
