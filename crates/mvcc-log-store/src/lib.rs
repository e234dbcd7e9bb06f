//! Where an archive's objects are kept. A [`Location`] opens a [`Store`], and [`Recent`] is a layer over one.
//!
//! # Invariants
//!
//! - An object appears whole and durable, or not at all, and never takes a name that another has.
//! - No message repeats a credential, or a part of a URL that may hold one.
//! - It knows nothing of what the objects mean.

#[cfg(feature = "s3")]
mod cloud;
mod folder;
mod location;
mod recent;

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{fmt, io};

use mvcc_log_reader::ReadAt;

#[cfg(feature = "s3")]
pub use self::cloud::Bucket;
pub use self::folder::{Folder, create_folder, private_mode, sync_folder};
pub use self::location::{Cloud, Location, LocationError, PATIENCE};
pub use self::recent::Recent;

/// An object as a listing shows it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Listed {
    /// Its name within the store.
    pub name: String,
    /// Its size in bytes.
    pub len: u64,
}

/// The most of an object that [`Store::read_short`] gives.
pub const MAX_SHORT_LEN: u64 = 8 << 20;

/// A short object as it is now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Short {
    /// Its first 8 MiB.
    pub bytes: Vec<u8>,
    /// How long ago it was written at least, by the store's own clock. Zero if the store does not tell.
    pub age: Duration,
}

/// Named objects that appear whole or not at all.
pub trait Store: fmt::Debug + Send + Sync {
    /// Where it is, for messages.
    fn location(&self) -> &Path;

    /// Whether a layer encrypts what is stored, so that what is read has to stay out of temporary files.
    fn is_sealed(&self) -> bool {
        false
    }

    /// The objects whose names sort after `name`, in order.
    fn list_after(&self, name: &str) -> io::Result<Vec<Listed>>;

    /// Every object, in order of name.
    fn list(&self) -> io::Result<Vec<Listed>> {
        self.list_after("")
    }

    /// The names of the folders directly in it, in order.
    fn folders(&self) -> io::Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Whether the object is there now. In S3 that costs a twelfth of a listing.
    fn has(&self, name: &str) -> io::Result<bool>;

    /// Opens an object for reading ranges of it; [`io::ErrorKind::NotFound`] if there is none.
    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>>;

    /// Stores an object durably; [`io::ErrorKind::AlreadyExists`] if its name is taken.
    fn create(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()>;

    /// Like [`create`](Self::create), but a name that is taken gives `false`.
    fn create_if_free(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<bool> {
        match self.create(name, bytes) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            created => created.map(|()| true),
        }
    }

    /// Removes objects durably, in this order. They may be gone already.
    fn delete(&self, names: &[String]) -> io::Result<()>;

    /// Stores an object in the place of any with its name. A power cut may bring the old one back.
    fn replace(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()>;

    /// Reads an object that may have been replaced, past any cache; `None` if there is none.
    fn read_short(&self, name: &str) -> io::Result<Option<Short>>;

    /// The store at another location in the same bucket.
    fn neighbour(&self, _location: &str) -> io::Result<Arc<dyn Store>> {
        Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not in the same bucket"))
    }

    /// Has a store that waits for its server give up once this flag is set.
    fn stop_waiting_at(&self, _stop: &Arc<AtomicBool>) {}
}

/// Writes all of `bytes` to `out`.
pub fn copy_all(bytes: &dyn ReadAt, out: &mut impl Write) -> io::Result<()> {
    let (mut offset, mut buffer) = (0, vec![0; bytes.size()?.clamp(1, 256 * 1024) as usize]);
    while let length @ 1.. = bytes.read_fully_at(&mut buffer, offset)? {
        out.write_all(&buffer[..length])?;
        offset += length as u64;
    }
    Ok(())
}

/// Locks a mutex even if a thread has panicked while it held it.
#[doc(hidden)]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Turns the error of a missing file into `None`.
pub fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
