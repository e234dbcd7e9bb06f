//! Where an archive's objects are kept.

mod folder;
#[cfg(feature = "s3")]
mod s3;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use mvcc_log_reader::ReadAt;

pub use self::folder::{Folder, mode_within, private_mode, sync_folder};
#[cfg(feature = "s3")]
pub use self::s3::S3;
use crate::HistoryError;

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

/// The store at `s3://BUCKET/PREFIX`, or else in a folder, whose new files get this Unix mode. Nothing is read yet.
pub fn open(location: &Path, mode: u32) -> Result<Arc<dyn Store>, HistoryError> {
    let Some(scheme) = scheme(location) else {
        return Ok(Arc::new(Folder::at(location).with_mode(mode)));
    };
    let (cause, remedy) = match scheme.as_str() {
        #[cfg(feature = "s3")]
        "s3" => {
            let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
            let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
            return Ok(Arc::new(S3::new(location, variables)?));
        }
        #[cfg(not(feature = "s3"))]
        "s3" => ("this build has no S3 support", "use a build with the Cargo feature `s3`"),
        _ => (
            "an archive cannot be kept at this kind of URL",
            "give a folder or s3://BUCKET/PREFIX, with the server's address in AWS_ENDPOINT_URL",
        ),
    };
    // The rest of a URL may hold a password.
    Err(HistoryError::unsupported(Path::new(&format!("{scheme}://...")), cause, remedy))
}

/// Whether this is a URL rather than a path. [`open`] refuses the kinds that it does not know.
pub fn is_remote(location: &Path) -> bool {
    scheme(location).is_some()
}

/// A URL's scheme, in lower case. A single letter is a Windows drive.
fn scheme(location: &Path) -> Option<String> {
    let text = location.to_string_lossy();
    let (scheme, _) = text.split_once("://")?;
    let is_scheme = scheme.len() > 1
        && scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    is_scheme.then(|| scheme.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_never_taken_for_a_folder() {
        for folder in ["backups", "s3:/bucket", "./s3://bucket", "C://backups"].map(Path::new) {
            assert!(!is_remote(folder));
            assert_eq!(open(folder, 0o600).unwrap().location(), folder);
        }
        for url in ["gs://bucket", "https://me:hunter2@host/a", "S3://me:hunter2/x@bucket/a"] {
            assert!(is_remote(Path::new(url)));
            let error = open(Path::new(url), 0o600).unwrap_err();
            assert_eq!(error.kind(), crate::ErrorKind::Unsupported);
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error:?}");
        }
    }
}
